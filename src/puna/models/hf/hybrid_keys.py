"""Config readers for Qwen 4, and for the families with Mamba2 or short-convolution layers."""

import math
from typing import Any

from puna.errors import UnsupportedError
from puna.formats.gguf import keys
from puna.models.hf import config_keys
from puna.models.hf.model_type import HEAD_COUNT_KEY, HIDDEN_SIZE_KEY, LAYER_COUNT_KEY
from puna.models.hf.rope import GgufKeys
from puna.models.hparams import ConfigReader

_LEGACY_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}
_NEMOTRON_LAYER_SYMBOLS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}


def read_qwen4_keys(config: ConfigReader) -> GgufKeys:
    entries = config_keys.read_qwen35_keys(config, "indexed_attention")
    layers = range(config.get_int(LAYER_COUNT_KEY))
    period = entries["full_attention_interval"]
    recurrent_flags = entries.get(keys.RECURRENT_LAYERS, [(layer + 1) % period != 0 for layer in layers])
    block_size = config.get_int("indexer_compress_ratio")
    entries |= {
        keys.HYPER_CONNECTION_COUNT: config.get_int("hc_count", 4),
        keys.HYPER_CONNECTION_RANK: config.get_int("hc_lowrank", 320),
        keys.INDEXER_HEAD_COUNT: config.get_int("indexer_n_heads"),
        keys.INDEXER_KEY_LENGTH: config.get_int("indexer_head_dim"),
        keys.INDEXER_TOP_K: config.get_int("indexer_budget"),
        keys.COMPRESS_RATIOS: [0 if is_recurrent else block_size for is_recurrent in recurrent_flags],
    }
    gate_activation = config.get_string("output_gate_type|hidden_act", "silu")
    if gate_activation != "sigmoid":
        entries[keys.SSM_GATE_ACTIVATION] = gate_activation
    if keys.EXPERT_COUNT in entries:
        entries[keys.EXPERT_WEIGHTS_NORM] = bool(config.get("norm_topk_prob", True))
        entries |= _read_ngram_keys(config)
    return entries


def _read_ngram_keys(config: ConfigReader) -> GgufKeys:
    layer_numbers = sorted(set(config.get_int_list("ple_layer_ids")))  # they start at 1
    if not layer_numbers:
        return {}
    entries = {
        keys.PLE_LAYERS: [number - 1 for number in layer_numbers],
        keys.PLE_NGRAM_SIZE: config.get_int("ngram_size", 3),
        keys.PLE_HEADS_PER_NGRAM: config.get_int("heads_per_ngram", 8),
        keys.PLE_CONV_KERNEL: config.get_int("ple_conv_kernel_size", 4),
        keys.PLE_EOS_TOKEN_ID: config.get_int("eos_token_id", layer=0, minimum=0),  # the first, if it is a list
    }
    return entries | ({keys.PLE_IMAGE_TOKEN_ID: config.get_int("image_token_id")} if "image_token_id" in config else {})


def _read_kv_head_counts(config: ConfigReader, recurrent_flags: list[bool]) -> GgufKeys:
    """GGUF marks a layer without attention by a KV head count of 0."""
    if not recurrent_flags:
        raise config.make_invalid_value_error("layer_types", "a list with each layer's type")
    count = config.get_int(f"num_key_value_heads|{HEAD_COUNT_KEY}")
    return {keys.HEAD_COUNT_KV: [0 if is_recurrent else count for is_recurrent in recurrent_flags]}


def _read_layer_types(config: ConfigReader) -> list[str]:
    return [_LEGACY_LAYER_TYPES.get(name, name) for name in config.get_string_list("layers_block_type|layer_types")]


def _read_mamba2_keys(config: ConfigReader, head_count: int, inner_size: int) -> GgufKeys:
    # transformers saves infinity as an object.
    unlimited = ([0, math.inf], [0, {"__float__": "Infinity"}], (0, math.inf))
    limit = config.get("mamba_dt_limit|time_step_limit", unlimited[0])
    if limit not in unlimited:
        raise UnsupportedError(
            f"{config.origin}: a time_step_limit of {limit!r:.80} is not supported. Choose another model."
        )
    return {
        keys.SSM_TIME_STEP_RANK: head_count,
        keys.SSM_INNER_SIZE: inner_size,
        keys.SSM_CONV_KERNEL: config.get_int("mamba_d_conv|conv_kernel", 4),
        keys.SSM_GROUP_COUNT: config.get_int("mamba_n_groups|n_groups"),
        keys.SSM_STATE_SIZE: config.get_int("mamba_d_state|ssm_state_size"),
    }


def derive_granite_hybrid_values(config: ConfigReader) -> dict[str, Any]:
    values: dict[str, Any] = {"layer_types": _read_layer_types(config)}
    if not config.get("num_local_experts"):
        values["intermediate_size"] = config.get_int("shared_intermediate_size")
    return values


def read_granite_hybrid_keys(config: ConfigReader) -> GgufKeys:
    inner_size = config.get_int("mamba_expand", 2) * config.get_int(HIDDEN_SIZE_KEY)
    entries = config_keys.read_granite_keys(config)
    entries |= _read_mamba2_keys(config, config.get_int("mamba_n_heads", 128), inner_size)
    entries |= _read_kv_head_counts(config, config_keys.read_layer_flags(config, "linear_attention"))
    entries["rope.scaling.finetuned"] = config.get("position_embedding_type") == "rope"
    entries[keys.EXPERT_SHARED_FEED_FORWARD_LENGTH] = config.get_int("shared_intermediate_size")
    return entries | (config_keys.read_moe_keys(config) if config.get("num_local_experts") else {})


def derive_nemotron_h_values(config: ConfigReader) -> dict[str, Any]:
    layer_types = _read_layer_types(config)
    if not layer_types:
        pattern = config.get_string("hybrid_override_pattern")
        layer_types = [_NEMOTRON_LAYER_SYMBOLS.get(symbol, symbol) for symbol in pattern]
    expert_count = config.get_int("n_routed_experts") if "moe" in layer_types else None
    return {"layer_types": layer_types, "num_hidden_layers": len(layer_types), "num_experts": expert_count}


def read_nemotron_h_keys(config: ConfigReader) -> GgufKeys:
    head_count = config.get_int("mamba_num_heads", 128)
    entries = _read_mamba2_keys(config, head_count, head_count * config.get_int("mamba_head_dim", 64))
    attention_flags = config_keys.read_layer_flags(config, "full_attention", "linear_attention", "mlp", "moe")
    entries |= _read_kv_head_counts(config, [not flag for flag in attention_flags])
    size_keys = {"mlp": "intermediate_size", "moe": "moe_intermediate_size"}
    entries[keys.FEED_FORWARD_LENGTH] = [
        config.get_int(size_keys[name]) if name in size_keys else 0 for name in config.get_string_list("layer_types")
    ]
    entries["attention.layer_norm_epsilon"] = config.get_positive_float("rms_norm_eps", 1e-5)  # llama.cpp requires it
    if "num_experts" in config:
        entries |= config_keys.read_sigmoid_moe_keys(config, 0) | config_keys.read_expert_group_keys(config)
        if "moe_latent_size" in config:
            entries[keys.MOE_LATENT_SIZE] = config.get_int("moe_latent_size")
    return entries


def derive_lfm2_values(config: ConfigReader) -> dict[str, Any]:
    size = config.get_int("block_ff_dim|intermediate_size")
    if config.get("block_auto_adjust_ff_dim", True):
        size = 2 * size // 3
        if "block_ffn_dim_multiplier" in config:
            multiple = config.get_int("block_multiple_of", 256)
            size = -(-int(size * config.get_positive_float("block_ffn_dim_multiplier")) // multiple) * multiple
    return {"intermediate_size": size}


def read_lfm_keys(config: ConfigReader, *other_layer_types: str) -> GgufKeys:
    conv_flags = config_keys.read_layer_flags(config, "conv", *other_layer_types)
    if not conv_flags and "full_attn_idxs" in config:
        attention_layers = config.get_int_list("full_attn_idxs")
        conv_flags = [layer not in attention_layers for layer in range(config.get_int(LAYER_COUNT_KEY))]
    return _read_kv_head_counts(config, conv_flags) | {keys.SHORT_CONV_KERNEL: config.get_int("conv_L_cache")}


def read_lfm2_moe_keys(config: ConfigReader) -> GgufKeys:
    dense_layer_count = config.get_int("num_dense_layers", 2, minimum=0)
    entries = read_lfm_keys(config) | config_keys.read_sigmoid_moe_keys(config, dense_layer_count)
    return entries | {keys.EXPERT_SHARED_COUNT: 0}


def read_lfm3_keys(config: ConfigReader) -> GgufKeys:
    return read_lfm_keys(config, "sliding_attention") | {
        keys.SLIDING_WINDOW: config.get_int("sliding_window", 0, minimum=0),
        keys.SLIDING_WINDOW_PATTERN: config_keys.read_layer_flags(config, "sliding_attention", "conv"),
    }
