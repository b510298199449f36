"""Starts a streaming response before its first token, and keeps it from being idle."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, suppress

from puna.protocol import Delta, Done, Event

KEEP_ALIVE = Delta()  # each API serializes an empty delta as a frame that its clients ignore
KEEP_ALIVE_INTERVAL_SECONDS = 10.0
HEADER_DELAY_SECONDS = 0.5  # an error within this time after the engine accepts a request still sets the HTTP status


async def add_keep_alives(
    events: AsyncGenerator[Event], exit_stack: AsyncExitStack, on_first_output: Callable[[], None]
) -> AsyncGenerator[Event]:
    """Return `events` with a `KEEP_ALIVE` after each idle interval. `exit_stack` stops the task that reads them.

    `events` must be those of an accepted request. This waits up to `HEADER_DELAY_SECONDS` for output, and raises an
    error that precedes it.
    """
    queue: asyncio.Queue[Event | Exception] = asyncio.Queue()
    has_output = asyncio.Event()

    async def read_events() -> None:
        try:
            async for event in events:
                if event == KEEP_ALIVE:
                    continue
                if not has_output.is_set():
                    on_first_output()
                    has_output.set()
                queue.put_nowait(event)
        except Exception as error:
            queue.put_nowait(error)

    async def get_next_event(timeout: float) -> Event:
        event: Event | Exception = KEEP_ALIVE
        with suppress(TimeoutError):
            event = await asyncio.wait_for(queue.get(), timeout)
        if isinstance(event, Exception):
            raise event
        return event

    async def iterate_events(event: Event) -> AsyncGenerator[Event]:
        if event != KEEP_ALIVE:
            yield event
        while not isinstance(event, Done):
            event = await get_next_event(KEEP_ALIVE_INTERVAL_SECONDS)
            yield event

    reader_task = asyncio.create_task(read_events())
    exit_stack.push_async_callback(asyncio.wait, [reader_task])
    exit_stack.callback(reader_task.cancel)
    return iterate_events(await get_next_event(HEADER_DELAY_SECONDS))
