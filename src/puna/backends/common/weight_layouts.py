"""Lists the weight matrices of a graph, and computes the panel layout of each."""

from collections.abc import Iterator, Mapping

from puna.backends.common.panels import PanelLayout, get_panel_rows
from puna.errors import UnsupportedError
from puna.formats.tensor import Tensor
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import LinearWeight
from puna.jit import Isa
from puna.quant.registry import FORMATS
from puna.quant.types import GgmlType

MatrixKey = tuple[str, range | None]  # a tensor's name, and the matrix's rows within it (within each expert, for MoE)


def iterate_matrices(graph: ModelGraph) -> Iterator[tuple[LinearWeight, bool]]:
    """Yield each matrix in order of use, and whether it is a stack of MoE experts."""
    for op in graph.ops:
        for matrix in op.matrices:
            yield matrix, op.has_stacked_matrices


def get_matrix_layouts(graph: ModelGraph, tensors: Mapping[str, Tensor], isa: Isa) -> dict[MatrixKey, PanelLayout]:
    """Return the layout of each matrix on `isa`. Unquantized types that have no kernel are stored as F32."""
    matrix_layouts = {}
    for matrix, is_stacked in iterate_matrices(graph):
        tensor = tensors[matrix.weight]
        if tensor.type not in FORMATS and tensor.type.block_weights > 1:
            raise UnsupportedError(
                f"{tensor.origin}: tensor {matrix.weight} has type {tensor.type.name}, unsupported for weights. "
                "Use a file with another quantization."
            )
        matrix_count = tensor.shape[0] if is_stacked else 1
        row_count = len(matrix.rows) if matrix.rows else tensor.row_count // matrix_count
        format = FORMATS.get(tensor.type, FORMATS[GgmlType.F32])
        matrix_layouts[matrix.weight, matrix.rows] = PanelLayout(
            format, row_count, tensor.shape[-1], get_panel_rows(isa), matrix_count
        )
    return matrix_layouts
