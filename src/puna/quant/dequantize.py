"""Dequantization of tensor rows to F32."""

import numpy as np
from numpy.typing import NDArray

from puna.errors import UnsupportedError
from puna.jit import F32, I64, U8, U16, Isa, Pointer, Value, kernel, loop
from puna.quant.block import BlockReader, load_as_f32
from puna.quant.format import QuantFormat
from puna.quant.registry import FORMATS
from puna.quant.types import GgmlType

_NUMPY_DTYPES = {
    GgmlType.F32: "<f4", GgmlType.F64: "<f8",
    GgmlType.I8: "i1", GgmlType.I16: "<i2", GgmlType.I32: "<i4", GgmlType.I64: "<i8",
}  # fmt: skip


@kernel(U8.pointer, I64, I64, F32.pointer)
def dequantize_row(
    isa: Isa, source: Pointer, row: Value, block_count: Value, out: Pointer, *, format: QuantFormat, interleaved: int
) -> None:
    """Write row `row` of `interleaved` interleaved rows (see `BlockReader`) to out[block_count * block_weights]."""
    for index in loop(block_count):
        block = BlockReader(source + index * (format.block_bytes * interleaved), interleaved, 1, row)
        for quad in range(format.block_weights // 4):
            out[index * format.block_weights + 4 * quad] = format.dequantize_quad(block, quad)


@kernel(U16.pointer, I64, F32.pointer)
def _convert_to_f32(isa: Isa, source: Pointer, count: Value, out: Pointer, *, type: GgmlType) -> None:
    """Convert source[count] from F16 or BF16 to out[count]: full vectors, then a scalar remainder."""
    vectorized_count = count - count % isa.lanes
    for start, stop, lanes in ((0, vectorized_count, isa.lanes), (vectorized_count, count, 1)):
        for i in loop(start, stop, lanes):
            out[i] = load_as_f32(source, type, i, lanes)


def dequantize(type: GgmlType, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Convert `rows`, whose last axis holds whole blocks of `type`, to F32. For F32 input, return a view of `rows`."""
    rows = np.ascontiguousarray(rows)
    if type in _NUMPY_DTYPES:
        return rows.view(_NUMPY_DTYPES[type]).astype(np.float32, copy=False)
    if type not in FORMATS:
        raise UnsupportedError(f"Tensors of type {type.name} cannot be read. Use a file with another quantization.")
    out = np.empty((*rows.shape[:-1], rows.shape[-1] // type.block_bytes * type.block_weights), np.float32)
    if type.block_weights == 1:
        _convert_to_f32.compile(type=type)(rows, out.size, out)
    else:
        dequantize_row.compile(format=FORMATS[type], interleaved=1)(rows, 0, out.size // type.block_weights, out)
    return out
