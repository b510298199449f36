"""A tiny random model of every family, saved by transformers, with the outputs that transformers gives."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support.tiny import write_tokenizer

VOCAB_SIZE = 320
TOKENS = np.random.default_rng(0).integers(3, 256, 90).tolist()  # spans several sliding windows and KV blocks

_IDS = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BASE = _IDS | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
_GQA = _BASE | {"num_key_value_heads": 2}
_WIDE_HEADS = _GQA | {"head_dim": 32}
_WINDOW = {"sliding_window": 12}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LINEAR_ATTENTION = {
    "num_hidden_layers": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_GEMMA3 = _WIDE_HEADS | _WINDOW | {"num_hidden_layers": 7, "query_pre_attn_scalar": 32}
_GEMMA4 = _WIDE_HEADS | _WINDOW | {"global_head_dim": 64, "vocab_size_per_layer_input": VOCAB_SIZE}
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 6.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_VISION = _QWEN_VISION | {"num_position_embeddings": 4, "patch_size": 2, "deepstack_visual_indexes": []}


def make_rope_config(rope_type="default", theta=1000.0, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": theta, **parameters}}


_SHORT = {"original_max_position_embeddings": 64}
ROPES = {
    "linear": make_rope_config("linear", factor=4.0),
    "yarn": make_rope_config("yarn", factor=4.0, **_SHORT),
    "llama3": make_rope_config("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT),
    "longrope": make_rope_config(
        "longrope", factor=4.0, short_factor=[1 + i / 8 for i in range(8)], long_factor=[1.0 + i for i in range(8)]
    ),
}
ROPES["longrope"]["rope_parameters"] |= _SHORT
_GPT_OSS = _WIDE_HEADS | _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}
_GPT_OSS |= make_rope_config("yarn", factor=4.0, truncate=False, beta_fast=32.0, beta_slow=1.0, **_SHORT)
_MINISTRAL_YARN = {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
_MINISTRAL_YARN |= {"original_max_position_embeddings": 128, "llama_4_scaling_beta": 0.1}

_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 64}
_ONE_WINDOW = _WINDOW | {"layer_types": [_FULL, _SLIDING]}
_FALCON = _IDS | {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def make_layer_ropes(full, sliding):
    return {"rope_parameters": {_FULL: full["rope_parameters"], _SLIDING: sliding["rope_parameters"]}}


_LAGUNA = _WIDE_HEADS | _ONE_WINDOW | _SHARED_EXPERT | {"moe_routed_scaling_factor": 2.5}
_LAGUNA |= make_layer_ropes(
    make_rope_config("yarn", factor=4.0, partial_rotary_factor=0.5, **_SHORT), make_rope_config(theta=1e4)
)
_GLM4 = _GQA | {"head_dim": 16}
# TOKENS has 22 blocks of keys, of which the indexer keeps 6. Fewer heads would often tie at a score of 0.
_QWEN4 = _WIDE_HEADS | _LINEAR_ATTENTION | {"hc_count": 3, "hc_lowrank": 32, "output_gate_type": "sigmoid"}
_QWEN4 |= {"indexer_n_heads": 12, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN4 |= {"indexer_budget": 24, "indexer_compress_ratio": 4} | make_rope_config(
    partial_rotary_factor=0.25, mrope_section=[2, 1, 1]
)
_NGRAMS = {"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 4}
_NGRAMS |= {"eos_token_id": TOKENS[40]}  # n-grams restart after it
_MLA = _BASE | {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 24}
_MLA |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
_MLA |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_EXPERT_GROUPS = {"n_group": 4, "topk_group": 2}
_DEEPSEEK_YARN = make_rope_config("yarn", factor=4.0, mscale=0.707, mscale_all_dim=0.707, **_SHORT)
_GRANITE_HYBRID = _GQA | _GRANITE | {"layer_types": ["linear_attention", _FULL], "shared_intermediate_size": 96}
_GRANITE_HYBRID |= {"mamba_n_heads": 8, "mamba_d_state": 16}
_NEMOTRON = _GQA | {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16}
del _NEMOTRON["num_hidden_layers"]
_NEMOTRON_MOE = _NEMOTRON | {"layers_block_type": ["linear_attention", _FULL, "moe"], "routed_scaling_factor": 1.5}
_NEMOTRON_MOE |= {"n_routed_experts": 6, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
_LFM2 = _GQA | {"layer_types": ["conv", _FULL]}
_LFM3 = _WIDE_HEADS | _WINDOW | {"num_hidden_layers": 3, "layer_types": ["conv", _SLIDING, _FULL]}

# Name -> (transformers model type, config).
DECODERS = {
    "llama": ("llama", _BASE),
    "llama-biased": ("llama", _WIDE_HEADS | {"attention_bias": True, "mlp_bias": True}),
    **{
        f"llama-{rope_type}": ("llama", _GQA | {"tie_word_embeddings": True} | keys)
        for rope_type, keys in ROPES.items()
    },
    "mistral": ("mistral", _GQA | _WINDOW),
    "mistral-nemo": ("mistral", _WIDE_HEADS | {"sliding_window": None} | make_rope_config(theta=1e6)),
    "ministral": ("ministral", _WIDE_HEADS | _WINDOW | {"layer_types": [_FULL, _SLIDING]}),
    "ministral3": ("ministral3", _WIDE_HEADS | make_rope_config("yarn", factor=2.0, **_MINISTRAL_YARN)),
    "mixtral": ("mixtral", _GQA | {"num_local_experts": 4}),
    "qwen2": ("qwen2", _GQA),
    "qwen2-windowed": ("qwen2", _GQA | _WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen2-moe": ("qwen2_moe", _GQA | _EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3": ("qwen3", _WIDE_HEADS | {"tie_word_embeddings": True}),
    "qwen3-moe": ("qwen3_moe", _WIDE_HEADS | _EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-unnormalized": ("qwen3_moe", _WIDE_HEADS | _EXPERTS | {"norm_topk_prob": False}),
    "qwen3.5": ("qwen3_5_text", _WIDE_HEADS | _LINEAR_ATTENTION),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        _WIDE_HEADS | _LINEAR_ATTENTION | _EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
    "qwen3-next-moe": ("qwen3_next", _WIDE_HEADS | _LINEAR_ATTENTION | _SHARED_EXPERT),
    "qwen4": ("qwen4_text", _QWEN4 | {"output_gate_type": "silu"}),
    "qwen4-moe": ("qwen4_moe_text", _QWEN4 | _SHARED_EXPERT | _NGRAMS | {"ple_layer_ids": [1, 3]}),
    "qwen4-exp-moe": ("qwen4_exp_text", _QWEN4 | _SHARED_EXPERT | _NGRAMS),
    "deepseek-v2-moe": (
        "deepseek_v2",
        _MLA | _EXPERT_GROUPS | _DEEPSEEK_YARN | {"topk_method": "group_limited_greedy"},
    ),
    "deepseek-v2-lite-moe": ("deepseek_v2", _MLA | _DEEPSEEK_YARN | {"q_lora_rank": None}),
    "deepseek-v3-moe": ("deepseek_v3", _MLA | _EXPERT_GROUPS | _DEEPSEEK_YARN),
    "glm4-moe-lite": ("glm4_moe_lite", _MLA),
    "granite-hybrid": ("granitemoehybrid", _GRANITE_HYBRID | {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "granite-hybrid-moe": ("granitemoehybrid", _GRANITE_HYBRID | {"num_local_experts": 4, "intermediate_size": 32}),
    "nemotron-h": ("nemotron_h", _NEMOTRON | {"layers_block_type": ["linear_attention", _FULL, "mlp"]}),
    "nemotron-h-moe": ("nemotron_h", _NEMOTRON_MOE),
    "nemotron-h-latent-moe": ("nemotron_h", _NEMOTRON_MOE | {"moe_latent_size": 32}),
    "lfm2": ("lfm2", _LFM2 | {"intermediate_size": 130, "block_multiple_of": 32}),
    "lfm2-moe": ("lfm2_moe", _LFM2 | _EXPERTS | {"num_dense_layers": 1}),
    "lfm3": ("lfm3", _LFM3),
    "lfm3-pre-norm": ("lfm3", _LFM3 | {"use_sandwich_norm": False}),
    "smollm3": ("smollm3", _GQA | {"num_hidden_layers": 4}),
    "flint-moe": (
        "flint",
        _WIDE_HEADS
        | _ONE_WINDOW
        | _SHARED_EXPERT
        | {"mlp_only_layers": [0], "no_rope_layer_indices": [0], "router_score_function": "sigmoid"},
    ),
    "laguna-moe": ("laguna", _LAGUNA | {"num_attention_heads_per_layer": [4, 6]}),
    "laguna-moe-elementwise-gate": ("laguna", _LAGUNA | {"gating": "per-element"}),
    "olmo2": ("olmo2", _GQA),
    "olmo3": ("olmo3", _GQA | _WINDOW | {"num_hidden_layers": 4} | make_layer_ropes(ROPES["yarn"], make_rope_config())),
    "exaone": ("exaone", _GQA | ROPES["llama3"]),
    "exaone4": ("exaone4", _GQA | {"sliding_window": None, "layer_types": [_FULL] * 2}),
    "exaone4-windowed": ("exaone4", _GQA | _ONE_WINDOW),
    "glm4": ("glm4", _GLM4),
    "stablelm": ("stablelm", _GQA | {"use_qkv_bias": True, "partial_rotary_factor": 0.5}),
    "stablelm-parallel": ("stablelm", _GQA | {"use_parallel_residual": True, "qk_layernorm": True}),
    "starcoder": ("gpt_bigcode", _IDS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128}),
    "starcoder2": ("starcoder2", _GQA),
    "starcoder2-windowed": ("starcoder2", _GQA | _WINDOW),
    "falcon": ("falcon", _FALCON | {"num_kv_heads": 1}),
    "falcon-40b": ("falcon", _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "gemma": ("gemma", _WIDE_HEADS | {"num_key_value_heads": 1}),
    "gemma2": (
        "gemma2",
        _WIDE_HEADS
        | _WINDOW
        | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    ),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "hidden_size_per_layer_input": 32}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 4.0},
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"layer_types": [_SLIDING, _FULL], "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gemma4-unified": ("gemma4_unified_text", _GEMMA4 | {"layer_types": [_SLIDING, _FULL], "attention_k_eq_v": True}),
    "phi2": ("phi", _BASE | {"partial_rotary_factor": 0.5, "intermediate_size": 256}),
    "phi3": ("phi3", _GQA | _WINDOW | {"original_max_position_embeddings": 256}),
    "phi3-longrope": ("phi3", _GQA | ROPES["longrope"] | _SHORT),
    "phi4-mini": (
        "phi3",
        _GQA
        | {"tie_word_embeddings": True, "original_max_position_embeddings": 256, "max_position_embeddings": 512}
        | make_rope_config(
            "longrope", partial_rotary_factor=0.75, short_factor=[1.0, 1.5, 2.0] * 2, long_factor=[4.0] * 6
        ),
    ),
    "gpt-oss": ("gpt_oss", _GPT_OSS | {"swiglu_limit": 1.0}),
    "gpt-oss-mxfp4": ("gpt_oss", _GPT_OSS | {"experts_per_token": 2, "initial_context_length": 64}),
    "granite": ("granite", _GQA | _GRANITE),
    "granite-moe": ("granitemoe", _GQA | _GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "command-r": ("cohere", _GQA | {"logit_scale": 0.5}),
    "command-r-plus": ("cohere", _GQA | {"logit_scale": 0.5, "use_qk_norm": True}),
    "command-r7b": ("cohere2", _GQA | _WINDOW | {"logit_scale": 0.5, "num_hidden_layers": 4, "rotary_pct": 1.0}),
    "bloom": ("bloom", _IDS | {"hidden_size": 96, "n_layer": 2, "n_head": 6}),
    "gpt2": ("gpt2", _IDS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128, "n_ctx": 128}),
}

_SCALED_GEMMA3 = {
    "rope_parameters": {_FULL: ROPES["linear"]["rope_parameters"], _SLIDING: make_rope_config()["rope_parameters"]}
}
_MROPE = make_rope_config(mrope_section=[4, 2, 2])
_MROPE3 = make_rope_config(mrope_section=[6, 5, 5], mrope_interleaved=True)

# Vision-language models. Only the text model runs.
MULTIMODAL = {
    "gemma3-vision": (
        "gemma3",
        {
            "text_config": _GEMMA3 | _SCALED_GEMMA3,
            "vision_config": _SIGLIP | {"image_size": 8, "patch_size": 2},
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4-vision": (
        "gemma4",
        {
            "text_config": DECODERS["gemma4"][1] | {"use_bidirectional_attention": "vision"},
            "vision_config": _SIGLIP | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
        },
    ),
    "mistral-small3": (
        "mistral3",
        {
            "text_config": DECODERS["mistral-nemo"][1] | {"model_type": "mistral"},
            "vision_config": _SIGLIP | {"model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 2},
            "image_token_index": 300,
            "tie_word_embeddings": False,
        },
    ),
    "muse-glimmer": (
        "muse_glimmer",
        {
            "text_config": _WIDE_HEADS
            | _WINDOW
            | {"qk_scale_factor": 1.25, "final_logit_softcapping": 4.0, "output_multiplier": 0.8},
            "vision_config": _SIGLIP,
        },
    ),
    "glm-ocr": (
        "glm_ocr",
        {
            "text_config": _GLM4 | make_rope_config(mrope_section=[4, 2, 2], partial_rotary_factor=1.0),
            "vision_config": _QWEN_VISION | {"patch_size": 2},
        },
    ),
    "qwen2.5-vl": ("qwen2_5_vl", {"text_config": _GQA | _MROPE, "vision_config": _QWEN_VISION}),
    "qwen3-vl": ("qwen3_vl", {"text_config": _WIDE_HEADS | _MROPE3, "vision_config": _QWEN3_VISION}),
    "qwen3-vl-moe": ("qwen3_vl_moe", {"text_config": _WIDE_HEADS | _MROPE3 | _EXPERTS, "vision_config": _QWEN3_VISION}),
    "qwen3.5-vision": ("qwen3_5", {"text_config": DECODERS["qwen3.5"][1], "vision_config": _QWEN3_VISION}),
}

# The keys of Nomic's own config class, which the published models use.
_NOMIC = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_inner": 96, "n_positions": 8192, "activation_function": "swiglu"}
_NOMIC |= {"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
_NOMIC |= dict.fromkeys(
    ["causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved"], False
)

_DISTILBERT = _IDS | {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 256}
_MODERN_BERT = _BASE | {"num_hidden_layers": 4, "local_attention": 24, "cls_token_id": 1, "sep_token_id": 2}
_GEMMA_EMBEDDING2 = {"global_head_dim": 64, "hidden_size_per_layer_input": 32, "embedding_dim": 48}

ENCODERS = {
    "bert": ("bert", _BASE),
    "xlm-roberta": ("xlm-roberta", _BASE | {"type_vocab_size": 1, "pad_token_id": 1}),
    "nomic-bert": ("nomic_bert", _BASE | _NOMIC),
    "embedding-gemma": ("gemma3_text", _GEMMA3 | {"use_bidirectional_attention": True}),
    "embedding-gemma2": ("embedding_gemma2", {"text_config": _WIDE_HEADS | _WINDOW | _GEMMA_EMBEDDING2}),
    "distilbert": ("distilbert", _DISTILBERT),
    "mpnet": ("mpnet", _BASE),
    "modern-bert": ("modernbert", _MODERN_BERT),
}

RERANKERS = {
    "bert-reranker": ("bert", _BASE | {"num_labels": 1}),
    "bert-two-labels": ("bert", _BASE | {"num_labels": 2}),
    "xlm-roberta-reranker": ("xlm-roberta", ENCODERS["xlm-roberta"][1] | {"num_labels": 1}),
    "distilbert-reranker": ("distilbert", _DISTILBERT | {"num_labels": 1}),
    "modern-bert-reranker": ("modernbert", _MODERN_BERT | {"num_labels": 1, "classifier_pooling": "cls"}),
    "qwen3-reranker": ("qwen3", _WIDE_HEADS | {"num_labels": 1}),
}

_CONFIGS_BY_AUTO_CLASS = {
    "AutoModelForCausalLM": DECODERS,
    "AutoModelForImageTextToText": MULTIMODAL,
    "AutoModel": ENCODERS,
    "AutoModelForSequenceClassification": RERANKERS,
}
MODEL_NAMES = [name for group in _CONFIGS_BY_AUTO_CLASS.values() for name in group]


@dataclass(frozen=True)
class TinyModel:
    directory: Path
    expected: np.ndarray  # for TOKENS: logits per token, the mean hidden state, or a relevance logit


def make_tiny_model(name, directory, **changes):
    import torch
    import transformers

    auto_class, (model_type, settings) = next(
        (auto_class, group[name]) for auto_class, group in _CONFIGS_BY_AUTO_CLASS.items() if name in group
    )
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings | changes))
    torch.manual_seed(0)
    model = getattr(transformers, auto_class).from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        # The default initialization (small weights, unit norms, zero biases) would hide most errors.
        for key, values in model.state_dict().items():
            if not values.is_floating_point():  # hash constants
                continue
            if values.ndim == 1 or "norm" in key or key.endswith("bias"):
                values += torch.randn_like(values) / 5
            else:
                values.normal_(std=0.4 if "conv1d" in key or "conv.conv" in key else 0.1)
            if ("gemma4" in name or name == "embedding-gemma2") and "q_norm" in key:
                values /= 4  # Gemma 4's attention scale is part of this weight
            values.copy_(values.bfloat16())  # so that conversion to 16 bits is exact
        packed = _pack_experts(model) if name.endswith("mxfp4") else {}
        output = model(input_ids=torch.tensor([TOKENS]))
    model.save_pretrained(directory)
    _write_full_tokenizer(directory)
    if packed:
        _save_packed(directory, packed)
    if name in ENCODERS:
        return TinyModel(directory, output.last_hidden_state.mean(1).numpy())
    if name in RERANKERS:
        return TinyModel(directory, output.logits.numpy() if config.num_labels == 1 else np.diff(output.logits.numpy()))
    return TinyModel(directory, output.logits[0].numpy())


def _pack_experts(model):
    """Set the experts to random MXFP4 values, dequantized by transformers. Return the packed tensors."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed = {}
    for key, values in model.state_dict().items():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = values.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            values.copy_(convert_moe_packed_tensors(blocks, scales))
            packed |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    return packed


def _save_packed(directory, packed):
    from safetensors.torch import load_file, save_file

    weights = load_file(directory / "model.safetensors")
    unpacked = {key: values.clone() for key, values in weights.items() if f"{key}_blocks" not in packed}
    save_file(unpacked | packed, directory / "model.safetensors", {"format": "pt"})
    edit_config(directory, quantization_config={"quant_method": "mxfp4"})


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _write_full_tokenizer(directory):
    """Write a tokenizer with a token for every embedding row, because some converters drop the other rows."""
    from tokenizers import Tokenizer

    write_tokenizer(directory)
    saved = json.loads((directory / "tokenizer.json").read_text())
    tokens = saved["model"]["vocab"]
    tokens |= {f"unused{token_id}": token_id for token_id in range(len(tokens), VOCAB_SIZE)}
    Tokenizer.from_str(json.dumps(saved)).save(str(directory / "tokenizer.json"))


def write_legacy_config(directory):
    """Rewrite config.json in the layout of transformers 4, which most published models use."""
    config = json.loads((directory / "config.json").read_text())
    text_config = config.get("text_config", config)
    if overrides := text_config.pop("per_layer_config", None):
        layer_config = next(iter(overrides.values()))
        text_config |= {
            "global_head_dim": layer_config["head_dim"],
            "num_global_key_value_heads": layer_config.get("num_key_value_heads"),
        }
    elif scaling := text_config.pop("rope_parameters", None):
        if _SLIDING in scaling:
            text_config["rope_local_base_freq"] = scaling[_SLIDING]["rope_theta"]
            scaling = scaling[_FULL]
        text_config |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
        text_config["rope_scaling"] = (
            None if scaling == {"rope_type": "default"} else scaling | {"type": scaling["rope_type"]}
        )
    (directory / "config.json").write_text(json.dumps(config))


RENAMED_LAYER_TYPES = ("qwen4-exp-moe", "granite-hybrid", "granite-hybrid-moe", "nemotron-h")


def write_published_layer_types(directory):
    """Spell the layer types of a model in RENAMED_LAYER_TYPES as published configs do, and as llama.cpp expects."""
    config = json.loads((directory / "config.json").read_text())
    if config["model_type"] == "nemotron_h":
        del config["layers_block_type"], config["num_experts_per_tok"]
        config |= {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3}
    else:
        is_granite = config["model_type"] == "granitemoehybrid"
        names = {"linear_attention": "mamba", _FULL: "attention"} if is_granite else {"indexed_attention": _FULL}
        config["layer_types"] = [names.get(name, name) for name in config["layer_types"]]
    (directory / "config.json").write_text(json.dumps(config))


def make_jais(directory):
    """Write a Jais model, which transformers lacks: GPT-2's layout with a gated MLP and ALiBi."""
    from safetensors.numpy import load_file, save_file

    weights_file = make_tiny_model("gpt2", directory, n_embd=96, n_head=6, n_inner=128).directory / "model.safetensors"
    weights = load_file(weights_file)
    rng = np.random.default_rng(0)
    del weights["transformer.wpe.weight"]
    for name in [name for name in weights if ".c_fc." in name]:
        weights[name.replace("c_fc", "c_fc2")] = rng.standard_normal(weights[name].shape, np.float32) / 10
    weights["transformer.relative_pe.slopes"] = 2 ** -np.float32([[2], [4], [6], [8], [1], [3]])
    weights["lm_head.weight"] = weights["transformer.wte.weight"]
    save_file(weights, weights_file, {"format": "pt"})
    changes = {
        "model_type": "jais",
        "architectures": ["JAISLMHeadModel"],
        "activation_function": "swiglu",
        "position_embedding_type": "alibi",
        "mup_embeddings_scale": 9.0,
        "mup_output_alpha": 2.0,
        "mup_width_scale": 0.4,
        "mup_scale_qk_dot_by_d": True,
    }
    edit_config(directory, **changes)
    return directory
