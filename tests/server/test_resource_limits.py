"""The server's whole process tree under cgroup, address-space and PUNA_MAX_MEMORY limits, and beside large inputs."""

import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypedDict

import msgspec
import psutil
import pytest

from puna.checkpoint.loader import open_checkpoint
from puna.formats.gguf import write_gguf
from puna.models.task import PoolingType
from puna.server.api.native.tokens import MAX_TEXT_BYTES
from puna.server.schemas.parsing import MAX_BODY_BYTES, MAX_ITEMS, MAX_VALUES
from tests.server.test_connections import GENERATE_HEADERS, run_patched_server
from tests.server.test_grammar_isolation import BODY, ENDLESS_BODY, list_worker_ids
from tests.server.test_input_limits import MAX_MEMORY_BYTES, assert_memory_within_limit, get_private_bytes
from tests.support.model_store import SUPPRESS_EOS_BIAS, add_model
from tests.support.server import get_process_tree_rss, run_server, wait_until
from tests.support.tiny import write_tiny_directory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and these resource limits require Linux")

# The compiler's memory grows with the number of symbols. It needs about 130 MB for these.
LARGE_GRAMMAR = "%llguidance {}\nstart: " + '"a"? ' * 150_000
EXPENSIVE_SCHEMA = {"type": "integer", "multipleOf": 999999937}


@contextmanager
def install_startup_code(directory, code):
    """Execute `code` at the start of every Python process that is created in the block."""
    (directory / "sitecustomize.py").write_text(code)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PYTHONPATH", str(directory), prepend=":")
        yield


@contextmanager
def run_server_in_cgroup(directory, store):
    """Run a server that reads a fake cgroup with `MAX_MEMORY_BYTES`, whose usage follows its process tree."""
    cgroup = directory / "sys/fs/cgroup"
    cgroup.mkdir(parents=True)
    (cgroup / "memory.max").write_text(str(MAX_MEMORY_BYTES))
    (directory / "proc/self").mkdir(parents=True)
    (directory / "proc/self/cgroup").write_text("0::/\n")
    (directory / "proc/self/mountinfo").write_text("30 25 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n")
    (directory / "proc/meminfo").write_text("MemAvailable: 16000000 kB\n")
    is_finished = threading.Event()

    def update_usage():
        while not is_finished.wait(0.02):
            (cgroup / "next").write_text(str(get_private_bytes(server)))
            (cgroup / "next").replace(cgroup / "memory.current")

    code = f"import pathlib; from puna.system import procfs; procfs.ROOT = pathlib.Path({str(directory)!r})"
    with (
        install_startup_code(directory, code),
        run_server(directory, PUNA_MODELS=store, PUNA_BACKEND="cpu") as server,
        ThreadPoolExecutor(1) as executor,
    ):
        executor.submit(update_usage)
        try:
            yield server
        finally:
            is_finished.set()


@contextmanager
def assert_stream_continues(server):
    body = ENDLESS_BODY | {"logit_bias": SUPPRESS_EOS_BIAS}
    is_finished = threading.Event()

    def read_lines():
        for line in lines:
            assert "error" not in json.loads(line)
            if is_finished.is_set():
                return
        pytest.fail("the stream ended")

    with server.http.stream("POST", "/api/generate", json=body) as response, ThreadPoolExecutor(1) as executor:
        lines = response.iter_lines()
        reader = executor.submit(read_lines)
        try:
            yield
        finally:
            is_finished.set()
    reader.result()


def test_large_requests_under_an_address_space_limit_do_not_end_another_stream(tmp_path, store):
    statement = "resource.setrlimit(resource.RLIMIT_AS, (1_200_000 << 10,) * 2)"
    with run_patched_server(tmp_path, store, statement, PUNA_BACKEND="cpu") as server, assert_stream_continues(server):
        assert set(server.post("/api/generate", **BODY, regex="a{3000}")["response"]) == {"a"}
        assert server.http.post("/api/generate", json=BODY | {"regex": "a{1000000000}"}).status_code == 400
        assert server.http.post("/api/tokenize", json={"model": "tiny", "text": "ab c " * 2_000_000}).status_code == 400
        unit_ids = server.post("/api/tokenize", model="tiny", text="ab c ")["tokens"]
        assert server.post("/api/tokenize", model="tiny", text="ab c " * 100_000)["tokens"] == unit_ids * 100_000


def test_cgroup_limit_bounds_bodies_and_concurrent_checks(tmp_path, store):
    with run_server_in_cgroup(tmp_path, store) as server, assert_memory_within_limit(server):
        server.post("/api/generate", **BODY)
        response = server.http.post("/api/generate", json=BODY | {"prompt": "🦙" + "a" * 30_000_000})
        assert response.status_code == 507
        assert "the control group's memory limit of 350 MB" in response.text
        with ThreadPoolExecutor(8) as executor:
            assert all(executor.map(lambda _: server.post("/api/check", model="tiny")["ok"], range(8)))


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory, store):
    variables = {"PUNA_MODELS": store, "PUNA_MAX_MEMORY": MAX_MEMORY_BYTES, "PUNA_BACKEND": "cpu"}
    with run_server(tmp_path_factory.mktemp("limited"), **variables) as server:
        yield server
    assert "Traceback" not in server.log


def test_grammar_that_needs_more_than_the_free_memory_is_rejected_with_sizes(limited_server):
    assert limited_server.post("/api/generate", **BODY, regex="b{3}")["response"] == "bbb"
    worker_ids = list_worker_ids(limited_server)
    with assert_memory_within_limit(limited_server):
        response = limited_server.http.post("/api/generate", json=BODY | {"grammar": LARGE_GRAMMAR})

    assert response.status_code == 507, response.text
    assert "Compiling the grammar or schema needs" in response.text and "PUNA_MAX_MEMORY of 350 MB" in response.text
    assert limited_server.post("/api/generate", **BODY, regex="c{3}")["response"] == "ccc"
    assert list_worker_ids(limited_server) == worker_ids


def test_unsent_bodies_reserve_no_memory(limited_server):
    with ExitStack() as stack:
        for _ in range(8):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", limited_server.port)))
            connection.sendall(GENERATE_HEADERS % MAX_BODY_BYTES + b"{")
        body = {"model": "tiny", "padding": "a" * 10_000_000}
        assert limited_server.http.post("/api/show", json=body, timeout=50).status_code == 200


def test_rejected_body_returns_its_memory(limited_server):
    server_process = psutil.Process(limited_server.process.pid)
    idle_bytes = server_process.memory_info().rss
    response = limited_server.http.post("/api/generate", json=BODY | {"prompt": "the sky " * 1_500_000})

    assert "exceeds the context length" in response.text
    wait_until(lambda: server_process.memory_info().rss < idle_bytes + 8_000_000)


def test_detokenizing_the_most_ids_joins_characters_across_chunks(server):
    ids = server.post("/api/tokenize", model="tiny", text="é")["tokens"]
    assert len(ids) == 2
    repeat_count = MAX_VALUES // 2 - 10
    text = server.post("/api/detokenize", model="tiny", tokens=[ids[1], *ids * repeat_count])["text"]

    assert text == "\ufffd" + "é" * repeat_count


def test_20000_embedding_inputs_fit(limited_server, store, tmp_path):
    checkpoint = open_checkpoint(write_tiny_directory(tmp_path / "source", hidden_size=384, num_hidden_layers=1))
    with (tmp_path / "wide.gguf").open("wb") as file:
        write_gguf(file, checkpoint.metadata | {"llama.pooling_type": int(PoolingType.LAST)}, checkpoint.tensors)
    add_model(store, "wide-embedder", tmp_path / "wide.gguf")
    try:
        expected = limited_server.post("/api/embed", model="wide-embedder", input=["a", "b"])["embeddings"]
        with assert_memory_within_limit(limited_server):
            body = {"model": "wide-embedder", "input": ["a", "b"] * 10_000}
            content = limited_server.http.post("/api/embed", json=body).raise_for_status().content
    finally:
        limited_server.http.request("DELETE", "/api/delete", json={"model": "wide-embedder"})

    rows = msgspec.json.decode(content, type=TypedDict("Reply", {"embeddings": list[msgspec.Raw]}))["embeddings"]
    assert len(rows) == 20_000
    for parity in (0, 1):
        (row,) = set(map(bytes, rows[parity::2]))
        assert json.loads(row) == expected[parity]


def test_cached_prefixes_leave_memory_for_other_requests(tmp_path):
    # Each token takes 64 KiB of KV cache, so the prompts together exceed the limit.
    shape = {"num_hidden_layers": 8, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
    add_model(tmp_path / "store", "tiny", write_tiny_directory(tmp_path / "source", **shape))
    with run_server(tmp_path, PUNA_MAX_MEMORY=MAX_MEMORY_BYTES, PUNA_BACKEND="cpu") as server:
        for first_id in range(10, 34):
            server.post("/api/logits", model="tiny", tokens=[first_id] * 128)

        assert server.get_stats()["engine"]["remembered"] > 2
        assert get_process_tree_rss(server.process.pid) < 0.8 * MAX_MEMORY_BYTES


@pytest.mark.parametrize(("allocated_megabytes", "expected_status"), [(120, 200), (600, 507)])
def test_subprocess_reserves_memory_as_it_grows(tmp_path, store, allocated_megabytes, expected_status):
    code = (
        "import sys, time\n"
        "if 'puna.server.subprocess_task' in sys.orig_argv:\n"
        f"    blocks = [time.sleep(0.005) or b'x' * 1_000_000 for _ in range({allocated_megabytes})]\n"
    )
    with (
        install_startup_code(tmp_path, code),
        run_server(tmp_path, PUNA_MODELS=store, PUNA_MAX_MEMORY=MAX_MEMORY_BYTES) as server,
        assert_memory_within_limit(server),
    ):
        response = server.http.post("/api/check", json={"model": "tiny"})

    assert response.status_code == expected_status, response.text
    assert ("PUNA_MAX_MEMORY of 350 MB" in response.text) == (expected_status == 507)


@pytest.mark.parametrize(
    ("path", "create_fields"),
    [
        pytest.param("/api/tokenize", lambda index: {"text": "ab c " * (MAX_TEXT_BYTES // 5)}, id="texts"),
        pytest.param("/api/generate", lambda index: {"format": EXPENSIVE_SCHEMA | {"minimum": index}}, id="schemas"),
    ],
)
def test_eight_expensive_requests_do_not_block_a_short_one(server, path, create_fields):
    server.post("/api/generate", **BODY, regex="b+")
    with ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(8)]
        for index, connection in enumerate(connections):
            content = json.dumps(BODY | create_fields(index)).encode()
            connection.sendall((GENERATE_HEADERS % len(content)).replace(b"/api/generate", path.encode()) + content)
        wait_until(lambda: server.get_stats()["requests"] == 8)

        assert server.post("/api/generate", **BODY, regex="d{3}")["response"] == "ddd"
        assert server.get_stats()["requests"] > 4  # with four threads in FIFO order, five would have finished
    server.wait_until_idle()


def test_health_answers_while_the_most_messages_are_parsed(tmp_path, store):
    """The parser blocks until /health has answered, so the test deadlocks if both use the event loop."""
    started_path = tmp_path / "started"
    statement = (
        "import os, pathlib, time; from puna.server.schemas import parsing; convert = parsing.convert_body; "
        f"path = pathlib.Path({str(started_path)!r}); "
        "parsing.convert_body = lambda *arguments: "
        "(path.touch(), all(iter(lambda: time.sleep(0.01) or path.exists(), False)), convert(*arguments))[2]"
    )
    body = {"model": "missing", "messages": [{"role": "user", "content": "x"}] * MAX_ITEMS["messages"]}
    with run_patched_server(tmp_path, store, statement) as server, ThreadPoolExecutor(1) as executor:
        large_request = executor.submit(server.http.post, "/api/chat", json=body)
        wait_until(started_path.exists)
        try:
            assert server.http.get("/health", timeout=30).status_code == 200
        finally:
            started_path.unlink()
        assert large_request.result().status_code == 404
