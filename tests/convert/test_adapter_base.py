"""An adapter whose config names another base is reported by every create, convert and load."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import puna
from puna.convert.convert import convert_model
from tests.convert.support import create_stored_model, open_stored_model, write_unpadded_model

WARNING = "config names the base"


def write_adapter(directory, declared_base):
    directory.mkdir()
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    shapes = {f"{module}.lora_A.weight": (4, 64), f"{module}.lora_B.weight": (64, 4)}
    tensors = {name: np.full(shape, 0.01, np.float32) for name, shape in shapes.items()}
    save_file(tensors, directory / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "base_model_name_or_path": declared_base}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return directory


def is_reported_by_create(base, adapter):
    notes = []
    create_stored_model(base, adapters=[adapter], notes=notes)
    return any(WARNING in note for note in notes)


def test_other_base_is_reported_by_create_convert_and_every_load(base_directory, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", "org/Other-1B")
    statuses = []

    assert is_reported_by_create(base_directory, adapter)
    convert_model(
        str(base_directory), tmp_path / "out.gguf", lambda line: statuses.append(line.status), adapters=[str(adapter)]
    )
    shutil.rmtree(adapter)

    assert sum(f"{WARNING} 'org/Other-1B'" in status for status in statuses) == 1
    create_stored_model("made", "derived")
    for name in ("made", "made", "derived"):
        with pytest.warns(UserWarning, match=f"{WARNING} 'org/Other-1B'"), puna.load(name) as model:
            (note,) = model.notes
            assert str(base_directory.parent) not in note


@pytest.mark.parametrize(
    ("declared_base", "expected"),
    [
        (None, False),
        ("meta-llama/Llama-3.2-1B-Instruct", False),
        ("unsloth/Llama-3.2-1B-Instruct-unsloth-bnb-4bit", False),
        ("mlx-community/Llama-3.2-1B-Instruct-4bit", False),
        ("C:\\models\\llama-3.2-1b-instruct\\", False),
        ("/missing/hub/models--meta-llama--Llama-3.2-1B-Instruct/snapshots/0123", False),
        ("meta-llama/Llama-3.2-1B", True),
        ("meta-llama/Llama-3.1-1B-Instruct", True),
    ],
)
def test_base_that_is_not_local_is_compared_by_name(base_directory, tmp_path, declared_base, expected):
    convert_model(str(base_directory), base := tmp_path / "Llama-3.2-1B-Instruct-Q4_K_M.gguf")

    assert is_reported_by_create(base, write_adapter(tmp_path / "adapter", declared_base)) == expected


@pytest.mark.parametrize("quantize", [None, "bf16", "q4_0"])
def test_local_base_is_compared_by_weights(tmp_path, quantize):
    declared_base = write_unpadded_model(tmp_path / "one" / "base")
    adapter = write_adapter(tmp_path / "adapter", str(declared_base))
    create_stored_model(declared_base, "renamed", quantize=quantize)

    assert not is_reported_by_create("renamed", adapter)
    assert is_reported_by_create(write_unpadded_model(tmp_path / "other" / "base", seed=1), adapter)
    assert open_stored_model(create_stored_model(adapter)).notes == ()


def write_gguf_adapter(path, declared_base):
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_base_model_repo_url(0, f"https://huggingface.co/{declared_base}")
    writer.add_tensor("blk.0.attn_q.weight.lora_a", np.ones((4, 64), np.float32))
    writer.add_tensor("blk.0.attn_q.weight.lora_b", np.ones((64, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_gguf_adapter_for_other_base_is_reported_on_load(base_directory, tmp_path):
    adapter = write_gguf_adapter(tmp_path / "lora.gguf", "org/Other-1B")

    (note,) = open_stored_model(create_stored_model(base_directory, adapters=[adapter])).notes

    assert "org/Other-1B" in note


def test_inherited_adapter_is_not_compared_with_the_name_of_the_adapted_model(base_directory, tmp_path):
    convert_model(str(base_directory), base := tmp_path / "Llama-3.2-1B.gguf")
    adapter = write_gguf_adapter(tmp_path / "lora.gguf", "meta-llama/Llama-3.2-1B")
    statuses = []

    assert open_stored_model(create_stored_model(base, "tuned", adapters=[adapter])).notes == ()
    assert open_stored_model(create_stored_model("tuned", "derived")).notes == ()
    convert_model("tuned", tmp_path / "merged.gguf", lambda line: statuses.append(line.status))
    assert not any(WARNING in status for status in statuses)
