"""Random blocks of any quantization format, and the `gguf` package's dequantization of them."""

import gguf
import numpy as np

from puna.quant.types import GgmlType


def dequantize_reference(type, rows):
    if type is GgmlType.Q1_0:  # the gguf package cannot dequantize this type
        blocks = rows.reshape(-1, 18)
        signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little") * np.float32(2) - 1
        return (signs * blocks[:, :2].copy().view(np.float16)).reshape(len(rows), -1)
    if type is GgmlType.Q2_0:  # nor this one; test_gguf_types.py compares with ggml itself
        blocks = rows.reshape(-1, 18)
        codes = (blocks[:, 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3).reshape(len(blocks), -1)
        return ((codes - np.float32(1)) * blocks[:, :2].copy().view(np.float16)).reshape(len(rows), -1)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[type.name]).astype(np.float32)


def make_random_rows(type, row_count, column_count, seed=0):
    """Return rows of random bytes, which cover bit patterns that a quantizer seldom writes.

    Blocks with extreme or non-finite scales are rejected.
    """
    rng = np.random.default_rng(seed)
    block_count = row_count * column_count // type.block_weights
    max_magnitude = 1e4 if type is GgmlType.NVFP4 else 20
    accepted = np.empty((0, type.block_bytes), np.uint8)
    while len(accepted) < block_count:
        blocks = rng.integers(0, 256, (4 * block_count + 256, type.block_bytes), np.uint8)
        with np.errstate(all="ignore"):
            magnitudes = np.abs(dequantize_reference(type, blocks)).max(axis=1)
        accepted = np.concatenate([accepted, blocks[(magnitudes > 0.05) & (magnitudes < max_magnitude)]])
    return accepted[:block_count].reshape(row_count, -1)
