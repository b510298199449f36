"""Translates vision towers from Ollama's model files, and from older mmproj files, to llama.cpp's current form."""

import re
from collections.abc import Mapping
from typing import Any

from puna.errors import UnsupportedError
from puna.formats import views
from puna.formats.gguf import keys
from puna.formats.tensor import Tensor
from puna.models.hparams import HParams
from puna.models.vision import config as vision_keys
from puna.models.vision import towers
from puna.models.vision.build import PATCH_EMBEDDING
from puna.models.vision.config import KEY_PREFIX, get_tower_metadata
from puna.models.vision.hf_tensors import get_deepstack_name, make_rope_permutation, split_patch_frames

VISION_PREFIXES = ("v.", "mm.")

_TOWERS_BY_ARCHITECTURE = {
    "gemma3": towers.GEMMA3,
    "gemma4": towers.GEMMA4,
    "mistral3": towers.PIXTRAL,
    "qwen2vl": towers.QWEN25_VL,
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp"), towers.QWEN3_VL),
}
_UNUSED_PREFIXES = ("mm.a.", "v.head.")  # the audio projector, and SigLIP's pooling head
_KEY_ALIASES = {"shortest_edge": vision_keys.MIN_PIXELS, "longest_edge": vision_keys.MAX_PIXELS}
_MODULE_NAMES = {
    **dict.fromkeys(("v.patch_embedding", "v.patch_embed", "v.patch_conv", "v.patch_embd_0"), "v.patch_embd"),
    **dict.fromkeys(("v.position_embedding", "v.pos_embed"), "v.position_embd"),
    **dict.fromkeys(("v.post_layernorm", "v.merger.norm", "v.merger.ln_q"), "v.post_ln"),
    **dict.fromkeys(("v.merger.linear_fc1", "v.merger.mlp.0"), "mm.0"),
    **dict.fromkeys(("v.merger.linear_fc2", "v.merger.mlp.2", "mm.linear_2"), "mm.2"),
    **dict.fromkeys(("layer_norm1", "norm1", "attn_norm"), "ln1"),
    **dict.fromkeys(("layer_norm2", "norm2", "ffn_norm"), "ln2"),
    **dict.fromkeys(("mlp.fc1", "mlp.linear_fc1"), "ffn_up"),
    **dict.fromkeys(("mlp.fc2", "mlp.linear_fc2"), "ffn_down"),
    "attn_output": "attn_out",
    "v.encoder_norm": "v.pre_ln",
    "mm.mm_input_projection": "mm.input_projection",
    "mm.mm_soft_emb_norm": "mm.soft_emb_norm",
    "mm.linear_1": "mm.1",
    "mm.norm": "mm.input_norm",
    "mm.patch_merger.merging_layer": "mm.patch_merger",
}
_TENSOR_NAME = re.compile(r"(v\.blk\.\d+\.|)(.*?)(\.weight|\.bias|)")
_DEEPSTACK_NAME = re.compile(r"v\.deepstack_merger\.(\d{1,9})\.(?:linear_)?(.+)")
_QUERY_OR_KEY = re.compile(r"v\.blk\.\d+\.attn_[qk]\.weight")
_FEED_FORWARD = re.compile(r"(v\.blk\.\d+\.ffn_)(up|down)(\..+)")


def extract_vision_tower(hparams: HParams, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the tower inside one of Ollama's model files, as the metadata and tensors of an mmproj file."""
    tower = _TOWERS_BY_ARCHITECTURE.get(hparams.architecture)
    if tower is None:
        raise UnsupportedError(
            f"{hparams.origin}: the vision tower of the architecture {hparams.architecture!r} is not supported. "
            f"Choose a model of one of these: {', '.join(sorted(_TOWERS_BY_ARCHITECTURE))}."
        )
    metadata = {
        keys.ARCHITECTURE: vision_keys.MMPROJ_ARCHITECTURE,
        keys.TYPE: "mmproj",
        "clip.projector_type": tower.projector_type,
        "clip.has_vision_encoder": True,
        "clip.use_gelu": tower.activation == "gelu_pytorch_tanh",
        "clip.use_silu": tower in (towers.PIXTRAL, towers.QWEN25_VL),
    } | {KEY_PREFIX + key: value for key, value in _read_tower_keys(hparams, tower).items()}
    tower_hparams = HParams(get_tower_metadata(metadata), hparams.origin)
    renamed = {
        _translate_name(tower_hparams, name): tensor
        for name, tensor in tensors.items()
        if name.startswith(VISION_PREFIXES) and not name.startswith(_UNUSED_PREFIXES)
    }
    if tower is towers.QWEN3_VL and PATCH_EMBEDDING in renamed:
        patch_size = tower_hparams.get_int(vision_keys.PATCH_SIZE)
        renamed |= split_patch_frames(
            renamed[PATCH_EMBEDDING], tower_hparams.hidden_size, patch_size, tower.frame_count
        )
    if tower is towers.PIXTRAL:
        permutation = make_rope_permutation(tower_hparams)
        renamed |= {
            name: views.take_rows(renamed[name], permutation) for name in filter(_QUERY_OR_KEY.fullmatch, renamed)
        }
    return metadata, renamed


def translate_legacy_mmproj(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors`, with `ffn_up` and `ffn_down` exchanged if an early converter had swapped their names."""
    down = tensors.get("v.blk.0.ffn_down.weight")
    hidden_size = metadata.get(KEY_PREFIX + keys.EMBEDDING_LENGTH)
    if down is None or down.shape[0] == hidden_size:
        return dict(tensors)

    def swap_name(match: re.Match[str]) -> str:
        return match[1] + ("down" if match[2] == "up" else "up") + match[3]

    return {_FEED_FORWARD.sub(swap_name, name): tensor for name, tensor in tensors.items()}


def _read_tower_keys(hparams: HParams, tower: towers.Tower) -> dict[str, Any]:
    prefix = f"{hparams.architecture}.vision."
    names = [key.removeprefix(prefix) for key in hparams.values if key.startswith(prefix)]
    # Ollama's converter writes 0 for a value that the config lacks.
    entries = {name: value for name in names if (value := hparams.get(f"vision.{name}"))}
    if tower is towers.PIXTRAL:
        entries[vision_keys.SPATIAL_MERGE_SIZE] = hparams.get_int(vision_keys.SPATIAL_MERGE_SIZE, 2)
    else:
        entries |= {alias: entries.pop(name) for name, alias in _KEY_ALIASES.items() if name in entries}
    layers = range(hparams.get_int("vision.block_count"))
    if isinstance(deepstack_layers := entries.get("deepstack_visual_indexes"), list):
        entries[vision_keys.DEEPSTACK_LAYERS] = [layer in deepstack_layers for layer in layers[:4096]]
    if "fullatt_block_indexes" in entries:
        entries[vision_keys.WINDOW_PATTERN] = hparams.get_int("vision.fullatt_block_indexes", layer=0, minimum=0) + 1
    return entries | {vision_keys.PROJECTION_SIZE: hparams.hidden_size}


def _translate_name(tower_hparams: HParams, name: str) -> str:
    if name == "v.patch_embd_1.weight":
        return f"{PATCH_EMBEDDING}.1"
    if deepstack := _DEEPSTACK_NAME.fullmatch(name):
        return get_deepstack_name(tower_hparams, int(deepstack[1]), deepstack[2]) or name
    match = _TENSOR_NAME.fullmatch(name)
    return match[1] + _MODULE_NAMES.get(match[2], match[2]) + match[3] if match else name
