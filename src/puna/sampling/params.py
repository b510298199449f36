"""The inputs and the result of sampling one token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

TokenMask = NDArray[np.int32]  # one bit per token, least significant first; a set bit allows the token


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """The random draw depends only on `seed` and the token's position, not on batching or speculative decoding."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repeat_last_n: int = 64
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    # If set, presence and frequency penalties count `history[reply_start:]` and not the last `repeat_last_n` tokens.
    reply_start: int | None = None
    shifted_reply_tokens: Sequence[int] = ()  # reply tokens that a context shift removed from the history

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.repeat_penalty != 1 or self.presence_penalty or self.frequency_penalty or self.logit_bias)

    @property
    def inverse_temperature(self) -> float:
        return 1 / min(max(self.temperature, 1e-30), 1e30)

    @property
    def log_min_p(self) -> float:
        return math.log(min(self.min_p, 1)) if self.min_p > 0 else -math.inf

    def get_recent_tokens(self, history: Sequence[int], length: int) -> Sequence[int]:
        """Return the tokens of `history[:length]` that the repeat penalty applies to."""
        return history[0 if self.repeat_last_n < 0 else max(0, length - self.repeat_last_n) : length]

    def get_counted_tokens(self, history: Sequence[int], length: int) -> Sequence[int]:
        """Return the tokens that the presence and frequency penalties count after `history[:length]`."""
        if self.reply_start is None:
            return self.get_recent_tokens(history, length)
        return [*self.shifted_reply_tokens, *history[self.reply_start : length]]


class SampledToken(Struct, frozen=True):
    token: int
    logprob: float = 0.0  # from the raw logits; computed only if `SamplingParams.top_logprobs` is set
    top_logprobs: tuple[tuple[int, float], ...] = ()
