"""Decides which GGUF tensors may be quantized, and which llama.cpp requires in F32."""

import re

from puna.formats.tensor import Tensor
from puna.quant.types import GgmlType

# Small or precision-sensitive matrices, most of which llama.cpp supports only in F32.
_F32_ONLY_PATTERN = re.compile(
    r"_norm\.|ffn_gate_inp|altup|laurel|(ssm|ple)_conv1d|shortconv\.conv|attn_rel_b|^position_embd\.|^token_types\."
)


def is_quantizable(name: str, tensor: Tensor) -> bool:
    return name.endswith("weight") and tensor.row_count > 1 and not _F32_ONLY_PATTERN.search(name)


def requires_f32_upcast(name: str, tensor: Tensor) -> bool:
    return tensor.type in (GgmlType.F16, GgmlType.BF16) and not is_quantizable(name, tensor)
