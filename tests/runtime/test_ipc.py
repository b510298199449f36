"""Large messages between the server and a worker do not delay small ones."""

import asyncio

from puna.runtime.workers import ipc
from puna.store import resolve_local_model
from tests.runtime.test_hung_workers import run_with_supervisor


def test_small_call_overtakes_a_large_one(tiny_directory):
    resolved_model = resolve_local_model(str(tiny_directory))

    async def check(runtime):
        await runtime.load_model(resolved_model)
        (token,) = await runtime.tokenize(resolved_model, "a")
        (worker,) = runtime._workers
        finished = []

        async def call_unknown_model(text):
            """The worker fails such a call as soon as it has arrived."""
            await asyncio.gather(worker.call(0, ipc.Tokenize(text)), return_exceptions=True)
            finished.append(len(text))

        await asyncio.gather(call_unknown_model("a" * 30_000_000), call_unknown_model("a"))
        assert finished == [1, 30_000_000]

        cancelled_call = asyncio.create_task(runtime.tokenize(resolved_model, "a" * 30_000_000))
        await asyncio.sleep(0)
        cancelled_call.cancel()
        assert await runtime.detokenize(resolved_model, [token] * 1_000_000) == "a" * 1_000_000

    run_with_supervisor(check)


def test_interleaved_fragments_are_reassembled_by_call():
    calls = [ipc.Call(index, 1, ipc.Tokenize(str(index) * 2 * ipc.MAX_FRAGMENT_BYTES)) for index in (1, 2)]
    frames = [
        frame for pair in zip(*(ipc.encode_frames(call.id, call) for call in calls), strict=True) for frame in pair
    ]
    decoder = ipc.MessageDecoder()

    results = [decoder.decode_frame(frame[ipc.LENGTH_PREFIX.size :]) for frame in frames]

    assert [result and result.message for result in results] == [None] * 4 + calls
