"""A spinner on standard error for operations that have no measurable progress."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_SPINNER_DELAY_SECONDS = 0.4


@contextmanager
def show_spinner() -> Iterator[None]:
    """Show a spinner if stderr is a terminal and the block takes longer than `_SPINNER_DELAY_SECONDS`."""
    if not sys.stderr.isatty():
        yield
        return
    with ExitStack() as stack:

        def start_spinner() -> None:
            from rich.console import Console
            from rich.live import Live
            from rich.spinner import Spinner

            console = Console(stderr=True)
            stack.enter_context(
                Live(Spinner("line"), console=console, transient=True, refresh_per_second=10, redirect_stdout=False)
            )

        timer = threading.Timer(_SPINNER_DELAY_SECONDS, start_spinner)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
