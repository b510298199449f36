"""Paged attention with an online softmax, and the RoPE and KV cache write before it.

A layer's part of a KV block is F16, shaped (kv_head, key or value, BLOCK_SIZE, head_size).
"""

import triton
import triton.language as tl

from puna.backends.cuda.kernels.primitives import (
    COUNT,
    FIRST_ROW,
    LONG_ROPE,
    MAX_F16,
    POSITION,
    ROW_WORDS,
    START,
    TABLES,
    apply_norm_weights,
    clamp,
    compute_norm_statistics,
    is_padding_row,
    load_sequence,
    ptx,
    tanh,
)
from puna.kv_cache.config import KV_BLOCK_SIZE

BLOCK_SIZE = tl.constexpr(KV_BLOCK_SIZE)
MIN_SCORE = tl.constexpr(-1e30)


@triton.jit
def _apply_norm_and_rope(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    frequencies: tl.tensor,
    position: tl.tensor,
    HEADS: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    NORM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Normalize a tile of one token's heads and apply RoPE. Return F16 values, head and column indices, and a mask."""
    heads = tl.program_id(1) * CONFIG.heads_per_program + tl.arange(0, CONFIG.heads_per_program)[:, None]
    columns = tl.arange(0, CONFIG.padded_head_size)[None, :]
    mask = (heads < HEADS) & (columns < CONFIG.head_size)
    is_rotary = columns < ROTARY_DIM
    source += (tl.program_id(0).to(tl.int64) * HEADS + heads) * CONFIG.head_size
    x = tl.load(source + columns, mask, 0.0)
    if NORM is not None:
        mean, factor = compute_norm_statistics(x, mask, CONFIG.head_size, NORM)
        x = apply_norm_weights(
            (x - mean) * factor,
            weight + heads * WEIGHT_STRIDE + columns,
            bias + heads * WEIGHT_STRIDE + columns,
            mask,
            NORM,
        )
    if ROTARY_DIM:
        partner_columns = tl.where(
            is_rotary, columns ^ 1 if CONFIG.interleaved else (columns + ROTARY_DIM // 2) % ROTARY_DIM, columns
        )
        partner = tl.load(source + partner_columns, mask, 0.0)
        if NORM is not None:
            partner_offsets = heads * WEIGHT_STRIDE + partner_columns
            partner = apply_norm_weights(
                (partner - mean) * factor, weight + partner_offsets, bias + partner_offsets, mask, NORM
            )
        turns = tl.load(frequencies + columns, is_rotary, 0.0) * position.to(tl.float64)
        angles = (turns - tl.floor(turns + 0.5)).to(tl.float32) * 6.283185307179586
        x = tl.where(is_rotary, (x * tl.cos(angles) + partner * tl.sin(angles)) * CONFIG.attention_factor, x)
    return clamp(x, MAX_F16).to(tl.float16), heads, columns, mask


@triton.jit
def store_kv(
    count: tl.tensor,
    rows: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    queries: tl.tensor,
    query_weight: tl.tensor,
    query_bias: tl.tensor,
    key_weight: tl.tensor,
    key_bias: tl.tensor,
    value_weight: tl.tensor,
    value_bias: tl.tensor,
    frequencies: tl.tensor,
    group_index: tl.tensor,
    offset: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Apply norms and RoPE, then write queries to `queries` and keys and values to the KV cache.

    The grid is (tokens, head tiles, query or key or value).
    """
    ptx.launch_dependents()
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    sequence = load_sequence(rows, row)
    position = tl.load(rows + row * ROW_WORDS + POSITION)
    frequencies += tl.load(sequence + LONG_ROPE) * CONFIG.rotary_dim
    block = tl.load(tl.load(sequence + TABLES + group_index).to(tl.pointer_type(tl.int64)) + position // BLOCK_SIZE)
    slot = (block + offset).to(tl.pointer_type(tl.float16)) + position % BLOCK_SIZE * CONFIG.head_size
    ptx.wait_for_previous()
    if tl.program_id(2) == 0:
        x, heads, columns, mask = _apply_norm_and_rope(
            query,
            query_weight,
            query_bias,
            frequencies,
            position,
            CONFIG.num_heads,
            CONFIG.query_norm_stride,
            CONFIG.query_norm,
            CONFIG.rotary_dim,
            CONFIG,
        )
        tl.store(queries + (row * CONFIG.num_heads + heads) * CONFIG.head_size + columns, x, mask)
    elif tl.program_id(2) == 1:
        x, heads, columns, mask = _apply_norm_and_rope(
            key,
            key_weight,
            key_bias,
            frequencies,
            position,
            CONFIG.num_kv_heads,
            CONFIG.key_norm_stride,
            CONFIG.key_norm,
            CONFIG.rotary_dim,
            CONFIG,
        )
        tl.store(slot + heads * (2 * BLOCK_SIZE * CONFIG.head_size) + columns, x, mask)
    else:
        x, heads, columns, mask = _apply_norm_and_rope(
            value,
            value_weight,
            value_bias,
            frequencies,
            position,
            CONFIG.num_kv_heads,
            CONFIG.value_norm_stride,
            CONFIG.value_norm,
            0,
            CONFIG,
        )
        tl.store(slot + (2 * heads + 1) * (BLOCK_SIZE * CONFIG.head_size) + columns, x, mask)


@triton.jit
def paged_attention(
    count: tl.tensor,
    tiles: tl.tensor,
    queries: tl.tensor,
    origin: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    target: tl.tensor,
    partials: tl.tensor,
    group_index: tl.tensor,
    offset: tl.tensor,
    CONFIG: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT_KV: tl.constexpr,
) -> None:
    """Attend a tile of TOKENS tokens x HEADS query heads, which share one KV head, to KEYS keys per iteration.

    The grid is (query tiles, head tiles, KV splits). If SPLIT_KV, each split writes its accumulator, maximum and sum
    to `partials`. `origin` is address zero: a block's address can be declared aligned only as an offset from it.
    """
    ptx.launch_dependents()
    if tl.program_id(0) >= tl.load(count):
        return
    sequence = tl.load(tiles + 2 * tl.program_id(0)).to(tl.pointer_type(tl.int64))
    first = tl.load(tiles + 2 * tl.program_id(0) + 1).to(tl.int32)
    start = tl.load(sequence + START).to(tl.int32)
    length = tl.load(sequence + COUNT).to(tl.int32)
    GROUP: tl.constexpr = CONFIG.num_heads // CONFIG.num_kv_heads
    HEAD_TILES: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    query_rows = tl.arange(0, TOKENS * HEADS)
    columns = tl.arange(0, CONFIG.padded_head_size)[None, :]
    kv_head = tl.program_id(1) // HEAD_TILES
    tokens = first + query_rows // HEADS
    group_heads = tl.program_id(1) % HEAD_TILES * HEADS + query_rows % HEADS
    present = (tokens < length) & (group_heads < GROUP)
    heads = kv_head * GROUP + group_heads
    query_indices = (tl.load(sequence + FIRST_ROW) + tokens) * CONFIG.num_heads + heads
    mask = present[:, None] & (columns < CONFIG.head_size)
    last = start + tl.minimum(first + TOKENS, length)
    low = tl.maximum(start + first + 1 - CONFIG.window, 0)
    high = last if CONFIG.causal else tl.minimum(last - 1 + CONFIG.window, start + length)
    if SPLIT_KV:
        split_size = tl.cdiv(tl.cdiv(high - low, tl.num_programs(2)), KEYS) * KEYS
        low += tl.program_id(2) * split_size
        high = tl.minimum(high, low + split_size)
    table = tl.load(sequence + TABLES + group_index).to(tl.pointer_type(tl.int64))
    row_max = tl.full((TOKENS * HEADS,), MIN_SCORE, tl.float32)
    row_sum = tl.zeros((TOKENS * HEADS,), tl.float32)
    if CONFIG.has_sinks:
        row_max = tl.where(tl.program_id(2) == 0, tl.load(sinks + heads, present, 0.0), row_max)
        row_sum = tl.where(tl.program_id(2) == 0, 1.0, row_sum)
    ptx.wait_for_previous()
    query = tl.load(queries + query_indices[:, None] * CONFIG.head_size + columns, mask, 0.0)
    accumulator = tl.zeros(query.shape, tl.float32)
    for key_start in range(low, high, KEYS):
        key_positions = key_start + tl.arange(0, KEYS)
        positions = tl.minimum(key_positions, high - 1)
        blocks = tl.multiple_of((tl.load(table + positions // BLOCK_SIZE) + offset) // 2, 64)
        keys = (
            origin
            + (blocks + (kv_head * 2 * BLOCK_SIZE + positions % BLOCK_SIZE) * CONFIG.head_size)[:, None]
            + columns
        )
        scores = tl.dot(query, tl.trans(tl.load(keys, columns < CONFIG.head_size, 0.0))) * CONFIG.scale
        distance = key_positions[None, :] - (start + tokens)[:, None]
        if CONFIG.softcap > 0:
            scores = CONFIG.softcap * tanh(scores / CONFIG.softcap)
        if CONFIG.has_alibi:
            scores += tl.load(slopes + heads, present, 0.0)[:, None] * distance.to(tl.float32)
        is_visible = (
            (key_positions < high)[None, :]
            & (distance > -CONFIG.window)
            & (distance < (1 if CONFIG.causal else CONFIG.window))
        )
        scores = tl.where(is_visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale = tl.exp(row_max - new_max)
        probabilities = tl.exp(scores - new_max[:, None])
        values = tl.load(keys + BLOCK_SIZE * CONFIG.head_size, columns < CONFIG.head_size, 0.0)
        accumulator = tl.dot(probabilities.to(tl.float16), values, accumulator * rescale[:, None])
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(probabilities, 1)
    if SPLIT_KV:
        partial = partials + (query_indices * tl.num_programs(2) + tl.program_id(2)) * (CONFIG.head_size + 4)
        tl.store(partial[:, None] + columns, accumulator, mask)
        tl.store(partial + CONFIG.head_size, row_max, present)
        tl.store(partial + CONFIG.head_size + 1, row_sum, present)
    else:
        tl.store(target + query_indices[:, None] * CONFIG.head_size + columns, accumulator / row_sum[:, None], mask)


@triton.jit
def merge_kv_splits(
    count: tl.tensor, partials: tl.tensor, target: tl.tensor, KV_SPLITS: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """Merge the partial softmax results of split-KV attention. One program is one (token, head) pair."""
    if is_padding_row(count):
        return
    query_index = tl.program_id(0) * CONFIG.num_heads + tl.program_id(1)
    columns = tl.arange(0, CONFIG.padded_head_size)
    partial = partials + (query_index * KV_SPLITS + tl.arange(0, KV_SPLITS)) * (CONFIG.head_size + 4)
    split_maxima = tl.load(partial + CONFIG.head_size)
    rescale = tl.exp(split_maxima - tl.max(split_maxima))
    mask = columns < CONFIG.head_size
    accumulator = tl.sum(tl.load(partial[:, None] + columns[None, :], mask[None, :], 0.0) * rescale[:, None], 0)
    row_sum = tl.sum(tl.load(partial + CONFIG.head_size + 1) * rescale)
    tl.store(target + query_index * CONFIG.head_size + columns, accumulator / row_sum, mask)
