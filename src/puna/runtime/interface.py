"""The `Runtime` protocol, through which the server runs inference without knowing where models are loaded."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Protocol

from msgspec import Struct, field

from puna.protocol import EmbedRequest, EngineStats, Event, ModelInfo, Options, Request, RerankRequest, Vectors
from puna.store.resolved_model import ResolvedModel


class LoadedModel(Struct, frozen=True, kw_only=True):
    resolved_model: ResolvedModel
    info: ModelInfo
    resident_bytes: int  # RSS of the worker, which is shared by all models with the same base weights
    expires_at: float | None  # Unix time, or None if the model stays loaded indefinitely
    pid: int
    stats: EngineStats


class ModelStats(Struct, frozen=True, kw_only=True):
    """Totals since the server started. Models that share a worker count `engine` under the name that started it."""

    loads: int = 0
    crashes: int = 0
    engine: EngineStats = field(default_factory=EngineStats)


class RuntimeStats(Struct, frozen=True, kw_only=True):
    """The response of /api/stats. The field names are its JSON keys."""

    loads: int
    crashes: int
    hangs: int = 0  # workers that were killed because they hung; `crashes` includes them
    unresponsive_workers: int = 0  # workers that currently make no progress
    requests: int  # running or queued
    engine: EngineStats  # summed over all workers, including exited ones
    models: dict[str, ModelStats]  # by model name


class Runtime(Protocol):
    """Loads models on demand and runs requests. Implemented by `Supervisor` and by Ray's `ClusterRuntime`.

    `keep_alive` is the time in seconds for which a model stays loaded after its last request. A negative value means
    indefinitely. None keeps the model's current value, which is initially the configured default.
    """

    def generate(
        self, resolved_model: ResolvedModel, request: Request, keep_alive: float | None = None
    ) -> AsyncGenerator[Event]:
        """Yield `Delta`s and then `Done`. Closing the generator cancels the request.

        An invalid request raises before the first event.
        """

    async def embed(
        self, resolved_model: ResolvedModel, request: EmbedRequest, keep_alive: float | None = None
    ) -> Vectors: ...

    async def rerank(
        self, resolved_model: ResolvedModel, request: RerankRequest, keep_alive: float | None = None
    ) -> Vectors: ...

    async def tokenize(
        self, resolved_model: ResolvedModel, text: str, keep_alive: float | None = None
    ) -> Sequence[int]:
        """Like `detokenize`, and `generate` with `render_only` and no truncation, it needs no weights."""

    async def detokenize(
        self, resolved_model: ResolvedModel, tokens: Sequence[int], keep_alive: float | None = None
    ) -> str: ...

    async def compute_logits(
        self,
        resolved_model: ResolvedModel,
        tokens: Sequence[int],
        keep_alive: float | None = None,
        cache_salt: str = "",
        client_id: str = "",
    ) -> tuple[bytes, int]:
        """Return the logits after the last of `tokens` as little-endian float32, and the count of cached tokens."""

    async def describe_processor(self, resolved_model: ResolvedModel, keep_alive: float | None = None) -> bytes:
        """Return JSON from which a client can rebuild the model's tokenizer and chat template."""

    async def load_model(
        self, resolved_model: ResolvedModel, options: Options | None = None, keep_alive: float | None = None
    ) -> ModelInfo: ...

    async def unload_model(self, resolved_model: ResolvedModel) -> None:
        """Unload every model named `resolved_model.name`: immediately if idle, otherwise after its last request."""

    def list_loaded_models(self) -> list[LoadedModel]: ...

    def get_stats(self) -> RuntimeStats: ...


def sum_engine_stats(stats: Sequence[EngineStats]) -> EngineStats:
    totals = {name: sum(getattr(entry, name) for entry in stats) for name in EngineStats.__struct_fields__}
    return EngineStats(**totals)


def sum_stats_by_model(entries: Iterable[tuple[str, ModelStats]]) -> dict[str, ModelStats]:
    totals: dict[str, ModelStats] = {}
    for name, stats in entries:
        total = totals.get(name, ModelStats())
        engine = sum_engine_stats([total.engine, stats.engine])
        totals[name] = ModelStats(loads=total.loads + stats.loads, crashes=total.crashes + stats.crashes, engine=engine)
    return totals


def build_runtime_stats(request_count: int, entries: Iterable[tuple[str, ModelStats]]) -> RuntimeStats:
    """Sum `entries`, which are pairs of a model name and its statistics, by name and in total."""
    models = sum_stats_by_model(entries)
    return RuntimeStats(
        loads=sum(stats.loads for stats in models.values()),
        crashes=sum(stats.crashes for stats in models.values()),
        requests=request_count,
        engine=sum_engine_stats([stats.engine for stats in models.values()]),
        models=models,
    )
