"""Weight repacking. A matrix is stored as panels of rows, interleaved so that each row occupies one vector lane.

Within a panel, each field of a quant block is stored for all rows before the next field. Only the byte order
changes, so a matrix keeps its values and, apart from padding, its size. Float weights can be converted to int16 first.
"""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from puna.jit import I64, U8, Isa, Pointer, Value, Variable, if_then, kernel, loop, loop_while
from puna.quant.block import FIELD_TYPES, BlockReader
from puna.quant.format import QuantFormat
from puna.quant.int16 import Int16Format, convert_to_int16
from puna.quant.types import GgmlType

_TRANSPOSE_TILE_ROWS = 8


def get_panel_rows(isa: Isa) -> int:
    """Return the rows per panel, chosen so that a group's eight words of weights fill half of the registers."""
    return isa.lanes * isa.register_count // 16


@dataclass(frozen=True)
class PanelLayout:
    """The layout of one matrix, or of `matrix_count` stacked ones. It is zero-padded to whole panels and blocks."""

    format: QuantFormat
    rows: int
    columns: int
    panel_rows: int
    matrix_count: int = 1
    source_type: GgmlType = GgmlType.F32  # of the floats that an Int16Format is converted from

    @functools.cached_property
    def blocks_per_row(self) -> int:
        return -(-self.columns // self.format.block_weights)

    @functools.cached_property
    def panel_count(self) -> int:
        return -(-self.rows // self.panel_rows)

    @functools.cached_property
    def panel_bytes(self) -> int:
        return self.blocks_per_row * self.format.block_bytes * self.panel_rows

    @property
    def matrix_bytes(self) -> int:
        return self.panel_count * self.panel_bytes

    @property
    def nbytes(self) -> int:
        return self.matrix_count * self.matrix_bytes


@dataclass(frozen=True)
class PackedMatrix:
    layout: PanelLayout
    memory: NDArray[np.uint8]

    def pack_rows(self, isa: Isa, source: NDArray[np.uint8], first_row: int, matrix_index: int = 0) -> None:
        """Repack `source`, rows of quant blocks in GGUF order, into matrix `matrix_index` from `first_row` on."""
        layout = self.layout
        if isinstance(layout.format, Int16Format):
            converted = np.empty((len(source), layout.blocks_per_row * layout.format.block_bytes), np.uint8)
            convert = convert_to_int16.compile(isa, source_type=layout.source_type, format=layout.format)
            convert(np.ascontiguousarray(source), len(source) * layout.blocks_per_row, converted)
            source = converted
        if padding_bytes := layout.blocks_per_row * layout.format.block_bytes - source.shape[1]:
            source = np.pad(source, ((0, 0), (0, padding_bytes)))
        end_row = first_row + len(source)
        assert end_row <= layout.rows and matrix_index < layout.matrix_count and source.flags.c_contiguous
        target = self.memory[matrix_index * layout.matrix_bytes :]
        interleave = interleave_rows.compile(isa, format=layout.format)
        interleave(source, first_row, end_row, layout.blocks_per_row, target)


@kernel(U8.pointer, I64, I64, I64, U8.pointer)
def interleave_rows(
    isa: Isa,
    source: Pointer,
    first_row: Value,
    end_row: Value,
    block_count: Value,
    target: Pointer,
    *,
    format: QuantFormat,
) -> None:
    """Copy `source`, which holds rows `first_row` to `end_row`, to their lanes in the panels at `target`.

    Aligned tiles of rows are transposed in registers, and the remaining rows are copied one at a time.
    """
    panel_rows = get_panel_rows(isa)
    block_bytes = format.block_bytes
    field_runs = _find_field_runs(format, source)
    tile_rows = min(_TRANSPOSE_TILE_ROWS, panel_rows)
    row = Variable(first_row)
    with loop_while(lambda: row.value < end_row):
        row_index = row.value
        is_full_tile = (row_index % tile_rows).equals(0) & (row_index + tile_rows <= end_row)
        for row_count, condition in ((tile_rows, is_full_tile), (1, ~is_full_tile)):
            with if_then(condition):
                for block in loop(block_count):
                    inputs = [
                        source + ((row_index - first_row + i) * block_count + block) * block_bytes
                        for i in range(row_count)
                    ]
                    output = target + (row_index // panel_rows * block_count + block) * (block_bytes * panel_rows)
                    for offset, width, field_count in field_runs:
                        element = FIELD_TYPES[width]
                        starts = [(pointer + offset).cast(element) for pointer in inputs]
                        run_target = (output + offset * panel_rows).cast(element) + row_index % panel_rows
                        _transpose_fields(starts, run_target, field_count, panel_rows)
                row.value = row_index + row_count


def _find_field_runs(format: QuantFormat, any_pointer: Pointer) -> list[tuple[int, int, int]]:
    """Return a block's runs of equal-sized fields as (offset, field size, field count), by tracing its dequantizer."""
    block = BlockReader(any_pointer)
    runs = [(0, 0, 0)]
    for index in range(format.block_weights // 4):
        format.dequantize_quad(block, index)
    assert sum(block.fields.values()) == format.block_bytes
    for offset, width in sorted(block.fields.items()):
        if runs[-1][1] == width:
            runs[-1] = (runs[-1][0], width, runs[-1][2] + 1)
        else:
            runs.append((offset, width, 1))
    return runs[1:]


def _transpose_fields(rows: list[Pointer], target: Pointer, field_count: int, stride: int) -> None:
    """Store field j of `rows[i]` at `target[j * stride + i]`."""
    row_count = len(rows)
    tiled_end = field_count - field_count % row_count
    for first in loop(0, tiled_end, row_count):
        vectors = [row.load(first, row_count) for row in rows]
        low = [lane // 2 + lane % 2 * row_count for lane in range(row_count)]
        for _ in range(row_count.bit_length() - 1):
            pairs = zip(vectors[: row_count // 2], vectors[row_count // 2 :], strict=True)
            vectors = [a.shuffle([lane + half for lane in low], b) for a, b in pairs for half in (0, row_count // 2)]
        for index, vector in enumerate(vectors):
            target[(first + index) * stride] = vector
    for field in range(tiled_end, field_count):
        for index, row in enumerate(rows):
            target[field * stride + index] = row[field]
