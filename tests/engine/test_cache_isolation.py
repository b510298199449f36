"""The prefix cache shares state only within a salt, and its observable effects reveal no token of a cached text."""

import random

import pytest

from puna.engine.prefix_cache import PrefixCache
from puna.engine.spec_decode.draft_model import DraftModelProposer
from puna.sampling.params import SamplingParams
from tests.support.fake_runner import (
    END_TOKEN,
    VOCABULARY_SIZE,
    FakeRunner,
    RequestRecorder,
    create_scheduler,
    generate_reference_text,
    run_fake_step,
)

SECRET = random.Random(0).choices(range(END_TOKEN), k=100)


def run_requests(scheduler, prompt, cache_salts=("",), max_tokens=1, **fields):
    recorders = [
        RequestRecorder(prompt, max_tokens, SamplingParams(), cache_salt=salt, **fields) for salt in cache_salts
    ]
    for recorder in recorders:
        scheduler.add_request(recorder.request)
    while scheduler.has_unfinished_requests():
        run_fake_step(scheduler)
    assert {recorder.text for recorder in recorders} == {generate_reference_text(prompt, max_tokens)}
    return recorders


def get_cached_count(scheduler, prompt, cache_salt=""):
    return run_requests(scheduler, prompt, [cache_salt])[0].last_event.cached_tokens


def count_computed_tokens(runner):
    return sum(map(sum, runner.batches))


def test_a_prefix_is_reused_only_with_the_same_salt():
    runner = FakeRunner()
    scheduler = create_scheduler(runner)

    assert [get_cached_count(scheduler, SECRET, salt) for salt in ("a", "b", "", "a", "b")] == [0, 0, 0, 99, 99]
    assert count_computed_tokens(runner) == 3 * 100 + 2


@pytest.mark.parametrize(("second_salt", "expected_waiting_count"), [("a", 1), ("b", 0)])
def test_a_prefill_waits_only_for_one_with_the_same_salt(second_salt, expected_waiting_count):
    scheduler = create_scheduler(FakeRunner())
    for salt in ("a", second_salt):
        scheduler.add_request(RequestRecorder(SECRET, 1, SamplingParams(), cache_salt=salt).request)

    run_fake_step(scheduler)

    assert scheduler.get_stats().waiting == expected_waiting_count


@pytest.mark.parametrize(("second_salt", "is_reused"), [("a", True), ("b", False)])
def test_the_draft_model_cache_is_salted(second_salt, is_reused):
    runner = FakeRunner()
    draft_runner = FakeRunner(max_num_batched_tokens=128)
    draft_model = DraftModelProposer(
        PrefixCache(draft_runner, draft_runner.budget), VOCABULARY_SIZE, 10_000, lambda: 0.0
    )
    scheduler = create_scheduler(runner, draft_model=draft_model)
    run_requests(scheduler, SECRET, ["a"], max_tokens=40, max_draft_tokens=8)
    draft_runner.batches.clear()

    run_requests(scheduler, SECRET, [second_salt], max_tokens=40, max_draft_tokens=8)

    assert (draft_runner.batches[0][0] < len(SECRET)) == is_reused


@pytest.mark.parametrize(("match_length", "expected_count"), [(5, 0), (31, 0), (32, 32), (63, 32), (99, 96)])
def test_a_partial_match_is_reused_exactly_and_reported_rounded(match_length, expected_count):
    runner = FakeRunner()
    scheduler = create_scheduler(runner)
    run_requests(scheduler, SECRET)
    prompt = [*SECRET[:match_length], (SECRET[match_length] + 1) % END_TOKEN, 0, 0]

    assert get_cached_count(scheduler, prompt) == expected_count
    assert runner.batches[-1] == [3]
    stats = scheduler.get_stats()
    assert (stats.cached_tokens, stats.prompt_tokens) == (expected_count, 100 + len(prompt) - expected_count)


def test_a_known_prompt_does_not_reveal_its_output():
    for known_reply_length in range(1, 15):
        scheduler = create_scheduler(FakeRunner())
        (recorder,) = run_requests(scheduler, SECRET, max_tokens=20)

        assert get_cached_count(scheduler, recorder.request.tokens[: 100 + known_reply_length]) == 100


@pytest.mark.parametrize("rollback_granularity", [1, 12])
@pytest.mark.parametrize("index", [3, 30, 32, 40, 70])
def test_a_correct_guess_is_indistinguishable_from_a_wrong_one(index, rollback_granularity):
    """Also when the guess competes with, and may replace, the guessing client's own cached sequence."""
    observations = set()
    for guess in range(END_TOKEN):
        scheduler = create_scheduler(FakeRunner(rollback_granularity=rollback_granularity))
        run_requests(scheduler, SECRET)
        prompts = [SECRET[:index], [*SECRET[:index], guess, 0], SECRET[:index]]
        counts = [get_cached_count(scheduler, prompt) for prompt in prompts]
        stats = scheduler.get_stats()
        observations.add((*counts, stats.remembered, stats.cached_tokens, stats.prompt_tokens))

    assert len(observations) == 1
