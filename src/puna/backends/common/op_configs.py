"""Compile-time shapes and constants of ops, as the kernels of every back end use them.

The configs are frozen dataclasses: they are keys of the kernel caches, and Triton would unpack a tuple.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from puna.graph.ops import GatedDeltaNet, Norm, Rope


@dataclass(frozen=True)
class NormConfig:
    epsilon: float
    is_centered: bool  # LayerNorm if true, else RMSNorm
    has_weight: bool
    has_bias: bool

    @classmethod
    def from_norm(cls, norm: Norm | None) -> NormConfig | None:
        return cls(norm.epsilon, norm.centered, norm.weight is not None, norm.bias is not None) if norm else None


@dataclass(frozen=True)
class DeltaNetConfig:
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    conv_kernel_size: int
    channel_count: int  # of the convolution: all query heads, then all key heads, then all value heads
    grouped_heads: bool = False

    @classmethod
    def from_op(cls, op: GatedDeltaNet) -> DeltaNetConfig:
        channel_count = 2 * op.num_key_heads * op.key_size + op.num_value_heads * op.value_size
        return cls(
            op.num_key_heads,
            op.num_value_heads,
            op.key_size,
            op.value_size,
            op.conv_kernel_size,
            channel_count,
            op.grouped_heads,
        )


def get_norm_weight_stride(weight_size: int, group_size: int) -> int:
    """Return the offset between the norm weights of consecutive groups or heads: 0 if they share one weight."""
    return group_size if weight_size > group_size else 0


def get_rotary_dim(rope: Rope | None) -> int:
    """Return how many leading dimensions of each head RoPE rotates."""
    return 2 * len(rope.frequencies) if rope else 0


def compute_signed_frequencies(rope: Rope) -> NDArray[np.float64]:
    """Return each rotary dimension's frequency in turns per position, with shape (2, rotary_dim).

    Row 0 is for short contexts and row 1 for LongRoPE. The first dimension of each pair has a negative frequency,
    so that both rotate by one formula: x * cos(angle) + partner * sin(angle).
    """
    frequencies = np.array([rope.frequencies, rope.long_frequencies or rope.frequencies]) / math.tau
    return _merge_pairs(rope, -frequencies, frequencies)


def compute_axis_frequencies(rope: Rope) -> NDArray[np.float64]:
    """Return `compute_signed_frequencies` for M-RoPE, with shape (2, 3, rotary_dim). It is 0 on the other axes."""
    is_on_axis = np.arange(3)[:, None] == np.array(rope.axes)
    return np.asarray(compute_signed_frequencies(rope)[:, None] * _merge_pairs(rope, is_on_axis, is_on_axis))


def _merge_pairs[T: np.generic](rope: Rope, first: NDArray[T], second: NDArray[T]) -> NDArray[T]:
    """Given rows of values for each pair's first and second dimension, return rows in the order of dimensions."""
    group_count = len(rope.frequencies) if rope.interleaved else rope.group_count
    grouped_shape = (len(first), group_count, -1)
    return np.stack([first.reshape(grouped_shape), second.reshape(grouped_shape)], axis=2).reshape(len(first), -1)
