"""Quantization of tensor rows, and conversion between float types."""

import numpy as np
from numpy.typing import NDArray

from puna.jit import (
    F32,
    I32,
    I64,
    U8,
    U16,
    Isa,
    Pointer,
    Value,
    Variable,
    allocate_stack,
    constant,
    kernel,
    loop,
    minimum,
)
from puna.jit.math_ops import to_bf16, to_f16
from puna.quant.block import load_as_f32
from puna.quant.packing import BLOCK_LAYOUTS
from puna.quant.scale_search import VectorArray, fit_block, round_q8_0
from puna.quant.types import GgmlType as T

Rows = NDArray[np.uint8]
_FLOAT_TYPES = (T.F32, T.F16, T.BF16)


def quantize(
    type: T, source: T, rows: Rows, importance: NDArray[np.float32] | None = None, isa: Isa | None = None
) -> Rows:
    """Convert `rows` from type `source` to `type`.

    `importance` is the imatrix weight of each column. Raises `OverflowError` if `type` cannot represent a weight.
    """
    if source not in _FLOAT_TYPES:
        from puna.quant.dequantize import dequantize

        rows = dequantize(source, rows).view(np.uint8)
        source = T.F32
    rows = np.ascontiguousarray(rows)
    width = rows.shape[1] // source.block_bytes
    assert width % type.block_weights == 0
    out = np.empty((len(rows), type.count_bytes(width)), np.uint8)
    block_count = out.size // type.block_bytes
    if type in _FLOAT_TYPES:
        overflow = _convert_floats.compile(isa, type=type, source=source)(rows, out, block_count)
    else:
        column_importance = None if importance is None else np.ascontiguousarray(importance, np.float32).reshape(width)
        compiled = _quantize_blocks.compile(isa, type=type, source=source, has_importance=importance is not None)
        overflow = compiled(rows, column_importance, out, block_count, width // type.block_weights)
    if overflow:
        raise OverflowError
    return out


@kernel(U8.pointer, U8.pointer, I64, returns=I32)
def _convert_floats(isa: Isa, rows: Pointer, out: Pointer, count: Value, *, type: T, source: T) -> Value:
    """Convert rows[count] from `source` to `type` in out[count]. Return 1 if a value overflows F16."""
    overflow = Variable(constant(I32, 0))
    vectorized_count = count - count % isa.lanes
    for start, stop, lanes in ((constant(I64, 0), vectorized_count, isa.lanes), (vectorized_count, count, 1)):
        for i in loop(start, stop, lanes):
            values = load_as_f32(rows, source, i, lanes)
            if type is T.F32:
                out.cast(F32).store(i, values)
            else:
                out.cast(U16).store(i, to_f16(values) if type is T.F16 else to_bf16(values))
            if type is T.F16:
                overflow.value |= (abs(values) >= 65520.0).any().to(I32)
    return overflow.value


@kernel(U8.pointer, U8.pointer, U8.pointer, I64, I64, returns=I32)
def _quantize_blocks(
    isa: Isa,
    rows: Pointer,
    column_importance: Pointer,
    out: Pointer,
    count: Value,
    blocks_per_row: Value,
    *,
    type: T,
    source: T,
    has_importance: bool,
) -> Value:
    """Quantize rows[count, block_weights] to out[count, block_bytes]. Return 1 if a weight is not representable.

    Each iteration fits `isa.lanes` blocks, one per lane. `column_importance` is F32[blocks_per_row * block_weights].
    """
    lanes = isa.lanes
    size = type.block_weights
    layout = BLOCK_LAYOUTS[type]
    values = VectorArray.allocate(size, lanes)
    importance = VectorArray.allocate(size, lanes) if has_importance else None
    overflow = Variable(constant(F32.with_lanes(lanes), 0))  # x * 0.0 is added to it, which is NaN for infinite x
    for first in loop(0, count, lanes):
        # Lanes past `count` repeat the last block.
        blocks = [minimum(first + lane, count - 1) for lane in range(lanes)]
        _transpose_to_lanes(rows, source, [block * size for block in blocks], size, values)
        if importance:
            _transpose_to_lanes(
                column_importance, T.F32, [block % blocks_per_row * size for block in blocks], size, importance
            )
        fitted = round_q8_0(values, size) if type is T.Q8_0 else fit_block(isa, layout.grid, values, importance, size)
        overflow.value += (fitted.block.scale + fitted.block.offset) * 0.0
        for i in loop(0, size, 8):
            squares = [values[i + k] * values[i + k] for k in range(8)]
            overflow.value += sum(squares[1:], squares[0]) * 1e18 * 0.0
        store_blocks(layout.pack(fitted), out + first * type.block_bytes, minimum(count - first, lanes))
    return overflow.value.not_equals(0.0).any().to(I32)


def _transpose_to_lanes(data: Pointer, type: T, starts: list[Value], size: int, out: VectorArray) -> None:
    """Fill `out` so that lane l of out[i] is data[starts[l] + i], for i < `size`."""
    lanes = len(starts)
    interleave_masks = [[half + i // 2 + i % 2 * lanes for i in range(lanes)] for half in (0, lanes // 2)]
    for offset in loop(0, size, lanes):
        tile = [load_as_f32(data, type, start + offset, lanes) for start in starts]
        for _ in range(lanes.bit_length() - 1):
            tile = [
                tile[i].shuffle(order, tile[i + lanes // 2]) for i in range(lanes // 2) for order in interleave_masks
            ]
        for i, vector in enumerate(tile):
            out[offset + i] = vector


def store_blocks(block: list[Value], out: Pointer, count: Value) -> None:
    """Store the bytes `block` of each of the first `count` lanes contiguously at `out`."""
    lanes = block[0].lanes
    word_count = len(block) // 4
    words = allocate_stack(I32, (word_count + 1) * lanes)
    for offset in range(0, len(block), 4):
        words.store(
            offset // 4 * lanes,
            sum((byte << 8 * k for k, byte in enumerate(block[offset + 1 : offset + 4], 1)), block[offset]),
        )
    for lane in loop(count):
        destination = out + lane * len(block)
        lane_words = words + lane
        for word in range(word_count):
            destination.cast(I32)[word] = lane_words[word * lanes]
        if len(block) % 4:
            destination.cast(U16)[2 * word_count] = lane_words[word_count * lanes].to(U16)
