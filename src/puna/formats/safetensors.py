"""Parses and validates a safetensors header. Tensor data is read lazily."""

import math
from itertools import pairwise
from pathlib import Path

import msgspec

from puna.errors import ModelFileError
from puna.formats.file_type import HEAD_BYTES, FileType, detect_file_type, wrong_file_type_error
from puna.formats.gguf.header import MAX_EXTENT, truncated_file_error
from puna.formats.hub_tensor import HubTensor
from puna.formats.open_file import OpenFile

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_TENSORS = 500_000
MAX_DIMENSIONS = 8


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_safetensors(path: Path) -> dict[str, HubTensor]:
    """Return the tensors by name, ordered by file offset."""
    file = OpenFile(path)
    head = file.read(0, HEAD_BYTES)
    if detect_file_type(head) is not FileType.SAFETENSORS:
        raise wrong_file_type_error(path, head, "a safetensors file")
    header_bytes = int.from_bytes(head[:8], "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise _make_corruption_error(
            path, f"it claims {header_bytes:,} bytes of header, and the limit is {MAX_HEADER_BYTES:,}"
        )
    if 8 + header_bytes > file.size:
        raise ModelFileError(
            f"{path}: the file is incomplete: it ends after {file.size:,} bytes, inside its header. "
            "The download or copy was probably interrupted; fetch the file again."
        )
    entries = sorted(_parse_entries(path, file.read(8, header_bytes)).items(), key=lambda item: item[1].data_offsets)
    tensors = {name: _build_tensor(file, 8 + header_bytes, name, entry) for name, entry in entries}
    for (first_name, first), (second_name, second) in pairwise(entries):
        if first.data_offsets[1] > second.data_offsets[0]:
            raise _make_corruption_error(path, f"tensors {first_name} and {second_name} overlap")
    for name, tensor in tensors.items():
        if tensor.offset + tensor.nbytes > file.size:
            raise truncated_file_error(path, file.size, 8 + header_bytes + entries[-1][1].data_offsets[1], name)
    return tensors


def _parse_entries(path: Path, header: bytearray) -> dict[str, _Entry]:
    try:
        fields = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        fields.pop("__metadata__", None)
        if len(fields) > MAX_TENSORS:
            raise _make_corruption_error(path, f"it claims {len(fields):,} tensors, and the limit is {MAX_TENSORS:,}")
        return {name: msgspec.json.decode(field, type=_Entry) for name, field in fields.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _make_corruption_error(path, f"its header cannot be read ({error})") from None


def _build_tensor(file: OpenFile, data_offset: int, name: str, entry: _Entry) -> HubTensor:
    start, end = entry.data_offsets
    shape = entry.shape
    if len(shape) > MAX_DIMENSIONS:
        raise _make_corruption_error(
            file.path, f"tensor {name} has {len(shape)} dimensions, and the limit is {MAX_DIMENSIONS}"
        )
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_EXTENT or not 0 <= start <= end < 1 << 63:
        raise _make_corruption_error(file.path, f"tensor {name} has an impossible shape or data_offsets")
    tensor = HubTensor(file, data_offset + start, name, shape, entry.dtype)
    if end - start != tensor.nbytes:
        raise _make_corruption_error(
            file.path, f"tensor {name} has {end - start:,} bytes, and its shape needs {tensor.nbytes:,}"
        )
    return tensor


def _make_corruption_error(path: Path, cause: str) -> ModelFileError:
    return ModelFileError(f"{path}: the file is corrupt: {cause}. Fetch or save it again.")
