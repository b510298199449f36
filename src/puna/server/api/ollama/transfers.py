"""/api/pull and /api/push."""

import ipaddress
from collections.abc import Callable
from functools import partial
from typing import Annotated

from msgspec import Meta

from puna import registry
from puna.errors import ForbiddenError
from puna.server.api.ollama import progress
from puna.server.context import RequestContext
from puna.server.endpoint import HandlerResult
from puna.server.schemas.fields import ModelNameBody

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class TransferBody(ModelNameBody, kw_only=True):
    insecure: bool = False
    stream: bool = True
    limit_rate: Annotated[int, Meta(ge=0)] = 0  # bytes per second


async def pull_model(context: RequestContext) -> HandlerResult:
    return await _run_transfer(context, registry.pull_model)


async def push_model(context: RequestContext) -> HandlerResult:
    # A push sends stored weights to a registry of the client's choice, with the server's registry credentials.
    if context.api_key is None and not _is_loopback_client(context):
        raise ForbiddenError(
            "a server with no API key accepts a push only from a loopback client. "
            "Push on the server's machine, or set PUNA_API_KEY on the server and the client."
        )
    return await _run_transfer(context, registry.push_model)


def _is_loopback_client(context: RequestContext) -> bool:
    """A request that a reverse proxy forwarded does not count, even if the proxy connects from loopback."""
    if context.http_request.client is None or any(name in context.http_request.headers for name in _PROXY_HEADERS):
        return False
    try:
        return ipaddress.ip_address(context.http_request.client.host).is_loopback
    except ValueError:
        return False


async def _run_transfer(context: RequestContext, transfer: Callable[..., object]) -> HandlerResult:
    body = context.parse_body(TransferBody)
    function = partial(
        transfer, body.model_name, store=context.store, insecure=body.insecure, limit_rate=body.limit_rate or None
    )
    return await progress.respond_with_progress(context, progress.stream_from_thread(function), stream=body.stream)
