"""Limits on connections, and clients or workers that stall."""

import json
import os
import signal
import socket
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.support import server as server_support
from tests.support.model_store import HELLO, SUPPRESS_EOS_BIAS
from tests.support.server import run_server, wait_until

GENERATE_HEADERS = b"POST /api/generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@contextmanager
def run_patched_server(directory, store, statement, **variables):
    """Run a server that executes `statement` before it starts."""
    program = (
        f"import resource; from puna.server import connections; {statement}; from puna.cli.main import main; main()"
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(server_support, "PUNA_COMMAND", [sys.executable, "-c", program])
        with run_server(directory, PUNA_MODELS=store, **variables) as server:
            yield server
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def short_timeout_server(tmp_path_factory, store):
    statement = "connections.CLIENT_TIMEOUT_SECONDS = 2"
    with run_patched_server(tmp_path_factory.mktemp("timeout"), store, statement) as server:
        yield server


def open_connection(server, data=b""):
    connection = socket.socket()
    connection.settimeout(60)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(data)
    return connection


def encode_stream_request(num_predict, top_logprobs=20):
    body = {"model": "tiny", "prompt": "Hi", "logprobs": True, "top_logprobs": top_logprobs, "shift": True}
    content = json.dumps(body | {"logit_bias": SUPPRESS_EOS_BIAS, "options": {"num_predict": num_predict}}).encode()
    return GENERATE_HEADERS % len(content) + content


def read_status(connection):
    return int(connection.recv(4096).split()[1])


def test_health_answers_with_more_idle_connections_than_file_descriptors(tmp_path, store):
    statement = "resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))"
    with run_patched_server(tmp_path, store, statement) as server, ExitStack() as stack:
        for _ in range(15):
            for _ in range(20):
                stack.enter_context(open_connection(server))
            assert read_status(stack.enter_context(open_connection(server, HEALTH_REQUEST))) == 200
        assert server.post("/api/generate", model="hello", prompt="Hi", stream=False)["response"] == HELLO


def test_connection_beyond_the_limit_gets_503_if_all_others_are_active(tmp_path, store):
    with run_patched_server(tmp_path, store, "connections.MAX_CONNECTIONS = 1") as server:
        content = json.dumps(
            {"model": "tiny", "prompt": "Hi", "shift": True, "logit_bias": SUPPRESS_EOS_BIAS}
            | {"options": {"num_predict": 10**9}}
        ).encode()
        with open_connection(server, GENERATE_HEADERS % len(content) + content) as connection:
            assert read_status(connection) == 200
            response = server.http.get("/health")
        assert response.status_code == 503 and "limit of 1 connections" in response.text
        wait_until(lambda: server.http.get("/health").is_success)


def test_incomplete_requests_get_408(short_timeout_server):
    with ExitStack() as stack:
        prefixes = (b"", HEALTH_REQUEST[:-2], GENERATE_HEADERS % 100 + b"{")
        connections = [stack.enter_context(open_connection(short_timeout_server, prefix)) for prefix in prefixes]
        assert [read_status(connection) for connection in connections] == [408] * 3


@pytest.mark.parametrize("prefix", [HEALTH_REQUEST[:-2] + b"X: ", GENERATE_HEADERS % 10**6], ids=["headers", "body"])
def test_single_bytes_do_not_extend_the_timeout(short_timeout_server, prefix):
    def is_closed():
        try:
            connection.sendall(b"x")
        except ConnectionError:
            return True
        return False

    with open_connection(short_timeout_server, prefix) as connection:
        wait_until(is_closed)


def test_oversized_headers_get_431(short_timeout_server):
    assert short_timeout_server.http.get("/health", headers={"X-Padding": "x" * 60_000}).status_code == 200
    assert short_timeout_server.http.get("/health", headers={"X-Padding": "x" * 66_000}).status_code == 431
    with open_connection(short_timeout_server, HEALTH_REQUEST[:-2] + b"X: " + b"x" * 66_000) as connection:
        assert read_status(connection) == 431


def test_stalled_reader_is_disconnected(short_timeout_server):
    with open_connection(short_timeout_server, encode_stream_request(10**9)):
        wait_until(lambda: "client read nothing for 2 seconds" in short_timeout_server.log, timeout=120)
        short_timeout_server.wait_until_idle()


def test_stalled_reader_does_not_block_model_load(tmp_path, store):
    statement = "connections.CLIENT_TIMEOUT_SECONDS = 1000"
    with (
        run_patched_server(tmp_path, store, statement, PUNA_MAX_LOADED_MODELS=1) as server,
        open_connection(server, encode_stream_request(4000)) as connection,
    ):
        assert read_status(connection) == 200
        assert server.post("/api/generate", model="hello", prompt="Hi", stream=False)["response"] == HELLO
        reply = bytearray()
        while not reply.endswith(b"0\r\n\r\n"):
            data = connection.recv(1 << 20)
            assert data
            reply += data
        assert b'"eval_count":4000' in reply


def test_stopped_worker_is_reported_and_replaced(short_timeout_server):
    server = short_timeout_server
    body = {"model": "hello", "prompt": "Hi", "stream": False}
    server.post("/api/generate", model="tiny", keep_alive=0)
    server.post("/api/generate", **body)
    for worker in psutil.Process(server.process.pid).children():
        with suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGSTOP)
    content = json.dumps(body).encode()
    with open_connection(server, GENERATE_HEADERS % len(content) + content) as connection:
        wait_until(lambda: server.http.get("/health").json()["status"] == "degraded")
        assert read_status(connection) == 500  # later than the client timeout, which does not limit the server's work
    assert "hung (stopped by a signal" in server.log
    wait_until(lambda: server.http.get("/health").json()["status"] == "ok")
    assert server.http.get("/health").json()["hangs"] >= 1
    assert server.post("/api/generate", **body)["response"] == HELLO
