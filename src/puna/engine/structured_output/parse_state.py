"""Incremental parsers that validate each JSON value and tool call of a reply as it closes.

They read only text that the grammar has accepted, so they do not check syntax. States are immutable.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from puna.chat.formats import CALL_ID, CALL_ID_PATTERN, TOOL_NAME, JsonArguments, TaggedArguments, ToolCallFormat
from puna.chat.scanner import MismatchError
from puna.chat.tool_calls import MAX_JSON_DEPTH, decode_json, list_parameter_types, parse_complete_call
from puna.engine.structured_output.partial_validation import OpenContainer, ScalarPrefix, has_valid_completion
from puna.engine.structured_output.tool_grammar import escape_tool_name
from puna.engine.structured_output.tools import Tool
from puna.engine.structured_output.validation import SchemaValidator

_STRING_BODY = re.compile(rb'(?:[^"\\]|\\.)*+', re.DOTALL)
_BARE_SCALAR = re.compile(rb"[-+.0-9A-Za-z]*")
_LITERALS = {b"true": True, b"false": False, b"null": None}
# Limits of common JSON parsers: CPython's integer conversion, and the exponent of a 64-bit float.
_OVERSIZED_NUMBER = re.compile(rb"^.{4001}|[eE][-+]?[0-9]{4}")


class InvalidValueError(Exception):
    """The text has no completion that is valid under the schema."""


@dataclass(frozen=True, slots=True)
class JsonState:
    """The position in one JSON document. With no `validator`, every value is valid."""

    validator: SchemaValidator | None
    containers: tuple[OpenContainer, ...] = ()
    scalar: bytes = b""  # the unclosed string, number or literal
    is_closed: bool = False
    root_depth: int = 0  # the first `containers` enclose the document, and are not part of its text

    @property
    def in_string(self) -> bool:
        return self.scalar.startswith(b'"')

    @property
    def is_complete(self) -> bool:
        """Whether the document is valid if it ends here. A top-level number has no closing delimiter."""
        try:
            return self.is_closed or (bool(self.scalar) and self.feed_bytes(b" ").is_closed)
        except InvalidValueError:
            return False

    def feed_bytes(self, data: bytes) -> JsonState:
        return self.parse_bytes(data)[0]

    def parse_bytes(self, data: bytes) -> tuple[JsonState, bytes]:
        """Return the next state and the bytes that follow the document. Raises InvalidValueError."""
        state = self
        while data and not state.is_closed:
            if state.in_string:
                state, data = state._parse_string(data)
            elif state.scalar or data[:1].isalnum() or data.startswith(b"-"):
                state, data = state._parse_bare_scalar(data)
            else:
                state = state._parse_punctuation(data[:1])
                data = data[1:]
        return state, data

    def _parse_string(self, data: bytes) -> tuple[JsonState, bytes]:
        text = self.scalar + data
        # Scanning from the opening quote would take quadratic time. An odd run of backslashes ends inside an escape.
        backslash_count = len(self.scalar) - len(self.scalar.rstrip(b"\\"))
        body = _STRING_BODY.match(text, len(self.scalar) - backslash_count % 2)
        assert body is not None
        end = body.end()
        is_key = self._expects_key()
        if text[end : end + 1] != b'"':
            if not is_key and self.validator and self.validator.has_look_ahead:
                with contextlib.suppress(json.JSONDecodeError):  # forced text may end inside an escape
                    self._check_leaf(ScalarPrefix("string", json.loads(text[:end].decode(errors="ignore") + '"')))
            return replace(self, scalar=text), b""
        try:
            value = json.loads(text[: end + 1])
        except ValueError:
            raise InvalidValueError from None
        return self._close_key(value) if is_key else self._close_value(value), text[end + 1 :]

    def _parse_bare_scalar(self, data: bytes) -> tuple[JsonState, bytes]:
        match = _BARE_SCALAR.match(data)
        assert match is not None
        text = self.scalar + match[0]
        rest = data[match.end() :]
        if text in _LITERALS:
            return self._close_value(_LITERALS[text]), rest
        if _OVERSIZED_NUMBER.search(text):
            raise InvalidValueError
        if text[-1:].isdigit():
            try:
                number = decode_json(text.decode())
            except MismatchError:
                raise InvalidValueError from None
            if rest:
                return self._close_value(number if isinstance(number, int) else Decimal(text.decode())), rest
        elif rest:
            raise InvalidValueError
        if not text[:1].isalpha():
            self._check_leaf(ScalarPrefix("number", text.decode()))
        return replace(self, scalar=text), b""

    def _parse_punctuation(self, character: bytes) -> JsonState:
        if character == b'"':
            return replace(self, scalar=character)
        if character in b"[{":
            if len(self.containers) >= MAX_JSON_DEPTH - 2:  # a tool call's envelope adds a level
                raise InvalidValueError
            return replace(self, containers=(*self.containers, OpenContainer([] if character == b"[" else {})))
        if character in b"]}":
            return replace(self, containers=self.containers[:-1])._close_value(self.containers[-1].members)
        return self

    def _expects_key(self) -> bool:
        return (
            bool(self.containers) and isinstance(self.containers[-1].members, dict) and self.containers[-1].key is None
        )

    def _close_key(self, key: str) -> JsonState:
        *outer, parent = self.containers
        if key in parent.members:  # parsers disagree on which value of a duplicate key counts
            raise InvalidValueError
        state = replace(self, containers=(*outer, OpenContainer(parent.members, key)), scalar=b"")
        state._check_leaf(ScalarPrefix())
        return state

    def _close_value(self, value: Any) -> JsonState:
        if not self.containers:
            if self.validator and not self.validator.is_valid(value):
                raise InvalidValueError
            return JsonState(self.validator, is_closed=True)
        self._check_leaf(value)
        if len(self.containers) == self.root_depth:
            return JsonState(self.validator, is_closed=True)
        *outer, parent = self.containers
        members = parent.members
        members = [*members, value] if isinstance(members, list) else members | {parent.key or "": value}
        return replace(self, containers=(*outer, OpenContainer(members)), scalar=b"")

    def _check_leaf(self, leaf: Any) -> None:
        if self.validator and not has_valid_completion(self.validator, self.containers, leaf):
            raise InvalidValueError


class CallSyntax:
    """Locates the calls to `tools` in text of `call_format`."""

    def __init__(self, call_format: ToolCallFormat, tools: Sequence[Tool]) -> None:
        self.has_json_arguments = isinstance(call_format.arguments, JsonArguments)
        self.call_end = call_format.after_arguments.lstrip().partition("\n")[0].encode()
        self._style = call_format.arguments
        self._tools = {tool.name: tool for tool in tools}
        # Without its opening brace, a header also matches a call that starts with `TYPED_CALL_PREFIX`.
        header = call_format.before_name.removeprefix("{") + TOOL_NAME + call_format.before_arguments
        patterns = (
            re.escape(header)
            .replace(CALL_ID, CALL_ID_PATTERN)
            .replace(TOOL_NAME, re.escape(escape_tool_name(call_format, name)))
            for name in sorted(self._tools, key=len, reverse=True)
        )
        self._tools_by_group = sorted(self._tools.values(), key=lambda tool: len(tool.name), reverse=True)
        self._header = re.compile("|".join(f"({pattern})" for pattern in patterns).encode())
        self._final_header = re.compile(rb"(?:%b)\Z" % self._header.pattern)
        self._call_format = call_format
        self._schemas = {tool.name: tool.parameters for tool in tools}

    def has_open_call(self, text: bytes) -> bool:
        return self._header.search(text) is not None

    def _get_tool(self, header: re.Match[bytes] | None) -> Tool | None:
        return self._tools_by_group[header.lastindex - 1] if header and header.lastindex else None

    def start_json(self, text: bytes) -> JsonState | None:
        """Return the state for an array or object that follows `text`, if that is where JSON arguments start."""
        if self.has_json_arguments:
            tool = self._get_tool(self._final_header.search(text))
            return None if tool is None else JsonState(tool.validator)
        if not isinstance(self._style, TaggedArguments) or not text.endswith(self._style.before_json.encode()):
            return None
        if self._style.has_python_values:
            return None
        before_key = self._style.before_key.encode()
        before_value = self._style.before_json.encode()
        previous, found, key_bytes = text.removesuffix(before_value).rpartition(before_key)
        # If the previous parameter is still open, the tag is part of its raw string.
        if not found or before_key in previous.rpartition(self._style.after_value.encode())[2]:
            return None
        tool = self._get_tool(self._header.search(previous))
        if tool is None:
            return None
        key = key_bytes.decode(errors="replace")
        types = list_parameter_types(tool.parameters, key)
        if not tool.validator or not types or "string" in types:
            return None
        return JsonState(tool.validator, (OpenContainer({}, key),), root_depth=1)

    def validate_call(self, text: bytes) -> bool:
        """Return whether `text` ends with a whole call. Raises InvalidValueError if its arguments are invalid."""
        header = self._header.search(text)
        source = text[header.start() if header else 0 :].decode(errors="replace")
        calls = parse_complete_call(source, self._call_format, self._schemas)
        if not all(self._tools[call.name].accepts_arguments(call.arguments) for call in calls):
            raise InvalidValueError
        return bool(calls)


@dataclass(frozen=True, slots=True)
class CallState:
    """The position in a sequence of tool calls.

    JSON is validated value by value. Arguments in another notation are validated when the call closes, as the reply
    parser reads them.
    """

    syntax: CallSyntax
    text: bytes = b""  # since the previous call
    json_state: JsonState | None = None

    @property
    def in_string(self) -> bool:
        return self.json_state is not None and self.json_state.in_string

    @property
    def is_complete(self) -> bool:
        return self.json_state is None and not self.syntax.has_open_call(self.text)

    def feed_bytes(self, data: bytes) -> CallState:
        syntax = self.syntax
        text = self.text
        json_state = self.json_state
        while data:
            if json_state is None and data[:1] in b"[{":
                json_state = syntax.start_json(text)
            if json_state is not None:
                json_state, rest = json_state.parse_bytes(data)
                text = b"" if syntax.has_json_arguments else text + data[: len(data) - len(rest)]
                json_state = None if json_state.is_closed else json_state
                data = rest
                continue
            text += data[:1]
            data = data[1:]
            if not syntax.has_json_arguments and text.endswith(syntax.call_end) and syntax.validate_call(text):
                text = b""
        return CallState(syntax, text, json_state)


ParseState = JsonState | CallState
