"""`puna serve --ray` on two nodes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from puna.store import ModelConfig, ModelName, ResolvedModel, Store, open_store_writer
from tests.support import tiny
from tests.support.cluster import start_puna_server, start_two_nodes, stream_chat
from tests.support.server import wait_until
from tests.support.stores import list_verified_blobs, put_model, run_puna

TIMEOUT_SECONDS = 300  # restarting a replica takes minutes on a loaded machine


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    head = Store(directory / "head")
    node = Store(directory / "node")
    gguf = tiny.write_tiny_gguf(directory / "tiny.gguf", max_position_embeddings=65536)
    put_model(head, "tiny", gguf.read_bytes(), template="")
    put_model(node, "tiny", b"the node's own model")
    with open_store_writer(head) as writer:
        resolved_model = ResolvedModel(name="directory", weights=str(gguf.with_suffix(".source")))
        writer.save_model(ModelName.parse("directory"), resolved_model, ModelConfig())
    return head, node


@pytest.fixture(scope="module")
def client(stores):
    pytest.importorskip("ray")
    with (
        start_two_nodes(*stores) as (address, env),
        start_puna_server(env, "--ray", address, "--replicas", "2", "--preload", "tiny") as client,
    ):
        yield client


def join_content(lines):
    return "".join(line["message"]["content"] for line in lines)


def count_requests(client):
    return client.get("/api/stats").json()["requests"]


def get_worker_pids(client):
    return {model["pid"] for model in client.get("/api/ps").json()["models"]}


def stream_without_eos(client, prompt):
    """Yield the lines of a completion whose EOS tokens are suppressed."""
    body = {"model": "tiny", "prompt": prompt, "max_tokens": 60_000, "stream": True, "logit_bias": {0: -100, 2: -100}}
    with client.stream("POST", "/v1/completions", json=body) as response:
        yield from filter(None, response.iter_lines())


def test_preloaded_model_is_on_every_replica_and_never_expires(client):
    models = client.get("/api/ps").json()["models"]
    assert [model["name"] for model in models] == ["tiny:latest"] * 2
    assert all(int(model["expires_at"][:4]) > 2100 for model in models)


def test_node_fetches_missing_models_and_keeps_its_local_models(client, stores):
    head, node = stores
    assert len(get_worker_pids(client)) == 2
    assert node.find_blob(head.get_model("tiny").manifest.layers[0].digest) and list_verified_blobs(node)
    local_model = node.get_model("tiny")
    assert node.read_layer(local_model, local_model.manifest.layers[0]) == b"the node's own model"


def test_model_directory_matches_its_gguf_on_both_nodes(client):
    for index in range(8):
        replies = {
            join_content(stream_chat(client, model, f"Question {index}", num_predict=8))
            for model in ("tiny", "directory")
        }
        assert len(replies) == 1
    client.post("/api/generate", json={"model": "directory", "keep_alive": 0})
    assert {model["name"] for model in client.get("/api/ps").json()["models"]} == {"tiny:latest"}


def test_corrupt_blob_is_not_stored_on_a_node(client, stores):
    head, node = stores
    valid_model = head.get_model("tiny")
    weights = head.get_blob_path(valid_model, valid_model.manifest.layers[0]).read_bytes()
    model = put_model(head, "corrupt", weights + bytes(32))
    layer = model.manifest.layers[0]
    with head.get_blob_path(model, layer).open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"x")

    assert client.post("/api/generate", json={"model": "corrupt"}).status_code == 422
    assert not node.find_blob(layer.digest)
    client.post("/api/generate", json={"model": "corrupt", "keep_alive": 0})


def test_errors_and_tokenizer_calls_are_forwarded(client):
    (line,) = stream_chat(client, "tiny", "word " * 100, num_ctx=64)
    assert "64" in line["error"] and "Traceback" not in line["error"]
    tokens = client.post("/api/tokenize", json={"model": "tiny", "text": "in the"}).json()["tokens"]
    assert "in the" in client.post("/api/detokenize", json={"model": "tiny", "tokens": tokens}).text


def test_follow_up_turns_hit_the_prefix_cache(client):
    hits = 0
    for index in range(20):
        question = f"{index} " * 100
        first = list(stream_chat(client, "tiny", question, num_predict=2))[-1]
        second = list(stream_chat(client, "tiny", question, "Yes.", "And then?", num_predict=2))[-1]
        hits += second.get("prompt_cached_count", 0) > 0.8 * first["prompt_eval_count"]
    assert hits >= 18


def test_the_cache_salt_reaches_the_replica(client):
    body = {"model": "tiny", "tokens": [7, 8] * 40}

    replies = [client.post("/api/logits", json=body | {"cache_salt": salt}).json() for salt in "abcabc"]

    assert [reply["cached_tokens"] for reply in replies] == [0, 0, 0, 79, 79, 79]


def test_closing_a_stream_frees_its_replica(client):
    before = client.get("/api/stats").json()["engine"]["reply_tokens"]
    with closing(stream_without_eos(client, "Go on")) as lines:
        next(lines)
        wait_until(lambda: count_requests(client) == 1, TIMEOUT_SECONDS)
    wait_until(lambda: not count_requests(client), TIMEOUT_SECONDS)
    assert client.get("/api/stats").json()["engine"]["reply_tokens"] - before < 50_000


def test_health_reports_a_replicas_hung_worker(client):
    psutil.Process(min(get_worker_pids(client))).suspend()

    wait_until(lambda: client.get("/health").json()["hangs"] == 1, TIMEOUT_SECONDS)
    client.post("/api/generate", json={"model": "tiny"}).raise_for_status()


def test_killing_a_replica_fails_only_its_own_streams(client):
    before = get_worker_pids(client)
    replica_process = psutil.Process(min(before)).parent()
    count = 16
    stop_reading = threading.Event()
    all_streaming = threading.Barrier(count + 1)
    failures = []

    def read_stream(index):
        with closing(stream_without_eos(client, f"Story {index}")) as lines:
            next(lines)
            all_streaming.wait()
            for line in lines:
                if '"error"' in line:
                    failures.append(line)
                if stop_reading.is_set():
                    break

    with ThreadPoolExecutor(count) as pool:
        readers = [pool.submit(read_stream, index) for index in range(count)]
        try:
            all_streaming.wait(200)
            replica_process.kill()
            # These requests precede Ray's detection of the failure, and half of them are routed to the dead replica.
            assert all(list(stream_chat(client, "tiny", f"New {n}", num_predict=1))[-1]["done"] for n in range(8))
            wait_until(lambda: len(failures) + count_requests(client) == count, TIMEOUT_SECONDS)
        finally:
            stop_reading.set()
    assert not any(reader.exception() for reader in readers)
    assert 0 < len(failures) < count and all("replica that was running tiny:latest died" in line for line in failures)

    def has_new_worker():
        client.post("/api/generate", json={"model": "tiny"})
        return get_worker_pids(client) - before

    wait_until(has_new_worker, TIMEOUT_SECONDS)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--replicas", "2"], "needs --ray"), (["--ray", "local", "--replicas", "3-2"], "Write a count such as 4")],
)
def test_invalid_flag_error_names_the_flag(stores, flags, message):
    result = run_puna(stores[0], "serve", *flags)
    assert result.returncode == 1 and message in result.stderr
