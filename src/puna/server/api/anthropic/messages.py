"""/v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from puna.errors import RequestError
from puna.message_parts import build_message
from puna.protocol import Done, Json, Request, ToolChoice
from puna.server.api.anthropic.input_blocks import InputBlock, InputMessage, extract_content_parts
from puna.server.content_blocks import ContentBlock, ContentBlockStream
from puna.server.context import RequestContext
from puna.server.dialects import generate_id
from puna.server.endpoint import ChunkStream, HandlerResult
from puna.server.events import add_tool_warnings, collect_output, omit_empty, serialize_notices
from puna.server.schemas import fields, unsupported
from puna.server.schemas.fields import ResponseFormat
from puna.server.schemas.messages import join_parts, normalize_messages
from puna.server.schemas.parsing import convert_body
from puna.server.schemas.tools import is_server_tool, report_server_tool, require_function_tool


class InputTool(Struct):
    name: str = ""  # a server-side toolset has none
    type: str = "custom"
    description: str = ""
    input_schema: Json = {}
    input_examples: tuple[Json, ...] = ()
    strict: bool = False

    def to_tool(self) -> Json:
        require_function_tool(None if self.type == "custom" else self.type)
        if not self.name:
            raise RequestError("`tools`: a tool has no `name`.")
        examples = (f"Example input: {fields.to_json_text(example)}" for example in self.input_examples)
        description = join_parts([self.description, *examples])
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {"type": "function", "function": function | omit_empty({"strict": self.strict})}


class InputToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def to_choice(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "auto" or self.type == "none":
            return ToolChoice(self.type, parallel=parallel)
        return ToolChoice("required", self.name, parallel)


class OutputConfig(Struct):
    unsupported_fields: ClassVar = unsupported.allow_disabled("task_budget")

    effort: str | int | None = None
    format: ResponseFormat | None = None


class MessagesBody(fields.GenerationBody, kw_only=True):
    messages: tuple[InputMessage, ...] = ()
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    system: str | tuple[InputBlock, ...] = ""
    tools: tuple[InputTool, ...] = ()
    tool_choice: InputToolChoice = field(default_factory=InputToolChoice)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: ResponseFormat = field(default_factory=ResponseFormat)

    def collect_tools(self) -> list[InputTool]:
        """Return `tools`, with the conversation's `tool_addition` and `tool_removal` blocks applied."""
        tools = list(self.tools)
        removed_names: set[str] = set()
        for block in (block for message in self.messages for block in message.blocks):
            if block.tool is None:
                continue
            name = block.tool.name
            if block.tool.definition:
                added_tool = convert_body(block.tool.definition, InputTool)
                name = added_tool.name
                tools = [*(tool for tool in tools if tool.name != name), added_tool]
            if block.type == "tool_removal":
                removed_names.add(name)
            else:
                removed_names.discard(name)
        return [tool for tool in tools if tool.name not in removed_names]


def _build_request(body: MessagesBody) -> Request:
    if not body.messages:
        raise RequestError("`messages` is required")
    system_parts = extract_content_parts(body.system, "system")
    messages = [build_message("system", system_parts)] if any(system_parts) else []
    response_format = body.output_config.format or body.output_format
    base_request = body.build_base_request(
        response_format.grammar, num_predict=body.max_tokens, stop=body.stop_sequences
    )
    think = base_request.think
    if think is None:
        think = fields.parse_reasoning_effort(body.output_config.effort)
    for index, input_message in enumerate(body.messages):
        messages += input_message.to_messages(index)
    return replace(
        base_request,
        messages=normalize_messages(messages),
        tools=tuple(tool.to_tool() for tool in body.collect_tools() if not is_server_tool(tool.type)),
        tool_choice=body.tool_choice.to_choice(),
        think=think,
    )


async def count_tokens(context: RequestContext) -> Json:
    body = context.parse_body(MessagesBody)
    request = replace(_build_request(body), render_only=True, truncate=False)
    _, done = await collect_output(await context.generate(body, request))
    return {"input_tokens": done.prompt_tokens}


async def create_message(context: RequestContext) -> HandlerResult:
    body = context.parse_body(MessagesBody)
    if body.max_tokens is None:
        raise RequestError("`max_tokens` is required")
    request = _build_request(body)
    warnings = [report_server_tool(tool.type) for tool in body.collect_tools() if is_server_tool(tool.type)]
    block_stream = ContentBlockStream(add_tool_warnings(await context.generate(body, request), warnings))
    envelope = {"id": generate_id("msg_"), "type": "message", "role": "assistant", "model": body.model}
    if body.stream:
        return _stream_message(body, envelope, block_stream)
    await block_stream.drain()
    content = [_serialize_block(block) for block in block_stream.blocks]
    stop_fields = _serialize_stop_reason(body, block_stream)
    return envelope | {"content": content} | stop_fields | _serialize_usage(block_stream.done)


async def _stream_message(body: MessagesBody, envelope: Json, block_stream: ContentBlockStream) -> ChunkStream:
    initial_fields: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
    zero_usage = _serialize_usage(Done(reason="stop"))
    yield {"type": "message_start", "message": envelope | initial_fields | zero_usage}
    async for block_event in block_stream:
        if block_event is None:
            yield {"type": "ping"}
            continue
        event_type, block = block_event
        if event_type == "start":
            empty_block: Json = _serialize_block(block) | ({"input": {}} if block.kind == "call" else {})
            yield {"type": "content_block_start", "index": block.index, "content_block": empty_block}
        elif event_type == "delta":
            if block.kind == "call":
                delta = {"type": "input_json_delta", "partial_json": block.deltas[-1]}
            else:
                delta = {"type": f"{block.kind}_delta", block.kind: block.deltas[-1]}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        else:
            yield {"type": "content_block_stop", "index": block.index}
    stop_fields = _serialize_stop_reason(body, block_stream)
    yield {"type": "message_delta", "delta": stop_fields} | _serialize_usage(block_stream.done)
    yield {"type": "message_stop"}


def _serialize_block(block: ContentBlock) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": block.tool_call.id,
            "name": block.tool_call.name,
            "input": block.tool_call.arguments,
        }
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _serialize_stop_reason(body: MessagesBody, block_stream: ContentBlockStream) -> Json:
    done = block_stream.done
    if done.reason == "length":
        is_context_full = done.reply_tokens < (body.max_tokens or 0)
        return {
            "stop_reason": "model_context_window_exceeded" if is_context_full else "max_tokens",
            "stop_sequence": None,
        }
    # A stop string from the Modelfile counts as `end_turn`. Only the request's are reported.
    if done.stop_string in (body.stop_sequences or ()):
        return {"stop_reason": "stop_sequence", "stop_sequence": done.stop_string}
    has_tool_call = any(block.kind == "call" for block in block_stream.blocks)
    return {"stop_reason": "tool_use" if has_tool_call else "end_turn", "stop_sequence": None}


def _serialize_usage(done: Done) -> Json:
    """Return `usage` and the notices. `input_tokens` excludes cached tokens, because clients add the two counts."""
    usage = {
        "input_tokens": done.prompt_tokens - done.cached_tokens,
        "cache_read_input_tokens": done.cached_tokens,
        "output_tokens": done.reply_tokens,
        "output_tokens_details": {"thinking_tokens": done.reasoning_tokens},
    }
    return {"usage": usage} | serialize_notices(done)
