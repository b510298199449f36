"""The attention block: QKV projection, grouped-query attention, sliding windows, shared KV caches and output gates."""

from puna.formats.gguf import keys
from puna.graph.ops import (
    Activation,
    Attention,
    BroadcastGate,
    Elementwise,
    Linear,
    LinearWeight,
    Norm,
    Normalize,
    StridedSlice,
)
from puna.models.builder import GraphBuilder
from puna.models.family import AttentionScale, PositionEncoding
from puna.models.layers.rope import build_rope, compute_alibi_slopes, require_relative_bias
from puna.models.layers.sparse_attention import add_sparse_attention
from puna.models.task import is_causal

type _Projections = tuple[tuple[str, LinearWeight], ...]

_SCALE_EXPONENTS = {AttentionScale.SQRT_HEAD_SIZE: -0.5, AttentionScale.HEAD_SIZE: -1.0, AttentionScale.NONE: 0.0}


def add_attention(builder: GraphBuilder, layer: int, source: str, norm: Norm | None) -> tuple[str, LinearWeight]:
    """Add attention on `norm(source)`. Return its output buffer and the output projection, which the caller applies."""
    hparams = builder.hparams
    attention = builder.family.attention
    prefix = keys.format_layer_name(layer)
    window = _get_sliding_window(builder, layer)
    num_heads = hparams.get_head_count(layer)
    num_kv_heads = hparams.get_kv_head_count(layer)
    head_size = hparams.get_head_size(window is not None)
    cache_owners = [op for op in builder.ops if isinstance(op, Attention) and op.key]
    shares_kv = layer >= hparams.layer_count - hparams.get_int(keys.SHARED_KV_LAYERS, 0, minimum=0)

    query = builder.declare_buffer("query", num_heads * head_size)
    target = builder.declare_buffer("attention_output", num_heads * head_size)
    projected = builder.declare_buffer("gated_query", 2 * num_heads * head_size) if attention.gated else query
    gate_outputs = _require_output_gate(builder, prefix, num_heads, head_size)
    key = value = None
    if shares_kv:
        cache_index = _find_shared_cache(builder, cache_owners, window, num_kv_heads, head_size)
        _add_qkv_projection(builder, prefix, source, norm, [projected], gate_outputs)
        builder.ignore_tensors(*(f"{prefix}.attn_{part}.weight" for part in ("k", "v", "k_norm")))
    else:
        cache_index = builder.count_kv_caches()
        key = builder.declare_buffer("key", num_kv_heads * head_size)
        value = builder.declare_buffer("value", num_kv_heads * head_size)
        has_values = builder.has_weight(f"{prefix}.attn_v") or builder.has_weight(f"{prefix}.attn_qkv")
        if attention.value_norm and window is None and not has_values:
            _add_qkv_projection(builder, prefix, source, norm, [projected, key], gate_outputs)
            builder.add_ops(Elementwise(key, value))
        else:
            _add_qkv_projection(builder, prefix, source, norm, [projected, key, value], gate_outputs)
        if attention.qk_norm_across_heads:
            for buffer, name in ((query, "attn_q_norm"), (key, "attn_k_norm")):
                row_norm = builder.require_norm(f"{prefix}.{name}", builder.buffer_widths[buffer])
                builder.add_ops(Normalize(buffer, buffer, row_norm))
    if attention.gated:
        builder.add_ops(StridedSlice(projected, query, start=0, size=head_size, stride=2 * head_size))

    alibi_slopes = None
    if attention.positions is PositionEncoding.ALIBI:
        alibi_slopes = compute_alibi_slopes(num_heads, hparams.get_positive_float(keys.MAX_ALIBI_BIAS, 8.0))
    op = Attention(
        query,
        key,
        value,
        target,
        cache_index,
        num_heads,
        num_kv_heads,
        head_size,
        scale=_get_attention_scale(builder, head_size),
        rope=build_rope(builder, layer, head_size, window is not None),
        query_norm=_find_qk_norm(builder, f"{prefix}.attn_q_norm", num_heads, head_size),
        key_norm=None if shares_kv else _find_qk_norm(builder, f"{prefix}.attn_k_norm", num_kv_heads, head_size),
        value_norm=Norm(builder.epsilon) if attention.value_norm and not shares_kv else None,
        causal=is_causal(hparams),
        sliding_window=window,
        softcap=hparams.get_float("attn_logit_softcapping", 0.0) or None,
        alibi_slopes=alibi_slopes,
        relative_bias=require_relative_bias(builder, num_heads) if attention.relative_bias else None,
        sinks=builder.require_tensor(f"{prefix}.attn_sinks.weight", num_heads) if attention.sinks else None,
    )
    if attention.sparse:
        add_sparse_attention(builder, layer, source, norm, op)
    else:
        builder.add_ops(op)
    if attention.gated:
        builder.add_ops(StridedSlice(projected, query, start=head_size, size=head_size, stride=2 * head_size))
        builder.add_ops(Elementwise(query, query, Activation.SIGMOID, factor=target))
        target = query
    for gate, _ in gate_outputs:
        assert attention.output_gate
        if builder.buffer_widths[gate] == num_heads:
            builder.add_ops(BroadcastGate(target, gate, target, attention.output_gate))
        else:
            builder.add_ops(Elementwise(gate, gate, attention.output_gate, factor=target))
            target = gate
    return target, builder.require_linear(f"{prefix}.attn_output", builder.hidden_size, num_heads * head_size)


def _require_output_gate(builder: GraphBuilder, prefix: str, num_heads: int, head_size: int) -> _Projections:
    """Return the output gate's buffer and matrix, if the family has a separate gate projection."""
    if builder.family.attention.output_gate is None:
        return ()
    is_per_head = builder.get_shape(f"{prefix}.attn_gate.weight")[0] == num_heads
    width = num_heads if is_per_head else num_heads * head_size
    matrix = builder.require_linear(f"{prefix}.attn_gate", width, builder.hidden_size)
    return ((builder.declare_buffer("attention_gate", width), matrix),)


def _get_sliding_window(builder: GraphBuilder, layer: int) -> int | None:
    hparams = builder.hparams
    window = hparams.get_int(keys.SLIDING_WINDOW, 0, minimum=0)
    if not window:
        return None
    if not is_causal(hparams):
        window = window // 2 + 1  # the hyperparameter spans both directions
    attention = builder.family.attention
    is_sliding = hparams.is_layer_in_pattern(
        keys.SLIDING_WINDOW_PATTERN, attention.sliding_window_pattern, layer, attention.full_attention_first
    )
    return window if is_sliding else None


def _find_shared_cache(
    builder: GraphBuilder, cache_owners: list[Attention], window: int | None, num_kv_heads: int, head_size: int
) -> int:
    """Return the cache index of the latest layer that has the same window and head shape."""
    for owner in reversed(cache_owners):
        if (owner.sliding_window, owner.num_kv_heads, owner.head_size) == (window, num_kv_heads, head_size):
            return owner.cache_index
    raise builder.hparams.make_invalid_value_error(
        keys.SHARED_KV_LAYERS, "small enough that each attention type has an earlier layer with a KV cache"
    )


def _add_qkv_projection(
    builder: GraphBuilder, prefix: str, source: str, norm: Norm | None, targets: list[str], others: _Projections
) -> None:
    """`targets` are the buffers for Q, K and V, or a prefix of those. `others` join the same matmul."""
    sizes = [builder.buffer_widths[target] for target in targets]
    if builder.has_weight(f"{prefix}.attn_qkv"):
        matrices = builder.require_fused_linear(f"{prefix}.attn_qkv", sizes, builder.hidden_size)
    else:
        parts = zip("qkv", sizes, strict=False)
        matrices = [
            builder.require_linear(f"{prefix}.attn_{part}", row_count, builder.hidden_size) for part, row_count in parts
        ]
    builder.add_ops(Linear(source, (*zip(targets, matrices, strict=True), *others), norm))


def _get_attention_scale(builder: GraphBuilder, head_size: int) -> float:
    hparams = builder.hparams
    attention = builder.family.attention
    if scale := hparams.get_float(keys.ATTENTION_SCALE, 0.0):
        return scale
    if attention.hidden_size_scale_layer_count == hparams.layer_count:
        head_size = builder.hidden_size // hparams.get_head_count()
    return float(head_size ** _SCALE_EXPONENTS[attention.scale])


def _find_qk_norm(builder: GraphBuilder, stem: str, num_heads: int, head_size: int) -> Norm | None:
    if builder.family.attention.qk_norm:
        return builder.require_norm(stem, head_size)
    # Only Command R+ and StableLM have a weight per head. In other families, this tensor is rejected as unexpected.
    if builder.family.use_layer_norm and builder.family.attention.causal and builder.has_weight(stem):
        return builder.require_norm(stem, num_heads, head_size)
    return None
