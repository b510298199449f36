"""Paged attention with an online softmax, for prefill and decode alike.

Keys are divided into segments at fixed positions. Each segment has its own softmax, and the results are merged in
order, so a query's output is bitwise independent of the tile, thread and step that compute it. Scores are
multiplied by log2(e), so that the softmax uses exp2.
"""

import math

from puna.backends.cpu.kernels.batch_layout import KV_SEGMENT_SIZE, QueryTile, SequenceRecord, get_row_stride
from puna.backends.cpu.kernels.kv_store import (
    KEYS,
    QUERIES,
    VALUES,
    AttentionArgs,
    AttentionConfig,
    KVHeadBlocks,
    load_head,
)
from puna.jit import (
    F32,
    I32,
    I64,
    Isa,
    Pointer,
    Value,
    Variable,
    allocate_stack,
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
from puna.jit.function import get_builder
from puna.jit.pool import task_kernel
from puna.kv_cache.config import KV_BLOCK_SIZE, get_head_bytes

_LOG2_E = math.log2(math.e)
_MIN_SCORE = -1e30
_SEGMENT_BLOCKS = KV_SEGMENT_SIZE // KV_BLOCK_SIZE


class OnlineSoftmaxState:
    """One query's running softmax: `head_size` weighted sums of values, the maximum score, and the denominator."""

    def __init__(self, start: Pointer, head_size: int) -> None:
        self.values = start
        self._head_size = head_size

    @staticmethod
    def get_width(head_size: int) -> int:
        """Return the floats that one state occupies: the two statistics are padded to a cache line."""
        return head_size + 16

    def reset(self, sink: Value | None = None) -> None:
        """Start with no keys. An attention `sink` is a score that only adds to the denominator."""
        for offset, lanes in iterate_vectors(self._head_size, get_builder().isa.lanes):
            self.values[offset] = constant(F32.with_lanes(lanes), 0)
        self.values[self._head_size] = _MIN_SCORE if sink is None else sink * _LOG2_E
        self.values[self._head_size + 1] = 0.0 if sink is None else 1.0

    def rescale(self, segment_max: Value, segment_sum: Value) -> tuple[Value, Value]:
        """Merge a segment's maximum and denominator, and return `old_factor` and `new_factor` for `accumulate`."""
        old_max = self.values[self._head_size]
        new_max = maximum(old_max, segment_max)
        self.values[self._head_size] = new_max
        old_factor = math_ops.exp2(old_max - new_max)
        new_factor = math_ops.exp2(segment_max - new_max)
        self.values[self._head_size + 1] = fma(segment_sum, new_factor, self.values[self._head_size + 1] * old_factor)
        return old_factor, new_factor

    def accumulate(self, offset: Value | int, values: Value, old_factor: Value, new_factor: Value) -> None:
        self.values[offset] = fma(values, new_factor, self.values.load(offset, values.lanes) * old_factor)

    def merge(self, other: OnlineSoftmaxState) -> None:
        old_factor, new_factor = self.rescale(other.values[self._head_size], other.values[self._head_size + 1])
        for offset, lanes in iterate_vectors(self._head_size, get_builder().isa.lanes):
            self.accumulate(offset, other.values.load(offset, lanes), old_factor, new_factor)

    def store_output(self, output: Pointer) -> None:
        factor = 1.0 / self.values[self._head_size + 1]
        for offset, lanes in iterate_vectors(self._head_size, get_builder().isa.lanes):
            output[offset] = self.values.load(offset, lanes) * factor


class _QueryGroup:
    """The queries of one tile that share a KV head. A query's index is `token * queries_per_kv_head + head`.

    `scratch` holds each query vector followed by its softmax state. Queries are processed in register tiles: `height`
    queries, one of `tile_heights`, by as many keys or value dimensions as the remaining registers allow.
    """

    def __init__(
        self, isa: Isa, config: AttentionConfig, args: AttentionArgs, tile: QueryTile, kv_head: Value, scratch: Pointer
    ) -> None:
        self.isa = isa
        self.config = config
        self.args = args
        self.kv_head = kv_head
        sequence = SequenceRecord.from_address(tile.sequence)
        self.kv_blocks = KVHeadBlocks(config, args, sequence, kv_head)
        self.query_count = tile.token_count * config.queries_per_kv_head
        self.first_row = sequence.first_row + tile.first_token
        self.first_position = sequence.start_position + tile.first_token
        self.sequence_length = sequence.start_position + sequence.token_count
        self._scratch = scratch.cast(F32)
        self._state_width = OnlineSoftmaxState.get_width(config.head_size)
        max_height = isa.register_count * 3 // 8
        self.tile_heights = sorted({max_height, 4, 2, config.queries_per_kv_head % max_height, 1} - {0}, reverse=True)
        self.scores = allocate_stack(F32, max_height * KV_SEGMENT_SIZE)
        self.rescale_factors = allocate_stack(F32, 2 * max_height)

    def get_query(self, query_index: Value) -> Pointer:
        return self._scratch + query_index * (2 * self._state_width)

    def get_softmax_state(self, query_index: Value) -> OnlineSoftmaxState:
        return OnlineSoftmaxState(self.get_query(query_index) + self._state_width, self.config.head_size)

    def get_head(self, query_index: Value) -> Value:
        return self.kv_head * self.config.queries_per_kv_head + query_index % self.config.queries_per_kv_head

    def get_row(self, query_index: Value) -> Value:
        return self.first_row + query_index // self.config.queries_per_kv_head

    def get_position(self, query_index: Value) -> Value:
        return self.first_position + query_index // self.config.queries_per_kv_head

    def get_first_key(self, query_index: Value) -> Value:
        if self.config.uses_key_spans and not self.config.causal:
            return self.args.key_spans[2 * self.get_row(query_index)].to(I64)
        if self.config.sliding_window:
            return maximum(0, self.get_position(query_index) - (self.config.sliding_window - 1))
        return constant(I64, 0)

    def get_end_key(self, query_index: Value) -> Value:
        if self.config.uses_key_spans:
            span_end = self.args.key_spans[2 * self.get_row(query_index) + 1].to(I64)
            return maximum(span_end, self.get_position(query_index) + 1)
        if self.config.causal:
            return self.get_position(query_index) + 1
        if self.config.sliding_window:
            return minimum(self.sequence_length, self.get_position(query_index) + self.config.sliding_window)
        return self.sequence_length

    def attend_segment(self, segment: Value) -> None:
        """Merge the keys and values of `segment` into the softmax state of every query."""
        first_position = segment * KV_SEGMENT_SIZE
        done_count = Variable(constant(I64, 0))
        with loop_while(lambda: done_count.value < self.query_count):
            first = done_count.value
            height = constant(I64, 1)
            for candidate_height in reversed(self.tile_heights):
                height = select(self.query_count - first >= candidate_height, candidate_height, height)
            key_start = maximum(first_position, self.get_first_key(first))
            key_end = minimum(first_position + KV_SEGMENT_SIZE, self.get_end_key(first + height - 1))
            with if_then(key_start < key_end):
                block_range = key_start // KV_BLOCK_SIZE, (key_end + KV_BLOCK_SIZE - 1) // KV_BLOCK_SIZE
                scores = self.scores + -first_position  # indexed by position
                for candidate_height in self.tile_heights:
                    with if_then(height.equals(candidate_height)):
                        self._compute_scores(first, candidate_height, block_range, scores)
                for index in loop(height):
                    old_factor, new_factor = self._apply_softmax(
                        first + index, block_range, scores + index * KV_SEGMENT_SIZE
                    )
                    self.rescale_factors[2 * index] = old_factor
                    self.rescale_factors[2 * index + 1] = new_factor
                for candidate_height in self.tile_heights:
                    with if_then(height.equals(candidate_height)):
                        self._accumulate_values(first, candidate_height, block_range, key_start, key_end, scores)
            done_count.value = first + height

    def _get_next_segment_keys(self, block: Value) -> Pointer:
        """Return the keys to prefetch: one segment after `block`, or past the last block, those of the next KV head.

        Keys are prefetched while values are read, and values while keys are read, so that memory is never idle.
        """
        next_block = block + _SEGMENT_BLOCKS
        last_block = (self.sequence_length - 1) // KV_BLOCK_SIZE
        keys = self.kv_blocks.get_keys(select(next_block > last_block, block % _SEGMENT_BLOCKS, next_block))
        head_stride = get_head_bytes(self.config.head_size, self.config.is_quantized)
        return Pointer.from_address(keys.address + (next_block > last_block).to(I64) * head_stride, keys.element)

    def _choose_tile_width(self, height: int, max_width: int) -> int:
        """Return the largest power of two up to `max_width` for which `height` accumulators fit in the registers."""
        return 1 << min((self.isa.register_count - 1) // (height + 1) * self.isa.lanes, max_width).bit_length() - 1

    def _compute_scores(self, first: Value, height: int, block_range: tuple[Value, Value], scores: Pointer) -> None:
        """Write Q @ K.T for `height` queries from index `first` to `scores`, one row of KV_SEGMENT_SIZE per query."""
        tile_width = self._choose_tile_width(height, KV_BLOCK_SIZE)
        queries = self.get_query(first)
        for block in loop(*block_range):
            keys = self.kv_blocks.get_keys(block)
            prefetch_pointer = self.kv_blocks.get_values(block)
            for slot, _ in iterate_vectors(KV_BLOCK_SIZE, tile_width):
                accumulators = [Variable(constant(F32.with_lanes(tile_width), 0)) for _ in range(height)]
                for dimension in loop(self.config.head_size):
                    prefetch_pointer.prefetch(dimension * KV_BLOCK_SIZE, 2)
                    key = self.kv_blocks.convert_to_f32(keys.load(dimension * KV_BLOCK_SIZE + slot, tile_width))
                    for index, accumulator in enumerate(accumulators):
                        accumulator.value = fma(
                            key, queries[dimension + index * 2 * self._state_width], accumulator.value
                        )
                for index, accumulator in enumerate(accumulators):
                    scores[block * KV_BLOCK_SIZE + slot + index * KV_SEGMENT_SIZE] = accumulator.value

    def _apply_softmax(
        self, query_index: Value, block_range: tuple[Value, Value], scores: Pointer
    ) -> tuple[Value, Value]:
        """Replace one query's `scores` with unnormalized probabilities, after softcap, position biases and the mask.

        Update the query's softmax state, and return its rescale factors.
        """
        config = self.config
        lanes = KV_BLOCK_SIZE if self.isa.lanes == 16 else 2 * self.isa.lanes
        key_start, key_end, query_position = (
            bound(query_index).to(I32) for bound in (self.get_first_key, self.get_end_key, self.get_position)
        )
        lane_maxima = Variable(constant(F32.with_lanes(lanes), _MIN_SCORE))
        lane_sums = Variable(constant(F32.with_lanes(lanes), 0))
        for offset in loop(block_range[0] * KV_BLOCK_SIZE, block_range[1] * KV_BLOCK_SIZE, lanes):
            score = scores.load(offset, lanes)
            positions = offset.to(I32) + constant(I32, range(lanes))
            is_visible = positions < key_end
            if config.sliding_window or config.uses_key_spans:
                is_visible &= positions >= key_start
            if config.is_quantized:
                score *= self.kv_blocks.get_scales(offset // KV_BLOCK_SIZE, KEYS).load(offset % KV_BLOCK_SIZE, lanes)
            if config.softcap:
                score = math_ops.tanh(score * (1 / (config.softcap * _LOG2_E))) * (config.softcap * _LOG2_E)
            if config.has_alibi:
                distances = (positions - query_position).to(F32)
                slope = self.args.alibi_slopes[self.get_head(query_index)] * _LOG2_E
                score = fma(distances, slope, score)
            if config.max_bias_distance:
                score = fma(self._load_relative_biases(query_index, offset, lanes), _LOG2_E, score)
            score = select(is_visible, score, -math.inf)
            scores[offset] = score
            lane_maxima.value = maximum(score, lane_maxima.value)
        segment_max = lane_maxima.value.max()
        for offset in loop(block_range[0] * KV_BLOCK_SIZE, block_range[1] * KV_BLOCK_SIZE, lanes):
            probability = math_ops.exp2(scores.load(offset, lanes) - segment_max)
            lane_sums.value += probability
            if config.is_quantized:
                value_scales = self.kv_blocks.get_scales(offset // KV_BLOCK_SIZE, VALUES)
                probability *= value_scales.load(offset % KV_BLOCK_SIZE, lanes)
            scores[offset] = probability
        return self.get_softmax_state(query_index).rescale(segment_max, lane_sums.value.sum())

    def _load_relative_biases(self, query_index: Value, first_key: Value, lanes: int) -> Value:
        """The table is padded by a block on each side, so that a clamped distance needs no gather."""
        radius = self.config.max_bias_distance + KV_BLOCK_SIZE
        distance = minimum(maximum(first_key - self.get_position(query_index), -radius), self.config.max_bias_distance)
        return self.args.relative_biases.load(self.get_head(query_index) * (2 * radius + 1) + radius + distance, lanes)

    def _accumulate_values(
        self,
        first: Value,
        height: int,
        block_range: tuple[Value, Value],
        key_start: Value,
        key_end: Value,
        probabilities: Pointer,
    ) -> None:
        """Add `probabilities` @ V to the softmax states of `height` queries from index `first`."""
        head_size = self.config.head_size
        for offset, tile_width in iterate_vectors(head_size, self._choose_tile_width(height, head_size)):
            accumulators = [Variable(constant(F32.with_lanes(tile_width), 0)) for _ in range(height)]
            for block in loop(*block_range):
                first_position = block * KV_BLOCK_SIZE
                values = self.kv_blocks.get_values(block) + offset
                prefetch_pointer = self._get_next_segment_keys(block) + offset
                first_slot = maximum(key_start - first_position, 0)
                end_slot = minimum(key_end - first_position, KV_BLOCK_SIZE)
                for slot in loop(first_slot, end_slot):
                    for line in range(0, tile_width, 64 // values.element.size):
                        prefetch_pointer.prefetch(slot * head_size + line, 2)
                    value = self.kv_blocks.convert_to_f32(values.load(slot * head_size, tile_width))
                    for index, accumulator in enumerate(accumulators):
                        probability = (probabilities + first_position)[slot + index * KV_SEGMENT_SIZE]
                        accumulator.value = fma(value, probability, accumulator.value)
            for index, accumulator in enumerate(accumulators):
                self.get_softmax_state(first + index).accumulate(
                    offset, accumulator.value, self.rescale_factors[2 * index], self.rescale_factors[2 * index + 1]
                )


def _get_partial_state(
    config: AttentionConfig, args: AttentionArgs, split_index: Value, head: Value
) -> OnlineSoftmaxState:
    return OnlineSoftmaxState(
        args.partials + (split_index * config.num_heads + head) * OnlineSoftmaxState.get_width(config.head_size),
        config.head_size,
    )


def _get_output_pointer(config: AttentionConfig, args: AttentionArgs, row: Value, head: Value) -> Pointer:
    return args.target + row * get_row_stride(config.num_heads * config.head_size) + head * config.head_size


@task_kernel
def paged_attention(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, config: AttentionConfig
) -> None:
    """Write softmax(Q @ K.T * scale) @ V to the target, (tokens, num_heads * head_size), or to a split's partial state.

    One work item is one (KV head, query tile) pair. A head's tiles are consecutive, so its KV blocks stay cached.
    """
    args = AttentionArgs(arguments)
    for item in loop(first, end):
        tile = QueryTile(args.tiles, item % args.tile_count[0])
        queries = _QueryGroup(isa, config, args, tile, item // args.tile_count[0], scratch)
        is_unsplit = tile.split_index < 0
        for query_index in loop(queries.query_count):
            query = queries.get_query(query_index)
            load_head(config, args, QUERIES, queries.get_row(query_index), queries.get_head(query_index), query)
            for offset, lanes in iterate_vectors(config.head_size, isa.lanes):
                query[offset] = query.load(offset, lanes) * (config.scale * _LOG2_E)
            queries.get_softmax_state(query_index).reset()
            if config.has_sinks:
                with if_then(is_unsplit):
                    queries.get_softmax_state(query_index).reset(args.sinks[queries.get_head(query_index)])
        start = maximum(tile.first_segment, queries.get_first_key(constant(I64, 0)) // KV_SEGMENT_SIZE)
        stop = (queries.get_end_key(queries.query_count - 1) + KV_SEGMENT_SIZE - 1) // KV_SEGMENT_SIZE
        stop = select(is_unsplit, stop, minimum(tile.end_segment, stop))  # a key span may end after the step's tokens
        for segment in loop(start, stop):
            queries.attend_segment(segment)
        for query_index in loop(queries.query_count):
            with if_then(is_unsplit):
                state = queries.get_softmax_state(query_index)
                output = _get_output_pointer(config, args, queries.get_row(query_index), queries.get_head(query_index))
                state.store_output(output)
            with if_then(~is_unsplit):
                split_index = tile.split_index + query_index // config.queries_per_kv_head
                partial = _get_partial_state(config, args, split_index, queries.get_head(query_index))
                for offset, lanes in iterate_vectors(config.head_size + 2, isa.lanes):
                    partial.values[offset] = queries.get_softmax_state(query_index).values.load(offset, lanes)


@task_kernel
def merge_kv_splits(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, config: AttentionConfig
) -> None:
    """Merge the partial softmax results of split-KV attention. One work item is one (token, head) pair."""
    args = AttentionArgs(arguments)
    state = OnlineSoftmaxState(scratch.cast(F32), config.head_size)
    for item in loop(first, end):
        tile = QueryTile(args.merge_tiles, item // config.num_heads)
        head = item % config.num_heads
        state.reset(args.sinks[head] if config.has_sinks else None)
        for segment in loop(tile.end_segment):
            state.merge(_get_partial_state(config, args, tile.split_index + segment * tile.token_count, head))
        row = SequenceRecord.from_address(tile.sequence).first_row + tile.first_token
        state.store_output(_get_output_pointer(config, args, row, head))
