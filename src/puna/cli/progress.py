"""Renders `Progress` updates on standard error: as bars on a terminal, and otherwise as periodic plain lines."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from puna.cli.output import sanitize_text
from puna.protocol import Progress
from puna.units import format_size

_LINE_INTERVAL_SECONDS = 5.0
_RATE_WINDOW_SECONDS = 10.0

_AmountFormatter = Callable[[float], str]


@contextmanager
def show_progress(format_amount: _AmountFormatter = format_size) -> Iterator[Callable[[Progress], None]]:
    """Yield the progress callback. rich is imported only when an update has a total.

    `format_amount` formats a count or a rate with its unit.
    """
    display = _BarDisplay(format_amount) if sys.stderr.isatty() else _LineDisplay(format_amount)
    try:
        yield display.update
    finally:
        display.close()


def _select_formatter(progress: Progress, default: _AmountFormatter) -> _AmountFormatter:
    return (lambda amount: f"{amount:,.0f} {progress.unit}") if progress.unit else default


class _Transfer:
    """The rich task of one status line, which estimates its rate. Nothing is drawn unless `bar` is started."""

    def __init__(self, initial: Progress, format_amount: _AmountFormatter) -> None:
        from rich import progress
        from rich.console import Console

        self._format_amount = _select_formatter(initial, format_amount)
        self.bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.TaskProgressColumn(),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.fields[detail]}"),
            console=Console(stderr=True),
            speed_estimate_period=_RATE_WINDOW_SECONDS,
            redirect_stdout=False,
        )
        self.bar.add_task(sanitize_text(initial.status), total=initial.total, completed=initial.completed, detail="")
        (self._task,) = self.bar.tasks

    def update(self, progress: Progress) -> str:
        """Record `progress`, and return its size, rate and remaining time as text."""
        if progress.completed < self._task.completed:  # the transfer has restarted
            self.bar.reset(self._task.id, completed=progress.completed)
        self.bar.update(self._task.id, total=progress.total, completed=progress.completed)
        detail = self._format_detail(progress)
        self.bar.update(self._task.id, detail=detail)
        return detail

    def _format_detail(self, progress: Progress) -> str:
        if progress.completed >= progress.total:
            return self._format_amount(progress.total)
        sizes = f"{self._format_amount(progress.completed)}/{self._format_amount(progress.total)}"
        rate = self._task.speed
        if not rate:
            return sizes
        minutes, seconds = divmod(round(self._task.time_remaining or 0), 60)
        remaining = f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{seconds:02}s"
        return f"{sizes}  {self._format_amount(rate)}/s  {remaining} left"


class _LineDisplay:
    """Prints an unfinished status every `_LINE_INTERVAL_SECONDS`, and a finished one once."""

    def __init__(self, format_amount: _AmountFormatter) -> None:
        self._format_amount = format_amount
        self._transfers: dict[str, _Transfer] = {}
        self._next_print_times: dict[str, float] = {}  # by status; infinite once it is printed as finished
        self._last_status = ""

    def update(self, progress: Progress) -> None:
        status = progress.status
        now = time.monotonic()
        if not progress.total and status != self._last_status:
            self._next_print_times.pop(status, None)  # a repeated step is printed again
        self._last_status = status
        is_finished = progress.completed >= progress.total
        format_amount = _select_formatter(progress, self._format_amount)
        detail = format_amount(progress.total) if is_finished else self._get_transfer(progress).update(progress)
        next_print_time = self._next_print_times.setdefault(status, now + _LINE_INTERVAL_SECONDS)
        if next_print_time == math.inf or (now < next_print_time and not is_finished):
            return
        self._next_print_times[status] = math.inf if is_finished else now + _LINE_INTERVAL_SECONDS
        suffix = f": {100 * progress.completed // progress.total}% {detail}" if progress.total else ""
        print(sanitize_text(status) + suffix, file=sys.stderr, flush=True)

    def close(self) -> None:
        pass

    def _get_transfer(self, progress: Progress) -> _Transfer:
        if progress.status not in self._transfers:
            self._transfers[progress.status] = _Transfer(progress, self._format_amount)
        return self._transfers[progress.status]


class _BarDisplay:
    """Only the latest bar is live. When the status changes, the bar stays on the screen in its last state."""

    def __init__(self, format_amount: _AmountFormatter) -> None:
        self._format_amount = format_amount
        self._status: str | None = None
        self._transfer: _Transfer | None = None

    def update(self, progress: Progress) -> None:
        if progress.status != self._status:
            self.close()
            self._status = progress.status
            if progress.total:
                self._transfer = _Transfer(progress, self._format_amount)
                self._transfer.bar.start()
            else:
                print(sanitize_text(progress.status), file=sys.stderr, flush=True)
        if self._transfer:
            self._transfer.update(progress)

    def close(self) -> None:
        if self._transfer:
            self._transfer.bar.stop()
        self._transfer = None
