"""Training wrappers in tensor names, and config keys that transformers ignores, do not change a model."""

import copy
import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from puna.checkpoint import open_checkpoint
from puna.errors import ModelFileError, PunaError
from puna.formats.json_file import read_json
from puna.formats.model_directory import find_weights
from puna.formats.weights import read_weights
from puna.models.build import build_graph
from puna.models.hf.convert import convert_hf_checkpoint
from tests.convert.support import (
    assert_same_tensors,
    compute_logits,
    compute_reference_logits,
    edit_json,
    edit_weights,
    load_reference_model,
    write_unpadded_model,
)
from tests.convert.test_adapters import train_adapter
from tests.support import model_configs


def wrap_name(name):
    name = re.sub(r"(\.\d+\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module._orig_mod.", name, count=1)
    return f"module._orig_mod.{name}"


def wrap_tensor_names(path):
    save_file({wrap_name(name): values for name, values in load_file(path).items()}, path)


@pytest.mark.parametrize("name", model_configs.MODEL_NAMES)
def test_wrapped_names_import_as_same_model(tiny_model, tmp_path, name):
    original = tiny_model(name).directory
    wrapped = shutil.copytree(original, tmp_path / "wrapped")

    wrap_tensor_names(wrapped / "model.safetensors")

    assert_same_tensors(open_checkpoint(wrapped), open_checkpoint(original))


@pytest.mark.parametrize("container_key", ["model_state_dict", "module"])
def test_state_dict_of_real_wrappers_imports(tmp_path, container_key):
    import torch
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    directory = write_unpadded_model(tmp_path)
    model = load_reference_model(directory)
    expected = compute_reference_logits(model)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    parameters = torch.nn.DataParallel(torch.compile(model)).named_parameters()
    torch.save({container_key: dict(parameters), "epoch": 3}, directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()

    np.testing.assert_allclose(compute_logits(open_checkpoint(directory)), expected, atol=2e-4)


def test_wrapped_adapter_matches_peft(base_directory, tmp_path):
    expected = compute_reference_logits(
        train_adapter(load_reference_model(base_directory), tmp_path, alpha_pattern={"layers.1.mlp.up_proj": 40})
    )

    wrap_tensor_names(tmp_path / "adapter_model.safetensors")
    edit_json(tmp_path / "adapter_config.json", alpha_pattern={wrap_name("model.layers.1.mlp.up_proj"): 40})

    np.testing.assert_allclose(compute_logits(open_checkpoint(base_directory, [tmp_path])), expected, atol=2e-4)


def test_wrapped_duplicate_is_rejected(tmp_path):
    edit_weights(
        write_unpadded_model(tmp_path), lambda weights: weights.update({"module.lm_head.weight": np.ones((263, 64))})
    )

    with pytest.raises(ModelFileError, match=r"module\.lm_head\.weight.* name the same parameter"):
        open_checkpoint(tmp_path)


# Every value differs from the one that the test models have.
STRAY_KEYS = {
    **dict.fromkeys(("n_layer", "num_key_value_heads", "num_experts_per_tok", "top_k_experts"), 1),
    **dict.fromkeys(("n_head", "num_experts", "num_local_experts", "sliding_window_pattern"), 3),
    **dict.fromkeys(("n_embd", "n_embed", "n_inner", "intermediate_size", "head_dim"), 48),
    **dict.fromkeys(("moe_intermediate_size", "expert_intermediate_size", "shared_expert_intermediate_size"), 48),
    **dict.fromkeys(("n_positions", "rotary_emb_base", "rope_local_base_freq", "sliding_window"), 20),
    **dict.fromkeys(("layer_norm_epsilon", "layer_norm_eps", "rms_norm_eps"), 0.5),
    **dict.fromkeys(("partial_rotary_factor", "rotary_emb_fraction"), 0.75),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), 0.5),
    **dict.fromkeys(("hidden_act", "hidden_activation", "activation_function"), "relu"),
    **dict.fromkeys(("use_bidirectional_attention", "use_sliding_window"), True),
    "text_config": {"hidden_size": 48},
    "layer_types": ["full_attention", "full_attention"],
}
MODEL_TYPE_SAMPLES = [
    *("llama", "mistral", "ministral", "ministral3", "mixtral", "qwen2", "qwen2-windowed", "qwen2-moe", "qwen3"),
    *("qwen3-moe", "qwen3.5", "qwen3.5-moe", "gemma", "gemma2", "gemma3", "gemma4-moe", "gemma4-unified", "phi2"),
    *("phi3", "gpt-oss", "granite", "granite-moe", "command-r", "command-r7b", "bloom", "gpt2", "bert", "xlm-roberta"),
    *("qwen2.5-vl", "qwen3-vl", "qwen3-vl-moe"),
]


def compute_reference_output(model, config, directory):
    """Return the output of `model`'s weights under `config`, or None if transformers cannot run them."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    (directory / "config.json").write_text(json.dumps(config))
    try:
        loaded_config = AutoConfig.from_pretrained(directory, attn_implementation="eager")
        is_same_class = type(loaded_config) is type(model.config)  # `layer_types` turns Mistral into Ministral
        variant = (type(model) if is_same_class else AutoModelForCausalLM.from_config)(loaded_config).eval()
        variant.load_state_dict(model.state_dict())
        with torch.no_grad():
            return variant(input_ids=torch.tensor([model_configs.TOKENS[:32]]), use_cache=False)[0].numpy()
    except Exception:
        return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODEL_TYPE_SAMPLES)
def test_config_key_has_effect_only_if_it_has_in_transformers(tmp_path, name):
    import transformers

    directory = model_configs.make_tiny_model(name, tmp_path).directory
    config = read_json(directory / "config.json")
    tensors = read_weights(find_weights(directory))
    model = getattr(transformers, config["architectures"][0]).from_pretrained(directory)
    original_output = compute_reference_output(model, config, directory)
    original_graph = build_graph(*convert_hf_checkpoint(config, tensors))
    expected = {}
    actual = {}

    for key, value in STRAY_KEYS.items():
        if key == "use_bidirectional_attention" and name in ("gemma", "gemma2"):
            continue  # These read it with SDPA attention but not with eager attention.
        variant = copy.deepcopy(config)
        variant.get("text_config", variant)[key] = value
        if (output := compute_reference_output(model, variant, directory)) is None:
            continue
        expected[key] = "ignored" if np.array_equal(output, original_output) else "read"
        try:
            actual[key] = (
                "ignored" if build_graph(*convert_hf_checkpoint(variant, tensors)) == original_graph else "read"
            )
        except PunaError:
            actual[key] = "read"

    assert len(expected) > len(STRAY_KEYS) / 2
    assert actual == expected


def test_qwen2_moe_without_layer_types_alternates_sliding_window(tmp_path):
    tiny_model = model_configs.make_tiny_model("qwen2-moe", tmp_path, use_sliding_window=True, sliding_window=12)

    edit_json(tmp_path / "config.json", without=["layer_types"])

    np.testing.assert_allclose(
        compute_logits(open_checkpoint(tmp_path), model_configs.TOKENS), tiny_model.expected, atol=5e-4
    )
