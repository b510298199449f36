"""The macOS calls that Python and psutil do not expose: `sysctl` values and a process's memory footprint."""

import ctypes
import functools
import mmap
import sys
from typing import Any

_MAX_SYSCTL_BYTES = 256
_RUSAGE_INFO_V0 = 0


class _ResourceUsage(ctypes.Structure):
    """`struct rusage_info_v0`."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("counters", ctypes.c_uint64 * 6),
        ("resident_size", ctypes.c_uint64),
        ("phys_footprint", ctypes.c_uint64),
        ("times", ctypes.c_uint64 * 2),
    )


def read_sysctl_integer(name: str) -> int:
    """Return an unsigned value of any width, or 0 if `name` does not exist."""
    return int.from_bytes(_read_sysctl(name), sys.byteorder)


def read_sysctl_string(name: str) -> str:
    return _read_sysctl(name).rstrip(b"\0").decode(errors="replace")


def count_performance_cores() -> int:
    """Return the number of physical cores that are not efficiency cores."""
    levels = [f"hw.perflevel{index}" for index in range(read_sysctl_integer("hw.nperflevels"))]
    fast_levels = [level for level in levels if read_sysctl_string(f"{level}.name") != "Efficiency"]
    core_count = sum(read_sysctl_integer(f"{level}.physicalcpu") for level in fast_levels)
    return core_count or read_sysctl_integer("hw.physicalcpu")


def get_reclaimable_bytes() -> int:
    """Return the size of the free and file-backed pages, which can be allocated without compression or swapping."""
    return mmap.PAGESIZE * sum(map(read_sysctl_integer, ("vm.page_free_count", "vm.page_pageable_external_count")))


def get_process_memory(pid: int) -> tuple[int, int]:
    """Return the RSS and the footprint of `pid`, or zeros if it has exited.

    The footprint includes compressed and swapped pages, but not the clean pages of mapped files.
    """
    usage = _ResourceUsage()
    if _load_libsystem().proc_pid_rusage(pid, _RUSAGE_INFO_V0, ctypes.pointer(usage)):
        return 0, 0
    return usage.resident_size, usage.phys_footprint


def _read_sysctl(name: str) -> bytes:
    value = ctypes.create_string_buffer(_MAX_SYSCTL_BYTES)
    size = ctypes.c_size_t(len(value))
    if _load_libsystem().sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0)):
        return b""
    return value.raw[: size.value]


@functools.cache
def _load_libsystem() -> Any:
    return ctypes.CDLL("/usr/lib/libSystem.B.dylib")
