"""The JIT-compiled first pass of the corruption scan, run on every chunk. It allows false positives only."""

import functools
import math
from collections.abc import Callable

from puna.checkpoint.integrity.magnitudes import Rows, compute_byte_limits
from puna.jit import I32, I64, U8, Isa, Pointer, Value, Variable, constant, kernel, loop, maximum
from puna.quant.types import GgmlType

HAS_LARGE_SCALE = 1
HAS_ZERO_RUN = 2
_PROBE_STRIDE = 1024  # Half of the shortest reported zero run (MIN_ZERO_RUN_BYTES) always covers a whole probe.
_UNROLL = 4


@functools.cache
def compile_prefilter(type: GgmlType, limit: float) -> Callable[[Rows], int]:
    """Return a function from contiguous blocks to flags.

    HAS_LARGE_SCALE is set if a weight may reach `limit`, and HAS_ZERO_RUN if there may be a long run of zero bytes.
    """
    mask, byte_limits = compute_byte_limits(type, limit)
    native = _scan_blocks.compile(mask=mask, byte_limits=byte_limits).native
    return lambda rows: native(rows.ctypes.data, rows.size)


@kernel(U8.pointer, I64, returns=I32)
def _scan_blocks(isa: Isa, data: Pointer, size: Value, *, mask: int, byte_limits: tuple[int, ...]) -> Value:
    """Return the flags for `size` bytes of blocks, each `len(byte_limits)` bytes long.

    Small blocks are reduced with a vector maximum over lcm(block size, vector size) bytes per iteration. In large
    blocks only the scale bytes are loaded. Zero runs are probed with two 32-byte loads per `_PROBE_STRIDE` bytes.
    """
    block_bytes = len(byte_limits)
    lanes = 4 * isa.lanes
    slack = Variable(constant(I32, 0))  # becomes negative if a byte exceeds its limit

    def check_blocks(start: Value, block_count: int) -> None:
        for offset, byte_limit in enumerate(byte_limits * block_count):
            if byte_limit < mask:
                slack.value |= byte_limit - ((data + start)[offset].to(I32) & mask)

    if block_bytes < 64:  # The scales are so dense that loading every byte is faster.
        period = math.lcm(block_bytes, lanes)
        vectorized_size = size - size % period
        pattern = byte_limits * (period // block_bytes)
        maxima = {offset: Variable(constant(U8.with_lanes(lanes), 0)) for offset in range(0, period, lanes)}
        for start in loop(0, vectorized_size, period):
            for offset, running_max in maxima.items():
                running_max.value = maximum(data.load(start + offset, lanes) & mask, running_max.value)
        for offset, running_max in maxima.items():
            slack.value |= -(running_max.value > constant(U8, pattern[offset : offset + lanes])).any().to(I32)
    else:
        vectorized_size = size - size % (_UNROLL * block_bytes)
        for start in loop(0, vectorized_size, _UNROLL * block_bytes):
            check_blocks(start, _UNROLL)
    for start in loop(vectorized_size, size, block_bytes):
        check_blocks(start, 1)

    has_zero_run = Variable(constant(I32, 0))
    for start in loop(0, size - _PROBE_STRIDE // 2 - 32, _PROBE_STRIDE):
        probe = data.load(start, 32) | data.load(start + _PROBE_STRIDE // 2, 32)
        has_zero_run.value |= (~probe.not_equals(0).any()).to(I32)
    return (slack.value < 0).to(I32) * HAS_LARGE_SCALE | has_zero_run.value * HAS_ZERO_RUN
