"""Position encodings: RoPE frequencies under linear, YaRN, Llama 3 and LongRoPE scaling, and attention biases."""

import math

import numpy as np
from numpy.typing import NDArray

from puna.errors import ModelFileError, UnsupportedError
from puna.formats.gguf import keys
from puna.graph.ops import RelativeBias, Rope
from puna.models.builder import GraphBuilder
from puna.models.family import PositionEncoding, TokenMixer

ROPE_LONG_FACTORS = "rope_factors_long.weight"
ROPE_SHORT_FACTORS = "rope_factors_short.weight"
ROPE_FACTORS = "rope_freqs.weight"
ORIGINAL_CONTEXT_KEY = "rope.scaling.original_context_length"

_RELATIVE_BUCKET_COUNT = 32
_MAX_RELATIVE_DISTANCE = 128


def compute_rope_frequencies(base: float, rotary_dim: int) -> NDArray[np.float64]:
    return base ** -(np.arange(0, rotary_dim, 2, dtype=np.float64) / rotary_dim)


def compute_yarn_mscale(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))


def build_rope(builder: GraphBuilder, layer: int, head_size: int, is_sliding: bool) -> Rope | None:
    """Return a layer's RoPE, or None if it has none. `is_sliding` says whether the layer has a sliding window."""
    hparams = builder.hparams
    attention = builder.family.attention
    if not _has_rope(builder, layer, is_sliding):
        return None
    is_reordered = attention.neox_with_mrope and keys.ROPE_DIMENSION_SECTIONS in hparams
    interleaved = attention.positions is PositionEncoding.ROPE_INTERLEAVED and not is_reordered
    has_local_rope = is_sliding and attention.sliding_rope_base is not None
    key = keys.ROPE_DIMENSION_COUNT_SWA if has_local_rope else keys.ROPE_DIMENSION_COUNT
    rotary_dim = hparams.get_int(key, head_size)
    if rotary_dim > head_size or rotary_dim % 2:
        raise hparams.make_invalid_value_error(key, f"even, and at most the head size, {head_size}")
    if has_local_rope:
        base = hparams.get_positive_float(keys.ROPE_FREQ_BASE_SWA, attention.sliding_rope_base)
        return Rope(tuple(compute_rope_frequencies(base, rotary_dim).tolist()), interleaved)

    frequencies, attention_factor = _compute_scaled_frequencies(builder, rotary_dim)
    attention_factor *= hparams.get_positive_float(keys.ROPE_SCALING_ATTN_FACTOR, 1.0)
    if ROPE_LONG_FACTORS in builder.tensors or hparams.get(keys.ROPE_SCALING_TYPE) == "longrope":
        short = _apply_frequency_factors(builder, frequencies, ROPE_SHORT_FACTORS)
        long = _apply_frequency_factors(builder, frequencies, ROPE_LONG_FACTORS)
        return Rope(short, interleaved, attention_factor, long)
    if ROPE_FACTORS in builder.tensors or attention.requires_rope_factors:
        return Rope(_apply_frequency_factors(builder, frequencies, ROPE_FACTORS), interleaved, attention_factor)
    return Rope(tuple(frequencies.tolist()), interleaved, attention_factor)


def require_rope(builder: GraphBuilder, layer: int, head_size: int) -> Rope:
    """Return the RoPE of a full-attention layer whose ops need one."""
    if rope := build_rope(builder, layer, head_size, is_sliding=False):
        return rope
    raise builder.hparams.make_invalid_value_error(keys.ROPE_PATTERN, "true for every layer")


def get_mscale_all_dim(builder: GraphBuilder) -> float:
    """Return YaRN's `mscale_all_dim`, or 0. A GGUF with latent attention stores a tenth of it."""
    multiplier = max(builder.hparams.get_float(keys.YARN_LOG_MULTIPLIER, 0.0), 0.0)
    return 10 * multiplier if builder.family.attention.mixer is TokenMixer.LATENT_ATTENTION else multiplier


def _has_rope(builder: GraphBuilder, layer: int, is_sliding: bool) -> bool:
    hparams = builder.hparams
    attention = builder.family.attention
    if attention.positions not in (PositionEncoding.ROPE_INTERLEAVED, PositionEncoding.ROPE_NEOX):
        return False
    if attention.rope_enabled_key and not hparams.get(attention.rope_enabled_key, True):
        return False
    if attention.rope_in_sliding_layers_only and keys.ROPE_PATTERN not in hparams:
        return is_sliding or (attention.optional_window and not hparams.get(keys.SLIDING_WINDOW))
    return hparams.is_layer_in_pattern(keys.ROPE_PATTERN, attention.rope_pattern, layer)


def _apply_frequency_factors(builder: GraphBuilder, frequencies: NDArray[np.float64], name: str) -> tuple[float, ...]:
    factors = builder.read_values(name, len(frequencies))
    if (factors <= 0).any():
        raise ModelFileError(
            f"{builder.hparams.origin}: tensor {name} has a RoPE factor that is not positive. Fetch the file again."
        )
    return tuple((frequencies / factors).tolist())


def _compute_scaled_frequencies(builder: GraphBuilder, rotary_dim: int) -> tuple[NDArray[np.float64], float]:
    """Return the frequencies and the attention factor."""
    hparams = builder.hparams
    attention = builder.family.attention
    base = hparams.get_float(keys.ROPE_FREQ_BASE, 1e4)
    if base <= 1:
        raise hparams.make_invalid_value_error(keys.ROPE_FREQ_BASE, "greater than 1")
    frequencies = compute_rope_frequencies(base, rotary_dim)
    scaling_type = hparams.get_string(keys.ROPE_SCALING_TYPE, "linear")
    factor_key = f"{keys.ROPE_SCALING_FACTOR}|rope.scale_linear"
    factor = hparams.get_positive_float(factor_key) if hparams.get_float(factor_key, 0.0) else 1.0
    if scaling_type in ("none", "default", "longrope"):
        return frequencies, 1.0
    if scaling_type == "linear":
        return frequencies / factor, 1.0
    if scaling_type != "yarn":
        raise make_rope_scaling_error(hparams.origin, scaling_type)

    original_length = hparams.get_int(f"{ORIGINAL_CONTEXT_KEY}|{keys.CONTEXT_LENGTH}")

    def find_correction_dim(rotation_count: float) -> float:
        return rotary_dim * math.log(original_length / (rotation_count * 2 * math.pi)) / (2 * math.log(base))

    # YaRN keeps the frequencies of pairs below `low`, divides those above `high` by `factor`, and blends in between.
    low = find_correction_dim(hparams.get_positive_float(keys.YARN_BETA_FAST, 32.0))
    high = find_correction_dim(hparams.get_positive_float(keys.YARN_BETA_SLOW, 1.0))
    if hparams.get(keys.YARN_TRUNCATE, attention.yarn_truncate):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, rotary_dim - 1)
    ramp = np.clip((np.arange(len(frequencies)) - low) / ((high - low) or 0.001), 0, 1)
    mscale_all_dim = get_mscale_all_dim(builder)
    # GGUF has no key for `mscale`, which equals `mscale_all_dim` in DeepSeek's models.
    mscale = mscale_all_dim if mscale_all_dim and attention.mixer is TokenMixer.LATENT_ATTENTION else 1.0
    attention_factor = compute_yarn_mscale(factor, mscale) / compute_yarn_mscale(factor, mscale_all_dim)
    attention_factor = hparams.get_positive_float(keys.YARN_ATTN_FACTOR, attention_factor)
    return frequencies * (1 - ramp + ramp / factor), attention_factor


def make_rope_scaling_error(origin: str, scaling_type: str) -> UnsupportedError:
    return UnsupportedError(
        f"{origin}: RoPE scaling of type {scaling_type!r} is not supported. "
        "Choose a model with linear, dynamic, yarn, llama3 or longrope scaling, or with none."
    )


def compute_alibi_slopes(head_count: int, max_bias: float) -> tuple[float, ...]:
    """Return a geometric series over the largest power of two of heads. Further heads interpolate between its terms."""
    power_of_two = 1 << (head_count.bit_length() - 1)
    exponents = [*range(1, power_of_two + 1), *(i + 0.5 for i in range(head_count - power_of_two))]
    return tuple(2.0 ** (-max_bias * exponent / power_of_two) for exponent in exponents)


def require_relative_bias(builder: GraphBuilder, head_count: int) -> RelativeBias:
    """Return T5's bidirectional position bias. All layers share its table."""
    table = builder.require_tensor("attn_rel_b.weight", _RELATIVE_BUCKET_COUNT, head_count)
    distances = range(-_MAX_RELATIVE_DISTANCE, _MAX_RELATIVE_DISTANCE + 1)
    return RelativeBias(table, tuple(map(_compute_relative_bucket, distances)))


def _compute_relative_bucket(distance: int) -> int:
    """Each direction has 16 buckets: one for each distance below 8, and then two for each doubling."""
    magnitude = abs(distance)
    bucket = magnitude if magnitude < 8 else min((magnitude**2).bit_length() + 1, 15)
    return bucket + 16 * (distance > 0)
