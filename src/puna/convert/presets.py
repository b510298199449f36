"""Quantization presets such as Q4_K_M (llama.cpp's `llama_ftype`), and the type that each assigns to each tensor."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from puna.errors import RequestError
from puna.formats.gguf import keys
from puna.formats.gguf.precision import is_quantizable
from puna.formats.tensor import Tensor
from puna.quant.types import GgmlType as T


@dataclass(frozen=True)
class QuantPreset:
    name: str
    file_type: int  # the value of `general.file_type`
    default_type: T


QUANT_PRESETS = {
    preset.name: preset
    for preset in (
        QuantPreset("F32", 0, T.F32),
        QuantPreset("F16", 1, T.F16),
        QuantPreset("BF16", 32, T.BF16),
        QuantPreset("Q8_0", 7, T.Q8_0),
        QuantPreset("Q6_K", 18, T.Q6_K),
        QuantPreset("Q5_K_M", 17, T.Q5_K),
        QuantPreset("Q5_K_S", 16, T.Q5_K),
        QuantPreset("Q5_1", 9, T.Q5_1),
        QuantPreset("Q5_0", 8, T.Q5_0),
        QuantPreset("Q4_K_M", 15, T.Q4_K),
        QuantPreset("Q4_K_S", 14, T.Q4_K),
        QuantPreset("Q4_1", 3, T.Q4_1),
        QuantPreset("Q4_0", 2, T.Q4_0),
        QuantPreset("IQ4_NL", 25, T.IQ4_NL),
        QuantPreset("IQ4_XS", 30, T.IQ4_XS),
        QuantPreset("Q3_K_L", 13, T.Q3_K),
        QuantPreset("Q3_K_M", 12, T.Q3_K),
        QuantPreset("Q3_K_S", 11, T.Q3_K),
        QuantPreset("Q2_K", 10, T.Q2_K),
        QuantPreset("Q2_K_S", 21, T.Q2_K),
    )
}
_ALIASES = {"Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M", "FP16": "F16", "FP32": "F32"}
# For rows whose length is not a multiple of the K-quant block size, 256.
_FALLBACK_TYPES = {
    T.Q2_K: T.Q4_0,
    T.Q3_K: T.Q4_0,
    T.Q4_K: T.Q5_0,
    T.Q5_K: T.Q5_1,
    T.Q6_K: T.Q8_0,
    T.IQ4_XS: T.IQ4_NL,
}
_EMBEDDING_TENSORS = (keys.TOKEN_EMBD_WEIGHT, keys.PER_LAYER_TOKEN_EMBD_WEIGHT)


def get_quant_preset(name: str) -> QuantPreset:
    key = name.strip().upper()
    if preset := QUANT_PRESETS.get(_ALIASES.get(key, key)):
        return preset
    raise RequestError(f"Unsupported quantization type {name!r}. Choose one of {', '.join(QUANT_PRESETS)}.")


def find_nearest_preset(tensors: Mapping[str, Tensor]) -> QuantPreset | None:
    """Return a preset whose default type has the most bytes in `tensors`, preferring the medium variant."""
    bytes_by_type: Counter[str] = Counter()
    for tensor in tensors.values():
        bytes_by_type[tensor.type.name] += tensor.nbytes
    name = max(bytes_by_type, key=bytes_by_type.__getitem__, default="")
    return QUANT_PRESETS.get(_ALIASES.get(name, name))


def choose_tensor_types(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], preset: QuantPreset, has_imatrix: bool
) -> dict[str, T]:
    """Return the type of each quantizable tensor, as llama-quantize chooses it."""
    matrices = [name for name, tensor in tensors.items() if is_quantizable(name, tensor)]
    if preset.default_type.block_weights == 1:
        return dict.fromkeys(matrices, preset.default_type)
    selector = _TypeSelector(metadata, preset, has_imatrix)
    attn_v_names = sorted(
        (name for name in matrices if re.search(r"attn_(v|qkv|kv_b)\.weight", name)),
        key=lambda name: keys.parse_layer_index(name, 0),
    )
    attn_v_indices = {name: index for index, name in enumerate(attn_v_names)}
    types = {}
    for name in matrices:
        row_length = tensors[name].shape[-1]
        if name == keys.OUTPUT_WEIGHT or (name in _EMBEDDING_TENSORS and keys.OUTPUT_WEIGHT not in tensors):
            preferred_type = selector.choose_output_type(row_length)
        elif name in attn_v_indices:
            preferred_type = selector.choose_attn_v_type(attn_v_indices[name], len(attn_v_indices))
        elif "attn_k.weight" in name:
            preferred_type = T.Q8_0 if selector.has_eight_experts else preset.default_type
        elif ".indexer." in name:  # its scores select the keys; llama-quantize does not quantize it at all
            preferred_type = T.Q8_0
        elif "attn_output.weight" in name:
            preferred_type = selector.choose_attn_output_type()
        elif "ffn_down" in name:
            preferred_type = selector.choose_ffn_down_type(keys.parse_layer_index(name, 0))
        else:
            preferred_type = preset.default_type
        choices = (preferred_type, _FALLBACK_TYPES.get(preferred_type, preferred_type), T.F16)
        types[name] = next(choice for choice in choices if row_length % choice.block_weights == 0)
    return types


def _should_use_more_bits(index: int, count: int) -> bool:
    """Return True for the first and last eighths of `count` layers, and for every third layer between them."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


class _TypeSelector:
    """The rules that give sensitive tensors more bits than the preset's default type."""

    def __init__(self, metadata: Mapping[str, Any], preset: QuantPreset, has_imatrix: bool) -> None:
        architecture = metadata.get(keys.ARCHITECTURE)

        def get_hparam(key: str) -> int:
            value = metadata.get(f"{architecture}.{key}", 0)
            return int(value if isinstance(value, int | float) else max(value, default=0))

        self.preset = preset
        self.has_imatrix = has_imatrix
        self.layer_count = get_hparam(keys.BLOCK_COUNT)
        self.has_eight_experts = get_hparam(keys.EXPERT_COUNT) == 8
        self.is_falcon = architecture == "falcon"
        head_count = get_hparam(keys.HEAD_COUNT)
        self.gqa_ratio = head_count // (get_hparam(keys.HEAD_COUNT_KV) or head_count or 1)

    def _select_type(self, **types_by_preset: T | bool) -> T:
        """Return the entry for this preset, or its default type if the entry is False or missing."""
        choice = types_by_preset.get(self.preset.name)
        return choice if isinstance(choice, T) else self.preset.default_type

    def choose_output_type(self, row_length: int) -> T:
        default_type = self.preset.default_type
        if self.is_falcon or default_type is T.Q8_0 or row_length % default_type.block_weights:
            return T.Q8_0
        return T.Q6_K

    def choose_attn_v_type(self, index: int, count: int) -> T:
        if self.has_eight_experts:
            return T.Q8_0
        is_high_gqa = self.gqa_ratio >= 4
        use_more_bits = _should_use_more_bits(index, count)
        choice = self._select_type(
            Q2_K=T.Q4_K if is_high_gqa else T.Q3_K,
            Q2_K_S=is_high_gqa and T.Q4_K,
            Q3_K_M=T.Q5_K if index < 2 else T.Q4_K,
            Q3_K_L=T.Q5_K,
            Q4_K_S=index < 4 and T.Q5_K,
            Q4_K_M=use_more_bits and T.Q6_K,
            Q5_K_M=use_more_bits and T.Q6_K,
            IQ4_NL=is_high_gqa and T.Q5_K,
            IQ4_XS=is_high_gqa and T.Q5_K,
        )
        # In 70B models, GQA makes attn_v so small that more bits add almost nothing to the file size.
        is_70b = self.layer_count == 80 and self.gqa_ratio > 1
        return T.Q5_K if is_70b and choice in (T.Q3_K, T.Q4_K) else choice

    def choose_attn_output_type(self) -> T:
        if self.is_falcon:
            return self._select_type(Q3_K_L=T.Q4_K)
        if self.has_eight_experts:
            names = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS")
            return self._select_type(**dict.fromkeys(names, T.Q5_K))
        return self._select_type(Q2_K=T.Q3_K, Q3_K_M=T.Q4_K, Q3_K_L=T.Q5_K)

    def choose_ffn_down_type(self, layer_index: int) -> T:
        in_first_sixteenth = layer_index < self.layer_count // 16
        in_first_eighth = layer_index < self.layer_count // 8
        use_more_bits = _should_use_more_bits(layer_index, self.layer_count)
        choices: dict[str, T | bool] = {
            "Q2_K": T.Q3_K,
            "Q2_K_S": in_first_eighth and T.Q4_K,
            "Q3_K_M": T.Q5_K if in_first_sixteenth else T.Q4_K,
            "Q3_K_L": T.Q5_K,
            "Q4_K_S": in_first_eighth and T.Q5_K,
            "Q4_K_M": use_more_bits and T.Q6_K,
            "Q5_K_M": use_more_bits and T.Q6_K,
            "IQ4_NL": in_first_eighth and not self.has_imatrix and T.Q5_K,
            "IQ4_XS": in_first_eighth and not self.has_imatrix and T.Q5_K,
            "Q4_0": in_first_eighth and self.has_imatrix and T.Q4_1,
            "Q5_0": in_first_eighth and self.has_imatrix and T.Q5_1,
        }
        if self.is_falcon:
            choices |= {
                "Q3_K_M": T.Q5_K if in_first_sixteenth else use_more_bits and T.Q4_K,
                "Q3_K_L": T.Q4_K,
                "Q4_K_S": False,
                "Q4_K_M": T.Q6_K if in_first_sixteenth else use_more_bits and T.Q5_K,
            }
        return self._select_type(**choices)
