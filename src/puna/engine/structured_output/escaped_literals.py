r"""Works around an llguidance defect: in a JSON string, it drops the part of a `pattern` after an escaped literal.

`^a\nb+$` compiles as if it were `^a\n$`. A character class is not affected, so each literal that JSON escapes becomes
a class with one more member, U+0001, which a second pattern excludes from the string.
"""

import re
from typing import Any

_ELEMENT = re.compile(
    r'(?P<literal>["\x00-\x1f]|\\["\\fnrtv\x00-\x1f]|\\(?:x|u00)(?:[01][0-9a-fA-F]|22|5[cC]))'
    r"|\[(?:\\.|\[(?:\\.|\[(?:\\.|[^\]])*+\]|[^\]])*+\]|[^\]])*+\]|\\.",
    re.DOTALL,
)
_MENTIONS_PLACEHOLDER = re.compile(r"\x01|\\x01|\\u0001")
_SCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs")


def rewrite_escaped_literals(schema: Any) -> Any:
    """Return `schema`, or a list of schemas, with each `pattern` in it rewritten."""
    if isinstance(schema, list):
        return [rewrite_escaped_literals(member) for member in schema]
    if not isinstance(schema, dict):
        return schema
    rewritten = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMA_KEYWORDS:
            rewritten[keyword] = rewrite_escaped_literals(value)
        elif keyword in _SCHEMA_MAP_KEYWORDS:
            rewritten[keyword] = {name: rewrite_escaped_literals(member) for name, member in value.items()}
    original = schema.get("pattern", "")
    pattern = _ELEMENT.sub(lambda match: rf"[{match[0]}\x01]" if match["literal"] else match[0], original)
    if pattern == original or _MENTIONS_PLACEHOLDER.search(original):
        return rewritten
    return rewritten | {"pattern": pattern, "allOf": [*rewritten.get("allOf", ()), {"pattern": r"^[^\x01]*$"}]}
