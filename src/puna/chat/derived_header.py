"""The header line that marks a Go template as derived from Jinja. Any edit invalidates its checksum."""

import hashlib

# Stored templates are compared with this line byte for byte, so it must never change.
_HEADER = "{{{{/* Derived by puna from the model's chat template, for Ollama. Checksum {} */}}}}"


def add_derived_header(body: str) -> str:
    checksum = hashlib.sha256(body.encode(errors="replace")).hexdigest()[:8]
    return f"{_HEADER.format(checksum)}\n{body}"


def is_derived(template: str | None) -> bool:
    template = (template or "").replace("\r\n", "\n")
    return template == add_derived_header(template.partition("\n")[2])
