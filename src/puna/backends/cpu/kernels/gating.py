"""Row-wise kernels on groups of columns, such as heads or residual streams. One work item is one row."""

import math

from puna.backends.cpu.kernels.activations import apply_activation
from puna.backends.cpu.kernels.batch_layout import get_row_stride
from puna.graph.ops import Activation
from puna.jit import F32, Isa, Pointer, Value, Variable, constant, fma, iterate_vectors, loop, math_ops, maximum, select
from puna.jit.pool import task_kernel
from puna.jit.records import FloatField, PointerField, Record


class GatingArgs(Record):
    source = PointerField(F32)
    gate = PointerField(F32)
    target = PointerField(F32)
    scale = FloatField()


@task_kernel
def broadcast_gate(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    source_width: int,
    width: int,
    group_count: int,
    activation: Activation,
    accumulate: bool,
) -> None:
    """Multiply each group of the source, or the whole source if it is one group wide, by the group's gate."""
    args = GatingArgs(arguments)
    group_size = width // group_count
    source_group_stride = group_size if source_width == width else 0
    for row in loop(first, end):
        for group in loop(group_count):
            factor = apply_activation(activation, args.gate[row * get_row_stride(group_count) + group]) * args.scale
            source = args.source + row * get_row_stride(source_width) + group * source_group_stride
            target = args.target + row * get_row_stride(width) + group * group_size
            for column, lanes in iterate_vectors(group_size, isa.lanes):
                value = source.load(column, lanes)
                target[column] = fma(value, factor, target.load(column, lanes)) if accumulate else value * factor


@task_kernel
def mix_streams(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, width: int, stream_count: int
) -> None:
    """Average sigmoid(gate) * source over `stream_count` streams of `width` columns."""
    args = GatingArgs(arguments)
    for row in loop(first, end):
        source = args.source + row * get_row_stride(stream_count * width)
        gate = args.gate + row * get_row_stride(stream_count * width)
        target = args.target + row * get_row_stride(width)
        for column, lanes in iterate_vectors(width, isa.lanes):
            total = constant(F32.with_lanes(lanes), 0)
            for stream in range(stream_count):
                offset = column + stream * width
                total = fma(math_ops.sigmoid(gate.load(offset, lanes)), source.load(offset, lanes), total)
            target[column] = total * (1 / stream_count)


@task_kernel
def compute_stream_similarity(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, width: int, stream_count: int
) -> None:
    """Write the signed square root of each stream's scaled dot product of `source` and `gate`."""
    args = GatingArgs(arguments)
    lanes = math.gcd(width, 4 * isa.lanes)
    for row in loop(first, end):
        for stream in loop(stream_count):
            start = row * get_row_stride(stream_count * width) + stream * width
            products = Variable(constant(F32.with_lanes(lanes), 0))
            for column in loop(start, start + width, lanes):
                products.value = fma(args.source.load(column, lanes), args.gate.load(column, lanes), products.value)
            dot = products.value.sum() * width**-0.5
            magnitude = maximum(1e-6, abs(dot)).sqrt()
            args.target[row * get_row_stride(stream_count) + stream] = select(dot < 0.0, -magnitude, magnitude)
