"""A tensor in a safetensors or PyTorch file."""

import numpy as np
from numpy.typing import NDArray

from puna.errors import UnsupportedError
from puna.formats.file_tensor import FileTensor
from puna.formats.open_file import OpenFile
from puna.quant.types import GgmlType

# ggml has no unsigned or 8-bit float types, so those map to the signed integer type of the same size.
_GGML_TYPES = {
    "F64": GgmlType.F64,
    "F32": GgmlType.F32,
    "F16": GgmlType.F16,
    "BF16": GgmlType.BF16,
    "C64": GgmlType.I64,
    **dict.fromkeys(("I64", "U64"), GgmlType.I64),
    **dict.fromkeys(("I32", "U32"), GgmlType.I32),
    **dict.fromkeys(("I16", "U16"), GgmlType.I16),
    **dict.fromkeys(("I8", "U8", "BOOL", "F8_E4M3", "F8_E5M2", "F8_E8M0"), GgmlType.I8),
}


class HubTensor(FileTensor):
    """`dtype` is the safetensors type name. A scalar gets the shape (1,)."""

    def __init__(self, file: OpenFile, offset: int, name: str, shape: tuple[int, ...], dtype: str) -> None:
        if dtype not in _GGML_TYPES:
            raise UnsupportedError(
                f"{file.path}: tensor {name} has the type {dtype:.20}, which puna cannot read. "
                "Use a copy of the model in BF16, F16 or F32."
            )
        super().__init__(file, offset, shape or (1,), _GGML_TYPES[dtype])
        self.dtype = dtype

    def read_bytes(self, start: int, count: int) -> NDArray[np.uint8]:
        """Read `count` bytes at byte offset `start` of the tensor, ignoring row boundaries."""
        assert 0 <= start <= self.nbytes - count
        return np.frombuffer(self.file.read(self.offset + start, count), np.uint8)
