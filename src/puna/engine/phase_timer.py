"""Measures the time that an engine spends in prefill and in decode, for the throughput in `EngineStats`."""

import time
from collections.abc import Iterable

from puna.engine.request import GenerationRequest, LogitsRequest


class PhaseTimer:
    """Accumulates wall-clock time between the timestamps from which `Done` takes its durations.

    Time that concurrent requests share is counted once, so tokens divided by seconds is their combined throughput.
    """

    def __init__(self) -> None:
        self.prefill = _IntervalUnion()
        self.decode = _IntervalUnion()

    def record_step(self, requests: Iterable[LogitsRequest], step_seconds: float) -> None:
        """Call this after `requests` have been updated with the output of a step."""
        now = time.perf_counter()
        for request in requests:
            if not isinstance(request, GenerationRequest):
                self.prefill.add_interval(now - step_seconds, now)
                continue
            end = request.finished_at or now
            self.prefill.add_interval(request.started_at, request.first_token_at or end)
            if request.is_decoding:
                self.decode.add_interval(request.first_token_at, end)


class _IntervalUnion:
    """The total length of intervals that are added in chronological order, and may overlap."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._end = 0.0

    def add_interval(self, start: float, end: float) -> None:
        if end > self._end:
            self.seconds += end - max(start, self._end)
            self._end = end
