"""Each Hugging Face `model_type`: its family, its config defaults, and the reader of its type-specific keys."""

from dataclasses import replace
from functools import partial
from typing import Any

from puna.formats.gguf import keys
from puna.models import families
from puna.models.hf import config_keys, hybrid_keys, tensor_fixups
from puna.models.hf.model_type import EXPERT_COUNT_KEYS, GPT2_KEYS, LLAMA_KEYS, HfModelType


def _make_defaults(
    hidden_size: int, intermediate_size: int, layer_count: int, head_count: int, **overrides: Any
) -> dict[str, Any]:
    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size, "num_hidden_layers": layer_count}
    return sizes | {"num_attention_heads": head_count, "rms_norm_eps": 1e-6} | overrides


_LLAMA = HfModelType(families.LLAMA, _make_defaults(4096, 11008, 32, 32, max_position_embeddings=2048))
_MISTRAL = replace(_LLAMA, read_extra_keys=config_keys.read_window_keys).with_defaults(
    intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
)
_QWEN2 = HfModelType(
    families.QWEN2,
    _make_defaults(4096, 22016, 32, 32, max_position_embeddings=32768, sliding_window=4096),
    config_keys.read_qwen_keys,
)
_QWEN2 = _QWEN2.with_keys("layer_types")
_QWEN2_VL = _QWEN2.with_defaults(families.QWEN2_VL, rope_theta=1e6).with_keys("text_config")
_QWEN3 = _QWEN2.with_defaults(families.QWEN3, head_dim=128)
_QWEN3_MOE = replace(_QWEN2, read_extra_keys=config_keys.read_qwen_moe_keys).with_defaults(
    families.QWEN3_MOE, num_key_value_heads=4
)
_QWEN3_MOE = _QWEN3_MOE.with_keys(*EXPERT_COUNT_KEYS, "moe_intermediate_size").without_keys("layer_types")
_QWEN2_MOE_KEYS = ("num_experts", "moe_intermediate_size", "shared_expert_intermediate_size", "layer_types")
_QWEN35 = replace(_QWEN2, read_extra_keys=config_keys.read_qwen35_keys).with_defaults(
    families.QWEN35, head_dim=256, partial_rotary_factor=0.25
)
_QWEN35 = _QWEN35.with_keys("text_config", "partial_rotary_factor")
_GEMMA = HfModelType(
    families.GEMMA,
    _make_defaults(2304, 9216, 26, 8, head_dim=256, max_position_embeddings=8192, tie_word_embeddings=True),
    required_values={"use_bidirectional_attention": False},
).with_keys("use_bidirectional_attention")
_GEMMA2 = (
    replace(_GEMMA, read_extra_keys=config_keys.read_gemma2_keys)
    .with_keys("hidden_activation", "layer_types")
    .without_keys("hidden_act")
)
_GEMMA3 = replace(
    _GEMMA2,
    read_extra_keys=config_keys.read_gemma3_keys,
    required_values={},
    bidirectional_family=families.GEMMA_EMBEDDING,
).with_defaults(
    families.GEMMA3, num_key_value_heads=4, sliding_window=4096, max_position_embeddings=131072, rope_theta=1e6
)
_GEMMA3 = _GEMMA3.with_keys("text_config", "sliding_window_pattern")
_GEMMA4 = replace(
    _GEMMA3, read_extra_keys=config_keys.read_gemma4_keys, required_values={"use_bidirectional_attention": "vision"}
).with_defaults(
    families.GEMMA4,
    sliding_window=512,
    hidden_size_per_layer_input=256,
    rope_parameters={"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
)
_GEMMA4 = _GEMMA4.with_keys(
    "partial_rotary_factor", "num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size"
).without_keys("sliding_window_pattern", "num_experts_per_tok")
_COHERE = HfModelType(
    families.COMMAND_R, {"tie_word_embeddings": True, "rope_theta": 5e5}, config_keys.read_cohere_keys
)
_COHERE = _COHERE.with_keys("layer_norm_eps")
_GPT2 = HfModelType(
    families.GPT2, {"tie_word_embeddings": True}, config_keys.read_gpt2_keys, {"scale_attn_by_inverse_layer_idx": False}
)
_GPT2 = _GPT2.with_keys(*GPT2_KEYS).without_keys(*LLAMA_KEYS)
_BERT = HfModelType(
    families.BERT,
    {"layer_norm_eps": 1e-12},
    required_values={"position_embedding_type": "absolute", "is_decoder": False},
)
_BERT = _BERT.with_keys("layer_norm_eps").without_keys("head_dim", "num_key_value_heads")
_ROBERTA = replace(_BERT, positions_follow_padding=True)
_OLMO2 = _LLAMA.with_defaults(families.OLMO2, rms_norm_eps=1e-5)
_OLMO3 = replace(_OLMO2, read_extra_keys=partial(config_keys.read_window_keys, period=4))
_OLMO3 = _OLMO3.with_defaults(sliding_window=4096, rope_theta=5e5).with_keys("layer_types")
_GLM4 = HfModelType(families.GLM4, prepare_tensors=tensor_fixups.drop_mtp_layers).with_keys("partial_rotary_factor")
_QWEN4 = HfModelType(
    families.QWEN4,
    _make_defaults(2048, 12288, 40, 16, num_key_value_heads=2, head_dim=256, max_position_embeddings=32768)
    | {"indexer_n_heads": 16, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4},
    hybrid_keys.read_qwen4_keys,
    {"indexer_kv_heads": 1},
    prepare_tensors=tensor_fixups.merge_ngram_tables,
).with_keys("text_config", "layer_types", "partial_rotary_factor")
_QWEN4_MOE = _QWEN4.with_defaults(indexer_n_heads=4).with_keys(*_QWEN2_MOE_KEYS)
_DEEPSEEK = HfModelType(
    families.DEEPSEEK2,
    {"rms_norm_eps": 1e-6, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    config_keys.read_deepseek_v3_keys,
    {"rope_interleave": True},
    aliases={"n_routed_experts": "num_experts"},
    prepare_tensors=tensor_fixups.drop_mtp_layers,
).with_keys("moe_intermediate_size")
_LFM = HfModelType(
    families.LFM2,
    {"num_key_value_heads": 8, "rope_theta": 1e6, "tie_word_embeddings": True, "conv_L_cache": 3},
    hybrid_keys.read_lfm_keys,
    aliases={"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"},
)
_LFM = _LFM.with_keys("layer_types").without_keys("hidden_act", "rms_norm_eps")

HF_MODEL_TYPES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL.with_keys("layer_types"),  # AutoConfig loads it as Ministral if it has this key
    "ministral": _MISTRAL.with_keys("layer_types"),
    "ministral3": _MISTRAL.with_defaults(
        families.MISTRAL3, sliding_window=None, head_dim=128, rms_norm_eps=1e-5
    ).with_keys("llama_4_scaling_beta"),
    "mixtral": replace(_MISTRAL, read_extra_keys=config_keys.read_mixtral_keys)
    .with_defaults(sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5)
    .with_keys(*EXPERT_COUNT_KEYS),
    "granite": replace(_LLAMA, family=families.GRANITE, read_extra_keys=config_keys.read_granite_keys),
    "granitemoe": replace(
        _LLAMA, family=families.GRANITE_MOE, read_extra_keys=config_keys.read_granite_moe_keys
    ).with_keys("num_local_experts"),
    "qwen2": _QWEN2,
    "qwen2_moe": replace(_QWEN2, read_extra_keys=config_keys.read_qwen2_moe_keys)
    .with_defaults(families.QWEN2_MOE, num_key_value_heads=16)
    .with_keys(*_QWEN2_MOE_KEYS),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3": _QWEN3,
    "qwen3_vl": _QWEN3.with_defaults(families.QWEN3_VL, rope_theta=5e5)
    .with_keys("text_config")
    .without_keys("use_sliding_window"),
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_vl_moe": replace(_QWEN3_MOE, read_extra_keys=config_keys.read_moe_keys)
    .with_defaults(families.QWEN3_VL_MOE, rope_theta=5e5)
    .with_keys("text_config"),
    "qwen3_5": _QWEN35,
    "qwen3_5_moe": _QWEN35.with_defaults(families.QWEN35_MOE).with_keys(*_QWEN2_MOE_KEYS),
    "qwen3_next": replace(_QWEN35, read_extra_keys=config_keys.read_qwen3_next_keys)
    .with_defaults(families.QWEN3_NEXT, num_key_value_heads=2)
    .with_keys(*_QWEN2_MOE_KEYS)
    .without_keys("text_config"),
    "qwen4": _QWEN4,
    "qwen4_moe": _QWEN4_MOE,
    "qwen4_exp": _QWEN4_MOE,
    "deepseek_v2": replace(_DEEPSEEK, read_extra_keys=config_keys.read_deepseek_v2_keys).with_defaults(
        q_lora_rank=1536, n_shared_experts=2
    ),
    "deepseek_v3": _DEEPSEEK.with_defaults(
        q_lora_rank=1536, n_group=8, topk_group=4, routed_scaling_factor=2.5, num_nextn_predict_layers=1
    ),
    "glm4_moe_lite": _DEEPSEEK.with_defaults(
        q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256, routed_scaling_factor=1.8, rms_norm_eps=1e-5
    ),
    "granitemoehybrid": HfModelType(
        families.GRANITE_HYBRID,
        {**_LLAMA.defaults, "mamba_n_groups": 1, "mamba_d_state": 256, "shared_intermediate_size": 1024},
        hybrid_keys.read_granite_hybrid_keys,
        {"hidden_act": "silu"},
        derive_values=hybrid_keys.derive_granite_hybrid_values,
    ).with_keys("num_local_experts", "layer_types"),
    "nemotron_h": HfModelType(
        families.NEMOTRON_H,
        {"head_dim": 128, "num_key_value_heads": 8, "n_groups": 8, "ssm_state_size": 128},
        hybrid_keys.read_nemotron_h_keys,
        {"mamba_hidden_act": "silu"},
        moe_family=families.NEMOTRON_H_MOE,
        aliases={
            "layer_norm_epsilon": "rms_norm_eps",
            "mlp_hidden_act": "hidden_act",
            "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
        },
        derive_values=hybrid_keys.derive_nemotron_h_values,
    )
    .with_keys("layer_types", "moe_intermediate_size")
    .without_keys("rms_norm_eps", "hidden_act"),
    "lfm2": replace(_LFM, derive_values=hybrid_keys.derive_lfm2_values).with_defaults(block_ffn_dim_multiplier=1.0),
    "lfm2_moe": replace(_LFM, family=families.LFM2_MOE, read_extra_keys=hybrid_keys.read_lfm2_moe_keys).with_keys(
        "num_experts", "moe_intermediate_size"
    ),
    "lfm3": replace(_LFM, read_extra_keys=hybrid_keys.read_lfm3_keys, required_values={"use_attention_gate": True})
    .with_defaults(families.LFM3, num_key_value_heads=4, head_dim=128, conv_L_cache=7, sliding_window=256)
    .with_defaults(rope_parameters={"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5}}),
    "smollm3": HfModelType(
        families.SMOLLM3,
        {"num_key_value_heads": 4, "rms_norm_eps": 1e-6, "rope_theta": 2e6, "tie_word_embeddings": True},
        config_keys.read_smollm3_keys,
        {"use_sliding_window": False},
    ),
    "flint": HfModelType(
        families.FLINT, {"head_dim": 128, "rms_norm_eps": 1e-6, "sliding_window": 513}, config_keys.read_flint_keys
    ).with_keys(*_QWEN2_MOE_KEYS),
    "laguna": HfModelType(
        families.LAGUNA,
        {"head_dim": 128, "rms_norm_eps": 1e-6, "sliding_window": 512},
        config_keys.read_laguna_keys,
        {"moe_router_logit_softcapping": 0.0, "moe_apply_router_weight_on_input": False, "norm_topk_prob": True},
        aliases={"moe_routed_scaling_factor": "routed_scaling_factor"},
    ).with_keys(*_QWEN2_MOE_KEYS, "partial_rotary_factor"),
    "muse_glimmer": HfModelType(
        families.MUSE_GLIMMER,
        _make_defaults(6656, 19968, 52, 32, num_key_value_heads=2, head_dim=128, rms_norm_eps=1e-5)
        | {"max_position_embeddings": 131072, "sliding_window": 2048, "qk_scale_factor": 3.87}
        | {"final_logit_softcapping": 20.0, "output_multiplier": 26**-0.5},
        config_keys.read_muse_glimmer_keys,
        {"post_norm_eps": 1e-8},
        prepare_tensors=tensor_fixups.add_qk_norm_weights,
    )
    .with_keys("text_config", "hidden_activation", "layer_types")
    .without_keys("hidden_act"),
    "olmo2": _OLMO2,
    "olmo3": _OLMO3,
    "exaone": HfModelType(
        families.EXAONE,
        {"num_key_value_heads": 8, "rope_theta": 5e5},
        aliases={
            "num_layers": "num_hidden_layers",
            "layer_norm_epsilon": "rms_norm_eps",
            "activation_function": "hidden_act",
        },
    ),
    "exaone4": replace(_OLMO3, derive_values=config_keys.derive_exaone4_values)
    .with_defaults(families.EXAONE4, rope_theta=1e4)
    .with_keys("sliding_window_pattern"),
    "glm4": _GLM4.with_defaults(head_dim=128, num_key_value_heads=2, rms_norm_eps=1.5625e-7, partial_rotary_factor=0.5),
    "glm_ocr": _GLM4.with_defaults(num_key_value_heads=8).with_keys("text_config"),
    "stablelm": HfModelType(
        families.STABLELM, {"partial_rotary_factor": 0.25}, prepare_tensors=tensor_fixups.stack_head_norms
    ).with_keys("layer_norm_eps", "partial_rotary_factor"),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2.with_defaults(
        families.GEMMA2,
        num_key_value_heads=4,
        sliding_window=4096,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    ),
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4.with_defaults(
        sliding_window=1024, hidden_size_per_layer_input=0, max_position_embeddings=262144
    ),
    "embedding_gemma2": replace(_GEMMA4, read_extra_keys=config_keys.read_gemma_embedding2_keys)
    .with_defaults(families.GEMMA_EMBEDDING2, **_make_defaults(512, 2048, 24, 4, num_key_value_heads=2))
    .with_defaults(hidden_size_per_layer_input=512, max_position_embeddings=262144, rope_parameters=None)
    .with_defaults(attention_k_eq_v=True, num_global_key_value_heads=1)  # the first makes the reader use the second
    .with_keys("sliding_window_pattern")
    .without_keys("use_bidirectional_attention", "attention_k_eq_v"),
    "phi": HfModelType(
        families.PHI2, {"partial_rotary_factor": 0.5}, required_values={"qk_layernorm": False}
    ).with_keys("layer_norm_eps", "partial_rotary_factor"),
    "phi3": HfModelType(
        families.PHI3, {"original_max_position_embeddings": 4096}, config_keys.read_window_keys
    ).with_keys("partial_rotary_factor"),
    "gpt_oss": HfModelType(
        families.GPT_OSS,
        {"head_dim": 64, "sliding_window": 128, "rope_theta": 1.5e5},
        config_keys.read_gpt_oss_keys,
        {"swiglu_alpha": 1.702},
    )
    .with_keys(*EXPERT_COUNT_KEYS, "layer_types")
    .without_keys("hidden_act"),
    "cohere": _COHERE.without_keys("sliding_window"),
    "cohere2": _COHERE.with_defaults(families.COHERE2, sliding_window=4096, rope_theta=1e4).with_keys(
        "layer_types", "sliding_window_pattern"
    ),
    "gpt2": _GPT2,
    "gpt_bigcode": replace(
        _GPT2, family=families.STARCODER, required_values={}, derive_values=config_keys.derive_multi_query_values
    ),
    "starcoder2": HfModelType(
        families.STARCODER2,
        {"num_key_value_heads": 2, "tie_word_embeddings": True},
        config_keys.read_starcoder2_keys,
        aliases={"norm_epsilon": "layer_norm_eps"},
    ),
    "falcon": HfModelType(
        families.FALCON,
        {"max_position_embeddings": 2048, "tie_word_embeddings": True},
        required_values={"alibi": False, "parallel_attn": True},
        aliases={"ffn_hidden_size": "intermediate_size", "activation": "hidden_act"},
        derive_values=config_keys.derive_multi_query_values,
    )
    .with_keys("n_embed", "layer_norm_epsilon")
    .without_keys(*LLAMA_KEYS),
    "jais": HfModelType(
        families.JAIS,
        _GPT2.defaults,
        config_keys.read_jais_keys,
        {**_GPT2.required_values, "position_embedding_type": "alibi", "alibi_scaling": False},
        ignored_keys=_GPT2.ignored_keys,
    ),
    "bloom": HfModelType(
        families.BLOOM,
        {"tie_word_embeddings": True, "seq_length": 2048},
        required_values={"apply_residual_connection_post_layernorm": False},
    )
    .with_keys("n_layer", "n_head", "n_embed", "seq_length", "layer_norm_epsilon")
    .without_keys(*LLAMA_KEYS, "max_position_embeddings"),
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": replace(
        _BERT.without_keys("layer_norm_eps", "hidden_act"),
        read_classifier_keys=lambda _: {keys.CLASSIFIER_ACTIVATION: "relu"},
        aliases={"dim": "hidden_size", "hidden_dim": "intermediate_size", "activation": "hidden_act"}
        | {"n_layers": "num_hidden_layers", "n_heads": "num_attention_heads"},
    ),
    "mpnet": _ROBERTA.with_defaults(families.MPNET).without_keys("pad_token_id"),  # its padding id is always 1
    "modernbert": HfModelType(
        families.MODERN_BERT,
        {"rope_theta": 1.6e5, "max_position_embeddings": 8192},
        config_keys.read_modern_bert_keys,
        {"rope_scaling": None},
        read_classifier_keys=config_keys.read_modern_bert_classifier_keys,
        aliases={"norm_eps": "layer_norm_eps", "global_rope_theta": "rope_theta"}
        | {"local_rope_theta": "rope_local_base_freq"},
    )
    .with_keys("hidden_activation", "layer_types")
    .without_keys("head_dim", "num_key_value_heads", "hidden_act"),
    "nomic_bert": HfModelType(
        families.NOMIC_BERT,
        {"layer_norm_eps": 1e-12, "rope_theta": 1e3, "max_position_embeddings": 2048},
        config_keys.read_nomic_bert_keys,
        dict.fromkeys(("causal", "prenorm", "parallel_block", "rotary_emb_interleaved", "moe_every_n_layers"), False),
    )
    # The published checkpoints have the keys of Nomic's own config class, which derives from GPT-2's.
    .with_keys(*GPT2_KEYS, "layer_norm_eps", "rotary_emb_base", "rotary_emb_fraction")
    .without_keys("num_key_value_heads"),
}
