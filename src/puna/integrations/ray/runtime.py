"""The cluster `Runtime`, which forwards each call to a Ray Serve replica and retries if that replica dies."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

from msgspec import structs
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from puna.errors import BusyError, InferenceError, PunaError
from puna.integrations.ray.status_store import ReplicaStatus
from puna.protocol import Delta, EmbedRequest, Event, ModelInfo, Options, Request, RerankRequest, Vectors
from puna.runtime.interface import LoadedModel, Runtime, RuntimeStats, build_runtime_stats
from puna.store import ResolvedModel

_MAX_ATTEMPTS = 4
_STATUS_TIMEOUT_SECONDS = 4
_PROMPT_PREFIX_LENGTH = 1000  # characters or tokens that are hashed into the routing key
_LOGITS_PREFIX_LENGTH = 32


def compute_routing_key(resolved_model: ResolvedModel, request: Request) -> str:
    """Return a key that is equal for all turns of a conversation, so that they hit the same replica's prefix cache."""
    first_user_index = next((index for index, message in enumerate(request.messages) if message.role == "user"), 0)
    leading_messages = [message.content for message in request.messages[: first_user_index + 1]]
    prompt = (request.context or request.prompt)[:_PROMPT_PREFIX_LENGTH]
    key = (resolved_model.digest, request.cache_salt, leading_messages, prompt)
    return hashlib.sha256(ascii(key).encode()).hexdigest()


class ClusterRuntime(Runtime):
    def __init__(self, handle: DeploymentHandle, status_store: Any) -> None:
        self._handle = handle
        self._status_store = status_store
        self._statuses: list[ReplicaStatus] = []

    async def generate(
        self, resolved_model: ResolvedModel, request: Request, keep_alive: float | None = None
    ) -> AsyncGenerator[Event]:
        handle = self._handle.options(
            method_name="generate", stream=True, session_id=compute_routing_key(resolved_model, request)
        )
        has_output = False
        for attempt in range(_MAX_ATTEMPTS):
            try:
                with _translate_serve_errors():
                    batches = handle.remote(resolved_model, request, keep_alive)
                    try:
                        async for batch in batches:
                            for event in batch:
                                has_output = has_output or event != Delta()  # a retry may repeat the acceptance
                                yield _unwrap_result(event)
                        return
                    except asyncio.CancelledError, GeneratorExit:
                        batches.cancel()
                        raise
            except RayActorError as error:
                if has_output or attempt == _MAX_ATTEMPTS - 1:
                    raise _build_replica_died_error(resolved_model) from error

    async def embed(
        self, resolved_model: ResolvedModel, request: EmbedRequest, keep_alive: float | None = None
    ) -> Vectors:
        return cast(Vectors, await self._call_replica("embed", resolved_model, request, keep_alive))

    async def rerank(
        self, resolved_model: ResolvedModel, request: RerankRequest, keep_alive: float | None = None
    ) -> Vectors:
        return cast(Vectors, await self._call_replica("rerank", resolved_model, request, keep_alive))

    async def tokenize(self, resolved_model: ResolvedModel, text: str, keep_alive: float | None = None) -> list[int]:
        return list(await self._call_replica("tokenize", resolved_model, text, keep_alive))

    async def detokenize(
        self, resolved_model: ResolvedModel, tokens: Sequence[int], keep_alive: float | None = None
    ) -> str:
        return str(await self._call_replica("detokenize", resolved_model, tokens, keep_alive))

    async def compute_logits(
        self,
        resolved_model: ResolvedModel,
        tokens: Sequence[int],
        keep_alive: float | None = None,
        cache_salt: str = "",
        client_id: str = "",
    ) -> tuple[bytes, int]:
        # Successive calls append a few tokens to a possibly short prompt, so only a short prefix is stable.
        prefix = tuple(tokens[:_LOGITS_PREFIX_LENGTH])
        key = compute_routing_key(resolved_model, Request(prompt=prefix, cache_salt=cache_salt))
        result = await self._call_replica(
            "compute_logits", resolved_model, tokens, keep_alive, cache_salt, client_id, routing_key=key
        )
        return cast(tuple[bytes, int], result)

    async def describe_processor(self, resolved_model: ResolvedModel, keep_alive: float | None = None) -> bytes:
        return bytes(await self._call_replica("describe_processor", resolved_model, keep_alive))

    async def load_model(
        self, resolved_model: ResolvedModel, options: Options | None = None, keep_alive: float | None = None
    ) -> ModelInfo:
        """Load the model on every replica, since the next conversation may be routed to any of them."""
        results = await self._broadcast("load_model", resolved_model, options, keep_alive)
        await self.refresh_statuses()
        infos: list[ModelInfo] = [_unwrap_result(result) for result in results]
        if infos:
            return infos[0]
        return cast(ModelInfo, await self._call_replica("load_model", resolved_model, options, keep_alive))

    async def unload_model(self, resolved_model: ResolvedModel) -> None:
        await self._broadcast("unload_model", resolved_model)

    async def refresh_statuses(self) -> None:
        """Fetch the replica statuses that `list_loaded_models` and `get_stats` report, or keep the previous ones."""
        with suppress(TimeoutError):  # /health must answer while Ray restarts the status store
            async with asyncio.timeout(_STATUS_TIMEOUT_SECONDS):
                self._statuses = await self._status_store.list_statuses.remote()

    def list_loaded_models(self) -> list[LoadedModel]:
        return [model for models, _ in self._statuses for model in models]

    def get_stats(self) -> RuntimeStats:
        replica_stats = [stats for _, stats in self._statuses]
        entries = [entry for stats in replica_stats for entry in stats.models.items()]
        return structs.replace(
            build_runtime_stats(sum(stats.requests for stats in replica_stats), entries),
            hangs=sum(stats.hangs for stats in replica_stats),
            unresponsive_workers=sum(stats.unresponsive_workers for stats in replica_stats),
        )

    async def _call_replica(
        self, method: str, resolved_model: ResolvedModel, *arguments: Any, routing_key: str = ""
    ) -> Any:
        for _ in range(_MAX_ATTEMPTS):
            with _translate_serve_errors(), suppress(RayActorError):
                handle = self._handle.options(method_name="call", session_id=routing_key)
                response = handle.remote(method, resolved_model, *arguments)
                try:
                    return _unwrap_result(await response)
                except asyncio.CancelledError:
                    response.cancel()
                    raise
        raise _build_replica_died_error(resolved_model)

    async def _broadcast(self, method: str, *arguments: Any) -> list[Any]:
        """Call `method` on every replica, and return the results of those that are alive."""
        with _translate_serve_errors():
            responses = self._handle.broadcast("call", method, *arguments)
            results = await responses.results_async(return_exceptions=True)
        return [result for result in results if not isinstance(result, RayActorError)]


def _unwrap_result(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result


@contextmanager
def _translate_serve_errors() -> Iterator[None]:
    try:
        yield
    except BackPressureError as error:
        raise BusyError("server busy, please try again. Every replica is full, and so is the queue.") from error
    except DeploymentUnavailableError as error:
        raise BusyError("No replica is running. See `serve status` on the cluster, and try again.") from error


def _build_replica_died_error(resolved_model: ResolvedModel) -> PunaError:
    return InferenceError(f"The replica that was running {resolved_model.name} died. Send the request again.")
