"""One client's expensive grammar neither ends nor delays the requests of other clients."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from puna.engine.structured_output import trial_process
from tests.support.server import wait_until

BODY = {"model": "tiny", "prompt": "Hi", "stream": False, "options": {"num_predict": 5}}
ENDLESS_BODY = BODY | {"stream": True, "shift": True, "options": {"num_predict": 10**7, "num_ctx": 256}}


def list_worker_ids(server):
    return {worker.pid for worker in psutil.Process(server.process.pid).children()}


def test_huge_repetition_is_rejected_while_another_stream_continues(server):
    with server.http.stream(
        "POST", "/api/generate", json=ENDLESS_BODY | {"regex": "[a-z]{0,99999}!!![a-z]{9999}"}
    ) as stream:
        lines = stream.iter_lines()
        next(lines)
        worker_ids = list_worker_ids(server)
        response = server.http.post("/api/generate", json=BODY | {"regex": "a{1000000000}"})
        assert response.status_code == 400
        assert "100,000 characters" in response.json()["error"]
        assert set(server.post("/api/generate", **BODY, regex="a{3000}")["response"]) == {"a"}
        assert "error" not in json.loads(next(lines))
        assert worker_ids & list_worker_ids(server)
    server.wait_until_idle()


def test_slow_compilation_does_not_block_another_constraint(server):
    def suspend_busy_trial():
        for process in psutil.Process(server.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):  # a trial exits at each heap limit that it exceeds
                is_trial = trial_process.__name__ in process.cmdline()
                if is_trial and process.cpu_times().user > start_seconds.get(process, 0) + 0.7:
                    process.suspend()
                    return process
        return None

    server.post("/api/generate", **BODY, regex="b+")
    start_seconds = {process: process.cpu_times().user for process in psutil.Process(server.process.pid).children(True)}
    expensive_body = BODY | {"format": {"type": "integer", "multipleOf": 999999937}}
    with ThreadPoolExecutor(1) as executor:
        expensive = executor.submit(server.http.post, "/api/generate", json=expensive_body)
        trial = wait_until(suspend_busy_trial)
        try:
            assert server.post("/api/generate", **BODY, regex="c{3}")["response"] == "ccc"
            assert not expensive.done()
        finally:
            while trial:  # a killed trial is repeated with a larger heap
                trial.kill()
                trial.wait()
                wait_until(lambda: expensive.done() or suspend_busy_trial())
                trial = suspend_busy_trial()
    assert expensive.result().status_code == 400


def test_ambiguous_grammar_changes_no_other_reply(server):
    body = BODY | {"options": {"num_predict": 32, "seed": 1, "temperature": 0}}
    expected = server.post("/api/generate", **body)["response"]
    ambiguous_body = ENDLESS_BODY | {"grammar": 'root ::= x "\\x01"{9999}\nx ::= x x | [a-z ]'}
    with server.http.stream("POST", "/api/generate", json=ambiguous_body) as stream:
        lines = stream.iter_lines()
        next(lines)
        assert server.post("/api/generate", **body)["response"] == expected
    server.wait_until_idle()
