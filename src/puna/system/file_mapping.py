"""Replaces anonymous memory with a file mapping and back, at a fixed address, so that pointers into it stay valid.

Windows cannot map over allocated memory, so there the file is read into it instead.
"""

import ctypes
import errno
import functools
import mmap
import os
import sys
from itertools import dropwhile
from pathlib import Path

from puna.system import procfs
from puna.system.file_io import read_into

MAPS_FILES = sys.platform != "win32"  # if false, `memory` does not depend on the file after `map_file_over`

_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22
_MREMAP_MAYMOVE_FIXED = 3
_HUGE_PAGE_BYTES = 2 << 20
_MIN_HUGE_FRACTION = 0.98  # in a virtual machine, small pages can take 1.8 times as long to stream


def map_file_over(memory: memoryview, descriptor: int) -> None:
    """Map the start of the file `descriptor`, read-only, over `memory`, which is from `map_anonymous_memory`."""
    if sys.platform == "win32":
        offset = 0
        while byte_count := read_into(descriptor, memory[offset:], offset):
            offset += byte_count
    else:
        _map_fixed(memory, mmap.PROT_READ, mmap.MAP_SHARED, descriptor)


def map_zeros_over(memory: memoryview) -> None:
    """Undo `map_file_over`: `memory` becomes writable, zeroed and anonymous."""
    if sys.platform == "win32":
        ctypes.memset(_get_address(memory), 0, len(memory))
    else:
        _map_fixed(memory, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1)


def release_pages(mapping: mmap.mmap) -> None:
    """Remove the pages of a shared file mapping from the resident set. Windows trims its working sets by itself."""
    if sys.platform != "win32":
        mapping.madvise(mmap.MADV_DONTNEED)


def prefault_pages(memory: memoryview) -> None:
    """Read in the pages of a file mapping. From Linux 5.14, a read error raises OSError instead of a later SIGBUS."""
    _request_huge_pages(_get_address(memory), len(memory))
    if sys.platform == "linux" and _load_libc().madvise(_get_address(memory), len(memory), _MADV_POPULATE_READ):
        if ctypes.get_errno() != errno.EINVAL:
            raise _build_os_error()


def would_copy_gain_huge_pages(memory: memoryview) -> bool:
    """Return whether huge pages are enabled, and too little of the prefaulted file mapping `memory` has them."""
    modes = procfs.read_words(procfs.ROOT / "sys/kernel/mm/transparent_hugepage/enabled")
    if not modes or "[never]" in modes:
        return False
    header = f"{_get_address(memory):08x}-"
    lines = dropwhile(lambda line: not line.startswith(header), procfs.read_lines(Path("/proc/self/smaps")))
    huge_kilobytes = next((int(line.split()[1]) for line in lines if line.startswith("FilePmdMapped:")), 0)
    return huge_kilobytes * 1024 < _MIN_HUGE_FRACTION * (len(memory) - _HUGE_PAGE_BYTES)


def copy_to_huge_pages(memory: memoryview) -> None:
    """Atomically replace a huge-page-aligned part of a file mapping with a copy. Other threads may read it meanwhile.

    Linux only.
    """
    libc = _load_libc()
    size = len(memory)
    padded_size = size + 2 * _HUGE_PAGE_BYTES
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    start = libc.mmap(None, padded_size, protection, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
    if start == -1:
        raise _build_os_error()
    copy_address = start + _HUGE_PAGE_BYTES - start % _HUGE_PAGE_BYTES
    copy_end = copy_address + size + -size % mmap.PAGESIZE
    # The padding is unmapped first: after `mremap`, another thread may allocate the vacated addresses.
    libc.munmap(start, copy_address - start)
    libc.munmap(copy_end, start + padded_size - copy_end)
    _request_huge_pages(copy_address, size)
    ctypes.memmove(copy_address, _get_address(memory), size)
    if libc.mremap(copy_address, size, size, _MREMAP_MAYMOVE_FIXED, _get_address(memory)) == -1:
        error = _build_os_error()
        libc.munmap(copy_address, size)
        raise error


def is_memory_backed(directory: Path) -> bool:
    """Return whether `directory` is on a Linux file system that stores its files in RAM."""
    if sys.platform != "linux":
        return False
    device = directory.stat().st_dev
    device_id = f"{os.major(device)}:{os.minor(device)}"
    mounts = (line.partition(" - ") for line in procfs.read_lines(procfs.ROOT / "proc/self/mountinfo"))
    return any(mount.split()[2] == device_id and source.startswith(("tmpfs ", "ramfs ")) for mount, _, source in mounts)


def _map_fixed(memory: memoryview, protection: int, flags: int, descriptor: int) -> None:
    address = _get_address(memory)
    if _load_libc().mmap(address, len(memory), protection, flags | _MAP_FIXED, descriptor, 0) == -1:
        raise _build_os_error()
    _request_huge_pages(address, len(memory))


def _request_huge_pages(address: int, size: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _load_libc().madvise(address, size, mmap.MADV_HUGEPAGE)


def _get_address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _build_os_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def _load_libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    memory_range = (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = (*memory_range, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = memory_range
    libc.madvise.argtypes = (*memory_range, ctypes.c_int)
    if sys.platform == "linux":
        libc.mremap.argtypes = (*memory_range, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
        libc.mremap.restype = ctypes.c_ssize_t
    return libc
