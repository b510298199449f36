"""Selects the decoder of each quantized weight from config.json and the tensor names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from puna.errors import ModelFileError
from puna.formats.hub_quantized.bitsandbytes import dequantize_bnb_4bit, dequantize_bnb_8bit
from puna.formats.hub_quantized.compressed_tensors import decode_compressed_tensors, decode_fp8
from puna.formats.hub_quantized.gptq import decode_awq, decode_gptq
from puna.formats.hub_quantized.mlx import dequantize_mlx_affine
from puna.formats.hub_quantized.pending import FLOAT_TYPES, PendingTensors, make_unsupported_method_error
from puna.formats.tensor import Tensor
from puna.formats.views import ComputedTensor
from puna.quant.types import GgmlType

_BNB_STATE = ".quant_state.bitsandbytes__"
_DECODERS = {"fp8": decode_fp8, "compressed-tensors": decode_compressed_tensors, "gptq": decode_gptq, "awq": decode_awq}


def dequantize_hub_tensors(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], directory: Path
) -> dict[str, Tensor]:
    """Replace each quantized weight by a view that decodes it on read.

    The view has a GGUF block type if one holds the same values. Otherwise it is F32 for an F32 model, or else F16.
    """
    settings = config.get("quantization") or config.get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise ModelFileError(f"{directory / 'config.json'}: its quantization entry should be an object. Fix it.")
    method = settings.get("quant_method") or settings.get("mode")
    if method not in (None, "bitsandbytes", "affine", "mxfp4", *_DECODERS):
        raise make_unsupported_method_error(directory, method)
    keep_f32 = (config.get("dtype") or config.get("torch_dtype")) == "float32"
    pending = PendingTensors(dict(tensors), directory)
    if method in _DECODERS:
        _DECODERS[method](pending, settings, keep_f32)
    else:
        _decode_by_tensor_names(pending, settings, keep_f32)
    for name, tensor in pending.tensors.items():
        is_decoded = tensor is not tensors.get(name)
        is_weight = name.endswith((".weight", "_proj"))
        if is_weight and not is_decoded and tensor.type not in (*FLOAT_TYPES, GgmlType.F64):
            raise make_unsupported_method_error(
                directory, f"the type {getattr(tensor, 'dtype', tensor.type.name)} for {name}"
            )
    return {
        name: _narrow_to_f32(tensor) if tensor.type is GgmlType.F64 else tensor
        for name, tensor in pending.tensors.items()
    }


def _decode_by_tensor_names(pending: PendingTensors, settings: Mapping[str, Any], keep_f32: bool) -> None:
    """Decode the weights of bitsandbytes and MLX, whose configs need not name a method."""
    for name in list(pending.tensors):
        module = name.rpartition(".")[0]
        if _BNB_STATE in name:
            weight = name.partition(_BNB_STATE)[0]
            pending.tensors[weight] = dequantize_bnb_4bit(pending, weight, name)
        elif name.endswith(".SCB"):
            pending.tensors[f"{module}.weight"] = dequantize_bnb_8bit(pending, module, keep_f32)
        elif name.endswith(".scales") and f"{module}.weight" in pending.tensors:
            module_settings = settings.get(module)
            if not isinstance(module_settings, dict):
                module_settings = settings
            pending.tensors[f"{module}.weight"] = dequantize_mlx_affine(pending, module, module_settings)
        elif name.endswith(".qweight"):
            raise ModelFileError(
                f"{pending.directory / 'config.json'}: tensor {name} is quantized, but quantization_config does not "
                'name the method. Copy quantize_config.json into that key, with "quant_method": "gptq" or "awq".'
            )


def _narrow_to_f32(tensor: Tensor) -> Tensor:
    return ComputedTensor(tensor.shape, tensor.origin, lambda first, count: tensor.read(first, count).view(np.float64))
