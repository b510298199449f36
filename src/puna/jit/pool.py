"""A thread pool that runs a sequence of parallel-for phases in one native call.

The calling thread starts each phase, and all threads claim chunks of its work items in decreasing sizes
(factoring). A phase waits for claimed items, not for threads, so a descheduled idle thread causes no delay.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from puna import system
from puna.jit.compiler import CompiledKernel, Kernel, kernel
from puna.jit.control import Variable, call, if_then, loop, loop_while
from puna.jit.function import get_builder
from puna.jit.isa import Isa, get_best_isa
from puna.jit.memory import allocate_array
from puna.jit.primitives import emit_spin_hint
from puna.jit.records import IntField, PackedRecords, PointerField, Record
from puna.jit.types import I64, U8
from puna.jit.values import Pointer, Value, constant, maximum, minimum, select

# Indices of the 64-bit words of the shared state. Counters that threads contend for are on separate cache lines.
_UNCLAIMED = 0
_UNFINISHED = 16
_RUNNING = 32
_THREAD_COUNT = 33
_YIELD_FUNCTION = 34
_PHASE = 48
_ITEM_COUNT = 49
_CHUNK_COUNT = 50

_SPINS_BEFORE_YIELD = 512
_SPINS_BEFORE_SLEEP = 4096  # about a millisecond; a worker sleeps only between steps
_THREADS_PER_SPIN_PERIOD = 4  # each waking thread takes the GIL in turn, so a larger pool spins for longer
_ONE = np.ones(1, np.int64)


def task_kernel(body: Callable[..., None]) -> Kernel:
    """Decorate a kernel that a phase can run: `body(isa, arguments, start_item, end_item, thread_scratch)`."""
    return kernel(U8.pointer, I64, I64, U8.pointer)(body)


class Phase(Record):
    task = IntField()
    arguments = PointerField()
    count = PointerField(I64)
    factor = IntField()
    grain = IntField()


def make_phase(
    task: CompiledKernel, arguments: PackedRecords, count: object = _ONE, factor: int = 1, grain: int = 1
) -> PackedRecords:
    """Describe a phase of `count * factor` work items, claimed in chunks of at least `grain`.

    `count` is the address of an I64, which is read when the phase starts.
    """
    return Phase.pack(task=task, arguments=arguments, count=count, factor=factor, grain=grain)


def _load_acquire(word: Pointer) -> Value:
    return Value.emit(I64, f"load atomic i64, {word.ir} acquire, align 8")


def _store_release(word: Pointer, value: Value) -> None:
    get_builder().lines.append(f"store atomic {value.ir}, {word.ir} release, align 8")


def _get_round_chunk_size(remaining_count: Value, grain: Value, thread_count: Value) -> Value:
    """Each round of a phase has `thread_count` equal chunks, which take half of the remaining items."""
    return maximum(grain, remaining_count // (2 * thread_count))


def _count_chunks(item_count: Value, grain: Value, thread_count: Value) -> Value:
    remaining_count = Variable(item_count)
    chunk_count = Variable(constant(I64, 0))
    with loop_while(lambda: remaining_count.value > 0):
        chunk_size = _get_round_chunk_size(remaining_count.value, grain, thread_count)
        chunk_count.value += minimum(thread_count, (remaining_count.value + chunk_size - 1) // chunk_size)
        remaining_count.value -= thread_count * chunk_size
    return chunk_count.value


def _run_work_chunks(state: Pointer, scratch: Pointer) -> None:
    """Claim and run chunks of the current phase until none is unclaimed.

    A claim is one atomic decrement, which never has to be retried: the cost of a contended compare-and-swap loop
    grows with the square of the thread count. A phase cannot end until its claims are reported, so its fields are
    safe to read after a successful claim.
    """

    def claim_chunk() -> Value:
        return Value.emit(I64, f"atomicrmw sub {(state + _UNCLAIMED).ir}, i64 1 acquire")

    unclaimed_count = Variable(claim_chunk())
    with if_then(unclaimed_count.value > 0):
        phase = Phase.from_address(state[_PHASE])
        item_count = state[_ITEM_COUNT]
        thread_count = state[_THREAD_COUNT]
        finished_count = Variable(constant(I64, 0))
        round_start = Variable(constant(I64, 0))
        round_first_chunk = Variable(constant(I64, 0))
        chunk_size = Variable(_get_round_chunk_size(item_count, phase.grain, thread_count))
        with loop_while(lambda: unclaimed_count.value > 0, at_least_once=True):
            chunk_index = state[_CHUNK_COUNT] - unclaimed_count.value
            with loop_while(lambda: chunk_index >= round_first_chunk.value + thread_count):
                round_first_chunk.value += thread_count
                round_start.value += thread_count * chunk_size.value
                chunk_size.value = _get_round_chunk_size(item_count - round_start.value, phase.grain, thread_count)
            start_item = round_start.value + (chunk_index - round_first_chunk.value) * chunk_size.value
            call(phase.task, phase.arguments, start_item, minimum(start_item + chunk_size.value, item_count), scratch)
            finished_count.value += 1
            unclaimed_count.value = claim_chunk()
        get_builder().emit(f"atomicrmw sub {(state + _UNFINISHED).ir}, {finished_count.value.ir} release")


@contextmanager
def _spin_while(state: Pointer, condition: Callable[[], Value], spin_count: Variable[Value]) -> Iterator[None]:
    """Emit a spin loop that yields the core on each iteration once `spin_count` exceeds `_SPINS_BEFORE_YIELD`."""
    with loop_while(condition):
        emit_spin_hint()
        spin_count.value += 1
        with if_then(spin_count.value > _SPINS_BEFORE_YIELD):
            call(state[_YIELD_FUNCTION])
        yield


@kernel(I64.pointer, U8.pointer, I64, U8.pointer)
def _run_main_thread(isa: Isa, state: Pointer, phases: Pointer, count: Value, scratch: Pointer) -> None:
    """Run `count` phases in order. A phase of at most `grain` items runs on this thread alone."""
    for index in loop(count):
        phase = Phase(phases, index)
        item_count = phase.count[0] * phase.factor
        is_parallel = (item_count > phase.grain) & (state[_THREAD_COUNT] > 1)
        with if_then(~is_parallel & (item_count > 0)):
            call(phase.task, phase.arguments, 0, item_count, scratch)
        with if_then(is_parallel):
            state[_PHASE] = phase.words.address
            state[_ITEM_COUNT] = item_count
            chunk_count = _count_chunks(item_count, phase.grain, state[_THREAD_COUNT])
            state[_CHUNK_COUNT] = chunk_count
            state[_UNFINISHED] = chunk_count
            _store_release(state + _UNCLAIMED, chunk_count)
            _run_work_chunks(state, scratch)
            with _spin_while(state, lambda: _load_acquire(state + _UNFINISHED) > 0, Variable(constant(I64, 0))):
                pass
    _store_release(state + _RUNNING, constant(I64, 0))


@kernel(I64.pointer, U8.pointer)
def _run_worker_thread(isa: Isa, state: Pointer, scratch: Pointer) -> None:
    """Run chunks as phases start. Return after `max_spin_count` idle spins, but never during a step."""
    max_spin_count = _SPINS_BEFORE_SLEEP * maximum(state[_THREAD_COUNT] // _THREADS_PER_SPIN_PERIOD, 1)
    spin_count = Variable(constant(I64, 0))
    with _spin_while(state, lambda: spin_count.value < max_spin_count, spin_count):
        with if_then(_load_acquire(state + _UNCLAIMED) > 0):
            _run_work_chunks(state, scratch)
            spin_count.value = constant(I64, 0)
        spin_count.value = select(
            _load_acquire(state + _RUNNING) > 0, minimum(spin_count.value, _SPINS_BEFORE_YIELD), spin_count.value
        )


class ThreadPool:
    """`thread_count` threads, including the caller's, each with `scratch_bytes` of private memory."""

    def __init__(self, thread_count: int, scratch_bytes: int) -> None:
        self.thread_count = thread_count
        self._state = allocate_array((64,), np.int64)
        self._state[_THREAD_COUNT] = thread_count
        self._state[_YIELD_FUNCTION] = system.get_yield_address()
        self._scratch = allocate_array((thread_count, -(-max(scratch_bytes, 1) // 4096) * 4096), np.uint8)
        self._state_words = self._state.data  # faster to index than the array
        self._state_address = self._state.ctypes.data
        self._scratch_address = self._scratch.ctypes.data
        self._main_kernel = _run_main_thread.compile(get_best_isa())
        self._worker_kernel = _run_worker_thread.compile(get_best_isa())
        self._wake_condition = threading.Condition()
        self._sleeping_count = 0
        self._closed = False
        for scratch in self._scratch[1:]:
            threading.Thread(target=self._run_worker, args=(scratch,), name="puna-pool", daemon=True).start()

    def run(self, phases: PackedRecords) -> None:
        """Run `phases` in order and wait for the last. Only one thread may call this at a time."""
        self._state_words[_RUNNING] = 1
        if self._sleeping_count:
            with self._wake_condition:
                self._wake_condition.notify_all()
        phase_count = len(phases.words) // len(Phase.fields)
        self._main_kernel.native(self._state_address, phases.address, phase_count, self._scratch_address)

    def close(self) -> None:
        with self._wake_condition:
            self._closed = True
            self._wake_condition.notify_all()

    def _run_worker(self, scratch: object) -> None:
        while not self._closed:
            with self._wake_condition:
                self._sleeping_count += 1
                self._wake_condition.wait_for(lambda: self._state[_RUNNING] or self._closed)
                self._sleeping_count -= 1
            self._worker_kernel(self._state, scratch)
