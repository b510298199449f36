"""Splits a graph at layer boundaries into the subgraphs that pipeline stages run."""

from dataclasses import replace

from puna.graph.liveness import find_live_buffers
from puna.graph.model_graph import HIDDEN, ModelGraph, Task
from puna.graph.ops import GatherOutputs
from puna.graph.state import KVCacheSpec


class LayerPartitioner:
    """The embedding belongs to the first layer, and the output head to the last."""

    def __init__(self, graph: ModelGraph) -> None:
        self._graph = graph
        self._first_op_indices = {0: 0}
        layers_by_cache: dict[int, list[int]] = {}
        for op_index, op in enumerate(graph.ops):
            if op.layer_index is None:
                continue
            self._first_op_indices.setdefault(op.layer_index, op_index)
            if isinstance(op.state_spec, KVCacheSpec):
                layers_by_cache.setdefault(op.state_spec.cache_index, []).append(op.layer_index)
        self.layer_count = len(self._first_op_indices)
        # The layers at which a stage may start. Layers that share a KV cache must stay in one stage.
        self.split_points = [
            layer
            for layer in self._first_op_indices
            if not any(layers[0] < layer <= layers[-1] for layers in layers_by_cache.values())
        ]

    def get_subgraph(self, layers: range) -> ModelGraph:
        """Return the graph of `layers`. Unless it is the last, it has no output rows: see `get_live_buffers`."""
        graph = self._graph
        start = self._first_op_indices[layers.start]
        if layers.stop == self.layer_count:
            return replace(graph, ops=graph.ops[start:])
        ops = (*graph.ops[start : self._first_op_indices[layers.stop]], GatherOutputs(()))
        return replace(graph, ops=ops, output_buffer=HIDDEN, task=Task.GENERATE)

    def get_live_buffers(self, layer: int) -> tuple[str, ...]:
        """Return the buffers that the stage starting at `layer` needs from the previous stage."""
        return find_live_buffers(self._graph.ops[self._first_op_indices[layer] :])
