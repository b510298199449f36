"""Typed GGUF metadata values, which are decoded lazily."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, Self

LENGTH = struct.Struct("<Q")
ARRAY_HEADER = struct.Struct("<IQ")


class ValueType(IntEnum):
    code: str  # the `struct` and NumPy type code; empty for variable-size types

    def __new__(cls, type_id: int, code: str = "") -> Self:
        member = int.__new__(cls, type_id)
        member._value_ = type_id
        member.code = code
        return member

    UINT8 = 0, "B"
    INT8 = 1, "b"
    UINT16 = 2, "H"
    INT16 = 3, "h"
    UINT32 = 4, "I"
    INT32 = 5, "i"
    FLOAT32 = 6, "f"
    BOOL = 7, "?"
    STRING = 8, ""
    ARRAY = 9, ""
    UINT64 = 10, "Q"
    INT64 = 11, "q"
    FLOAT64 = 12, "d"


_TYPES_BY_CODE = {type.code: type for type in ValueType} | {"l": ValueType.INT64, "L": ValueType.UINT64}


@dataclass(frozen=True)
class MetadataValue:
    """A value in its serialized form. Bytes of a string that are not UTF-8 decode to lone surrogates."""

    type: ValueType
    data: bytes

    @classmethod
    def encode(cls, value: Any, type: ValueType | None = None) -> MetadataValue:
        """Serialize `value` as `type`, which for a list is the type of its items.

        The default types are those llama.cpp expects: UINT32, FLOAT32, and INT32 in lists. NumPy dtypes are kept.
        """
        if isinstance(value, MetadataValue):
            return value
        if hasattr(value, "dtype"):
            if type is None:
                type = _TYPES_BY_CODE.get(value.dtype.char)
            value = value.tolist()
        if not isinstance(value, list | tuple | bytes):
            type = _infer_type([value], ValueType.UINT32) if type is None else type
            return cls(type, _encode_items([value], type))
        if type is None:
            type = ValueType.UINT8 if isinstance(value, bytes) else _infer_type(value, ValueType.INT32)
        return cls(ValueType.ARRAY, ARRAY_HEADER.pack(type, len(value)) + _encode_items(value, type))

    @property
    def item_type(self) -> ValueType:
        """The type of an array's items, or of the value itself."""
        return ValueType(ARRAY_HEADER.unpack_from(self.data)[0]) if self.type is ValueType.ARRAY else self.type

    @property
    def length(self) -> int | None:
        """The length of an array, read without decoding it, or None for other values."""
        return ARRAY_HEADER.unpack_from(self.data)[1] if self.type is ValueType.ARRAY else None

    @cached_property
    def decoded(self) -> Any:
        """The value as an int, float, bool, str or list."""
        return _decode_items(self.data, 0, self.type, 1)[0][0]

    def __str__(self) -> str:
        if (self.length or 0) > 8:
            return f"a list of {self.length} items"
        text = repr(self.decoded)
        return text if len(text) <= 80 else f"{text[:77]}..."


def _infer_type(items: Sequence[Any], integer_type: ValueType) -> ValueType:
    if not items or isinstance(items[0], str):
        return ValueType.STRING
    if isinstance(items[0], list | tuple):
        return ValueType.ARRAY
    if isinstance(items[0], bool):
        return ValueType.BOOL
    if not all(hasattr(item, "__index__") for item in items):
        return ValueType.FLOAT32
    if integer_type is ValueType.UINT32 and items[0] >= 0:
        return integer_type if items[0] < 1 << 32 else ValueType.UINT64
    return ValueType.INT32 if -(1 << 31) <= min(items) <= max(items) < 1 << 31 else ValueType.INT64


def _encode_items(items: Sequence[Any], type: ValueType) -> bytes:
    if type is ValueType.ARRAY:
        return b"".join(MetadataValue.encode(item).data for item in items)
    if type is ValueType.STRING:
        return b"".join(map(encode_string, items))
    return struct.pack(f"<{len(items)}{type.code}", *items)


def encode_string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return LENGTH.pack(len(data)) + data


def _decode_items(data: bytes, position: int, type: ValueType, count: int) -> tuple[list[Any], int]:
    """Decode `count` values at `position`, and return them with the end position. `read_header` checked the sizes."""
    if type.code:
        layout = struct.Struct(f"<{count}{type.code}")
        return list(layout.unpack_from(data, position)), position + layout.size
    items: list[Any] = []
    unpack_length = LENGTH.unpack_from
    if type is ValueType.STRING:
        for _ in range(count):
            start = position + 8
            position = start + unpack_length(data, position)[0]
            items.append(data[start:position].decode("utf-8", "surrogateescape"))
    else:
        for _ in range(count):
            item_type, length = ARRAY_HEADER.unpack_from(data, position)
            inner, position = _decode_items(data, position + ARRAY_HEADER.size, ValueType(item_type), length)
            items.append(inner)
    return items, position


class Metadata(Mapping[str, Any]):
    """An immutable mapping of GGUF keys to Python values, in file order.

    `|` and `without` return copies that keep each value's type and decode nothing. `dict(metadata)` decodes
    everything, including the vocabulary.
    """

    def __init__(self, values: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> None:
        self._values: dict[str, Any] = dict(values._values if isinstance(values, Metadata) else values)

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if isinstance(value, MetadataValue):
            return value.decoded
        return value.tolist() if hasattr(value, "dtype") else value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __or__(self, changes: Mapping[str, Any]) -> Metadata:
        """Merge in `changes`. An integer that replaces a number keeps that number's type if it fits."""
        values = dict(self._values)
        for key, new in Metadata(changes)._values.items():
            old = values.get(key)
            if type(new) is int and isinstance(old, MetadataValue) and old.type.code not in ("", "?"):
                with suppress(struct.error):
                    new = MetadataValue.encode(new, old.type)
            values[key] = new
        return Metadata(values)

    def __ror__(self, defaults: Mapping[str, Any]) -> Metadata:
        return Metadata(defaults) | self

    def without(self, *keys: str) -> Metadata:
        dropped = set(keys)
        return Metadata((key, value) for key, value in self._values.items() if key not in dropped)

    def get_encoded(self, key: str) -> MetadataValue:
        return MetadataValue.encode(self._values[key])

    def get_length(self, key: str) -> int | None:
        """Return the length of the array `key` without decoding it, or None if it is absent or not an array."""
        value = self._values.get(key)
        if isinstance(value, MetadataValue):
            return value.length
        return len(value) if isinstance(value, list | tuple | bytes) or getattr(value, "ndim", 0) else None  # type: ignore[arg-type]

    def list_entries(self) -> list[tuple[str, MetadataValue]]:
        return [(key, self.get_encoded(key)) for key in self]
