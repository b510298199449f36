"""Continuous batching, prefix reuse, preemption, speculative decoding and constraints, on a FakeRunner."""

import random
from dataclasses import replace

import numpy as np
import pytest

from puna.backends.interface import SequenceOutput
from puna.engine.prefix_cache import PrefixCache
from puna.engine.scheduler import GenerationScheduler
from puna.engine.spec_decode.draft_model import DraftModelProposer
from puna.errors import InferenceError, OutOfMemoryError
from puna.protocol import Delta, Done
from puna.sampling.params import SampledToken, SamplingParams
from tests.support.fake_runner import (
    END_TOKEN,
    VOCABULARY_SIZE,
    FakeRunner,
    RequestRecorder,
    create_scheduler,
    generate_reference_text,
    predict_next_token,
    run_fake_step,
    token_to_bytes,
)

GREEDY = SamplingParams()


def create_prompt(length, seed=0):
    return random.Random(seed).choices(range(END_TOKEN), k=length)


def run_requests(scheduler, *recorders):
    for recorder in recorders:
        scheduler.add_request(recorder.request)
    for _ in range(20_000):
        if not scheduler.has_unfinished_requests():
            return
        run_fake_step(scheduler)
    pytest.fail("the scheduler did not finish in 20,000 steps")


@pytest.mark.parametrize("seed", range(40))
def test_random_workloads_match_the_reference_and_leak_no_blocks(seed):
    rng = random.Random(seed)
    runner = FakeRunner(
        block_count=rng.choice([34, 60, 2000]),
        max_num_batched_tokens=rng.choice([16, 64]),
        max_output_rows=16,
        rollback_granularity=rng.choice([1, 1, 12]),
    )
    scheduler = create_scheduler(runner)
    prefixes = [create_prompt(150, prefix_seed) for prefix_seed in range(3)]
    cases = []
    for _ in range(25):
        prompt = rng.choice(prefixes)[: rng.randint(1, 150)] + create_prompt(rng.randint(0, 40), rng.random())
        max_tokens = rng.randint(1, 70)
        sampling_seed = rng.randrange(3)
        adapter_id = rng.choice([None, None, 7])
        recorder = RequestRecorder(
            prompt,
            max_tokens,
            SamplingParams(seed=sampling_seed),
            adapter_id=adapter_id,
            max_draft_tokens=rng.choice([0, 8]),
        )
        cases.append((recorder, generate_reference_text(prompt, max_tokens, sampling_seed, adapter_id)))
        scheduler.add_request(recorder.request)
        for _ in range(rng.randrange(6)):
            run_fake_step(scheduler)
        if rng.random() < 0.2:
            rng.choice(cases)[0].request.cancelled = True
            scheduler.remove_cancelled_requests()
    run_requests(scheduler)

    for recorder, expected in cases:
        if recorder.request.cancelled:
            assert expected.startswith(recorder.text)
        else:
            assert (recorder.text, recorder.last_event.reason) == (expected, "length")
    assert len(runner.sequences) == scheduler.get_stats().remembered
    scheduler.fail_all_requests(InferenceError())
    assert not runner.sequences


def test_requests_are_batched():
    runner = FakeRunner()
    run_requests(create_scheduler(runner), *(RequestRecorder(create_prompt(4, seed), 20, GREEDY) for seed in range(16)))
    assert runner.batches == [[4] * 16] + [[1] * 16] * 19


def test_schedule_returns_the_batch_without_running_the_model():
    runner = FakeRunner()
    scheduler = create_scheduler(runner)
    recorder = RequestRecorder(create_prompt(5), 1, GREEDY)
    scheduler.add_request(recorder.request)

    (scheduled,) = scheduler.schedule()
    assert (scheduled.request, scheduled.sequence.tokens) == (recorder.request, create_prompt(5))

    scheduler.update_from_output([scheduled], [SequenceOutput([SampledToken(2)])], seconds=0.01)
    assert (recorder.text, recorder.last_event.reason, runner.batches) == ("c", "length", [])


def test_a_long_prefill_does_not_stall_decoding():
    scheduler = create_scheduler(FakeRunner())
    decoding = RequestRecorder(create_prompt(5), 500, GREEDY)
    prefilling = RequestRecorder(create_prompt(2000, 1), 1, GREEDY)
    scheduler.add_request(decoding.request)
    run_fake_step(scheduler)
    scheduler.add_request(prefilling.request)
    step_count = 0
    while not prefilling.events:
        run_fake_step(scheduler)
        step_count += 1
        assert len(decoding.text) == 1 + step_count
    assert step_count == 32


def test_a_short_prompt_does_not_wait_for_a_long_one():
    scheduler = create_scheduler(FakeRunner())
    long = RequestRecorder(create_prompt(2000), 1, GREEDY)
    short = RequestRecorder(create_prompt(10, 1), 1, GREEDY)
    scheduler.add_request(long.request)
    scheduler.add_request(short.request)
    run_fake_step(scheduler)
    assert isinstance(short.last_event, Done) and not long.events


def test_a_follow_up_turn_prefills_only_its_new_tokens():
    runner = FakeRunner()
    scheduler = create_scheduler(runner)
    first = RequestRecorder(create_prompt(100), 20, GREEDY)
    run_requests(scheduler, first)
    prompt = first.request.tokens + create_prompt(7, 1)
    runner.batches.clear()
    second = RequestRecorder(prompt, 1, GREEDY)
    run_requests(scheduler, second)
    assert runner.batches == [[8]]  # the last output token was never computed
    assert (second.text, second.last_event.cached_tokens) == (generate_reference_text(prompt, 1), 119)


def test_concurrent_prompts_prefill_their_shared_prefix_once():
    scheduler = create_scheduler(FakeRunner())
    prefix = create_prompt(500)
    run_requests(scheduler, *(RequestRecorder(prefix + create_prompt(5, seed), 3, GREEDY) for seed in range(8)))
    assert scheduler.get_stats().prompt_tokens < 500 + 8 * 64


def test_the_prefix_cache_respects_its_size_limit():
    runner = FakeRunner()
    scheduler = GenerationScheduler(PrefixCache(runner, replace(runner.budget, max_cached_bytes=40)))
    for seed in range(20):
        run_requests(scheduler, RequestRecorder(create_prompt(100, seed), 1, GREEDY))
        assert 0 < runner.get_used_cache_bytes() <= 40


def test_a_preempted_request_is_recomputed():
    scheduler = create_scheduler(FakeRunner(block_count=40))
    recorders = [RequestRecorder(create_prompt(10, seed), 250, GREEDY) for seed in range(4)]
    run_requests(scheduler, *recorders)
    assert [recorder.text for recorder in recorders] == [
        generate_reference_text(create_prompt(10, seed), 250) for seed in range(4)
    ]
    assert scheduler.get_stats().preemptions


def test_out_of_memory_truncates_a_decode_and_fails_a_prefill():
    runner = FakeRunner()
    scheduler = GenerationScheduler(PrefixCache(runner, replace(runner.budget, can_allocate=lambda size: size <= 10)))
    decoding = RequestRecorder(create_prompt(10), 500, GREEDY)
    run_requests(scheduler, decoding)
    prefilling = RequestRecorder(create_prompt(200, 1), 5, GREEDY)
    run_requests(scheduler, prefilling)
    assert (decoding.text, decoding.last_event.reason) == (generate_reference_text(create_prompt(10), 71), "length")
    assert isinstance(prefilling.last_event, OutOfMemoryError) and "200 tokens" in str(prefilling.last_event)


def test_cancelled_requests_are_not_scheduled():
    runner = FakeRunner()
    scheduler = create_scheduler(runner, max_num_seqs=1)
    recorders = [RequestRecorder(create_prompt(3000, seed), 5, GREEDY) for seed in range(2)]
    for recorder in recorders:
        scheduler.add_request(recorder.request)
    run_fake_step(scheduler)
    for recorder in recorders:
        recorder.request.cancelled = True
    scheduler.remove_cancelled_requests()
    assert not scheduler.has_unfinished_requests()
    assert len(runner.batches) == 1
    assert not recorders[0].events + recorders[1].events


def test_a_full_context_ends_generation_unless_shift_is_set():
    runner = FakeRunner()
    ended, shifted = (
        RequestRecorder(create_prompt(20), 200, GREEDY, context_length=50, keep_token_count=keep, max_draft_tokens=8)
        for keep in (None, 4)
    )
    run_requests(create_scheduler(runner), ended, shifted)
    assert (ended.text, ended.last_event.reason) == (generate_reference_text(create_prompt(20), 30), "length")
    kept = ended.request.tokens[:4] + ended.request.tokens[-23:]
    assert shifted.text[:53] == ended.text + generate_reference_text(kept, 23, seed=1)
    assert len(shifted.text) == 200 and max(map(len, runner.sequences.values())) < 50
    assert ended.last_event.dropped_tokens == 0
    assert shifted.last_event.dropped_tokens == 20 + 200 - len(shifted.request.tokens)


def test_a_sequence_is_recomputed_at_the_long_rope_threshold():
    recorder = RequestRecorder(create_prompt(20), 50, GREEDY, max_draft_tokens=8)
    run_requests(create_scheduler(FakeRunner(), long_rope_threshold=40), recorder)
    tokens = create_prompt(20)
    while len(tokens) < 70:
        tokens.append(predict_next_token(tokens, long_rope=len(tokens) > 40))
    assert recorder.request.tokens == tokens


def test_non_finite_logits_fail_only_their_own_request():
    runner = FakeRunner(
        model=lambda tokens, seed, *_: None if seed and len(tokens) > 12 else predict_next_token(tokens)
    )
    finite = RequestRecorder(create_prompt(10), 20, GREEDY)
    non_finite = RequestRecorder(create_prompt(10, 1), 20, SamplingParams(seed=1))
    run_requests(create_scheduler(runner), finite, non_finite)
    assert finite.text == generate_reference_text(create_prompt(10), 20)
    assert isinstance(non_finite.last_event, InferenceError) and "puna check" in str(non_finite.last_event)


def test_an_end_token_ends_generation_and_is_not_emitted():
    runner = FakeRunner(model=lambda tokens, *_: END_TOKEN if len(tokens) == 13 else 0)
    recorder = RequestRecorder([0, END_TOKEN] * 5, 20, GREEDY, max_draft_tokens=8)
    run_requests(create_scheduler(runner), recorder)
    assert (recorder.text, recorder.last_event.reason, recorder.last_event.reply_tokens) == ("aaa", "stop", 4)


def copy_prompt_token(tokens, *_):
    return tokens[-100]


def test_ngram_drafts_accelerate_copying_the_prompt():
    runner = FakeRunner(model=copy_prompt_token, max_num_batched_tokens=128)
    recorder = RequestRecorder(create_prompt(100), 100, GREEDY, max_draft_tokens=16)
    run_requests(create_scheduler(runner), recorder)
    assert recorder.request.tokens == create_prompt(100) * 2
    assert len(runner.batches) < 30


def test_speculation_stops_when_drafts_are_rejected():
    runner = FakeRunner(model=lambda tokens, *_: random.Random(len(tokens)).randrange(END_TOKEN))
    run_requests(create_scheduler(runner), RequestRecorder(create_prompt(100), 1000, GREEDY, max_draft_tokens=16))
    baseline = FakeRunner()
    run_requests(create_scheduler(baseline), RequestRecorder(create_prompt(100), 1000, GREEDY))
    assert runner.get_time() < 1.01 * baseline.get_time()


def test_a_model_without_rollback_gets_no_drafts():
    scheduler = create_scheduler(FakeRunner(model=copy_prompt_token), supports_rollback=False)
    run_requests(scheduler, RequestRecorder(create_prompt(100), 50, GREEDY, max_draft_tokens=16))
    assert not scheduler.get_stats().drafted_tokens


@pytest.mark.parametrize("seed", range(10))
def test_drafts_change_neither_logprobs_nor_stop_string_matches(seed):
    stop = generate_reference_text(create_prompt(30, seed), 120)[-6:]
    recorders = [
        RequestRecorder(
            create_prompt(30, seed), 200, SamplingParams(top_logprobs=0), [stop], max_draft_tokens=max_draft_tokens
        )
        for max_draft_tokens in (0, 16)
    ]
    for recorder in recorders:
        run_requests(create_scheduler(FakeRunner()), recorder)
    baseline, drafted = (
        [entry for delta in recorder.events[:-1] for entry in delta.logprobs] for recorder in recorders
    )
    expected = generate_reference_text(create_prompt(30, seed), 120).partition(stop)[0]
    assert recorders[0].text == recorders[1].text == expected
    assert baseline == drafted and recorders[1].last_event.reason == "stop"
    assert all(len(delta.logprobs) <= 1 for delta in recorders[1].events[:-1])


@pytest.mark.parametrize("agrees", [True, False])
def test_a_draft_model_saves_steps_if_it_agrees_and_never_changes_the_reply(agrees):
    def predict_token(tokens, *_):
        return random.Random(sum(tokens) * len(tokens)).randrange(END_TOKEN)

    runner = FakeRunner(model=predict_token)
    baseline_runner = FakeRunner(model=predict_token)
    draft_runner = FakeRunner(model=predict_token if agrees else predict_next_token)
    draft_cache = PrefixCache(draft_runner, draft_runner.budget)
    draft_model = DraftModelProposer(draft_cache, VOCABULARY_SIZE, 1000, lambda: draft_runner.get_time() / 20)
    scheduler = create_scheduler(runner, draft_model=draft_model)
    drafted = RequestRecorder(create_prompt(30), 900, GREEDY, max_draft_tokens=8)
    baseline = RequestRecorder(create_prompt(30), 900, GREEDY)
    run_requests(scheduler, drafted)
    run_requests(create_scheduler(baseline_runner), baseline)
    assert drafted.text == baseline.text
    assert (runner.get_time() + draft_runner.get_time() / 20) / baseline_runner.get_time() < (0.4 if agrees else 1.05)
    scheduler.fail_all_requests(InferenceError())
    assert not draft_runner.sequences


class PatternConstraint:
    """A Constraint under which the output equals `pattern`, with any letter from a to m for each `?`."""

    may_stop = False
    warnings = ()

    def __init__(self, pattern, fails_at=None):
        self._pattern = pattern
        self._position = 0
        self._fails_at = fails_at

    def _get_allowed_bits(self, position):
        letter = self._pattern[position : position + 1] or token_to_bytes(END_TOKEN).decode()
        return 2**13 - 1 if letter == "?" else 1 << ord(letter) - ord("a")

    def compute_masks(self, draft=()):
        if self._position == self._fails_at:
            raise InferenceError("the grammar failed")
        return [
            np.array([self._get_allowed_bits(self._position + offset)], np.int32) for offset in range(len(draft) + 1)
        ]

    def count_allowed_tokens(self, draft):
        for offset, token in enumerate(draft):
            if not self._get_allowed_bits(self._position + offset) >> token & 1:
                return offset
        return len(draft)

    def compute_forced_tokens(self):
        return [ord(letter) - ord("a") for letter in self._pattern[self._position :].partition("?")[0]]

    def verify_token(self, token):
        return True

    def accept_token(self, token):
        assert self._get_allowed_bits(self._position) >> token & 1
        self._position += 1

    @property
    def is_finished(self):
        return self._position == len(self._pattern)


def test_forced_tokens_are_computed_in_one_batch():
    runner = FakeRunner()
    recorder = RequestRecorder(create_prompt(10), 99, GREEDY, constraint=PatternConstraint("name?surname??end"))
    run_requests(create_scheduler(runner), recorder)
    assert runner.batches == [[14], [8], [1]]
    assert (recorder.text[:4], recorder.text[5:12], recorder.text[14:]) == ("name", "surname", "end")
    assert (recorder.last_event.reason, recorder.last_event.reply_tokens) == ("stop", 17)


@pytest.mark.parametrize("seed", range(10))
def test_drafts_and_forced_tokens_match_masked_sampling(seed):
    pattern = "".join(random.Random(seed).choices("????ab", k=10)) * 12
    # The first variant requests logprobs, which disables forced tokens.
    variants = [(SamplingParams(top_logprobs=0), 0), (GREEDY, 0), (GREEDY, 16)]
    recorders = [
        RequestRecorder(
            create_prompt(20), 200, sampling, constraint=PatternConstraint(pattern), max_draft_tokens=max_draft_tokens
        )
        for sampling, max_draft_tokens in variants
    ]
    for recorder in recorders:
        run_requests(create_scheduler(FakeRunner()), recorder)
    assert len(recorders[0].text) == 120 and len({recorder.text for recorder in recorders}) == 1


class ResamplingConstraint(PatternConstraint):
    """Its masks allow the letters a to m, but `verify_token` rejects a to d, as a validator would."""

    rejected_bits = 0
    rejection_count = 0

    def compute_masks(self, draft=()):
        masks = super().compute_masks(draft)
        masks[0] &= ~self.rejected_bits
        return masks

    def verify_token(self, token):
        if token >= 4:
            self.rejected_bits = 0
            return True
        self.rejected_bits |= 1 << token
        self.rejection_count += 1
        return False


@pytest.mark.parametrize("rollback_granularity", [1, 12])
@pytest.mark.parametrize("max_draft_tokens", [0, 16])
def test_a_rejected_token_is_resampled_with_or_without_drafts(max_draft_tokens, rollback_granularity):
    tokens = create_prompt(20)
    for _ in range(120):
        token = predict_next_token(tokens)
        tokens.append(token if 4 <= token < 13 else 4)  # FakeRunner takes the next allowed id, cyclically
    constraint = ResamplingConstraint("?" * 120)
    recorder = RequestRecorder(create_prompt(20), 200, GREEDY, constraint=constraint, max_draft_tokens=max_draft_tokens)
    scheduler = create_scheduler(FakeRunner(rollback_granularity=rollback_granularity))

    run_requests(scheduler, recorder)

    assert recorder.request.tokens == tokens
    assert constraint.rejection_count
    assert bool(scheduler.get_stats().drafted_tokens) == bool(max_draft_tokens)


def test_max_tokens_inside_forced_tokens_reports_length():
    recorder = RequestRecorder(create_prompt(10), 3, GREEDY, constraint=PatternConstraint("surname"))
    run_requests(create_scheduler(FakeRunner()), recorder)
    assert (recorder.text, recorder.last_event.reason) == ("sur", "length")


def test_a_failed_grammar_is_an_error_for_its_own_request():
    failing = RequestRecorder(create_prompt(9), 9, GREEDY, constraint=PatternConstraint("????", 2))
    other = RequestRecorder(create_prompt(9), 9, GREEDY)
    run_requests(create_scheduler(FakeRunner()), failing, other)
    assert [type(event) for event in failing.events] == [Delta, Delta, InferenceError]
    assert other.text == generate_reference_text(create_prompt(9), 9)
