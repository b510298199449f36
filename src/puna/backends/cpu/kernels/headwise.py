"""A matmul with a separate matrix for each head."""

from puna.backends.common.panels import get_panel_rows
from puna.backends.cpu.kernels.activation_format import MAX_CHUNK_TOKENS
from puna.backends.cpu.kernels.batch_layout import RowsHeader, get_row_stride
from puna.backends.cpu.kernels.moe import ExpertMatrixArgs
from puna.backends.cpu.kernels.token_cache import copy_floats
from puna.jit import F32, Isa, Pointer, Value, allocate_stack, call, constant, iterate_vectors, loop, select
from puna.jit.pool import task_kernel
from puna.jit.records import IntField, PointerField, Record


class HeadwiseArgs(Record):
    rows = PointerField()
    source = PointerField(F32)
    matrix = PointerField()  # ExpertMatrixArgs, with each head as an expert
    target = PointerField(F32)
    row_capacity = IntField()  # of each head's quantized inputs


@task_kernel
def matmul_heads(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    head_count: int,
    source_head_size: int,
    input_size: int,
    output_size: int,
) -> None:
    """Quantize a chunk's inputs for one head, and multiply them by its matrix. One work item is one (chunk, head)."""
    args = HeadwiseArgs(arguments)
    matrix = ExpertMatrixArgs(args.matrix)
    panel_rows = get_panel_rows(isa)
    panel_count = -(-output_size // panel_rows)
    target_stride = get_row_stride(head_count * output_size)
    sums = allocate_stack(F32, MAX_CHUNK_TOKENS * panel_rows)
    for item in loop(first, end):
        first_row, token_count = RowsHeader(args.rows).get_chunk_span(item // head_count)
        head = item % head_count
        inputs = matrix.inputs + (head * args.row_capacity + first_row) * matrix.input_bytes
        quantize = select(token_count > 1, matrix.quantize_multi, matrix.quantize_single)
        matmul = select(token_count > 1, matrix.matmul_multi, matrix.matmul_single)
        for token in loop(token_count):
            row = args.source + (first_row + token) * get_row_stride(head_count * source_head_size)
            row += head * source_head_size
            if input_size % 16:
                copy_floats(row, scratch.cast(F32), input_size)
                row = scratch.cast(F32)
                row[input_size] = constant(F32.with_lanes(16), 0)  # pads the last block
            call(quantize, row, matrix.block_count, token, token_count, inputs)
        target = args.target + first_row * target_stride + head * output_size
        for column, lanes in iterate_vectors(output_size, panel_rows):
            panel = matrix.panels + (head * panel_count + column // panel_rows) * matrix.panel_bytes
            call(matmul, panel, inputs, matrix.block_count, token_count, sums)
            for token in loop(token_count):
                target[token * target_stride + column] = sums.load(token * panel_rows, lanes)
