"""Liveness analysis and partitioning by layer."""

from puna.graph.liveness import find_live_buffers, insert_output_gather
from puna.graph.model_graph import HIDDEN, ModelGraph
from puna.graph.ops import Attention, Elementwise, Embed, GatedDeltaNet, GatherOutputs, Linear, LinearWeight
from puna.graph.partition import LayerPartitioner

EMBEDDINGS = (Embed(HIDDEN, "table"), Embed("side_input", "side_table"))
LM_HEAD = Linear(HIDDEN, (("logits", LinearWeight("head")),))


def make_layer(layer_index, cache_index, writes_cache=True):
    """Return ops whose weight names do not contain the layer index."""
    key = "query" if writes_cache else None
    return (
        Linear(HIDDEN, (("query", LinearWeight("projection")),), layer_index=layer_index),
        Attention("query", key, key, "output", cache_index, 1, 1, 8, 1.0, layer_index=layer_index),
        Elementwise("output", HIDDEN, factor="side_input", accumulate=True, layer_index=layer_index),
    )


def make_graph(*ops):
    return ModelGraph(insert_output_gather((*EMBEDDINGS, *ops, LM_HEAD)), {}, "logits", 16)


def test_buffer_is_live_if_it_is_read_or_accumulated_into_before_it_is_overwritten():
    ops = (Elementwise("a", "b"), Elementwise("b", "c", accumulate=True), Elementwise("d", "d"))

    assert find_live_buffers(ops) == ("a", "c", "d")


def test_outputs_are_gathered_after_the_last_stateful_op():
    graph = make_graph(*make_layer(0, 0), *make_layer(1, 1))

    assert graph.ops[-3] == GatherOutputs((HIDDEN, "output", "side_input"))


def test_layers_that_share_a_kv_cache_stay_in_one_stage():
    graph = make_graph(*make_layer(0, 0), *make_layer(1, 1), *make_layer(2, 2), *make_layer(3, 1, writes_cache=False))

    partitioner = LayerPartitioner(graph)

    assert (partitioner.layer_count, partitioner.split_points) == (4, [0, 1])


def test_first_stage_has_the_embedding_and_last_stage_has_the_head():
    graph = make_graph(*make_layer(0, 0), *make_layer(1, 1))

    partitioner = LayerPartitioner(graph)

    assert partitioner.get_subgraph(range(1)).ops == (*EMBEDDINGS, *make_layer(0, 0), GatherOutputs(()))
    assert partitioner.get_subgraph(range(1, 2)).ops == graph.ops[5:]
    assert partitioner.get_live_buffers(1) == (HIDDEN, "side_input")


def test_recurrent_state_prevents_rollback():
    delta_net = GatedDeltaNet("qkv", "alpha", "beta", HIDDEN, 0, 1, 2, 8, 8, 4, "conv", "rate", "bias")

    assert make_graph(*make_layer(0, 0)).supports_rollback
    assert not make_graph(*make_layer(0, 0), delta_net).supports_rollback
