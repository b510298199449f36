"""The text of a guidance program, with its role blocks rendered by the model's chat template."""

from guidance.models._base import State

from puna.chat import Prompt
from puna.errors import RequestError
from puna.guidance.sources import LogitsSource
from puna.protocol import Message
from puna.tokenizer import PromptSegment

_CONTENT_PLACEHOLDER = "PUNA5f0c1e7aSLOT"  # replaces a block's content, which is unknown when the block opens


class Transcript(State):  # type: ignore[misc]
    """Text in a role block never yields control tokens. Text outside the blocks is trusted, and may name them."""

    def __init__(self, source: LogitsSource) -> None:
        super().__init__()
        self.source = source
        self.active_role: str | None = None
        self._messages: tuple[Message, ...] = ()
        # Up to the open block's content, or to the end of the last block.
        self._rendered_segments: list[PromptSegment] = []
        self._open_segments: list[PromptSegment] = []
        self._role_suffix = ""

    def __str__(self) -> str:
        return "".join(segment.text for segment in self._rendered_segments + self._open_segments)

    def encode_tokens(self) -> list[int]:
        return self.source.chat.encode(Prompt(self._rendered_segments + self._open_segments))

    def append_text(self, text: str, trusted: bool) -> None:
        if self._open_segments and self._open_segments[-1].trusted == trusted:
            text = self._open_segments.pop().text + text
        self._open_segments.append(PromptSegment(text, trusted))

    def open_role(self, role: str) -> None:
        """Render all turns again, because a template may merge or rewrite earlier ones."""
        chat = self.source.chat
        if chat.template is None:
            raise RequestError("the model has no chat template, so it has no roles. Write the prompt as plain text.")
        if any(segment.text.strip() for segment in self._open_segments):
            raise RequestError("text outside the role blocks cannot be rendered in a chat. Move it into a block.")
        if not self._messages and role != "system" and self.source.system:
            self._messages = (Message("system", self.source.system),)
        turns = [] if role == "assistant" else [Message(role, _CONTENT_PLACEHOLDER)]
        if role == "system":  # some templates render a system message only within a user turn
            turns.append(Message("user", "?"))
        segments = list(chat.render([*self._messages, *turns], think=False).segments)
        if turns:
            self._rendered_segments, self._role_suffix = _split_at_placeholder(segments)
        else:
            self._rendered_segments = segments
            self._role_suffix = self._get_turn_end_text()
        self._open_segments = []
        self.active_role = role

    def close_role(self) -> None:
        assert self.active_role is not None
        self._messages += (Message(self.active_role, "".join(segment.text for segment in self._open_segments)),)
        end = self._get_turn_end_text()
        self._rendered_segments += [
            *self._open_segments,
            PromptSegment(end if self._role_suffix.startswith(end) else "", True),
        ]
        self._open_segments = []
        self.active_role = None

    def _get_turn_end_text(self) -> str:
        token = self.source.chat.turn_end_id
        return "" if token is None else self.source.chat.tokenizer.get_token_text(token)


def _split_at_placeholder(segments: list[PromptSegment]) -> tuple[list[PromptSegment], str]:
    """Return the segments before `_CONTENT_PLACEHOLDER`, and the text after it."""
    before, placeholder, after = "".join(segment.text for segment in segments).rpartition(_CONTENT_PLACEHOLDER)
    if not placeholder:
        raise RequestError("the model's chat template does not render this role. Use system, user or assistant.")
    kept = []
    remaining_length = len(before)
    for segment in segments:
        kept.append(segment._replace(text=segment.text[:remaining_length]))
        remaining_length -= len(kept[-1].text)
    return kept, after
