"""Formatting and parsing of byte sizes and durations."""

import math
import re

from puna.errors import RequestError

_UNIT_PREFIXES = " KMGT"
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_DURATION_PART = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNIT_SECONDS)})"


def format_size(size: float) -> str:
    """Format `size` bytes in decimal units, as Ollama does: `144 MB`, `1.1 GB`."""
    power = 0
    while size >= 999.5 and power < len(_UNIT_PREFIXES) - 1:
        size /= 1000
        power += 1
    digits = 1 if power and size < 9.95 else 0
    return f"{size:.{digits}f} {_UNIT_PREFIXES[power].strip()}B"


def parse_size(text: str, setting_name: str) -> int:
    """Parse `200M` or `1.5GB` as decimal and `2GiB` as binary units. `setting_name` prefixes the error message."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])(I)?)?B?", text.strip().upper())
    if not match:
        raise RequestError(f"{setting_name}: {text!r} is not a size. Write it like 1500M or 2G.")
    number, prefix, binary_marker = match.groups()
    base = 1024 if binary_marker else 1000
    return int(float(number) * base ** _UNIT_PREFIXES.index(prefix or " "))


def parse_duration(value: str | float, setting_name: str) -> float:
    """Parse a number of seconds, or a Go duration such as `1h30m`, to seconds. A negative result means forever."""
    seconds = math.nan
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(r"[-+]?\d{1,18}(\.\d{1,18})?", text):
            seconds = float(text)
        elif len(text) < 100 and re.fullmatch(rf"[-+]?(?:{_DURATION_PART})+", text):
            seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text))
            seconds *= -1 if text.startswith("-") else 1
    else:
        seconds = float(max(min(value, 1e18), -1))
    if math.isnan(seconds):
        raise RequestError(
            f"{setting_name}: {value!r:.60} is not a duration. Write seconds, or a duration like 5m or 1h30m."
        )
    return seconds
