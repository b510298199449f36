"""Helpers that write modified or corrupt copies of a GGUF."""

import gguf
import numpy as np

from puna.formats.gguf import read_gguf, write_gguf
from puna.formats.tensor import Tensor
from puna.quant.types import GgmlType


class RawTensor(Tensor):
    def __init__(self, data, type, shape):
        super().__init__(tuple(shape), type, "memory")
        self.data = np.ascontiguousarray(data).view(np.uint8).reshape(self.row_count, -1)

    def read_into(self, first_row, out):
        out[:] = self.data[first_row : first_row + len(out)]


def quantize_reference(values, type):
    """Quantize with the gguf package, independently of puna."""
    return RawTensor(gguf.quantize(values, gguf.GGMLQuantizationType[type.name]), type, values.shape)


def dequantize_reference(tensor):
    return gguf.dequantize(tensor.read(), gguf.GGMLQuantizationType[tensor.type.name]).reshape(tensor.shape)


def rewrite_gguf(source, path, metadata=None, tensors=None, duplicate_entries=(), **options):
    """Copy `source` to `path` with `metadata` and `tensors` set, and `duplicate_entries` appended unchanged."""
    file = read_gguf(source)
    with path.open("wb") as out:
        write_gguf(
            out,
            [*(file.metadata | (metadata or {})).list_entries(), *duplicate_entries],
            file.tensors | (tensors or {}),
            **options,
        )
    return path


def write_q8_0_copy(source, path):
    tensors = read_gguf(source).tensors
    matrices = {
        name: quantize_reference(dequantize_reference(tensor), GgmlType.Q8_0)
        for name, tensor in tensors.items()
        if tensor.row_count > 1
    }
    return rewrite_gguf(source, path, tensors=matrices)


def overwrite_tensor_bytes(source, path, tensor_name, offset, data):
    """Copy `source` to `path` with `data` written at byte `offset` of a tensor."""
    contents = bytearray(source.read_bytes())
    start = read_gguf(source).tensor_infos[tensor_name].offset + offset
    contents[start : start + len(data)] = data
    path.write_bytes(contents)
    return path


def flip_tensor_bit(source, path, tensor_name, offset, bit=0):
    byte = read_gguf(source).tensors[tensor_name].read().reshape(-1)[offset]
    return overwrite_tensor_bytes(source, path, tensor_name, offset, bytes([byte ^ 1 << bit]))
