"""Downloads one blob with parallel range requests, replaces stalled connections, and hashes the data incrementally."""

import hashlib
import queue
import re
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from puna.errors import RegistryError
from puna.registry import http
from puna.registry.http import Response, Session, TransientError
from puna.registry.partial_blob import PartialBlob

MAX_CONNECTIONS = 8
STALL_TIMEOUT_SECONDS = 4.0  # doubled for a part after each stall, so that a slow link eventually succeeds
MAX_STALL_TIMEOUT_SECONDS = 60.0
MIN_RELATIVE_RATE = 0.05  # a connection below this fraction of the median rate counts as stalled
TICK_SECONDS = 0.05
READ_BYTES = 1 << 20
HASH_BYTES_PER_TICK = 64 << 20


class RateLimiter:
    """Limits the combined throughput of all connections to `rate` bytes per second. None means unlimited."""

    def __init__(self, rate: int | None = None) -> None:
        self.rate = rate
        self.read_bytes = min(max(rate // (4 * MAX_CONNECTIONS), 1), READ_BYTES) if rate else READ_BYTES
        self._next_send_time = 0.0
        self._lock = threading.Lock()

    def throttle(self, size: int) -> None:
        if self.rate:
            with self._lock:
                now = time.monotonic()
                self._next_send_time = max(self._next_send_time, now - TICK_SECONDS) + size / self.rate
                delay = self._next_send_time - now
            time.sleep(max(delay, 0))


class RemoteBlob:
    """A blob at a URL that serves range requests. A redirect target is reused until a request to it fails."""

    def __init__(self, session: Session, url: str, size: int) -> None:
        self.session = session
        self.url = url
        self.size = size
        self._redirect_url: str | None = None
        self._is_authorized = False  # after one success, a 401 means that the token has expired

    def open_range(self, requested: range, timeout: float | None = None) -> tuple[Response, range]:
        """Return the response and the byte range of its body, which is the whole blob if the server ignores Range."""
        headers = {"Range": f"bytes={requested.start}-{requested.stop - 1}"}
        redirect_url = self._redirect_url
        try:
            response = self.session.request("GET", redirect_url or self.url, headers, timeout=timeout)
        except TransientError:
            self._redirect_url = None
            raise
        if response.status not in (200, 206):
            self._redirect_url = None
            is_link_expired = redirect_url or http.get_origin(response.url) != http.get_origin(self.url)
            if is_link_expired or (response.status == 401 and self._is_authorized):
                raise TransientError(f"{http.describe_response(response)} Try again.")
            raise self.session.build_status_error(response)
        self._is_authorized = True
        self._redirect_url = response.url if response.url != self.url else None
        served = range(self.size)
        total = response.length
        if response.status == 206:
            content_range = re.fullmatch(
                r"bytes (\d{1,18})-(\d{1,18})/(\d{1,18}|\*)", response.getheader("Content-Range", "")
            )
            served = range(int(content_range[1]), int(content_range[2]) + 1) if content_range else range(0)
            total = int(content_range[3]) if content_range and content_range[3] != "*" else None
        if total not in (None, self.size):
            response.close()
            raise RegistryError(
                f"{http.get_host(response.url)} sent a file of {total:,} bytes, expected {self.size:,}. "
                "A proxy may have altered it, or the registry's copy is corrupt."
            )
        if requested.start not in served:
            response.close()
            raise TransientError(f"{http.get_host(response.url)} sent the wrong byte range. Try again.")
        return response, served


@dataclass(eq=False)
class _Connection:
    part_index: int
    stall_timeout: float
    start_time: float = field(default_factory=time.monotonic)
    window_start_time: float = field(default_factory=time.monotonic)
    window_start_bytes: int = 0
    received_bytes: int = 0
    written_bytes: int = 0
    is_full_body: bool = False  # the server ignored Range, and sends the whole blob
    is_cancelled: bool = False
    error: Exception | None = None


class BlobDownload:
    """`run` schedules parts, hashes and reports progress on the caller's thread. Each connection has its own thread."""

    def __init__(self, remote: RemoteBlob, partial: PartialBlob, rate_limiter: RateLimiter) -> None:
        self._remote = remote
        self._partial = partial
        self._rate_limiter = rate_limiter
        # Maps a part index to the earliest time of its next attempt.
        self._pending_parts = {
            part_index: 0.0 for part_index in range(len(partial.part_progress)) if partial.get_missing_range(part_index)
        }
        self._active: set[_Connection] = set()
        self._finished: queue.SimpleQueue[_Connection] = queue.SimpleQueue()
        self._failure_counts = [0] * len(partial.part_progress)
        self._completed_at_failure = partial.completed
        self._stall_counts = [0] * len(partial.part_progress)
        self._rates: list[float] = []
        self._supports_ranges = False
        self._resume_time = 0.0

    def run(self, on_progress: Callable[[int], None]) -> str:
        """Download the missing parts, and return the digest of the complete file."""
        partial = self._partial
        hasher = hashlib.sha256()
        hashed_bytes = 0
        try:
            while hashed_bytes < partial.size:
                self._cancel_stalled()
                self._start_connections()
                on_progress(partial.completed)
                start = hashed_bytes
                stop = min(partial.find_first_gap(start), start + HASH_BYTES_PER_TICK)
                for offset in range(start, stop, READ_BYTES):
                    hasher.update(partial.read(offset, min(READ_BYTES, stop - offset)))
                hashed_bytes = stop
                if stop > start:
                    partial.start_writeback(start, stop - start)
                if hashed_bytes < partial.size:
                    self._collect_finished(0 if stop - start > READ_BYTES else TICK_SECONDS)
        finally:
            for connection in self._active:
                connection.is_cancelled = True
        return f"sha256:{hasher.hexdigest()}"

    def _start_connections(self) -> None:
        now = time.monotonic()
        if now < self._resume_time or any(connection.is_full_body for connection in self._active):
            return
        # Use one connection until Range is known to work. Otherwise each connection would receive the whole blob.
        available_count = (MAX_CONNECTIONS if self._supports_ranges else 1) - len(self._active)
        ready_parts = sorted(index for index, start_time in self._pending_parts.items() if start_time <= now)
        for part_index in ready_parts[: max(available_count, 0)]:
            del self._pending_parts[part_index]
            if self._partial.get_missing_range(part_index):
                stall_timeout = STALL_TIMEOUT_SECONDS * 2 ** self._stall_counts[part_index]
                connection = _Connection(part_index, min(stall_timeout, MAX_STALL_TIMEOUT_SECONDS))
                self._active.add(connection)
                threading.Thread(target=self._receive_part, args=(connection,), daemon=True).start()

    def _receive_part(self, connection: _Connection) -> None:
        try:
            requested = self._partial.get_missing_range(connection.part_index) or range(1)
            response, served = self._remote.open_range(requested, timeout=2 * connection.stall_timeout)
            connection.is_full_body = response.status == 200
            self._supports_ranges = not connection.is_full_body
            offset = served.start
            stop = served.stop if connection.is_full_body else min(served.stop, requested.stop)
            with response:
                while offset < stop and not connection.is_cancelled:
                    with http.translate_network_errors(response.url):
                        data = response.read1(min(self._rate_limiter.read_bytes, stop - offset))
                        if not data:
                            raise ConnectionError("the response body is truncated")
                    connection.received_bytes += len(data)
                    connection.written_bytes += self._partial.write(offset, data)
                    offset += len(data)
                    self._rate_limiter.throttle(len(data))
        except Exception as error:
            connection.error = error
        self._finished.put(connection)

    def _collect_finished(self, timeout: float) -> None:
        try:
            while True:
                connection = self._finished.get(timeout=timeout)
                timeout = 0
                if connection in self._active:
                    if not connection.error:
                        self._rates.append(connection.received_bytes / (time.monotonic() - connection.start_time))
                    self._release_connection(connection, connection.error)
        except queue.Empty:
            return

    def _cancel_stalled(self) -> None:
        now = time.monotonic()
        for connection in list(self._active):
            window_seconds = now - connection.window_start_time
            if window_seconds < connection.stall_timeout:
                continue
            rate = (connection.received_bytes - connection.window_start_bytes) / window_seconds
            other_rates = [
                other.received_bytes / (now - other.start_time) for other in self._active if other is not connection
            ]
            median_rate = statistics.median([*self._rates[-MAX_CONNECTIONS:], *other_rates] or [0])
            # A full-body download cannot resume, and a rate limit is slow by design, so both stall only at zero.
            min_rate = 0 if connection.is_full_body or self._rate_limiter.rate else MIN_RELATIVE_RATE * median_rate
            if rate <= min_rate:
                self._stall_counts[connection.part_index] += 1
                stall_error = TransientError(f"the connection to {self._remote.session.host} stalled. Try again.")
                self._release_connection(connection, stall_error)
            connection.window_start_time = now
            connection.window_start_bytes = connection.received_bytes

    def _release_connection(self, connection: _Connection, error: Exception | None) -> None:
        connection.is_cancelled = True
        self._active.remove(connection)
        part_index = connection.part_index
        now = time.monotonic()
        self._pending_parts[part_index] = now
        if error is None:
            return
        if not isinstance(error, TransientError):
            raise error
        if self._partial.completed > self._completed_at_failure:
            # Progress on any part resets the failure counts, since a server may limit concurrent connections.
            self._failure_counts = [0] * len(self._failure_counts)
            self._completed_at_failure = self._partial.completed
        if connection.written_bytes:
            return
        self._failure_counts[part_index] += 1
        if self._failure_counts[part_index] >= http.MAX_ATTEMPTS:
            raise RegistryError(f"{error} The partial download is kept, and the next pull resumes it.") from error
        self._pending_parts[part_index] = now + error.compute_backoff(self._failure_counts[part_index])
        if error.retry_after or not self._active:
            self._resume_time = self._pending_parts[part_index]
