"""Upper bounds on the weight magnitudes in a quantization block, computed from its scales without dequantizing."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.quant.types import GgmlType as T

Rows = NDArray[np.uint8]


class _ScaleField(NamedTuple):
    """An F16 scale or minimum in a quantization block."""

    offset: int  # in bytes
    max_multiplier: int  # the largest factor that dequantization multiplies it by


_IQ1_MAX_MULTIPLIER = 17
_SCALE_FIELDS = {
    T.Q4_0: [_ScaleField(0, 8)],
    T.Q4_1: [_ScaleField(0, 15), _ScaleField(2, 1)],
    T.Q5_0: [_ScaleField(0, 16)],
    T.Q5_1: [_ScaleField(0, 31), _ScaleField(2, 1)],
    T.Q8_0: [_ScaleField(0, 128)],
    T.Q2_K: [_ScaleField(80, 15 * 3), _ScaleField(82, 15)],
    T.Q3_K: [_ScaleField(108, 32 * 4)],
    T.Q4_K: [_ScaleField(0, 63 * 15), _ScaleField(2, 63)],
    T.Q5_K: [_ScaleField(0, 63 * 31), _ScaleField(2, 63)],
    T.Q6_K: [_ScaleField(208, 128 * 32)],
    T.IQ1_S: [_ScaleField(0, _IQ1_MAX_MULTIPLIER)],
    T.IQ2_XXS: [_ScaleField(0, 167)],
    T.IQ2_XS: [_ScaleField(0, 167)],
    T.IQ2_S: [_ScaleField(0, 167)],
    T.IQ3_XXS: [_ScaleField(0, 481)],
    T.IQ3_S: [_ScaleField(0, 31 * 15)],
    T.IQ4_NL: [_ScaleField(0, 127)],
    T.IQ4_XS: [_ScaleField(0, 32 * 127)],
    T.TQ1_0: [_ScaleField(52, 1)],
    T.TQ2_0: [_ScaleField(64, 2)],
    T.Q1_0: [_ScaleField(0, 1)],
    T.Q2_0: [_ScaleField(0, 2)],
}
_FLOAT_DTYPES: dict[T, type[np.floating]] = {
    T.F16: np.float16,
    T.BF16: np.float32,
    T.F32: np.float32,
    T.F64: np.float64,
}


def has_scales(type: T) -> bool:
    """Return whether `type` has floats to check. In other types, every byte pattern is a valid block."""
    return type in _SCALE_FIELDS or type in _FLOAT_DTYPES or type in (T.IQ1_M, T.MXFP4)


def compute_block_magnitudes(type: T, rows: Rows) -> NDArray[np.float64]:
    """Return a magnitude bound per block, with shape (rows, blocks per row). NaN and infinity propagate."""
    with np.errstate(invalid="ignore"):
        if type in _FLOAT_DTYPES:
            bounds = _decode_magnitudes(type, rows.view(f"u{type.block_bytes}"))
        elif type is T.MXFP4:
            bounds = _compute_mxfp4_bound(rows[:, :: type.block_bytes])
        else:
            scales = _extract_scales(type, rows)
            bounds = np.max([_decode_magnitudes(T.F16, bits) * multiplier for bits, multiplier in scales], axis=0)
    return bounds.reshape(len(rows), -1)


def compute_byte_limits(type: T, limit: float) -> tuple[int, tuple[int, ...]]:
    """Return a bit mask and an upper limit for each byte of a block.

    If no masked byte exceeds its limit, the block's magnitude bound is below `limit`.
    """
    byte_limits = [255] * type.block_bytes
    if type is T.MXFP4:
        byte_limits[0] = 127 + math.floor(math.log2(limit / 6))
        return 0xFF, tuple(byte_limits)
    # The last byte of a little-endian float holds its sign and the high bits of its exponent.
    if type in _FLOAT_DTYPES:
        byte_limits[-1] = _FLOAT_DTYPES[type](limit).tobytes()[-1] - 1
    elif type is T.IQ1_M:
        byte_limits[-1] = (np.float16(limit / _IQ1_MAX_MULTIPLIER).tobytes()[-1] & 0x70) - 1
    for scale_field in _SCALE_FIELDS.get(type, ()):
        byte_limits[scale_field.offset + 1] = np.float16(limit / scale_field.max_multiplier).tobytes()[-1] - 1
    return 0x7F, tuple(byte_limits)


def _extract_scales(type: T, rows: Rows) -> list[tuple[NDArray[np.uint16], int]]:
    """Return, for each scale field, its F16 bits in every block and its maximum multiplier."""
    words = rows.reshape(-1, type.block_bytes).view(np.uint16)
    if type is T.IQ1_M:  # Its scale is spread over the high four bits of the last four words.
        nibbles = words[:, -4:] >> 12
        bits = np.bitwise_or.reduce(nibbles << np.arange(0, 16, 4, dtype=np.uint16), axis=1)
        return [(bits, _IQ1_MAX_MULTIPLIER)]
    return [(words[:, scale_field.offset // 2], scale_field.max_multiplier) for scale_field in _SCALE_FIELDS[type]]


def _decode_magnitudes(type: T, bits: NDArray[np.unsignedinteger]) -> NDArray[np.float64]:
    widened = bits.astype(np.uint32) << 16 if type is T.BF16 else bits
    return np.abs(widened.view(_FLOAT_DTYPES[type]).astype(np.float64))


def _compute_mxfp4_bound(exponents: Rows) -> NDArray[np.float64]:
    return np.where(exponents == 255, np.nan, np.ldexp(6.0, exponents.astype(np.int32) - 127))
