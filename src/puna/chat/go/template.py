"""Renders a chat with a Modelfile's TEMPLATE, in one of Ollama's three modes: infill, `.Messages`, or once per turn."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from puna.chat.conversation import Conversation
from puna.chat.go.functions import FUNCTION_NAMES
from puna.chat.go.interpreter import Interpreter
from puna.chat.go.records import build_message_record, build_tool_records
from puna.chat.go.syntax import Block, Lookup, Node, Pipeline, parse_template
from puna.chat.render_budget import RenderBudget, validate_source_length
from puna.errors import RequestError
from puna.protocol import Json, Message

_LEADING_THINKING = re.compile(r"\A\s*<think>.*?</think>\s*", re.DOTALL)
_RESPONSE = Pipeline(1, ((Lookup(".", ("Response",)),),))


class GoTemplate:
    def __init__(self, source: str) -> None:
        validate_source_length(source)
        self.source = source
        self._tree = parse_template(source, FUNCTION_NAMES)
        self._turn_nodes = self._tree.body if self.uses_variable("response") else (*self._tree.body, _RESPONSE)
        self._last_turn_nodes, _ = _truncate_at_response(self._turn_nodes)

    def uses_variable(self, name: str) -> bool:
        return name in self._tree.field_names

    def render(self, conversation: Conversation) -> str:
        try:
            return self._render_conversation(conversation)
        except UnicodeEncodeError as error:
            raise RequestError("The text contains an unpaired surrogate. Send valid Unicode.") from error

    def _render_conversation(self, conversation: Conversation) -> str:
        think = conversation.think
        messages = conversation.messages
        common_variables = {
            "Think": bool(think),
            "ThinkLevel": "medium" if think is True else think or "",
            "IsThinkSet": think is not None,
            "Response": "",
        }
        budget = RenderBudget((messages, conversation.tools, conversation.suffix))
        interpreter = Interpreter(self._tree.definitions, budget, conversation.now.date())
        if "</think>" in self.source:
            messages = _strip_previous_thinking(messages)
        if conversation.suffix:
            infill_variables = {"Prompt": messages[0].content, "Suffix": conversation.suffix}
            interpreter.run(self._tree.body, common_variables | infill_variables)
        elif self.uses_variable("messages"):
            chat_variables = {
                "System": "\n\n".join(message.content for message in messages if message.role == "system"),
                "Messages": [build_message_record(message) for message in _merge_consecutive_messages(messages)],
                "Tools": build_tool_records(conversation.tools),
            }
            interpreter.run(self._tree.body, common_variables | chat_variables)
        else:
            *previous_turns, last_turn = _iterate_turns(messages)
            for turn in previous_turns:
                interpreter.run(self._turn_nodes, common_variables | turn)
            nodes = self._turn_nodes if conversation.is_complete else self._last_turn_nodes
            interpreter.run(nodes, common_variables | last_turn)
        return interpreter.get_output()


def _strip_previous_thinking(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Remove the `<think>` section from assistant messages before the last user message, as in the training data."""
    last_user_index = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    return tuple(
        replace(message, content=_LEADING_THINKING.sub("", message.content))
        if index < last_user_index and message.role == "assistant"
        else message
        for index, message in enumerate(messages)
    )


def _merge_consecutive_messages(messages: Sequence[Message]) -> Iterator[Message]:
    for role, consecutive in groupby(messages, lambda message: message.role):
        group = list(consecutive)
        if role == "tool" or len(group) == 1:
            yield from group
        else:
            yield Message(
                role,
                "\n\n".join(message.content for message in group),
                "\n\n".join(message.thinking for message in group if message.thinking),
                tuple(call for message in group for call in message.tool_calls),
            )


def _iterate_turns(messages: Sequence[Message]) -> Iterator[Json]:
    fields = {"system": "System", "user": "Prompt", "assistant": "Response"}
    turn = dict.fromkeys(fields.values(), "")
    visible_messages = [
        message for message in messages if message.role in fields and (message.content or not message.tool_calls)
    ]
    for message in _merge_consecutive_messages(visible_messages):
        if message.role != "assistant" and (turn["Response"] or turn["Prompt"]):
            yield turn
            turn = dict.fromkeys(turn, "")
        turn[fields[message.role]] = message.content
    yield turn


def _truncate_at_response(nodes: Sequence[Node]) -> tuple[tuple[Node, ...], bool]:
    """Return `nodes` up to the first that prints `.Response`, where generation starts, and whether there is one."""
    for index, node in enumerate(nodes):
        if isinstance(node, Pipeline) and _reads_response(node):
            return (*nodes[:index], node), True
        if isinstance(node, Block):
            body, in_body = _truncate_at_response(node.body)
            else_body, in_else_body = _truncate_at_response(node.else_body)
            if in_body or in_else_body:
                return (*nodes[:index], dataclasses.replace(node, body=body, else_body=else_body)), True
    return tuple(nodes), False


def _reads_response(pipeline: Pipeline) -> bool:
    return any(
        "Response" in operand.fields or (isinstance(operand.subject, Pipeline) and _reads_response(operand.subject))
        for command in pipeline.commands
        for operand in command
        if isinstance(operand, Lookup)
    )
