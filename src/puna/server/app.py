"""The route table and the ASGI application."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from puna.runtime.interface import Runtime
from puna.server import openapi, ui
from puna.server.api.anthropic import messages
from puna.server.api.native import check, fit, markdown, rerank, status, tokens
from puna.server.api.ollama import blobs, create, embed, inference, models, transfers
from puna.server.api.openai import chat, completions, embeddings, responses
from puna.server.api.openai import models as openai_models
from puna.server.context import Services
from puna.server.endpoint import Endpoint, Handler, reject_request
from puna.server.metrics import Metrics
from puna.store import Store

ROUTES: tuple[tuple[str, str, Handler], ...] = (
    ("POST", "/api/chat", inference.chat),
    ("POST", "/api/generate", inference.generate),
    ("POST", "/api/embed", embed.embed_inputs),
    ("POST", "/api/embeddings", embed.embed_prompt),
    ("POST", "/api/rerank", rerank.rerank_documents),
    ("POST", "/v1/chat/completions", chat.create_chat_completion),
    ("POST", "/v1/completions", completions.create_completion),
    ("POST", "/v1/responses", responses.create_response),
    ("POST", "/v1/responses/compact", responses.compact_conversation),
    ("POST", "/v1/responses/input_tokens", responses.count_input_tokens),
    ("POST", "/v1/embeddings", embeddings.create_embeddings),
    ("POST", "/rerank", rerank.rerank_documents),
    ("POST", "/v1/rerank", rerank.rerank_documents),
    ("POST", "/v2/rerank", rerank.rerank_documents),
    ("POST", "/v1/messages", messages.create_message),
    ("POST", "/v1/messages/count_tokens", messages.count_tokens),
    ("GET", "/v1/models", openai_models.list_models),
    ("GET", "/v1/models/{model:path}", openai_models.retrieve_model),
    ("POST", "/api/tokenize", tokens.tokenize),
    ("POST", "/api/detokenize", tokens.detokenize),
    ("POST", "/api/logits", tokens.compute_logits),
    ("POST", "/api/language", tokens.describe_processor),
    ("GET", "/api/tags", models.list_tags),
    ("GET", "/api/status", models.get_cloud_status),
    ("GET", "/api/ps", models.list_running_models),
    ("POST", "/api/show", models.show_model),
    ("POST", "/api/check", check.check_model),
    ("POST", "/api/fit", fit.fit_model),
    ("POST", "/api/markdown", markdown.render_markdown),
    ("POST", "/api/copy", models.copy_stored_model),
    ("DELETE", "/api/delete", models.delete_model),
    ("POST", "/api/create", create.create_model),
    ("HEAD", "/api/blobs/{digest}", blobs.head_blob),
    ("POST", "/api/blobs/{digest}", blobs.upload_blob),
    ("POST", "/api/pull", transfers.pull_model),
    ("POST", "/api/push", transfers.push_model),
    ("GET", "/", status.get_root),
    ("GET", "/api/version", status.get_version),
    ("GET", "/api/stats", status.get_stats),
    ("GET", "/health", status.get_health),
    ("GET", "/metrics", status.get_metrics),
    ("GET", "/openapi.json", openapi.get_description),
)


def build_app(runtime: Runtime, store: Store, metrics: Metrics | None = None) -> Starlette:
    """Return the application, without access control or the request log. The caller must close `runtime`."""
    services = Services(runtime, store, metrics or Metrics(runtime))
    routes = [
        Route(
            path,
            Endpoint(handler, services, openapi.BODY_TYPES.get(path), streams_body=handler is blobs.upload_blob),
            methods=[method],
        )
        for method, path, handler in ROUTES
    ]
    return Starlette(routes=[*routes, *ui.build_routes()], exception_handlers={HTTPException: _handle_routing_error})


async def _handle_routing_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    message = f"{request.method} {path[:200]}: {error.detail.lower()}"
    response = reject_request(path, error.status_code, "unknown_route", message)
    response.headers.update(error.headers or {})
    return response
