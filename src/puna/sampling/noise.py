"""Seeded sampling by the Gumbel-max trick, with noise that depends only on the seed, the position and the token id.

A draft model and its target model thus add the same noise to each token, and usually draw the same one. Inverting a
CDF with a shared uniform number would lose that agreement whenever the two models order their candidates differently.
"""

import numpy as np
from numpy.typing import NDArray

from puna.jit import F32, F64, U64, Value, math_ops, select

_UINT64_MASK = 2**64 - 1
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def compute_exponential_noise(seed: int, position: int, ids: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return an Exp(1) variate for each of `ids`. Minus its logarithm is Gumbel noise."""
    key = seed
    for addend in (0, position):
        key = _mix_bits((key + (addend + 1) * _GOLDEN_GAMMA) & _UINT64_MASK)
    bits = _mix_bits(ids.view(np.uint64) * _GOLDEN_GAMMA + key)
    noise: NDArray[np.float64] = -np.log(((bits >> 12) + 0.5) * 2.0**-52)
    return noise


def emit_exponential_noise(seed: Value, position: Value, token: Value) -> Value:
    """The kernel counterpart of `compute_exponential_noise`, for one token. The result is F32."""
    key = _mix_bits(seed.to(U64) + _GOLDEN_GAMMA)
    key = _mix_bits(key + (position.to(U64) + 1) * _GOLDEN_GAMMA)
    uniform = ((_mix_bits(token.to(U64) * _GOLDEN_GAMMA + key) >> 12).to(F64) + 0.5) * 2.0**-52
    # An unlikely token wins only if `uniform` is near 1, where F32 is too coarse, so a series replaces the logarithm.
    complement = (uniform * -1.0 + 1.0).to(F32)
    series = complement * math_ops.evaluate_polynomial(complement, (1, 1 / 2, 1 / 3, 1 / 4, 1 / 5))
    return select(complement < 1 / 16, series, -math_ops.log(uniform.to(F32)))


def draw_index(seed: int, position: int, ids: NDArray[np.int64], weights: NDArray[np.float64]) -> int:
    """Return an index into `ids`, with probability proportional to `weights`."""
    return int((weights / compute_exponential_noise(seed, position, ids)).argmax())


def _mix_bits[Bits: (int, NDArray[np.uint64], Value)](value: Bits) -> Bits:
    """The output function of SplitMix64."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _UINT64_MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _UINT64_MASK
    return value ^ value >> 31
