"""I-quants (IQ1, IQ2, IQ3): an index selects 4 or 8 magnitudes from a codebook, and signs are stored separately."""

import functools
from abc import abstractmethod
from typing import Any, ClassVar

from puna.jit import U16, Value, math_ops
from puna.jit.primitives import map_nibble
from puna.quant.block import BlockReader, spread_bits
from puna.quant.format import BlockQuantFormat
from puna.quant.types import GgmlType


@functools.cache
def _load_codebook(name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the distinct magnitudes of ggml's grid `name`, and each entry as 16 bits of indices into them.

    A nibble holds one weight's index for 4-weight entries, and the 2-bit indices of weights i and i + 4 otherwise.
    """
    from gguf import quants

    quant_class = getattr(quants, name)
    quant_class.init_grid()
    magnitudes = tuple(quant_class.grid_map)
    entries = quant_class.grid.reshape(quant_class.grid_shape).tolist()
    bit_offsets = [nibble + half for half in (0, 2) for nibble in (0, 8, 4, 12)]
    packed_entries = tuple(
        sum(magnitudes.index(magnitude) << bit_offsets[i] for i, magnitude in enumerate(entry)) for entry in entries
    )
    return magnitudes, packed_entries


class CodebookFormat(BlockQuantFormat):
    """A format whose codes come from a codebook. Each group scale is 2 * scale_bits + 1."""

    entry_size: ClassVar[int] = 8  # weights per codebook entry
    scale_factor: ClassVar[float] = 1 / 8
    max_code = 124
    zero_point = 62

    @abstractmethod
    def load_entry_index(self, block: BlockReader, entry: int) -> Value:
        """Return the codebook index for the block's `entry`-th run of `entry_size` weights."""

    @abstractmethod
    def load_signs(self, block: BlockReader, octet: int) -> Value:
        """Return the sign bits of weights 8 * octet to 8 * octet + 7."""

    @abstractmethod
    def load_scale_bits(self, block: BlockReader, group: int) -> Value: ...

    def get_levels(self) -> list[int]:
        """Return the 16 codes, indexed by the sign in bit 3 and the magnitude's index in bits 0-2."""
        magnitudes = [*_load_codebook(self.type.name)[0], *[0] * 8][:8]
        return [self.zero_point + sign * magnitude for sign in (1, -1) for magnitude in magnitudes]

    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        entry, half = divmod(index, self.entry_size // 4)
        _, codebook = _load_codebook(self.type.name)
        nibbles = block.lookup_entry(codebook, self.load_entry_index(block, entry), entry)
        ranks = (nibbles | nibbles << 12 & 0xFFFF0000) >> 2 * half
        ranks &= 0x07070707 if self.entry_size == 4 else 0x03030303
        return block.lookup_nibbles(self.get_levels(), ranks | self.load_sign_mask(block, index))

    def load_sign_mask(self, block: BlockReader, index: int) -> Value:
        """Return the signs of weights 4 * index to 4 * index + 3, each in bit 3 of its byte."""
        return spread_bits(self.load_signs(block, index // 2) >> index % 2 * 4, target_bit=3)

    def load_scale(self, block: BlockReader) -> Value:
        return block.load_f16(0) * self.scale_factor

    def load_group_scale(self, block: BlockReader, group: int) -> Value:
        return self.load_scale_bits(block, group) << 1 | 1


def _compute_nibble_parity(word: Any) -> Any:
    """Return the parity of the low four bits of `word`, in bit 7."""
    folded = word << 4 ^ word << 6
    return (folded ^ folded << 1) & 0x80


def _append_parity_bit(sign_bits: Value) -> Value:
    """Derive the eighth sign from seven: the number of negative weights is always even."""
    return sign_bits | map_nibble(_compute_nibble_parity, sign_bits ^ sign_bits >> 4)


class IQ2_XXS(CodebookFormat):
    type = GgmlType.IQ2_XXS

    def load_entry_index(self, block: BlockReader, entry: int) -> Value:
        return block.extract_bits(2 + entry // 4 * 8, entry % 4 * 8, 8)

    def load_signs(self, block: BlockReader, octet: int) -> Value:
        return _append_parity_bit(block.extract_bits(6 + octet // 4 * 8, octet % 4 * 7, 7))

    def load_scale_bits(self, block: BlockReader, group: int) -> Value:
        return block.extract_bits(6 + 8 * group, 28, 4)


class IQ2_XS(CodebookFormat):
    type = GgmlType.IQ2_XS
    group_size = 16

    def load_entry_index(self, block: BlockReader, entry: int) -> Value:
        return block.extract_bits(2, 16 * entry, 9)

    def load_signs(self, block: BlockReader, octet: int) -> Value:
        return _append_parity_bit(block.extract_bits(2, 16 * octet + 9, 7))

    def load_scale_bits(self, block: BlockReader, group: int) -> Value:
        return block.extract_bits(66, 4 * group, 4)


class IQ2_S(CodebookFormat):
    type = GgmlType.IQ2_S
    group_size = 16

    def load_entry_index(self, block: BlockReader, entry: int) -> Value:
        return block.extract_bits(2, 8 * entry, 8) | block.extract_bits(66, 2 * entry, 2) << 8

    def load_signs(self, block: BlockReader, octet: int) -> Value:
        return block.extract_bits(34, 8 * octet, 8)

    def load_scale_bits(self, block: BlockReader, group: int) -> Value:
        return block.extract_bits(74, 4 * group, 4)


class IQ3_XXS(CodebookFormat):
    type = GgmlType.IQ3_XXS
    entry_size = 4
    scale_factor = 1 / 4

    def load_entry_index(self, block: BlockReader, entry: int) -> Value:
        return block.extract_bits(2, 8 * entry, 8)

    def load_signs(self, block: BlockReader, octet: int) -> Value:
        return _append_parity_bit(block.extract_bits(66 + octet // 4 * 4, octet % 4 * 7, 7))

    def load_scale_bits(self, block: BlockReader, group: int) -> Value:
        return block.extract_bits(66 + 4 * group, 28, 4)


class IQ3_S(CodebookFormat):
    type = GgmlType.IQ3_S
    entry_size = 4
    scale_factor = 1.0
    max_code = 30
    zero_point = 15

    def load_entry_index(self, block: BlockReader, entry: int) -> Value:
        return block.extract_bits(2, 8 * entry, 8) | block.extract_bits(66, entry, 1) << 8

    def load_signs(self, block: BlockReader, octet: int) -> Value:
        return block.extract_bits(74, 8 * octet, 8)

    def load_scale_bits(self, block: BlockReader, group: int) -> Value:
        return block.extract_bits(106, 4 * group, 4)


class IQ1_S(CodebookFormat):
    """Codebook values are -1, 0 or 1. The sign bit shifts a whole entry by +1/8 or -1/8."""

    type = GgmlType.IQ1_S
    max_code = 18
    zero_point = 9

    def get_levels(self) -> list[int]:
        return [self.zero_point + 8 * magnitude + shift for shift in (1, -1) for magnitude in (-1, 0, 1, 0, 0, 0, 0, 0)]

    def load_entry_index(self, block: BlockReader, entry: int) -> Value:
        return block.extract_bits(2, 8 * entry, 8) | block.extract_bits(34, entry // 4 * 16 + entry % 4 * 3, 3) << 8

    def load_signs(self, block: BlockReader, octet: int) -> Value:
        return block.extract_bits(34, octet // 4 * 16 + 15, 1)

    def load_sign_mask(self, block: BlockReader, index: int) -> Value:
        return -self.load_signs(block, index // 2) & 0x08080808

    def load_scale_bits(self, block: BlockReader, group: int) -> Value:
        return block.extract_bits(34, 16 * group + 12, 3)


class IQ1_M(IQ1_S):
    type = GgmlType.IQ1_M
    group_size = 16

    def load_entry_index(self, block: BlockReader, entry: int) -> Value:
        return block.extract_bits(0, 8 * entry, 8) | block.extract_bits(32, 4 * entry, 3) << 8

    def load_signs(self, block: BlockReader, octet: int) -> Value:
        return block.extract_bits(32, 4 * octet + 3, 1)

    def load_scale_bits(self, block: BlockReader, group: int) -> Value:
        return block.extract_bits(48, group // 4 * 16 + group % 4 * 3, 3)

    def load_scale(self, block: BlockReader) -> Value:
        """Assemble the F16 scale from the top nibbles of the four 16-bit fields that hold the group scales."""
        a, b, c, d = (block.extract_bits(48, 16 * i + 12, 4) << 4 * i for i in range(4))
        return math_ops.from_f16((a | b | c | d).to(U16)) * self.scale_factor
