"""Converts a Hugging Face config.json to GGUF hyperparameters."""

import re
from collections.abc import Mapping
from typing import Any

from puna.errors import UnsupportedError
from puna.formats.gguf import keys
from puna.models.families import GEMMA
from puna.models.family import Family, PositionEncoding, TokenMixer
from puna.models.hf.model_type import HEAD_COUNT_KEY, HIDDEN_SIZE_KEY, LAYER_COUNT_KEY, HfModelType
from puna.models.hf.model_types import HF_MODEL_TYPES
from puna.models.hf.rope import (
    GgufKeys,
    RopeFactors,
    convert_latent_rope_config,
    convert_rope_config,
    read_sliding_rope_base,
)
from puna.models.hparams import ConfigReader
from puna.models.layers.activation import ACTIVATION_KEY, parse_activation

MAX_LAYERS = 4096


def resolve_text_config(config: Mapping[str, Any], origin: str) -> tuple[HfModelType, ConfigReader]:
    """Return the type of the config's text model, and that model's config with transformers' defaults filled in."""
    outer = ConfigReader(config, origin)
    outer_type = HF_MODEL_TYPES.get(outer.get_string("model_type", "").lower())
    if outer_type and "text_config" in outer_type.ignored_keys:
        outer = ConfigReader({**config, "text_config": None}, origin)
    inner = outer.get_section("text_config")
    name = inner.get_string("model_type", _detect_model_type(outer)).lower().removesuffix("_text")
    if name not in HF_MODEL_TYPES:
        class_names = outer.get_string_list("architectures")
        raise UnsupportedError(
            f"{origin}: the architecture {name!r}{f' ({class_names[0]})' if class_names else ''} is not supported. "
            "Run a GGUF of it with puna's llamacpp extra, or choose a model of one of these types: "
            f"{', '.join(sorted(HF_MODEL_TYPES))}."
        )
    model_type = HF_MODEL_TYPES[name]
    values = dict(config)
    if "text_config" in outer:
        # The LM head belongs to the outer model, so the outer `tie_word_embeddings` takes precedence.
        values = {
            **inner.values,
            **{key: config[key] for key in ("tie_word_embeddings", "image_token_id") if key in outer},
        }
    aliased = {name: values[key] for key, name in model_type.aliases.items() if key in values}
    values = {**model_type.defaults, **_drop_keys(values, model_type.ignored_keys), **aliased}
    # Such a class keeps its base's `model_type`, and removes the causal mask in its own code.
    if any("Bidirectional" in class_name for class_name in outer.get_string_list("architectures")):
        values["is_causal"] = False
    text_config = ConfigReader({**values, **model_type.derive_values(ConfigReader(values, origin))}, origin)
    if text_config.get("use_bidirectional_attention") is True:
        model_type = model_type.with_defaults(model_type.bidirectional_family)
    if text_config.get("num_experts"):
        model_type = model_type.with_defaults(model_type.moe_family)
    for key, expected in model_type.required_values.items():
        if text_config.get(key, expected) != expected:
            raise UnsupportedError(
                f"{origin}: a {name} model with {key} set to {text_config.get(key)!r:.80} is not supported. "
                "Choose another model."
            )
    if text_config.get_int(LAYER_COUNT_KEY) > MAX_LAYERS:
        raise text_config.make_invalid_value_error(LAYER_COUNT_KEY, f"at most {MAX_LAYERS}")
    return model_type, text_config


def _drop_keys(values: Mapping[str, Any], ignored_keys: frozenset[str], depth: int = 2) -> dict[str, Any]:
    """Remove `ignored_keys` from a config, and from its RoPE settings down to `depth` levels of nesting."""
    if values.get("rope_type") == "proportional":  # it reads partial_rotary_factor for every model type
        return dict(values)
    kept = {key: value for key, value in values.items() if key not in ignored_keys}
    for key in ("rope_parameters", "rope_scaling", "full_attention", "sliding_attention"):
        if depth and isinstance(kept.get(key), Mapping):
            kept[key] = _drop_keys(kept[key], ignored_keys, depth - 1)
    return kept


def _detect_model_type(config: ConfigReader) -> str:
    class_names = [] if "model_type" in config else config.get_string_list("architectures")
    if not class_names:
        return config.get_string("model_type")
    stem = re.sub(r"(For[A-Z].*|LMHeadModel|Model)$", "", class_names[0]).lower()
    return next((name for name in HF_MODEL_TYPES if re.sub("[-_]", "", name) == stem), stem)


def convert_config(model_type: HfModelType, config: ConfigReader) -> tuple[GgufKeys, RopeFactors]:
    """Return the GGUF keys, without the architecture prefix, and the RoPE factors that GGUF stores as tensors."""
    family = model_type.family
    hidden_size = config.get_int(HIDDEN_SIZE_KEY)
    head_count = config.get_int(HEAD_COUNT_KEY)
    head_size = config.get_int("head_dim", hidden_size // head_count)
    epsilon_key = "attention.layer_norm_epsilon" if family.use_layer_norm else keys.RMS_EPSILON
    epsilon_names = "layer_norm_epsilon|layer_norm_eps" if family.use_layer_norm else "rms_norm_eps"
    entries: GgufKeys = {
        keys.BLOCK_COUNT: config.get_int(LAYER_COUNT_KEY),
        keys.CONTEXT_LENGTH: config.get_int("max_position_embeddings|n_positions|seq_length"),
        keys.EMBEDDING_LENGTH: hidden_size,
        keys.FEED_FORWARD_LENGTH: config.get_int("n_inner|intermediate_size", 4 * hidden_size),
        keys.HEAD_COUNT: head_count,
        keys.HEAD_COUNT_KV: config.get_int("num_key_value_heads", head_count),
        keys.KEY_LENGTH: head_size,
        keys.VALUE_LENGTH: head_size,
        epsilon_key: config.get_positive_float(epsilon_names, 1e-5),
    }
    if not family.attention.causal or not config.get("is_causal", True):
        entries[keys.ATTENTION_CAUSAL] = False
    entries |= _read_activation_keys(family, config) | model_type.read_extra_keys(config)
    if family.attention.causal and keys.ATTENTION_CAUSAL in entries and keys.SLIDING_WINDOW in entries:
        entries[keys.SLIDING_WINDOW] *= 2  # the config has the window's size in one direction
    entries[keys.CONTEXT_LENGTH] -= get_position_offset(model_type, config)
    if family.attention.positions not in (PositionEncoding.ROPE_INTERLEAVED, PositionEncoding.ROPE_NEOX):
        return entries, {}
    if family.attention.mixer is TokenMixer.LATENT_ATTENTION:
        rope, factors = convert_latent_rope_config(config, entries[keys.CONTEXT_LENGTH])
    else:
        rope, factors = convert_rope_config(config, entries[keys.KEY_LENGTH], entries[keys.CONTEXT_LENGTH])
    if family.attention.sliding_rope_base:
        rope[keys.ROPE_FREQ_BASE_SWA] = read_sliding_rope_base(config, family.attention.sliding_rope_base)
    return entries | rope, factors


def get_position_offset(model_type: HfModelType, config: ConfigReader) -> int:
    """Return the row of the position embedding that the first token uses."""
    return config.get_int("pad_token_id", 1, minimum=0) + 1 if model_type.positions_follow_padding else 0


def _read_activation_keys(family: Family, config: ConfigReader) -> GgufKeys:
    key = "hidden_activation|activation_function|hidden_act"
    # Gemma 1 configs say "gelu", but the model uses the tanh approximation.
    if key not in config or (family is GEMMA and config.get_string(key) == "gelu"):
        return {}
    is_default = parse_activation(config.get_string(key), config.origin) is family.feed_forward.activation
    return {} if is_default else {ACTIVATION_KEY: config.get_string(key)}
