"""A partly downloaded blob, and its `.parts` file, which records the completed bytes of each part.

Progress is recorded after every write, so a killed process loses only the data in its socket buffers.
After a power failure the record may be ahead of the data, which digest verification detects.
"""

import os
import struct
import threading
from pathlib import Path

from puna.system import file_io
from puna.system.paths import remove_file

MIN_PART_BYTES = 8 << 20
MAX_PART_BYTES = 15 << 20  # also bounds the data that a kill loses per connection, for any socket buffer size

_HEADER = struct.Struct("<QQ")  # blob size, part size
_COUNT = struct.Struct("<Q")


def get_part_size(size: int) -> int:
    # Small parts in order keep the hashing close behind the writes, so that it reads from the page cache.
    return min(max(size // 16, MIN_PART_BYTES), MAX_PART_BYTES)


def read_part_progress(path: Path, size: int) -> list[int]:
    """Return the number of completed bytes in each part of the download at `path`."""
    part_size = get_part_size(size)
    starts = range(0, size, part_size)
    try:
        with file_io.open_shared(path.with_suffix(".parts")) as file:
            record = file.read()
        file_size = path.stat().st_size
    except FileNotFoundError:
        return [0] * len(starts)
    if len(record) != _HEADER.size + _COUNT.size * len(starts) or _HEADER.unpack_from(record) != (size, part_size):
        return [0] * len(starts)
    counts = (count for (count,) in _COUNT.iter_unpack(record[_HEADER.size :]))
    data_end = min(size, file_size)
    return [max(min(count, part_size, data_end - start), 0) for count, start in zip(counts, starts, strict=True)]


def delete_partial_blob(path: Path) -> None:
    for file in (path.with_suffix(".parts"), path):
        remove_file(file)


class PartialBlob:
    """Thread-safe. Writes after `close` are discarded, so the caller need not join a stalled connection's thread."""

    def __init__(self, path: Path, size: int) -> None:
        self.size = size
        self.part_size = get_part_size(size)
        self.part_progress = read_part_progress(path, size)
        if not any(self.part_progress):
            delete_partial_blob(path)
        self._lock = threading.Lock()
        self._is_closed = False
        with path.with_suffix(".parts").open("wb") as record:
            record.write(_HEADER.pack(size, self.part_size) + b"".join(map(_COUNT.pack, self.part_progress)))
        self._progress_fd = file_io.open_descriptor(path.with_suffix(".parts"), os.O_WRONLY)
        self._data_fd = file_io.open_descriptor(path, os.O_RDWR | os.O_CREAT, 0o644)

    @property
    def completed(self) -> int:
        return sum(self.part_progress)

    def get_missing_range(self, part_index: int) -> range:
        return range(
            part_index * self.part_size + self.part_progress[part_index],
            min((part_index + 1) * self.part_size, self.size),
        )

    def find_first_gap(self, offset: int) -> int:
        """Return the offset of the first missing byte. All bytes before `offset` must be complete."""
        parts = range(offset // self.part_size, len(self.part_progress))
        return next((gap.start for gap in map(self.get_missing_range, parts) if gap), self.size)

    def write(self, offset: int, data: bytes) -> int:
        """Write the bytes of `data` that extend the completed prefix of a part, and return their count."""
        view = memoryview(data)
        total_written = 0
        with self._lock:
            last = min(offset + len(data), self.size) - 1
            for part_index in range(offset // self.part_size, last // self.part_size + 1):
                while not self._is_closed:
                    gap = self.get_missing_range(part_index)
                    if not gap or not offset <= gap.start <= last:
                        break
                    written = file_io.write_at(self._data_fd, view[gap.start - offset : gap.stop - offset], gap.start)
                    self.part_progress[part_index] += written
                    total_written += written
                    record_offset = _HEADER.size + part_index * _COUNT.size
                    file_io.write_at(self._progress_fd, _COUNT.pack(self.part_progress[part_index]), record_offset)
        return total_written

    def read(self, offset: int, size: int) -> bytes:
        return file_io.read_at(self._data_fd, size, offset)

    def start_writeback(self, offset: int, size: int) -> None:
        """Start writeback of a range that is already hashed, which shortens the final fsync."""
        file_io.start_writeback(self._data_fd, offset, size)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            os.close(self._data_fd)
            os.close(self._progress_fd)
