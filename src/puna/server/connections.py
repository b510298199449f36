"""Limits on HTTP connections: their count, the size of their headers, and how long a client may stall."""

import asyncio
import time
from functools import partial
from typing import Any, cast

from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from puna.protocol import encode_json
from puna.server.endpoint import reject_request
from puna.server.metrics import Metrics
from puna.server.request_log import RECORD_SCOPE_FIELD, RequestLogMiddleware, report_request
from puna.server.request_record import RequestRecord

MAX_CONNECTIONS = 4096
MAX_HEADER_BYTES = 65_536
CLIENT_TIMEOUT_SECONDS = 60.0  # to send the headers, to send the next `_MIN_BODY_BYTES`, or to read any of a reply
_MIN_BODY_BYTES = 16_384
_MIN_STALL_SECONDS = 3.0  # before a connection with a request in progress may be replaced
_MAX_CHECK_INTERVAL_SECONDS = 10.0  # a longer one means that the server was paused, which is not the client's stall
_CAUSES_BY_STATUS = {400: "invalid_request", 408: "client_timeout", 431: "headers_too_large", 503: "busy"}
_HEADER_LIMIT_MESSAGE = f"The request's URL and headers exceed {MAX_HEADER_BYTES} bytes. Shorten them."


class LimitedHttpProtocol(HttpToolsProtocol):
    """One connection. uvicorn itself times out only the idle period after a response.

    A connection beyond `max_connections` replaces the one that has waited longest for its client. If none is waiting,
    its request gets a 503.
    """

    def __init__(self, *arguments: Any, max_connections: int, metrics: Metrics | None = None, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._max_connections = max_connections
        self._metrics = metrics
        self._last_progress_time = time.monotonic()
        self._last_check_time = self._last_progress_time
        self._header_bytes = 0
        self._body_bytes = 0  # since `_last_progress_time`
        self._unsent_bytes = 0  # at the last `enforce_timeout`

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        if len(self.connections) >= self._max_connections:
            self._replace_stalled_connection()
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:  # type: ignore[override]
        if self.timeout_keep_alive_task:
            self._record_progress()
        self._header_bytes += len(data)  # the parser's callbacks reset it if `data` has more than headers
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self._close_with_error(431, _HEADER_LIMIT_MESSAGE)

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        self._record_progress()
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MAX_HEADER_BYTES:
            self.app = RequestLogMiddleware(partial(_send_rejection, 431, _HEADER_LIMIT_MESSAGE), self._metrics)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._body_bytes += len(body)
        if self._body_bytes >= _MIN_BODY_BYTES:
            self._record_progress()
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._record_progress()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._record_progress()
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._header_bytes += 1  # the parser's callbacks may have reset it, but a request did arrive
        self._report_failure(400, msg)
        super().send_400_response(msg)

    def enforce_timeout(self) -> None:
        """Close the connection if its client has stalled for `CLIENT_TIMEOUT_SECONDS`. Call it about once a second."""
        check_interval = time.monotonic() - self._last_check_time
        self._last_check_time += check_interval
        unsent_bytes = self.transport.get_write_buffer_size()
        if (
            check_interval > _MAX_CHECK_INTERVAL_SECONDS
            or unsent_bytes < self._unsent_bytes
            or not self._is_waiting_for_client()
        ):
            self._record_progress()
        self._unsent_bytes = unsent_bytes
        if time.monotonic() - self._last_progress_time < CLIENT_TIMEOUT_SECONDS:
            return
        if unsent_bytes:
            self._report_failure(408, f"The client read nothing for {CLIENT_TIMEOUT_SECONDS:g} seconds.")
            self._abort_connection()
        elif not self.timeout_keep_alive_task:
            self._close_with_error(
                408,
                f"The request timed out: its headers, and each {_MIN_BODY_BYTES} bytes of its body, must arrive within "
                f"{CLIENT_TIMEOUT_SECONDS:g} seconds. Send it again.",
            )

    def _record_progress(self) -> None:
        self._last_progress_time = time.monotonic()
        self._body_bytes = 0

    def _is_waiting_for_client(self) -> bool:
        cycle = self.cycle
        if cycle is None or cycle.response_complete or self.transport.get_write_buffer_size():
            return True
        return cycle.more_body and not self.flow.read_paused and not cycle.waiting_for_100_continue

    def _is_replaceable(self) -> bool:
        if not self._is_waiting_for_client():
            return False
        is_idle = (self.cycle is None or self.cycle.response_complete) and not self.transport.get_write_buffer_size()
        return is_idle or time.monotonic() - self._last_progress_time >= _MIN_STALL_SECONDS

    def _replace_stalled_connection(self) -> None:
        connections = cast(set[LimitedHttpProtocol], self.connections)
        waiting_connections = [connection for connection in connections if connection._is_replaceable()]
        if waiting_connections:
            min(waiting_connections, key=lambda connection: connection._last_progress_time)._abort_connection()
        if len(connections) >= self._max_connections:
            message = f"The server is at its limit of {self._max_connections} connections. Try again later."
            self.app = RequestLogMiddleware(partial(_send_rejection, 503, message), self._metrics)

    def _abort_connection(self) -> None:
        self.connections.discard(self)  # `connection_lost` would do so only in the next iteration of the event loop
        self.transport.abort()

    def _report_failure(self, status: int, message: str) -> None:
        """Record why the server ends this connection's request. A connection that sent no request is not reported."""
        cause = _CAUSES_BY_STATUS[status]
        if self.cycle and not self.cycle.response_complete:
            scope = cast(Scope, self.cycle.scope)
            if record := scope.get(RECORD_SCOPE_FIELD):
                record.set_failure(status, cause, message)
        elif self._header_bytes:
            record = RequestRecord(status=status, cause=cause, detail=message)
            report_request({"client": self.client}, record, self._metrics)

    def _close_with_error(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        self._report_failure(status, message)
        is_mid_response = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if not is_mid_response:
            body = encode_json({"error": message})
            headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[status] + headers + body)
        self.transport.close()


async def _send_rejection(status: int, message: str, scope: Scope, receive: Receive, send: Send) -> None:
    response = reject_request(scope["path"], status, _CAUSES_BY_STATUS[status], message)
    response.headers["connection"] = "close"
    await response(scope, receive, send)
