"""Per-request state, and the handlers' interface to the runtime and the store."""

import asyncio
import hashlib
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace
from starlette.requests import Request as HttpRequest

from puna.errors import OutOfMemoryError, RequestError
from puna.protocol import MAX_IMAGE_COUNT, Delta, Done, Image, Json, Request
from puna.runtime.interface import Runtime
from puna.runtime.memory.admission import MemoryReservation
from puna.server.api_keys import ApiKey
from puna.server.events import EventStream, gather_or_cancel
from puna.server.keep_alive import add_keep_alives
from puna.server.metrics import Metrics
from puna.server.request_record import get_request_record
from puna.server.response_store import ResponseStore
from puna.server.schemas.fields import GenerationBody, ModelBody
from puna.server.schemas.parsing import parse_body, parse_large_body
from puna.server.subprocess_task import ShowTask, get_task_result
from puna.store import ResolvedModel, Store, resolve_local_model

API_KEY_SCOPE_FIELD = "puna.api_key"
_EVICTION_RETRY_SECONDS = 0.05


@dataclass(frozen=True)
class Services:
    runtime: Runtime
    store: Store
    metrics: Metrics
    response_store: ResponseStore = field(default_factory=ResponseStore)


class RequestContext:
    """One HTTP request. `exit_stack` closes its streams once the response is sent or the client disconnects."""

    def __init__(self, http_request: HttpRequest, services: Services) -> None:
        self.http_request = http_request
        self.runtime = services.runtime
        self.store = services.store
        self.metrics = services.metrics
        self.response_store = services.response_store
        self.body = b""
        self.exit_stack = AsyncExitStack()
        self.memory = self.exit_stack.enter_context(MemoryReservation(self.evict_idle_model))
        self._parsed_body: object = None
        self.record = get_request_record()

    @property
    def elapsed_seconds(self) -> float:
        return self.record.elapsed_seconds

    @property
    def api_key(self) -> ApiKey | None:
        """The key that `AccessControlMiddleware` accepted for this request, or None if the server has no keys."""
        key: ApiKey | None = self.http_request.scope.get(API_KEY_SCOPE_FIELD)
        return key

    @property
    def api_key_hash(self) -> str | None:
        return self.api_key.sha256 if self.api_key else None

    @property
    def client_id(self) -> str:
        """The identity for fair queuing. Unlike the cache salt, a client cannot choose it."""
        return self.api_key.name if self.api_key else ""

    def derive_cache_salt(self, body: ModelBody) -> str:
        """Combine the API key and `body.cache_salt`. It is a hash, since it reaches workers and other nodes."""
        if not self.api_key and not body.cache_salt:
            return ""
        return hashlib.sha256(ascii((self.api_key_hash, body.cache_salt)).encode()).hexdigest()

    async def preparse_body(self, body_type: type) -> None:
        """Parse a large body in advance, so that `parse_body` does not block the event loop."""
        self._parsed_body = await parse_large_body(self.body, body_type, self.memory)

    def parse_body[Body](self, body_type: type[Body]) -> Body:
        body = self._parsed_body if isinstance(self._parsed_body, body_type) else parse_body(self.body, body_type)
        self.record.model = getattr(body, "model", None) or getattr(body, "name", None) or None
        return body

    async def evict_idle_model(self, required_bytes: int) -> bool:
        """Unload the idle model that expires first. Return False if idle models hold less than `required_bytes`."""
        models = [model for model in self.runtime.list_loaded_models() if not model.stats.running + model.stats.waiting]
        if not models or sum({model.pid: model.resident_bytes for model in models}.values()) < required_bytes:
            return False
        model = min(models, key=lambda model: model.expires_at or math.inf)
        await self.runtime.unload_model(model.resolved_model)
        return True

    def resolve_model(self, name: str) -> ResolvedModel:
        """Resolve a stored model. Paths are rejected: they would expose every file that the server can read."""
        if not name:
            raise RequestError("model is required")
        resolved_model = resolve_local_model(name, self.store, allow_paths=False)
        if name == self.record.model:
            self.record.model = resolved_model.name
            self.record.is_stored_model = True
        return resolved_model

    async def describe_model(self, name: str, *, verbose: bool = False) -> Json:
        """Return the /api/show response. It is cached unless `verbose`, as clients request it before every chat."""
        describe = describe_model if verbose else _describe_model_cached
        self.memory.release()  # a subprocess would otherwise wait for this request's own reservation
        while True:
            try:
                return await self.run_in_thread(describe, self.resolve_model(name), self.store, verbose)
            except OutOfMemoryError:
                if not await self.evict_idle_model(0):
                    raise
                await asyncio.sleep(_EVICTION_RETRY_SECONDS)

    async def run_in_thread[Item, **Arguments](
        self, function: Callable[Arguments, Item], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Item:
        return await asyncio.to_thread(function, *args, **kwargs)

    async def load_or_unload(self, body: ModelBody) -> Json:
        """Load the model, or unload it if `keep_alive` is 0. Return Ollama's `done_reason` and any load `warnings`."""
        resolved_model = self.resolve_model(body.model)
        keep_alive = body.keep_alive_seconds
        if keep_alive == 0:
            await self.runtime.unload_model(resolved_model)
            return {"done_reason": "unload"}
        info = await self.runtime.load_model(resolved_model, body.options, keep_alive)
        return {"done_reason": "load"} | ({"warnings": info.warnings} if info.warnings else {})

    async def generate(self, body: GenerationBody, request: Request) -> EventStream:
        return (await self.generate_all(body, [request]))[0]

    async def generate_all(self, body: GenerationBody, requests: Sequence[Request]) -> list[EventStream]:
        """Submit `requests` concurrently, and return their streams once each has produced its first event.

        With `body.stream`, a request that the engine has accepted need not have output yet, and an idle stream yields
        empty deltas.
        """
        resolved_model = self.resolve_model(body.model)
        keep_alive = body.keep_alive_seconds
        cache_salt = self.derive_cache_salt(body)
        if images := requests[0].list_images():  # the requests of one body have the same images
            await self.run_in_thread(_validate_images, images)
        pending_count = len(requests)

        def record_first_output() -> None:
            nonlocal pending_count
            pending_count -= 1
            if not pending_count and not requests[0].render_only:
                self.record.first_token_seconds = self.elapsed_seconds
                self.metrics.record_first_token(resolved_model.name, self.record.first_token_seconds)

        async def submit_request(request: Request) -> EventStream:
            request = replace(request, cache_salt=cache_salt, client_id=self.client_id, reports_acceptance=body.stream)
            events = await self.start_stream(self.runtime.generate(resolved_model, request, keep_alive))
            self.memory.release()  # the worker has processed the prompt, so its memory is resident or free
            if body.stream:
                return await add_keep_alives(events, self.exit_stack, record_first_output)
            record_first_output()
            return events

        return await gather_or_cancel([submit_request(request) for request in requests])

    async def start_stream[Item](self, items: AsyncGenerator[Item]) -> AsyncGenerator[Item]:
        """Await the first of `items` and return the full stream, so that an early error can set the HTTP status."""
        self.exit_stack.push_async_callback(items.aclose)
        first_item = await anext(items)

        last_delta: Delta | None = None  # None once the stream has finished

        def record_result(item: Item) -> Item:
            nonlocal last_delta
            if isinstance(item, Delta):
                last_delta = item
            elif isinstance(item, Done):
                last_delta = None
                self.record.add_result(item)
            return item

        self.exit_stack.callback(lambda: self.record.add_unfinished_result(last_delta))

        async def chain_items() -> AsyncGenerator[Item]:
            yield record_result(first_item)
            async for item in items:
                yield record_result(item)

        return chain_items()


def _validate_images(images: Sequence[Image]) -> None:
    """Validate the count and the headers of `images`, before a model is loaded for them."""
    from puna.multimodal.decode import open_image

    if len(images) > MAX_IMAGE_COUNT:
        raise RequestError(f"the request has {len(images):,} images, and the limit is {MAX_IMAGE_COUNT}. Send fewer.")
    for number, image in enumerate(images, 1):
        open_image(image.data, f"image {number} of {len(images)}")


def describe_model(resolved_model: ResolvedModel, store: Store, verbose: bool = False) -> Json:
    """Return the /api/show response, blocking the calling thread.

    A model directory is described in a subprocess: parsing its tokenizer here would stall every stream, and grow the
    server's resident memory.
    """
    if Path(resolved_model.weights).is_dir():
        return asyncio.run(get_task_result(ShowTask(resolved_model.name, verbose)))
    from puna.tools.show import show_model

    return show_model(resolved_model.name, verbose=verbose, store=store)


_describe_model_cached = lru_cache(maxsize=32)(describe_model)
