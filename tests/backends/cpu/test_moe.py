"""The MoE kernels on a minimal graph, against the NumPy interpreter."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from puna.backends.cpu.runner import CpuRunner
from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.formats.tensor import ArrayTensor
from puna.formats.views import ComputedTensor
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import Activation, Embed, GatherOutputs, LinearWeight, MoE, Norm
from puna.jit.isa import ISAS
from puna.quant.types import GgmlType as T
from tests.support.blocks import make_random_rows
from tests.support.interpreter import interpret_graph

TOKENS = list(range(200))


def make_moe_graph(
    types=(T.F32,) * 3, width=40, intermediate_size=24, expert_count=5, top_k=2, router_logits=None, **overrides
):
    """Each token's input and router logits are embedding rows, so rounding cannot change the routing."""
    rng = np.random.default_rng(0)
    shapes = {"inputs": (200, width), "router": (200, expert_count), "norm": (width,), "scales": (expert_count,)}
    tensors = {name: ArrayTensor(rng.standard_normal(shape)) for name, shape in shapes.items()}
    if router_logits is not None:
        tensors["router"] = ArrayTensor(router_logits)
    sizes = {"gate": (intermediate_size, width), "up": (intermediate_size, width), "down": (width, intermediate_size)}
    for seed, (type, (name, (rows, columns))) in enumerate(zip(types, sizes.items(), strict=True)):
        shape = expert_count, rows, columns
        if type is T.F32:
            tensors[name] = ArrayTensor(rng.standard_normal(shape) / 4)
        else:
            data = make_random_rows(type, expert_count * rows, columns, seed)
            tensors[name] = ComputedTensor(shape, "", lambda start, count, data=data: data[start : start + count], type)
        tensors[f"{name}.bias"] = ArrayTensor(rng.standard_normal((expert_count, rows)))
    matrices = [LinearWeight(name, f"{name}.bias") for name in sizes]
    moe = replace(MoE("x", "router", "y", top_k, *matrices, Activation.SILU), **overrides)
    ops = Embed("x", "inputs"), Embed("y", "inputs"), Embed("router", "router"), moe, GatherOutputs(("y",))
    return ModelGraph(ops, {"x": width, "y": width, "router": expert_count}, "y", 1000), tensors


def run_steps(model, steps=(TOKENS,), thread_count=1, isa=None):
    options = RunnerOptions(1 << 20, max_num_batched_tokens=256, max_output_rows=256, thread_count=thread_count)
    with closing(CpuRunner(*model, options, isa)) as runner:
        return np.concatenate(
            [
                runner.execute_model([ScheduledSequence(runner.create_sequence(), tokens, len(tokens))])[0].rows
                for tokens in steps
            ]
        )


def assert_close(rows, model, tolerance):
    expected = interpret_graph(*model, TOKENS)
    assert (np.linalg.norm(rows - expected, axis=1) / np.linalg.norm(expected, axis=1)).max() < tolerance


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"expert_count": 37, "top_k": 9, "renormalize": False, "expert_scales": "scales", "accumulate": True},
        {"expert_count": 2, "top_k": 2, "swiglu_limit": 1.5, "norm": Norm(1e-5, "norm")},
    ],
    ids=["default", "many experts", "every token in every expert"],
)
def test_odd_sizes_match_the_interpreter(overrides):
    model = make_moe_graph(**overrides)

    assert_close(run_steps(model), model, 1e-5)


@pytest.mark.parametrize("types", [(T.Q4_K, T.Q4_K, T.Q6_K), (T.MXFP4, T.Q8_0, T.Q5_1)], ids=["K", "mixed"])
def test_quantized_outputs_are_bitwise_invariant_to_batch_and_threads(types):
    model = make_moe_graph(types, width=256, intermediate_size=256)

    batched = run_steps(model)

    assert_close(batched, model, 0.1)  # activations are quantized to int8 twice; a wrong expert would give about 1
    np.testing.assert_array_equal(run_steps(model, [[0], [1, 2], [3, 4, 5, 6], TOKENS[7:]], thread_count=3), batched)


@pytest.mark.parametrize("name", ["avx2", "portable"])
def test_narrower_vectors_give_the_same_results(name):
    model = make_moe_graph(expert_count=11, top_k=3)

    assert_close(run_steps(model, isa=ISAS[name].as_emulated()), model, 1e-5)


def test_tied_router_logits_select_the_lowest_expert_ids():
    model = make_moe_graph(router_logits=np.zeros((200, 5)))

    assert_close(run_steps(model), model, 1e-5)


def test_non_finite_router_logits_affect_only_their_row():
    router_logits = np.random.default_rng(1).standard_normal((200, 5))
    expected = run_steps(make_moe_graph(router_logits=router_logits))
    router_logits[7:10] = [[np.nan], [np.inf], [-np.inf]]

    rows = run_steps(make_moe_graph(router_logits=router_logits))

    assert np.flatnonzero(~np.isfinite(rows).all(axis=1)).tolist() == [7, 8, 9]
    np.testing.assert_array_equal(rows[10:], expected[10:])
