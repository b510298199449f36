"""`puna check`."""

import sys
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

if TYPE_CHECKING:
    from puna.tools.check import CheckResult

_MAX_LINES_PER_LABEL = 20


def command(*targets: str, sha256: str | None = None, json: Annotated[bool, Parameter(negative=())] = False) -> None:
    """Check models for corruption. Exits with 1 if any is found.

    Parameters
    ----------
    targets
        Files, parts of split GGUFs, directories or stored models. By default, the whole store.
    sha256
        The expected SHA-256. For a split model it may be that of the file merged by puna or by llama.cpp.
    json
        Print a JSON list with an object for each model.
    """
    import msgspec

    from puna.cli.output import sanitize_text
    from puna.cli.progress import show_progress
    from puna.store import ignore_progress
    from puna.tools.check import check_models

    with show_progress() as report:
        results = list(check_models(targets, sha256, report if sys.stderr.isatty() else ignore_progress))
    if json:
        import json as standard_json

        print(standard_json.dumps(msgspec.to_builtins(results), indent=2))
    else:
        print(sanitize_text("\n\n".join(map(_format_result, results)) or "The store holds no models."))
    if not all(result.ok for result in results):
        sys.exit(1)


def _format_result(result: CheckResult) -> str:
    lines = [f"{result.target}: {'no damage found' if result.ok else 'FAILED'}"]
    has_corrupt_tensors = any(": tensor " in error for error in result.errors)
    repair_hint = "download it again, or repair a GGUF with `puna repair FILE OUT --from GOOD`"
    messages_by_label = {
        "error": result.errors,
        "next": [repair_hint] if has_corrupt_tensors else [],
        "warning": result.warnings,
        "proved": result.verified,
        "not proved": result.unverified,
    }
    for label, messages in messages_by_label.items():
        lines += [f"  {label:<11}{message}" for message in messages[:_MAX_LINES_PER_LABEL]]
        omitted_count = len(messages) - _MAX_LINES_PER_LABEL
        if omitted_count > 0:
            lines.append(f"  {label:<11}and {omitted_count} more; --json lists them")
    lines += [f"  {'sha256':<11}{digest}  {file}" for file, digest in result.sha256.items()]
    if result.content_digest:
        lines.append(f"  {'content':<11}{result.content_digest}")
    return "\n".join(lines)
