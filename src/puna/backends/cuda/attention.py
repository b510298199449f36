"""Lowers the attention op: RoPE and the KV cache write, paged attention, and the split-KV merge."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from puna.backends.common.op_configs import (
    NormConfig,
    compute_signed_frequencies,
    get_norm_weight_stride,
    get_rotary_dim,
)
from puna.backends.cuda.context import LoweringContext
from puna.backends.cuda.device import KernelLaunch, Pointer, ceil_div, make_launch, next_power_of_two
from puna.backends.cuda.kernels import attention
from puna.graph.ops import Attention, Norm, Rope

_NO_WINDOW = 1 << 30
_MAX_KV_SPLITS = 32
_MIN_QUERY_ROWS = 16  # per tile; the smallest that tensor cores take
_MAX_QUERY_ROWS = 64
_STORE_KV_TILE_SIZE = 2048  # values per program


@dataclass(frozen=True)
class AttentionConfig:
    """The compile-time constants of the attention kernels."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    padded_head_size: int  # a power of two
    heads_per_program: int  # in `store_kv`
    scale: float
    rotary_dim: int
    interleaved: bool
    attention_factor: float
    query_norm: NormConfig | None
    key_norm: NormConfig | None
    value_norm: NormConfig | None
    query_norm_stride: int  # of the norm's weight, per head; 0 if the heads share it
    key_norm_stride: int
    value_norm_stride: int
    causal: bool
    window: int
    softcap: float
    has_alibi: bool
    has_sinks: bool


def _make_attention_config(context: LoweringContext, op: Attention) -> AttentionConfig:
    rope = op.rope
    padded_head_size = max(next_power_of_two(op.head_size), 16)

    def get_weight_stride(norm: Norm | None) -> int:
        return get_norm_weight_stride(context.weights.get_element_count(norm.weight if norm else None), op.head_size)

    return AttentionConfig(
        num_heads=op.num_heads,
        num_kv_heads=op.num_kv_heads,
        head_size=op.head_size,
        padded_head_size=padded_head_size,
        heads_per_program=min(next_power_of_two(op.num_heads), max(_STORE_KV_TILE_SIZE // padded_head_size, 1)),
        scale=op.scale,
        rotary_dim=get_rotary_dim(rope),
        interleaved=bool(rope and rope.interleaved),
        attention_factor=rope.attention_factor if rope else 1.0,
        query_norm=NormConfig.from_norm(op.query_norm),
        key_norm=NormConfig.from_norm(op.key_norm),
        value_norm=NormConfig.from_norm(op.value_norm),
        query_norm_stride=get_weight_stride(op.query_norm),
        key_norm_stride=get_weight_stride(op.key_norm),
        value_norm_stride=get_weight_stride(op.value_norm),
        causal=op.causal,
        window=min(op.sliding_window or _NO_WINDOW, _NO_WINDOW),
        softcap=op.softcap or 0.0,
        has_alibi=op.alibi_slopes is not None,
        has_sinks=op.sinks is not None,
    )


def _upload_rope_frequencies(context: LoweringContext, rope: Rope | None) -> Pointer:
    if rope is None:
        return context.weights.zeros.cast("fp64")
    return context.workspace.get_constant(rope, compute_signed_frequencies(rope), "fp64")


def lower_attention(context: LoweringContext, op: Attention) -> Iterator[KernelLaunch]:
    config = _make_attention_config(context, op)
    rows = context.rows
    bucket = context.bucket
    location = context.cache_config.locations[op.cache_index]
    queries = context.get_scratch("queries", config.num_heads * config.head_size, "fp16")
    target = context.get_buffer(op.target)
    sources = [context.get_buffer(name or op.query) for name in (op.query, op.key, op.value)]
    norms = (
        *context.get_norm_weights(op.query_norm),
        *context.get_norm_weights(op.key_norm),
        *context.get_norm_weights(op.value_norm),
    )
    grid = bucket.max_tokens, ceil_div(config.num_heads, config.heads_per_program), 3 if op.key else 1
    yield make_launch(
        attention.store_kv,
        grid,
        rows.count,
        rows.words,
        *sources,
        queries,
        *norms,
        _upload_rope_frequencies(context, op.rope),
        *location,
        CONFIG=config,
    )

    group = config.num_heads // config.num_kv_heads
    tokens = bucket.query_tile_size
    max_query_rows = _MAX_QUERY_ROWS if tokens > 1 else _MIN_QUERY_ROWS
    heads = max(min(next_power_of_two(group), max_query_rows // tokens), _MIN_QUERY_ROWS // tokens)
    programs = bucket.max_query_tiles, config.num_kv_heads * ceil_div(group, heads)
    kv_split_count = 1
    if bucket.max_tokens <= 64:
        # Flash-decoding: for decode and draft verification, split the keys until every SM has work.
        kv_split_count = min(next_power_of_two(2 * context.sm_count // math.prod(programs)), _MAX_KV_SPLITS)
    partial_count = bucket.max_tokens * config.num_heads * kv_split_count if kv_split_count > 1 else 0
    partials = context.workspace.get_array(
        "attention partials", next_power_of_two(partial_count * (config.head_size + 4))
    )
    slopes = context.workspace.get_constant(op.alibi_slopes, op.alibi_slopes or [0])
    pointers = context.batch.query_tiles.count, context.batch.query_tiles.words, queries, Pointer(0, "fp16"), slopes
    yield make_launch(
        attention.paged_attention,
        (*programs, kv_split_count),
        *pointers,
        context.weights.get_vector(op.sinks),
        target,
        partials,
        *location,
        warps=8 if config.padded_head_size > 128 else 4,
        CONFIG=config,
        TOKENS=tokens,
        HEADS=heads,
        KEYS=64 if config.padded_head_size <= 128 else 32 if config.padded_head_size <= 256 else 16,
        SPLIT_KV=kv_split_count > 1,
    )
    if kv_split_count > 1:
        yield make_launch(
            attention.merge_kv_splits,
            (bucket.max_tokens, config.num_heads),
            rows.count,
            partials,
            target,
            KV_SPLITS=kv_split_count,
            CONFIG=config,
        )
