"""Detects a sliding window that a GGUF's converter dropped."""

from collections.abc import Mapping
from typing import Any

from puna.formats.gguf import keys
from puna.models.families import FAMILIES

# Released models whose GGUFs are known to lack the key: (name, architecture, window, identifying hyperparameters).
_WINDOWED_MODELS = (
    (
        "Mistral 7B v0.1",
        "llama",
        4096,
        {
            keys.BLOCK_COUNT: 32,
            keys.EMBEDDING_LENGTH: 4096,
            keys.FEED_FORWARD_LENGTH: 14336,
            keys.HEAD_COUNT_KV: 8,
            keys.ROPE_FREQ_BASE: 1e4,  # Later versions use 1e6 and full attention.
        },
    ),
    ("Phi-3 4k", "phi3", 2047, {keys.CONTEXT_LENGTH: 4096}),
)


def find_window_warning(metadata: Mapping[str, Any]) -> str | None:
    """Return a warning if the model should have a sliding window and `metadata` has no key for it.

    An explicit 0 declares full attention and gives no warning.
    """
    architecture = str(metadata.get(keys.ARCHITECTURE))
    key = f"{architecture}.{keys.SLIDING_WINDOW}"
    if key in metadata or architecture not in FAMILIES:
        return None
    attention = FAMILIES[architecture].attention
    if attention.sliding_window_pattern and not attention.optional_window:
        return _format_warning(key, f"{architecture} models use a sliding window", "SIZE")
    hyperparameters = {keys.ROPE_FREQ_BASE: 1e4} | {
        name.removeprefix(f"{architecture}."): metadata[name] for name in metadata if name.startswith(architecture)
    }
    context_length = hyperparameters.get(keys.CONTEXT_LENGTH)
    for name, model_architecture, window, expected in _WINDOWED_MODELS:
        is_match = model_architecture == architecture and expected.items() <= hyperparameters.items()
        if is_match and isinstance(context_length, int) and context_length > window:
            evidence = f"the hyperparameters match {name}, which uses a sliding window of {window} tokens"
            return _format_warning(key, evidence, str(window))
    return None


def _format_warning(key: str, evidence: str, window: str) -> str:
    return (
        f"{key} is missing, but {evidence}. puna uses full attention, so output beyond the window may be wrong. "
        f"Use the original safetensors, or run `puna repair FILE OUT --set {key}={window}` (0 means full attention)."
    )
