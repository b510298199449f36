"""The watchdog, and the isolation of other models from a hung worker."""

import asyncio
import io
import os
import signal
import sys

import psutil
import pytest
from msgspec.structs import replace

from puna import system
from puna.errors import InferenceError
from puna.runtime.workers import watchdog
from puna.runtime.workers.supervisor import Supervisor
from puna.runtime.workers.worker import EvictionClient, OutputQueue
from puna.store import resolve_local_model
from puna.system import ProcessActivity
from tests.runtime.test_supervisor import generate_logprobs, wait_until
from tests.support.tiny import write_tiny_directory

WORKER_PROGRAM = """
import os, threading, time
from puna.engine import loop
from puna.runtime.workers import worker

run_step = loop.run_step

def run_first_step(scheduler, **keywords):
    loop.run_step = run_step
    {statement}
    run_step(scheduler, **keywords)

loop.run_step = run_first_step
worker.main()
"""


@pytest.fixture(scope="module")
def resolved_model(tiny_directory):
    return resolve_local_model(str(tiny_directory))


@pytest.fixture
def _shorten_sample_interval(monkeypatch):
    monkeypatch.setattr(watchdog, "SAMPLE_INTERVAL_SECONDS", 0.02)


def run_with_supervisor(test, first_step_statement="pass"):
    """Run `test(runtime)` with workers that execute `first_step_statement` on the engine thread before any step."""

    async def main():
        runtime = Supervisor((sys.executable, "-c", WORKER_PROGRAM.format(statement=first_step_statement)))
        try:
            async with asyncio.timeout(120):
                await test(runtime)
        finally:
            await runtime.close(timeout=0)

    asyncio.run(main())


@pytest.mark.usefixtures("_shorten_sample_interval")
def test_deadlocked_worker_is_killed_but_an_idle_one_is_not(resolved_model):
    async def check(runtime):
        await runtime.load_model(resolved_model)
        await asyncio.sleep(1.5)
        assert runtime.get_stats().hangs == 0
        with pytest.raises(InferenceError, match=r"hung \(no output and no CPU time"):
            await generate_logprobs(runtime, resolved_model)
        assert (runtime.get_stats().hangs, runtime.list_loaded_models()) == (1, [])

    run_with_supervisor(check, "threading.Event().wait()")


@pytest.mark.usefixtures("_shorten_sample_interval")
def test_worker_survives_a_long_step(resolved_model):
    async def check(runtime):
        assert len(await generate_logprobs(runtime, resolved_model)) == 12
        assert runtime.get_stats().crashes == 0

    run_with_supervisor(check, "end = time.monotonic() + 2; all(iter(lambda: time.monotonic() < end, False))")


@pytest.mark.parametrize(
    "create_sample",
    [
        pytest.param(lambda index: ProcessActivity(1.0), id="runnable or in disk wait"),
        pytest.param(lambda index: ProcessActivity(index / 100, is_sleeping=True), id="computing between samples"),
        pytest.param(lambda index: ProcessActivity(index / 100, is_stopped=True), id="throttled with SIGSTOP"),
    ],
)
def test_slow_worker_is_never_reported(create_sample):
    detector = watchdog.Watchdog()
    assert not any(detector.record_sample(create_sample(index), expects_output=True) for index in range(1000))
    assert not detector.is_unresponsive


def test_process_that_waits_for_a_busy_child_is_not_sleeping():
    async def check():
        process = await asyncio.create_subprocess_shell("(while :; do :; done); :", start_new_session=True)
        try:
            await wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
            await wait_until(lambda: system.sample_process_activity(process.pid).cpu_seconds > 0.05)
            assert not system.sample_process_activity(process.pid).is_sleeping
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            await process.wait()

    asyncio.run(check())


def test_stopped_worker_does_not_block_other_models(resolved_model, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "SAMPLE_INTERVAL_SECONDS", 1000)  # isolation must not depend on the detection
    other_model = resolve_local_model(str(write_tiny_directory(tmp_path / "other", seed=1)))
    aliases = [replace(resolved_model, name=name) for name in ("first", "second")]

    async def check(runtime):
        await runtime.load_model(resolved_model)
        await runtime.load_model(aliases[0])
        os.kill(runtime.list_loaded_models()[0].pid, signal.SIGSTOP)
        await runtime.unload_model(aliases[0])
        blocked_load = asyncio.create_task(runtime.load_model(aliases[1]))
        assert len(await generate_logprobs(runtime, other_model)) == 12
        assert not blocked_load.done()
        blocked_load.cancel()

    run_with_supervisor(check)


def test_unanswered_eviction_request_times_out_and_is_not_repeated():
    pipe = io.BytesIO()
    client = EvictionClient(OutputQueue(pipe), timeout=0.01)
    assert not client.request_eviction()
    message = pipe.getvalue()
    assert not client.request_eviction()
    client.responses.put(True)
    assert client.request_eviction()
    assert pipe.getvalue() == message
    assert not client.request_eviction()
    assert pipe.getvalue() == message * 2
