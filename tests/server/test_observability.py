"""The request log, the metrics, and the dashboard and alerting rules that query them."""

import json
import logging
import re
import shlex
from collections import Counter
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from puna.runtime.workers.supervisor import Supervisor
from puna.server.app import build_app
from puna.server.connections import MAX_HEADER_BYTES
from puna.server.metrics import MAX_MODEL_LABELS, Metrics
from puna.server.request_log import RequestLogMiddleware
from puna.server.request_record import RequestRecord
from puna.store import Store
from tests.server.test_concurrency import UNBOUNDED_REQUEST, open_request
from tests.support.server import run_server, wait_until

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
API_KEY = "secret-key"
PROMPT = "confidential"
CHAT_BODY = {"model": "hello", "messages": [{"role": "user", "content": f"{PROMPT} " * 10}]}


@pytest.fixture(scope="module")
def json_server(store, tmp_path_factory):
    directory = tmp_path_factory.mktemp("json-log")
    with run_server(directory, PUNA_MODELS=store, PUNA_LOG_FORMAT="json", PUNA_API_KEY=API_KEY) as server:
        server.http.headers["x-api-key"] = API_KEY
        server.post("/v1/chat/completions", **CHAT_BODY)
        server.http.get("/absent")
        yield server


def wait_for_log_entry(server, **expected_fields):
    """Return the only entry with `expected_fields`. Every line must be JSON, and hold no prompt or key."""

    def find_entries():
        entries = map(json.loads, server.log.split("\n")[:-1])
        return [entry for entry in entries if expected_fields.items() <= entry.items()]

    (entry,) = wait_until(find_entries)
    assert PROMPT not in server.log
    assert API_KEY not in server.log
    return entry


def read_samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def read_metrics(server):
    samples = read_samples(server.http.get("/metrics").text)
    return Counter({(sample.name, *sample.labels.values()): sample.value for sample in samples})


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_log_and_the_metrics_agree_with_the_reply(json_server, is_streamed):
    request_id = f"trace-{is_streamed}"
    before = read_metrics(json_server)

    response = json_server.http.post(
        "/api/chat", json=CHAT_BODY | {"stream": is_streamed}, headers={"X-Request-Id": request_id}
    )

    reply = json.loads(response.text.splitlines()[-1])
    expected_counts = [reply["prompt_eval_count"], reply["prompt_cached_count"], reply["eval_count"]]
    entry = wait_for_log_entry(json_server, request_id=request_id, status=200, key="env:1", model="hello:latest")
    assert response.headers["X-Request-Id"] == request_id
    assert [entry["input_tokens"], entry["cached_tokens"], entry["output_tokens"]] == expected_counts
    assert 0 <= entry["queue_seconds"] <= entry["first_token_seconds"] <= entry["seconds"]
    change = read_metrics(json_server) - before
    kinds = ("input", "cached", "output")
    assert [change["puna_request_tokens_total", kind, "hello:latest"] for kind in kinds] == expected_counts
    assert change["puna_prompt_tokens_total", "hello:latest"] == expected_counts[0] - expected_counts[1]
    for name in ("queue", "first_token", "output_token"):
        assert change[f"puna_{name}_seconds_count", "hello:latest"] == 1
    assert change["puna_queue_seconds_sum", "hello:latest"] > 0
    expected_seconds = reply["eval_duration"] / 1e9 / (reply["eval_count"] - 1)
    assert change["puna_output_token_seconds_sum", "hello:latest"] == pytest.approx(expected_seconds, abs=1e-6)


@pytest.mark.parametrize(
    ("path", "headers", "fields", "status", "cause"),
    [
        ("/api/chat", {"x-api-key": f"{API_KEY}x"}, {}, 401, "invalid_api_key"),
        ("/api/chat", {"x-api-key": "", "Host": "rebound.example"}, {}, 403, "host_not_allowed"),
        ("/api/chat", {"Origin": "https://other.example"}, {}, 403, "origin_not_allowed"),
        (f"/absent?key={API_KEY}", {}, {}, 404, "unknown_route"),
        ("/api/chat", {}, {"model": "absent"}, 404, "model_not_found"),
        ("/api/chat", {}, {"messages": PROMPT}, 400, "invalid_request"),
        ("/api/chat", {}, {"options": {"num_ctx": 16}, "truncate": False}, 400, "context_length"),
        ("/api/chat", {}, {"format": {"type": PROMPT}}, 400, "invalid_request"),
        ("/v1/chat/completions", {}, {"tools": [{"type": PROMPT}]}, 400, "unsupported"),
    ],
)
def test_a_rejected_request_is_logged_and_counted(json_server, path, headers, fields, status, cause):
    before = read_metrics(json_server)

    response = json_server.http.post(path, json=CHAT_BODY | fields, headers=headers)

    entry = wait_for_log_entry(json_server, request_id=response.headers["X-Request-Id"])
    assert (response.status_code, entry["status"], entry["cause"]) == (status, status, cause)
    assert entry["route"] == ("unmatched" if cause == "unknown_route" else path)
    assert entry["detail"]
    change = read_metrics(json_server) - before
    model_label = entry["model"] if entry.get("model") == "hello:latest" else ""
    assert change["puna_http_requests_total", model_label, entry["route"], str(status)] == 1
    assert change["puna_http_failures_total", cause] == 1


def test_a_request_that_the_connection_rejects_is_logged_and_counted(json_server):
    json_server.http.get("/api/tags", headers={"X-Padding": "x" * (MAX_HEADER_BYTES + 1)})

    wait_for_log_entry(json_server, status=431, cause="headers_too_large")
    assert read_metrics(json_server)["puna_http_failures_total", "headers_too_large"] == 1


def test_an_embedding_request_reports_its_tokens_and_queue_time(json_server, embedder):
    reply = json_server.post("/api/embed", model=embedder, input=[PROMPT, "other text"])

    entry = wait_for_log_entry(json_server, route="/api/embed", model=f"{embedder}:latest")
    assert (entry["input_tokens"], entry["output_tokens"]) == (reply["prompt_eval_count"], 0)
    assert read_metrics(json_server)["puna_queue_seconds_sum", f"{embedder}:latest"] > 0


def test_a_disconnect_is_logged(json_server):
    with open_request(json_server, "/api/generate", UNBOUNDED_REQUEST, API_KEY) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"

    assert wait_for_log_entry(json_server, model="tiny:latest")["cause"] == "client_closed"


def test_a_clients_text_cannot_forge_a_field_or_a_line(tmp_path, caplog):
    client = TestClient(RequestLogMiddleware(build_app(Supervisor(), Store(tmp_path))))
    request_id = 'a"status=200%s'

    with caplog.at_level(logging.INFO, "puna"):
        client.post("/api/show", json={"model": "x status=200\n\x1b[2J\u2028"}, headers={"X-Request-Id": request_id})

    (line,) = [record.getMessage() for record in caplog.records if record.name == "puna"]
    pairs = [token.split("=", 1) for token in shlex.split(line)]
    assert line.isprintable()
    assert [value for name, value in pairs if name in ("request_id", "status")] == [request_id, "400"]
    assert client.get("/", headers={"X-Request-Id": "x" * 129}).headers["X-Request-Id"].startswith("req_")


def test_model_labels_are_bounded():
    metrics = Metrics(Supervisor())
    for index in range(MAX_MODEL_LABELS + 20):
        metrics.record_request("/api/chat", RequestRecord(model=f"absent{index}", status=404))
        metrics.record_request("/api/chat", RequestRecord(model=f"m{index}:latest", is_stored_model=True, status=200))

    samples = read_samples(metrics.render_text().decode())

    counts = {sample.labels["model"]: sample.value for sample in samples if sample.name == "puna_http_requests_total"}
    assert (len(counts), counts["other"], counts[""]) == (MAX_MODEL_LABELS + 2, 20, MAX_MODEL_LABELS + 20)


def test_a_models_counters_survive_its_unloading(json_server):
    before = read_metrics(json_server)["puna_reply_tokens_total", "hello:latest"]

    json_server.post("/api/generate", model="hello", keep_alive=0)

    after = read_metrics(json_server)
    assert after["puna_reply_tokens_total", "hello:latest"] == before > 0
    assert after["puna_cache_bytes", "hello:latest"] == 0


@pytest.mark.parametrize("file_name", ["grafana-dashboard.json", "prometheus-alerts.yaml"])
def test_deployment_files_query_only_exported_metrics_and_labels(json_server, file_name):
    json_server.post("/v1/chat/completions", **CHAT_BODY)
    samples = read_samples(json_server.http.get("/metrics").text)
    labels_by_metric = {sample.name: {"instance", *sample.labels} for sample in samples}

    selectors = re.findall(r"\b(puna_\w+)(\{[^}]*\})?", (DEPLOY_DIRECTORY / file_name).read_text())

    assert len(selectors) > 5
    for name, matchers in selectors:
        assert set(re.findall(r"(\w+)[=!]", matchers)) <= labels_by_metric[name], name
