"""Decodes weights in MLX's affine layout."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from puna.formats.hub_quantized.codes import unpack_bits
from puna.formats.hub_quantized.pending import FLOAT_TYPES, PendingTensors, make_unsupported_method_error
from puna.formats.tensor import Tensor
from puna.formats.views import Floats, make_float_tensor
from puna.quant.types import GgmlType


def dequantize_mlx_affine(pending: PendingTensors, module: str, settings: Mapping[str, Any]) -> Tensor:
    """Dequantize MLX's layout: a row is a little-endian bit stream, and weight = code * scale + bias per group."""
    if settings.get("mode", "affine") != "affine":
        raise make_unsupported_method_error(pending.directory, f"MLX's mode {settings['mode']}")
    bits = settings.get("bits")
    group_size = settings.get("group_size")
    if type(bits) is not int or type(group_size) is not int or not 0 < bits <= 8 or group_size < 8 or group_size % 8:
        raise pending.make_corruption_error(
            f"config.json gives {module} no usable bits and group_size under `quantization`"
        )
    scales = pending.pop(f"{module}.scales")
    shape = (*scales.shape[:-1], scales.shape[-1] * group_size)
    codes = pending.pop(f"{module}.weight", math.prod(shape) * bits // 8)
    biases = pending.pop(f"{module}.biases")
    if (
        biases.shape != scales.shape
        or codes.row_count != scales.row_count
        or not {scales.type, biases.type} <= {*FLOAT_TYPES}
    ):
        raise pending.make_corruption_error(f"the codes, scales and biases of {module} do not match")

    def read_rows(first: int, count: int) -> Floats:
        values = unpack_bits(codes.read(first, count), bits)
        groups = values.reshape(count, -1, group_size).astype(np.float32)
        groups *= scales.read_floats(first, count)[..., None]
        groups += biases.read_floats(first, count)[..., None]
        return groups

    return make_float_tensor(shape, codes.origin, read_rows, scales.type is GgmlType.F32)
