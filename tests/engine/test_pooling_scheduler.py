"""Batching of embedding and reranking inputs."""

from puna.engine.pooling_scheduler import PoolingInput, PoolingRequest, PoolingScheduler
from tests.support.fake_runner import FakeRunner, run_fake_step


def create_request(inputs, results):
    return PoolingRequest(
        emit=results.append, inputs=[PoolingInput(tokens) for tokens in inputs], build_result=lambda rows: rows.tolist()
    )


def test_requests_are_batched_without_padding_and_keep_input_order():
    runner = FakeRunner()
    results = []
    scheduler = PoolingScheduler(runner)
    scheduler.add_request(create_request([[1] * 3, [2] * 20, [3]], results))
    scheduler.add_request(create_request([[4] * 7], results))
    run_fake_step(scheduler)
    assert [sorted(batch) for batch in runner.batches] == [[1, 3, 7, 20]]
    assert sorted(results) == [[[3, 3], [40, 20], [3, 1]], [[28, 7]]]
    assert not scheduler.has_unfinished_requests() and not runner.sequences


def test_a_small_request_does_not_wait_for_a_large_one():
    scheduler = PoolingScheduler(FakeRunner())
    large = []
    small = []
    scheduler.add_request(create_request([[index] * 30 for index in range(100)], large))
    run_fake_step(scheduler)
    scheduler.add_request(create_request([[1, 2]], small))
    run_fake_step(scheduler)
    assert small == [[[3, 2]]] and not large
    while scheduler.has_unfinished_requests():
        run_fake_step(scheduler)
    assert large == [[[30 * index, 30] for index in range(100)]]
