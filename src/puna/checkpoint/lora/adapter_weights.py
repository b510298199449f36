"""A LoRA adapter in GGUF conventions: applying it to a base model, and reading and writing GGUF adapter files.

The file format is llama.cpp's. Features that it lacks use tensor suffixes (`.row_scale`, `.whole`) that make
llama.cpp and Ollama reject the file, so that neither applies only part of an adapter.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from puna.checkpoint.checkpoint import Checkpoint
from puna.checkpoint.integrity.verify import get_verified_tensors
from puna.checkpoint.lora.lora_weights import LoraWeights
from puna.errors import ModelFileError, UnsupportedError
from puna.formats import views
from puna.formats.gguf import Metadata, keys, read_gguf_set
from puna.formats.hub_adapter import scale_tensor
from puna.formats.tensor import Tensor
from puna.quant.types import GgmlType

VOCABULARY_TENSORS = (
    keys.TOKEN_EMBD_WEIGHT,
    keys.OUTPUT_WEIGHT,
    keys.OUTPUT_BIAS,
    keys.PER_LAYER_TOKEN_EMBD_WEIGHT,
)  # their first axis is the token id
_LOOKUP_TABLES = (
    keys.TOKEN_EMBD_WEIGHT,
    keys.POSITION_EMBD_WEIGHT,
    keys.TOKEN_TYPES_WEIGHT,
    keys.PER_LAYER_TOKEN_EMBD_WEIGHT,
)
_REPLACEMENT_SUFFIX = "whole"
_BASE_WARNING_KEY = "puna.adapter.base_warning"
_MERGED_EXPERTS_NOTE = (
    "the adapter changes quantized MoE experts, which are merged with it on loading and take the memory of F16. "
    "`puna convert --adapter` with -q writes a merged model that stays small."
)


@dataclass
class AdapterWeights:
    """The changes that one adapter makes to a base model, keyed by GGUF tensor name."""

    origin: str
    files: tuple[Path, ...]
    lora_weights: dict[str, LoraWeights] = field(default_factory=dict)
    replaced_tensors: dict[str, Tensor] = field(default_factory=dict)
    projector_tensors: dict[str, Tensor] = field(default_factory=dict)  # merged tensors of the vision tower
    metadata: Metadata = field(default_factory=Metadata)  # `tokenizer.*` keys
    notes: tuple[str, ...] = ()
    declared_base: str = ""  # the base model that the adapter's config names
    base_warning: str = ""  # set if it is applied to another base; stored, so that every load reports it

    @property
    def changes_text_model(self) -> bool:
        return bool(self.lora_weights or self.replaced_tensors or self.metadata)

    def get_base_weight(self, base: Checkpoint, name: str) -> Tensor:
        """Return the weight that this adapter's LoRA for `name` is added to, with earlier adapters merged in."""
        if name in self.replaced_tensors:
            return self.replaced_tensors[name]
        if name == keys.OUTPUT_WEIGHT and keys.OUTPUT_WEIGHT not in base.tensors:
            return self.get_base_weight(base, keys.TOKEN_EMBD_WEIGHT)
        if name not in base.tensors:
            raise self.build_wrong_base_error(base, f"it changes tensor {name}, which the base does not have")
        previous_lora = base.lora_weights.get(name)
        return previous_lora.merge_into(base.tensors[name]) if previous_lora else base.tensors[name]

    def validate_shape(
        self, base: Checkpoint, name: str, shape: tuple[int, ...], expected_shape: tuple[int, ...]
    ) -> None:
        if shape != expected_shape:
            actual, expected = (" x ".join(map(str, sizes)) for sizes in (shape, expected_shape))
            raise self.build_wrong_base_error(
                base, f"tensor {name} is {actual} in the adapter and {expected} in the base"
            )

    def validate_lora_shapes(self, base: Checkpoint, name: str, a: Tensor, b: Tensor) -> None:
        if len(a.shape) not in (2, 3) or len(b.shape) != len(a.shape) or a.shape[:-1] != (*b.shape[:-2], b.shape[-1]):
            raise UnsupportedError(
                f"{self.origin}: the LoRA matrices of {name} have shapes {a.shape} and {b.shape}, expected "
                "(rank, inputs) and (outputs, rank). Merge the adapter into its base, and import the merged model."
            )
        self.validate_shape(base, name, (*b.shape[:-1], a.shape[-1]), self.get_base_weight(base, name).shape)

    def build_wrong_base_error(self, base: Checkpoint, reason: str) -> ModelFileError:
        return ModelFileError(
            f"{self.origin}: this adapter was not trained on {base.origin}: {reason}. Use the adapter's base model."
        )

    def apply_to(self, base: Checkpoint) -> Checkpoint:
        """Return `base` with this adapter applied. Raise `ModelFileError` if a shape does not match."""
        for name, tensor in self.replaced_tensors.items():
            if name in base.tensors or name == keys.OUTPUT_WEIGHT:
                base_tensor = base.tensors.get(name) or base.tensors[keys.TOKEN_EMBD_WEIGHT]
                expected_shape = (
                    (tensor.shape[0], *base_tensor.shape[1:]) if name in VOCABULARY_TENSORS else base_tensor.shape
                )
                self.validate_shape(base, name, tensor.shape, expected_shape)
        changed = dict(self.replaced_tensors)
        lora_weights = {name: lora for name, lora in base.lora_weights.items() if name not in changed}
        for name, lora in self.lora_weights.items():
            self.validate_lora_shapes(base, name, lora.a, lora.b)
            if lora.row_scale:
                self.validate_shape(base, f"{name} (its DoRA scale)", lora.row_scale.shape, lora.b.shape[:-1])
            if name in _LOOKUP_TABLES or len(lora.a.shape) == 3:
                # Runtime LoRA applies only to dense matmuls, so an embedding table or a stack of experts is merged.
                weight = self.get_base_weight(base, name)
                changed[name] = lora.merge_into(weight, exact=weight.type is GgmlType.F32)
            else:
                lora_weights[name] = lora_weights[name].compose(lora) if name in lora_weights else lora
        if (
            keys.OUTPUT_WEIGHT not in base.tensors
            and keys.OUTPUT_WEIGHT not in changed
            and self.lora_weights.keys() & {keys.TOKEN_EMBD_WEIGHT, keys.OUTPUT_WEIGHT}
        ):
            # Untie the LM head, because the embedding and the head are adapted separately.
            changed[keys.OUTPUT_WEIGHT] = (
                self.replaced_tensors.get(keys.TOKEN_EMBD_WEIGHT) or base.tensors[keys.TOKEN_EMBD_WEIGHT]
            )
        tensors = {**base.tensors, **changed} if changed else base.tensors
        metadata = self._merge_metadata(base, tensors)
        files = base.files + self.files
        notes = base.notes + self.notes + ((self.base_warning,) if self.base_warning else ())
        if any(
            len(lora.a.shape) == 3 and base.tensors[name].type.block_weights > 1
            for name, lora in self.lora_weights.items()
        ):
            notes += (_MERGED_EXPERTS_NOTE,)
        if base.projector and self.projector_tensors:
            projector_tensors = {**base.projector.tensors, **self.projector_tensors}
            base = replace(base, projector=replace(base.projector, tensors=projector_tensors))
        return replace(base, files=files, metadata=metadata, tensors=tensors, lora_weights=lora_weights, notes=notes)

    def _merge_metadata(self, base: Checkpoint, tensors: Mapping[str, Tensor]) -> Metadata:
        metadata = base.metadata
        if keys.TOKENS in self.metadata:
            vocabulary_keys = [
                key for key in metadata if key.startswith(keys.TOKENIZER_PREFIX) and keys.CHAT_TEMPLATE not in key
            ]
            metadata = metadata.without(*vocabulary_keys)
        if keys.CHAT_TEMPLATE in self.metadata:
            metadata = metadata.without(*(key for key in metadata if key.startswith(keys.CHAT_TEMPLATE)))
        size_key = f"{base.architecture}.{keys.VOCAB_SIZE}"
        if keys.TOKEN_EMBD_WEIGHT in self.replaced_tensors and size_key in metadata:
            metadata |= {size_key: tensors[keys.TOKEN_EMBD_WEIGHT].row_count}
        return metadata | self.metadata if self.metadata else metadata

    def to_gguf(self, architecture: str) -> tuple[Metadata, dict[str, Tensor]]:
        """Return the metadata and tensors of a GGUF adapter. Alpha is 0, meaning that the scale is already applied."""
        header = {keys.ARCHITECTURE: architecture, keys.TYPE: "adapter"}
        metadata = Metadata(header | {"adapter.type": "lora"}) | {"adapter.lora.alpha": np.float32(0)} | self.metadata
        if self.base_warning:
            metadata |= {_BASE_WARNING_KEY: self.base_warning}
        tensors: dict[str, Tensor] = {}
        for name, lora in self.lora_weights.items():
            a, b = (lora.b, views.transpose(lora.a)) if name == keys.TOKEN_EMBD_WEIGHT else (lora.a, lora.b)
            tensors |= {f"{name}.lora_a": _to_f16_or_f32(a), f"{name}.lora_b": _to_f16_or_f32(b)}
            if lora.row_scale:
                tensors[f"{name}.row_scale"] = lora.row_scale
        tensors |= {f"{name}.{_REPLACEMENT_SUFFIX}": tensor for name, tensor in self.replaced_tensors.items()}
        return metadata, tensors


def read_gguf_adapter(base: Checkpoint, path: Path) -> AdapterWeights:
    """Read an adapter that `AdapterWeights.to_gguf` or llama.cpp's converter wrote."""
    gguf = read_gguf_set(path)
    metadata = gguf.metadata
    tokenizer_metadata = metadata.without(*(key for key in metadata if not key.startswith(keys.TOKENIZER_PREFIX)))
    adapter = AdapterWeights(str(path), tuple(part.path for part in gguf.parts), metadata=tokenizer_metadata)
    adapter.declared_base = str(metadata.get("general.base_model.0.repo_url") or metadata.get(keys.BASE_MODEL_NAME, ""))
    adapter.base_warning = str(metadata.get(_BASE_WARNING_KEY, ""))
    if metadata.get(keys.TYPE) != "adapter" and "adapter.type" not in metadata:
        raise ModelFileError(f"{path}: this GGUF is a complete model, not an adapter. Use it in FROM.")
    method = "aLoRA" if "adapter.alora.invocation_tokens" in metadata else metadata.get("adapter.type", "lora")
    if method != "lora":
        raise UnsupportedError(f"{path}: unsupported adapter type {method}, expected LoRA. Use a merged model.")
    architecture = metadata.get(keys.ARCHITECTURE, base.architecture)
    if architecture != base.architecture:
        raise adapter.build_wrong_base_error(
            base, f"its architecture is {architecture}, and the base's is {base.architecture}"
        )
    alpha = metadata.get("adapter.lora.alpha", 0)
    tensors = dict(get_verified_tensors(gguf))
    for name in [name.removesuffix(".lora_a") for name in tensors if name.endswith(".lora_a")]:
        if f"{name}.lora_b" in tensors and isinstance(alpha, int | float):
            a = tensors.pop(f"{name}.lora_a")
            b = tensors.pop(f"{name}.lora_b")
            if name == keys.TOKEN_EMBD_WEIGHT:  # llama.cpp stores the embedding's matrices swapped.
                a, b = views.transpose(b), a
            scale = alpha / max(b.shape[-1], 1) if alpha else 1.0
            adapter.lora_weights[name] = LoraWeights(a, scale_tensor(b, scale), tensors.pop(f"{name}.row_scale", None))
    for name, tensor in tensors.items():
        # llama.cpp's converter keeps trained norms under their own names.
        if not name.endswith((f".{_REPLACEMENT_SUFFIX}", "_norm.weight")):
            raise ModelFileError(f"{path}: tensor {name} is not part of a valid LoRA pair. Convert the adapter again.")
        adapter.replaced_tensors[name.removesuffix(f".{_REPLACEMENT_SUFFIX}")] = tensor
    return adapter


def _to_f16_or_f32(matrix: Tensor) -> Tensor:
    return matrix if matrix.type is GgmlType.F16 else views.as_f32(matrix)
