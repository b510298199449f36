"""Helpers that put small models in a store, and run puna or Ollama on it."""

import hashlib
import os
import random
import subprocess
from contextlib import contextmanager
from pathlib import Path

from puna.protocol import Options
from puna.store import ModelConfig, ModelName, ResolvedModel, open_store_writer, resolve_local_model
from tests.support.processes import PUNA_COMMAND, find_free_port, run_process


def make_random_bytes(size, seed=0):
    return random.Random(seed).randbytes(size)


def put_model(store, name, weights=b"weights", **settings):
    """Store a model whose weights blob is `weights`."""
    settings = {"template": "{{ .Prompt }}!", "parameters": Options(temperature=0.5)} | settings
    with open_store_writer(store) as writer:
        resolved_model = ResolvedModel(name=name, weights=str(writer.add_chunks([weights])), **settings)
        return writer.save_model(
            ModelName.parse(name), resolved_model, ModelConfig(model_format="gguf", model_family="llama")
        )


def list_verified_blobs(store):
    """Return the names in `blobs/`, and assert that each is its file's digest."""
    files = [path for path in store.layout.blobs.glob("*") if path.is_file()]
    for path in files:
        assert path.name[7:] == hashlib.sha256(path.read_bytes()).hexdigest()
    return {path.name for path in files}


def read_weights(name, store=None):
    return Path(resolve_local_model(name, store).weights).read_bytes()


def build_environment(store, **variables):
    return os.environ | {"PUNA_MODELS": str(store.root), "PUNA_HOST": "127.0.0.1:0"} | variables


def run_puna(store, *arguments, env=None, **options):
    command = [*PUNA_COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, env=build_environment(store, **env or {}), capture_output=True, **{"text": True} | options
    )


@contextmanager
def run_ollama_server(peers, store, home):
    """Run `ollama serve` on `store`. Yield a function that runs an Ollama command and returns its output."""
    executable = str(peers / "ollama/bin/ollama")
    host = f"127.0.0.1:{find_free_port()}"
    env = os.environ | {
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_HOST": host,
        "OLLAMA_MODELS": str(store.root),
        "HOME": str(home),
    }

    def run_ollama(*arguments):
        result = subprocess.run([executable, *map(str, arguments)], env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-500:]
        return result.stdout

    with run_process([executable, "serve"], env, url=f"http://{host}"):
        run_ollama("list")
        yield run_ollama
