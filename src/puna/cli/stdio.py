"""Makes a closed or unwritable standard stream an ordinary error."""

import io
import os
import sys
from collections.abc import Buffer

from puna.system import console


class StdoutError(OSError):
    """A write to standard output failed for a reason other than a closed pipe."""


class _StdoutFile(io.FileIO):
    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # Python flushes standard output as it exits, which would fail again.
            _open_null_device(self.fileno(), os.O_WRONLY)
            if console.is_broken_pipe(error):
                raise BrokenPipeError(error.errno, error.strerror) from None
            raise StdoutError(error.errno, error.strerror) from None


def prepare_standard_streams() -> None:
    """Make a failed write to stdout raise `StdoutError` or `BrokenPipeError` once, and reopen closed streams.

    Otherwise the next file that is opened would take a closed stream's descriptor, and receive its output.
    """
    console.prepare_console()
    if sys.stdin is None:
        _open_null_device(0, os.O_RDONLY)
        sys.stdin = io.TextIOWrapper(io.BufferedReader(io.FileIO(0, closefd=False)))
    if sys.stderr is None:
        _open_null_device(2, os.O_WRONLY)
        sys.stderr = io.TextIOWrapper(io.FileIO(2, "w", closefd=False), errors="backslashreplace")
    if sys.stdout is None:
        _open_null_device(1, os.O_RDONLY)  # writes fail with EBADF, as they do on a closed descriptor
        sys.stdout = _open_stdout()
    elif (stdout := sys.__stdout__) is sys.stdout and stdout is not None and not console.is_windows_console(stdout):
        stdout.flush()
        sys.stdout = _open_stdout(stdout.encoding, stdout.errors, stdout.line_buffering or stdout.write_through)


def _open_stdout(encoding: str = "utf-8", errors: str | None = None, line_buffering: bool = False) -> io.TextIOWrapper:
    buffer = io.BufferedWriter(_StdoutFile(1, "w", closefd=False))
    return io.TextIOWrapper(buffer, encoding, errors, newline="\n", line_buffering=line_buffering)


def _open_null_device(descriptor: int, flags: int) -> None:
    null_descriptor = os.open(os.devnull, flags)
    if null_descriptor != descriptor:
        os.dup2(null_descriptor, descriptor)
        os.close(null_descriptor)
    os.set_inheritable(descriptor, True)
