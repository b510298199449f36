"""Bounds the text that a Lark grammar can force, which llguidance computes in full while it holds the GIL.

Each rule, regular expression and embedded schema becomes a flat list of items, from which its shortest match follows.
A malformed grammar gives some length and no error: llguidance reports it.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from puna.engine.structured_output.budget import check_budget

MAX_MATCH_LENGTH = 100_000

_COUNT = r"\{\s*(?P<count>\d+)\s*(?:,\s*\d*\s*)?\}"
_REGEX_ELEMENT = re.compile(
    rf"\\[pPxuU]\{{[^}}]*\}}|\\.|\[\^?+\]?+(?:\[:\w+:\]|\\.|[^\]])*+\]*+|\(\?[a-zA-Z-]*[:)]|{_COUNT}|.", re.DOTALL
)
_VERBOSE_FLAG = re.compile(r"\(\?[a-zA-Z]*x")
_VERBOSE_PADDING = re.compile(r"(\\.|\[(?:\\.|[^\]])*+\]?)|\s+|#.*")
_LARK_ELEMENT = re.compile(
    r'(?://|#).*|"(?P<literal>(?:[^"\\\n]|\\.)*+)"?|/(?P<regex>(?:[^/\\]|\\.)*+)/?(?P<flags>[imslux]*)'
    r"|(?P<token><[^<>\s]+>)|%(?P<directive>json|regex|llguidance)\s*|%\w+"
    r"|(?<![\w-])(?P<head>[\w-]++)(?:::_)?(?:\.-?\d+)?[ \t]*+"
    r'(?:\[(?:"(?:[^"\\\n]|\\.)*+"|[^\]\[\n])*+\])?'  # the attributes of a rule
    rf"[ \t]*:(?!:)|(?P<name>[\w-]+)|{_COUNT}|~[ \t]*(?P<range>\d+)(?:\s*\.\.\s*\d+)?|\S"
)
_ESCAPE = re.compile(r"\\(?:u....|.)")


class _Repeat(NamedTuple):
    min_count: int  # of the preceding item


class _Reference(NamedTuple):
    name: str


# An int is that many characters. `|` takes the shorter alternative. `&` takes the longer, as do the alternatives of a
# lexeme, where an alternative that matches nothing must not hide a long one.
_Item = int | str | _Repeat | _Reference


@dataclass(slots=True)
class _Group:
    operator: str = ""
    previous: float = 0  # the length of the alternatives before the last operator
    prefix: float = 0  # of the current alternative, without its last item
    last: float = 0

    def get_length(self) -> float:
        current = self.prefix + self.last
        return min(self.previous, current) if self.operator == "|" else max(self.previous, current)


class LarkSummary(NamedTuple):
    match_length: int  # the largest shortest match of any rule or group; above MAX_MATCH_LENGTH it is a lower bound
    has_set_operators: bool  # with `&` and `~`, a lexeme can force more text than its operands' shortest matches
    text_without_tokens: str  # each token reference is replaced by one that every vocabulary has


def summarize_lark(text: str) -> LarkSummary:
    items: list[_Item] = []
    rules = {"": items}
    alternation = "|"
    has_set_operators = False
    segments = []
    segment_start = offset = 0
    while match := _LARK_ELEMENT.search(text, offset):
        check_budget()
        offset = match.end()
        element = match[0]
        if match["head"]:
            alternation = "&" if match["head"].isupper() else "|"
            items = rules[f"{match['head']}@{offset}" if match["head"] in rules else match["head"]] = []
        elif match["directive"]:
            try:
                value, offset = json.JSONDecoder().raw_decode(text, offset)
            except ValueError, RecursionError:
                break
            if match["directive"] == "json" and isinstance(value, dict):
                items.append(_add_schema_rules(value, f"{offset}#", rules))
        elif match["token"]:
            segments += [text[segment_start : match.start()], "<[0]>"]
            segment_start = offset
            items.append(1)
        elif match["literal"] is not None:
            items.append(len(_ESCAPE.sub(".", match["literal"])))
        elif match["regex"] is not None:
            items += _parse_regex(match["regex"], "x" in match["flags"])
        elif match["name"]:
            items.append(_Reference(element))
        elif match["count"] or match["range"]:
            items.append(_parse_count(match["count"] or match["range"]))
        else:
            has_set_operators |= element in ("&", "~")
            symbols: dict[str, list[_Item]] = {"[": ["("], "]": [")", _Repeat(0)], "|": [alternation]}
            items += [_Repeat(0)] if element in ("*", "?") else symbols.get(element, [element])
    return LarkSummary(_solve_rules(rules), has_set_operators, "".join([*segments, text[segment_start:]]))


def _parse_count(digits: str) -> _Repeat:
    return _Repeat(int(digits.lstrip("0")[:12] or 0))


def _parse_regex(pattern: str, is_verbose: bool = False) -> Iterator[_Item]:
    if is_verbose or _VERBOSE_FLAG.search(pattern):
        pattern = _VERBOSE_PADDING.sub(r"\1", pattern)
    depth = 0
    follows_quantifier = False
    yield "("
    for match in _REGEX_ELEMENT.finditer(pattern):
        element = match[0]
        is_lazy_marker = follows_quantifier and element == "?"
        follows_quantifier = bool(match["count"]) or element in ("*", "?", "+")
        if match["count"]:
            yield _parse_count(match["count"])
        elif element in ("*", "?") and not is_lazy_marker:
            yield _Repeat(0)
        elif element[0] == "(" and element[-1] != ")":
            depth += 1
            yield "("
        elif element == ")" and depth:
            depth -= 1
            yield ")"
        elif element == "|":
            yield "&"
        elif element[0] not in "(+?^$":
            yield 1
    yield from ")" * (depth + 1)


def _add_schema_rules(schema: dict[str, Any], prefix: str, rules: dict[str, list[_Item]]) -> _Reference:
    """Add a rule for each JSON object in `schema`, and return a reference to the root's."""

    def build_reference(node: Any) -> _Reference:
        return _Reference(f"{prefix}{id(node)}")

    def get_member(node: dict[str, Any], keyword: str, expected_type: type) -> Any:
        return node[keyword] if isinstance(node.get(keyword), expected_type) else expected_type()

    pending: list[Any] = [schema]
    while pending:
        check_budget()
        node = pending.pop()
        if not isinstance(node, dict):
            pending += node if isinstance(node, list) else ()
            continue
        pending += node.values()
        items: list[_Item] = [max(int(min(get_member(node, "minLength", int), 2**31)), 0), "&"]
        items += [*_parse_regex(get_member(node, "pattern", str)), "&", len(get_member(node, "const", str)), "&"]
        texts = get_member(node, "enum", list)
        items += [max((len(text) for text in texts if isinstance(text, str)), default=0), "&"]
        items += [build_reference(node.get("items")), _Repeat(max(min(get_member(node, "minItems", int), 2**31), 0))]
        properties = get_member(node, "properties", dict)
        for key in map(str, get_member(node, "required", list)):
            items += [len(key), build_reference(properties.get(key))]
        for part in get_member(node, "allOf", list):
            items += ["&", build_reference(part)]
        for keyword in ("anyOf", "oneOf"):
            branches = [item for branch in get_member(node, keyword, list) for item in ("|", build_reference(branch))]
            items += ["&", "(", *branches[1:], ")"]
        container, _, name = get_member(node, "$ref", str).removeprefix("#/").partition("/")
        items += ["&", build_reference(get_member(schema, container, dict).get(name))]
        rules[build_reference(node).name] = items
    return build_reference(schema)


def _solve_rules(rules: Mapping[str, list[_Item]]) -> int:
    """Lower each rule's length from infinity to its fixed point. A rule with no base case stays infinite."""
    lengths = dict.fromkeys(rules, math.inf)
    order = list(rules)
    while True:
        previous_lengths = dict(lengths)
        max_length = 0.0
        order.reverse()  # a chain of rules converges in one pass of the matching direction
        for name in order:
            check_budget()
            lengths[name], peak_length = _measure_items(rules[name], lengths)
            max_length = max(max_length, peak_length)
        if lengths == previous_lengths:
            return int(max_length)


def _measure_items(items: list[_Item], lengths: Mapping[str, float]) -> tuple[float, float]:
    """Return the length of the shortest match of `items`, and the largest finite one among their parts."""
    groups = [_Group()]
    peak_length = 0.0
    for item in items:
        group = groups[-1]
        match item:
            case _Repeat(min_count):
                group.last = _saturate_length(group.last * min_count) if min_count else 0
            case "(":
                groups.append(_Group())
            case "|" | "&":
                groups[-1] = _Group(item, group.get_length())
            case ")" if len(groups) > 1:
                length = groups.pop().get_length()
                group = groups[-1]
                group.prefix += group.last
                group.last = length
            case int() | _Reference():
                group.prefix += group.last
                group.last = item if isinstance(item, int) else lengths.get(item.name, 1)
        if group.prefix + group.last < math.inf:
            peak_length = max(peak_length, group.prefix + group.last)
    return _saturate_length(groups[0].get_length()), peak_length


def _saturate_length(length: float) -> float:
    return length if length == math.inf else min(length, MAX_MATCH_LENGTH + 1)
