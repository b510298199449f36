"""PiSSA, OLoRA and LoRA on MoE experts, with PEFT as the oracle."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from puna.api import Model
from puna.checkpoint import open_checkpoint
from puna.convert.convert import convert_model
from puna.errors import ModelFileError, UnsupportedError
from tests.convert.support import (
    TOKENS,
    compute_logits,
    compute_reference_logits,
    create_stored_model,
    edit_json,
    load_reference_model,
    open_stored_model,
    write_unpadded_model,
)
from tests.convert.test_adapters import train_adapter
from tests.support.model_configs import make_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def assert_logits_match(base, adapter, expected):
    """Check the adapter in place, from the store, and merged into one GGUF."""
    assert np.abs(compute_logits(open_checkpoint(base)) - expected).max() > 0.02
    merged_path = adapter.parent / "merged.gguf"
    convert_model(str(base), merged_path, adapters=[str(adapter)])
    stored = open_stored_model(create_stored_model(base, adapters=[adapter]))
    for checkpoint in (open_checkpoint(base, [adapter]), stored, open_checkpoint(merged_path)):
        np.testing.assert_allclose(compute_logits(checkpoint), expected, atol=1e-3)


@pytest.mark.parametrize("initialization", ["pissa", "olora"])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama-biased", {"use_dora": True, "use_rslora": True, "rank_pattern": {"up_proj": 6}}),
        ("qwen3.5", {"target_modules": "all-linear"}),  # GGUF permutes columns
        ("gpt2", {"target_modules": "all-linear"}),  # the weights are transposed
        ("deepseek-v2-lite-moe", {"target_modules": ["kv_b_proj"]}),  # GGUF splits the weight
    ],
)
def test_residual_initialization_matches_peft(tmp_path, family, config, initialization):
    base = make_tiny_model(family, tmp_path / "base").directory
    model = train_adapter(load_reference_model(base), tmp_path / "adapter", init_lora_weights=initialization, **config)

    assert_logits_match(base, tmp_path / "adapter", compute_reference_logits(model))


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_pissa_on_saved_embedding_and_head_matches_peft(tmp_path, tied):
    base = write_unpadded_model(tmp_path / "base", tie_word_embeddings=tied)
    config = {"init_lora_weights": "pissa", "target_modules": ["embed_tokens", "lm_head"]}
    model = train_adapter(load_reference_model(base), tmp_path / "adapter", save_embedding_layers=True, **config)

    assert_logits_match(base, tmp_path / "adapter", compute_reference_logits(model))


def test_pissa_needs_an_unquantized_base(base_directory, tmp_path):
    model = train_adapter(load_reference_model(base_directory), tmp_path / "adapter", init_lora_weights="pissa")
    expected = compute_reference_logits(model)
    convert_model(str(base_directory), tmp_path / "base.gguf", quantize="q8_0")

    with pytest.raises(UnsupportedError, match="unquantized base, with -q"):
        create_stored_model(tmp_path / "base.gguf", adapters=[tmp_path / "adapter"])
    stored = open_stored_model(create_stored_model(base_directory, adapters=[tmp_path / "adapter"], quantize="q8_0"))
    assert np.abs(compute_logits(stored) - expected).mean() < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3-moe", EXPERTS | {"rank_pattern": {"experts.down_proj": 2}, "alpha_pattern": {"gate_up_proj": 20}}),
        ("qwen3-moe", EXPERTS | {"target_parameters": ["layers.1.mlp.experts.down_proj"]}),
        ("qwen3-moe", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "q_proj"]}),
        ("deepseek-v3-moe", {}),  # the same targets match dense layers, shared experts and routed experts
        ("gpt-oss", EXPERTS),
        ("granite-moe", EXPERTS),
        ("nemotron-h-moe", EXPERTS | {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    ],
)
def test_lora_on_stacked_experts_matches_peft(tmp_path, family, config):
    base = make_tiny_model(family, tmp_path / "base").directory
    model = train_adapter(load_reference_model(base), tmp_path / "adapter", **config)

    assert_logits_match(base, tmp_path / "adapter", compute_reference_logits(model))


@pytest.mark.parametrize("config", [{}, {"use_dora": True, "init_lora_weights": "pissa"}], ids=["lora", "pissa-dora"])
def test_lora_on_expert_modules_matches_peft(tmp_path, config):
    """transformers 4 has a module for each expert, so PEFT adapts a stand-in with those module names."""
    import torch

    base = make_tiny_model("qwen3-moe", tmp_path / "base").directory
    model = load_reference_model(base)
    stacks = model.model.layers[1].mlp.experts
    weights = {"1.gate_proj": stacks.gate_up_proj[1, :32], "4.gate_proj": stacks.gate_up_proj[4, :32]}
    weights |= {"0.up_proj": stacks.gate_up_proj[0, 32:], "5.down_proj": stacks.down_proj[5]}
    stand_in = torch.nn.Module()
    experts = stand_in
    for name in ("model", "layers", "1", "mlp", "experts"):
        experts.add_module(name, torch.nn.Module())
        experts = experts.get_submodule(name)
    for name, weight in weights.items():
        linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
        linear.weight.data = weight.detach().clone()
        index, projection = name.split(".")
        experts.add_module(index, torch.nn.ModuleDict({projection: linear}))
    train_adapter(stand_in, tmp_path / "adapter", rank_pattern={"4.gate_proj": 2}, **config).merge_and_unload()
    for name, weight in weights.items():
        weight.data.copy_(experts.get_submodule(name).weight)

    assert_logits_match(base, tmp_path / "adapter", compute_reference_logits(model))


def test_engine_runs_lora_on_quantized_experts_and_router(tmp_path):
    base = make_tiny_model("qwen3-moe", tmp_path / "base").directory
    config = EXPERTS | {"target_parameters": [*EXPERTS["target_parameters"], "gate.weight"], "lora_alpha": 32}
    expected = compute_reference_logits(train_adapter(load_reference_model(base), tmp_path / "adapter", **config))[-1]
    convert_model(str(base), tmp_path / "base.gguf", quantize="q8_0")
    notes = []

    with Model(create_stored_model(base, adapters=[tmp_path / "adapter"])) as model:
        np.testing.assert_allclose(model.logits(TOKENS)[0], expected, atol=2e-3)
    with Model(create_stored_model(tmp_path / "base.gguf", adapters=[tmp_path / "adapter"], notes=notes)) as model:
        assert np.abs(model.logits(TOKENS)[0] - expected).mean() < 0.1 * expected.std()
    assert any("quantized MoE experts" in note for note in notes)


@pytest.mark.parametrize("module", ["experts.6.down_proj", "experts"])
def test_lora_for_another_expert_count_is_rejected(tmp_path, module):
    base = make_tiny_model("qwen3-moe", tmp_path / "base").directory
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    size = 4 * 7 if module == "experts" else 4
    prefix = f"base_model.model.model.layers.0.mlp.{module}"
    tensors = {f"{prefix}.lora_A.weight": np.ones((size, 32)), f"{prefix}.lora_B.weight": np.ones((64, size))}
    save_file(tensors, adapter / "adapter_model.safetensors")
    edit_json(adapter / "adapter_config.json", peft_type="LORA", r=4, target_parameters=["experts.down_proj"])

    with pytest.raises(ModelFileError, match="7 x 64 x 32 in the adapter and 6 x 64 x 32 in the base"):
        open_checkpoint(base, [adapter])
