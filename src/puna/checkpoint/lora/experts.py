"""Converts LoRA on MoE experts to llama.cpp's layout, in which A and B are stacks with one matrix for each expert."""

from collections.abc import Mapping

import numpy as np

from puna.checkpoint.checkpoint import Checkpoint
from puna.checkpoint.lora.adapter_weights import AdapterWeights
from puna.checkpoint.lora.initialization import subtract_initial_value
from puna.checkpoint.lora.lora_weights import LoraWeights, compute_dora_scale, read_cached_floats
from puna.formats import views
from puna.formats.hub_adapter import HubAdapter, Lora, scale_tensor
from puna.formats.tensor import Tensor
from puna.formats.views import Floats
from puna.models.hf.experts import ExpertName, parse_expert_name, split_gate_up
from puna.models.hparams import HParams


def extract_expert_loras(weights: AdapterWeights, base: Checkpoint, hf_adapter: HubAdapter) -> None:
    """Move the LoRA modules of experts from `hf_adapter` to `weights.lora_weights`."""
    unstacked: dict[str, dict[int, Lora]] = {}
    for hf_name in list(hf_adapter.loras):
        expert_name = parse_expert_name(hf_name)
        if expert_name is None:
            continue
        lora = hf_adapter.loras.pop(hf_name)
        if expert_name.expert_index is None:
            weights.lora_weights |= _convert_stacked_lora(weights, base, expert_name, lora)
        else:
            name = _format_tensor_name(expert_name.layer_prefix, expert_name.projection)
            unstacked.setdefault(name, {})[expert_name.expert_index] = lora
    for name, loras in unstacked.items():
        weights.lora_weights[name] = _stack_loras(weights, base, name, loras)


def _format_tensor_name(layer_prefix: str, projection: str) -> str:
    return f"{layer_prefix}ffn_{projection}_exps.weight"


def _convert_stacked_lora(
    weights: AdapterWeights, base: Checkpoint, expert_name: ExpertName, lora: Lora
) -> dict[str, LoraWeights]:
    """Convert PEFT's `target_parameters` layout: A is (experts, rank, inputs) and B is (outputs, rank, experts)."""
    expert_count = lora.expert_count
    rank = lora.a.shape[0] // expert_count
    height = lora.b.shape[0]
    label = _format_tensor_name(expert_name.layer_prefix, expert_name.projection)
    weights.validate_shape(base, f"{label} (its LoRA B)", lora.b.shape, (height, lora.a.shape[0]))

    def read_b_rows(first_row: int, row_count: int) -> Floats:
        experts, rows = np.divmod(np.arange(first_row, first_row + row_count), height)
        values = read_cached_floats(lora.b).reshape(height, rank, expert_count)[rows, :, experts]
        return np.asarray(values * lora.scale, np.float32)

    a = views.reshape(lora.a, (expert_count, rank, lora.a.shape[1]))
    b = views.ComputedTensor((expert_count, height, rank), lora.b.origin, read_b_rows)
    parts: Mapping[str, Tensor] = {expert_name.projection: b}
    if expert_name.projection == "gate_up":
        parts = split_gate_up(HParams(base.metadata, weights.origin), b, "weight")
    return {_format_tensor_name(expert_name.layer_prefix, name): LoraWeights(a, part) for name, part in parts.items()}


def _stack_loras(weights: AdapterWeights, base: Checkpoint, name: str, loras: Mapping[int, Lora]) -> LoraWeights:
    """Stack one LoRA for each expert. Zeros fill in for a lower rank, and for an expert that has no LoRA."""
    weight = weights.get_base_weight(base, name)
    expert_count = max(weight.shape[0], max(loras) + 1)
    converted = {}
    for index, lora in loras.items():
        weights.validate_shape(base, name, (expert_count, lora.b.shape[0], lora.a.shape[1]), weight.shape)
        weights.validate_shape(base, f"{name} (its LoRA B)", lora.b.shape, (lora.b.shape[0], lora.a.shape[0]))
        if lora.magnitude:
            weights.validate_shape(base, f"{name} (its DoRA magnitude)", lora.magnitude.shape, weight.shape[1:2])
        converted[index] = _convert_lora(lora, views.select_matrix(weight, index))
    _, height, width = weight.shape
    rank = max(lora.a.shape[0] for lora in converted.values())
    origin = weights.origin
    zeros = LoraWeights(_make_constant((rank, width), 0, origin), _make_constant((height, rank), 0, origin))
    experts = [_pad_rank(converted.get(index, zeros), rank) for index in range(expert_count)]
    row_scale = None
    if any(lora.row_scale for lora in experts):
        row_scale = views.stack([lora.row_scale or _make_constant((height,), 1, origin) for lora in experts])
    return LoraWeights(views.stack([lora.a for lora in experts]), views.stack([lora.b for lora in experts]), row_scale)


def _convert_lora(lora: Lora, weight: Tensor) -> LoraWeights:
    if lora.initialization:
        lora = subtract_initial_value(lora, [weight], weight.read_floats)
    update = LoraWeights(lora.a, scale_tensor(lora.b, lora.scale))
    if lora.magnitude is None:
        return update
    return LoraWeights(update.a, update.b, compute_dora_scale(update.merge_into(weight), lora.magnitude, False))


def _pad_rank(lora: LoraWeights, rank: int) -> LoraWeights:
    padding = rank - lora.a.shape[0]
    if not padding:
        return lora
    a = _make_constant((padding, lora.a.shape[1]), 0, lora.a.origin)
    b = _make_constant((lora.b.shape[0], padding), 0, lora.b.origin)
    return lora.compose(LoraWeights(a, b))


def _make_constant(shape: tuple[int, ...], value: float, origin: str) -> Tensor:
    return views.ComputedTensor(shape, origin, lambda _, row_count: np.full((row_count, shape[-1]), value, np.float32))
