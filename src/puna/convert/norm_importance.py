"""Estimates column importance for quantization from norm weights, without calibration data.

A norm scales each input of the following matmul by a gain, which also scales that column's quantization error.
"""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from puna.formats.gguf import keys
from puna.formats.tensor import Tensor

_NORMALIZED_INPUT_MATRIX = re.compile(r"(attn|ffn)_(?:q|k|v|qkv|(?:gate|up|gate_up)(?:_exps|_shexp)?)\.weight")
_MIN_IMPORTANCE = 0.05  # A small gain may only compensate for a large activation.


def estimate_norm_importance(name: str, tensors: Mapping[str, Tensor]) -> NDArray[np.float32] | None:
    """Return column weights of shape (1, columns) for tensor `name`, or None if its input is not a norm's output."""
    layer_index, local_name = keys.split_layer_name(name)
    match = _NORMALIZED_INPUT_MATRIX.fullmatch(local_name)
    if match and layer_index is not None:
        norm = tensors.get(f"{keys.format_layer_name(layer_index)}.{match[1]}_norm.weight")
    else:
        norm = (
            tensors.get(keys.OUTPUT_NORM_WEIGHT)
            if name == (keys.OUTPUT_WEIGHT if keys.OUTPUT_WEIGHT in tensors else keys.TOKEN_EMBD_WEIGHT)
            else None
        )
    if norm is None or norm.shape != tensors[name].shape[-1:]:
        return None
    squares = norm.read_floats().astype(np.float64) ** 2
    return (squares / squares.mean() + _MIN_IMPORTANCE).astype(np.float32) if 0 < squares.mean() < np.inf else None
