"""Converts a PEFT, MLX or GGUF LoRA adapter to `AdapterWeights` for a given base model."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from puna.checkpoint.checkpoint import EOS_IDS_KEY, Checkpoint
from puna.checkpoint.hf_directory import build_eos_metadata, read_declared_eos_ids, read_template_metadata
from puna.checkpoint.lora.adapter_weights import VOCABULARY_TENSORS, AdapterWeights, read_gguf_adapter
from puna.checkpoint.lora.added_tokens import replace_token_rows, resize_token_rows
from puna.checkpoint.lora.experts import extract_expert_loras
from puna.checkpoint.lora.initialization import subtract_initial_values
from puna.checkpoint.lora.lora_weights import LoraWeights, compute_dora_scale, iterate_float_chunks, scale_columns
from puna.errors import UnsupportedError
from puna.formats import views
from puna.formats.file_type import FileType, read_file_type
from puna.formats.gguf import Metadata, find_ggufs, keys
from puna.formats.hub_adapter import HubAdapter, Lora, read_hub_adapter, scale_tensor
from puna.formats.model_directory import ADAPTER_CONFIG, resolve_snapshot
from puna.formats.tensor import Tensor
from puna.models.hf.convert import is_non_text_tensor
from puna.models.hf.tensor_mapping import TensorMapping, get_adapter_tensor_mappings
from puna.store.hub_digests import verify_cached_files
from puna.tokenizer import Tokenizer
from puna.tokenizer.directory import find_vocabulary_file


def read_adapter(base: Checkpoint, path: Path) -> AdapterWeights:
    """Read the adapter at `path`: a GGUF, or the directory or weight file of a PEFT or MLX adapter."""
    path = resolve_snapshot(path) if path.is_dir() else path
    if is_gguf_adapter(path):
        weights = read_gguf_adapter(base, path)
        verify_cached_files(weights.files)
        return weights
    hf_adapter = read_hub_adapter(path)
    verify_cached_files(hf_adapter.files)
    weights = AdapterWeights(str(path), hf_adapter.files, declared_base=hf_adapter.declared_base)
    if base.projector:
        from puna.checkpoint.lora.vision_tower import extract_tower_tensors

        extract_tower_tensors(weights, base.projector, hf_adapter)
    _drop_non_text_tensors(weights, hf_adapter)
    directory = hf_adapter.files[0].parent
    tokenizer = Tokenizer.from_directory(directory) if find_vocabulary_file(directory) else None
    extract_expert_loras(weights, base, hf_adapter)
    _add_replaced_tensors(weights, base, hf_adapter)
    has_saved_embedding = keys.TOKEN_EMBD_WEIGHT in weights.replaced_tensors
    _resize_vocabulary(weights, base, hf_adapter, tokenizer)
    _add_rows_and_biases(weights, base, hf_adapter)
    subtract_initial_values(weights, base, hf_adapter)
    for hf_name, mapping, lora in _iterate_targets(weights, base, hf_adapter.loras):
        _add_lora(weights, base, hf_name, mapping, lora)
    is_tied = keys.OUTPUT_WEIGHT not in base.tensors and keys.OUTPUT_WEIGHT not in weights.replaced_tensors
    if hf_adapter.keeps_tied_weights and is_tied and keys.TOKEN_EMBD_WEIGHT in weights.lora_weights:
        weights.lora_weights.setdefault(keys.OUTPUT_WEIGHT, weights.lora_weights[keys.TOKEN_EMBD_WEIGHT])
    weights.metadata = _build_tokenizer_metadata(weights, base, directory, tokenizer, has_saved_embedding)
    return weights


def is_gguf_adapter(path: Path) -> bool:
    if path.is_dir():
        return not (path / ADAPTER_CONFIG).exists() and bool(find_ggufs(path))
    return path.suffix.lower() == ".gguf" or read_file_type(path) is FileType.GGUF


def _iterate_targets[T](
    weights: AdapterWeights, base: Checkpoint, changes: Mapping[str, T]
) -> Iterator[tuple[str, TensorMapping, T]]:
    """Yield each Hugging Face name in `changes` with its value, once for each GGUF tensor that it maps to."""
    for hf_name, change in changes.items():
        for mapping in get_adapter_tensor_mappings(base.metadata, hf_name, weights.origin):
            yield hf_name, mapping, change


def _drop_non_text_tensors(weights: AdapterWeights, hf_adapter: HubAdapter) -> None:
    """Remove the tensors of encoders that do not run: audio, and vision if the base has no usable tower."""
    groups = (hf_adapter.loras, hf_adapter.replaced, hf_adapter.added_biases, hf_adapter.replaced_rows)
    unused = [(group, name) for group in groups for name in group if is_non_text_tensor(name)]
    for group, name in unused:
        del group[name]
    if unused and not any(groups) and not weights.projector_tensors:
        raise UnsupportedError(
            f"{weights.origin}: the adapter changes only tensors outside the text model, such as {unused[0][1]}, "
            "which are not in a vision tower of the base that puna runs. Use a base with its tower, or no adapter."
        )
    if unused:
        note = f"the adapter also changes {len(unused)} tensors outside the text model, such as {unused[0][1]}."
        weights.notes = (f"{note} They belong to an encoder that the base lacks or puna does not run.",)


def _add_replaced_tensors(weights: AdapterWeights, base: Checkpoint, hf_adapter: HubAdapter) -> None:
    """Add the tensors that the adapter stores in full, such as PEFT's `modules_to_save`."""
    for hf_name, mapping, tensor in _iterate_targets(weights, base, hf_adapter.replaced):
        base_tensor = base.tensors.get(mapping.name)
        if base_tensor is None and mapping.name != keys.OUTPUT_WEIGHT:
            raise weights.build_wrong_base_error(base, f"it replaces tensor {hf_name}, which the base does not have")
        is_reordered = mapping.row_permutation is not None or mapping.column_permutation is not None
        if base_tensor and is_reordered:
            expected_shape = mapping.get_hf_shape(base_tensor.shape)
            if math.prod(expected_shape) != math.prod(tensor.shape):
                weights.validate_shape(base, hf_name, tensor.shape, expected_shape)
        weights.replaced_tensors[mapping.name] = mapping.convert(tensor)
    if keys.OUTPUT_WEIGHT not in base.tensors and keys.TOKEN_EMBD_WEIGHT in weights.replaced_tensors:
        _resolve_tied_head(weights, base.tensors[keys.TOKEN_EMBD_WEIGHT], hf_adapter.keeps_tied_weights)
    # PEFT also saves unchanged copies of an adapted embedding or LM head. Dropping them keeps the base weights shared.
    for name in (weights.replaced_tensors.keys() & base.tensors.keys()) - base.lora_weights.keys():
        if _is_equal(weights.replaced_tensors[name], base.tensors[name]):
            del weights.replaced_tensors[name]


def _resize_vocabulary(
    weights: AdapterWeights, base: Checkpoint, hf_adapter: HubAdapter, tokenizer: Tokenizer | None
) -> None:
    """Give every tensor in `VOCABULARY_TENSORS` the row count that it had in training, even if PEFT did not save it."""
    if keys.TOKEN_EMBD_WEIGHT not in base.tensors:
        return
    base_row_count = base.tensors[keys.TOKEN_EMBD_WEIGHT].row_count
    row_count = _infer_vocabulary_size(weights, base, hf_adapter, tokenizer)
    if row_count == base_row_count:
        return
    trained_ids = {
        mapping.name: token_ids
        for _, mapping, (token_ids, _) in _iterate_targets(weights, base, hf_adapter.replaced_rows)
    }
    for name in VOCABULARY_TENSORS:
        if name not in base.tensors and name not in weights.replaced_tensors:
            continue
        tensor = weights.get_base_weight(base, name)
        if tensor.shape[0] != base_row_count:
            continue
        weights.replaced_tensors[name] = resize_token_rows(tensor, row_count)
        if missing_ids := set(range(base_row_count, row_count)).difference(trained_ids.get(name, ())):
            weights.notes += (
                f"{weights.origin}: the adapter has no {name} rows for {len(missing_ids)} added tokens, so they are "
                "initialized to the mean row, as transformers does. If training initialized them differently, save "
                "the adapter with save_embedding_layers=True.",
            )
    if tokenizer is None and row_count > base_row_count:
        weights.notes += (
            f"{weights.origin}: the adapter adds {row_count - base_row_count} token ids but has no tokenizer, so text "
            "cannot contain them. Save the training tokenizer in the adapter's directory.",
        )


def _infer_vocabulary_size(
    weights: AdapterWeights, base: Checkpoint, hf_adapter: HubAdapter, tokenizer: Tokenizer | None
) -> int:
    """Return the embedding's row count in training. Without evidence of a resize, return the base's row count."""
    base_row_count = base.tensors[keys.TOKEN_EMBD_WEIGHT].row_count
    for name in (keys.TOKEN_EMBD_WEIGHT, keys.OUTPUT_WEIGHT):
        if name in weights.replaced_tensors:
            return weights.replaced_tensors[name].row_count
    if tokenizer is not None and len(tokenizer) != base_row_count:
        for _, mapping, lora in _iterate_targets(weights, base, hf_adapter.loras):
            if mapping.name in (keys.TOKEN_EMBD_WEIGHT, keys.OUTPUT_WEIGHT):
                return lora.b.row_count
    trained_ids = {token_id for token_ids, _ in hf_adapter.replaced_rows.values() for token_id in token_ids}
    added_ids = {token_id for token_id in trained_ids if token_id >= base_row_count}
    row_count = max(base_row_count + len(added_ids), len(tokenizer) if tokenizer else 0)
    return row_count if added_ids else base_row_count


def _add_rows_and_biases(weights: AdapterWeights, base: Checkpoint, hf_adapter: HubAdapter) -> None:
    """Add trainable token rows and LoRA biases, as replaced tensors."""
    for hf_name, mapping, (token_ids, rows) in _iterate_targets(weights, base, hf_adapter.replaced_rows):
        name = mapping.name
        table = weights.get_base_weight(base, name)
        weights.validate_shape(base, hf_name, (max(table.row_count, max(token_ids) + 1), rows.shape[-1]), table.shape)
        weights.replaced_tensors[name] = replace_token_rows(table, token_ids, rows)
    if (
        hf_adapter.replaced_rows
        and keys.OUTPUT_WEIGHT not in base.tensors
        and weights.replaced_tensors.keys() >= {keys.TOKEN_EMBD_WEIGHT, keys.OUTPUT_WEIGHT}
    ):
        _resolve_tied_head(weights, base.tensors[keys.TOKEN_EMBD_WEIGHT], keeps_tied_weights=True)
    for hf_name, mapping, bias_delta in _iterate_targets(weights, base, hf_adapter.added_biases):
        bias_delta = mapping.convert(bias_delta)
        if mapping.name in base.tensors:
            bias = weights.get_base_weight(base, mapping.name)
            weights.validate_shape(base, hf_name, bias_delta.shape, bias.shape)
            bias_delta = _add_tensors(bias, bias_delta)
        weights.replaced_tensors[mapping.name] = bias_delta


def _resolve_tied_head(weights: AdapterWeights, base_embedding: Tensor, keeps_tied_weights: bool) -> None:
    """Decide whether the LM head stays tied to a replaced embedding.

    PEFT trains a copy of the embedding, so a tied head keeps the base values unless it is saved or re-tied.
    """
    embedding = weights.replaced_tensors[keys.TOKEN_EMBD_WEIGHT]
    if keys.OUTPUT_WEIGHT in weights.replaced_tensors:
        if _is_equal(weights.replaced_tensors[keys.OUTPUT_WEIGHT], embedding):
            del weights.replaced_tensors[keys.OUTPUT_WEIGHT]
        return
    has_same_width = embedding.shape[1:] == base_embedding.shape[1:]
    if not keeps_tied_weights and has_same_width and not _is_equal(embedding, base_embedding):
        weights.replaced_tensors[keys.OUTPUT_WEIGHT] = base_embedding


def _add_lora(weights: AdapterWeights, base: Checkpoint, hf_name: str, mapping: TensorMapping, lora: Lora) -> None:
    """Add one LoRA or DoRA module, permuted to GGUF's row and column order."""
    name = mapping.name
    a = lora.a
    b = lora.b
    magnitude = lora.magnitude
    weight = weights.get_base_weight(base, name)
    hf_shape = mapping.get_hf_shape(weight.shape)
    if len(hf_shape) == 2:
        label = f"{name} ({hf_name.removesuffix('.weight')})"
        weights.validate_shape(base, label, (b.shape[0], a.shape[1]), hf_shape)
    if mapping.head_count:
        _merge_headwise_lora(weights, weight, hf_name, mapping, lora)
        return
    if mapping.row_permutation is not None:
        b = views.take_rows(b, mapping.row_permutation)
    weights.validate_lora_shapes(base, name, a, b)
    if magnitude:
        if lora.by_column and mapping.fused_row_count:
            raise UnsupportedError(
                f"{weights.origin}: column-wise DoRA on {hf_name} is not supported, because GGUF splits that tensor. "
                "Merge the adapter into the base with PEFT first."
            )
        expected_size = hf_shape[-1] if lora.by_column else math.prod(hf_shape[:-1])
        weights.validate_shape(base, f"{name} (its DoRA magnitude)", magnitude.shape, (expected_size,))
    if magnitude and mapping.row_permutation is not None:
        magnitude = views.take_rows(magnitude, mapping.row_permutation)
    if mapping.column_permutation is not None:
        a = views.map_values(a, lambda values: values[:, mapping.column_permutation])
    lora_weights = LoraWeights(a, scale_tensor(b, lora.scale))
    if magnitude is None:
        weights.lora_weights[name] = lora_weights
        return
    factors = compute_dora_scale(lora_weights.merge_into(weight), magnitude, lora.by_column)
    if not lora.by_column:
        weights.lora_weights[name] = LoraWeights(lora_weights.a, lora_weights.b, factors)
        return
    # Runners apply only row scales, so column-wise DoRA is merged into the weight.
    if name == keys.TOKEN_EMBD_WEIGHT and keys.OUTPUT_WEIGHT not in base.tensors:
        weights.replaced_tensors.setdefault(keys.OUTPUT_WEIGHT, weight)
    weights.replaced_tensors[name] = scale_columns(lora_weights.merge_into(weight), factors)


def _merge_headwise_lora(
    weights: AdapterWeights, weight: Tensor, hf_name: str, mapping: TensorMapping, lora: Lora
) -> None:
    """Merge a LoRA into `weight`, a small stack of per-head matrices to which runners cannot apply it."""
    if lora.magnitude:
        raise UnsupportedError(
            f"{weights.origin}: DoRA on {hf_name} is not supported, because GGUF splits that tensor by head. "
            "Merge the adapter into the base with PEFT first."
        )
    a = lora.a.read_floats()
    b = scale_tensor(lora.b, lora.scale)
    delta_shape = (b.shape[0], a.shape[1])
    delta = mapping.convert(views.ComputedTensor(delta_shape, b.origin, lambda *rows: b.read_floats(*rows) @ a))
    weights.replaced_tensors[mapping.name] = views.ComputedTensor(
        weight.shape, weight.origin, lambda *rows: weight.read_floats(*rows) + delta.read_floats(*rows)
    )


def _build_tokenizer_metadata(
    weights: AdapterWeights, base: Checkpoint, directory: Path, tokenizer: Tokenizer | None, has_saved_embedding: bool
) -> Metadata:
    """Return the `tokenizer.*` entries that the tokenizer in `directory` changes: tokens, template or EOS ids."""
    templates = read_template_metadata(directory)
    changes = Metadata(templates if any(base.metadata.get(key) != value for key, value in templates.items()) else {})
    if tokenizer is None:
        return changes
    row_count = weights.get_base_weight(base, keys.TOKEN_EMBD_WEIGHT).row_count
    base_tokenizer = base.tokenizer
    changed_ids = [
        token_id
        for token_id in range(min(len(tokenizer), row_count))
        if token_id >= len(base_tokenizer)
        or tokenizer.get_token_text(token_id) != base_tokenizer.get_token_text(token_id)
    ]
    if len(changed_ids) > len(tokenizer) // 2 and not has_saved_embedding:
        raise weights.build_wrong_base_error(
            base, f"its tokenizer differs from the base's in {len(changed_ids):,} tokens"
        )
    tokenizer = tokenizer.resize_to_embeddings(row_count, templates.get(keys.CHAT_TEMPLATE) or base.chat_template or "")
    if changed_ids or row_count != len(base_tokenizer):
        eos_entries = build_eos_metadata([*read_declared_eos_ids(directory), *base.eos_ids], tokenizer)
        return changes | tokenizer.to_gguf() | eos_entries
    if tokenizer.eos_id is not None and tokenizer.eos_id not in base.eos_ids:
        changes |= {EOS_IDS_KEY: sorted({tokenizer.eos_id, *base.eos_ids})}
    return changes


def _is_equal(left: Tensor, right: Tensor) -> bool:
    if left.shape != right.shape:
        return False
    return all(map(np.array_equal, iterate_float_chunks(left), iterate_float_chunks(right), strict=True))


def _add_tensors(left: Tensor, right: Tensor) -> Tensor:
    return views.map_values(left, lambda values: values + right.read_floats())
