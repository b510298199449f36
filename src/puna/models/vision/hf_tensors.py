"""Maps a vision tower's Hugging Face tensors to the names, shapes and row order of llama.cpp's mmproj files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from puna.formats import views
from puna.formats.gguf import keys
from puna.formats.tensor import Tensor
from puna.models.builder import make_unexpected_tensors_error
from puna.models.hf.tensor_mapping import Permutation, TensorMapping
from puna.models.hparams import HParams
from puna.models.vision import config as vision_keys
from puna.models.vision.build import PATCH_EMBEDDING, POSITION_TABLE
from puna.models.vision.config import get_tower, get_tower_metadata, read_vision_config
from puna.models.vision.towers import GEMMA4, GEMMA4_UNIFIED, QWEN2_VL, QWEN25_VL, VisionRope

_VISION_NAME = re.compile(
    r"(?:base_model\.|model\.)*"
    r"(?:(?:visual\.|vision_tower\.|vision_model\.|vision_embedder\.|embed_vision\.(?=patch_|pos_))+|(?=connector\.|multi_modal_projector\.|embed_vision\.))(.+)"
)
_LAYER = re.compile(r"(?:encoder\.layers|transformer\.layers|blocks)\.(\d{1,9})\.(.+)")
_DEEPSTACK = re.compile(r"deepstack_merger(?:_list)?\.(\d{1,9})\.(?:linear_)?(.+)")
# SigLIP's pooling head, and buffers that older versions of transformers saved.
_UNUSED = re.compile(r"head\..+|embeddings\.position_ids|.*\.inv_freq")


def is_vision_tensor(hf_name: str) -> bool:
    """Whether a Hugging Face or PEFT tensor name belongs to a vision tower or its projector."""
    return _VISION_NAME.fullmatch(hf_name) is not None


def select_text_tensors(hf_tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in hf_tensors.items() if not is_vision_tensor(name)}


def convert_vision_tensors(
    metadata: Mapping[str, Any], hf_tensors: Mapping[str, Tensor], origin: str
) -> dict[str, Tensor]:
    """Return lazy views of the vision tensors among `hf_tensors`. `metadata` is the mmproj's."""
    tower = get_tower(metadata, origin)
    hparams = HParams(get_tower_metadata(metadata), origin)
    converted: dict[str, Tensor] = {}
    unknown = []
    for hf_name in filter(is_vision_tensor, hf_tensors):
        mappings = find_vision_mappings(metadata, hf_name, origin)
        if mappings is None or any(mapping.name in converted for mapping in mappings):
            unknown.append(hf_name)
        for mapping in mappings or ():
            converted[mapping.name] = _apply_mapping(mapping, hf_tensors[hf_name])
    if unknown:
        raise make_unexpected_tensors_error(hf_tensors[unknown[0]].origin, tower.projector_type, unknown)
    if POSITION_TABLE in converted and not tower.has_encoder:
        converted[POSITION_TABLE] = _move_axis_first(converted[POSITION_TABLE])
    if PATCH_EMBEDDING in converted and tower.has_encoder:
        patch_size = hparams.get_int(vision_keys.PATCH_SIZE)
        converted |= split_patch_frames(converted[PATCH_EMBEDDING], hparams.hidden_size, patch_size, tower.frame_count)
    # llama.cpp adds these to F32 activations, and has no kernels for other types.
    return {
        name: views.as_f32(tensor) if len(tensor.shape) == 1 or name == POSITION_TABLE else tensor
        for name, tensor in sorted(converted.items(), key=lambda item: (keys.parse_layer_index(item[0][2:]), item[0]))
    }


def split_patch_frames(weight: Tensor, hidden_size: int, patch_size: int, frame_count: int) -> dict[str, Tensor]:
    """Split a patch convolution of shape (outputs, channels, frames, height, width) into an F32 tensor per frame."""
    kernels = views.reshape(views.as_f32(weight), (hidden_size * 3, frame_count, patch_size**2))
    shape = (hidden_size, 3, patch_size, patch_size)
    return {
        PATCH_EMBEDDING + (f".{frame}" if frame else ""): views.reshape(views.take_rows(kernels, [frame]), shape)
        for frame in range(frame_count)
    }


def find_vision_mappings(metadata: Mapping[str, Any], hf_name: str, origin: str) -> list[TensorMapping] | None:
    """Return the mmproj tensors that `hf_name` becomes: none if the tower never reads it, and None if it is unknown.

    A fused QKV tensor may become three. The `row_permutation` of each then selects a third of the rows.
    """
    tower = get_tower(metadata, origin)
    hparams = HParams(get_tower_metadata(metadata), origin)
    match = _VISION_NAME.fullmatch(hf_name)
    if match is None:
        return None
    local_name = match[1].replace(".linear.", ".")  # Gemma 4 wraps each matrix in a module with its clipping bounds
    local_name = local_name.replace(".multimodal_embedder.", ".")
    if deepstack := _DEEPSTACK.fullmatch(local_name):
        name = get_deepstack_name(hparams, int(deepstack[1]), deepstack[2])
        return [TensorMapping(name)] if name else None
    prefix = ""
    if layer := _LAYER.fullmatch(local_name):
        prefix = f"v.blk.{layer[1]}."
        local_name = layer[2]
        if int(layer[1]) >= hparams.layer_count and vision_keys.PROJECTOR_ACTIVATION in hparams:
            return []  # it follows LLaVA's feature layer
    module, _, suffix = local_name.rpartition(".")
    if _UNUSED.fullmatch(local_name) or (module == "post_layernorm" and not tower.has_post_norm):
        return []
    if local_name not in tower.hf_names and module not in tower.hf_names:
        return None
    mapping = TensorMapping(prefix + (tower.hf_names.get(local_name) or f"{tower.hf_names[module]}.{suffix}"))
    stem = tower.hf_names.get(module)
    if stem == "attn_qkv" and tower in (QWEN2_VL, QWEN25_VL):
        thirds = np.arange(3 * hparams.hidden_size).reshape(3, -1)
        return [TensorMapping(f"{prefix}attn_{part}.{suffix}", rows) for part, rows in zip("qkv", thirds, strict=True)]
    if stem in ("attn_q", "attn_k") and tower.rope is VisionRope.ALTERNATING:
        mapping = replace(mapping, row_permutation=make_rope_permutation(hparams))
    elif stem == "mm.soft_emb_norm":
        mapping = replace(mapping, transform=lambda values: values + 1)
    elif tower in (GEMMA4, GEMMA4_UNIFIED) and (mapping.name == PATCH_EMBEDDING or stem == "v.patch_norm.1"):
        # Their pixels have the channel as the last axis.
        pixel_count = read_vision_config(metadata, origin).patch_size ** 2
        mapping = replace(mapping, column_permutation=np.arange(3 * pixel_count).reshape(-1, 3).T.ravel())
    return [mapping]


def get_deepstack_name(hparams: HParams, merger_index: int, local_name: str) -> str | None:
    """Return the name of a deepstack merger's tensor, which has the index of the layer that the merger reads."""
    flags = hparams.get(vision_keys.DEEPSTACK_LAYERS, [])
    layers = [layer for layer, is_deepstack in enumerate(flags) if is_deepstack]
    return f"v.deepstack.{layers[merger_index]}.{local_name}" if merger_index < len(layers) else None


def make_rope_permutation(hparams: HParams) -> Permutation:
    """Return the order of query or key rows that makes NeoX's RoPE pairs adjacent."""
    head_count = hparams.get_head_count()
    if hparams.hidden_size % (2 * head_count):
        raise hparams.make_invalid_value_error(keys.HEAD_COUNT, "such that the head size is even")
    return np.arange(hparams.hidden_size).reshape(head_count, 2, -1).swapaxes(1, 2).ravel()


def _move_axis_first(table: Tensor) -> Tensor:
    """Turn a position table of shape (positions, 2, width) into one of shape (2, positions, width)."""
    length = table.shape[0]
    rows = views.reshape(table, (2 * length, table.shape[-1]))
    order = np.arange(2 * length).reshape(length, 2).T.ravel()
    return views.reshape(views.take_rows(rows, order), (2, length, table.shape[-1]))


def _apply_mapping(mapping: TensorMapping, tensor: Tensor) -> Tensor:
    rows = mapping.row_permutation
    if rows is not None and tensor.shape[0] == 3 * len(rows):
        return views.slice_rows(tensor, int(rows[0]), int(rows[-1]) + 1)
    return mapping.convert(tensor)
