"""Adapts a handler to ASGI: reads the body, cancels on disconnect, and sends the result or the error."""

import asyncio
import gc
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from contextvars import Context

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from puna import system
from puna.errors import PunaError
from puna.protocol import Json, encode_json
from puna.runtime.memory.admission import request_reservation
from puna.server.context import RequestContext, Services
from puna.server.dialects import Dialect, get_dialect
from puna.server.request_record import CLIENT_CLOSED_REQUEST, get_request_record
from puna.server.schemas.parsing import read_body

log = logging.getLogger("puna")

_MIN_COLLECTED_BODY_BYTES = 1_000_000
_COLLECTION_DELAY_SECONDS = 0.05  # until the callers have dropped their references to the request

ChunkStream = AsyncGenerator[Json]
HandlerResult = Json | ChunkStream | Response
Handler = Callable[[RequestContext], Awaitable[HandlerResult]]


def build_json_response(body: Json, status: int = 200) -> Response:
    return Response(encode_json(body), status, media_type="application/json; charset=utf-8")


def reject_request(path: str, status: int, cause: str, message: str) -> Response:
    """Return the error response for a request that reaches no handler. `cause` and `message` are logged."""
    get_request_record().set_failure(status, cause, message)
    return build_json_response(get_dialect(path).format_error(status, message), status)


class Endpoint:
    """The ASGI app of one route. With `streams_body`, the handler reads the body and detects disconnects itself."""

    def __init__(
        self, handler: Handler, services: Services, body_type: type | None = None, *, streams_body: bool = False
    ) -> None:
        self._handler = handler
        self._services = services
        self._body_type = body_type
        self._streams_body = streams_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(Request(scope, receive), self._services)
        request_task = asyncio.create_task(self._handle_request(context, send))
        try:
            await asyncio.wait([request_task])
        except asyncio.CancelledError:  # the graceful shutdown timed out
            request_task.cancel()
            await asyncio.wait([request_task])
        await context.exit_stack.aclose()
        status = CLIENT_CLOSED_REQUEST if request_task.cancelled() else request_task.result()
        if status == CLIENT_CLOSED_REQUEST:
            context.record.set_failure(status, "client_closed")
        if len(context.body) >= _MIN_COLLECTED_BODY_BYTES:
            asyncio.get_running_loop().call_later(_COLLECTION_DELAY_SECONDS, _return_memory, context=Context())

    async def _handle_request(self, context: RequestContext, send: Send) -> int:
        path = context.http_request.scope["path"]
        request_reservation.set(context.memory)
        try:
            if context.api_key:
                context.api_key.require_access(context.http_request.scope["route"].path)
            if not self._streams_body:
                context.body = await read_body(context.http_request, context.memory)
                watcher_task = _cancel_on_disconnect(context.http_request.receive)
                context.exit_stack.callback(watcher_task.cancel)
                if self._body_type:
                    await context.preparse_body(self._body_type)
            result = await self._handler(context)
            if isinstance(result, dict):
                result = build_json_response(result)
        except ClientDisconnect:
            return CLIENT_CLOSED_REQUEST
        except Exception as error:
            status, message = report_error(error)
            result = build_json_response(get_dialect(path).format_exception(error, status, message), status)
        if not isinstance(result, Response):
            return await _send_stream(result, get_dialect(path), send)
        await result(context.http_request.scope, context.http_request.receive, send)
        return result.status_code


def _return_memory() -> None:
    """An error's traceback keeps a body in a reference cycle, and an idle server would never collect it."""
    gc.collect()
    system.trim_heap()


def _cancel_on_disconnect(receive: Receive) -> asyncio.Task[None]:
    """Start and return a task that cancels the current task when the client disconnects."""
    request_task = asyncio.current_task()
    assert request_task is not None

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        request_task.cancel()

    return asyncio.create_task(wait_for_disconnect())


def report_error(error: Exception) -> tuple[int, str]:
    """Return the HTTP status and message for `error`, and record it for the request's log line."""
    get_request_record().set_error(error)
    if not isinstance(error, PunaError):
        log.error("A request failed", exc_info=error)
        return 500, f"puna failed with {type(error).__name__}. The server's log has the details."
    return error.http_status, str(error)


async def _send_stream(chunks: ChunkStream, dialect: Dialect, send: Send) -> int:
    """Send `chunks`, and return the status for logs and metrics. A mid-stream error becomes the last frame."""
    headers = [
        (b"content-type", dialect.stream_content_type.encode()),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # disables nginx's response buffering
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    status = 200
    last_frame = dialect.last_frame
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                await send({"type": "http.response.body", "body": dialect.encode_frame(chunk), "more_body": True})
    except Exception as error:
        status, message = report_error(error)
        last_frame = dialect.encode_frame(dialect.format_error(status, message))
    await send({"type": "http.response.body", "body": last_frame})
    return status
