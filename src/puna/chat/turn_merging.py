"""Merges messages for templates that expect one system message, or strictly alternating roles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from puna.chat.conversation import Conversation, Template, TemplateError
from puna.protocol import Message

_PROBE_ROLES = ("system", "system", "user", "system", "assistant", "system", "user")
_PROBE_MESSAGES = tuple(Message(role, f"qqmessage{index}") for index, role in enumerate(_PROBE_ROLES))


@dataclass(frozen=True)
class SystemMessageSupport:
    """How a template renders a chat that has several system messages, as coding agents send."""

    renders_any: bool
    renders_all: bool
    preserves_order: bool

    @classmethod
    def from_template(cls, template: Template) -> SystemMessageSupport:
        try:
            text = template.render(Conversation(_PROBE_MESSAGES))
        except TemplateError:
            text = ""
        offsets = [text.find(message.content) for message in _PROBE_MESSAGES]
        is_rendered = [message.content in text for message in _PROBE_MESSAGES if message.role == "system"]
        return cls(any(is_rendered), all(is_rendered), offsets == sorted(offsets))

    def rewrite_conversation(self, conversation: Conversation) -> Conversation:
        """Merge the system messages if the template would drop some.

        In a chat with tools, also merge those that it would move to the start, which invalidates the cached prefix.
        """
        drops_some = self.renders_any and not self.renders_all
        moves_some = self.renders_all and not self.preserves_order
        if drops_some or (moves_some and conversation.tools):
            return replace(conversation, messages=tuple(merge_system_messages(conversation.messages)))
        return conversation


def merge_system_messages(messages: Sequence[Message]) -> list[Message]:
    """Join the leading system messages. Merge each later one into the adjacent user or tool message, in position."""
    merged: list[Message] = []
    follows_system = False
    for message in messages:
        is_system = message.role == "system"
        previous_role = merged[-1].role if merged else None
        if is_system and previous_role in ("system", "user", "tool"):
            merged[-1] = _append_content(merged[-1], message)
        elif is_system and merged:
            merged.append(msgspec.structs.replace(message, role="user"))
        elif follows_system and message.role == previous_role == "user":
            merged[-1] = _append_content(merged[-1], message)
        else:
            merged.append(message)
        follows_system = is_system
    return merged


def merge_user_messages(messages: Sequence[Message]) -> list[Message]:
    """Merge each user message into a user or tool message that precedes it, so that the roles alternate."""
    merged: list[Message] = []
    for message in messages:
        if message.role == "user" and merged and merged[-1].role in ("user", "tool"):
            merged[-1] = _append_content(merged[-1], message)
        else:
            merged.append(message)
    return merged


def _append_content(message: Message, other: Message) -> Message:
    return msgspec.structs.replace(message, content=f"{message.content}\n\n{other.content}")
