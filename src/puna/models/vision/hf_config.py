"""Converts a Hugging Face config's vision tower, and its image processor's settings, to the keys of an mmproj file."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from puna.errors import UnsupportedError
from puna.formats.gguf import keys
from puna.models.hf.config import MAX_LAYERS
from puna.models.hf.rope import GgufKeys
from puna.models.hparams import ConfigReader
from puna.models.vision import config as vision_keys
from puna.models.vision import towers
from puna.models.vision.towers import Tower

_LAYER_COUNT_KEY = "depth|num_hidden_layers"


@dataclass(frozen=True)
class _HfConfigs:
    outer: ConfigReader
    vision: ConfigReader  # with transformers' defaults filled in
    processor: ConfigReader

    @property
    def size(self) -> ConfigReader:
        size = self.processor.get("size")
        return (
            self.processor.get_section("size")
            if not isinstance(size, int)
            else ConfigReader({"shortest_edge": size}, self.processor.origin)
        )


@dataclass(frozen=True)
class _HfTowerType:
    tower: Tower
    defaults: Mapping[str, Any]
    read_extra_keys: Callable[[_HfConfigs], GgufKeys]


def convert_vision_config(config: ConfigReader, processor: ConfigReader, embedding_size: int) -> dict[str, Any]:
    """Return an mmproj file's metadata. `processor` is the image processor's config, which may be empty."""
    tower_type = _get_tower_type(config)
    tower = tower_type.tower
    explicit_values = {
        key: value for key, value in config.get_section("vision_config").values.items() if value is not None
    }
    vision = ConfigReader({**tower_type.defaults, **explicit_values}, config.origin)
    min_size = int(tower.has_encoder)
    if vision.get_int(_LAYER_COUNT_KEY, minimum=min_size) > MAX_LAYERS:
        raise vision.make_invalid_value_error(_LAYER_COUNT_KEY, f"at most {MAX_LAYERS}")
    _require_value(processor, "do_resize", True)
    activation = vision.get_string("hidden_activation|hidden_act", tower.activation)
    entries: GgufKeys = {
        keys.BLOCK_COUNT: vision.get_int(_LAYER_COUNT_KEY, minimum=min_size),
        keys.EMBEDDING_LENGTH: vision.get_int("mm_embed_dim|embed_dim|hidden_size"),
        keys.FEED_FORWARD_LENGTH: vision.get_int("intermediate_size|hidden_size", minimum=min_size),
        keys.HEAD_COUNT: vision.get_int("num_heads|num_attention_heads", minimum=min_size),
        vision_keys.EPSILON: vision.get_positive_float("layer_norm_eps|rms_norm_eps", tower.epsilon),
        vision_keys.IMAGE_SIZE: vision.get_int("image_size"),
        vision_keys.PATCH_SIZE: vision.get_int("patch_size"),
        vision_keys.PROJECTION_SIZE: embedding_size,
        vision_keys.ACTIVATION: activation,
        vision_keys.RESAMPLE: processor.get_int("resample", int(tower.resample), minimum=0),
        **_read_normalization_keys(tower, processor),
    }
    if tower.rope is not towers.VisionRope.NONE:
        default_base = vision.get_positive_float("rope_theta", tower.rope_base)
        entries[keys.ROPE_FREQ_BASE] = vision.get_section("rope_parameters").get_positive_float(
            "rope_theta", default_base
        )
    entries |= tower_type.read_extra_keys(_HfConfigs(config, vision, processor))
    return {
        keys.ARCHITECTURE: vision_keys.MMPROJ_ARCHITECTURE,
        keys.TYPE: "mmproj",
        "clip.projector_type": tower.projector_type,
        "clip.has_vision_encoder": True,
        "clip.use_gelu": activation.startswith("gelu"),
        "clip.use_silu": activation == "silu",
    } | {vision_keys.KEY_PREFIX + key: _round_to_float32(value) for key, value in entries.items()}


def _round_to_float32(value: Any) -> Any:
    """Round as a GGUF file does, so that a directory and its converted mmproj give identical embeddings."""
    if isinstance(value, list):
        return list(map(_round_to_float32, value))
    return float(np.float32(value)) if isinstance(value, float) else value


def _get_tower_type(config: ConfigReader) -> _HfTowerType:
    name = config.get_string("model_type", "").lower()
    encoder_name = config.get_section("vision_config").get_string("model_type", "clip_vision_model")
    if name == "llava" and encoder_name != "clip_vision_model":
        name = f"llava+{encoder_name}"
    if name not in _HF_TOWER_TYPES:
        raise UnsupportedError(
            f"{config.origin}: the vision tower of the model type {name!r} is not supported. "
            f"Choose a model of one of these types: {', '.join(sorted(_HF_TOWER_TYPES))}."
        )
    return _HF_TOWER_TYPES[name]


def _require_value(config: ConfigReader, key: str, expected: object) -> None:
    if config.get(key, expected) != expected:
        raise UnsupportedError(
            f"{config.origin}: images are not supported with {key} set to {config.get(key)!r:.80}. "
            f"Set it to {expected!r}, or choose another model."
        )


def _read_normalization_keys(tower: Tower, processor: ConfigReader) -> GgufKeys:
    """Return the mean and the standard deviation for pixels in [0, 1], with any other `rescale_factor` folded in."""
    scale = 255 * processor.get_positive_float("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    normalizes = processor.get("do_normalize", tower.resize_mode is not towers.ResizeMode.TOKEN_BUDGET)

    def read_channels(key: str, default: tuple[float, ...], identity: float) -> list[float]:
        values = list(default)
        if not normalizes:
            values = [identity] * 3
        elif key in processor:
            is_list = isinstance(processor.get(key), list)
            values = processor.get_float_list(key, 3) if is_list else [processor.get_float(key)] * 3
        return [value / scale for value in values]

    return {
        vision_keys.IMAGE_MEAN: read_channels("image_mean", tower.image_mean, 0.0),
        vision_keys.IMAGE_STD: read_channels("image_std", tower.image_std, 1.0),
    }


def _read_idefics3_keys(configs: _HfConfigs) -> GgufKeys:
    image_size = configs.vision.get_int("image_size")
    _require_value(configs.processor, "max_image_size", {"longest_edge": image_size})
    return {
        vision_keys.SCALE_FACTOR: configs.outer.get_int("scale_factor", 2),
        vision_keys.RESIZED_EDGE: configs.size.get_int("longest_edge", 4 * image_size),
        vision_keys.SPLITS_IMAGE: bool(configs.processor.get("do_image_splitting", True)),
    }


def _read_gemma3_keys(configs: _HfConfigs) -> GgufKeys:
    _require_value(configs.processor, "do_pan_and_scan", False)
    patches_per_side = configs.vision.get_int("image_size") // configs.vision.get_int("patch_size")
    return {vision_keys.SCALE_FACTOR: patches_per_side // math.isqrt(configs.outer.get_int("mm_tokens_per_image", 256))}


def _read_feature_layer_keys(configs: _HfConfigs, default_layer: int) -> GgufKeys:
    """Return the keys of a LLaVA projector. The layers after the one that it reads are left out."""
    layer_count = configs.vision.get_int(_LAYER_COUNT_KEY)
    layer = configs.outer.get_int("vision_feature_layer", default_layer, minimum=-layer_count)
    return {
        keys.BLOCK_COUNT: layer if layer >= 0 else layer_count + 1 + layer,
        vision_keys.PROJECTOR_ACTIVATION: configs.outer.get_string("projector_hidden_act", "gelu"),
    }


def _read_llava_keys(configs: _HfConfigs) -> GgufKeys:
    _require_value(configs.outer, "vision_feature_select_strategy", "default")
    _require_value(configs.processor, "do_center_crop", True)
    entries = _read_feature_layer_keys(configs, -2)
    return entries | {
        vision_keys.FEATURE_LAYERS: [entries[keys.BLOCK_COUNT]],  # without it, llama.cpp skips one more layer
        vision_keys.RESIZED_EDGE: configs.size.get_int("shortest_edge", configs.vision.get_int("image_size")),
        vision_keys.PADS_TO_SQUARE: bool(configs.processor.get("do_pad", False)),
    }


def _read_pixtral_keys(configs: _HfConfigs) -> GgufKeys:
    is_mistral3 = configs.outer.get("model_type") == "mistral3"
    return _read_feature_layer_keys(configs, -1) | {
        vision_keys.SPATIAL_MERGE_SIZE: configs.outer.get_int("spatial_merge_size", 2) if is_mistral3 else 1,
        vision_keys.RESIZED_EDGE: configs.size.get_int("longest_edge", configs.vision.get_int("image_size")),
    }


def _read_qwen_keys(configs: _HfConfigs, tower: Tower = towers.QWEN2_VL) -> GgufKeys:
    _require_value(configs.vision, "temporal_patch_size", tower.frame_count)
    min_pixels = configs.size.get_int("shortest_edge|min_pixels", tower.pixel_range[0])
    max_pixels = configs.size.get_int("longest_edge|max_pixels", tower.pixel_range[1])
    return {
        vision_keys.SPATIAL_MERGE_SIZE: configs.vision.get_int("spatial_merge_size", 2),
        vision_keys.MIN_PIXELS: configs.processor.get_int("min_pixels", min_pixels),
        vision_keys.MAX_PIXELS: configs.processor.get_int("max_pixels", max_pixels),
    }


def _read_layer_indices(vision: ConfigReader, key: str) -> list[int]:
    indices = vision.get(key, [])
    if not isinstance(indices, list) or not all(type(index) is int for index in indices):
        raise vision.make_invalid_value_error(key, "a list of layer indices")
    return indices


def _read_qwen25_keys(configs: _HfConfigs) -> GgufKeys:
    vision = configs.vision
    key = "fullatt_block_indexes"
    layer_count = vision.get_int(_LAYER_COUNT_KEY)
    period = max(min(_read_layer_indices(vision, key), default=layer_count) + 1, 1)
    _require_value(vision, key, list(range(period - 1, layer_count, period)))
    return _read_qwen_keys(configs) | {
        vision_keys.WINDOW_PATTERN: period,
        vision_keys.WINDOW_SIZE: vision.get_int("window_size", 112),
    }


def _read_qwen3_keys(configs: _HfConfigs) -> GgufKeys:
    vision = configs.vision
    deepstack_layers = _read_layer_indices(vision, "deepstack_visual_indexes")
    _require_value(vision, "deepstack_visual_indexes", sorted(deepstack_layers))
    grid_size = math.isqrt(vision.get_int("num_position_embeddings", 2304))
    return _read_qwen_keys(configs, towers.QWEN3_VL) | {
        vision_keys.IMAGE_SIZE: grid_size * vision.get_int("patch_size"),
        vision_keys.DEEPSTACK_LAYERS: [layer in deepstack_layers for layer in range(vision.get_int(_LAYER_COUNT_KEY))],
    }


def _read_gemma4_unified_keys(configs: _HfConfigs) -> GgufKeys:
    vision = configs.vision
    text_config = configs.outer.get_section("text_config")
    return {
        vision_keys.SCALE_FACTOR: vision.get_int("pooling_kernel_size", 3),
        vision_keys.SOFT_TOKEN_COUNT: configs.processor.get_int("max_soft_tokens", 280),
        vision_keys.IS_BIDIRECTIONAL: text_config.get("use_bidirectional_attention") == "vision",
    }


def _read_gemma4_keys(configs: _HfConfigs) -> GgufKeys:
    return _read_gemma4_unified_keys(configs) | {
        keys.HEAD_COUNT_KV: configs.vision.get_int("num_key_value_heads", 12),
        vision_keys.HEAD_SIZE: configs.vision.get_int("head_dim", 64),
    }


def _make_defaults(*sizes: int, **overrides: Any) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "image_size", "patch_size")
    return dict(zip(names, sizes, strict=True)) | overrides


_IDEFICS3 = _HfTowerType(towers.IDEFICS3, _make_defaults(1152, 3072, 12, 16, 224, 32), _read_idefics3_keys)
_PIXTRAL = _HfTowerType(towers.PIXTRAL, _make_defaults(1024, 4096, 24, 16, 1024, 16), _read_pixtral_keys)
_QWEN35 = _HfTowerType(towers.QWEN3_VL, _make_defaults(1152, 4304, 27, 16, 768, 16), _read_qwen3_keys)
_QWEN3_VL = _HfTowerType(
    towers.QWEN3_VL, {**_QWEN35.defaults, "deepstack_visual_indexes": [8, 16, 24]}, _read_qwen3_keys
)

_HF_TOWER_TYPES = {
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "gemma3": _HfTowerType(towers.GEMMA3, _make_defaults(768, 3072, 12, 12, 224, 16), _read_gemma3_keys),
    "gemma4": _HfTowerType(towers.GEMMA4, _make_defaults(768, 3072, 16, 12, 224, 16), _read_gemma4_keys),
    "gemma4_unified": _HfTowerType(
        towers.GEMMA4_UNIFIED, _make_defaults(3840, 0, 0, 0, 224, 16), _read_gemma4_unified_keys
    ),
    "llava": _HfTowerType(towers.LLAVA, _make_defaults(768, 3072, 12, 12, 224, 32), _read_llava_keys),
    "llava+pixtral": _PIXTRAL,
    "mistral3": _PIXTRAL,
    "qwen2_vl": _HfTowerType(
        towers.QWEN2_VL, _make_defaults(3584, 5120, 32, 16, 560, 14, embed_dim=1280), _read_qwen_keys
    ),
    "qwen2_5_vl": _HfTowerType(
        towers.QWEN25_VL,
        _make_defaults(3584, 3420, 32, 16, 560, 14, fullatt_block_indexes=[7, 15, 23, 31]),
        _read_qwen25_keys,
    ),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"), _QWEN35),
}
