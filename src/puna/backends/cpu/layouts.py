"""Chooses the layout of each matrix on the CPU, where float weights become block-scaled int16 if that is faster."""

from collections.abc import Mapping
from dataclasses import replace

from puna import settings
from puna.backends.common.panels import PanelLayout
from puna.backends.common.weight_layouts import MatrixKey, get_matrix_layouts
from puna.formats.tensor import Tensor
from puna.graph.model_graph import ModelGraph, Task
from puna.graph.ops import Embed
from puna.jit import Isa
from puna.quant.format import FloatFormat
from puna.quant.int16 import BLOCK_SIZES, Int16Format
from puna.quant.types import GgmlType


def uses_int16(isa: Isa) -> bool:
    """Return whether float weights are converted. Only x86 multiplies pairs of int16 in one instruction."""
    return isa.targets_feature("ssse3") and not settings.is_float_matmul_forced()


def choose_layouts(graph: ModelGraph, tensors: Mapping[str, Tensor], isa: Isa) -> dict[MatrixKey, PanelLayout]:
    """Return the layout of each matrix. A decoder's F32 weights, and pure lookup tables, keep their type."""
    layouts = get_matrix_layouts(graph, tensors, isa)
    if not uses_int16(isa):
        return layouts
    keys = {(matrix.weight, matrix.rows) for op in graph.ops if not isinstance(op, Embed) for matrix in op.matrices}
    for key in keys:
        layout = layouts[key]
        block_size = next((size for size in BLOCK_SIZES if layout.columns % size == 0), None)
        is_f32_decoder = layout.format.type is GgmlType.F32 and graph.task is Task.GENERATE
        if isinstance(layout.format, FloatFormat) and block_size and not is_f32_decoder:
            layouts[key] = replace(layout, format=Int16Format(block_size), source_type=layout.format.type)
    return layouts
