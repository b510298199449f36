"""Lowers `Attention` to its phases: the RoPE table, the KV cache write, paged attention, and the split-KV merge."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from puna.backends.common.op_configs import (
    NormConfig,
    compute_axis_frequencies,
    compute_signed_frequencies,
    get_norm_weight_stride,
    get_rotary_dim,
)
from puna.backends.cpu.batch import MAX_KV_SPLITS
from puna.backends.cpu.context import LoweringContext
from puna.backends.cpu.kernels.attention import OnlineSoftmaxState, merge_kv_splits, paged_attention
from puna.backends.cpu.kernels.batch_layout import QUERY_TILE_SIZE
from puna.backends.cpu.kernels.kv_store import AttentionArgs, AttentionConfig, HeadSource, store_kv
from puna.backends.cpu.kernels.rope import RopeArgs, compute_rope_table
from puna.graph.ops import Attention, Norm, RelativeBias, Rope
from puna.jit.pool import make_phase
from puna.jit.records import PackedRecords
from puna.kv_cache.config import KV_BLOCK_SIZE


def count_scratch_floats(op: Attention) -> int:
    """Return the per-thread scratch that `paged_attention` needs: a vector and a softmax state per query of a tile."""
    return QUERY_TILE_SIZE * op.num_heads // op.num_kv_heads * 2 * OnlineSoftmaxState.get_width(op.head_size)


def get_key_spans(context: LoweringContext) -> NDArray[np.int32]:
    """Return the array that holds each token's first and end key for `Attention.uses_key_spans`."""
    return context.workspace.get_array("key spans", context.batch.tokens.capacity, 2).view(np.int32)


def get_rope_positions(context: LoweringContext) -> NDArray[np.int32]:
    """Return the array that holds each token's three positions for `Rope.axes`."""
    return context.workspace.get_array("rope positions", context.batch.tokens.capacity, 3).view(np.int32)


def lower_attention(context: LoweringContext, op: Attention) -> Iterator[PackedRecords]:
    isa = context.isa
    batch = context.batch
    config = AttentionConfig(
        num_heads=op.num_heads,
        num_kv_heads=op.num_kv_heads,
        head_size=op.head_size,
        scale=op.scale,
        rotary_dim=get_rotary_dim(op.rope),
        interleaved=bool(op.rope and op.rope.interleaved),
        norms=tuple(map(NormConfig.from_norm, (op.query_norm, op.key_norm, op.value_norm))),
        causal=op.causal,
        sliding_window=op.sliding_window,
        softcap=op.softcap,
        has_alibi=op.alibi_slopes is not None,
        has_sinks=op.sinks is not None,
        is_quantized=context.cache_config.quantized,
        uses_key_spans=op.uses_key_spans,
        rope_group_count=op.rope.group_count if op.rope else 1,
        max_bias_distance=len(op.relative_bias.buckets) // 2 if op.relative_bias else 0,
    )
    sources = [
        _pack_head_source(context, op.query, op.query_norm, op.head_size),
        _pack_head_source(context, op.key, op.key_norm, op.head_size),
        _pack_head_source(context, op.value, op.value_norm, op.head_size),
    ]
    location = context.cache_config.locations[op.cache_index]
    partial_width = op.num_heads * OnlineSoftmaxState.get_width(op.head_size)
    arguments = AttentionArgs.pack(
        rows=context.rows,
        sources=PackedRecords.concatenate(sources),
        target=context.get_buffer(op.target),
        rope_table=op.rope and get_rope_table(context, op.rope),
        group_index=location.group_index,
        layer_offset=location.offset,
        alibi_slopes=op.alibi_slopes and np.array(op.alibi_slopes, np.float32),
        relative_biases=op.relative_bias and _expand_relative_bias(context, op.relative_bias, op.num_heads),
        sinks=context.weights.get_vector(op.sinks),
        key_spans=get_key_spans(context) if op.uses_key_spans else None,
        tiles=batch.query_tiles,
        tile_count=batch.query_tiles.count_address,
        merge_tiles=batch.merge_tiles,
        partials=context.workspace.get_array("attention partials", MAX_KV_SPLITS, partial_width),
    )
    if op.rope:
        yield from lower_rope_table(context, op.rope)
    if op.key:  # without one, the layer reads the KV cache of an earlier layer
        store_kernel = store_kv.compile(isa, config=config)
        yield make_phase(store_kernel, arguments, context.rows.count_address, op.num_kv_heads, grain=8)
    if op.stores_only:
        return
    attention_kernel = paged_attention.compile(isa, config=config)
    yield make_phase(attention_kernel, arguments, batch.query_tiles.count_address, op.num_kv_heads)
    merge_kernel = merge_kv_splits.compile(isa, config=config)
    yield make_phase(merge_kernel, arguments, batch.merge_tiles.count_address, op.num_heads, grain=32)


def _expand_relative_bias(context: LoweringContext, bias: RelativeBias, num_heads: int) -> NDArray[np.float32]:
    table = context.weights.get_vector(bias.table)
    assert table is not None
    buckets = np.pad(bias.buckets, KV_BLOCK_SIZE, mode="edge")
    return np.ascontiguousarray(table.reshape(-1, num_heads)[buckets].T)


def _pack_head_source(context: LoweringContext, buffer: str | None, norm: Norm | None, head_size: int) -> PackedRecords:
    weight = context.weights.get_vector(norm.weight) if norm else None
    return HeadSource.pack(
        buffer=buffer and context.get_buffer(buffer),
        norm_weight=weight,
        norm_bias=norm and context.weights.get_vector(norm.bias),
        norm_stride=0 if weight is None else get_norm_weight_stride(len(weight), head_size),
    )


def get_rope_table(context: LoweringContext, rope: Rope) -> NDArray[np.float32]:
    return context.workspace.get_array(rope, context.rows.capacity, 2 * get_rotary_dim(rope))


def lower_rope_table(context: LoweringContext, rope: Rope) -> Iterator[PackedRecords]:
    """Yield the phase that fills the table, unless an earlier op of the step has done so."""
    if rope in context.computed_rope_tables:
        return
    context.computed_rope_tables.add(rope)
    arguments = RopeArgs.pack(
        rows=context.rows,
        frequencies=compute_axis_frequencies(rope) if rope.axes else compute_signed_frequencies(rope),
        positions=get_rope_positions(context) if rope.axes else None,
        table=get_rope_table(context, rope),
        attention_factor=rope.attention_factor,
    )
    rotary_dim = get_rotary_dim(rope)
    kernel = compute_rope_table.compile(context.isa, rotary_dim=rotary_dim, has_axes=bool(rope.axes))
    yield context.make_row_phase(kernel, arguments, 8 * rotary_dim)
