"""`puna create` against a server with another store gives the model that a local create gives."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from puna.cli.main import app
from puna.convert.convert import convert_model
from puna.errors import PunaError
from puna.store import Store
from tests.convert.support import edit_json
from tests.support.server import run_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("server")) as server:
        yield server


def run_create(name, *arguments):
    app(["create", name, "--no-trial", *map(str, arguments)], result_action="return_value", exit_on_error=False)


def get_remote_digests(server):
    return {model["name"]: model["digest"] for model in server.http.get("/api/tags").json()["models"]}


def test_directory_with_adapter_and_settings_is_uploaded(server, base_directory, tmp_path, monkeypatch):
    shutil.copytree(base_directory, tmp_path / "base")
    (tmp_path / "base" / "secrets.json").write_text('{"private": "data"}')
    (tmp_path / "lora").mkdir()
    shapes = {"A": (2, 64), "B": (64, 2)}
    tensors = {
        f"model.layers.0.self_attn.q_proj.lora_{suffix}.weight": np.ones(shapes[suffix], "f") / 9 for suffix in shapes
    }
    save_file(tensors, tmp_path / "lora" / "adapter_model.safetensors")
    edit_json(tmp_path / "lora" / "adapter_config.json", peft_type="LORA", r=2)
    (tmp_path / "Modelfile").write_text("FROM base\nADAPTER lora\nSYSTEM Hi\nPARAMETER stop END\nMESSAGE user Hello")
    run_create("tuned", "-f", tmp_path / "Modelfile")
    monkeypatch.setenv("PUNA_HOST", server.url)

    run_create("tuned", "-f", tmp_path / "Modelfile")

    assert get_remote_digests(server)["tuned:latest"] == Store().get_model("tuned").digest
    blobs = Path(server.environment["PUNA_MODELS"], "blobs").iterdir()
    assert not any(b"private" in blob.read_bytes() for blob in blobs)


def test_gguf_is_uploaded_and_name_is_resolved_on_server(server, base_directory, tmp_path, monkeypatch):
    convert_model(str(base_directory), tmp_path / "my model (1).gguf")
    monkeypatch.setenv("PUNA_HOST", server.url)

    run_create("plain", "--from", tmp_path / "my model (1).gguf")
    run_create("small", "--from", "plain", "-q", "q8_0")

    assert server.post("/api/show", model="small")["details"]["quantization_level"] == "Q8_0"
    assert Store().list_models().models == []
    with pytest.raises(PunaError, match="cannot be sent an importance matrix"):
        run_create("guided", "--from", "plain", "-q", "q4_0", "--imatrix", tmp_path / "imatrix.gguf")
