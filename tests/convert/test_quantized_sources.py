"""Importing model directories that bitsandbytes or MLX quantized."""

import numpy as np
import pytest

from puna.checkpoint import open_checkpoint
from puna.errors import ModelFileError
from tests.convert.support import (
    assert_same_tensors,
    create_stored_model,
    edit_json,
    edit_weights,
    load_reference_model,
    open_stored_model,
    write_unpadded_model,
)

OVERRIDDEN_MODULE = "model.layers.1.mlp.down_proj"


def _pack_as_bitsandbytes(directory, reference_directory, make_layer, dequantize, settings):
    """Quantize `directory` in place, and write bitsandbytes' dequantized weights to `reference_directory`."""
    import torch
    from safetensors.torch import save_file

    model = load_reference_model(directory)
    packed = dict(model.state_dict())
    decoded = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name not in ("lm_head", OVERRIDDEN_MODULE):
            layer = make_layer(module.in_features, module.out_features)
            layer.load_state_dict(module.state_dict())
            layer = layer.to("cpu")
            packed |= layer.state_dict(prefix=f"{name}.")
            decoded[f"{name}.weight"] = dequantize(layer).float().numpy()
    save_file({name: tensor.clone() for name, tensor in packed.items()}, directory / "model.safetensors")
    edit_json(directory / "config.json", quantization_config={"quant_method": "bitsandbytes", **settings})
    edit_weights(write_unpadded_model(reference_directory), lambda weights: weights.update(decoded))


@pytest.mark.parametrize("nested", [False, True], ids=["single", "double"])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_four_bit_weights_equal_what_bitsandbytes_decodes(model_directory, tmp_path, kind, nested):
    bnb = pytest.importorskip("bitsandbytes")
    _pack_as_bitsandbytes(
        model_directory,
        tmp_path / "reference",
        lambda *sizes: bnb.nn.Linear4bit(*sizes, bias=False, quant_type=kind, compress_statistics=nested),
        lambda layer: bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state),
        {"load_in_4bit": True},
    )

    assert (b"nested_absmax" in (model_directory / "model.safetensors").read_bytes()) == nested
    assert_same_tensors(
        open_stored_model(create_stored_model(model_directory)),
        open_checkpoint(tmp_path / "reference"),
        rtol=1e-6,
        atol=1e-7,
    )


def test_eight_bit_weights_equal_what_bitsandbytes_decodes(model_directory, tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    _pack_as_bitsandbytes(
        model_directory,
        tmp_path / "reference",
        lambda *sizes: bnb.nn.Linear8bitLt(*sizes, bias=False, has_fp16_weights=False),
        lambda layer: bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB),
        {"load_in_8bit": True},
    )

    assert_same_tensors(
        open_stored_model(create_stored_model(model_directory)),
        open_checkpoint(tmp_path / "reference"),
        rtol=1e-3,
        atol=1e-7,
    )


def _pack_as_mlx(directory, reference_directory, get_bits):
    decoded = {}
    rng = np.random.default_rng(0)

    def pack(weights):
        for name in [name for name, values in weights.items() if values.ndim == 2]:
            module = name.removesuffix(".weight")
            (rows, width) = weights[name].shape
            bits = get_bits(module)
            codes = rng.integers(0, 1 << bits, (rows, width))
            scales = (rng.uniform(0.2, 0.4, (rows, width // 64)) / (1 << bits)).astype(np.float16)
            biases = rng.uniform(-0.2, -0.1, scales.shape).astype(np.float16)
            stream = (codes[..., None] >> np.arange(bits) & 1).reshape(rows, -1)
            weights[name] = np.packbits(stream, axis=1, bitorder="little").view(np.uint32)
            weights[f"{module}.scales"] = scales
            weights[f"{module}.biases"] = biases
            decoded[name] = (codes * scales.repeat(64, axis=1) + biases.repeat(64, axis=1)).astype(np.float32)

    edit_weights(directory, pack)
    edit_weights(write_unpadded_model(reference_directory), lambda weights: weights.update(decoded))


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
def test_mlx_weights_are_value_times_scale_plus_bias(model_directory, tmp_path, bits):
    _pack_as_mlx(model_directory, tmp_path / "reference", lambda module: 5 if module == OVERRIDDEN_MODULE else bits)
    settings = {"group_size": 64, "bits": bits, OVERRIDDEN_MODULE: {"group_size": 64, "bits": 5}}
    edit_json(model_directory / "config.json", quantization=settings)

    assert_same_tensors(
        open_stored_model(create_stored_model(model_directory)),
        open_checkpoint(tmp_path / "reference"),
        rtol=1e-3,
        atol=1e-7,
    )


def test_mlx_config_with_wrong_bits_is_rejected(model_directory, tmp_path):
    _pack_as_mlx(model_directory, tmp_path / "reference", lambda module: 4)
    edit_json(model_directory / "config.json", quantization={"group_size": 64, "bits": 8})

    with pytest.raises(ModelFileError, match="quantized weights are corrupt"):
        create_stored_model(model_directory)
