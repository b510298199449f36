"""`puna split`."""

import sys
from pathlib import Path

from puna.units import parse_size


def command(file: Path, prefix: Path, /, *, max_size: str | None = None, max_tensors: int | None = None) -> None:
    """Split a GGUF into parts, verify them by reading them back, and print their SHA-256 sums.

    Parameters
    ----------
    file
        A GGUF, or any part of a split GGUF.
    prefix
        The parts are named PREFIX-00001-of-00003.gguf and so on.
    max_size
        The maximum size of a part, such as 200M or 48G.
    max_tensors
        The maximum number of tensors in a part.
    """
    from puna.cli.progress import show_progress
    from puna.tools.split import split_gguf

    max_bytes = None if max_size is None else parse_size(max_size, "--max-size")
    with show_progress() as report:
        result = split_gguf(file, prefix, max_size=max_bytes, max_tensors=max_tensors, report=report)
    for path, sha256 in result.sha256.items():
        print(f"{sha256}  {path}")
    if not result.is_reversible:
        print(
            f"Note: {file} has an unusual layout. Merging the parts gives the same metadata and tensors in the "
            "standard layout, and so another SHA-256.",
            file=sys.stderr,
        )
