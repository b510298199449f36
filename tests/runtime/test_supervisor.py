import asyncio
import functools
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from msgspec.structs import replace
from safetensors.numpy import save_file

from puna import Model, Options, Request
from puna.errors import BusyError, InferenceError, ModelFileError, OutOfMemoryError, RequestError
from puna.runtime.workers.supervisor import Supervisor
from puna.store import resolve_local_model
from tests.support.tiny import write_tiny_directory

SHORT_REQUEST = Request(prompt="the thin line " * 10, options=Options(num_predict=12, temperature=0), top_logprobs=0)
ENDLESS_REQUEST = Request(prompt="hi", shift=True, logit_bias={0: -100, 2: -100}, options=Options(num_predict=10**9))


def run_async_test(test):
    """Decorate a coroutine test so that it runs in an event loop, and its supervisors are closed afterwards."""

    @functools.wraps(test)
    def run(start_runtime, **fixtures):
        async def main():
            try:
                await test(start_runtime, **fixtures)
            finally:
                for runtime in start_runtime.instances:
                    await runtime.close(timeout=0)

        asyncio.run(main())

    return run


@pytest.fixture
def start_runtime(monkeypatch):
    def start_runtime(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        start_runtime.instances.append(Supervisor())
        return start_runtime.instances[-1]

    start_runtime.instances = []
    return start_runtime


@pytest.fixture(scope="module")
def resolved_model(tiny_directory):
    return resolve_local_model(str(tiny_directory))


@pytest.fixture
def other_model(tmp_path):
    return resolve_local_model(str(write_tiny_directory(tmp_path / "other", seed=1)))


def collect_logprobs(events):
    return [(entry.token, entry.logprob) for event in events[:-1] for entry in event.logprobs]


async def generate_logprobs(runtime, resolved_model, request=SHORT_REQUEST, **options):
    return collect_logprobs([event async for event in runtime.generate(resolved_model, request, **options)])


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def write_adapter(directory, seed, saved_norm=False):
    rng = np.random.default_rng(seed)
    prefix = "base_model.model.model.layers.0.self_attn.v_proj"
    tensors = {
        f"{prefix}.lora_A.weight": rng.standard_normal((4, 64), np.float32),
        f"{prefix}.lora_B.weight": rng.standard_normal((32, 4), np.float32),
    }
    if saved_norm:
        tensors["base_model.model.model.norm.weight"] = rng.standard_normal(64, np.float32)
    directory.mkdir()
    save_file(tensors, directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 4}')
    return str(directory)


@run_async_test
async def test_worker_matches_in_process_model_and_logs_its_memory_plan(start_runtime, resolved_model, model, caplog):
    caplog.set_level(logging.INFO, "puna")
    runtime = start_runtime()
    assert await generate_logprobs(runtime, resolved_model) == collect_logprobs(list(model.events(SHORT_REQUEST)))
    assert await runtime.detokenize(resolved_model, await runtime.tokenize(resolved_model, "a語")) == "a語"
    with pytest.raises(RequestError, match="num_ctx"):
        await generate_logprobs(runtime, resolved_model, replace(SHORT_REQUEST, options=Options(num_ctx=8)))
    await generate_logprobs(
        runtime, resolved_model, replace(SHORT_REQUEST, options=Options(num_ctx=999, num_batch=40, num_predict=1))
    )
    (loaded,) = runtime.list_loaded_models()
    assert runtime.get_stats().loads == 1
    assert loaded.resident_bytes == pytest.approx(psutil.Process(loaded.pid).memory_info().rss, rel=0.05)
    assert "memory plan: " in caplog.text and "1 thread" in caplog.text
    if sys.platform == "linux":
        assert Path(f"/proc/{loaded.pid}/oom_score_adj").read_text().strip() == "1000"


@run_async_test
async def test_killed_worker_fails_only_its_own_requests_and_is_restarted(start_runtime, resolved_model, other_model):
    runtime = start_runtime()
    killed_stream = runtime.generate(resolved_model, ENDLESS_REQUEST)
    surviving_stream = runtime.generate(other_model, ENDLESS_REQUEST)
    await anext(killed_stream)
    await anext(surviving_stream)
    os.kill(runtime.list_loaded_models()[0].pid, signal.SIGKILL)
    with pytest.raises(InferenceError, match=r"SIGKILL.*memory"):
        async for _ in killed_stream:
            pass
    assert runtime.list_loaded_models()[0].stats.running == 1
    await surviving_stream.aclose()
    assert len(await generate_logprobs(runtime, resolved_model)) == 12
    assert (runtime.get_stats().crashes, runtime.get_stats().loads) == (1, 3)


def test_repeated_crashes_back_off(resolved_model):
    async def main():
        runtime = Supervisor([sys.executable, "-c", "raise SystemExit(3)"])
        for _ in range(2):
            with pytest.raises(InferenceError, match="exited with status 3"):
                await runtime.load_model(resolved_model)
        with pytest.raises(BusyError, match="2 times in a row"):
            await runtime.load_model(resolved_model)
        await asyncio.sleep(1.05)
        with pytest.raises(InferenceError):
            await runtime.load_model(resolved_model)
        await runtime.close()

    asyncio.run(main())


@run_async_test
async def test_closed_streams_free_their_blocks_and_the_queue_is_bounded(start_runtime, resolved_model):
    runtime = start_runtime(PUNA_PREFIX_CACHE=0, PUNA_NUM_PARALLEL=1, PUNA_MAX_QUEUE=1)
    running = runtime.generate(resolved_model, ENDLESS_REQUEST)
    await anext(running)
    queued = asyncio.create_task(generate_logprobs(runtime, resolved_model))
    await wait_until(lambda: runtime.get_stats().engine.waiting == 1)
    with pytest.raises(BusyError, match="server busy"):
        await generate_logprobs(runtime, resolved_model)
    queued.cancel()
    await wait_until(lambda: not runtime.get_stats().engine.waiting)
    await running.aclose()
    await wait_until(lambda: not runtime.get_stats().engine.running)
    stats = runtime.get_stats()
    assert (stats.requests, stats.engine.cache_bytes, stats.engine.prompt_tokens) == (0, 0, 21)


@run_async_test
async def test_keep_alive_expires_only_idle_models(start_runtime, resolved_model):
    runtime = start_runtime()
    await runtime.load_model(resolved_model, keep_alive=-1)
    assert runtime.list_loaded_models()[0].expires_at is None
    pid = runtime.list_loaded_models()[0].pid
    stream = runtime.generate(resolved_model, ENDLESS_REQUEST)
    await anext(stream)
    await runtime.unload_model(resolved_model)
    await anext(stream)
    await stream.aclose()
    await wait_until(lambda: not psutil.pid_exists(pid))
    await runtime.load_model(resolved_model, keep_alive=0.2)
    assert runtime.list_loaded_models()[0].expires_at == pytest.approx(time.time() + 0.2, abs=0.2)
    await wait_until(lambda: not runtime.list_loaded_models())


@run_async_test
async def test_lora_adapters_share_a_worker_but_not_the_prefix_cache(start_runtime, resolved_model, tmp_path):
    def create_lora_model(name, seed, **options):
        adapter = write_adapter(tmp_path / str(seed), seed, **options)
        return replace(resolved_model, name=name, digest=str(seed), adapters=(adapter,))

    def generate_in_process(resolved_model):
        with Model(resolved_model) as model:
            return collect_logprobs(list(model.events(SHORT_REQUEST)))

    runtime = start_runtime()
    variants = [create_lora_model("first", 1), create_lora_model("second", 2), resolved_model]
    expected = list(map(generate_in_process, variants))
    assert len(set(map(tuple, expected))) == 3
    assert [await generate_logprobs(runtime, variant) for variant in variants] == expected
    assert await asyncio.gather(*(generate_logprobs(runtime, variant) for variant in variants)) == expected
    recreated = create_lora_model("first", 3)
    assert await generate_logprobs(runtime, recreated) == generate_in_process(recreated)
    assert len(runtime.list_loaded_models()) == 3 and len({model.pid for model in runtime.list_loaded_models()}) == 1

    # An adapter that replaces a base tensor needs a dedicated worker.
    dedicated = create_lora_model("dedicated", 4, saved_norm=True)
    assert await generate_logprobs(runtime, dedicated) == generate_in_process(dedicated)
    assert len({model.pid for model in runtime.list_loaded_models()}) == 2


@run_async_test
async def test_failed_load_stops_the_worker_and_is_not_counted_as_a_crash(start_runtime, resolved_model, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(b"GGUF\3\0")
    runtime = start_runtime(PUNA_MAX_MEMORY="50M")
    initial_children = psutil.Process().children()
    with pytest.raises(ModelFileError, match=r"cut\.gguf"):
        await runtime.load_model(resolve_local_model(str(tmp_path / "cut.gguf")))
    with pytest.raises(OutOfMemoryError, match="PUNA_MAX_MEMORY of 50 MB"):
        await runtime.load_model(resolved_model)
    await wait_until(lambda: psutil.Process().children() == initial_children)
    assert not runtime.list_loaded_models() and not runtime.get_stats().crashes


@run_async_test
async def test_eviction_waits_until_the_model_is_idle(start_runtime, resolved_model, other_model):
    runtime = start_runtime(PUNA_MAX_LOADED_MODELS=1)
    stream = runtime.generate(resolved_model, ENDLESS_REQUEST)
    await anext(stream)
    waiting = asyncio.create_task(generate_logprobs(runtime, other_model))
    await asyncio.sleep(0.2)
    assert [model.resolved_model for model in runtime.list_loaded_models()] == [resolved_model]
    await stream.aclose()
    await waiting
    assert [model.resolved_model for model in runtime.list_loaded_models()] == [other_model]


@run_async_test
async def test_pending_load_precedes_later_requests_unless_cancelled(start_runtime, resolved_model, other_model):
    runtime = start_runtime(PUNA_MAX_LOADED_MODELS=1)
    stream = runtime.generate(resolved_model, ENDLESS_REQUEST)
    await anext(stream)

    async def enqueue_requests():
        tasks = []
        for model in (other_model, resolved_model):
            tasks.append(asyncio.create_task(generate_logprobs(runtime, model)))
            await asyncio.sleep(0.1)
        return tasks

    cancelled, later = await enqueue_requests()
    cancelled.cancel()
    await asyncio.wait_for(later, 60)
    assert runtime.get_stats().loads == 1

    waiting, later = await enqueue_requests()
    assert not later.done()
    await stream.aclose()
    await later
    assert waiting.done() and waiting.result()
    assert (runtime.get_stats().loads, runtime.get_stats().requests) == (3, 0)


@run_async_test
async def test_close_drains_requests_even_if_the_worker_receives_sigterm(start_runtime, resolved_model):
    runtime = start_runtime()
    stream = runtime.generate(resolved_model, replace(ENDLESS_REQUEST, options=Options(num_predict=400)))
    await anext(stream)
    pid = runtime.list_loaded_models()[0].pid
    os.kill(pid, signal.SIGTERM)
    closing = asyncio.create_task(runtime.close())
    await asyncio.sleep(0)
    with pytest.raises(BusyError, match="shutting down"):
        await generate_logprobs(runtime, resolved_model)
    assert [event async for event in stream][-1].reply_tokens == 400
    await closing
    assert not psutil.pid_exists(pid) and not runtime.get_stats().crashes


SERVER_PROGRAM = """
import asyncio, sys
from puna.runtime.workers.supervisor import Supervisor
from puna.store import resolve_local_model

async def main():
    runtime = Supervisor()
    await runtime.load_model(resolve_local_model(sys.argv[1]))
    print(runtime.list_loaded_models()[0].pid, "numpy" in sys.modules, flush=True)
    await asyncio.sleep(60)

asyncio.run(main())
"""


def test_worker_exits_with_its_server_which_never_imports_numpy(tiny_directory):
    with subprocess.Popen(
        [sys.executable, "-c", SERVER_PROGRAM, tiny_directory], stdout=subprocess.PIPE, text=True
    ) as server:
        pid, has_numpy = server.stdout.readline().split()
        worker = psutil.Process(int(pid))
        server.kill()

    def has_exited():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    asyncio.run(wait_until(has_exited))
    assert has_numpy == "False"
