"""The corruption scan detects overwritten bytes, and accepts the patterns that training and pruning produce."""

import random

import gguf
import numpy as np
import pytest

from puna.checkpoint.integrity.magnitudes import compute_block_magnitudes, has_scales
from puna.checkpoint.integrity.prefilter import HAS_LARGE_SCALE, compile_prefilter
from puna.quant.quantize import quantize
from puna.quant.types import GgmlType as T
from puna.tools.tensor_scan import scan_tensor
from tests.support.corruption import RawTensor, quantize_reference

NAME = "blk.0.ffn_up.weight"
TYPES = [T.F32, T.F16, T.BF16, T.Q8_0, T.Q4_0, T.Q4_K, T.Q6_K]
DECODABLE = [type for type in T if has_scales(type) and type.name not in ("F64", "Q1_0", "Q2_0")]


def make_weights(seed=0, shape=(600, 1024)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / 50


def quantize_values(values, type):
    if type.block_weights <= 32:
        return quantize_reference(values, type)
    return RawTensor(quantize(type, T.F32, values.view(np.uint8)), type, values.shape)


def overwrite_bytes(tensor, offset, data):
    copy = RawTensor(tensor.data.copy(), tensor.type, tensor.shape)
    copy.data.reshape(-1)[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
    return copy


@pytest.mark.parametrize("type", DECODABLE, ids=lambda type: type.name)
def test_scales_bound_the_weights_that_the_gguf_package_decodes(type):
    blocks = np.random.default_rng(0).integers(0, 256, (2000, type.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        maxima = np.abs(gguf.dequantize(blocks, gguf.GGMLQuantizationType[type.name]).astype(float)).max(axis=1)
    bounds = compute_block_magnitudes(type, blocks)[:, 0]

    is_finite = bounds < 1e37
    assert np.isfinite(maxima[is_finite]).all()
    assert (maxima[is_finite] <= 2 * bounds[is_finite]).all()
    assert np.median(maxima[is_finite] / np.maximum(bounds[is_finite], 1e-45)) > 0.5


@pytest.mark.parametrize("type", DECODABLE, ids=lambda type: type.name)
def test_prefilter_detects_large_scale_at_any_offset(type):
    blocks = np.random.default_rng(0).integers(0, 256, (1500, type.block_bytes), np.uint8)
    bounds = compute_block_magnitudes(type, blocks)[:, 0]
    prefilter = compile_prefilter(type, 2048)
    small = blocks[bounds < 16]
    assert not prefilter(small) & HAS_LARGE_SCALE
    for index, block in enumerate(blocks[~(bounds < 2048)][: len(small)], 1):
        chunk = small.copy()
        chunk[-index] = block
        assert prefilter(chunk) & HAS_LARGE_SCALE


@pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
@pytest.mark.parametrize("kind", ["zeros", "one page of zeros", "noise", "text", "erased flash"])
def test_corruption_is_detected_at_any_offset(type, kind):
    tensor = quantize_values(make_weights(), type)
    rng = random.Random(0)
    for _ in range(12):
        data = {
            "zeros": bytes(rng.randrange(1 << 14, 1 << 18)),
            "one page of zeros": bytes(4096),
            "noise": rng.randbytes(1 << 14),
            "text": b"Sorry, your session has expired, so try to log in once more. " * 60,
            "erased flash": b"\xff" * 512,
        }[kind]
        offset = rng.randrange(tensor.nbytes - len(data))
        edges = (offset, offset + len(data))
        # A zero run that is aligned to rows is indistinguishable from pruning.
        if "zeros" in kind and all(min(edge % tensor.row_bytes, -edge % tensor.row_bytes) < 256 for edge in edges):
            continue
        assert scan_tensor(NAME, overwrite_bytes(tensor, offset, data), None).corruption, offset


def test_zero_run_across_chunk_boundary_is_detected():
    tensor = quantize_reference(make_weights(), T.F16)
    boundary = next(first for first, _ in tensor.iterate_chunks() if first) * tensor.row_bytes
    for before in range(300, 4096, 512):
        assert (
            "zero bytes" in scan_tensor(NAME, overwrite_bytes(tensor, boundary - before, bytes(4096)), None).corruption
        )


@pytest.mark.parametrize("type", [T.Q3_K, T.Q4_K], ids=lambda type: type.name)
def test_zero_run_ending_inside_block_is_detected(type):
    tensor = quantize_values(make_weights(), type)
    for before, after in ((40, 0), (0, 40)):
        zero_run = bytes(before + 50 * tensor.row_bytes + after)
        assert scan_tensor(NAME, overwrite_bytes(tensor, 100 * tensor.row_bytes - before, zero_run), None).corruption


def _generate_valid_patterns():
    rng = np.random.default_rng(1)
    rows, columns = np.indices((600, 1024))
    yield "a padded vocabulary", rows < 450
    yield "pruned rows", rng.random((600, 1)) > 0.4
    yield "pruned heads", columns // 128 % 3 == 1
    yield "pruned rows and heads", (rows // 20 % 2 == 0) & (columns // 128 % 3 == 1)
    yield "pruned rows and sparse weights", (rows // 20 % 2 == 0) & (rng.random(rows.shape) > 0.9)
    yield "sparse tiles", np.kron(rng.random((30, 8)) > 0.8, np.ones((20, 128)))
    yield "a widened model", (rows >= 300) | ((rows < 200) & (columns < 512))
    yield "a triangle", columns <= 4 * (rows - 100)
    yield "a new layer of zeros", rows < 0
    yield "rows that faded", np.where(rows // 20 % 2, 1, (rng.random((600, 32)) > 0.97).repeat(32, axis=1) * 1e-6)
    yield "tiny weights", 1e-7
    yield "outliers", np.where(columns % 300 == 7, 1e4, 1)


@pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
def test_training_and_pruning_patterns_are_valid(type):
    for description, factor in _generate_valid_patterns():
        values = (make_weights() * factor + 0.0).astype(np.float32)
        assert scan_tensor(NAME, quantize_values(values, type), None).corruption is None, description


def test_zero_rows_warn_except_in_embedding():
    values = make_weights()
    values[500:] = 0
    tensor = quantize_reference(values, T.Q8_0)

    assert "rows 500 to 599" in scan_tensor(NAME, tensor, None).warnings[0]
    assert scan_tensor("token_embd.weight", tensor, None).warnings == []


def test_huge_values_outside_matrices_are_valid():
    assert (
        scan_tensor("rope_freqs.weight", quantize_reference(np.full(64, 1e30, np.float32), T.F32), None).corruption
        is None
    )
    assert scan_tensor("a.blk.0.q.input_max", quantize_reference(np.float32([np.inf]), T.F32), None).corruption is None
    assert scan_tensor("output_norm.weight", quantize_reference(np.float32([1, np.nan]), T.F32), None).corruption
