"""Importing FP8, compressed-tensors, GPTQ and AWQ directories. Each is compared with its library's dequantization."""

import json
import shutil

import gguf
import numpy as np
import pytest

from puna.api import Model
from puna.checkpoint import open_checkpoint
from puna.errors import ModelFileError, UnsupportedError
from tests.convert.support import (
    TOKENS,
    assert_same_tensors,
    compute_logits,
    create_stored_model,
    edit_json,
    edit_weights,
    list_stored_files,
    open_stored_model,
)
from tests.support.model_configs import make_tiny_model

DOWN_PROJ = "model.layers.0.mlp.down_proj"


def quantize_directory(directory, quantize_weight, settings, dtype="float32"):
    """Quantize every projection in place, and return a copy of `directory` with the dequantized weights.

    `quantize_weight` returns a module's tensors by suffix, and its dequantized weight.
    """
    import torch
    from safetensors.torch import load_file, save_file

    torch.manual_seed(0)
    reference_directory = shutil.copytree(directory, directory.parent / "reference")
    quantized = load_file(directory / "model.safetensors")
    dequantized = dict(quantized)
    for name in [name for name in quantized if name.endswith("_proj.weight")]:
        tensors, dequantized[name] = quantize_weight(quantized.pop(name))
        quantized |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in tensors.items()}
    for tensors, path in ((quantized, directory), (dequantized, reference_directory)):
        save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, path / "model.safetensors")
    edit_json(directory / "config.json", quantization_config=settings, dtype=dtype)
    return reference_directory


def assert_import_matches(directory, reference_directory, expected_type, **tolerance):
    """Compare the stored tensors as puna reads them, and one of them as the gguf package does."""
    stored_model = create_stored_model(directory)
    expected = open_checkpoint(reference_directory)
    assert_same_tensors(open_stored_model(stored_model), expected, **tolerance)
    tensor = next(tensor for tensor in gguf.GGUFReader(stored_model.weights).tensors if "ffn_down" in tensor.name)
    assert tensor.tensor_type.name == expected_type
    values = gguf.dequantize(tensor.data, tensor.tensor_type).ravel()
    np.testing.assert_allclose(values, expected.tensors[tensor.name].read_floats().ravel(), **{"rtol": 0} | tolerance)


def quantize_as_fp8(weight):
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    scales = torch.rand(weight.shape[0] // 16, weight.shape[1] // 32) / 1000 + 1e-4
    codes = torch.randint(256, weight.shape, dtype=torch.uint8)
    codes = torch.where(codes % 128 == 127, 0, codes).view(torch.float8_e4m3fn)  # every code but NaN
    tensors = {"weight": codes, "weight_scale_inv": scales, "activation_scale": torch.tensor(1.0)}
    return tensors, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


FP8_SETTINGS = {"quant_method": "fp8", "weight_block_size": [16, 32]}


@pytest.mark.parametrize(
    ("dtype", "expected_type", "tolerance"), [("float32", "F32", {}), ("bfloat16", "F16", {"rtol": 5e-4, "atol": 6e-8})]
)
def test_fp8_blocks_match_transformers(model_directory, dtype, expected_type, tolerance):
    reference_directory = quantize_directory(model_directory, quantize_as_fp8, FP8_SETTINGS, dtype)

    assert_import_matches(model_directory, reference_directory, expected_type, **tolerance)


def test_stacked_fp8_experts_match_transformers(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    directory = make_tiny_model("qwen3-vl-moe", tmp_path / "model").directory
    reference_directory = shutil.copytree(directory, tmp_path / "reference")
    quantized = load_file(directory / "model.safetensors")
    dequantized = dict(quantized)
    names = [name for name in quantized if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    for name in names:
        tensors, matrices = zip(*map(quantize_as_fp8, quantized[name]), strict=True)
        quantized[name] = torch.stack([expert["weight"] for expert in tensors])
        quantized[f"{name}_scale_inv"] = torch.stack([expert["weight_scale_inv"] for expert in tensors])
        dequantized[name] = torch.stack(matrices)
    save_file(dequantized, reference_directory / "model.safetensors")
    save_file({name: tensor.clone() for name, tensor in quantized.items()}, directory / "quantized")
    (directory / "quantized").replace(directory / "model.safetensors")
    edit_json(directory / "config.json", quantization_config=FP8_SETTINGS, dtype="float32")

    assert names
    assert_same_tensors(open_checkpoint(directory), open_checkpoint(reference_directory))


def compress_directory(directory, format, scale_dtype="bfloat16", **arguments):
    """Quantize `directory` with compressed-tensors, from random scales and zero points."""
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    weights = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = BaseCompressor.get_value_from_registry(format)
    limit = 1 << (weights.num_bits - 1)

    def quantize_weight(weight):
        height, width = weight.shape
        row_count, column_count = weights.block_structure or (1, weights.group_size or width)
        shape = (1,) if weights.strategy == "tensor" else (-(-height // row_count), -(-width // column_count))
        scales = ((torch.rand(shape) + 1) * weight.abs().max() / (2 * limit)).to(getattr(torch, scale_dtype))
        state = {"weight": weight, "weight_scale": scales}
        if not weights.symmetric:
            state["weight_zero_point"] = torch.randint(-limit, limit, shape, dtype=torch.int8)
        if weights.strategy == "tensor_group":
            state |= {"weight_scale": scales * 96, "weight_global_scale": torch.tensor([96.0])}
        tensors = compressor.compress(state, scheme)
        # With F32 scales, the library does not round the products.
        exact_scales = {"weight_scale": scales.float()} if "fp4" not in format else {}
        dequantized = compressor.decompress(tensors | exact_scales, scheme)["weight"].float()
        return tensors | {"input_scale": torch.ones(1)}, dequantized

    groups = {"group_0": json.loads(scheme.model_dump_json())}
    settings = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "sparsity_config": {}}
    return quantize_directory(directory, quantize_weight, settings)


GROUPS = {"strategy": "group", "group_size": 32}
SCHEMES = {
    "fp8-tensor": ("float-quantized", {"type": "float", "strategy": "tensor"}, "F32"),
    "fp8-channel": ("float-quantized", {"type": "float", "strategy": "channel"}, "F32"),
    "fp8-partial-blocks": (
        "float-quantized",
        {"type": "float", "strategy": "block", "block_structure": [48, 48]},
        "F32",
    ),
    "int8-channel": ("int-quantized", {"strategy": "channel"}, "Q8_0"),
    "int8-f32-scales": ("int-quantized", {"strategy": "channel", "scale_dtype": "float32"}, "F32"),
    "int4-unpacked": ("naive-quantized", GROUPS | {"num_bits": 4, "symmetric": False}, "Q5_0"),
    "int3": ("pack-quantized", GROUPS | {"num_bits": 3, "symmetric": False}, "Q4_0"),
    "int4": ("pack-quantized", GROUPS | {"num_bits": 4}, "Q4_0"),
    "int4-asymmetric": ("pack-quantized", GROUPS | {"num_bits": 4, "symmetric": False}, "Q5_0"),
    "int4-small-groups": ("pack-quantized", GROUPS | {"num_bits": 4, "group_size": 16}, "F32"),
    "int8-packed": ("pack-quantized", GROUPS, "Q8_0"),
    "int8-asymmetric": ("pack-quantized", GROUPS | {"symmetric": False}, "F32"),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors_match_the_library_exactly(model_directory, scheme):
    format, arguments, expected_type = SCHEMES[scheme]
    reference_directory = compress_directory(model_directory, format, **arguments)

    assert_import_matches(model_directory, reference_directory, expected_type)


@pytest.mark.parametrize(
    ("format", "arguments", "expected_type", "rtol"),
    [
        ("mxfp4-pack-quantized", GROUPS, "MXFP4", 0),
        (
            "nvfp4-pack-quantized",
            {"strategy": "tensor_group", "group_size": 16},
            "F32",
            2**-7,
        ),  # the library gives BF16
    ],
)
def test_fp4_matches_the_library(model_directory, format, arguments, expected_type, rtol):
    reference_directory = compress_directory(model_directory, format, type="float", num_bits=4, **arguments)

    assert_import_matches(model_directory, reference_directory, expected_type, rtol=rtol)


def test_engine_runs_packed_experts(tmp_path):
    directory = make_tiny_model("qwen3-moe", tmp_path / "model").directory
    reference_directory = compress_directory(directory, "pack-quantized", num_bits=4, **GROUPS)
    expected = compute_logits(open_checkpoint(reference_directory))[-1]

    assert_import_matches(directory, reference_directory, "Q4_0")
    with Model(create_stored_model(directory)) as model:
        assert np.abs(model.logits(TOKENS)[0] - expected).max() < 0.15 * expected.std()


def pack_directory(directory, method, bits=4, symmetric=True, group_size=32, desc_act=False, **settings):
    """Quantize `directory` to random codes in the layout of GPTQ or AWQ.

    Neither library installs without a compiler or `datasets`, so the bit streams come from compressed-tensors.
    """
    import torch
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    midpoint = 1 << (bits - 1)

    def pack_codes(codes, axis):
        if method == "awq":
            codes = codes.reshape(len(codes), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(codes.shape)
        return pack_to_int32((codes - midpoint).to(torch.int8), bits, packed_dim=axis)

    def quantize_weight(weight):
        height, width = weight.shape
        groups = torch.arange(width) // (group_size if group_size > 0 else width)
        scales = ((torch.rand(groups[-1] + 1, height) + 1) / (10 * midpoint)).half()
        groups = groups[torch.randperm(width)] if desc_act else groups
        codes = torch.randint(2 * midpoint, (width, height))
        zero_points = torch.randint(int(bits == 3), 2 * midpoint, scales.shape)
        if symmetric:
            zero_points.fill_(midpoint)
        tensors = {"qweight": pack_codes(codes, int(method == "awq")), "qzeros": pack_codes(zero_points, 1)}
        if method == "gptq":
            tensors |= {"g_idx": groups.int(), "bias": torch.zeros(height).half()}
        if method == "gptq" and settings.get("checkpoint_format") != "gptq_v2":
            # As in GPTQModel, the subtraction borrows between the fields of a word.
            ones = pack_codes(torch.ones_like(zero_points), 1)
            tensors["qzeros"] = pack_codes(zero_points - 1, 1) if bits == 3 else tensors["qzeros"] - ones
        return tensors | {"scales": scales}, ((codes - zero_points[groups]) * scales.float()[groups]).T

    settings |= {"quant_method": method, "bits": bits, "group_size": group_size}
    return quantize_directory(directory, quantize_weight, settings)


@pytest.mark.parametrize(
    ("method", "arguments", "expected_type"),
    [
        ("gptq", {}, "Q4_0"),
        ("gptq", {"group_size": -1}, "Q4_0"),
        ("gptq", {"group_size": 96}, "Q4_0"),
        ("gptq", {"symmetric": False}, "Q5_0"),
        ("gptq", {"symmetric": False, "checkpoint_format": "gptq_v2"}, "Q5_0"),
        ("gptq", {"desc_act": True}, "F32"),
        ("gptq", {"bits": 2, "symmetric": False}, "Q4_0"),
        ("gptq", {"bits": 3, "symmetric": False}, "Q4_0"),
        ("gptq", {"bits": 8}, "Q8_0"),
        ("gptq", {"bits": 8, "symmetric": False}, "F32"),
        ("awq", {"symmetric": False, "version": "GEMM"}, "Q5_0"),
    ],
    ids=str,
)
def test_gptq_and_awq_values_are_kept_exactly(model_directory, method, arguments, expected_type):
    reference_directory = pack_directory(model_directory, method, **arguments)

    assert_import_matches(model_directory, reference_directory, expected_type)


def test_awq_rows_are_readable_from_inside_a_word(model_directory):
    reference_directory = pack_directory(model_directory, "awq", symmetric=False)
    actual, expected = (
        open_checkpoint(directory).tensors["blk.0.ffn_up.weight"].read_floats(13, 22)
        for directory in (model_directory, reference_directory)
    )

    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("qzeros", None, "qzeros is missing"),
        ("scales", lambda scales: scales[:, :24], "do not match"),
        ("qweight", lambda codes: codes[:, :32], "do not match"),
        ("g_idx", lambda groups: groups + 1, "g_idx"),
        ("scales", lambda scales: scales * np.nan, "ffn_down"),
    ],
)
def test_corrupt_gptq_tensor_is_rejected(model_directory, suffix, change, message):
    pack_directory(model_directory, "gptq")
    name = f"{DOWN_PROJ}.{suffix}"
    edit_weights(
        model_directory, lambda weights: weights.update({name: change(weights[name])}) if change else weights.pop(name)
    )

    with pytest.raises(ModelFileError, match=message):
        create_stored_model(model_directory)
    assert list_stored_files() == []


ONLINE_TRANSFORM = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "marlin-24"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ({"quant_method": "compressed-tensors", "transform_config": ONLINE_TRANSFORM}, "transforms"),
    ],
)
def test_unsupported_layout_is_named(model_directory, settings, message):
    edit_json(model_directory / "config.json", quantization_config=settings)

    with pytest.raises(UnsupportedError, match=message):
        open_checkpoint(model_directory)
