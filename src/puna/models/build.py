"""Builds the graph of a model's forward pass from its GGUF metadata and tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from puna.formats.gguf import keys
from puna.formats.tensor import Tensor
from puna.graph.liveness import insert_output_gather
from puna.graph.model_graph import HIDDEN, ModelGraph, Task
from puna.graph.ops import Elementwise, Embed, Linear, Norm, Normalize
from puna.models.builder import GraphBuilder
from puna.models.family import NormLayout, PositionEncoding
from puna.models.hadamard import insert_hadamard_transforms
from puna.models.hparams import MAX_INT_VALUE
from puna.models.layers.activation import get_activation
from puna.models.layers.hyper_connections import add_hyper_connection, add_output_mix, add_stream_expansion
from puna.models.layers.mlp import add_mlp
from puna.models.layers.moe import add_moe, is_moe_layer
from puna.models.layers.ngram_embedding import add_ngram_embedding
from puna.models.layers.output_heads import HEAD_BUILDERS
from puna.models.layers.rope import ORIGINAL_CONTEXT_KEY, ROPE_LONG_FACTORS
from puna.models.layers.token_mixer import add_token_mixer
from puna.models.task import detect_task


def build_graph(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> ModelGraph:
    """Raise a `PunaError` for an unknown architecture, or a missing, unexpected or wrongly shaped tensor."""
    builder = GraphBuilder(metadata, tensors)
    task = detect_task(builder.hparams, tensors)
    _add_embeddings(builder)
    layer_inputs = _add_per_layer_inputs(builder)
    for layer in range(builder.hparams.layer_count):
        builder.layer_index = layer
        add_layer(builder, layer, layer_inputs)
    builder.layer_index = None
    output = HEAD_BUILDERS[task](builder, _add_output_norm(builder))
    builder.require_all_used()
    builder.require_consistent_biases()
    insert_hadamard_transforms(builder, metadata)

    ops = insert_output_gather(builder.ops) if task is Task.GENERATE else tuple(builder.ops)
    long_rope_threshold = builder.hparams.get_int(ORIGINAL_CONTEXT_KEY) if ROPE_LONG_FACTORS in tensors else None
    return ModelGraph(ops, builder.buffer_widths, output, _get_context_length(builder), long_rope_threshold, task)


def add_layer(builder: GraphBuilder, layer: int, layer_inputs: str | None = None) -> None:
    _add_layer(builder, layer)
    _add_layer_epilogue(builder, layer, layer_inputs)


def _add_embeddings(builder: GraphBuilder) -> None:
    family = builder.family
    hparams = builder.hparams
    hidden_size = builder.hidden_size

    def require_table(stem: str, row_count: int | None = None) -> str:
        name = f"{stem}.weight"
        return builder.require_tensor(name, row_count or builder.get_shape(name)[0], hidden_size)

    scale = hidden_size**0.5 if family.scaled_embedding else hparams.get_float("embedding_scale", 0.0) or 1.0
    builder.add_ops(Embed(HIDDEN, require_table("token_embd"), scale=scale))
    if family.attention.positions is PositionEncoding.LEARNED:
        positions = require_table("position_embd", hparams.get_int(keys.CONTEXT_LENGTH))
        builder.add_ops(Embed(HIDDEN, positions, Embed.IndexBy.POSITION, accumulate=True))
    if not family.attention.causal and builder.has_weight("token_types"):
        token_types = require_table("token_types", builder.tensors[keys.TOKEN_TYPES_WEIGHT].row_count)
        builder.add_ops(Embed(HIDDEN, token_types, Embed.IndexBy.TOKEN_TYPE, accumulate=True))
    if family.weightless_embedding_norm:
        builder.add_ops(Normalize(HIDDEN, HIDDEN, Norm(builder.epsilon)))
    if family.embedding_norm:
        builder.add_ops(Normalize(HIDDEN, HIDDEN, builder.require_norm("token_embd_norm")))
    if family.norm_layout is NormLayout.HYPER_CONNECTIONS:
        add_stream_expansion(builder)


def _add_output_norm(builder: GraphBuilder) -> Norm | None:
    """Return the norm that the output head applies to `HIDDEN`, after adding any ops that replace it."""
    if builder.family.norm_layout is NormLayout.HYPER_CONNECTIONS:
        add_output_mix(builder)
        return None
    is_normed = builder.family.norm_layout is NormLayout.POST_NORM
    return None if is_normed else builder.require_norm(builder.family.output_norm_name)


def _add_per_layer_inputs(builder: GraphBuilder) -> str | None:
    """Add Gemma 4's per-layer embeddings, if the model has them. Return their buffer, with one slice per layer."""
    size = builder.hparams.get_int(keys.PER_LAYER_INPUT_LENGTH, 0, minimum=0)
    if not size or keys.PLE_LAYERS in builder.hparams:  # n-gram embeddings use the same key
        return None
    total_size = size * builder.hparams.layer_count
    inputs = builder.declare_buffer("layer_inputs", total_size)
    projection = builder.require_linear("per_layer_model_proj", total_size, builder.hidden_size)
    builder.add_ops(
        Linear(HIDDEN, ((inputs, projection),), scale=builder.hidden_size**-0.5),
        Normalize(inputs, inputs, builder.require_norm("per_layer_proj_norm", size), group_size=size),
    )
    if builder.family.per_layer_token_embedding:
        table_name = keys.PER_LAYER_TOKEN_EMBD_WEIGHT
        row_count = max(builder.get_shape(table_name)[0], builder.get_shape(keys.TOKEN_EMBD_WEIGHT)[0])
        table = builder.require_tensor(table_name, row_count, total_size)
        builder.add_ops(Embed(inputs, table, scale=size**0.5, accumulate=True))
    return inputs


def _get_norm_layout(builder: GraphBuilder) -> NormLayout:
    if builder.family.fallback_norm_layout:
        norm_name, layout = builder.family.fallback_norm_layout
        if not builder.has_weight(f"{keys.format_layer_name(0)}.{norm_name}"):
            return layout
    return builder.family.norm_layout


def _add_layer(builder: GraphBuilder, layer: int) -> None:
    """Add one transformer block: a token mixer and a feed-forward block, with the family's norms and residuals."""
    prefix = keys.format_layer_name(layer)
    layout = _get_norm_layout(builder)
    if layout is NormLayout.ONE_BLOCK:
        _add_one_block_layer(builder, layer)
        return
    if layout is NormLayout.HYPER_CONNECTIONS:
        _add_hyper_connected_layer(builder, layer)
        return
    mixer_source = source = HIDDEN
    norm = None
    if layout is NormLayout.PARALLEL:
        source = builder.declare_buffer("normed", builder.hidden_size)
        builder.add_ops(Normalize(HIDDEN, source, builder.require_norm(f"{prefix}.attn_norm")))
        if builder.has_weight(f"{keys.format_layer_name(0)}.attn_norm_2"):
            norm = builder.require_norm(f"{prefix}.attn_norm_2")
        else:
            mixer_source = source
    has_input_norms = layout in (NormLayout.PRE_NORM, NormLayout.SANDWICH)
    if has_input_norms and not (layer == 0 and builder.family.omits_first_norm):
        norm = builder.require_norm(f"{prefix}.attn_norm")
    # A branch norm applies to a block's output before it is added to the residual stream.
    has_branch_norms = layout in (NormLayout.SANDWICH, NormLayout.BRANCH_OUTPUT)
    target = builder.declare_buffer("branch", builder.hidden_size) if has_branch_norms else HIDDEN
    accumulate = target == HIDDEN

    def add_post_norm(branch_norm_name: str, post_norm_name: str) -> None:
        if has_branch_norms:
            branch_norm = builder.require_norm(f"{prefix}.{branch_norm_name}")
            epsilon = builder.family.branch_norm_epsilon or branch_norm.epsilon
            builder.add_ops(Normalize(target, HIDDEN, replace(branch_norm, epsilon=epsilon), accumulate=True))
        elif layout is NormLayout.POST_NORM:
            builder.add_ops(Normalize(HIDDEN, HIDDEN, builder.require_norm(f"{prefix}.{post_norm_name}")))

    add_token_mixer(builder, layer, mixer_source, norm, target, accumulate)
    add_post_norm("post_attention_norm", "attn_output_norm")
    norm = builder.require_norm(f"{prefix}.{builder.family.feed_forward.norm_name}") if has_input_norms else None
    _add_feed_forward(builder, layer, source, norm, target, accumulate)
    add_post_norm("post_ffw_norm", "layer_output_norm")


def _add_one_block_layer(builder: GraphBuilder, layer: int) -> None:
    has_feed_forward = builder.hparams.get_int(keys.FEED_FORWARD_LENGTH, layer=layer, minimum=0) > 0
    add_block = _add_feed_forward if has_feed_forward else add_token_mixer
    add_block(builder, layer, HIDDEN, builder.require_norm(f"{keys.format_layer_name(layer)}.attn_norm"), HIDDEN, True)


def _add_hyper_connected_layer(builder: GraphBuilder, layer: int) -> None:
    add_ngram_embedding(builder, layer)
    with add_hyper_connection(builder, layer, "hc_attn") as target:
        add_token_mixer(builder, layer, HIDDEN, None, target, accumulate=False)
    with add_hyper_connection(builder, layer, "hc_ffn") as target:
        _add_feed_forward(builder, layer, HIDDEN, None, target, accumulate=False)


def _add_feed_forward(
    builder: GraphBuilder, layer: int, source: str, norm: Norm | None, target: str, accumulate: bool
) -> None:
    add_block = add_moe if is_moe_layer(builder, layer) else add_mlp
    add_block(builder, layer, source, norm, target, accumulate)


def _add_layer_epilogue(builder: GraphBuilder, layer: int, layer_inputs: str | None) -> None:
    """Add Gemma 4's per-layer input branch and output scale, if the model has them."""
    prefix = keys.format_layer_name(layer)
    hidden_size = builder.hidden_size
    if layer_inputs:
        size = builder.buffer_widths[layer_inputs] // builder.hparams.layer_count
        gated = builder.declare_buffer("layer_input", size)
        branch = builder.declare_buffer("branch", hidden_size)
        scale = 0.5**0.5 if builder.family.per_layer_token_embedding else 1.0  # for the sum of two inputs
        builder.add_ops(
            Linear(HIDDEN, ((gated, builder.require_linear(f"{prefix}.inp_gate", size, hidden_size)),)),
            Elementwise(
                gated, gated, get_activation(builder), scale=scale, factor=layer_inputs, factor_offset=layer * size
            ),
            Linear(gated, ((branch, builder.require_linear(f"{prefix}.proj", hidden_size, size)),)),
            Normalize(branch, HIDDEN, builder.require_norm(f"{prefix}.post_norm"), accumulate=True),
        )
    if builder.has_weight(f"{prefix}.layer_output_scale"):
        (output_scale,) = builder.read_values(f"{prefix}.layer_output_scale.weight", 1)
        builder.add_ops(Elementwise(HIDDEN, HIDDEN, scale=float(output_scale)))


def _get_context_length(builder: GraphBuilder) -> int:
    hparams = builder.hparams
    length = hparams.get_int(keys.CONTEXT_LENGTH)
    if hparams.get(keys.ROPE_SCALING_TYPE) == "yarn" and ORIGINAL_CONTEXT_KEY in hparams:
        # Users add YaRN to a config to extend the context, and leave `context_length` unchanged.
        scaled_length = hparams.get_int(ORIGINAL_CONTEXT_KEY) * hparams.get_float(keys.ROPE_SCALING_FACTOR, 1.0)
        length = max(length, int(min(scaled_length, MAX_INT_VALUE)))
    if hparams.get_float(keys.ATTENTION_TEMPERATURE_SCALE, 0.0):
        # Ministral 3 scales attention by position beyond its original context length. No op implements that.
        length = min(length, hparams.get_int(ORIGINAL_CONTEXT_KEY))
    return min(length, hparams.get_int(keys.MAX_INPUT_LENGTH, length))
