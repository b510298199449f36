"""Builds the `choices` response of chat completions and completions, streaming or not."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Protocol

from puna.protocol import Delta, Done, Json, TokenLogprob
from puna.server.api.openai.common import ChoicesBody
from puna.server.endpoint import ChunkStream, HandlerResult
from puna.server.events import EventStream, collect_output, gather_or_cancel, merge_streams, serialize_notices


class ChoiceSerializer(Protocol):
    """Serializes one choice. It receives that choice's deltas in order, or one merged delta if not streaming."""

    def serialize_delta(self, delta: Delta) -> Json: ...

    def get_finish_reason(self, done: Done) -> str: ...


async def respond_with_choices(
    body: ChoicesBody, envelope: Json, streams: Sequence[EventStream], serializers: Sequence[ChoiceSerializer]
) -> HandlerResult:
    if body.stream:
        return _stream_choices(body, envelope, streams, serializers)
    results = await gather_or_cancel([collect_output(stream) for stream in streams])
    serialized_choices = [
        {
            "index": index,
            **serializer.serialize_delta(merged_delta),
            "finish_reason": serializer.get_finish_reason(done),
        }
        for index, (serializer, (merged_delta, done)) in enumerate(zip(serializers, results, strict=True))
    ]
    response = envelope | {"choices": serialized_choices} | body.serialize_usage([done for _, done in results])
    for choice, (merged_delta, _) in zip(serialized_choices, results, strict=True):
        _add_prompt_logprobs(body, response, choice, merged_delta)
    return response


def _add_prompt_logprobs(body: ChoicesBody, response: Json, choice: Json, delta: Delta) -> None:
    """Add vLLM's `prompt_logprobs`: to `choice` for a text completion, and to `response` for a chat completion."""
    if body.prompt_logprobs is not None and delta.prompt_logprobs:
        parent = choice if response["object"] == "text_completion" else response
        entries = [_serialize_prompt_logprob(entry, body.prompt_logprobs) for entry in delta.prompt_logprobs[1:]]
        parent["prompt_logprobs"] = [None, *entries]


def _serialize_prompt_logprob(entry: TokenLogprob, top_count: int) -> Json:
    ranked_tokens = [(entry.rank, entry), *enumerate(entry.top[:top_count], 1)]
    return {
        str(token.token): {"logprob": token.logprob, "rank": rank, "decoded_token": token.data.decode(errors="replace")}
        for rank, token in ranked_tokens
    }


async def _stream_choices(
    body: ChoicesBody, envelope: Json, streams: Sequence[EventStream], serializers: Sequence[ChoiceSerializer]
) -> ChunkStream:
    def build_chunk(index: int, delta: Delta, done: Done | None = None) -> Json:
        choice = {"index": index, **serializers[index].serialize_delta(delta)}
        choice["finish_reason"] = serializers[index].get_finish_reason(done) if done is not None else None
        chunk = envelope | {"choices": [choice]}
        _add_prompt_logprobs(body, chunk, choice, delta)
        return chunk

    done_events: dict[int, Done] = {}
    if len(serializers) > 1:  # the official client fails unless each index first appears in ascending order
        for index in range(len(serializers)):
            yield build_chunk(index, Delta())
    async with aclosing(merge_streams(streams)) as events:
        async for index, event in events:
            if isinstance(event, Delta):
                yield build_chunk(index, event)
            else:
                done_events[index] = event
                yield build_chunk(index, Delta(), event) | serialize_notices(event)
    if body.stream_options.include_usage:
        yield envelope | {"choices": []} | body.serialize_usage([done_events[index] for index in sorted(done_events)])
