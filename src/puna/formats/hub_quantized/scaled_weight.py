"""A weight stored as `(code - zero point) * scale`, which FP8, compressed-tensors, GPTQ and AWQ all reduce to."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.formats.hub_quantized.ggml_blocks import BLOCK_SIZE, CODE_BITS, pack_blocks
from puna.formats.hub_quantized.pending import PendingTensors
from puna.formats.hub_tensor import HubTensor
from puna.formats.tensor import Tensor
from puna.formats.views import Bytes, ComputedTensor, Floats, make_float_tensor
from puna.quant.types import GgmlType

Indices = NDArray[np.int64]
Values = NDArray[Any]

_F16_MAX = 65504


@dataclass(frozen=True, eq=False)
class ScaledWeight:
    """Scales and zero points are tables of shape (row groups, column groups), or one zero point for all groups."""

    name: str
    shape: tuple[int, ...]  # (outputs, inputs), or a stack of such matrices
    origin: str
    read_codes: Callable[[int, int], Values]  # takes (first_row, row_count)
    read_scales: Callable[[], Floats]
    read_zero_points: Callable[[], Values]
    column_groups: Indices  # the group of each column
    rows_per_group: int = 1
    code_range: tuple[int, int] | None = None  # inclusive; None for float codes

    def to_tensor(self, pending: PendingTensors, scale_type: GgmlType, keep_f32: bool) -> Tensor:
        """Return a view in the smallest GGUF block type that holds the same values, or else in a float type."""
        block_type = self._find_block_type(scale_type)
        if block_type is None:
            return make_float_tensor(self.shape, self.origin, self._read_floats, keep_f32)

        def read_blocks(first_row: int, row_count: int) -> Bytes:
            scales, zero_points = self._read_groups(first_row, row_count, self.column_groups[::BLOCK_SIZE])
            codes = self.read_codes(first_row, row_count).astype(np.int16).reshape(-1, BLOCK_SIZE)
            codes -= zero_points.astype(np.int16).reshape(-1, 1)
            limit = 1 << (CODE_BITS[block_type] - 1)
            if codes.min() < -limit or codes.max() >= limit:
                raise pending.make_corruption_error(f"{self.name} has codes of more bits than config.json declares")
            return pack_blocks(block_type, codes, scales.reshape(-1, 1))

        return ComputedTensor(self.shape, self.origin, read_blocks, block_type)

    def _find_block_type(self, scale_type: GgmlType) -> GgmlType | None:
        # A single row is a gate, which llama.cpp requires in a float type.
        if self.code_range is None or self.shape[-1] % BLOCK_SIZE or self.shape[-2] == 1:
            return None
        block_groups = self.column_groups.reshape(-1, BLOCK_SIZE)
        if (block_groups != block_groups[:, :1]).any() or not self._has_f16_scales(scale_type):
            return None
        # Subtracting the zero point from the codes is exact. The F16 offset of Q4_1 would be rounded.
        zero_points = self.read_zero_points()
        limit = max(int(zero_points.max()) - self.code_range[0], self.code_range[1] - int(zero_points.min()) + 1)
        return next((type for type, bits in CODE_BITS.items() if limit <= 1 << (bits - 1)), None)

    def _has_f16_scales(self, scale_type: GgmlType) -> bool:
        if scale_type is GgmlType.F16:
            return True
        scales = self.read_scales()
        if not (np.abs(scales) <= _F16_MAX).all():
            return False
        # F16 holds each BF16 value from 2 ** -17. Smaller scales, which only unused rows have, change by 2 ** -25.
        return scale_type is GgmlType.BF16 or np.array_equal(scales.astype(np.float16), scales)

    def _read_floats(self, first_row: int, row_count: int) -> Floats:
        scales, zero_points = self._read_groups(first_row, row_count, self.column_groups)
        values = np.subtract(self.read_codes(first_row, row_count), zero_points, dtype=np.float32)
        return np.asarray(values * scales, np.float32)

    def _read_groups(self, first_row: int, row_count: int, column_groups: Indices) -> tuple[Floats, Values]:
        """Return the scales and zero points of the given rows, each of shape (row_count, len(column_groups))."""
        height = self.shape[-2]
        matrix_indices, rows = np.divmod(np.arange(first_row, first_row + row_count), height)
        row_groups = matrix_indices * -(-height // self.rows_per_group) + rows // self.rows_per_group
        scales, zero_points = _read_cached_tables(self)
        return scales[row_groups].take(column_groups, axis=1), zero_points[row_groups].take(column_groups, axis=1)


@lru_cache(maxsize=8)
def _read_cached_tables(weight: ScaledWeight) -> tuple[Floats, Values]:
    """Cached because a weight is read chunk by chunk, and a table may be stored transposed."""
    scales = weight.read_scales()
    return scales, np.broadcast_to(weight.read_zero_points(), scales.shape)


def find_group_size(
    pending: PendingTensors, name: str, length: int, group_count: int, declared_sizes: Collection[int]
) -> int:
    """Return the size that divides `length` into `group_count` groups. Only a declared size may leave a partial one."""
    sizes = [size for size in declared_sizes if size > 0 and -(-length // size) == group_count]
    if sizes:
        return min(sizes)
    if not 0 < group_count <= length or length % group_count:
        raise pending.make_corruption_error(f"{name} has {group_count} scales along an axis of length {length}")
    return length // group_count


def read_column_groups(
    pending: PendingTensors, name: str, group_index: HubTensor, width: int, group_count: int
) -> Indices:
    """Read `g_idx`, which assigns columns to groups in the order of their activations."""
    if group_index.shape == (width,) and group_index.type in (GgmlType.I32, GgmlType.I64):
        groups = group_index.read_floats()[0].astype(np.int64)
        if 0 <= groups.min() <= groups.max() < group_count:
            return np.asarray(groups)
    raise pending.make_corruption_error(f"the g_idx of {name} does not map {width} columns to {group_count} groups")
