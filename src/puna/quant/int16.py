"""Block-scaled int16, to which the CPU back end converts float weights and their inputs. It is never stored in a GGUF.

A block is scaled by its L2 norm. By the Cauchy-Schwarz inequality, the dot product of two blocks then fits in 32 bits,
while a typical value keeps 12 bits and an outlier 16.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from puna.jit import (
    F32,
    I16,
    I32,
    I64,
    U8,
    Isa,
    Pointer,
    Value,
    concat,
    constant,
    fma,
    kernel,
    loop,
    math_ops,
    maximum,
    select,
)
from puna.jit.function import get_builder
from puna.quant.block import BlockReader, load_as_f32
from puna.quant.format import QuantFormat
from puna.quant.types import GgmlType

BLOCK_SIZES = (256, 128, 64)
SCALE_BYTES = 4
_MAX_CODE = 32767
_MAX_NORM = 46330  # sqrt(2**31), less the 8 that rounding 256 values can add


@dataclass(frozen=True)
class Int16Format(QuantFormat):
    """F32 scale, signed 16-bit codes."""

    block_size: int

    @property
    def block_weights(self) -> int:
        return self.block_size

    @property
    def block_bytes(self) -> int:
        return SCALE_BYTES + 2 * self.block_size

    def dequantize_quad(self, block: BlockReader, index: int) -> Value:
        words = concat([block.load_u32(SCALE_BYTES + 8 * index + offset) for offset in (0, 4)])
        return words.view(I16).to(F32) * block.load_f32(0)


def quantize_block(load_values: Callable[[int, int], Value], block_size: int) -> tuple[Value, Callable[[int], Value]]:
    """Return a block's scale, and a function from an offset to the I16 codes of the 16 values there.

    `load_values(offset, lanes)` returns F32 values of the block. A NaN or an infinity makes the scale non-finite.
    """
    lanes = 2 * get_builder().isa.lanes
    offsets = range(0, block_size, lanes)
    # Compared as integers, NaN is the maximum.
    absmax = constant(I32.with_lanes(lanes), 0)
    for offset in offsets:
        absmax = maximum(absmax, abs(load_values(offset, lanes)).view(I32))
    absmax = absmax.max().view(F32)
    # The squares are taken after dividing by `absmax`, so that they neither overflow nor underflow.
    inverse_absmax = select(absmax > 1e-30, 1.0 / absmax, 0.0)
    squares = constant(F32.with_lanes(lanes), 0)
    for offset in offsets:
        normalized = load_values(offset, lanes) * inverse_absmax
        squares = fma(normalized, normalized, squares)
    relative_scale = maximum(squares.sum().sqrt() * (1 / _MAX_NORM), 1 / _MAX_CODE)
    inverse_scale = inverse_absmax / relative_scale
    return absmax * relative_scale, lambda offset: math_ops.round_to_int(load_values(offset, 16) * inverse_scale).to(
        I16
    )


@kernel(U8.pointer, I64, U8.pointer)
def convert_to_int16(
    isa: Isa, source: Pointer, block_count: Value, target: Pointer, *, source_type: GgmlType, format: Int16Format
) -> None:
    """Convert `block_count` blocks of F32, F16 or BF16 values to `format`."""
    for index in loop(block_count):
        start = source + index * source_type.count_bytes(format.block_size)
        block = target + index * format.block_bytes
        scale, get_codes = quantize_block(partial(load_as_f32, start, source_type), format.block_size)
        block.cast(F32)[0] = scale
        for offset in range(0, format.block_size, 16):
            (block + SCALE_BYTES).cast(I16)[offset] = get_codes(offset)
