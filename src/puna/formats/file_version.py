"""Records which version of each file was opened, so that results derived from the files can be cached."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from puna.system.file_io import stat_file

_FINE_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000  # FAT's timestamp resolution


class FileVersion(NamedTuple):
    path: Path
    state: tuple[int, ...]  # includes ctime, which every write changes and no program can restore
    is_ambiguous: bool  # opened within a timestamp tick of a write, so another write might leave `state` unchanged

    def is_current(self) -> bool:
        try:
            return get_file_state(stat_file(self.path)) == self.state
        except OSError:
            return False


_recorded_versions = ContextVar[list[FileVersion] | None]("recorded_versions", default=None)


@contextmanager
def record_file_versions() -> Iterator[list[FileVersion]]:
    """Yield a list that receives the version of each `OpenFile` that this thread creates in the block."""
    versions: list[FileVersion] = []
    with _recorded_versions.set(versions):
        yield versions


def report_opened_file(path: Path, stat: os.stat_result) -> None:
    versions = _recorded_versions.get()
    if versions is not None:
        tick_ns = _FINE_TICK_NS if stat.st_ctime_ns % 10_000_000 else _COARSE_TICK_NS
        versions.append(FileVersion(path, get_file_state(stat), abs(time.time_ns() - stat.st_ctime_ns) < tick_ns))


def get_file_state(stat: os.stat_result) -> tuple[int, ...]:
    """Return the fields that identify a version of a file. The last is ctime."""
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
