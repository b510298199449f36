"""/openapi.json: an OpenAPI description, generated from the route table and the request types on each request."""

from collections.abc import Iterable
from http import HTTPMethod

import msgspec
from starlette.routing import Route

from puna.protocol import Json
from puna.server.api.anthropic.messages import MessagesBody
from puna.server.api.native.markdown import MarkdownBody
from puna.server.api.native.rerank import RerankBody
from puna.server.api.native.tokens import TextBody, TokensBody
from puna.server.api.ollama import create, embed, inference, models, transfers
from puna.server.api.openai import chat, completions, embeddings, responses_input
from puna.server.context import RequestContext
from puna.server.dialects import OLLAMA, get_dialect
from puna.server.pooling import EmbedBody
from puna.server.schemas.fields import ModelBody, ModelNameBody
from puna.version import __version__

BODY_TYPES: dict[str, type] = {
    "/api/chat": inference.ChatBody,
    "/api/generate": inference.GenerateBody,
    "/api/embed": EmbedBody,
    "/api/embeddings": embed.LegacyEmbedBody,
    "/api/rerank": RerankBody,
    "/v1/chat/completions": chat.ChatBody,
    "/v1/completions": completions.CompletionBody,
    "/v1/responses": responses_input.ResponsesBody,
    "/v1/responses/compact": responses_input.ResponsesBody,
    "/v1/responses/input_tokens": responses_input.ResponsesBody,
    "/v1/embeddings": embeddings.OpenAIEmbedBody,
    "/rerank": RerankBody,
    "/v1/rerank": RerankBody,
    "/v2/rerank": RerankBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": MessagesBody,
    "/api/tokenize": TextBody,
    "/api/detokenize": TokensBody,
    "/api/logits": TokensBody,
    "/api/language": ModelBody,
    "/api/show": models.ShowBody,
    "/api/check": ModelNameBody,
    "/api/fit": ModelNameBody,
    "/api/markdown": MarkdownBody,
    "/api/copy": models.CopyBody,
    "/api/delete": ModelNameBody,
    "/api/create": create.CreateBody,
    "/api/pull": transfers.TransferBody,
    "/api/push": transfers.TransferBody,
}
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


async def get_description(context: RequestContext) -> Json:
    return await context.run_in_thread(build_description, context.http_request.app.routes)


def build_description(routes: Iterable[Route]) -> Json:
    """Return an OpenAPI 3.1 document for `routes`, except those of the web page."""
    schemas, components = msgspec.json.schema_components(
        BODY_TYPES.values(), ref_template="#/components/schemas/{name}"
    )
    body_schemas = dict(zip(BODY_TYPES, schemas, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        if not route.path.startswith("/ui"):
            methods = route.methods or set()
            method = HTTPMethod.GET if HTTPMethod.GET in methods else min(methods)  # Starlette adds HEAD to GET
            operation = _describe_operation(route, method, body_schemas.get(route.path))
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "puna", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _SECURITY_SCHEMES},
        # The empty requirement describes a server that has no API keys.
        "security": [*({name: []} for name in _SECURITY_SCHEMES), {}],
    }


def _describe_operation(route: Route, method: str, body_schema: Json | None) -> Json:
    dialect = get_dialect(route.path)
    error_schema = {"properties": {"error": {"type": "string" if dialect is OLLAMA else "object"}}}
    error_content = {"application/json": {"schema": {"type": "object", "required": ["error"], **error_schema}}}
    success: Json = {"description": "Success."}
    operation: Json = {
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
            for name in route.param_convertors
        ],
        "responses": {"2XX": success, "default": {"description": "An error.", "content": error_content}},
    }
    if body_schema:
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": body_schema}}}
        success["content"] = {"application/json": {}}
        if hasattr(BODY_TYPES[route.path], "stream"):
            success["content"][dialect.stream_content_type] = {}
    elif method == HTTPMethod.POST:
        operation["requestBody"] = {"required": True, "content": {"application/octet-stream": {}}}
    return operation
