"""A warning about a model's files reaches the user through every interface that loads or writes the model."""

import subprocess

import pytest

import puna
from puna.formats.gguf import read_gguf, write_gguf
from tests.support.model_store import add_model
from tests.support.processes import PUNA_COMMAND
from tests.support.server import run_server
from tests.support.tiny import write_tiny_gguf

WARNING = "tokenizer.ggml.pre names no pre-tokenizer, so puna guesses 'default'"


@pytest.fixture(scope="module")
def gguf_path(tmp_path_factory):
    source = read_gguf(write_tiny_gguf(tmp_path_factory.mktemp("warnings") / "source.gguf"))
    path = source.path.with_name("old.gguf")
    with path.open("wb") as file:
        write_gguf(file, source.metadata.without("tokenizer.ggml.pre", "tokenizer.puna.rules"), source.tensors)
    return path


@pytest.fixture(scope="module")
def warning_server(gguf_path):
    add_model(gguf_path.parent / "store", "old", gguf_path)
    with run_server(gguf_path.parent) as server:
        yield server


def run_cli(environment, *arguments):
    result = subprocess.run([*PUNA_COMMAND, *map(str, arguments)], env=environment, input=b"", capture_output=True)
    assert result.returncode == 0, result.stderr
    return (result.stdout + result.stderr).decode(errors="replace")


def test_commands_without_a_server_warn_once(warning_server, gguf_path, tmp_path):
    environment = warning_server.environment | {"PUNA_HOST": "127.0.0.1:0"}
    for arguments in (
        ("run", "old", "Hi", "--num-predict", 1),
        ("tokenize", "old"),
        ("create", "copy", "--from", gguf_path),
        ("convert", gguf_path, tmp_path / "out.gguf"),
        ("check", tmp_path / "out.gguf"),
    ):
        assert run_cli(environment, *arguments).count(WARNING) == 1, arguments


def test_run_through_a_server_warns_every_time_and_the_server_logs_each_load(warning_server):
    for keep_alive in ("5m", "0"):
        output = run_cli(warning_server.environment, "run", "old", "Hi", "--num-predict", 1, "--keepalive", keep_alive)
        assert output.count(f"Warning: old:latest: {WARNING}") == 1

    (line,) = [line for line in warning_server.log.splitlines() if WARNING in line]
    assert " WARNING " in line


def test_python_load_warns(gguf_path):
    with pytest.warns(UserWarning, match=WARNING), puna.load(gguf_path) as model:
        assert WARNING in model.notes[0]
