"""GGUFs edited to have the keys and tensors of Ollama's library files and of older converters."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from puna.formats import views
from puna.formats.tensor import ArrayTensor
from tests.models.outputs import load_graph, run_reference, write_model_gguf
from tests.models.test_gguf_compat import open_metadata_and_tensors, rename_architecture
from tests.support.model_configs import RENAMED_LAYER_TYPES, write_published_layer_types


def rename_tensors(tensors, **new_stems):
    return {".".join(new_stems.get(part, part) for part in name.split(".")): tensor for name, tensor in tensors.items()}


def assert_matches(model, metadata, tensors, tmp_path):
    path = write_model_gguf(tmp_path / "legacy.gguf", metadata, tensors)
    np.testing.assert_allclose(run_reference(path), model.expected, atol=3e-4)


@pytest.mark.parametrize(("name", "old", "new"), [("olmo3", "olmo2", "olmo3"), ("laguna-moe", "laguna", "laguna")])
def test_ollama_yarn_attention_factor_is_applied_once(name, old, new, tiny_model, tmp_path):
    metadata, tensors = open_metadata_and_tensors(tiny_model(name))
    metadata = metadata.without(f"{old}.rope.freq_base_swa") | {f"{old}.rope.scaling.attn_factor": 1 + np.log(4) / 10}
    if old == "laguna":
        metadata = metadata.without("laguna.attention.sliding_window_pattern") | {"laguna.rope.swa.freq_base": 1e4}
        tensors = rename_tensors(tensors, attn_gate="attn_g")
    else:
        metadata = rename_architecture(metadata, old, new)

    assert_matches(tiny_model(name), metadata, tensors, tmp_path)


def test_ollama_glm_ocr_with_separate_gate_matches_transformers(tiny_model, tmp_path):
    model = tiny_model("glm-ocr")
    metadata, tensors = open_metadata_and_tensors(model)
    metadata = metadata.without("glm4.rope.dimension_sections", "glm4.rope.dimension_count")
    metadata = rename_architecture(metadata | {"glm4.rope.mrope_section": [4, 2, 2]}, "glm4", "glmocr")
    for prefix in ("blk.0", "blk.1"):
        fused = tensors[f"{prefix}.ffn_up.weight"]
        tensors[f"{prefix}.ffn_gate.weight"] = views.slice_rows(fused, 0, 96)
        tensors[f"{prefix}.ffn_up.weight"] = views.slice_rows(fused, 96, 192)
    tensors = rename_tensors(
        tensors, attn_output="attn_out", post_attention_norm="post_attn_norm", post_ffw_norm="post_ffn_norm"
    )

    assert_matches(model, metadata, tensors, tmp_path)


def test_qwen3_next_with_unsplit_projection_matches_transformers(tiny_model, tmp_path):
    model = tiny_model("qwen3-next-moe")
    metadata, tensors = open_metadata_and_tensors(model)
    originals = load_file(model.directory / "model.safetensors")
    for layer in range(3):
        del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
        fused = originals[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        tensors[f"blk.{layer}.ssm_in.weight"] = ArrayTensor(fused)
        tensors[f"blk.{layer}.ssm_dt"] = tensors.pop(f"blk.{layer}.ssm_dt.bias")

    assert_matches(model, metadata | {"qwen3next.attention.head_count_kv": [0, 0, 0, 2]}, tensors, tmp_path)


def test_starcoder2_without_a_window_key_gets_the_released_window(make_editable_model, tmp_path):
    model = make_editable_model("starcoder2", sliding_window=4096)
    metadata, tensors = open_metadata_and_tensors(model)

    path = write_model_gguf(tmp_path / "old.gguf", metadata.without("starcoder2.attention.sliding_window"), tensors)

    assert load_graph(path) == load_graph(model.directory)


@pytest.mark.parametrize("architecture", ["deepseek2", "glm4moelite"])
def test_latent_attention_with_one_up_projection_matches_transformers(architecture, tiny_model, tmp_path):
    model = tiny_model("deepseek-v3-moe")
    metadata, tensors = open_metadata_and_tensors(model)
    originals = load_file(model.directory / "model.safetensors")
    for layer in range(2):
        del tensors[f"blk.{layer}.attn_k_b.weight"], tensors[f"blk.{layer}.attn_v_b.weight"]
        fused = originals[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
        tensors[f"blk.{layer}.attn_kv_b.weight"] = ArrayTensor(fused)
    metadata = metadata.without(*(key for key in metadata if key.endswith(("_mla", "gating_func", "yarn_attn_factor"))))
    sizes = {"key_length": 24, "value_length": 24, "head_count_kv": 4}
    metadata |= {f"deepseek2.attention.{key}": size for key, size in sizes.items()}
    if architecture != "deepseek2":
        metadata = rename_architecture(metadata | {"deepseek2.attention.key_length_mla": 40}, "deepseek2", architecture)

    assert_matches(model, metadata, tensors, tmp_path)


def test_ollama_lfm2_matches_transformers(tiny_model, tmp_path):
    metadata, tensors = open_metadata_and_tensors(tiny_model("lfm2"))
    metadata |= {"lfm2.feed_forward_length": 130}

    assert_matches(tiny_model("lfm2"), metadata, rename_tensors(tensors, token_embd_norm="output_norm"), tmp_path)


def test_ollama_nemotron_with_latent_experts_matches_transformers(tiny_model, tmp_path):
    model = tiny_model("nemotron-h-latent-moe")
    metadata, tensors = open_metadata_and_tensors(model)
    metadata = metadata.without("nemotron_h_moe.moe_latent_size", "nemotron_h_moe.attention.layer_norm_rms_epsilon")
    tensors = rename_tensors(tensors, ffn_latent_down="ffn_latent_in", ffn_latent_up="ffn_latent_out")

    assert_matches(model, rename_architecture(metadata, "nemotron_h_moe", "nemotron_h_omni"), tensors, tmp_path)


@pytest.mark.parametrize("name", RENAMED_LAYER_TYPES)
def test_published_layer_types_give_the_same_graph(name, tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model(name).directory, tmp_path / "model")

    write_published_layer_types(directory)

    assert load_graph(directory) == load_graph(tiny_model(name).directory)
