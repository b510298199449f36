"""Keeps a model's repacked weights on disk, so that later loads map them instead of reading and repacking the source.

A cached copy is verified by checksum at each load. Any failure here only causes the source to be read.
"""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from puna import settings
from puna.errors import PunaError
from puna.files import atomic_write
from puna.store.weight_cache_checksums import compute_checksum, compute_mapped_checksums, list_segments
from puna.store.weight_cache_files import Trailer, encode_trailer, read_trailer, reserve_space
from puna.system import file_io, file_mapping
from puna.system.memory import WEIGHT_CACHE_SUFFIX

log = logging.getLogger("puna")

MIN_CACHED_BYTES = 32 << 20  # smaller weights are repacked in milliseconds
_WRITE_DELAY_SECONDS = 2.0  # so that the write does not compete with the first prompt


class FileWeightCache:
    """The WeightCache of one load. The runner calls `map_weights`, and the loader then calls `finish_load`."""

    def __init__(
        self, source_paths: Sequence[Path], source_digest: str, is_source_unchanged: Callable[[], bool]
    ) -> None:
        """`source_digest` identifies the values of the tensors that are read from `source_paths`."""
        self.is_hit = False
        self._source_paths = [os.fsencode(path.resolve()) for path in source_paths]
        self._source_digest = source_digest
        self._is_source_unchanged = is_source_unchanged
        self._memory = memoryview(b"")
        self._path = Path()
        self._key = ""
        self._mapped_file: tuple[int, os.stat_result] | None = None  # its descriptor, and its status when verified
        self._needs_refill = False
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def map_weights(self, memory: memoryview, layout: str, code_fingerprint: str, thread_count: int) -> bool:
        """Each `layout` has its own file, which is replaced when the source or `code_fingerprint` changes."""
        if len(memory) < MIN_CACHED_BYTES:
            return False
        name = xxhash.xxh3_128_hexdigest(ascii((self._source_paths, layout)).encode())
        self._path = settings.get_weight_cache_directory() / f"{name}{WEIGHT_CACHE_SUFFIX}"
        self._key = xxhash.xxh3_128_hexdigest(f"{name} {self._source_digest} {code_fingerprint}".encode())
        self._memory = memory
        try:
            descriptor = file_io.open_descriptor(self._path)
        except OSError:
            return False
        close_file = weakref.finalize(self, os.close, descriptor)
        close_file.atexit = False  # the engine thread may still be running
        try:
            self.is_hit = self._map_and_verify(descriptor, thread_count)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            self._discard_file(str(error))
        if not self._mapped_file:
            close_file()
        return self.is_hit

    def finish_load(self) -> None:
        """Start writing the weights after a miss, or copying them to huge pages. The source must be verified."""
        if self._memory:
            # The interpreter waits for a write at exit, so that a short `puna run` also fills the cache.
            target = self._copy_to_huge_pages if self.is_hit else self._write_file
            self._thread = threading.Thread(target=target, name="puna-weight-cache", daemon=self.is_hit)
            self._thread.start()

    def is_stale(self) -> bool:
        """Return whether another program wrote to the mapped file after its verification. Deletion is harmless."""
        if self._mapped_file is None:
            return self._needs_refill
        descriptor, verified_stat = self._mapped_file
        stat = os.fstat(descriptor)
        return stat.st_mtime_ns != verified_stat.st_mtime_ns or stat.st_size != verified_stat.st_size

    def refill_weights(self, fill_memory: Callable[[], None]) -> None:
        self._join_thread()
        self._needs_refill = True
        self._discard_file("modified while in use")
        fill_memory()
        self._needs_refill = False

    def close(self) -> None:
        """Wait for a pending write, and release the weights."""
        self._closed.set()
        self._mapped_file = None
        self._join_thread()
        self._memory = memoryview(b"")

    def _join_thread(self) -> None:
        if self._thread:
            self._thread.join()

    def _map_and_verify(self, descriptor: int, thread_count: int) -> bool:
        stat = os.fstat(descriptor)
        trailer, size = read_trailer(descriptor)
        if trailer.key != self._key:
            return False
        if size != len(self._memory):
            raise ValueError(f"{size} bytes of weights, expected {len(self._memory)}")
        file_mapping.map_file_over(self._memory, descriptor)
        if compute_mapped_checksums(self._memory, self._key, stat, thread_count) != trailer.checksums:
            raise ValueError("checksum mismatch")
        self._mapped_file = (descriptor, stat) if file_mapping.MAPS_FILES else None
        with suppress(OSError):
            file_io.set_access_time(descriptor, time.time_ns())
        return True

    def _discard_file(self, cause: str) -> None:
        log.warning("%s: cannot use these cached weights (%s); reading the model's own files.", self._path, cause)
        self._mapped_file = None
        file_mapping.map_zeros_over(self._memory)
        with suppress(OSError):
            self._path.unlink()

    def _write_file(self) -> None:
        deadline = time.monotonic() + _WRITE_DELAY_SECONDS
        while time.monotonic() < deadline and threading.main_thread().is_alive() and not self._closed.is_set():
            self._closed.wait(0.05)
        directory = self._path.parent
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            if file_mapping.is_memory_backed(directory) or not self._is_source_unchanged():
                return
            if not reserve_space(len(self._memory)):
                log.debug("%s: no space for %d bytes of weights", directory, len(self._memory))
                return
            checksums = [compute_checksum(self._key, segment) for segment in list_segments(self._memory)]
            with atomic_write(self._path, mode=0o600, sync=False) as file:
                file.writelines(list_segments(self._memory))
                file.write(encode_trailer(Trailer(self._key, self._source_paths, checksums)))
            if not self._is_source_unchanged():  # `puna rm` skips a file that is still being written
                self._path.unlink(missing_ok=True)
        except (OSError, PunaError) as error:
            log.debug("the weights were not cached: %s", error)

    def _copy_to_huge_pages(self) -> None:
        """Not every file system maps huge pages, and decoding is slower without them."""
        if file_mapping.would_copy_gain_huge_pages(self._memory):
            with suppress(OSError):
                for segment in list_segments(self._memory):
                    if self._mapped_file and not self.is_stale():
                        file_mapping.copy_to_huge_pages(segment)
