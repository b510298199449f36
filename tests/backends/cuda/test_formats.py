"""Each kernel that reads weights, for every format, against the `gguf` package's decoding."""

import numpy as np
import pytest

from puna.backends.cuda.runner import CudaRunner
from puna.backends.cuda.tracing import trace_decoder
from puna.formats.tensor import ArrayTensor
from puna.formats.views import ComputedTensor
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import Activation, Embed, GatedActivation, GatherOutputs, Linear, LinearWeight, MoE
from puna.quant.format import BlockQuantFormat
from puna.quant.registry import FORMATS
from puna.quant.types import GgmlType as Type
from tests.support.blocks import dequantize_reference, make_random_rows
from tests.support.interpreter import interpret_graph
from tests.support.runners import SWEEP, compute_logits, make_split_options, select_cases

TYPES = select_cases(FORMATS, Type.BF16, Type.Q5_1, Type.Q4_K, Type.NVFP4, Type.IQ2_XS)


def make_random_tensor(type, *shape, seed=0):
    rows = make_random_rows(type, np.prod(shape[:-1]), shape[-1], seed)
    stored = rows.view(np.float32) if type is Type.F32 else rows
    return ComputedTensor(
        shape, "random", lambda first, count: stored[first : first + count], type
    ), dequantize_reference(type, rows)


def run_ops(device, ops, widths, tensors, tokens, step_boundaries=()):
    runner = CudaRunner(ModelGraph(ops, widths, "out", 999), tensors, make_split_options(tokens=256), device)
    return compute_logits(runner, runner.create_sequence(), tokens, step_boundaries)


def run_matmul(device, tensor, inputs, step_boundaries):
    ops = Embed("x", "inputs"), GatherOutputs(("x",)), Linear("x", (("out", LinearWeight("w")),))
    tensors = {"w": tensor, "inputs": ArrayTensor(inputs)}
    widths = {"x": inputs.shape[1], "out": tensor.row_count}
    return run_ops(device, ops, widths, tensors, range(len(inputs)), step_boundaries)


def make_random_inputs(count, width):
    return np.random.default_rng(0).normal(0, 70, (count, width)).astype(np.float32)


def test_every_description_can_be_translated_and_reads_its_whole_block():
    for format in (format for format in FORMATS.values() if isinstance(format, BlockQuantFormat)):
        assert sum(trace_decoder(format).fields.values()) == format.block_bytes


@pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
def test_embedding_decodes_a_row(type, device):
    tensor, expected = make_random_tensor(type, 35, 768)

    actual = run_ops(device, (Embed("out", "w"), GatherOutputs(("out",))), {"out": 768}, {"w": tensor}, [33])

    np.testing.assert_allclose(actual, expected[33:34], atol=2e-6 * np.abs(expected[33]).max())


@pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
def test_matmul_matches_dequantized_weights_for_every_batch_size(type, device):
    width = 3 * type.block_weights if type.block_weights > 1 else 72
    width = 512 if type.block_weights == 256 else width
    step_boundaries = np.cumsum([1, 6, 16, 30, 70] if SWEEP else [1, 9])
    (tensor, weights) = make_random_tensor(type, 35, width)
    inputs = make_random_inputs(step_boundaries[-1] + 130, width)

    errors = np.abs(run_matmul(device, tensor, inputs, step_boundaries) - inputs @ weights.T) / (
        np.abs(inputs) @ np.abs(weights).T
    )

    assert errors.max() < 1e-3


@pytest.mark.parametrize(
    "type", select_cases([Type.F16, Type.Q8_0, Type.Q6_K], Type.F16, Type.Q8_0), ids=lambda type: type.name
)
def test_split_k_matmul_does_not_overflow_on_large_inputs(type, device):
    (tensor, weights) = make_random_tensor(type, 3, 5376)
    inputs = make_random_inputs(5, 5376) * 1e6
    inputs[3, 7] = np.nan

    actual = run_matmul(device, tensor, inputs, [])

    assert np.isnan(actual[3]).all()
    assert np.delete(np.abs(actual - inputs @ weights.T) / (np.abs(inputs) @ np.abs(weights).T), 3, 0).max() < 1e-3


def test_an_input_that_is_not_finite_reaches_the_result_of_one_token(device):
    inputs = make_random_inputs(2, 32)
    inputs[:, 7] = np.nan, np.inf

    assert not np.isfinite(run_matmul(device, make_random_tensor(Type.Q4_0, 3, 32)[0], inputs, [])).any()


@pytest.mark.parametrize("second", [Type.Q8_0, Type.Q4_0], ids=["one format", "two formats"])
def test_matrices_that_share_their_inputs_agree_with_numpy(second, device):
    shapes = {"a": (Type.Q8_0, 96), "b": (second, 96), "c": (Type.Q8_0, 40), "d": (Type.Q8_0, 7)}
    tensors = {name: make_random_tensor(type, rows, 64, seed=ord(name))[0] for name, (type, rows) in shapes.items()}
    tensors["inputs"] = ArrayTensor(make_random_inputs(150, 64) / 5000)
    gating = GatedActivation(
        source="x", target="gated", up=LinearWeight("a"), gate=LinearWeight("b"), activation=Activation.SILU
    )
    together = Linear("x", tuple((name, LinearWeight(name)) for name in "cbd"))
    widths = {"x": 64, "gated": 96, "b": 96, "c": 40, "d": 7}

    for output, op in [("gated", gating), *((name, together) for name in "cbd")]:
        graph = ModelGraph((Embed("x", "inputs"), GatherOutputs(("x",)), op), widths, output, 999)
        runner = CudaRunner(graph, tensors, make_split_options(tokens=256), device)
        actual = compute_logits(runner, runner.create_sequence(), range(150), [1, 12])
        expected = interpret_graph(graph, tensors, range(150))
        np.testing.assert_allclose(actual, expected, atol=0.005 * np.abs(expected).max())


def test_quantized_experts_agree_with_numpy_for_few_tokens_and_for_many(device):
    shapes = {"gate": (3, 32, 64), "up": (3, 32, 64), "down": (3, 64, 32)}
    tensors = {name: make_random_tensor(Type.Q4_1, *shape, seed=len(name))[0] for name, shape in shapes.items()}
    rng = np.random.default_rng(0)
    tensors |= {
        "inputs": ArrayTensor(make_random_inputs(12, 64) / 5000),
        "scores": ArrayTensor(rng.normal(size=(12, 3))),
    }
    routed = MoE("x", "s", "out", 2, *map(LinearWeight, shapes), Activation.SILU)
    ops = (Embed("x", "inputs"), Embed("s", "scores"), routed, GatherOutputs(("out",)))
    widths = {"x": 64, "s": 3, "out": 64}

    actual = run_ops(device, ops, widths, tensors, range(12), [2])

    expected = interpret_graph(ModelGraph(ops, widths, "out", 99), tensors, range(12))
    assert (np.abs(actual - expected).max(axis=1) < 0.005 * np.abs(expected).max(axis=1)).all()
