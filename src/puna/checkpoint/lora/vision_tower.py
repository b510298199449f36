"""Merges the part of a PEFT or MLX adapter that changes a vision tower or its projector into the tower's tensors."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from puna.checkpoint.checkpoint import Checkpoint
from puna.checkpoint.lora.adapter_weights import AdapterWeights
from puna.checkpoint.lora.lora_weights import LoraWeights
from puna.errors import UnsupportedError
from puna.formats import views
from puna.formats.hub_adapter import CONVERSION_ADVICE, HubAdapter, Lora, scale_tensor
from puna.formats.tensor import Tensor
from puna.formats.views import Floats
from puna.models.vision.build import PATCH_EMBEDDING
from puna.models.vision.hf_tensors import convert_vision_tensors, is_vision_tensor
from puna.quant.types import GgmlType

_FUSED_QKV = ".attn_qkv."


def extract_tower_tensors(weights: AdapterWeights, projector: Checkpoint, hf_adapter: HubAdapter) -> None:
    """Move the vision tensors of `hf_adapter` to `weights.projector_tensors`, as lazy views of the merged weights."""
    merger = _TowerMerger(weights, projector)
    for hf_name in list(filter(is_vision_tensor, hf_adapter.replaced)):
        weights.projector_tensors |= merger.convert_tensor(hf_name, hf_adapter.replaced.pop(hf_name))
    for hf_name in list(filter(is_vision_tensor, hf_adapter.added_biases)):
        weights.projector_tensors |= merger.add_delta(hf_name, hf_adapter.added_biases.pop(hf_name))
    for hf_name in list(filter(is_vision_tensor, hf_adapter.loras)):
        weights.projector_tensors |= merger.merge_lora(hf_name, hf_adapter.loras.pop(hf_name))


class _TowerMerger:
    """An update is computed in the Hugging Face layout, and converted exactly as the weight that it is added to."""

    def __init__(self, weights: AdapterWeights, projector: Checkpoint) -> None:
        self._weights = weights
        self._projector = projector

    def convert_tensor(self, hf_name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Return the tensors of the projector that `tensor` corresponds to, after validating their shapes."""
        projector = self._projector
        converted = convert_vision_tensors(projector.metadata, {hf_name: tensor}, self._weights.origin)
        for name in [name for name in converted if _FUSED_QKV in name and name not in projector.tensors]:
            fused = converted.pop(name)  # Ollama's files store the three parts separately
            size = fused.shape[0] // 3
            for index, part in enumerate("qkv"):
                part_name = name.replace(_FUSED_QKV, f".attn_{part}.")
                converted[part_name] = views.slice_rows(fused, index * size, (index + 1) * size)
        for name, converted_tensor in converted.items():
            if name not in projector.tensors:
                reason = f"it changes tensor {hf_name}, which the vision tower does not have"
                raise self._weights.build_wrong_base_error(projector, reason)
            self._weights.validate_shape(projector, hf_name, converted_tensor.shape, projector.tensors[name].shape)
        return converted

    def add_delta(self, hf_name: str, delta: Tensor) -> dict[str, Tensor]:
        return {
            name: _combine_tensors(np.add, self._get_weight(name), converted_delta)
            for name, converted_delta in self.convert_tensor(hf_name, delta).items()
        }

    def merge_lora(self, hf_name: str, lora: Lora) -> dict[str, Tensor]:
        if lora.initialization:
            raise UnsupportedError(
                f"{self._weights.origin}: {lora.initialization} is not supported in a vision tower, where the adapter "
                f"changes {hf_name}. {CONVERSION_ADVICE}"
            )
        matrices = LoraWeights(lora.a, scale_tensor(lora.b, lora.scale), lora.magnitude).load(hf_name)
        shape = (lora.b.row_count, lora.a.shape[1])
        origin = self._weights.origin
        self._weights.validate_shape(
            self._projector, f"{hf_name} (its LoRA B)", lora.b.shape, (shape[0], lora.a.shape[0])
        )
        delta = views.ComputedTensor(shape, origin, lambda first, count: matrices.b[first : first + count] @ matrices.a)
        merged = self.add_delta(hf_name, delta)
        if lora.magnitude:
            merged = self._apply_dora(hf_name, merged, lora.magnitude, shape, lora.by_column)
        return {name: self._round_to_base_precision(name, tensor) for name, tensor in merged.items()}

    def _apply_dora(
        self, hf_name: str, merged: dict[str, Tensor], magnitude: Tensor, shape: tuple[int, int], by_column: bool
    ) -> dict[str, Tensor]:
        """Rescale each row, or each column, of the Hugging Face weight to the norm `magnitude`."""
        label = f"{hf_name} (its DoRA magnitude)"
        self._weights.validate_shape(self._projector, label, (math.prod(magnitude.shape),), (shape[by_column],))
        values = np.broadcast_to(magnitude.read_floats().reshape((1, -1) if by_column else (-1, 1)), shape)
        magnitudes = views.ComputedTensor(
            shape, magnitude.origin, lambda first, count: values[first : first + count].copy()
        )
        scaled = {}
        for name, converted_magnitudes in self.convert_tensor(hf_name, magnitudes).items():
            # The frames of a patch convolution are separate tensors, but share one norm.
            parts = list(merged.values()) if name.startswith(PATCH_EMBEDDING) else [merged[name]]
            directions = _combine_tensors(np.divide, merged[name], _compute_norms(parts, by_column))
            scaled[name] = _combine_tensors(np.multiply, directions, converted_magnitudes)
        return scaled

    def _get_weight(self, name: str) -> Tensor:
        return self._weights.projector_tensors.get(name) or self._projector.tensors[name]

    def _round_to_base_precision(self, name: str, tensor: Tensor) -> Tensor:
        """Return F16 unless the base is F32. Quantizing again would round a small update away."""
        keep_f32 = self._projector.tensors[name].type is GgmlType.F32
        return views.make_float_tensor(tensor.shape, tensor.origin, tensor.read_floats, keep_f32)


def _combine_tensors(function: Callable[[Floats, Floats], Floats], left: Tensor, right: Tensor) -> Tensor:
    def read_rows(first_row: int, row_count: int) -> Floats:
        return function(left.read_floats(first_row, row_count), right.read_floats(first_row, row_count))

    return views.ComputedTensor(left.shape, left.origin, read_rows)


def _compute_norms(parts: list[Tensor], by_column: bool) -> Tensor:
    """Return a tensor in the shape of each of `parts` that holds, for every element, the norm of its row or column."""
    first = parts[0]

    @lru_cache(maxsize=1)
    def read_norms() -> Floats:
        matrices = (part.read_floats().reshape(part.shape[0], -1) for part in parts)
        squares = sum(np.square(matrix).sum(0 if by_column else 1, keepdims=True) for matrix in matrices)
        norms: Floats = np.sqrt(np.asarray(squares, np.float32))
        row_norms = norms if by_column else np.repeat(norms, first.row_count // first.shape[0], axis=0)
        return np.broadcast_to(np.where(row_norms > 0, row_norms, np.float32(1)), (first.row_count, first.shape[-1]))

    return views.ComputedTensor(
        first.shape, first.origin, lambda start, count: read_norms()[start : start + count].copy()
    )
