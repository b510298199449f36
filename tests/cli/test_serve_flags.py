"""`puna serve`'s flags and configuration file, and `--json` on the commands that query a server."""

import json
import os
import subprocess

import psutil
import pytest

from tests.support.model_store import add_model
from tests.support.processes import PUNA_COMMAND, run_process
from tests.support.server import Server
from tests.support.tiny import write_tiny_gguf


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("serve")
    for seed, name in enumerate(("first", "second")):
        add_model(directory / "store", name, write_tiny_gguf(directory / f"{name}.gguf", seed))
    config_path = directory / "puna.toml"
    config_path.write_text('models = "store"\nthreads = 1\npreload = ["second"]\n')
    variables = {"PUNA_CONFIG": str(config_path), "PUNA_MODELS": "", "PUNA_THREADS": "", "PUNA_HOST": "127.0.0.1:0"}
    return os.environ | variables | {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def server(environment, tmp_path_factory):
    log_path = tmp_path_factory.mktemp("log") / "server.log"
    command = [*PUNA_COMMAND, "serve", "--host", "127.0.0.1", "--port", "0", "--preload", "first"]
    command += ["--config", environment["PUNA_CONFIG"]]
    variables = {"PUNA_HOST": "localhost:1", "PUNA_CONFIG": "off", "PUNA_PRELOAD": "missing"}
    with (
        log_path.open("wb") as log_file,
        run_process(command, environment | variables, output=log_file, stop_timeout=40) as process,
    ):
        server = Server(process, log_path, environment)
        with server.http:
            yield server


def run_puna(environment, *arguments):
    return subprocess.run([*PUNA_COMMAND, *arguments], env=environment, capture_output=True, text=True, timeout=120)


def test_flags_override_variables_and_the_file(server):
    (model,) = server.http.get("/api/ps").json()["models"]

    assert server.url.startswith("http://127.0.0.1:")
    assert server.port != 1
    assert model["name"] == "first:latest"
    assert "Forever" in run_puna(server.environment, "ps").stdout


def test_workers_inherit_the_values_instead_of_reading_the_file(server):
    environments = [child.environ() for child in psutil.Process(server.process.pid).children()]

    assert {(variables["PUNA_CONFIG"], variables["PUNA_THREADS"]) for variables in environments} == {("off", "1")}


def test_json_output_matches_the_api(server, environment):
    tags = server.http.get("/api/tags").json()["models"]
    details = server.post("/api/show", model="first")

    assert json.loads(run_puna(server.environment, "list", "--json").stdout) == tags
    for variables in (server.environment, environment):  # with and without a server
        (model,) = json.loads(run_puna(variables, "list", "sec", "--json").stdout)
        assert (model["name"], model["digest"]) in [(tag["name"], tag["digest"]) for tag in tags]
        assert json.loads(run_puna(variables, "show", "first", "--json").stdout) == details
    assert [model["name"] for model in json.loads(run_puna(server.environment, "ps", "--json").stdout)] == [
        "first:latest"
    ]
    assert json.loads(run_puna(server.environment, "ps", "other", "--json").stdout) == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["serve", "--preload", "missing"], "model 'missing' not found"),
        (["serve", "--preload", "first", "--preload", "second"], "cannot preload first:latest"),
        (["serve", "--host", "127.0.0.1:0"], "the port with --port"),
        (["serve", "--port", "65536"], "65535"),
        (["show", "first", "--json", "--system"], "only one of --json and --system"),
    ],
)
def test_invalid_flags_exit_with_the_cause(environment, arguments, expected):
    result = run_puna(environment | {"PUNA_MAX_LOADED_MODELS": "1"}, *arguments)

    assert result.returncode != 0
    assert expected in result.stderr
    assert "Traceback" not in result.stderr
