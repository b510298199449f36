"""The Ray Serve deployment that wraps a `Supervisor`.

A PunaError is returned as a value. If it were raised, Ray would log a traceback and add it to the message.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

from ray.exceptions import RayActorError

from puna.errors import PunaError
from puna.integrations.ray.model_transfer import HeadNode, has_local_files, localize_model
from puna.integrations.ray.status_store import PUBLISH_INTERVAL_SECONDS
from puna.protocol import Event, Request
from puna.runtime.workers.supervisor import Supervisor
from puna.store import ResolvedModel, Store

# A Ray message costs about 1 ms of CPU time, so events that arrive within this interval are sent as one batch.
_BATCH_INTERVAL_SECONDS = 0.04


class Replica:
    async def __init__(self, head: HeadNode, status_store: Any, settings: dict[str, str]) -> None:  # type: ignore[misc]
        os.environ.update(settings)
        logging.basicConfig(format="%(levelname)s %(message)s")
        logging.getLogger("puna").setLevel(logging.INFO)
        self._head = head
        self._store = Store()
        self._runtime = Supervisor()
        self._fetch_tasks: dict[str, tuple[str, asyncio.Task[ResolvedModel]]] = {}  # name -> (digest, task)
        self._status_store = status_store
        self._id = os.urandom(8).hex()
        self._publish_task = asyncio.create_task(self._publish_periodically())

    async def generate(
        self, resolved_model: ResolvedModel, request: Request, keep_alive: float | None
    ) -> AsyncIterator[list[Event | PunaError]]:
        pending_events: list[Event | PunaError] = []
        has_events = asyncio.Event()

        async def produce_events() -> None:
            try:
                local_model = await self._get_local_model(resolved_model)
                async with aclosing(self._runtime.generate(local_model, request, keep_alive)) as events:
                    async for event in events:
                        pending_events.append(event)
                        has_events.set()
            except PunaError as error:
                pending_events.append(error)
            finally:
                has_events.set()

        producer_task = asyncio.create_task(produce_events())
        try:
            while pending_events or not producer_task.done():
                await has_events.wait()
                has_events.clear()
                batch = pending_events.copy()
                pending_events.clear()
                yield batch
                await asyncio.wait([producer_task], timeout=_BATCH_INTERVAL_SECONDS)
            await producer_task
        finally:
            producer_task.cancel()

    async def call(self, method: str, resolved_model: ResolvedModel, *arguments: Any) -> Any:
        """Call a non-streaming `Runtime` method whose first parameter is `resolved_model`."""
        try:
            if method != "unload_model":  # unloading needs only the name
                resolved_model = await self._get_local_model(resolved_model)
            result = await getattr(self._runtime, method)(resolved_model, *arguments)
        except PunaError as error:
            return error
        if method in ("load_model", "unload_model"):
            await self._publish_status()
        return result

    async def __del__(self) -> None:
        """Ray Serve awaits this when it shuts down the replica."""
        self._publish_task.cancel()
        await self._runtime.close(timeout=0)

    async def _publish_periodically(self) -> None:
        while True:
            await self._publish_status()
            await asyncio.sleep(PUBLISH_INTERVAL_SECONDS)

    async def _publish_status(self) -> None:
        status = (self._runtime.list_loaded_models(), self._runtime.get_stats())
        with suppress(RayActorError):  # the head has exited, or Ray is restarting the status store
            await self._status_store.publish_status.remote(self._id, status)

    async def _get_local_model(self, resolved_model: ResolvedModel) -> ResolvedModel:
        """Fetch the model's files if necessary. Concurrent requests share one fetch, which outlives cancellation."""
        digest, fetch_task = self._fetch_tasks.get(resolved_model.name, ("", None))
        if (
            fetch_task is None
            or digest != resolved_model.digest
            or (fetch_task.done() and (fetch_task.exception() or not has_local_files(fetch_task.result())))
        ):
            fetch_task = asyncio.create_task(asyncio.to_thread(localize_model, resolved_model, self._head, self._store))
            self._fetch_tasks[resolved_model.name] = resolved_model.digest, fetch_task
        return await asyncio.shield(fetch_task)
