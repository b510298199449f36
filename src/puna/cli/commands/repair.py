"""`puna repair`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter


def command(
    file: Path,
    out: Path,
    /,
    *,
    good: Annotated[Path | None, Parameter(name="--from")] = None,
    edits: Annotated[list[str] | None, Parameter(name="--set", negative=(), json_list=False)] = None,
    removals: Annotated[list[str] | None, Parameter(name="--unset", negative=(), json_list=False)] = None,
    overwrite: Annotated[list[str] | None, Parameter(negative=(), json_list=False)] = None,
    reseal: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Write a copy of a GGUF that strict readers accept, and list the changes.

    Parameters
    ----------
    file
        A GGUF, or any part of a split GGUF. It is not modified.
    out
        The file to write. It must not exist.
    good
        An intact copy of the model, or any of its parts, from which corrupt tensors are replaced.
    edits
        KEY=VALUE, where the value is JSON, plain text or @FILE. May be repeated.
    removals
        A metadata key to remove. May be repeated.
    overwrite
        With --from, also replace tensors that differ without provable corruption, if their names match this glob
        pattern. May be repeated.
    reseal
        Accept the tensors as they are, and recompute their checksums.
    """
    from puna.cli.output import sanitize_text
    from puna.cli.progress import show_progress
    from puna.tools.repair import repair_gguf

    with show_progress() as report:
        result = repair_gguf(
            file,
            out,
            reference=good,
            edits=edits or (),
            removals=removals or (),
            overwrite=overwrite or (),
            reseal=reseal,
            report=report,
        )
    for change in result.changes or ["nothing needed repair"]:
        print(sanitize_text(change))
    print(f"{result.sha256}  {out}")
