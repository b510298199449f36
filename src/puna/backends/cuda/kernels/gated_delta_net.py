"""Gated DeltaNet kernels.

A layer's recurrent state is F32: the convolution inputs (conv_kernel_size - 1, channels), then a matrix
(key_size, value_size) for each value head.
"""

import triton
import triton.language as tl

from puna.backends.cuda.kernels.primitives import (
    COUNT,
    FIRST_ROW,
    SNAPSHOT,
    SNAPSHOT_LENGTH,
    START,
    STATE,
    load_sequence,
)


@triton.jit
def _load_state_pointer(word: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.pointer_type(tl.float32)) + offset


@triton.jit
def _load_conv_inputs(
    sequence: tl.tuple,
    source: tl.tensor,
    offset: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Load the inputs at `tokens`, indexed within this step. Negative indices read the convolution state."""
    new = tl.load(
        source + (tl.load(sequence + FIRST_ROW) + tokens) * CONFIG.channel_count + channels, mask & (tokens >= 0), 0.0
    )
    conv_state = (
        _load_state_pointer(sequence + STATE, offset)
        + (tokens + (CONFIG.conv_kernel_size - 1)) * CONFIG.channel_count
        + channels
    )
    return new + tl.load(conv_state, mask & (tokens < 0), 0.0)


@triton.jit
def causal_conv1d(
    count: tl.tensor,
    rows: tl.tensor,
    source: tl.tensor,
    conv_weight: tl.tensor,
    convolved: tl.tensor,
    offset: tl.tensor,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Apply the depthwise causal convolution and SiLU. The grid is (rows, channel tiles)."""
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row >= tl.load(count):
        return
    sequence = load_sequence(rows, row)
    mask = channels < CONFIG.channel_count
    total = tl.zeros((TILE,), tl.float32)
    for tap in tl.static_range(CONFIG.conv_kernel_size):
        token = row - tl.load(sequence + FIRST_ROW) + (tap + 1 - CONFIG.conv_kernel_size)
        weight = tl.load(conv_weight + channels * CONFIG.conv_kernel_size + tap, mask, 0.0)
        total += weight * _load_conv_inputs(sequence, source, offset, token, channels, mask, CONFIG)
    tl.store(convolved + row * CONFIG.channel_count + channels, total / (1 + tl.exp(-total)), mask)


@triton.jit
def update_conv_state(
    count: tl.tensor,
    sequences: tl.tensor,
    source: tl.tensor,
    offset: tl.tensor,
    SEQUENCE_WORDS: tl.constexpr,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Shift the step's last inputs into the convolution state and any snapshot. Each row is read before its write."""
    if tl.program_id(0) >= tl.load(count):
        return
    sequence = sequences + tl.program_id(0) * SEQUENCE_WORDS
    channels = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = channels < CONFIG.channel_count
    snapshot_token = tl.load(sequence + SNAPSHOT_LENGTH) - tl.load(sequence + START)
    for tap in tl.static_range(CONFIG.conv_kernel_size - 1):
        offsets = offset + tap * CONFIG.channel_count + channels
        token_offset = tap + 1 - CONFIG.conv_kernel_size
        if snapshot_token >= 0:
            tl.store(
                _load_state_pointer(sequence + SNAPSHOT, offsets),
                _load_conv_inputs(sequence, source, offset, snapshot_token + token_offset, channels, mask, CONFIG),
                mask,
            )
        latest = _load_conv_inputs(
            sequence, source, offset, tl.load(sequence + COUNT) + token_offset, channels, mask, CONFIG
        )
        tl.debug_barrier()
        tl.store(_load_state_pointer(sequence + STATE, offsets), latest, mask)


@triton.jit
def gated_delta_rule_step(
    count: tl.tensor,
    sequences: tl.tensor,
    convolved: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    target: tl.tensor,
    offset: tl.tensor,
    SEQUENCE_WORDS: tl.constexpr,
    CONFIG: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Run the delta rule over a sequence's tokens, with a KEYS x VALUES tile of one head's state in registers.

    The grid is (sequences, value heads, column tiles).
    """
    if tl.program_id(0) >= tl.load(count):
        return
    sequence = sequences + tl.program_id(0) * SEQUENCE_WORDS
    head = tl.program_id(1)
    key_indices = tl.arange(0, KEYS)
    columns = tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    key_mask = key_indices < CONFIG.key_size
    value_mask = columns < CONFIG.value_size
    mask = key_mask[:, None] & value_mask[None, :]
    offsets = (
        offset
        + (CONFIG.conv_kernel_size - 1) * CONFIG.channel_count
        + (head * CONFIG.key_size + key_indices[:, None]) * CONFIG.value_size
        + columns[None, :]
    )
    state = tl.load(_load_state_pointer(sequence + STATE, offsets), mask, 0.0)
    snapshot_token = tl.load(sequence + SNAPSHOT_LENGTH) - tl.load(sequence + START)
    first = tl.load(sequence + FIRST_ROW)
    rate = tl.load(decay_rate + head)
    bias = tl.load(decay_bias + head)
    KEY_CHANNELS: tl.constexpr = CONFIG.num_key_heads * CONFIG.key_size
    for token in range(tl.load(sequence + COUNT).to(tl.int32)):
        if token == snapshot_token:
            tl.store(_load_state_pointer(sequence + SNAPSHOT, offsets), state, mask)
        row = convolved + (first + token) * CONFIG.channel_count
        gates = (first + token) * CONFIG.num_value_heads + head
        queries = row + head % CONFIG.num_key_heads * CONFIG.key_size + key_indices
        query = tl.load(queries, key_mask, 0.0)
        key = tl.load(queries + KEY_CHANNELS, key_mask, 0.0)
        query = query / tl.sqrt(tl.sum(query * query) + 1e-6)
        key = key / tl.sqrt(tl.sum(key * key) + 1e-6)
        value = tl.load(row + 2 * KEY_CHANNELS + head * CONFIG.value_size + columns, value_mask, 0.0)
        x = tl.load(alpha + gates) + bias
        state *= tl.exp(rate * (tl.where(x < 0, 0.0, x) + tl.log(1 + tl.exp(-tl.abs(x)))))
        delta = (value - tl.sum(state * key[:, None], 0)) / (1 + tl.exp(-tl.load(beta + gates)))
        state += key[:, None] * delta[None, :]
        output = tl.sum(state * query[:, None], 0) * CONFIG.key_size**-0.5
        tl.store(target + gates * CONFIG.value_size + columns, output, value_mask)
    tl.store(_load_state_pointer(sequence + STATE, offsets), state, mask)
