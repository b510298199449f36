"""Converts Hugging Face's layouts of MoE experts to GGUF's: one stacked tensor each for gate, up and down."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from puna.errors import ModelFileError
from puna.formats import views
from puna.formats.gguf import keys
from puna.formats.hub_quantized.ggml_blocks import repack_mxfp4
from puna.formats.tensor import Tensor
from puna.models.families import GPT_OSS, QWEN3_VL_MOE, get_family
from puna.models.hf.tensor_mapping import split_layer_prefix
from puna.models.hparams import HParams
from puna.quant.types import GgmlType

_EXPERTS = r"(?:mlp\.|block_sparse_moe\.|feed_forward\.|mixer\.)?experts\."
_SINGLE_EXPERT = re.compile(_EXPERTS + r"(\d{1,9})\.(w1|w2|w3|gate_proj|up_proj|down_proj)\.weight")
_STACKED_EXPERTS = re.compile(_EXPERTS + r"(gate_up|down)_proj(\.weight|_bias|_blocks|)")
_STACKED_PARAMETER = re.compile(_EXPERTS + r"(gate_up|up|down)_proj")
_GRANITE_STACKS = {
    "block_sparse_moe.input_linear.weight": "experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "experts.down_proj",
}
_PROJECTION_NAMES = {"w1": "gate", "w3": "up", "w2": "down", "gate_proj": "gate", "up_proj": "up", "down_proj": "down"}


class ExpertName(NamedTuple):
    layer_prefix: str
    projection: str  # gate, up, down or gate_up
    expert_index: int | None  # None for a stack


def extract_expert_tensors(hparams: HParams, remaining: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove the expert tensors from `remaining`, and return them under their GGUF names."""
    extracted: dict[str, Tensor] = {}
    unstacked: dict[str, dict[int, Tensor]] = {}
    transposed = _are_experts_transposed(hparams, remaining)
    for name in list(remaining):
        prefix, local_name = split_layer_prefix(name)
        if single := _SINGLE_EXPERT.fullmatch(local_name):
            stacked_name = f"{prefix}ffn_{_PROJECTION_NAMES[single[2]]}_exps.weight"
            unstacked.setdefault(stacked_name, {})[int(single[1])] = remaining.pop(name)
        elif stack := _STACKED_EXPERTS.fullmatch(_GRANITE_STACKS.get(local_name, local_name)):
            tensor = remaining.pop(name)
            suffix = "bias" if stack[2] == "_bias" else "weight"
            if stack[2] == "_blocks":
                tensor = _repack_mxfp4(name, tensor, remaining.pop(name.replace("_blocks", "_scales"), None))
            elif suffix == "weight" and transposed:
                tensor = views.transpose(tensor)
            parts = {"down": tensor} if stack[1] == "down" else split_gate_up(hparams, tensor, suffix)
            extracted |= {f"{prefix}ffn_{part}_exps.{suffix}": view for part, view in parts.items()}
    return extracted | {name: _stack_experts(hparams, name, experts) for name, experts in unstacked.items()}


def parse_expert_name(hf_name: str) -> ExpertName | None:
    """Return None unless `hf_name` is the weight of one expert, or a stack of every expert's weight."""
    prefix, local_name = split_layer_prefix(hf_name)
    if single := _SINGLE_EXPERT.fullmatch(local_name):
        return ExpertName(prefix, _PROJECTION_NAMES[single[2]], int(single[1]))
    stack = _STACKED_PARAMETER.fullmatch(_GRANITE_STACKS.get(local_name, local_name))
    return ExpertName(prefix, stack[1], None) if stack else None


def _are_experts_transposed(hparams: HParams, tensors: Mapping[str, Tensor]) -> bool:
    """Whether stacked experts have shape (experts, inputs, outputs)."""
    if get_family(hparams) is QWEN3_VL_MOE:  # the first releases are transposed, and later saves are not
        # One of the two tensors may be square, so check both.
        axes = {"experts.down_proj": -2, "experts.gate_up_proj": -1}
        return any(
            tensor.shape[axis:][0] != hparams.hidden_size
            for name, tensor in tensors.items()
            for suffix, axis in axes.items()
            if name.endswith(suffix)
        )
    return get_family(hparams) is GPT_OSS


def split_gate_up(hparams: HParams, fused: Tensor, suffix: str) -> dict[str, Tensor]:
    """Split stacked experts' fused gate and up. The rows are interleaved in gpt-oss, and concatenated elsewhere."""
    if suffix == "bias" and len(fused.shape) == 2:
        columns = views.reshape(fused, (*fused.shape, 1))
        halves = split_gate_up(hparams, columns, "weight")
        return {part: views.reshape(half, half.shape[:-1]) for part, half in halves.items()}
    if len(fused.shape) != 3 or fused.shape[1] % 2:
        raise ModelFileError(
            f"{fused.origin}: the experts' gate_up_proj has shape {fused.shape}, expected (experts, 2 * size, inputs). "
            "Fetch the model again."
        )
    rows = np.arange(fused.shape[1])
    gate, up = rows.reshape(-1, 2).T if get_family(hparams) is GPT_OSS else rows.reshape(2, -1)
    return {"gate": views.take_rows(fused, gate), "up": views.take_rows(fused, up)}


def _stack_experts(hparams: HParams, name: str, experts: Mapping[int, Tensor]) -> Tensor:
    missing = next(index for index in range(len(experts) + 1) if index not in experts)
    if missing < max(len(experts), hparams.get_int(keys.EXPERT_COUNT)):
        raise ModelFileError(f"{hparams.origin}: expert {missing} of {name} is missing. Fetch the model again.")
    return views.stack([experts[index] for index in range(len(experts))])


def _repack_mxfp4(name: str, blocks: Tensor, scales: Tensor | None) -> Tensor:
    if (
        scales is None
        or len(scales.shape) != 3
        or blocks.shape != (*scales.shape, 16)
        or {blocks.type, scales.type} != {GgmlType.I8}
    ):
        raise ModelFileError(
            f"{blocks.origin}: the MXFP4 scales of {name} are missing or do not match it. Fetch the model again."
        )
    return repack_mxfp4(blocks, scales)
