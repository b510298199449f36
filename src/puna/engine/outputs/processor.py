"""Converts a request's output tokens to `Delta`s: text, thinking, tool calls and logprobs."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from puna.chat import OutputParser
from puna.engine.outputs.detokenizer import IncrementalDetokenizer
from puna.protocol import Delta, TokenLogprob
from puna.sampling.params import SampledToken


def build_token_logprob(sampled: SampledToken, token_to_bytes: Callable[[int], bytes]) -> TokenLogprob:
    top = tuple(TokenLogprob(token, token_to_bytes(token), logprob) for token, logprob in sampled.top_logprobs)
    return TokenLogprob(sampled.token, token_to_bytes(sampled.token), sampled.logprob, top)


class OutputProcessor:
    """Detokenizes and parses one request's output. Without a `parser`, all text is content."""

    def __init__(
        self,
        token_to_bytes: Callable[[int], bytes],
        stops: Iterable[str],
        parser: OutputParser | None = None,
        *,
        included_stops: Iterable[str] = (),
        skipped_ids: frozenset[int] = frozenset(),
    ) -> None:
        """The text of `skipped_ids` is removed last, since stop strings and the parser match on it."""
        self._token_to_bytes = token_to_bytes
        self._parser = parser
        self._detokenizer = IncrementalDetokenizer(stops, included_stops)
        self._skipped_ids = skipped_ids
        self._skipped_texts: set[str] = set()
        self._text = ""
        self._logprobs: list[TokenLogprob] = []

    @property
    def matched_stop(self) -> str | None:
        return self._detokenizer.matched_stop

    def add_token(self, token: int, sampled: SampledToken | None, *, may_stop: bool = True) -> bool:
        """Return whether `token` completes a stop string. Pass `sampled` to report its logprobs."""
        data = self._token_to_bytes(token)
        self._text += self._detokenizer.feed_bytes(data, may_stop=may_stop)
        if token in self._skipped_ids:
            self._skipped_texts.add(data.decode(errors="replace"))
        if sampled is not None:
            self.add_logprobs(sampled)
        return self.matched_stop is not None

    def add_logprobs(self, sampled: SampledToken) -> None:
        self._logprobs.append(build_token_logprob(sampled, self._token_to_bytes))

    def pop_delta(self) -> Delta | None:
        """Return the output that has become final since the last call, if any."""
        text = self._text
        self._text = ""
        return self._finalize_delta(Delta(text) if self._parser is None else self._parser.feed(text))

    def finish(self, *, is_truncated: bool) -> Delta | None:
        """Flush all buffered output. `is_truncated` is true if a length limit ended the request."""
        text = self._text + self._detokenizer.finish(is_truncated=is_truncated)
        return self._finalize_delta(Delta(text) if self._parser is None else self._parser.finish(text))

    def _finalize_delta(self, delta: Delta) -> Delta | None:
        for text in self._skipped_texts:
            delta = replace(delta, content=delta.content.replace(text, ""), thinking=delta.thinking.replace(text, ""))
        if self._logprobs:
            delta = replace(delta, logprobs=tuple(self._logprobs))
            self._logprobs.clear()
            return delta
        return delta if delta.content or delta.thinking or delta.tool_calls else None
