"""Sequences, LoRA, sampling and out-of-memory handling, on one GPU and in a pipeline."""

from dataclasses import replace

import numpy as np
import pytest

from puna.backends.common.batch_sampler import BatchSampler
from puna.backends.cuda.sampler import GpuSampler
from puna.backends.interface import ScheduledSequence
from puna.errors import OutOfMemoryError, UnsupportedError
from puna.graph.lora import LoraMatrices
from puna.graph.ops import Attention
from puna.models.build import build_graph
from puna.sampling.params import SamplingParams
from tests.support.interpreter import interpret_graph
from tests.support.runners import compute_logits, open_runner, run_step
from tests.support.tiny import make_tiny_llama

TOKENS = np.random.default_rng(0).integers(3, 250, 200).tolist()


def make_tiny_graph(last_window=None, **changes):
    metadata, tensors = make_tiny_llama(**changes)
    graph = build_graph(metadata, tensors)
    last = [op for op in graph.ops if isinstance(op, Attention)][-1]
    ops = tuple(replace(op, sliding_window=last_window) if op is last else op for op in graph.ops)
    return replace(graph, ops=ops), dict(tensors)


def test_forked_sequences_share_blocks_until_written_and_survive_export(device):
    graph, tensors = make_tiny_graph(hidden_size=60, intermediate_size=70, num_attention_heads=3, num_key_value_heads=1)
    with open_runner(graph, tensors, 1, 2) as runner:
        parent = runner.create_sequence()
        run_step(runner, ScheduledSequence(parent, TOKENS[:67]))
        parent_bytes = runner.get_used_cache_bytes()
        child, length = runner.fork_sequence(parent, 65)
        assert (length, runner.get_used_cache_bytes()) == (65, parent_bytes)
        copy = runner.create_sequence()
        assert runner.import_state(copy, runner.export_state(parent, 33)) == 33
        assert runner.import_state(runner.create_sequence(), b"\x00 no state") == 0

        actual = run_step(
            runner, ScheduledSequence(child, [7], 1), ScheduledSequence(parent, [8], 1), ScheduledSequence(copy, [9], 1)
        )

        for result, tokens in zip(actual, ([*TOKENS[:65], 7], [*TOKENS[:67], 8], [*TOKENS[:33], 9]), strict=True):
            np.testing.assert_allclose(result.rows[0], interpret_graph(graph, tensors, tokens)[-1], atol=0.01)
        for sequence in (parent, child, copy):
            runner.free_sequence(sequence)
        assert runner.get_used_cache_bytes() == 0


def test_pipeline_stages_roll_back_to_the_same_length(device, monkeypatch):
    monkeypatch.setattr(device, "compile_graph", lambda launches: lambda: None)  # only the lengths matter
    with open_runner(*make_tiny_graph(last_window=8), 1, 2) as runner:
        sequence = runner.create_sequence()
        for tokens in (TOKENS[:128], TOKENS[128:]):
            run_step(runner, ScheduledSequence(sequence, tokens))

        assert [runner.fork_sequence(sequence, length)[1] for length in (100, 30)] == [100, 0]
        assert runner.truncate_sequence(sequence, 30) == 0


def test_each_row_of_a_batch_has_its_own_adapter_as_on_the_cpu(device):
    (graph, tensors) = make_tiny_graph()
    rng = np.random.default_rng(0)

    def make_lora(name, scaled):
        rows, columns = tensors[name].shape
        a, b = (rng.standard_normal(shape, np.float32) / 8 for shape in ((3, columns), (rows, 3)))
        return LoraMatrices(a, b, rng.uniform(0.5, 1.5, rows).astype(np.float32) if scaled else None)

    first = {name: make_lora(name, True) for name in ("output.weight", "blk.1.ffn_gate.weight")}
    second = {name: make_lora(name, False) for name in ("blk.0.attn_v.weight", "blk.1.ffn_down.weight")}

    def compute_rows(*layer_boundaries):
        with open_runner(graph, tensors, *layer_boundaries) as runner:
            for unsupported in ("other", "token_embd.weight"):
                with pytest.raises(UnsupportedError, match=f"unsupported for tensor {unsupported}"):
                    runner.add_adapter(first | {unsupported: first["output.weight"]})
            adapters = None, runner.add_adapter(first), runner.add_adapter(second)
            batch = [ScheduledSequence(runner.create_sequence(adapter), TOKENS[:1], 1) for adapter in adapters]
            return np.concatenate([result.rows for result in run_step(runner, *batch)])

    expected = compute_rows()
    assert np.abs(expected[1:] - expected[0]).max(axis=1).min() > 0.2
    np.testing.assert_allclose(compute_rows(0, 1, 2), expected, atol=0.01)


def test_gpu_topk_samples_the_same_tokens_as_full_logits(device):
    rng = np.random.default_rng(0)
    vocabulary = 7001
    samplings = [
        SamplingParams(),
        SamplingParams(1, 0.8, 40, 0.9),
        SamplingParams(2, 1.5, 5, repeat_penalty=9, repeat_last_n=20),
        SamplingParams(3, 1, 20, presence_penalty=-9),
        SamplingParams(6, 1, 5, repeat_last_n=2, presence_penalty=9, reply_start=3),
        SamplingParams(4, 1),
        SamplingParams(5, 1, 3, top_logprobs=2),
    ]
    logits = rng.standard_normal((2 * len(samplings) + 2, vocabulary), np.float32)
    logits[-2] = 0  # more ties than the candidate list holds
    logits[-1, 5000] = np.nan
    mask = rng.integers(-(2**31), 2**31, -(-vocabulary // 32), np.int32)
    pairs = [(sampling, masks) for sampling in samplings for masks in (None, [mask])]
    pairs += [(SamplingParams(), None)] * 2
    batch = [
        ScheduledSequence(0, [0], 1, sampling, np.argsort(row)[-20:].tolist(), masks)
        for (sampling, masks), row in zip(pairs, logits, strict=True)
    ]

    actual = GpuSampler(device, device.upload(logits), vocabulary, len(batch)).sample_batch(batch, range(len(batch)))

    assert actual == BatchSampler(vocabulary).sample_batch(logits, batch, range(len(batch)))
    assert [result.is_finite for result in actual] == [True] * (len(batch) - 1) + [False]


def test_out_of_vram_fails_one_allocation_and_the_runner_continues(device, monkeypatch):
    def fail_allocation(size):
        raise MemoryError

    (graph, tensors) = make_tiny_graph()
    before = device.allocated_bytes
    with open_runner(graph, tensors, 1, 2) as runner:
        sequence = runner.create_sequence()
        with monkeypatch.context() as full:
            full.setattr(device, "_allocate", fail_allocation)
            with pytest.raises(OutOfMemoryError, match=r"too little free memory to load the model.*num_gpu"):
                open_runner(graph, tensors, 1, 2)
            assert not runner.allocate_slots(sequence, 1) and runner.get_used_cache_bytes() == 0

        np.testing.assert_allclose(
            compute_logits(runner, sequence, [5]), interpret_graph(graph, tensors, [5]), atol=0.01
        )
    assert device.allocated_bytes <= before
