"""CpuRunner on whole models: its logits, and their bitwise invariance to batching, chunking and threads."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from puna.backends.cpu.runner import CpuRunner
from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.checkpoint import open_checkpoint
from puna.convert.presets import get_quant_preset
from puna.convert.quantize import quantize_tensors
from puna.errors import UnsupportedError
from puna.formats.tensor import ArrayTensor
from puna.graph.lora import LoraMatrices
from puna.graph.ops import Attention
from puna.jit.isa import ISAS, get_supported_isas
from puna.models.build import build_graph
from tests.support.interpreter import interpret_graph
from tests.support.tiny import make_tiny_llama

TOKENS = np.random.default_rng(0).integers(3, 250, 600).tolist()  # more than two KV segments
OPTIONS = RunnerOptions(cache_bytes=1 << 28, max_num_batched_tokens=700, max_output_rows=700, thread_count=1)


def make_tiny_graph(preset=None, attention=None, **overrides):
    metadata, tensors = make_tiny_llama(**overrides)
    if preset:
        _, tensors = quantize_tensors(metadata, tensors, get_quant_preset(preset), None)
    graph = build_graph(metadata, tensors)
    ops = [replace(op, **attention) if attention and isinstance(op, Attention) else op for op in graph.ops]
    return replace(graph, ops=tuple(ops)), dict(tensors)


def open_runner(graph, tensors, isa=None, **options):
    return closing(CpuRunner(graph, tensors, replace(OPTIONS, **options), isa))


def compute_logits(runner, sequence, tokens, step_boundaries=(), other_sequence_count=0):
    """Run `tokens` in steps that end at `step_boundaries`, each batched with `other_sequence_count` other sequences."""
    rows = []
    others = [runner.create_sequence() for _ in range(other_sequence_count)]
    for chunk in np.split(tokens, step_boundaries):
        batch = [ScheduledSequence(other, TOKENS[other % 50 :][: 1 + other % 3], other % 2) for other in others]
        batch.insert(other_sequence_count // 2, ScheduledSequence(sequence, chunk.tolist(), len(chunk)))
        assert all(runner.allocate_slots(scheduled.sequence_id, len(scheduled.tokens)) for scheduled in batch)
        rows.append(runner.execute_model(batch)[other_sequence_count // 2].rows)
    for other in others:
        runner.free_sequence(other)
    return np.concatenate(rows)


@pytest.mark.parametrize(
    "isa",
    [*get_supported_isas(), *(ISAS[name].as_emulated() for name in ("avx512", "avx2", "neon"))],
    ids=lambda isa: isa.name + "-emulated" * isa.emulated,
)
def test_odd_sizes_match_the_interpreter_on_every_isa(isa):
    graph, tensors = make_tiny_graph(hidden_size=60, intermediate_size=70, num_attention_heads=3, num_key_value_heads=1)
    with open_runner(graph, tensors, isa) as runner:
        logits = compute_logits(runner, runner.create_sequence(), TOKENS[:300], [1, 299])

    np.testing.assert_allclose(logits, interpret_graph(graph, tensors, TOKENS[:300]), atol=0.01)


@pytest.mark.parametrize(
    ("preset", "attention", "cache_type"),
    [
        ("q4_k_m", None, "f16"),
        ("q8_0", {"sliding_window": 100, "sinks": "sinks"}, "f16"),
        (None, {"softcap": 2.0}, "q8_0"),
    ],
)
def test_logits_are_bitwise_invariant_to_threads_chunking_and_batch(preset, attention, cache_type):
    graph, tensors = make_tiny_graph(preset, attention, hidden_size=256, intermediate_size=256)
    tensors["sinks"] = ArrayTensor(np.arange(4.0))
    with open_runner(graph, tensors, cache_type=cache_type) as runner:
        expected = compute_logits(runner, runner.create_sequence(), TOKENS)
    for thread_count, other_sequence_count in ((2, 0), (3, 2), (2, 16)):
        with open_runner(graph, tensors, thread_count=thread_count, cache_type=cache_type) as runner:
            step_boundaries = [1, 2, 7, 100, 255, 256, 257, 258, 400, 407, 510, 514, 516, 597, 598, 599]
            logits = compute_logits(runner, runner.create_sequence(), TOKENS, step_boundaries, other_sequence_count)
            np.testing.assert_array_equal(logits, expected)

    assert np.abs(expected - interpret_graph(graph, tensors, TOKENS)).mean() < 0.03


def test_forked_sequence_is_independent_of_its_parent():
    with open_runner(*make_tiny_graph()) as runner:
        parent = runner.create_sequence()
        fresh = runner.create_sequence()
        expected = compute_logits(runner, fresh, TOKENS[:45] + TOKENS[200:230])
        compute_logits(runner, parent, TOKENS[:50])
        child, length = runner.fork_sequence(parent, 45)

        np.testing.assert_array_equal(compute_logits(runner, child, TOKENS[200:230]), expected[45:])
        assert length == 45 and runner.truncate_sequence(fresh, 45) == 45
        np.testing.assert_array_equal(
            compute_logits(runner, parent, TOKENS[50:70]), compute_logits(runner, fresh, TOKENS[45:70])[5:]
        )
        for sequence in (parent, child, fresh):
            runner.free_sequence(sequence)
        assert runner.get_used_cache_bytes() == 0


def test_sliding_window_frees_old_blocks():
    with open_runner(*make_tiny_graph(attention={"sliding_window": 20})) as runner:
        sequence = runner.create_sequence()
        compute_logits(runner, sequence, TOKENS[:160], range(8, 160, 8))
        used_bytes = runner.get_used_cache_bytes()
        last = compute_logits(runner, sequence, TOKENS[160:], range(8, 440, 8))[-10:]

        assert runner.get_used_cache_bytes() <= used_bytes * 4 / 3
        assert runner.truncate_sequence(sequence, 590) == 590
        np.testing.assert_array_equal(compute_logits(runner, sequence, TOKENS[590:]), last)
        assert runner.truncate_sequence(sequence, 300) == 0


@pytest.mark.parametrize("window", [None, 40])
def test_imported_state_gives_the_same_logits(window):
    with open_runner(*make_tiny_graph(attention={"sliding_window": window})) as runner:
        original = runner.create_sequence()
        copy = runner.create_sequence()
        expected = compute_logits(runner, original, TOKENS[:200])[150:]
        state = runner.export_state(original, 150)

        assert runner.import_state(copy, state[:-1]) == 0
        assert runner.import_state(copy, state) == 150
        np.testing.assert_array_equal(compute_logits(runner, copy, TOKENS[150:200]), expected)


def test_failed_allocation_leaves_the_cache_unchanged():
    with open_runner(*make_tiny_graph(), cache_bytes=40_000) as runner:
        sequence = runner.create_sequence()
        assert runner.allocate_slots(sequence, 33)
        used_bytes = runner.get_used_cache_bytes()

        assert not runner.allocate_slots(sequence, 600)
        assert runner.get_used_cache_bytes() == used_bytes > 0


def test_an_adapter_changes_only_its_own_rows_of_a_batch():
    graph, tensors = make_tiny_graph()
    rng = np.random.default_rng(1)
    adapter = {}
    merged = dict(tensors)
    for name, tensor in tensors.items():
        if len(tensor.shape) == 2 and name != "token_embd.weight":
            a = rng.standard_normal((3, tensor.shape[1]), np.float32) / 9
            b = rng.standard_normal((tensor.row_count, 3), np.float32) / 9
            scale = rng.uniform(0.5, 1.5, tensor.row_count).astype(np.float32)
            adapter[name] = LoraMatrices(a, b, scale)
            merged[name] = ArrayTensor(scale[:, None] * (tensor.read_floats() + b @ a))
    with open_runner(graph, tensors) as runner:
        base_logits = compute_logits(runner, runner.create_sequence(), TOKENS[:40])
        batch = [
            ScheduledSequence(runner.create_sequence(adapter_id), TOKENS[:40], 40)
            for adapter_id in (runner.add_adapter(adapter), None)
        ]
        lora_output, base_output = runner.execute_model(batch)

    np.testing.assert_allclose(lora_output.rows, interpret_graph(graph, merged, TOKENS[:40]), atol=0.02)
    np.testing.assert_array_equal(base_output.rows, base_logits)


@pytest.mark.parametrize("is_tied", [False, True])
def test_runtime_lora_on_an_embedding_table_is_rejected(is_tied):
    graph, tensors = make_tiny_graph(tie_word_embeddings=is_tied)
    row_count, column_count = tensors["token_embd.weight"].shape
    lora = LoraMatrices(np.ones((3, column_count), np.float32), np.ones((row_count, 3), np.float32), None)

    with open_runner(graph, tensors) as runner, pytest.raises(UnsupportedError, match="for tensor token_embd"):
        runner.add_adapter({"token_embd.weight": lora})


def test_smollm2_matches_transformers(smollm_directory):
    import torch
    from transformers import AutoModelForCausalLM

    checkpoint = open_checkpoint(smollm_directory)
    tokens = checkpoint.tokenizer.encode("The sky is blue because air scatters short waves more than long ones. " * 4)
    model = AutoModelForCausalLM.from_pretrained(smollm_directory, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0]
    graph = build_graph(checkpoint.metadata, checkpoint.tensors)
    for isa in {
        get_supported_isas()[0],
        next(isa for isa in get_supported_isas() if not isa.targets_feature("avx512bf16")),
    }:
        with open_runner(graph, checkpoint.tensors, isa) as runner:
            logits = torch.tensor(compute_logits(runner, runner.create_sequence(), tokens))
        divergence = (expected.softmax(-1) * (expected.log_softmax(-1) - logits.log_softmax(-1))).sum(-1).mean()

        # The bf16 dot product rounds its inputs, as transformers does when it runs this model in bf16.
        max_error, max_divergence = (0.08, 2e-4) if isa.targets_feature("avx512bf16") else (0.01, 5e-6)
        assert (logits - expected).abs().mean() < max_error and divergence < max_divergence
