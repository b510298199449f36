"""Linear layers, in two phases: normalize and quantize the input rows, then the matmul with its epilogue."""

from puna.backends.common.lora import MAX_LORA_RANK
from puna.backends.common.op_configs import NormConfig
from puna.backends.common.panels import get_panel_rows
from puna.backends.cpu.kernels.activation_format import MAX_CHUNK_TOKENS
from puna.backends.cpu.kernels.activations import apply_activation
from puna.backends.cpu.kernels.batch_layout import RowsHeader, SequenceRecord, get_row_stride
from puna.backends.cpu.kernels.lora import lora_expand, lora_shrink
from puna.backends.cpu.kernels.norm import apply_norm
from puna.graph.ops import Activation
from puna.jit import (
    F32,
    I64,
    Isa,
    Pointer,
    Value,
    Variable,
    allocate_stack,
    call,
    constant,
    if_then,
    loop,
    loop_while,
    minimum,
)
from puna.jit.pool import task_kernel
from puna.jit.records import FloatField, IntField, PointerField, Record


class MatrixArgs(Record):
    """One weight matrix of an op. `quantize` and `matmul` are the addresses of the kernels for its format."""

    quantize = IntField()  # 0 if an earlier matrix has quantized the same inputs
    inputs = PointerField()
    input_bytes = IntField()  # per token
    matmul = IntField()
    panels = PointerField()
    panel_bytes = IntField()
    block_count = IntField()
    first_panel = IntField()  # among the panels of all the op's matrices
    end_panel = IntField()
    bias = PointerField(F32)
    target = PointerField(F32)
    target_stride = IntField()
    lora_table = PointerField(I64)
    lora_hidden = PointerField(F32)


class LinearArgs(Record):
    rows = PointerField()
    source = PointerField(F32)
    norm_weight = PointerField(F32)
    norm_bias = PointerField(F32)
    matrices = PointerField()
    matrix_count = IntField()
    panel_count = IntField()
    group_panels = IntField()  # panels that every chunk multiplies before the next ones are read
    scale = FloatField()


@task_kernel
def quantize_linear_inputs(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    width: int,
    norm: NormConfig | None,
    has_lora: bool,
) -> None:
    """Normalize each input row, quantize it for each matrix, and run the LoRA shrink. One work item is one token."""
    args = LinearArgs(arguments)
    rows = RowsHeader(args.rows)
    for index in loop(first, end):
        row = args.source + index * get_row_stride(width)
        if norm or width % 16:
            apply_norm(norm, row, scratch.cast(F32), width, args.norm_weight, args.norm_bias)
            row = scratch.cast(F32)
            row[width] = constant(F32.with_lanes(16), 0)  # pads the last block
        first_row, token_count = rows.get_chunk_span(index // rows.chunk_size)
        for matrix_index in loop(args.matrix_count):
            matrix = MatrixArgs(args.matrices, matrix_index)
            with if_then(matrix.quantize.not_equals(0)):
                call(
                    matrix.quantize,
                    row,
                    matrix.block_count,
                    index - first_row,
                    token_count,
                    matrix.inputs + first_row * matrix.input_bytes,
                )
            if has_lora:
                adapter_id = SequenceRecord.from_address(rows.get_row(index).sequence).adapter_id
                lora_shrink(matrix.lora_table, adapter_id, row, width, matrix.lora_hidden + index * MAX_LORA_RANK)


def prefetch_outputs(target: Pointer, token_count: Value, target_stride: Value, panel_rows: int) -> None:
    """Prefetch the part of `target` that one panel's epilogue writes, unless the chunk has only a few tokens."""
    with if_then(token_count > 4):
        for token in loop(token_count):
            for line in range(0, panel_rows, 16):
                target.prefetch(token * target_stride + line, 2)


class _PanelMatmul:
    """The matmul of one panel and one chunk. The constructor emits it, and `get_result` reads one token's output."""

    def __init__(
        self,
        isa: Isa,
        matrix: MatrixArgs,
        panel: Value,
        rows: RowsHeader,
        first_row: Value,
        token_count: Value,
        has_lora: bool,
    ) -> None:
        lanes = get_panel_rows(isa)
        self._matrix = matrix
        self._panel = panel
        self._rows = rows
        self._first_row = first_row
        self._has_lora = has_lora
        self._lanes = lanes
        self._sums = allocate_stack(F32, MAX_CHUNK_TOKENS * lanes)
        self._bias = Variable(constant(F32.with_lanes(lanes), 0))
        weights = matrix.panels + panel * matrix.panel_bytes
        inputs = matrix.inputs + first_row * matrix.input_bytes
        call(matrix.matmul, weights, inputs, matrix.block_count, token_count, self._sums)
        with if_then(matrix.bias.address.not_equals(0)):
            self._bias.value = matrix.bias.load(panel * lanes, lanes)

    def get_result(self, token: Value) -> Value:
        """Return the panel's outputs for `token` of the chunk, with LoRA and the bias applied."""
        value = self._sums.load(token * self._lanes, self._lanes)
        row = self._first_row + token
        if self._has_lora:
            adapter_id = SequenceRecord.from_address(self._rows.get_row(row).sequence).adapter_id
            lora_hidden = self._matrix.lora_hidden + row * MAX_LORA_RANK
            value = lora_expand(self._matrix.lora_table, adapter_id, lora_hidden, self._panel, value)
        return value + self._bias.value


def _find_matrix(args: LinearArgs, fused_panel: Value) -> MatrixArgs:
    """Return the matrix that contains `fused_panel`, an index among the panels of all the op's matrices."""
    matrix_index = Variable(constant(I64, 0))
    with loop_while(lambda: MatrixArgs(args.matrices, matrix_index.value).end_panel <= fused_panel):
        matrix_index.value += 1
    return MatrixArgs(args.matrices, matrix_index.value)


def _locate_item(args: LinearArgs, chunk_count: Value, item: Value) -> tuple[Value, Value]:
    """Return the chunk and the fused panel of a work item. Items are ordered by group of panels, chunk and panel.

    A chunk's inputs then stay cached for a group, and a group's weights for all chunks.
    """
    first_panel = item // (args.group_panels * chunk_count) * args.group_panels
    group_panels = minimum(args.group_panels, args.panel_count - first_panel)
    index = item - first_panel * chunk_count
    return index // group_panels, first_panel + index % group_panels


@task_kernel
def matmul_linear(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    activation: Activation,
    gated: bool,
    accumulate: bool,
    has_lora: bool,
) -> None:
    """Multiply the quantized inputs by each matrix, and store or add activation(output) * scale to its target.

    If `gated`, the two matrices are gate and up, and up's output replaces the scale. One work item is one
    (chunk, panel) pair.
    """
    args = LinearArgs(arguments)
    lanes = get_panel_rows(isa)
    rows = RowsHeader(args.rows)
    for item in loop(first, end):
        chunk, fused_panel = _locate_item(args, rows.chunk_count, item)
        first_row, token_count = rows.get_chunk_span(chunk)
        matrix = _find_matrix(args, fused_panel)
        panel = fused_panel - matrix.first_panel
        target_stride = matrix.target_stride
        scale = args.scale
        target = matrix.target + first_row * target_stride + panel * lanes
        prefetch_outputs(target, token_count, target_stride, lanes)
        main = _PanelMatmul(isa, matrix, panel, rows, first_row, token_count, has_lora)
        up = None
        if gated:
            up = _PanelMatmul(isa, MatrixArgs(args.matrices, 1), panel, rows, first_row, token_count, has_lora)
        for token in loop(token_count):
            value = apply_activation(activation, main.get_result(token)) * (up.get_result(token) if up else scale)
            target[token * target_stride] = value + target.load(token * target_stride, lanes) if accumulate else value
