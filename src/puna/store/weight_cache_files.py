"""The files of the weight cache: their format, their size limit and their eviction.

A file holds the repacked weights from offset 0, so that they map at huge page boundaries, then a MessagePack trailer,
then the trailer's length. Its access time is set at each use, and its modification time never changes.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from puna import settings
from puna.files import remove_stale_partial_files
from puna.system.file_io import open_shared, read_at, set_access_time
from puna.system.memory import WEIGHT_CACHE_SUFFIX

MIN_FREE_DISK_BYTES = 5_000_000_000  # a write leaves at least this much free, and at least the file's own size
_LENGTH_BYTES = 4
_MAX_TRAILER_BYTES = 1 << 24


class Trailer(msgspec.Struct):
    key: str  # a digest of everything that the weights depend on
    source_paths: list[bytes]
    checksums: list[int]  # one per segment


def encode_trailer(trailer: Trailer) -> bytes:
    data = msgspec.msgpack.encode(trailer)
    return data + len(data).to_bytes(_LENGTH_BYTES)


def read_trailer(descriptor: int) -> tuple[Trailer, int]:
    """Return the file's trailer and the size of the weights before it. Raise ValueError or DecodeError if malformed."""
    end = os.fstat(descriptor).st_size - _LENGTH_BYTES
    length = int.from_bytes(read_at(descriptor, _LENGTH_BYTES, max(end, 0)))
    if length > min(end, _MAX_TRAILER_BYTES):
        raise ValueError(f"the trailer length {length} is out of range")
    return msgspec.msgpack.decode(read_at(descriptor, length, end - length), type=Trailer), end - length


def find_latest_file(source_path: Path) -> Path | None:
    """Return the most recently used file that caches the GGUF `source_path`."""
    with suppress(OSError):
        source = os.fsencode(source_path.resolve())
        paths = sorted(_list_files(), key=lambda path: path.stat().st_atime_ns, reverse=True)
        return next((path for path in paths if source in _read_source_paths(path)), None)
    return None


def remove_orphaned_files() -> None:
    """Delete the files that are malformed, or whose model has been deleted."""
    remove_stale_partial_files(settings.get_weight_cache_directory())
    for path in _list_files():
        with suppress(OSError):
            source_paths = _read_source_paths(path)
            if not source_paths or not all(map(os.path.exists, source_paths)):
                path.unlink()


def reserve_space(size: int) -> bool:
    """Evict the least recently used files until `size` more bytes fit. If that cannot help, evict none."""
    remove_orphaned_files()
    files = sorted(((path.stat(), path) for path in _list_files()), key=lambda file: file[0].st_atime_ns)
    used_bytes = sum(stat.st_size for stat, _ in files)
    disk_bytes = used_bytes + shutil.disk_usage(settings.get_weight_cache_directory()).free
    capacity = min(settings.get_weight_cache_bytes(), disk_bytes - max(MIN_FREE_DISK_BYTES, size))
    if size > capacity:
        return False
    for stat, path in files:
        if used_bytes + size <= capacity:
            break
        path.unlink(missing_ok=True)
        used_bytes -= stat.st_size
    return True


def _list_files() -> list[Path]:
    return [path for path in settings.get_weight_cache_directory().glob(f"*{WEIGHT_CACHE_SUFFIX}") if path.is_file()]


def _read_source_paths(path: Path) -> list[bytes]:
    """Return the model files that `path` caches, or none if it is malformed."""
    with open_shared(path) as file:
        stat = os.fstat(file.fileno())
        try:
            trailer, _ = read_trailer(file.fileno())
        except ValueError, msgspec.DecodeError:
            return []
        if os.fstat(file.fileno()).st_atime_ns != stat.st_atime_ns:  # this read is not a use
            set_access_time(file.fileno(), stat.st_atime_ns)
    return trailer.source_paths
