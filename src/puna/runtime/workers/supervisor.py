"""The single-machine `Runtime`: assigns models to worker processes, and handles keep-alive, eviction and crashes.

It runs in the server process, so it must not import NumPy or a back end.
"""

import asyncio
import itertools
import logging
import sys
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import structs

from puna import settings, system
from puna.errors import BusyError
from puna.protocol import Done, EmbedRequest, Event, ModelInfo, Options, Request, RerankRequest, Vectors
from puna.runtime.interface import (
    LoadedModel,
    ModelStats,
    Runtime,
    RuntimeStats,
    build_runtime_stats,
    sum_stats_by_model,
)
from puna.runtime.memory.sharing import DedicatedWeightsRequiredError, EvictionRequiredError, OtherWorkersMemory
from puna.runtime.workers import ipc
from puna.runtime.workers.backoff import CrashBackoff
from puna.runtime.workers.event_buffer import buffer_events
from puna.runtime.workers.process import WorkerProcess
from puna.store.resolved_model import ResolvedModel

log = logging.getLogger("puna")

WORKER_COMMAND = (sys.executable, "-P", "-m", "puna.runtime.workers.entry_point")
_DEFAULT_PARALLEL_REQUESTS = 64
_RESERVED_REQUESTS_PER_CLIENT = 4  # admitted even when other clients have filled the queue
_MAX_KEEP_ALIVE_SECONDS = 1e9  # a longer keep-alive counts as indefinite, since its expiry may overflow a date
_CLEANUP_TIMEOUT_SECONDS = 2.0  # how long a load or an unload waits for workers to release memory
_GAUGE_FIELDS = ("running", "waiting", "remembered", "cache_bytes", "video_bytes")
_WeightsKey = tuple[str, ...]  # paths of the weights, the draft model and, for a dedicated worker, the adapters
_TEXT_ONLY = "text only"  # replaces the draft model in the key of a worker that loads no weights
_MAX_TEXT_ONLY_KEEP_ALIVE_SECONDS = 60.0


@dataclass(eq=False)
class _ModelEntry:
    id: int
    resolved_model: ResolvedModel
    keep_alive: float
    is_text_only: bool  # has only the tokenizer and the chat template, and is not listed as loaded
    load_task: asyncio.Task[None] | None = None
    worker: WorkerProcess | None = None
    info: ModelInfo | None = None
    request_count: int = 0
    idle_since: float = 0.0
    keep_alive_timer: asyncio.TimerHandle | None = None

    @property
    def key(self) -> tuple[str, str, bool]:
        return self.resolved_model.name, self.resolved_model.digest, self.is_text_only

    @property
    def expires_at(self) -> float | None:
        if not 0 <= self.keep_alive < _MAX_KEEP_ALIVE_SECONDS:
            return None
        return (time.time() if self.request_count else self.idle_since) + self.keep_alive


class Supervisor(Runtime):
    def __init__(self, worker_command: Sequence[str] = WORKER_COMMAND) -> None:
        self._worker_command = worker_command
        self._default_keep_alive = settings.get_keep_alive()
        self._load_timeout = settings.get_load_timeout()
        self._parallel_requests = settings.get_num_parallel() or _DEFAULT_PARALLEL_REQUESTS
        self._max_queue = settings.get_max_queue()
        self._max_workers = settings.get_max_loaded_models()
        self._model_ids = itertools.count(1)
        self._models: dict[tuple[str, str, bool], _ModelEntry] = {}  # by `_ModelEntry.key`
        self._workers: dict[WorkerProcess, _WeightsKey] = {}
        self._load_lock = asyncio.Lock()  # loads are serialized, so each plan accounts for the previous load's memory
        self._draining_worker: WorkerProcess | None = None  # accepts no new requests, since a load needs its memory
        self._state_changed = asyncio.Event()
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._backoff = CrashBackoff()
        self._stats_by_model: dict[str, ModelStats] = {}  # loads, crashes and the counters of exited workers
        self._request_count = 0
        self._request_counts_by_client: Counter[str] = Counter()
        self._hang_count = 0
        self._is_closing = False

    def generate(
        self, resolved_model: ResolvedModel, request: Request, keep_alive: float | None = None
    ) -> AsyncGenerator[Event]:
        return buffer_events(self._generate_events(resolved_model, request, keep_alive))

    async def _generate_events(
        self, resolved_model: ResolvedModel, request: Request, keep_alive: float | None
    ) -> AsyncGenerator[Event]:
        # Without truncation, a rendered prompt does not depend on the context length that fits in memory.
        is_text_only = request.render_only and request.truncate is False
        acquisition = self._acquire_model(
            resolved_model, request.options, keep_alive, request.client_id, is_text_only=is_text_only
        )
        async with (
            acquisition as (model, worker, load_duration),
            aclosing(worker.stream_events(model.id, request, partial(self._evict_for_reservation, worker))) as events,
        ):
            async for event in events:
                if isinstance(event, Done):
                    done = structs.replace(event, load_duration=load_duration)
                else:
                    yield event
        yield done

    async def embed(
        self, resolved_model: ResolvedModel, request: EmbedRequest, keep_alive: float | None = None
    ) -> Vectors:
        return await self._compute_vectors(resolved_model, request, request.options, keep_alive)

    async def rerank(
        self, resolved_model: ResolvedModel, request: RerankRequest, keep_alive: float | None = None
    ) -> Vectors:
        return await self._compute_vectors(resolved_model, request, Options(), keep_alive)

    async def tokenize(
        self, resolved_model: ResolvedModel, text: str, keep_alive: float | None = None
    ) -> Sequence[int]:
        async with self._acquire_model(resolved_model, Options(), keep_alive, is_text_only=True) as (model, worker, _):
            tokens: Sequence[int] = await worker.call(model.id, ipc.Tokenize(text))
            return tokens

    async def detokenize(
        self, resolved_model: ResolvedModel, tokens: Sequence[int], keep_alive: float | None = None
    ) -> str:
        async with self._acquire_model(resolved_model, Options(), keep_alive, is_text_only=True) as (model, worker, _):
            return str(await worker.call(model.id, ipc.Detokenize(tuple(tokens))))

    async def compute_logits(
        self,
        resolved_model: ResolvedModel,
        tokens: Sequence[int],
        keep_alive: float | None = None,
        cache_salt: str = "",
        client_id: str = "",
    ) -> tuple[bytes, int]:
        async with self._acquire_model(resolved_model, Options(), keep_alive, client_id) as (model, worker, _):
            request = ipc.ComputeLogits(tuple(tokens), cache_salt, client_id)
            row, cached_token_count = await worker.call(model.id, request)
            return row, cached_token_count

    async def describe_processor(self, resolved_model: ResolvedModel, keep_alive: float | None = None) -> bytes:
        async with self._acquire_model(resolved_model, Options(), keep_alive) as (model, worker, _):
            return bytes(await worker.call(model.id, ipc.DescribeProcessor()))

    async def load_model(
        self, resolved_model: ResolvedModel, options: Options | None = None, keep_alive: float | None = None
    ) -> ModelInfo:
        async with self._acquire_model(resolved_model, options or Options(), keep_alive) as (model, _, _):
            assert model.info is not None
            return model.info

    async def unload_model(self, resolved_model: ResolvedModel) -> None:
        self._expire_models(resolved_model.name)
        await self._wait_for_background_tasks(_CLEANUP_TIMEOUT_SECONDS)

    def list_loaded_models(self) -> list[LoadedModel]:
        return [
            LoadedModel(
                resolved_model=model.resolved_model,
                info=model.info,
                resident_bytes=system.get_resident_bytes(model.worker.pid),
                expires_at=model.expires_at,
                pid=model.worker.pid,
                stats=model.worker.stats,
            )
            for model in self._models.values()
            if model.worker and model.info and not model.is_text_only
        ]

    def get_stats(self) -> RuntimeStats:
        live_entries = [(worker.name, ModelStats(engine=worker.stats)) for worker in self._workers]
        stats = build_runtime_stats(self._request_count, [*self._stats_by_model.items(), *live_entries])
        unresponsive_count = sum(worker.watchdog.is_unresponsive for worker in self._workers)
        return structs.replace(stats, hangs=self._hang_count, unresponsive_workers=unresponsive_count)

    async def close(self, timeout: float = 30.0) -> None:
        """Reject new requests, wait up to `timeout` seconds for running ones, and stop every worker."""
        self._is_closing = True
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._request_count:
                    await self._wait_for_state_change()
        load_tasks = [model.load_task for model in self._models.values() if model.load_task]
        for load_task in load_tasks:
            load_task.cancel()
        await asyncio.gather(*load_tasks, *(worker.stop() for worker in self._workers), return_exceptions=True)
        await self._wait_for_background_tasks()

    async def _compute_vectors(
        self,
        resolved_model: ResolvedModel,
        request: EmbedRequest | RerankRequest,
        options: Options,
        keep_alive: float | None,
    ) -> Vectors:
        acquisition = self._acquire_model(resolved_model, options, keep_alive, request.client_id)
        async with acquisition as (model, worker, load_duration):
            vectors: Vectors = await worker.call(model.id, request)
            return structs.replace(vectors, load_duration=load_duration)

    @asynccontextmanager
    async def _acquire_model(
        self,
        resolved_model: ResolvedModel,
        options: Options,
        keep_alive: float | None,
        client_id: str = "",
        *,
        is_text_only: bool = False,
    ) -> AsyncIterator[tuple[_ModelEntry, WorkerProcess, float]]:
        """Keep the model loaded during the block. Yield its entry, its worker, and the seconds waited for the load.

        With `is_text_only`, weights that are not already loaded stay unloaded.
        """
        self._require_queue_capacity(client_id)
        start = time.perf_counter()
        model = await self._wait_for_model(resolved_model, client_id, is_text_only)
        if model is None:
            model = self._start_load(resolved_model, options, is_text_only)
        if keep_alive is not None:
            model.keep_alive = keep_alive
        if model.is_text_only and not 0 <= model.keep_alive <= _MAX_TEXT_ONLY_KEEP_ALIVE_SECONDS:
            model.keep_alive = _MAX_TEXT_ONLY_KEEP_ALIVE_SECONDS
        if model.keep_alive_timer:
            model.keep_alive_timer.cancel()
        model.request_count += 1
        self._add_request_count(client_id, 1)
        try:
            if model.load_task:
                await asyncio.shield(model.load_task)
            assert model.worker is not None
            yield model, model.worker, time.perf_counter() - start
            self._backoff.record_success(resolved_model.weights)
        finally:
            model.request_count -= 1
            self._add_request_count(client_id, -1)
            self._start_keep_alive_timer(model)

    def _add_request_count(self, client_id: str, increment: int) -> None:
        self._request_count += increment
        self._request_counts_by_client[client_id] += increment

    def _require_queue_capacity(self, client_id: str) -> None:
        capacity = self._max_queue + self._parallel_requests * max(len(self._workers), 1)
        has_reserved_slot = self._request_counts_by_client[client_id] < min(_RESERVED_REQUESTS_PER_CLIENT, capacity)
        if self._request_count >= capacity and not (client_id and has_reserved_slot):
            raise BusyError(f"server busy, please try again. The queue is at its limit of {self._max_queue} requests.")

    async def _wait_for_model(
        self, resolved_model: ResolvedModel, client_id: str, is_text_only: bool
    ) -> _ModelEntry | None:
        """Return the model's entry if it is loaded or loading. If its worker is draining, wait until that ends."""
        self._add_request_count(client_id, 1)
        try:
            while not self._is_closing:
                identity = (resolved_model.name, resolved_model.digest)
                model = self._models.get((*identity, False)) or self._models.get((*identity, is_text_only))
                if not (model and self._draining_worker and model.worker is self._draining_worker):
                    return model
                await self._wait_for_state_change()
        finally:
            self._add_request_count(client_id, -1)
        self._state_changed.set()
        raise BusyError("The server is shutting down. Try again once it is back.")

    def _start_load(self, resolved_model: ResolvedModel, options: Options, is_text_only: bool) -> _ModelEntry:
        self._expire_models(resolved_model.name)  # other entries with this name are outdated or text-only
        model = _ModelEntry(next(self._model_ids), resolved_model, self._default_keep_alive, is_text_only)
        self._models[model.key] = model
        model.load_task = asyncio.create_task(self._run_load(model, options))
        model.load_task.add_done_callback(_discard_exception)  # every waiting request may have been cancelled
        return model

    async def _run_load(self, model: _ModelEntry, options: Options) -> None:
        try:
            self._backoff.check_retry_allowed(model.resolved_model.weights, model.resolved_model.name)
            async with asyncio.timeout(self._load_timeout):
                try:
                    await self._attach_to_worker(model, options, is_shared=True)
                except DedicatedWeightsRequiredError:
                    await self._attach_to_worker(model, options, is_shared=False)
        except BaseException as error:
            self._remove_model(model)
            if isinstance(error, TimeoutError):
                raise BusyError(
                    f"{model.resolved_model.name} did not load within {self._load_timeout:g} seconds, because the disk "
                    "is slow or busy models hold the memory. Try again, or raise PUNA_LOAD_TIMEOUT."
                ) from None
            raise
        model.load_task = None
        self._start_keep_alive_timer(model)

    async def _attach_to_worker(self, model: _ModelEntry, options: Options, *, is_shared: bool) -> None:
        """Attach `model` to the worker that has its weights, or to a new one, evicting other workers as needed."""
        start = time.perf_counter()
        self._detach_from_worker(model)
        async with self._load_lock:
            await self._wait_for_background_tasks(_CLEANUP_TIMEOUT_SECONDS)
            worker = await self._assign_worker(model, is_shared=is_shared)
            if not worker.has_weights:
                await self._send_attach_request(model, worker, options, is_shared=is_shared)
        # A worker that already has the weights may be busy or hung, so waiting for it must not delay other loads.
        async with worker.attach_lock:
            await self._send_attach_request(model, worker, options, is_shared=is_shared)
        if model.is_text_only:
            return
        name = model.resolved_model.name
        self._add_model_stats(name, ModelStats(loads=1))
        log.info("%s: loaded in %.2f s by worker %d", name, time.perf_counter() - start, worker.pid)

    async def _assign_worker(self, model: _ModelEntry, *, is_shared: bool) -> WorkerProcess:
        resolved_model = model.resolved_model
        base_files = (resolved_model.weights, resolved_model.draft, *resolved_model.projectors)
        key = (*base_files, *(() if is_shared else resolved_model.adapters))
        if model.is_text_only:
            key = (resolved_model.weights, _TEXT_ONLY)
        worker = next(
            (worker for worker, worker_key in self._workers.items() if worker_key == key and not worker.is_stopped),
            None,
        )
        if worker is None:
            while not model.is_text_only and self._is_at_worker_limit():
                await self._evict_worker(model)
            worker = await WorkerProcess.start(
                self._worker_command, resolved_model.name, self._on_exit, self._on_eviction_request
            )
            self._workers[worker] = key
        model.worker = worker
        return worker

    def _is_at_worker_limit(self) -> bool:
        worker_count = sum(_TEXT_ONLY not in key for key in self._workers.values())
        return bool(self._max_workers and worker_count >= self._max_workers)

    async def _send_attach_request(
        self, model: _ModelEntry, worker: WorkerProcess, options: Options, *, is_shared: bool
    ) -> None:
        """Set `model.info` unless it is set, evicting other workers if the weights do not fit."""
        while model.info is None:
            other_workers = self._measure_other_workers(worker)
            request = ipc.AttachModel(model.resolved_model, options, other_workers, is_shared, model.is_text_only)
            try:
                model.info = await worker.call(model.id, request)
            except EvictionRequiredError:
                await self._evict_worker(model)

    def _measure_other_workers(self, worker: WorkerProcess) -> OtherWorkersMemory:
        others = [other for other in self._workers if other is not worker]
        idle_bytes = sum(system.get_resident_bytes(other.pid) for other in others if self._is_idle(other))
        busy_bytes = sum(system.get_resident_bytes(other.pid) for other in others if not self._is_idle(other))
        return OtherWorkersMemory(idle_bytes, busy_bytes)

    async def _evict_worker(self, model: _ModelEntry) -> None:
        """Stop the least recently used idle worker. If all are busy, drain the one with the fewest requests."""
        try:
            while other_workers := [worker for worker in self._workers if worker is not model.worker]:
                if not model.request_count:
                    raise BusyError(f"{model.resolved_model.name} was not loaded: all its requests were cancelled.")
                if await self._stop_idle_worker(model.worker):
                    return
                if self._draining_worker not in other_workers:
                    self._draining_worker = min(
                        other_workers,
                        key=lambda worker: sum(entry.request_count for entry in self._get_worker_models(worker)),
                    )
                await self._wait_for_state_change()
        finally:
            self._draining_worker = None
            self._state_changed.set()

    async def _stop_idle_worker(self, excluded_worker: WorkerProcess | None) -> bool:
        idle_workers = [worker for worker in self._workers if worker is not excluded_worker and self._is_idle(worker)]
        if not idle_workers:
            return False
        lru_worker = min(
            idle_workers,
            key=lambda worker: max((model.idle_since for model in self._get_worker_models(worker)), default=0),
        )
        log.info("%s: evicted to free memory", lru_worker.name)
        for model in self._get_worker_models(lru_worker):
            self._remove_model(model)
        await lru_worker.stop()
        return True

    async def _evict_for_reservation(self, worker: WorkerProcess, required_bytes: int) -> bool:
        return self._measure_other_workers(worker).idle_bytes >= required_bytes and await self._stop_idle_worker(worker)

    def _on_eviction_request(self, worker: WorkerProcess) -> None:
        async def evict_and_respond() -> None:
            worker.send_eviction_response(was_evicted=await self._stop_idle_worker(worker))

        self._spawn_background_task(evict_and_respond())

    def _get_worker_models(self, worker: WorkerProcess) -> list[_ModelEntry]:
        return [model for model in self._models.values() if model.worker is worker]

    def _is_idle(self, worker: WorkerProcess) -> bool:
        return not any(model.request_count or model.load_task for model in self._get_worker_models(worker))

    def _expire_models(self, name: str) -> None:
        for model in [model for model in self._models.values() if model.resolved_model.name == name]:
            model.keep_alive = 0
            self._start_keep_alive_timer(model)

    def _start_keep_alive_timer(self, model: _ModelEntry) -> None:
        """Schedule the removal of `model` after its `keep_alive`, unless it is in use or loading."""
        self._state_changed.set()
        if model.request_count or model.load_task or model not in self._models.values():
            return
        model.idle_since = time.time()
        if model.keep_alive_timer:
            model.keep_alive_timer.cancel()
        if model.keep_alive == 0:
            self._remove_model(model)
        elif 0 < model.keep_alive < _MAX_KEEP_ALIVE_SECONDS:
            model.keep_alive_timer = asyncio.get_running_loop().call_later(model.keep_alive, self._remove_model, model)

    def _remove_model(self, model: _ModelEntry) -> None:
        if model.keep_alive_timer:
            model.keep_alive_timer.cancel()
        if model in self._models.values():
            del self._models[model.key]
            self._detach_from_worker(model)

    def _detach_from_worker(self, model: _ModelEntry) -> None:
        worker = model.worker
        if worker is None or worker not in self._workers:
            return
        model.worker = None
        if self._get_worker_models(worker):
            self._spawn_background_task(worker.call(model.id, ipc.DetachModel()))
        else:
            worker.is_stopped = True
            self._spawn_background_task(worker.stop())

    def _on_exit(self, worker: WorkerProcess) -> None:
        weights_path = self._workers.pop(worker)[0]
        counters = structs.replace(worker.stats, **dict.fromkeys(_GAUGE_FIELDS, 0))
        self._add_model_stats(worker.name, ModelStats(crashes=int(not worker.is_stopped), engine=counters))
        if not worker.is_stopped:
            log.error("%s: worker %d %s", worker.name, worker.pid, worker.exit_cause)
            self._hang_count += bool(worker.hang_cause)
            self._backoff.record_crash(weights_path, worker.exit_cause or "")
        for model in self._get_worker_models(worker):
            self._remove_model(model)
        self._state_changed.set()

    def _add_model_stats(self, name: str, increment: ModelStats) -> None:
        previous = self._stats_by_model.get(name, ModelStats())
        self._stats_by_model |= sum_stats_by_model([(name, previous), (name, increment)])

    def _spawn_background_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        task.add_done_callback(_discard_exception)  # the task fails if its worker has exited

    async def _wait_for_background_tasks(self, timeout: float | None = None) -> None:
        if self._background_tasks:
            await asyncio.wait(self._background_tasks, timeout=timeout)

    async def _wait_for_state_change(self) -> None:
        self._state_changed.clear()
        await self._state_changed.wait()


def _discard_exception(task: asyncio.Task[None]) -> None:
    """Mark the exception of `task` as retrieved, so that asyncio does not log it."""
    if not task.cancelled():
        task.exception()
