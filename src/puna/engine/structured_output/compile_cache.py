"""Compiles each distinct grammar once, on a thread with a large stack. Different grammars compile concurrently."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from puna.engine.structured_output.budget import limit_compilation, memory_account
from puna.engine.structured_output.trial_process import STACK_BYTES
from puna.tokenizer.cancellation import raise_if_cancelled

_MAX_ENTRY_COUNT = 64
_BYTES_PER_COMPILE_SECOND = 100_000_000  # native compile time approximates memory
_MAX_TOTAL_BYTES = 200_000_000
_UNTRACKED_BYTES = 5_000_000  # added to the cache between two readings of the limits, each of which takes about 5 ms
_POLL_SECONDS = 0.05

_stack_size_lock = threading.Lock()


class CompileCache[T]:
    """An LRU cache. Thread-safe."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()  # each result and its estimated bytes
        self._untracked_bytes = 0
        self._compiling_keys: set[Hashable] = set()
        self._condition = threading.Condition()

    def get_or_compile(self, key: Hashable, compile_value: Callable[[], T]) -> T:
        with self._condition:
            while key in self._compiling_keys:
                raise_if_cancelled()
                self._condition.wait(_POLL_SECONDS)
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
            self._compiling_keys.add(key)
        try:
            entry = _compile_with_large_stack(compile_value)
            with self._condition:
                self._entries[key] = entry
                self._untracked_bytes += entry[1]
                self._evict_entries()
            return entry[0]
        finally:
            with self._condition:
                self._compiling_keys.remove(key)
                self._condition.notify_all()

    def _evict_entries(self) -> None:
        """Keep the cache within its limits, and within a quarter of the memory that would be free without it."""
        max_bytes = _MAX_TOTAL_BYTES
        account = memory_account.get()
        if account and self._untracked_bytes > _UNTRACKED_BYTES:
            self._untracked_bytes = 0
            max_bytes = min(max_bytes, (account.get_free_bytes() + self._estimate_bytes()) // 4)
        entries = self._entries
        while len(entries) > 1 and (len(entries) > _MAX_ENTRY_COUNT or self._estimate_bytes() > max_bytes):
            entries.popitem(last=False)

    def _estimate_bytes(self) -> int:
        return sum(byte_count for _, byte_count in self._entries.values())


def _compile_with_large_stack[T](compile_value: Callable[[], T]) -> tuple[T, int]:
    """llguidance recurses over a grammar, and a stack overflow would kill the process."""

    def compile_within_budget() -> tuple[T, int]:
        with limit_compilation() as budget:
            value = compile_value()
            return value, int(_BYTES_PER_COMPILE_SECOND * (budget.trial_seconds + budget.untried_seconds))

    with ThreadPoolExecutor(1, "puna-grammar") as thread:
        with _stack_size_lock:
            previous_size = threading.stack_size(STACK_BYTES)
            try:
                future = thread.submit(copy_context().run, compile_within_budget)
            finally:
                threading.stack_size(previous_size)
        return future.result()
