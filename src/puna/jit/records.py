"""Structs of 64-bit fields, which pass arguments from Python to kernels."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from puna.jit.types import F32, I64, U8, Type
from puna.jit.values import Pointer, Value


class PackedRecords:
    """A contiguous array of records. It holds references to the objects that their fields point to."""

    def __init__(self, words: NDArray[np.int64], keepalive: Sequence[object]) -> None:
        self.words = words
        self._keepalive = keepalive
        self.address: int = words.ctypes.data

    @classmethod
    def concatenate(cls, records: Sequence[PackedRecords]) -> PackedRecords:
        return cls(np.concatenate([record.words for record in records]), records)


def get_address(target: Any) -> int:
    """Return the address of an array, `PackedRecords` or `CompiledKernel`. An integer is unchanged, and None is 0."""
    if isinstance(target, np.ndarray):
        return int(target.ctypes.data)
    return int(getattr(target, "address", target or 0))


class Field:
    index: int

    def __set_name__(self, record: type[Record], name: str) -> None:
        self.index = len(record.fields)
        record.fields = record.fields | {name: self}

    def encode(self, value: Any) -> int:
        return get_address(value)


class IntField(Field):
    def __get__(self, record: Record, owner: object) -> Value:
        return record.words[self.index]

    def __set__(self, record: Record, value: Value | int) -> None:
        record.words[self.index] = value


class FloatField(Field):
    def __get__(self, record: Record, owner: object) -> Value:
        return (record.words + self.index).cast(F32)[0]

    def encode(self, value: Any) -> int:
        return int(np.float32(value or 0).view(np.uint32))


class PointerField(Field):
    def __init__(self, element: Type = U8) -> None:
        self.element = element

    def __get__(self, record: Record, owner: object) -> Pointer:
        return Pointer.from_address(record.words[self.index], self.element)


class Record:
    """Subclasses declare fields. In a kernel, `Subclass(pointer, index)` is one record; each field access is a load."""

    fields: ClassVar[dict[str, Field]] = {}

    def __init__(self, pointer: Pointer, index: Value | int = 0) -> None:
        self.words = pointer.cast(I64) + index * len(self.fields)

    @classmethod
    def from_address(cls, address: Value) -> Self:
        return cls(Pointer.from_address(address))

    @classmethod
    def pack(cls, **values: object) -> PackedRecords:
        """Build one record in memory. Omitted fields are zero."""
        assert values.keys() <= cls.fields.keys(), values.keys() - cls.fields.keys()
        words = [field.encode(values[name]) if name in values else 0 for name, field in cls.fields.items()]
        return PackedRecords(np.array(words, np.int64), list(values.values()))
