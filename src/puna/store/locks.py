"""File locks that coordinate concurrent store writers. The OS releases a lock when its process exits."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from puna.store.layout import StoreLayout, list_directory

if TYPE_CHECKING:
    from filelock import BaseFileLock


def create_file_lock(path: Path) -> BaseFileLock:
    from filelock import FileLock  # slow to import, and readers need no lock

    return FileLock(path, thread_local=False)


def try_acquire_lock(lock: BaseFileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except TimeoutError:
        return False
    return True


def create_store_lock(layout: StoreLayout) -> BaseFileLock:
    """Return the store-wide lock. It is held briefly, to commit a manifest or to pin or delete a blob."""
    layout.private.mkdir(parents=True, exist_ok=True)
    return create_file_lock(layout.private / "store.lock")


@contextmanager
def acquire_writer_directory(layout: StoreLayout) -> Iterator[Path]:
    """Yield a locked temporary directory for one writer. An empty file in it that is named like a blob pins it."""
    directory = layout.create_staging_directory(layout.blobs, "writers") / os.urandom(8).hex()
    with create_store_lock(layout):
        # A killed writer may have left a large, unusable file, such as a partly converted model.
        _, stale_directories = list_writer_directories(layout)
        for stale_directory in stale_directories:
            shutil.rmtree(stale_directory, ignore_errors=True)
        directory.mkdir()
        lock = create_file_lock(directory / "lock")
        lock.acquire()
    try:
        yield directory
    finally:
        lock.release()
        shutil.rmtree(directory, ignore_errors=True)


def list_writer_directories(layout: StoreLayout) -> tuple[list[Path], list[Path]]:
    """Return the directories of active writers and those of killed writers. The caller holds the store lock."""
    active: list[Path] = []
    stale: list[Path] = []
    for directory in list_directory(layout.create_staging_directory(layout.blobs, "writers")):
        lock = create_file_lock(directory / "lock")
        if not (directory / "lock").exists():
            stale.append(directory)
        elif try_acquire_lock(lock):
            lock.release()
            stale.append(directory)
        else:
            active.append(directory)
    return active, stale
