"""The log lines and metrics of requests that are cancelled, run no model, or never reach the application."""

import json
from contextlib import ExitStack

import pytest

from tests.server.test_connections import (
    GENERATE_HEADERS,
    HEALTH_REQUEST,
    open_connection,
    read_status,
    run_patched_server,
)
from tests.server.test_grammar_isolation import ENDLESS_BODY
from tests.server.test_observability import read_metrics, wait_for_log_entry
from tests.support.model_store import SUPPRESS_EOS_BIAS
from tests.support.server import wait_until

STREAM_BODY = ENDLESS_BODY | {"prompt": "abcde", "raw": True, "logit_bias": SUPPRESS_EOS_BIAS}


@pytest.fixture(scope="module")
def server(tmp_path_factory, store):
    statement = "connections.CLIENT_TIMEOUT_SECONDS = 2"
    with run_patched_server(tmp_path_factory.mktemp("log"), store, statement, PUNA_LOG_FORMAT="json") as server:
        yield server


def test_cancelled_reply_reports_its_tokens(server):
    prompt_ids = server.post("/api/tokenize", model="tiny", text="abcde")["tokens"]
    with server.http.stream("POST", "/api/generate", json=STREAM_BODY, headers={"X-Request-Id": "cancelled"}) as stream:
        lines = stream.iter_lines()
        for _ in range(20):
            next(lines)

    entry = wait_for_log_entry(server, request_id="cancelled")
    assert (entry["input_tokens"], entry["cached_tokens"]) == (len(prompt_ids), 0)
    assert entry["output_tokens"] >= 20 and "queue_seconds" in entry
    assert read_metrics(server)["puna_request_tokens_total", "output", "tiny:latest"] == entry["output_tokens"]


def test_counting_tokens_changes_no_token_or_latency_metric(server):
    reply = server.post("/v1/messages/count_tokens", model="hello", messages=[{"role": "user", "content": "Hi"}])

    assert wait_for_log_entry(server, model="hello:latest")["input_tokens"] == reply["input_tokens"]
    names = {name for (name, *labels), value in read_metrics(server).items() if "hello:latest" in labels and value}
    assert names and all(name.startswith("puna_http_request") for name in names)


@pytest.mark.parametrize(
    ("requests", "status", "cause"),
    [
        ([b"BAD METHOD / HTTP/1.1\r\n\r\n"], 400, "invalid_request"),
        ([HEALTH_REQUEST[:-2], GENERATE_HEADERS % 100 + b"{"], 408, "client_timeout"),
    ],
)
def test_malformed_or_incomplete_request_is_counted_once(server, requests, status, cause):
    with ExitStack() as stack:
        connections = [stack.enter_context(open_connection(server, request)) for request in requests]
        assert [read_status(connection) for connection in connections] == [status] * len(requests)

    wait_until(lambda: server.log.count(f'"status": {status}, "cause": "{cause}"') == len(requests))
    assert read_metrics(server)["puna_http_failures_total", cause] == len(requests)


def test_connection_beyond_the_limit_is_logged_and_counted(tmp_path, store):
    content = json.dumps(STREAM_BODY).encode()
    with run_patched_server(tmp_path, store, "connections.MAX_CONNECTIONS = 1", PUNA_LOG_FORMAT="json") as server:
        with open_connection(server, GENERATE_HEADERS % len(content) + content) as connection:
            assert read_status(connection) == 200
            assert server.http.get("/api/tags").status_code == 503

        assert wait_for_log_entry(server, route="/api/tags")["cause"] == "busy"
        assert wait_until(lambda: server.http.get("/health").is_success)
        assert read_metrics(server)["puna_http_requests_total", "", "/api/tags", "503"] == 1
