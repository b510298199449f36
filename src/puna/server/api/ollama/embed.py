"""/api/embed, and its deprecated single-input form /api/embeddings."""

from starlette.responses import Response

from puna.protocol import Json
from puna.server.api.ollama.inference import to_nanoseconds
from puna.server.array_response import build_array_response
from puna.server.context import RequestContext
from puna.server.pooling import EmbedBody, compute_embeddings, serialize_truncation, unpack_rows


class LegacyEmbedBody(EmbedBody, kw_only=True):
    prompt: str = ""


async def embed_inputs(context: RequestContext) -> Json | Response:
    body = context.parse_body(EmbedBody)
    vectors = await compute_embeddings(context, body, body.inputs)
    response = {
        "model": body.model,
        "embeddings": unpack_rows(vectors),
        "total_duration": to_nanoseconds(context.elapsed_seconds),
        "load_duration": to_nanoseconds(vectors.load_duration),
        "prompt_eval_count": vectors.prompt_tokens,
    } | serialize_truncation(vectors)
    return build_array_response(response, "embeddings", vectors.width)


async def embed_prompt(context: RequestContext) -> Json:
    body = context.parse_body(LegacyEmbedBody)
    vectors = await compute_embeddings(context, body, (body.prompt,) if body.prompt else ())
    return {"embedding": next(unpack_rows(vectors), ())} | serialize_truncation(vectors)
