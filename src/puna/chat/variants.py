"""Equivalent serializations of messages and tools, tried in order for Jinja templates that reject the original."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

from puna.chat.turn_merging import merge_user_messages
from puna.protocol import Json, Message, ToolCall

_SHORT_ID_LENGTH = 9  # Mistral's templates require exactly this length


def iterate_tool_variants(tools: Sequence[Json]) -> Iterator[list[Json] | None]:
    """Yield `tools` unchanged (None if empty), then as a list with defaults, since some templates always iterate it."""
    yield list(tools) or None
    yield [_fill_tool_defaults(tool) for tool in tools]


def _fill_tool_defaults(tool: Json) -> Json:
    """Add the optional fields that some templates assume are present."""
    function = tool.get("function")
    if not isinstance(function, dict):
        return tool
    parameters = {"type": "object", "properties": {}} | _fill_schema_defaults(function.get("parameters"))
    return tool | {"function": function | {"description": function.get("description") or "", "parameters": parameters}}


def _fill_schema_defaults(schema: Any) -> Json:
    keywords = {key: value for key, value in schema.items() if value is not None} if isinstance(schema, dict) else {}
    if isinstance(keywords.get("properties"), dict):
        keywords["properties"] = {
            name: _fill_schema_defaults(property_schema) for name, property_schema in keywords["properties"].items()
        }
    if "items" in keywords or keywords.get("type") == "array":
        keywords["items"] = _fill_schema_defaults(keywords.get("items"))
    # Hermes's templates recurse infinitely on a list of types that contains "null".
    if isinstance(keywords.get("type"), list) and "null" in keywords["type"]:
        keywords |= {"type": [name for name in keywords["type"] if name != "null"], "nullable": True}
    return keywords | {"description": keywords.get("description", "")}


def iterate_message_variants(messages: Sequence[Message]) -> Iterator[list[Json]]:
    """Yield `messages` unchanged, then each distinct equivalent that a stricter template may accept."""
    yielded: list[list[Json]] = []
    placements = list(_iterate_system_placements(messages))
    for arrangement in chain(placements, map(merge_user_messages, placements)):
        serialized = [serialize_message(message) for message in arrangement]
        for variant in (
            serialized,
            _shorten_call_ids(serialized),
            _stringify_arguments(serialized),
            _merge_content_into_thinking(serialized),
            _add_empty_thinking(serialized),
        ):
            if variant not in yielded:
                yielded.append(variant)
                yield variant


def _iterate_system_placements(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    yield messages
    system = [message for message in messages if message.role == "system"]
    if system:
        hoisted = Message("system", "\n\n".join(message.content for message in system))
        yield [hoisted, *(message for message in messages if message.role != "system")]
        yield _merge_system_into_user(messages)


def _merge_system_into_user(messages: Sequence[Message]) -> list[Message]:
    """Merge each system message into an adjacent user message, or convert it to one."""
    merged: list[Message] = []
    for previous, message in pairwise([Message(""), *messages]):
        if {previous.role, message.role} in ({"system"}, {"system", "user"}):
            merged[-1] = Message("user", f"{merged[-1].content}\n\n{message.content}")
        else:
            merged.append(Message("user", message.content) if message.role == "system" else message)
    return merged


def serialize_message(message: Message) -> Json:
    fields: Json = {"role": message.role, "content": message.content}
    if message.thinking:
        fields |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.thinking)
    if message.tool_calls:
        fields["tool_calls"] = [_serialize_call(call) for call in message.tool_calls]
    if message.tool_name:
        fields["name"] = message.tool_name
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    return fields


def _serialize_call(call: ToolCall) -> Json:
    id_field = {"id": call.id} if call.id else {}
    return id_field | {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _shorten_call_ids(messages: list[Json]) -> list[Json]:
    """Give every call an id of Mistral's length. Results with no `tool_call_id` are matched to calls in order."""

    def shorten_id(text: Any) -> str:
        return hashlib.sha256(str(text).encode(errors="replace")).hexdigest()[:_SHORT_ID_LENGTH]

    updated = []
    pending_ids = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                call | {"id": shorten_id(call.get("id", (index, call_index)))}
                for call_index, call in enumerate(message["tool_calls"])
            ]
            pending_ids = [call["id"] for call in calls]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            fallback_id = pending_ids.pop(0) if pending_ids else shorten_id(index)
            call_id = shorten_id(message["tool_call_id"]) if "tool_call_id" in message else fallback_id
            message = message | {"tool_call_id": call_id}
        updated.append(message)
    return updated


def _stringify_arguments(messages: list[Json]) -> list[Json]:
    """Encode arguments as JSON strings, as OpenAI's API does and older templates expect."""

    def stringify_call(call: Json) -> Json:
        function = call["function"]
        return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

    return [
        message | {"tool_calls": [stringify_call(call) for call in message["tool_calls"]]}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def _add_empty_thinking(messages: list[Json]) -> list[Json]:
    """Give every assistant message a thinking field, which some templates require."""
    return [{"reasoning_content": ""} | message if message["role"] == "assistant" else message for message in messages]


def _merge_content_into_thinking(messages: list[Json]) -> list[Json]:
    """Move a tool-calling message's content into its thinking, because gpt-oss's template rejects having both."""
    return [
        message | {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}
        if message["content"] and "thinking" in message and "tool_calls" in message
        else message
        for message in messages
    ]
