"""Qwen's chat formats. The tool prompts must match the text that the models were trained on."""

import json
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import Any

from puna.chat.conversation import Conversation
from puna.protocol import Json, Message, ToolCall

_JSON_TOOL_PROMPT = (
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>{}\n</tools>\n\n"
    "For each function call, return a json object with function name and arguments within <tool_call></tool_call> XML "
    'tags:\n<tool_call>\n{{"name": <function-name>, "arguments": <args-json-object>}}\n</tool_call>'
)
_XML_TOOL_PROMPT = (
    "# Tools\n\nYou have access to the following {noun}s:\n\n<tools>{tools}\n</tools>\n\n"
    "If you choose to call a {noun} ONLY reply in the following format with NO suffix:\n\n"
    "<tool_call>\n<function=example_function_name>\n<parameter=example_parameter_1>\nvalue_1\n</parameter>\n"
    "<parameter=example_parameter_2>\n{example}\n</parameter>\n</function>\n</tool_call>\n\n"
    "<IMPORTANT>\nReminder:\n- Function calls MUST follow the specified format: {rule}\n"
    "- Required parameters MUST be specified\n"
    "- You may provide optional reasoning for your function call in natural language BEFORE the function call, but NOT "
    "after\n- If there is no function call available, answer the question like normal with your current knowledge and "
    "do not tell the user about function calls\n</IMPORTANT>"
)


class Qwen3Renderer:
    """ChatML, with tool calls in JSON."""

    source = "<tool_call>"

    def __init__(self, supports_thinking: bool) -> None:
        self._supports_thinking = supports_thinking
        self.source += "</think>" * supports_thinking

    def uses_variable(self, name: str) -> bool:
        return name == "tools"

    def render(self, conversation: Conversation) -> str:
        turns = [f"<|im_start|>{role}\n{text}" for role, text in self._iterate_turns(conversation)]
        if conversation.is_complete:
            turns.append("")
        elif not conversation.continues_final_message:
            thinking_section = "<think>\n" if conversation.think else "<think>\n\n</think>\n\n"
            turns.append("<|im_start|>assistant\n" + thinking_section * self._supports_thinking)
        return "<|im_end|>\n".join(turns)

    def _iterate_turns(self, conversation: Conversation) -> Iterator[tuple[str, str]]:
        messages = list(conversation.messages)
        system = self._get_content(messages.pop(0)) if messages and messages[0].role == "system" else None
        if conversation.tools:
            system = self._render_tool_prompt(system, conversation.tools)
        if system is not None:
            yield "system", system
        last_user_index = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
        for role, group in groupby(enumerate(messages), lambda entry: entry[1].role):
            if role == "tool":
                yield "user", self._render_tool_results([self._get_content(message) for _, message in group])
                continue
            for index, message in group:
                is_current_turn = self._supports_thinking and role == "assistant" and index > last_user_index
                thinking_section = f"<think>\n{message.thinking.strip()}\n</think>\n\n" if is_current_turn else ""
                body = self._render_tool_calls(message) if message.tool_calls else self._get_content(message)
                yield role, thinking_section + body

    def _get_content(self, message: Message) -> str:
        if self._supports_thinking and message.role == "assistant" and "</think>" in message.content:
            return message.content.rpartition("</think>")[2].lstrip("\n")
        return message.content

    def _render_tool_prompt(self, system: str | None, tools: Sequence[Json]) -> str:
        return ("" if system is None else f"{system}\n\n") + _JSON_TOOL_PROMPT.format(_to_json_lines(tools))

    def _render_tool_calls(self, message: Message) -> str:
        calls = (_to_json({"name": call.name, "arguments": call.arguments}) for call in message.tool_calls)
        return "\n".join(
            filter(None, [self._get_content(message), *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)])
        )

    def _render_tool_results(self, texts: Sequence[str]) -> str:
        return "\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in texts)


class Qwen35Renderer(Qwen3Renderer):
    source = "<tool_call><function="

    def __init__(self) -> None:
        super().__init__(supports_thinking=True)

    def _get_content(self, message: Message) -> str:
        return super()._get_content(message).strip()

    def _render_tool_prompt(self, system: str | None, tools: Sequence[Json]) -> str:
        tool_prompt = _XML_TOOL_PROMPT.format(
            noun="function",
            tools=_to_json_lines(tools),
            example="This is the value for the second parameter\nthat can span\nmultiple lines",
            rule="an inner <function=...></function> block must be nested within <tool_call></tool_call> XML tags",
        )
        return f"{tool_prompt}\n\n{system}" if system else tool_prompt

    def _render_tool_calls(self, message: Message) -> str:
        return "\n\n".join(filter(None, [self._get_content(message), _render_xml_calls(message.tool_calls)]))


class QwenCoderRenderer(Qwen3Renderer):
    source = "<tool_call><function="

    def __init__(self) -> None:
        super().__init__(supports_thinking=False)

    def _render_tool_prompt(self, system: str | None, tools: Sequence[Json]) -> str:
        if system is None:
            system = "You are Qwen, a helpful AI assistant that can interact with a computer to solve tasks."
        return f"{system}\n\n" + _XML_TOOL_PROMPT.format(
            noun="tool",
            tools="".join(_render_xml_tool(tool.get("function", tool)) for tool in tools),
            example="value_2",
            rule="the tool calling block MUST begin with an opening <tool_call> tag and end with a closing "
            "</tool_call> tag.",
        )

    def _render_tool_calls(self, message: Message) -> str:
        return "\n\n".join(filter(None, [message.content.strip(), _render_xml_calls(message.tool_calls)]))

    def _render_tool_results(self, texts: Sequence[str]) -> str:
        return super()._render_tool_results(texts) + "\n"


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _to_json_lines(tools: Sequence[Json]) -> str:
    return "".join(f"\n{_to_json(tool)}" for tool in tools)


def _to_xml_text(value: Any) -> str:
    return _to_json(value) if isinstance(value, dict | list) else str(value)


def _render_xml_calls(calls: Sequence[ToolCall]) -> str:
    def render_parameters(call: ToolCall) -> str:
        return "".join(
            f"<parameter={key}>\n{_to_xml_text(value)}\n</parameter>\n" for key, value in call.arguments.items()
        )

    return "\n".join(
        f"<tool_call>\n<function={call.name}>\n{render_parameters(call)}</function>\n</tool_call>" for call in calls
    )


def _render_xml_tool(function: Any) -> str:
    function = _as_dict(function)
    schema = _as_dict(function.get("parameters"))
    parameters = ""
    for name, keywords in _as_dict(schema.get("properties")).items():
        parameter = _render_xml_fields(_as_dict(keywords) | {"name": name}, ("name", "type", "description"))
        parameters += f"\n<parameter>{parameter}\n</parameter>"
    parameters += _render_xml_fields(schema, (), ("type", "properties")) + "\n"
    body = _render_xml_fields(function | {"parameters": parameters}, ("name", "description", "parameters"), ("type",))
    return f"\n<function>{body}\n</function>"


def _render_xml_fields(fields: Json, leading_keys: Sequence[str], excluded_keys: Collection[str] = ()) -> str:
    def render_value(key: str) -> str:
        if key == "description":
            return str(fields[key]).strip()
        return str(fields[key]) if key in leading_keys else _to_xml_text(fields[key])

    keys = [key for key in dict.fromkeys([*leading_keys, *fields]) if key in fields and key not in excluded_keys]
    return "".join(f"\n<{key}>{render_value(key)}</{key}>" for key in keys)


def _as_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
