"""Accepts messages and tools in the forms that OpenAI's clients and transformers use."""

import json
from collections.abc import Mapping

from puna.errors import RequestError
from puna.protocol import Json


def convert_message(message: object, field_path: str) -> object:
    """Return `message` with the keys of `Message`. Any other value is left for the caller to validate."""
    if not isinstance(message, Mapping):
        return message
    fields = {key: value for key, value in message.items() if value is not None}
    if fields.get("role") == "developer":
        fields["role"] = "system"
    if fields.get("role") == "tool" and "name" in fields:
        fields.setdefault("tool_name", fields.pop("name"))
    if isinstance(fields.get("tool_calls"), list | tuple):
        calls = enumerate(fields["tool_calls"])
        fields["tool_calls"] = [_convert_call(call, f"{field_path}.tool_calls[{index}]") for index, call in calls]
    return fields


def convert_tool(tool: object, field_path: str) -> Json:
    """Return `tool` in the format of chat completions. A bare function definition is wrapped."""
    fields = dict(tool) if isinstance(tool, Mapping) else {}
    function = fields.get("function")
    if isinstance(function, Mapping) and isinstance(function.get("name"), str):
        return {"type": "function"} | fields
    fields.pop("type", None)
    if isinstance(fields.get("name"), str) and fields.keys() <= {"name", "description", "parameters", "strict"}:
        return {"type": "function", "function": fields}
    raise RequestError(f'`{field_path}` is not a function tool. Give {{"name": ..., "parameters": JSON_SCHEMA}}.')


def _convert_call(call: object, field_path: str) -> object:
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        return call
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"`{field_path}.function.arguments` is not valid JSON: {error}.") from None
    return {"name": call["function"].get("name"), "arguments": arguments, "id": call.get("id") or ""}
