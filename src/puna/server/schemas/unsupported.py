"""Other servers' request fields that affect the output, each with a test for its no-op values.

A route that does not declare one of these fields rejects any other value of it. Fields that cannot affect the output
(`user`, `metadata`, `store`, `priority`, `cache_prompt`) are not listed, and neither are parameters that only tune a
listed feature (`mirostat_tau`, `dry_base`, `length_penalty`).
"""

from collections.abc import Callable, Mapping
from typing import Any

NoOpTests = Mapping[str, Callable[[Any], bool]]

_SAMPLER_ORDER = ("penalties", "top_k", "typ_p", "top_p", "min_p", "temperature")
_SAMPLER_ALIASES = {"typical_p": "typ_p", "temp": "temperature"}


def allow_values(*values: Any) -> Callable[[Any], bool]:
    return lambda value: value in values


def _allow_at_most(maximum: int) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, int | float) and value <= maximum


def _is_default_sampler_order(names: Any) -> bool:
    if not isinstance(names, list):
        return False
    canonical_names = (_SAMPLER_ALIASES.get(str(name), name) for name in names)
    return tuple(name for name in canonical_names if name in _SAMPLER_ORDER) == _SAMPLER_ORDER


def allow_disabled(*names: str) -> dict[str, Callable[[Any], bool]]:
    """Return tests for fields that have no effect only when false or 0."""
    return dict.fromkeys(names, allow_values(False))


GENERATION: NoOpTests = {
    # Implemented on some routes only.
    **allow_disabled("tools", "format", "logprobs", "echo", "documents", "suffix", "template"),
    **allow_disabled("system", "instructions", "output_config", "output_format"),
    "response_format": allow_values({"type": "text"}),
    "n": allow_values(1),
    "best_of": allow_values(1),
    # Ollama.
    **allow_disabled("images", "width", "height", "steps"),
    # OpenAI and Anthropic.
    **allow_disabled("audio", "functions", "web_search_options", "moderation", "container", "mcp_servers"),
    **allow_disabled("previous_response_id", "conversation", "background", "thread", "compaction"),
    "function_call": allow_values("none", "auto"),
    "modalities": allow_values(["text"]),
    "verbosity": allow_values("medium"),
    # vLLM and SGLang.
    **allow_disabled("use_beam_search", "allowed_token_ids", "bad_words", "logits_processors", "watermarking"),
    **allow_disabled("repetition_detection", "vllm_xargs", "prompt_embeds", "chat_template", "logprob_token_ids"),
    **allow_disabled("return_token_ids", "return_tokens_as_token_ids", "return_prompt_text", "structural_tag"),
    **allow_disabled("guided_whitespace_pattern", "lora_path", "custom_logit_processor", "stop_regex", "no_stop_trim"),
    **allow_disabled("truncate_prompt_tokens"),
    "prompt_logprobs": allow_values(),
    "add_special_tokens": allow_values(False),
    # llama-server, and the samplers of servers derived from it.
    **allow_disabled("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"),
    **allow_disabled("n_probs", "post_sampling_probs", "n_indent", "n_discard", "grammar_lazy", "lora"),
    **allow_disabled("no_repeat_ngram_size", "image_data"),
    "n_cmpl": allow_values(1),
    "tfs_z": allow_values(0, 1),
    "min_keep": _allow_at_most(1),
    "top_n_sigma": _allow_at_most(0),
    "t_max_predict_ms": _allow_at_most(0),
    "adaptive_target": lambda value: isinstance(value, int | float) and value < 0,
    "samplers": _is_default_sampler_order,
    "reasoning_format": allow_values("auto", "deepseek", "parsed"),
}

POOLING: NoOpTests = {
    **allow_disabled("images", "messages", "instruction", "task", "input_type", "late_chunking"),
    **allow_disabled("truncate_prompt_tokens", "max_tokens_per_doc", "max_tokens_per_query", "chat_template_kwargs"),
    **dict.fromkeys(("normalize", "normalized", "use_activation", "add_special_tokens"), allow_values(True)),
    "embd_normalize": allow_values(2),
    "embed_dtype": allow_values("float32"),
    "endianness": allow_values("native", "little"),
    "max_chunks_per_doc": allow_values(1),
    "rank_fields": allow_values(["text"]),
    "raw_scores": allow_values(False),
}
