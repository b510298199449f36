"""A model that would give incorrect output is rejected, with an error that names the cause."""

import re

import numpy as np
import pytest

from puna.checkpoint.loader import open_checkpoint
from puna.errors import ModelFileError, PunaError, UnsupportedError
from puna.formats.json_file import read_json
from puna.formats.safetensors import read_safetensors
from puna.formats.tensor import ArrayTensor
from puna.models.build import build_graph
from puna.models.hf.convert import convert_hf_checkpoint
from tests.models.outputs import load_graph
from tests.support.tiny import make_llama_weights, make_tiny_llama

ONES = ArrayTensor(np.ones(64))


def make_hf_llama(**changes):
    config, weights = make_llama_weights()
    return config | changes, {name: ArrayTensor(values) for name, values in weights.items()}


def test_an_unknown_architecture_is_named():
    metadata, tensors = make_tiny_llama()

    with pytest.raises(UnsupportedError, match=r"'mamba' is not supported.*llama"):
        build_graph(metadata | {"general.architecture": "mamba"}, tensors)
    with pytest.raises(UnsupportedError, match=r"'mamba' \(MambaForCausalLM\) is not supported"):
        convert_hf_checkpoint(*make_hf_llama(model_type="mamba", architectures=["MambaForCausalLM"]))


@pytest.mark.parametrize("layout", ["rope_scaling", "rope_parameters"])
def test_an_unknown_rope_scaling_is_named(layout):
    with pytest.raises(UnsupportedError, match="'spiral'"):
        convert_hf_checkpoint(*make_hf_llama(**{layout: {"rope_type": "spiral", "factor": 2.0}}))


def test_unexpected_tensor_is_an_error():
    metadata, tensors = make_tiny_llama()
    config, weights = make_hf_llama()

    with pytest.raises(UnsupportedError, match=r"unexpected tensors .* blk\.0\.attn_q_norm\.weight"):
        build_graph(metadata, tensors | {"blk.0.attn_q_norm.weight": ONES})
    with pytest.raises(UnsupportedError, match=r"unexpected tensors .* model\.layers\.0\.mystery\.weight"):
        convert_hf_checkpoint(config, weights | {"model.layers.0.mystery.weight": ONES})


def test_ignorable_tensors_do_not_change_the_graph():
    config, weights = make_hf_llama()
    metadata, tensors = convert_hf_checkpoint(config, weights)
    extras = dict.fromkeys(["model.layers.0.self_attn.rotary_emb.inv_freq", "model.visual.blocks.0.weight"], ONES)

    assert list(convert_hf_checkpoint(config, weights | extras)[1]) == list(tensors)
    assert build_graph(metadata, tensors | {"v.blk.0.attn_q.weight": ONES}) == build_graph(metadata, tensors)


def test_shape_mismatch_error_gives_both_shapes():
    metadata, tensors = make_tiny_llama()

    with pytest.raises(ModelFileError, match=r"blk\.1\.ffn_up\.weight has shape \(96, 64\).*\(128, 64\)"):
        build_graph(metadata, tensors | {"blk.1.ffn_up.weight": ArrayTensor(np.ones((96, 64)))})


@pytest.mark.parametrize("name", ["qwen2", "qwen3.5-moe", "gemma4", "gemma4-moe", "gpt-oss", "bloom", "bert-reranker"])
def test_any_missing_tensor_is_detected(name, tiny_model):
    checkpoint = open_checkpoint(tiny_model(name).directory)
    # A file without one of these is a valid model of another kind.
    optional = r"(output|token_types|.*layer_output_scale)\.weight|cls.*\.bias|.*ffn_down_exps\.scale"
    optional += r"|blk\.1\.attn_v\.weight" if name == "gemma4" else ""

    for missing_name in [key for key in checkpoint.tensors if not re.fullmatch(optional, key)]:
        with pytest.raises(PunaError):
            build_graph(
                checkpoint.metadata, {key: tensor for key, tensor in checkpoint.tensors.items() if key != missing_name}
            )
            pytest.fail(f"the missing tensor {missing_name} was not detected")


INVALID_VALUES = [None, "text", -1, 0, 3, 2.5, 2**31 - 1, 2**62, float("nan"), [], [1], ["a"], {"a": 1}, True]


@pytest.mark.parametrize("name", ["llama-yarn", "phi4-mini", "qwen3.5-moe", "gemma4", "gpt-oss", "bloom", "bert"])
def test_invalid_gguf_value_raises_only_puna_errors(name, tiny_model):
    checkpoint = open_checkpoint(tiny_model(name).directory)
    metadata = {key: checkpoint.metadata[key] for key in checkpoint.metadata if not key.startswith("tokenizer")}

    rejected_count = sum(
        is_rejected(metadata | {key: value}, checkpoint.tensors) for key in metadata for value in INVALID_VALUES
    )

    assert rejected_count > len(metadata) * len(INVALID_VALUES) / 2


@pytest.mark.parametrize("name", ["llama-llama3", "phi4-mini", "qwen3.5-moe", "gemma4-moe", "bloom", "xlm-roberta"])
def test_invalid_config_value_raises_only_puna_errors(name, tiny_model):
    directory = tiny_model(name).directory
    config = read_json(directory / "config.json")
    weights = read_safetensors(directory / "model.safetensors")

    rejected_count = sum(
        is_rejected(config | {key: value}, weights, convert_hf_checkpoint) for key in config for value in INVALID_VALUES
    )

    assert rejected_count > 5 * len(INVALID_VALUES)


def is_rejected(config, tensors, convert=lambda *model: model):
    try:
        build_graph(*convert(config, tensors))
    except PunaError:
        return True
    return False


def test_multi_label_classifier_is_rejected(make_editable_model):
    with pytest.raises(UnsupportedError, match="classifier with 5 labels"):
        load_graph(make_editable_model("bert-reranker", num_labels=5).directory)
