"""Measures this machine's roofline: its peak memory bandwidth and its peak int8 multiply-accumulate (MAC) rate."""

import time

import numpy as np

from puna.jit import I32, I64, U32, Isa, Pointer, Value, Variable, constant, get_selected_isa, loop
from puna.jit.memory import allocate_array
from puna.jit.pool import ThreadPool, make_phase, task_kernel
from puna.jit.primitives import dot_i8
from puna.jit.records import PackedRecords

_WORK_ITEM_BYTES = 1 << 16
_ITERATIONS = 1 << 12  # of the MAC loop, per work item
_ACCUMULATOR_COUNT = 4


@task_kernel
def _read_memory(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, prefetch_bytes: int
) -> None:
    """Read _WORK_ITEM_BYTES per work item. The checksum keeps LLVM from removing the loads."""
    memory = Pointer.from_address(arguments.cast(I64)[0], I32)
    checksum = Variable(constant(I32.with_lanes(16), 0))
    for offset in loop(first * (_WORK_ITEM_BYTES // 4), end * (_WORK_ITEM_BYTES // 4), 16):
        if prefetch_bytes:
            memory.prefetch(offset + prefetch_bytes // 4, 2)
        checksum.value ^= memory.load(offset, 16)
    scratch.cast(I32)[0] = checksum.value


def _get_operand_count(isa: Isa) -> int:
    """Return the number of weight vectors, and of input vectors, that leaves enough registers for accumulators."""
    return isa.register_count // 4


@task_kernel
def _multiply_bytes(isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer) -> None:
    """Run int8 dot products on operands that stay in registers and the L1 cache."""
    words = scratch.cast(U32)
    count = _get_operand_count(isa)
    codes = [words.load(index * isa.lanes, isa.lanes) for index in range(count)]
    accumulators = [Variable(constant(I32.with_lanes(isa.lanes), 0)) for _ in range(_ACCUMULATOR_COUNT)]
    for iteration in loop((end - first) * _ITERATIONS):
        inputs = [words[(iteration & 15) + index].splat(isa.lanes) for index in range(count)]
        for index, accumulator in enumerate(accumulators):
            accumulator.value += dot_i8(None, codes, inputs[index:] + inputs[:index], words_per_sum=count)
    for index, accumulator in enumerate(accumulators):
        scratch.cast(I32)[index * isa.lanes] = accumulator.value


class RooflineProbe:
    """Each measurement takes tens of milliseconds and is not cached, so it can be interleaved with a benchmark."""

    def __init__(self, thread_count: int, memory_bytes: int) -> None:
        self._pool = ThreadPool(thread_count, 4096)
        self._memory = allocate_array((memory_bytes,), np.uint8, use_huge_pages=True)
        self._memory[:] = 1
        self._arguments = PackedRecords(np.array([self._memory.ctypes.data]), [])

    def measure_bandwidth(self) -> float:
        """Return the bytes read per second, with or without software prefetching, whichever is faster."""
        work_item_count = len(self._memory) // _WORK_ITEM_BYTES
        readers = [
            make_phase(_read_memory.compile(prefetch_bytes=prefetch_bytes), self._arguments, factor=work_item_count)
            for prefetch_bytes in (0, 16384)
        ]
        return work_item_count * _WORK_ITEM_BYTES / min(map(self._time_phase, readers))

    def measure_mac_rate(self) -> float:
        """Return the int8 multiply-accumulates per second, over all threads."""
        isa = get_selected_isa()
        work_item_count = 256 * self._pool.thread_count
        mac_count = work_item_count * _ITERATIONS * _ACCUMULATOR_COUNT * _get_operand_count(isa) * 4 * isa.lanes
        phase = make_phase(_multiply_bytes.compile(), self._arguments, factor=work_item_count)
        return mac_count / self._time_phase(phase)

    def close(self) -> None:
        self._pool.close()

    def _time_phase(self, phase: PackedRecords) -> float:
        start = time.perf_counter()
        self._pool.run(phase)
        return time.perf_counter() - start
