"""Renders probe chats, from which a template's output format is inferred."""

import re
from functools import cached_property
from os.path import commonprefix

from puna.chat.conversation import Conversation, Template, TemplateError
from puna.protocol import Json, Message, ToolCall

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")

# Probe strings: they occur in no template, and are unchanged by trimming, escaping and lowercasing.
QUESTION = "qqquestion"
ANSWER = "qqanswer"
FOLLOW_UP = "qqfollowup"
THINKING = "qqthought"
_ARGUMENTS = {"qqkey": "qqtext", "qqlist": [7, True], "qqnext": "qqmore"}
CALLS = (ToolCall("qqfirst", _ARGUMENTS, "qqcallid1"), ToolCall("qqsecond", _ARGUMENTS, "qqcallid2"))
TOOLS: tuple[Json, ...] = tuple(
    {
        "type": "function",
        "function": {
            "name": call.name,
            "description": "Does it.",
            "parameters": {
                "type": "object",
                "properties": {
                    key: {"type": "string" if isinstance(value, str) else "array", "description": "A value."}
                    for key, value in _ARGUMENTS.items()
                },
                "required": ["qqkey"],
            },
        },
    }
    for call in CALLS
)


class Prober:
    """Renders the messages that follow one user message. A chat that the template rejects renders as ""."""

    def __init__(self, template: Template, *, with_tools: bool = False) -> None:
        self._template = template
        self._tools = TOOLS if with_tools else ()

    def render_chat(self, *messages: Message, think: bool = True) -> str:
        """With no `messages`, the text ends in the generation prompt."""
        chat = (Message("user", QUESTION), *messages)
        try:
            return self._template.render(Conversation(chat, self._tools, think, is_complete=bool(messages)))
        except TemplateError:
            return ""

    def render_messages(self, *messages: Message, think: bool = True) -> str:
        """Return the text after the user message."""
        return self.render_chat(*messages, think=think).rpartition(QUESTION)[2]

    @cached_property
    def generation_prompt(self) -> str:
        return self.render_messages()

    def render_reply(self, message: Message) -> str:
        """Return the text of the assistant's `message`, without the header that the generation prompt also has."""
        text = self.render_messages(message)
        header = get_common_prefix(text, self.generation_prompt)
        reply = text.removeprefix(header)
        # The generation prompt may have an instruction before the role tag.
        tag = TAG.match(reply)
        is_role_tag = tag and self.generation_prompt.removeprefix(header).endswith(tag[0])
        return reply[tag.end() :] if tag and is_role_tag else reply

    @cached_property
    def final_turn_end(self) -> str:
        """The text after an answer that ends the chat."""
        _, found, rest = self.render_messages(Message("assistant", ANSWER)).rpartition(ANSWER)
        return rest.strip() if found else ""

    @cached_property
    def inner_turn_end(self) -> str:
        """The text between an answer and the next user message."""
        text = self.render_messages(Message("assistant", ANSWER), Message("user", FOLLOW_UP))
        _, found, rest = text.rpartition(ANSWER)
        return rest.partition(FOLLOW_UP)[0].strip() if found else ""


def get_common_prefix(first: str, second: str, brackets: str = "<>") -> str:
    """Return the common prefix of `first` and `second`, without a trailing partial tag."""
    prefix = commonprefix([first, second])  # noqa: RUF071
    tag_start = prefix.rfind(brackets[0])
    is_partial = tag_start > prefix.rfind(brackets[1]) and prefix not in (first, second)
    return prefix[:tag_start] if is_partial else prefix


def get_common_suffix(first: str, second: str) -> str:
    """Return the common suffix of `first` and `second`, without a leading partial tag."""
    return get_common_prefix(first[::-1], second[::-1], "><")[::-1]


def get_leading_whitespace(text: str) -> str:
    return text.removesuffix(text.lstrip())
