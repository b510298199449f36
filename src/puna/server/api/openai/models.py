"""/v1/models. Each entry has both OpenAI's and Anthropic's fields, because both clients use this route."""

from puna.protocol import Json
from puna.server.context import RequestContext
from puna.store import StoredModel
from puna.store.details import format_timestamp


async def list_models(context: RequestContext) -> Json:
    listing = await context.run_in_thread(context.store.list_models)
    return {
        "object": "list",
        "data": [_serialize_model(str(model.name), model) for model in listing.models],
        "has_more": False,
    }


async def retrieve_model(context: RequestContext) -> Json:
    name = context.http_request.path_params["model"]
    return _serialize_model(name, context.store.get_model(name))


def _serialize_model(name: str, model: StoredModel) -> Json:
    openai_fields = {"id": name, "object": "model", "created": int(model.modified), "owned_by": model.name.namespace}
    return openai_fields | {"type": "model", "display_name": name, "created_at": format_timestamp(model.modified)}
