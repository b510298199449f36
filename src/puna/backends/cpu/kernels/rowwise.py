"""Row-wise kernels: embedding lookup, norms, elementwise ops, slicing and pooling.

One work item is one row, except in `gather_outputs`.
"""

from puna.backends.common.op_configs import NormConfig
from puna.backends.cpu.kernels.activations import apply_activation
from puna.backends.cpu.kernels.batch_layout import RowsHeader, SequenceRecord, get_row_stride
from puna.backends.cpu.kernels.norm import apply_norm
from puna.graph.ops import Activation, Pool
from puna.jit import F32, Isa, Pointer, Value, call, iterate_vectors, loop, minimum
from puna.jit.pool import task_kernel
from puna.jit.records import FloatField, IntField, PointerField, Record


class RowwiseArgs(Record):
    rows = PointerField()
    source = PointerField(F32)
    target = PointerField(F32)
    weight = PointerField(F32)
    bias = PointerField(F32)
    weight_stride = IntField()  # floats between the weights of consecutive norm groups, or between rows of a factor
    inner_scale = FloatField()
    scale = FloatField()


class EmbedArgs(Record):
    rows = PointerField()
    target = PointerField(F32)
    dequantize = IntField()  # the address of `dequantize_row` for the table's format
    panels = PointerField()
    panel_bytes = IntField()
    panel_rows = IntField()
    block_count = IntField()
    last_row = IntField()
    scale = FloatField()


def dequantize_table_row(args: EmbedArgs, table_row: Value, output: Pointer) -> None:
    panel = args.panels + table_row // args.panel_rows * args.panel_bytes
    call(args.dequantize, panel, table_row % args.panel_rows, args.block_count, output)


@task_kernel
def embed_tokens(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    width: int,
    index_field: str,
    accumulate: bool,
) -> None:
    """Dequantize and scale the table row that each TokenRecord's `index_field` selects, clamped to the last row."""
    args = EmbedArgs(arguments)
    dequantized = scratch.cast(F32)
    for index in loop(first, end):
        row = RowsHeader(args.rows).get_row(index)
        target = args.target + index * get_row_stride(width)
        dequantize_table_row(args, minimum(getattr(row, index_field), args.last_row), dequantized)
        for column, lanes in iterate_vectors(width, isa.lanes):
            value = dequantized.load(column, lanes) * args.scale
            target[column] = value + target.load(column, lanes) if accumulate else value


@task_kernel
def normalize_rows(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    width: int,
    group_size: int,
    config: NormConfig,
    accumulate: bool,
) -> None:
    """Normalize each group of `group_size` columns separately."""
    args = RowwiseArgs(arguments)
    for row in loop(first, end):
        for index in loop(width // group_size):
            offset = row * get_row_stride(width) + index * group_size
            weight_offset = index * args.weight_stride
            apply_norm(
                config,
                args.source + offset,
                args.target + offset,
                group_size,
                args.weight + weight_offset,
                args.bias + weight_offset,
                accumulate,
            )


@task_kernel
def apply_elementwise(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    width: int,
    activation: Activation,
    has_factor: bool,
    accumulate: bool,
) -> None:
    """Compute activation(source * inner_scale) * scale, times the same row of `weight` if `has_factor`."""
    args = RowwiseArgs(arguments)
    inner_scale = args.inner_scale
    scale = args.scale
    for row in loop(first, end):
        source = args.source + row * get_row_stride(width)
        target = args.target + row * get_row_stride(width)
        factors = args.weight + row * args.weight_stride
        for column, lanes in iterate_vectors(width, isa.lanes):
            value = apply_activation(activation, source.load(column, lanes) * inner_scale) * scale
            value = value * factors.load(column, lanes) if has_factor else value
            target[column] = value + target.load(column, lanes) if accumulate else value


@task_kernel
def copy_strided_slice(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    source_width: int,
    width: int,
    slice_size: int,
    slice_stride: int,
) -> None:
    """Concatenate slices of `slice_size` columns, which are `slice_stride` apart in the source."""
    args = RowwiseArgs(arguments)
    for row in loop(first, end):
        source = args.source + row * get_row_stride(source_width)
        target = args.target + row * get_row_stride(width)
        for slice_index in loop(width // slice_size):
            for column, lanes in iterate_vectors(slice_size, isa.lanes):
                target[slice_index * slice_size + column] = source.load(slice_index * slice_stride + column, lanes)


@task_kernel
def gather_outputs(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, width: int, method: Pool.Method
) -> None:
    """For each output, reduce the rows from its `source_row` to its sequence's last row by `method`.

    The phase has a single work item, because the target can alias the source.
    """
    args = RowwiseArgs(arguments)
    rows = RowsHeader(args.rows)
    for index in loop(rows.count):
        row = rows.get_row(index)
        target = args.target + index * get_row_stride(width)
        sequence = SequenceRecord.from_address(row.sequence)
        end_row = sequence.first_row + sequence.token_count
        first_row = end_row - 1 if method is Pool.Method.LAST else row.source_row
        for column, lanes in iterate_vectors(width, isa.lanes):
            target[column] = args.source.load(first_row * get_row_stride(width) + column, lanes)
        if method is Pool.Method.MEAN:
            for source_row in loop(first_row + 1, end_row):
                source = args.source + source_row * get_row_stride(width)
                for column, lanes in iterate_vectors(width, isa.lanes):
                    target[column] = target.load(column, lanes) + source.load(column, lanes)
            for column, lanes in iterate_vectors(width, isa.lanes):
                target[column] = target.load(column, lanes) / (end_row - first_row).to(F32)
