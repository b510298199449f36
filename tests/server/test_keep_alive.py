"""Streams from a runtime that accepts a request and then has no output until the client has seen keep-alives."""

import asyncio
import json

import pytest

from puna.errors import ContextLengthError, OutOfMemoryError
from puna.protocol import Delta, Done
from puna.server import keep_alive
from puna.server.app import build_app
from puna.store import Store

KEEP_ALIVE_MARKERS = {
    "/api/chat": b'"content":""',
    "/v1/chat/completions": b'"content":""',
    "/v1/messages": b"event: ping",
    "/v1/responses": b"event: response.in_progress",
}


class BlockedRuntime:
    def __init__(self, error=None, *, accepts=True):
        self.may_reply = asyncio.Event()
        self._error = error
        self._accepts = accepts

    async def generate(self, resolved_model, request, keep_alive):
        if not self._accepts:
            await asyncio.sleep(0.05)
        elif request.reports_acceptance:
            yield Delta()
        if self._error:
            raise self._error
        await self.may_reply.wait()
        yield Delta("The answer")
        yield Done(reason="stop")


def stream_reply(runtime, store, path):
    """Return the status and body. The runtime is unblocked by the third keep-alive."""
    messages = [{"role": "user", "content": "Hi"}]
    body = {"model": "hello", "stream": True, "max_tokens": 5, "messages": messages, "input": messages}
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    sent = []

    async def send(message):
        sent.append(message)
        if sum(KEEP_ALIVE_MARKERS[path] in message.get("body", b"") for message in sent) == 3:
            runtime.may_reply.set()

    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    asyncio.run(asyncio.wait_for(build_app(runtime, Store(store))(scope, incoming.get, send), 60))
    return sent[0]["status"], b"".join(message.get("body", b"") for message in sent)


@pytest.fixture
def short_intervals(monkeypatch):
    monkeypatch.setattr(keep_alive, "HEADER_DELAY_SECONDS", 0.001)
    monkeypatch.setattr(keep_alive, "KEEP_ALIVE_INTERVAL_SECONDS", 0.001)


@pytest.mark.parametrize("path", KEEP_ALIVE_MARKERS)
def test_headers_and_keep_alives_precede_the_first_token(store, short_intervals, path):
    status, body = stream_reply(BlockedRuntime(), store, path)

    assert (status, b"The answer" in body) == (200, True)


def test_a_slow_rejection_keeps_its_status(store, short_intervals):
    runtime = BlockedRuntime(ContextLengthError("too long", 9, 8), accepts=False)

    assert stream_reply(runtime, store, "/v1/messages")[0] == 400


def test_an_error_right_after_acceptance_keeps_its_status(store):
    assert stream_reply(BlockedRuntime(OutOfMemoryError("no memory")), store, "/v1/messages")[0] == 507
