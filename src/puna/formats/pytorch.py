"""Reads tensors saved by `torch.save`, in the zip or legacy format, without executing any pickled code."""

import math
import struct
import zipfile
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

from puna.errors import ModelFileError, UnsupportedError
from puna.formats import safe_pickle, views
from puna.formats.file_type import HEAD_BYTES, FileType, detect_file_type, wrong_file_type_error
from puna.formats.gguf.header import truncated_file_error
from puna.formats.hub_tensor import HubTensor
from puna.formats.open_file import OpenFile
from puna.formats.safe_pickle import Call, Global, PersistentId
from puna.formats.tensor import Tensor

MAX_PICKLE_BYTES = 32_000_000

_DTYPES = {
    "torch.DoubleStorage": ("F64", 8),
    "torch.FloatStorage": ("F32", 4),
    "torch.HalfStorage": ("F16", 2),
    "torch.BFloat16Storage": ("BF16", 2),
    "torch.LongStorage": ("I64", 8),
    "torch.IntStorage": ("I32", 4),
    "torch.ShortStorage": ("I16", 2),
    "torch.CharStorage": ("I8", 1),
    "torch.ByteStorage": ("U8", 1),
    "torch.BoolStorage": ("BOOL", 1),
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # a zip local file header: the lengths of the name and the extra field


class _TensorLayout(NamedTuple):
    storage: str
    dtype: str
    item_size: int
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_pytorch(path: Path) -> dict[str, Tensor]:
    file = OpenFile(path)
    head = file.read(0, HEAD_BYTES)
    file_type = detect_file_type(head)
    if file_type not in (FileType.ZIP, FileType.PICKLE):
        raise wrong_file_type_error(path, head, "a PyTorch file")
    try:
        layouts, storages = _read_zip(file) if file_type is FileType.ZIP else _read_legacy(file)
        return {name: _build_tensor(file, name, layout, storages) for name, layout in layouts.items()}
    except (ValueError, zipfile.BadZipFile, struct.error, NotImplementedError, OSError) as error:
        raise ModelFileError(
            f"{path}: the file is incomplete or corrupt: {error}. Fetch it again, or use the model's safetensors."
        ) from None


def _read_zip(file: OpenFile) -> tuple[dict[str, _TensorLayout], dict[str, range]]:
    """Return the tensor layouts by name, and the byte range of each storage by key."""
    with file.open_stream() as stream, zipfile.ZipFile(stream) as archive:
        entries = archive.infolist()
    extents = {}
    for entry in entries:
        if entry.compress_type != zipfile.ZIP_STORED:
            raise wrong_file_type_error(file.path, b"PK\x03\x04", "weights as torch.save writes them")
        lengths = _LOCAL_HEADER.unpack(file.read(entry.header_offset, _LOCAL_HEADER.size))
        start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        extents[entry.filename.partition("/")[2]] = range(start, min(start + entry.file_size, file.size))

    def read(name: str) -> bytearray:
        extent = extents.get(name, range(0))
        return file.read(extent.start, min(len(extent), MAX_PICKLE_BYTES))

    if read("byteorder") == b"big":
        raise UnsupportedError(f"{file.path}: the file is big-endian. Save the model as safetensors.")
    layouts = _parse_layouts(file.path, safe_pickle.load(BytesIO(read("data.pkl"))))
    return layouts, {name.removeprefix("data/"): extent for name, extent in extents.items()}


def _read_legacy(file: OpenFile) -> tuple[dict[str, _TensorLayout], dict[str, range]]:
    """Like `_read_zip`, for the legacy format: five pickles, then each storage as an element count and its data."""
    stream = BytesIO(file.read(0, MAX_PICKLE_BYTES))
    _magic, _version, _system, state, keys = (safe_pickle.load(stream) for _ in range(5))
    layouts = _parse_layouts(file.path, state)
    tensor_names = {layout.storage: name for name, layout in layouts.items()}
    if not isinstance(keys, list) or not all(isinstance(key, str) and key in tensor_names for key in keys):
        raise ValueError("its list of storages does not match its tensors")
    storages = {}
    offset = stream.tell()
    for key in keys:
        end = offset + 8 + int.from_bytes(file.read(offset, 8), "little") * layouts[tensor_names[key]].item_size
        if end > file.size:
            raise truncated_file_error(file.path, file.size, end, tensor_names[key])
        storages[key] = range(offset + 8, end)
        offset = end
    return layouts, storages


def _parse_layouts(path: Path, state: Any) -> dict[str, _TensorLayout]:
    if isinstance(state, dict):
        # Training checkpoints nest the state dict under one of these keys, next to other training state.
        keys = ("state_dict", "model_state_dict", "model", "module")
        state = next((state[key] for key in keys if isinstance(state.get(key), dict)), state)
    if not isinstance(state, dict):
        raise _make_non_tensor_error(path, "the file", state)
    return {name: _parse_layout(path, name, value) for name, value in state.items()}


def _parse_layout(path: Path, name: str, value: Any) -> _TensorLayout:
    match value:
        case Call(
            Global("torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state"), (inner, *_)
        ):
            value = inner
    match value:
        case Call(
            Global("torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor"),
            (PersistentId(("storage", Global(storage_type), str(key), *_)), start, tuple(shape), tuple(strides), *_),
        ) if storage_type in _DTYPES:
            numbers = (start, *shape, *strides)
            if not len(shape) == len(strides) <= 8 or not all(type(n) is int and 0 <= n < 1 << 40 for n in numbers):
                raise ValueError(f"tensor {name} has an impossible shape")
            return _TensorLayout(key, *_DTYPES[storage_type], start, shape, strides)
    raise _make_non_tensor_error(path, f"its entry {name}", value)


def _make_non_tensor_error(path: Path, location: str, value: Any) -> UnsupportedError:
    is_call = isinstance(value, Call) and isinstance(value.function, Global)
    description = f"a call to {value.function.name:.100}" if is_call else f"a {type(value).__name__}"
    return UnsupportedError(
        f"{path}: {location} is {description}, not plain tensor data, and puna runs no pickled code. "
        "If you trust the file, load it yourself and save the model as safetensors."
    )


def _build_tensor(file: OpenFile, name: str, layout: _TensorLayout, storages: dict[str, range]) -> Tensor:
    extent = storages.get(layout.storage, range(0))
    shape = layout.shape
    strides = layout.strides
    if (layout.start + math.prod(shape)) * layout.item_size > len(extent):
        raise ValueError(f"the data of tensor {name} is missing")
    offset = extent.start + layout.start * layout.item_size
    if _is_contiguous(shape, strides):
        return HubTensor(file, offset, name, shape, layout.dtype)
    if len(shape) == 2 and _is_contiguous(shape[::-1], strides[::-1]):
        return views.transpose(HubTensor(file, offset, name, shape[::-1], layout.dtype))
    raise UnsupportedError(
        f"{file.path}: tensor {name} is a strided view of another. Save the model as safetensors, and import that."
    )


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return all(size <= 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
