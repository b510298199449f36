"""The `ModelRunner` contract, on every implementation. The NumPy interpreter gives the expected logits."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest

from puna.backends import registry
from puna.backends.interface import GpuLayerRange, ModelRunner, RunnerOptions, ScheduledSequence
from puna.checkpoint import open_checkpoint
from puna.formats.tensor import ArrayTensor
from puna.graph.lora import LoraMatrices
from puna.models.build import build_graph
from puna.sampling.params import SamplingParams
from tests.support.fake_runner import FakeRunner
from tests.support.interpreter import interpret_graph
from tests.support.runners import run_step
from tests.support.tiny import CONFIG, write_tiny_gguf

PROMPT = np.random.default_rng(0).integers(3, 250, 37).tolist()  # longer than a KV block

# By runner: PUNA_BACKEND, the package that it needs, the GPU's layers, and the class that the registry must select.
RUNNERS = {
    "cpu": ("cpu", None, None, "CpuRunner"),
    "cuda": ("cuda", "triton", range(2), "CudaRunner"),
    "pipeline": ("cuda", "triton", range(1, 2), "PipelineRunner"),
    "llamacpp": ("llamacpp", "llama_cpp", None, "LlamaCppRunner"),
}


@dataclass
class RunnerCase:
    runner: ModelRunner
    compute_expected_row: Callable  # from a sequence's tokens to the output row of its last token
    prompt_id: int  # a sequence that holds PROMPT. Tests fork it, because Triton's interpreter makes prefill slow

    def assert_last_row_matches(self, output, tokens):
        assert output.is_finite
        np.testing.assert_allclose(output.rows[-1], self.compute_expected_row(tokens), atol=0.02)


def make_case(runner, compute_expected_row):
    prompt_id = runner.create_sequence()
    (output,) = run_step(runner, ScheduledSequence(prompt_id, PROMPT))
    assert output.rows is None and not output.sampled_tokens
    yield RunnerCase(runner, compute_expected_row, prompt_id)
    runner.free_sequence(prompt_id)
    assert runner.get_used_cache_bytes() == 0


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(write_tiny_gguf(tmp_path_factory.mktemp("contract") / "tiny.gguf"))


@pytest.fixture(scope="module", params=[*RUNNERS, "fake"])
def shared_case(request, checkpoint):
    if request.param == "fake":
        yield from make_case(FakeRunner(), lambda tokens: [sum(tokens), len(tokens)])
        return
    backend_name, package, gpu_layers, class_name = RUNNERS[request.param]
    if package:
        pytest.importorskip(package)
    gpu_ranges = (GpuLayerRange(0, gpu_layers, 1 << 20),) if gpu_layers else ()
    options = RunnerOptions(2 << 20, 64, 16, thread_count=1, gpu_ranges=gpu_ranges)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PUNA_BACKEND", backend_name)
        runner = registry.create_runner(registry.build_model_graph(checkpoint), checkpoint.tensors, options)
    graph = build_graph(checkpoint.metadata, checkpoint.tensors)
    with closing(runner):
        assert type(runner).__name__ == class_name
        yield from make_case(runner, lambda tokens: interpret_graph(graph, checkpoint.tensors, tokens)[-1])


@pytest.fixture
def case(shared_case):
    """Every test frees its sequences, which must return their cache memory."""
    used_bytes = shared_case.runner.get_used_cache_bytes()
    assert used_bytes > 0
    yield shared_case
    assert shared_case.runner.get_used_cache_bytes() == used_bytes


# The fake runner has no serialized state and no weights to adapt.
only_real_runners = pytest.mark.parametrize("shared_case", list(RUNNERS), indirect=True)


def free_sequences(runner, *sequence_ids):
    for sequence_id in sequence_ids:
        runner.free_sequence(sequence_id)


def test_ragged_batch_returns_each_sequences_rows_in_order(case):
    runner = case.runner
    decoding_id, _ = runner.fork_sequence(case.prompt_id, len(PROMPT))
    prefilling_id = runner.create_sequence()
    chunked_id = runner.create_sequence()

    prefill, no_output, decode = run_step(
        runner,
        ScheduledSequence(prefilling_id, [5, 6, 7], output_count=2),
        ScheduledSequence(chunked_id, [8, 9]),
        ScheduledSequence(decoding_id, [10], output_count=1),
    )

    assert (len(prefill.rows), no_output.rows, len(decode.rows)) == (2, None, 1)
    case.assert_last_row_matches(prefill, [5, 6, 7])
    case.assert_last_row_matches(decode, [*PROMPT, 10])
    free_sequences(runner, decoding_id, prefilling_id, chunked_id)


def test_forks_and_truncated_sequences_continue_independently(case):
    runner = case.runner
    parent_id, _ = runner.fork_sequence(case.prompt_id, len(PROMPT))
    child_id, child_length = runner.fork_sequence(parent_id, 35)
    truncated_id, _ = runner.fork_sequence(parent_id, len(PROMPT))

    truncated_length = runner.truncate_sequence(truncated_id, 20)
    child, parent, truncated = run_step(
        runner,
        ScheduledSequence(child_id, [5], 1),
        ScheduledSequence(parent_id, [6], 1),
        ScheduledSequence(truncated_id, [7], 1),
    )

    assert (child_length, truncated_length) == (35, 20)
    case.assert_last_row_matches(child, [*PROMPT[:35], 5])
    case.assert_last_row_matches(parent, [*PROMPT, 6])
    case.assert_last_row_matches(truncated, [*PROMPT[:20], 7])
    free_sequences(runner, parent_id, child_id, truncated_id)


def test_failed_allocation_changes_nothing(case):
    runner = case.runner
    sequence_id, _ = runner.fork_sequence(case.prompt_id, len(PROMPT))
    used_bytes = runner.get_used_cache_bytes()

    assert not runner.allocate_slots(sequence_id, 1_000_000)

    assert runner.get_used_cache_bytes() == used_bytes
    (output,) = run_step(runner, ScheduledSequence(sequence_id, [5], 1))
    case.assert_last_row_matches(output, [*PROMPT, 5])
    runner.free_sequence(sequence_id)


def test_sampling_applies_each_rows_mask(case):
    runner = case.runner
    sequence_id = runner.create_sequence()
    masks = np.zeros((2, CONFIG["vocab_size"] // 32), np.int32)
    masks[:, 0] = 1 << 11, 1 << 4

    (output,) = run_step(runner, ScheduledSequence(sequence_id, [5, 6], 2, SamplingParams(), [5, 6], list(masks)))

    assert [sampled.token for sampled in output.sampled_tokens] == [11, 4]
    runner.free_sequence(sequence_id)


@only_real_runners
def test_imported_state_continues_like_its_source(case):
    runner = case.runner
    sequence_id = runner.create_sequence()

    length = runner.import_state(sequence_id, runner.export_state(case.prompt_id, 33))
    (output,) = run_step(runner, ScheduledSequence(sequence_id, [5], 1))

    assert length == 33
    case.assert_last_row_matches(output, [*PROMPT[:33], 5])
    runner.free_sequence(sequence_id)


@only_real_runners
def test_truncated_state_imports_as_an_empty_sequence(case):
    runner = case.runner
    sequence_id, _ = runner.fork_sequence(case.prompt_id, len(PROMPT))
    state = runner.export_state(case.prompt_id, len(PROMPT))

    assert runner.import_state(sequence_id, state[: len(state) // 2]) == 0
    runner.free_sequence(sequence_id)


@only_real_runners
def test_adapter_applies_only_to_its_own_sequences(case, checkpoint):
    runner = case.runner
    rng = np.random.default_rng(0)
    adapter = {}
    merged_tensors = dict(checkpoint.tensors)
    for name in ("blk.0.attn_v.weight", "blk.1.ffn_down.weight"):
        weight = checkpoint.tensors[name].read_floats()
        a = rng.standard_normal((2, weight.shape[1]), np.float32) / 4
        b = rng.standard_normal((weight.shape[0], 2), np.float32) / 4
        adapter[name] = LoraMatrices(a, b)
        merged_tensors[name] = ArrayTensor(weight + b @ a)
    expected = interpret_graph(build_graph(checkpoint.metadata, merged_tensors), merged_tensors, [5])
    adapter_id = runner.add_adapter(adapter)
    sequence_ids = runner.create_sequence(adapter_id), runner.create_sequence()

    adapted, base = run_step(runner, *(ScheduledSequence(sequence_id, [5], 1) for sequence_id in sequence_ids))

    assert np.abs(adapted.rows - base.rows).max() > 0.2
    np.testing.assert_allclose(adapted.rows, expected, atol=0.02)
    case.assert_last_row_matches(base, [5])
    free_sequences(runner, *sequence_ids)
    runner.remove_adapter(adapter_id)
