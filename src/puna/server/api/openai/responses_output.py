"""Serializes a /v1/responses reply, as one object or as server-sent events."""

import time
from collections.abc import Callable, Iterator
from itertools import count

from msgspec import to_builtins

from puna.errors import InferenceError, PunaError, RequestError
from puna.protocol import Json
from puna.server.api.openai.responses_input import ResponsesBody
from puna.server.api.openai.tool_set import ToolSet, get_custom_input
from puna.server.content_blocks import ContentBlock, ContentBlockStream
from puna.server.dialects import generate_id
from puna.server.endpoint import ChunkStream, report_error
from puna.server.events import omit_empty, serialize_logprobs, serialize_notices
from puna.server.schemas.messages import join_parts

_ITEM_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_DELTAS_PER_PROGRESS_EVENT = 32


class ResponseSerializer:
    """Converts content blocks to a response object, or to its stream of server-sent events."""

    def __init__(
        self, body: ResponsesBody, tool_set: ToolSet, block_stream: ContentBlockStream, save: Callable[[Json], None]
    ) -> None:
        """`save` receives the final response if `body.store` is set, before the client does."""
        self._block_stream = block_stream
        self._tool_set = tool_set
        self._save = save if body.store else None
        self._id = generate_id("")
        self._initial_response = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "tools": body.tools,
            "tool_choice": to_builtins(body.tool_choice),
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": body.previous_response_id,
            "store": body.store,
        }

    async def collect_response(self) -> Json:
        await self._block_stream.drain()
        return self._finish_response()

    def _finish_response(self) -> Json:
        done = self._block_stream.done
        usage = {
            "input_tokens": done.prompt_tokens,
            "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": done.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
            "total_tokens": done.prompt_tokens + done.reply_tokens,
        }
        status_fields: Json = {"status": "completed", "completed_at": int(time.time())}
        if done.reason == "length":
            status_fields = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        result_fields = {"output": self._serialize_output(), "usage": usage}
        response = self._initial_response | status_fields | result_fields | serialize_notices(done)
        if self._save:
            self._save(response)
        return response

    async def stream_events(self) -> ChunkStream:
        sequence_numbers = count()

        def build_event(name: str, payload: Json) -> Json:
            return {"type": f"response.{name}", "sequence_number": next(sequence_numbers)} | payload

        yield build_event("created", {"response": self._initial_response})
        yield build_event("in_progress", {"response": self._initial_response})
        try:
            async for block_event in self._block_stream:
                if block_event is None:  # an SSE comment would not reset Codex's idle timeout
                    yield build_event("in_progress", {"response": self._initial_response})
                    continue
                for name, payload in self._iterate_block_events(*block_event):
                    yield build_event(name, payload)
            response = self._finish_response()
        except PunaError as error:
            _, message = report_error(error)
            failure = {"status": "failed", "error": {"code": "server_error", "message": message}}
            yield build_event("failed", {"response": self._initial_response | failure})
        else:
            for name, payload in self._iterate_final_events(response):
                yield build_event(name, payload)

    def _serialize_output(self) -> list[Json]:
        return [self._serialize_item(block) for block in self._block_stream.blocks]

    def _iterate_block_events(self, event_type: str, block: ContentBlock) -> Iterator[tuple[str, Json]]:
        handlers = {
            "start": self._iterate_start_events,
            "delta": self._iterate_delta_events,
            "stop": self._iterate_done_events,
        }
        item_fields = {"item_id": self._get_item_id(block), "output_index": block.index}
        for name, payload in handlers[event_type](block):
            yield name, item_fields | payload

    def _iterate_final_events(self, response: Json) -> Iterator[tuple[str, Json]]:
        yield response["status"], {"response": response}

    def _get_item_id(self, block: ContentBlock) -> str:
        return f"{_ITEM_PREFIXES[block.kind]}_{self._id}_{block.index}"

    def _serialize_item(self, block: ContentBlock) -> Json:
        item: Json = {"id": self._get_item_id(block), "status": "completed"}
        parts = [_serialize_part(block)] if block.deltas else []
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": parts, "encrypted_content": block.text}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": parts}
        origin = self._tool_set.get_origin(block.tool_call.name)
        item["call_id"] = block.tool_call.id
        if origin.type == "tool_search":
            return item | {"type": "tool_search_call", "execution": "client", "arguments": block.tool_call.arguments}
        item |= {"name": origin.name} | omit_empty({"namespace": origin.namespace})
        if origin.type == "custom":
            text = get_custom_input(block.tool_call) if block.deltas else ""
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": block.text}

    def _iterate_start_events(self, block: ContentBlock) -> Iterator[tuple[str, Json]]:
        yield "output_item.added", {"item": self._serialize_item(block) | {"status": "in_progress"}}
        yield from _iterate_part_events(block, "added")

    def _iterate_delta_events(self, block: ContentBlock) -> Iterator[tuple[str, Json]]:
        delta = {"delta": block.deltas[-1]}
        if block.kind == "thinking":
            yield "reasoning_summary_text.delta", {"summary_index": 0} | delta
        elif block.kind == "text":
            logprobs = serialize_logprobs(block.logprobs[len(block.logprobs) - block.last_delta_logprob_count :])
            yield "output_text.delta", {"content_index": 0, "logprobs": logprobs} | delta
        elif (item := self._serialize_item(block))["type"] == "function_call":
            yield "function_call_arguments.delta", delta
        elif item["type"] == "custom_tool_call":
            yield "custom_tool_call_input.delta", {"delta": item["input"]}

    def _iterate_done_events(self, block: ContentBlock) -> Iterator[tuple[str, Json]]:
        item = self._serialize_item(block)
        if block.kind == "thinking":
            yield "reasoning_summary_text.done", {"summary_index": 0, "text": block.text}
        elif block.kind == "text":
            logprobs = serialize_logprobs(block.logprobs)
            yield "output_text.done", {"content_index": 0, "text": block.text, "logprobs": logprobs}
        elif item["type"] == "function_call":
            yield "function_call_arguments.done", {"name": item["name"], "arguments": block.text}
        elif item["type"] == "custom_tool_call":
            yield "custom_tool_call_input.done", {"input": item["input"]}
        yield from _iterate_part_events(block, "done")
        yield "output_item.done", {"item": item}


class CompactionSerializer(ResponseSerializer):
    """Returns the model's summary as one `compaction` item, whose `encrypted_content` is plain text."""

    def _serialize_output(self) -> list[Json]:
        summary = join_parts(block.text for block in self._block_stream.blocks if block.kind == "text")
        # The client discards its conversation for this item, so a partial summary would lose data.
        if self._block_stream.done.reason == "length":
            raise RequestError(
                "the summary did not fit in the context or in `max_output_tokens`. Compact a shorter conversation, "
                "or raise the limit."
            )
        if not summary.strip():
            raise InferenceError("the model wrote an empty summary. Send the request again.")
        return [{"id": f"cmp_{self._id}", "type": "compaction", "encrypted_content": summary}]

    def _iterate_block_events(self, event_type: str, block: ContentBlock) -> Iterator[tuple[str, Json]]:
        """Report only progress, since the stream has no keep-alives while the model generates."""
        if len(block.deltas) % _DELTAS_PER_PROGRESS_EVENT == 0:
            yield "in_progress", {"response": self._initial_response}

    def _iterate_final_events(self, response: Json) -> Iterator[tuple[str, Json]]:
        for name in ("output_item.added", "output_item.done"):
            yield name, {"output_index": 0, "item": response["output"][0]}
        yield from super()._iterate_final_events(response)


def _serialize_part(block: ContentBlock) -> Json:
    if block.kind == "thinking":
        return {"type": "summary_text", "text": block.text}
    return {
        "type": "output_text",
        "text": block.text,
        "annotations": [],
        "logprobs": serialize_logprobs(block.logprobs),
    }


def _iterate_part_events(block: ContentBlock, suffix: str) -> Iterator[tuple[str, Json]]:
    if block.kind == "thinking":
        yield f"reasoning_summary_part.{suffix}", {"summary_index": 0, "part": _serialize_part(block)}
    elif block.kind == "text":
        yield f"content_part.{suffix}", {"content_index": 0, "part": _serialize_part(block)}
