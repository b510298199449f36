"""Runs requests on the engine thread, and delivers their events to a blocking or an asyncio caller."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from puna.engine.interface import EngineRequest, EventCallback
from puna.engine.loop import EngineLoop
from puna.errors import RequestError
from puna.protocol import Delta
from puna.system.console import wait_for_item

# Returns an `EngineRequest` that reports to the callback, or else the final event.
RequestFactory = Callable[[EventCallback], object]
IndexedEvent = tuple[int, Any]  # the index of a request's factory, and one of its events


def iterate_events(
    loop: EngineLoop, factories: Sequence[RequestFactory], *, is_streamed: bool = True
) -> Generator[IndexedEvent]:
    """Yield the events of all requests. An error, or closing the generator, cancels every request.

    Unless `is_streamed`, a request's events arrive with its last: waking the caller for each token slows every step.
    """
    loop.require_same_process()
    queue: SimpleQueue[IndexedEvent] = SimpleQueue()
    with _submit_requests(loop, _prepare_requests(factories, queue.put, is_streamed)):
        unfinished_count = len(factories)
        while unfinished_count:
            loop.require_same_process()  # the caller may have forked between two events
            index, event = wait_for_item(queue)
            unfinished_count -= _check_final_event(event)
            yield index, event


async def iterate_events_async(
    loop: EngineLoop, factories: Sequence[RequestFactory], *, is_streamed: bool = True
) -> AsyncGenerator[IndexedEvent]:
    """Like `iterate_events`. Cancelling the awaiting task also cancels every request."""
    import asyncio  # slow to import, and blocking callers do not need it

    loop.require_same_process()
    event_loop = asyncio.get_running_loop()
    queue: asyncio.Queue[IndexedEvent] = asyncio.Queue()

    def put_event(indexed_event: IndexedEvent) -> None:
        with suppress(RuntimeError):  # raised if `event_loop` is closed, and would fail other callers' requests
            event_loop.call_soon_threadsafe(queue.put_nowait, indexed_event)

    with _submit_requests(loop, await asyncio.to_thread(_prepare_requests, factories, put_event, is_streamed)):
        unfinished_count = len(factories)
        while unfinished_count:
            index, event = await queue.get()
            unfinished_count -= _check_final_event(event)
            yield index, event


def _prepare_requests(
    factories: Sequence[RequestFactory], put_event: Callable[[IndexedEvent], None], is_streamed: bool
) -> list[EngineRequest]:
    """Prepare every request before any runs, so that an invalid one wastes no computation."""
    buffered_deltas: defaultdict[int, list[Delta]] = defaultdict(list)

    def emit_event(index: int, event: object) -> None:
        if not is_streamed and isinstance(event, Delta):
            buffered_deltas[index].append(event)
            return
        for delta in buffered_deltas.pop(index, ()):
            put_event((index, delta))
        put_event((index, event))

    requests = []
    for index, factory in enumerate(factories):
        try:
            prepared = factory(partial(emit_event, index))
        except RequestError as error:
            if len(factories) > 1:
                error.args = (f"The input at index {index}: {error}",)
            raise
        if isinstance(prepared, EngineRequest):
            requests.append(prepared)
        else:
            emit_event(index, prepared)
    return requests


@contextmanager
def _submit_requests(loop: EngineLoop, requests: Sequence[EngineRequest]) -> Iterator[None]:
    """Submit `requests`, and cancel them if the block raises."""
    try:
        for request in requests:
            loop.submit_request(request)
        yield
    except BaseException:
        for request in requests:
            request.cancelled = True
        if requests:  # one call removes every cancelled request
            loop.cancel_request(requests[0])
        raise


def _check_final_event(event: object) -> bool:
    """Return whether `event` is the last of its request. Raise it if it is an exception."""
    if isinstance(event, Exception):
        raise event
    return not isinstance(event, Delta)
