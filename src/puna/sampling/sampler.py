"""Token sampling in llama.cpp's order: top-k, typical-p, top-p, min-p, temperature. It takes any settings."""

import math

import numpy as np
from numpy.typing import NDArray

from puna.sampling.kernels import MAX_CANDIDATES, LogitsRow, LogitsScanner
from puna.sampling.noise import draw_index
from puna.sampling.params import SampledToken, SamplingParams, TokenMask

TokenIds = NDArray[np.int64]
Float64Array = NDArray[np.float64]

_MAX_SORT_SIZE = 1024  # above this many tokens, a histogram replaces the full sort
_HISTOGRAM_BINS = 4096


class Sampler:
    """Samples one token from one row of logits. It reuses scratch arrays, so it is not thread-safe."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._scanner = LogitsScanner(vocab_size)

    def compute_logprobs(self, row: LogitsRow, token: int, top_count: int) -> SampledToken:
        """Return `token` with its logprob and the `top_count` highest logprobs, from the raw logits in `row`."""
        ids, values = self._scanner.find_top_k(row, None, max(top_count, 1))
        max_logit = float(values.max())
        log_normalizer = max_logit + math.log(self._scanner.compute_total_mass(row, None, max_logit))
        logprobs = (values - log_normalizer).tolist()
        top_logprobs = sorted(zip(ids.tolist(), logprobs, strict=True), key=lambda pair: -pair[1])
        return SampledToken(token, row.item(token) - log_normalizer, tuple(top_logprobs[:top_count]))

    def draw_token(self, row: LogitsRow, mask: TokenMask | None, params: SamplingParams, position: int) -> int:
        """Apply the truncation samplers and the temperature, and draw a token.

        Return -1 if a logit is not finite or `mask` allows no token.
        """
        top_k = params.top_k if params.top_k > 0 else self._vocab_size
        if params.temperature <= 0:
            top_k = 1
        # Without top-k, top-p and min-p nearly always keep fewer than MAX_CANDIDATES tokens.
        try_candidates_first = MAX_CANDIDATES < self._vocab_size <= top_k and params.typical_p >= 1
        ids, values = self._scanner.find_top_k(row, mask, MAX_CANDIDATES if try_candidates_first else top_k)
        if len(ids) <= 1:
            return ids.item() if len(ids) else -1
        inverse_temperature = params.inverse_temperature
        log_min_p = params.log_min_p
        total_mass = None
        is_sorted = try_candidates_first or top_k <= MAX_CANDIDATES
        if try_candidates_first and len(ids) == MAX_CANDIDATES:
            if params.top_p >= 1 and params.min_p <= 0:
                return self._scanner.draw_token(row, mask, values.item(0), inverse_temperature, params.seed, position)
            total_mass = self._scanner.compute_total_mass(row, mask, values.item(0)) if params.top_p < 1 else math.inf
            if values[-1] - values[0] >= log_min_p and np.exp(values - values[0]).sum() < params.top_p * total_mass:
                # Neither threshold is reached within the candidates, so the whole vocabulary is needed.
                ids, values = self._scanner.find_top_k(row, mask, top_k)
                total_mass = None
                is_sorted = False
        ids, shifted_logits = _apply_typical_and_top_p(ids, values, params, is_sorted, total_mass)
        if params.min_p > 0:
            kept = shifted_logits >= log_min_p
            ids = ids[kept]
            shifted_logits = shifted_logits[kept]
        return ids.item(draw_index(params.seed, position, ids, np.exp(shifted_logits * inverse_temperature)))


def _apply_typical_and_top_p(
    ids: TokenIds, values: Float64Array, params: SamplingParams, is_sorted: bool, total_mass: float | None
) -> tuple[TokenIds, Float64Array]:
    """Return the token ids that typical-p and top-p keep, and their logits minus the maximum.

    `total_mass` is the softmax denominator of the whole vocabulary, if `ids` holds only the top candidates.
    """
    shifted_logits = values - (values[0] if is_sorted else values.max())
    if params.typical_p < 1:
        weights = np.exp(shifted_logits)
        deviation = np.abs(shifted_logits - (weights * shifted_logits).sum() / weights.sum())
        kept = np.sort(_select_by_cumulative_mass(deviation, weights, params.typical_p))
        ids = ids[kept]
        shifted_logits = shifted_logits[kept] - shifted_logits[kept].max()
    if params.top_p >= 1:
        return ids, shifted_logits
    if is_sorted:
        cumulative = np.exp(shifted_logits).cumsum()
        end = cumulative.searchsorted(params.top_p * (total_mass or cumulative.item(-1))) + 1
        return ids[:end], shifted_logits[:end]
    kept = _select_by_cumulative_mass(-shifted_logits, np.exp(shifted_logits), params.top_p)
    return ids[kept], shifted_logits[kept]


def _select_by_cumulative_mass(sort_keys: Float64Array, weights: Float64Array, fraction: float) -> NDArray[np.intp]:
    """Return the fewest indices, in order of `sort_keys`, whose `weights` reach `fraction` of the total.

    At least one index is returned.
    """
    required_mass = fraction * weights.sum()
    included = np.arange(0)
    boundary_indices = np.arange(len(sort_keys))
    if len(sort_keys) > _MAX_SORT_SIZE:
        # A histogram finds the bin in which `required_mass` is reached, and only that bin is sorted.
        bins = np.minimum((sort_keys - sort_keys.min()) * (_HISTOGRAM_BINS / 32), _HISTOGRAM_BINS).astype(np.intp)
        cumulative = np.bincount(bins, weights).cumsum()
        boundary_bin = int(cumulative.searchsorted(min(required_mass, cumulative[-1])))
        included = np.flatnonzero(bins < boundary_bin)
        boundary_indices = np.flatnonzero(bins == boundary_bin)
        required_mass -= cumulative[boundary_bin - 1] if boundary_bin else 0
    order = boundary_indices[sort_keys[boundary_indices].argsort(kind="stable")]
    return np.concatenate((included, order[: weights[order].cumsum().searchsorted(required_mass) + 1]))
