"""Parses and formats Ollama's Modelfile."""

import difflib
import json
import math
import os
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings
from msgspec import Struct, structs

from puna.errors import RequestError
from puna.protocol import Message, Options

MAX_BYTES = 4 << 20

_INSTRUCTIONS = (
    *("FROM", "ADAPTER", "DRAFT", "TEMPLATE", "SYSTEM", "PARAMETER"),
    *("MESSAGE", "LICENSE", "RENDERER", "PARSER", "REQUIRES"),
)
_SINGLE_VALUED_INSTRUCTIONS = ("DRAFT", "TEMPLATE", "SYSTEM", "RENDERER", "PARSER", "REQUIRES")  # the last one wins
_ROLES = ("system", "user", "assistant")
_DEPRECATED_PARAMETERS = (
    *("mirostat", "mirostat_tau", "mirostat_eta", "penalize_newline", "low_vram", "f16_kv"),
    *("logits_all", "vocab_only", "use_mlock", "tfs_z", "numa", "num_gqa"),
)
_PARAMETER_TYPES = {field.name: typing.get_args(field.type)[0] for field in structs.fields(Options)}
_BOOLEAN_VALUES = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_VERSION_PATTERN = re.compile(r"v?\d+(\.\d+){0,2}([-+][\w.+-]+)?")
_EMBEDDED_INSTRUCTION_PATTERN = re.compile(
    r'\n((?:PARAMETER|ADAPTER|MESSAGE (?:user|assistant)) .*|(?:TEMPLATE|SYSTEM) ".*)'
)
# Matches single or curly quotes, a list, a comment or an escape sequence. The Modelfile grammar has none of these.
_MALFORMED_STOP_PATTERN = re.compile(r"""\A['\u2018\u201c][^'].*['\u2019\u201d]\Z|\A\[ ?["']|",? +"|\S +# |\\n""")
_WORD_PATTERN = re.compile(r"\s*(\S*)\s*")


class Modelfile(Struct, frozen=True, kw_only=True):
    sources: tuple[str, ...] = ()  # the values of all FROM instructions
    adapters: tuple[str, ...] = ()
    draft: str = ""
    template: str = ""
    system: str = ""
    parameters: Options = Options()
    messages: tuple[Message, ...] = ()
    licenses: tuple[str, ...] = ()
    renderer: str = ""
    parser: str = ""
    requires: str = ""
    warnings: tuple[str, ...] = ()  # about statements that have no effect or are probably mistakes


def read_modelfile(path: Path) -> Modelfile:
    """Parse the Modelfile at `path`. Paths in FROM, ADAPTER and DRAFT are resolved relative to its directory."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RequestError(f"{path}: cannot read the Modelfile: {error.strerror}. Name it with -f.") from error
    modelfile = parse_modelfile(data, str(path))

    def resolve_path(value: str) -> str:
        variants = (value, value.replace("\\", "/"))  # the Modelfile may have been written on Windows
        paths = [str(path.absolute().parent / os.path.expanduser(variant)) for variant in variants]  # noqa: PTH111
        is_explicit_path = value.startswith((".", "/", "~"))
        return next(filter(os.path.exists, paths), paths[0] if is_explicit_path else value)

    return structs.replace(
        modelfile,
        sources=tuple(map(resolve_path, modelfile.sources)),
        adapters=tuple(map(resolve_path, modelfile.adapters)),
        draft=modelfile.draft and resolve_path(modelfile.draft),
    )


def parse_modelfile(source: bytes | str, origin: str = "Modelfile") -> Modelfile:
    """Parse Modelfile text. `origin` names it in errors and warnings."""
    if len(source) > MAX_BYTES:
        raise RequestError(f"{origin} is over the limit of {MAX_BYTES >> 20} MiB for a Modelfile. Is it a model?")
    values: dict[str, list[str]] = {instruction: [] for instruction in _INSTRUCTIONS}
    parameters: dict[str, Any] = {}
    messages = []
    stops = []
    warnings = []
    for location, instruction, key, value in _iterate_statements(_decode_source(source, origin), origin):
        if warning := _lint_statement(instruction, key, value):
            warnings.append(f"{location}: {warning}")
        if instruction == "MESSAGE":
            if key not in _ROLES:
                raise RequestError(f"{location}: the role of a MESSAGE is system, user or assistant, not {key[:40]!r}.")
            messages.append(Message(key, value))
        elif instruction != "PARAMETER":
            if instruction == "REQUIRES" and not _VERSION_PATTERN.fullmatch(value):
                raise RequestError(f"{location}: REQUIRES takes a version such as 0.14.0, not {value[:40]!r}.")
            if instruction in ("FROM", "ADAPTER", "DRAFT") and (not value or "\0" in value):
                raise RequestError(f"{location}: {instruction} needs a path or a model's name.")
            values[instruction].append(value)
        elif key in _DEPRECATED_PARAMETERS:
            warnings.append(f"{location}: the parameter {key} is deprecated and has no effect.")
        elif key == "stop":
            stops.append(value)
        else:
            parameters[key] = parse_parameter(key, value, location)
    if not values["FROM"]:
        raise RequestError(f"{origin}: no FROM line. Add one that names a directory, a GGUF or a model.")
    fields: dict[str, Any] = {name.lower(): values[name][-1] for name in _SINGLE_VALUED_INSTRUCTIONS if values[name]}
    return Modelfile(
        sources=tuple(values["FROM"]),
        adapters=tuple(values["ADAPTER"]),
        licenses=tuple(values["LICENSE"]),
        parameters=Options(stop=tuple(stops) or None, **parameters),
        messages=tuple(messages),
        warnings=tuple(warnings),
        **fields,
    )


def _lint_statement(instruction: str, key: str, value: str) -> str | None:
    """Return a warning for a statement that is valid but almost certainly a mistake."""
    if embedded := _EMBEDDED_INSTRUCTION_PATTERN.search(value):
        return (
            f"the value of {instruction} includes the line {embedded[1][:40]!r}. "
            "If that is unintended, put the closing quote at the end of its line."
        )
    if key == "stop" and _MALFORMED_STOP_PATTERN.search(value):
        return (
            f"generation stops only at the literal text {value[:60]}, including any quotes, comment or backslash. "
            "Put each stop string on its own line, unquoted or in straight double quotes."
        )
    return None


def parse_parameter(key: str, text: str, location: str) -> int | float | bool:
    """Parse the value of any parameter except `stop`. `location` prefixes error messages."""
    value_type = _PARAMETER_TYPES.get(key)
    if value_type is None:
        suggestions = difflib.get_close_matches(key[:40], _PARAMETER_TYPES, 1)
        hint = (
            f"Did you mean {suggestions[0]}?" if suggestions else f"The parameters are {', '.join(_PARAMETER_TYPES)}."
        )
        raise RequestError(f"{location}: unknown parameter {key[:40]!r}. {hint}")
    try:
        value: int | float | bool = _BOOLEAN_VALUES[text.lower()] if value_type is bool else value_type(text)
        if abs(value) < 1 << 63 and math.isfinite(value):
            return value
    except KeyError, ValueError:
        pass
    expected = {bool: "true or false", int: "a whole number", float: "a number such as 0.7"}[value_type]
    hint = " A comment needs a line of its own." if "#" in text else ""
    raise RequestError(f"{location}: {key} takes {expected}, not {text[:40]!r}.{hint}")


def _decode_source(source: bytes | str, origin: str) -> str:
    if isinstance(source, str):
        return source.removeprefix("\ufeff")
    try:
        # As in Ollama, the text is UTF-8 unless a byte order mark selects UTF-16.
        text: str = webencodings.decode(source, webencodings.UTF8, errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{origin} (line {line}): this is not UTF-8 text. Save the Modelfile as UTF-8.") from error
    return text


def _split_first_word(text: str) -> tuple[str, str]:
    match = _WORD_PATTERN.match(text)
    assert match
    return match[1], text[match.end() :]


def _iterate_statements(text: str, origin: str) -> Iterator[tuple[str, str, str, str]]:
    """Yield (location, instruction, parameter name or role, value) for each statement."""
    lines = enumerate(re.split(r"\r\n|\r|\n", text), start=1)
    for number, line in lines:
        word, rest = _split_first_word(line)
        if not word or word.startswith("#"):
            continue
        location = f"{origin} (line {number})"
        instruction = word.upper()
        key = ""
        if instruction not in _INSTRUCTIONS:
            raise RequestError(
                f"{location}: {word[:40]!r} is not an instruction. "
                f"A line starts with one of {', '.join(_INSTRUCTIONS)}, "
                'and a value of several lines goes between """ and """.'
            )
        if instruction in ("PARAMETER", "MESSAGE"):
            key, rest = _split_first_word(rest)
        if not rest:
            raise RequestError(f"{location}: {f'{instruction} {key[:40]}'.strip()} needs a value.")
        yield location, instruction, key.lower(), _parse_value(rest, (line for _, line in lines), location)


def _parse_value(start: str, remaining_lines: Iterator[str], location: str) -> str:
    """Parse the value that begins with `start`. A quoted value consumes `remaining_lines` up to its closing quote."""
    if not start.startswith('"'):
        return start.rstrip()
    quote = '"""' if start.startswith('"""') else '"'
    lines = [start[len(quote) :]]
    while not lines[-1].rstrip().endswith(quote):
        line = next(remaining_lines, None)
        if line is None:
            raise RequestError(f"{location}: unexpected EOF. Close the value with {quote} at the end of a line.")
        lines.append(line)
    return "\n".join(lines).rstrip()[: -len(quote)]


def iterate_parameters(parameters: Options) -> Iterator[tuple[str, str | int | float | bool]]:
    """Yield (name, value) for each parameter that is set, with one pair per stop string."""
    for key, value in structs.asdict(parameters).items():
        if value is not None:
            yield from ((key, item) for item in (value if isinstance(value, tuple) else (value,)))


def format_modelfile(modelfile: Modelfile) -> str:
    """Return text that `parse_modelfile` parses to the same values."""
    statements = [
        *(("FROM", source) for source in modelfile.sources),
        *(("ADAPTER", adapter) for adapter in modelfile.adapters),
        *((name, value) for name in _SINGLE_VALUED_INSTRUCTIONS if (value := getattr(modelfile, name.lower()))),
        *(
            (f"PARAMETER {key}", value if isinstance(value, str) else json.dumps(value))
            for key, value in iterate_parameters(modelfile.parameters)
        ),
        *((f"MESSAGE {message.role}", message.content) for message in modelfile.messages),
        *(("LICENSE", text) for text in modelfile.licenses),
    ]
    return "".join(_format_statement(head, value) for head, value in statements)


def _format_statement(head: str, value: str) -> str:
    *inner, last = re.split(r"\r\n|\r|\n", value)
    if not inner and last and last == last.strip() and not last.startswith('"'):
        return f"{head} {value}\n"
    if not any(line.rstrip().endswith('"""') for line in inner):
        return f'{head} """{value}"""\n'
    # The grammar has no escapes, and a line that ends in """ would terminate the value.
    note = f'# In {head}, a backslash was put after each """ that ends a line. The stored text has none.\n'
    escaped = "\n".join(line + "\\" if line.rstrip().endswith('"""') else line for line in inner)
    return f'{note}{head} """{escaped}\n{last}"""\n'
