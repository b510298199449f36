"""The server's log: one line for each HTTP request, as text or JSON."""

import json
import logging
import re
from datetime import UTC, datetime

from starlette.datastructures import Headers, MutableHeaders
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from puna import settings
from puna.protocol import Json
from puna.server.app import ROUTES
from puna.server.metrics import Metrics
from puna.server.request_record import CLIENT_CLOSED_REQUEST, RequestRecord, current_record

log = logging.getLogger("puna")

RECORD_SCOPE_FIELD = "puna.record"

_ROUTE_PATTERNS = {path: compile_path(path)[0] for _, path, _ in ROUTES}
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_UNQUOTED_VALUE = re.compile(r"[\w./:@{}+-]+", re.ASCII)
_MAX_VALUE_LENGTH = 400
_POLLED_ROUTES = ("/health", "/metrics", "/api/stats", "/api/ps", "/api/markdown")  # a success has DEBUG level


def configure_logging() -> None:
    handler = logging.StreamHandler()
    is_json = settings.get_log_format() == "json"
    handler.setFormatter(JsonFormatter() if is_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.DEBUG if settings.is_debug_enabled() else logging.INFO)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = getattr(record, "request_fields", None) or {"message": super().format(record)}
        return json.dumps({"time": timestamp, "level": record.levelname, **fields})


class RequestLogMiddleware:
    """Gives each request an id and a `RequestRecord`, and reports the record when the request ends.

    It must wrap access control, so that it sees rejected requests.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics | None = None) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        client_request_id = Headers(scope=scope).get("x-request-id", "")
        record = scope[RECORD_SCOPE_FIELD] = RequestRecord()
        if _REQUEST_ID.fullmatch(client_request_id):
            record.id = client_request_id

        async def send_with_request_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["X-Request-Id"] = record.id
                record.status = record.status or message["status"]
            await send(message)

        with current_record.set(record):
            try:
                await self._app(scope, receive, send_with_request_id)
            except Exception as error:
                record.set_error(error)
                raise
            finally:
                report_request(scope, record, self._metrics)


def report_request(scope: Scope, record: RequestRecord, metrics: Metrics | None) -> None:
    """Log a finished request, and count it in `metrics`."""
    record.status = record.status or CLIENT_CLOSED_REQUEST
    route = _find_route(scope)
    if metrics:
        metrics.record_request(route, record)
    level = logging.WARNING if record.status >= 500 else logging.INFO
    if record.status < 400 and route in _POLLED_ROUTES:
        level = logging.DEBUG
    if log.isEnabledFor(level):
        fields = _collect_fields(scope, route, record)
        text = " ".join(f"{name}={_format_value(value)}" for name, value in fields.items())
        log.log(level, "%s", text, extra={"request_fields": fields})


def _find_route(scope: Scope) -> str:
    """Return the route's path template. The path itself is unbounded, and may contain anything."""
    if route := scope.get("route"):
        return str(route.path)
    matches = (path for path, pattern in _ROUTE_PATTERNS.items() if pattern.match(scope.get("path", "")))
    return next(matches, "unmatched")


def _collect_fields(scope: Scope, route: str, record: RequestRecord) -> Json:
    fields = {
        "request_id": record.id,
        "method": scope.get("method"),
        "route": route,
        "status": record.status,
        "cause": record.cause,
        "key": record.key_name,
        "client": scope["client"][0] if scope.get("client") else None,
        "model": record.model,
        **{f"{kind}_tokens": count for kind, count in record.count_tokens().items()},
        "load_seconds": max((result.load_duration for result in record.results), default=None),
        "queue_seconds": max((result.queue_duration for result in record.results), default=None),
        "first_token_seconds": record.first_token_seconds,
        "seconds": record.elapsed_seconds,
        "detail": record.detail,
    }
    return {name: _shorten_value(value) for name, value in fields.items() if value is not None}


def _shorten_value(value: object) -> object:
    if isinstance(value, float):
        return round(value, 4)
    return value[:_MAX_VALUE_LENGTH] if isinstance(value, str) else value


def _format_value(value: object) -> str:
    """Quote and escape text, so that a client cannot forge a field, a line or a terminal escape sequence."""
    return str(value) if _UNQUOTED_VALUE.fullmatch(str(value)) else json.dumps(value)
