"""Incremental detokenization: decodes token bytes to complete UTF-8 characters, and matches stop strings."""

import codecs
from collections.abc import Iterable


class IncrementalDetokenizer:
    """Buffers bytes that may be the start of a stop string or an incomplete character."""

    def __init__(self, stops: Iterable[str] = (), included_stops: Iterable[str] = ()) -> None:
        """A stop string that is also in `included_stops` is kept at the end of the text."""
        self._included_stops = frozenset(included_stops)
        self._stops = [stop.encode() for stop in stops if stop]
        self._pending_bytes = b""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.matched_stop: str | None = None

    def feed_bytes(self, data: bytes, *, may_stop: bool = True) -> str:
        if self._stops:
            data = self._pending_bytes + data
            self._pending_bytes = b""
            if may_stop:
                data = self._split_at_stop(data)
        return self._decoder.decode(data)

    def finish(self, *, is_truncated: bool) -> str:
        """Flush the buffer. An incomplete character is dropped if `is_truncated`, and becomes U+FFFD otherwise."""
        pending = self._pending_bytes
        self._pending_bytes = b""
        return self._decoder.decode(pending, final=not is_truncated)

    def _split_at_stop(self, data: bytes) -> bytes:
        """Return the bytes before the first stop string, or before a possible start of one, which is buffered."""
        # The stop string that ends first wins, so the result does not depend on token boundaries.
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := data.find(stop)) >= 0]
        if matches:
            end, start, stop = min(matches)
            self.matched_stop = stop.decode()
            return data[: end if self.matched_stop in self._included_stops else start]
        safe_length = len(data)
        for stop in self._stops:
            start = data.find(stop[0])
            while 0 <= start < safe_length and not stop.startswith(data[start:]):
                start = data.find(stop[0], start + 1)
            if start >= 0:
                safe_length = min(safe_length, start)
        self._pending_bytes = data[safe_length:]
        return data[:safe_length]
