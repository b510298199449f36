"""Row-wise kernels: embedding lookup, norms, elementwise ops, slices and pooling. Grid axis 0 is the row."""

import triton
import triton.language as tl

from puna.backends.cuda.kernels.dequantize import dequantize_chunk, load_float_weights
from puna.backends.cuda.kernels.primitives import (
    COUNT,
    FIRST_ROW,
    ROW_WORDS,
    SOURCE,
    activate,
    apply_norm_weights,
    compute_norm_statistics,
    is_padding_row,
    load_sequence,
)
from puna.graph.ops import Pool

MEAN = tl.constexpr(Pool.Method.MEAN.value)
LAST = tl.constexpr(Pool.Method.LAST.value)


@triton.jit
def embed_tokens(
    count: tl.tensor,
    rows: tl.tensor,
    target: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    index_word: tl.tensor,
    last_entry: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    FORMAT: tl.constexpr,
    READ: tl.constexpr,
    DECODE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Look up one row of the embedding table. A program covers TILE values, or TILE blocks of a quantized table."""
    row = tl.program_id(0)
    part = tl.program_id(1) * TILE + tl.arange(0, TILE)
    if is_padding_row(count):
        return
    entry = tl.minimum(tl.load(rows + row * ROW_WORDS + index_word), last_entry)
    target += row.to(tl.int64) * WIDTH
    if READ is None:
        values = load_float_weights(weights + entry * WIDTH + part, part < WIDTH, FORMAT)
        _store_or_add(target + part, values.to(tl.float32) * scale, part < WIDTH, ACCUMULATE)
    else:
        BLOCKS: tl.constexpr = WIDTH // FORMAT.block_weights
        block_offset = (entry // 32 * BLOCKS + tl.minimum(part, BLOCKS - 1)) * FORMAT.block_bytes
        fields = READ(weights, block_offset, entry % 32)
        for chunk in tl.static_range(FORMAT.block_weights // 32):
            columns = part[:, None] * FORMAT.block_weights + 32 * chunk + tl.arange(0, 32)[None, :]
            weights_chunk = dequantize_chunk(DECODE(fields, table, chunk), FORMAT)
            _store_or_add(target + columns, weights_chunk * scale, columns < WIDTH, ACCUMULATE)


@triton.jit
def _store_or_add(target: tl.tensor, values: tl.tensor, mask: tl.tensor, ACCUMULATE: tl.constexpr) -> None:
    if ACCUMULATE:
        values += tl.load(target, mask, 0.0)
    tl.store(target, values, mask)


@triton.jit
def normalize_rows(
    count: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    NORM: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Normalize each group of SIZE values in a row. A program covers GROUPS groups, each padded to TILE."""
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    if is_padding_row(count):
        return
    columns = tl.arange(0, TILE)[None, :]
    offsets = row * WIDTH + groups * SIZE + columns
    mask = (columns < SIZE) & (groups < WIDTH // SIZE)
    x = tl.load(source + offsets, mask, 0.0)
    weight_offsets = groups * WEIGHT_STRIDE + columns
    mean, factor = compute_norm_statistics(x, mask, SIZE, NORM)
    normalized = apply_norm_weights((x - mean) * factor, weight + weight_offsets, bias + weight_offsets, mask, NORM)
    _store_or_add(target + offsets, normalized, mask, ACCUMULATE)


@triton.jit
def apply_elementwise(
    count: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    factor: tl.tensor,
    inner_scale: tl.tensor,
    scale: tl.tensor,
    activation: tl.tensor,
    WIDTH: tl.constexpr,
    FACTOR_WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Compute scale * activation(inner_scale * source) * factor, for TILE columns per program."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    if is_padding_row(count):
        return
    mask = columns < WIDTH
    values = activate(tl.load(source + row * WIDTH + columns, mask, 0.0) * inner_scale, activation) * scale
    if FACTOR_WIDTH:
        values *= tl.load(factor + row * FACTOR_WIDTH + columns, mask, 0.0)
    _store_or_add(target + row * WIDTH + columns, values, mask, ACCUMULATE)


@triton.jit
def copy_strided_slice(
    count: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    SOURCE_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copy runs of SIZE values that are STRIDE apart in `source` to consecutive columns of `target`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    if is_padding_row(count):
        return
    values = tl.load(source + row * SOURCE_WIDTH + columns // SIZE * STRIDE + columns % SIZE, columns < WIDTH)
    tl.store(target + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def gather_outputs(
    count: tl.tensor,
    outputs: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    WIDTH: tl.constexpr,
    METHOD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Pool the rows from each output's source row to the end of its sequence: the first, the last or their mean."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    if is_padding_row(count):
        return
    sequence = load_sequence(outputs, row)
    mask = columns < WIDTH
    end = tl.load(sequence + FIRST_ROW) + tl.load(sequence + COUNT)
    first = end - 1 if METHOD == LAST else tl.load(outputs + row * ROW_WORDS + SOURCE)
    values = tl.load(source + first * WIDTH + columns, mask, 0.0)
    if METHOD == MEAN:
        length = (end - first).to(tl.int32)
        for token in range(1, length):
            values += tl.load(source + (first + token) * WIDTH + columns, mask, 0.0)
        values /= length.to(tl.float32)
    tl.store(target + row * WIDTH + columns, values, mask)
