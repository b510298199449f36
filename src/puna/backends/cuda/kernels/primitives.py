"""Device functions and record layouts that several kernels share."""

from importlib import import_module

import triton
import triton.language as tl

from puna.graph.ops import Activation

ptx = import_module("..ptx_emulation" if triton.knobs.runtime.interpret else "..ptx_instructions", __name__)

MAX_F16 = tl.constexpr(65504.0)

SILU = tl.constexpr(Activation.SILU.value)
GELU = tl.constexpr(Activation.GELU.value)
GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
RELU = tl.constexpr(Activation.RELU.value)
SIGMOID = tl.constexpr(Activation.SIGMOID.value)
TANH = tl.constexpr(Activation.TANH.value)

# Store modes: how a result is combined with the target's current value.
REPLACE = tl.constexpr(0)
ADD = tl.constexpr(1)
MULTIPLY = tl.constexpr(2)

# Word indices in the token records and the sequence records that `BatchDescriptor` uploads.
ROW_WORDS = tl.constexpr(5)
TOKEN, POSITION, TOKEN_TYPE, SEQUENCE, SOURCE = map(tl.constexpr, range(5))
FIRST_ROW, COUNT, START, LONG_ROPE, ADAPTER, STATE, SNAPSHOT, SNAPSHOT_LENGTH, TABLES = map(tl.constexpr, range(9))


@triton.jit
def load_sequence(rows: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Return a pointer to the record of the sequence that `row` belongs to."""
    return tl.load(rows + row * ROW_WORDS + SEQUENCE).to(tl.pointer_type(tl.int64))


@triton.jit
def is_padding_row(count: tl.tensor) -> tl.tensor:
    """Run the dependent-launch prologue, and return whether this program's row is beyond the batch."""
    ptx.launch_dependents()
    is_padding = tl.program_id(0) >= tl.load(count)
    ptx.wait_for_previous()
    return is_padding


@triton.jit
def lookup_nibbles(nibbles: tl.tensor, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """Replace each byte of `nibbles`, an index below 16, with that byte of the table held in words A to D."""
    pairs = nibbles | nibbles >> 4
    zero = nibbles * 0
    choices = pairs & 0xFF | pairs >> 8 & 0xFF00
    low = ptx.permute_bytes(zero + A, zero + B, choices & 0x7777)
    high = ptx.permute_bytes(zero + C, zero + D, choices & 0x7777)
    return ptx.permute_bytes(low, high, choices >> 1 & 0x4444 | 0x3210)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The closed form loses precision near zero, where soft-capping mostly evaluates it.
    square = x * x
    small = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(tl.abs(x) < 0.3, small, 1 - 2 / (tl.exp(x + x) + 1))


@triton.jit
def activate(x: tl.tensor, activation: tl.tensor) -> tl.tensor:
    if activation == SILU:
        x = x / (1 + tl.exp(-x))
    elif activation == GELU:
        x = x * (0.5 + 0.5 * tl.erf(x * 0.7071067811865476))
    elif activation == GELU_TANH:
        x = x / (1 + tl.exp(x * (1 + 0.044715 * x * x) * -1.5957691216057308))
    elif activation == RELU:
        x = tl.where(x < 0, 0.0, x)
    elif activation == SIGMOID:
        x = 1 / (1 + tl.exp(-x))
    elif activation == TANH:
        x = tanh(x)
    return x


@triton.jit
def clamp(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Clamp `x` to [-limit, limit], preserving NaN."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def compute_norm_statistics(x: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, NORM: tl.constexpr) -> tl.tuple:
    """Return each row's mean (0 for RMS norm) and reciprocal standard deviation."""
    mean = tl.zeros((x.shape[0], 1), tl.float32)
    if NORM.is_centered:
        mean = tl.sum(x, 1, keep_dims=True) / SIZE
        x = tl.where(mask, x - mean, 0.0)
    return mean, 1 / tl.sqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + NORM.epsilon)


@triton.jit
def apply_norm_weights(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, mask: tl.tensor, NORM: tl.constexpr
) -> tl.tensor:
    if NORM.has_weight:
        x *= tl.load(weight, mask, 0.0)
    if NORM.has_bias:
        x += tl.load(bias, mask, 0.0)
    return tl.where(mask, x, 0.0)
