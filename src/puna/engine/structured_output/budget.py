"""Limits the CPU time and memory of one request's grammar compilation, and stops it upon cancellation."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from puna.errors import RequestError
from puna.tokenizer.cancellation import raise_if_cancelled

MAX_COMPILE_SECONDS = 10.0


class MemoryAccount(Protocol):
    """The memory that a server shares between its processes."""

    def get_free_bytes(self) -> int: ...

    def reserve_bytes(self, byte_count: int) -> None:
        """Wait until `byte_count` bytes are reserved for this request. They replace its previous reservation."""


memory_account: ContextVar[MemoryAccount | None] = ContextVar("memory_account", default=None)  # None outside a server


@dataclass(slots=True)
class CompileBudget:
    """Counts CPU time, not wall time, so that a loaded machine does not reject a valid grammar."""

    trial_seconds: float = 0.0  # used in trial processes
    untried_seconds: float = 0.0  # used in this process by llguidance, for grammars that needed no trial
    heap_limit_index: int = 0  # in `HEAP_LIMITS`, of the lowest limit that no trial has exceeded
    started_at: float = field(default_factory=time.thread_time)

    def get_remaining_seconds(self) -> float:
        return MAX_COMPILE_SECONDS - self.trial_seconds - (time.thread_time() - self.started_at)


_current_budget: ContextVar[CompileBudget | None] = ContextVar("compile_budget", default=None)


@contextmanager
def limit_compilation() -> Iterator[CompileBudget]:
    budget = CompileBudget()
    token = _current_budget.set(budget)
    try:
        yield budget
        check_budget()
    finally:
        _current_budget.reset(token)


def get_budget() -> CompileBudget:
    """Return the budget of the enclosing `limit_compilation`, or a new one."""
    return _current_budget.get() or CompileBudget()


def check_budget() -> None:
    """Raise RequestError if the compilation has exceeded `MAX_COMPILE_SECONDS`. It is also a cancellation point."""
    raise_if_cancelled()
    if get_budget().get_remaining_seconds() <= 0:
        raise build_timeout_error()


def reserve_memory(byte_count: int) -> None:
    account = memory_account.get()
    if account and byte_count:
        account.reserve_bytes(byte_count)


def build_timeout_error() -> RequestError:
    return RequestError(
        f"the grammar or schema needs more than {MAX_COMPILE_SECONDS:g} s of CPU time to compile. Simplify it."
    )
