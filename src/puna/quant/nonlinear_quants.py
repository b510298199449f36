"""Non-linear 4-bit formats (IQ4, MXFP4, NVFP4): each nibble indexes a table of 16 unevenly spaced levels."""

from puna.jit import F32, I32, Value, select
from puna.quant.basic_quants import unpack_4bit
from puna.quant.block import BlockReader
from puna.quant.format import BlockQuantFormat
from puna.quant.types import GgmlType

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4_LEVELS = [128 + level for level in IQ4_LEVELS]
_DOUBLED_E2M1_LEVELS = [12 + sign * magnitude for sign in (1, -1) for magnitude in (0, 1, 2, 3, 4, 6, 8, 12)]


class IQ4_NL(BlockQuantFormat):
    type = GgmlType.IQ4_NL
    max_code = 241
    zero_point = 128

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return block.lookup_nibbles(_IQ4_LEVELS, unpack_4bit(block, 2, index))


class IQ4_XS(IQ4_NL):
    type = GgmlType.IQ4_XS

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return block.lookup_nibbles(_IQ4_LEVELS, unpack_4bit(block, 8, index))

    def load_group_scale(self, block: BlockReader, group: int) -> Value:
        return (block.extract_bits(4, 4 * group, 4) | (block.load_u16(2) >> 2 * group & 3) << 4).view(I32) - 32


class MXFP4(BlockQuantFormat):
    type = GgmlType.MXFP4
    max_code = 24
    zero_point = 12

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return block.lookup_nibbles(_DOUBLED_E2M1_LEVELS, unpack_4bit(block, 1, index))

    def load_scale(self, block: BlockReader) -> Value:
        """Return 2 ** (exponent - 128), which is subnormal for exponents 0 and 1."""
        exponent = block.load_u8(0)
        return select(exponent < 2, exponent + 1 << 21, exponent - 1 << 23).view(F32)


class NVFP4(BlockQuantFormat):
    type = GgmlType.NVFP4
    max_code = 24
    zero_point = 12
    group_size = 16
    has_float_group_scales = True

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        return block.lookup_nibbles(_DOUBLED_E2M1_LEVELS, unpack_4bit(block, 4, index, words=2))

    def load_scale(self, block: BlockReader) -> None:
        return None

    def load_group_scale(self, block: BlockReader, group: int) -> Value:
        """Return the unsigned E4M3 scale, halved because the levels are doubled. NaN is read as zero."""
        byte = block.extract_bits(0, 8 * group, 8)
        unsigned = byte & 127
        magnitude = select(unsigned < 8, unsigned.to(F32) * 2.0**-10, ((unsigned << 20) + (119 << 23)).view(F32))
        return select(byte.equals(127), 0.0, magnitude)
