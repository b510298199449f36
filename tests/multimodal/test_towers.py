"""Every vision tower against transformers: from a directory, from a GGUF with its mmproj, and from peers' files."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image as PillowImage
from safetensors.numpy import load_file, save_file

import puna
from puna.backends.cpu.vision_padding import pad_mlp_widths
from puna.backends.cpu.vision_runner import CpuVisionRunner
from puna.backends.interface import RunnerOptions
from puna.checkpoint import open_checkpoint
from puna.checkpoint.projector import build_vision_model
from puna.errors import ModelFileError, UnsupportedError
from puna.formats.gguf import write_gguf
from puna.formats.tensor import ArrayTensor
from puna.formats.views import make_float_tensor
from puna.multimodal.patches import PatchSequence
from puna.store.projector_files import get_projector_path
from tests.models.test_gguf_compat import convert_with_ollama  # noqa: F401
from tests.support.model_configs import edit_config, write_legacy_config
from tests.support.vision_models import (
    CHATS,
    SIGN_CHATS,
    TOWER_SETTINGS,
    compute_max_logprob_error,
    compute_reference_output,
    make_png,
    make_request,
)

TOLERANCE = 5e-3  # of a logprob; the keys and values are rounded to 16 bits


def write_checkpoint(path, checkpoint):
    with path.open("wb") as file:
        write_gguf(file, checkpoint.metadata, checkpoint.tensors)
    return path


def encode_fixed_crop(checkpoint, size):
    """Return the tower's embeddings of one image of `size`, without the preprocessing that a peer's file may lack."""
    model = build_vision_model(checkpoint)
    crop = np.asarray(PillowImage.open(BytesIO(make_png(size, size))))
    output = np.zeros(((size // model.config.token_size) ** 2, model.graph.output_width), np.float32)
    runner = CpuVisionRunner(model, RunnerOptions(cache_bytes=0, thread_count=1))
    list(runner.encode_crop(PatchSequence(model, crop), output))
    runner.close()
    return output


def assert_same_tower(checkpoint, expected_checkpoint):
    expected_model = build_vision_model(expected_checkpoint)
    config = expected_model.config
    size = config.image_size if config.tower.position_table.name == "GRID" else 3 * config.token_size
    expected = encode_fixed_crop(expected_checkpoint, size)
    np.testing.assert_allclose(encode_fixed_crop(checkpoint, size), expected, atol=2e-3 * np.abs(expected).max())
    assert build_vision_model(checkpoint).config.image_mean == pytest.approx(config.image_mean)
    assert build_vision_model(checkpoint).input_spec.deepstack_count == expected_model.input_spec.deepstack_count


def copy_with_published_names(directory, destination):
    """transformers 5 saves Gemma 3's tower without the `vision_model` module, which both converters expect."""
    shutil.copytree(directory, destination)
    if json.loads((directory / "config.json").read_text())["model_type"] == "gemma3":
        tensors = load_file(directory / "model.safetensors")
        renamed = {
            name.replace("vision_tower.", "vision_tower.vision_model."): value for name, value in tensors.items()
        }
        save_file(renamed, destination / "model.safetensors", {"format": "pt"})
    return destination


@pytest.mark.parametrize("name", TOWER_SETTINGS)
def test_directory_and_gguf_with_mmproj_match_transformers(name, tiny_vision_model, tmp_path):
    tiny = tiny_vision_model(name)
    checkpoint = open_checkpoint(tiny.directory)
    gguf_path = write_checkpoint(tmp_path / "model.gguf", checkpoint)
    write_checkpoint(get_projector_path(gguf_path), checkpoint.projector)

    for source in (tiny.directory, gguf_path):
        with puna.load(source) as model:
            for chat, messages in CHATS.items():
                assert compute_max_logprob_error(model, messages, tiny.expected[chat]) < TOLERANCE, (source, chat)


def test_mmproj_from_llama_cpp_is_the_same_tower(tiny_vision_model, peers_directory, tmp_path):
    # Its converter has no class for CLIP, and requires the unified Gemma 4 to have audio.
    names = [name for name in TOWER_SETTINGS if name not in ("llava", "gemma4-unified")]
    directories = [copy_with_published_names(tiny_vision_model(name).directory, tmp_path / name) for name in names]
    preprocessor_path = tmp_path / "gemma3/preprocessor_config.json"
    preprocessor_path.write_text(json.dumps(json.loads(preprocessor_path.read_text()) | {"image_seq_length": 25}))
    script = Path(__file__).with_name("llama_cpp_mmproj.py")
    subprocess.run(
        [sys.executable, script, peers_directory / "llama.cpp", *directories], check=True, capture_output=True
    )

    assert [path.read_text() for path in tmp_path.glob("*.error")] == []
    for directory in directories:
        converted = open_checkpoint(directory)
        peer = open_checkpoint(directory, projector=Path(f"{directory}.mmproj.gguf"))
        assert_same_tower(peer, converted)
        shapes = {name: tensor.shape for name, tensor in converted.projector.tensors.items()}
        assert {name: tensor.shape for name, tensor in peer.projector.tensors.items()}.items() <= shapes.items()


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4-e2b", "mistral3", "qwen2.5-vl", "qwen3-vl", "qwen3.5"])
def test_tower_inside_an_ollama_file_is_the_same_tower(name, tiny_vision_model, convert_with_ollama, tmp_path):  # noqa: F811
    directory = tiny_vision_model(name).directory
    source = copy_with_published_names(directory, tmp_path / "model")
    if name not in ("qwen3.5", "mistral3"):
        write_legacy_config(source)
    if name == "qwen2.5-vl":
        config = json.loads((source / "config.json").read_text())
        (source / "config.json").write_text(json.dumps(config.pop("text_config") | config))
    checkpoint = open_checkpoint(convert_with_ollama(source))
    # The fixture removes the preprocessor's config, so the directory is read with the same defaults.
    expected = replace(open_checkpoint(directory), projector=open_checkpoint(source).projector)

    assert_same_tower(checkpoint, expected)


def test_mmproj_with_swapped_feed_forward_names_is_the_same_tower(tiny_vision_model, tmp_path):
    directory = tiny_vision_model("llava").directory
    checkpoint = open_checkpoint(directory)
    swapped = {
        name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up"): tensor
        for name, tensor in checkpoint.projector.tensors.items()
    }
    metadata = checkpoint.projector.metadata.without("clip.projector_type", "clip.vision.feature_layer")
    path = write_checkpoint(tmp_path / "mmproj.gguf", replace(checkpoint.projector, metadata=metadata, tensors=swapped))

    assert_same_tower(open_checkpoint(directory, projector=path), checkpoint)


def test_f16_tower_with_a_padded_mlp_is_the_same_tower(tiny_vision_model):
    checkpoint = open_checkpoint(tiny_vision_model("qwen3.5").directory)
    tensors = {
        name: make_float_tensor(tensor.shape, tensor.origin, tensor.read_floats, keep_f32=len(tensor.shape) != 2)
        for name, tensor in checkpoint.projector.tensors.items()
    }
    f16_checkpoint = replace(checkpoint, projector=replace(checkpoint.projector, tensors=tensors))

    assert pad_mlp_widths(build_vision_model(f16_checkpoint)).tensors["v.blk.0.ffn_down.weight"].shape == (48, 128)
    assert_same_tower(f16_checkpoint, checkpoint)


def test_missing_unexpected_and_foreign_tensors_are_refused(tiny_vision_model):
    checkpoint = open_checkpoint(tiny_vision_model("smolvlm").directory)
    tensors = checkpoint.projector.tensors

    def build_with(changed_tensors):
        build_vision_model(replace(checkpoint, projector=replace(checkpoint.projector, tensors=changed_tensors)))

    with pytest.raises(ModelFileError, match=r"tensor v\.blk\.1\.attn_k\.bias is missing"):
        build_with({name: tensor for name, tensor in tensors.items() if name != "v.blk.1.attn_k.bias"})
    with pytest.raises(UnsupportedError, match=r"unexpected tensors .* v\.blk\.0\.ls1\.weight"):
        build_with(tensors | {"v.blk.0.ls1.weight": ArrayTensor(np.ones(48))})
    with pytest.raises(ModelFileError, match="outputs 96 values per token, not 64"):
        build_with(tensors | {"mm.model.fc.weight": ArrayTensor(np.ones((96, 768)))})


def test_mrope_tower_is_refused_for_a_text_model_without_mrope(tiny_vision_model):
    projector = open_checkpoint(tiny_vision_model("qwen3.5").directory).projector
    checkpoint = replace(open_checkpoint(tiny_vision_model("llava").directory), projector=projector)

    with pytest.raises(UnsupportedError, match="not supported with a text model of the architecture 'llama'"):
        build_vision_model(checkpoint)


def test_model_with_an_unsupported_tower_takes_only_text(tiny_vision_model, tmp_path):
    directory = shutil.copytree(tiny_vision_model("llava").directory, tmp_path / "model")
    edit_config(directory, model_type="llava_next")

    with puna.load(directory) as model:
        assert model.chat("Hello", num_predict=2, ignore_eos=True).done.reply_tokens == 2
        with pytest.raises(UnsupportedError, match="vision tower of the model type 'llava_next' is not supported"):
            list(model.events(make_request(CHATS["square"])))


def test_real_smolvlm_matches_transformers(download_hub_model, monkeypatch):
    import torch
    import transformers

    directory = download_hub_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    reference = transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype=torch.float32)

    with puna.load(directory) as model:
        for chat, messages in SIGN_CHATS.items():
            # The default of 17 tiles for each image would take minutes.
            tiles_per_side = 2 if chat == "wide" else 1
            monkeypatch.setenv("PUNA_MAX_IMAGE_TOKENS", str(64 * (tiles_per_side**2 + 1)))
            processor = transformers.AutoProcessor.from_pretrained(
                directory, size={"longest_edge": 512 * tiles_per_side}
            )
            expected = compute_reference_output(reference, processor, messages, reply_length=1)
            assert compute_max_logprob_error(model, messages, expected) < 0.05, chat
