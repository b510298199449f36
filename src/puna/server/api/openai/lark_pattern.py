"""Converts a custom tool's Lark grammar to a JSON Schema `pattern`, which every tool-call format can enforce."""

import json
import re

_MAX_PATTERN_LENGTH = 8000  # below the engine's limit, and a bound on exponential rule expansion
_MAX_GRAMMAR_LENGTH = 20_000
_TOKEN = re.compile(r'(?://|#).*|"(?:[^"\\\n]|\\.)*+"|/(?:[^/\\\n]|\\.)++/|->[ \t]*\w+|%?\w[\w.]*|\n\s*\||\n|\S')
_REGEX_ELEMENT = re.compile(r"\[\^?+\]?+(?:\\.|[^\]])*+\]?|\\.|.")
_OPERATORS = {"(": "(?:", ")": ")", "[": "(?:", "]": ")?", "|": "|", "?": "?", "*": "*", "+": "+"}
_COMMON_TERMINALS = {
    "CNAME": r"/[_A-Za-z][_A-Za-z0-9]*/",
    "CR": r"/\r/",
    "DIGIT": r"/[0-9]/",
    "INT": r"/[0-9]+/",
    "LETTER": r"/[A-Za-z]/",
    "LF": r"/\n/",
    "NEWLINE": r"/(?:\r?\n)+/",
    "WORD": r"/[A-Za-z]+/",
    "WS": r"/[ \t\f\r\n]+/",
    "WS_INLINE": r"/[ \t]+/",
}


def convert_lark_to_pattern(grammar: str) -> str | None:
    """Return an unanchored regex, or None if `grammar` is recursive, too large or uses a feature such as `%ignore`."""
    if len(grammar) > _MAX_GRAMMAR_LENGTH:
        return None
    try:
        pattern = _expand_rule("start", _parse_rules(grammar), {})
        re.compile(pattern)
    except ValueError, re.PatternError, RecursionError, OverflowError:
        return None
    return pattern


def _parse_rules(grammar: str) -> dict[str, list[str]]:
    """Return the tokens of each rule's body, by the rule's name."""
    statements: list[list[str]] = [[]]
    for token in _TOKEN.findall(grammar):
        if token == "\n":
            statements.append([])
        elif not token.startswith(("//", "#", "->")):
            statements[-1].append(token.strip())
    rules = {}
    for statement in filter(None, statements):
        match statement:
            case ["%import", path] if (name := path.removeprefix("common.")) in _COMMON_TERMINALS:
                rules[name] = [_COMMON_TERMINALS[name]]
            case [name, ":", *body] | ["?" | "!", name, ":", *body]:
                rules[name] = body
            case _:
                raise ValueError(f"unsupported statement {statement}")
    return rules


def _expand_rule(name: str, rules: dict[str, list[str]], patterns: dict[str, str]) -> str:
    """`patterns` caches the result. The rule is removed from `rules`, so that a recursive reference is undefined."""
    if name in patterns:
        return patterns[name]
    if name not in rules:
        raise ValueError(f"{name} is undefined or recursive")
    pattern = ""
    for token in rules.pop(name):
        if token in _OPERATORS:
            pattern += _OPERATORS[token]
        elif token.startswith('"'):
            literal = re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", json.loads(token))
            pattern += f"(?:{literal})"
        elif token.startswith("/") and len(token) > 1:
            # Lark's `.` matches a carriage return, and JSON Schema's does not.
            elements = (r"[^\n]" if element == "." else element for element in _REGEX_ELEMENT.findall(token[1:-1]))
            pattern += f"(?:{''.join(elements)})"
        else:
            pattern += f"(?:{_expand_rule(token, rules, patterns)})"
        if len(pattern) > _MAX_PATTERN_LENGTH:
            raise ValueError(f"the pattern of {name} exceeds {_MAX_PATTERN_LENGTH} characters")
    patterns[name] = pattern
    return pattern
