"""Copies rows between activation buffers whose sizes are known only at run time."""

from puna.jit import F32, I64, Isa, Pointer, Value, loop
from puna.jit.pool import task_kernel
from puna.jit.records import IntField, PointerField, Record


class CopyRowsArgs(Record):
    source = PointerField(F32)
    source_stride = IntField()  # in floats
    source_rows = PointerField(I64)  # the source row of each target row
    target = PointerField(F32)
    target_stride = IntField()
    width = IntField()


@task_kernel
def copy_rows(isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer) -> None:
    """Copy `width` floats, rounded up to whole vectors, for each target row. Every buffer row has that much padding."""
    args = CopyRowsArgs(arguments)
    for row in loop(first, end):
        source = args.source + args.source_rows[row] * args.source_stride
        target = args.target + row * args.target_stride
        for column in loop(0, args.width, isa.lanes):
            target[column] = source.load(column, isa.lanes)
