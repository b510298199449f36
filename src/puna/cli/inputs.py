"""Decodes and validates user input: arguments, standard input, schemas, grammars and rate limits."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from puna.errors import RequestError
from puna.protocol import ANY_OBJECT, Grammar
from puna.units import parse_size

MAX_INPUT_BYTES = 32_000_000


def read_piped_input() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    return _decode_text(sys.stdin.buffer.read(MAX_INPUT_BYTES + 1), "standard input")


def decode_argument(text: str) -> str:
    """Validate an argument or a line from `input`. Python passes invalid UTF-8 in both as surrogate escapes."""
    return _decode_text(text.encode(errors="surrogateescape"), "the prompt")


def parse_grammar_flags(
    reply_format: str | None, regex: str | None, choices: Sequence[str], file: Path | None
) -> Grammar | None:
    grammars = []
    if reply_format:
        grammars.append(parse_format_flag(reply_format))
    if regex:
        grammars.append(Grammar("regex", decode_argument(regex)))
    if choices:
        grammars.append(Grammar("choice", json.dumps([decode_argument(choice) for choice in choices])))
    if file:
        grammars.append(Grammar.from_source(_read_text_file(file, "--grammar")))
    if len(grammars) > 1:
        raise RequestError("give only one of --format, --regex, --choice and --grammar.")
    return next(iter(grammars), None)


def parse_format_flag(value: str) -> Grammar:
    """Parse `value`, which is `json`, an inline JSON Schema, or the path of a schema file."""
    if value.lower() == "json":
        return ANY_OBJECT
    is_inline = value.lstrip().startswith("{")
    if is_inline:
        text = decode_argument(value)
    else:
        text = _read_text_file(Path(value), "--format takes json, a JSON Schema or a schema file")
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{'--format' if is_inline else value}: the schema is not valid JSON: {error}") from None
    return Grammar("json_schema", text)


def read_template_flag(path: Path) -> str:
    """Return the valid Jinja or Go chat template in the file `path`."""
    from puna.chat.sources import validate_template

    template = _read_text_file(path, "--template")
    if not template.strip():
        raise RequestError(f"{path} is empty. Give --template a file with a Jinja or Go chat template.")
    try:
        validate_template(template)
    except RequestError as error:
        raise RequestError(f"{path}: {error}") from None
    return template


def parse_rate_limit(value: str | None) -> int | None:
    """Return --limit-rate in bytes per second, or None if it is absent or 0."""
    if not value:
        return None
    return parse_size(value, "--limit-rate") or None


def _read_text_file(path: Path, error_prefix: str) -> str:
    try:
        with path.open("rb") as file:
            return _decode_text(file.read(MAX_INPUT_BYTES + 1), str(path))
    except OSError as error:
        raise RequestError(f"{error_prefix}: cannot read {path}: {error.strerror}.") from None


def _decode_text(data: bytes, origin: str) -> str:
    if len(data) > MAX_INPUT_BYTES:
        raise RequestError(f"{origin} exceeds the limit of {MAX_INPUT_BYTES // 10**6} MB. Send a smaller input.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise RequestError(f"{origin} is not UTF-8 at byte {error.start}. Convert it with iconv.") from None
