"""Gives a blob a file name: by a symlink, or where there are none, by a hard link or else a copy.

Those two do not tell which blob they are, so a hidden file beside each records the target that a symlink would have.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from puna.files import atomic_write
from puna.system import paths


def get_relative_link_target(target: Path, link: Path) -> str:
    """Return the relative path from the symlink `link` to `target`, which stays valid if the store is moved."""
    real_target = target.parent.resolve() / target.name
    try:
        return os.path.relpath(real_target, link.parent.resolve())
    except ValueError:  # they are on different drives
        return str(real_target)


def link_blob(link: Path, blob: Path) -> None:
    """Atomically make `link` give the contents of `blob`, unless it already does."""
    if _is_link_current(link, blob):
        return
    link.parent.mkdir(parents=True, exist_ok=True)
    target = get_relative_link_target(blob, link)
    temporary_link = link.with_name(f".{os.urandom(8).hex()}")
    try:
        try:
            paths.create_symlink(temporary_link, target)
        except OSError:
            with atomic_write(_get_record_path(link)) as record:
                record.write(os.fsencode(Path(target).as_posix()))
            _link_or_copy(temporary_link, blob)
        paths.replace_file(temporary_link, link)
    finally:
        temporary_link.unlink(missing_ok=True)


def resolve_link(path: Path) -> Path:
    """Return the file that `path` is a symlink to, or the blob that `link_blob` made it from. Otherwise `path`."""
    with suppress(OSError, ValueError):
        record_path = _get_record_path(path)
        if record_path.is_file():
            target = path.parent / os.fsdecode(record_path.read_bytes())
            if target.is_file():
                return target
    return Path(os.path.realpath(path))


def _get_record_path(link: Path) -> Path:
    return link.with_name(f".{link.name}.link")


def _is_link_current(link: Path, blob: Path) -> bool:
    """A hard link or a copy keeps the old contents when a corrupt blob is replaced."""
    if not link.exists():
        return False
    link_stat = link.stat()
    blob_stat = blob.stat()
    return link.is_symlink() or (link_stat.st_size, link_stat.st_mtime_ns) == (blob_stat.st_size, blob_stat.st_mtime_ns)


def _link_or_copy(link: Path, blob: Path) -> None:
    try:
        link.hardlink_to(blob)
    except OSError:
        shutil.copy2(blob, link)
