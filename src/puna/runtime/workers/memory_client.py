"""A worker's side of the server's memory admission, for the grammar compilation of one call."""

import itertools
import threading
from collections.abc import Callable
from typing import ClassVar

from puna import system
from puna.errors import OutOfMemoryError
from puna.runtime.memory.budget import MemoryBudget, describe_limit
from puna.runtime.workers import ipc
from puna.tokenizer.cancellation import raise_if_cancelled
from puna.units import format_size

_POLL_SECONDS = 0.05


class ReservationClient:
    """A `MemoryAccount`. If the memory cannot be reserved, the server fails and cancels the call."""

    _request_ids: ClassVar = itertools.count(1)
    _grants: ClassVar[dict[int, threading.Event]] = {}  # by the id of each unanswered request

    def __init__(self, budget: MemoryBudget, send_request: Callable[[ipc.ReservationRequest], None]) -> None:
        self._budget = budget
        self._send_request = send_request
        self._has_reservation = False

    @classmethod
    def record_grant(cls, request_id: int) -> None:
        if grant := cls._grants.get(request_id):
            grant.set()

    def get_free_bytes(self) -> int:
        return min(limit.free_bytes for limit in self._budget.get_limits())

    def reserve_bytes(self, byte_count: int) -> None:
        _require_process_memory(byte_count)
        request_id = next(self._request_ids)
        grant = self._grants[request_id] = threading.Event()
        self._has_reservation = True
        try:
            self._send_request(ipc.ReservationRequest(request_id, byte_count))
            while not grant.wait(_POLL_SECONDS):
                raise_if_cancelled()
        finally:
            del self._grants[request_id]

    def release(self) -> None:
        if self._has_reservation:
            self._send_request(ipc.ReservationRequest(0, 0))


def _require_process_memory(byte_count: int) -> None:
    """Check the limits of this process alone, which the server cannot see. Exceeding one would abort the compiler."""
    for limit in system.get_memory_limits():
        if not limit.is_shared and limit.free_bytes < byte_count:
            raise OutOfMemoryError(
                f"{ipc.RESERVATION_PURPOSE} needs {format_size(byte_count)} of memory, and "
                f"{format_size(limit.free_bytes)} is free under {describe_limit(limit)}. "
                "Simplify it, or raise the limit."
            )
