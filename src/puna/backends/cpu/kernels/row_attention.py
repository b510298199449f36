"""Attention over a cache with one contiguous f16 row per token and KV head, for sparse and latent attention.

A row is (key, value), or (latent, RoPE key). Keys are visited in fixed chunks of one token's own key list, so its
output is bitwise independent of the batch. Scores are multiplied by log2(e), so that the softmax uses exp2.
"""

import math
from typing import NamedTuple

from puna.backends.cpu.kernels.attention import OnlineSoftmaxState
from puna.backends.cpu.kernels.batch_layout import get_row_stride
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
    minimum,
    select,
)
from puna.jit.pool import task_kernel
from puna.jit.records import PointerField
from puna.kv_cache.config import KV_BLOCK_SIZE

_CHUNK_KEYS = 32  # keys per update of the softmax state
_TILE_KEYS = 4  # keys per register tile of scores
_TILE_VECTORS = 4  # vectors per register tile of values
_MAX_RUN_HEADS = 32  # heads that share one pass over the keys


class RowAttentionConfig(NamedTuple):
    num_heads: int
    num_kv_heads: int
    part_sizes: tuple[int, int]  # of a cache row
    is_latent: bool  # the whole row is the key and its first part the value, instead of one part each
    scale: float
    rotary_dim: int
    interleaved: bool
    pool_size: int = 1  # tokens per selected block
    top_k: int = 0  # selected blocks; 0 attends to every earlier token

    @property
    def row_size(self) -> int:
        return sum(self.part_sizes)

    @property
    def key_size(self) -> int:
        return self.row_size if self.is_latent else self.part_sizes[0]

    @property
    def value_size(self) -> int:
        return self.part_sizes[0 if self.is_latent else 1]

    @property
    def rope_offset(self) -> int:
        return self.part_sizes[0] if self.is_latent else 0

    @property
    def head_scratch_floats(self) -> int:
        return -(-(self.key_size + OnlineSoftmaxState.get_width(self.value_size)) // 16) * 16

    def count_scratch_floats(self) -> int:
        return max(_MAX_RUN_HEADS * self.head_scratch_floats, self.row_size)

    def get_tile_heads(self, isa: Isa) -> int:
        """Return the most heads of one KV head's group whose accumulators fit in the registers."""
        group_size = self.num_heads // self.num_kv_heads
        max_count = (isa.register_count - _TILE_KEYS - 1) // _TILE_KEYS
        return max(count for count in range(1, max_count + 1) if group_size % count == 0)


class RowAttentionArgs(TokenCacheArgs):
    query = PointerField(F32)
    rope_query = PointerField(F32)  # the second part of each query, in latent attention
    first_part = PointerField(F32)
    second_part = PointerField(F32)
    selection = PointerField(F32)
    target = PointerField(F32)


def _get_cache_row(config: RowAttentionConfig, cache: TokenCache, kv_head: Value, position: Value) -> Pointer:
    row = kv_head * KV_BLOCK_SIZE + position % KV_BLOCK_SIZE
    return cache.get_block(position // KV_BLOCK_SIZE, U16) + row * config.row_size


def _get_head(buffer: Pointer, row: Value, head: Value, head_count: int, head_size: int) -> Pointer:
    return buffer + row * get_row_stride(head_count * head_size) + head * head_size


def _apply_rope(config: RowAttentionConfig, args: RowAttentionArgs, row: Value, key: Pointer) -> None:
    rope_row = args.rope_table + row * (2 * config.rotary_dim)
    apply_rope(key + config.rope_offset, rope_row, config.rotary_dim, config.interleaved)


@task_kernel
def store_cache_rows(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, config: RowAttentionConfig
) -> None:
    """Write this step's rows to the cache, with RoPE applied. One work item is one (token, KV head) pair."""
    args = RowAttentionArgs(arguments)
    values = scratch.cast(F32)
    first_size, second_size = config.part_sizes
    for item in loop(first, end):
        row = item // config.num_kv_heads
        kv_head = item % config.num_kv_heads
        for buffer, start, size in ((args.first_part, 0, first_size), (args.second_part, first_size, second_size)):
            copy_floats(_get_head(buffer, row, kv_head, config.num_kv_heads, size), values + start, size)
        _apply_rope(config, args, row, values)
        cache = TokenCache(args, row)
        target = _get_cache_row(config, cache, kv_head, cache.position)
        for offset, lanes in iterate_vectors(config.row_size, isa.lanes):
            target[offset] = convert_to_f16(values.load(offset, lanes))


class _KeyList:
    """The cache rows that one token attends to: those of any selected blocks, and then a range that ends with it."""

    def __init__(self, config: RowAttentionConfig, args: RowAttentionArgs, row: Value, kv_head: Value) -> None:
        self._config = config
        self._kv_head = kv_head
        self._cache = TokenCache(args, row)
        self._length = self._cache.position + 1
        self.count = self._length
        if config.top_k:
            is_sparse = self._length // config.pool_size > config.top_k
            self._selection = args.selection + row * get_row_stride(config.top_k)
            self._selected_count = select(is_sparse, constant(I64, config.top_k * config.pool_size), 0)
            self.count = select(is_sparse, self._selected_count + self._length % config.pool_size, self._length)

    def get_row(self, index: Value) -> Pointer:
        """Return the row of key `index`, or the last row if `index` is past the end."""
        index = minimum(index, self.count - 1)
        position = Variable(self._length - self.count + index)
        if self._config.top_k:
            pool_size = self._config.pool_size
            with if_then(index < self._selected_count):
                position.value = self._selection[index // pool_size].to(I64) * pool_size + index % pool_size
        return _get_cache_row(self._config, self._cache, self._kv_head, position.value)


class _HeadTile:
    """Attention of a register tile of heads. A head's scratch is its query, followed by its softmax state."""

    def __init__(self, isa: Isa, config: RowAttentionConfig, scratch: Pointer) -> None:
        self._isa = isa
        self._config = config
        self._scratch = scratch.cast(F32)
        self.head_count = config.get_tile_heads(isa)
        self.row_addresses = allocate_stack(I64, 2 * _CHUNK_KEYS)  # of this chunk, and of the next to prefetch it
        self._scores = allocate_stack(F32, self.head_count * _CHUNK_KEYS)
        self._rescale_factors = allocate_stack(F32, 2 * self.head_count)

    def get_query(self, head: Value) -> Pointer:
        return self._scratch + head * self._config.head_scratch_floats

    def get_state(self, head: Value) -> OnlineSoftmaxState:
        return OnlineSoftmaxState(self.get_query(head) + self._config.key_size, self._config.value_size)

    def attend_chunk(self, first_head: Value, key_count: Value) -> None:
        """Merge the first `key_count` rows of `row_addresses` into the states of the heads from `first_head`."""
        self._compute_scores(first_head, key_count)
        is_valid = constant(I32, range(_CHUNK_KEYS)) < key_count.to(I32)
        for head in loop(self.head_count):
            scores = select(is_valid, self._scores.load(head * _CHUNK_KEYS, _CHUNK_KEYS), -math.inf)
            max_score = scores.max()
            probabilities = math_ops.exp2(scores - max_score)
            self._scores[head * _CHUNK_KEYS] = probabilities
            old_factor, new_factor = self.get_state(first_head + head).rescale(max_score, probabilities.sum())
            self._rescale_factors[2 * head] = old_factor
            self._rescale_factors[2 * head + 1] = new_factor
        self._accumulate_values(first_head, key_count)

    def _get_row(self, index: Value) -> Pointer:
        return Pointer.from_address(self.row_addresses[index], U16)

    def _compute_scores(self, first_head: Value, key_count: Value) -> None:
        lanes = math.gcd(self._config.key_size, self._isa.lanes)
        queries = [self.get_query(first_head + head) for head in range(self.head_count)]
        for first_key in loop(0, key_count, _TILE_KEYS):
            rows = [self._get_row(first_key + index) for index in range(_TILE_KEYS)]
            accumulators = [[Variable(constant(F32.with_lanes(lanes), 0)) for _ in rows] for _ in queries]
            for offset in loop(0, self._config.key_size, lanes):
                keys = [math_ops.from_f16(row.load(offset, lanes)) for row in rows]
                for query, head_accumulators in zip(queries, accumulators, strict=True):
                    query_part = query.load(offset, lanes)
                    for key, accumulator in zip(keys, head_accumulators, strict=True):
                        accumulator.value = fma(key, query_part, accumulator.value)
            for head, head_accumulators in enumerate(accumulators):
                sums = _sum_each([accumulator.value for accumulator in head_accumulators])
                self._scores[first_key + head * _CHUNK_KEYS] = sums

    def _accumulate_values(self, first_head: Value, key_count: Value) -> None:
        config = self._config
        value_offset = 0 if config.is_latent else config.key_size
        for offset, width in iterate_vectors(config.value_size, _TILE_VECTORS * self._isa.lanes):
            accumulators = [Variable(constant(F32.with_lanes(width), 0)) for _ in range(self.head_count)]
            for key in loop(key_count):
                next_row = self._get_row(key + _CHUNK_KEYS) + offset
                for line in range(0, width, 32):
                    for part_offset in {0, value_offset}:
                        next_row.prefetch(part_offset + line, 2)
                value = math_ops.from_f16(self._get_row(key).load(offset + value_offset, width))
                for head, accumulator in enumerate(accumulators):
                    accumulator.value = fma(value, self._scores[key + head * _CHUNK_KEYS], accumulator.value)
            for head, accumulator in enumerate(accumulators):
                factors = self._rescale_factors[2 * head], self._rescale_factors[2 * head + 1]
                self.get_state(first_head + head).accumulate(offset, accumulator.value, *factors)


def _sum_each(vectors: list[Value]) -> Value:
    """Return the sum of each vector's lanes, as one vector. The count and the lanes must be powers of two."""
    count = len(vectors)
    segment_size = vectors[0].lanes  # lanes that belong to one sum
    while segment_size > 1:
        is_paired = len(vectors) > 1
        indices = range(vectors[0].lanes * (1 + is_paired))
        low = [index for index in indices if index % segment_size < segment_size // 2]
        high = [index + segment_size // 2 for index in low]
        pairs = zip(vectors[::2], vectors[1::2] if is_paired else vectors, strict=True)
        vectors = [left.shuffle(low, right) + left.shuffle(high, right) for left, right in pairs]
        segment_size //= 2
    sums = concat(vectors)
    assert sums.lanes == count
    return sums


@task_kernel
def attend_to_rows(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, config: RowAttentionConfig
) -> None:
    """Write softmax(Q @ K.T * scale) @ V to the target. One work item is one (token, tile of heads) pair.

    Consecutive items of one token and KV head form a run, which reads the cache once.
    """
    args = RowAttentionArgs(arguments)
    tile = _HeadTile(isa, config, scratch)
    tiles_per_token = config.num_heads // tile.head_count
    tiles_per_group = tiles_per_token // config.num_kv_heads
    item = Variable(first)
    with loop_while(lambda: item.value < end):
        row = item.value // tiles_per_token
        first_tile = item.value % tiles_per_token
        tile_count = minimum(end - item.value, tiles_per_group - first_tile % tiles_per_group)
        tile_count = minimum(tile_count, _MAX_RUN_HEADS // tile.head_count)
        first_head = first_tile * tile.head_count
        head_count = tile_count * tile.head_count
        for head in loop(head_count):
            _load_query(config, args, row, first_head + head, tile.get_query(head))
            tile.get_state(head).reset()
        keys = _KeyList(config, args, row, first_tile // tiles_per_group)
        for first_key in loop(0, keys.count, _CHUNK_KEYS):
            for index in loop(2 * _CHUNK_KEYS):
                tile.row_addresses[index] = keys.get_row(first_key + index).address
            for head in loop(0, head_count, tile.head_count):
                tile.attend_chunk(head, minimum(keys.count - first_key, _CHUNK_KEYS))
        for head in loop(head_count):
            output = _get_head(args.target, row, first_head + head, config.num_heads, config.value_size)
            tile.get_state(head).store_output(output)
        item.value += tile_count


def _load_query(config: RowAttentionConfig, args: RowAttentionArgs, row: Value, head: Value, query: Pointer) -> None:
    scale = config.scale * math.log2(math.e)
    first_size, second_size = config.part_sizes
    copy_floats(_get_head(args.query, row, head, config.num_heads, first_size), query, first_size, scale)
    if config.is_latent:
        rope_query = _get_head(args.rope_query, row, head, config.num_heads, second_size)
        copy_floats(rope_query, query + first_size, second_size, scale)
    _apply_rope(config, args, row, query)
