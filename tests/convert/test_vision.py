"""`create`, `convert`, `show`, `check`, `fit` and `export` on vision models, and adapters that change the tower."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from puna.checkpoint import open_checkpoint
from puna.convert.convert import convert_model
from puna.errors import ModelFileError, RequestError
from puna.formats.gguf import read_gguf
from puna.store import resolve_local_model
from puna.tools.check import check_models
from puna.tools.show import show_model
from tests.convert.support import assert_same_tensors, create_stored_model, edit_json, edit_weights, open_stored_model
from tests.support.model_configs import MULTIMODAL, make_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_tiny_model("gemma3-vision", tmp_path_factory.mktemp("vision") / "base").directory


def save_tower_adapter(base, directory, **settings):
    """Save a random PEFT adapter in `directory`/adapter, and PEFT's own merge of it in `directory`/merged."""
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    module_types = torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d
    targets = [
        name
        for name, module in model.named_modules()
        if isinstance(module, module_types) and not any(word in name for word in ("language_model", "head"))
    ]
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, **settings))
    with torch.no_grad():
        for values in model.parameters():
            if values.requires_grad:
                values += torch.randn_like(values) / 10
    model.save_pretrained(directory / "adapter")
    shutil.copytree(base, directory / "merged")
    model.merge_and_unload().save_pretrained(directory / "merged")
    return directory / "adapter", directory / "merged"


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("family", ["gemma3-vision", "gemma4-vision", "mistral-small3", "qwen2.5-vl", "qwen3-vl"])
def test_a_tower_adapter_matches_the_merge_of_peft(tmp_path, family, use_dora):
    changes = {"fullatt_block_indexes": [0]} if family == "qwen2.5-vl" else {}
    vision_config = MULTIMODAL[family][1]["vision_config"] | changes
    base = make_tiny_model(family, tmp_path / "base", vision_config=vision_config).directory
    adapter, merged = save_tower_adapter(base, tmp_path, use_dora=use_dora)
    projectors = [open_checkpoint(base, [adapter]).projector, open_checkpoint(merged).projector]

    for projector in projectors:
        projector.tensors.pop("v.token_embd.img_break", None)  # the tiny vocabulary lacks that token
    assert_same_tensors(*projectors, atol=1e-5)


def test_create_stores_the_tower_with_its_adapter_merged(base, tmp_path):
    adapter, merged = save_tower_adapter(base, tmp_path, modules_to_save=["multi_modal_projector"])
    plain = create_stored_model(base, "plain")

    tuned = create_stored_model("plain", "tuned", adapters=[adapter])

    assert_same_tensors(open_stored_model(plain).projector, open_checkpoint(base).projector)
    assert_same_tensors(open_stored_model(tuned).projector, open_checkpoint(merged).projector, atol=1e-5)
    assert (tuned.weights, tuned.adapters) == (plain.weights, ())
    assert create_stored_model("tuned", "copy", system="Hi").projectors == tuned.projectors


def test_convert_writes_an_mmproj_that_is_found_beside_the_model(base, tmp_path):
    convert_model(str(base), tmp_path / "tuned.gguf", quantize="q8_0")

    resolved_model = resolve_local_model(str(tmp_path / "tuned.gguf"))
    assert resolved_model.projector_path == tmp_path / "mmproj-tuned.gguf"
    assert_same_tensors(open_stored_model(resolved_model).projector, open_checkpoint(base).projector)
    stored_projector = create_stored_model(tmp_path / "tuned.gguf").projector_path
    assert stored_projector.read_bytes() == resolved_model.projector_path.read_bytes()
    (tmp_path / "tuned.gguf").unlink()
    with pytest.raises(RequestError, match=r"mmproj-tuned\.gguf already exists"):
        convert_model(str(base), tmp_path / "tuned.gguf")
    assert not (tmp_path / "tuned.gguf").exists()


def test_show_fit_and_export_cover_the_tower(base, tmp_path, run_cli):
    resolved_model = create_stored_model(base, "seeing")
    tower_bytes = sum(tensor.nbytes for tensor in read_gguf(resolved_model.projector_path).tensors.values())
    assert run_cli("export", "seeing", tmp_path / "model.tar").code == run_cli("rm", "seeing").code == 0
    assert run_cli("import", tmp_path / "model.tar").code == 0

    for reference in ("seeing", str(base)):
        details = show_model(reference, allow_paths=True)
        assert details["capabilities"][:2] == ["completion", "vision"]
        assert details["projector_info"]["clip.projector_type"] == "gemma3"
        assert json.loads(run_cli("fit", reference, "--json").out)["vision"]["weights"] >= tower_bytes / 2
    assert "Projector" in run_cli("show", "seeing").out


def test_an_unsupported_tower_is_reported_and_not_advertised(base, tmp_path):
    directory = shutil.copytree(base, tmp_path / "model")
    edit_json(directory / "preprocessor_config.json", do_pan_and_scan=True)
    notes = []

    resolved_model = create_stored_model(directory, notes=notes)

    details = show_model(str(directory), allow_paths=True)
    assert "vision" not in details["capabilities"]
    assert "do_pan_and_scan" in details["projector_error"]
    assert any("will refuse images" in note and "do_pan_and_scan" in note for note in notes)
    assert resolved_model.projectors == ()


def test_a_corrupt_tower_is_found(base, tmp_path):
    directory = shutil.copytree(base, tmp_path / "model")
    edit_weights(directory, lambda weights: weights["multi_modal_projector.mm_input_projection_weight"].fill(np.nan))
    model_path = tmp_path / "model.gguf"
    convert_model(str(base), model_path)
    [intact] = check_models([str(model_path)])
    projector_path = Path(tmp_path / "mmproj-model.gguf")
    data = bytearray(projector_path.read_bytes())
    data[-100] ^= 1
    projector_path.write_bytes(data)

    assert intact.ok
    assert any("gemma3 vision tower" in line for line in intact.verified)
    for source in (directory, model_path):
        [result] = check_models([str(source)])
        assert "is corrupt" in result.errors[0]
        with pytest.raises(ModelFileError, match="corrupt"):
            create_stored_model(source)
