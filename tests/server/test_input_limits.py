"""Large requests: stated limits, batching, and the memory of the server's process tree under PUNA_MAX_MEMORY."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest

from puna.server.api.native.tokens import MAX_TEXT_BYTES
from puna.server.schemas.parsing import MAX_CONTAINERS, MAX_ITEMS
from tests.support.model_store import add_model
from tests.support.server import run_server, wait_until
from tests.support.tiny import write_tiny_directory

MAX_MEMORY_BYTES = 350_000_000
MESSAGE = {"role": "user", "content": "x"}


def get_private_bytes(server):
    total_bytes = 0
    root = psutil.Process(server.process.pid)
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):
            memory = process.memory_info()
            total_bytes += memory.rss - getattr(memory, "shared", 0)
    return total_bytes


@contextmanager
def assert_memory_within_limit(server):
    samples = []
    is_finished = threading.Event()

    def sample_memory():
        while not is_finished.wait(0.02):
            samples.append(get_private_bytes(server))

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(sample_memory)
        try:
            yield
        finally:
            is_finished.set()
    future.result()
    assert max(samples, default=0) <= MAX_MEMORY_BYTES


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limited")
    add_model(directory / "store", "long", write_tiny_directory(directory / "long", max_position_embeddings=131_072))
    with run_server(directory, PUNA_MAX_MEMORY=MAX_MEMORY_BYTES, PUNA_BACKEND="cpu") as server:
        yield server


@pytest.mark.parametrize(
    ("path", "field", "item"),
    [
        ("/api/chat", "messages", MESSAGE),
        ("/v1/messages", "messages", MESSAGE),
        ("/v1/responses", "input", MESSAGE),
        ("/v1/chat/completions", "tools", {"function": {"name": "f"}}),
        ("/api/embed", "input", "a"),
        ("/api/rerank", "documents", "a"),
    ],
)
def test_too_many_items_are_rejected_before_the_model_is_resolved(server, path, field, item):
    limit = MAX_ITEMS[field]

    response = server.http.post(path, json={"model": "missing", field: [item] * (limit + 1)})

    assert response.status_code == 400
    assert f"`{field}` has {limit + 1:,} items, and the limit is {limit:,}" in response.text


def test_too_much_text_to_tokenize_is_rejected(server):
    response = server.http.post("/api/tokenize", json={"model": "tiny", "text": "é" * (MAX_TEXT_BYTES // 2 + 1)})

    assert response.status_code == 400
    assert "the limit is 8,000,000" in response.text


def test_punctuation_inside_strings_is_not_counted_as_values(server):
    body = {"model": "tiny", "ignored": '{[\\",' * (MAX_CONTAINERS + 1), "text": "a"}

    assert len(server.post("/api/tokenize", **body)["tokens"]) == 1


def test_nested_body_is_rejected_without_being_decoded(limited_server):
    body = b'{"model":"long","x":[' + b",".join([b'{"":' * 90 + b"0" + b"}" * 90] * 30_000) + b"]}"

    with assert_memory_within_limit(limited_server):
        response = limited_server.http.post("/api/show", content=body)

    assert response.status_code == 400
    assert "200,000 objects and arrays" in response.text


def test_body_that_can_never_fit_is_rejected_with_sizes(limited_server):
    with assert_memory_within_limit(limited_server):
        response = limited_server.http.post("/api/generate", json={"model": "long", "prompt": "🦙" + "a" * 30_000_000})

    assert response.status_code == 507
    assert "needs 480 MB of memory" in response.text
    assert "PUNA_MAX_MEMORY of 350 MB" in response.text


def test_concurrent_tokenization_fits_and_returns_its_memory(limited_server):
    unit_ids = limited_server.post("/api/tokenize", model="long", text="ab c ")["tokens"]
    idle_bytes = get_private_bytes(limited_server)

    def tokenize_text(repeat_count):
        tokens = limited_server.post("/api/tokenize", model="long", text="ab c " * repeat_count)["tokens"]
        return tokens == unit_ids * repeat_count

    with assert_memory_within_limit(limited_server), ThreadPoolExecutor(2) as executor:
        assert all(executor.map(tokenize_text, [240_000, 40_000]))
    wait_until(lambda: get_private_bytes(limited_server) < idle_bytes + 30_000_000)


def test_rejected_prompt_fits(limited_server):
    with assert_memory_within_limit(limited_server):
        response = limited_server.http.post("/api/generate", json={"model": "long", "prompt": "1 2 3 4 5 " * 99_000})

    assert response.status_code == 400
    assert "exceeds the context length" in response.text


def test_concurrent_checks_wait_for_memory(limited_server):
    with assert_memory_within_limit(limited_server), ThreadPoolExecutor(6) as executor:
        results = list(executor.map(lambda _: limited_server.post("/api/check", model="long"), range(6)))

    assert all(result["ok"] for result in results)


def test_batched_embeddings_keep_their_order_and_load_once(server, embedder):
    texts = [str(number) for number in range(520)]
    expected = server.post("/api/embed", model=embedder, input=[texts[0], texts[511], texts[512], texts[519]])
    load_count = server.get_stats()["loads"]

    reply = server.post("/v1/embeddings", model=embedder, input=texts, keep_alive=0)

    assert [item["index"] for item in reply["data"]] == list(range(520))
    rows = [reply["data"][index]["embedding"] for index in (0, 511, 512, 519)]
    np.testing.assert_allclose(rows, expected["embeddings"], atol=1e-3)
    assert reply["usage"]["prompt_tokens"] >= 3 * 520
    assert server.get_stats()["loads"] == load_count


def test_error_in_a_later_batch_names_the_index_in_the_request(server, embedder):
    body = {"model": embedder, "input": ["a"] * 513 + ["word " * 300], "truncate": False}

    assert "input 513 has more tokens" in server.http.post("/api/embed", json=body).text


def test_cancelled_rerank_stops_within_a_batch(server, reranker):
    server.post("/api/rerank", model=reranker, query="q", documents=["d"])
    body = json.dumps({"model": reranker, "query": "ab" * 50_000, "documents": ["d"] * 30_000}).encode()
    step_count = server.get_stats()["engine"]["steps"]

    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        header = b"POST /api/rerank HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
        connection.sendall(header + body)
        wait_until(lambda: server.get_stats()["engine"]["steps"] > step_count)

    server.wait_until_idle()
    assert len(server.post("/api/rerank", model=reranker, query="q", documents=["d"])["results"]) == 1
    assert server.get_stats()["engine"]["steps"] < step_count + 1000


def test_tokenizing_and_counting_load_no_weights(store, tmp_path):
    chat = {"model": "tiny", "messages": [MESSAGE], "max_tokens": 1}
    with run_server(tmp_path, PUNA_MODELS=store, PUNA_MAX_LOADED_MODELS=1) as server:
        server.post("/api/generate", model="hello")

        tokens = server.post("/api/tokenize", model="tiny", text="in the")["tokens"]
        assert server.post("/api/detokenize", model="tiny", tokens=tokens)["text"] == "in the"
        token_count = server.post("/v1/messages/count_tokens", **chat)["input_tokens"]

        assert [model["name"] for model in server.http.get("/api/ps").json()["models"]] == ["hello:latest"]
        assert server.get_stats()["loads"] == 1
        assert server.post("/v1/messages", **chat)["usage"]["input_tokens"] == token_count
        assert server.post("/api/tokenize", model="tiny", text="in the")["tokens"] == tokens
        assert len(psutil.Process(server.process.pid).children()) == 1
