"""Decodes weights quantized by bitsandbytes: NF4, FP4 and LLM.int8."""

import math

import msgspec
import numpy as np
from numpy.typing import NDArray

from puna.formats.hub_quantized.pending import PendingTensors, make_unsupported_method_error
from puna.formats.hub_tensor import HubTensor
from puna.formats.tensor import Tensor
from puna.formats.views import Floats, make_float_tensor


class _Bnb4BitState(msgspec.Struct):
    blocksize: int
    shape: tuple[int, ...]
    dtype: str
    nested_blocksize: int = 0
    nested_offset: float = 0.0


def _gather_f32(tensor: HubTensor, index: NDArray[np.int64]) -> Floats:
    """Read the F32 elements at the sorted, flat positions `index`."""
    span = tensor.read_bytes(4 * int(index[0]), 4 * int(index[-1] - index[0] + 1))
    return np.asarray(span.view(np.float32).take(index - index[0]))


def dequantize_bnb_4bit(pending: PendingTensors, name: str, state_name: str) -> Tensor:
    """Dequantize NF4 or FP4: each code indexes a 16-level table, and each block of the flat matrix has a scale."""
    try:
        state_tensor = pending.pop(state_name)
        state_json = state_tensor.read_bytes(0, min(state_tensor.nbytes, 1 << 16)).tobytes()
        state = msgspec.json.decode(state_json, type=_Bnb4BitState)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise pending.make_corruption_error(f"{state_name} cannot be read ({error})") from None
    is_nested = f"{name}.nested_absmax" in pending.tensors  # double quantization
    block_size = state.blocksize
    if (
        min(state.shape, default=0) < 1
        or not 0 < block_size <= 1 << 16
        or block_size % 2
        or (state.nested_blocksize > 0) != is_nested
    ):
        raise pending.make_corruption_error(f"{state_name} has an impossible shape or block size")
    size = math.prod(state.shape)
    width = state.shape[-1]
    block_count = -(-size // block_size)
    codes = pending.pop(name, -(-size // 2))
    levels = pending.pop(f"{name}.quant_map", 4 * 16).read_floats()[0]
    byte_levels = np.stack([levels.repeat(16), np.tile(levels, 16)], axis=1)  # the high nibble comes first
    scales = pending.pop(f"{name}.absmax", block_count if is_nested else 4 * block_count)
    if is_nested:
        scale_levels = pending.pop(f"{name}.nested_quant_map", 4 * 256).read_floats()[0]
        scale_scales = pending.pop(f"{name}.nested_absmax", 4 * -(-block_count // state.nested_blocksize))

    def read_rows(first: int, count: int) -> Floats:
        start = first * width
        stop = (first + count) * width
        index = np.arange(start // block_size, -(-stop // block_size))
        if is_nested:
            block_scales = scale_levels[scales.read_bytes(int(index[0]), len(index))]
            block_scales *= _gather_f32(scale_scales, index // state.nested_blocksize)
            block_scales += np.float32(state.nested_offset)
        else:
            block_scales = _gather_f32(scales, index)
        base = int(index[0]) * block_size
        values = byte_levels.take(codes.read_bytes(base // 2, -(-(stop - base) // 2)), axis=0).reshape(-1)
        values *= block_scales.repeat(block_size)[: len(values)]
        return np.asarray(values[start - base : stop - base], np.float32)

    return make_float_tensor(state.shape, codes.origin, read_rows, state.dtype == "float32")


def dequantize_bnb_8bit(pending: PendingTensors, module: str, keep_f32: bool) -> Tensor:
    """Dequantize LLM.int8: each row was scaled so that its largest magnitude is 127."""
    codes = pending.pop(f"{module}.weight")
    scales = pending.pop(f"{module}.SCB", 4 * codes.row_count)
    if codes.dtype != "I8":
        raise pending.make_corruption_error(f"tensor {module}.weight is {codes.dtype}, not I8")
    if f"{module}.weight_format" in pending.tensors and pending.pop(f"{module}.weight_format").read().any():
        raise make_unsupported_method_error(pending.directory, "one of bitsandbytes' obsolete tiled layouts")

    def read_rows(first: int, count: int) -> Floats:
        row_scales = _gather_f32(scales, np.arange(first, first + count)) / np.float32(127)
        values = codes.read(first, count).view(np.int8).astype(np.float32)
        values *= row_scales[:, None]
        return values

    return make_float_tensor(codes.shape, codes.origin, read_rows, keep_f32)
