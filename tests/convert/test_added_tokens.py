"""PEFT adapters that were trained with added tokens, with PEFT's logits as the oracle."""

import base64
import shutil
import subprocess

import numpy as np
import pytest

from puna.api import Model
from puna.checkpoint import open_checkpoint
from puna.convert.convert import convert_model
from puna.errors import ModelFileError
from puna.store import Store
from tests.convert.support import (
    TOKENS,
    add_tokens,
    compute_logits,
    compute_reference_logits,
    create_stored_model,
    edit_json,
    load_reference_model,
    open_stored_model,
    write_unpadded_model,
)
from tests.convert.test_adapters import assert_logits_match, train_adapter
from tests.support.model_configs import VOCAB_SIZE, make_tiny_model
from tests.support.processes import PUNA_COMMAND
from tests.support.server import run_server

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ADDED_IDS = [263, 264]
PROMPT_IDS = [*TOKENS, *ADDED_IDS]
PEFT_SETUPS = {
    "trainable-tokens": {"trainable_token_indices": ADDED_IDS},
    "trainable-tokens-per-layer": {"trainable_token_indices": {"embed_tokens": ADDED_IDS, "lm_head": ADDED_IDS}},
    "modules-to-save": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved-embedding": {"modules_to_save": ["embed_tokens"]},
    "saved-head": {"modules_to_save": ["lm_head"]},
    "saved-and-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "target-modules": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "targeted-and-tied": {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
    "dora": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
}
MAIN_PEFT_SETUPS = ["trainable-tokens", "modules-to-save", "target-modules"]


def train_with_added_tokens(base, adapter, setup, save_embedding_layers=True, row_count=265):
    """Return PEFT's logits. New rows are random if they are saved, and otherwise transformers' default: the mean."""
    import torch

    model = load_reference_model(base)
    model.resize_token_embeddings(row_count)
    embedding = model.get_input_embeddings().weight.data
    head = model.get_output_embeddings().weight.data
    for table in (embedding, head):
        torch.testing.assert_close(table[-1], table[:263].mean(0), atol=1e-3, rtol=0)
        table[263:] = table[:263].mean(0)  # without the noise that transformers adds
    if save_embedding_layers:
        # If the embedding is a target module and the head is not, PEFT does not save the head.
        for table in (embedding,) if setup == "targeted-and-tied" else (embedding, head):
            table[263:].normal_(std=0.1)
    model = train_adapter(model, adapter, save_embedding_layers=save_embedding_layers, **PEFT_SETUPS[setup])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(base / name, adapter)
    assert add_tokens(adapter, "<tool>", "<done>") == ADDED_IDS
    return compute_reference_logits(model, PROMPT_IDS)


@pytest.mark.parametrize("save_embedding_layers", [True, False], ids=["embeddings-saved", "embeddings-not-saved"])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("setup", PEFT_SETUPS)
def test_logits_match_peft_in_place_stored_and_merged(tmp_path, setup, tied, save_embedding_layers):
    base = write_unpadded_model(tmp_path / "base", tie_word_embeddings=tied)
    adapter = tmp_path / "adapter"

    expected = train_with_added_tokens(base, adapter, setup, save_embedding_layers)

    assert_logits_match(base, adapter, expected, tmp_path, PROMPT_IDS)
    assert open_checkpoint(tmp_path / "merged.gguf").tokenizer.encode("<tool><done>", special=True) == ADDED_IDS


@pytest.mark.parametrize("save_embedding_layers", [True, False], ids=["embeddings-saved", "embeddings-not-saved"])
@pytest.mark.parametrize("setup", MAIN_PEFT_SETUPS)
def test_engine_runs_added_tokens_on_quantized_base(tmp_path, setup, save_embedding_layers):
    base = write_unpadded_model(tmp_path / "base", tie_word_embeddings=True)
    adapter = tmp_path / "adapter"
    expected = train_with_added_tokens(base, adapter, setup, save_embedding_layers)[-1]
    convert_model(str(base), tmp_path / "base.gguf", quantize="q8_0")

    with Model(create_stored_model(tmp_path / "base.gguf", adapters=[adapter])) as model:
        actual, _ = model.logits(PROMPT_IDS)
        assert model.tokenize("<tool><done>") == ADDED_IDS

    assert np.abs(actual - expected).max() < 0.25 * expected.std()


@pytest.mark.parametrize("setup", MAIN_PEFT_SETUPS)
def test_embedding_padded_beyond_tokenizer_matches_peft(tmp_path, setup):
    base = write_unpadded_model(tmp_path / "base")
    adapter = tmp_path / "adapter"

    expected = train_with_added_tokens(base, adapter, setup, row_count=272)

    assert_logits_match(base, adapter, expected, tmp_path, PROMPT_IDS)


def test_server_runs_each_peft_setup_with_its_base(tmp_path):
    base = write_unpadded_model(tmp_path / "base", tie_word_embeddings=True)
    expected = {"base": (TOKENS, compute_reference_logits(load_reference_model(base))[-1])}
    create_stored_model(base, "base")
    for setup in MAIN_PEFT_SETUPS:
        expected[setup] = PROMPT_IDS, train_with_added_tokens(base, tmp_path / setup, setup)[-1]
        create_stored_model("base", setup, adapters=[tmp_path / setup], trial=True)

    with run_server(tmp_path, PUNA_MODELS=Store().root) as server:
        for name, (token_ids, expected_logits) in expected.items():
            reply = server.post("/api/logits", model=name, tokens=token_ids)
            actual = np.frombuffer(base64.b64decode(reply["logits"]), "<f4")
            np.testing.assert_allclose(actual, expected_logits, atol=0.02, err_msg=name)


@pytest.mark.parametrize("setup", MAIN_PEFT_SETUPS)
def test_run_command_continues_added_tokens_as_peft(tmp_path, setup):
    base = write_unpadded_model(tmp_path / "base", tie_word_embeddings=True)
    adapter = tmp_path / "adapter"
    train_with_added_tokens(base, adapter, setup)
    tokenizer = open_checkpoint(base, [adapter]).tokenizer
    token_ids = [*tokenizer.post_processor.before, *ADDED_IDS]
    model = load_reference_model(base)
    model.resize_token_embeddings(265)
    expected_id = int(compute_reference_logits(load_peft_model(model, adapter), token_ids)[-1].argmax())
    options = ["--raw", "--temperature=0", "--repeat-penalty=1", "--num-predict=1"]

    output = subprocess.check_output(
        [*PUNA_COMMAND, "run", adapter, "<tool><done>", *options], stdin=subprocess.DEVNULL
    )

    assert output.decode().strip() == tokenizer.decode([expected_id], special=False).strip()


def load_peft_model(model, adapter):
    import peft

    return peft.PeftModel.from_pretrained(model, adapter)


def test_trainable_tokens_keep_head_tied(tmp_path):
    base = write_unpadded_model(tmp_path / "base", tie_word_embeddings=True)
    adapter = tmp_path / "adapter"
    train_with_added_tokens(base, adapter, "trainable-tokens")

    assert "output.weight" not in open_stored_model(create_stored_model(base, adapters=[adapter])).tensors


@pytest.mark.parametrize("save_embedding_layers", [True, False])
def test_rows_missing_from_adapter_are_reported(tmp_path, save_embedding_layers):
    base = write_unpadded_model(tmp_path / "base")
    adapter = tmp_path / "adapter"
    notes = []
    train_with_added_tokens(base, adapter, "trainable-tokens", save_embedding_layers)

    create_stored_model(base, adapters=[adapter], notes=notes)

    assert any("no output.weight rows for 2 added tokens" in note for note in notes) != save_embedding_layers


def test_missing_tokenizer_is_reported(tmp_path):
    base = write_unpadded_model(tmp_path / "base")
    adapter = tmp_path / "adapter"
    notes = []
    train_with_added_tokens(base, adapter, "modules-to-save")
    (adapter / "tokenizer.json").unlink()

    create_stored_model(base, adapters=[adapter], notes=notes)

    assert any("adds 2 token ids but has no tokenizer" in note for note in notes)


def test_token_index_beyond_tokenizer_is_rejected(tmp_path):
    base = write_unpadded_model(tmp_path / "base")
    adapter = tmp_path / "adapter"
    train_with_added_tokens(base, adapter, "trainable-tokens", save_embedding_layers=False)
    edit_json(adapter / "adapter_config.json", trainable_token_indices=[263, 10**9])

    with pytest.raises(ModelFileError, match="1000000001 x 64 in the adapter"):
        create_stored_model(base, adapters=[adapter])


@pytest.mark.parametrize("family", ["phi2", "gemma3", "gemma4", "gpt2", "bloom", "qwen3"])
def test_trainable_tokens_match_peft_in_other_families(tmp_path, family):
    """Phi-2 has a bias for each token, and Gemma 4 a second embedding. PEFT saves neither here."""
    base = make_tiny_model(family, tmp_path / "base").directory
    added_ids = [VOCAB_SIZE, VOCAB_SIZE + 1]
    model = load_reference_model(base)
    model.resize_token_embeddings(VOCAB_SIZE + 2)
    model = train_adapter(model, tmp_path / "adapter", target_modules="all-linear", trainable_token_indices=added_ids)
    token_ids = [*TOKENS, *added_ids]

    actual = compute_logits(open_stored_model(create_stored_model(base, adapters=[tmp_path / "adapter"])), token_ids)

    np.testing.assert_allclose(actual, compute_reference_logits(model, token_ids), atol=5e-3)
