"""The scheduling of a worker's preprocessing threads, and cancellation points in templates."""

import contextvars
import threading
from queue import SimpleQueue

import pytest

from puna.chat.conversation import Conversation
from puna.chat.go.template import GoTemplate
from puna.chat.jinja import JinjaTemplate
from puna.protocol import Message
from puna.runtime.workers import preprocessing
from puna.runtime.workers.preprocessing import (
    FAST_THREAD_COUNT,
    SLOW_THREAD_COUNT,
    PreprocessingPool,
    PreprocessingTask,
)
from puna.tokenizer.cancellation import PreprocessingCancelledError, cancellation_predicate, raise_if_cancelled
from tests.support.server import wait_until

LARGE_INPUT_BYTES = 10_000_000


class BlockedTasks:
    """Tasks that run until `release` is set."""

    def __init__(self):
        self.pool = PreprocessingPool()
        self.release = threading.Event()
        self.running = set()
        self.finished = SimpleQueue()

    def submit_task(self, name, **fields):
        def run_until_released():
            self.running.add(name)
            try:
                while not self.release.wait(0.005):
                    raise_if_cancelled()
            finally:
                self.running.remove(name)
            self.finished.put(name)

        task = PreprocessingTask(function=run_until_released, **fields)
        self.pool.submit_task(task)
        return task

    def finish_tasks(self, count):
        self.release.set()
        return sorted(self.finished.get(timeout=60) for _ in range(count))


@pytest.fixture
def tasks(monkeypatch):
    monkeypatch.setattr(preprocessing, "TIME_SLICE_SECONDS", 0.02)
    tasks = BlockedTasks()
    yield tasks
    tasks.release.set()


@pytest.mark.parametrize("input_bytes", [0, LARGE_INPUT_BYTES])
def test_short_task_overtakes_long_ones_which_all_finish_once(tasks, input_bytes):
    has_run = threading.Event()
    for index in range(20):
        tasks.submit_task(index, input_bytes=input_bytes)
    tasks.pool.submit_task(PreprocessingTask(function=has_run.set))

    assert has_run.wait(60)
    wait_until(lambda: len(tasks.running) == SLOW_THREAD_COUNT)
    assert tasks.finish_tasks(20) == list(range(20))


def test_cancelled_tasks_neither_start_nor_restart(tasks):
    submitted = [tasks.submit_task(index, input_bytes=LARGE_INPUT_BYTES) for index in range(4)]
    wait_until(lambda: tasks.running == {0, 1})
    tasks.pool.cancel_task(submitted[2])
    tasks.pool.cancel_task(submitted[0])

    wait_until(lambda: tasks.running == {1, 3})
    assert tasks.finish_tasks(2) == [1, 3]


def test_clients_take_turns(tasks):
    submitted = [tasks.submit_task(index, input_bytes=LARGE_INPUT_BYTES, client_id="first") for index in range(6)]
    tasks.submit_task(6, input_bytes=LARGE_INPUT_BYTES, client_id="second")
    wait_until(lambda: tasks.running == {0, 1})
    tasks.pool.cancel_task(submitted[0])

    wait_until(lambda: tasks.running == {1, 6})


def test_uninterruptible_tasks_are_not_preempted(tasks):
    for index in range(SLOW_THREAD_COUNT):
        tasks.submit_task(index, input_bytes=LARGE_INPUT_BYTES)
    for index in range(SLOW_THREAD_COUNT, SLOW_THREAD_COUNT + FAST_THREAD_COUNT - 1):
        tasks.submit_task(index, is_interruptible=False)
    preempted_task = tasks.submit_task(99)

    wait_until(lambda: preempted_task.is_preempted and 99 not in tasks.running)
    wait_until(lambda: len(tasks.running) == SLOW_THREAD_COUNT + FAST_THREAD_COUNT - 1)


@pytest.mark.parametrize(
    "create_template",
    [
        pytest.param(lambda: GoTemplate("{{ range .Messages }}{{ .Content }}{{ end }}"), id="go"),
        pytest.param(lambda: JinjaTemplate("{% for m in messages %}{{ m.content }}{% endfor %}", {}), id="jinja"),
    ],
)
def test_rendering_stops_when_cancelled(create_template):
    template = create_template()
    conversation = Conversation((Message("user", "a"), Message("assistant", "b")) * 500)
    context = contextvars.copy_context()
    context.run(cancellation_predicate.set, lambda: True)

    assert template.render(conversation).startswith("abab")
    with pytest.raises(PreprocessingCancelledError):
        context.run(template.render, conversation)
