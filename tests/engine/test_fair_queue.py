"""Fair queuing between clients, queue time, and the count of prompt tokens during a chunked prefill."""

import itertools

import pytest

from puna.engine.pooling_scheduler import PoolingInput, PoolingRequest, PoolingScheduler
from puna.sampling.params import SamplingParams
from tests.engine.test_scheduler import create_prompt, run_requests
from tests.support.fake_runner import END_TOKEN, FakeRunner, RequestRecorder, create_scheduler, run_fake_step


def create_recorder(prompt, client_id="", max_tokens=3):
    return RequestRecorder(prompt, max_tokens, SamplingParams(), client_id=client_id, end_ids=frozenset())


def test_clients_take_turns_and_each_keeps_its_order():
    names = ["a1", "a2", "a3", "a4", "b1", "b2", "c1"]
    recorders = {name: create_recorder(create_prompt(5, seed), name[0]) for seed, name in enumerate(names)}

    run_requests(create_scheduler(FakeRunner(), max_num_seqs=1), *recorders.values())

    assert sorted(names, key=lambda name: recorders[name].request.started_at) == [
        "a1",
        "b1",
        "c1",
        "a2",
        "b2",
        "a3",
        "a4",
    ]
    for recorder in recorders.values():
        assert recorder.last_event.queue_duration == recorder.request.started_at - recorder.request.queued_at


def test_long_requests_cannot_take_another_clients_share_of_the_batch():
    long_recorders = [create_recorder(create_prompt(5, seed), "long", max_tokens=500) for seed in range(8)]
    short_recorders = [create_recorder(create_prompt(5, seed), "short") for seed in range(8)]
    scheduler = create_scheduler(FakeRunner(), max_num_seqs=4)
    for recorder in (*long_recorders, *short_recorders):
        scheduler.add_request(recorder.request)

    while not short_recorders[-1].request.started_at:
        run_fake_step(scheduler)

    assert sum(recorder.request.started_at > 0 for recorder in long_recorders) == 2


def test_pooling_inputs_alternate_between_clients():
    runner = FakeRunner()
    scheduler = PoolingScheduler(runner)
    for client_id, input_length, input_count in [*[("many", 1, 1)] * 5, ("one", 2, 3)]:
        inputs = [PoolingInput([1] * input_length)] * input_count
        scheduler.add_request(PoolingRequest(emit=len, inputs=inputs, build_result=list, client_id=client_id))

    run_fake_step(scheduler)

    assert runner.batches == [[1, 2, 1, 2, 1, 2, 1, 1]]


def test_prompt_tokens_count_as_they_are_computed():
    runner = FakeRunner()
    scheduler = create_scheduler(runner)
    recorder = create_recorder(create_prompt(5 * runner.options.max_num_batched_tokens))
    scheduler.add_request(recorder.request)
    counts = []
    for _ in range(3):
        run_fake_step(scheduler)
        counts.append(scheduler.get_stats().prompt_tokens)
    recorder.request.cancelled = True
    scheduler.remove_cancelled_requests()

    assert counts == list(itertools.accumulate(sum(batch) for batch in runner.batches))
    assert scheduler.get_stats().prompt_tokens == counts[-1] < len(recorder.request.tokens)


@pytest.mark.parametrize("match_length", [32, 33, 40])
def test_no_step_reveals_the_exact_length_of_a_match(match_length):
    runner = FakeRunner()
    scheduler = create_scheduler(runner)
    chunk_size = runner.options.max_num_batched_tokens
    secret = create_prompt(100)
    run_requests(scheduler, create_recorder(secret))
    prompt = [*secret[:match_length], *[(secret[match_length] + 1) % END_TOKEN] * (2 * chunk_size + 50 - match_length)]
    scheduler.add_request(create_recorder(prompt).request)
    counts = []
    for _ in range(3):
        run_fake_step(scheduler)
        counts.append(scheduler.get_stats().prompt_tokens - len(secret))

    assert counts == [chunk_size, 2 * chunk_size, len(prompt) - 32]
