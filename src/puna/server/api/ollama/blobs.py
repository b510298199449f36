"""/api/blobs: uploads of the model files that a later /api/create refers to by digest."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator

from starlette.responses import Response

from puna.errors import ModelNotFoundError, RequestError
from puna.server.api.ollama.progress import stream_from_thread
from puna.server.context import RequestContext
from puna.store import ProgressCallback, open_store_writer
from puna.store.manifest import DIGEST_PATTERN
from puna.store.writer import COPY_CHUNK_BYTES, require_disk_space


def parse_digest(text: str) -> str:
    if not re.match(DIGEST_PATTERN, text):
        raise RequestError(f"invalid digest {text[:80]!r}. Write it as sha256: and 64 hex digits.")
    return text.replace("-", ":")


async def head_blob(context: RequestContext) -> Response:
    digest = parse_digest(context.http_request.path_params["digest"])
    if context.store.layout.find_blob(digest) is None:
        raise ModelNotFoundError(f"blob {digest} not found")
    return Response()


async def upload_blob(context: RequestContext) -> Response:
    digest = parse_digest(context.http_request.path_params["digest"])
    if context.store.layout.find_blob(digest):
        return Response()
    loop = asyncio.get_running_loop()
    body = context.http_request.stream()

    def iterate_chunks() -> Iterator[bytes]:
        while chunk := asyncio.run_coroutine_threadsafe(_read_chunk(body), loop).result():
            yield chunk

    def write_blob(_: ProgressCallback) -> None:
        with open_store_writer(context.store, keep_blobs=True) as writer:
            content_length = int(context.http_request.headers.get("content-length", 0))
            require_disk_space(context.store.root, content_length, "the upload")
            writer.add_chunks(iterate_chunks(), digest)

    async for _ in stream_from_thread(write_blob):
        pass
    return Response(status_code=201)


async def _read_chunk(body: AsyncIterator[bytes]) -> bytes:
    """Read at least `COPY_CHUNK_BYTES`, to amortize the thread switch, or the rest of `body`. Empty at EOF."""
    data = bytearray()
    async for chunk in body:
        data += chunk
        if len(data) >= COPY_CHUNK_BYTES:
            break
    return bytes(data)
