"""The result of a generation call."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import msgspec

from puna.errors import InferenceError, RequestError
from puna.protocol import Delta, Done, Event, Json, Message, TokenLogprob, ToolCall, merge_deltas


@runtime_checkable
class PydanticClass(Protocol):
    """The class methods of `pydantic.BaseModel` that puna calls. Pydantic is not a dependency."""

    def model_json_schema(self) -> Json: ...

    def model_validate_json(self, json_data: str, /) -> Any: ...


class Reply(msgspec.Struct, frozen=True):
    """A complete reply. `done` holds the finish reason, token counts and durations."""

    content: str
    thinking: str
    tool_calls: tuple[ToolCall, ...]
    logprobs: tuple[TokenLogprob, ...]
    done: Done
    prompt_logprobs: tuple[TokenLogprob, ...] = ()
    format_class: PydanticClass | None = None

    @property
    def message(self) -> Message:
        """The assistant message to append to the next turn's `messages`."""
        return Message("assistant", self.content, self.thinking, self.tool_calls)

    @property
    def parsed(self) -> Any:
        """`content` as an instance of the Pydantic class that was given as `format`."""
        if self.format_class is None:
            raise RequestError("`parsed` needs a Pydantic class as `format`. Give one, or read `content`.")
        if self.done.reason == "length":
            raise InferenceError(
                f"The reply was truncated after {self.done.reply_tokens} tokens, so its JSON is incomplete. "
                "Raise `max_tokens`, or bound the lengths of the class's fields."
            )
        try:
            return self.format_class.model_validate_json(self.content)
        except ValueError as error:
            raise InferenceError(f"The reply does not pass the validators of `format`: {error}") from error

    def __str__(self) -> str:
        return self.content


def collect_reply(events: Sequence[Event], reply_format: object) -> Reply:
    *leading_events, done = events
    assert isinstance(done, Done)
    delta = merge_deltas([event for event in leading_events if isinstance(event, Delta)])
    format_class = reply_format if isinstance(reply_format, PydanticClass) else None
    return Reply(
        delta.content, delta.thinking, delta.tool_calls, delta.logprobs, done, delta.prompt_logprobs, format_class
    )
