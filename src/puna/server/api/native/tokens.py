"""Token-level routes: /api/tokenize, /api/detokenize, /api/logits and /api/language."""

from base64 import b64encode

from starlette.responses import Response

from puna.errors import RequestError
from puna.protocol import Done, Json
from puna.server.array_response import build_array_response
from puna.server.context import RequestContext
from puna.server.schemas.fields import ModelBody, TokenId

MAX_TEXT_BYTES = 8_000_000
_MEMORY_PER_TOKEN = 24  # in the worker, the pipe and the server. A text has at most about one token for each byte


class TextBody(ModelBody, kw_only=True):
    text: str = ""


class TokensBody(ModelBody, kw_only=True):
    tokens: tuple[TokenId, ...] = ()


async def tokenize(context: RequestContext) -> Json | Response:
    body = context.parse_body(TextBody)
    text_bytes = len(body.text.encode())
    if text_bytes > MAX_TEXT_BYTES:
        raise RequestError(f"`text` has {text_bytes:,} bytes, and the limit is {MAX_TEXT_BYTES:,}. Split the text.")
    await context.memory.reserve_bytes(text_bytes * _MEMORY_PER_TOKEN, "Tokenizing `text`")
    tokens = await context.runtime.tokenize(context.resolve_model(body.model), body.text, body.keep_alive_seconds)
    return build_array_response({"model": body.model, "tokens": tokens}, "tokens")


async def detokenize(context: RequestContext) -> Json:
    body = context.parse_body(TokensBody)
    text = await context.runtime.detokenize(context.resolve_model(body.model), body.tokens, body.keep_alive_seconds)
    return {"model": body.model, "text": text}


async def compute_logits(context: RequestContext) -> Json:
    body = context.parse_body(TokensBody)
    cache_salt = context.derive_cache_salt(body)
    logits_bytes, cached_token_count = await context.runtime.compute_logits(
        context.resolve_model(body.model), body.tokens, body.keep_alive_seconds, cache_salt, context.client_id
    )
    context.record.add_result(Done(reason="stop", prompt_tokens=len(body.tokens), cached_tokens=cached_token_count))
    return {"model": body.model, "logits": b64encode(logits_bytes).decode(), "cached_tokens": cached_token_count}


async def describe_processor(context: RequestContext) -> Response:
    body = context.parse_body(ModelBody)
    description_json = await context.runtime.describe_processor(
        context.resolve_model(body.model), body.keep_alive_seconds
    )
    return Response(description_json, media_type="application/json")
