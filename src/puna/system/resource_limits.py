"""Limits the CPU time and heap of each task that a child process runs. Exceeding a limit kills the child.

The child sets the limits that its kernel enforces: both on Linux, CPU time on macOS, and none on Windows. Except on
Linux, the parent also samples the child while it waits.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from puna.system import processes

if sys.platform == "win32":
    from puna.system import win32
else:
    import resource
    import selectors

_POLL_SECONDS = 0.05 if sys.platform == "linux" else 0.01
_PIPE_POLL_SECONDS = 0.0005


@contextmanager
def limit_task(max_seconds: float, max_data_bytes: int) -> Iterator[None]:
    """In the child, limit the block. `max_data_bytes` includes thread stacks."""
    if sys.platform == "win32":
        yield
        return
    with suppress(ValueError):  # the inherited limit is lower
        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (max_data_bytes, hard_limit))
    signal.setitimer(signal.ITIMER_PROF, max_seconds)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)


def prepare_limited_process() -> None:
    """In the child's main thread, make exceeding a limit terminate the process without a core dump."""
    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class LimitedProcess(subprocess.Popen[bytes]):
    """The parent's handle to a child that uses `limit_task`, and communicates through stdin and stdout."""

    def __init__(self, command: Sequence[str]) -> None:
        options = processes.get_child_options(command)
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **options)
        processes.bind_to_parent(self.pid)
        self._cpu_seconds = 0.0  # at the last sample
        self._is_timed_out = False

    def wait_for_output(self, on_poll: Callable[[], None]) -> None:
        """Wait until stdout has data or is closed."""
        while not self._poll_output():
            on_poll()

    def wait_for_task(self, max_seconds: float, max_heap_bytes: int, on_poll: Callable[[], None]) -> None:
        """Like `wait_for_output`, for a task that was just sent."""
        if sys.platform == "linux":
            return self.wait_for_output(on_poll)
        initial_bytes = self._sample_usage()
        initial_seconds = self._cpu_seconds
        while not self._poll_output():
            on_poll()
            heap_bytes = self._sample_usage() - initial_bytes
            self._is_timed_out |= self._cpu_seconds - initial_seconds > max_seconds
            if self._is_timed_out or heap_bytes > max_heap_bytes:
                self.kill()

    def wait_for_exit(self) -> tuple[bool, float]:
        """Return whether the process exceeded its CPU time, and the CPU seconds that it used in all."""
        if sys.platform == "win32" or self.returncode is not None:
            self.wait()
            return self._is_timed_out, self._cpu_seconds
        _, status, usage = os.wait4(self.pid, 0)
        self.returncode = os.waitstatus_to_exitcode(status)
        return self._is_timed_out or self.returncode == -signal.SIGPROF, usage.ru_utime + usage.ru_stime

    def _sample_usage(self) -> int:
        """Update `_cpu_seconds`, and return the resident bytes."""
        import psutil

        try:
            process = psutil.Process(self.pid)
            self._cpu_seconds = sum(process.cpu_times()[:2])
            return int(process.memory_info().rss)
        except psutil.Error:
            return 0

    def _poll_output(self) -> bool:
        assert self.stdout is not None
        if sys.platform == "win32":  # `select` accepts only sockets
            deadline = time.monotonic() + _POLL_SECONDS
            while not win32.is_pipe_readable(self.stdout.fileno()):
                if time.monotonic() > deadline:
                    return False
                time.sleep(_PIPE_POLL_SECONDS)
            return True
        with selectors.DefaultSelector() as selector:
            selector.register(self.stdout, selectors.EVENT_READ)
            return bool(selector.select(_POLL_SECONDS))
