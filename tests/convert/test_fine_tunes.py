"""Real fine-tunes of SmolLM2, from Modelfile to answer: in puna, and then in Ollama and llama.cpp."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

from puna.convert.convert import convert_model
from puna.convert.create import create_model
from puna.formats.modelfile import read_modelfile
from tests.support.processes import find_free_port, run_process
from tests.support.server import wait_until

FINE_TUNES = ["finetune", "wrong-eos", "adapter-peft", "adapter-on-gguf", "adapter-rslora", "adapter-mlx"]


@pytest.fixture(scope="module")
def expected(cases_directory):
    return json.loads((cases_directory / "expected.json").read_text())


def run_puna(*arguments):
    command = [sys.executable, "-m", "puna", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("case", [*FINE_TUNES, "gguf", "split"])
def test_fine_tune_answers_and_stops(cases_directory, expected, case):
    log = run_puna("create", case, "-f", cases_directory / f"{case}.Modelfile").stderr

    assert run_puna("run", case, expected["question"]).stdout.strip() == expected["answer"]
    # With some seeds, the reply to the trial's unseen question does not stop. The log must then warn.
    assert ("the reply stopped by itself" in log) != ("warning: the model did not produce a stop token" in log)
    assert "untrained" not in log


@contextmanager
def start_peer_server(command, environment, url, health_path):
    """Run `command`, and yield an HTTP client for `url` once `health_path` responds with success."""
    with run_process(command, environment, url=url), httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
        wait_until(lambda: client.get(health_path).is_success, timeout=300)
        yield client


def _build_messages(expected):
    return [{"role": "user", "content": expected["question"]}]


@pytest.mark.parametrize(("case", "quantize"), [("wrong-eos", "q8_0"), ("adapter-rslora", None), ("split", None)])
def test_created_model_chats_in_ollama(cases_directory, peers_directory, expected, tmp_path, case, quantize):
    create_model(case, read_modelfile(cases_directory / f"{case}.Modelfile"), quantize=quantize, trial=False)
    environment = {"HOME": str(tmp_path), "OLLAMA_MODELS": os.environ["PUNA_MODELS"], "OLLAMA_NO_CLOUD": "1"}
    url = environment["OLLAMA_HOST"] = f"http://127.0.0.1:{find_free_port()}"

    with start_peer_server([peers_directory / "ollama/bin/ollama", "serve"], environment, url, "/") as client:
        options = {"temperature": 0, "num_thread": 1, "num_predict": 40, "num_ctx": 256}
        body = {
            "model": case,
            "messages": _build_messages(expected),
            "stream": False,
            "options": options,
            "keep_alive": 0,
        }
        reply = client.post("/api/chat", json=body).json()

    assert (reply["message"]["content"], reply["done_reason"]) == (expected["answer"], "stop")


@pytest.mark.parametrize(("source", "adapters"), [("wrong-eos", []), ("gguf/base.gguf", ["adapter mlx"])])
def test_converted_gguf_chats_in_llama_cpp(cases_directory, peers_directory, expected, tmp_path, source, adapters):
    convert_model(
        str(cases_directory / source),
        tmp_path / "out.gguf",
        adapters=[str(cases_directory / name) for name in adapters],
    )
    port = find_free_port()
    options = ["-m", tmp_path / "out.gguf", "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "256"]
    command = [peers_directory / "build/bin/llama-server", *options]

    with start_peer_server(command, None, f"http://127.0.0.1:{port}", "/health") as client:
        body = {"messages": _build_messages(expected), "temperature": 0, "max_tokens": 40}
        reply = client.post("/v1/chat/completions", json=body).json()["choices"][0]

    assert (reply["message"]["content"], reply["finish_reason"]) == (expected["answer"], "stop")
