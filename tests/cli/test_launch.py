"""`puna launch`, with a script in place of the agent. tests/agents runs the real ones."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.model_store import HELLO, add_model
from tests.support.processes import PUNA_COMMAND, run_process
from tests.support.scripted import write_scripted_directory
from tests.support.server import run_server, wait_until

# Prints its arguments, its configuration, and the server's reply with and without the API key.
FAKE_AGENT = """\
import json, os, sys, time, urllib.error, urllib.request

config = json.loads(os.environ["OPENCODE_CONFIG_CONTENT"])
url = config["provider"]["puna"]["options"]["baseURL"] + "/completions"

def post_request(key):
    body = json.dumps({"model": "hello", "prompt": "Hi"}).encode()
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, body, {"Authorization": f"Bearer {key}"}))
    except urllib.error.HTTPError as error:
        return error.code
    return json.load(response)["choices"][0]["text"]

replies = [post_request(os.environ["PUNA_API_KEY"]), post_request("wrong")]
print(json.dumps({"arguments": sys.argv[1:], "config": config, "replies": replies}), flush=True)
time.sleep(600 if "--wait" in sys.argv else 0)
sys.exit(7)
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("launch")
    add_model(directory / "store", "hello", write_scripted_directory(directory / "model", [HELLO]))
    executable = directory / "opencode"
    executable.write_text(f"#!{sys.executable}\n{FAKE_AGENT}")
    executable.chmod(0o755)
    return os.environ | {
        "PATH": str(directory),
        "PUNA_MODELS": str(directory / "store"),
        "PUNA_HOST": "127.0.0.1:0",
        "PUNA_THREADS": "1",
    }


def run_launch(environment, *arguments):
    return subprocess.run([*PUNA_COMMAND, "launch", *arguments], env=environment, capture_output=True, text=True)


def test_the_agent_gets_the_running_server_and_its_context_length(environment, tmp_path):
    with run_server(tmp_path, PUNA_MODELS=environment["PUNA_MODELS"], PUNA_CONTEXT_LENGTH=1000) as server:
        variables = {"PUNA_HOST": server.url, "OPENCODE_CONFIG_CONTENT": '{"share": "disabled"}'}
        result = run_launch(environment | variables, "opencode", "--model", "hello", "--", "run", "--think", "--help")

    report = json.loads(result.stdout)
    provider = report["config"]["provider"]["puna"]
    assert result.returncode == 7
    assert report["arguments"] == ["run", "--think", "--help"]
    assert provider["options"]["baseURL"] == f"{server.url}/v1"
    assert provider["models"]["hello"]["limit"] == {"context": 1000, "output": 250}
    assert report["config"]["share"] == "disabled"
    assert "context length of 1000 tokens" in result.stderr


def test_a_private_server_requires_its_key_and_stops_with_the_command(environment, tmp_path):
    output_path = tmp_path / "output"
    command = [*PUNA_COMMAND, "launch", "opencode", "--model", "hello", "--", "--wait"]
    with output_path.open("wb") as output, run_process(command, environment, output=output) as process:
        wait_until(lambda: output_path.read_text().endswith("}\n") or process.poll() is not None, timeout=300)
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGTERM)
        process.wait()

    assert json.loads(output_path.read_text().splitlines()[-1])["replies"] == [HELLO, 401]
    assert len(children) == 2
    assert not any(child.is_running() for child in children)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["codex", "--model", "hello"], "npm install -g @openai/codex"),
        (["opencode", "--model", "./model.gguf"], "Import it with `puna create`"),
        (["opencode", "--model", "missing"], "missing"),
    ],
)
def test_a_failure_names_its_cause(environment, arguments, message):
    result = run_launch(environment, *arguments)

    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
