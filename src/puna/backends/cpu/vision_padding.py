"""Pads a vision tower's MLP width with zeros, so that its second matmul can use the int16 kernel.

The towers of Qwen 3.5 and Gemma 3 have a width of 4304, and Qwen2.5-VL's of 3420. No block size divides those.
"""

from dataclasses import replace

import numpy as np

from puna.formats.tensor import Tensor
from puna.formats.views import ComputedTensor
from puna.graph.ops import GatedActivation, Linear
from puna.models.vision.build import VisionModel
from puna.quant.int16 import BLOCK_SIZES
from puna.quant.types import GgmlType

_PADDING_MULTIPLE = 128


def pad_mlp_widths(model: VisionModel) -> VisionModel:
    """Return an equivalent model. Nothing writes the added columns of a buffer, so they remain zero."""
    ops = model.graph.model_graph.ops
    widths = dict(model.graph.buffer_widths)
    tensors = dict(model.tensors)
    for buffer in {op.target for op in ops if isinstance(op, GatedActivation)}:
        readers = [op for op in ops if buffer in op.input_buffers]
        names = [matrix.weight for op in readers for matrix in op.matrices]
        is_float = all(tensors[name].type in (GgmlType.F16, GgmlType.BF16) for name in names)
        if widths[buffer] % min(BLOCK_SIZES) and is_float and all(isinstance(op, Linear) for op in readers):
            widths[buffer] += -widths[buffer] % _PADDING_MULTIPLE
            tensors |= {name: _pad_columns(tensors[name], widths[buffer]) for name in names}
    return replace(model, graph=replace(model.graph, buffer_widths=widths), tensors=tensors)


def _pad_columns(tensor: Tensor, width: int) -> Tensor:
    padding = (0, 0), (0, tensor.type.count_bytes(width) - tensor.row_bytes)
    return ComputedTensor(
        (tensor.row_count, width),
        tensor.origin,
        lambda first, count: np.pad(tensor.read(first, count), padding),
        tensor.type,
    )
