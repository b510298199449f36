"""Decodes the element types of quantized checkpoints: packed integers, and floats of 8 and 4 bits."""

import numpy as np

from puna.formats.hub_tensor import HubTensor
from puna.formats.views import Bytes, Floats


def _build_float_table(exponent_bits: int, mantissa_bits: int, non_finite_count: int) -> Floats:
    """Return the value of each code of a signed float type. The `non_finite_count` largest magnitudes become NaN."""
    exponents, mantissas = np.divmod(np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    magnitudes = ((exponents > 0) + mantissas / (1 << mantissa_bits)) * np.exp2(np.maximum(exponents, 1) - bias)
    magnitudes[len(magnitudes) - non_finite_count :] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


FP4_VALUES = _build_float_table(2, 1, non_finite_count=0)
FP8_VALUES = {
    "F8_E4M3": _build_float_table(4, 3, non_finite_count=1),
    "F8_E5M2": _build_float_table(5, 2, non_finite_count=4),
}
_E8M0_VALUES = np.append(np.exp2(np.arange(255) - 127), np.nan).astype(np.float32)
# Microscaling (MX) checkpoints declare their E8M0 scales as U8.
_BYTE_VALUES = FP8_VALUES | {"F8_E8M0": _E8M0_VALUES, "U8": _E8M0_VALUES}


def read_values(tensor: HubTensor, first_row: int = 0, row_count: int | None = None) -> Floats:
    """Like `Tensor.read_floats`, but also for the 8-bit float types."""
    if tensor.dtype in _BYTE_VALUES:
        return _BYTE_VALUES[tensor.dtype].take(tensor.read(first_row, row_count))
    return tensor.read_floats(first_row, row_count)


def unpack_bits(rows: Bytes, bits: int) -> Bytes:
    """Split each row, a little-endian bit stream, into codes of `bits` bits. Padding may add codes at the end."""
    if 8 % bits == 0:
        fields = [(rows >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(len(rows), -1)
    groups = np.pad(rows, ((0, 0), (0, -rows.shape[1] % bits))).reshape(-1, bits)  # `bits` bytes hold eight codes
    words = np.pad(groups, ((0, 0), (0, 8 - bits))).view(np.uint64)
    shifts = np.arange(8, dtype=np.uint64) * np.uint64(bits)
    codes = (words >> shifts).astype(np.uint8) & np.uint8((1 << bits) - 1)
    return codes.reshape(len(rows), -1)
