"""Row-wise kernels of vision towers, and of the text model's image inputs. One work item is one row."""

from puna.backends.cpu.kernels.batch_layout import get_row_stride
from puna.jit import F32, I64, Isa, Pointer, Value, if_then, iterate_vectors, loop, math_ops
from puna.jit.pool import task_kernel
from puna.jit.records import FloatField, IntField, PointerField, Record


class ClampArgs(Record):
    source = PointerField(F32)
    target = PointerField(F32)
    low = FloatField()
    high = FloatField()


class StandardizeArgs(Record):
    source = PointerField(F32)
    target = PointerField(F32)
    bias = PointerField(F32)
    scale = PointerField(F32)


class InputEmbeddingsArgs(Record):
    addresses = PointerField(I64)  # of each row's tower outputs; 0 for a text token
    first_column = IntField()
    target = PointerField(F32)


@task_kernel
def clamp_rows(isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, width: int) -> None:
    args = ClampArgs(arguments)
    low = args.low
    high = args.high
    for row in loop(first, end):
        source = args.source + row * get_row_stride(width)
        target = args.target + row * get_row_stride(width)
        for column, lanes in iterate_vectors(width, isa.lanes):
            target[column] = math_ops.clamp(source.load(column, lanes), low, high)


@task_kernel
def standardize_rows(isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, width: int) -> None:
    args = StandardizeArgs(arguments)
    for row in loop(first, end):
        source = args.source + row * get_row_stride(width)
        target = args.target + row * get_row_stride(width)
        for column, lanes in iterate_vectors(width, isa.lanes):
            centered = source.load(column, lanes) - args.bias.load(column, lanes)
            target[column] = centered * args.scale.load(column, lanes)


@task_kernel
def copy_input_embeddings(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, width: int, accumulate: bool
) -> None:
    args = InputEmbeddingsArgs(arguments)
    for row in loop(first, end):
        address = args.addresses[row]
        with if_then(address.not_equals(0)):
            source = Pointer.from_address(address, F32) + args.first_column
            target = args.target + row * get_row_stride(width)
            for column, lanes in iterate_vectors(width, isa.lanes):
                value = source.load(column, lanes)
                target[column] = value + target.load(column, lanes) if accumulate else value
