"""Terminal output shared by the commands: tables, relative times and warnings."""

import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

_DAY_SECONDS = 86400
# A unit is used once the duration reaches two of it.
_TIME_UNITS = {
    "year": 365 * _DAY_SECONDS,
    "month": 30 * _DAY_SECONDS,
    "week": 7 * _DAY_SECONDS,
    "day": _DAY_SECONDS,
    "hour": 3600,
    "minute": 60,
    "second": 1,
}
_SINGULAR_DURATIONS = {"hour": "About an hour", "minute": "About a minute", "second": "1 second"}


def sanitize_text(text: str) -> str:
    """Replace control characters with spaces, so that text from a file or a server cannot inject escape sequences."""
    return "".join(character if character.isprintable() or character in "\n\t" else " " for character in text)


def print_table(rows: Sequence[Sequence[str]], indent: int = 0) -> None:
    from rich.cells import cell_len, set_cell_size

    cells = [[sanitize_text(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(" " * indent + "    ".join(map(set_cell_size, row, widths, strict=True)).rstrip())


def print_json(value: object) -> None:
    """Print `value` as the HTTP API encodes it, but indented and in ASCII, which cannot contain escape sequences."""
    import json

    from puna.protocol import encode_json

    print(json.dumps(json.loads(encode_json(value)), indent=2))


def format_relative_time(timestamp: datetime) -> str:
    """Format `timestamp` as Ollama does: `4 minutes from now`, `2 days ago`, or `Forever` beyond 20 years."""
    seconds = (timestamp - datetime.now(UTC)).total_seconds()
    if seconds > 20 * 365 * _DAY_SECONDS:
        return "Forever"
    return f"{_format_duration(abs(seconds))} {'from now' if seconds > 0 else 'ago'}"


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in _TIME_UNITS.items():
        if seconds >= 2 * unit_seconds:
            return f"{int(seconds // unit_seconds)} {unit}s"
        if seconds >= unit_seconds and unit in _SINGULAR_DURATIONS:
            return _SINGULAR_DURATIONS[unit]
    return "Less than a second"


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {sanitize_text(warning)}", file=sys.stderr)
