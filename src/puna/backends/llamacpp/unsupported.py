"""Finds the model features that llama.cpp would load without an error, and then ignore or compute differently."""

from collections.abc import Iterator

import numpy as np

from puna.checkpoint import Checkpoint
from puna.formats.gguf import keys
from puna.graph.model_graph import ModelGraph, Task
from puna.graph.ops import Attention, MoE
from puna.models.families import FAMILIES
from puna.models.hparams import HParams
from puna.models.layers.activation import ACTIVATION_KEY, parse_activation
from puna.models.layers.output_heads import POOLING_STEPS_KEY
from puna.models.layers.rope import ROPE_LONG_FACTORS, ROPE_SHORT_FACTORS
from puna.models.sentence_prompts import INCLUDE_PROMPT_KEY

# llama.cpp reads `expert_weights_norm` and `expert_weights_scale` only for these architectures.
_CONFIGURABLE_ROUTING = ("flint", "laguna", "deepseek2", "nemotron_h_moe")
_CLASSIFIER_ACTIVATIONS = ("gelu", "silu", "tanh")


def find_unsupported_in_header(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield the unsupported features that can be detected without a graph, for any architecture."""
    # llama.cpp selects the factors by its total cache size, which changes here while sequences are running.
    short, long = (checkpoint.tensors.get(name) for name in (ROPE_SHORT_FACTORS, ROPE_LONG_FACTORS))
    if short and long and not np.array_equal(short.read_floats(), long.read_floats()):
        yield "two sets of LongRoPE factors"
    hparams = HParams(checkpoint.metadata, checkpoint.origin)
    if not hparams.get(INCLUDE_PROMPT_KEY, True):
        yield "pooling without the prompt"
    if any(step != "normalize" for step in hparams.get_string_list(POOLING_STEPS_KEY)):
        yield "Dense modules"


def ignores_sliding_window(graph: ModelGraph, architecture: str) -> bool:
    """llama.cpp implements a sliding window only for the architectures in which every model has one."""
    windows = (op.sliding_window for op in graph.ops if isinstance(op, Attention))
    is_windowed = any(window and window < graph.context_length for window in windows)
    if architecture == "exaone4":  # llama.cpp enables its window only in the model of 64 layers
        return is_windowed and len({op.layer_index for op in graph.ops} - {None}) != 64
    return is_windowed and not FAMILIES[architecture].attention.sliding_window_pattern


def _ignores_moe_settings(op: MoE, architecture: str) -> bool:
    feed_forward = FAMILIES[architecture].feed_forward
    if architecture in _CONFIGURABLE_ROUTING:
        return False
    return (op.renormalize, op.swiglu_limit, op.routing.scale) != (
        feed_forward.renormalize,
        feed_forward.swiglu_limit,
        1,
    )


def find_unsupported_features(graph: ModelGraph, checkpoint: Checkpoint) -> Iterator[str]:
    """Yield a description of each unsupported feature, for an architecture that puna declares."""
    yield from find_unsupported_in_header(checkpoint)
    hparams = HParams(checkpoint.metadata, checkpoint.origin)
    feed_forward = FAMILIES[checkpoint.architecture].feed_forward
    if ignores_sliding_window(graph, checkpoint.architecture):
        yield "sliding window"
    for op in graph.ops:
        if isinstance(op, Attention) and op.causal and graph.task is Task.RANK:
            yield "causal reranking head"
        elif isinstance(op, Attention) and op.relative_bias:
            yield "relative position bias"
        elif isinstance(op, MoE) and _ignores_moe_settings(op, checkpoint.architecture):
            yield "MoE settings"
    if checkpoint.architecture == "qwen4exp":
        # It implements only the form of Qwen3.8-Flash-Next.
        if keys.SSM_GATE_ACTIVATION in hparams or not hparams.get(keys.EXPERT_COUNT):
            yield "dense MLP or SiLU output gate"
        if len(hparams.get_int_list(keys.PLE_LAYERS)) > 1:
            yield "n-gram embeddings in several layers"
    if ACTIVATION_KEY in hparams:
        activation = parse_activation(hparams.get_string(ACTIVATION_KEY), checkpoint.origin)
        if activation is not feed_forward.activation:
            yield "activation"
    if hparams.get(keys.CLASSIFIER_ACTIVATION, "tanh") not in _CLASSIFIER_ACTIVATIONS:
        yield "classifier activation"
    has_dense_weights = any(name.startswith("dense_") for name in checkpoint.tensors)
    if has_dense_weights and POOLING_STEPS_KEY not in hparams:  # a file with that key is reported above
        yield "Dense modules"
