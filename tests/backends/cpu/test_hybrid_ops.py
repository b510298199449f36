"""The kernels of sparse and latent attention, n-gram embeddings and Mamba2, on a minimal graph."""

from contextlib import closing

import numpy as np
import pytest

from puna.backends.cpu.runner import CpuRunner
from puna.formats.tensor import ArrayTensor
from puna.graph.attention_ops import HeadwiseLinear, LatentAttention, SelectKeyBlocks, SparseAttention
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import Activation, Elementwise, Embed, GatherOutputs, LinearWeight, Norm, Rope
from puna.graph.recurrent_ops import CausalConv, SelectiveScan
from puna.graph.stream_ops import NgramEmbed
from puna.jit.isa import ISAS
from tests.backends.cpu.test_gated_delta_net import TOKENS, make_options
from tests.backends.cpu.test_replay import check_random_rollbacks
from tests.support.interpreter import interpret_graph
from tests.support.runners import compute_logits


def make_graph():
    """Return a graph that sums the output of each op. Head sizes are not multiples of a register tile."""
    rng = np.random.default_rng(0)
    inputs = {"query": 720, "key": 144, "value": 144, "index_query": 160, "index_key": 16, "time_step": 10}
    inputs |= {"rope_query": 80, "latent": 72, "rope_key": 8, "ssm_input": 720 + 2 * 2 * 12}
    shapes = {name: (50, width) for name, width in inputs.items()}
    shapes |= {"table": (200, 180), "conv": (inputs["ssm_input"], 3), "up": (10, 72, 72), "bias": (10,)}
    tensors = {name: ArrayTensor(rng.standard_normal(shape).astype(np.float16) / 2) for name, shape in shapes.items()}
    tensors["rate"] = ArrayTensor(-np.geomspace(0.01, 90, 10)[:, None])
    tensors["skip"] = ArrayTensor(rng.standard_normal((10, 1)))
    rope = Rope((1.0, 0.3, 0.1, 0.01), interleaved=False)
    hashing = {"multipliers": (3**37, 5**24, 7**20), "head_offsets": (0, 47, 100, 150), "head_sizes": (47, 53, 43, 41)}
    hashing["multipliers"] = tuple(multiplier >> 4 | 1 for multiplier in hashing["multipliers"])
    add_branch = Elementwise("branch", "y", accumulate=True)
    ops = (
        *(Embed(name, name) for name in inputs),
        NgramEmbed("y", "table", cache_index=0, boundary_token=TOKENS[20], **hashing),
        SelectKeyBlocks("index_query", "index_key", "selection", 1, 10, 16, 2, Norm(1e-6), rope),
        SparseAttention("query", "key", "value", "selection", "branch", 2, 10, 2, 72, 2, 0.3, rope),
        add_branch,
        LatentAttention("query", "rope_query", "latent", "rope_key", "attended", 3, 10, 72, 0.3, rope),
        HeadwiseLinear("attended", "branch", LinearWeight("up")),
        add_branch,
        CausalConv("ssm_input", "convolved", 0, inputs["ssm_input"], 3, "conv", None, Activation.SILU, dilation=2),
        SelectiveScan("convolved", "time_step", "branch", 1, 10, 72, 2, 12, "rate", "bias", "skip"),
        add_branch,
        GatherOutputs(("y",)),
    )
    widths = inputs | dict.fromkeys(("y", "branch", "attended"), 720)
    return ModelGraph(ops, widths | {"selection": 19, "convolved": inputs["ssm_input"]}, "y", 1000), tensors


@pytest.mark.parametrize(
    "isa", [None, ISAS["avx2"].as_emulated(), ISAS["portable"].as_emulated()], ids=["best", "8", "4"]
)
def test_rows_match_the_interpreter(isa):
    graph, tensors = make_graph()
    with closing(CpuRunner(graph, tensors, make_options(), isa)) as runner:
        rows = compute_logits(runner, runner.create_sequence(), TOKENS)

    errors = np.abs(rows - interpret_graph(graph, tensors, TOKENS)).max(axis=1)

    # The indexer's keys are 16-bit, which can change the selection between two blocks with nearly equal scores.
    assert np.quantile(errors, 0.95) < 5e-3


def test_rows_are_bitwise_invariant_to_batching_and_rollback():
    with closing(CpuRunner(*make_graph(), make_options(thread_count=2))) as runner:
        check_random_rollbacks(runner, TOKENS)
