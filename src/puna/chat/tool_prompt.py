"""Normalizes tool definitions, and writes as message text whatever a template omits: definitions, calls or results."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from puna.chat import probes
from puna.chat.conversation import Conversation, Template
from puna.chat.formats import CALL_ID, TOOL_NAME, ArgumentFormat, PythonArguments, TaggedArguments, ToolCallFormat
from puna.protocol import Json, Message, ToolCall


def normalize_tool(tool: Json) -> Json:
    function = tool.get("function")
    if isinstance(function, dict) and function.get("parameters") == []:  # PHP and Lua encode an empty object as []
        return tool | {"function": function | {"parameters": {}}}
    return tool


@dataclass(frozen=True)
class ToolPrompter:
    """Rewrites a conversation for a template that does not render every part of tool use."""

    call_format: ToolCallFormat
    renders_definitions: bool = False
    renders_calls: bool = False
    renders_results: bool = False

    @classmethod
    def from_template(cls, template: Template, call_format: ToolCallFormat) -> ToolPrompter:
        """Probe `template`, which has `call_format` as its own."""
        call = probes.CALLS[0]
        prober = probes.Prober(template, with_tools=True)
        result = Message("tool", probes.FOLLOW_UP, tool_name=call.name, tool_call_id=call.id)
        text = prober.render_messages(Message("assistant", tool_calls=(call,)), result)
        return cls(
            call_format,
            renders_definitions=template.uses_variable("tools"),
            renders_calls=call.arguments["qqkey"] in text,
            renders_results=probes.FOLLOW_UP in (text or prober.render_messages(Message("assistant", "a"), result)),
        )

    def rewrite_conversation(self, conversation: Conversation) -> Conversation:
        messages = list(conversation.messages)
        if not self.renders_calls:
            messages = [self._inline_calls(message) for message in messages]
            if conversation.messages and conversation.messages[-1].tool_calls and not conversation.is_complete:
                messages.append(Message("user"))  # a final message with calls must not be continued as a prefill
        if not self.renders_results:
            messages = _convert_results(messages)
        if conversation.tools and not self.renders_definitions:
            return replace(
                conversation, messages=tuple(self._inject_definitions(messages, conversation.tools)), tools=()
            )
        return replace(conversation, messages=tuple(messages))

    def _inline_calls(self, message: Message) -> Message:
        if not message.tool_calls:
            return message
        content = "\n".join(filter(None, (message.content, self._format_calls(message.tool_calls))))
        return Message(message.role, content, message.thinking)

    def _inject_definitions(self, messages: Sequence[Message], tools: Sequence[Json]) -> list[Message]:
        """Return `messages` with the tool definitions and an example call appended to the system message."""
        definitions = "\n".join(json.dumps(tool.get("function"), ensure_ascii=False) for tool in tools)
        example_call = self._format_calls([ToolCall("TOOL_NAME", {"PARAMETER": "VALUE"})])
        tool_prompt = (
            f"## Tools\n\n{definitions}\n\nTo call one of these tools, write:\n{example_call}\n"
            "If no tool is needed, answer in plain text."
        )
        if messages and messages[0].role == "system":
            return [Message("system", f"{messages[0].content}\n\n{tool_prompt}"), *messages[1:]]
        return [Message("system", tool_prompt), *messages]

    def _format_calls(self, calls: Sequence[ToolCall]) -> str:
        call_format = self.call_format
        texts = []
        for index, call in enumerate(calls):
            head = f"{call_format.before_name}{TOOL_NAME}{call_format.before_arguments}"
            head = head.replace(CALL_ID, str(index)).replace(TOOL_NAME, call.name)
            texts.append(head + _format_arguments(call.arguments, call_format.arguments) + call_format.after_arguments)
        separator = "\n" if call_format.separator is None else call_format.separator
        return call_format.opener + separator.join(texts) + call_format.closer


def _format_arguments(arguments: Json, notation: ArgumentFormat) -> str:
    encoded = {key: json.dumps(value, ensure_ascii=False) for key, value in arguments.items()}
    if isinstance(notation, PythonArguments):
        return ", ".join(f"{key}={value}" for key, value in encoded.items())
    if isinstance(notation, TaggedArguments):
        values = {
            key: notation.before_text + value if isinstance(value, str) else notation.before_json + encoded[key]
            for key, value in arguments.items()
        }
        return "".join(notation.before_key + key + value + notation.after_value for key, value in values.items())
    return json.dumps(arguments, ensure_ascii=False)


def _convert_results(messages: Sequence[Message]) -> list[Message]:
    """Turn tool results into user messages. Each merges with its user neighbors, since roles may have to alternate."""
    converted: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message.role == "tool"
        if is_result:
            message = Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
        if (is_result or follows_result) and converted and converted[-1].role == message.role == "user":
            message = Message("user", f"{converted.pop().content}\n{message.content}")
        converted.append(message)
        follows_result = is_result
    return converted
