"""Qwen 4's per-layer embedding (PLE): hashed n-gram embeddings, gated by each residual stream and added to it."""

from puna.formats.gguf import keys
from puna.graph.ops import Activation, BroadcastGate, Elementwise, Linear, Normalize
from puna.graph.recurrent_ops import CausalConv
from puna.graph.stream_ops import NgramEmbed, StreamSimilarity
from puna.models.builder import GraphBuilder
from puna.models.layers.hyper_connections import STREAMS

_TABLE_SCALE = "per_layer_token_embd.scale"
_MAX_NGRAM_SIZE = 8


def add_ngram_embedding(builder: GraphBuilder, layer: int) -> None:
    """Add the block, if `layer` has one."""
    layers = builder.hparams.get_int_list(keys.PLE_LAYERS)
    if layer not in layers:
        return
    prefix = keys.format_layer_name(layer)
    hidden_size = builder.hidden_size
    width = builder.buffer_widths[STREAMS]
    lookup = _build_lookup(builder, layers.index(layer), len(layers))
    embedding_size = builder.buffer_widths[lookup.target]
    kernel_size = builder.hparams.get_int(keys.PLE_CONV_KERNEL)
    key = builder.declare_buffer("stream_gate", width)
    normed = builder.declare_buffer("normed_streams", width)
    value = builder.declare_buffer("branch", hidden_size)
    similarity = builder.declare_buffer("injection_logits", width // hidden_size)
    gated_value = convolved = key  # each overwrites the previous one after its last use
    key_matrix = builder.require_linear(f"{prefix}.ple_key", width, embedding_size)
    value_matrix = builder.require_linear(f"{prefix}.ple_value", hidden_size, embedding_size)
    builder.add_ops(
        lookup,
        Linear(lookup.target, ((key, key_matrix), (value, value_matrix))),
        Normalize(key, key, builder.require_norm(f"{prefix}.ple_norm_key", width), hidden_size),
        Normalize(STREAMS, normed, builder.require_norm(f"{prefix}.ple_norm_query", width), hidden_size),
        StreamSimilarity(normed, key, similarity),
        BroadcastGate(value, similarity, gated_value, Activation.SIGMOID),
        Elementwise(gated_value, STREAMS, accumulate=True),
        Normalize(gated_value, normed, builder.require_norm(f"{prefix}.ple_norm_conv", width), hidden_size),
        CausalConv(
            normed,
            convolved,
            builder.count_recurrent_states(),
            width,
            kernel_size,
            builder.require_tensor(f"{prefix}.ple_conv1d.weight", width, kernel_size),
            activation=Activation.SILU,
            dilation=len(lookup.multipliers),
        ),
        Elementwise(convolved, STREAMS, accumulate=True),
    )


def _build_lookup(builder: GraphBuilder, block_index: int, block_count: int) -> NgramEmbed:
    """The hash constants of the model's `block_count` blocks are concatenated, and so are their tables."""
    hparams = builder.hparams
    ngram_size = hparams.get_int(keys.PLE_NGRAM_SIZE, minimum=2)
    if ngram_size > _MAX_NGRAM_SIZE:
        raise hparams.make_invalid_value_error(keys.PLE_NGRAM_SIZE, f"at most {_MAX_NGRAM_SIZE}")
    head_count = (ngram_size - 1) * hparams.get_int(keys.PLE_HEADS_PER_NGRAM)

    def get_constants(key: str, count: int) -> tuple[int, ...]:
        return tuple(hparams.get_int_list(key, count * block_count)[block_index * count :][:count])

    head_offsets = get_constants(keys.PLE_HEAD_OFFSETS, head_count)
    head_sizes = get_constants(keys.PLE_HEAD_SIZES, head_count)
    if 0 in head_sizes:
        raise hparams.make_invalid_value_error(keys.PLE_HEAD_SIZES, "positive")
    used_row_count = max(map(sum, zip(head_offsets, head_sizes, strict=True)))
    row_count = max(builder.get_shape(keys.PER_LAYER_TOKEN_EMBD_WEIGHT)[0], used_row_count)
    row_size = hparams.get_int(keys.PER_LAYER_INPUT_LENGTH)
    return NgramEmbed(
        builder.declare_buffer("ngram_embedding", head_count * row_size),
        builder.require_tensor(keys.PER_LAYER_TOKEN_EMBD_WEIGHT, row_count, row_size),
        scale=float(builder.read_values(_TABLE_SCALE, 1)[0]) if _TABLE_SCALE in builder.tensors else 1.0,
        cache_index=builder.count_kv_caches(),
        multipliers=get_constants(keys.PLE_MULTIPLIERS, ngram_size),
        head_offsets=head_offsets,
        head_sizes=head_sizes,
        boundary_token=hparams.get_int(keys.PLE_EOS_TOKEN_ID, minimum=0),
    )
