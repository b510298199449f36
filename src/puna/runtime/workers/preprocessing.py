"""A worker's threads for templating, tokenizing and grammar compilation, scheduled as a two-level feedback queue.

A task starts in the fast queue. Once it has run for `TIME_SLICE_SECONDS`, it moves to the slow queue at its next
cancellation check: it continues if that queue has a free thread, and otherwise it is aborted and restarts when its
turn comes. Expensive requests therefore wait only for each other.
"""

import gc
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial

from puna import system
from puna.engine.fair_queue import FairQueuePolicy
from puna.tokenizer.cancellation import PreprocessingCancelledError, cancellation_predicate

FAST_THREAD_COUNT = 4
SLOW_THREAD_COUNT = 2
TIME_SLICE_SECONDS = 0.5
_MIN_SLOW_TASK_BYTES = 1_000_000  # a task with this much input starts in the slow queue
_MIN_TRIMMED_TASK_BYTES = 250_000  # the heap is trimmed after a task with this much input


@dataclass(eq=False, kw_only=True)
class PreprocessingTask:
    """If `is_interruptible`, `function` must have no effect before its last cancellation check."""

    function: Callable[[], None]
    input_bytes: int = 0
    client_id: str = ""
    is_interruptible: bool = True
    is_cancelled: bool = field(default=False, init=False)
    is_preempted: bool = field(default=False, init=False)
    started_at: float = field(default=0.0, init=False)


@dataclass
class _TaskQueue:
    thread_count: int
    waiting: list[PreprocessingTask] = field(default_factory=list)
    running: list[PreprocessingTask] = field(default_factory=list)
    policy: FairQueuePolicy = field(default_factory=FairQueuePolicy)

    @property
    def has_free_thread(self) -> bool:
        return len(self.running) < self.thread_count


class PreprocessingPool:
    """Thread-safe. Within each queue, clients take turns."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fast_queue = _TaskQueue(FAST_THREAD_COUNT)
        self._slow_queue = _TaskQueue(SLOW_THREAD_COUNT)
        self._executor = ThreadPoolExecutor(FAST_THREAD_COUNT + SLOW_THREAD_COUNT, "puna-prepare")

    def submit_task(self, task: PreprocessingTask) -> None:
        queue = self._slow_queue if task.input_bytes >= _MIN_SLOW_TASK_BYTES else self._fast_queue
        with self._lock:
            queue.waiting.append(task)
            self._start_waiting_tasks()

    def cancel_task(self, task: PreprocessingTask) -> None:
        with self._lock:
            task.is_cancelled = True
            for queue in (self._fast_queue, self._slow_queue):
                if task in queue.waiting:
                    queue.waiting.remove(task)

    def _start_waiting_tasks(self) -> None:
        for queue in (self._fast_queue, self._slow_queue):
            while queue.waiting and queue.has_free_thread:
                task = queue.policy.select_request(queue.waiting, queue.running)
                queue.policy.record_turn(task)
                queue.waiting.remove(task)
                queue.running.append(task)
                self._executor.submit(Context().run, self._run_task, task)

    def _run_task(self, task: PreprocessingTask) -> None:
        task.started_at = time.monotonic()
        task.is_preempted = False
        if task.is_interruptible:
            cancellation_predicate.set(partial(self._should_abort, task))
        should_restart = False
        try:
            task.function()
        except PreprocessingCancelledError:
            should_restart = True
        finally:
            if not should_restart:
                task.function = lambda: None  # frees the input
            with self._lock:
                queue = self._fast_queue if task in self._fast_queue.running else self._slow_queue
                queue.running.remove(task)
                if should_restart and not task.is_cancelled:
                    self._slow_queue.waiting.append(task)
                self._start_waiting_tasks()
        if queue is self._slow_queue or task.input_bytes >= _MIN_TRIMMED_TASK_BYTES:
            gc.collect()  # a template's frames leave reference cycles that hold the prompt
            system.trim_heap()

    def _should_abort(self, task: PreprocessingTask) -> bool:
        if time.monotonic() - task.started_at > TIME_SLICE_SECONDS:
            with self._lock:
                self._demote_task(task)
        return task.is_cancelled or task.is_preempted

    def _demote_task(self, task: PreprocessingTask) -> None:
        if task.is_preempted or task not in self._fast_queue.running:
            return
        if not self._slow_queue.has_free_thread:
            task.is_preempted = True
            return
        self._fast_queue.running.remove(task)
        self._slow_queue.running.append(task)
        self._start_waiting_tasks()
