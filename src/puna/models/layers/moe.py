"""The mixture-of-experts (MoE) feed-forward block: a router, routed experts, and any shared expert or parallel MLP."""

from puna.formats.gguf import keys
from puna.graph.ops import (
    Activation,
    Elementwise,
    GatedActivation,
    Linear,
    LinearWeight,
    MoE,
    Norm,
    Normalize,
    Routing,
    StridedSlice,
)
from puna.models.builder import GraphBuilder
from puna.models.family import GateLayout, GatingFunction
from puna.models.layers.activation import get_activation
from puna.models.layers.mlp import add_mlp


def is_moe_layer(builder: GraphBuilder, layer: int) -> bool:
    return builder.has_weight(f"{keys.format_layer_name(layer)}.ffn_gate_inp")


def add_moe(builder: GraphBuilder, layer: int, source: str, norm: Norm | None, target: str, accumulate: bool) -> None:
    """Add ops for `target (+)= moe(norm(source))`."""
    if builder.family.feed_forward.parallel_dense_mlp:
        add_mlp(builder, layer, source, norm, target, accumulate)
        _add_parallel_experts(builder, layer, source, target)
        return
    prefix = keys.format_layer_name(layer)
    if norm:
        normed = builder.declare_buffer("normed", builder.hidden_size)
        builder.add_ops(Normalize(source, normed, norm))
        source = normed
    scale = builder.residual_scale
    router_logits = _add_router(builder, prefix, source)
    # The MoE op has no output scale, so a residual scale needs an intermediate buffer.
    moe_output = target if scale == 1 else builder.declare_buffer("moe_output", builder.hidden_size)
    add_experts = _add_latent_experts if builder.has_weight(f"{prefix}.ffn_latent_down") else _add_routed_experts
    add_experts(builder, layer, source, None, router_logits, moe_output, accumulate and moe_output == target)
    if any(builder.has_weight(f"{prefix}.ffn_{part}_shexp") for part in ("gate_inp", "up", "down")):
        _add_shared_expert(builder, prefix, source, moe_output)
    if moe_output != target:
        builder.add_ops(Elementwise(moe_output, target, scale=scale, accumulate=accumulate))


def _add_parallel_experts(builder: GraphBuilder, layer: int, source: str, target: str) -> None:
    """Add Gemma 4's experts to the MLP output in `target`. The router and each of the branches have their own norms."""
    prefix = keys.format_layer_name(layer)
    moe_output = builder.declare_buffer("moe_output", builder.hidden_size)
    router_norm = Norm(builder.epsilon, builder.require_tensor(f"{prefix}.ffn_gate_inp.scale", builder.hidden_size))
    router_logits = _add_router(builder, prefix, source, router_norm, builder.hidden_size**-0.5)
    input_norm = builder.require_norm(f"{prefix}.pre_ffw_norm_2")
    _add_routed_experts(builder, layer, source, input_norm, router_logits, moe_output, accumulate=False)
    builder.add_ops(
        Normalize(target, target, builder.require_norm(f"{prefix}.post_ffw_norm_1")),
        Normalize(moe_output, target, builder.require_norm(f"{prefix}.post_ffw_norm_2"), accumulate=True),
    )


def _add_router(builder: GraphBuilder, prefix: str, source: str, norm: Norm | None = None, scale: float = 1.0) -> str:
    expert_count = builder.hparams.get_int(keys.EXPERT_COUNT)
    router_logits = builder.declare_buffer("router_logits", expert_count)
    router = builder.require_linear(f"{prefix}.ffn_gate_inp", expert_count, builder.hidden_size)
    builder.add_ops(Linear(source, ((router_logits, router),), norm, scale))
    return router_logits


def _add_latent_experts(
    builder: GraphBuilder, layer: int, source: str, norm: Norm | None, router_logits: str, target: str, accumulate: bool
) -> None:
    """Add experts that run on a projection of the input to a smaller width."""
    prefix = keys.format_layer_name(layer)
    latent_size = builder.get_shape(f"{prefix}.ffn_latent_down.weight")[0]
    down = builder.require_linear(f"{prefix}.ffn_latent_down", latent_size, builder.hidden_size)
    up = builder.require_linear(f"{prefix}.ffn_latent_up", builder.hidden_size, latent_size)
    latent_input = builder.declare_buffer("latent_moe_input", latent_size)
    latent_output = builder.declare_buffer("latent_moe_output", latent_size)
    builder.add_ops(Linear(source, ((latent_input, down),), norm))
    _add_routed_experts(builder, layer, latent_input, None, router_logits, latent_output, accumulate=False)
    builder.add_ops(Linear(latent_output, ((target, up),), accumulate=accumulate))


def _require_gate(builder: GraphBuilder, stem: str, *shape: int) -> LinearWeight | None:
    return None if builder.family.feed_forward.gate is GateLayout.NONE else builder.require_linear(stem, *shape)


def _add_routed_experts(
    builder: GraphBuilder, layer: int, source: str, norm: Norm | None, router_logits: str, target: str, accumulate: bool
) -> None:
    hparams = builder.hparams
    prefix = keys.format_layer_name(layer)
    hidden_size = builder.buffer_widths[source]
    expert_count = builder.buffer_widths[router_logits]
    intermediate_size = hparams.get_int(f"{keys.EXPERT_FEED_FORWARD_LENGTH}|{keys.FEED_FORWARD_LENGTH}", layer=layer)
    top_k = hparams.get_int(keys.EXPERT_USED_COUNT, layer=layer)
    if top_k > expert_count:
        raise hparams.make_invalid_value_error(keys.EXPERT_USED_COUNT, f"at most the number of experts, {expert_count}")
    swiglu_limit = builder.family.feed_forward.swiglu_limit
    gate: LinearWeight | None
    # A fused gpt-oss tensor interleaves the gate and up rows, which `LinearWeight.rows` cannot express.
    if builder.has_weight(f"{prefix}.ffn_gate_up_exps") and swiglu_limit is None:
        gate, up = builder.require_fused_linear(
            f"{prefix}.ffn_gate_up_exps", [intermediate_size] * 2, hidden_size, (expert_count,)
        )
    else:
        gate = _require_gate(builder, f"{prefix}.ffn_gate_exps", expert_count, intermediate_size, hidden_size)
        up = builder.require_linear(f"{prefix}.ffn_up_exps", expert_count, intermediate_size, hidden_size)
    down = builder.require_linear(f"{prefix}.ffn_down_exps", expert_count, hidden_size, intermediate_size)
    builder.add_ops(
        MoE(
            source,
            router_logits,
            target,
            top_k,
            gate,
            up,
            down,
            get_activation(builder),
            norm,
            renormalize=bool(hparams.get(keys.EXPERT_WEIGHTS_NORM, builder.family.feed_forward.renormalize)),
            expert_scales=builder.find_tensor(f"{prefix}.ffn_down_exps.scale", expert_count),
            swiglu_limit=swiglu_limit and hparams.get_positive_float("expert_limit", swiglu_limit),
            accumulate=accumulate,
            routing=_build_routing(builder, prefix, expert_count, top_k),
        )
    )


def _build_routing(builder: GraphBuilder, prefix: str, expert_count: int, top_k: int) -> Routing:
    hparams = builder.hparams
    gating = hparams.get_int(keys.EXPERT_GATING_FUNCTION, 0, minimum=0) or builder.family.feed_forward.gating
    if gating not in GatingFunction:
        raise hparams.make_invalid_value_error(keys.EXPERT_GATING_FUNCTION, "1 (softmax) or 2 (sigmoid)")
    group_count = hparams.get_int(keys.EXPERT_GROUP_COUNT, 0, minimum=0) or 1
    top_group_count = hparams.get_int(keys.EXPERT_GROUP_USED_COUNT, 0, minimum=0) or group_count
    if top_group_count >= group_count:
        group_count = top_group_count = 1
    elif expert_count % group_count or expert_count // group_count < max(2, top_k / top_group_count):
        raise hparams.make_invalid_value_error(
            keys.EXPERT_GROUP_COUNT,
            f"a divisor of {expert_count} that leaves 2 experts in a group and {top_k} in {top_group_count} groups",
        )
    sigmoid = gating == GatingFunction.SIGMOID
    # A bias that only some layers have is reported as missing from the others.
    has_bias = sigmoid and any(name.endswith(".exp_probs_b.bias") for name in builder.tensors)
    return Routing(
        sigmoid=sigmoid,
        selection_bias=builder.require_tensor(f"{prefix}.exp_probs_b.bias", expert_count) if has_bias else None,
        group_count=group_count,
        top_group_count=top_group_count,
        scale=hparams.get_float(keys.EXPERT_WEIGHTS_SCALE, 0.0) or 1.0,
    )


def _add_shared_expert(builder: GraphBuilder, prefix: str, source: str, target: str) -> None:
    """Add to `target` the expert that runs for every token, with a per-token sigmoid gate if the family has one."""
    hparams = builder.hparams
    hidden_size = builder.hidden_size
    if keys.EXPERT_SHARED_FEED_FORWARD_LENGTH not in hparams and keys.EXPERT_SHARED_COUNT in hparams:
        expert_size = hparams.get_int(keys.EXPERT_FEED_FORWARD_LENGTH)
        intermediate_size = expert_size * hparams.get_int(keys.EXPERT_SHARED_COUNT)
    else:
        intermediate_size = hparams.get_int(f"{keys.EXPERT_SHARED_FEED_FORWARD_LENGTH}|{keys.FEED_FORWARD_LENGTH}")
    gate = _require_gate(builder, f"{prefix}.ffn_gate_shexp", intermediate_size, hidden_size)
    up = builder.require_linear(f"{prefix}.ffn_up_shexp", intermediate_size, hidden_size)
    down = builder.require_linear(f"{prefix}.ffn_down_shexp", hidden_size, intermediate_size)
    activated = builder.declare_buffer("activated", intermediate_size)
    builder.add_ops(GatedActivation(source, activated, up, get_activation(builder), gate))
    if not builder.family.feed_forward.gated_shared_expert:
        builder.add_ops(Linear(activated, ((target, down),), accumulate=True))
        return
    output_gate = builder.require_linear(f"{prefix}.ffn_gate_inp_shexp", 1, hidden_size)
    expert_output = builder.declare_buffer("shared_expert_output", hidden_size)
    gate_logit = builder.declare_buffer("shared_expert_logit", 1)
    broadcast_logit = builder.declare_buffer("shared_expert_gate", hidden_size)
    builder.add_ops(
        Linear(activated, ((expert_output, down),)),
        Linear(source, ((gate_logit, output_gate),)),
        StridedSlice(gate_logit, broadcast_logit, start=0, size=1, stride=0),
        Elementwise(broadcast_logit, target, Activation.SIGMOID, factor=expert_output, accumulate=True),
    )
