"""RoPE: the table of cosines and sines for a step's tokens, and the rotation of one head."""

import math

from puna.backends.cpu.kernels.batch_layout import RowsHeader, SequenceRecord
from puna.jit import F32, F64, I32, Isa, Pointer, Value, fma, iterate_vectors, loop, math_ops, select
from puna.jit.function import get_builder
from puna.jit.pool import task_kernel
from puna.jit.records import FloatField, PointerField, Record

_ROUNDING_CONSTANT = 1.5 * 2**52  # adding and subtracting it rounds an f64 to the nearest integer


class RopeArgs(Record):
    rows = PointerField()
    frequencies = PointerField(F64)  # (2, rotary_dim): see `compute_signed_frequencies`
    positions = PointerField(I32)  # (tokens, 3), for M-RoPE, whose `frequencies` are `compute_axis_frequencies`
    table = PointerField(F32)
    attention_factor = FloatField()


@task_kernel
def compute_rope_table(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, rotary_dim: int, has_axes: bool
) -> None:
    """Fill the table, of shape (tokens, 2, rotary_dim), with cosines and signed sines. One work item is one token.

    Angles are reduced in f64, so that they stay accurate at large positions.
    """
    args = RopeArgs(arguments)
    for index in loop(first, end):
        row = RowsHeader(args.rows).get_row(index)
        output = args.table + index * (2 * rotary_dim)
        positions = [args.positions[3 * index + axis] for axis in range(3)] if has_axes else [row.position]
        long_rope = SequenceRecord.from_address(row.sequence).long_rope
        frequencies = args.frequencies + long_rope * (len(positions) * rotary_dim)
        for column, lanes in iterate_vectors(rotary_dim, isa.lanes):
            turns = frequencies.load(column, lanes) * positions[0].to(F64)
            for axis, position in enumerate(positions[1:], 1):
                turns += frequencies.load(axis * rotary_dim + column, lanes) * position.to(F64)
            for offset, shifted in ((0, turns + 0.25), (rotary_dim, turns)):
                reduced = shifted - ((shifted + _ROUNDING_CONSTANT) - _ROUNDING_CONSTANT)
                output[offset + column] = _compute_sine(reduced.to(F32)) * args.attention_factor


def _compute_sine(turns: Value) -> Value:
    """Return sin(2 * pi * turns), for `turns` in [-0.5, 0.5]."""
    x = select(turns > 0.25, 0.5 - turns, select(turns < -0.25, -0.5 - turns, turns)) * math.tau
    return x * math_ops.evaluate_polynomial(x * x, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])


def apply_rope(head: Pointer, table: Pointer, rotary_dim: int, interleaved: bool, group_count: int = 1) -> None:
    """Rotate the first `rotary_dim` floats of `head` in place. `table` is the token's row of the RoPE table.

    Pairs are adjacent dimensions if `interleaved`, else in the two halves of each of `group_count` groups (NeoX).
    """

    def rotate(column: Value | int, value: Value, partner: Value) -> Value:
        return fma(partner, table.load(rotary_dim + column, value.lanes), value * table.load(column, value.lanes))

    if interleaved:
        for column, lanes in iterate_vectors(rotary_dim, get_builder().isa.lanes):
            value = head.load(column, lanes)
            head[column] = rotate(column, value, value.shuffle([lane ^ 1 for lane in range(lanes)]))
        return
    half_size = rotary_dim // group_count // 2
    for group_start in range(0, rotary_dim, 2 * half_size):
        for offset, lanes in iterate_vectors(half_size, get_builder().isa.lanes):
            column = offset + group_start
            value = head.load(column, lanes)
            partner = head.load(column + half_size, lanes)
            head[column] = rotate(column, value, partner)
            head[column + half_size] = rotate(column + half_size, partner, value)
