"""Adapters on Hugging Face tensors that GGUF splits into several, with PEFT as the oracle."""

import numpy as np
import pytest

from puna.checkpoint import open_checkpoint
from tests.convert.support import compute_logits, compute_reference_logits, load_reference_model
from tests.convert.test_adapters import train_adapter

TARGET_MODULES = {
    "qwen3-next-moe": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"],
    "qwen4-exp-moe": ["index_qk_proj", "input_mix_weight_down", "block_inject_weight", "key_proj", "in_proj_qkv"],
    "granite-hybrid": ["input_linear", "output_linear", "q_proj", "k_proj", "in_proj"],
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize("name", TARGET_MODULES)
def test_adapter_on_a_fused_projection_matches_peft(name, use_dora, tiny_model, tmp_path):
    base = tiny_model(name).directory
    adapted = train_adapter(
        load_reference_model(base), tmp_path, target_modules=TARGET_MODULES[name], use_dora=use_dora
    )

    logits = compute_logits(open_checkpoint(base, [tmp_path]))

    np.testing.assert_allclose(logits, compute_reference_logits(adapted), atol=5e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_on_the_latent_up_projection_matches_peft(tiny_model, tmp_path):
    base = tiny_model("deepseek-v3-moe").directory
    target_modules = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]
    adapted = train_adapter(load_reference_model(base), tmp_path, target_modules=target_modules)

    logits = compute_logits(open_checkpoint(base, [tmp_path]))

    np.testing.assert_allclose(logits, compute_reference_logits(adapted), atol=5e-4)
