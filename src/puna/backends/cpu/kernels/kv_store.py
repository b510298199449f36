"""The inputs of attention: per-head norm and RoPE, and reading and writing heads in the paged KV cache."""

from typing import NamedTuple

from puna.backends.common.op_configs import NormConfig
from puna.backends.cpu.kernels import rope
from puna.backends.cpu.kernels.batch_layout import RowsHeader, SequenceRecord, get_row_stride
from puna.backends.cpu.kernels.norm import apply_norm
from puna.jit import (
    F32,
    I8,
    I32,
    I64,
    U16,
    Isa,
    Pointer,
    Value,
    Variable,
    constant,
    iterate_vectors,
    loop,
    math_ops,
    maximum,
    select,
)
from puna.jit.function import get_builder
from puna.jit.pool import task_kernel
from puna.jit.records import IntField, PointerField, Record
from puna.kv_cache.config import KV_BLOCK_SIZE, get_head_bytes


class AttentionConfig(NamedTuple):
    """The compile-time constants of an `Attention` op."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    rotary_dim: int  # 0 without RoPE
    interleaved: bool
    norms: tuple[NormConfig | None, ...]  # of queries, keys and values
    causal: bool
    sliding_window: int | None
    softcap: float | None
    has_alibi: bool
    has_sinks: bool
    is_quantized: bool
    uses_key_spans: bool = False
    rope_group_count: int = 1
    max_bias_distance: int = 0  # 0 without a relative position bias

    @property
    def queries_per_kv_head(self) -> int:
        return self.num_heads // self.num_kv_heads


class HeadSource(Record):
    """The buffer and the per-head norm of the queries, the keys or the values."""

    buffer = PointerField(F32)
    norm_weight = PointerField(F32)
    norm_bias = PointerField(F32)
    norm_stride = IntField()  # floats between the norm weights of consecutive heads


class AttentionArgs(Record):
    rows = PointerField()
    sources = PointerField()  # one HeadSource for each of QUERIES, KEYS and VALUES
    target = PointerField(F32)
    rope_table = PointerField(F32)
    group_index = IntField()
    layer_offset = IntField()  # in bytes, within a KV block
    alibi_slopes = PointerField(F32)
    # (num_heads, 2 * (max_bias_distance + KV_BLOCK_SIZE) + 1), by distance, with the outermost values repeated
    relative_biases = PointerField(F32)
    sinks = PointerField(F32)
    key_spans = PointerField(I32)  # (tokens, 2): the first and the end position of each token's span
    tiles = PointerField()
    tile_count = PointerField(I64)
    merge_tiles = PointerField()
    partials = PointerField(F32)  # (MAX_KV_SPLITS, num_heads) softmax states


QUERIES, KEYS, VALUES = range(3)


def load_head(
    config: AttentionConfig, args: AttentionArgs, role: int, row: Value, head: Value, output: Pointer
) -> None:
    """Copy one head of `row` to `output`, with its norm and RoPE applied. `role` is QUERIES, KEYS or VALUES."""
    source = HeadSource(args.sources, role)
    width = config.head_size * (config.num_heads if role == QUERIES else config.num_kv_heads)
    start = source.buffer + row * get_row_stride(width) + head * config.head_size
    norm_offset = head * source.norm_stride
    apply_norm(
        config.norms[role],
        start,
        output,
        config.head_size,
        source.norm_weight + norm_offset,
        source.norm_bias + norm_offset,
    )
    if config.rotary_dim and role != VALUES:
        rope_table = args.rope_table + row * (2 * config.rotary_dim)
        rope.apply_rope(output, rope_table, config.rotary_dim, config.interleaved, config.rope_group_count)


class KVHeadBlocks:
    """One KV head's keys and values in the blocks of one sequence: f16, or int8 with a scale per token."""

    def __init__(self, config: AttentionConfig, args: AttentionArgs, sequence: SequenceRecord, head: Value) -> None:
        self._config = config
        self._block_table = Pointer.from_address(sequence.block_tables[args.group_index], I64)
        self._offset = args.layer_offset + head * get_head_bytes(config.head_size, config.is_quantized)

    def get_keys(self, block: Value) -> Pointer:
        """Return the keys in `block`, of shape (head_size, KV_BLOCK_SIZE)."""
        return Pointer.from_address(self._block_table[block] + self._offset, I8 if self._config.is_quantized else U16)

    def get_values(self, block: Value) -> Pointer:
        """Return the values in `block`, of shape (KV_BLOCK_SIZE, head_size)."""
        return self.get_keys(block) + KV_BLOCK_SIZE * self._config.head_size

    def get_scales(self, block: Value, role: int) -> Pointer:
        """Return the KV_BLOCK_SIZE scales of the KEYS or VALUES in `block`. Only a quantized cache has them."""
        key_scales = (self.get_keys(block) + 2 * KV_BLOCK_SIZE * self._config.head_size).cast(F32)
        return key_scales + KV_BLOCK_SIZE * (role == VALUES)

    def convert_to_f32(self, stored: Value) -> Value:
        return stored.to(F32) if self._config.is_quantized else math_ops.from_f16(stored)

    def store_head(self, role: int, position: Value, head: Pointer) -> None:
        """Convert the f32 vector `head` to the cache type, and store it as the key or value at `position`."""
        block = position // KV_BLOCK_SIZE
        slot = position % KV_BLOCK_SIZE
        head_size = self._config.head_size
        if self._config.is_quantized:
            absmax = Variable(constant(I32, 0))
            for offset, lanes in iterate_vectors(head_size, get_builder().isa.lanes):
                absmax.value = maximum(absmax.value, abs(head.load(offset, lanes)).view(I32).max())
            scale = absmax.value.view(F32) / 127
            self.get_scales(block, role)[slot] = scale
            inverse_scale = select(scale > 1e-30, 1.0 / scale, 0.0)
        target = self.get_keys(block) + slot if role == KEYS else self.get_values(block) + slot * head_size
        for offset, lanes in iterate_vectors(head_size, get_builder().isa.lanes):
            value = head.load(offset, lanes)
            if self._config.is_quantized:
                stored = math_ops.round_to_int(value * inverse_scale).to(I8)
            else:
                stored = math_ops.to_f16(math_ops.clamp(value, -math_ops.F16_MAX, math_ops.F16_MAX))
            if role == VALUES:
                target[offset] = stored
            else:
                for lane in range(lanes):
                    target[(offset + lane) * KV_BLOCK_SIZE] = stored[lane]


@task_kernel
def store_kv(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, config: AttentionConfig
) -> None:
    """Write this step's keys and values to the KV cache.

    One work item is one (KV head, token) pair. A head's tokens are consecutive, since they share CPU cache lines.
    """
    args = AttentionArgs(arguments)
    head_buffer = scratch.cast(F32)
    rows = RowsHeader(args.rows)
    for item in loop(first, end):
        head = item // rows.count
        index = item % rows.count
        row = rows.get_row(index)
        kv_blocks = KVHeadBlocks(config, args, SequenceRecord.from_address(row.sequence), head)
        for role in (KEYS, VALUES):
            load_head(config, args, role, index, head, head_buffer)
            kv_blocks.store_head(role, row.position, head_buffer)
