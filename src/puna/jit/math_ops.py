"""Rounding, float conversion and elementary functions of F32 values, implemented without libm."""

import math
from collections.abc import Sequence

from puna.jit.function import get_builder
from puna.jit.types import F16, F32, I32, U16, U32
from puna.jit.values import Value, fma, maximum, minimum, select

_ROUNDING_BIAS = 1.5 * 2**23  # adding it to x leaves round(x) in the low mantissa bits
_ROUNDING_BIAS_BITS = 0x4B400000
F16_MAX = 65504.0


def round_nearest(x: Value) -> Value:
    """Round to the nearest integer, ties to even, as F32. Requires |x| < 2**22."""
    return (x + _ROUNDING_BIAS) - _ROUNDING_BIAS


def round_to_int(x: Value) -> Value:
    """Round to the nearest integer, ties to even, as I32. Requires |x| < 2**22."""
    return (x + _ROUNDING_BIAS).view(I32) - _ROUNDING_BIAS_BITS


def clamp(x: Value, low: Value | float, high: Value | float) -> Value:
    """Limit `x` to [low, high]. NaN propagates."""
    return minimum(high, maximum(low, x))


def from_f16(bits: Value) -> Value:
    """Convert F16 bit patterns in U16 lanes to F32."""
    if get_builder().isa.can_emit("f16c"):
        return bits.view(F16).to(F32)
    wide = bits.to(U32)
    shifted = (wide & 0x7FFF) << 13
    magnitude = select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, (shifted.view(F32) * 2.0**112).view(U32))
    return (magnitude | (wide & 0x8000) << 16).view(F32)


def to_f16(x: Value) -> Value:
    """Round F32 to the nearest F16, and return its bits as U16."""
    if get_builder().isa.can_emit("f16c"):
        return x.to(F16).view(U16)
    magnitude = abs(x).view(U32)
    subnormal = (abs(x) + 0.5).view(U32) - 0x3F000000
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    half = select(magnitude < 113 << 23, subnormal, minimum(normal, 0x7C00))
    return (select(magnitude > 0x7F800000, 0x7E00, half) | x.view(U32) >> 16 & 0x8000).to(U16)


def to_bf16(x: Value) -> Value:
    """Round F32 to the nearest BF16, and return its bits as U16."""
    bits = x.view(U32)
    return select(x.equals(x), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).to(U16)


def evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate by Horner's method. `coefficients` start with the constant term."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def exp2(x: Value) -> Value:
    """Return 2**x for x < 128, with a relative error of 2e-7. For x < -126.5 the result is exactly zero."""
    x = maximum(-127.0, x)
    shifted = x + (_ROUNDING_BIAS + 127)
    fraction = x - (shifted - (_ROUNDING_BIAS + 127))
    coefficients = (1.0, 0.6931469775, 0.2402224208, 0.0555073374, 0.0096715126, 0.0013264727)
    return evaluate_polynomial(fraction, coefficients) * (shifted.view(I32) << 23).view(F32)


def exp(x: Value) -> Value:
    return exp2(minimum(126.0, x * math.log2(math.e)))


def log(x: Value) -> Value:
    """Return the natural logarithm. `x` must be positive and not subnormal."""
    exponent = (x.view(I32) - 0x3F3504F3) >> 23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = (x.view(I32) - (exponent << 23)).view(F32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    exponent = exponent.to(F32)
    return fma(exponent, math.log(2), ratio * evaluate_polynomial(ratio * ratio, (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9)))


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def tanh(x: Value) -> Value:
    # The closed form loses precision near zero, where logit soft-capping mostly evaluates it.
    series = x * evaluate_polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return select(abs(x) < 0.3, series, 1.0 - 2.0 / (exp(x + x) + 1.0))


def erf(x: Value) -> Value:
    """Approximate erf to 2e-7, by formula 7.1.26 of Abramowitz and Stegun."""
    t = 1.0 / fma(abs(x), 0.3275911, 1.0)
    tail = t * evaluate_polynomial(t, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)) * exp(-x * x)
    return select(x < 0.0, tail - 1.0, 1.0 - tail)
