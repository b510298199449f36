"""Verifies weight cache files. A command can start early, on the cores that are idle while it imports the engine."""

import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec
import xxhash

from puna import settings, system
from puna.formats.file_version import get_file_state
from puna.store.weight_cache_files import find_latest_file, read_trailer
from puna.system import file_io, file_mapping

SEGMENT_BYTES = 64 << 20  # the unit of checksums and copies; large, because a thread retakes the GIL after each
_MAX_EARLY_THREADS = 8

_early_checksums: dict[tuple[int, ...], list[int]] = {}  # by file state; the next load takes them


def list_segments(memory: memoryview) -> list[memoryview]:
    return [memory[start : start + SEGMENT_BYTES] for start in range(0, len(memory), SEGMENT_BYTES)]


def compute_checksum(key: str, segment: memoryview) -> int:
    hasher = xxhash.xxh3_64(key.encode())
    hasher.update(segment)  # releases the GIL
    return hasher.intdigest()


def compute_mapped_checksums(memory: memoryview, key: str, stat: os.stat_result, thread_count: int) -> list[int]:
    """Prefault `memory`, which maps the file with status `stat`, and return the checksum of each segment."""
    file_mapping.prefault_pages(memory)
    if checksums := _early_checksums.pop(get_file_state(stat), None):
        return checksums
    with ThreadPoolExecutor(thread_count, "puna-load") as pool:
        return list(pool.map(lambda segment: compute_checksum(key, segment), list_segments(memory)))


@contextmanager
def compute_checksums_early(source_path: Path) -> Iterator[None]:
    """During the block, compute the checksums of the file that last cached `source_path`, for the next load."""
    path = find_latest_file(source_path) if settings.get_weight_cache_bytes() else None
    with ExitStack() as stack:
        futures = []
        with suppress(OSError, ValueError, msgspec.DecodeError):  # the load reports a file that it cannot use
            if path:
                descriptor = stack.enter_context(file_io.open_shared(path)).fileno()
                state = get_file_state(os.fstat(descriptor))
                trailer, size = read_trailer(descriptor)
                pool = ThreadPoolExecutor(min(max(system.count_usable_cores() - 1, 1), _MAX_EARLY_THREADS), "puna-load")
                stack.callback(pool.shutdown, cancel_futures=True)
                futures = [
                    pool.submit(_hash_file_segment, descriptor, trailer.key, start, min(SEGMENT_BYTES, size - start))
                    for start in range(0, size, SEGMENT_BYTES)
                ]
        yield
        with suppress(OSError, ValueError):
            if futures:
                _early_checksums[state] = [future.result() for future in futures]


def _hash_file_segment(descriptor: int, key: str, offset: int, size: int) -> int:
    """The mapping is temporary, since the memory plan would count it."""
    segment = memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY, offset=offset))
    file_mapping.prefault_pages(segment)
    return compute_checksum(key, segment)
