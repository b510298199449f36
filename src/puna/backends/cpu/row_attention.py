"""Lowers sparse attention with its indexer, and latent attention with its per-head projections."""

from collections.abc import Iterator, Mapping

from puna.backends.common.op_configs import NormConfig, get_rotary_dim
from puna.backends.cpu.attention import get_rope_table, lower_rope_table
from puna.backends.cpu.context import LoweringContext
from puna.backends.cpu.kernels import indexer, row_attention
from puna.backends.cpu.kernels.headwise import HeadwiseArgs, matmul_heads
from puna.backends.cpu.kernels.row_attention import RowAttentionConfig
from puna.backends.cpu.moe import pack_expert_matrices
from puna.graph.attention_ops import HeadwiseLinear, LatentAttention, SelectKeyBlocks, SparseAttention
from puna.graph.ops import Op
from puna.jit.pool import make_phase
from puna.jit.records import PackedRecords


def count_scratch_floats(op: Op, buffer_widths: Mapping[str, int]) -> int:
    """Return the per-thread scratch that `op` needs, or 0 if another module lowers it."""
    if isinstance(op, SelectKeyBlocks):
        return _make_indexer_config(op, buffer_widths).count_scratch_floats()
    if isinstance(op, SparseAttention | LatentAttention):
        return _make_attention_config(op, buffer_widths).count_scratch_floats()
    return 0


def lower_select_key_blocks(context: LoweringContext, op: SelectKeyBlocks) -> Iterator[PackedRecords]:
    config = _make_indexer_config(op, context.buffer_widths)
    arguments = indexer.IndexerArgs.pack(
        **_get_common_fields(context, op),
        key=context.get_buffer(op.key),
        norm_weight=context.weights.get_vector(op.key_norm.weight),
        norm_bias=context.weights.get_vector(op.key_norm.bias),
    )
    yield from lower_rope_table(context, op.rope)
    for kernel in (indexer.store_indexer_keys, indexer.pool_indexer_keys):
        yield context.make_row_phase(kernel.compile(context.isa, config=config), arguments, op.head_size)
    yield make_phase(
        indexer.select_key_pools.compile(context.isa, config=config), arguments, context.rows.count_address
    )


def lower_row_attention(context: LoweringContext, op: SparseAttention | LatentAttention) -> Iterator[PackedRecords]:
    isa = context.isa
    config = _make_attention_config(op, context.buffer_widths)
    if isinstance(op, SparseAttention):
        names = {"first_part": op.key, "second_part": op.value, "selection": op.selection}
    else:
        names = {"first_part": op.latent, "second_part": op.rope_key, "rope_query": op.rope_query}
    buffers = {field: context.get_buffer(name) for field, name in names.items()}
    arguments = row_attention.RowAttentionArgs.pack(**_get_common_fields(context, op), **buffers)
    yield from lower_rope_table(context, op.rope)
    store_kernel = row_attention.store_cache_rows.compile(isa, config=config)
    yield make_phase(store_kernel, arguments, context.rows.count_address, config.num_kv_heads, grain=8)
    attention_kernel = row_attention.attend_to_rows.compile(isa, config=config)
    tile_count = op.num_heads // config.get_tile_heads(isa)
    yield make_phase(attention_kernel, arguments, context.rows.count_address, tile_count)


def lower_headwise_linear(context: LoweringContext, op: HeadwiseLinear) -> Iterator[PackedRecords]:
    layout = context.weights.get_matrix(op.matrix).layout
    head_count = layout.matrix_count
    arguments = HeadwiseArgs.pack(
        rows=context.rows,
        source=context.get_buffer(op.source),
        matrix=pack_expert_matrices(context, op.matrices, top_k=head_count),
        target=context.get_buffer(op.target),
        row_capacity=context.batch.tokens.capacity,
    )
    kernel = matmul_heads.compile(
        context.isa,
        head_count=head_count,
        source_head_size=context.buffer_widths[op.source] // head_count,
        input_size=layout.columns,
        output_size=layout.rows,
    )
    yield make_phase(kernel, arguments, context.rows.chunk_count_address, head_count)


def _get_common_fields(
    context: LoweringContext, op: SelectKeyBlocks | SparseAttention | LatentAttention
) -> dict[str, object]:
    location = context.cache_config.locations[op.cache_index]
    return {
        "rows": context.rows,
        "group_index": location.group_index,
        "layer_offset": location.offset,
        "rope_table": get_rope_table(context, op.rope),
        "query": context.get_buffer(op.query),
        "target": context.get_buffer(op.target),
    }


def _make_indexer_config(op: SelectKeyBlocks, buffer_widths: Mapping[str, int]) -> indexer.IndexerConfig:
    return indexer.IndexerConfig(
        num_heads=op.num_heads,
        head_size=op.head_size,
        pool_size=op.block_size,
        top_k=buffer_widths[op.target],
        rotary_dim=get_rotary_dim(op.rope),
        interleaved=op.rope.interleaved,
        key_norm=NormConfig.from_norm(op.key_norm),
    )


def _make_attention_config(
    op: SparseAttention | LatentAttention, buffer_widths: Mapping[str, int]
) -> RowAttentionConfig:
    rotary_dim = get_rotary_dim(op.rope)
    if isinstance(op, SparseAttention):
        part_sizes = op.head_size, op.head_size
        pool_size = op.block_size
        top_k = buffer_widths[op.selection]
    else:
        part_sizes = op.latent_size, rotary_dim
        pool_size = 1
        top_k = 0
    return RowAttentionConfig(
        num_heads=op.num_heads,
        num_kv_heads=op.state_spec.num_kv_heads,
        part_sizes=part_sizes,
        is_latent=isinstance(op, LatentAttention),
        scale=op.scale,
        rotary_dim=rotary_dim,
        interleaved=op.rope.interleaved,
        pool_size=pool_size,
        top_k=top_k,
    )
