"""Go's built-in template functions, and the ones that Ollama adds."""

import operator
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote_plus

from puna.chat.go.values import ExecutionError, Record, TypeNames, from_bytes, get_type_name, to_bytes, to_json, to_text

_VERB = re.compile(r"%([-+# 0]*)(\d{0,4})(?:\.(\d{0,4}))?(.?)", re.DOTALL)
_LETTER_ESCAPES = {
    character: f"\\{letter}" for character, letter in zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True)
}
_HTML_ESCAPES = str.maketrans({"\0": "\ufffd", '"': "&#34;", "'": "&#39;", "&": "&amp;", "<": "&lt;", ">": "&gt;"})
_TYPESCRIPT_TYPES = {"integer": "number", "array": "any[]", "object": "Record<string, any>"} | {
    name: name for name in ("string", "number", "boolean", "null")
}


def _print(*values: Any) -> Iterator[str]:
    for index, value in enumerate(values):
        if index and not isinstance(value, str) and not isinstance(values[index - 1], str):
            yield " "
        yield to_text(value)


def _print_line(*values: Any) -> Iterator[str]:
    for index, value in enumerate(values):
        yield " " * bool(index) + to_text(value)
    yield "\n"


def _print_formatted(pattern: Any, *values: Any) -> Iterator[str]:
    remaining = list(reversed(values))
    position = 0
    for match in _VERB.finditer(_require_type(pattern, str)):
        yield pattern[position : match.start()]
        position = match.end()
        flags, width, precision, verb = match.groups()
        if verb in ("%", ""):
            yield verb or "%!(NOVERB)"
        elif remaining:
            yield _format_value(remaining.pop(), flags, width, precision, verb)
        else:
            yield f"%!{verb}(MISSING)"
    yield pattern[position:]
    for index, value in enumerate(reversed(remaining)):
        yield f"{', ' if index else '%!(EXTRA '}{get_type_name(value)}={to_text(value)}"
    yield ")" if remaining else ""


def _format_value(value: Any, flags: str, width: str, precision: str | None, verb: str) -> str:
    kind = get_type_name(value)
    if (kind == "int" and verb in "doxX") or (kind == "float64" and verb in "eEfFgG"):
        return str(f"%{flags}{width}{'' if precision is None else f'.{precision}'}{verb}" % value)
    if kind == "int" and verb == "c":
        text = chr(value) if 0 <= value < 0xD800 or 0xE000 <= value < 0x110000 else "\ufffd"
    elif kind == "string" and verb in "xX":
        text = to_bytes(value).hex() if verb == "x" else to_bytes(value).hex().upper()
    elif (
        verb == "v" or (kind, verb) == ("bool", "t") or (verb in "sq" and isinstance(value, str | list | dict | Record))
    ):
        text = to_text(value)[: None if precision is None else int(precision or 0)]
        text = _quote_string(text) if verb == "q" else text
    else:
        return f"%!{verb}({kind}={to_text(value)})"
    return text.ljust(int(width or 0)) if "-" in flags else text.rjust(int(width or 0), "0" if "0" in flags else " ")


def _quote_string(text: str) -> str:
    def escape_character(character: str) -> str:
        if character in _LETTER_ESCAPES or character.isprintable():
            return _LETTER_ESCAPES.get(character, character)
        code = ord(character)
        if code < 0x80 or 0xDC80 <= code <= 0xDCFF:
            return f"\\x{code & 0xFF:02x}"
        return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"

    return f'"{"".join(map(escape_character, text))}"'


def _escape_javascript(text: str) -> str:
    text = re.sub(r"""[\\'"]""", r"\\\g<0>", text)
    return "".join(
        f"\\u{ord(character):04X}" if character in "<>&=" or not character.isprintable() else character
        for character in text
    )


def _require_type(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise ExecutionError(f"expected {get_type_name(kind())} but got {get_type_name(value)}")
    return value


def _to_comparable_pair(first: Any, second: Any) -> tuple[Any, Any]:
    pair = tuple(to_text(value) if isinstance(value, TypeNames) else value for value in (first, second))
    kinds = {get_type_name(value).replace("float64", "int") for value in pair}
    if kinds not in ({"int"}, {"string"}, {"bool"}):
        raise ExecutionError(f"cannot compare {get_type_name(first)} with {get_type_name(second)}")
    return pair[0], pair[1]


def _is_equal(value: Any, first: Any, *others: Any) -> bool:
    return any(
        value is other if value is None or other is None else operator.eq(*_to_comparable_pair(value, other))
        for other in (first, *others)
    )


def _make_comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    return lambda first, second: compare(*_to_comparable_pair(first, second))


def _to_indexable(value: Any) -> Any:
    if not isinstance(value, str | list | dict):
        raise ExecutionError(f"cannot index, slice or take the length of type {get_type_name(value)}")
    return to_bytes(value) if isinstance(value, str) else value


def _index(value: Any, *keys: Any) -> Any:
    for key in keys:
        members = _to_indexable(value)
        if isinstance(members, dict):
            value = members.get(_require_type(key, str))
        elif 0 <= _require_type(key, int) < len(members):
            value = members[key]
        else:
            raise ExecutionError(f"index out of range: {key}")
    return value


def _slice(value: Any, start: Any = 0, end: Any = None, _capacity: Any = None) -> Any:
    members = _to_indexable(value)
    if isinstance(members, dict):
        raise ExecutionError("a map cannot be sliced")
    end = len(members) if end is None else end
    if not 0 <= _require_type(start, int) <= _require_type(end, int) <= len(members):
        raise ExecutionError(f"index out of range: {start}:{end}")
    return from_bytes(members[start:end]) if isinstance(value, str) else type(value)(members[start:end])


def _to_typescript_type(value: Any) -> str:
    if not isinstance(value, Record) or "AnyOf" not in value.fields:
        return "any"
    options = [_to_typescript_type(option) for option in value.fields["AnyOf"]]
    return " | ".join(options or [_TYPESCRIPT_TYPES.get(name, "any") for name in value.fields["Type"]]) or "any"


def _make_escaper(escape: Callable[[str], str]) -> Callable[..., Iterator[str]]:
    return lambda *values: map(escape, _print(*values))


# A function that concatenates strings yields the parts, so that the interpreter can enforce the size limit.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "not": operator.not_,
    "eq": _is_equal,
    "ne": lambda first, second: not _is_equal(first, second),
    "lt": _make_comparison(operator.lt),
    "le": _make_comparison(operator.le),
    "gt": _make_comparison(operator.gt),
    "ge": _make_comparison(operator.ge),
    "len": lambda value: len(_to_indexable(value)),
    "index": _index,
    "slice": _slice,
    "print": _print,
    "println": _print_line,
    "printf": _print_formatted,
    "html": _make_escaper(lambda text: text.translate(_HTML_ESCAPES)),
    "js": _make_escaper(_escape_javascript),
    "urlquery": _make_escaper(lambda text: quote_plus(to_bytes(text))),
    "json": to_json,
    "toTypeScriptType": _to_typescript_type,
}
SHORT_CIRCUITS = {"and": False, "or": True}  # the truth value at which evaluation stops
DATE_FUNCTIONS = {"currentDate": 0, "yesterdayDate": 1}  # days before today
FUNCTION_NAMES = frozenset({*FUNCTIONS, *SHORT_CIRCUITS, *DATE_FUNCTIONS})
