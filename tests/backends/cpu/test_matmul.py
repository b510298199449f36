"""The matmul kernel against dequantized weights, for every quant format and instruction set."""

from dataclasses import replace

import numpy as np
import pytest

from puna.backends.common.panels import PackedMatrix, PanelLayout, get_panel_rows
from puna.backends.cpu.kernels.activation_format import choose_activation_format, quantize_activations
from puna.backends.cpu.kernels.matmul import matmul_panel
from puna.jit.isa import ISAS, get_best_isa, get_supported_isas
from puna.quant.int16 import BLOCK_SIZES, Int16Format
from puna.quant.registry import FORMATS
from puna.quant.types import GgmlType as Type
from tests.support.blocks import dequantize_reference, make_random_rows

# These cover every code path: floats, one or several groups, offsets, signed codes, lookup tables and float scales.
REPRESENTATIVE_TYPES = [Type.F16, Type.BF16, Type.Q4_1, Type.Q5_0, Type.Q8_0, Type.Q4_K, Type.IQ4_NL, Type.NVFP4]
PAIRING_ISA = replace(ISAS["avx512-vnni"], tune="znver4").as_emulated()
INTEL_VNNI_ISA = replace(ISAS["avx512-vnni"], tune="icelake-server").as_emulated()
# Under emulation, both of the omitted ISAs emit the same code as INTEL_VNNI_ISA.
EMULATED_ISAS = [PAIRING_ISA, INTEL_VNNI_ISA]
EMULATED_ISAS += [isa for name, isa in ISAS.items() if name not in ("avx512-bf16", "avx512-vnni")]
TOKEN_COUNT = 27  # takes every height of register tile


def run_matmul(isa, type, rows, inputs, format=None):
    """Return `inputs` times the transpose of one panel of quantized `rows`."""
    format = format or FORMATS[type]
    panel_rows = get_panel_rows(isa)
    token_count = len(inputs)
    layout = PanelLayout(format, panel_rows, inputs.shape[1], panel_rows, source_type=type)
    packed = PackedMatrix(layout, np.zeros(layout.nbytes, np.uint8))
    packed.pack_rows(isa, rows[:3], 0)
    packed.pack_rows(isa, rows[3:], 3)

    activation_format = choose_activation_format(format, isa, token_count > 1)
    quantize = quantize_activations.compile(isa, activation_format=activation_format)
    quantized = np.zeros(token_count * activation_format.get_token_bytes(layout.blocks_per_row), np.uint8)
    for token, row in enumerate(inputs):
        quantize(row, layout.blocks_per_row, token, token_count, quantized)

    matmul = matmul_panel.compile(isa, format=format, is_multi_token=token_count > 1)
    output = np.ones((token_count, panel_rows), np.float32)
    matmul(packed.memory, quantized, layout.blocks_per_row, token_count, output)
    return output


def make_lossless_inputs(activation_format):
    """Return integers that reach `max_code` in every block and keep within `max_code_sum`, so that none is rounded."""
    max_code = activation_format.max_code or 100
    limit = max_code
    if activation_format.max_code_sum:
        limit = activation_format.max_code_sum // (2 * activation_format.words_per_sum)
    inputs = np.random.default_rng(0).integers(-limit, limit + 1, (TOKEN_COUNT, 512)).astype(np.float32)
    inputs[:3] = [[limit], [-limit], [0]]
    block_size = activation_format.block_size
    if activation_format.max_code_sum:
        for word in range(activation_format.words_per_sum):
            inputs[:, 4 * word :: block_size] = inputs[:, 4 * word + 1 :: block_size] = 0
    inputs[:, ::block_size] = max_code
    inputs[1:3, ::block_size] = [[-max_code], [0]]
    return inputs


def assert_matmul_is_exact(isa, type):
    rows = make_random_rows(type, get_panel_rows(isa), 512)
    inputs = make_lossless_inputs(choose_activation_format(FORMATS[type], isa, True))
    weights = dequantize_reference(type, rows).astype(np.float64)

    batched = run_matmul(isa, type, rows, inputs)

    assert np.all(np.abs(batched - inputs @ weights.T) <= 2e-6 * np.abs(inputs) @ np.abs(weights).T)
    for token in (0, 15, TOKEN_COUNT - 1):
        np.testing.assert_array_equal(run_matmul(isa, type, rows, inputs[token : token + 1])[0], batched[token])


@pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)
def test_matmul_matches_dequantized_weights_for_every_format(type):
    assert_matmul_is_exact(get_best_isa(), type)


@pytest.mark.parametrize("isa", get_supported_isas()[1:], ids=lambda isa: isa.name)
@pytest.mark.parametrize("type", REPRESENTATIVE_TYPES, ids=lambda type: type.name)
def test_matmul_is_correct_on_every_host_isa(isa, type):
    assert_matmul_is_exact(isa, type)


@pytest.mark.parametrize("isa", EMULATED_ISAS, ids=lambda isa: isa.name + isa.tune)
@pytest.mark.parametrize("type", [Type.BF16, Type.Q4_0, Type.Q8_0, Type.Q4_K], ids=lambda type: type.name)
def test_matmul_is_correct_on_every_emulated_isa(isa, type):
    assert_matmul_is_exact(isa.as_emulated(), type)


@pytest.mark.parametrize("name", ["avx-vnni", "avx2", "neon-i8mm"])
def test_signed_group_scales_with_a_zero_point_are_correct(name):
    assert_matmul_is_exact(ISAS[name].as_emulated(), Type.IQ4_XS)


@pytest.mark.parametrize(
    ("name", "type", "instruction"),
    [
        ("avx512-vnni", Type.Q4_K, "vpdpbusd"),
        ("avx512", Type.Q8_0, "vpmaddubsw"),
        ("avx-vnni", Type.Q4_K, "{vex}\tvpdpbusd"),
        ("avx2", Type.Q4_K, "vpmaddubsw"),
        ("ssse3", Type.IQ4_NL, "pshufb"),
        ("neon-i8mm", Type.Q4_K, "smmla"),
        ("neon-dotprod", Type.Q4_K, "sdot"),
        ("neon", Type.IQ4_NL, "tbl"),
    ],
)
def test_every_isa_compiles_to_its_native_instruction(name, type, instruction):
    assert instruction in matmul_panel.emit_assembly(ISAS[name], format=FORMATS[type], is_multi_token=True)


@pytest.mark.parametrize(("name", "instruction"), [("avx512-vnni", "vpdpwssd"), ("avx2", "vpmaddwd")])
def test_int16_matmul_compiles_to_its_native_instruction(name, instruction):
    assert instruction in matmul_panel.emit_assembly(ISAS[name], format=Int16Format(256), is_multi_token=True)


@pytest.mark.parametrize(
    "type", [Type.Q8_0, Type.Q5_K, Type.Q6_K, Type.IQ4_NL, Type.IQ3_XXS], ids=lambda type: type.name
)
def test_16_bit_sums_do_not_overflow_on_uniform_inputs(type):
    """Every input is at its block's maximum, and the rows of constant bytes include the largest codes."""
    isa = ISAS["avx2"].as_emulated()
    rows = make_random_rows(type, get_panel_rows(isa), 256)
    code_start = {Type.Q5_K: 16, Type.Q6_K: 0}.get(type, 2)
    code_end = {Type.Q6_K: 192}.get(type, type.block_bytes)
    rows.reshape(len(rows), -1, type.block_bytes)[:2, :, code_start:code_end] = [[[0x7F]], [[0xFF]]]
    inputs = np.float32([[1], [-1], [0.37]]) * np.ones(256, np.float32)
    weights = dequantize_reference(type, rows).astype(np.float64)

    output = run_matmul(isa, type, rows, inputs)

    assert np.all(np.abs(output - inputs @ weights.T) <= 0.02 * np.abs(inputs) @ np.abs(weights).T)


def round_to_bf16(values):
    return ((values.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize(
    ("isa", "type", "block_size"),
    [
        *((get_best_isa(), *case) for case in zip((Type.F32, Type.F16, Type.BF16), BLOCK_SIZES, strict=True)),
        *((isa, Type.F16, 256) for isa in (*get_supported_isas()[1:], INTEL_VNNI_ISA)),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_int16_matmul_has_a_fraction_of_the_error_of_bf16_inputs(isa, type, block_size):
    rows = make_random_rows(type, get_panel_rows(isa), 512)
    weights = dequantize_reference(type, rows).astype(np.float64)
    inputs = np.random.default_rng(1).standard_normal((TOKEN_COUNT, 512), np.float32)
    inputs[0] = weights[0]  # parallel blocks give the largest possible integer sum
    inputs[1] = -weights[1] * 1e-20
    inputs[2] *= 1e25
    inputs[3, 5] = 3000  # a massive activation
    expected = inputs @ weights.T

    batched = run_matmul(isa, type, rows, inputs, Int16Format(block_size))

    bf16_errors = np.linalg.norm(round_to_bf16(inputs) @ weights.T - expected, axis=1)
    errors = np.linalg.norm(batched - expected, axis=1)
    assert np.all(errors < 4e-4 * np.linalg.norm(expected, axis=1))
    assert np.median(errors / np.maximum(bf16_errors, 1e-30)) < 0.15
    for token in (0, 15, TOKEN_COUNT - 1):
        single = run_matmul(isa, type, rows, inputs[token : token + 1], Int16Format(block_size))
        np.testing.assert_array_equal(single[0], batched[token])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_int16_matmul_propagates_a_non_finite_weight_or_input(value):
    isa = get_best_isa()
    weights = np.ones((get_panel_rows(isa), 256), np.float32)
    inputs = np.ones((2, 256), np.float32)
    weights[1, 9] = inputs[0, 7] = value

    is_finite = np.isfinite(run_matmul(isa, Type.F32, weights.view(np.uint8), inputs, Int16Format(256)))

    assert not is_finite[0].any()
    assert list(np.flatnonzero(~is_finite[1])) == [1]


def test_nan_input_propagates_to_its_output_row():
    inputs = np.ones((2, 256), np.float32)
    inputs[0, 7] = np.nan
    rows = make_random_rows(Type.Q4_K, get_panel_rows(get_best_isa()), 256)

    output = run_matmul(get_best_isa(), Type.Q4_K, rows, inputs)

    assert np.isnan(output[0]).all() and np.isfinite(output[1]).all()
