"""`puna diff`."""

import sys


def command(a: str, b: str, /) -> None:
    """List the metadata keys and tensors that differ. Exits with 1 if there are any.

    Parameters
    ----------
    a
        A GGUF, any part of a split GGUF, a directory or a stored model.
    b
        The model to compare with. How either is split into files is ignored.
    """
    from puna.cli.output import sanitize_text
    from puna.tools.diff import diff_models

    has_differences = False
    for difference in diff_models(a, b):
        print(sanitize_text(difference), flush=True)
        has_differences = True
    if has_differences:
        sys.exit(1)
    print("The two are identical in metadata and tensors.")
