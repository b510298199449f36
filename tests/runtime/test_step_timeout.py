"""The detection of a worker whose engine thread loops or deadlocks while the process still uses CPU time."""

import asyncio

import pytest

from puna.errors import InferenceError
from puna.runtime.workers import watchdog
from puna.store import resolve_local_model
from puna.system import ProcessActivity
from tests.runtime.test_hung_workers import run_with_supervisor
from tests.runtime.test_supervisor import generate_logprobs


@pytest.fixture
def resolved_model(tiny_directory, monkeypatch):
    monkeypatch.setattr(watchdog, "SAMPLE_INTERVAL_SECONDS", 0.02)
    return resolve_local_model(str(tiny_directory))


@pytest.mark.parametrize(
    "statement",
    [
        pytest.param("while True: pass", id="Python loop"),
        pytest.param("sum(range(10**15))", id="native loop that holds the GIL"),
        pytest.param("threading.Event().wait()", id="deadlock"),
    ],
)
def test_hung_step_is_detected_while_other_calls_arrive(resolved_model, monkeypatch, statement):
    monkeypatch.setattr(watchdog, "_MAX_SLEEPING_SAMPLE_COUNT", 10**6)

    async def tokenize_repeatedly(runtime):
        while True:
            await runtime.tokenize(resolved_model, "text")
            await asyncio.sleep(0.01)

    async def check(runtime):
        await runtime.load_model(resolved_model)
        monkeypatch.setattr(watchdog, "MIN_STEP_TIMEOUT_SECONDS", 1)
        traffic_task = asyncio.create_task(tokenize_repeatedly(runtime))
        with pytest.raises(InferenceError, match=r"hung \(no progress for"):
            await generate_logprobs(runtime, resolved_model)
        traffic_task.cancel()
        await asyncio.gather(traffic_task, return_exceptions=True)
        assert runtime.get_stats().hangs == 1

    run_with_supervisor(check, statement)


def test_large_step_extends_its_timeout(resolved_model, monkeypatch):
    statement = (
        "worker.watchdog.estimate_max_step_seconds = lambda *_: 1000; announce = keywords['before_execution']; "
        "keywords['before_execution'] = lambda count: (announce(count), time.sleep(2))"
    )
    monkeypatch.setattr(watchdog, "_MAX_SLEEPING_SAMPLE_COUNT", 10**6)

    async def check(runtime):
        await runtime.load_model(resolved_model)
        monkeypatch.setattr(watchdog, "MIN_STEP_TIMEOUT_SECONDS", 1)
        assert len(await generate_logprobs(runtime, resolved_model)) == 12

    run_with_supervisor(check, statement)


def count_samples_until_hung(detector, cpu_fraction, first_index=1):
    for index in range(first_index, 100_000):
        if detector.record_sample(ProcessActivity(index * cpu_fraction), expects_output=True, expects_step=True):
            return index - first_index
    return None


@pytest.mark.parametrize(("cpu_fraction", "expected_count"), [(16, 300), (1, 300), (0.125, 2400), (0, None)])
def test_only_running_time_counts(cpu_fraction, expected_count):
    assert count_samples_until_hung(watchdog.Watchdog(), cpu_fraction) == expected_count


def test_timeout_follows_the_longest_step_and_health_degrades_halfway():
    detector = watchdog.Watchdog()
    states = []
    for index in range(1, 201):
        detector.record_sample(ProcessActivity(index), expects_output=True, expects_step=True)
        states.append(detector.is_unresponsive)
    detector.record_output()
    detector.record_step()

    assert states == [False] * 150 + [True] * 50
    assert not detector.is_unresponsive
    assert count_samples_until_hung(detector, 1, first_index=201) == 2000
