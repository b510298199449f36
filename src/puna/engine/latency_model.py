"""An online model of step latency against batch size, which sizes prefill chunks and speculative drafts."""

# For steps of 1, 2, 4 ... 1024 tokens. The curve starts flat, because single-token decode is memory-bound.
_PRIOR_RELATIVE_LATENCIES = (1.0, 1.1, 1.3, 1.9, 3.2, 6.0, 11.0, 21.0, 42.0, 84.0, 168.0)
_LEARNING_RATE = 0.1
_MAX_DOUBLING_RATIO = 2.2
_DECAY_INTERVAL_STEPS = 128
_MAX_SLOWDOWN_RATIO = 1.3  # measured over estimated latency is clamped to this: other processes cause outliers


class StepLatencyModel:
    """Latency is the single-token latency, which tracks the machine's load, times a learned piecewise-linear curve."""

    def __init__(self) -> None:
        self._relative_latencies = list(_PRIOR_RELATIVE_LATENCIES)
        self._sample_weights = [0.0] * len(_PRIOR_RELATIVE_LATENCIES)
        self._single_token_seconds = 0.0
        self._single_token_step_count = 0

    def estimate_seconds(self, token_count: int) -> float:
        """Return the latency of a step of `token_count` tokens, or zero until a step has been recorded."""
        knot, fraction = self._locate_on_curve(token_count)
        low = self._relative_latencies[knot]
        high = self._relative_latencies[knot + 1]
        return self._single_token_seconds * (low + fraction * (high - low))

    def estimate_token_count(self, seconds: float) -> int:
        """Return how many tokens a prefill computes in `seconds`, or zero until a step has been recorded."""
        return int(128 * seconds / self.estimate_seconds(128)) if self._single_token_seconds else 0

    def record_step(self, token_count: int, seconds: float) -> None:
        if not self._single_token_step_count or seconds < self._single_token_seconds / 2:
            # The first steps include kernel compilation, so a much faster step resets the estimate.
            self._single_token_step_count = int(token_count == 1)
            self._single_token_seconds = 1.0  # makes `estimate_seconds` return the relative latency
            self._single_token_seconds = max(seconds, 1e-6) / self.estimate_seconds(token_count)
        elif token_count > 1:
            error_ratio = seconds / self.estimate_seconds(token_count)
            self._update_curve(token_count, min(max(error_ratio, 0.5), _MAX_SLOWDOWN_RATIO))
        else:
            clamped_seconds = min(seconds, _MAX_SLOWDOWN_RATIO * self._single_token_seconds)
            self._single_token_seconds += _LEARNING_RATE * (clamped_seconds - self._single_token_seconds)
            self._single_token_step_count += 1
            if not self._single_token_step_count % _DECAY_INTERVAL_STEPS:
                self._decay_toward_prior()

    def _decay_toward_prior(self) -> None:
        """Without this decay, an overestimated batch size would never be scheduled, and so never measured again."""
        pairs = zip(self._relative_latencies, _PRIOR_RELATIVE_LATENCIES, strict=True)
        self._relative_latencies = [latency - _LEARNING_RATE * max(latency - prior, 0) for latency, prior in pairs]

    def _update_curve(self, token_count: int, error_ratio: float) -> None:
        latencies = self._relative_latencies
        knot, fraction = self._locate_on_curve(token_count)
        self._single_token_seconds *= min(error_ratio, 1) ** (_LEARNING_RATE / 8)
        for index, weight in ((knot, 1 - fraction), (knot + 1, fraction)):
            self._sample_weights[index] += weight
            latencies[index] *= error_ratio ** (weight * max(_LEARNING_RATE, 1 / (1 + self._sample_weights[index])))
        # Keep the curve monotonic, with at most `_MAX_DOUBLING_RATIO` between knots, starting from the updated ones.
        for index in range(knot - 1, 0, -1):
            latencies[index] = min(
                max(latencies[index], latencies[index + 1] / _MAX_DOUBLING_RATIO), latencies[index + 1]
            )
        for index in range(1, len(latencies)):
            latencies[index] = min(
                max(latencies[index], latencies[index - 1]), _MAX_DOUBLING_RATIO * latencies[index - 1]
            )

    def _locate_on_curve(self, token_count: int) -> tuple[int, float]:
        """Return the last knot at or below `token_count`, and the fraction of the way to the next knot."""
        knot = min(token_count.bit_length(), len(self._relative_latencies) - 1) - 1
        return knot, token_count / (1 << knot) - 1
