"""Dequantization. Quantized blocks keep the file's bits, with each field interleaved over a panel of 32 rows."""

import triton
import triton.language as tl

from puna.backends.cuda.kernels.primitives import ptx


@triton.jit
def _interleave(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def dequantize_chunk(chunk: tl.tuple, FORMAT: tl.constexpr) -> tl.tensor:
    """Return (threads, 32) F32 weights from a decoded chunk. `tl.join` keeps each row in its thread's registers."""
    words = _interleave(
        tl.join(chunk[0], chunk[4]),
        tl.join(chunk[1], chunk[5]),
        tl.join(chunk[2], chunk[6]),
        tl.join(chunk[3], chunk[7]),
    )
    scale = tl.join(chunk[8], chunk[10])
    offset = tl.join(chunk[9], chunk[11])
    scale = _interleave(scale, scale, scale, scale)
    offset = _interleave(offset, offset, offset, offset)
    weights: tl.tuple = ()
    for byte in tl.static_range(4):
        # A byte placed in the low mantissa bits of 2**23 is a float without a conversion instruction.
        code = (words >> 8 * byte & 255 | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + FORMAT.zero_point)
        weights = weights + (code * scale + offset,)  # noqa: RUF005
    return tl.reshape(_interleave(weights[0], weights[1], weights[2], weights[3]), (words.shape[0], 32))


@triton.jit
def dequantize_to_f16(
    weights: tl.tensor,
    table: tl.tensor,
    target: tl.tensor,
    height: tl.tensor,
    blocks: tl.tensor,
    FORMAT: tl.constexpr,
    READ: tl.constexpr,
    DECODE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Dequantize a matrix to row-major F16. The grid is (blocks per row, row tiles of ROWS)."""
    ptx.launch_dependents()
    block = tl.program_id(0)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(rows, height - 1).to(tl.int64)
    fields = READ(weights, (row // 32 * blocks + block) * FORMAT.block_bytes, row % 32)
    ptx.wait_for_previous()
    target += ((row * blocks + block) * FORMAT.block_weights)[:, None] + tl.arange(0, 32)[None, :]
    for chunk in tl.static_range(FORMAT.block_weights // 32):
        tl.store(
            target + 32 * chunk,
            dequantize_chunk(DECODE(fields, table, chunk), FORMAT).to(tl.float16),
            (rows < height)[:, None],
        )


@triton.jit
def load_float_weights(pointers: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.is_bf16:
        values = (tl.load(pointers, mask, 0).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(pointers, mask, 0.0)
    return values
