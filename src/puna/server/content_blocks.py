"""Groups a stream of deltas into thinking, text and tool-call blocks, for /v1/messages and /v1/responses."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from puna.protocol import Done, TokenLogprob, ToolCall
from puna.server.events import EventStream
from puna.server.keep_alive import KEEP_ALIVE
from puna.server.schemas.fields import to_json_text


@dataclass
class ContentBlock:
    index: int
    kind: Literal["thinking", "text", "call"]
    tool_call: ToolCall = field(default_factory=lambda: ToolCall("", {}))
    deltas: list[str] = field(default_factory=list)  # for a tool call: one delta, with its arguments as JSON
    logprobs: list[TokenLogprob] = field(default_factory=list)
    last_delta_logprob_count: int = 0

    @property
    def text(self) -> str:
        return "".join(self.deltas)


class ContentBlockStream:
    """Yields `start`, `delta` and `stop` events for each block, and None for each keep-alive.

    `done` is set once the stream is exhausted.
    """

    done: Done

    def __init__(self, events: EventStream) -> None:
        self._events = events
        self.blocks: list[ContentBlock] = []

    async def __aiter__(self) -> AsyncIterator[tuple[Literal["start", "delta", "stop"], ContentBlock] | None]:
        logprobs: list[TokenLogprob] = []
        async for event in self._events:
            if isinstance(event, Done):
                self.done = event
                continue
            if event == KEEP_ALIVE:
                yield None
            logprobs += event.logprobs
            candidates = [(ContentBlock(0, "thinking"), event.thinking), (ContentBlock(0, "text"), event.content)]
            for tool_call in event.tool_calls:
                candidates.append((ContentBlock(0, "call", tool_call), to_json_text(tool_call.arguments)))
            for candidate, delta_text in candidates:
                if not delta_text:
                    continue
                if not self.blocks or candidate.kind == "call" or candidate.kind != self.blocks[-1].kind:
                    if self.blocks:
                        yield "stop", self.blocks[-1]
                    candidate.index = len(self.blocks)
                    self.blocks.append(candidate)
                    yield "start", candidate
                block = self.blocks[-1]
                block.deltas.append(delta_text)
                block.logprobs += logprobs
                block.last_delta_logprob_count = len(logprobs)
                logprobs = []
                yield "delta", block
        if self.blocks:
            self.blocks[-1].logprobs += logprobs
            yield "stop", self.blocks[-1]

    async def drain(self) -> None:
        async for _ in self:
            pass
