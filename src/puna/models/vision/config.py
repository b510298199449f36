"""Reads a vision tower's declaration and preprocessing settings from the keys of an mmproj file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from puna.errors import UnsupportedError
from puna.formats.gguf import keys
from puna.models.hparams import ConfigReader, HParams
from puna.models.vision.towers import TOWERS, Resample, Tower

MMPROJ_ARCHITECTURE = "clip"
KEY_PREFIX = "clip.vision."

# After KEY_PREFIX. llama.cpp reads these.
IMAGE_SIZE = "image_size"
PATCH_SIZE = "patch_size"
IMAGE_MEAN = "image_mean"
IMAGE_STD = "image_std"
RESIZED_EDGE = "preproc_image_size"
MIN_PIXELS = "image_min_pixels"
MAX_PIXELS = "image_max_pixels"
SPATIAL_MERGE_SIZE = "spatial_merge_size"
SCALE_FACTOR = "projector.scale_factor"
EPSILON = "attention.layer_norm_epsilon"
HEAD_SIZE = "attention.head_dim"
WINDOW_SIZE = "window_size"
WINDOW_PATTERN = "n_wa_pattern"
DEEPSTACK_LAYERS = "is_deepstack_layers"
FEATURE_LAYERS = "feature_layer"
PROJECTION_SIZE = "projection_dim"
# llama.cpp has constants in place of these.
RESAMPLE = "resample"
ACTIVATION = "hidden_activation"
PROJECTOR_ACTIVATION = "projector.activation"
SOFT_TOKEN_COUNT = "max_soft_tokens"
SPLITS_IMAGE = "do_image_splitting"
PADS_TO_SQUARE = "do_pad"
IS_BIDIRECTIONAL = "use_bidirectional_attention"

_MAX_EDGE = 1 << 14  # pixels


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    tower: Tower
    image_size: int
    patch_size: int
    merge_size: int
    resized_edge: int  # the longest edge after resizing, or for a center crop, the shortest
    min_pixels: int
    max_pixels: int
    soft_token_count: int
    splits_image: bool
    pads_to_square: bool
    resample: Resample
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]
    window_tokens: int  # image tokens per side of an attention window; 0 without windows

    @property
    def token_size(self) -> int:
        """The pixels per side of one image token."""
        return self.patch_size * self.merge_size


def get_projector_type(metadata: Mapping[str, Any]) -> str:
    """Return the type of an mmproj file's vision tower. LLaVA's first files do not state one."""
    return str(metadata.get(f"{KEY_PREFIX}projector_type") or metadata.get("clip.projector_type") or "mlp")


def get_tower(metadata: Mapping[str, Any], origin: str) -> Tower:
    projector_type = get_projector_type(metadata)
    if projector_type not in TOWERS:
        raise UnsupportedError(
            f"{origin}: the vision projector type {projector_type!r} is not supported. "
            f"Choose a model with one of these: {', '.join(sorted(TOWERS))}."
        )
    return TOWERS[projector_type]


def get_tower_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `clip.vision.*` keys in the form that `HParams` reads, with their prefix as the architecture."""
    tower_keys = {key: metadata[key] for key in metadata if key.startswith(KEY_PREFIX)}
    return tower_keys | {keys.ARCHITECTURE: KEY_PREFIX.removesuffix(".")}


def read_vision_config(metadata: Mapping[str, Any], origin: str) -> VisionConfig:
    tower = get_tower(metadata, origin)
    hparams = HParams(get_tower_metadata(metadata), origin)
    if hparams.get("image_grid_pinpoints"):
        raise UnsupportedError(
            f"{origin}: LLaVA-NeXT's tiling ({KEY_PREFIX}image_grid_pinpoints) is not supported. Choose another model."
        )
    patch_size = _get_edge(hparams, PATCH_SIZE)
    merge_size = _get_edge(hparams, f"{SPATIAL_MERGE_SIZE}|{SCALE_FACTOR}", tower.merge_size)
    token_size = patch_size * merge_size
    if not tower.has_encoder:
        patch_size = token_size
        merge_size = 1
    image_size = _get_edge(hparams, IMAGE_SIZE, token_size)
    resample = hparams.get_int(RESAMPLE, tower.resample, minimum=0)
    if resample not in Resample:
        raise hparams.make_invalid_value_error(RESAMPLE, f"one of Pillow's filters, 0 to {max(Resample)}")
    image_std = _get_channel_values(hparams, IMAGE_STD, tower.image_std)
    if min(image_std) <= 0:
        raise hparams.make_invalid_value_error(IMAGE_STD, "positive")
    return VisionConfig(
        tower=tower,
        image_size=image_size,
        patch_size=patch_size,
        merge_size=merge_size,
        resized_edge=_get_edge(hparams, RESIZED_EDGE, image_size) if hparams.get(RESIZED_EDGE) else image_size,
        min_pixels=hparams.get_int(MIN_PIXELS, tower.pixel_range[0]),
        max_pixels=hparams.get_int(MAX_PIXELS, tower.pixel_range[1]),
        soft_token_count=hparams.get_int(SOFT_TOKEN_COUNT, 280),
        splits_image=bool(hparams.get(SPLITS_IMAGE, True)),
        pads_to_square=bool(hparams.get(PADS_TO_SQUARE, False)),
        resample=Resample(resample),
        image_mean=_get_channel_values(hparams, IMAGE_MEAN, tower.image_mean),
        image_std=image_std,
        window_tokens=hparams.get_int(WINDOW_SIZE, 112, minimum=token_size) // token_size if tower.has_windows else 0,
    )


def _get_edge(hparams: ConfigReader, key: str, default: int | None = None) -> int:
    edge = hparams.get_int(key, default)
    if edge > _MAX_EDGE:
        raise hparams.make_invalid_value_error(key, f"at most {_MAX_EDGE}")
    return edge


def _get_channel_values(hparams: ConfigReader, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(hparams.get_float_list(key, 3)) if key in hparams else default
