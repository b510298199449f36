"""Writes existing codes and scales as GGUF blocks, without quantizing them again."""

import numpy as np
from numpy.typing import NDArray

from puna.formats.tensor import Tensor
from puna.formats.views import Bytes, ComputedTensor, Floats
from puna.quant.types import GgmlType

BLOCK_SIZE = 32
# The width of each type's signed codes, from the smallest type.
CODE_BITS = {GgmlType.Q4_0: 4, GgmlType.Q5_0: 5, GgmlType.Q8_0: 8}


def pack_blocks(type: GgmlType, codes: NDArray[np.int16], scales: Floats) -> Bytes:
    """Pack signed `codes` of shape (block count, 32) and `scales` of shape (block count, 1) as blocks of `type`."""
    fields = [scales.astype(np.float16).view(np.uint8)]
    if type is GgmlType.Q8_0:
        return np.hstack([*fields, codes.astype(np.uint8)])
    unsigned_codes = (codes + (1 << (CODE_BITS[type] - 1))).astype(np.uint8)
    if type is GgmlType.Q5_0:
        fields.append(np.packbits(unsigned_codes >> 4, axis=1, bitorder="little"))
    fields.append((unsigned_codes[:, :16] & 15) | (unsigned_codes[:, 16:] << 4))
    return np.hstack(fields)


def repack_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Hugging Face packs values 2i and 2i + 1 in a byte. GGUF packs i and i + 16, after the scale of the block.

    `blocks` has a row of 16 bytes for each element of `scales`.
    """
    blocks_per_row = scales.shape[-1]

    def read_rows(first: int, count: int) -> Bytes:
        packed = blocks.read(first * blocks_per_row, count * blocks_per_row)
        low_half = packed[:, :8]
        high_half = packed[:, 8:]
        out = np.empty((len(packed), 17), np.uint8)
        out[:, 0] = scales.read(first, count).ravel()
        out[:, 1::2] = (low_half & 15) | (high_half << 4)
        out[:, 2::2] = (low_half >> 4) | (high_half & 240)
        return out

    return ComputedTensor((*scales.shape[:-1], BLOCK_SIZE * blocks_per_row), blocks.origin, read_rows, GgmlType.MXFP4)
