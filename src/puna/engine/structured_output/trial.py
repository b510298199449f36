"""Runs a native compiler on untrusted input in a child process, before the same input is compiled in this one.

llguidance and jsonschema-rs cannot be interrupted, and a failed allocation in them aborts the process. Their own limits
do not cover every input: `{"multipleOf": 999999937}` alone needs gigabytes.
"""

import os
import pickle
import sys
import threading
from contextlib import suppress
from typing import Literal

from puna.engine.structured_output import trial_process
from puna.engine.structured_output.budget import (
    CompileBudget,
    build_timeout_error,
    check_budget,
    get_budget,
    reserve_memory,
)
from puna.errors import RequestError
from puna.system.resource_limits import LimitedProcess
from puna.tokenizer.cancellation import raise_if_cancelled

Operation = Literal["validate_lark", "compile_lark", "compile_schema"]

# A trial that exceeds a limit is repeated under the next. The first needs no reservation, and suits most grammars.
HEAP_LIMITS = (32 << 20, 96 << 20, 256 << 20)
PROCESS_BYTES = 35_000_000  # the resident memory of an idle trial process
_MAX_REUSED_TRIAL_SECONDS = 0.25  # after a longer trial the process exits, which returns its heap to the system


class _HeapLimitError(Exception):
    """The trial process died before its timeout. The arguments are its exit status and its CPU seconds."""


class _TrialProcess:
    def __init__(self) -> None:
        self._used_seconds = 0.0  # by finished trials
        self._is_ready = False
        self._process = LimitedProcess([sys.executable, "-P", "-m", trial_process.__name__])

    def is_running(self) -> bool:
        return self._process.poll() is None

    def run_operation(
        self, operation: Operation, text: str, max_seconds: float, max_heap_bytes: int
    ) -> tuple[str, float]:
        """Return the result and its CPU time."""
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        try:
            if not self._is_ready:  # the startup does not count toward the limits
                process.wait_for_output(raise_if_cancelled)
                self._is_ready = pickle.load(process.stdout)
            pickle.dump((operation, text, max_seconds, max_heap_bytes), process.stdin)
            process.stdin.flush()
            process.wait_for_task(max_seconds, max_heap_bytes, raise_if_cancelled)
            result, seconds = pickle.load(process.stdout)
        except EOFError, OSError, pickle.UnpicklingError:
            is_timed_out, total_seconds = process.wait_for_exit()
            if is_timed_out:
                raise build_timeout_error() from None
            raise _HeapLimitError(process.returncode, total_seconds - self._used_seconds) from None
        self._used_seconds += seconds
        return result, seconds

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:
            pass


class _ProcessPool:
    """Keeps one idle process, because starting one takes longer than most trials. Concurrent trials start their own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle_process: _TrialProcess | None = None

    def acquire_process(self, extra_bytes: int) -> _TrialProcess:
        """Return a process, once `extra_bytes` and the memory of a new process, if one is needed, are reserved."""
        process = self._replace_idle_process(None)
        if process is None or not process.is_running():
            if process:
                process.close()
            reserve_memory(PROCESS_BYTES + extra_bytes)
            return _TrialProcess()
        try:
            reserve_memory(extra_bytes)
        except BaseException:
            self.release_process(process)
            raise
        return process

    def release_process(self, process: _TrialProcess) -> None:
        """Make `process` the idle process, and close the previous one."""
        if previous := self._replace_idle_process(process):
            previous.close()

    def _replace_idle_process(self, process: _TrialProcess | None) -> _TrialProcess | None:
        with self._lock:
            previous = self._idle_process
            self._idle_process = process
        return previous


_pools: dict[int, _ProcessPool] = {}  # by process id: a forked child must not use its parent's pipes


def _get_pool() -> _ProcessPool:
    return _pools.setdefault(os.getpid(), _ProcessPool())


def start_idle_process(extra_bytes: int) -> None:
    """Start a trial process unless one is idle, and reserve `extra_bytes` for the caller's work during its startup."""
    pool = _get_pool()
    pool.release_process(pool.acquire_process(extra_bytes))


def run_trial(operation: Operation, text: str) -> str:
    """Return the result of `operation` on `text`. Raises RequestError if it exceeds a limit."""
    budget = get_budget()
    while True:
        check_budget()
        try:
            return _run_with_heap_limit(operation, text, budget)
        except _HeapLimitError as error:
            exit_status, seconds = error.args
            if budget.heap_limit_index == len(HEAP_LIMITS) - 1:
                raise RequestError(
                    f"the grammar or schema needs more than {HEAP_LIMITS[-1] >> 20} MiB to compile "
                    f"(the compiler exited with status {exit_status}). Simplify it."
                ) from None
            budget.heap_limit_index += 1
            budget.trial_seconds += seconds


def _run_with_heap_limit(operation: Operation, text: str, budget: CompileBudget) -> str:
    """A reserved heap also covers the caller's own compilation, since a process that used it exits first."""
    heap_bytes = HEAP_LIMITS[budget.heap_limit_index]
    pool = _get_pool()
    process = pool.acquire_process(heap_bytes if budget.heap_limit_index else 0)
    # The other half of the budget is for the compilation that follows the trial.
    max_seconds = max(budget.get_remaining_seconds() / 2, 0.001)
    try:
        result, seconds = process.run_operation(operation, text, max_seconds, heap_bytes)
    except BaseException:
        process.close()
        raise
    budget.trial_seconds += seconds
    if seconds > _MAX_REUSED_TRIAL_SECONDS:
        process.close()
    else:
        pool.release_process(process)
    return result
