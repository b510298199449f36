"""The chat formats of Gemma 4 and FunctionGemma, in which tool calls and results are part of the model's turn."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from puna.chat.conversation import Conversation
from puna.protocol import Json, Message

_THINKING_SECTION = re.compile(r"<\|channel>.*?(?:<channel\|>|\Z)", re.DOTALL)
_SCHEMA_ORDER = ("description", "enum", "items", "nullable", "properties", "required")


@dataclass(frozen=True, kw_only=True)
class GemmaRenderer:
    """Renders Gemma 4 by default. Each `*_format` field is a format string that wraps one part in its tags."""

    turn_start: str = "<|turn>"
    turn_end: str = "<turn|>\n"
    system_role: str = "system"
    declaration_format: str = "<|tool>{}<tool|>"
    call_format: str = "<|tool_call>{}<tool_call|>"
    result_format: str = "<|tool_response>{}<tool_response|>"
    quote: str = '<|"|>'
    supports_thinking: bool = True
    emits_empty_thinking: bool = False  # without an empty thinking section, the large models always think
    tools_preface: str = ""  # the default system message

    @property
    def source(self) -> str:
        return self.call_format + "<channel|>" * self.supports_thinking

    def uses_variable(self, name: str) -> bool:
        return name == "tools"

    def render(self, conversation: Conversation) -> str:
        return "".join(self._iterate_parts(conversation))

    def _iterate_parts(self, conversation: Conversation) -> Iterator[str]:
        messages = list(conversation.messages)
        think = self.supports_thinking and bool(conversation.think)
        system = messages.pop(0).content.strip() if messages and messages[0].role == "system" else None
        yield "<bos>"
        if think or conversation.tools or system is not None:
            yield f"{self.turn_start}{self.system_role}\n" + "<|think|>\n" * think + (system or self.tools_preface)
            for tool in conversation.tools:
                yield self.declaration_format.format(_serialize_declaration(tool.get("function"), self.quote))
            yield self.turn_end
        last_user_index = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
        open_role = ""  # the role of the turn that has not been closed yet
        tool_names_by_id: dict[str, str] = {}
        for index, message in enumerate(messages):
            role = {"assistant": "model", "tool": "model", "system": self.system_role}.get(message.role, message.role)
            if open_role != role or role != "model":
                yield self.turn_end * bool(open_role) + f"{self.turn_start}{role}\n"
            open_role = role
            if message.role == "tool":
                name = tool_names_by_id.get(message.tool_call_id) or message.tool_name or "unknown"
                result = _serialize_value({"value": message.content}, self.quote)
                yield self.result_format.format(f"response:{name}{result}")
            else:
                tool_names_by_id = {call.id: call.name for call in message.tool_calls if call.id}
                yield from self._iterate_message_parts(message, is_current_turn=index > last_user_index)
        if conversation.is_complete:
            yield self.turn_end
        elif open_role != "model":
            yield self.turn_end * bool(open_role) + f"{self.turn_start}model\n"
            yield "<|channel>thought\n<channel|>" * (self.emits_empty_thinking and not think)

    def _iterate_message_parts(self, message: Message, is_current_turn: bool) -> Iterator[str]:
        if self.supports_thinking and message.thinking and message.tool_calls and is_current_turn:
            yield f"<|channel>thought\n{message.thinking}\n<channel|>"
        yield (_THINKING_SECTION.sub("", message.content) if message.role == "assistant" else message.content).strip()
        for call in message.tool_calls:
            yield self.call_format.format(f"call:{call.name}{_serialize_value(call.arguments, self.quote)}")


FUNCTION_GEMMA = GemmaRenderer(
    turn_start="<start_of_turn>",
    turn_end="<end_of_turn>\n",
    system_role="developer",
    declaration_format="<start_function_declaration>{}<end_function_declaration>",
    call_format="<start_function_call>{}<end_function_call>",
    result_format="<start_function_response>{}<end_function_response>",
    quote="<escape>",
    supports_thinking=False,
    tools_preface="You are a model that can do function calling with the following functions",
)


def _serialize_value(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return _serialize_object([(key, _serialize_value(value[key], quote)) for key in sorted(value, key=str.lower)])
    if isinstance(value, list):
        return f"[{','.join(_serialize_value(item, quote) for item in value)}]"
    if isinstance(value, str):
        return f"{quote}{value}{quote}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _serialize_object(members: Sequence[tuple[str, str]]) -> str:
    return f"{{{','.join(f'{key}:{text}' for key, text in members)}}}"


def _serialize_declaration(function: Any, quote: str) -> str:
    definition: Json = function if isinstance(function, dict) else {}
    members = [("description", _serialize_value(definition.get("description", ""), quote))]
    if definition.get("parameters"):
        members.append(("parameters", _serialize_schema(definition["parameters"], quote)))
    return f"declaration:{definition.get('name', '')}{_serialize_object(members)}"


def _serialize_schema(schema: Any, quote: str) -> str:
    """Serialize `schema` with the common keywords in training order, then all other keywords, then `type`."""
    if not isinstance(schema, dict):
        return _serialize_value(schema, quote)

    def serialize_keyword(key: str) -> str:
        value = schema[key]
        if key == "properties" and isinstance(value, dict):
            return _serialize_object(
                [(name, _serialize_schema(value[name], quote)) for name in sorted(value, key=str.lower)]
            )
        if key == "type":
            return _serialize_value(
                [str(name).upper() for name in value] if isinstance(value, list) else str(value).upper(), quote
            )
        return (_serialize_schema if key == "items" else _serialize_value)(value, quote)

    other_keys = [key for key in schema if key not in (*_SCHEMA_ORDER, "type")]
    keys = [*filter(schema.get, _SCHEMA_ORDER), *other_keys, *filter(schema.get, ["type"])]
    return _serialize_object([(key, serialize_keyword(key)) for key in keys])
