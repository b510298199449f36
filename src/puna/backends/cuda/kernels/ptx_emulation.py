"""NumPy equivalents of `ptx_instructions`, since Triton's interpreter cannot run PTX."""

from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import TensorHandle

_BYTE_SHIFTS = 8 * np.arange(4)


def _to_tensor(values: NDArray[Any]) -> tl.tensor:
    element = tl.float32 if values.dtype == np.float32 else tl.int32
    handle = TensorHandle(np.ascontiguousarray(values), element)
    return tl.tensor(handle, tl.block_type(element, list(values.shape)))


def _unpack_f16(*words: tl.tensor) -> NDArray[np.float32]:
    return np.stack([word.handle.data for word in words], 1).view(np.float16).astype(np.float32)


def _pack_f16(halves: NDArray[Any]) -> tl.tuple:
    return tuple(map(_to_tensor, halves.astype(np.float16).view(np.int32).T))


def permute_bytes(low: tl.tensor, high: tl.tensor, choices: tl.tensor) -> tl.tensor:
    table = np.stack([low.handle.data, high.handle.data], 1).view(np.uint8)
    picked = np.take_along_axis(table, choices.handle.data[:, None] >> _BYTE_SHIFTS // 2 & 7, 1)
    return _to_tensor(picked.view(np.int32)[:, 0])


def splat_f16x2(value: tl.tensor) -> tl.tensor:
    return _pack_f16(np.stack([value.handle.data] * 2, 1))[0]


def dequantize_f16x2(codes: tl.tensor, zero: tl.tensor, scale: tl.tensor, offset: tl.tensor) -> tl.tuple:
    values = (codes.handle.data[:, None] >> _BYTE_SHIFTS & 255) + 1024 - _unpack_f16(zero, zero)
    return _pack_f16(values * _unpack_f16(scale, scale) + _unpack_f16(offset, offset))


def multiply_tile(upper: tl.tuple, lower: tl.tuple, first: tl.tensor, second: tl.tensor, sums: tl.tuple) -> tl.tuple:
    inputs = _unpack_f16(first, second).reshape(-1, 8, 16).transpose(0, 2, 1)
    products = np.hstack([(_unpack_f16(*row).reshape(-1, 8, 16) @ inputs).reshape(-1, 2) for row in (upper, lower)])
    return tuple(_to_tensor(sums[index].handle.data + products[:, index]) for index in range(4))


def load_four_words(pointers: tl.tensor) -> tl.tuple:
    return tuple(tl.load(pointers.to(tl.pointer_type(tl.int32)) + index) for index in range(4))


def _do_nothing(*_: object) -> None:
    pass


prefetch = launch_dependents = wait_for_previous = _do_nothing
