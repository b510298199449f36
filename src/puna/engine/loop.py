"""The engine thread, which runs the schedule, execute and update cycle. Other threads submit requests to it."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

from puna.engine.interface import EngineRequest, Scheduler
from puna.errors import InferenceError


def run_step(
    scheduler: Scheduler,
    clock: Callable[[], float] = time.perf_counter,
    before_execution: Callable[[int], None] | None = None,
) -> None:
    """Encode images, propose drafts, schedule one batch, run the model on it, and pass the outputs to `scheduler`."""
    if encoder_job := scheduler.plan_encoding():
        encoder_job.run_slice()
    plan = scheduler.plan_drafts()
    drafts = plan.proposer.propose_drafts(plan) if plan else None
    batch = scheduler.schedule(drafts)
    if not batch:
        return
    if before_execution:
        before_execution(sum(len(scheduled.sequence.tokens) for scheduled in batch))
    start = clock()
    outputs = scheduler.runner.execute_model([scheduled.sequence for scheduled in batch])
    scheduler.update_from_output(batch, outputs, clock() - start)


class EngineLoop:
    """Runs steps while there are requests, and blocks otherwise. Submissions and cancellations apply between steps."""

    def __init__(self, scheduler: Scheduler, after_step: Callable[[], None], after_close: Callable[[], None]) -> None:
        self.scheduler = scheduler
        self.before_execution: Callable[[int], None] | None = None  # called with the token count of each batch
        self._after_step = after_step
        self._after_close = after_close
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._close_lock = threading.RLock()
        self._closed = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run_loop, name="puna-engine", daemon=True)
        self._thread.start()

    def require_same_process(self) -> None:
        """Raise in a forked child, which has neither the engine thread nor the kernels' thread pool."""
        if os.getpid() != self._pid:
            raise InferenceError(
                f"The model was loaded in process {self._pid}, and cannot be used after `fork`. "
                "Load it in the child process, or share it between threads."
            )

    def submit_request(self, request: EngineRequest) -> None:
        self.require_same_process()
        if not self._post_command(partial(self.scheduler.add_request, request)):
            raise _build_unloaded_error()

    def cancel_request(self, request: EngineRequest) -> None:
        request.cancelled = True
        self._post_command(self.scheduler.remove_cancelled_requests)

    def call_between_steps[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the engine thread between two steps, and wait for its result."""
        self.require_same_process()
        future: Future[T] = Future()

        def resolve_future() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        if not self._post_command(resolve_future):
            raise _build_unloaded_error()
        return future.result()

    def close(self) -> None:
        """Fail every unfinished request, and stop the thread."""
        if os.getpid() != self._pid:
            return
        with self._close_lock:
            self._closed = True
            self._commands.put(None)
        if threading.current_thread() is not self._thread:  # the garbage collector may run on any thread
            self._thread.join()

    def _post_command(self, command: Callable[[], None]) -> bool:
        """Queue `command` for the engine thread. Return false if the loop is closed."""
        if os.getpid() != self._pid:  # `_close_lock` may have been held at the time of the fork
            return False
        with self._close_lock:
            if not self._closed:
                self._commands.put(command)
            return not self._closed

    def _run_loop(self) -> None:
        scheduler = self.scheduler
        while True:
            try:
                if scheduler.has_unfinished_requests() and self._commands.empty():
                    run_step(scheduler, before_execution=self.before_execution)
                elif command := self._commands.get():
                    command()
                else:
                    break
            except Exception as error:
                # The error cannot be attributed to one request, and every caller is waiting for a final event.
                scheduler.fail_all_requests(error)
            self._after_step()
        scheduler.fail_all_requests(_build_unloaded_error())
        self._after_close()


def _build_unloaded_error() -> InferenceError:
    return InferenceError("The model has been unloaded. Load it again.")
