"""Uploads a model graph's weights in their stored format. Quantized rows are interleaved in panels of 32."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.backends.common.panels import PackedMatrix, PanelLayout, get_panel_rows
from puna.backends.common.weight_layouts import MatrixKey, get_matrix_layouts
from puna.backends.cuda.device import Device, Pointer
from puna.backends.cuda.tracing import trace_decoder
from puna.formats.tensor import Tensor
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import LinearWeight
from puna.jit.isa import ISAS
from puna.quant.dequantize import dequantize
from puna.quant.format import BlockQuantFormat, QuantFormat
from puna.quant.registry import FORMATS
from puna.quant.types import GgmlType

_LAYOUT_ISA = ISAS["avx512"].as_emulated()  # its panels have 32 rows, one per thread of a warp
PANEL_ROWS = get_panel_rows(_LAYOUT_ISA)
_FLOAT_TYPES = {GgmlType.F32: "fp32", GgmlType.F16: "fp16", GgmlType.BF16: "u16"}
_MIN_SPAN = 128
_SLAB_ROWS = 128 * PANEL_ROWS  # interleaved at a time


@dataclass(frozen=True)
class FormatConfig:
    """The compile-time constants of a weight format. A float type is a block of one weight."""

    block_weights: int
    block_bytes: int
    is_bf16: bool
    zero_point: int
    span: int  # weights per row that a thread of `matmul_fused_dequant` loads per iteration


class DeviceWeight(NamedTuple):
    layout: PanelLayout
    data: Pointer
    table: Pointer  # the lookup table of the format's decoder

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.layout.format, BlockQuantFormat)

    @property
    def blocks_per_row(self) -> int:
        return self.layout.columns // self.layout.format.type.block_weights

    @property
    def span(self) -> int:
        return max(self.layout.format.type.block_weights, _MIN_SPAN)

    def get_constants(self, paired: bool = False) -> dict[str, Any]:
        format = self.layout.format
        type = self.layout.format.type
        decoder = None
        zero_point = 0
        if isinstance(format, BlockQuantFormat):
            decoder = trace_decoder(format)
            zero_point = format.zero_point
        config = FormatConfig(type.block_weights, type.block_bytes, type is GgmlType.BF16, zero_point, self.span)
        read = decoder and (decoder.read_pair if paired else decoder.read)
        return {"FORMAT": config, "READ": read, "DECODE": decoder and decoder.decode}


def _get_matrix_bytes(layout: PanelLayout) -> int:
    """Return one matrix's size. Float matrices keep the file's row-major layout, with no panel padding."""
    if isinstance(layout.format, BlockQuantFormat):
        return layout.matrix_bytes
    return layout.rows * layout.format.type.count_bytes(layout.columns)


class DeviceWeights:
    """Allocates matrices on construction and vectors on first use. `load` then uploads them all."""

    def __init__(self, graph: ModelGraph, tensors: Mapping[str, Tensor], device: Device) -> None:
        self._tensors = tensors
        self._device = device
        self.get_vector = functools.cache(self._get_vector)
        self.get_bias = functools.cache(self._get_bias)
        self._pending_vectors: list[tuple[Pointer, Callable[[], NDArray[np.float32]]]] = []
        self._matrices: dict[MatrixKey, DeviceWeight] = {}
        self.total_bytes = 0
        get_table = functools.cache(self._upload_table)
        matrix_layouts = get_matrix_layouts(graph, tensors, _LAYOUT_ISA)
        self.zeros = device.allocate(
            max((layout.rows * layout.matrix_count for layout in matrix_layouts.values()), default=1)
        )
        for key, layout in matrix_layouts.items():
            size = layout.matrix_count * _get_matrix_bytes(layout)
            data = device.allocate(size, "u8").cast(_FLOAT_TYPES.get(layout.format.type, "u8"))
            self._matrices[key] = DeviceWeight(layout, data, get_table(layout.format))
            self.total_bytes += size

    def load(self) -> None:
        while self._pending_vectors:
            pointer, read_values = self._pending_vectors.pop()
            self._device.write(pointer.address, read_values())
        for name in dict.fromkeys(name for name, _ in self._matrices):
            self._upload_tensor(name)

    def get_matrix(self, matrix: LinearWeight) -> DeviceWeight:
        return self._matrices[matrix.weight, matrix.rows]

    def get_element_count(self, name: str | None) -> int:
        return math.prod(self._tensors[name].shape) if name else 0

    def _upload_tensor(self, name: str) -> None:
        tensor = self._tensors[name]
        rows = np.empty((tensor.row_count, tensor.row_bytes), np.uint8)
        for first, chunk in tensor.iterate_chunks():
            rows[first : first + len(chunk)] = chunk
        rows = rows if tensor.type in FORMATS else dequantize(tensor.type, rows).view(np.uint8)
        for (tensor_name, row_range), weight in self._matrices.items():
            if tensor_name != name:
                continue
            layout = weight.layout
            matrices = rows.reshape(layout.matrix_count, -1, rows.shape[-1])[:, _to_slice(row_range)]
            for index, matrix in enumerate(matrices):
                start = weight.data.address + index * _get_matrix_bytes(layout)
                for first in range(0, len(matrix), _SLAB_ROWS):
                    slab = matrix[first : first + _SLAB_ROWS]
                    slab = _interleave_rows(slab, layout) if weight.is_quantized else slab
                    self._device.write(start + first * matrix.shape[1], slab)

    def _upload_table(self, format: QuantFormat) -> Pointer:
        table = trace_decoder(format).table if isinstance(format, BlockQuantFormat) else (0,)
        return self._device.upload(np.array(table, np.uint32), "i32")

    def _read_floats(self, name: str) -> NDArray[np.float32]:
        tensor = self._tensors[name]
        return np.concatenate([dequantize(tensor.type, chunk).flatten() for _, chunk in tensor.iterate_chunks()])

    def _allocate_vector(self, count: int, read_values: Callable[[], NDArray[np.float32]]) -> Pointer:
        pointer = self._device.allocate(count)
        self._pending_vectors.append((pointer, read_values))
        self.total_bytes += 4 * count
        return pointer

    def _get_vector(self, name: str | None) -> Pointer:
        """Return tensor `name` as flat F32 values, or zeros if `name` is None."""
        if not name:
            return self.zeros
        return self._allocate_vector(self.get_element_count(name), lambda: self._read_floats(name))

    def _get_bias(self, matrix: LinearWeight) -> Pointer:
        if (name := matrix.bias) is None:
            return self.zeros
        layout = self.get_matrix(matrix).layout
        rows = _to_slice(matrix.rows)
        return self._allocate_vector(
            layout.matrix_count * layout.rows, lambda: self._read_floats(name).reshape(layout.matrix_count, -1)[:, rows]
        )


def _to_slice(rows: range | None) -> slice:
    return slice(rows.start, rows.stop) if rows else slice(None)


def _interleave_rows(rows: NDArray[np.uint8], layout: PanelLayout) -> NDArray[np.uint8]:
    layout = replace(layout, rows=len(rows), matrix_count=1)
    panels = PackedMatrix(layout, np.zeros(layout.nbytes, np.uint8))
    panels.pack_rows(_LAYOUT_ISA, rows, 0)
    return panels.memory
