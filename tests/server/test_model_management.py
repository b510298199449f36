"""Ollama's CLI against the server, and the model management routes."""

import os
import subprocess

import ollama
import psutil
import pytest

from puna.registry import push_model
from puna.store import ModelName, ResolvedModel, Store, open_store_writer
from puna.store.details import build_config_from_weights
from tests.support.model_store import HELLO, add_model
from tests.support.processes import PUNA_COMMAND
from tests.support.registry import MockRegistry
from tests.support.server import run_server, wait_until
from tests.support.stores import make_random_bytes, put_model
from tests.support.tiny import write_tiny_gguf


def test_ollama_cli_works_unchanged(server, peers_directory, server_directory, tmp_path):
    def run_ollama(*arguments):
        environment = os.environ | {"OLLAMA_HOST": server.url, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
        result = subprocess.run(
            [peers_directory / "ollama/bin/ollama", *arguments],
            env=environment,
            cwd=tmp_path,
            input="",
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr[-500:]
        return result.stdout

    (tmp_path / "Modelfile").write_text(
        f"FROM {server_directory / 'hello'}\nSYSTEM Be kind.\nPARAMETER stop world\nPARAMETER top_k 5\n"
    )
    write_tiny_gguf(tmp_path / "my model (1).gguf", seed=3, hidden_size=256, intermediate_size=256)
    (tmp_path / "gguf.Modelfile").write_text("FROM ./my model (1).gguf\n")

    run_ollama("create", "made")
    run_ollama("create", "small", "-f", "gguf.Modelfile", "-q", "q4_K_M")
    run_ollama("cp", "made", "copied")

    assert run_ollama("run", "copied", "Hi").strip() == "Hello there,"
    assert "100% CPU" in next(line for line in run_ollama("ps").splitlines() if line.startswith("copied:latest"))
    assert run_ollama("show", "copied", "--system").strip() == "Be kind."
    assert "Q4_K_M" in run_ollama("show", "small")
    run_ollama("stop", "copied")
    assert "copied" not in run_ollama("ps")
    assert "copied:latest" in run_ollama("list")
    run_ollama("rm", "copied", "made", "small")
    assert "copied" not in run_ollama("list")


def test_a_model_is_pushed_and_pulled_back(ollama_client, store):
    with MockRegistry() as registry:
        name = f"{registry.host}/team/hello"
        add_model(store, name, "hello", system="Pushed.")
        pushed = [line.status for line in ollama_client.push(name, insecure=True, stream=True)]
        ollama_client.delete(name)
        pulled = list(ollama_client.pull(name, insecure=True, stream=True))
        assert ollama_client.pull(name, insecure=True).status == "success"
        with pytest.raises(ollama.ResponseError, match="404"):
            ollama_client.pull(f"{registry.host}/team/absent", insecure=True)
        with pytest.raises(ollama.ResponseError, match="file does not exist"):
            list(ollama_client.pull(f"{registry.host}/team/absent", insecure=True, stream=True))

    assert (pushed[0], *pushed[-2:]) == ("retrieving manifest", "pushing manifest", "success")
    assert (pulled[0].status, pulled[-2].status, pulled[-1].status) == (
        "pulling manifest",
        "writing manifest",
        "success",
    )
    assert any(line.digest and line.completed == line.total for line in pulled)
    assert ollama_client.generate(name, "Hi").response == HELLO


def test_pull_is_cancelled_on_disconnect_and_resumes(server, tmp_path):
    with MockRegistry() as registry:
        name = f"{registry.host}/team/large"
        source = Store(tmp_path)
        put_model(source, name, make_random_bytes(6_000_000))
        push_model(name, store=source, insecure=True)
        registry.rate = 2_000_000
        count_threads = psutil.Process(server.process.pid).num_threads
        idle_thread_count = count_threads()

        with server.http.stream("POST", "/api/pull", json={"model": name, "insecure": True}) as response:
            next(line for line in response.iter_lines() if '"completed"' in line)
        wait_until(lambda: count_threads() <= idle_thread_count)
        assert name not in server.http.get("/api/tags").text

        registry.rate = None
        assert server.post("/api/pull", model=name, insecure=True, stream=False) == {"status": "success"}
    assert name in server.http.get("/api/tags").text


def test_check_reports_on_a_stored_model(server):
    assert server.post("/api/check", model="hello")["ok"] is True
    assert server.http.post("/api/check", json={"model": "absent"}).status_code == 404


def test_root_and_version_routes(server):
    version = server.http.get("/api/version").json()

    assert server.http.get("/").text == "Ollama is running"
    assert server.http.head("/").status_code == server.http.head("/api/tags").status_code == 200
    assert version["version"] == "0.40.0" != version["puna_version"]


def test_listing_reports_capabilities_despite_a_corrupt_model(server, store):
    put_model(Store(store), "junk", b"not a model")

    listed = {model["name"]: model for model in server.http.get("/api/tags").json()["models"]}

    assert listed["caller:latest"]["capabilities"] == ["completion", "tools", "thinking"]
    assert listed["caller:latest"]["details"]["context_length"] == 2048
    assert "capabilities" not in listed["junk:latest"]
    assert server.http.post("/api/generate", json={"model": "junk", "prompt": "Hi"}).status_code == 422
    assert server.http.request("DELETE", "/api/delete", json={"name": "junk"}).status_code == 200


def test_list_and_show_load_no_heavy_library(server_directory, store, tmp_path):
    add_model(tmp_path / "store", "gguf", server_directory / "caller")
    with open_store_writer(Store(tmp_path / "store")) as writer:
        resolved_model = ResolvedModel(name="directory", weights=str(server_directory / "caller"))
        writer.save_model(
            ModelName.parse("directory"), resolved_model, build_config_from_weights(server_directory / "caller")
        )

    with run_server(tmp_path) as server:
        listed = server.http.get("/api/tags").json()["models"]
        shown = [server.post("/api/show", model=name) for name in ("gguf", "directory")]
        libraries = " ".join(mapped.path for mapped in psutil.Process(server.process.pid).memory_maps())

    assert [model["capabilities"] for model in listed + shown] == [["completion", "tools", "thinking"]] * 4
    assert [name for name in ("msgspec", "numpy", "llvmlite", "tokenizers") if name in libraries] == ["msgspec"]


def test_serve_reports_that_puna_owns_the_port(server):
    result = subprocess.run([*PUNA_COMMAND, "serve"], env=server.environment, capture_output=True, text=True)

    assert (result.returncode, result.stderr[:30]) == (1, "Error: puna is already serving")
