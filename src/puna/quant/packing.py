"""For each type that puna can quantize to: its range of values, and how a fitted block is packed into bytes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from puna.jit import F32, I32, Value, constant, loop, select
from puna.jit.math_ops import round_to_int, to_f16
from puna.quant.nonlinear_quants import IQ4_LEVELS
from puna.quant.scale_search import FittedBlock, QuantGrid, VectorArray
from puna.quant.types import GgmlType as T

Bytes = list[Value]  # one byte per I32 lane


class BlockLayout(NamedTuple):
    grid: QuantGrid
    pack: Callable[[FittedBlock], Bytes]


BLOCK_LAYOUTS: dict[T, BlockLayout] = {}


def _register_layout(type: T, grid: QuantGrid) -> Callable[[Callable[[FittedBlock], Bytes]], None]:
    return lambda pack: BLOCK_LAYOUTS.update({type: BlockLayout(grid, pack)})


def _to_integers(array: VectorArray, count: int, zero_point: int = 0) -> list[Value]:
    return [round_to_int(array[i]) + zero_point for i in range(count)]


def _pack_f16(x: Value) -> Bytes:
    bits = to_f16(x).to(I32)
    return [bits & 255, bits >> 8]


def _pack_bits(numbers: Sequence[Value], shift: int, bits: int, run_length: int) -> Bytes:
    """Pack `bits` bits of each number, starting at bit `shift`.

    The fields fill the lowest bits of `run_length` bytes, then the next higher bits, and so on for each run.
    """
    per_byte = 8 // bits
    parts = [number >> shift & (1 << bits) - 1 for number in numbers]
    return [
        sum((parts[first + run_length * k + i] << bits * k for k in range(1, per_byte)), parts[first + i])
        for first in range(0, len(parts), run_length * per_byte)
        for i in range(run_length)
    ]


@_register_layout(T.Q8_0, QuantGrid(32, (-127, 127)))
def _pack_q8_0(fitted: FittedBlock) -> Bytes:
    return _pack_f16(fitted.block.scale) + [code & 255 for code in _to_integers(fitted.codes, 32)]


@_register_layout(T.Q4_0, QuantGrid(32, (-8, 7)))
def _pack_q4_0(fitted: FittedBlock) -> Bytes:
    return _pack_f16(fitted.block.scale) + _pack_bits(_to_integers(fitted.codes, 32, 8), 0, 4, 16)


@_register_layout(T.Q4_1, QuantGrid(32, (0, 15), has_offsets=True))
def _pack_q4_1(fitted: FittedBlock) -> Bytes:
    return (
        _pack_f16(fitted.block.scale)
        + _pack_f16(fitted.block.offset)
        + _pack_bits(_to_integers(fitted.codes, 32), 0, 4, 16)
    )


@_register_layout(T.Q5_0, QuantGrid(32, (-16, 15)))
def _pack_q5_0(fitted: FittedBlock) -> Bytes:
    codes = _to_integers(fitted.codes, 32, 16)
    return _pack_f16(fitted.block.scale) + _pack_bits(codes, 4, 1, 1) + _pack_bits(codes, 0, 4, 16)


@_register_layout(T.Q5_1, QuantGrid(32, (0, 31), has_offsets=True))
def _pack_q5_1(fitted: FittedBlock) -> Bytes:
    codes = _to_integers(fitted.codes, 32)
    return (
        _pack_f16(fitted.block.scale)
        + _pack_f16(fitted.block.offset)
        + _pack_bits(codes, 4, 1, 1)
        + _pack_bits(codes, 0, 4, 16)
    )


@_register_layout(T.Q2_K, QuantGrid(16, (0, 3), has_offsets=True, multiplier_range=(0, 15)))
def _pack_q2_k(fitted: FittedBlock) -> Bytes:
    multipliers = _pack_bits(_to_integers(fitted.scales, 16) + _to_integers(fitted.offsets, 16), 0, 4, 16)
    return (
        multipliers
        + _pack_bits(_to_integers(fitted.codes, 256), 0, 2, 32)
        + _pack_f16(fitted.block.scale)
        + _pack_f16(-fitted.block.offset)
    )


@_register_layout(T.Q3_K, QuantGrid(16, (-4, 3), multiplier_range=(-32, 31)))
def _pack_q3_k(fitted: FittedBlock) -> Bytes:
    codes = _to_integers(fitted.codes, 256, 4)
    scales = _to_integers(fitted.scales, 16, 32)
    multipliers = _pack_bits(scales, 0, 4, 8) + _pack_bits(scales, 4, 2, 4)
    return _pack_bits(codes, 2, 1, 32) + _pack_bits(codes, 0, 2, 32) + multipliers + _pack_f16(fitted.block.scale)


@_register_layout(T.Q4_K, QuantGrid(32, (0, 15), has_offsets=True, multiplier_range=(0, 63)))
def _pack_q4_k(fitted: FittedBlock) -> Bytes:
    return _pack_k4_scales(fitted) + _pack_bits(_to_integers(fitted.codes, 256), 0, 4, 32)


@_register_layout(T.Q5_K, QuantGrid(32, (0, 31), has_offsets=True, multiplier_range=(0, 63)))
def _pack_q5_k(fitted: FittedBlock) -> Bytes:
    codes = _to_integers(fitted.codes, 256)
    return _pack_k4_scales(fitted) + _pack_bits(codes, 4, 1, 32) + _pack_bits(codes, 0, 4, 32)


@_register_layout(T.Q6_K, QuantGrid(16, (-32, 31), multiplier_range=(-128, 127)))
def _pack_q6_k(fitted: FittedBlock) -> Bytes:
    codes = _to_integers(fitted.codes, 256, 32)
    scales = [scale & 255 for scale in _to_integers(fitted.scales, 16)]
    return _pack_bits(codes, 0, 4, 64) + _pack_bits(codes, 4, 2, 32) + scales + _pack_f16(fitted.block.scale)


@_register_layout(T.IQ4_NL, QuantGrid(32, (-127, 113), levels=IQ4_LEVELS))
def _pack_iq4_nl(fitted: FittedBlock) -> Bytes:
    return _pack_f16(fitted.block.scale) + _pack_iq4_codes(fitted.codes, 32)


@_register_layout(T.IQ4_XS, QuantGrid(32, (-127, 113), multiplier_range=(-32, 31), levels=IQ4_LEVELS))
def _pack_iq4_xs(fitted: FittedBlock) -> Bytes:
    scales = _to_integers(fitted.scales, 8, 32)
    multipliers = _pack_bits(scales, 4, 2, 1) + _pack_bits(scales, 0, 4, 1)
    return _pack_f16(fitted.block.scale) + multipliers + _pack_iq4_codes(fitted.codes, 256)


def _pack_iq4_codes(codes: VectorArray, count: int) -> Bytes:
    """Replace each of `codes`, in place, by its index in `IQ4_LEVELS`, and pack the indices."""
    for i in loop(count):
        index = constant(F32.with_lanes(codes.lanes), 0)
        for level_index, level in enumerate(IQ4_LEVELS[1:], 1):
            index = select(codes[i] >= float(level), float(level_index), index)
        codes[i] = index
    return _pack_bits(_to_integers(codes, count), 0, 4, 16)


def _pack_k4_scales(fitted: FittedBlock) -> Bytes:
    """Pack the first 16 bytes of a Q4_K or Q5_K block: the inverse of `Q4_K._unpack_6bit`, after two F16 scales."""
    scales = _to_integers(fitted.scales, 8)
    offsets = _to_integers(fitted.offsets, 8)
    leading_bytes = [values[i] | values[i + 4] >> 4 << 6 for values in (scales, offsets) for i in range(4)]
    return (
        _pack_f16(fitted.block.scale)
        + _pack_f16(-fitted.block.offset)
        + leading_bytes
        + _pack_bits(scales[4:] + offsets[4:], 0, 4, 4)
    )
