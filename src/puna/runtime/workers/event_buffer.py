"""Decouples generation from the client that reads it, so that a slow or stalled client holds no model."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from puna.errors import BusyError
from puna.protocol import Delta, Event

MAX_UNREAD_ITEMS = 100_000  # deltas and their log probabilities, which take about 200 bytes each


async def buffer_events(events: AsyncGenerator[Event]) -> AsyncGenerator[Event]:
    """Yield `events`, which a task reads ahead. They are closed once more than `MAX_UNREAD_ITEMS` are unread."""
    queue: asyncio.Queue[Event | Exception] = asyncio.Queue()
    unread_item_count = 0

    async def read_ahead() -> None:
        nonlocal unread_item_count
        try:
            async with aclosing(events):
                async for event in events:
                    queue.put_nowait(event)
                    unread_item_count += _count_items(event)
                    if unread_item_count > MAX_UNREAD_ITEMS:
                        raise BusyError(
                            f"Generation was cancelled: the client left over {MAX_UNREAD_ITEMS} tokens and log "
                            "probabilities unread. Read the stream faster, or set `stream` to false."
                        )
        except Exception as error:
            queue.put_nowait(error)

    reader_task = asyncio.create_task(read_ahead())
    try:
        while isinstance(event := await queue.get(), Delta):
            unread_item_count -= _count_items(event)
            yield event
        if isinstance(event, Exception):
            raise event
        yield event
    finally:
        if reader_task.cancel():
            await asyncio.wait([reader_task])


def _count_items(event: Event) -> int:
    return 1 + sum(1 + len(entry.top) for entry in event.logprobs) if isinstance(event, Delta) else 0
