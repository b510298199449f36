"""The rerank routes, in Cohere's and Jina's format."""

from collections.abc import Awaitable
from typing import Annotated, ClassVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from puna.errors import RequestError
from puna.protocol import Json, RerankRequest, Vectors
from puna.server.context import RequestContext
from puna.server.dialects import generate_id
from puna.server.pooling import PoolingBody, compute_in_batches, serialize_truncation, serialize_usage, unpack_rows
from puna.server.schemas import unsupported


class Document(Struct):
    unsupported_fields: ClassVar = unsupported.allow_disabled("image", "content")

    text: str = ""


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: tuple[str | Document, ...] = ()
    top_n: Annotated[int, Meta(ge=0)] = 0
    top_k: Annotated[int, Meta(ge=0)] = 0  # Voyage's name for `top_n`
    return_documents: bool = False


async def rerank_documents(context: RequestContext) -> Json:
    body = context.parse_body(RerankBody)
    texts = tuple(document if isinstance(document, str) else document.text for document in body.documents)
    if not texts:
        raise RequestError("`documents` is required")
    request = RerankRequest(
        query=body.query,
        documents=texts,
        truncate=body.truncate,
        prompt_name=body.prompt_name,
        options=body.options,
        client_id=context.client_id,
    )
    resolved_model = context.resolve_model(body.model)

    def rerank_batch(batch: slice, keep_alive: float | None) -> Awaitable[Vectors]:
        batch_request = replace(request, documents=texts[batch], first_index=batch.start)
        return context.runtime.rerank(resolved_model, batch_request, keep_alive)

    scores = await compute_in_batches(context, body, (len(body.query) + len(text) for text in texts), rerank_batch)
    context.record.add_result(scores)
    ranked = sorted(enumerate(row[0] for row in unpack_rows(scores)), key=lambda result: -result[1])
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, score in ranked[: body.top_n or body.top_k or None]
    ]
    return {
        "id": generate_id("rerank-"),
        "model": body.model,
        "results": results,
        "usage": serialize_usage(scores),
    } | serialize_truncation(scores)
