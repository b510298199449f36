"""Per-request stop conditions: stop token ids, `min_tokens`, `ignore_eos` and the thinking budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from puna.chat.formats import OutputFormat
from puna.engine.inputs.processor import ModelProcessor
from puna.engine.inputs.prompt_builder import validate_token_ids
from puna.errors import RequestError, UnsupportedError
from puna.protocol import Request
from puna.sampling.params import TokenMask
from puna.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class StopRules:
    """`stop_token_ids`, `min_tokens` and `ignore_eos`. EOS is suppressed by masks, which every back end applies."""

    token_ids: frozenset[int] = frozenset()
    includes_stop_token: bool = False
    min_tokens: int = 0
    early_mask: TokenMask | None = None  # applies to the first `min_tokens` tokens
    late_mask: TokenMask | None = None  # applies to the rest

    def get_mask(self, output_index: int) -> TokenMask | None:
        return self.early_mask if output_index < self.min_tokens else self.late_mask


def build_stop_rules(
    request: Request, processor: ModelProcessor, end_ids: frozenset[int], max_tokens: int, *, is_constrained: bool
) -> StopRules:
    tokenizer = processor.tokenizer
    token_ids = frozenset(validate_token_ids(request.stop_token_ids, tokenizer, "stop_token_ids"))
    if not 0 <= request.min_tokens <= max_tokens:
        raise RequestError(f"`min_tokens` is {request.min_tokens}. Give a number from 0 to the limit, {max_tokens}.")
    if is_constrained and (request.min_tokens or request.ignore_eos):
        raise UnsupportedError(
            f"`{'ignore_eos' if request.ignore_eos else 'min_tokens'}` is not supported with a constraint or tools, "
            "whose grammar decides where the reply ends. Send the request without it."
        )
    if request.min_tokens and len(tokenizer.unused_ids | end_ids | token_ids) >= len(tokenizer):
        raise RequestError("`stop_token_ids` leaves no token with which to reach `min_tokens`. Give fewer ids.")
    return StopRules(
        token_ids,
        request.include_stop_str_in_output,
        request.min_tokens,
        processor.build_mask(end_ids | token_ids) if request.min_tokens else None,
        processor.build_mask(end_ids - token_ids) if request.ignore_eos else None,
    )


class ThinkingBudget:
    """Counts the tokens of the thinking section, and forces the closing tag once `max_tokens` is reached."""

    def __init__(self, max_tokens: int | None, output_format: OutputFormat, tokenizer: Tokenizer) -> None:
        assert output_format.thinking is not None
        self._opener = output_format.thinking.opener.encode()
        self._closer = output_format.thinking.closer.encode()
        self._remaining_count = math.inf if max_tokens is None else max_tokens
        self._token_count = 0
        self._token_to_bytes = tokenizer.token_bytes
        self._closer_ids = tokenizer.encode(output_format.thinking.closer, special=True)
        self._is_open = output_format.starts_in_thinking
        self._is_closed = False
        self._text = b""  # before the section: the whole output. Inside it: enough to match the closing tag

    @property
    def reasoning_token_count(self) -> int:
        """The length of the thinking section so far, with its tags."""
        return self._token_count if self._is_open else 0

    def accept_token(self, token: int) -> None:
        if self._is_closed:
            return
        self._token_count += 1
        self._text += self._token_to_bytes(token)
        if self._is_open:
            self._remaining_count -= 1
            self._is_closed = self._closer in self._text
            self._text = self._text[-len(self._closer) :]
        else:
            self._is_open = self._text.lstrip().startswith(self._opener)
            self._is_closed = not self._is_open and not self._opener.startswith(self._text.lstrip())

    def get_forced_tokens(self) -> Sequence[int]:
        if self._is_closed or not self._is_open or self._remaining_count > 0:
            return ()
        # A closing tag of several tokens that the model has begun is left for it to complete.
        if any(self._text.endswith(self._closer[:length]) for length in range(1, len(self._closer))):
            return ()
        return self._closer_ids


def build_thinking_budget(request: Request, output_format: OutputFormat, tokenizer: Tokenizer) -> ThinkingBudget | None:
    """Return None if the output cannot have a thinking section. An unset or negative budget is unlimited."""
    if output_format.thinking is None:
        return None
    max_tokens = request.thinking_token_budget
    return ThinkingBudget(None if max_tokens is None or max_tokens < 0 else max_tokens, output_format, tokenizer)
