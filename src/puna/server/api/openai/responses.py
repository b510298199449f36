"""/v1/responses, with its token counting and compaction routes."""

from collections.abc import Sequence
from functools import partial

from msgspec import to_builtins
from msgspec.structs import replace

from puna.protocol import Json
from puna.server.api.openai.responses_history import load_conversation, save_response
from puna.server.api.openai.responses_input import InputItem, ResponsesBody, build_summary_request
from puna.server.api.openai.responses_output import CompactionSerializer, ResponseSerializer
from puna.server.content_blocks import ContentBlockStream
from puna.server.context import RequestContext
from puna.server.dialects import generate_id
from puna.server.endpoint import HandlerResult
from puna.server.events import add_tool_warnings, collect_output
from puna.server.schemas.messages import ContentPart


async def create_response(context: RequestContext) -> HandlerResult:
    body = context.parse_body(ResponsesBody)
    items = load_conversation(context, body)
    is_compaction = any(item.type == "compaction_trigger" for item in items)
    serializer = await _start_response(context, body, items, is_compaction=is_compaction)
    return serializer.stream_events() if body.stream else await serializer.collect_response()


async def compact_conversation(context: RequestContext) -> Json:
    """Return the items that replace the conversation: the messages that are not the model's, then a summary."""
    body = replace(context.parse_body(ResponsesBody), stream=False)
    items = load_conversation(context, body)
    serializer = await _start_response(context, body, items, is_compaction=True)
    response = await serializer.collect_response()
    retained_messages = [_serialize_input_message(item) for item in _select_retained_items(items)]
    return response | {"object": "response.compaction", "output": [*retained_messages, *response["output"]]}


async def count_input_tokens(context: RequestContext) -> Json:
    body = context.parse_body(ResponsesBody)
    items = load_conversation(context, body)
    request = replace(body.to_request(items, body.build_tool_set(items)), render_only=True)
    _, done = await collect_output(await context.generate(body, request))
    return {"object": "response.input_tokens", "input_tokens": done.prompt_tokens}


async def _start_response(
    context: RequestContext, body: ResponsesBody, items: Sequence[InputItem], *, is_compaction: bool
) -> ResponseSerializer:
    tool_set = body.build_tool_set(items)
    request = body.to_request(items, tool_set)
    events = await context.generate(body, build_summary_request(request) if is_compaction else request)
    block_stream = ContentBlockStream(add_tool_warnings(events, tool_set.warnings))
    history = _select_retained_items(items) if is_compaction else items
    serializer_type = CompactionSerializer if is_compaction else ResponseSerializer
    return serializer_type(body, tool_set, block_stream, partial(save_response, context, history))


def _select_retained_items(items: Sequence[InputItem]) -> list[InputItem]:
    return [item for item in items if item.type == "message" and item.role.lower() != "assistant"]


def _serialize_input_message(item: InputItem) -> Json:
    parts = [ContentPart(text=item.content)] if isinstance(item.content, str) else item.content
    content = [
        to_builtins(part) if part.image_url else {"type": "input_text", "text": part.text or part.refusal}
        for part in parts
    ]
    message = {"type": "message", "role": item.role or "user", "content": content, "status": "completed"}
    return {"id": item.id or generate_id("msg_")} | message
