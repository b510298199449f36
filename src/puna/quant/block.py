"""Loads the fields of a quantized block in a kernel, for several rows at once with one row per lane."""

from collections.abc import Sequence

from puna.jit import F32, U8, U16, U32, Pointer, Value, math_ops
from puna.jit.primitives import lookup_u8, lookup_u16, map_nibble
from puna.quant.types import GgmlType

FIELD_TYPES = {1: U8, 2: U16, 4: U32}


class BlockReader:
    """Reads one block from each of `lanes` rows, starting at `row`, out of `rows` interleaved rows.

    The field at byte offset `o` of a GGUF block is stored for all rows contiguously, at `o * rows`. With `rows=1`
    this is the GGUF layout. A format must therefore always read a given offset with the same field size.
    """

    def __init__(self, start: Pointer, rows: int = 1, lanes: int = 1, row: Value | int = 0) -> None:
        self._start = start.cast(U8)
        self._row_count = rows
        self._lanes = lanes
        self._row = row
        self.fields: dict[int, int] = {}  # byte offset -> size, for each field read so far
        self._values: dict[object, Value] = {}

    def _load_field(self, offset: int, size: int) -> Value:
        assert self.fields.setdefault(offset, size) == size
        if offset not in self._values:
            address = (self._start + offset * self._row_count).cast(FIELD_TYPES[size])
            self._values[offset] = address.load(self._row, self._lanes)
        return self._values[offset]

    def load_u32(self, offset: int) -> Value:
        return self._load_field(offset, 4)

    def load_u16(self, offset: int) -> Value:
        return self._load_field(offset, 2).to(U32)

    def load_u8(self, offset: int) -> Value:
        return self._load_field(offset, 1).to(U32)

    def load_f16(self, offset: int) -> Value:
        return math_ops.from_f16(self._load_field(offset, 2))

    def load_f32(self, offset: int) -> Value:
        return self.load_u32(offset).view(F32)

    def extract_bits(self, array_offset: int, first_bit: int, bit_count: int) -> Value:
        """Return `bit_count` bits starting at `first_bit` of the word array at byte `array_offset`."""
        return self.load_u32(array_offset + first_bit // 32 * 4) >> first_bit % 32 & (1 << bit_count) - 1

    def extract_bytewise(self, offset: int, first_bit: int, bit_count: int, target_bit: int = 0) -> Value:
        """From each byte of the word at `offset`, extract `bit_count` bits at `first_bit` into `target_bit`."""
        word = self.load_u32(offset)
        shifted = word >> first_bit - target_bit if first_bit >= target_bit else word << target_bit - first_bit
        byte_mask = (1 << bit_count) - 1 << target_bit
        return shifted & byte_mask * 0x01010101

    def lookup_nibbles(self, table: Sequence[int], nibbles: Value) -> Value:
        """Replace each byte of `nibbles` by its entry in the 16-entry `table`."""
        return lookup_u8(table, nibbles)

    def lookup_entry(self, table: tuple[int, ...], index: Value, key: int) -> Value:
        """Return the 16-bit `table[index]`. Calls with the same `key` share one lookup."""
        if ("entry", key) not in self._values:
            self._values["entry", key] = lookup_u16(table, index)
        return self._values["entry", key]


def load_as_f32(data: Pointer, type: GgmlType, index: Value | int, lanes: int) -> Value:
    """Load `lanes` values at `index` of an array of F32, F16 or BF16."""
    if type is GgmlType.F32:
        return data.cast(F32).load(index, lanes)
    bits = data.cast(U16).load(index, lanes)
    return math_ops.from_f16(bits) if type is GgmlType.F16 else (bits.to(U32) << 16).view(F32)


def spread_bits(bits: Value, target_bit: int = 0) -> Value:
    """Move bit i of the low four of `bits` to `target_bit` of byte i of a word."""
    return map_nibble(lambda word: (word & 15) * (0x00204081 << target_bit) & 0x01010101 << target_bit, bits)
