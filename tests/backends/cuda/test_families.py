"""Every family, against transformers and the CPU back end."""

import numpy as np
import pytest

from puna.backends.cuda.support import find_missing_kernel
from puna.backends.interface import ScheduledSequence
from puna.checkpoint.loader import open_checkpoint
from puna.graph.partition import LayerPartitioner
from puna.models.build import build_graph
from tests.support.model_configs import DECODERS, ENCODERS, MULTIMODAL, RERANKERS, TOKENS, make_tiny_model
from tests.support.runners import ON_GPU, compute_logits, open_runner, run_step, select_cases

LENGTH = len(TOKENS) if ON_GPU else 14  # past every window
LAST_TWO_SHARE = {"num_kv_shared_layers": 1, "layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 2}


def load_tiny_graph(name, directory, **changes):
    model = make_tiny_model(name, directory, **changes)
    checkpoint = open_checkpoint(model.directory)
    return build_graph(checkpoint.metadata, checkpoint.tensors), checkpoint.tensors, model.expected


def compute_split_logits(graph, tensors, *layer_boundaries):
    """Return the logits of a prefill step, a two-token step and a decode step."""
    with open_runner(graph, tensors, *layer_boundaries) as runner:
        sequence = runner.create_sequence(long_rope=len(TOKENS) > (graph.long_rope_threshold or len(TOKENS)))
        return compute_logits(runner, sequence, TOKENS[:LENGTH], [LENGTH - 3, LENGTH - 1])


@pytest.mark.parametrize("name", select_cases([*DECODERS, *MULTIMODAL], "gemma2", "gpt-oss", "bloom"))
def test_logits_agree_with_transformers_and_the_cpu(name, device, tmp_path):
    graph, tensors, expected = load_tiny_graph(name, tmp_path)

    if missing_kernel := find_missing_kernel(graph):
        pytest.skip(f"no CUDA kernel for {missing_kernel} (expected)")

    actual = compute_split_logits(graph, tensors, 0, LayerPartitioner(graph).layer_count)

    for reference in (expected[:LENGTH], compute_split_logits(graph, tensors)):
        errors = np.abs(actual - reference).max(axis=1)
        if name.endswith("mxfp4"):  # the CPU quantizes its activations to 8 bits, which can change the routing
            assert np.quantile(errors, 0.9) < 0.1
        else:
            assert errors.max() < 0.02  # the cache holds 16-bit keys and values


@pytest.mark.parametrize(
    "name", select_cases(["gemma4", "qwen3.5-moe", "command-r7b", "gemma4-moe"], "gemma4", "qwen3.5-moe")
)
def test_pipeline_over_cpu_and_gpus_gives_the_same_logits(name, device, tmp_path):
    graph, tensors, expected = load_tiny_graph(name, tmp_path, **(LAST_TWO_SHARE if name == "gemma4" else {}))
    partitioner = LayerPartitioner(graph)

    actual = compute_split_logits(graph, tensors, *partitioner.split_points[1:][-2:], partitioner.layer_count)

    assert partitioner.split_points == ([0, 1, 2] if name == "gemma4" else list(range(partitioner.layer_count)))
    np.testing.assert_allclose(actual, expected[:LENGTH], atol=0.02)


@pytest.mark.parametrize("name", select_cases([*ENCODERS, *RERANKERS], "bert", "bert-two-labels"))
@pytest.mark.parametrize("first", select_cases([0, 1], 1))
def test_pooled_rows_agree_with_the_cpu(name, first, device, tmp_path):
    graph, tensors, _ = load_tiny_graph(name, tmp_path)

    if missing_kernel := find_missing_kernel(graph):
        pytest.skip(f"no CUDA kernel for {missing_kernel} (expected)")

    def compute_pooled(*layer_boundaries):
        with open_runner(graph, tensors, *layer_boundaries) as runner:
            batch = (
                ScheduledSequence(runner.create_sequence(), TOKENS[:2], 1),
                ScheduledSequence(
                    runner.create_sequence(), TOKENS[: LENGTH - 5], 1, token_type_boundary=4, pooling_start=3
                ),
            )
            return np.concatenate([result.rows for result in run_step(runner, *batch)])

    np.testing.assert_allclose(compute_pooled(first, LayerPartitioner(graph).layer_count), compute_pooled(), atol=2e-3)
