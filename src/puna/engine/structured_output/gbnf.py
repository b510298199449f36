"""Parses GBNF, llama.cpp's grammar notation, into a syntax tree."""

import re
from dataclasses import dataclass

from puna.engine.structured_output.budget import check_budget
from puna.errors import RequestError
from puna.tokenizer import Tokenizer

MAX_NESTING = 64
MAX_REPEATS = 100_000
MAX_ELEMENTS = 200_000  # characters, character classes and other lexemes
_MAX_CODE_POINT = 0x10FFFF

_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[tnr\\\"\[\]-]"
_LEXEME = re.compile(
    r"(?:\s|#[^\r\n]*)*+(?:(?P<head>[\w-]+)\s*::=|(?P<name>[\w-]+)"
    rf'|"(?P<text>(?:{_CHARACTER}|[^"\\])*+)"|\[(?P<set>(?:{_CHARACTER}|[^\]\\])*+)\]|(?P<token>!?<[^>]+>)'
    r"|(?P<repeat>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\})|(?P<mark>[|().])|(?P<end>\Z)|(?P<other>.))"
)
_SINGLE_CHARACTER = rf"{_CHARACTER}|(?s:.)"
_QUANTIFIER_BOUNDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True, eq=False)
class CharacterSet:
    """One character from the inclusive code point `ranges`."""

    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class TokenSet:
    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class RuleReference:
    name: str


@dataclass(frozen=True, eq=False)
class Concatenation:
    parts: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Alternation:
    parts: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Repetition:
    part: Node
    min_count: int
    max_count: int | None


Node = CharacterSet | TokenSet | RuleReference | Concatenation | Alternation | Repetition


def parse_gbnf(text: str, tokenizer: Tokenizer) -> dict[str, Node]:
    """Return the rules by name. They include `root` and every referenced rule."""
    return _Parser(text, tokenizer).parse_rules()


class _Parser:
    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self._text = text
        self._tokenizer = tokenizer
        self._lexemes = _LEXEME.finditer(text)
        self._lexeme = next(self._lexemes)
        self._references: dict[str, re.Match[str]] = {}
        self._element_count = 0

    def parse_rules(self) -> dict[str, Node]:
        rules = {}
        while self._lexeme.lastgroup != "end":
            if self._lexeme.lastgroup != "head":
                raise self._build_error("malformed rule, string literal or character class")
            name = self._consume_lexeme()
            rules[name] = self._parse_alternation(0)
        for name, lexeme in self._references.items():
            if name not in rules:
                self._lexeme = lexeme
                raise self._build_error(f"the rule {name!r} is not defined")
        if "root" not in rules:
            raise RequestError("the GBNF grammar has no rule named `root`. Add one.")
        return rules

    def _consume_lexeme(self) -> str:
        self._count_element()
        consumed = self._lexeme
        self._lexeme = next(self._lexemes)
        return consumed[consumed.lastgroup or 0]

    def _count_element(self) -> None:
        check_budget()
        self._element_count += 1
        if self._element_count > MAX_ELEMENTS:
            raise self._build_error(f"it has more than {MAX_ELEMENTS:,} characters and symbols in its rules")

    def _build_error(self, reason: str) -> RequestError:
        offset = self._lexeme.start(self._lexeme.lastgroup or 0)
        line = self._text.count("\n", 0, offset) + 1
        return RequestError(
            f"the GBNF grammar is not valid: line {line}, at {self._text[offset : offset + 20]!r}: {reason}."
        )

    def _parse_alternation(self, depth: int) -> Node:
        if depth > MAX_NESTING:
            raise self._build_error(f"groups are nested more than {MAX_NESTING} deep")
        parts = [self._parse_concatenation(depth)]
        while self._lexeme["mark"] == "|":
            self._consume_lexeme()
            parts.append(self._parse_concatenation(depth))
        return Alternation(tuple(parts)) if len(parts) > 1 else parts[0]

    def _parse_concatenation(self, depth: int) -> Node:
        parts = []
        while part := self._parse_atom(depth):
            while self._lexeme["repeat"]:
                part = self._parse_repetition(part)
            parts.append(part)
        return parts[0] if len(parts) == 1 else Concatenation(tuple(parts))

    def _parse_repetition(self, part: Node) -> Node:
        quantifier = self._lexeme["repeat"]
        min_count, max_count = _parse_quantifier(quantifier)
        if not min_count <= (MAX_REPEATS if max_count is None else max_count) <= MAX_REPEATS:
            raise self._build_error(f"invalid repetition counts {quantifier}: expected min <= max <= {MAX_REPEATS}")
        self._consume_lexeme()
        return Concatenation(()) if max_count == 0 else Repetition(part, min_count, max_count)

    def _parse_atom(self, depth: int) -> Node | None:
        node: Node
        match self._lexeme.lastgroup, self._lexeme[self._lexeme.lastgroup or 0]:
            case "name", name:
                self._references.setdefault(name, self._lexeme)
                node = RuleReference(name)
            case "text", text:
                codes = map(_decode_code_point, re.findall(_SINGLE_CHARACTER, text))
                node = Concatenation(tuple(self._build_character_set([(code, code)]) for code in codes))
            case "set", text:
                pairs = re.findall(f"({_SINGLE_CHARACTER})(?:-({_SINGLE_CHARACTER}))?", text.removeprefix("^"))
                ranges = [(_decode_code_point(first), _decode_code_point(last or first)) for first, last in pairs]
                node = self._build_character_set(
                    _complement_ranges(ranges, _MAX_CODE_POINT) if text.startswith("^") else ranges
                )
            case "token", text:
                node = self._parse_token_set(text)
            case "mark", ".":
                node = self._build_character_set([(0, _MAX_CODE_POINT)])
            case "mark", "(":
                self._consume_lexeme()
                node = self._parse_alternation(depth + 1)
                if self._lexeme["mark"] != ")":
                    raise self._build_error("a group is not closed")
            case _:
                return None
        self._consume_lexeme()
        return node

    def _build_character_set(self, ranges: list[tuple[int, int]]) -> CharacterSet:
        self._count_element()
        # Surrogates are removed, because UTF-8 cannot encode them.
        ranges = _complement_ranges([*_complement_ranges(ranges, _MAX_CODE_POINT), (0xD800, 0xDFFF)], _MAX_CODE_POINT)
        if not ranges:
            raise self._build_error("the character class is empty")
        return CharacterSet(tuple(ranges))

    def _parse_token_set(self, text: str) -> TokenSet:
        name = text.removeprefix("!")
        max_token_id = len(self._tokenizer) - 1
        id_match = re.fullmatch(r"<\[(\d{1,9})\]>", name)
        token = int(id_match[1]) if id_match else self._tokenizer.find_token_id(name)
        if token is None or token > max_token_id:
            raise self._build_error("the model has no such token")
        ranges = [(token, token)]
        return TokenSet(tuple(_complement_ranges(ranges, max_token_id) if text.startswith("!") else ranges))


def _parse_quantifier(quantifier: str) -> tuple[int, int | None]:
    """Return the minimum and maximum counts of `*`, `+`, `?`, `{n}`, `{n,}` or `{n,m}`. None is unbounded."""
    if quantifier in _QUANTIFIER_BOUNDS:
        return _QUANTIFIER_BOUNDS[quantifier]
    min_text, comma, max_text = re.sub(r"[{}\s]", "", quantifier).partition(",")
    if not comma:
        return int(min_text), int(min_text)
    return int(min_text), int(max_text) if max_text else None


def _decode_code_point(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    return ord({r"\t": "\t", r"\n": "\n", r"\r": "\r"}.get(character, character[-1]))


def _complement_ranges(ranges: list[tuple[int, int]], maximum: int) -> list[tuple[int, int]]:
    gaps = []
    start = 0
    for low, high in sorted(pair for pair in ranges if pair[0] <= min(pair[1], maximum)):
        gaps += [(start, low - 1)] if low > start else []
        start = max(start, high + 1)
    return [*gaps, (start, maximum)] if start <= maximum else gaps
