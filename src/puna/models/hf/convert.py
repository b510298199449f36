"""Converts a Hugging Face checkpoint to an in-memory GGUF, with llama.cpp's tensor names and order."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from puna.errors import ModelFileError
from puna.formats import views
from puna.formats.gguf import keys
from puna.formats.model_directory import MODEL_CONFIG
from puna.formats.tensor import ArrayTensor, Tensor
from puna.models.builder import get_origin, make_unexpected_tensors_error
from puna.models.families import BERT
from puna.models.hf.config import convert_config, get_position_offset, resolve_text_config
from puna.models.hf.experts import extract_expert_tensors
from puna.models.hf.rope import GgufKeys
from puna.models.hf.sentence_modules import SentenceModules, read_sentence_modules
from puna.models.hf.tensor_mapping import find_tensor_mappings, split_layer_prefix
from puna.models.hparams import ConfigReader, HParams
from puna.models.sliding_window import find_window_warning
from puna.models.task import PoolingType

_NON_TEXT_PATTERN = re.compile(
    r"(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector|image_newline|mtp)\b"
)
# Buffers that older versions of transformers saved, and BERT's pre-training heads.
_UNUSED_PATTERN = re.compile(
    r".*rotary_emb\.inv_freq|attn\.(masked_)?bias|embeddings\.(position|token_type)_ids|relative_pe\.slopes"
    r"|cls\.(predictions|seq_relationship)\..*"
)
_MASKED_LM_PREFIXES = ("lm_head.", "decoder.", "vocab_transform.", "vocab_layer_norm.", "vocab_projector.")


def convert_hf_checkpoint(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], directory: Path | None = None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return GGUF metadata, without tokenizer keys, and lazy views of `tensors`.

    sentence-transformers modules are read from `directory`, if it has any.
    """
    origin = str(directory / MODEL_CONFIG) if directory else get_origin(tensors)
    model_type, text_config = resolve_text_config(config, origin)
    family = model_type.family
    entries, factors = convert_config(model_type, text_config)
    modules = read_sentence_modules(directory) if directory else SentenceModules()
    entries |= modules.entries

    if model_type.prepare_tensors:
        tensors = dict(tensors)
        entries |= model_type.prepare_tensors(text_config, tensors)

    hparams = HParams(_build_metadata(family.architecture, entries), origin)
    converted = convert_tensors(hparams, tensors, family.attention.causal)
    if keys.CLS_OUTPUT_WEIGHT in converted and keys.POOLING_TYPE not in entries:
        entries[keys.POOLING_TYPE] = int(PoolingType.RANK)
        entries[keys.CLASSIFIER_OUTPUT_LABELS] = [
            f"LABEL_{i}" for i in range(converted[keys.CLS_OUTPUT_WEIGHT].row_count)
        ]
        entries |= model_type.read_classifier_keys(text_config)
    elif not family.attention.causal:
        entries.setdefault(keys.POOLING_TYPE, int(PoolingType.MEAN))  # as sentence-transformers does for a bare encoder
        converted = {name: tensor for name, tensor in converted.items() if not name.startswith("cls.")}
    if keys.POOLING_TYPE not in entries:
        _resolve_tied_embeddings(text_config, converted)
    if family.hf_layout.folded_scales:
        entries |= _fold_scales(text_config, tensors, converted)
    if modules.score_token_ids:
        entries |= _replace_lm_head_by_classifier(origin, converted, modules.score_token_ids)
    position_offset = get_position_offset(model_type, text_config)
    positions = converted.get(keys.POSITION_EMBD_WEIGHT)
    if position_offset and positions:
        converted[keys.POSITION_EMBD_WEIGHT] = views.slice_rows(positions, position_offset, positions.shape[0])

    if find_window_warning(_build_metadata(family.architecture, entries)):
        entries[keys.SLIDING_WINDOW] = 0  # The config declares full attention, so no window was dropped.

    metadata = _build_metadata(family.architecture, entries)
    if token_types := converted.get(keys.TOKEN_TYPES_WEIGHT):
        metadata[keys.TOKEN_TYPE_COUNT] = token_types.row_count
    elif family is BERT:  # DistilBERT has no token types, but llama.cpp requires the key
        metadata[keys.TOKEN_TYPE_COUNT] = 1
    factor_tensors = {name: ArrayTensor(values, origin) for name, values in factors.items()}
    return metadata, factor_tensors | converted | modules.tensors


def _build_metadata(architecture: str, entries: GgufKeys) -> dict[str, Any]:
    # Round to float32 as a GGUF file does, so that a directory and its converted GGUF give identical logits.
    rounded = {key: float(np.float32(value)) if isinstance(value, float) else value for key, value in entries.items()}
    return {keys.ARCHITECTURE: architecture} | {f"{architecture}.{key}": value for key, value in rounded.items()}


def convert_tensors(hparams: HParams, tensors: Mapping[str, Tensor], causal: bool) -> dict[str, Tensor]:
    """Return lazy views of `tensors` under their GGUF names. Raise `UnsupportedError` for an unknown tensor."""
    remaining = {name: tensor for name, tensor in tensors.items() if not _is_ignorable(name, causal)}
    converted = extract_expert_tensors(hparams, remaining)
    unknown = []
    for name, tensor in remaining.items():
        mappings = find_tensor_mappings(hparams, name)
        if not mappings or any(mapping.name in converted for mapping in mappings):
            unknown.append(name)
        else:
            converted |= {mapping.name: mapping.convert(tensor) for mapping in mappings}
    if unknown:
        raise make_unexpected_tensors_error(remaining[unknown[0]].origin, hparams.architecture, unknown)
    return dict(sorted(converted.items(), key=lambda item: _get_sort_key(item[0])))


def is_non_text_tensor(name: str) -> bool:
    """Whether the tensor belongs to a component that text generation does not use, such as a vision encoder."""
    return bool(_NON_TEXT_PATTERN.match(split_layer_prefix(name)[1]))


def _is_ignorable(name: str, causal: bool) -> bool:
    local_name = split_layer_prefix(name)[1]
    return bool(
        is_non_text_tensor(name)
        or _UNUSED_PATTERN.fullmatch(local_name)
        or (not causal and local_name.startswith(_MASKED_LM_PREFIXES))
    )


def _get_sort_key(name: str) -> tuple[int, str]:
    return keys.parse_layer_index(name), name


def _resolve_tied_embeddings(config: ConfigReader, tensors: dict[str, Tensor]) -> None:
    """Keep a stored LM head that differs from the embedding even if the config ties them: training may untie it."""
    tied = config.get("tie_word_embeddings", False)
    if keys.OUTPUT_WEIGHT not in tensors:
        if not tied and keys.TOKEN_EMBD_WEIGHT in tensors:
            raise ModelFileError(
                f"{config.origin}: lm_head.weight is missing, and tie_word_embeddings is not true. If this is an "
                "embedding model, its directory needs modules.json; otherwise fetch or save the model again."
            )
    elif tied and keys.TOKEN_EMBD_WEIGHT not in tensors:
        tensors[keys.TOKEN_EMBD_WEIGHT] = tensors.pop(keys.OUTPUT_WEIGHT)
    elif (
        tied
        and keys.OUTPUT_BIAS not in tensors
        and _are_tensors_equal(tensors[keys.OUTPUT_WEIGHT], tensors[keys.TOKEN_EMBD_WEIGHT])
    ):
        del tensors[keys.OUTPUT_WEIGHT]


def _replace_lm_head_by_classifier(origin: str, tensors: dict[str, Tensor], token_ids: tuple[int, ...]) -> GgufKeys:
    """Keep only the LM head's rows for `token_ids`, in llama.cpp's order: the true token, then any false token."""
    head = tensors.pop(keys.OUTPUT_WEIGHT, None) or tensors.get(keys.TOKEN_EMBD_WEIGHT)
    row_count = head.row_count if head else 0
    if head is None or max(token_ids) >= row_count:
        raise ModelFileError(
            f"{origin}: the LogitScore module scores token {max(token_ids)}, but the LM head has {row_count} rows. "
            "Correct the module's config.json, or fetch the model again."
        )
    tensors[keys.CLS_OUTPUT_WEIGHT] = views.take_rows(head, token_ids)
    if bias := tensors.pop(keys.OUTPUT_BIAS, None):
        tensors[keys.CLS_OUTPUT_BIAS] = views.take_rows(bias, token_ids)
    return {
        keys.POOLING_TYPE: int(PoolingType.RANK),
        keys.CLASSIFIER_OUTPUT_LABELS: ["yes", "no"][: len(token_ids)],
        keys.CLASSIFIER_IS_LM_HEAD: True,
    }


def _are_tensors_equal(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.type) != (second.shape, second.type):
        return False
    return all(
        np.array_equal(a, b) for (_, a), (_, b) in zip(first.iterate_chunks(), second.iterate_chunks(), strict=True)
    )


def _fold_scales(config: ConfigReader, originals: Mapping[str, Tensor], tensors: dict[str, Tensor]) -> GgufKeys:
    """Multiply Jais's muP scales, which GGUF has no keys for, into `tensors`. Return a key for its ALiBi slopes."""
    embedding_scale = config.get_positive_float("mup_embeddings_scale|embeddings_scale", 1.0)
    output_alpha = config.get_positive_float("mup_output_alpha", 1.0)
    output_scale = output_alpha * config.get_positive_float("mup_width_scale|width_scale", 1.0)
    if embedding := tensors.get(keys.TOKEN_EMBD_WEIGHT):
        tensors[keys.OUTPUT_WEIGHT] = views.map_values(
            tensors.get(keys.OUTPUT_WEIGHT, embedding), lambda rows: rows * output_scale
        )
        tensors[keys.TOKEN_EMBD_WEIGHT] = views.map_values(embedding, lambda rows: rows * embedding_scale)
    for name, tensor in originals.items():
        if not name.endswith("relative_pe.slopes"):
            continue
        slopes = tensor.read_floats().ravel()
        if slopes.size and 0 < slopes[0] < 1:
            power_of_two = 1 << (len(slopes).bit_length() - 1)
            return {keys.MAX_ALIBI_BIAS: float(round(-math.log2(slopes[0]) * power_of_two))}
    return {}
