"""/v1/embeddings."""

import base64
from collections.abc import Iterator

from starlette.responses import Response

from puna.errors import RequestError
from puna.protocol import Json, Vectors
from puna.server.array_response import build_array_response
from puna.server.context import RequestContext
from puna.server.pooling import EmbedBody, compute_embeddings, serialize_truncation, serialize_usage, unpack_rows


class OpenAIEmbedBody(EmbedBody, kw_only=True):
    truncate: bool = False


async def create_embeddings(context: RequestContext) -> Json | Response:
    body = context.parse_body(OpenAIEmbedBody)
    if body.encoding_format.lower() not in ("float", "base64"):
        raise RequestError(f"`encoding_format` is {body.encoding_format!r}. Use `float` or `base64`.")
    if not body.inputs:
        raise RequestError("`input` is required")
    vectors = await compute_embeddings(context, body, body.inputs)
    encoded = _encode_base64_rows(vectors) if body.encoding_format.lower() == "base64" else unpack_rows(vectors)
    data = ({"object": "embedding", "embedding": row, "index": index} for index, row in enumerate(encoded))
    response = {
        "object": "list",
        "data": data,
        "model": body.model,
        "usage": serialize_usage(vectors),
    } | serialize_truncation(vectors)
    return build_array_response(response, "data", vectors.width)


def _encode_base64_rows(vectors: Vectors) -> Iterator[str]:
    row_bytes = 4 * vectors.width
    return (
        base64.b64encode(vectors.data[offset : offset + row_bytes]).decode()
        for offset in range(0, len(vectors.data), row_bytes)
    )
