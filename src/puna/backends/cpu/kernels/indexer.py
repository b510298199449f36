"""The indexer of sparse attention: it pools keys into blocks, and selects the best blocks for each query.

A pool is one such block of keys, as opposed to a block of the KV cache. One work item is one token in every kernel.
"""

from typing import NamedTuple

from puna.backends.common.op_configs import NormConfig
from puna.backends.cpu.kernels.batch_layout import get_row_stride
from puna.backends.cpu.kernels.norm import apply_norm
from puna.backends.cpu.kernels.rope import apply_rope
from puna.backends.cpu.kernels.token_cache import TokenCache, TokenCacheArgs, convert_to_f16, copy_floats
from puna.jit import (
    F32,
    I32,
    I64,
    U16,
    Isa,
    Pointer,
    Value,
    Variable,
    allocate_stack,
    concat,
    constant,
    fma,
    if_then,
    iterate_vectors,
    loop,
    loop_while,
    math_ops,
    maximum,
    minimum,
    select,
)
from puna.jit.pool import task_kernel
from puna.jit.records import PointerField
from puna.kv_cache.config import KV_BLOCK_SIZE

_MAX_INDEX = 0x7FFFFFFF


class IndexerConfig(NamedTuple):
    num_heads: int
    head_size: int
    pool_size: int  # in tokens; a divisor of KV_BLOCK_SIZE
    top_k: int  # in pools
    rotary_dim: int
    interleaved: bool
    key_norm: NormConfig | None

    @property
    def pools_per_block(self) -> int:
        return KV_BLOCK_SIZE // self.pool_size

    def count_scratch_floats(self) -> int:
        """Return the size of a thread's scratch: a heap of 64-bit entries with one of padding, and the queries."""
        return 2 * (self.top_k + 1) + self.num_heads * self.head_size


class IndexerArgs(TokenCacheArgs):
    query = PointerField(F32)
    key = PointerField(F32)
    norm_weight = PointerField(F32)
    norm_bias = PointerField(F32)
    target = PointerField(F32)


class _IndexerCache(TokenCache):
    """A KV block holds the pooled keys, each token's key, and the RoPE table row of each pool's first token.

    The last two let a pool be completed in a later step, or again after a rollback.
    """

    def __init__(self, config: IndexerConfig, args: IndexerArgs, row_index: Value) -> None:
        super().__init__(args, row_index)
        self._config = config

    def get_pooled_keys(self, block: Value) -> Pointer:
        """Return the f16 keys of shape (head_size, pools_per_block)."""
        return self.get_block(block, U16)

    def get_token_key(self, position: Value) -> Pointer:
        row = self._config.pools_per_block + position % KV_BLOCK_SIZE
        return self.get_block(position // KV_BLOCK_SIZE, U16) + row * self._config.head_size

    def get_rope_row(self, position: Value) -> Pointer:
        config = self._config
        keys_size = (config.pools_per_block + KV_BLOCK_SIZE) * config.head_size
        rope_rows = (self.get_block(position // KV_BLOCK_SIZE, U16) + keys_size).cast(F32)
        return rope_rows + position % KV_BLOCK_SIZE // config.pool_size * (2 * config.rotary_dim)


@task_kernel
def store_indexer_keys(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, config: IndexerConfig
) -> None:
    args = IndexerArgs(arguments)
    for row in loop(first, end):
        cache = _IndexerCache(config, args, row)
        key = args.key + row * get_row_stride(config.head_size)
        stored_key = cache.get_token_key(cache.position)
        for offset, lanes in iterate_vectors(config.head_size, isa.lanes):
            stored_key[offset] = convert_to_f16(key.load(offset, lanes))
        with if_then((cache.position % config.pool_size).equals(0)):
            table_width = 2 * config.rotary_dim
            copy_floats(args.rope_table + row * table_width, cache.get_rope_row(cache.position), table_width)


@task_kernel
def pool_indexer_keys(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, config: IndexerConfig
) -> None:
    """Store the key of each pool that ends in this step."""
    args = IndexerArgs(arguments)
    pooled = scratch.cast(F32)
    for row in loop(first, end):
        cache = _IndexerCache(config, args, row)
        with if_then(((cache.position + 1) % config.pool_size).equals(0)):
            keys = cache.get_token_key(cache.position - (config.pool_size - 1))
            for offset, lanes in iterate_vectors(config.head_size, isa.lanes):
                total = constant(F32.with_lanes(lanes), 0)
                for token in range(config.pool_size):
                    total += math_ops.from_f16(keys.load(offset + token * config.head_size, lanes))
                pooled[offset] = total * (1 / config.pool_size)
            apply_norm(config.key_norm, pooled, pooled, config.head_size, args.norm_weight, args.norm_bias)
            apply_rope(pooled, cache.get_rope_row(cache.position), config.rotary_dim, config.interleaved)
            slot = cache.position % KV_BLOCK_SIZE // config.pool_size
            target = cache.get_pooled_keys(cache.position // KV_BLOCK_SIZE) + slot
            for dimension in loop(config.head_size):
                target[dimension * config.pools_per_block] = convert_to_f16(pooled[dimension])


@task_kernel
def select_key_pools(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, config: IndexerConfig
) -> None:
    """Write the indices of the `top_k` best pools, for each token that has more complete pools than that."""
    args = IndexerArgs(arguments)
    heap = scratch.cast(I64)
    queries = (heap + (config.top_k + 1)).cast(F32)
    query_width = config.num_heads * config.head_size
    tile_size = max(2 * isa.lanes, config.pools_per_block)
    scores = allocate_stack(F32, tile_size)
    for row in loop(first, end):
        cache = _IndexerCache(config, args, row)
        pool_count = (cache.position + 1) // config.pool_size
        with if_then(pool_count > config.top_k):
            copy_floats(args.query + row * get_row_stride(query_width), queries, query_width)
            rope_row = args.rope_table + row * (2 * config.rotary_dim)
            for head in loop(config.num_heads):
                apply_rope(queries + head * config.head_size, rope_row, config.rotary_dim, config.interleaved)
            for index in loop(config.top_k):
                heap[index] = -1
            heap[config.top_k] = (1 << 63) - 1  # the missing sibling of the last entry
            for first_pool in loop(0, pool_count, tile_size):
                scores[0] = _score_pools(isa, config, cache, queries, first_pool, tile_size)
                for pool in loop(first_pool, minimum(first_pool + tile_size, pool_count)):
                    # Scores are not negative, so their bits have the same order. The lower index wins a tie.
                    entry = scores[pool - first_pool].view(I32).to(I64) << 32 | (_MAX_INDEX - pool)
                    with if_then(entry > heap[0]):
                        _replace_minimum(heap, config.top_k, entry)
            target = args.target + row * get_row_stride(config.top_k)
            for index in loop(config.top_k):
                target[index] = (_MAX_INDEX - (heap[index] & _MAX_INDEX)).to(F32)


def _score_pools(
    isa: Isa, config: IndexerConfig, cache: _IndexerCache, queries: Pointer, first_pool: Value, count: int
) -> Value:
    """Return the scores of `count` pools from `first_pool`. Those of incomplete pools are arbitrary."""
    width = config.pools_per_block
    last_block = cache.position // KV_BLOCK_SIZE
    blocks = [
        cache.get_pooled_keys(minimum(first_pool // width + index, last_block)) for index in range(count // width)
    ]
    zeros = constant(F32.with_lanes(count), 0)
    scores = Variable(zeros)
    for first_head, head_count in iterate_vectors(config.num_heads, isa.register_count // 4):
        tile_queries = queries + first_head * config.head_size
        accumulators = [Variable(zeros) for _ in range(head_count)]
        for dimension in loop(config.head_size):
            key = math_ops.from_f16(concat([keys.load(dimension * width, width) for keys in blocks]))
            for head, accumulator in enumerate(accumulators):
                accumulator.value = fma(key, tile_queries[dimension + head * config.head_size], accumulator.value)
        for accumulator in accumulators:
            scores.value += maximum(accumulator.value, 0.0)  # also maps NaN to 0
    return scores.value


def _replace_minimum(heap: Pointer, size: int, entry: Value) -> None:
    """Replace the root of the min-heap `heap` with `entry`, and sift it down."""
    index = Variable(constant(I64, 0))
    child = Variable(constant(I64, 1))
    with loop_while(lambda: child.value < size):
        smaller = select(heap[child.value + 1] < heap[child.value], child.value + 1, child.value)
        moves_up = heap[smaller] < entry
        heap[index.value] = heap[smaller]
        index.value = select(moves_up, smaller, index.value)
        child.value = select(moves_up, 2 * smaller + 1, size)
    heap[index.value] = entry
