"""The dense feed-forward block (MLP), with or without a gate."""

from puna.formats.gguf import keys
from puna.graph.ops import GatedActivation, Linear, Norm
from puna.models.builder import GraphBuilder
from puna.models.family import GateLayout
from puna.models.layers.activation import get_activation


def add_mlp(builder: GraphBuilder, layer: int, source: str, norm: Norm | None, target: str, accumulate: bool) -> None:
    """Add ops for `target (+)= mlp(norm(source))`."""
    prefix = keys.format_layer_name(layer)
    hidden_size = builder.hidden_size
    intermediate_size = builder.hparams.get_int(keys.FEED_FORWARD_LENGTH, layer=layer)
    gate_layout = builder.family.feed_forward.gate
    gate = None
    if gate_layout is GateLayout.SEPARATE:
        gate = builder.require_linear(f"{prefix}.ffn_gate", intermediate_size, hidden_size)
    if gate_layout is GateLayout.FUSED:
        gate, up = builder.require_fused_linear(f"{prefix}.ffn_up", [intermediate_size] * 2, hidden_size)
    else:
        up = builder.require_linear(f"{prefix}.ffn_up", intermediate_size, hidden_size)
    down = builder.require_linear(f"{prefix}.ffn_down", hidden_size, intermediate_size)
    activated = builder.declare_buffer("activated", intermediate_size)
    builder.add_ops(
        GatedActivation(source, activated, up, get_activation(builder), gate, norm),
        Linear(activated, ((target, down),), scale=builder.residual_scale, accumulate=accumulate),
    )
