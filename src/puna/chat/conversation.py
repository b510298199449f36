"""The input of a chat template, and the interface that every kind of template implements."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Protocol

from puna.errors import RequestError
from puna.protocol import Json, Message, ToolCall

# Stands for an image in a message's content, which a Jinja template then gets as a list of parts.
IMAGE_PART_MARKER = f"IMAGEPART{secrets.token_hex(16)}"


class TemplateError(RequestError):
    """A template is malformed, rejects a conversation, or exceeds its render budget."""


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Json, ...] = ()
    think: bool | str | None = None
    suffix: str = ""  # requests fill-in-the-middle, with the only message as the prefix
    is_complete: bool = False  # render the messages as history, with no generation prompt
    now: datetime = field(default_factory=datetime.now)
    variables: Json = field(default_factory=dict)  # the caller's `chat_template_kwargs`

    @property
    def continues_final_message(self) -> bool:
        """Whether the output continues the final assistant message (assistant prefill)."""
        if self.is_complete or not self.messages:
            return False
        return self.messages[-1].role == "assistant" and not self.messages[-1].tool_calls

    def map_text(self, transform: Callable[[str], str]) -> Conversation:
        """Return a copy with `transform` applied to every string that the client supplied."""

        def transform_value(value: Any) -> Any:
            if isinstance(value, str):
                return transform(value)
            if isinstance(value, dict):
                return {transform_value(key): transform_value(item) for key, item in value.items()}
            return [transform_value(item) for item in value] if isinstance(value, list | tuple) else value

        def transform_message(message: Message) -> Message:
            calls = (
                ToolCall(transform(call.name), transform_value(call.arguments), transform(call.id))
                for call in message.tool_calls
            )
            return Message(
                transform(message.role),
                transform(message.content),
                transform(message.thinking),
                tuple(calls),
                transform(message.tool_name),
                transform(message.tool_call_id),
            )

        variables = {name: transform_value(value) for name, value in self.variables.items()}
        return replace(
            self,
            messages=tuple(map(transform_message, self.messages)),
            tools=tuple(transform_value(self.tools)),
            think=transform_value(self.think),
            suffix=transform(self.suffix),
            variables=variables,
        )


class Template(Protocol):
    @property
    def source(self) -> str:
        """The template text, which format detection searches for thinking and tool-call markers."""

    def uses_variable(self, name: str) -> bool:
        """Return whether the template reads the variable `name`: `tools`, `documents` or `suffix`."""

    def render(self, conversation: Conversation) -> str: ...
