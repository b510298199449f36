"""Parses the arguments of `puna repair --set` into GGUF metadata values."""

import json
import struct
from pathlib import Path

from puna.errors import RequestError
from puna.formats.gguf import Metadata, MetadataValue, ValueType
from puna.formats.json_file import read_small_file


def parse_metadata_edit(text: str, metadata: Metadata) -> tuple[str, MetadataValue]:
    """Parse `KEY=VALUE`, where VALUE is JSON, plain text or `@FILE`. An existing key keeps its type."""
    key, separator, value_text = text.partition("=")
    key = key.strip()
    if not separator or not key:
        raise RequestError(f"--set {text}: expected KEY=VALUE, such as tokenizer.ggml.eos_token_id=2.")
    current = metadata.get_encoded(key) if key in metadata else None
    if value_text.startswith("@"):
        value_text = _read_text(Path(value_text[1:]))
    if current and current.type is ValueType.STRING:
        return key, MetadataValue.encode(value_text)
    try:
        value = json.loads(value_text.lower() if value_text.strip().lower() in ("true", "false") else value_text)
    except ValueError, RecursionError:
        value = value_text
    items = value if isinstance(value, list) else [value]
    try:
        item_types = {float if type(item) is int else type(item) for item in items}
        if len(item_types) > 1 or not item_types <= {bool, float, str}:
            raise TypeError
        if current and (
            isinstance(value, list) != (current.length is not None)
            or not item_types <= {_get_python_type(current.item_type)}
        ):
            raise TypeError
        return key, MetadataValue.encode(value, current.item_type if current else None)
    except TypeError, struct.error, OverflowError:
        expected = "a number, true, false, a string or a list of one of those"
        if current:
            prefix = "a list of " if current.length is not None else ""
            expected = f"{prefix}{current.item_type.name}, the key's current type"
        raise RequestError(f"--set {key}: invalid value {value_text[:60]!r}. Expected {expected}.") from None


def _get_python_type(type: ValueType) -> type:
    return {ValueType.BOOL: bool, ValueType.STRING: str}.get(type, float)


def _read_text(path: Path) -> str:
    try:
        return read_small_file(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise RequestError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
