"""Reply-only penalties, `min_tokens` masks and the `out_of_memory` flag."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from puna.backends.common.batch_sampler import BatchSampler
from puna.backends.interface import ScheduledSequence
from puna.engine.outputs.stop_rules import StopRules
from puna.engine.prefix_cache import PrefixCache
from puna.engine.scheduler import GenerationScheduler
from puna.sampling.params import SampledToken, SamplingParams
from tests.support.fake_runner import END_TOKEN, FakeRunner, RequestRecorder, run_fake_step


def test_out_of_memory_is_reported_only_for_memory_limits():
    runner = FakeRunner()
    scheduler = GenerationScheduler(PrefixCache(runner, replace(runner.budget, can_allocate=lambda size: size <= 10)))
    prompt = list(range(10))
    cases = [
        (RequestRecorder(prompt, 500, SamplingParams()), True),
        (RequestRecorder(prompt, 500, SamplingParams(), context_length=20, is_context_memory_limit=True), True),
        (RequestRecorder(prompt, 500, SamplingParams(), context_length=20), False),
        (RequestRecorder(prompt, 10, SamplingParams(), context_length=20, is_context_memory_limit=True), False),
    ]
    for recorder, expected in cases:
        scheduler.add_request(recorder.request)
        while scheduler.has_unfinished_requests():
            run_fake_step(scheduler)

        assert (recorder.last_event.reason, recorder.last_event.out_of_memory) == ("length", expected)


@pytest.mark.parametrize("prompt_length", [2, 6, 18])
def test_penalties_count_the_whole_reply_across_context_shifts(prompt_length):
    request = RequestRecorder(
        [0] * prompt_length, 100, SamplingParams(reply_start=prompt_length), context_length=20, keep_token_count=4
    ).request
    output_tokens = [1 + index % (END_TOKEN - 1) for index in range(60)]

    for count, token in enumerate(output_tokens, 1):
        request.append_sampled_token(SampledToken(token))
        if len(request.tokens) >= request.context_length:
            request.shift_context()

        assert Counter(request.sampling.get_counted_tokens(request.tokens, len(request.tokens))) == Counter(
            output_tokens[:count]
        )


def test_each_draft_position_gets_its_own_min_tokens_mask():
    early_mask = np.zeros(1, np.int32)
    request = RequestRecorder(
        [0], 100, SamplingParams(), stop_rules=StopRules(min_tokens=3, early_mask=early_mask)
    ).request
    request.append_sampled_token(SampledToken(1))

    assert [mask is early_mask for mask in request.get_masks(4)] == [True, True, False, False]


@pytest.mark.parametrize(("history", "expected"), [([0, 7], 0), ([7, 0] + [7] * 500, 1)])
def test_the_sampler_penalizes_reply_tokens_at_any_distance(history, expected):
    logits = np.zeros((1, 64), np.float32)
    logits[0, :2] = 10, 9
    scheduled = ScheduledSequence(0, [0], 1, SamplingParams(presence_penalty=2, reply_start=1), history)

    assert BatchSampler(64).sample_batch(logits, [scheduled], [0])[0].sampled_tokens[0].token == expected
