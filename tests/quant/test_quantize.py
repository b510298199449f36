import ctypes

import gguf
import numpy as np
import pytest

from puna.jit.isa import ISAS, get_supported_isas
from puna.quant.packing import BLOCK_LAYOUTS
from puna.quant.quantize import quantize
from puna.quant.types import GgmlType as T

ALL_TYPES = pytest.mark.parametrize("type", BLOCK_LAYOUTS, ids=lambda type: type.name)

# The relative RMS error of llama.cpp's quantizers on `make_weights()`.
LLAMA_CPP_ERROR = {
    T.Q8_0: 0.00642,
    T.Q4_0: 0.10229,
    T.Q4_1: 0.08723,
    T.Q5_0: 0.05095,
    T.Q5_1: 0.04215,
    T.Q2_K: 0.3236,
    T.Q3_K: 0.17249,
    T.Q4_K: 0.08025,
    T.Q5_K: 0.04077,
    T.Q6_K: 0.02061,
    T.IQ4_NL: 0.08557,
    T.IQ4_XS: 0.08638,
}


def make_weights(row_count=37, width=768):
    return (np.random.default_rng(0).standard_t(6, (row_count, width)) / 50).astype(np.float32)


def round_trip(type, values, **options):
    blocks = quantize(type, T.F32, values.view(np.uint8), **options)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type.name])


def compute_relative_error(dequantized, values, importance=1.0):
    return np.sqrt((importance * (dequantized - values) ** 2).sum() / (importance * values**2).sum())


@ALL_TYPES
def test_quantization_error_is_at_most_llama_cpp_error(type):
    assert compute_relative_error(round_trip(type, make_weights()), make_weights()) <= LLAMA_CPP_ERROR[type]


@pytest.mark.parametrize("type", [T.Q4_0, T.Q2_K, T.Q4_K, T.Q6_K, T.IQ4_XS], ids=lambda type: type.name)
def test_imatrix_error_matches_llama_cpp(type, peers_directory):
    values = make_weights()
    importance = np.random.default_rng(1).lognormal(size=768).astype(np.float32)
    reference_blocks = np.empty((len(values), type.count_bytes(768)), np.uint8)
    library = ctypes.CDLL(str(peers_directory / "build/bin/libggml-base.so"))
    sizes = map(ctypes.c_int64, (0, *values.shape))
    library.ggml_quantize_chunk(int(type), values.ctypes, reference_blocks.ctypes, *sizes, importance.ctypes)

    actual_error = compute_relative_error(round_trip(type, values, importance=importance), values, importance)

    reference = gguf.dequantize(reference_blocks, gguf.GGMLQuantizationType[type.name])
    assert actual_error < 1.01 * compute_relative_error(reference, values, importance)
    assert actual_error < compute_relative_error(round_trip(type, values), values, importance)


@pytest.mark.parametrize("source", [T.F32, T.F16, T.BF16], ids=lambda type: type.name)
@pytest.mark.parametrize("type", [T.Q8_0, T.F32, T.F16, T.BF16], ids=lambda type: type.name)
def test_direct_rounding_matches_gguf_package_bytes(type, source):
    gguf_target, gguf_source = (gguf.GGMLQuantizationType[ggml_type.name] for ggml_type in (type, source))
    rows = gguf.quantize(make_weights(width=768 if type is T.Q8_0 else 45), gguf_source).view(np.uint8)

    expected = gguf.quantize(gguf.dequantize(rows, gguf_source), gguf_target)

    assert quantize(type, source, rows).tobytes() == expected.tobytes()


@ALL_TYPES
def test_degenerate_blocks_round_trip(type):
    spike = np.eye(1, 256, 40)[0]
    rows = np.float32([np.zeros(256), np.full(256, 0.5), np.full(256, -3), spike, -900 * spike, np.full(256, 1e-30)])
    assert (abs(round_trip(type, rows) - rows).max(axis=1) <= abs(rows).max(axis=1) / 100 + 1e-6).all()


@ALL_TYPES
def test_small_and_large_weights_keep_their_precision(type):
    for factor in (0.01, 1000):
        values = make_weights() * factor
        assert compute_relative_error(round_trip(type, values), values) < 1.2 * LLAMA_CPP_ERROR[type]


@pytest.mark.parametrize("type", [T.Q8_0, T.Q4_1, T.Q4_K, T.Q6_K], ids=lambda type: type.name)
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e9, 1e30])
def test_unrepresentable_weight_raises_overflow(type, value):
    values = make_weights()
    values[-1, -7] = value
    with pytest.raises(OverflowError):
        round_trip(type, values)


def test_weight_outside_f16_range_raises_overflow():
    with pytest.raises(OverflowError):
        round_trip(T.F16, np.float32([[1, 70_000]]))


@pytest.mark.parametrize("name", ["avx512", "avx2", "neon"])
def test_output_is_independent_of_vector_width_and_other_rows(name):
    rows = make_weights().view(np.uint8)
    expected = quantize(T.Q4_K, T.F32, rows)
    assert np.array_equal(quantize(T.Q4_K, T.F32, rows[5:], isa=ISAS[name].as_emulated()), expected[5:])


def test_portable_kernel_meets_the_error_bound():
    values = make_weights()
    dequantized = round_trip(T.Q5_K, values, isa=get_supported_isas()[-1])
    assert compute_relative_error(dequantized, values) <= LLAMA_CPP_ERROR[T.Q5_K]
