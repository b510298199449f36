"""`puna import`."""

import sys
from pathlib import Path
from typing import Annotated, BinaryIO

from cyclopts import Parameter

from puna.cli.progress import show_progress
from puna.errors import ModelFileError, RequestError


def command(file: Annotated[str, Parameter(allow_leading_hyphen=True)], name: str | None = None, /) -> None:
    """Verify an archive from `puna export`, and add its model to the local store.

    Parameters
    ----------
    file
        The archive, or - for standard input.
    name
        The name to store it under, replacing any model of that name. By default, the name in the archive.
    """
    from puna.store import ModelName, Store
    from puna.store.archive import import_model

    requested_name = None if name is None else ModelName.parse(name)
    with _open_input(file) as source, show_progress() as report:
        model = import_model(Store(), source, "standard input" if file == "-" else file, requested_name, report)
    print(f"imported '{model.name}'")


def _open_input(file: str) -> BinaryIO:
    if file == "-":
        if sys.stdin.isatty():
            raise RequestError("standard input is a terminal. Name a file, or pipe `puna export NAME -` to it.")
        return sys.stdin.buffer
    try:
        return Path(file).open("rb")
    except OSError as error:
        raise ModelFileError(f"{file}: cannot read it: {error.strerror}. Check the path.") from error
