"""Float formats, and the quantization formats with one scale per block. Docstrings give each block's layout."""

from puna.jit import F32, U8, U32, Value
from puna.quant.block import BlockReader, spread_bits
from puna.quant.format import BlockQuantFormat, FloatFormat
from puna.quant.types import GgmlType


class F32Format(FloatFormat):
    type = GgmlType.F32

    def load_weight(self, block: BlockReader, index: int) -> Value:
        return block.load_f32(4 * index)


class F16Format(FloatFormat):
    type = GgmlType.F16

    def load_weight(self, block: BlockReader, index: int) -> Value:
        return block.load_f16(2 * index)


class BF16Format(FloatFormat):
    type = GgmlType.BF16

    def load_weight(self, block: BlockReader, index: int) -> Value:
        pair = block.load_u32(index // 2 * 4)
        return (pair & 0xFFFF0000 if index % 2 else pair << 16).view(F32)


def unpack_4bit(block: BlockReader, array_offset: int, index: int, words: int = 4) -> Value:
    """Return the 4-bit codes of weights 4 * index to 4 * index + 3, one per byte.

    The array consists of runs of `words` words. A run's low nibbles precede its high nibbles in weight order.
    """
    run, position = divmod(index, 2 * words)
    return block.extract_bytewise(array_offset + 4 * (run * words + position % words), position // words * 4, 4)


def unpack_2bit(block: BlockReader, array_offset: int, index: int, target_bit: int = 0) -> Value:
    """Return the 2-bit codes of weights 4 * index to 4 * index + 3, each at `target_bit` of its byte.

    A run of 32 bytes holds 128 weights, the first 32 in the lowest two bits of each byte.
    """
    return block.extract_bytewise(array_offset + index // 32 * 32 + index % 8 * 4, index // 8 % 4 * 2, 2, target_bit)


class Q4_0(BlockQuantFormat):
    """F16 scale, 4-bit codes."""

    type = GgmlType.Q4_0
    max_code = 15
    zero_point = 8

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return unpack_4bit(block, 2, index)


class Q4_1(BlockQuantFormat):
    """F16 scale, F16 offset, 4-bit codes."""

    type = GgmlType.Q4_1
    max_code = 15

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return unpack_4bit(block, 4, index)

    def load_offset_scale(self, block: BlockReader) -> Value:
        return block.load_f16(2)


class Q5_0(BlockQuantFormat):
    """F16 scale, the high bit of each code, the low 4 bits of each code."""

    type = GgmlType.Q5_0
    max_code = 31
    zero_point = 16

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return unpack_4bit(block, 6, index) | spread_bits(block.extract_bits(2, 4 * index, 4), target_bit=4)


class Q5_1(Q4_1):
    """F16 scale, F16 offset, the high bit of each code, the low 4 bits of each code."""

    type = GgmlType.Q5_1
    max_code = 31

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return unpack_4bit(block, 8, index) | spread_bits(block.extract_bits(4, 4 * index, 4), target_bit=4)


class Q8_0(BlockQuantFormat):
    """F16 scale, signed 8-bit codes."""

    type = GgmlType.Q8_0
    max_code = 255
    zero_point = 128

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return block.load_u32(2 + 4 * index) ^ 0x80808080


class Q1_0(BlockQuantFormat):
    """F16 scale, one sign bit per weight."""

    type = GgmlType.Q1_0
    max_code = 2
    zero_point = 1

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return spread_bits(block.extract_bits(2, 4 * index, 4), target_bit=1)


class Q2_0(BlockQuantFormat):
    """F16 scale, 2-bit codes. A byte holds four consecutive weights."""

    type = GgmlType.Q2_0
    max_code = 3
    zero_point = 1

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        byte = block.extract_bits(2, 8 * index, 8)
        nibbles = byte | byte << 12
        return (nibbles | nibbles << 6) & 0x03030303


class TQ2_0(BlockQuantFormat):
    """2-bit ternary codes, F16 scale."""

    type = GgmlType.TQ2_0
    max_code = 3
    zero_point = 1

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return unpack_2bit(block, 0, index)

    def load_scale(self, block: BlockReader) -> Value:
        return block.load_f16(64)


class TQ1_0(BlockQuantFormat):
    """Ternary codes in runs of 32, 16 and 4 bytes, F16 scale. The codes are the base-3 digits of byte / 256."""

    type = GgmlType.TQ1_0
    max_code = 2
    zero_point = 1

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        if index < 40:
            first_index = 0
            offset = 0
            word_count = 8
        elif index < 60:
            first_index = 40
            offset = 32
            word_count = 4
        else:
            first_index = 60
            offset = 48
            word_count = 1
        digit, word = divmod(index - first_index, word_count)
        fraction = block.load_u32(offset + 4 * word).view(U8) * (1, 3, 9, 27, 81)[digit]
        return ((fraction > 85).to(U8) + (fraction > 170).to(U8)).view(U32)

    def load_scale(self, block: BlockReader) -> Value:
        return block.load_f16(52)
