"""Activation functions on a vector, inlined into other kernels."""

import math

from puna.graph.ops import Activation
from puna.jit import Value, fma, math_ops, maximum, select


def apply_activation(activation: Activation, x: Value) -> Value:
    match activation:
        case Activation.IDENTITY:
            return x
        case Activation.SILU:
            return x / (1.0 + math_ops.exp(-x))
        case Activation.GELU:
            return x * fma(math_ops.erf(x * math.sqrt(0.5)), 0.5, 0.5)
        case Activation.GELU_TANH:
            return x / (1.0 + math_ops.exp(x * fma(x * x, 0.044715, 1.0) * -math.sqrt(8 / math.pi)))
        case Activation.RELU:
            return maximum(0.0, x)
        case Activation.SIGMOID:
            return math_ops.sigmoid(x)
        case Activation.TANH:
            return math_ops.tanh(x)
        case Activation.RELU_SQUARED:
            return maximum(0.0, x) * x
        case Activation.SOFTPLUS:
            # The series avoids the rounding of 1 + small, which would leave a tiny result with few correct digits.
            small = math_ops.exp(-abs(x))
            return maximum(0.0, x) + select(small < 1e-3, small * fma(small, -0.5, 1.0), math_ops.log(1.0 + small))
