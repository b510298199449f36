"""The Gated DeltaNet block: the recurrent linear attention of Qwen3-Next and later."""

from puna.errors import ModelFileError
from puna.formats.gguf import keys
from puna.graph.ops import Elementwise, GatedDeltaNet, Linear, LinearWeight, Norm, Normalize, StridedSlice
from puna.models.builder import GraphBuilder
from puna.models.layers.activation import parse_activation


def add_gated_delta_net(builder: GraphBuilder, layer: int, source: str, norm: Norm | None) -> tuple[str, LinearWeight]:
    """Add the block on `norm(source)`. Return its output buffer and the output projection, which the caller applies."""
    hparams = builder.hparams
    prefix = keys.format_layer_name(layer)
    # GGUF stores these sizes under Mamba's keys.
    num_key_heads = hparams.get_int(keys.SSM_GROUP_COUNT)
    num_value_heads = hparams.get_int(keys.SSM_TIME_STEP_RANK)
    key_size = hparams.get_int(keys.SSM_STATE_SIZE)
    inner_size = hparams.get_int(keys.SSM_INNER_SIZE)
    conv_kernel_size = hparams.get_int(keys.SSM_CONV_KERNEL)
    if num_value_heads % num_key_heads or inner_size % num_value_heads:
        raise hparams.make_invalid_value_error(
            keys.SSM_TIME_STEP_RANK, f"a multiple of {keys.SSM_GROUP_COUNT} and a divisor of {keys.SSM_INNER_SIZE}"
        )
    grouped_heads = builder.family.attention.grouped_value_heads
    if num_value_heads != num_key_heads and not grouped_heads and not hparams.get("ssm.v_head_reordered", True):
        raise ModelFileError(
            f"{hparams.origin}: ssm.v_head_reordered is false, so the value heads are in an outdated order. "
            "Pull the model again."
        )
    gate_activation = builder.family.attention.delta_gate_activation
    if keys.SSM_GATE_ACTIVATION in hparams:
        gate_activation = parse_activation(hparams.get_string(keys.SSM_GATE_ACTIVATION), hparams.origin)
    value_size = inner_size // num_value_heads
    channel_count = 2 * num_key_heads * key_size + inner_size
    qkv = builder.declare_buffer("delta_qkv", channel_count)
    gate = builder.declare_buffer("delta_gate", inner_size)
    alpha = builder.declare_buffer("delta_alpha", num_value_heads)
    beta = builder.declare_buffer("delta_beta", num_value_heads)
    output = builder.declare_buffer("delta_output", inner_size)
    qkv_weight, gate_weight = builder.require_projections(
        prefix, "attn_qkv_gate", {"attn_qkv": channel_count, "attn_gate": inner_size}, builder.hidden_size
    )
    outputs = ((qkv, qkv_weight), (gate, gate_weight))
    if grouped_heads:
        # `ssm_ba` has the betas and then the alphas of each key head's group.
        group_size = num_value_heads // num_key_heads
        beta_alpha = builder.declare_buffer("delta_beta_alpha", 2 * num_value_heads)
        beta_alpha_weight = builder.require_linear(f"{prefix}.ssm_ba", 2 * num_value_heads, builder.hidden_size)
        builder.add_ops(
            Linear(source, (*outputs, (beta_alpha, beta_alpha_weight)), norm),
            StridedSlice(beta_alpha, beta, start=0, size=group_size, stride=2 * group_size),
            StridedSlice(beta_alpha, alpha, start=group_size, size=group_size, stride=2 * group_size),
        )
    else:
        beta_weight, alpha_weight = builder.require_projections(
            prefix, "ssm_beta_alpha", {"ssm_beta": num_value_heads, "ssm_alpha": num_value_heads}, builder.hidden_size
        )
        builder.add_ops(Linear(source, (*outputs, (alpha, alpha_weight), (beta, beta_weight)), norm))
    builder.add_ops(
        GatedDeltaNet(
            qkv,
            alpha,
            beta,
            output,
            state_index=builder.count_recurrent_states(),
            num_key_heads=num_key_heads,
            num_value_heads=num_value_heads,
            key_size=key_size,
            value_size=value_size,
            conv_kernel_size=conv_kernel_size,
            conv_weight=builder.require_tensor(f"{prefix}.ssm_conv1d.weight", channel_count, conv_kernel_size),
            decay_rate=builder.require_tensor(f"{prefix}.ssm_a", num_value_heads),
            decay_bias=builder.require_tensor(f"{prefix}.ssm_dt.bias", num_value_heads),
            grouped_heads=grouped_heads,
        ),
        Normalize(output, output, builder.require_norm(f"{prefix}.ssm_norm", value_size), group_size=value_size),
        Elementwise(gate, gate, gate_activation, factor=output),
    )
    return gate, builder.require_linear(f"{prefix}.ssm_out", builder.hidden_size, inner_size)
