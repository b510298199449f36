"""The figures that the web page reads from /api/stats, /api/ps and /api/fit."""

import pytest

from tests.support.model_store import SUPPRESS_EOS_BIAS


def test_stats_count_the_same_tokens_and_seconds_as_the_response(server):
    server.wait_until_idle()
    before = server.get_stats()["engine"]

    reply = server.post(
        "/api/generate",
        model="tiny",
        prompt="many words " * 40,
        stream=False,
        logit_bias=SUPPRESS_EOS_BIAS,
        options={"num_predict": 20},
    )

    server.wait_until_idle()
    increments = {name: value - before[name] for name, value in server.get_stats()["engine"].items()}
    assert increments["decode_tokens"] == reply["eval_count"] - 1 == 19
    assert increments["decode_seconds"] == pytest.approx(reply["eval_duration"] / 1e9, abs=1e-6)
    assert increments["prefill_seconds"] == pytest.approx(reply["prompt_eval_duration"] / 1e9, abs=1e-6)


def test_ps_reports_the_num_ctx_of_the_model(server):
    server.post("/api/create", model="short", parameters={"num_ctx": 96}, stream=False, **{"from": "tiny"})
    server.post("/api/generate", model="short")
    server.post("/api/generate", model="tiny")

    lengths = {model["name"]: model["context_length"] for model in server.http.get("/api/ps").json()["models"]}
    server.http.request("DELETE", "/api/delete", json={"model": "short"})

    assert (lengths["short:latest"], lengths["tiny:latest"]) == (96, 2048)


def test_fit_plans_only_a_stored_model(server, server_directory):
    fit = server.post("/api/fit", model="tiny")

    assert (fit["model"], fit["longest_context"]) == ("tiny:latest", 2048)
    assert fit["total"] == fit["weights"] + fit["scratch"] + fit["process"] + fit["cache"] < fit["available"]
    assert server.http.post("/api/fit", json={"model": "missing"}).status_code == 404
    assert server.http.post("/api/fit", json={"model": str(server_directory / "tiny")}).status_code == 400
