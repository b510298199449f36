"""The KV cache layout of a model: its groups, block sizes and recurrent state, and the memory of one sequence."""

from typing import NamedTuple

from puna.graph.model_graph import ModelGraph
from puna.graph.ops import Attention, Pool
from puna.graph.state import KVCacheSpec, RecurrentStateSpec

KV_BLOCK_SIZE = 32  # tokens per block
WINDOW_SLACK = 64  # tokens kept before a sliding window, so that a sequence can always be truncated by this many
MAX_SNAPSHOTS = 2  # of the recurrent state, per sequence
SNAPSHOT_MARGIN = 16  # tokens between a snapshot and the end of the step that writes it


def get_head_bytes(head_size: int, quantized: bool) -> int:
    """Return the size of one KV head in a block: f16 keys and values, or int8 ones with an f32 scale per token each."""
    return KV_BLOCK_SIZE * (2 * head_size + 8 if quantized else 4 * head_size)


def _get_layer_bytes(spec: KVCacheSpec, quantized: bool) -> int:
    """Return the size of one layer's part of a block."""
    if spec.token_bytes:
        return -(-KV_BLOCK_SIZE * spec.token_bytes // 64) * 64
    return spec.num_kv_heads * get_head_bytes(spec.head_size, quantized)


class KVLayerLocation(NamedTuple):
    group_index: int
    offset: int  # in bytes, within a block of the group


class KVCacheConfig:
    """KV cache layout. Layers with the same sliding-window size form a group.

    One block holds KV_BLOCK_SIZE tokens for every layer of its group. `window_sizes` (None for full attention) and
    `block_bytes` are indexed by group, and `locations` by a layer's `cache_index`.
    """

    def __init__(self, graph: ModelGraph, quantized: bool) -> None:
        self.quantized = quantized
        kv_specs = [spec for spec in graph.state_specs if isinstance(spec, KVCacheSpec)]
        # A cache that several layers read needs the largest of their windows.
        cache_windows: dict[int, int | None] = {}
        for spec in kv_specs:
            window = spec.sliding_window
            previous_window = cache_windows.get(spec.cache_index, 0)
            cache_windows[spec.cache_index] = (
                None if window is None or previous_window is None else max(window, previous_window)
            )
        self.window_sizes = list(dict.fromkeys(cache_windows.values()))
        self.block_bytes = [0] * len(self.window_sizes)
        self.locations: dict[int, KVLayerLocation] = {}
        is_transient = _has_transient_cache(graph)
        for spec in kv_specs:
            if spec.cache_index not in self.locations:
                group_index = self.window_sizes.index(cache_windows[spec.cache_index])
                offset = 0 if is_transient else self.block_bytes[group_index]
                self.locations[spec.cache_index] = KVLayerLocation(group_index, offset)
                end_offset = offset + _get_layer_bytes(spec, quantized)
                self.block_bytes[group_index] = max(self.block_bytes[group_index], end_offset)
        self.state_bytes = 0
        self.state_offsets: dict[int, int] = {}  # in floats, by `state_index`; the convolution state comes first
        for state_spec in graph.state_specs:
            if isinstance(state_spec, RecurrentStateSpec):
                self.state_offsets[state_spec.state_index] = self.state_bytes // 4
                self.state_bytes += 4 * (state_spec.conv_state_size + state_spec.matrix_state_size)

    def get_first_block(self, group_index: int, length: int) -> int:
        """Return the index of the earliest block that a token at position `length` attends to."""
        window = self.window_sizes[group_index]
        return 0 if window is None else max(0, length - window + 1) // KV_BLOCK_SIZE

    def get_max_sequence_bytes(self, token_count: int, max_num_batched_tokens: int) -> int:
        """Return the peak cache size of one sequence while it grows to `token_count` tokens."""
        token_counts = [
            token_count
            if window is None
            else min(token_count, window + WINDOW_SLACK + max_num_batched_tokens + KV_BLOCK_SIZE)
            for window in self.window_sizes
        ]
        recurrent_bytes = min(1 + MAX_SNAPSHOTS, -(-token_count // SNAPSHOT_MARGIN)) * self.state_bytes
        return recurrent_bytes + sum(
            count_blocks(count) * size for count, size in zip(token_counts, self.block_bytes, strict=True)
        )


def _has_transient_cache(graph: ModelGraph) -> bool:
    """Return whether layers can overwrite each other's keys and values, as an encoder's never outlive their layer."""
    cached_ops = [op for op in graph.ops if isinstance(op.state_spec, KVCacheSpec)]
    is_bidirectional = all(isinstance(op, Attention) and op.key and not op.causal for op in cached_ops)
    return is_bidirectional and any(isinstance(op, Pool) for op in graph.ops)


def count_blocks(token_count: int) -> int:
    return -(-token_count // KV_BLOCK_SIZE)
