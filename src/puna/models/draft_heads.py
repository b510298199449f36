"""Builds draft heads: multi-token prediction (MTP) layers in llama.cpp's layout, and Gemma 4's assistant."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from puna.errors import ModelFileError, UnsupportedError
from puna.formats.gguf import keys
from puna.formats.tensor import Tensor
from puna.graph.attention_ops import LatentAttention, SelectKeyBlocks, SparseAttention
from puna.graph.draft_head import (
    FINAL_HIDDEN,
    PREVIOUS_HIDDEN,
    Concatenate,
    DraftHead,
    DraftHeadGraph,
    attach_draft_head,
    find_lm_head,
)
from puna.graph.model_graph import HIDDEN, ModelGraph
from puna.graph.ops import Attention, Elementwise, Embed, HadamardTransform, Linear, Normalize, Op, StridedSlice
from puna.models.build import add_layer
from puna.models.builder import GraphBuilder, get_origin
from puna.models.family import NormLayout
from puna.models.hparams import MTP_LAYER_COUNT_KEY, HParams
from puna.models.layers.hyper_connections import STREAMS, add_output_mix

ASSISTANT_ARCHITECTURE = "gemma4-assistant"
ASSISTANT_TARGET_ARCHITECTURE = "gemma4"
MIN_REDUCED_VOCABULARY_SIZE = 16384
_VOCABULARY_REDUCTION = 4  # the reduced LM head has this fraction of the rows
_ASSISTANT_PREFIX = "assistant."  # for its tensors and buffers, whose names its target model also uses

type Tensors = Mapping[str, Tensor]


def has_draft_head(metadata: Mapping[str, Any], tensors: Tensors) -> bool:
    """Whether the file is a Gemma 4 assistant or has an MTP layer, with or without the rest of its model."""
    return metadata.get(keys.ARCHITECTURE) == ASSISTANT_ARCHITECTURE or any(".nextn." in name for name in tensors)


def is_standalone_head(metadata: Mapping[str, Any], tensors: Tensors) -> bool:
    """Whether the file has a draft head and no complete model."""
    is_assistant = metadata.get(keys.ARCHITECTURE) == ASSISTANT_ARCHITECTURE
    has_first_layer = any(keys.parse_layer_index(name) == 0 for name in tensors)
    return is_assistant or (has_draft_head(metadata, tensors) and not has_first_layer)


def build_draft_head_graph(
    graph: ModelGraph, tensors: Tensors, head_metadata: Mapping[str, Any], head_tensors: Tensors
) -> tuple[DraftHeadGraph, Tensors]:
    """Return `graph` and `tensors` extended by the draft head in `head_tensors`, which may be `tensors` itself.

    Raise a `PunaError` if the head is unsupported, or does not fit the model.
    """
    if keys.HADAMARD_VERSION in head_metadata or any(isinstance(op, HadamardTransform) for op in graph.ops):
        raise UnsupportedError(f"{get_origin(head_tensors)}: a draft head cannot use Hadamard-folded weights.")
    if head_metadata.get(keys.ARCHITECTURE) == ASSISTANT_ARCHITECTURE:
        return _build_assistant(graph, tensors, head_metadata, head_tensors)
    return _build_mtp_head(graph, tensors, head_metadata, head_tensors)


def rename_architecture(metadata: Mapping[str, Any], architecture: str) -> dict[str, Any]:
    """Return the hyperparameters of `metadata` under another architecture's key prefix."""
    prefix = f"{metadata[keys.ARCHITECTURE]}."
    renamed = {
        f"{architecture}.{key.removeprefix(prefix)}": metadata[key] for key in metadata if key.startswith(prefix)
    }
    return {keys.ARCHITECTURE: architecture} | renamed


def _build_mtp_head(
    graph: ModelGraph, tensors: Tensors, head_metadata: Mapping[str, Any], head_tensors: Tensors
) -> tuple[DraftHeadGraph, Tensors]:
    """Use the first MTP layer for every draft position, with the target model's embedding and LM head."""
    hparams = HParams(head_metadata, get_origin(head_tensors))
    layer = hparams.layer_count
    prefix = keys.format_layer_name(layer)
    if any(op.layer_index == layer for op in graph.ops):
        raise ModelFileError(f"{hparams.origin}: this MTP head is for a model of {layer} layers. Use the model's own.")
    layer_tensors = {name: tensor for name, tensor in head_tensors.items() if keys.parse_layer_index(name) == layer}
    tensors = {**tensors, **layer_tensors}
    metadata = rename_architecture(head_metadata, hparams.architecture)
    # The MTP layer is built as the last layer of a model, with attention and its own KV cache.
    overrides = {
        keys.BLOCK_COUNT: layer + 1,
        MTP_LAYER_COUNT_KEY: 0,
        keys.SHARED_KV_LAYERS: 0,
        keys.RECURRENT_LAYERS: [False] * (layer + 1),
    }
    metadata |= {f"{hparams.architecture}.{key}": value for key, value in overrides.items()}
    builder = _create_builder(graph, metadata, tensors)
    builder.buffer_widths = graph.buffer_widths | builder.buffer_widths
    first_index = len(builder.ops)
    embedding = _add_head_embedding(builder, graph, tensors)
    builder.add_ops(Normalize(embedding, embedding, builder.require_norm(f"{prefix}.nextn.enorm")))
    has_streams = builder.family.norm_layout is NormLayout.HYPER_CONNECTIONS
    add_mtp_layer = _add_hyper_connected_mtp_layer if has_streams else _add_mtp_layer
    lm_head_source = add_mtp_layer(builder, layer, embedding)
    # These duplicate the target model's.
    builder.ignore_tensors(f"{prefix}.nextn.embed_tokens.weight", f"{prefix}.nextn.shared_head_head.weight")
    builder.ignore_tensors(*(tensors.keys() - layer_tensors.keys()))
    builder.require_all_used()

    ops = tuple(map(_use_token_positions, builder.ops[first_index:]))
    cache_ops = _select_cache_ops(ops, hparams.origin)
    lm_head = replace(find_lm_head(graph), source=lm_head_source, norm=None)
    head = DraftHead(ops, lm_head, _build_reduced_lm_head(builder, lm_head), cache_ops)
    return attach_draft_head(graph, head, builder.buffer_widths, STREAMS if has_streams else None), tensors


def _add_mtp_layer(builder: GraphBuilder, layer: int, embedding: str) -> str:
    """Add the ops from `embedding` and PREVIOUS_HIDDEN to FINAL_HIDDEN. Return the buffer that the LM head reads."""
    prefix = f"{keys.format_layer_name(layer)}.nextn"
    if builder.family.norm_layout is NormLayout.ONE_BLOCK:  # unlike the model's layers, this one has both blocks
        feed_forward = replace(builder.family.feed_forward, norm_name="post_attention_norm")
        builder.family = replace(builder.family, norm_layout=NormLayout.PRE_NORM, feed_forward=feed_forward)
    normed = builder.declare_buffer("normed_hidden", builder.hidden_size)
    builder.add_ops(Normalize(PREVIOUS_HIDDEN, normed, builder.require_norm(f"{prefix}.hnorm")))
    _add_input_projection(builder, f"{prefix}.eh_proj", (embedding, normed))
    add_layer(builder, layer)
    norm_stem = f"{prefix}.shared_head_norm"
    norm = builder.require_norm(norm_stem if builder.has_weight(norm_stem) else "output_norm")
    builder.add_ops(Normalize(HIDDEN, FINAL_HIDDEN, norm))
    return FINAL_HIDDEN


def _add_hyper_connected_mtp_layer(builder: GraphBuilder, layer: int, embedding: str) -> str:
    """Like `_add_mtp_layer`, but the hidden state is all residual streams. Each is projected with the embedding."""
    prefix = f"{keys.format_layer_name(layer)}.nextn"
    hidden_size = builder.hidden_size
    width = builder.buffer_widths[STREAMS]
    builder.buffer_widths |= dict.fromkeys((PREVIOUS_HIDDEN, FINAL_HIDDEN), width)
    normed = builder.declare_buffer("normed_streams", width)
    builder.add_ops(Normalize(PREVIOUS_HIDDEN, normed, builder.require_norm(f"{prefix}.hnorm", width), hidden_size))
    streams = tuple(
        builder.declare_buffer(f"draft_stream{index}", hidden_size) for index in range(width // hidden_size)
    )
    for index, stream in enumerate(streams):
        builder.add_ops(StridedSlice(normed, stream, index * hidden_size, hidden_size, hidden_size))
        _add_input_projection(builder, f"{prefix}.eh_proj", (embedding, stream), stream)
    builder.add_ops(Concatenate(streams, STREAMS))
    add_layer(builder, layer)
    builder.add_ops(Elementwise(STREAMS, FINAL_HIDDEN))
    add_output_mix(builder, f"{prefix}.hc_head")
    return HIDDEN


def _select_cache_ops(ops: tuple[Op, ...], origin: str) -> tuple[Op, ...]:
    """Return the prefix of an MTP head's `ops` that fills its KV cache, and that of any indexer."""
    indices = [index for index, op in enumerate(ops) if op.state_spec and not isinstance(op, SelectKeyBlocks)]
    attention = ops[indices[0]] if len(indices) == 1 else None
    if not isinstance(attention, Attention | LatentAttention | SparseAttention):
        raise UnsupportedError(f"{origin}: only an MTP head with one attention layer is supported.")
    store_op = replace(attention, stores_only=True) if isinstance(attention, Attention) else attention
    return (*ops[: indices[0]], store_op)


def _build_reduced_lm_head(builder: GraphBuilder, lm_head: Linear) -> Linear | None:
    """The LM head is most of the weights that an MTP step reads."""
    ((logits, matrix),) = lm_head.outputs
    row_count = builder.buffer_widths[logits] // _VOCABULARY_REDUCTION
    if row_count < MIN_REDUCED_VOCABULARY_SIZE:
        return None
    reduced_logits = builder.declare_buffer("reduced_logits", row_count)
    return replace(lm_head, outputs=((reduced_logits, replace(matrix, rows=range(row_count))),))


def _build_assistant(
    graph: ModelGraph, tensors: Tensors, head_metadata: Mapping[str, Any], head_tensors: Tensors
) -> tuple[DraftHeadGraph, Tensors]:
    """Each layer has only queries, and attends to the target model's last KV cache of the same attention type."""
    metadata = rename_architecture(head_metadata, ASSISTANT_TARGET_ARCHITECTURE)
    metadata.pop(f"{ASSISTANT_TARGET_ARCHITECTURE}.{MTP_LAYER_COUNT_KEY}", None)
    layer_count = HParams(metadata, get_origin(head_tensors)).layer_count
    metadata[f"{ASSISTANT_TARGET_ARCHITECTURE}.{keys.SHARED_KV_LAYERS}"] = layer_count
    builder = _create_builder(graph, metadata, head_tensors)
    embedding = _add_head_embedding(builder, graph, tensors)
    embed_op = builder.ops.pop()  # it names the target model's table, so it is not renamed
    first_index = len(builder.ops)
    _add_input_projection(builder, "nextn.pre_projection", (embedding, PREVIOUS_HIDDEN))
    for layer in range(layer_count):
        add_layer(builder, layer)
    target_hidden_size = builder.buffer_widths[FINAL_HIDDEN]
    projection = builder.require_linear("nextn.post_projection", target_hidden_size, builder.hidden_size)
    builder.add_ops(
        Normalize(HIDDEN, HIDDEN, builder.require_norm("output_norm")), Linear(HIDDEN, ((FINAL_HIDDEN, projection),))
    )
    # All logits are computed, so the clusters that would select a subset of them are not needed.
    builder.ignore_tensors(*(name for name in head_tensors if name.startswith("masked_embd")))
    stem = "output" if builder.has_weight("output") else "token_embd"
    matrix = builder.require_linear(stem, graph.buffer_widths[graph.output_buffer], builder.hidden_size)
    builder.ignore_tensors(keys.TOKEN_EMBD_WEIGHT)
    builder.require_all_used()

    shared_buffers = {embedding, PREVIOUS_HIDDEN, FINAL_HIDDEN}
    own_names = (*head_tensors, *(builder.buffer_widths.keys() - shared_buffers))
    new_names = {name: _ASSISTANT_PREFIX + name for name in own_names}
    ops = _rename_operands(tuple(map(_use_draft_position, builder.ops[first_index:])), new_names)
    lm_head = _rename_operands(Linear(HIDDEN, ((graph.output_buffer, matrix),)), new_names)
    buffer_widths = {new_names.get(name, name): width for name, width in builder.buffer_widths.items()}
    renamed_tensors = {new_names[name]: tensor for name, tensor in head_tensors.items()}
    return attach_draft_head(graph, DraftHead((embed_op, *ops), lm_head), buffer_widths), {**tensors, **renamed_tensors}


def _create_builder(graph: ModelGraph, metadata: Mapping[str, Any], tensors: Tensors) -> GraphBuilder:
    """Return a builder that starts with the stateful ops of `graph`, so that it knows their KV caches."""
    builder = GraphBuilder(metadata, tensors)
    builder.ops = [op for op in graph.ops if op.state_spec]
    return builder


def _add_head_embedding(builder: GraphBuilder, graph: ModelGraph, tensors: Tensors) -> str:
    """Declare the head's hidden state buffers, and return one with the target model's token embedding."""
    target_embed = next(op for op in graph.ops if isinstance(op, Embed))
    width = tensors[target_embed.table].shape[-1]
    embedding = "draft_embedding"
    builder.buffer_widths |= dict.fromkeys((embedding, PREVIOUS_HIDDEN, FINAL_HIDDEN), width)
    builder.add_ops(Embed(embedding, target_embed.table, scale=target_embed.scale))
    return embedding


def _add_input_projection(builder: GraphBuilder, stem: str, sources: tuple[str, ...], target: str = HIDDEN) -> None:
    width = sum(builder.buffer_widths[source] for source in sources)
    inputs = builder.declare_buffer("draft_inputs", width)
    matrix = builder.require_linear(stem, builder.hidden_size, width)
    builder.add_ops(Concatenate(sources, inputs), Linear(inputs, ((target, matrix),)))


def _use_token_positions(op: Op) -> Op:
    """An MTP head treats an image's tokens as text. That can only lower the acceptance rate."""
    if not isinstance(op, Attention):
        return op
    # The entry at position 0 has no previous hidden state, so the runner's key span excludes it.
    has_span = op.sliding_window is None
    return replace(op, rope=op.rope and replace(op.rope, axes=None), causal=not has_span, uses_key_spans=has_span)


def _use_draft_position(op: Op) -> Op:
    """The assistant's query has a position after its last key's, which it reads from the first M-RoPE axis."""
    if not isinstance(op, Attention) or op.rope is None:
        return op
    return replace(op, rope=replace(op.rope, axes=(0,) * len(op.rope.frequencies)), uses_key_spans=False)


def _rename_operands[T](value: T, new_names: Mapping[str, str]) -> T:
    """Return `value`, an op or a tuple of ops, with the buffers and tensors in `new_names` renamed."""
    renamed: Any = value
    if isinstance(value, str):
        renamed = new_names.get(value, value)
    elif isinstance(value, tuple):
        renamed = tuple(_rename_operands(item, new_names) for item in value)
    elif is_dataclass(value) and not isinstance(value, type):
        changes = {field.name: _rename_operands(getattr(value, field.name), new_names) for field in fields(value)}
        renamed = replace(value, **changes)
    return renamed  # type: ignore[no-any-return]
