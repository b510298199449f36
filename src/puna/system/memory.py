"""Memory limits, memory usage of processes, and allocation."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from puna.system import procfs
from puna.system.activity import list_descendants

WEIGHT_CACHE_SUFFIX = ".puna-weights"  # every step reads these mapped files, so their pages are not reclaimable
_MAX_CODE_BYTES = 150_000_000  # upper bound on the file-backed memory of Python and its libraries
_M_ARENA_MAX = -8
_NO_LIMIT = 1 << 60  # cgroup v1 reports "unlimited" as a number just under 2**63
_HUGE_PAGE_BYTES = 2 << 20


class MemoryLimit(NamedTuple):
    """One limit on this process's memory, and how many bytes can still be allocated under it."""

    free_bytes: int
    description: str  # for error messages
    total_bytes: int | None = None  # None unless the limit was configured explicitly
    is_shared: bool = True  # whether other processes count against it


def get_memory_limits(root_pid: int | None = None) -> list[MemoryLimit]:
    """Return the limits from physical memory, cgroups and rlimits.

    Page cache counts as free, except the cached weights that the tree of `root_pid`, or else this process, maps.
    """
    pids = _list_tree_pids(root_pid) if root_pid else [os.getpid()]
    weight_bytes = sum(map(_get_cached_weight_bytes, pids if root_pid else [None]))
    shared_limits = [MemoryLimit(_get_available_memory(pids), "the machine's available memory"), *_get_cgroup_limits()]
    return [
        *(limit._replace(free_bytes=max(limit.free_bytes - weight_bytes, 0)) for limit in shared_limits),
        *_get_rlimits(),
    ]


def get_resident_bytes(pid: int | None = None) -> int:
    """Return the RSS of `pid` (by default, this process) without reclaimable mapped weights, or 0 if it has exited."""
    if sys.platform == "linux":
        page_counts = procfs.read_words(Path(f"/proc/{pid or 'self'}/statm"))[1:3] or ["0", "0"]
        resident_bytes, file_backed_bytes = (int(count) * os.sysconf("SC_PAGE_SIZE") for count in page_counts)
        if file_backed_bytes <= _MAX_CODE_BYTES:
            return resident_bytes
        return resident_bytes - max(file_backed_bytes - _MAX_CODE_BYTES - _get_cached_weight_bytes(pid), 0)
    if sys.platform == "darwin":
        from puna.system import darwin

        return max(darwin.get_process_memory(pid or os.getpid()))  # RSS alone shrinks as pages are compressed
    import psutil

    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0


def get_tree_resident_bytes(pid: int) -> int:
    """Return the sum of `get_resident_bytes` over `pid` and its descendants."""
    return sum(map(get_resident_bytes, _list_tree_pids(pid)))


def _get_cached_weight_bytes(pid: int | None) -> int:
    """Return the size of the weight cache files that `pid` (by default, this process) maps. Linux only."""
    lines = procfs.read_lines(Path(f"/proc/{pid or 'self'}/maps"))
    address_ranges = (line.split()[0].split("-") for line in lines if WEIGHT_CACHE_SUFFIX in line)
    return sum(int(end, 16) - int(start, 16) for start, end in address_ranges)


def _list_tree_pids(pid: int) -> list[int]:
    return [pid, *list_descendants(pid)]


def set_oom_score_adj() -> None:
    """Make this process the first target of Linux's OOM killer. Does nothing on other systems."""
    if sys.platform == "linux":
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def limit_malloc_arenas(*, always: bool = False) -> None:
    """Use one malloc arena if an rlimit is set, or `always`.

    For each further arena, glibc reserves 64 MB of address space, whose free end `trim_heap` does not return.
    """
    if any(_get_rlimits()) or (always and sys.platform == "linux"):
        import ctypes

        with suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Return freed heap memory to the operating system. Only glibc retains it, and only glibc has `malloc_trim`."""
    if sys.platform == "linux":
        import ctypes

        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def map_anonymous_memory(size: int, use_huge_pages: bool = False) -> memoryview:
    """Map `size` bytes of zeroed, page-aligned memory. It is unmapped when the view is garbage-collected."""
    import ctypes
    import mmap

    use_huge_pages = use_huge_pages and size >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE")
    alignment_padding = _HUGE_PAGE_BYTES if use_huge_pages else 0
    flags: dict[str, Any] = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}
    try:
        memory = mmap.mmap(-1, max(size, 1) + alignment_padding, **flags)
    except OSError as error:
        raise MemoryError(f"the system refused {size:,} bytes") from error
    start = 0
    if use_huge_pages:
        start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % _HUGE_PAGE_BYTES
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE_BYTES)
    return memoryview(memory)[start : start + size]


def _get_available_memory(own_pids: list[int]) -> int:
    kilobytes = procfs.read_counters(procfs.ROOT / "proc/meminfo").get("MemAvailable")
    if kilobytes is not None:
        return kilobytes * 1024
    import psutil

    available_bytes = int(psutil.virtual_memory().available)
    if sys.platform == "darwin":
        from puna.system import darwin

        # psutil omits the active page cache, such as a model that was just pulled. puna's mapped files are in use.
        mapped_bytes = sum(max(rss - footprint, 0) for rss, footprint in map(darwin.get_process_memory, own_pids))
        return max(available_bytes, darwin.get_reclaimable_bytes() - mapped_bytes)
    return available_bytes


def _get_cgroup_limits() -> Iterator[MemoryLimit]:
    for cgroup in procfs.list_cgroups("memory"):
        limit_files = (cgroup / name for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        total_bytes = procfs.read_min_integer(*limit_files)
        if total_bytes is None or total_bytes >= _NO_LIMIT:
            continue
        used_bytes = procfs.read_min_integer(cgroup / "memory.current", cgroup / "memory.usage_in_bytes") or 0
        stat = procfs.read_counters(cgroup / "memory.stat")
        cache_bytes = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("inactive_file", "active_file"))
        free_bytes = max(total_bytes - max(used_bytes - cache_bytes, 0), 0)
        yield MemoryLimit(free_bytes, "the control group's memory limit", total_bytes)


def _get_rlimits() -> Iterator[MemoryLimit]:
    # macOS does not enforce these limits, and Windows has none.
    if sys.platform == "linux":
        import resource

        for rlimit, counter, description in (
            (resource.RLIMIT_AS, "VmSize", "the address-space limit (ulimit -v)"),
            (resource.RLIMIT_DATA, "VmData", "the data-segment limit (ulimit -d)"),
        ):
            total_bytes, _ = resource.getrlimit(rlimit)
            if total_bytes != resource.RLIM_INFINITY:
                used_bytes = procfs.read_counters(Path("/proc/self/status")).get(counter, 0) * 1024
                yield MemoryLimit(max(total_bytes - used_bytes, 0), description, total_bytes, is_shared=False)
