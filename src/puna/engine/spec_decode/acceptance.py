"""Predicts whether the target model will accept a draft token, from the draft model's confidence in it."""

from bisect import bisect_right

import numpy as np

from puna.engine.prefix_cache import count_common_prefix
from puna.sampling.noise import compute_exponential_noise
from puna.sampling.params import SampledToken, SamplingParams

CONFIDENCE_LOGPROB_COUNT = 8  # the `top_logprobs` that `compute_confidence` needs
_PRIOR_MEAN_RATE = 0.7
_MEAN_LEARNING_RATE = 0.04
# For each step without a draft, the mean rate moves toward the prior, so that drafting is eventually retried.
_IDLE_RECOVERY_RATE = 0.002
# Confidences are grouped into buckets, each with a running mean. The prior counts as `_PRIOR_WEIGHT` samples.
_BUCKET_BOUNDS = (0.3, 0.45, 0.6, 0.75, 0.9)
_PRIOR_BUCKET_RATES = (0.3, 0.42, 0.55, 0.68, 0.8, 0.94)
_PRIOR_WEIGHT = 12
_MAX_SAMPLE_WEIGHT = 50


def compute_confidence(sampled: SampledToken, sampling: SamplingParams, position: int) -> float:
    """Return the softmax probability of `sampled` among its top logprobs, after adding the sampler's Gumbel noise.

    The target model adds the same noise, so it is likely to accept a token that leads by a wide margin.
    """
    logprobs = {sampled.token: sampled.logprob} | dict(sampled.top_logprobs)
    scores = np.fromiter(logprobs.values(), np.float64)
    if sampling.temperature > 0:
        noise = compute_exponential_noise(sampling.seed, position, np.fromiter(logprobs, np.int64))
        scores -= min(sampling.temperature, 1e3) * np.log(noise)
    weights = np.exp(scores - scores.max())
    return float(weights[0] / weights.sum())


class AcceptanceModel:
    """Learns one request's acceptance rates, by comparing each draft with the tokens that the request then gets."""

    def __init__(self) -> None:
        self.mean_rate = _PRIOR_MEAN_RATE
        self._rates = list(_PRIOR_BUCKET_RATES)
        self._weights = [_PRIOR_WEIGHT] * len(_PRIOR_BUCKET_RATES)
        self._draft_start = 0
        self._draft: list[int] = []
        self._buckets: list[int] = []

    def add_draft_token(self, token: int, position: int, confidence: float) -> float:
        """Record `token`, and return the probability that it is accepted if the draft before it is."""
        if not self._draft:
            self._draft_start = position
        self._draft.append(token)
        self._buckets.append(bisect_right(_BUCKET_BOUNDS, confidence))
        return self._rates[self._buckets[-1]]

    def score_draft(self, tokens: list[int]) -> None:
        """Update the rates from the recorded draft and the request's `tokens`, and clear the draft."""
        if not self._draft:
            self.mean_rate += _IDLE_RECOVERY_RATE * (_PRIOR_MEAN_RATE - self.mean_rate)
            return
        actual = tokens[self._draft_start :]
        accepted_count = count_common_prefix(self._draft, actual, len(actual))
        for index, bucket in enumerate(self._buckets[: min(accepted_count + 1, len(actual))]):
            is_accepted = index < accepted_count
            self._weights[bucket] = min(self._weights[bucket] + 1, _MAX_SAMPLE_WEIGHT)
            self._rates[bucket] += (is_accepted - self._rates[bucket]) / self._weights[bucket]
            self.mean_rate += _MEAN_LEARNING_RATE * (is_accepted - self.mean_rate)
        self._draft.clear()
        self._buckets.clear()
