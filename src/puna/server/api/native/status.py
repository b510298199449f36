"""Server identification, health and statistics."""

import msgspec
from starlette.responses import PlainTextResponse, Response

from puna.protocol import Json
from puna.server.context import RequestContext
from puna.server.identity import OLLAMA_VERSION, compute_store_id
from puna.server.metrics import CONTENT_TYPE
from puna.version import __version__


async def get_root(context: RequestContext) -> Response:
    """Return the exact text that Ollama's clients use to detect a server."""
    return PlainTextResponse("Ollama is running")


async def get_version(context: RequestContext) -> Json:
    return {"version": OLLAMA_VERSION, "puna_version": __version__}


async def get_health(context: RequestContext) -> Json:
    """The HTTP status is 200 even if a worker hangs: the server replaces it, and still serves the other models."""
    stats = context.runtime.get_stats()
    return {
        "status": "degraded" if stats.unresponsive_workers else "ok",
        "server": "puna",
        "version": __version__,
        "store": compute_store_id(context.store.root),
        "unresponsive_workers": stats.unresponsive_workers,
        "hangs": stats.hangs,
    }


async def get_metrics(context: RequestContext) -> Response:
    return Response(context.metrics.render_text(), media_type=CONTENT_TYPE)


async def get_stats(context: RequestContext) -> Json:
    return msgspec.structs.asdict(context.runtime.get_stats())
