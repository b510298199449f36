"""Scheduling of prompt logprobs, on a FakeRunner whose logits depend on the whole prefix."""

import random

import numpy as np
import pytest

from puna.backends.interface import SequenceOutput
from puna.engine.outputs.prompt_logprobs import PromptScorer
from puna.protocol import Delta
from puna.sampling.params import SamplingParams
from tests.engine.test_scheduler import create_prompt, run_requests
from tests.support.fake_runner import (
    VOCABULARY_SIZE,
    FakeRunner,
    RequestRecorder,
    create_scheduler,
    generate_reference_text,
    token_to_bytes,
)


def compute_logits(tokens):
    return np.random.default_rng(tokens).standard_normal(VOCABULARY_SIZE, np.float32)


class LogitsRunner(FakeRunner):
    def _run_sequence(self, scheduled):
        output = super()._run_sequence(scheduled)
        if output.rows is None:
            return output
        tokens = self.sequences[scheduled.sequence_id]
        ends = range(len(tokens) - scheduled.output_count + 1, len(tokens) + 1)
        return SequenceOutput(rows=np.array([compute_logits(tokens[:end]) for end in ends]))


def create_scored_request(prompt, max_tokens):
    return RequestRecorder(prompt, max_tokens, SamplingParams(), prompt_scorer=PromptScorer(prompt, 1, token_to_bytes))


def assert_prompt_logprobs(recorder, prompt):
    logits = [compute_logits(prompt[:end]) for end in range(1, len(prompt))]
    expected = [row[token] - np.log(np.exp(row).sum()) for row, token in zip(logits, prompt[1:], strict=True)]
    entries = recorder.events[0].prompt_logprobs
    assert [entry.token for entry in entries] == prompt
    np.testing.assert_allclose([entry.logprob for entry in entries], [0, *expected], atol=1e-4)
    assert not any(isinstance(event, Delta) and event.prompt_logprobs for event in recorder.events[1:])


@pytest.mark.parametrize("seed", range(8))
def test_scores_are_exact_under_batching_drafts_and_shared_prefixes(seed):
    rng = random.Random(seed)
    runner = LogitsRunner(
        block_count=rng.choice([30, 2000]), max_output_rows=8, rollback_granularity=rng.choice([1, 12])
    )
    prompts = [create_prompt(rng.choice([1, 2, 9, 70, 130])) for _ in range(12)]
    max_token_counts = [rng.choice([0, 1, 60]) for _ in prompts]
    scored = list(map(create_scored_request, prompts, max_token_counts, strict=True))
    unscored = [RequestRecorder(prompt, 90, SamplingParams(), max_draft_tokens=8) for prompt in prompts[:3]]

    run_requests(create_scheduler(runner), *unscored, *scored)

    for recorder, prompt, max_tokens in zip(scored, prompts, max_token_counts, strict=True):
        assert_prompt_logprobs(recorder, prompt)
        assert recorder.text == generate_reference_text(prompt, max_tokens)
        assert recorder.last_event.reason == "length"
    assert [recorder.text for recorder in unscored] == [generate_reference_text(prompt, 90) for prompt in prompts[:3]]


def test_a_request_that_is_preempted_while_scoring_resumes():
    runner = LogitsRunner(block_count=50, max_output_rows=2)
    scheduler = create_scheduler(runner)
    prompt = create_prompt(250, seed=1)
    recorder = create_scored_request(prompt, 1)

    run_requests(scheduler, RequestRecorder(create_prompt(5), 300, SamplingParams()), recorder)

    assert scheduler.get_stats().preemptions
    assert_prompt_logprobs(recorder, prompt)


def test_each_prompt_token_is_computed_once():
    runner = LogitsRunner(max_output_rows=32)

    run_requests(create_scheduler(runner), create_scored_request(create_prompt(100), 1))

    assert runner.batches == [[32], [32], [32], [3], [1]]
