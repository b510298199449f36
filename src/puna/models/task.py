"""Detects whether a model generates, embeds or reranks. The server imports this, so it must not import NumPy."""

from collections.abc import Container
from enum import IntEnum
from typing import Literal

from puna.formats.gguf import keys
from puna.graph.model_graph import Task
from puna.models.families import FAMILIES
from puna.models.hparams import HParams

# The name of each task in `ModelInfo.kind` and in a model's `capabilities`.
TASK_CAPABILITIES: dict[Task, Literal["completion", "embedding", "rerank"]] = {
    Task.GENERATE: "completion",
    Task.EMBED: "embedding",
    Task.RANK: "rerank",
}


class PoolingType(IntEnum):
    """The values of GGUF's `pooling_type`."""

    NONE = 0
    MEAN = 1
    FIRST = 2
    LAST = 3
    RANK = 4


def detect_task(hparams: HParams, tensor_names: Container[str]) -> Task:
    """Return the task of any architecture, before or after `translate_legacy_gguf`."""
    pooling = get_pooling_type(hparams)
    has_classifier = keys.CLS_OUTPUT_WEIGHT in tensor_names
    has_only_pooler = keys.CLS_WEIGHT in tensor_names and pooling is PoolingType.NONE
    if pooling is PoolingType.RANK or has_classifier or has_only_pooler:
        return Task.RANK
    if is_ollama_gemma_embedding(hparams.architecture, tensor_names):
        return Task.EMBED
    return Task.GENERATE if pooling is PoolingType.NONE and is_causal(hparams) else Task.EMBED


def get_pooling_type(hparams: HParams) -> PoolingType:
    value = hparams.get_int(keys.POOLING_TYPE, 0, minimum=0)
    if value > max(PoolingType):
        raise hparams.make_invalid_value_error(keys.POOLING_TYPE, f"at most {max(PoolingType):d}")
    return PoolingType(value)


def is_causal(hparams: HParams) -> bool:
    family = FAMILIES.get(hparams.architecture)
    return (family is None or family.attention.causal) and bool(hparams.get(keys.ATTENTION_CAUSAL, True))


def is_ollama_gemma_embedding(architecture: str, tensor_names: Container[str]) -> bool:
    """Ollama stores EmbeddingGemma under the architecture of the generative model."""
    return architecture == "gemma3" and "dense.0.weight" in tensor_names
