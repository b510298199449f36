"""Reads the Python literals that some templates write in place of JSON."""

import re

from puna.chat.scanner import MismatchError, ParseCoroutine, Scanner

_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|True|False|None""", re.DOTALL)
_STRING_PART = re.compile(r'\\.|"', re.DOTALL)
_JSON_SPELLINGS = {"True": "true", "False": "false", "None": "null", "\\'": "'", '"': '\\"', "\\x": "\\u00"}
_PLAIN_TEXT = re.compile(r"""[^'"\\,()\[\]{}]+""")


def convert_python_to_json(text: str) -> str:
    """Respell the strings and constants in `text` as JSON. Text that is already JSON is unchanged."""

    def convert_token(match: re.Match[str]) -> str:
        if match[0] in _JSON_SPELLINGS:
            return _JSON_SPELLINGS[match[0]]
        body = _STRING_PART.sub(lambda part: _JSON_SPELLINGS.get(part[0], part[0]), match[0][1:-1])
        return f'"{body}"'

    return _TOKEN.sub(convert_token, text)


def read_python_literal(scanner: Scanner) -> ParseCoroutine[str]:
    """Consume and return the text up to the comma or parenthesis that ends a keyword argument."""
    parts = []
    depth = 0
    quote = ""
    is_escaped = False
    while (yield from scanner.has_more()):
        if not is_escaped and (run := (yield from scanner.read_run(_PLAIN_TEXT))):
            parts.append(run)
            continue
        character = scanner.pending[0]
        if not quote and not depth and character in ",)":
            return "".join(parts)
        parts.append(scanner.consume(1))
        if is_escaped or character == "\\":
            is_escaped = not is_escaped
        elif quote:
            quote = "" if character == quote else quote
        elif character in "'\"":
            quote = character
        else:
            depth += (character in "[{") - (character in "]}")
    raise MismatchError
