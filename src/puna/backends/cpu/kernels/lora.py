"""Runtime LoRA in f32, inlined into the linear kernels. Each row of a batch can use a different adapter.

A `lora_table` holds the address of one matrix's LoraRecord for each adapter id, or 0 if the adapter has none.
"""

from puna.jit import F32, I64, Pointer, Value, Variable, constant, fma, if_then, iterate_vectors, loop
from puna.jit.function import get_builder
from puna.jit.records import IntField, PointerField, Record


class LoraRecord(Record):
    rank = IntField()
    lora_a = PointerField(F32)  # (rank, columns)
    lora_b = PointerField(F32)  # (panel_count, rank, panel_rows)
    row_scale = PointerField(F32)  # DoRA's factor for each output row; null for plain LoRA


def lora_shrink(lora_table: Pointer, adapter_id: Value, row: Pointer, width: int, lora_hidden: Pointer) -> None:
    """Write A @ `row`, a vector of `rank` floats, to `lora_hidden`."""
    address = lora_table.cast(I64)[adapter_id]
    step = 4 * get_builder().isa.lanes
    with if_then(address.not_equals(0)):
        record = LoraRecord.from_address(address)
        for index in loop(record.rank):
            lora_a = record.lora_a + index * width
            sums = {lanes: Variable(constant(F32.with_lanes(lanes), 0)) for lanes in (step, width % step) if lanes}
            for column, lanes in iterate_vectors(width, step):
                sums[lanes].value = fma(lora_a.load(column, lanes), row.load(column, lanes), sums[lanes].value)
            first, *rest = (accumulator.value.sum() for accumulator in sums.values())
            lora_hidden[index] = sum(rest, first)


def lora_expand(
    lora_table: Pointer, adapter_id: Value, lora_hidden: Pointer, panel: Value, base_output: Value
) -> Value:
    """Return (`base_output` + B @ `lora_hidden`) * row_scale, for the output rows of one `panel`."""
    address = lora_table.cast(I64)[adapter_id]
    rows = base_output.lanes
    result = Variable(base_output)
    with if_then(address.not_equals(0)):
        record = LoraRecord.from_address(address)
        delta = Variable(constant(base_output.type, 0))
        lora_b = record.lora_b + panel * record.rank * rows
        for index in loop(record.rank):
            delta.value = fma(lora_b.load(index * rows, rows), lora_hidden[index], delta.value)
        result.value = base_output + delta.value
        with if_then(record.row_scale.address.not_equals(0)):
            result.value *= record.row_scale.load(panel * rows, rows)
    return result.value
