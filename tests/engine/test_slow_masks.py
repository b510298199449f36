"""A request whose token mask is not ready skips steps, while the other requests continue."""

import threading
import time

import pytest

from puna.errors import InferenceError
from tests.engine.test_scheduler import GREEDY, PatternConstraint, create_prompt, run_requests
from tests.support.fake_runner import FakeRunner, RequestRecorder, create_scheduler, run_fake_step

PATTERN = "????name" * 4


class BlockingConstraint(PatternConstraint):
    """The computation numbered `blocked_index` waits for `release`. Each uses `cpu_seconds` of CPU time."""

    def __init__(self, blocked_index, cpu_seconds=0.0, error=None):
        super().__init__(PATTERN)
        self.release = threading.Event()
        self._remaining_count = blocked_index
        self._cpu_seconds = cpu_seconds
        self._error = error

    def compute_masks(self, draft=()):
        deadline = time.thread_time() + self._cpu_seconds
        while time.thread_time() < deadline:
            pass
        self._remaining_count -= 1
        if self._remaining_count == -1:
            assert self.release.wait(60)
            if self._error:
                raise self._error
        return super().compute_masks(draft)


def create_recorder(constraint, seed=0, **fields):
    return RequestRecorder(create_prompt(20, seed), 99, GREEDY, constraint=constraint, **fields)


def run_until_finished(scheduler, recorder):
    while not recorder.request.is_finished:
        run_fake_step(scheduler)


@pytest.mark.parametrize("max_draft_tokens", [0, 8])
@pytest.mark.parametrize("rollback_granularity", [1, 16])
@pytest.mark.parametrize(("blocked_index", "cpu_seconds"), [(0, 0), (3, 0), (3, 0.015)])
def test_blocked_mask_delays_only_its_request_and_changes_no_output(
    blocked_index, cpu_seconds, rollback_granularity, max_draft_tokens
):
    expected = [create_recorder(PatternConstraint(PATTERN)), create_recorder(PatternConstraint("?" * 90), seed=1)]
    for recorder in expected:
        run_requests(create_scheduler(FakeRunner()), recorder)
    constraint = BlockingConstraint(blocked_index, cpu_seconds)
    slow = create_recorder(constraint, max_draft_tokens=max_draft_tokens)
    other = create_recorder(PatternConstraint("?" * 90), seed=1)
    scheduler = create_scheduler(FakeRunner(rollback_granularity=rollback_granularity))
    scheduler.add_request(slow.request)
    scheduler.add_request(other.request)

    run_until_finished(scheduler, other)
    assert not slow.request.is_finished
    constraint.release.set()
    run_until_finished(scheduler, slow)

    assert [slow.text, other.text] == [recorder.text for recorder in expected]


def test_error_of_a_late_mask_fails_only_its_request():
    constraint = BlockingConstraint(1, error=InferenceError("the grammar failed"))
    slow = create_recorder(constraint)
    other = create_recorder(PatternConstraint(PATTERN), seed=1)
    scheduler = create_scheduler(FakeRunner())
    scheduler.add_request(slow.request)
    scheduler.add_request(other.request)

    run_until_finished(scheduler, other)
    constraint.release.set()
    run_until_finished(scheduler, slow)

    assert other.last_event.reason == "stop"
    assert str(slow.last_event) == "the grammar failed"


def test_request_is_cancelled_while_its_mask_is_pending():
    constraint = BlockingConstraint(0)
    slow = create_recorder(constraint)
    scheduler = create_scheduler(FakeRunner())
    scheduler.add_request(slow.request)
    run_fake_step(scheduler)
    run_fake_step(scheduler)

    slow.request.cancelled = True
    scheduler.remove_cancelled_requests()

    assert not scheduler.has_unfinished_requests()
    constraint.release.set()
