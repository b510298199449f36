"""Resolves `previous_response_id` and `item_reference`, and stores each response's conversation."""

from collections.abc import Sequence

import msgspec

from puna.errors import RequestError
from puna.protocol import Json
from puna.server.api.openai.responses_input import InputItem, ResponsesBody
from puna.server.context import RequestContext
from puna.server.schemas.parsing import MAX_BODY_BYTES, BodyTooLargeError


def load_conversation(context: RequestContext, body: ResponsesBody) -> list[InputItem]:
    """Return the items of the previous response, if any, and then those of `body.input`."""
    loaded_bytes = 0

    def load_items(entry_id: str, field_name: str) -> list[InputItem]:
        nonlocal loaded_bytes
        data = context.response_store.get_entry(context.api_key_hash, entry_id)
        if data is None:
            raise RequestError(
                f"`{field_name}` {entry_id[:100]!r} was not found: the server keeps only recent responses, until it "
                "stops, and none with `store: false`. Send the whole conversation in `input`."
            )
        loaded_bytes += len(data)
        if loaded_bytes > MAX_BODY_BYTES:
            raise BodyTooLargeError
        return msgspec.json.decode(data, type=list[InputItem])

    items = load_items(body.previous_response_id, "previous_response_id") if body.previous_response_id else []
    for item in (InputItem(content=body.input),) if isinstance(body.input, str) else body.input:
        items += load_items(item.id, "item_reference") if item.is_reference else [item]
    return items


def save_response(context: RequestContext, history: Sequence[InputItem], response: Json) -> None:
    """Store `history` with the output under the response's id, and each output item under its own id."""
    output = msgspec.convert(response["output"], list[InputItem])
    for item in output:
        context.response_store.add_entry(context.api_key_hash, item.id, msgspec.json.encode([item]))
    context.response_store.add_entry(context.api_key_hash, response["id"], msgspec.json.encode([*history, *output]))
