"""Qwen's sparse attention (QSA): an indexer selects the blocks of keys that each query attends to."""

from puna.errors import UnsupportedError
from puna.formats.gguf import keys
from puna.graph.attention_ops import SelectKeyBlocks, SparseAttention
from puna.graph.ops import Attention, Linear, Norm, Normalize
from puna.models.builder import GraphBuilder
from puna.models.layers.rope import require_rope

_BLOCK_SIZES = (1, 2, 4, 8, 16, 32)  # those that divide a block of the KV cache
_MAX_BUDGET = 1 << 16  # in tokens


def add_sparse_attention(builder: GraphBuilder, layer: int, source: str, norm: Norm | None, dense: Attention) -> None:
    """Add the indexer on `norm(source)`, and the sparse form of `dense`."""
    hparams = builder.hparams
    prefix = f"{keys.format_layer_name(layer)}.indexer"
    if dense.sliding_window or dense.softcap or not (dense.causal and dense.key and dense.value):
        raise UnsupportedError(
            f"{hparams.origin}: sparse attention with a sliding window, a softcap, shared KV layers or a bidirectional "
            "mask is not supported. Choose another model."
        )
    block_size = hparams.get_int(keys.COMPRESS_RATIOS, layer=layer)
    if block_size not in _BLOCK_SIZES:
        raise hparams.make_invalid_value_error(keys.COMPRESS_RATIOS, f"one of {_BLOCK_SIZES} in each attention layer")
    budget = hparams.get_int(keys.INDEXER_TOP_K)
    if budget % block_size or budget > _MAX_BUDGET:
        raise hparams.make_invalid_value_error(keys.INDEXER_TOP_K, f"a multiple of {block_size}, up to {_MAX_BUDGET}")
    rope = require_rope(builder, layer, dense.head_size)
    num_heads = hparams.get_int(keys.INDEXER_HEAD_COUNT)
    head_size = hparams.get_int(keys.INDEXER_KEY_LENGTH, minimum=2 * len(rope.frequencies))

    query = builder.declare_buffer("indexer_query", num_heads * head_size)
    key = builder.declare_buffer("indexer_key", head_size)
    selection = builder.declare_buffer("selected_blocks", budget // block_size)
    query_matrix = builder.require_linear(f"{prefix}.q_proj", num_heads * head_size, builder.hidden_size)
    key_matrix = builder.require_linear(f"{prefix}.k_proj", head_size, builder.hidden_size)
    key_norm = builder.require_norm(f"{prefix}.k_norm", head_size)
    for buffer, head_norm in ((dense.query, dense.query_norm), (dense.key, dense.key_norm)):
        if head_norm:
            builder.add_ops(Normalize(buffer, buffer, head_norm, dense.head_size))
    builder.add_ops(
        Linear(source, ((query, query_matrix), (key, key_matrix)), norm),
        Normalize(query, query, builder.require_norm(f"{prefix}.q_norm", head_size), head_size),
        SelectKeyBlocks(query, key, selection, dense.cache_index + 1, num_heads, head_size, block_size, key_norm, rope),
        SparseAttention(
            dense.query,
            dense.key,
            dense.value,
            selection,
            dense.target,
            dense.cache_index,
            dense.num_heads,
            dense.num_kv_heads,
            dense.head_size,
            block_size,
            dense.scale,
            rope,
        ),
    )
