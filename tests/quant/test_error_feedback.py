import gguf
import numpy as np
import pytest

from puna.jit.isa import ISAS
from puna.quant.error_feedback import factor_hessian, quantize_with_feedback
from puna.quant.packing import BLOCK_LAYOUTS
from puna.quant.quantize import quantize
from puna.quant.types import GgmlType as T

WIDTH = 512


@pytest.fixture(scope="module")
def hessian():
    """The second moment of inputs that are correlated and have unequal scales."""
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((WIDTH, WIDTH)))[0]
    mixing = np.arange(1, WIDTH + 1)[:, None] ** -0.4 * rotation * rng.lognormal(0, 0.5, WIDTH)
    return (mixing.T @ mixing).astype(np.float32)


def make_weights():
    return (np.random.default_rng(1).standard_t(6, (37, WIDTH)) / 50).astype(np.float32)


def dequantize_blocks(blocks, type):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type.name])


def compute_output_error(blocks, type, values, hessian):
    error = dequantize_blocks(blocks, type) - values
    return ((error @ hessian) * error).sum()


@pytest.mark.parametrize("type", sorted(BLOCK_LAYOUTS.keys() - {T.Q8_0}), ids=lambda type: type.name)
def test_feedback_reaches_the_theoretical_reduction_of_output_error(type, hessian):
    values = make_weights()
    # Ideal feedback replaces each input's variance by its conditional variance, whose product is the determinant.
    expected_ratio = np.exp(np.linalg.slogdet(hessian)[1] / WIDTH - np.log(hessian.diagonal()).mean())
    weighted_blocks = quantize(type, T.F32, values.view(np.uint8), hessian.diagonal())

    blocks = quantize_with_feedback(type, values, factor_hessian(hessian, type))

    errors = [compute_output_error(candidate, type, values, hessian) for candidate in (blocks, weighted_blocks)]
    assert errors[0] / errors[1] < 1.15 * expected_ratio < 0.7


@pytest.mark.parametrize("type", [T.Q4_1, T.Q4_K, T.IQ4_XS], ids=lambda type: type.name)
def test_zero_rows_stay_zero_and_unrepresentable_weights_raise(type, hessian):
    factors = factor_hessian(hessian, type)
    values = np.zeros((2, WIDTH), np.float32)
    assert not dequantize_blocks(quantize_with_feedback(type, values, factors), type).any()
    for value in (np.nan, np.inf, 1e12):
        values[1, 300] = value
        with pytest.raises(OverflowError):
            quantize_with_feedback(type, values, factors)


def test_narrow_vectors_give_the_same_error(hessian):
    factors = factor_hessian(hessian, T.Q4_0)
    outputs = [
        quantize_with_feedback(T.Q4_0, make_weights(), factors, isa) for isa in (None, ISAS["neon"].as_emulated())
    ]
    native_error, emulated_error = (compute_output_error(out, T.Q4_0, make_weights(), hessian) for out in outputs)
    assert emulated_error == pytest.approx(native_error, rel=0.05)
