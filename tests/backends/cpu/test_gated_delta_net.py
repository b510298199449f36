"""The Gated DeltaNet kernels and their recurrent state, on a minimal graph."""

from contextlib import closing

import numpy as np
import pytest

from puna.backends.cpu.memory_estimate import estimate_memory
from puna.backends.cpu.runner import CpuRunner
from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.formats.tensor import ArrayTensor
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import Attention, Elementwise, Embed, GatedDeltaNet, GatherOutputs
from puna.jit.isa import ISAS
from puna.kv_cache.config import SNAPSHOT_MARGIN
from tests.support.interpreter import interpret_graph

TOKENS = np.random.default_rng(0).integers(50, size=150).tolist()


def make_hybrid_graph():
    """Return two Gated DeltaNet layers whose sizes are not multiples of a vector, and one attention layer."""
    rng = np.random.default_rng(0)
    channels = 2 * 2 * 12 + 4 * 72
    shapes = {"x": (50, channels), "alpha": (50, 4), "beta": (50, 4), "conv": (channels, 4), "bias": (4,)}
    tensors = {name: ArrayTensor(rng.standard_normal(shape)) for name, shape in shapes.items()}
    tensors["rate"] = ArrayTensor(-np.array([0.001, 0.1, 2, 90]))
    sizes = {"num_key_heads": 2, "num_value_heads": 4, "key_size": 12, "value_size": 72, "conv_kernel_size": 4}
    weights = {"conv_weight": "conv", "decay_rate": "rate", "decay_bias": "bias"}
    ops = (
        *(Embed(name, name) for name in ("x", "alpha", "beta")),
        GatedDeltaNet("x", "alpha", "beta", "first", 0, **sizes, **weights),
        GatedDeltaNet("x", "beta", "alpha", "second", 1, **sizes, **weights),
        Attention("first", "first", "first", "y", 0, num_heads=18, num_kv_heads=18, head_size=16, scale=1.0),
        Elementwise("second", "y", accumulate=True),
        GatherOutputs(("y",)),
    )
    widths = {"x": channels, "alpha": 4, "beta": 4} | dict.fromkeys(("first", "second", "y"), 288)
    return ModelGraph(ops, widths, "y", 1000), tensors


def make_options(cache_bytes=1 << 24, thread_count=1):
    return RunnerOptions(cache_bytes, max_num_batched_tokens=256, max_output_rows=256, thread_count=thread_count)


@pytest.fixture
def runner():
    with closing(CpuRunner(*make_hybrid_graph(), make_options())) as runner:
        yield runner


@pytest.fixture
def expected_rows(runner):
    sequence = runner.create_sequence()
    rows = run_step(runner, sequence, TOKENS)
    runner.free_sequence(sequence)
    return rows


def run_step(runner, sequence, tokens):
    assert runner.allocate_slots(sequence, len(tokens))
    return runner.execute_model([ScheduledSequence(sequence, tokens, len(tokens))])[0].rows


@pytest.mark.parametrize(
    "isa", [None, ISAS["avx2"].as_emulated(), ISAS["portable"].as_emulated()], ids=["best", "8", "4"]
)
def test_rows_match_the_interpreter(isa):
    with closing(CpuRunner(*make_hybrid_graph(), make_options(), isa)) as runner:
        rows = run_step(runner, runner.create_sequence(), TOKENS)

    np.testing.assert_allclose(rows, interpret_graph(*make_hybrid_graph(), TOKENS), atol=1e-3)


def test_rows_are_bitwise_invariant_to_threads_chunking_and_batch(expected_rows):
    with closing(CpuRunner(*make_hybrid_graph(), make_options(thread_count=3))) as runner:
        other = runner.create_sequence()
        sequence = runner.create_sequence()
        rows = []
        for chunk in np.split(TOKENS, [1, 2, 5, 70, 71]):
            batch = [ScheduledSequence(other, [3, 4, 5], 0), ScheduledSequence(sequence, chunk.tolist(), len(chunk))]
            rows.append(runner.execute_model(batch)[1].rows)

    np.testing.assert_array_equal(np.concatenate(rows), expected_rows)


def test_truncating_near_the_prompt_end_resumes_from_a_snapshot(runner, expected_rows):
    sequence = runner.create_sequence()
    run_step(runner, sequence, [*TOKENS[:96], 1, 2, 3, 4])
    for token in range(30):
        run_step(runner, sequence, [token])

    for _ in range(3):  # as when a client regenerates the response
        assert runner.truncate_sequence(sequence, 96) == 100 - SNAPSHOT_MARGIN
        rows = run_step(runner, sequence, TOKENS[100 - SNAPSHOT_MARGIN : 100])
        np.testing.assert_array_equal(rows, expected_rows[100 - SNAPSHOT_MARGIN : 100])


def test_random_truncates_forks_and_exports_preserve_the_rows(runner, expected_rows):
    rng = np.random.default_rng(0)
    lengths = {runner.create_sequence(): 0}
    resumed_count = 0
    for _ in range(600):
        sequence = int(rng.choice(list(lengths)))
        length = lengths[sequence]
        action = rng.integers(8)
        requested = int(rng.choice([length, rng.integers(length + 1)]))
        if action == 0:
            actual = lengths[sequence] = runner.truncate_sequence(sequence, requested)
        elif action == 1:
            child, actual = runner.fork_sequence(sequence, requested)
            lengths[child] = actual
        elif action == 2:
            child = runner.create_sequence()
            actual = lengths[child] = runner.import_state(child, runner.export_state(sequence, requested))
        else:
            if action == 3:
                assert runner.allocate_slots(sequence, 40)  # for a step that is never executed
            elif tokens := TOKENS[length : length + rng.choice([1, 16, 17, 40])]:
                lengths[sequence] += len(tokens)
                np.testing.assert_array_equal(
                    run_step(runner, sequence, tokens), expected_rows[length : lengths[sequence]]
                )
            continue
        assert actual == requested if requested == length else actual <= requested
        resumed_count += 0 < actual < length
        if len(lengths) > 4:
            runner.free_sequence(sequence)
            del lengths[sequence]
    for sequence in lengths:
        runner.free_sequence(sequence)

    assert resumed_count > 10
    assert runner.get_used_cache_bytes() == 0


def test_cache_estimate_equals_the_usage_of_a_long_prompt(runner):
    sequence = runner.create_sequence()
    for chunk in np.split(TOKENS, [40, 80, 120]):
        run_step(runner, sequence, chunk.tolist())

    estimate = estimate_memory(*make_hybrid_graph(), make_options())
    assert runner.get_used_cache_bytes() == estimate.get_cache_bytes(len(TOKENS))


def test_snapshots_are_skipped_when_the_cache_is_full(expected_rows):
    max_bytes = estimate_memory(*make_hybrid_graph(), make_options()).get_cache_bytes(1)
    with closing(CpuRunner(*make_hybrid_graph(), make_options(max_bytes))) as runner:
        sequence = runner.create_sequence()

        np.testing.assert_array_equal(run_step(runner, sequence, TOKENS[:32]), expected_rows[:32])
        assert not runner.allocate_slots(sequence, 1) and not runner.allocate_slots(runner.create_sequence(), 1)
        assert runner.get_used_cache_bytes() == max_bytes
        assert runner.truncate_sequence(sequence, 31) == 0
