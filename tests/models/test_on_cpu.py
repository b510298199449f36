"""Every family on the CPU back end, with transformers as the oracle."""

from contextlib import closing

import gguf
import numpy as np
import pytest

import puna
from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.backends.registry import create_runner
from puna.checkpoint.loader import open_checkpoint
from puna.formats.views import ComputedTensor
from puna.models.build import build_graph
from puna.quant.types import GgmlType
from tests.models.outputs import convert_to_gguf, write_model_gguf
from tests.support import runners
from tests.support.model_configs import DECODERS, ENCODERS, MULTIMODAL, RERANKERS, TOKENS


def open_runner(source):
    checkpoint = open_checkpoint(source)
    graph = build_graph(checkpoint.metadata, checkpoint.tensors)
    options = RunnerOptions(cache_bytes=64 << 20, max_num_batched_tokens=256, max_output_rows=128, thread_count=1)
    return graph, closing(create_runner(graph, checkpoint.tensors, options))


def compute_logits(source, chunk_boundaries=()):
    """Return the logits of TOKENS, prefilled in chunks that are split at `chunk_boundaries`."""
    graph, runner_context = open_runner(source)
    long_rope = len(TOKENS) > (graph.long_rope_threshold or len(TOKENS))
    with runner_context as runner:
        return runners.compute_logits(runner, runner.create_sequence(long_rope=long_rope), TOKENS, chunk_boundaries)


@pytest.mark.parametrize("name", [*DECODERS, *MULTIMODAL])
def test_logits_match_transformers_for_any_chunking(name, tiny_model, tmp_path):
    model = tiny_model(name)

    unchunked = compute_logits(model.directory)
    chunked = compute_logits(convert_to_gguf(model.directory, tmp_path / "model.gguf"), [1, 3, 40, 41, 42, 77, 89])

    errors = np.abs(unchunked - model.expected).max(axis=1)
    if name.endswith("mxfp4"):  # activations are quantized to 8 bits, which can change which experts are selected
        assert np.quantile(errors, 0.9) < 0.1
    else:
        assert errors.max() < 0.02  # the cache holds 16-bit keys and values
    np.testing.assert_array_equal(chunked, unchunked)


@pytest.mark.parametrize("type", [GgmlType.F16, GgmlType.BF16], ids=lambda type: type.name)
def test_16_bit_norm_weights_give_the_same_logits(type, tiny_model, tmp_path):
    model = open_checkpoint(tiny_model("qwen3").directory)
    tensors = dict(model.tensors)
    for name in [name for name in tensors if "norm" in name]:
        data = gguf.quantize(tensors[name].read_floats(), gguf.GGMLQuantizationType[type.name])
        tensors[name] = ComputedTensor(tensors[name].shape, "", lambda *_, data=data: data, type)

    logits_16_bit = compute_logits(write_model_gguf(tmp_path / "narrow.gguf", model.metadata, tensors))

    # The tiny model's weights are exactly representable in both types.
    np.testing.assert_array_equal(logits_16_bit, compute_logits(tiny_model("qwen3").directory))


def test_recurrent_model_reuses_the_prefix_of_a_diverging_prompt(tiny_model):
    model = tiny_model("qwen3.5")
    with puna.load(model.directory) as loaded:
        loaded.generate([*TOKENS[:60], 1, 2, 3], num_predict=5, temperature=0)

        logits, cached_token_count = loaded.logits(TOKENS)

    assert cached_token_count == 32  # the 60 matching tokens, rounded down to a KV block
    np.testing.assert_array_equal(logits, compute_logits(model.directory)[-1])


@pytest.mark.parametrize("name", [*ENCODERS, *RERANKERS])
def test_batched_pooling_matches_transformers(name, tiny_model):
    model = tiny_model(name)
    with open_runner(model.directory)[1] as runner:
        batch = [ScheduledSequence(runner.create_sequence(), tokens, 1) for tokens in (TOKENS[:5], TOKENS, TOKENS[:33])]

        np.testing.assert_allclose(runners.run_step(runner, *batch)[1].rows, model.expected, atol=2e-3)
