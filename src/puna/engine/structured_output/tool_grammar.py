"""Generates the Lark grammar for tool calls, in the model's own call format."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from puna.chat.formats import (
    CALL_ID,
    CALL_ID_PATTERN,
    TOOL_NAME,
    JsonArguments,
    PythonArguments,
    QuotedArguments,
    TaggedArguments,
    ToolCallFormat,
)
from puna.engine.structured_output import lark
from puna.engine.structured_output.matchers import MatcherFactory, find_grammar_error
from puna.engine.structured_output.schema import attach_definitions
from puna.engine.structured_output.schema_analysis import (
    convert_to_object,
    expand_alternatives,
    get_allowed_types,
    get_constants,
    get_json_type,
    restrict_types,
)
from puna.engine.structured_output.tools import Tool
from puna.protocol import Json

# Llama 3 often starts a call with this prefix, although its template does not.
TYPED_CALL_PREFIX = '{"type": "function"'
_MAX_TRACKED_KEYS = 64  # a parametric Lark rule has one bit for each key that has been written
_SCALAR_TYPES = {"null", "boolean", "integer", "number"}
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_INDENTATION = r"/\n {0,40}/"


def escape_tool_name(call_format: ToolCallFormat, name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1] if "{" in call_format.before_name else name


def build_tool_call_grammar(
    matchers: MatcherFactory, call_format: ToolCallFormat, tools: Sequence[Tool], *, allows_parallel: bool
) -> str:
    rules = _RuleBuilder(matchers)
    calls = []
    for tool in tools:
        name = lark.format_literal(escape_tool_name(call_format, tool.name))
        arguments = _ArgumentsBuilder(rules, call_format, tool).build_rule()
        before_arguments = f" {name} ".join(map(rules.format_text, call_format.before_arguments.split(TOOL_NAME)))
        calls.append(f"{name} {before_arguments} {arguments}")
    head = rules.format_text(call_format.before_name)
    if not call_format.triggers_anywhere and call_format.before_name.startswith("{"):
        head = f"({head} | {rules.format_text(f'{TYPED_CALL_PREFIX}, {call_format.before_name[1:]}')})"
    call = rules.add_rule(f"{head} {rules.add_alternatives(calls)} {rules.format_text(call_format.after_arguments)}")
    further_calls = ""
    if allows_parallel and call_format.separator is not None:
        # Some models end each call with a newline, which must not force another call.
        trailing_separator = format_optional_text(call_format.separator if call_format.separator.isspace() else "")
        further_calls = f"({rules.format_text(call_format.separator)} {call})* {trailing_separator}"
    opener = f"{format_optional_text(call_format.leading_whitespace)} {rules.format_text(call_format.opener)}"
    closer = f"{rules.format_text(call_format.closer)} {format_optional_text(call_format.trailing_whitespace)}"
    return "\n".join([f"start: {opener} {call} {further_calls} {closer}", *rules.lines])


def format_optional_text(text: str) -> str:
    return f"{lark.format_literal(text)}?" if text else ""


def format_lark_sequence(parts: Sequence[str | int]) -> str:
    return " ".join(f"<[{part}]>" if isinstance(part, int) else lark.format_literal(part) for part in parts) or '""'


class _RuleBuilder:
    """Collects Lark rules, and reuses the name of a rule with an identical body."""

    def __init__(self, matchers: MatcherFactory) -> None:
        self.matchers = matchers
        self.lines: list[str] = []
        self._name_count = 0
        self._names: dict[str, str] = {}

    def allocate_name(self, prefix: str = "r") -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def add_rule(self, body: str, prefix: str = "r", options: str = "") -> str:
        """Return the rule's name. An upper-case `prefix` defines a terminal, which compiles to one regex."""
        key = f"{prefix}{options}: {body}"
        if key not in self._names:
            self._names[key] = self.allocate_name(prefix)
            self.lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]

    def add_alternatives(self, bodies: Sequence[str]) -> str:
        return self.add_rule(" | ".join(dict.fromkeys(bodies)))

    def format_text(self, text: str) -> str:
        """Format trusted `text`, in which the name of a control token denotes that token."""
        parts = map(self.matchers.split_control_tokens, text.split(CALL_ID))
        return f" /{CALL_ID_PATTERN}/ ".join(map(format_lark_sequence, parts))


class _ArgumentsBuilder:
    """Builds the rules for one tool's arguments. Keys may come in any order, except in a strict tool's JSON."""

    def __init__(self, rules: _RuleBuilder, call_format: ToolCallFormat, tool: Tool) -> None:
        self._rules = rules
        self._style = call_format.arguments
        self._tool = tool
        self._has_spaces = call_format.before_arguments.endswith(": ")
        self._schema: Json = tool.grammar_schema | {"type": ["object"]}
        self._definitions: Json = self._schema.pop("$defs", {})
        self._quoted_rule_names: dict[str, str] = {}
        # The layout of the values that `_build_quoted_value` writes: Gemma's notation, Python's, or indented JSON.
        is_indented = isinstance(self._style, JsonArguments)
        self._is_python = not is_indented and not isinstance(self._style, QuotedArguments)
        self._margin = f"{_INDENTATION}?" if is_indented else ""
        self._space = '" "?' if self._is_python else ""
        if is_indented:
            self._space = f'(" " | {_INDENTATION})'

    def build_rule(self) -> str:
        style = self._style
        if style == JsonArguments() and self._tool.strict:
            return self._build_json_value(self._schema)
        options = [option for option in self._list_alternatives(self._schema) if "object" in get_allowed_types(option)]
        if not options:
            self._tool.report_defect("it allows no object")
        if isinstance(style, TaggedArguments):
            bodies = [self._build_members(option, '""', self._build_tagged_member) for option in options or [{}]]
        elif isinstance(style, PythonArguments):
            bodies = [self._build_members(option, '"," " "?', self._build_keyword_member) for option in options or [{}]]
        elif isinstance(style, QuotedArguments) or style.is_indented:
            bodies = [self._build_quoted_object(option) for option in options or [{}]]
        else:
            bodies = [self._build_json_object(option) for option in options or [{}]]
        return self._rules.add_alternatives(bodies)

    def _list_alternatives(self, schema: Json | bool) -> list[Json]:
        return expand_alternatives(schema, self._definitions)

    def _build_json_value(self, schema: Json | bool) -> str:
        schema = convert_to_object(schema)
        value = lark.format_json_rule(attach_definitions(schema, self._definitions), self._has_spaces)
        if error := find_grammar_error(f"start: {value}"):
            self._tool.report_defect(error)
            value = lark.format_json_rule({"type": schema["type"]} if schema.get("type") else {}, self._has_spaces)
        return self._rules.add_rule(value)

    def _build_members(self, node: Json, separator: str, format_member: Callable[[str, Json | bool], str]) -> str:
        """Allow each named key at most once, in any order, including all required keys.

        `format_member` takes a key as Lark, and its schema.
        """
        additional_schema = "patternProperties" in node or node.get("additionalProperties", True)
        properties = node.get("properties", {})
        required = node.get("required", [])
        keys = [*required, *(key for key in properties if key not in required and properties[key] is not False)]
        members = [
            self._rules.add_rule(format_member(self._format_key(key), properties.get(key, additional_schema)))
            for key in keys
        ]
        tracked = members[:_MAX_TRACKED_KEYS]
        untracked = members[_MAX_TRACKED_KEYS:]
        if additional_schema is not False:
            named_keys = " | ".join(map(self._format_key, dict.fromkeys([*keys, *properties])))
            additional_key = self._rules.add_rule(r"/[\w$.\/-]+/" + (f" & ~({named_keys})" if named_keys else ""), "K")
            untracked.append(self._rules.add_rule(format_member(additional_key, additional_schema)))
        if not tracked:
            return f"({untracked[0]} ({separator} {untracked[0]})*)?" if untracked else '""'
        tail_rule = self._rules.allocate_name("p")
        required_count = min(len(required), _MAX_TRACKED_KEYS)
        tail_alternatives = [
            f"{separator} {name} {tail_rule}::set_bit({bit}) %if bit_clear({bit})" for bit, name in enumerate(tracked)
        ]
        tail_alternatives += [f"{separator} {name} {tail_rule}::_" for name in untracked]
        tail_alternatives.append(f'"" %if is_ones([0:{required_count}])' if required_count else '""')
        self._rules.lines.append(f"{tail_rule}::_: " + "\n  | ".join(tail_alternatives))
        first_alternatives = [f"{name} {tail_rule}::{1 << bit:#x}" for bit, name in enumerate(tracked)]
        first_alternatives += [f"{name} {tail_rule}::0x0" for name in untracked]
        if not required_count:
            first_alternatives.append('""')
        return self._rules.add_alternatives(first_alternatives)

    def _format_key(self, key: str) -> str:
        is_json = isinstance(self._style, JsonArguments)
        return lark.format_literal(json.dumps(key, ensure_ascii=False)[1:-1] if is_json else key)

    def _build_json_object(self, node: Json) -> str:
        if not node.get("properties"):
            return self._build_json_value(node | {"type": ["object"]})
        space = '" "' if self._has_spaces else '" "?'

        def format_member(key: str, schema: Json | bool) -> str:
            return rf'"\"" {key} "\":" {space} {self._build_json_value(schema)}'

        separator = f'"," {space}'
        return f'"{{" {self._build_members(node, separator, format_member)} "}}"'

    def _build_tagged_member(self, key: str, schema: Json | bool) -> str:
        style = self._style
        rules = self._rules
        assert isinstance(style, TaggedArguments)
        values = []
        for option in self._list_alternatives(schema):
            types = get_allowed_types(option)
            if "string" in types:
                text = self._build_raw_string(option, style.after_value)
                values.append(f"{rules.format_text(style.before_text)} {text}")
            if other_types := types - {"string"}:
                value = self._build_tagged_value(restrict_types(option, other_types))
                values.append(f"{rules.format_text(style.before_json)} {value} {rules.format_text(style.after_value)}")
        if not values:
            self._tool.report_defect(f"no value is valid for the key {key}")
            return self._build_tagged_member(key, {})
        return f"{rules.format_text(style.before_key)} {key} {rules.add_alternatives(values)}"

    def _build_tagged_value(self, node: Json) -> str:
        """Return Lark for a value that is not a string. Templates print a boolean or null as Python does."""
        assert isinstance(self._style, TaggedArguments)
        if self._style.has_python_values:
            return self._build_quoted_value(node)
        has_type_marker = self._style.before_json != self._style.before_text
        constants = [] if has_type_marker else _list_python_constants(node)
        return self._rules.add_alternatives([self._build_json_value(node), *constants])

    def _build_keyword_member(self, key: str, schema: Json | bool) -> str:
        return f'{key} "=" {self._build_quoted_value(schema)}'

    def _build_python_string(self, node: Json) -> str:
        """A string with restrictions has escapes only in its JSON spelling, in which `%json` enforces them."""
        restrictions = " & ".join(self._list_string_restrictions(node))
        body = rf"{restrictions} & /[^'\\]*/" if restrictions else r"""/([^'\\]|\\['"\\nrt])*/"""
        quote = lark.format_literal("'")
        single_quoted = self._rules.add_rule(f"{quote} ({body}) {quote}", "T")
        if restrictions:
            return f"{single_quoted} | {self._build_json_value(restrict_types(node, ['string']))}"
        return single_quoted + r""" | /"([^"\\]|\\["\\nrt]|\\u00[0-9a-f]{2})*"/"""

    def _build_raw_string(self, node: Json, end: str) -> str:
        """Return Lark for an unescaped string, followed by its delimiter `end`."""
        rules = self._rules
        restrictions = self._list_string_restrictions(node)
        parts = rules.matchers.split_control_tokens(end)
        if any(isinstance(part, int) for part in parts):
            head = [parts.pop(0)] if isinstance(parts[0], str) else []
            text = rules.add_rule(f"({' & '.join(restrictions) or lark.ANY_TEXT}) {format_lark_sequence(head)}", "T")
            return f"{text} {format_lark_sequence(parts)}"
        closer = lark.format_literal(end.strip())
        body = f"{lark.ANY_TEXT} {closer}"
        if restrictions:
            restrictions.append(f"~({lark.ANY_TEXT} {closer} {lark.ANY_TEXT})")
            body = f"({' & '.join(restrictions)}) {lark.format_literal(end.rstrip())}"
        return f"{rules.add_rule(body, options='[lazy]')} {lark.format_literal(end[len(end.rstrip()) :])}"

    def _list_string_restrictions(self, node: Json) -> list[str]:
        """Return the Lark expressions whose intersection enforces the string keywords of `node`."""
        restrictions = []
        string_schema: Json = {
            key: node[key] for key in ("const", "enum", "minLength", "maxLength", "pattern") if key in node
        }
        values = get_constants(node)
        if values is not None:
            literals = [lark.format_literal(value) for value in values if isinstance(value, str)]
            restrictions.append(f"({' | '.join(literals)})")
        if "minLength" in node or "maxLength" in node:
            restrictions.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
        if "pattern" in node:
            start, body, end = re.fullmatch(r"(\^?)((?:\\.|.)*?)(\$?)", node["pattern"], re.DOTALL).groups()  # type: ignore[union-attr]
            full_pattern = lark.format_regex(f"{'' if start else '(?s:.*)'}(?:{body}){'' if end else '(?s:.*)'}")
            if not find_grammar_error(f"start: {full_pattern}"):
                restrictions.append(full_pattern)
        if len(restrictions) > 1 and find_grammar_error(
            f"start: {lark.format_json_rule(restrict_types(string_schema, ['string']))}"
        ):
            self._tool.report_defect(f"no string is valid under {json.dumps(string_schema)[:200]}")
            return []
        return restrictions

    def _build_quoted_object(self, node: Json) -> str:
        quotes = ['"', "'"] if self._is_python else ['"']

        def format_member(key: str, schema: Json | bool) -> str:
            if not isinstance(self._style, QuotedArguments):
                key = f"({' | '.join(f'{quote} {key} {quote}' for quote in map(lark.format_literal, quotes))})"
            return f'{key} ":" {self._space} {self._build_quoted_value(schema)}'

        members = self._build_members(node, f'"," {self._space}', format_member)
        return f'"{{" {self._margin} {members} {self._margin} "}}"'

    def _build_quoted_value(self, schema: Json | bool) -> str:
        """The rule's name is allocated before its body is built, because `schema` may be recursive."""
        key = json.dumps(schema)
        if key not in self._quoted_rule_names:
            name = self._quoted_rule_names[key] = self._rules.allocate_name()
            bodies = [body for option in self._list_alternatives(schema) for body in self._list_quoted_bodies(option)]
            if not bodies:
                self._tool.report_defect(f"no value is valid under {key[:200]}")
            self._rules.lines.append(f"{name}: {' | '.join(bodies or self._list_quoted_bodies({}))}")
        return self._quoted_rule_names[key]

    def _list_quoted_bodies(self, node: Json) -> list[str]:
        types = get_allowed_types(node)
        bodies = _list_python_constants(node) if self._is_python else []
        if scalars := types & _SCALAR_TYPES:
            bodies.append(self._build_json_value(restrict_types(node, scalars)))
        if "string" in types:
            bodies.append(self._build_quoted_string(node))
        values = get_constants(node)
        if values is not None:
            return bodies + [
                self._build_quoted_value(_build_constant_schema(value))
                for value in values
                if get_json_type(value) in types & {"array", "object"}
            ]
        if "object" in types:
            bodies.append(self._build_quoted_object(node))
        if "array" in types:
            bodies.append(self._build_quoted_array(node))
        return bodies

    def _build_quoted_string(self, node: Json) -> str:
        if isinstance(self._style, QuotedArguments):
            return f"{self._rules.format_text(self._style.quote)} {self._build_raw_string(node, self._style.quote)}"
        if self._is_python:
            return self._build_python_string(node)
        return self._build_json_value(restrict_types(node, ["string"]))

    def _build_quoted_array(self, node: Json) -> str:
        min_items = node.get("minItems", 0)
        max_items = node.get("maxItems")
        items = node.get("items", True)
        prefix_rules = [
            self._build_quoted_value(part)
            for part in node.get("prefixItems", [items] if items is not False else ())[:max_items]
        ]
        if items is False and min_items > len(prefix_rules):
            self._tool.report_defect(f"`minItems` is {min_items}, but `items` allows only {len(prefix_rules)}")
        body = ""
        if items is not False and (max_items is None or max_items > len(prefix_rules)):
            min_count = max(min_items - len(prefix_rules), 0)
            max_count = "" if max_items is None else max_items - len(prefix_rules)
            body = f'("," {self._space} {self._build_quoted_value(items)}){{{min_count},{max_count}}}'
        for index, name in reversed(list(enumerate(prefix_rules))):
            comma = f'"," {self._space} ' if index else ""
            body = self._rules.add_rule(f"{comma}{name} {body}") + ("?" if index >= min_items else "")
        return f'"[" {self._margin} {body} {self._margin} "]"'


def _list_python_constants(node: Json) -> list[str]:
    """Return, as Lark, those of `True`, `False` and `None` that `node` allows."""
    types = get_allowed_types(node)
    constants = get_constants(node)
    return [
        lark.format_literal(name)
        for name, value in _PYTHON_CONSTANTS.items()
        if get_json_type(value) in types and (constants is None or any(value is constant for constant in constants))
    ]


def _build_constant_schema(value: Any) -> Json:
    """Return a schema that allows only `value`, and uses `const` only for scalars."""
    if isinstance(value, list):
        return {
            "type": ["array"],
            "prefixItems": list(map(_build_constant_schema, value)),
            "items": False,
            "minItems": len(value),
        }
    if isinstance(value, dict):
        properties = {key: _build_constant_schema(item) for key, item in value.items()}
        return {"type": ["object"], "properties": properties, "required": list(value), "additionalProperties": False}
    return {"const": value}
