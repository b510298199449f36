"""`puna merge`."""

from pathlib import Path


def command(part: Path, out: Path, /) -> None:
    """Merge the parts of a GGUF, verify the result by reading it back, and print its SHA-256.

    Parameters
    ----------
    part
        Any of the parts, or their directory.
    out
        The file to write. It must not exist.
    """
    from puna.cli.progress import show_progress
    from puna.tools.merge import merge_gguf

    with show_progress() as report:
        result = merge_gguf(part, out, report)
    print(f"{result.sha256}  {out}")
    print(f"{result.llama_cpp_sha256}  (as llama-gguf-split merges it, with the split keys left in)")
