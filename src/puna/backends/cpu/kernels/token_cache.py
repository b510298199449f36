"""Access to the paged caches whose layout an op defines itself: see `KVCacheSpec.token_bytes`."""

from puna.backends.cpu.kernels.batch_layout import RowsHeader, SequenceRecord
from puna.jit import F32, I64, Pointer, Type, Value, iterate_vectors, math_ops
from puna.jit.function import get_builder
from puna.jit.records import IntField, PointerField, Record


class TokenCacheArgs(Record):
    rows = PointerField()
    group_index = IntField()
    layer_offset = IntField()  # in bytes, within a KV block
    rope_table = PointerField(F32)


class TokenCache:
    """The op's part of each KV block, in the sequence of row `row_index`."""

    def __init__(self, args: TokenCacheArgs, row_index: Value) -> None:
        row = RowsHeader(args.rows).get_row(row_index)
        self.position = row.position
        self.sequence = SequenceRecord.from_address(row.sequence)
        self._block_table = Pointer.from_address(self.sequence.block_tables[args.group_index], I64)
        self._offset = args.layer_offset

    def get_block(self, block: Value, element: Type) -> Pointer:
        return Pointer.from_address(self._block_table[block] + self._offset, element)


def convert_to_f16(value: Value) -> Value:
    return math_ops.to_f16(math_ops.clamp(value, -math_ops.F16_MAX, math_ops.F16_MAX))


def copy_floats(source: Pointer, target: Pointer, count: int, scale: float = 1.0) -> None:
    for offset, lanes in iterate_vectors(count, get_builder().isa.lanes):
        target[offset] = source.load(offset, lanes) * scale
