"""The memory that a process may still allocate: the minimum over all system limits and PUNA_MAX_MEMORY."""

import math
from collections.abc import Callable
from typing import ClassVar

from puna import settings, system
from puna.system import MemoryLimit
from puna.units import format_size

RESERVED_BYTES = 20_000_000  # left free under every limit, for requests in flight
# Cached prefixes leave this much free for large requests and subprocesses. A freed KV block stays resident.
_MAX_HEADROOM_BYTES = 400_000_000
_HEADROOM_FRACTION = 0.25  # of a configured limit


def get_process_limits(root_pid: int | None) -> list[MemoryLimit]:
    """Return the system's limits and PUNA_MAX_MEMORY, which counts the tree of `root_pid`, or else this process."""
    limits = system.get_memory_limits(root_pid)
    if max_bytes := settings.get_max_memory():
        used_bytes = system.get_tree_resident_bytes(root_pid) if root_pid else system.get_resident_bytes()
        limits.append(MemoryLimit(max_bytes - used_bytes, "PUNA_MAX_MEMORY", max_bytes))
    return limits


def describe_limit(limit: MemoryLimit) -> str:
    return f"{limit.description} of {format_size(limit.total_bytes)}" if limit.total_bytes else limit.description


class MemoryBudget:
    default_root_pid: ClassVar[int | None] = None  # the server's pid, in a subprocess that runs one of its tasks

    def __init__(self, root_pid: int | None = None, evict_idle_model: Callable[[], bool] = lambda: False) -> None:
        """PUNA_MAX_MEMORY applies to the process tree of `root_pid`, or to this process alone if that is None.

        `evict_idle_model` unloads an idle model, and returns False if there is none.
        """
        self._root_pid = root_pid or self.default_root_pid
        self._evict_idle_model = evict_idle_model
        self._granted_bytes = 0
        system.limit_malloc_arenas()

    def get_limits(self) -> list[MemoryLimit]:
        return get_process_limits(self._root_pid)

    def can_grow_to(self, resident_bytes: int, *, is_optional: bool = False) -> bool:
        """Return whether this process may grow to `resident_bytes`, evicting idle models if necessary.

        The limits are read again, because other processes may have allocated memory since the plan was made.
        Growth that `is_optional` evicts nothing, and leaves headroom under each limit.
        """
        if resident_bytes <= self._granted_bytes:
            return True
        while (free_bytes := self._get_free_bytes_at(resident_bytes, is_optional)) < 0:
            if is_optional or not self._evict_idle_model():
                return False
        # Reading the limits takes about 1 ms, too long to do for every KV block, so grant some headroom in advance.
        self._granted_bytes = resident_bytes + free_bytes // 8
        return True

    def _get_free_bytes_at(self, resident_bytes: int, leaves_headroom: bool) -> int:
        # The process may already be larger, by memory that the caller does not count, such as compiled grammars.
        uncommitted_bytes = max(resident_bytes - system.get_resident_bytes(), 0)

        def get_free_bytes(limit: MemoryLimit) -> int:
            # Reserved pages already count against address-space limits, but against shared limits only once written.
            if not limit.is_shared:
                return limit.free_bytes
            headroom_bytes = min(_HEADROOM_FRACTION * (limit.total_bytes or math.inf), _MAX_HEADROOM_BYTES)
            return limit.free_bytes - uncommitted_bytes - int(headroom_bytes) * leaves_headroom

        return min(map(get_free_bytes, self.get_limits())) - RESERVED_BYTES // 2
