"""K-quants: blocks of 256 weights with an integer scale per group. Docstrings give each block's layout."""

from puna.jit import I32, Value
from puna.quant.basic_quants import unpack_2bit, unpack_4bit
from puna.quant.block import BlockReader
from puna.quant.format import BlockQuantFormat
from puna.quant.types import GgmlType


class Q2_K(BlockQuantFormat):
    """4-bit group scales and offsets, 2-bit codes, F16 scale, F16 offset scale."""

    type = GgmlType.Q2_K
    max_code = 3
    group_size = 16

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return unpack_2bit(block, 16, index)

    def load_scale(self, block: BlockReader) -> Value:
        return block.load_f16(80)

    def load_group_scale(self, block: BlockReader, group: int) -> Value:
        return block.extract_bits(0, 8 * group, 4)

    def load_offset_scale(self, block: BlockReader) -> Value:
        return -block.load_f16(82)

    def load_group_offset(self, block: BlockReader, group: int) -> Value:
        return block.extract_bits(0, 8 * group + 4, 4)


class Q3_K(BlockQuantFormat):
    """The high bit of each code, the low 2 bits of each code, 6-bit group scales, F16 scale."""

    type = GgmlType.Q3_K
    max_code = 7
    zero_point = 4
    group_size = 16

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return unpack_2bit(block, 32, index) | block.extract_bytewise(index % 8 * 4, index // 8, 1, target_bit=2)

    def load_scale(self, block: BlockReader) -> Value:
        return block.load_f16(108)

    def load_group_scale(self, block: BlockReader, group: int) -> Value:
        low_bits = unpack_4bit(block, 96, group // 4, words=2)
        high_bits = block.extract_bytewise(104, group // 4 * 2, 2, target_bit=4)
        return ((low_bits | high_bits) >> group % 4 * 8 & 63).view(I32) - 32


class Q4_K(BlockQuantFormat):
    """F16 scale, F16 offset scale, 6-bit group scales and offsets in 12 bytes, 4-bit codes."""

    type = GgmlType.Q4_K
    max_code = 15

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return unpack_4bit(block, 16, index, words=8)

    def load_group_scale(self, block: BlockReader, group: int) -> Value:
        return self._unpack_6bit(block, 4, 0, group)

    def load_offset_scale(self, block: BlockReader) -> Value:
        return -block.load_f16(2)

    def load_group_offset(self, block: BlockReader, group: int) -> Value:
        return self._unpack_6bit(block, 8, 4, group)

    def _unpack_6bit(self, block: BlockReader, offset: int, low_bit: int, group: int) -> Value:
        """Return the 6-bit value of `group`. Groups 0-3 are in the bytes of the word at `offset`.

        Groups 4-7 take 4 bits at `low_bit` of the word at byte 12, and their top 2 bits from the word at `offset`.
        """
        if group < 4:
            packed = block.load_u32(offset)
        else:
            packed = block.extract_bytewise(12, low_bit, 4) | block.extract_bytewise(offset, 6, 2, target_bit=4)
        return packed >> group % 4 * 8 & 63


class Q5_K(Q4_K):
    """Q4_K, with the high bit of each code stored before the low 4 bits."""

    type = GgmlType.Q5_K
    max_code = 31

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        low_bits = unpack_4bit(block, 48, index, words=8)
        return low_bits | block.extract_bytewise(16 + index % 8 * 4, index // 8, 1, target_bit=4)


class Q6_K(BlockQuantFormat):
    """The low 4 bits of each code, the high 2 bits of each code, signed 8-bit group scales, F16 scale."""

    type = GgmlType.Q6_K
    max_code = 63
    zero_point = 32
    group_size = 16

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return unpack_4bit(block, 0, index, words=16) | unpack_2bit(block, 128, index, target_bit=4)

    def load_scale(self, block: BlockReader) -> Value:
        return block.load_f16(208)

    def load_group_scale(self, block: BlockReader, group: int) -> Value:
        return block.load_u32(192 + group // 4 * 4).view(I32) << 24 - group % 4 * 8 >> 24
