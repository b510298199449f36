"""Memory reservations of the server, under a fixed amount of free memory."""

import asyncio

import pytest

from puna.errors import BusyError, OutOfMemoryError
from puna.runtime.memory import admission
from puna.runtime.memory.admission import MemoryReservation
from puna.system import MemoryLimit

MEGABYTE = 1_000_000


@pytest.fixture(autouse=True)
def limits(monkeypatch):
    limits = [MemoryLimit(100 * MEGABYTE, "the test's limit", 500 * MEGABYTE)]
    monkeypatch.setattr(admission, "get_process_limits", lambda root_pid: limits)
    return limits


def test_reservation_waits_for_another_to_be_released():
    async def run_scenario():
        with MemoryReservation() as first, MemoryReservation() as second:
            await first.reserve_bytes(60 * MEGABYTE, "The first")
            task = asyncio.create_task(second.reserve_bytes(60 * MEGABYTE, "The second"))
            await asyncio.sleep(0.1)
            assert not task.done()
            first.release()
            await task

    asyncio.run(run_scenario())


def test_reservation_that_cannot_fit_is_rejected_with_sizes():
    with pytest.raises(OutOfMemoryError, match=r"A task needs 200 MB.*100 MB is free under the test's limit of 500 MB"):
        asyncio.run(MemoryReservation().reserve_bytes(200 * MEGABYTE, "A task"))


def test_idle_model_is_evicted_for_the_deficit(limits):
    deficits = []

    async def evict_idle_model(deficit_bytes):
        deficits.append(deficit_bytes)
        limits[0] = limits[0]._replace(free_bytes=300 * MEGABYTE)
        return True

    async def run_scenario():
        with MemoryReservation(evict_idle_model) as reservation:
            await reservation.reserve_bytes(250 * MEGABYTE, "A task")

    asyncio.run(run_scenario())

    assert deficits == [150 * MEGABYTE]


def test_one_of_two_growing_reservations_fails_instead_of_deadlocking():
    async def grow_reservation():
        with MemoryReservation() as reservation:
            await reservation.reserve_bytes(40 * MEGABYTE, "Reading")
            await asyncio.sleep(0)
            await reservation.reserve_bytes(70 * MEGABYTE, "Parsing")

    async def run_scenario():
        return await asyncio.gather(grow_reservation(), grow_reservation(), return_exceptions=True)

    first_result, second_result = asyncio.run(run_scenario())

    assert first_result is None
    assert isinstance(second_result, BusyError)
