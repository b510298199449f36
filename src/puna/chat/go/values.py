"""The runtime values of Go templates, and their text and JSON formatting.

Go strings are byte sequences. A byte that is not valid UTF-8 is represented by a lone surrogate (`surrogateescape`).
"""

import json
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

_UNSAFE_IN_HTML = re.compile("[<>&\u2028\u2029]")


class ExecutionError(Exception):
    """A runtime error. The interpreter converts it to a `TemplateError` with the line number."""


@dataclass(frozen=True, eq=False)
class Record:
    """A Go struct. It prints as the JSON of `data`, which models expect, instead of Go's default struct format."""

    type_name: str
    fields: dict[str, Any]
    data: Any


class JsonList(list[Any]):
    """A list that prints as JSON."""


class JsonMap(dict[str, Any]):
    """A map that prints as JSON and keeps its order."""


class TypeNames(list[str]):
    """The `type` of a JSON Schema. A single name prints without brackets."""


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def from_bytes(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def list_keys(mapping: dict[str, Any]) -> list[str]:
    return list(mapping) if isinstance(mapping, JsonMap) else sorted(mapping)


def get_type_name(value: Any) -> str:
    if isinstance(value, Record):
        return value.type_name
    type_names = ((bool, "bool"), (int, "int"), (float, "float64"), (str, "string"), (list, "slice"), (dict, "map"))
    return next((name for python_type, name in type_names if isinstance(value, python_type)), "<nil>")


def to_text(value: Any) -> str:
    """Format `value` as Go's `%v` does."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | Record | JsonList | JsonMap):
        return to_json(value)
    if isinstance(value, float):
        return _format_float(value)
    if isinstance(value, TypeNames) and len(value) <= 1:
        return "".join(value)
    if isinstance(value, list):
        return f"[{' '.join(map(to_text, value))}]"
    if isinstance(value, dict):
        return f"map[{' '.join(f'{key}:{to_text(value[key])}' for key in list_keys(value))}]"
    return "<nil>" if value is None else str(value)


def to_json(value: Any) -> str:
    text = json.dumps(_to_json_value(value), ensure_ascii=False, separators=(",", ":"))
    return _UNSAFE_IN_HTML.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def preserve_key_order(value: Any) -> Any:
    """Convert every dict in `value` to a `JsonMap`, whose keys are not sorted when printed or iterated."""
    if isinstance(value, dict):
        return JsonMap({key: preserve_key_order(item) for key, item in value.items()})
    return [preserve_key_order(item) for item in value] if isinstance(value, list | tuple) else value


def _to_json_value(value: Any) -> Any:
    if isinstance(value, Record):
        return _to_json_value(value.data)
    if isinstance(value, TypeNames) and len(value) == 1:
        return value[0]
    if isinstance(value, dict):
        return {key: _to_json_value(value[key]) for key in list_keys(value)}
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e21:
        return int(value)
    return [_to_json_value(item) for item in value] if isinstance(value, list) else value


def _format_float(value: float) -> str:
    if abs(value) < 1e6 or not math.isfinite(value):
        return repr(value).removesuffix(".0")
    digits, _, exponent = format(Decimal(repr(value)).normalize(), "e").partition("e")
    return f"{digits}e{int(exponent):+03}"
