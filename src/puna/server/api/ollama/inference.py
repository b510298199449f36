"""/api/generate and /api/chat."""

import time
from collections.abc import Callable
from typing import ClassVar, Literal

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from puna.errors import RequestError
from puna.message_parts import build_message, decode_image_strings, insert_images, insert_numbered_images, merge_parts
from puna.protocol import ANY_OBJECT, Delta, Done, Json, Message, Request
from puna.server.context import RequestContext
from puna.server.endpoint import ChunkStream, HandlerResult
from puna.server.events import EventStream, collect_output, omit_empty, serialize_logprobs, serialize_notices
from puna.server.schemas import fields, unsupported
from puna.server.schemas.messages import normalize_messages
from puna.server.schemas.tools import InputToolCall, ToolChoiceField, parse_tool_choice, validate_tools
from puna.store.details import format_timestamp


class InferenceBody(fields.GenerationBody, kw_only=True):
    stream: bool = True
    format: Literal["json"] | Json | None = None
    system: str | None = None
    template: str | None = None
    logprobs: bool = False
    top_logprobs: fields.TopLogprobs = 0
    render_only: bool = field(default=False, name="_debug_render_only")

    def build_request(self) -> Request:
        response_grammar = None
        if self.format == "json":
            response_grammar = ANY_OBJECT
        elif self.format:
            response_grammar = fields.build_schema_grammar(self.format)
        # On Ollama's routes, `options` overrides the top-level fields.
        base_request = self.build_base_request(response_grammar, **asdict(self.options))
        return replace(
            base_request,
            system=self.system,
            template=self.template,
            truncate=self.truncate,  # None drops a chat's oldest turns, as in Ollama
            top_logprobs=self.top_logprobs if self.logprobs else None,
            render_only=self.render_only,
        )


class GenerateBody(InferenceBody, kw_only=True):
    prompt: str = ""
    images: tuple[str, ...] = ()
    suffix: str = ""
    raw: bool = False
    add_special_tokens: bool = True
    context: tuple[fields.TokenId, ...] = ()


class InputMessage(Struct):
    unsupported_fields: ClassVar = unsupported.allow_disabled("audio")

    role: str = "user"
    content: str = ""
    images: tuple[str, ...] = ()
    thinking: str = ""
    tool_calls: tuple[InputToolCall, ...] = ()
    tool_name: str = ""
    tool_call_id: str = ""

    def to_message(self, index: int) -> Message:
        return build_message(
            self.role,
            insert_images(self.content, decode_image_strings(self.images, f"messages[{index}].images")),
            thinking=self.thinking,
            tool_calls=tuple(tool_call.to_tool_call() for tool_call in self.tool_calls),
            tool_name=self.tool_name,
            tool_call_id=self.tool_call_id,
        )


class ChatBody(InferenceBody, kw_only=True):
    messages: tuple[InputMessage, ...] = ()
    tools: tuple[Json, ...] = ()
    tool_choice: ToolChoiceField = "auto"
    parallel_tool_calls: bool = True


async def generate(context: RequestContext) -> HandlerResult:
    body = context.parse_body(GenerateBody)
    if body.raw and (body.template or body.system or body.context):
        raise RequestError("raw mode does not support template, system, or context")
    prompt, images = merge_parts(insert_numbered_images(body.prompt, decode_image_strings(body.images, "images")))
    request = replace(
        body.build_request(),
        prompt=prompt,
        images=images,
        suffix=body.suffix,
        raw=body.raw,
        add_special_tokens=body.add_special_tokens,
        context=body.context,
        return_context=not body.raw,
    )

    def serialize_delta(delta: Delta) -> Json:
        return {"response": delta.content} | omit_empty({"thinking": delta.thinking})

    return await _respond(context, body, request, serialize_delta)


async def chat(context: RequestContext) -> HandlerResult:
    body = context.parse_body(ChatBody)
    request = replace(
        body.build_request(),
        messages=normalize_messages(message.to_message(index) for index, message in enumerate(body.messages)),
        tools=validate_tools(body.tools),
        tool_choice=parse_tool_choice(body.tool_choice, body.parallel_tool_calls),
    )
    tool_call_count = 0

    def serialize_delta(delta: Delta) -> Json:
        nonlocal tool_call_count
        tool_calls = [
            {"id": tool_call.id, "function": {"index": index, "name": tool_call.name, "arguments": tool_call.arguments}}
            for index, tool_call in enumerate(delta.tool_calls, tool_call_count)
        ]
        tool_call_count += len(tool_calls)
        optional_fields = omit_empty({"thinking": delta.thinking, "tool_calls": tool_calls})
        return {"message": {"role": "assistant", "content": delta.content} | optional_fields}

    return await _respond(context, body, request, serialize_delta)


async def _respond(
    context: RequestContext, body: InferenceBody, request: Request, serialize_delta: Callable[[Delta], Json]
) -> HandlerResult:
    """Run `request` and stream or collect its output. A request with no input only loads or unloads the model."""

    def build_chunk(delta: Delta) -> Json:
        logprobs = omit_empty({"logprobs": serialize_logprobs(delta.logprobs)})
        return {
            "model": body.model,
            "created_at": format_timestamp(time.time()),
            **serialize_delta(delta),
            "done": False,
            **logprobs,
        }

    async def stream_chunks(events: EventStream) -> ChunkStream:
        async for event in events:
            if isinstance(event, Delta):
                yield build_chunk(event)
            else:
                yield build_chunk(Delta()) | _serialize_done(event, context)

    if not (request.prompt or request.images or request.suffix or request.messages):
        return build_chunk(Delta()) | {"done": True} | await context.load_or_unload(body)
    events = await context.generate(body, request)
    if body.stream and not body.render_only:
        return stream_chunks(events)
    merged_delta, done = await collect_output(events)
    if body.render_only:
        debug_info = {"rendered_template": done.rendered, "image_count": len(request.list_images())}
        return build_chunk(Delta()) | {"_debug_info": debug_info}
    return build_chunk(merged_delta) | _serialize_done(done, context)


def _serialize_done(done: Done, context: RequestContext) -> Json:
    statistics = {
        "context": done.context,
        "total_duration": to_nanoseconds(context.elapsed_seconds),
        "load_duration": to_nanoseconds(done.load_duration),
        "prompt_eval_count": done.prompt_tokens,
        "prompt_cached_count": done.cached_tokens,
        "prompt_eval_duration": to_nanoseconds(done.prompt_duration),
        "eval_count": done.reply_tokens,
        "eval_duration": to_nanoseconds(done.reply_duration),
    }
    cached_count = {"prompt_eval_cached_count": done.cached_tokens}  # Ollama omits it only if it is unknown
    return {"done": True, "done_reason": done.reason} | omit_empty(statistics) | cached_count | serialize_notices(done)


def to_nanoseconds(seconds: float) -> int:
    """Convert `seconds`, with a minimum of 1: a zero duration would be omitted, and clients divide by it."""
    return max(1, round(seconds * 1e9))
