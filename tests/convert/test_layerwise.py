from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from puna.checkpoint import open_checkpoint
from puna.convert.calibration.layerwise import LayerwiseModel
from puna.convert.calibration.sensitivity import predict_divergences
from puna.convert.calibration.statistics import collect_statistics
from puna.graph.ops import Embed
from puna.quant.types import GgmlType as T
from puna.store import ignore_progress
from tests.support.model_configs import DECODERS, TOKENS, make_tiny_model
from tests.support.runners import select_cases


# Shared KV caches, recurrent state, both kinds of experts, parallel branches and learned positions.
@pytest.mark.parametrize("name", select_cases(DECODERS, "gemma4", "gemma4-moe", "qwen3.5-moe", "command-r", "gpt2"))
def test_stages_reproduce_transformers_and_measure_every_matrix(name, tmp_path):
    tiny_model = make_tiny_model(name, tmp_path / "model")
    model = LayerwiseModel(open_checkpoint(tiny_model.directory))
    samples = [TOKENS[:20], TOKENS]
    activations = {}
    statistics = {}

    with ThreadPoolExecutor(2) as pool:
        for stage in (*model.stages, model.head):
            statistics |= collect_statistics(model, stage, samples, activations, pool)

    logits = model.run_stage(model.head, samples, activations, {})[model.graph.output_buffer][20:]
    assert np.linalg.norm(logits - tiny_model.expected) < 0.02 * np.linalg.norm(tiny_model.expected)
    matrices = {matrix.weight for op in model.graph.ops if not isinstance(op, Embed) for matrix in op.matrices}
    assert statistics.keys() == matrices
    candidates = {key: (T.Q4_0, T.Q8_0) for key in matrices if not model.tensors[key].shape[-1] % 32}
    predictions = predict_divergences(model, [TOKENS[:16]], candidates, ignore_progress)
    assert all(four_bits >= eight_bits >= 0 for four_bits, eight_bits in predictions.values())
    assert np.mean([four_bits > 0 for four_bits, _ in predictions.values()]) > 0.9
