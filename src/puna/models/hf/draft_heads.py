"""Converts the draft heads of Hugging Face checkpoints to llama.cpp's layout: MTP layers, and Gemma 4's assistant."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from puna.errors import UnsupportedError
from puna.formats import views
from puna.formats.gguf import keys
from puna.formats.tensor import Tensor
from puna.models.draft_heads import (
    ASSISTANT_ARCHITECTURE,
    ASSISTANT_TARGET_ARCHITECTURE,
    rename_architecture,
)
from puna.models.families import get_family
from puna.models.family import NormLayout
from puna.models.hf.convert import convert_hf_checkpoint, convert_tensors
from puna.models.hparams import MTP_LAYER_COUNT_KEY, ConfigReader, HParams

log = logging.getLogger("puna")

ASSISTANT_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_ASSISTANT_PROJECTIONS = ("pre_projection.weight", "post_projection.weight")
# Qwen's and Nemotron's names under `mtp.`, and DeepSeek's and GLM's in the layer after the model's last.
_NEXTN_STEMS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
    "eh_proj": "eh_proj",
    "enorm": "enorm",
    "hnorm": "hnorm",
    "shared_head.norm": "shared_head_norm",
    "final_layernorm": "shared_head_norm",
    "fc_embedding": "fc_embedding",
    "fc_hidden": "fc_hidden",
    "hyper_connection_mixer.hc_norm": "hc_head_norm",
    "hyper_connection_mixer.input_mix_weight_down": "hc_head_down",
    "hyper_connection_mixer.input_mix_weight_up": "hc_head_up",
}
_DUPLICATED_STEMS = ("embed_tokens", "shared_head.head")  # copies of the model's own tensors
_SPLIT_PROJECTIONS = ("fc_embedding", "fc_hidden")  # Qwen 4's two halves of `eh_proj`
# Nemotron's MTP layer is saved as two: attention, and then experts.
_TWO_BLOCK_PATTERN = re.compile(r"(?:language_model\.)?mtp\.layers\.([01]\.(.*))")
_TWO_BLOCK_NAMES = {"0.norm.weight": "input_layernorm.weight", "1.norm.weight": "post_attention_layernorm.weight"}
_PER_LAYER_SIZE_KEYS = (keys.HEAD_COUNT, keys.HEAD_COUNT_KV, keys.FEED_FORWARD_LENGTH, keys.COMPRESS_RATIOS)


type Converted = tuple[dict[str, Any], dict[str, Tensor]]


def convert_with_draft_head(config: Mapping[str, Any], tensors: Mapping[str, Tensor], directory: Path) -> Converted:
    """Like `convert_hf_checkpoint`, but keep the first MTP layer, and accept an assistant."""
    if config.get("model_type") in ASSISTANT_MODEL_TYPES:
        return _convert_assistant(config, tensors, directory)
    metadata, converted = convert_hf_checkpoint(config, tensors, directory)
    hparams = HParams(metadata, str(directory))
    if keys.POOLING_TYPE in hparams or hparams.mtp_layer_count:
        return metadata, converted
    mtp_metadata = metadata | _build_mtp_metadata(hparams)
    try:
        mtp_tensors = _convert_mtp_layer(tensors, HParams(mtp_metadata, hparams.origin))
    except UnsupportedError as error:  # the model's output is the same without the head
        log.info("%s: its MTP head is left out: %s", directory, error)
        mtp_tensors = {}
    return (mtp_metadata, converted | mtp_tensors) if mtp_tensors else (metadata, converted)


def _convert_mtp_layer(tensors: Mapping[str, Tensor], hparams: HParams) -> dict[str, Tensor]:
    """Return the first MTP layer's tensors by GGUF name, or none if there is no such layer. `hparams` includes it."""
    layer = hparams.layer_count
    is_zero_centered = get_family(hparams).hf_layout.zero_centered_gamma
    nextn_tensors = {}
    layer_tensors = {}
    for name, tensor in _find_mtp_tensors(tensors, hparams).items():
        stem = name.removesuffix(".weight")
        if stem in _NEXTN_STEMS:
            is_offset = is_zero_centered and len(tensor.shape) == 1
            nextn_tensors[_NEXTN_STEMS[stem]] = views.map_values(tensor, lambda rows: rows + 1) if is_offset else tensor
        elif stem not in _DUPLICATED_STEMS:
            layer_tensors[f"model.layers.{layer}.{name}"] = tensor
    if nextn_tensors.keys() >= set(_SPLIT_PROJECTIONS):
        halves = [views.transpose(nextn_tensors.pop(stem)) for stem in _SPLIT_PROJECTIONS]
        nextn_tensors["eh_proj"] = views.transpose(views.concatenate(halves))
    if "eh_proj" not in nextn_tensors:
        return {}
    prefix = keys.format_layer_name(layer)
    converted = {f"{prefix}.nextn.{stem}.weight": tensor for stem, tensor in nextn_tensors.items()}
    return converted | convert_tensors(hparams, layer_tensors, causal=True)


def _find_mtp_tensors(tensors: Mapping[str, Tensor], hparams: HParams) -> dict[str, Tensor]:
    """Return the first MTP layer's tensors, by their names within it."""
    if get_family(hparams).norm_layout is NormLayout.ONE_BLOCK:
        matches = filter(None, map(_TWO_BLOCK_PATTERN.fullmatch, tensors))
        return {_TWO_BLOCK_NAMES.get(match[1], match[2]): tensors[match[0]] for match in matches}
    layer = hparams.layer_count
    pattern = re.compile(rf"(?:model\.)?(?:mtp\.(?:layers\.0\.|(?!layers))|(?:language_model\.)?layers\.{layer}\.)(.*)")
    return {match[1]: tensors[match[0]] for match in filter(None, map(pattern.fullmatch, tensors))}


def _build_mtp_metadata(hparams: HParams) -> dict[str, Any]:
    """Return the keys that add one MTP layer. Its attention and its feed-forward block are like the model's last."""
    entries: dict[str, Any] = {keys.BLOCK_COUNT: hparams.layer_count + 1, MTP_LAYER_COUNT_KEY: 1}
    for key in _PER_LAYER_SIZE_KEYS:
        if isinstance(sizes := hparams.get(key), list):
            entries[key] = [*sizes, next(filter(None, reversed(sizes)), 0)]
    if isinstance(flags := hparams.get(keys.RECURRENT_LAYERS), list):
        entries[keys.RECURRENT_LAYERS] = [*flags, False]
    if isinstance(flags := hparams.get(keys.SLIDING_WINDOW_PATTERN), list):
        entries[keys.SLIDING_WINDOW_PATTERN] = [*flags, flags[-1]]
    return {f"{hparams.architecture}.{key}": value for key, value in entries.items()}


def _convert_assistant(config: Mapping[str, Any], tensors: Mapping[str, Tensor], directory: Path) -> Converted:
    """An assistant is a Gemma 4 text model with two projections. Its clusters of tokens are left out."""
    own_prefixes = (*_ASSISTANT_PROJECTIONS, "masked_embedding.")
    text_tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(own_prefixes)}
    text_config = {**config, "model_type": ASSISTANT_TARGET_ARCHITECTURE}
    text_metadata, converted = convert_hf_checkpoint(text_config, text_tensors, directory)
    metadata = rename_architecture(text_metadata, ASSISTANT_ARCHITECTURE)
    prefix = f"{ASSISTANT_ARCHITECTURE}."
    metadata[prefix + MTP_LAYER_COUNT_KEY] = metadata[prefix + keys.BLOCK_COUNT]
    target_hidden_size = ConfigReader(config, str(directory)).get_int("backbone_hidden_size", 1536)
    metadata[prefix + keys.EMBEDDING_LENGTH_OUT] = target_hidden_size
    return metadata, converted | {f"nextn.{name}": tensors[name] for name in _ASSISTANT_PROJECTIONS if name in tensors}
