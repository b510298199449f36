"""Writes a GGUF and verifies it by reading it back from disk."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, BinaryIO

from puna import system
from puna.errors import DiskError, RequestError
from puna.files import atomic_write
from puna.formats import checksum
from puna.formats.gguf import MetadataValue, compute_gguf_size, write_gguf
from puna.formats.gguf.writer import Writable
from puna.protocol import Progress
from puna.store import ProgressCallback
from puna.system import file_io

if TYPE_CHECKING:
    from puna.formats.tensor import Tensor

_READ_CHUNK_BYTES = 1 << 20
_FLUSH_INTERVAL_BYTES = 32 << 20


@dataclass(frozen=True)
class GgufLayout:
    """Everything that determines the bytes of a GGUF file."""

    entries: list[tuple[str, MetadataValue]]
    tensors: Mapping[str, Tensor]
    version: int = 3
    padded: bool = True  # whether alignment padding follows the last tensor

    def write(self, out: Writable) -> None:
        write_gguf(out, self.entries, self.tensors, version=self.version, pad_end=self.padded)

    def compute_sha256(self, stop_event: Event | None = None) -> str:
        """Return the SHA-256 of the file that `write` would produce. Setting `stop_event` cancels the work."""
        sink = _HashSink(stop_event or Event())
        self.write(sink)
        return sink.hasher.hexdigest()


class _HashSink:
    def __init__(self, stop_event: Event) -> None:
        self.hasher = hashlib.sha256()
        self._stop_event = stop_event

    def write(self, data: bytes | memoryview, /) -> None:
        if self._stop_event.is_set():
            raise CancelledError
        self.hasher.update(data)


def require_writable_directory(path: Path) -> None:
    """Raise if no file can be created beside `path`. It is called before long work whose result would be lost."""
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise DiskError(f"{path}: cannot write it: {error.strerror}. Check the directory.") from None


def require_new_path(path: Path) -> None:
    if os.path.lexists(path):
        raise RequestError(f"{path} already exists, and puna does not overwrite files. Remove it or use another name.")


@contextmanager
def write_and_verify(path: Path, layout: GgufLayout, report: ProgressCallback) -> Iterator[str]:
    """Write `layout`, read it back and yield its SHA-256. It is renamed to `path` only if the `with` block succeeds."""
    require_new_path(path)
    with atomic_write(path) as file:
        writer = _HashingWriter(file, f"writing {path.name}", compute_gguf_size(layout.entries, layout.tensors), report)
        layout.write(writer)
        file.flush()
        file_io.sync_file(file.fileno())
        report(Progress(writer.status, total=writer.written_bytes, completed=writer.written_bytes))
        sha256 = hashlib.sha256()
        read_hasher = checksum.Hash()
        completed_bytes = 0
        for data in read_from_disk(file):
            sha256.update(data)
            read_hasher.update(data)
            completed_bytes += len(data)
            report(Progress(f"reading back {path.name}", total=writer.written_bytes, completed=completed_bytes))
        if read_hasher.digest() != writer.hasher.digest():
            raise DiskError(
                f"{path}: the data read back differs from the data written, so the file was removed. "
                "The disk or the memory may be failing; try another disk."
            )
        yield sha256.hexdigest()


def read_from_disk(file: BinaryIO) -> Iterator[bytes]:
    """Yield the contents of a synced `file`, bypassing the page cache."""
    system.drop_page_cache(file)
    offset = 0
    while data := file_io.read_at(file.fileno(), _READ_CHUNK_BYTES, offset):
        offset += len(data)
        yield data


class _HashingWriter:
    def __init__(self, file: BinaryIO, status: str, total: int, report: ProgressCallback) -> None:
        self.hasher = checksum.Hash()
        self.written_bytes = 0
        self.status = status
        self._file = file
        self._total = total
        self._report = report
        system.drop_page_cache(file)

    def write(self, data: bytes | memoryview, /) -> None:
        self.hasher.update(data)
        self._file.write(data)
        previous_bytes = self.written_bytes
        self.written_bytes += len(data)
        if previous_bytes // _FLUSH_INTERVAL_BYTES != self.written_bytes // _FLUSH_INTERVAL_BYTES:
            system.drop_page_cache(self._file)  # starts writeback now, so that the final fsync is short
            self._report(Progress(self.status, total=self._total, completed=self.written_bytes))
