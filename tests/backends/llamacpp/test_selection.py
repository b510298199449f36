"""Selection of the llama.cpp back end, and its error messages."""

import subprocess

import numpy as np
import pytest

import puna
from puna.backends import registry
from puna.backends.llamacpp import bindings
from puna.backends.llamacpp.graph import LlamaCppGraph
from puna.checkpoint import open_checkpoint
from puna.errors import ModelFileError, UnsupportedError
from tests.models.outputs import write_model_gguf
from tests.support.model_store import add_model
from tests.support.processes import PUNA_COMMAND
from tests.support.scripted import write_scripted_directory
from tests.support.server import run_server
from tests.support.tiny import write_tiny_directory, write_tiny_gguf


def write_with_architecture(directory, architecture):
    """Write a Llama model as `architecture`. InternLM2 has the same graph, and puna does not declare it."""
    model = open_checkpoint(directory)
    metadata = {key.replace("llama.", f"{architecture}."): value for key, value in model.metadata.list_entries()}
    return write_model_gguf(
        directory.with_suffix(".gguf"), metadata | {"general.architecture": architecture}, model.tensors
    )


@pytest.fixture
def hello_model(tmp_path, monkeypatch):
    monkeypatch.delenv("PUNA_BACKEND", raising=False)
    return write_scripted_directory(tmp_path / "hello", ["Hello", " there"])


def test_error_names_the_missing_llamacpp_extra(hello_model, monkeypatch):
    monkeypatch.setattr(bindings, "find_spec", lambda name: None)
    bindings.load_bindings.cache_clear()

    with pytest.raises(UnsupportedError, match=r"'internlm2' is not supported.*pip install '\.\[llamacpp\]'"):
        puna.load(write_with_architecture(hello_model, "internlm2"))
    monkeypatch.setenv("PUNA_BACKEND", "llamacpp")
    with pytest.raises(UnsupportedError, match="llamacpp extra"):
        puna.load(hello_model)


def test_undeclared_architecture_is_served_and_ps_shows_the_backend(llamacpp_backend, hello_model, tmp_path):
    add_model(tmp_path / "store", "other", write_with_architecture(hello_model, "internlm2"))
    add_model(tmp_path / "store", "own", hello_model)

    with run_server(tmp_path) as server:
        replies = [server.post("/api/generate", model=name, prompt="Hi", stream=False) for name in ("other", "own")]
        table = subprocess.run([*PUNA_COMMAND, "ps"], env=server.environment, capture_output=True, text=True).stdout

    assert [(reply["response"], reply["done_reason"]) for reply in replies] == [("Hello there", "stop")] * 2
    assert {row.split()[0]: "llamacpp" in row for row in table.splitlines()[1:]} == {
        "other:latest": True,
        "own:latest": False,
    }


def test_architecture_unknown_to_llama_cpp_is_named_in_the_error(llamacpp_backend, hello_model):
    with pytest.raises(UnsupportedError, match="unknown model architecture: 'unheard'"):
        puna.load(write_with_architecture(hello_model, "unheard"))


def test_gpu_build_is_selected_only_for_supported_models(llamacpp_backend, hello_model, tmp_path, monkeypatch, caplog):
    windowed = write_tiny_directory(tmp_path / "windowed", model_type="mistral", sliding_window=12)
    monkeypatch.setattr(bindings, "detect_gpu_api", lambda: "metal")

    assert isinstance(registry.build_model_graph(open_checkpoint(hello_model)), LlamaCppGraph)
    assert not isinstance(registry.build_model_graph(open_checkpoint(windowed)), LlamaCppGraph)
    assert "sliding window, so it runs on the CPU" in caplog.text


def test_corrupt_weight_is_rejected_before_llama_cpp_loads_it(llamacpp_backend, tmp_path):
    path = write_tiny_gguf(tmp_path / "tiny.gguf")
    path.write_bytes(path.read_bytes()[:-4000] + np.full(1000, np.nan, np.float32).tobytes())

    with pytest.raises(ModelFileError, match="is corrupt"):
        puna.load(path)
