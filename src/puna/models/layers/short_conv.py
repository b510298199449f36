"""The gated short convolution block of LFM2."""

from puna.errors import UnsupportedError
from puna.formats.gguf import keys
from puna.graph.ops import Elementwise, Linear, LinearWeight, Norm
from puna.graph.recurrent_ops import CausalConv
from puna.models.builder import GraphBuilder
from puna.models.task import is_causal


class CenteredConvError(UnsupportedError):
    """A bidirectional model's convolutions also read later tokens. llama.cpp implements that, and no op here does."""


def add_short_conv(builder: GraphBuilder, layer: int, source: str, norm: Norm | None) -> tuple[str, LinearWeight]:
    """Add `output_gate * conv(input_gate * values)`, all three of which are projections of `norm(source)`."""
    if not is_causal(builder.hparams):
        raise CenteredConvError(
            f"{builder.hparams.origin}: puna's own back ends do not support a bidirectional "
            f"{builder.family.architecture} model, because they implement only causal convolution. "
            "Run it through llama.cpp."
        )
    prefix = f"{keys.format_layer_name(layer)}.shortconv"
    size = builder.hidden_size
    kernel_size = builder.hparams.get_int(keys.SHORT_CONV_KERNEL)
    buffers = [builder.declare_buffer(f"conv_{name}", size) for name in ("input_gate", "output_gate", "values")]
    input_gate, output_gate, values = buffers
    matrices = builder.require_fused_linear(f"{prefix}.in_proj", [size] * 3, size)
    conv = builder.require_linear(f"{prefix}.conv", size, kernel_size)
    builder.add_ops(
        Linear(source, tuple(zip(buffers, matrices, strict=True)), norm),
        Elementwise(input_gate, input_gate, factor=values),
        CausalConv(input_gate, values, builder.count_recurrent_states(), size, kernel_size, conv.weight, conv.bias),
        Elementwise(values, values, factor=output_gate),
    )
    return values, builder.require_linear(f"{prefix}.out_proj", size, size)
