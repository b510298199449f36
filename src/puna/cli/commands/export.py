"""`puna export`."""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, BinaryIO

from cyclopts import Parameter

from puna.cli.progress import show_progress
from puna.errors import DiskError, RequestError
from puna.files import atomic_write, remove_stale_partial_files
from puna.units import format_size


def command(
    model: str,
    file: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    force: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Write a model from the local store, with its template, parameters and adapters, as one verified archive.

    Parameters
    ----------
    model
        A stored model.
    file
        The archive to write, or - for standard output.
    force
        Replace the file if it exists.
    """
    from puna.store import Store
    from puna.store.archive import export_model

    store = Store()
    stored_model = store.get_model(model)
    try:
        with _open_output(file, stored_model.manifest.size, force) as output, show_progress() as report:
            export_model(store, stored_model, output, report)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DiskError(f"{file}: cannot write it: {error.strerror}. Check the path and its free space.") from error
    print(f"exported '{stored_model.name}' ({format_size(stored_model.manifest.size)})", file=sys.stderr)


def _open_output(file: str, size: int, force: bool) -> AbstractContextManager[BinaryIO]:
    from puna.store.writer import require_disk_space

    if file in ("-", "/dev/stdout"):
        if sys.stdout.isatty():
            raise RequestError("cannot write a binary archive to a terminal. Name a file, or pipe to `puna import -`.")
        return nullcontext(sys.stdout.buffer)
    path = Path(file)
    if path.exists() and not path.is_file():
        return path.open("wb")  # a named pipe or a device, which `atomic_write` would replace
    if path.exists() and not force:
        raise RequestError(f"{path} exists. Name another file, or pass --force to replace it.")
    remove_stale_partial_files(path.parent)
    require_disk_space(path.parent, size, file, "write it to a larger disk")
    return atomic_write(path)
