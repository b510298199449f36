"""Model management: /api/tags, /api/ps, /api/show, /api/status, /api/copy and /api/delete."""

import time
from contextlib import suppress
from functools import lru_cache

from msgspec import Struct
from starlette.responses import Response

from puna import settings
from puna.errors import ModelFileError, PunaError, UnsupportedError
from puna.protocol import Json, Options
from puna.runtime.interface import LoadedModel
from puna.server.context import RequestContext, describe_model
from puna.server.schemas.fields import ModelNameBody
from puna.store import Store, copy_model, remove_model, resolve_local_model
from puna.store.details import build_model_summary, build_tags_response, format_timestamp

_FOREVER_SECONDS = 200 * 365 * 86400  # Ollama's clients display an expiry this distant as "forever"


class ShowBody(ModelNameBody, kw_only=True):
    verbose: bool = False
    options: Options = Options()


class CopyBody(Struct):
    source: str
    destination: str


async def list_tags(context: RequestContext) -> Json:
    return await context.run_in_thread(_build_listing, context.store)


def _build_listing(store: Store) -> Json:
    listing = build_tags_response(store)
    for entry in listing["models"]:
        with suppress(PunaError):  # the listing's `warnings` already report an unreadable model
            summary = _read_model_summary(store, entry["name"], entry["digest"], entry["modified_at"])
            if summary:
                entry["capabilities"], lengths = summary
                entry["details"] |= lengths
    return listing


@lru_cache(maxsize=10_000)
def _read_model_summary(store: Store, name: str, digest: str, modified_at: str) -> tuple[list[str], Json] | None:
    """Return a model's capabilities and its context and embedding lengths, or None if it is unsupported or corrupt.

    This reads the weights' header. `digest` and `modified_at` are only cache keys, so a pull invalidates the result.
    """
    resolved_model = resolve_local_model(name, store, allow_paths=False, with_base=False)
    try:
        model_description = describe_model(resolved_model, store)
    except PunaError as error:
        # An error from a subprocess keeps only its HTTP status.
        if error.http_status in (UnsupportedError.http_status, ModelFileError.http_status):
            return None
        raise
    info = model_description["model_info"]
    family = model_description["details"]["family"]
    lengths = {key: info.get(f"{family}.{key}") for key in ("context_length", "embedding_length")}
    known_lengths = {key: length for key, length in lengths.items() if isinstance(length, int)}
    return model_description.get("capabilities", []), known_lengths


async def list_running_models(context: RequestContext) -> Json:
    loaded = sorted(context.runtime.list_loaded_models(), key=lambda model: -(model.expires_at or float("inf")))
    entries = await context.run_in_thread(lambda: [_serialize_running_model(context.store, model) for model in loaded])
    return {"models": entries}


def _serialize_running_model(store: Store, model: LoadedModel) -> Json:
    details = {}
    with suppress(PunaError):  # it may have been removed since it was loaded
        details = build_model_summary(store, store.get_model(model.resolved_model.name))["details"]
    # Clients display `size == size_vram` as "100% GPU".
    host_bytes = model.resident_bytes if model.info.uses_cpu else 0
    configured_length = _get_configured_context_length(model.resolved_model.parameters.num_ctx)
    return {
        "name": model.resolved_model.name,
        "model": model.resolved_model.name,
        "size": model.stats.video_bytes + host_bytes,
        "digest": model.resolved_model.digest,
        "details": details,
        "expires_at": format_timestamp(model.expires_at or time.time() + _FOREVER_SECONDS),
        "size_vram": model.stats.video_bytes,
        "context_length": min(configured_length or model.info.context_length, model.info.context_length),
        "backend": model.info.backend,
        "pid": model.pid,
    }


def _get_configured_context_length(num_ctx: int | None) -> int | None:
    return num_ctx if num_ctx and num_ctx > 0 else settings.get_context_length()


async def show_model(context: RequestContext) -> Json:
    body = context.parse_body(ShowBody)
    description = await context.describe_model(body.model_name, verbose=body.verbose)
    num_ctx = body.options.num_ctx or context.resolve_model(body.model_name).parameters.num_ctx
    configured_length = _get_configured_context_length(num_ctx)
    trained_length = description["model_info"].get(f"{description['details']['family']}.context_length")
    if not configured_length or not isinstance(trained_length, int):  # the limit is then known only after a load
        return description
    return description | {"serving_context_length": min(configured_length, trained_length)}


async def get_cloud_status(context: RequestContext) -> Json:
    """Report that Ollama's cloud models are unavailable, so that its clients do not offer them."""
    return {"cloud": {"disabled": True, "source": "config"}}


async def copy_stored_model(context: RequestContext) -> Json | Response:
    body = context.parse_body(CopyBody)
    warnings = await context.run_in_thread(copy_model, context.store, body.source, body.destination)
    return {"warnings": warnings} if warnings else Response()


async def delete_model(context: RequestContext) -> Json | Response:
    name = context.parse_body(ModelNameBody).model_name
    with suppress(PunaError):  # a corrupt model cannot be resolved, but must still be removable
        await context.runtime.unload_model(context.resolve_model(name))
    problems = (await context.run_in_thread(remove_model, context.store, name)).problems
    return {"warnings": problems} if problems else Response()
