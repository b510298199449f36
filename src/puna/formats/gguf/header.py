"""Parses and validates a GGUF header: the metadata and the tensor infos."""

import math
import os
import struct
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from puna.errors import ModelFileError, UnsupportedError, UnsupportedTensorTypeError
from puna.formats.file_type import HEAD_BYTES, wrong_file_type_error
from puna.formats.gguf import keys
from puna.formats.gguf.metadata import ARRAY_HEADER, LENGTH, Metadata, MetadataValue, ValueType
from puna.quant.types import GgmlType
from puna.units import format_size

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32

MAX_HEADER_BYTES = 256_000_000
MAX_KEYS = 65_536
MAX_TENSORS = 131_072
MAX_NAME_BYTES = 65_535
MAX_ITEMS = 16_000_000  # the total over all arrays
MAX_INNER_LISTS = 65_536
MAX_NESTING = 4
MAX_DIMENSIONS = 4
MAX_EXTENT = 1 << 40
MAX_ALIGNMENT = 1 << 24
MAX_TYPE_ID = 1023  # forks of llama.cpp number their types in the hundreds

_INITIAL_READ_BYTES = 1 << 18
_U32 = struct.Struct("<I")


class Seekable(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def seek(self, offset: int, whence: int, /) -> int: ...


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in NumPy order, the reverse of the file's
    type: GgmlType
    offset: int  # from the start of the file

    @property
    def nbytes(self) -> int:
        return self.type.count_bytes(math.prod(self.shape))

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


@dataclass(frozen=True)
class GgufHeader:
    origin: str
    version: int
    entries: tuple[tuple[str, MetadataValue], ...]  # in file order, including duplicate keys
    tensor_infos: dict[str, TensorInfo]
    alignment: int
    data_offset: int
    size: int  # of the whole file, in bytes

    @cached_property
    def metadata(self) -> Metadata:
        """The metadata, with the first value of each duplicate key. See `conflicts`."""
        return Metadata((key, values[0]) for key, values in self._values_by_key.items())

    @property
    def duplicate_keys(self) -> list[str]:
        return [key for key, values in self._values_by_key.items() if len(values) > 1]

    @property
    def conflicts(self) -> dict[str, list[MetadataValue]]:
        """The distinct values of each duplicate key that has several. Numbers are compared by value, not by type."""
        distinct = {
            key: {value.decoded if value.type.code else value: value for value in self._values_by_key[key]}
            for key in self.duplicate_keys
        }
        return {key: list(values.values()) for key, values in distinct.items() if len(values) > 1}

    @cached_property
    def _values_by_key(self) -> dict[str, list[MetadataValue]]:
        values: dict[str, list[MetadataValue]] = {}
        for key, value in self.entries:
            values.setdefault(key, []).append(value)
        return values


def read_header(stream: Seekable, origin: str) -> GgufHeader:
    """Parse the header of `stream` with a few large reads, and check that all tensor data lies within the stream."""
    return _HeaderParser(stream, origin).parse()


def truncated_file_error(origin: object, size: int, expected_size: int, tensor_name: str) -> ModelFileError:
    return ModelFileError(
        f"{origin}: the file is incomplete: it has {size:,} bytes of {expected_size:,} "
        f"({format_size(expected_size - size)} missing), and the first tensor affected is {tensor_name}. "
        "The download or copy was probably interrupted; fetch the file again."
    )


def compute_padding(size: int, alignment: int) -> int:
    return -size % alignment


class _HeaderParser:
    def __init__(self, stream: Seekable, origin: str) -> None:
        self._stream = stream
        self._origin = origin
        self._size = stream.seek(0, os.SEEK_END)
        stream.seek(0, os.SEEK_SET)
        self._data = bytearray()
        self._position = 0
        self._item_count = 0
        self._nested_array_count = 0
        self._section = "its header"  # for error messages

    def parse(self) -> GgufHeader:
        self._fill_buffer(min(self._size, HEAD_BYTES))
        if not self._size or not MAGIC.startswith(self._data[:4]):
            raise wrong_file_type_error(self._origin, self._data[:HEAD_BYTES], "a GGUF model")
        self._read_bytes(4)
        version = self._read_version()
        tensor_count = self._check_limit(self._read_integer(LENGTH), MAX_TENSORS, "tensors")
        key_count = self._check_limit(self._read_integer(LENGTH), MAX_KEYS, "metadata keys")
        entries = tuple(self._read_entry() for _ in range(key_count))
        alignment = self._resolve_alignment(entries)
        self._section = "its list of tensors"
        relative_infos = [self._read_tensor_info(alignment) for _ in range(tensor_count)]
        data_offset = self._position + compute_padding(self._position, alignment)
        infos: dict[str, TensorInfo] = {}
        for info in relative_infos:
            if info.name in infos:
                raise self._make_corruption_error(f"tensor {info.name} appears twice")
            infos[info.name] = info._replace(offset=data_offset + info.offset)
        self._check_extents(sorted((info for info in infos.values() if info.nbytes), key=lambda info: info.offset))
        return GgufHeader(self._origin, version, entries, infos, alignment, data_offset, self._size)

    def _read_version(self) -> int:
        version = self._read_integer(_U32)
        if version not in (2, 3):
            description = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise UnsupportedError(
                f"{self._origin}: this is {description}, but puna supports only little-endian versions 2 and 3. "
                "Download a current GGUF of the model, or import its safetensors directory."
            )
        return version

    def _read_entry(self) -> tuple[str, MetadataValue]:
        self._section = "its metadata"
        key = self._read_name()
        self._section = f"its metadata, at {key[:100]!r}"
        type = self._parse_value_type(self._read_integer(_U32))
        start = self._position
        self._skip_values(type, 1, 0)
        with memoryview(self._data) as data:
            return key, MetadataValue(type, bytes(data[start : self._position]))

    def _skip_values(self, type: ValueType, count: int, depth: int) -> None:
        if type is ValueType.STRING:
            self._skip_strings(count)
        elif type is ValueType.ARRAY:
            self._check_limit(depth + 1, MAX_NESTING, "levels of lists")
            if depth:
                self._nested_array_count = self._check_limit(
                    self._nested_array_count + count, MAX_INNER_LISTS, "lists within lists"
                )
            for _ in range(count):
                item_type, length = ARRAY_HEADER.unpack(self._read_bytes(ARRAY_HEADER.size))
                self._item_count = self._check_limit(self._item_count + length, MAX_ITEMS, "list items")
                self._skip_values(self._parse_value_type(item_type), length, depth + 1)
        else:
            self._position += count * struct.calcsize(f"<{type.code}")
        self._fill_buffer(self._position)

    def _skip_strings(self, count: int) -> None:
        # This loop runs for every token of a vocabulary, so it relies on `struct` to detect the end of the buffer.
        position = self._position
        data = self._data
        unpack_length = LENGTH.unpack_from
        for _ in range(count):
            try:
                position += unpack_length(data, position)[0] + 8
            except struct.error, OverflowError:
                self._fill_buffer(position + 8)
                position += unpack_length(data, position)[0] + 8
        self._position = position

    def _resolve_alignment(self, entries: tuple[tuple[str, MetadataValue], ...]) -> int:
        values = [value for key, value in entries if key == keys.ALIGNMENT]
        for value in values:
            if not value.type.code or not is_valid_alignment(value.decoded):
                raise self._make_corruption_error(
                    f"{keys.ALIGNMENT} is {value}, not a power of two up to {MAX_ALIGNMENT:,}"
                )
            if value.decoded != values[0].decoded:
                raise self._make_corruption_error(f"{keys.ALIGNMENT} is given as both {values[0]} and {value}")
        return values[0].decoded if values else DEFAULT_ALIGNMENT

    def _read_tensor_info(self, alignment: int) -> TensorInfo:
        name = self._read_name()
        rank = self._check_limit(self._read_integer(_U32), MAX_DIMENSIONS, f"dimensions for tensor {name}")
        shape = tuple(reversed([self._read_integer(LENGTH) for _ in range(rank)])) or (1,)
        self._check_limit(math.prod(filter(None, shape)), MAX_EXTENT, f"values in tensor {name}")
        type_id = self._read_integer(_U32)
        offset = self._read_integer(LENGTH)
        if type_id > MAX_TYPE_ID:
            raise self._make_corruption_error(f"tensor {name} has the invalid type {type_id}")
        try:
            type = GgmlType(type_id)
        except ValueError:
            raise UnsupportedTensorTypeError(
                f"{self._origin}: tensor {name} has the unsupported type {type_id}, which is obsolete, too new or "
                "from a fork of llama.cpp. Download another quantization of the model."
            ) from None
        if shape[-1] % type.block_weights:
            raise self._make_corruption_error(
                f"tensor {name} has rows of {shape[-1]}, not a multiple of the {type.name} block size"
            )
        if not shape[-1] and math.prod(shape[:-1]) > MAX_ITEMS:
            raise self._make_corruption_error(f"tensor {name} has the shape {shape}")
        if offset % alignment:
            raise self._make_corruption_error(f"tensor {name} does not start at a multiple of {alignment} bytes")
        return TensorInfo(name, shape, type, offset)

    def _check_extents(self, sorted_infos: list[TensorInfo]) -> None:
        for previous, following in pairwise(sorted_infos):
            if previous.end > following.offset:
                raise self._make_corruption_error(f"tensors {previous.name} and {following.name} overlap")
        for info in sorted_infos:
            if info.end > self._size:
                raise truncated_file_error(self._origin, self._size, sorted_infos[-1].end, info.name)

    def _parse_value_type(self, type_id: int) -> ValueType:
        if type_id > max(ValueType):
            raise self._make_corruption_error(f"there is a value of the unknown type {type_id} in {self._section}")
        return ValueType(type_id)

    def _read_name(self) -> str:
        length = self._check_limit(self._read_integer(LENGTH), MAX_NAME_BYTES, "bytes for one name")
        try:
            return self._read_bytes(length).decode()
        except UnicodeDecodeError:
            raise self._make_corruption_error(f"a name in {self._section} is not valid UTF-8") from None

    def _read_integer(self, layout: struct.Struct) -> int:
        return int(layout.unpack(self._read_bytes(layout.size))[0])

    def _read_bytes(self, size: int) -> bytearray:
        self._position += size
        self._fill_buffer(self._position)
        return self._data[self._position - size : self._position]

    def _fill_buffer(self, end: int) -> None:
        """Buffer at least the first `end` bytes of the stream. The buffer grows geometrically."""
        if end <= len(self._data):
            return
        self._check_limit(end, MAX_HEADER_BYTES, "bytes of header")
        target = min(max(end, len(self._data) * 3 // 2, _INITIAL_READ_BYTES), self._size, MAX_HEADER_BYTES)
        while end <= target and len(self._data) < target:
            chunk = self._stream.read(target - len(self._data))
            if not chunk:
                break
            self._data += chunk
        if end > len(self._data):
            raise ModelFileError(
                f"{self._origin}: the file is incomplete: it ends after {self._size:,} bytes, inside {self._section}. "
                "The download or copy was probably interrupted; fetch the file again."
            )

    def _check_limit(self, count: int, limit: int, description: str) -> int:
        if count > limit:
            raise self._make_corruption_error(
                f"it claims {count:,} {description} in {self._section}, and the limit is {limit:,}"
            )
        return count

    def _make_corruption_error(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self._origin}: the file is corrupt: {cause}. Fetch or convert it again.")


def is_valid_alignment(value: Any) -> bool:
    return type(value) is int and 0 < value <= MAX_ALIGNMENT and value.bit_count() == 1
