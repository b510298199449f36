"""Writes a GGUF in streaming fashion. The output is deterministic."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from puna.errors import RequestError
from puna.formats.gguf import keys
from puna.formats.gguf.header import DEFAULT_ALIGNMENT, MAGIC, compute_padding, is_valid_alignment
from puna.formats.gguf.metadata import Metadata, MetadataValue, encode_string

if TYPE_CHECKING:
    from puna.formats.tensor import Tensor

Entries = Mapping[str, Any] | Sequence[tuple[str, MetadataValue]]  # a sequence may have duplicate keys


class Writable(Protocol):
    def write(self, data: bytes | memoryview, /) -> object: ...


def encode_header(metadata: Entries, tensors: Mapping[str, Tensor], version: int = 3) -> bytes:
    """Serialize everything before the tensor data, including padding. No tensor data is read."""
    entries = Metadata(metadata).list_entries() if isinstance(metadata, Mapping) else metadata
    alignment = _get_alignment(metadata)
    segments = [MAGIC, struct.pack("<IQQ", version, len(tensors), len(entries))]
    for key, value in entries:
        segments += [encode_string(key), struct.pack("<I", value.type), value.data]
    offset = 0
    for name, tensor in tensors.items():
        rank = len(tensor.shape)
        segments += [encode_string(name), struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.type, offset)]
        offset += tensor.nbytes + compute_padding(tensor.nbytes, alignment)
    segments.append(bytes(compute_padding(sum(map(len, segments)), alignment)))
    return b"".join(segments)


def compute_gguf_size(metadata: Entries, tensors: Mapping[str, Tensor]) -> int:
    alignment = _get_alignment(metadata)
    data_bytes = sum(tensor.nbytes + compute_padding(tensor.nbytes, alignment) for tensor in tensors.values())
    return len(encode_header(metadata, tensors)) + data_bytes


def write_gguf(
    out: Writable,
    metadata: Entries,
    tensors: Mapping[str, Tensor],
    *,
    on_chunk: Callable[[str, memoryview], None] | None = None,
    version: int = 3,
    pad_end: bool = True,
) -> None:
    """Write `tensors` in order, reading each with `iterate_chunks`. `out` need not be seekable.

    `on_chunk(name, data)` is called for each chunk written, for progress or checksums. `pad_end` pads the last tensor.
    """
    alignment = _get_alignment(metadata)
    padding_bytes = 0
    out.write(encode_header(metadata, tensors, version))
    for name, tensor in tensors.items():
        out.write(bytes(padding_bytes))
        for _, chunk in tensor.iterate_chunks():
            data = chunk.reshape(-1).data
            out.write(data)
            if on_chunk:
                on_chunk(name, data)
        padding_bytes = compute_padding(tensor.nbytes, alignment)
    if pad_end:
        out.write(bytes(padding_bytes))


def _get_alignment(metadata: Entries) -> int:
    alignment: int = Metadata(metadata).get(keys.ALIGNMENT, DEFAULT_ALIGNMENT)
    if not is_valid_alignment(alignment):
        raise RequestError(f"{keys.ALIGNMENT} is {alignment!r}. Set it to a power of two, such as 32.")
    return alignment
