"""Translates GGUFs from Ollama's library and from older llama.cpp versions to llama.cpp's current keys and names."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from puna.errors import ModelFileError
from puna.formats import views
from puna.formats.gguf import Metadata, keys
from puna.formats.hub_quantized.codes import FP8_VALUES
from puna.formats.tensor import Tensor
from puna.models.builder import get_origin
from puna.models.family import GatingFunction
from puna.models.hf.experts import split_gate_up
from puna.models.hf.tensor_mapping import split_kv_up_projection, split_qkvz_rows
from puna.models.hparams import HParams
from puna.models.layers.rope import ROPE_LONG_FACTORS, ROPE_SHORT_FACTORS
from puna.models.task import is_ollama_gemma_embedding
from puna.quant.types import GgmlType

_ARCHITECTURE_ALIASES = {
    "gptoss": "gpt-oss",
    "qwen25vl": "qwen2vl",
    "olmo3": "olmo2",
    "glmocr": "glm4",
    "glm4moelite": "deepseek2",
    "nemotron_h_omni": "nemotron_h_moe",
}
_TOKEN_LISTS = [f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")]
_FUSED_EXPERTS = re.compile(r"ffn_gate_up_exps\.(weight|bias)")
_FIRST_EXPERT = re.compile(r"ffn_(gate|up|down)\.0\.weight")
_FUSED_QKVZ = re.compile(r"ssm_in\.weight")
_FUSED_KV_UP = re.compile(r"attn_kv_b\.weight")
_LATENT_DOWN = re.compile(r"ffn_latent_down\.weight")
_SEPARATE_GATE = re.compile(r"ffn_gate\.weight")


class _GgufEditor:
    def __init__(self, metadata: Metadata, tensors: Mapping[str, Tensor]) -> None:
        self.metadata = metadata
        self.tensors = dict(tensors)

    @property
    def hparams(self) -> HParams:
        return HParams(self.metadata, get_origin(self.tensors))

    def set_value(self, key: str, value: Any) -> None:
        self.metadata |= {f"{self.hparams.architecture}.{key}": value}

    def set_default(self, key: str, value: Any) -> None:
        if value is not None and key not in self.hparams:
            self.set_value(key, value)

    def apply_aliases(self, new_keys: Mapping[str, str]) -> None:
        for old, new in new_keys.items():
            self.set_default(new, self.hparams.get(old))

    def rename_architecture(self, architecture: str) -> None:
        old = self.hparams.architecture
        names = {key: architecture + key.removeprefix(old) for key in self.metadata if key.startswith(f"{old}.")}
        moved = {name: self.metadata.get_encoded(key) for key, name in names.items()}
        self.metadata = self.metadata.without(*names) | moved | {keys.ARCHITECTURE: architecture}

    def rename_tensors(self, names: Mapping[str, str]) -> None:
        """`names` maps old names to new ones, both without any `blk.N.` prefix."""

        def translate_name(name: str) -> str:
            _, local_name = keys.split_layer_name(name)
            return name.removesuffix(local_name) + names.get(local_name, local_name)

        self.tensors = {translate_name(name): tensor for name, tensor in self.tensors.items()}

    def find_layer_tensors(self, pattern: re.Pattern[str]) -> list[tuple[str, re.Match[str]]]:
        """Return `blk.N` and the match, for each tensor whose name after that prefix matches `pattern`."""
        matches = []
        for name in self.tensors:
            layer_index, local_name = keys.split_layer_name(name)
            match = pattern.fullmatch(local_name)
            if match and layer_index is not None:
                matches.append((name.removesuffix(f".{local_name}"), match))
        return matches

    def set_default_pre_tokenizer(self, name: str) -> None:
        if self.metadata.get(keys.TOKENIZER_PRE, "default") == "default":
            self.metadata |= {keys.TOKENIZER_PRE: name}


def translate_legacy_gguf(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[Metadata, dict[str, Tensor]]:
    """Return the translated metadata and tensors. A current file with no FP8 tensor is returned unchanged."""
    model = _GgufEditor(Metadata(metadata), tensors)
    old = metadata.get(keys.ARCHITECTURE)
    if not isinstance(old, str):
        return model.metadata, model.tensors
    _convert_fp8_tensors(model)
    if new := _ARCHITECTURE_ALIASES.get(old):
        model.rename_architecture(new)
    if old in _TRANSLATIONS:
        _TRANSLATIONS[old](model)
    return model.metadata, model.tensors


def _convert_fp8_tensors(model: _GgufEditor) -> None:
    """Replace each FP8 matrix and its scales by an F16 view, since no kernel multiplies FP8."""
    for name in [name for name, tensor in model.tensors.items() if tensor.type is GgmlType.F8_E4M3]:
        stem = name.removesuffix(".weight")
        model.tensors.pop(f"{stem}.input_scale", None)  # only for quantizing activations to FP8
        model.tensors[name] = _dequantize_fp8(name, model.tensors[name], model.tensors.pop(f"{stem}.scale", None))


def _dequantize_fp8(name: str, codes: Tensor, scales: Tensor | None) -> Tensor:
    """`scales` has one value, or one for each expert."""
    matrix_count = codes.shape[0] if len(codes.shape) > 2 else 1
    if scales and scales.shape not in ((1,), (matrix_count,)):
        raise ModelFileError(
            f"{codes.origin}: the FP8 tensor {name} has scales of shape {scales.shape}, expected ({matrix_count},). "
            "Fetch or convert the model again."
        )

    def read_rows(first_row: int, row_count: int) -> views.Floats:
        values = FP8_VALUES["F8_E4M3"].take(codes.read(first_row, row_count))
        if scales:
            scale_indices = np.arange(first_row, first_row + row_count) * scales.shape[0] // codes.row_count
            values *= scales.read_floats()[0, scale_indices, None]
        return values

    return views.make_float_tensor(codes.shape, codes.origin, read_rows, keep_f32=False)


def _translate_llama(model: _GgufEditor) -> None:
    # Mixtral's first files have one tensor per expert.
    for prefix, match in model.find_layer_tensors(_FIRST_EXPERT):
        stem = f"{prefix}.ffn_{match[1]}"
        experts: list[Tensor] = []
        while expert := model.tensors.pop(f"{stem}.{len(experts)}.weight", None):
            experts.append(expert)
        model.tensors[f"{stem}_exps.weight"] = views.stack(experts)
    token_count = model.metadata.get_length(keys.TOKENS)
    if token_count == 128256 and model.metadata.get(keys.TOKENIZER_MODEL) == "gpt2":
        model.set_default_pre_tokenizer("llama-bpe")


def _translate_phi3(model: _GgufEditor) -> None:
    """Ollama's converter writes empty RoPE factor tensors, and sets `rope.dimension_count` to the full head size."""
    for name in (ROPE_SHORT_FACTORS, ROPE_LONG_FACTORS):
        factors = model.tensors.get(name)
        if factors and not factors.nbytes:
            del model.tensors[name]
        elif factors and 2 * factors.shape[-1] < model.hparams.get_int(keys.ROPE_DIMENSION_COUNT, 0, minimum=0):
            model.set_value(keys.ROPE_DIMENSION_COUNT, 2 * factors.shape[-1])


def _translate_gemma2(model: _GgufEditor) -> None:
    model.set_default(keys.SLIDING_WINDOW, 4096)
    model.set_default("attn_logit_softcapping", 50.0)
    model.set_default("final_logit_softcapping", 30.0)


def _translate_gemma3(model: _GgufEditor) -> None:
    if is_ollama_gemma_embedding(model.hparams.architecture, model.tensors):
        model.rename_architecture("gemma-embedding")
        model.rename_tensors({"dense.0.weight": "dense_2.weight", "dense.1.weight": "dense_3.weight"})
        model.rename_tensors({"norm.weight": keys.OUTPUT_NORM_WEIGHT})
    if keys.ROPE_FREQ_BASE in model.hparams and "rope.local.freq_base" not in model.hparams:
        return
    model.apply_aliases({"rope.global.freq_base": keys.ROPE_FREQ_BASE, "rope.local.freq_base": keys.ROPE_FREQ_BASE_SWA})
    model.set_default(keys.ROPE_FREQ_BASE, 1e6)
    model.set_default(keys.RMS_EPSILON, 1e-6)
    model.set_value("final_logit_softcapping", 0.0)  # Gemma 3 has no softcap, but Ollama's 1B file sets one
    if model.hparams.get_int(keys.CONTEXT_LENGTH) >= 131072:
        model.set_default(keys.ROPE_SCALING_TYPE, "linear")
        model.set_default(keys.ROPE_SCALING_FACTOR, 8.0)
    if embedding := model.tensors.get(keys.TOKEN_EMBD_WEIGHT):
        oversized_keys = [key for key in _TOKEN_LISTS if (model.metadata.get_length(key) or 0) > embedding.row_count]
        model.metadata |= {key: model.metadata[key][: embedding.row_count] for key in oversized_keys}


def _translate_gemma4(model: _GgufEditor) -> None:
    model.rename_tensors({"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"})
    if model.metadata.get(keys.TOKENIZER_MODEL) == "llama" and "tokenizer.ggml.merges" in model.metadata:
        model.metadata |= {keys.TOKENIZER_MODEL: "gemma4"}


def _translate_gpt_oss(model: _GgufEditor) -> None:
    model.rename_tensors(
        {
            "attn_out.weight": "attn_output.weight",
            "attn_out.bias": "attn_output.bias",
            "ffn_norm.weight": "post_attention_norm.weight",
            "attn_sinks": "attn_sinks.weight",
        }
    )
    for prefix, match in model.find_layer_tensors(_FUSED_EXPERTS):
        suffix = match[1]
        parts = split_gate_up(model.hparams, model.tensors.pop(f"{prefix}.{match[0]}"), suffix)
        model.tensors |= {f"{prefix}.ffn_{part}_exps.{suffix}": tensor for part, tensor in parts.items()}
    if down := model.tensors.get("blk.0.ffn_down_exps.weight"):
        model.set_default(keys.EXPERT_FEED_FORWARD_LENGTH, down.shape[-1])
    model.set_default(keys.ROPE_SCALING_TYPE, "yarn")
    model.set_default_pre_tokenizer("gpt-4o")


def _translate_mistral3(model: _GgufEditor) -> None:
    model.apply_aliases(
        {
            "rope.scaling.beta_fast": keys.YARN_BETA_FAST,
            "rope.scaling.beta_slow": keys.YARN_BETA_SLOW,
            "rope.scaling.mscale_all_dim": keys.YARN_LOG_MULTIPLIER,
            keys.ROPE_SCALING_BETA: keys.ATTENTION_TEMPERATURE_SCALE,
        }
    )
    if model.metadata.get(keys.TOKENIZER_MODEL) == "gpt2":
        model.set_default_pre_tokenizer("tekken")


def _translate_qwen_vl(model: _GgufEditor, default_sections: tuple[int, ...] = (24, 20, 20)) -> None:
    key = keys.ROPE_DIMENSION_SECTIONS
    sections = model.hparams.get(f"{key}|rope.mrope_section|mrope_sections", list(default_sections))
    if isinstance(sections, list) and len(sections) == 3:
        model.set_value(key, [*sections, 0])


def _translate_qwen35(model: _GgufEditor) -> None:
    _translate_qwen_vl(model, (11, 11, 10))
    _translate_delta_net(model)


def _translate_qwen4(model: _GgufEditor) -> None:
    _translate_qwen35(model)
    # With transformers 5.27, llama.cpp's converter writes zeros for all layers but an MTP layer. 4 is the default.
    ratios = model.hparams.get_int_list(keys.COMPRESS_RATIOS)
    if ratios and not any(ratios[: model.hparams.layer_count]):
        has_indexer = [f"blk.{layer}.indexer.k_proj.weight" in model.tensors for layer in range(len(ratios))]
        model.set_value(keys.COMPRESS_RATIOS, [(max(ratios) or 4) * flag for flag in has_indexer])


def _translate_qwen3_next(model: _GgufEditor) -> None:
    _translate_delta_net(model)
    for prefix, match in model.find_layer_tensors(_FUSED_QKVZ):
        fused = model.tensors.pop(f"{prefix}.{match[0]}")
        parts = split_qkvz_rows(model.hparams)
        model.tensors |= {f"{prefix}.{stem}.weight": views.take_rows(fused, rows) for stem, rows in parts.items()}


def _translate_delta_net(model: _GgufEditor) -> None:
    model.rename_tensors({"ssm_dt": "ssm_dt.bias"})
    key = keys.HEAD_COUNT_KV
    counts = model.hparams.get(key)
    if isinstance(counts, list):
        counts = [model.hparams.get_int(key, layer=layer, minimum=0) for layer in range(len(counts))]
        if 0 in counts:
            model.set_default(keys.RECURRENT_LAYERS, [count == 0 for count in counts])
        model.set_value(key, max(counts, default=0))


def _translate_sliding_rope(model: _GgufEditor) -> None:
    """Translate the RoPE keys of a model whose sliding-window layers have no YaRN scaling."""
    model.apply_aliases(
        {
            "rope.swa.dimension_count": keys.ROPE_DIMENSION_COUNT_SWA,
            f"rope.swa.freq_base|{keys.ROPE_FREQ_BASE}": keys.ROPE_FREQ_BASE_SWA,
            "rope.scaling.beta_fast": keys.YARN_BETA_FAST,
            "rope.scaling.beta_slow": keys.YARN_BETA_SLOW,
        }
    )
    # Ollama stores YaRN's whole attention factor under the key that llama.cpp multiplies it by.
    factor = model.hparams.get(keys.ROPE_SCALING_ATTN_FACTOR, 1.0)
    if model.hparams.get(keys.ROPE_SCALING_TYPE) == "yarn" and factor != 1:
        model.set_default(keys.YARN_ATTN_FACTOR, factor)
        model.set_value(keys.ROPE_SCALING_ATTN_FACTOR, 1.0)


def _translate_laguna(model: _GgufEditor) -> None:
    _translate_sliding_rope(model)
    model.rename_tensors({"attn_g.weight": "attn_gate.weight"})
    if model.hparams.get(keys.SLIDING_WINDOW):
        layers = range(min(model.hparams.layer_count, len(model.tensors)))
        model.set_default(keys.SLIDING_WINDOW_PATTERN, [layer % 4 != 0 for layer in layers])


def _translate_glm_ocr(model: _GgufEditor) -> None:
    _translate_qwen_vl(model, (16, 24, 24))
    model.set_default(keys.ROPE_DIMENSION_COUNT, model.hparams.get_head_size())
    model.rename_tensors(
        {
            "attn_out.weight": "attn_output.weight",
            "post_attn_norm.weight": "post_attention_norm.weight",
            "post_ffn_norm.weight": "post_ffw_norm.weight",
        }
    )
    for prefix, match in model.find_layer_tensors(_SEPARATE_GATE):
        if up := model.tensors.get(f"{prefix}.ffn_up.weight"):
            model.tensors[f"{prefix}.ffn_up.weight"] = views.concatenate(
                [model.tensors.pop(f"{prefix}.{match[0]}"), up]
            )
    if model.metadata.get(keys.TOKENIZER_PRE) == "llama-bpe":
        model.metadata |= {keys.TOKENIZER_PRE: "glm4"}


def _translate_starcoder2(model: _GgufEditor) -> None:
    model.set_default(keys.SLIDING_WINDOW, 4096)  # llama.cpp's converter drops it, and every released size has it


def _translate_deepseek2(model: _GgufEditor) -> None:
    """Older files describe the heads that latent attention expands to, and have one up-projection for K and V."""
    if any(name.endswith(".exp_probs_b.bias") for name in model.tensors):
        model.set_default(keys.EXPERT_GATING_FUNCTION, int(GatingFunction.SIGMOID))
    if keys.KEY_LENGTH_MLA not in model.hparams:
        model.apply_aliases({keys.KEY_LENGTH: keys.KEY_LENGTH_MLA, keys.VALUE_LENGTH: keys.VALUE_LENGTH_MLA})
        latent_size = model.hparams.get_int(keys.KV_LORA_RANK)
        model.set_value(keys.HEAD_COUNT_KV, 1)
        model.set_value(keys.KEY_LENGTH, latent_size + model.hparams.get_int(keys.ROPE_DIMENSION_COUNT))
        model.set_value(keys.VALUE_LENGTH, latent_size)
    for prefix, match in model.find_layer_tensors(_FUSED_KV_UP):
        fused = model.tensors.pop(f"{prefix}.{match[0]}")
        for mapping in split_kv_up_projection(model.hparams, f"{prefix}."):
            part = mapping.convert(fused)
            if part.type is not fused.type:  # the transpose dequantized it
                part = views.make_float_tensor(part.shape, part.origin, part.read_floats, keep_f32=False)
            model.tensors.setdefault(mapping.name, part)


def _translate_glm4_moe_lite(model: _GgufEditor) -> None:
    # This file's `key_length_mla` and `value_length_mla` are those of the latent, not of a head.
    stale_keys = (f"deepseek2.{key}" for key in (keys.KEY_LENGTH_MLA, keys.VALUE_LENGTH_MLA))
    model.metadata = model.metadata.without(*stale_keys) | {keys.TOKENIZER_PRE: "glm4"}
    _translate_deepseek2(model)


def _translate_nemotron_h(model: _GgufEditor) -> None:
    model.apply_aliases({"attention.layer_norm_epsilon": keys.RMS_EPSILON})
    model.rename_tensors(
        {"ffn_latent_in.weight": "ffn_latent_down.weight", "ffn_latent_out.weight": "ffn_latent_up.weight"}
    )
    for prefix, match in model.find_layer_tensors(_LATENT_DOWN):
        model.set_default(keys.MOE_LATENT_SIZE, model.tensors[f"{prefix}.{match[0]}"].shape[0])


def _translate_lfm2(model: _GgufEditor) -> None:
    """Ollama's files have another name for the output norm, and the MLP's size before LFM2 rounds it."""
    if keys.OUTPUT_NORM_WEIGHT not in model.tensors or "token_embd_norm.weight" in model.tensors:
        return
    model.rename_tensors({keys.OUTPUT_NORM_WEIGHT: "token_embd_norm.weight"})
    model.set_default_pre_tokenizer("lfm2")
    if gate := model.tensors.get("blk.0.ffn_gate.weight"):
        model.set_value(keys.FEED_FORWARD_LENGTH, gate.shape[0])


def _translate_bert(model: _GgufEditor) -> None:
    """llama.cpp's converter does not record the ReLU of DistilBERT's classifier. Only that model has no token types."""
    if keys.CLS_OUTPUT_WEIGHT in model.tensors and keys.TOKEN_TYPES_WEIGHT not in model.tensors:
        model.set_default(keys.CLASSIFIER_ACTIVATION, "relu")


def _translate_modern_bert(model: _GgufEditor) -> None:
    """llama.cpp's converter takes the config's `norm_eps` for that of an RMSNorm."""
    model.apply_aliases({keys.RMS_EPSILON: "attention.layer_norm_epsilon"})


_TRANSLATIONS: dict[str, Callable[[_GgufEditor], None]] = {
    "llama": _translate_llama,
    "phi3": _translate_phi3,
    "gemma2": _translate_gemma2,
    "gemma3": _translate_gemma3,
    "gemma4": _translate_gemma4,
    "gptoss": _translate_gpt_oss,
    "mistral3": _translate_mistral3,
    **dict.fromkeys(("qwen25vl", "qwen3vl", "qwen3vlmoe"), _translate_qwen_vl),
    **dict.fromkeys(("qwen35", "qwen35moe"), _translate_qwen35),
    "qwen3next": _translate_qwen3_next,
    "qwen4exp": _translate_qwen4,
    **dict.fromkeys(("olmo2", "olmo3"), _translate_sliding_rope),
    "laguna": _translate_laguna,
    "glmocr": _translate_glm_ocr,
    "deepseek2": _translate_deepseek2,
    "glm4moelite": _translate_glm4_moe_lite,
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), _translate_nemotron_h),
    **dict.fromkeys(("lfm2", "lfm2moe"), _translate_lfm2),
    "starcoder2": _translate_starcoder2,
    "bert": _translate_bert,
    "modern-bert": _translate_modern_bert,
}
