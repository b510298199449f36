"""Exponential backoff for restarting a worker that crashes repeatedly."""

import math
import time
from typing import NamedTuple

from puna.errors import BusyError

_MAX_BACKOFF_SECONDS = 60.0


class _CrashRecord(NamedTuple):
    crash_count: int
    cause: str
    retry_at: float


class CrashBackoff:
    """There is no delay after the first crash. It is 1 s after the second consecutive one, and then doubles."""

    def __init__(self) -> None:
        self._records: dict[str, _CrashRecord] = {}

    def record_crash(self, weights_path: str, cause: str) -> None:
        crash_count = self._records[weights_path].crash_count + 1 if weights_path in self._records else 1
        delay = min(2 ** (crash_count - 2), _MAX_BACKOFF_SECONDS) if crash_count > 1 else 0
        self._records[weights_path] = _CrashRecord(crash_count, cause, time.monotonic() + delay)

    def record_success(self, weights_path: str) -> None:
        self._records.pop(weights_path, None)

    def check_retry_allowed(self, weights_path: str, model_name: str) -> None:
        """Raise BusyError if the delay after the last crash of `weights_path` has not elapsed."""
        record = self._records.get(weights_path)
        if record is None:
            return
        remaining_seconds = record.retry_at - time.monotonic()
        if remaining_seconds > 0:
            raise BusyError(
                f"The worker for {model_name} has failed {record.crash_count} times in a row; "
                f"the last time it {record.cause}. "
                f"Try again in {math.ceil(remaining_seconds)} s. `puna fit` and `puna check` may show why."
            )
