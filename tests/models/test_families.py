"""Every family's graph, run by the reference interpreter, with transformers as the oracle."""

from pathlib import Path

import numpy as np
import pytest

from puna.checkpoint.loader import open_checkpoint
from puna.models.build import build_graph
from puna.models.families import FAMILIES
from puna.models.hf.model_types import HF_MODEL_TYPES
from tests.models.outputs import convert_to_gguf, load_graph, run_reference
from tests.support.model_configs import MODEL_NAMES, TOKENS, write_legacy_config
from tests.support.tiny import make_tiny_llama


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_hf_directory_and_its_gguf_match_transformers(name, tiny_model, tmp_path):
    model = tiny_model(name)

    from_directory = run_reference(model.directory)
    from_gguf = run_reference(convert_to_gguf(model.directory, tmp_path / "model.gguf"))

    np.testing.assert_allclose(from_directory, model.expected, atol=3e-4)
    np.testing.assert_array_equal(from_gguf, from_directory)


def test_every_family_has_a_tiny_model(tiny_model):
    tested = {open_checkpoint(tiny_model(name).directory).architecture for name in MODEL_NAMES}

    assert set(FAMILIES) - tested == {"jais"}  # transformers lacks it, so test_llama_cpp.py covers it
    assert {model_type.family.architecture for model_type in HF_MODEL_TYPES.values()} <= set(FAMILIES)


@pytest.mark.parametrize(
    "name",
    [
        *("llama", "llama-linear", "llama-yarn", "llama-llama3", "llama-longrope", "phi2", "phi4-mini", "gpt-oss"),
        *("gemma3-vision", "gemma4-moe", "qwen2.5-vl", "qwen3.5", "ministral3"),
    ],
)
def test_the_old_config_layout_gives_the_same_gguf(name, make_editable_model, tmp_path):
    directory = make_editable_model(name).directory
    new = convert_to_gguf(directory, tmp_path / "new.gguf").read_bytes()

    write_legacy_config(directory)

    assert convert_to_gguf(directory, tmp_path / "old.gguf").read_bytes() == new


def test_longrope_uses_short_factors_for_a_short_sequence(tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    directory = tiny_model("phi3-longrope").directory
    tokens = TOKENS[:64]
    expected = AutoModelForCausalLM.from_pretrained(directory)(torch.tensor([tokens])).logits[0].detach().numpy()

    assert load_graph(directory).long_rope_threshold == 64
    np.testing.assert_allclose(run_reference(directory, tokens), expected, atol=3e-4)


def test_yarn_added_to_a_config_lengthens_the_context():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}

    assert build_graph(*make_tiny_llama(max_position_embeddings=2048, rope_scaling=yarn)).context_length == 8192


def test_qwen3_vl_with_transposed_experts_matches_transformers(make_editable_model):
    from safetensors.numpy import load_file, save_file

    model = make_editable_model("qwen3-vl-moe")
    weights = load_file(model.directory / "model.safetensors")
    stacks = {name: values.swapaxes(1, 2).copy() for name, values in weights.items() if ".experts." in name}
    save_file(weights | stacks, model.directory / "model.safetensors")

    np.testing.assert_allclose(run_reference(model.directory), model.expected, atol=3e-4)


def test_reranker_applies_token_type_ids(tiny_model):
    import torch
    from transformers import AutoModelForSequenceClassification

    directory = tiny_model("bert-reranker").directory
    token_type_ids = torch.arange(len(TOKENS))[None] >= 20
    reference = AutoModelForSequenceClassification.from_pretrained(directory)
    expected = reference(torch.tensor([TOKENS]), token_type_ids=token_type_ids.long()).logits.detach().numpy()

    np.testing.assert_allclose(run_reference(directory, token_type_boundary=20), expected, atol=1e-5)


def test_the_manual_lists_every_family():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()

    assert [name for name in (*FAMILIES, *HF_MODEL_TYPES) if f"`{name}`" not in page] == []
