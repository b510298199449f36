"""Converts a request's Grammar (regex, choice, GBNF or Lark) to Lark, and enforces the size limits."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from puna.engine.structured_output import lark
from puna.engine.structured_output.match_length import summarize_lark
from puna.engine.structured_output.matchers import NO_FORCING_OPTION
from puna.errors import RequestError
from puna.protocol import Grammar, Request
from puna.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1_000_000
MAX_LARK_LEVELS = 4000
_LARK_LITERAL_OR_COMMENT = re.compile(r'(?://|#).*|"(?:[^"\\\n]|\\.)*+"(?:\s*:)?|/(?:[^/\\\n]|\\.)*+/')
_LARK_LEVEL = re.compile(r"[:(\[{]")
_LARK_TEMPERATURE = re.compile(r"[\[,] *temperature *= *([0-9]{1,9}(?:\.[0-9]+)?(?:e-[0-9]+)?)")
GRAMMAR_KIND_NAMES = {
    "json_schema": "schema",
    "regex": "regex",
    "choice": "choice",
    "lark": "Lark grammar",
    "gbnf": "GBNF grammar",
}


def convert_to_lark(grammar: Grammar, tokenizer: Tokenizer) -> str:
    """Return the Lark for `grammar`, whose kind must not be `json_schema`."""
    _validate_length(grammar)
    match grammar.kind:
        case "regex":
            return f"start: {lark.format_regex(lark.translate_pattern(grammar.text))}"
        case "choice":
            texts = _decode_json(grammar, list[str])
            if not texts:
                raise RequestError("the choice is empty. List at least one text.")
            return f"start: CHOICE\nCHOICE: {' | '.join(map(lark.format_literal, dict.fromkeys(texts)))}"
        case "gbnf":
            from puna.engine.structured_output.gbnf import parse_gbnf
            from puna.engine.structured_output.gbnf_to_lark import convert_gbnf_to_lark

            return convert_gbnf_to_lark(parse_gbnf(grammar.text.removeprefix("\ufeff"), tokenizer))
    # llguidance recurses over rules and groups on the native stack, which must not overflow.
    if len(_LARK_LEVEL.findall(_LARK_LITERAL_OR_COMMENT.sub("", grammar.text))) > MAX_LARK_LEVELS:
        raise RequestError(f"the Lark grammar has more than {MAX_LARK_LEVELS:,} rules and groups. Simplify it.")
    text = grammar.text.removeprefix("\ufeff")
    return text + NO_FORCING_OPTION if summarize_lark(text).has_set_operators else text


def apply_grammar_temperature(request: Request) -> Request:
    """Apply a Lark grammar's `temperature` attribute to the whole request. guidance's clients send it only there."""
    code = _LARK_LITERAL_OR_COMMENT.sub("", request.grammar.text[:MAX_GRAMMAR_CHARACTERS]) if request.grammar else ""
    values = set(map(float, _LARK_TEMPERATURE.findall(code)))
    if len(values) > 1:
        raise RequestError("the Lark grammar gives several values of `temperature`. Give one, or use puna.guidance.")
    return replace(request, options=replace(request.options, temperature=values.pop())) if values else request


def decode_schema(grammar: Grammar) -> Any:
    _validate_length(grammar)
    return _decode_json(grammar, Any)


def _validate_length(grammar: Grammar) -> None:
    max_length = lark.MAX_PATTERN_CHARACTERS if grammar.kind == "regex" else MAX_GRAMMAR_CHARACTERS
    if len(grammar.text) > max_length:
        raise RequestError(
            f"the {GRAMMAR_KIND_NAMES[grammar.kind]} is longer than {max_length:,} characters. Shorten it."
        )


def _decode_json(grammar: Grammar, expected_type: Any) -> Any:
    try:
        return msgspec.json.decode(grammar.text.removeprefix("\ufeff"), type=expected_type)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"the {GRAMMAR_KIND_NAMES[grammar.kind]} is not valid: {error}.") from None
