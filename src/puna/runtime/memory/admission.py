"""Admission control for memory that no plan covers: bodies, results, subprocesses and grammars."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import ClassVar, Self

from puna import settings, system
from puna.errors import BusyError, OutOfMemoryError
from puna.runtime.memory.budget import RESERVED_BYTES, describe_limit, get_process_limits
from puna.system import MemoryLimit
from puna.units import format_size

_UNTRACKED_BYTES = 2_000_000  # a smaller reservation is granted without reading the limits, which takes about 1 ms
_POLL_SECONDS = 0.05  # no event signals that another process has freed memory

# Unloads an idle model if the idle models hold at least the given byte count, and returns whether it did.
EvictionCallback = Callable[[int], Awaitable[bool]]


class MemoryReservation:
    """Memory that one request is about to allocate. All reservations of the process share the free memory."""

    _active: ClassVar[set[MemoryReservation]] = set()
    _lock: ClassVar = threading.Lock()  # some requests run an event loop on another thread

    def __init__(self, evict_idle_model: EvictionCallback | None = None) -> None:
        self._evict_idle_model = evict_idle_model
        self._reserved_bytes = 0
        self._is_waiting = False
        self._root = request_reservation.get() or self  # reservations of one request do not wait for each other

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._evict_idle_model = None  # it refers to the request, whose body a reference cycle would keep alive
        self.release()

    async def reserve_bytes(self, byte_count: int, purpose: str, *, in_subprocess: bool = False) -> None:
        """Add `byte_count` to the reservation, waiting for other reservations and evicting idle models if necessary.

        Raise OutOfMemoryError if neither can make it fit. `purpose` is the subject of the error message.
        """
        if self._reserved_bytes + byte_count < _UNTRACKED_BYTES:
            self._reserved_bytes += byte_count
            return
        deadline = time.monotonic() + (settings.get_load_timeout() or math.inf)
        is_heap_trimmed = False
        try:
            while True:
                limit = _find_tightest_limit(in_subprocess)
                with self._lock:
                    others = [other for other in self._active if other._root is not self._root]
                    other_bytes = sum(other._reserved_bytes for other in others)
                    if byte_count + other_bytes <= limit.free_bytes:
                        self._reserved_bytes += byte_count
                        self._active.add(self)
                        return
                    self._root._is_waiting = True
                    is_deadlocked = bool(others) and all(other._root._is_waiting for other in others)
                    holds_memory = any(other._root is self._root for other in self._active)
                if not others and not is_heap_trimmed:
                    system.trim_heap()
                    is_heap_trimmed = True
                    continue
                shortage = (
                    f"{purpose} needs {format_size(byte_count)} of memory, and "
                    f"{format_size(max(limit.free_bytes - other_bytes, 0))} is free under {describe_limit(limit)}."
                )
                advice = "Send a smaller request, stop a model, or raise the limit."
                if byte_count > (limit.total_bytes or math.inf):
                    raise OutOfMemoryError(f"{shortage} {advice}")
                if (is_deadlocked and holds_memory) or time.monotonic() > deadline:
                    raise BusyError(f"{shortage} Other requests hold {format_size(other_bytes)}. Try again.")
                if not others and not await self._try_eviction(byte_count - limit.free_bytes, limit):
                    raise OutOfMemoryError(f"{shortage} {advice}")
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._root._is_waiting = False

    def mark_resident(self) -> None:
        """Stop counting the bytes reserved so far, since they are allocated. Other requests still wait for this one."""
        self._reserved_bytes = 0

    def release(self) -> None:
        """End the reservation. Memory that is still allocated counts against the limits as resident memory."""
        self._reserved_bytes = 0
        if self in self._active:
            with self._lock:
                self._active.remove(self)
            # The delay lets the request's objects be freed first.
            asyncio.get_running_loop().call_later(_POLL_SECONDS, system.trim_heap)

    async def _try_eviction(self, deficit_bytes: int, limit: MemoryLimit) -> bool:
        return limit.is_shared and self._evict_idle_model is not None and await self._evict_idle_model(deficit_bytes)


request_reservation: ContextVar[MemoryReservation | None] = ContextVar("request_reservation", default=None)


def _find_tightest_limit(in_subprocess: bool) -> MemoryLimit:
    """Per-process limits do not apply `in_subprocess`. Memory plans leave the minimum that is returned."""
    limits = [limit for limit in get_process_limits(os.getpid()) if limit.is_shared or not in_subprocess]
    limit = min(limits, key=lambda limit: limit.free_bytes)
    return limit._replace(free_bytes=max(limit.free_bytes, RESERVED_BYTES // 2))
