"""The Mamba2 block: a causal convolution, a selective state space model, and a gated norm."""

from puna.formats.gguf import keys
from puna.graph.ops import Activation, Elementwise, Linear, LinearWeight, Norm, Normalize
from puna.graph.recurrent_ops import CausalConv, SelectiveScan
from puna.models.builder import GraphBuilder


def add_mamba2(builder: GraphBuilder, layer: int, source: str, norm: Norm | None) -> tuple[str, LinearWeight]:
    """Add the block on `norm(source)`. Return its output buffer and the output projection, which the caller applies."""
    hparams = builder.hparams
    prefix = keys.format_layer_name(layer)
    inner_size = hparams.get_int(keys.SSM_INNER_SIZE)
    num_heads = hparams.get_int(keys.SSM_TIME_STEP_RANK)
    group_count = hparams.get_int(keys.SSM_GROUP_COUNT)
    state_size = hparams.get_int(keys.SSM_STATE_SIZE)
    kernel_size = hparams.get_int(keys.SSM_CONV_KERNEL)
    if num_heads % group_count or inner_size % num_heads:
        raise hparams.make_invalid_value_error(
            keys.SSM_TIME_STEP_RANK, f"a multiple of {keys.SSM_GROUP_COUNT} and a divisor of {keys.SSM_INNER_SIZE}"
        )
    channel_count = inner_size + 2 * group_count * state_size
    sizes = {"ssm_gate": inner_size, "ssm_input": channel_count, "ssm_time_step": num_heads}
    gate, inputs, time_step = buffers = [builder.declare_buffer(name, size) for name, size in sizes.items()]
    convolved = builder.declare_buffer("ssm_convolved", channel_count)
    output = builder.declare_buffer("ssm_output", inner_size)
    matrices = builder.require_fused_linear(f"{prefix}.ssm_in", list(sizes.values()), builder.hidden_size)
    conv = builder.require_linear(f"{prefix}.ssm_conv1d", channel_count, kernel_size)
    state_index = builder.count_recurrent_states()
    group_size = inner_size // group_count
    builder.add_ops(
        Linear(source, tuple(zip(buffers, matrices, strict=True)), norm),
        CausalConv(inputs, convolved, state_index, channel_count, kernel_size, conv.weight, conv.bias, Activation.SILU),
        SelectiveScan(
            convolved,
            time_step,
            output,
            state_index + 1,
            num_heads,
            inner_size // num_heads,
            group_count,
            state_size,
            decay_rate=builder.require_tensor(f"{prefix}.ssm_a", num_heads, 1),
            time_step_bias=builder.require_tensor(f"{prefix}.ssm_dt.bias", num_heads),
            skip_weight=builder.require_tensor(f"{prefix}.ssm_d", num_heads, 1),
        ),
        Elementwise(gate, gate, Activation.SILU, factor=output),
        Normalize(gate, gate, builder.require_norm(f"{prefix}.ssm_norm", group_count, group_size), group_size),
    )
    return gate, builder.require_linear(f"{prefix}.ssm_out", builder.hidden_size, inner_size)
