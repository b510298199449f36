"""Reading ahead of a slow client."""

import asyncio
import itertools

import pytest

from puna.errors import BusyError
from puna.protocol import Delta, Done
from puna.runtime.workers import event_buffer


@pytest.fixture(autouse=True)
def _lower_the_limit(monkeypatch):
    monkeypatch.setattr(event_buffer, "MAX_UNREAD_ITEMS", 10)


async def generate_deltas(indices, closed):
    try:
        for index in indices:
            await asyncio.sleep(0)
            yield Delta(str(index))
        yield Done(reason="stop")
    finally:
        closed.set()


def test_generation_is_cancelled_once_the_unread_events_exceed_the_limit():
    async def check():
        closed = asyncio.Event()
        events = event_buffer.buffer_events(generate_deltas(itertools.count(), closed))
        await anext(events)
        await asyncio.wait_for(closed.wait(), 30)
        assert [(await anext(events)).content for _ in range(11)] == [str(index) for index in range(1, 12)]
        with pytest.raises(BusyError, match="over 10 tokens"):
            await anext(events)

    asyncio.run(check())


def test_limit_does_not_apply_to_events_that_were_read():
    async def count_events():
        return len([event async for event in event_buffer.buffer_events(generate_deltas(range(100), asyncio.Event()))])

    assert asyncio.run(count_events()) == 101
