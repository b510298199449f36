"""Renaming, deleting and linking files, and the names that they may have."""

import errno
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

PARTIAL_FILE_PATTERN = r"\.puna-[0-9a-f]{16}\.partial"
_SHARING_TIMEOUT_SECONDS = 2.0
_SHARING_RETRY_SECONDS = 0.01


def make_partial_path(directory: Path) -> Path:
    """Return a new path in `directory` whose name matches PARTIAL_FILE_PATTERN."""
    return directory / f".puna-{os.urandom(8).hex()}.partial"


def is_valid_file_name(name: str) -> bool:
    """Return whether a file can have `name`. Windows rejects colons, trailing dots and device names such as NUL."""
    return sys.platform != "win32" or not (":" in name or os.path.isreserved(name))


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, even if either is open through `open_descriptor`.

    This is atomic, unless `target` stays open on Windows, where it then takes two renames.
    """
    if sys.platform != "win32":
        source.replace(target)
        return
    try:
        _retry_while_in_use(lambda: source.replace(target))
    except PermissionError:
        if not target.is_file():
            raise
        previous = target.rename(make_partial_path(target.parent))
        try:
            source.replace(target)
        except OSError:
            previous.rename(target)
            raise
        with suppress(OSError):
            previous.unlink()


def remove_file(path: Path) -> None:
    """Delete `path` if it exists, even if it is open through `open_descriptor`. Its name can be reused at once."""
    if sys.platform == "win32" and path.is_file():
        # Except on NTFS, a deleted file keeps its name until its last handle is closed.
        renamed_path = make_partial_path(path.parent)
        with suppress(FileNotFoundError):
            _retry_while_in_use(lambda: path.rename(renamed_path))
            renamed_path.unlink()
    else:
        path.unlink(missing_ok=True)


def create_symlink(link: Path, target: str) -> None:
    """Raise OSError where there are no symlinks. That includes Windows, where they need a privilege."""
    if sys.platform == "win32":
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP), str(link))
    link.symlink_to(target)


def hide_open_file(path: Path, descriptor: int) -> Path:
    """Delete `path`, and return another path that opens the file `descriptor`. Windows has none, so there it stays."""
    if sys.platform == "win32":
        return path
    path.unlink()
    return Path(f"/dev/fd/{descriptor}")


def _retry_while_in_use(operation: Callable[[], object]) -> None:
    """On Windows, a reader or a virus scanner that has a file open makes renaming it fail."""
    deadline = time.monotonic() + _SHARING_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            operation()
            return
        time.sleep(_SHARING_RETRY_SECONDS)
    operation()
