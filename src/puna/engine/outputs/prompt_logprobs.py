"""Prompt logprobs. Each prefill chunk's logits are reduced at once, so they never exceed `max_output_rows` rows."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from puna.engine.outputs.processor import build_token_logprob
from puna.protocol import TokenLogprob
from puna.sampling.sampler import Sampler


class PromptScorer:
    """Collects one `TokenLogprob` for each of `tokens`. The first token has no context, so its logprob is 0."""

    def __init__(self, tokens: Sequence[int], top_count: int, token_to_bytes: Callable[[int], bytes]) -> None:
        self._tokens = tuple(tokens)
        self._top_count = top_count
        self._token_to_bytes = token_to_bytes
        self.logprobs = [TokenLogprob(tokens[0], token_to_bytes(tokens[0]), 0.0)]

    @property
    def pending_positions(self) -> range:
        """The positions whose logits are still needed. Those at position i give the logprob of token i + 1."""
        return range(len(self.logprobs) - 1, len(self._tokens) - 1)

    def score_rows(self, rows: NDArray[np.float32]) -> None:
        """Consume `rows`, the logits of the first `len(rows)` of `pending_positions`."""
        sampler = Sampler(rows.shape[1])
        for row in rows:
            token = self._tokens[len(self.logprobs)]
            scored_token = sampler.compute_logprobs(row, token, self._top_count)
            rank = 1 + int(np.count_nonzero(row > row[token]))
            self.logprobs.append(replace(build_token_logprob(scored_token, self._token_to_bytes), rank=rank))
