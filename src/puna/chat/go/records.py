"""Converts messages and tools to the structs that Ollama's templates read. Schemas keep every key, in order."""

from typing import Any

from puna.chat.go.values import JsonList, JsonMap, Record, TypeNames, preserve_key_order
from puna.protocol import Json, Message, ToolCall


def build_message_record(message: Message) -> Record:
    calls = [_build_call_record(index, call) for index, call in enumerate(message.tool_calls)]
    optional = {
        "thinking": message.thinking,
        "tool_calls": calls,
        "tool_name": message.tool_name,
        "tool_call_id": message.tool_call_id,
    }
    data = JsonMap(role=message.role, content=message.content, **{key: item for key, item in optional.items() if item})
    fields = {
        "Role": message.role,
        "Content": message.content,
        "Thinking": message.thinking,
        "Images": [],
        "ToolCalls": calls,
        "ToolName": message.tool_name,
        "ToolCallID": message.tool_call_id,
    }
    return Record("Message", fields, data)


def build_tool_records(tools: tuple[Json, ...]) -> JsonList:
    return JsonList(_build_tool_record(preserve_key_order(tool)) for tool in tools)


def _build_call_record(index: int, call: ToolCall) -> Record:
    arguments = JsonMap(sorted(call.arguments.items()))
    function = Record(
        "ToolCallFunction",
        {"Index": index, "Name": call.name, "Arguments": arguments},
        JsonMap(index=index, name=call.name, arguments=arguments),
    )
    data = JsonMap({"id": call.id} if call.id else {}, function=function)
    return Record("ToolCall", {"ID": call.id, "Function": function}, data)


def _build_tool_record(tool: Json) -> Record:
    definition = _get_typed_field(tool, "function", JsonMap)
    name = _get_typed_field(definition, "name", str)
    description = _get_typed_field(definition, "description", str)
    parameters = _build_schema_record("ToolFunctionParameters", _get_typed_field(definition, "parameters", JsonMap))
    parameters.fields["Type"] = str(next(iter(parameters.fields["Type"]), ""))
    function = Record(
        "ToolFunction",
        {"Name": name, "Description": description, "Parameters": parameters},
        JsonMap({"name": name, **({"description": description} if description else {}), "parameters": parameters}),
    )
    tool_type = _get_typed_field(tool, "type", str) or "function"
    return Record(
        "Tool", {"Type": tool_type, "Items": None, "Function": function}, JsonMap(type=tool_type, function=function)
    )


def _build_schema_record(type_name: str, raw_schema: Any) -> Record:
    schema = raw_schema if isinstance(raw_schema, dict) else {}
    types = [*_get_typed_field(schema, "type", list), _get_typed_field(schema, "type", str)]
    properties = _get_typed_field(schema, "properties", JsonMap)
    fields = {
        "Type": TypeNames(name for name in types if name and isinstance(name, str)),
        "Description": _get_typed_field(schema, "description", str),
        "Enum": _get_typed_field(schema, "enum", list),
        "Items": schema.get("items"),
        "Defs": schema.get("$defs"),
        "Required": _get_typed_field(schema, "required", list),
        "AnyOf": [_build_schema_record("ToolProperty", option) for option in _get_typed_field(schema, "anyOf", list)],
        "Properties": JsonMap(
            {
                name: _build_schema_record("ToolProperty", property_schema)
                for name, property_schema in properties.items()
            }
        ),
    }
    return Record(type_name, fields, raw_schema)


def _get_typed_field(data: Json, key: str, expected_type: type) -> Any:
    """Return `data[key]`, or the zero value of `expected_type` if it is missing or has another type."""
    return data[key] if isinstance(data.get(key), expected_type) else expected_type()
