"""Base classes that describe a quantization format. Dequantization, weight layouts and matmuls derive from them."""

from abc import ABC, abstractmethod
from typing import ClassVar

from puna.jit import F32, I32, U8, Value, concat
from puna.quant.block import BlockReader
from puna.quant.types import GgmlType


class QuantFormat(ABC):
    type: ClassVar[GgmlType]

    @property
    def block_weights(self) -> int:
        return self.type.block_weights

    @property
    def block_bytes(self) -> int:
        return self.type.count_bytes(self.block_weights)

    @abstractmethod
    def dequantize_quad(self, block: BlockReader, index: int) -> Value:
        """Return weights 4 * index to 4 * index + 3 as an F32 vector. `block` must have one lane."""

    def __repr__(self) -> str:
        return self.type.name


class FloatFormat(QuantFormat):
    """Unquantized weights, which kernels process in blocks of 16."""

    block_weights = 16

    @abstractmethod
    def load_weight(self, block: BlockReader, index: int) -> Value: ...

    def dequantize_quad(self, block: BlockReader, index: int) -> Value:
        return concat([self.load_weight(block, 4 * index + i) for i in range(4)])


class BlockQuantFormat(QuantFormat):
    """weight = scale * group_scale * (code - zero_point) + offset_scale * group_offset, for codes in [0, max_code].

    A `load_*` method returns None for a factor that the format does not have.
    """

    max_code: ClassVar[int]
    zero_point: ClassVar[int] = 0
    group_size: ClassVar[int] = 32  # weights that share a group scale
    has_float_group_scales: ClassVar[bool] = False

    @property
    def group_count(self) -> int:
        return self.block_weights // self.group_size

    @abstractmethod
    def unpack_codes(self, block: BlockReader, index: int) -> Value:
        """Return a word whose bytes are the codes of weights 4 * index to 4 * index + 3."""

    def load_scale(self, block: BlockReader) -> Value | None:
        return block.load_f16(0)

    def load_group_scale(self, block: BlockReader, group: int) -> Value | None:
        """Return the scale of `group`: an F32 if `has_float_group_scales`, else an integer of at most 16 bits."""
        return None

    def load_offset_scale(self, block: BlockReader) -> Value | None:
        return None

    def load_group_offset(self, block: BlockReader, group: int) -> Value | None:
        """Return the offset of `group`, an integer of at most 15 bits. In a format with one group, None means 1."""
        return None

    @property
    def has_offsets(self) -> bool:
        return type(self).load_offset_scale is not BlockQuantFormat.load_offset_scale

    @property
    def has_integer_group_scales(self) -> bool:
        return not self.has_float_group_scales and type(self).load_group_scale is not BlockQuantFormat.load_group_scale

    def dequantize_quad(self, block: BlockReader, index: int) -> Value:
        group = 4 * index // self.group_size
        weights = (self.unpack_codes(block, index).view(U8).to(I32) - self.zero_point).to(F32)
        weights *= multiply_scales(self.load_scale(block), self.load_group_scale(block, group))
        if self.has_offsets:
            weights += multiply_scales(self.load_offset_scale(block), self.load_group_offset(block, group))
        return weights


def multiply_scales(*factors: Value | None) -> Value:
    """Multiply one or two factors as F32, skipping any that is None."""
    first, *rest = (
        factor if factor.type.kind == "f" else factor.view(I32).to(F32) for factor in factors if factor is not None
    )
    return first * rest[0] if rest else first
