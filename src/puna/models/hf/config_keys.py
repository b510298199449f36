"""Readers that convert the type-specific keys of a Hugging Face config to GGUF keys."""

from typing import Any

from puna.formats.gguf import keys
from puna.models.family import GatingFunction
from puna.models.hf.model_type import HEAD_COUNT_KEY, HIDDEN_SIZE_KEY, LAYER_COUNT_KEY
from puna.models.hf.rope import GgufKeys
from puna.models.hparams import ConfigReader
from puna.models.task import PoolingType


def read_window_keys(config: ConfigReader, period: int = 0, first_layer: int = 0) -> GgufKeys:
    """Return the sliding window's size, and a flag for each layer that has it."""
    window = config.get_int("sliding_window", 0, minimum=0)
    if not window:
        return {}
    layer_count = config.get_int(LAYER_COUNT_KEY)
    period = config.get_int("sliding_window_pattern", period, minimum=0)
    pattern = [layer >= first_layer and (period == 0 or (layer + 1) % period != 0) for layer in range(layer_count)]
    pattern = read_layer_flags(config, "sliding_attention") or pattern
    return {keys.SLIDING_WINDOW: window, keys.SLIDING_WINDOW_PATTERN: pattern}


def read_layer_flags(config: ConfigReader, layer_type: str, *other_types: str) -> list[bool]:
    """Return whether each layer is of `layer_type`, or an empty list if the config has no `layer_types`."""
    layer_types = config.get_string_list("layer_types")
    valid_types = (layer_type, *other_types, "full_attention")
    if layer_types and (len(layer_types) != config.get_int(LAYER_COUNT_KEY) or set(layer_types) - set(valid_types)):
        raise config.make_invalid_value_error("layer_types", f"{' or '.join(valid_types)}, for each layer")
    return [name == layer_type for name in layer_types]


def read_float_keys(config: ConfigReader, **gguf_names: str) -> GgufKeys:
    """Each keyword is an optional config key, and its value the GGUF key."""
    return {gguf_name: config.get_float(name) for name, gguf_name in gguf_names.items() if name in config}


def read_moe_keys(config: ConfigReader) -> GgufKeys:
    entries: GgufKeys = {
        keys.EXPERT_COUNT: config.get_int("num_local_experts|num_experts"),
        keys.EXPERT_USED_COUNT: config.get_int("num_experts_per_tok|top_k_experts"),
        keys.EXPERT_FEED_FORWARD_LENGTH: config.get_int(
            "moe_intermediate_size|expert_intermediate_size|intermediate_size"
        ),
    }
    if "shared_expert_intermediate_size" in config:
        entries[keys.EXPERT_SHARED_FEED_FORWARD_LENGTH] = config.get_int("shared_expert_intermediate_size")
    return entries


def read_mixtral_keys(config: ConfigReader) -> GgufKeys:
    return read_window_keys(config) | read_moe_keys(config)


def read_qwen_keys(config: ConfigReader) -> GgufKeys:
    if not config.get("use_sliding_window"):
        return {}
    return read_window_keys(config, first_layer=config.get_int("max_window_layers", 28, minimum=0))


def read_qwen_moe_keys(config: ConfigReader) -> GgufKeys:
    windows = read_window_keys(config) if config.get("use_sliding_window") else {}
    return windows | read_moe_keys(config) | {keys.EXPERT_WEIGHTS_NORM: bool(config.get("norm_topk_prob"))}


def read_qwen2_moe_keys(config: ConfigReader) -> GgufKeys:
    entries = read_qwen_moe_keys(config)
    if keys.SLIDING_WINDOW in entries and "layer_types" not in config:
        end = config.get_int("max_window_layers", 28, minimum=0)
        entries[keys.SLIDING_WINDOW_PATTERN] = [i % 2 == 0 and i < end for i in range(config.get_int(LAYER_COUNT_KEY))]
    return entries


def read_qwen35_keys(config: ConfigReader, *other_layer_types: str) -> GgufKeys:
    head_count = config.get_int("linear_num_value_heads", 32)
    entries: GgufKeys = {
        keys.SSM_CONV_KERNEL: config.get_int("linear_conv_kernel_dim", 4),
        keys.SSM_STATE_SIZE: config.get_int("linear_key_head_dim", 128),
        keys.SSM_GROUP_COUNT: config.get_int("linear_num_key_heads", 16),
        keys.SSM_TIME_STEP_RANK: head_count,
        keys.SSM_INNER_SIZE: head_count * config.get_int("linear_value_head_dim", 128),
        "full_attention_interval": config.get_int("full_attention_interval", 4),
        keys.ROPE_DIMENSION_SECTIONS: [11, 11, 10, 0],
    }
    if recurrent := read_layer_flags(config, "linear_attention", *other_layer_types):
        entries[keys.RECURRENT_LAYERS] = recurrent
    return entries | (read_moe_keys(config) if "num_experts" in config else {})


def read_qwen3_next_keys(config: ConfigReader) -> GgufKeys:
    entries = read_qwen35_keys(config) | {keys.EXPERT_WEIGHTS_NORM: bool(config.get("norm_topk_prob", True))}
    del entries[keys.ROPE_DIMENSION_SECTIONS]
    return entries


def read_sigmoid_moe_keys(config: ConfigReader, dense_layer_count: int) -> GgufKeys:
    """The first `dense_layer_count` layers have no experts."""
    return read_moe_keys(config) | {
        keys.EXPERT_GATING_FUNCTION: int(GatingFunction.SIGMOID),
        keys.EXPERT_SHARED_COUNT: config.get_int("n_shared_experts", 1, minimum=0),
        keys.EXPERT_WEIGHTS_NORM: bool(config.get("norm_topk_prob", True)),
        keys.EXPERT_WEIGHTS_SCALE: config.get_positive_float("routed_scaling_factor", 1.0),
        keys.LEADING_DENSE_BLOCK_COUNT: dense_layer_count,
    }


def count_leading_dense_layers(config: ConfigReader) -> int:
    layer_types = config.get_string_list("mlp_layer_types") or ["dense"]
    return [*layer_types, "sparse"].index("sparse")


def read_flint_keys(config: ConfigReader) -> GgufKeys:
    layer_count = config.get_int(LAYER_COUNT_KEY)
    default_flags = [2 <= layer < layer_count - 1 and layer % 4 != 1 for layer in range(layer_count)]
    sliding_flags = read_layer_flags(config, "sliding_attention") or default_flags
    dense_layers = config.get("mlp_only_layers", [0, 1])
    return read_sigmoid_moe_keys(config, len(dense_layers) if isinstance(dense_layers, list) else 0) | {
        keys.SLIDING_WINDOW: config.get_int("sliding_window"),
        keys.SLIDING_WINDOW_PATTERN: sliding_flags,
        keys.ROPE_PATTERN: sliding_flags,
    }


def read_laguna_keys(config: ConfigReader) -> GgufKeys:
    layers = range(config.get_int(LAYER_COUNT_KEY))
    head_count_key = f"num_attention_heads_per_layer|{HEAD_COUNT_KEY}"
    entries = read_sigmoid_moe_keys(config, count_leading_dense_layers(config))
    entries[keys.HEAD_COUNT] = [config.get_int(head_count_key, layer=layer) for layer in layers]
    entries[keys.ROPE_DIMENSION_COUNT_SWA] = config.get_int("head_dim")
    return entries | (read_window_keys(config) if any(read_layer_flags(config, "sliding_attention")) else {})


def read_latent_attention_keys(config: ConfigReader) -> GgufKeys:
    latent_size = config.get_int("kv_lora_rank")
    rope_size = config.get_int("qk_rope_head_dim")
    entries = {
        keys.HEAD_COUNT_KV: 1,
        keys.KV_LORA_RANK: latent_size,
        keys.KEY_LENGTH: latent_size + rope_size,
        keys.VALUE_LENGTH: latent_size,
        keys.KEY_LENGTH_MLA: config.get_int("qk_nope_head_dim") + rope_size,
        keys.VALUE_LENGTH_MLA: config.get_int("v_head_dim"),
    }
    return entries | ({keys.Q_LORA_RANK: config.get_int("q_lora_rank")} if "q_lora_rank" in config else {})


def read_expert_group_keys(config: ConfigReader) -> GgufKeys:
    group_count = config.get_int("n_group", 1)
    return {keys.EXPERT_GROUP_COUNT: group_count, keys.EXPERT_GROUP_USED_COUNT: config.get_int("topk_group", 1)}


def read_deepseek_v2_keys(config: ConfigReader) -> GgufKeys:
    entries = read_sigmoid_moe_keys(config, config.get_int("first_k_dense_replace", 0, minimum=0))
    entries |= {keys.EXPERT_GATING_FUNCTION: int(GatingFunction.SOFTMAX), keys.EXPERT_WEIGHTS_NORM: False}
    has_groups = config.get("topk_method") == "group_limited_greedy"
    return entries | read_latent_attention_keys(config) | (read_expert_group_keys(config) if has_groups else {})


def read_deepseek_v3_keys(config: ConfigReader) -> GgufKeys:
    dense_layer_count = config.get_int("first_k_dense_replace", count_leading_dense_layers(config), minimum=0)
    entries = read_sigmoid_moe_keys(config, dense_layer_count)
    return entries | read_latent_attention_keys(config) | read_expert_group_keys(config)


def read_muse_glimmer_keys(config: ConfigReader) -> GgufKeys:
    layer_count = config.get_int(LAYER_COUNT_KEY)
    default_flags = [(layer_count - 1 - layer) % 4 != 0 for layer in range(layer_count)]
    rope_bases = config.get_float_list("layer_rope_theta", layer_count) if "layer_rope_theta" in config else None
    return {
        keys.SLIDING_WINDOW: config.get_int("sliding_window"),
        keys.SLIDING_WINDOW_PATTERN: read_layer_flags(config, "sliding_attention") or default_flags,
        keys.ROPE_PATTERN: list(map(bool, rope_bases or default_flags)),
        "logit_scale": config.get_positive_float("output_multiplier"),
        "final_logit_softcapping": config.get_positive_float("final_logit_softcapping"),
    }


def read_smollm3_keys(config: ConfigReader) -> GgufKeys:
    layer_count = config.get_int(LAYER_COUNT_KEY)
    if "no_rope_layers" in config:  # despite its name, 1 means that the layer has RoPE
        return {keys.ROPE_PATTERN: list(map(bool, config.get_float_list("no_rope_layers", layer_count)))}
    period = config.get_int("no_rope_layer_interval", 4)
    return {keys.ROPE_PATTERN: [(layer + 1) % period != 0 for layer in range(layer_count)]}


def read_starcoder2_keys(config: ConfigReader) -> GgufKeys:
    return {keys.SLIDING_WINDOW: config.get_int("sliding_window", 0, minimum=0)}


def derive_exaone4_values(config: ConfigReader) -> dict[str, Any]:
    """The published configs spell the window pattern as a string, such as "LLLG" for three local layers in four."""
    pattern = config.get("sliding_window_pattern")
    return {"sliding_window_pattern": len(pattern)} if isinstance(pattern, str) else {}


def derive_multi_query_values(config: ConfigReader) -> dict[str, Any]:
    if config.get("new_decoder_architecture"):
        return {"num_key_value_heads": config.get("num_kv_heads")}
    return {"num_key_value_heads": 1 if config.get("multi_query", True) else None}


def read_gemma2_keys(config: ConfigReader, period: int = 2) -> GgufKeys:
    softcaps = {name: config.get_float(name, 0.0) for name in ("attn_logit_softcapping", "final_logit_softcapping")}
    return (
        read_window_keys(config, period)
        | softcaps
        | {keys.ATTENTION_SCALE: config.get_positive_float("query_pre_attn_scalar", 256) ** -0.5}
    )


def read_gemma3_keys(config: ConfigReader) -> GgufKeys:
    return read_gemma2_keys(config, period=6) | {"attn_logit_softcapping": 0.0}  # the model ignores this setting


def read_gemma4_keys(config: ConfigReader) -> GgufKeys:
    entries = read_window_keys(config, period=6)
    entries |= read_float_keys(config, final_logit_softcapping="final_logit_softcapping")
    if not entries.get(keys.SLIDING_WINDOW):
        raise config.make_invalid_value_error("sliding_window", "positive")
    sliding_flags = entries[keys.SLIDING_WINDOW_PATTERN]
    sliding_flags[-1] = False  # the last layer has full attention, even if `layer_types` says otherwise

    # Full-attention layers have their own head shape: in `per_layer_config`, or in the legacy `global_*` keys.
    per_layer_config = config.get_section("per_layer_config")
    full_attention_config = next(
        (per_layer_config.get_section(layer) for layer in per_layer_config.values), per_layer_config
    )
    head_size = config.get_int("head_dim")
    kv_heads = config.get_int("num_key_value_heads")
    full_head_size = full_attention_config.get_int("head_dim", head_size)
    full_kv_heads = full_attention_config.get_int("num_key_value_heads", kv_heads)
    if "per_layer_config" not in config:
        full_head_size = config.get_int("global_head_dim", 512)
        if config.get("attention_k_eq_v"):
            full_kv_heads = config.get_int("num_global_key_value_heads", kv_heads)

    shared_layer_count = config.get_int("num_kv_shared_layers", 0, minimum=0)
    intermediate_size = config.get_int("intermediate_size")
    first_wide_layer = len(sliding_flags) - (shared_layer_count if config.get("use_double_wide_mlp") else 0)
    entries |= {
        keys.KEY_LENGTH: full_head_size,
        keys.VALUE_LENGTH: full_head_size,
        keys.KEY_LENGTH_SWA: head_size,
        "attention.value_length_swa": head_size,
        keys.ROPE_DIMENSION_COUNT_SWA: head_size,
        keys.HEAD_COUNT_KV: [kv_heads if is_sliding else full_kv_heads for is_sliding in sliding_flags],
        keys.SHARED_KV_LAYERS: shared_layer_count,
        keys.FEED_FORWARD_LENGTH: [
            intermediate_size * (2 if layer >= first_wide_layer else 1) for layer in range(len(sliding_flags))
        ],
        keys.PER_LAYER_INPUT_LENGTH: config.get_int("hidden_size_per_layer_input", 0, minimum=0),
    }
    return entries | (read_moe_keys(config) if config.get("enable_moe_block") else {})


def read_gemma_embedding2_keys(config: ConfigReader) -> GgufKeys:
    entries = read_gemma4_keys(config) | {keys.EMBEDDING_LENGTH_OUT: config.get_int("embedding_dim", 768)}
    entries[keys.SLIDING_WINDOW] *= 2  # the config has the window's size in one direction
    return entries


def read_gpt_oss_keys(config: ConfigReader) -> GgufKeys:
    return (
        read_window_keys(config, period=2)
        | read_moe_keys(config)
        | read_float_keys(config, swiglu_limit="expert_limit")
    )


def read_granite_keys(config: ConfigReader) -> GgufKeys:
    names = {
        "attention_multiplier": keys.ATTENTION_SCALE,
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    }
    return {key: config.get_positive_float(name, 1.0) for name, key in names.items()}


def read_granite_moe_keys(config: ConfigReader) -> GgufKeys:
    return read_granite_keys(config) | read_moe_keys(config)


def read_cohere_keys(config: ConfigReader) -> GgufKeys:
    entries = read_window_keys(config, period=4) | {"logit_scale": config.get_positive_float("logit_scale", 0.0625)}
    return entries | ({keys.CONTEXT_LENGTH: config.get_int("model_max_length")} if "model_max_length" in config else {})


def read_gpt2_keys(config: ConfigReader) -> GgufKeys:
    return {} if config.get("scale_attn_weights", True) else {keys.ATTENTION_SCALE: 1.0}


def read_jais_keys(config: ConfigReader) -> GgufKeys:
    scales_by_head_size = config.get("mup_scale_qk_dot_by_d|scale_qk_dot_by_d")
    sqrt_scale = {keys.ATTENTION_SCALE: (config.get_int(HIDDEN_SIZE_KEY) // config.get_int(HEAD_COUNT_KEY)) ** -0.5}
    return ({} if scales_by_head_size else sqrt_scale) | read_gpt2_keys(config) | {keys.MAX_ALIBI_BIAS: 8.0}


def read_nomic_bert_keys(config: ConfigReader) -> GgufKeys:
    # Beyond the trained length, the reference code scales RoPE dynamically for each batch, which puna does not do.
    return {keys.CONTEXT_LENGTH: config.get_int("max_trained_positions|max_position_embeddings", 2048)}


def read_modern_bert_keys(config: ConfigReader) -> GgufKeys:
    period = config.get_int("global_attn_every_n_layers", 3)
    flags = read_layer_flags(config, "sliding_attention")
    is_periodic = all(flag == (layer % period != 0) for layer, flag in enumerate(flags))
    pattern = period if is_periodic else flags  # older versions of llama.cpp read only a period
    return {keys.SLIDING_WINDOW: config.get_int("local_attention", 128), keys.SLIDING_WINDOW_PATTERN: pattern}


def read_modern_bert_classifier_keys(config: ConfigReader) -> GgufKeys:
    pooling = PoolingType.MEAN if config.get("classifier_pooling") == "mean" else PoolingType.FIRST
    activation = config.get_string("classifier_activation", "gelu")
    return {keys.CLASSIFIER_POOLING_TYPE: int(pooling), keys.CLASSIFIER_ACTIVATION: activation}
