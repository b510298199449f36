"""Parses tool calls in any `ToolCallFormat`, tolerating the variations in whitespace and key order that models emit."""

import json
import math
import re
import secrets
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from puna.chat.formats import TOOL_NAME, PythonArguments, QuotedArguments, TaggedArguments, ToolCallFormat
from puna.chat.python_literals import convert_python_to_json, read_python_literal
from puna.chat.scanner import MismatchError, ParseCoroutine, Scanner
from puna.protocol import ExactFloat, Json, ToolCall

MAX_JSON_DEPTH = 100
_NAME_CHARACTERS = re.compile(r'[^\s<>\[\]{}"]+')
_UNQUOTED_TEXT = re.compile(r"[^,:{}\[\]]+")
_ESCAPE = re.compile(r"\\.")
_CDATA_SECTION = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)
_ID_ALPHABET = "abcdefghijklmnopqrstuvwxyz0123456789"

ToolSchemas = Mapping[str, Json]  # each tool's parameter schema, by name


def get_tool_schemas(tools: Sequence[Json]) -> ToolSchemas:
    schemas: dict[str, Json] = {}
    for tool in tools:
        function = tool.get("function")
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            parameters = function.get("parameters")
            schemas[function["name"]] = parameters if isinstance(parameters, dict) else {}
    return schemas


def build_tool_call(name: Any, arguments: Any, tool_schemas: ToolSchemas) -> ToolCall:
    if isinstance(arguments, str):
        arguments = decode_json(arguments)
    if not isinstance(name, str) or name not in tool_schemas or not isinstance(arguments, dict):
        raise MismatchError
    return ToolCall(name, arguments, "call_" + "".join(secrets.choice(_ID_ALPHABET) for _ in range(8)))


def decode_json(text: str) -> Any:
    """Decode JSON, allowing raw newlines in strings. Raise `MismatchError` for a value that cannot be re-encoded."""

    def parse_finite_float(number: str) -> float:
        value = float(number)
        if not math.isfinite(value):
            raise MismatchError
        return value if repr(value) == number else ExactFloat(number)

    try:
        value = json.loads(text, strict=False, parse_float=parse_finite_float, parse_constant=parse_finite_float)
        json.dumps(value, ensure_ascii=False).encode()  # fails on an unpaired surrogate
    except (ValueError, RecursionError) as error:
        raise MismatchError from error
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = list(chain.from_iterable(members))
        if not level:
            return value
    raise MismatchError


def parse_tool_calls(
    scanner: Scanner, call_format: ToolCallFormat, tool_schemas: ToolSchemas
) -> ParseCoroutine[list[ToolCall]]:
    """Parse one call, or several if the model wrote them inside a single pair of tags."""
    opening_tag, brace, _ = call_format.before_name.partition("{")
    yield from scanner.expect(opening_tag)
    if not brace:
        return [(yield from _parse_named_call(scanner, call_format, tool_schemas))]
    closing_tag = call_format.after_arguments.rpartition("}")[2].strip()
    calls = []
    while True:
        yield from scanner.skip(" \t\r\n[" if closing_tag else None)
        call_text = yield from scanner.read_json_object()
        calls.append(_parse_call_object(decode_json(call_text), tool_schemas))
        if not closing_tag:
            return calls
        yield from scanner.skip(" \t\r\n,]".replace(closing_tag[0], ""))
        if not (yield from scanner.starts_with("{")):
            yield from expect_unless_ended(scanner, closing_tag)
            return calls


def parse_complete_call(text: str, call_format: ToolCallFormat, tool_schemas: ToolSchemas) -> list[ToolCall]:
    """Return what `parse_tool_calls` reads from the start of `text`, or [] if that is not a whole call."""
    scanner = Scanner()
    scanner.pending = text
    scanner.is_ended = True
    try:
        next(parse_tool_calls(scanner, call_format, tool_schemas))
    except StopIteration as stop:
        return list(stop.value)
    except MismatchError:
        pass
    return []


def _parse_tool_name(scanner: Scanner, tool_schemas: ToolSchemas, delimiter: str) -> ParseCoroutine[str]:
    """Match the defined tool names literally, longest first, because a name may contain a space or a bracket."""
    for name in sorted(tool_schemas, key=len, reverse=True):
        if (yield from scanner.accept(name)):
            is_delimited = bool(delimiter) and (yield from scanner.starts_with(delimiter))
            if is_delimited or not (yield from scanner.read_run(_NAME_CHARACTERS)):
                return name
            break
    raise MismatchError


def _parse_named_call(
    scanner: Scanner, call_format: ToolCallFormat, tool_schemas: ToolSchemas
) -> ParseCoroutine[ToolCall]:
    yield from scanner.skip()
    name = yield from _parse_tool_name(scanner, tool_schemas, call_format.before_arguments[:1])
    before_arguments = call_format.before_arguments.replace(TOOL_NAME, name)
    if isinstance(call_format.arguments, PythonArguments):
        yield from scanner.expect(before_arguments)
        arguments = yield from _parse_keyword_arguments(scanner)
        yield from scanner.expect(call_format.after_arguments)
        return build_tool_call(name, arguments, tool_schemas)
    if isinstance(call_format.arguments, TaggedArguments):
        yield from scanner.expect(before_arguments)
        arguments = yield from _parse_tagged_arguments(scanner, call_format.arguments, tool_schemas[name])
        # The closing tag is required: without it, a truncated argument list would look complete.
        closing_tag, _, rest = call_format.after_arguments.lstrip().partition("\n")
        yield from scanner.expect(closing_tag)
        yield from expect_unless_ended(scanner, rest)
        return build_tool_call(name, arguments, tool_schemas)
    if "{" in before_arguments:
        yield from scanner.expect(before_arguments)
    yield from scanner.read_until("{")  # Mistral may put an id here
    if isinstance(call_format.arguments, QuotedArguments):
        ambiguous_keys = _find_ambiguous_keys(tool_schemas[name])
        arguments = yield from _parse_quoted_value(scanner, call_format.arguments.quote, ambiguous_keys, 0)
    else:
        arguments = decode_json((yield from scanner.read_json_object()))
    yield from expect_unless_ended(scanner, call_format.after_arguments)
    return build_tool_call(name, arguments, tool_schemas)


def expect_unless_ended(scanner: Scanner, text: str) -> ParseCoroutine[None]:
    """Like `Scanner.expect`, but tolerate an output that ends before `text` is complete."""
    try:
        yield from scanner.expect(text)
    except MismatchError:
        if scanner.pending:
            raise


def _parse_call_object(call_object: Json, tool_schemas: ToolSchemas) -> ToolCall:
    if isinstance(call_object.get("function"), dict):
        call_object = call_object["function"]
    if len(call_object) == 1 and next(iter(call_object)) in tool_schemas:
        return build_tool_call(*call_object.popitem(), tool_schemas)
    name = next((call_object[key] for key in ("name", "tool_name", "function") if key in call_object), None)
    argument_values = [call_object[key] for key in ("arguments", "parameters") if key in call_object]
    if not argument_values and call_object.keys() - {"name", "tool_name", "function", "type", "id"}:
        raise MismatchError
    arguments = argument_values[0] if argument_values else None
    return build_tool_call(name, {} if arguments is None else arguments, tool_schemas)


def _parse_keyword_arguments(scanner: Scanner) -> ParseCoroutine[Json]:
    arguments: Json = {}
    while True:
        yield from scanner.skip(" \t\r\n,")
        if (yield from scanner.starts_with(")")):
            return arguments
        key = (yield from scanner.read_until("=")).strip()
        scanner.consume(1)
        arguments[key] = decode_json(convert_python_to_json((yield from read_python_literal(scanner))))


def _parse_tagged_arguments(scanner: Scanner, argument_format: TaggedArguments, schema: Json) -> ParseCoroutine[Json]:
    arguments: Json = {}
    value_end = argument_format.after_value.strip()
    has_type_marker = argument_format.before_json != argument_format.before_text
    while True:
        yield from scanner.skip()
        if not (yield from scanner.accept(argument_format.before_key)):
            return arguments
        key_end = re.split(r"(?<=>)|\s", argument_format.before_text)[0]
        key = (yield from scanner.read_until(key_end)).strip()
        is_declared_json = has_type_marker and not (yield from scanner.starts_with(argument_format.before_text))
        yield from scanner.expect(argument_format.before_json if is_declared_json else argument_format.before_text)
        types = list_parameter_types(schema, key)
        is_json = is_declared_json or (not has_type_marker and bool(types) and "string" not in types)
        text = yield from scanner.read_until(value_end)
        while is_json and _has_open_string(text, argument_format):  # the closing tag is inside a string
            text += scanner.consume(len(value_end)) + (yield from scanner.read_until(value_end))
        scanner.consume(len(value_end))
        if argument_format.before_text.endswith("\n"):
            text = text.removeprefix("\n").removesuffix("\n")
        if argument_format.has_cdata and (section := _CDATA_SECTION.fullmatch(text)):
            arguments[key] = section[1]
        elif has_type_marker:
            arguments[key] = decode_json(text) if is_declared_json else text
        else:
            arguments[key] = _coerce_value(text, types, argument_format.has_python_values)


def _has_open_string(text: str, argument_format: TaggedArguments) -> bool:
    json_text = convert_python_to_json(text) if argument_format.has_python_values else text
    return _ESCAPE.sub("", json_text).count('"') % 2 == 1


def _coerce_value(text: str, allowed_types: set[str], may_be_python: bool) -> Any:
    """Convert untyped `text` to a JSON value. It stays a string if it is not JSON, or if only a string is allowed."""
    try:
        # Templates render earlier arguments as Python literals, and models imitate that.
        is_python = may_be_python or text.strip().isalpha()
        value = decode_json(convert_python_to_json(text) if is_python else text)
    except MismatchError:
        return text
    if isinstance(value, str):
        return text
    is_allowed = _get_json_type(value) in allowed_types or (isinstance(value, int) and "number" in allowed_types)
    return value if is_allowed or "string" not in allowed_types else text


def _get_json_type(value: Any) -> str:
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return next((name for python_type, name in names.items() if isinstance(value, python_type)), "null")


def list_parameter_types(schema: Json, key: str) -> set[str]:
    """Return the JSON types that a tool's `schema` declares for the parameter `key`."""
    properties = schema.get("properties")
    return _collect_types(properties.get(key) if isinstance(properties, dict) else None, schema, 0)


def _collect_types(schema: Any, root: Json, ref_depth: int) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    if isinstance(schema.get("$ref"), str) and ref_depth < 2:
        target: Any = root
        for segment in schema["$ref"].split("/")[1:]:
            target = target.get(segment) if isinstance(target, dict) else None
        return _collect_types(target, root, ref_depth + 1)

    def get_list(key: str) -> list[Any]:
        value = schema.get(key, [])
        return value if isinstance(value, list) else [value]

    types = {name for name in get_list("type") if isinstance(name, str)}
    types |= {_get_json_type(value) for value in get_list("enum") + ([schema["const"]] if "const" in schema else [])}
    return types.union(
        *(_collect_types(item, root, ref_depth) for item in get_list("anyOf") + get_list("oneOf") + get_list("allOf"))
    )


def _find_ambiguous_keys(schema: Json) -> list[str]:
    """Return the keys in `schema` that contain delimiters, such as `page[size]`, longest first."""
    keys: set[str] = set()
    pending: list[Any] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            for key_collection in (node.get("properties"), node.get("required")):
                if isinstance(key_collection, dict | list):
                    keys.update(key for key in key_collection if isinstance(key, str))
            pending += node.values()
        elif isinstance(node, list):
            pending += node
    return sorted((key for key in keys if '"' in key or not _UNQUOTED_TEXT.fullmatch(key)), key=len, reverse=True)


def _parse_quoted_value(scanner: Scanner, quote: str, ambiguous_keys: Sequence[str], depth: int) -> ParseCoroutine[Any]:
    if depth > MAX_JSON_DEPTH:
        raise MismatchError
    yield from scanner.skip()
    if (yield from scanner.accept(quote)):
        text = yield from scanner.read_until(quote)
        scanner.consume(len(quote))
        return text
    if not (yield from scanner.starts_with("{")) and not (yield from scanner.starts_with("[")):
        unquoted = (yield from scanner.read_run(_UNQUOTED_TEXT)).strip()
        is_key = yield from scanner.starts_with(":")
        return unquoted.strip('"') if is_key else decode_json(unquoted.replace("None", "null"))
    closer = {"{": "}", "[": "]"}[scanner.consume(1)]
    keys: list[str] = []
    values: list[Any] = []
    while True:
        yield from scanner.skip(" \t\r\n,")
        if (yield from scanner.accept(closer)):
            return dict(zip(keys, values, strict=True)) if closer == "}" else values
        if closer == "}":
            for key in ambiguous_keys:
                if (yield from scanner.accept(f"{key}:")):
                    break
            else:
                key = str((yield from _parse_quoted_value(scanner, quote, ambiguous_keys, depth + 1)))
                yield from scanner.expect(":")
            keys.append(key)
        values.append((yield from _parse_quoted_value(scanner, quote, ambiguous_keys, depth + 1)))
        if closer == "]" and (yield from scanner.starts_with(":")):  # it would parse as an empty key indefinitely
            raise MismatchError
