"""The standard streams, and Ctrl-C."""

import errno
import io
import os
import sys
from contextlib import suppress
from queue import Empty, SimpleQueue

_INTERRUPT_POLL_SECONDS = 0.1


def prepare_console() -> None:
    """On Windows, enable escape sequences, and write UTF-8 to a pipe or a file instead of the ANSI code page."""
    if sys.platform == "win32":
        from puna.system import win32

        for stream in (sys.__stdout__, sys.__stderr__):
            if isinstance(stream, io.TextIOWrapper):
                win32.enable_escape_sequences(stream.fileno())
                if not os.environ.get("PYTHONIOENCODING"):
                    stream.reconfigure(encoding="utf-8", errors=stream.errors)


def is_windows_console(stream: io.TextIOWrapper) -> bool:
    """Return whether `stream` writes UTF-16 to a console, which would read plain bytes in its legacy code page."""
    return sys.platform == "win32" and not isinstance(getattr(stream.buffer, "raw", stream.buffer), io.FileIO)


def is_broken_pipe(error: OSError) -> bool:
    """Return whether a write failed because the reader closed the pipe, which Windows reports as EINVAL."""
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL)


def wait_for_item[Item](queue: SimpleQueue[Item]) -> Item:
    """Like `queue.get()`, which on Windows would not raise KeyboardInterrupt until it had an item."""
    while sys.platform == "win32":
        with suppress(Empty):
            return queue.get(timeout=_INTERRUPT_POLL_SECONDS)
    return queue.get()
