"""Concurrent requests, client disconnects, worker crashes and graceful shutdown."""

import json
import os
import random
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.model_store import HELLO, SUPPRESS_EOS_BIAS, WEATHER_TOOL, add_model
from tests.support.server import get_process_tree_rss, run_server, wait_until

UNBOUNDED_REQUEST = {
    "model": "tiny",
    "prompt": "Go",
    "logit_bias": SUPPRESS_EOS_BIAS,
    "shift": True,
    "options": {"num_predict": 10**6},
}


def open_request(server, path, body, api_key=""):
    """Send a POST and return the open socket, with the response unread."""
    connection = socket.create_connection(("127.0.0.1", server.port), 120)
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(data)}\r\n"
    head += f"X-Api-Key: {api_key}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def generate_tokens(server, prompt, model="tiny", **options):
    reply = server.post(
        "/api/generate",
        model=model,
        prompt=prompt,
        stream=False,
        logit_bias=SUPPRESS_EOS_BIAS,
        options={"num_predict": 40} | options,
    )
    return reply["context"], reply.get("prompt_cached_count", 0)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1, "seed": 3}], ids=["greedy", "seeded"])
def test_output_is_identical_unbatched_batched_and_cached(server, options):
    prompts = [f"{index} {options} " + "in the thin heat " * (5 + index) for index in range(16)]
    server.post("/api/generate", model="tiny", keep_alive=0)
    unbatched, _ = generate_tokens(server, prompts[9], **options)
    repeated, cached_count = generate_tokens(server, prompts[9], **options)
    server.post("/api/generate", model="tiny", keep_alive=0)
    steps = server.get_stats()["engine"]["steps"]

    with ThreadPoolExecutor(16) as pool:
        batched = list(pool.map(lambda prompt: generate_tokens(server, prompt, **options)[0], prompts))

    assert unbatched == repeated == batched[9]
    assert cached_count > 100
    assert server.get_stats()["engine"]["steps"] - steps < 16 * 40, "the requests were never batched"


def test_follow_up_turn_prefills_only_new_tokens(server):
    messages = [{"role": "user", "content": "A long question. " * 20}]
    first = server.post("/api/chat", model="hello", messages=messages, stream=False)

    second = server.post("/api/chat", model="hello", messages=[*messages, first["message"], *messages], stream=False)

    assert second["prompt_cached_count"] >= first["prompt_eval_count"]


def write_adapter(directory, seed):
    from safetensors.numpy import save_file

    directory.mkdir()
    rng = np.random.default_rng(seed)
    module = "base_model.model.model.layers.{}.self_attn.o_proj.lora_{}.weight"
    shapes = {module.format(layer, part): shape for layer in (0, 1) for part, shape in (("A", (4, 64)), ("B", (64, 4)))}
    save_file(
        {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()},
        directory / "adapter_model.safetensors",
    )
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["o_proj"]}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return (str(directory),)


def test_adapters_of_one_base_do_not_share_kv_cache(server, store, tmp_path):
    names = ["first", "second", "tiny"]

    def generate(name):
        return generate_tokens(server, "in the thin heat " * 20, name, temperature=0)[0]

    def generate_after_unload(name):
        for loaded in names:
            server.post("/api/generate", model=loaded, keep_alive=0)
        return generate(name)

    for seed, name in enumerate(names[:2]):
        add_model(store, name, "tiny", adapters=write_adapter(tmp_path / name, seed))
    expected = list(map(generate_after_unload, names))
    assert len(set(map(tuple, expected))) == 3
    assert list(map(generate, names)) == expected
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, names)) == expected
    loaded = server.http.get("/api/ps").json()["models"]
    assert len({model["pid"] for model in loaded if model["name"].removesuffix(":latest") in names}) == 1

    add_model(store, "first", "tiny", adapters=write_adapter(tmp_path / "new", 9))
    assert expected[0] != generate("first") == generate_after_unload("first")


@pytest.fixture(scope="module")
def single_slot_server(store, tmp_path_factory):
    """A server with a batch size of 1, a queue length of 1 and no prefix cache."""
    limits = {"OLLAMA_NUM_PARALLEL": 1, "OLLAMA_MAX_QUEUE": 1, "PUNA_PREFIX_CACHE": 0}
    with run_server(tmp_path_factory.mktemp("narrow"), PUNA_MODELS=store, **limits) as server:
        yield server


@pytest.mark.parametrize("stream", [True, False])
def test_disconnect_cancels_running_and_queued_requests(single_slot_server, stream):
    before = single_slot_server.get_stats()["engine"]["prompt_tokens"]
    with open_request(
        single_slot_server,
        "/api/generate",
        UNBOUNDED_REQUEST | {"stream": stream, "options": {"num_predict": 10**6, "num_ctx": 10**6}},
    ):
        wait_until(lambda: single_slot_server.get_stats()["engine"]["running"] == 1)
        with open_request(
            single_slot_server, "/api/generate", {"model": "tiny", "prompt": "y" * 2000, "stream": stream}
        ):
            wait_until(lambda: single_slot_server.get_stats()["engine"]["waiting"] == 1)
            rejected = single_slot_server.http.post("/api/generate", json={"model": "tiny", "prompt": "Hi"})
        wait_until(lambda: single_slot_server.get_stats()["engine"]["waiting"] == 0)
    single_slot_server.wait_until_idle()

    assert (rejected.status_code, rejected.json()["error"][:30]) == (503, "server busy, please try again.")
    assert single_slot_server.get_stats()["engine"]["prompt_tokens"] > before
    assert generate_tokens(single_slot_server, "y" * 100)[1] < 10, "the queued prompt was prefilled"
    single_slot_server.post("/api/generate", model="tiny", keep_alive=0)
    assert single_slot_server.http.get("/api/ps").json() == {"models": []}


@pytest.mark.parametrize("path", ["/api/generate", "/v1/completions"])
def test_a_killed_worker_fails_its_stream_and_the_next_request_succeeds(server, path):
    with server.http.stream("POST", path, json=UNBOUNDED_REQUEST | {"stream": True}) as response:
        lines = response.iter_lines()
        next(lines)
        loaded = server.http.get("/api/ps").json()["models"]
        os.kill(next(model["pid"] for model in loaded if model["name"] == "tiny:latest"), signal.SIGKILL)
        last = [line for line in lines if line][-1]

    assert '"error"' in last
    assert "SIGKILL" in last
    assert len(generate_tokens(server, "Hi")[0]) > 40


def test_sigterm_drains_requests_and_stops_all_workers(store, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        name = f"puna-test-{os.getpid()}"
        manager.bind(f"\0{name}")
        manager.settimeout(60)
        with run_server(tmp_path, PUNA_MODELS=store, NOTIFY_SOCKET=f"@{name}") as server:
            assert manager.recv(100) == b"READY=1"
            with server.http.stream(
                "POST", "/api/generate", json=UNBOUNDED_REQUEST | {"options": {"num_predict": 1500}}
            ) as response:
                workers = psutil.Process(server.process.pid).children()
                server.process.terminate()
                last = json.loads(list(response.iter_lines())[-1])
            server.process.wait(60)

    assert last["eval_count"] == 1500
    assert workers
    assert not any(worker.is_running() for worker in workers)


def test_metrics_count_requests_and_tokens(server):
    def read_metrics():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return Counter({(s.name, *s.labels.values()): s.value for family in families for s in family.samples})

    before = read_metrics()
    assert server.post("/api/generate", model="hello", prompt="Hi", stream=False)["response"] == HELLO
    server.http.post("/api/generate", json={"model": "absent"})
    after = read_metrics()

    assert after["puna_model_memory_bytes", "hello:latest"] > 10**7
    change = after - before
    assert (
        change["puna_http_requests_total", "hello:latest", "/api/generate", "200"]
        == change["puna_http_requests_total", "", "/api/generate", "404"]
        == 1
    )
    assert change["puna_reply_tokens_total", "hello:latest"] == 4
    assert change["puna_first_token_seconds_count", "hello:latest"] == 1


def build_random_request(rng):
    text = "".join(rng.choices(["in ", "the ", "é", "\n", "thin "], k=rng.randrange(1, 60)))
    limit = rng.randrange(1, 20)
    messages = [{"role": "user", "content": text}]
    path, body = rng.choice(
        [
            ("/api/generate", {"prompt": text}),
            ("/api/generate", {"prompt": text, "format": "json"}),
            ("/api/generate", {"prompt": text * 100, "options": {"num_ctx": 64}}),
            ("/api/chat", {"messages": messages, "logprobs": True, "top_logprobs": 2}),
            ("/api/chat", {"messages": 5}),
            ("/api/tokenize", {"text": text}),
            ("/v1/chat/completions", {"messages": messages, "n": 2}),
            ("/v1/chat/completions", {"model": "caller", "messages": messages, "tools": [WEATHER_TOOL]}),
            ("/v1/completions", {"prompt": text, "stop": ["e"]}),
            ("/v1/responses", {"input": text}),
            ("/v1/messages", {"messages": messages, "max_tokens": limit}),
        ]
    )
    return path, {"model": "tiny", "stream": rng.random() < 0.6, "options": {"num_predict": limit}} | body


def test_soak_has_no_errors_and_no_leaks(store, tmp_path):
    def send_random_request(seed):
        rng = random.Random(seed)
        with open_request(server, *build_random_request(rng)) as connection:
            if (draw := rng.random()) < 0.3:
                return connection.recv(1)[:0] if draw < 0.15 else b""
            reply = connection.makefile("rb").read()
        assert reply[9:12] == b"400" or (
            reply[9:12] == b"200" and b'"error":"' not in reply and b'"error":{' not in reply
        ), reply
        return reply[9:12]

    def run_soak(seeds):
        with ThreadPoolExecutor(12) as pool:
            outcomes = Counter(pool.map(send_random_request, seeds))
        server.wait_until_idle()
        return outcomes, get_process_tree_rss(server.process.pid)

    with run_server(tmp_path, PUNA_MODELS=store, PUNA_PREFIX_CACHE=0) as server:
        _, warm_rss = run_soak(range(500))
        outcomes, final_rss = run_soak(range(500, 2000))
        stats = server.get_stats()
        metrics = server.http.get("/metrics").text

    assert min(outcomes[b"200"], outcomes[b"400"], outcomes[b""]) > 100
    assert 'status="5' not in metrics
    assert (stats["crashes"], stats["engine"]["cache_bytes"]) == (0, 0)
    assert final_rss < 1.1 * warm_rss
    assert "Traceback" not in server.log
