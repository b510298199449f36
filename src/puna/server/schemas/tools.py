"""Tool definitions, tool choices and the tool calls of earlier messages."""

import logging
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from puna.errors import RequestError, UnsupportedError
from puna.protocol import Json, ToolCall, ToolChoice
from puna.server.schemas.parsing import convert_body, parse_json

log = logging.getLogger("puna")

# Tools that OpenAI's or Anthropic's own servers execute. Most types end in a version, such as `_20250305`.
_SERVER_TOOL_PREFIXES = (
    "advisor",
    "code_execution",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "tool_search",
    "web_fetch",
    "web_search",
)


class _Function(Struct):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class _Tool(Struct):
    function: _Function


class _Tools(Struct):
    tools: tuple[_Tool, ...] = ()


def validate_tools(tools: Sequence[Json]) -> tuple[Json, ...]:
    """Validate tool definitions in OpenAI's format. Return them with `type` set and their key order unchanged."""
    for tool in tools:
        require_function_tool(tool.get("type"))
    convert_body({"tools": list(tools)}, _Tools)
    if any("name" not in tool.get("function", ()) for tool in tools):
        raise RequestError("`tools`: write the keys `function` and `name` in lower case.")
    return tuple(tool if tool.get("type") else {"type": "function"} | tool | {"type": "function"} for tool in tools)


def is_server_tool(tool_type: Any) -> bool:
    return isinstance(tool_type, str) and tool_type.startswith(_SERVER_TOOL_PREFIXES)


def report_server_tool(tool_type: str) -> str:
    """Log that a tool is omitted from the prompt, and return the same text for `tool_warnings`."""
    warning = f"the tool {tool_type[:100]!r} was omitted: puna does not run server-side tools."
    log.info("%s", warning)
    return warning


def require_function_tool(tool_type: Any) -> None:
    if tool_type not in (None, "", "function"):
        raise UnsupportedError(f"`tools`: the type {tool_type!r} is not supported. Send only function tools.")


class _FunctionName(Struct):
    name: str = ""


class NamedToolChoice(Struct):
    type: Literal["function"] = "function"
    function: _FunctionName = msgspec.field(default_factory=_FunctionName)
    name: str = ""


ToolChoiceField = Literal["auto", "none", "required"] | NamedToolChoice


def parse_tool_choice(choice: ToolChoiceField, parallel: bool) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, parallel=parallel)
    return ToolChoice("required", choice.function.name or choice.name or None, parallel)


def parse_tool_arguments(arguments: Json | str) -> Json:
    value = parse_json(arguments.encode(), "a tool call's `arguments`") if isinstance(arguments, str) else arguments
    if not isinstance(value, dict | None):  # Go encodes a nil map as null
        raise RequestError("a tool call's `arguments` must be a JSON object.")
    return value or {}


class InputFunctionCall(Struct):
    name: str
    arguments: Json | str = {}


class InputToolCall(Struct):
    function: InputFunctionCall
    id: str = ""

    def to_tool_call(self) -> ToolCall:
        return ToolCall(self.function.name, parse_tool_arguments(self.function.arguments), self.id)
