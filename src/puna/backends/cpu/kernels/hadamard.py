"""The fast Walsh-Hadamard transform of each block of a row. One work item is one row."""

from puna.backends.cpu.kernels.batch_layout import get_row_stride
from puna.jit import F32, I64, Isa, Pointer, Value, constant, fma, iterate_vectors, loop
from puna.jit.pool import task_kernel
from puna.jit.records import PointerField, Record


class HadamardArgs(Record):
    source = PointerField(F32)
    target = PointerField(F32)
    factors = PointerField(F32)  # for each column, its sign divided by sqrt(block_size)
    slice_order = PointerField(I64)


@task_kernel
def transform_rows(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    width: int,
    block_size: int,
    slice_count: int,
    is_inverse: bool,
) -> None:
    """Copy each row's slices to the target, and transform them there. `factors` apply last if `is_inverse`."""
    args = HadamardArgs(arguments)
    slice_size = width // slice_count
    lanes = min(isa.lanes, block_size)
    for row in loop(first, end):
        target = args.target + row * get_row_stride(width)
        for index in loop(slice_count):
            source = args.source + row * get_row_stride(width) + args.slice_order[index] * slice_size
            for offset, slice_lanes in iterate_vectors(slice_size, isa.lanes):
                target[index * slice_size + offset] = source.load(offset, slice_lanes)
        for column in loop(0, width, lanes):
            values = target.load(column, lanes)
            target[column] = _transform_vector(values if is_inverse else values * args.factors.load(column, lanes))
        for stride in _list_strides(lanes, block_size):
            for start in loop(0, width, 2 * stride):
                for column in loop(start, start + stride, lanes):
                    low = target.load(column, lanes)
                    high = target.load(column + stride, lanes)
                    target[column] = low + high
                    target[column + stride] = low - high
        if is_inverse:
            for column in loop(0, width, lanes):
                target[column] = target.load(column, lanes) * args.factors.load(column, lanes)


def _transform_vector(values: Value) -> Value:
    """Apply the butterfly stages whose pairs lie within one vector."""
    lanes = range(values.lanes)
    for stride in _list_strides(1, values.lanes):
        signs = constant(F32, [-1.0 if lane & stride else 1.0 for lane in lanes])
        values = fma(values, signs, values.shuffle([lane ^ stride for lane in lanes]))
    return values


def _list_strides(start: int, stop: int) -> list[int]:
    """Return the powers of two in [start, stop), both of which are powers of two."""
    return [1 << exponent for exponent in range(start.bit_length() - 1, stop.bit_length() - 1)]
