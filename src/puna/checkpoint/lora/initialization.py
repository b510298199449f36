"""PiSSA and OLoRA, which train on the base weight minus the LoRA's initial value, and save only the trained LoRA.

As PEFT does on loading, puna computes the initial value again. It is subtracted as a second LoRA of the same rank,
so the base weight stays unchanged and shared.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from puna.checkpoint.checkpoint import Checkpoint
from puna.checkpoint.lora.adapter_weights import AdapterWeights
from puna.checkpoint.lora.lora_weights import LoraWeights
from puna.errors import ModelFileError, UnsupportedError
from puna.formats import views
from puna.formats.gguf import keys
from puna.formats.hub_adapter import HubAdapter, Lora
from puna.formats.tensor import Tensor
from puna.formats.views import Floats
from puna.models.hf.tensor_mapping import TensorMapping, get_adapter_tensor_mappings


def subtract_initial_values(weights: AdapterWeights, base: Checkpoint, hf_adapter: HubAdapter) -> None:
    """Replace each PiSSA or OLoRA module in `hf_adapter.loras` by the equivalent LoRA on the unchanged base."""
    for hf_name, lora in hf_adapter.loras.items():
        # A weight that PEFT saved beside its LoRA already has the initial value subtracted.
        if not lora.initialization or hf_name in hf_adapter.replaced:
            continue
        mappings = get_adapter_tensor_mappings(base.metadata, hf_name, weights.origin)
        if mappings[0].name == keys.OUTPUT_WEIGHT and keys.OUTPUT_WEIGHT not in base.tensors:
            raise UnsupportedError(
                f"{weights.origin}: {lora.initialization} on a tied LM head also changed the embedding, which the "
                "adapter does not contain. Save it with save_embedding_layers=True."
            )
        parts = [weights.get_base_weight(base, mapping.name) for mapping in mappings]
        weights.validate_shape(
            base, hf_name, (lora.b.shape[0], lora.a.shape[1]), mappings[0].get_hf_shape(parts[0].shape)
        )
        hf_adapter.loras[hf_name] = subtract_initial_value(lora, parts, partial(_read_hf_weight, lora, mappings, parts))


def subtract_initial_value(lora: Lora, base_tensors: Sequence[Tensor], read_weight: Callable[[], Floats]) -> Lora:
    """Return `lora` minus its initial value, at twice the rank. `read_weight` reads it from `base_tensors` lazily."""
    origin = lora.a.origin
    if quantized := next((tensor for tensor in base_tensors if tensor.type.block_weights > 1), None):
        raise UnsupportedError(
            f"{origin}: {lora.initialization} needs the exact weights that it was trained on, but {quantized.origin} "
            f"has {quantized.type.name} weights. Use the unquantized base, with -q to quantize it."
        )
    rank = lora.a.shape[0]
    if lora.b.shape[1] != rank or rank > min(lora.b.shape[0], lora.a.shape[1]):
        raise ModelFileError(
            f"{origin}: {lora.initialization} cannot give matrices of shapes {lora.a.shape} and {lora.b.shape}. "
            "Save the adapter again, with its own config."
        )

    @cache
    def compute_factors() -> tuple[Floats, Floats]:
        weight = read_weight()
        if lora.initialization == "olora":
            basis = np.linalg.qr(weight[:, :rank]).Q  # these columns of Q depend only on the same columns of `weight`
            return basis.T @ weight, -basis
        # PiSSA subtracts the truncated SVD itself, whatever the LoRA's scale.
        basis = _compute_left_singular_vectors(weight, rank)
        return basis.T @ weight, -basis / np.float32(lora.scale or 1)

    def make_factor(index: int, shape: tuple[int, ...]) -> Tensor:
        return views.ComputedTensor(shape, origin, lambda first, count: compute_factors()[index][first : first + count])

    initial_value = LoraWeights(make_factor(0, lora.a.shape), make_factor(1, lora.b.shape))
    difference = LoraWeights(lora.a, lora.b).compose(initial_value)
    return replace(lora, a=difference.a, b=difference.b, initialization=None)


def _compute_left_singular_vectors(weight: Floats, rank: int) -> Floats:
    """Return those of the `rank` largest singular values, from the smaller Gram matrix: an SVD costs more."""
    is_wide = weight.shape[0] <= weight.shape[1]
    wide = (weight if is_wide else weight.T).astype(np.float64)
    vectors = np.linalg.eigh(wide @ wide.T).eigenvectors[:, -rank:]
    return np.asarray(vectors if is_wide else np.linalg.qr(wide.T @ vectors).Q, np.float32)


def _read_hf_weight(lora: Lora, mappings: Sequence[TensorMapping], parts: Sequence[Tensor]) -> Floats:
    """Invert `mappings`: assemble the weight that `lora` adapts from the GGUF tensors `parts`."""
    weight = np.zeros((lora.b.shape[0], lora.a.shape[1]), np.float32)
    for mapping, part in zip(mappings, parts, strict=True):
        values = (views.transpose(part) if mapping.transposed_heads else part).read_floats()
        if mapping.column_permutation is not None:
            values = values[:, np.argsort(mapping.column_permutation)]
        weight[slice(None) if mapping.row_permutation is None else mapping.row_permutation] = values
    return weight
