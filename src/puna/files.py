"""Atomic file writes, and digests of source code for cache keys."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from puna import system
from puna.errors import DiskError
from puna.system import file_io, paths


@contextmanager
def atomic_write(
    path: Path, *, staging_directory: Path | None = None, mode: int = 0o666, sync: bool = True
) -> Iterator[BinaryIO]:
    """Yield a temporary file that is renamed to `path` if the block succeeds, and deleted otherwise.

    The file is created in `staging_directory`, which must be on the same file system and defaults to `path.parent`.
    `sync=False` skips fsync, so a power failure may corrupt the file. Use it only for caches that verify their data.
    Temporary files that killed processes left in that directory are deleted first.
    """
    directory = staging_directory or path.parent
    remove_stale_partial_files(directory)
    temp_path = paths.make_partial_path(directory)
    try:
        with _create_locked_file(temp_path, mode) as file:
            yield file
            file.flush()
            if sync:
                file_io.sync_file(file.fileno())
            paths.replace_file(temp_path, path)  # before the lock is released
    except OSError as error:
        raise DiskError(
            f"{path}: cannot write it: {error.strerror}. Check the directory and its free space."
        ) from error
    finally:
        if os.path.lexists(temp_path):
            temp_path.unlink(missing_ok=True)


@contextmanager
def create_scratch_file(directory: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """Yield a new file, and a path by which a library can open it during the block.

    The file is deleted when its last user closes it. On Windows, if a library keeps it open, the next call deletes it.
    """
    remove_stale_partial_files(directory)
    path = paths.make_partial_path(directory)
    try:
        with _create_locked_file(path, 0o600) as file:
            yield file, paths.hide_open_file(path, file.fileno())
    finally:
        with suppress(OSError):
            path.unlink()


def remove_stale_partial_files(directory: Path) -> None:
    """Delete the temporary files of `atomic_write` in `directory` that no running process has locked."""
    with suppress(OSError):
        for path in directory.glob(".puna-*.partial"):
            with suppress(OSError):
                if re.fullmatch(paths.PARTIAL_FILE_PATTERN, path.name) and path.is_file(follow_symlinks=False):
                    _remove_if_unlocked(path)


@functools.cache
def hash_sources(path: Path) -> str:
    """Hash one file, or every Python file under a directory."""
    import xxhash

    files = [path] if path.is_file() else sorted(path.rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


def _remove_if_unlocked(path: Path) -> None:
    with file_io.open_shared(path) as file:
        if system.lock_file(file.fileno(), is_shared=True, blocking=False):
            path.unlink()


def _create_locked_file(path: Path, mode: int) -> BinaryIO:
    while True:
        file = open(path, "x+b", opener=lambda name, flags: file_io.open_descriptor(name, flags, mode))  # noqa: SIM115
        system.lock_file(file.fileno())
        if os.path.lexists(path):
            return file
        file.close()  # another process deleted the file as stale before it was locked
