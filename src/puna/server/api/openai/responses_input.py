"""The request schema of /v1/responses."""

from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from puna.errors import RequestError
from puna.message_parts import build_message, split_parts
from puna.protocol import Json, Message, Request, ToolCall, ToolChoice
from puna.server.api.openai.common import SamplingBody
from puna.server.api.openai.tool_set import TOOL_SEARCH_NAME, ToolChoiceField, ToolSet, build_custom_call, flatten_name
from puna.server.schemas import fields, unsupported
from puna.server.schemas.fields import ResponseFormat
from puna.server.schemas.messages import (
    ContentPart,
    build_unsupported_content_error,
    extract_parts,
    extract_text,
    join_parts,
    normalize_messages,
)
from puna.server.schemas.tools import parse_tool_arguments

_SUMMARY_REQUEST = (
    "The conversation above will be replaced by your summary of it. Write that summary now, so that the work can "
    "continue from it alone: the goal, the user's instructions, what was done and learned, the relevant files and "
    "values, and the remaining steps. Do not call a tool."
)
# Records of tools that OpenAI's servers ran. Their results are in the assistant's text that follows them.
_SERVER_TOOL_ITEMS = (
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_list_tools",
    "web_search_call",
)
_SETTING_ITEMS = ("additional_tools", "compaction_trigger", "configuration_update")


class InputItem(Struct, omit_defaults=True):
    type: str = "message"
    id: str = ""
    role: str = ""
    content: str | tuple[ContentPart, ...] = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Json | str = {}
    input: str = ""
    output: str | tuple[ContentPart, ...] = ""
    summary: tuple[ContentPart, ...] = ()
    encrypted_content: str = ""
    author: str = ""
    tools: tuple[Json, ...] = ()
    reasoning: fields.Reasoning | None = None

    @property
    def is_reference(self) -> bool:
        """A reference may omit its `type`."""
        return self.type == "item_reference" or self == InputItem(id=self.id) != InputItem()

    def to_message(self, index: int) -> Message | None:
        """Return None for an item that has no content for the prompt. `index` is its position in the conversation."""
        name = flatten_name(self.namespace, self.name)
        match self.type:
            case "message":
                return build_message(
                    self.role.lower() or "user", extract_parts(self.content, f"input[{index}].content")
                )
            case "agent_message":
                return Message("user", f"Message from {self.author}:\n{extract_text(self.content)}")
            case "reasoning":
                thinking = extract_text(self.content or self.summary) or self.encrypted_content
                return Message("assistant", thinking=thinking)
            case "function_call" | "tool_search_call":
                tool_call = ToolCall(name or TOOL_SEARCH_NAME, parse_tool_arguments(self.arguments), self.call_id)
                return Message("assistant", tool_calls=(tool_call,))
            case "custom_tool_call":
                return Message("assistant", tool_calls=(build_custom_call(name, self.input, self.call_id),))
            case "function_call_output" | "custom_tool_call_output":
                parts = extract_parts(self.output, f"input[{index}].output")
                return build_message("tool", parts, tool_name=name, tool_call_id=self.call_id)
            case "tool_search_output":
                names = ", ".join(str(tool.get("name")) for tool in self.tools)
                return Message("tool", f"Loaded tools: {names or 'none'}", tool_call_id=self.call_id)
            case "compaction" | "compaction_summary" | "context_compaction":
                summary = self.encrypted_content
                return Message("user", f"Summary of the conversation so far:\n\n{summary}") if summary else None
        if self.type in (*_SERVER_TOOL_ITEMS, *_SETTING_ITEMS):
            return None
        raise build_unsupported_content_error(self.type)


class TextSettings(Struct):
    unsupported_fields: ClassVar = {"verbosity": unsupported.GENERATION["verbosity"]}

    format: ResponseFormat = field(default_factory=ResponseFormat)


class ResponsesBody(SamplingBody, kw_only=True):
    # Here `prompt` refers to a template stored on the server.
    unsupported_fields: ClassVar[unsupported.NoOpTests] = {
        **unsupported.GENERATION,
        **unsupported.allow_disabled("prompt"),
    }

    input: str | tuple[InputItem, ...] = ()
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: tuple[Json, ...] = ()
    tool_choice: ToolChoiceField = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = field(default_factory=TextSettings)
    truncation: Literal["auto", "disabled"] | None = None
    include: tuple[str, ...] = ()
    top_logprobs: fields.TopLogprobs = 0

    def build_tool_set(self, items: Sequence[InputItem]) -> ToolSet:
        """Return `tools`, and those that `items` load later in the conversation."""
        tool_set = ToolSet()
        tool_set.add_response_tools(self.tools)
        for item in items:
            if item.type in ("additional_tools", "tool_search_output"):
                tool_set.add_response_tools(item.tools)
        return tool_set

    def to_request(self, items: Sequence[InputItem], tool_set: ToolSet) -> Request:
        """`items` is the whole conversation, which is `input` unless it refers to stored responses."""
        messages = _merge_assistant_items(filter(None, (item.to_message(index) for index, item in enumerate(items))))
        if not messages:
            raise RequestError("`input` is required")
        system = [Message("system", self.instructions)] if self.instructions else []
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        tools, tool_choice = tool_set.select_tools(self.tool_choice, self.parallel_tool_calls)
        request = self.build_sampling_request(self.text.format, self.max_output_tokens)
        updated_efforts = [item.reasoning.effort for item in items if item.reasoning]
        return replace(
            request,
            messages=normalize_messages(system + messages),
            tools=tools,
            tool_choice=tool_choice,
            think=fields.parse_reasoning_effort(updated_efforts[-1]) if updated_efforts else request.think,
            top_logprobs=self.top_logprobs if has_logprobs else None,
            truncate=self.truncation == "auto" if self.truncation else bool(self.truncate),
        )


def build_summary_request(request: Request) -> Request:
    """Return a request for a summary of the conversation. It keeps the tools, so that its prefix stays cached."""
    messages = (*request.messages, Message("user", _SUMMARY_REQUEST))
    return replace(request, messages=messages, tool_choice=ToolChoice("none"), grammar=None)


def _merge_assistant_items(messages: Iterable[Message]) -> list[Message]:
    """Merge consecutive assistant items (reasoning, text, tool calls) into the one message that templates expect."""
    groups: list[list[Message]] = []
    for message in messages:
        if groups and message.role == groups[-1][0].role == "assistant":
            groups[-1].append(message)
        else:
            groups.append([message])
    return [
        build_message(
            group[0].role,
            (part for message in group for part in split_parts(message.content, message.images)),
            thinking=join_parts(message.thinking for message in group),
            tool_calls=tuple(tool_call for message in group for tool_call in message.tool_calls),
            tool_name=group[0].tool_name,
            tool_call_id=group[0].tool_call_id,
        )
        for group in groups
    ]
