"""Progress responses for long-running operations: pull, push, create and blob upload."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable

import msgspec

from puna.protocol import Json, Progress
from puna.server.context import RequestContext
from puna.server.endpoint import HandlerResult
from puna.store import ProgressCallback
from puna.store.writer import REPLACED_PREFIX

ProgressStream = AsyncGenerator[Json]

_SUCCESS = {"status": "success"}


class _ClientDisconnectedError(BaseException):
    """Aborts a thread whose client disconnected. It is not an `Exception`, so that no retry handler catches it."""


async def respond_with_progress(context: RequestContext, lines: ProgressStream, *, stream: bool) -> HandlerResult:
    """Stream `lines` and a final `success` status. Without `stream`, return only that status and any warnings."""
    context.exit_stack.push_async_callback(lines.aclose)
    lines = await context.start_stream(_append_success(lines))
    if stream:
        return lines
    statuses = [line.get("status", "") async for line in lines if not line.get("total")]
    warnings = [status for status in statuses if status.startswith((REPLACED_PREFIX, "warning: "))]
    return _SUCCESS | ({"warnings": [warning.removeprefix("warning: ") for warning in warnings]} if warnings else {})


async def _append_success(lines: ProgressStream) -> ProgressStream:
    async for line in lines:
        if line != _SUCCESS:
            yield line
    yield _SUCCESS


async def stream_from_thread(function: Callable[[ProgressCallback], object]) -> ProgressStream:
    """Run `function` in a thread and yield its progress. Closing the generator aborts it at its next report."""
    loop = asyncio.get_running_loop()
    is_cancelled = threading.Event()
    queue: asyncio.Queue[Progress | Exception | None] = asyncio.Queue()

    def report(item: Progress | Exception | None) -> None:
        if is_cancelled.is_set():
            raise _ClientDisconnectedError
        loop.call_soon_threadsafe(queue.put_nowait, item)

    def run_function() -> None:
        try:
            try:
                function(report)
                report(None)
            except Exception as error:
                report(error)
        except _ClientDisconnectedError:
            pass

    # A few slow transfers would exhaust the loop's default executor, and block the listings that use it.
    threading.Thread(target=run_function, name="puna-transfer", daemon=True).start()
    try:
        while (item := await queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield msgspec.to_builtins(item)
    finally:
        is_cancelled.set()
