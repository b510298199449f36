"""Translates OpenAI's tool types to the function tools that chat templates render, and maps their calls back."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, field

from puna.errors import RequestError
from puna.protocol import Json, ToolCall, ToolChoice
from puna.server.api.openai.lark_pattern import convert_lark_to_pattern
from puna.server.events import omit_empty
from puna.server.schemas.fields import to_json_text
from puna.server.schemas.messages import join_parts
from puna.server.schemas.parsing import convert_body
from puna.server.schemas.tools import is_server_tool, report_server_tool, require_function_tool, validate_tools

TOOL_SEARCH_NAME = "tool_search"
_DEFAULT_NAMESPACE = "functions"


class _Name(Struct):
    name: str = ""


class ToolReference(Struct, omit_defaults=True):
    """Chat completions nest the name under the tool's type. /v1/responses does not."""

    type: str = ""
    name: str = ""
    namespace: str = ""
    function: _Name | None = None
    custom: _Name | None = None

    @property
    def flat_name(self) -> str:
        name = TOOL_SEARCH_NAME if self.type == "tool_search" else (self.function or self.custom or self).name
        return flatten_name(self.namespace, name)


class _AllowedTools(Struct):
    mode: Literal["auto", "required"] = "auto"
    tools: tuple[ToolReference, ...] = ()


class ToolChoiceObject(ToolReference):
    """One required tool, or with the type `allowed_tools`, a subset of the tools."""

    mode: Literal["auto", "required"] | None = None
    tools: tuple[ToolReference, ...] = ()
    allowed_tools: _AllowedTools | None = None


ToolChoiceField = Literal["auto", "none", "required"] | ToolChoiceObject


class _CustomGrammar(Struct):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _CustomFormat(_CustomGrammar):
    grammar: _CustomGrammar | None = None  # chat completions nest the other fields here


class _Definition(Struct):
    type: str = "function"
    name: str = ""
    description: str = ""
    execution: str = "server"
    format: _CustomFormat = field(default_factory=_CustomFormat)
    tools: tuple[Json, ...] = ()
    custom: Json = {}


class _Definitions(Struct):
    tools: tuple[_Definition, ...] = ()


@dataclass(frozen=True)
class ToolOrigin:
    """A tool as the client declared it."""

    type: str
    name: str
    namespace: str = ""


def flatten_name(namespace: str, name: str) -> str:
    return name if namespace in ("", _DEFAULT_NAMESPACE) else f"{namespace}__{name}"


def build_custom_call(name: str, text: str, call_id: str) -> ToolCall:
    return ToolCall(name, {"input": text}, call_id)


def get_custom_input(tool_call: ToolCall) -> str:
    text = tool_call.arguments.get("input")
    return text if isinstance(text, str) else to_json_text(tool_call.arguments)


class ToolSet:
    """The tools of one request. `warnings` lists those that are omitted, or whose grammar is not enforced."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._tools: list[Json] = []
        self._origins: dict[str, ToolOrigin] = {}

    def add_chat_tools(self, tools: Iterable[Json]) -> None:
        """Add tools in the format of chat completions. Function tools reach the template unmodified."""
        for tool in tools:
            if tool.get("type") == "custom":
                self.add_response_tools([_parse_definition(tool).custom | {"type": "custom"}])
            elif is_server_tool(tool.get("type")):
                self.warnings.append(report_server_tool(tool["type"]))
            else:
                self._tools.append(tool)

    def add_response_tools(self, tools: Iterable[Json], namespace: _Definition | None = None) -> None:
        """Add tools in the format of /v1/responses. A tool that was added before keeps its first definition."""
        namespace_description = namespace.description if namespace else ""
        for tool in tools:
            definition = _parse_definition(tool)
            if definition.type == "namespace" and namespace is None:
                self.add_response_tools(definition.tools, definition)
                continue
            is_client_search = definition.type == "tool_search" and definition.execution == "client"
            if is_server_tool(definition.type) and not is_client_search:
                self.warnings.append(report_server_tool(definition.type))
                continue
            name = TOOL_SEARCH_NAME if is_client_search else definition.name
            if definition.type == "custom":
                function = self._convert_custom_tool(definition)
            else:
                require_function_tool(None if is_client_search else definition.type)
                function = {key: value for key, value in tool.items() if key != "type" and value is not None}
                function.pop("execution", None)
            if namespace_description:  # only the first member repeats it
                function["description"] = join_parts([namespace_description, str(function.get("description", ""))])
                namespace_description = ""
            self._add_function(ToolOrigin(definition.type, name, namespace.name if namespace else ""), function)

    def select_tools(self, choice: ToolChoiceField, parallel: bool) -> tuple[tuple[Json, ...], ToolChoice]:
        """Return the function tools that the model is offered under `choice`, and the engine's `ToolChoice`."""
        tools = validate_tools(self._tools)
        if isinstance(choice, str):
            return tools, ToolChoice(choice, parallel=parallel)
        if choice.type in ("", "function", "custom", "tool_search"):
            return tools, ToolChoice("required", choice.flat_name or None, parallel)
        if choice.type != "allowed_tools":
            raise RequestError(
                f"`tool_choice` requires a tool of the type {choice.type!r}, which puna cannot run. Use `auto`."
            )
        allowed = choice.allowed_tools or choice
        names = {name for reference in allowed.tools for name in self._expand_reference(reference)}
        if unknown_names := names - {tool["function"]["name"] for tool in tools}:
            raise RequestError(f"`tool_choice` allows {min(unknown_names)!r}, which is not in `tools`. Define it.")
        allowed_tools = tuple(tool for tool in tools if tool["function"]["name"] in names)
        return allowed_tools, ToolChoice(allowed.mode or "auto", parallel=parallel)

    def get_origin(self, flat_name: str) -> ToolOrigin:
        return self._origins.get(flat_name, ToolOrigin("function", flat_name))

    def _expand_reference(self, reference: ToolReference) -> list[str]:
        if reference.type == "namespace":
            return [name for name, origin in self._origins.items() if origin.namespace == reference.name]
        is_omitted = is_server_tool(reference.type) and reference.flat_name not in self._origins
        return [] if is_omitted else [reference.flat_name]

    def _add_function(self, origin: ToolOrigin, function: Json) -> None:
        if not origin.name:
            raise RequestError(f"`tools`: a tool of the type {origin.type!r} has no `name`.")
        flat_name = flatten_name(origin.namespace, origin.name)
        if flat_name not in self._origins:
            self._origins[flat_name] = origin
            self._tools.append({"type": "function", "function": function | {"name": flat_name}})
        elif self._origins[flat_name] != origin:
            raise RequestError(f"`tools`: two different tools have the name {flat_name!r}. Rename one.")

    def _convert_custom_tool(self, definition: _Definition) -> Json:
        """Return a function whose only parameter, `input`, is the tool's free-form text."""
        grammar = definition.format.grammar or definition.format
        input_schema = {"type": "string"}
        description = definition.description
        pattern: str | None = grammar.definition
        if grammar.definition and grammar.syntax == "lark":
            description = join_parts([description, f"`input` must match this Lark grammar:\n{grammar.definition}"])
            pattern = convert_lark_to_pattern(grammar.definition)
        if pattern:
            input_schema["pattern"] = f"^(?:{pattern})$"
        elif grammar.definition:
            self.warnings.append(
                f"the Lark grammar of the tool {definition.name!r} is in the prompt, but is not enforced: "
                "it cannot be converted to a regular expression."
            )
        parameters = {
            "type": "object",
            "properties": {"input": input_schema},
            "required": ["input"],
            "additionalProperties": False,
        }
        return omit_empty({"name": definition.name, "description": description, "parameters": parameters})


def _parse_definition(tool: Json) -> _Definition:
    return convert_body({"tools": [tool]}, _Definitions).tools[0]
