"""Reads the TOML configuration file, and converts its values to the text of the equivalent environment variables."""

from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path

from puna.errors import RequestError
from puna.units import parse_duration, parse_size


class ValueType(Enum):
    """The type of a setting. Each value describes the TOML that it accepts."""

    STRING = "a string"
    PATH = "a path, as a string"
    LIST = "a string, or an array of strings that contain no comma"
    COUNT = "a non-negative integer"
    BOOLEAN = "true or false"
    SIZE = 'a number of bytes, or a string such as "2G"'
    DURATION = 'a number of seconds, or a string such as "5m"'


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the entry of `known_names` closest to the unknown `name`, if there is one."""
    import difflib

    candidates = {known_name.lower().removeprefix("puna_"): known_name for known_name in known_names}
    matches = difflib.get_close_matches(name.lower().removeprefix("puna_"), candidates, n=1)
    return f"Did you mean {candidates[matches[0]]}?" if matches else "See docs/settings.md for the valid names."


def read_config_file(path: Path, value_types: Mapping[str, ValueType]) -> dict[str, str]:
    """Return the settings in `path` by variable name. The key of the variable `PUNA_NAME` is `name`."""
    import tomllib

    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise RequestError(f"{path}: {error.strerror}. Set PUNA_CONFIG to a readable TOML file, or to off.") from None
    except UnicodeDecodeError:
        raise RequestError(f"{path}: invalid encoding. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path}: invalid TOML: {error}. Correct the file.") from None
    variables = {variable.removeprefix("PUNA_").lower(): variable for variable in value_types}
    values = {}
    for key, value in document.items():
        if key not in variables:
            hint = "Write every key at the top level." if type(value) is dict else suggest_name(key, variables)
            raise RequestError(f"{path}: unknown key {key!r}. {hint}")
        values[variables[key]] = _format_value(value, value_types[variables[key]], key, path)
    return values


def _format_value(value: object, value_type: ValueType, key: str, path: Path) -> str:
    # Errors omit `value`, which may be a secret.
    if "\0" in "".join(map(str, value if isinstance(value, list) else [value])):
        raise RequestError(f"{path}: {key} contains a NUL character. Remove it.")
    match value_type, value:
        case ValueType.BOOLEAN, bool():
            return str(value).lower()
        case _, bool():  # bool is a subclass of int
            pass
        case ValueType.STRING | ValueType.LIST, str(text):
            return text
        case ValueType.PATH, str(text):
            return text if not text or text.startswith("~") else str(path.absolute().parent / text)
        case ValueType.LIST, list(items) if all(isinstance(item, str) and "," not in item for item in items):
            return ",".join(items)
        case ValueType.COUNT, int(count) if count >= 0:
            return str(count)
        case ValueType.SIZE, int() | str():
            return str(parse_size(str(value), f"{path}: {key}"))
        case ValueType.DURATION, int() | float() | str():
            parse_duration(str(value), f"{path}: {key}")
            return str(value)
    raise RequestError(f"{path}: {key} has an invalid type or value. Set it to {value_type.value}.")
