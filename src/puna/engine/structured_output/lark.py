"""Formats literals, regular expressions and JSON Schemas in llguidance's Lark dialect."""

import json
import re

from llguidance import regex_to_lark

from puna.engine.structured_output.escaped_literals import rewrite_escaped_literals
from puna.protocol import Json

MAX_PATTERN_CHARACTERS = 10_000
ANY_TEXT = "/(?s:.*)/"

_CLASS_ITEM = r"\[:[a-z]+:\]|\\[pPx]\{[^}]*\}|\\."
_PATTERN_ITEM = re.compile(
    rf"(?P<set>\[\^?+\]?+(?:{_CLASS_ITEM}|[^\]])*+\]?)|\\[pPxu]\{{[^}}]*\}}|\\.|\{{(?:\d+,?\d*|,\d+)\}}|\{{", re.DOTALL
)
_SET_ITEM = re.compile(rf"-?\\[dDwWsS]-?|{_CLASS_ITEM}|[\[&~]|(?<=-)-", re.DOTALL)
# The characters that a shorthand class matches in every regex dialect, and in at least one.
_CLASS_INTERSECTIONS = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\s"}
_CLASS_UNIONS = {"d": r"\p{Nd}", "w": r"\p{L}\p{M}\p{N}\p{Pc}", "s": r"\s\x1c-\x1f\x{feff}"}
_ITEM_TRANSLATIONS = {r"\Z": r"\z", r"\<": "<", r"\>": ">", "{": r"\{"}


def format_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def format_regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/" if pattern else '""'


def format_json_rule(schema: Json, has_spaces: bool = True) -> str:
    """Return a rule for single-line JSON. Fixed separators prevent endless whitespace, and let keys be forced."""
    space = " " if has_spaces else " ?"
    layout = {"whitespace_flexible": False, "item_separator": "," + space, "key_separator": ":" + space}
    schema = rewrite_escaped_literals(schema)
    return "%json " + json.dumps(schema | {"x-guidance": layout}, ensure_ascii=False).replace("\x7f", r"\u007f")


def translate_pattern(pattern: str, *, in_json: bool = False) -> str:
    """Translate a Python or JavaScript `pattern` to llguidance's dialect. The result matches only what both match."""

    def translate_item(match: re.Match[str]) -> str:
        item = match[0]
        if match["set"]:
            # In a JSON string, llguidance lets a class with every control character also match `\"` and `\\`.
            translated = _translate_class(item)
            return rf"[{translated}&&[^\x00]]" if in_json and translated.startswith("[") else translated
        if item[0] == "\\" and item[1:].lower() in _CLASS_INTERSECTIONS:
            return _expand_shorthand(item[1], negated=False)
        return "{0" + item[1:] if item.startswith("{,") else _ITEM_TRANSLATIONS.get(item, item)

    return _PATTERN_ITEM.sub(translate_item, pattern)


def normalize_pattern(pattern: str) -> str:
    """Rewrite the lenient syntax of Python and JavaScript, such as a literal `{`, as strict ECMA-262."""

    def normalize_class_item(match: re.Match[str]) -> str:
        return match[0].replace("-", r"\-") if re.fullmatch(r"-?\\[dDwWsS]-?", match[0]) else match[0]

    def normalize_item(match: re.Match[str]) -> str:
        item = match[0]
        if match["set"]:
            return _SET_ITEM.sub(normalize_class_item, item)
        return "{0" + item[1:] if item.startswith("{,") else (_ITEM_TRANSLATIONS | {r"\Z": "$"}).get(item, item)

    return _PATTERN_ITEM.sub(normalize_item, pattern)


def _translate_class(text: str) -> str:
    if re.fullmatch(r"\[\\([dws])\\\1\]", text.lower()) and text[2] != text[4]:
        return "(?s:.)"

    def translate_item(match: re.Match[str]) -> str:
        item = match[0]
        if shorthand := re.fullmatch(r"(-?)\\([dDwWsS])(-?)", item):
            dash = r"\-" if shorthand[1] or shorthand[3] else ""
            return _expand_shorthand(shorthand[2], negated=text.startswith("[^")) + dash
        # In Rust's dialect, brackets, "&&", "~~" and "--" are operators inside a class.
        return "\\" + item if len(item) == 1 else _ITEM_TRANSLATIONS.get(item, item)

    return "[" + _SET_ITEM.sub(translate_item, text[1:])


def _expand_shorthand(letter: str, negated: bool) -> str:
    members = (_CLASS_UNIONS if letter.isupper() != negated else _CLASS_INTERSECTIONS)[letter.lower()]
    return f"[^{members}]" if letter.isupper() else f"[{members}]"
