"""The division of a phase into chunks, for more threads than the machine has cores."""

from contextlib import closing

import numpy as np
import pytest

from puna.jit import I64, loop
from puna.jit.pool import ThreadPool, make_phase, task_kernel
from puna.jit.records import PackedRecords, PointerField, Record


class CounterArgs(Record):
    counters = PointerField(I64)


@task_kernel
def increment_counters(isa, arguments, start, end, scratch):
    counters = CounterArgs(arguments).counters
    for item in loop(start, end):
        counters[item] = counters[item] + 1


@pytest.mark.parametrize("thread_count", [2, 3, 16, 64])
def test_every_item_runs_exactly_once(thread_count):
    cases = [(count, grain) for count in (*range(70), 127, 128, 129, 257, 1000, 4099) for grain in (1, 2, 7, 64)]
    counters = np.zeros((len(cases), 4200), np.int64)
    phases = [
        make_phase(increment_counters.compile(), CounterArgs.pack(counters=row), factor=count, grain=grain)
        for row, (count, grain) in zip(counters, cases, strict=True)
    ]

    with closing(ThreadPool(thread_count, 0)) as pool:
        for _ in range(5):
            pool.run(PackedRecords.concatenate(phases))

    assert np.array_equal(counters, [5 * (np.arange(4200) < count) for count, _ in cases])
