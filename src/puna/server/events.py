"""Collects, merges and serializes the runtime's event streams, for every API."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Sequence
from typing import Any

from msgspec.structs import replace

from puna.protocol import Delta, Done, Event, Json, TokenLogprob, merge_deltas

EventStream = AsyncIterator[Event]

# JSON cannot encode -inf. OpenAI uses this value for a token with probability 0.
_MIN_LOGPROB = -9999.0


async def collect_output(events: EventStream) -> tuple[Delta, Done]:
    """Consume `events`, and return all deltas merged into one, with the final `Done`."""
    *parts, done = [event async for event in events]
    assert isinstance(done, Done)
    return merge_deltas([part for part in parts if isinstance(part, Delta)]), done


async def add_tool_warnings(events: EventStream, warnings: Sequence[str]) -> AsyncGenerator[Event]:
    async for event in events:
        yield replace(event, tool_warnings=(*warnings, *event.tool_warnings)) if isinstance(event, Done) else event


async def gather_or_cancel[Result](coroutines: Sequence[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run `coroutines` concurrently. The first exception cancels the others and is raised."""
    if len(coroutines) == 1:
        return [await coroutines[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def merge_streams(streams: Sequence[EventStream]) -> AsyncGenerator[tuple[int, Event]]:
    """Yield the events of `streams` in arrival order, each with the index of its stream."""
    if len(streams) == 1:
        async for event in streams[0]:
            yield 0, event
        return
    pending = {asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)}
    try:
        while pending:
            finished_tasks, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in finished_tasks:
                index = pending.pop(task)
                event = task.result()
                if not isinstance(event, Done):
                    pending[asyncio.ensure_future(anext(streams[index]))] = index
                yield index, event
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


def serialize_logprobs(logprobs: Sequence[TokenLogprob]) -> list[Json]:
    return [
        _serialize_logprob(sampled) | {"top_logprobs": [_serialize_logprob(alternative) for alternative in sampled.top]}
        for sampled in logprobs
    ]


def _serialize_logprob(token: TokenLogprob) -> Json:
    text = token.data.decode(errors="replace")
    return {"token": text, "logprob": max(token.logprob, _MIN_LOGPROB), "bytes": list(token.data)}


def omit_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


def serialize_notices(*done_events: Done) -> Json:
    """Return the truncation counts and warnings that every API adds to the last object of a response."""
    return omit_empty(
        {
            "dropped_messages": sum(done.dropped_messages for done in done_events),
            "dropped_tokens": sum(done.dropped_tokens for done in done_events),
            "out_of_memory": any(done.out_of_memory for done in done_events),
            "tool_warnings": list(dict.fromkeys(warning for done in done_events for warning in done.tool_warnings)),
        }
    )
