"""Converts a config's RoPE settings, in the layout of transformers 4 or 5, to GGUF keys and factor tensors."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.errors import UnsupportedError
from puna.formats.gguf import keys
from puna.models.hparams import ConfigReader
from puna.models.layers.rope import (
    ORIGINAL_CONTEXT_KEY,
    ROPE_FACTORS,
    ROPE_LONG_FACTORS,
    ROPE_SHORT_FACTORS,
    compute_rope_frequencies,
    compute_yarn_mscale,
    make_rope_scaling_error,
)

GgufKeys = dict[str, Any]
RopeFactors = dict[str, NDArray[np.float64]]

_ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"
_MAX_HEAD_SIZE = 1 << 16
_NO_ROTATION_FACTOR = 1e30  # a frequency divided by this is effectively 0


def read_rope_config(config: ConfigReader, layer_type: str = "full_attention") -> ConfigReader:
    """Return `rope_parameters` for `layer_type`, merged with the legacy `rope_scaling` and top-level keys."""
    rope_parameters = config.get_section("rope_parameters")
    if "full_attention" in rope_parameters or "sliding_attention" in rope_parameters:
        rope_parameters = rope_parameters.get_section(layer_type)
    if layer_type == "sliding_attention":
        return ConfigReader({"rope_theta": config.get("rope_local_base_freq"), **rope_parameters.values}, config.origin)
    outer = {
        "rope_theta": config.get("rotary_emb_base|rope_theta"),
        "partial_rotary_factor": config.get("rotary_emb_fraction|partial_rotary_factor"),
    }
    rope_scaling = config.get_section("rope_scaling")
    rope_type = rope_scaling.get("rope_type|type") or rope_parameters.get("rope_type|type", "default")
    original_length = (
        config.get(_ORIGINAL_LENGTH_KEY)
        or rope_scaling.get(_ORIGINAL_LENGTH_KEY)
        or rope_parameters.get(_ORIGINAL_LENGTH_KEY, config.get("max_position_embeddings"))
    )
    resolved = {"rope_type": rope_type, _ORIGINAL_LENGTH_KEY: original_length}
    return ConfigReader({**outer, **rope_parameters.values, **rope_scaling.values, **resolved}, config.origin)


def convert_rope_config(config: ConfigReader, head_size: int, context_length: int) -> tuple[GgufKeys, RopeFactors]:
    rope = read_rope_config(config)
    rope_type = rope.get_string("rope_type").lower()
    base = rope.get_positive_float("rope_theta", 1e4)
    rotary_fraction = rope.get_positive_float("partial_rotary_factor", 1.0)
    if head_size > _MAX_HEAD_SIZE or rotary_fraction > 1:
        raise config.make_invalid_value_error(
            "head_dim", f"at most {_MAX_HEAD_SIZE}, with a partial_rotary_factor of at most 1"
        )
    rotary_dim = head_size if rope_type == "proportional" else int(head_size * rotary_fraction)
    entries: GgufKeys = {keys.ROPE_FREQ_BASE: base, keys.ROPE_DIMENSION_COUNT: rotary_dim}
    if "mrope_section" in rope:
        entries[keys.ROPE_DIMENSION_SECTIONS] = [*map(int, rope.get_float_list("mrope_section", 3)), 0]
    # Phi-3's first releases used other names for LongRoPE.
    if rope_type == "su" or (rope_type == "yarn" and "long_factor" in rope):
        rope_type = "longrope"

    match rope_type:
        case "default" | "mrope" | "dynamic":  # dynamic scaling applies only beyond the trained length, puna's limit
            return entries, {}
        case "linear":
            return entries | {
                keys.ROPE_SCALING_TYPE: rope_type,
                keys.ROPE_SCALING_FACTOR: rope.get_positive_float("factor"),
            }, {}
        case "yarn":
            return entries | _read_yarn_keys(rope, context_length), {}
        case "llama3":
            return entries, {ROPE_FACTORS: _compute_llama3_factors(rope, compute_rope_frequencies(base, rotary_dim))}
        case "longrope":
            factors = {ROPE_SHORT_FACTORS: "short_factor", ROPE_LONG_FACTORS: "long_factor"}
            factor_arrays = {name: np.array(rope.get_float_list(key, rotary_dim // 2)) for name, key in factors.items()}
            return entries | _read_longrope_keys(rope, context_length), factor_arrays
        case "proportional":
            is_rotated = np.arange(rotary_dim // 2) < rotary_fraction * head_size // 2
            divisors = np.where(is_rotated, rope.get_positive_float("factor", 1.0), _NO_ROTATION_FACTOR)
            return entries, {ROPE_FACTORS: divisors}
    raise make_rope_scaling_error(config.origin, rope_type)


def convert_latent_rope_config(config: ConfigReader, context_length: int) -> tuple[GgufKeys, RopeFactors]:
    """Convert the RoPE of latent attention, in which YaRN's `mscale_all_dim` also scales the scores."""
    entries, factors = convert_rope_config(config, config.get_int("qk_rope_head_dim"), context_length)
    mscale_all_dim = read_rope_config(config).get_float("mscale_all_dim", 0.0)
    if mscale_all_dim and entries.get(keys.ROPE_SCALING_TYPE) == "yarn":
        entries.setdefault(keys.YARN_ATTN_FACTOR, compute_yarn_mscale(entries[keys.ROPE_SCALING_FACTOR]))
        entries[keys.YARN_LOG_MULTIPLIER] = mscale_all_dim / 10
    return entries, factors


def read_sliding_rope_base(config: ConfigReader, default: float) -> float:
    rope = read_rope_config(config, "sliding_attention")
    if rope.get("rope_type|type", "default") != "default" or rope.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError(
            f"{config.origin}: RoPE scaling in sliding-window layers is not supported. Remove the setting."
        )
    return rope.get_positive_float("rope_theta", default)


def _read_yarn_keys(rope: ConfigReader, context_length: int) -> GgufKeys:
    original_length = rope.get_int(_ORIGINAL_LENGTH_KEY)
    factor = rope.get_positive_float("factor", context_length / original_length)
    entries: GgufKeys = {
        keys.ROPE_SCALING_TYPE: "yarn",
        keys.ROPE_SCALING_FACTOR: factor,
        ORIGINAL_CONTEXT_KEY: original_length,
        keys.YARN_BETA_FAST: rope.get_float("beta_fast", 0.0) or 32.0,
        keys.YARN_BETA_SLOW: rope.get_float("beta_slow", 0.0) or 1.0,
        keys.YARN_TRUNCATE: bool(rope.get("truncate", True)),
    }
    if "attention_factor" in rope:
        entries[keys.YARN_ATTN_FACTOR] = rope.get_positive_float("attention_factor")
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        mscale = rope.get_positive_float("mscale")
        mscale_all_dim = rope.get_positive_float("mscale_all_dim")
        attention_factor = compute_yarn_mscale(factor, mscale) / compute_yarn_mscale(factor, mscale_all_dim)
        entries[keys.YARN_ATTN_FACTOR] = attention_factor
        entries[keys.YARN_LOG_MULTIPLIER] = mscale_all_dim
        # Ollama reads these two instead.
        entries["rope.scaling.mscale"] = mscale
        entries["rope.scaling.mscale_all_dim"] = mscale_all_dim
    if "llama_4_scaling_beta" in rope:
        entries[keys.ATTENTION_TEMPERATURE_SCALE] = entries[keys.ROPE_SCALING_BETA] = rope.get_float(
            "llama_4_scaling_beta"
        )
    return entries


def _compute_llama3_factors(rope: ConfigReader, frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return frequency divisors: `factor` for low frequencies, 1 for high ones, and an interpolation in between."""
    low = rope.get_positive_float("low_freq_factor", 1.0)
    high = rope.get_positive_float("high_freq_factor", 4.0)
    rotation_counts = rope.get_int(_ORIGINAL_LENGTH_KEY) * frequencies / (2 * math.pi)
    smoothing = np.clip((rotation_counts - low) / (high - low), 0, 1) if high > low else (rotation_counts >= low) * 1.0
    return np.asarray(1 / (smoothing + (1 - smoothing) / rope.get_positive_float("factor", 8.0)), np.float64)


def _read_longrope_keys(rope: ConfigReader, context_length: int) -> GgufKeys:
    original_length = rope.get_int(_ORIGINAL_LENGTH_KEY, minimum=2)
    factor = max(rope.get_positive_float("factor", context_length / original_length), 1.0)
    attention_factor = rope.get_positive_float(
        "attention_factor", math.sqrt(1 + math.log(factor) / math.log(original_length))
    )
    return {
        keys.ROPE_SCALING_TYPE: "longrope",
        ORIGINAL_CONTEXT_KEY: original_length,
        keys.ROPE_SCALING_ATTN_FACTOR: attention_factor,
    }
