"""Times each phase of a step on one thread, and projects the step to many cores: `benchmarks.scaling --phases`.

The projection replays the thread pool's chunking over equal work items. It assumes unlimited memory bandwidth, and
`ATOMIC_SECONDS` for each contended atomic operation. It therefore shows limits in puna, not those of a machine.
"""

import time
from collections import defaultdict
from contextlib import closing
from ctypes import c_int64
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from puna.backends.cpu.runner import CpuRunner
from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.checkpoint import open_checkpoint
from puna.jit import compiler
from puna.jit.pool import Phase, ThreadPool
from puna.runtime.model_spec import ModelSpec
from puna.sampling.params import SamplingParams

THREAD_COUNTS = (16, 64)
ATOMIC_SECONDS = 50e-9
PROMPT_LENGTH = 512
SAMPLING = SamplingParams(temperature=0.8, top_k=40, top_p=0.9)


class PhaseTiming(NamedTuple):
    name: str
    item_count: int
    grain: int
    seconds: float


class TimingPool(ThreadPool):
    """Runs each phase in its own call on one thread, and appends its timing to `timings`."""

    def __init__(self, thread_count, scratch_bytes):
        super().__init__(1, scratch_bytes)
        self.timings = []
        self.run_seconds = 0.0

    def run(self, phases):
        start = time.perf_counter()
        names = {address: symbol.rpartition("_")[0] for symbol, address in compiler._symbol_addresses.items()}
        for words in phases.words.reshape(-1, len(Phase.fields)):
            phase = dict(zip(Phase.fields, words.tolist(), strict=True))
            item_count = c_int64.from_address(phase["count"]).value * phase["factor"]
            seconds = self._time_call(words.ctypes.data, 1) - self._time_call(words.ctypes.data, 0)
            self.timings.append(
                PhaseTiming(names[phase["task"]].strip("_"), item_count, phase["grain"], max(seconds, 0))
            )
        self.run_seconds += time.perf_counter() - start

    def _time_call(self, phase_address, phase_count):
        start = time.perf_counter()
        self._main_kernel.native(self._state_address, phase_address, phase_count, self._scratch_address)
        return time.perf_counter() - start


def project_seconds(timing, thread_count):
    if timing.item_count <= timing.grain:
        return timing.seconds
    remaining_count = timing.item_count
    items_per_thread = 0
    chunk_count = 0
    while remaining_count > 0:
        chunk_size = max(timing.grain, remaining_count // (2 * thread_count))
        items_per_thread += min(chunk_size, remaining_count)
        chunk_count += min(thread_count, -(-remaining_count // chunk_size))
        remaining_count -= chunk_size * thread_count
    compute_seconds = timing.seconds * items_per_thread / timing.item_count
    # Claims overlap with work, except each thread's first. Each thread that worked then reports once.
    barrier_seconds = (thread_count + min(chunk_count, thread_count)) * ATOMIC_SECONDS
    return max(compute_seconds, chunk_count * ATOMIC_SECONDS) + barrier_seconds


def measure_step(runner, batch, repeat_count):
    """Return the median timing of each phase, and of the runner's Python. The sequences keep the last step's tokens."""
    pool = runner._pool
    runs = []
    lengths = [runner.truncate_sequence(scheduled.sequence_id, 1 << 30) for scheduled in batch]
    for _ in range(repeat_count):
        for scheduled, length in zip(batch, lengths, strict=True):
            runner.truncate_sequence(scheduled.sequence_id, length)
            assert runner.allocate_slots(scheduled.sequence_id, len(scheduled.tokens))
        pool.timings = []
        pool.run_seconds = 0.0
        start = time.perf_counter()
        runner.execute_model(batch)
        python_seconds = time.perf_counter() - start - pool.run_seconds
        runs.append([*pool.timings, PhaseTiming("Python in the runner", 1, 1, python_seconds)])
    medians = np.median([[timing.seconds for timing in run] for run in runs], axis=0)
    return [timing._replace(seconds=seconds) for timing, seconds in zip(runs[0], medians, strict=True)]


def print_projection(title, timings):
    groups = defaultdict(list)
    for timing in timings:
        if timing.item_count:
            groups[timing.name, timing.item_count, timing.grain].append(timing)
    total_seconds = sum(timing.seconds for timing in timings)
    serial_seconds = sum(timing.seconds for timing in timings if timing.item_count <= timing.grain)
    speedups = [total_seconds / sum(project_seconds(timing, count) for timing in timings) for count in THREAD_COUNTS]
    print(f"\n{title}: {1e3 * total_seconds:.1f} ms on one thread, {serial_seconds / total_seconds:.2%} serial", end="")
    print(*(f", {speedup:.1f}x on {count}" for speedup, count in zip(speedups, THREAD_COUNTS, strict=True)), sep="")
    print(f"  {'phase':26}{'calls':>6}{'items':>7}{'grain':>6}", *(f"{f'µs on {n}':>10}" for n in (1, *THREAD_COUNTS)))
    for (name, item_count, grain), group in groups.items():
        totals = [sum(timing.seconds for timing in group)]
        totals += [sum(project_seconds(timing, count) for timing in group) for count in THREAD_COUNTS]
        print(f"  {name:26}{len(group):6}{item_count:7}{grain:6}", *(f"{1e6 * total:10.0f}" for total in totals))


def report_projection(model_path):
    spec = ModelSpec(open_checkpoint(model_path))
    # The thread count decides only how attention is split, since TimingPool has one thread.
    options = RunnerOptions(cache_bytes=1 << 40, thread_count=max(THREAD_COUNTS))
    with (
        patch("puna.backends.cpu.runner.ThreadPool", TimingPool),
        patch("puna.backends.cpu.runner.get_thread_count", lambda options: options.thread_count),
        closing(CpuRunner(spec.graph, spec.checkpoint.tensors, options)) as runner,
    ):
        prompt_id = runner.create_sequence()
        prompt = ScheduledSequence(prompt_id, list(range(100, 100 + PROMPT_LENGTH)), 1, SAMPLING)
        print_projection(f"a prompt of {PROMPT_LENGTH}", measure_step(runner, [prompt], 1))
        for stream_count in (1, 16):
            sequence_ids = [runner.fork_sequence(prompt_id, PROMPT_LENGTH)[0] for _ in range(stream_count)]
            batch = [ScheduledSequence(sequence_id, [100 + sequence_id], 1, SAMPLING) for sequence_id in sequence_ids]
            print_projection(f"{stream_count} streams at depth {PROMPT_LENGTH}", measure_step(runner, batch, 5))
