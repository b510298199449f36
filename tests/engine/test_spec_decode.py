"""The n-gram matcher and the step latency model."""

import random

import pytest

from puna.engine.latency_model import StepLatencyModel
from puna.engine.spec_decode.ngram import NgramMatcher


def test_a_copy_resumes_right_after_an_edit_even_if_its_next_token_is_common():
    source = [*range(100, 120), 50, 7, *range(120, 140), 7, 99]
    matcher = NgramMatcher(source)
    for token in [*range(100, 120), 60, 61, 7]:
        matcher.append_token(token)
    assert matcher.propose_tokens(5) == [120, 121, 122, 123, 124] and matcher.estimate_acceptance(1, 0.5)


def test_a_periodic_match_is_drafted_past_the_end_of_the_text():
    assert NgramMatcher([9, 1, 2, 1, 2]).propose_tokens(5) == [1, 2, 1, 2, 1]


@pytest.mark.parametrize("true_latency", [lambda n: max(1, n / 4), lambda n: 1 + n / 100, lambda n: 0.4 + 0.6 * n])
def test_latency_model_converges_despite_warmup_and_outliers(true_latency):
    latency_model = StepLatencyModel()
    rng = random.Random(0)
    latency_model.record_step(40, 500)
    latency_model.record_step(1, 200)
    for token_count in rng.choices([1, 1, 1, 2, 3, 4, 8, 12, 16], k=1000):
        latency_model.record_step(token_count, true_latency(token_count) * (10 if rng.random() < 0.03 else 1))
    assert [latency_model.estimate_seconds(token_count) for token_count in (1, 4, 16)] == pytest.approx(
        [true_latency(1), true_latency(4), true_latency(16)], rel=0.1
    )
