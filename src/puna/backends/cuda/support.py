"""Finds the ops that have no CUDA kernel. This module does not import Triton."""

from puna.graph import ops
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import Activation

_LOWERED_OPS = (
    *(ops.Embed, ops.Normalize, ops.Linear, ops.GatedActivation, ops.Elementwise, ops.StridedSlice),
    *(ops.Attention, ops.MoE, ops.GatedDeltaNet, ops.GatherOutputs, ops.Pool),
)
_CPU_ONLY_ACTIVATIONS = (Activation.RELU_SQUARED, Activation.SOFTPLUS)


def find_missing_kernel(graph: ModelGraph) -> str | None:
    """Return a description of the first op of `graph` that the CUDA back end cannot run, or None."""
    return next(filter(None, map(_describe_if_unsupported, graph.ops)), None)


def _describe_if_unsupported(op: ops.Op) -> str | None:
    match op:
        case ops.GatedActivation() | ops.Elementwise() | ops.MoE() if op.activation in _CPU_ONLY_ACTIVATIONS:
            return f"the {op.activation.name} activation"
        case ops.MoE() if op.gate is None or op.routing != ops.Routing():
            return "MoE with sigmoid, grouped or scaled routing, or with no gate"
        case ops.Attention() if op.relative_bias:
            return "attention with a relative position bias"
        case ops.GatedDeltaNet(grouped_heads=True):
            return "GatedDeltaNet with grouped value heads"
    return None if type(op) in _LOWERED_OPS else type(op).__name__
