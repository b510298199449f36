"""A JSON response whose largest array is serialized in chunks, so that it takes little memory and blocks nothing."""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import batched, chain

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from puna.protocol import Json, encode_json

_CHUNK_VALUE_COUNT = 32_768


def build_array_response(body: Json, key: str, values_per_item: int = 1) -> Json | Response:
    """`body[key]` is an iterable of items with `values_per_item` numbers each. One chunk is not streamed."""
    chunks = batched(body[key], max(_CHUNK_VALUE_COUNT // values_per_item, 1), strict=False)
    first_chunk = next(chunks, ())
    second_chunk = next(chunks, None)
    if second_chunk is None:
        return body | {key: first_chunk}
    other_fields = {name: value for name, value in body.items() if name != key}
    return _ChunkedJsonResponse(_serialize_chunks(other_fields, key, chain([first_chunk, second_chunk], chunks)))


def _serialize_chunks(other_fields: Json, key: str, chunks: Iterable[tuple[object, ...]]) -> Iterator[bytes]:
    prefix = encode_json(other_fields | {key: []}).removesuffix(b"]}")
    for chunk in chunks:
        yield prefix + encode_json(chunk)[1:-1]
        prefix = b","
    yield b"]}"


class _ChunkedJsonResponse(Response):
    """Unlike Starlette's `StreamingResponse`, it leaves the detection of a disconnect to `Endpoint`."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        super().__init__(media_type="application/json; charset=utf-8")
        del self.headers["content-length"]
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for chunk in self._chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await asyncio.sleep(0)  # `send` yields to other tasks only if the socket's buffer is full
        await send({"type": "http.response.body", "body": b""})
