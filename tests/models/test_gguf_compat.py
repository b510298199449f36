"""GGUFs with Ollama's keys and tensor names: from Ollama's converter, or edited to match its older files."""

import json
import os
import subprocess

import numpy as np
import pytest

from puna.checkpoint.loader import open_checkpoint
from puna.formats import views
from puna.formats.gguf import Metadata, read_gguf
from puna.formats.tensor import ArrayTensor
from puna.graph.model_graph import Task
from puna.models.gguf_compat import translate_legacy_gguf
from tests.models.outputs import load_graph, run_reference, write_model_gguf
from tests.support.model_configs import MULTIMODAL, make_rope_config, write_legacy_config
from tests.support.processes import find_free_port, run_process


@pytest.fixture(scope="module")
def convert_with_ollama(peers_directory, tmp_path_factory):
    """Yield a function that converts a directory with `ollama create` and returns the GGUF's path."""
    home = tmp_path_factory.mktemp("ollama")
    program = peers_directory / "ollama/bin/ollama"
    address = f"127.0.0.1:{find_free_port()}"
    environment = {"HOME": str(home), "OLLAMA_MODELS": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    process_options = {"env": os.environ | environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    def create(directory):
        (directory / "preprocessor_config.json").write_text("{}")
        (home / "Modelfile").write_text(f"FROM {directory}")
        subprocess.run([program, "create", "tiny", "-f", home / "Modelfile"], check=True, **process_options)
        manifest = json.loads(next(home.glob("manifests/*/library/tiny/latest")).read_text())
        return home / "blobs" / manifest["layers"][0]["digest"].replace(":", "-")

    with run_process([program, "serve"], process_options["env"], url=f"http://{address}"):
        yield create


@pytest.mark.parametrize(
    "name",
    [
        *("llama-llama3", "ministral3", "mistral-small3", "qwen2", "qwen2.5-vl", "qwen3-vl", "qwen3.5-vision", "gemma"),
        *("gemma2", "gemma3", "gemma4-vision", "phi3", "phi3-longrope", "phi4-mini", "gpt-oss-mxfp4", "command-r"),
    ],
)
def test_gguf_from_ollama_matches_transformers(name, make_editable_model, convert_with_ollama):
    model = make_editable_model(name)
    if not name.startswith(("qwen3.5", "ministral", "mistral")):
        write_legacy_config(model.directory)
    if name == "qwen2.5-vl":
        config = json.loads((model.directory / "config.json").read_text())
        (model.directory / "config.json").write_text(json.dumps(config.pop("text_config") | config))

    np.testing.assert_allclose(run_reference(convert_with_ollama(model.directory)), model.expected, atol=2e-3)


def test_ollama_gemma3_vision_gets_default_rope_and_epsilon(make_editable_model, convert_with_ollama):
    # Ollama's converter derives the head counts from the layer count.
    sizes = {"num_hidden_layers": 34, "num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 32}
    ropes = {
        "full_attention": make_rope_config("linear", 1e6, factor=8.0),
        "sliding_attention": make_rope_config(theta=1e4),
    }
    ropes = {"rope_parameters": {kind: keys["rope_parameters"] for kind, keys in ropes.items()}}
    text = MULTIMODAL["gemma3-vision"][1]["text_config"] | sizes | ropes
    model = make_editable_model("gemma3-vision", text_config=text)
    write_legacy_config(model.directory)

    np.testing.assert_allclose(run_reference(convert_with_ollama(model.directory)), model.expected, atol=2e-3)


def open_metadata_and_tensors(model):
    checkpoint = open_checkpoint(model.directory)
    return checkpoint.metadata, dict(checkpoint.tensors)


def rename_architecture(metadata, old, new):
    keys = [key for key in metadata if key.startswith(f"{old}.")]
    moved = {new + key.removeprefix(old): metadata[key] for key in keys}
    return metadata.without(*keys) | moved | {"general.architecture": new}


def test_legacy_mixtral_per_expert_tensors_are_stacked(tiny_model, tmp_path):
    model = tiny_model("mixtral")
    metadata, tensors = open_metadata_and_tensors(model)
    for name in [name for name in tensors if "_exps" in name]:
        stack = tensors.pop(name)
        for index, values in enumerate(stack.read_floats().reshape(stack.shape)):
            tensors[name.replace("_exps", f".{index}")] = ArrayTensor(values)

    np.testing.assert_allclose(
        run_reference(write_model_gguf(tmp_path / "old.gguf", metadata, tensors)), model.expected, atol=3e-4
    )


def test_legacy_gemma2_gets_default_window_and_softcaps(make_editable_model, tmp_path):
    defaults = {"sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    model = make_editable_model("gemma2", **defaults)
    metadata, tensors = open_metadata_and_tensors(model)
    metadata = metadata.without(*(key for key in metadata if "sliding" in key or "softcapping" in key))

    assert load_graph(write_model_gguf(tmp_path / "old.gguf", metadata, tensors)) == load_graph(model.directory)


def test_mtp_layer_is_skipped(tiny_model, tmp_path):
    model = tiny_model("qwen3.5")
    metadata, tensors = open_metadata_and_tensors(model)
    metadata |= {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    tensors |= {name.replace("blk.3", "blk.4"): tensor for name, tensor in tensors.items()}
    tensors["blk.4.nextn.enorm.weight"] = tensors["output_norm.weight"]

    assert load_graph(write_model_gguf(tmp_path / "mtp.gguf", metadata, tensors)) == load_graph(model.directory)


def test_embedding_model_ignores_its_pooler(tiny_model, tmp_path):
    model = tiny_model("bert")
    metadata, tensors = open_metadata_and_tensors(model)
    tensors["cls.weight"] = ArrayTensor(np.eye(64))

    assert load_graph(write_model_gguf(tmp_path / "pooler.gguf", metadata, tensors)) == load_graph(model.directory)


def test_pooling_decoder_ignores_its_lm_head(tiny_model, tmp_path):
    metadata, tensors = open_metadata_and_tensors(tiny_model("qwen2"))

    path = write_model_gguf(tmp_path / "q.gguf", metadata | {"qwen2.pooling_type": 3}, tensors)

    assert load_graph(path).task is Task.EMBED


def test_ollama_gpt_oss_with_fused_tensors_matches_transformers(tiny_model, tmp_path):
    model = tiny_model("gpt-oss")
    metadata, tensors = open_metadata_and_tensors(model)
    for prefix in ("blk.0", "blk.1"):
        for suffix in ("weight", "bias"):
            parts = [tensors.pop(f"{prefix}.attn_{part}.{suffix}") for part in "qkv"]
            tensors[f"{prefix}.attn_qkv.{suffix}"] = views.concatenate(parts)
            gate, up = (tensors.pop(f"{prefix}.ffn_{part}_exps.{suffix}") for part in ("gate", "up"))
            pairs = np.stack([part.read_floats().reshape(part.shape) for part in (gate, up)], axis=2)
            tensors[f"{prefix}.ffn_gate_up_exps.{suffix}"] = ArrayTensor(pairs.reshape(4, -1, *gate.shape[2:]))

    path = write_model_gguf(tmp_path / "fused.gguf", rename_architecture(metadata, "gpt-oss", "gptoss"), tensors)

    np.testing.assert_allclose(run_reference(path), model.expected, atol=3e-4)


def test_ollama_gemma4_with_fused_experts_matches_transformers(tiny_model, tmp_path):
    model = tiny_model("gemma4-moe")
    metadata, tensors = open_metadata_and_tensors(model)
    for prefix in ("blk.0", "blk.1"):
        tensors[f"{prefix}.ffn_gate_inp.per_expert_scale"] = tensors.pop(f"{prefix}.ffn_down_exps.scale")
        halves = [tensors.pop(f"{prefix}.ffn_{part}_exps.weight") for part in ("gate", "up")]
        fused = np.concatenate([half.read_floats().reshape(half.shape) for half in halves], axis=1)
        tensors[f"{prefix}.ffn_gate_up_exps.weight"] = ArrayTensor(fused)

    np.testing.assert_allclose(
        run_reference(write_model_gguf(tmp_path / "g.gguf", metadata, tensors)), model.expected, atol=3e-4
    )


def test_ollama_embedding_gemma_stored_as_gemma3_is_detected(tiny_model, tmp_path):
    model = tiny_model("embedding-gemma")
    metadata, tensors = open_metadata_and_tensors(model)
    wider, narrower = np.random.default_rng(0).standard_normal((2, 96, 64), np.float32) / 8
    tensors |= {"dense.0.weight": ArrayTensor(wider), "dense.1.weight": ArrayTensor(narrower.T)}
    tensors["norm.weight"] = tensors.pop("output_norm.weight")

    path = write_model_gguf(tmp_path / "g.gguf", rename_architecture(metadata, "gemma-embedding", "gemma3"), tensors)

    np.testing.assert_allclose(run_reference(path), model.expected @ wider.T @ narrower, atol=3e-4)


def test_ollama_gemma3_softcap_and_extra_tokens_are_dropped(tiny_model, tmp_path):
    model = tiny_model("gemma3")
    metadata, tensors = open_metadata_and_tensors(model)
    tokens = metadata["tokenizer.ggml.tokens"]
    metadata = metadata.without("gemma3.rope.freq_base", "gemma3.rope.freq_base_swa") | {
        "gemma3.rope.global.freq_base": 1e6,
        "gemma3.rope.local.freq_base": 1e4,
        "gemma3.final_logit_softcapping": 1.0,
        "tokenizer.ggml.tokens": [*tokens, "<image_soft_token>"],
    }

    path = write_model_gguf(tmp_path / "g.gguf", metadata, tensors)

    np.testing.assert_allclose(run_reference(path), model.expected, atol=3e-4)
    assert list(open_checkpoint(path).metadata["tokenizer.ggml.tokens"]) == list(tokens)


@pytest.mark.parametrize(
    ("architecture", "token_count", "pre_tokenizer"),
    [("llama", 128256, "llama-bpe"), ("gptoss", 9, "gpt-4o"), ("mistral3", 9, "tekken")],
)
def test_missing_pre_tokenizer_defaults_by_architecture(architecture, token_count, pre_tokenizer):
    metadata = Metadata({"general.architecture": architecture, "tokenizer.ggml.model": "gpt2"})
    metadata |= {"tokenizer.ggml.tokens": ["a"] * token_count}

    assert translate_legacy_gguf(metadata, {})[0]["tokenizer.ggml.pre"] == pre_tokenizer
    assert translate_legacy_gguf(metadata | {"tokenizer.ggml.pre": "qwen2"}, {})[0]["tokenizer.ggml.pre"] == "qwen2"


def test_a_converted_ministral3_has_the_rope_keys_that_ollama_writes(make_editable_model, convert_with_ollama):
    directory = make_editable_model("ministral3").directory
    ollama_metadata = read_gguf(convert_with_ollama(directory)).metadata
    puna_metadata = open_checkpoint(directory).metadata

    for key in ("rope.scaling.mscale", "rope.scaling.mscale_all_dim", "rope.scaling_beta"):
        assert puna_metadata[f"mistral3.{key}"] == ollama_metadata[f"mistral3.{key}"]
