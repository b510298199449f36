"""The llama.cpp runner, with transformers and PEFT as the oracles."""

import random
from contextlib import closing

import numpy as np
import pytest

from puna.backends import registry
from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.checkpoint import open_checkpoint
from puna.errors import UnsupportedError
from tests.convert.support import compute_reference_logits, load_reference_model, write_unpadded_model
from tests.convert.test_adapters import train_adapter
from tests.models import llama_cpp_oracle
from tests.support import model_configs
from tests.support.model_configs import DECODERS, ENCODERS, MULTIMODAL, RERANKERS, TOKENS
from tests.support.runners import compute_logits, run_step

pytestmark = pytest.mark.usefixtures("llamacpp_backend")

UNSUPPORTED = {
    **dict.fromkeys(["llama-longrope", "phi3-longrope", "phi4-mini"], "LongRoPE"),
    **dict.fromkeys(["mistral", "ministral", "qwen2-windowed", "phi3"], "sliding window"),
    **dict.fromkeys(["starcoder2-windowed", "exaone4-windowed"], "sliding window"),
    **dict.fromkeys(["qwen3-moe-unnormalized", "gpt-oss"], "MoE settings"),
    "qwen3-reranker": "causal reranking head",
    **dict.fromkeys(["command-r-plus", "deepseek-v2-lite-moe"], "llama.cpp cannot load"),
    "distilbert-reranker": "classifier activation",
    "mpnet": "relative position bias",
    "qwen4": "dense MLP",
    "qwen4-moe": "n-gram embeddings in several layers",
}
_SIZES = DECODERS["qwen2"][1]
UNDECLARED = {
    "olmo": _SIZES,
    "mamba": {"vocab_size": model_configs.VOCAB_SIZE, "hidden_size": 64, "num_hidden_layers": 2},
}


def open_runner(checkpoint, cache_bytes=64 << 20):
    options = RunnerOptions(cache_bytes=cache_bytes, max_num_batched_tokens=256, max_output_rows=192, thread_count=1)
    return closing(registry.create_runner(registry.build_model_graph(checkpoint), checkpoint.tensors, options))


def measure_errors_by_position(source, expected):
    """Fork, export, truncate and extend sequences of TOKENS at random, which makes the KV cache grow while in use."""
    rng = random.Random(0)
    lengths = {}
    errors = np.zeros(len(TOKENS))
    with open_runner(open_checkpoint(source)) as runner:
        for _ in range(40):
            parent_id = rng.choice(list(lengths)) if lengths else runner.create_sequence()
            requested_length = rng.choice([lengths.setdefault(parent_id, 0), rng.randint(0, lengths[parent_id])])
            action = rng.random()
            if action < 0.4:
                sequence_id, actual_length = runner.fork_sequence(parent_id, requested_length)
            elif action < 0.6:
                sequence_id = runner.create_sequence()
                actual_length = runner.import_state(sequence_id, runner.export_state(parent_id, requested_length))
            else:
                sequence_id = parent_id
                actual_length = runner.truncate_sequence(parent_id, requested_length)
            assert actual_length <= requested_length
            lengths[sequence_id] = actual_length
            chosen = rng.sample(list(lengths), min(len(lengths), 4))
            batch = [
                ScheduledSequence(sequence_id, TOKENS[lengths[sequence_id] :][: rng.choice([1, 3, 30])])
                for sequence_id in chosen
            ]
            batch = [scheduled for scheduled in batch if scheduled.tokens]
            for scheduled in batch:
                scheduled.output_count = rng.randint(1, len(scheduled.tokens))
                assert runner.allocate_slots(scheduled.sequence_id, len(scheduled.tokens))
            for scheduled, result in zip(batch, runner.execute_model(batch), strict=True):
                lengths[scheduled.sequence_id] += len(scheduled.tokens)
                end = lengths[scheduled.sequence_id]
                rows = slice(end - scheduled.output_count, end)
                errors[rows] = np.maximum(errors[rows], np.abs(result.rows - expected[rows]).max(axis=1))
        for sequence_id in lengths:
            runner.free_sequence(sequence_id)
        assert runner.get_used_cache_bytes() == 0
    return errors


@pytest.mark.parametrize(
    "name", [name for name in DECODERS | MULTIMODAL if name not in UNSUPPORTED and "mxfp4" not in name]
)
def test_logits_match_transformers_after_random_cache_operations(name, tiny_model):
    errors = measure_errors_by_position(tiny_model(name).directory, tiny_model(name).expected)

    # 16-bit accumulation can change which experts are selected when router logits are close.
    assert np.quantile(errors, 0.5 if "moe" in name else 1) < 0.03


@pytest.mark.parametrize("name", UNDECLARED)
def test_undeclared_architecture_matches_transformers(name, peers_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("PUNA_BACKEND")
    monkeypatch.setitem(DECODERS, name, (name, UNDECLARED[name]))
    model = model_configs.make_tiny_model(name, tmp_path / name)
    llama_cpp_oracle.convert_directories(peers_directory, [model.directory])

    assert measure_errors_by_position(tmp_path / f"{name}.peer.gguf", model.expected).max() < 0.03


@pytest.mark.parametrize("name", [name for name in ENCODERS | RERANKERS if name not in UNSUPPORTED])
def test_batched_pooling_matches_transformers(name, tiny_model):
    with open_runner(open_checkpoint(tiny_model(name).directory)) as runner:
        batch = [ScheduledSequence(runner.create_sequence(), tokens, 1) for tokens in (TOKENS[:5], TOKENS, TOKENS[:33])]

        np.testing.assert_allclose(run_step(runner, *batch)[1].rows, tiny_model(name).expected, atol=5e-3)


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_feature_is_rejected(name, tiny_model):
    with pytest.raises(UnsupportedError, match=UNSUPPORTED[name]):
        open_runner(open_checkpoint(tiny_model(name).directory))


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_matches_peft(use_dora, tmp_path):
    base = write_unpadded_model(tmp_path / "base")
    base_logits = compute_reference_logits(load_reference_model(base), TOKENS)
    adapted_model = train_adapter(load_reference_model(base), tmp_path / "adapter", use_dora=use_dora)
    adapted_logits = compute_reference_logits(adapted_model, TOKENS)
    checkpoint = registry.merge_unsupported_adapters(open_checkpoint(base, [tmp_path / "adapter"]))

    with open_runner(checkpoint) as runner:
        adapter_id = runner.add_adapter(checkpoint.adapter) if checkpoint.adapter else None
        sequence_ids = runner.create_sequence(adapter_id), runner.create_sequence()
        batch = [ScheduledSequence(sequence_id, TOKENS, len(TOKENS)) for sequence_id in sequence_ids]
        adapted, unadapted = run_step(runner, *batch)

    np.testing.assert_allclose(adapted.rows, adapted_logits, atol=0.02)
    # A DoRA adapter is merged into the base weights, so it applies to every sequence.
    np.testing.assert_allclose(unadapted.rows, adapted_logits if use_dora else base_logits, atol=0.02)


def test_full_cache_rejects_allocation_and_keeps_existing_sequences(tiny_model):
    model = tiny_model("llama")
    with open_runner(open_checkpoint(model.directory), cache_bytes=150_000) as runner:
        parent_id = runner.create_sequence()
        compute_logits(runner, parent_id, TOKENS[:80])
        child_id, actual_length = runner.fork_sequence(parent_id, 70)

        assert actual_length == 70 and not runner.allocate_slots(runner.create_sequence(), 200)
        assert runner.get_used_cache_bytes() <= 150_000
        np.testing.assert_allclose(compute_logits(runner, child_id, TOKENS[70:]), model.expected[70:], atol=0.02)
