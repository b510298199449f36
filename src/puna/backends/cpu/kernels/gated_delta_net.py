"""Gated DeltaNet (linear attention): a causal convolution, then the gated delta rule.

Tokens update a head's state one at a time, so the result does not depend on how a prefill is chunked.
"""

from puna.backends.common.op_configs import DeltaNetConfig
from puna.backends.cpu.kernels.activations import apply_activation
from puna.backends.cpu.kernels.batch_layout import SequenceRecord, get_row_stride
from puna.backends.cpu.kernels.norm import reduce_sum
from puna.backends.cpu.kernels.recurrent import (
    PREFETCH_FLOATS,
    RecurrentArgs,
    StateSlice,
    compute_decay,
    convolve_vector,
)
from puna.graph.ops import Activation
from puna.jit import (
    F32,
    Isa,
    Pointer,
    Value,
    Variable,
    constant,
    fma,
    if_then,
    iterate_vectors,
    loop,
    math_ops,
    minimum,
)
from puna.jit.function import get_builder
from puna.jit.pool import task_kernel
from puna.jit.records import PointerField


class DeltaNetArgs(RecurrentArgs):
    source = PointerField(F32)
    conv_weight = PointerField(F32)  # (conv_kernel_size, channel_count)
    convolved = PointerField(F32)
    alpha = PointerField(F32)
    beta = PointerField(F32)
    decay_rate = PointerField(F32)
    decay_bias = PointerField(F32)
    target = PointerField(F32)


@task_kernel
def causal_conv1d(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, config: DeltaNetConfig
) -> None:
    """Apply the depthwise causal convolution and SiLU to (tokens, channel_count), and L2-normalize queries and keys.

    One work item is one (sequence, head) pair, over the query, key and value heads.
    """
    args = DeltaNetArgs(arguments)
    qk_head_count = 2 * config.num_key_heads
    head_count = qk_head_count + config.num_value_heads
    for item in loop(first, end):
        sequence = SequenceRecord(args.sequences, item // head_count)
        head = item % head_count
        with if_then(head < qk_head_count):
            _convolve_head(args, sequence, config, head * config.key_size, config.key_size, l2_normalize=True)
        with if_then(head >= qk_head_count):
            channel = (head - qk_head_count) * config.value_size + qk_head_count * config.key_size
            _convolve_head(args, sequence, config, channel, config.value_size, l2_normalize=False)


def _convolve_head(
    args: DeltaNetArgs, sequence: SequenceRecord, config: DeltaNetConfig, channel: Value, size: int, l2_normalize: bool
) -> None:
    """Convolve `size` channels from `channel`. Their state is the last inputs, (conv_kernel_size - 1, size)."""
    row_stride = get_row_stride(config.channel_count)
    vector_lanes = get_builder().isa.lanes
    history_length = config.conv_kernel_size - 1
    conv_weight = args.conv_weight + channel
    sources = args.source + channel
    targets = args.convolved + channel
    state = StateSlice(args, sequence, channel * history_length, size * history_length)
    conv_state = state.values
    for row in state.iterate_rows():
        source = sources + row * row_stride
        target = targets + row * row_stride
        for offset, lanes in iterate_vectors(size, vector_lanes):
            source.prefetch(8 * row_stride + offset, 2)
            target.prefetch(8 * row_stride + offset, 2)
            weights = [
                conv_weight.load(tap * config.channel_count + offset, lanes) for tap in range(config.conv_kernel_size)
            ]
            convolved = convolve_vector(source.load(offset, lanes), conv_state + offset, size, weights)
            target[offset] = apply_activation(Activation.SILU, convolved)
        if l2_normalize:
            inverse_norm = 1.0 / (reduce_sum(target, size, squared=True) + 1e-6).sqrt()
            for offset, lanes in iterate_vectors(size, vector_lanes):
                target[offset] = target.load(offset, lanes) * inverse_norm


@task_kernel
def gated_delta_rule_step(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, config: DeltaNetConfig
) -> None:
    """Update each (key_size, value_size) state with every token, and write query @ state to the target.

    One work item is one (sequence, value head) pair. The state is stored in column tiles that fit in the L1 cache.
    """
    args = DeltaNetArgs(arguments)
    for item in loop(first, end):
        sequence = SequenceRecord(args.sequences, item // config.num_value_heads)
        head = item % config.num_value_heads
        for column, lanes in iterate_vectors(config.value_size, isa.lanes * isa.register_count // 8):
            _update_state_tile(args, sequence, config, head, head * config.value_size + column, lanes)


def _update_state_tile(
    args: DeltaNetArgs, sequence: SequenceRecord, config: DeltaNetConfig, head: Value, column: Value, lanes: int
) -> None:
    """Run the delta rule on `lanes` columns of a head's state.

    The pass that updates the tile for one token also computes `prediction`, key @ state, for the next token.
    """
    key_size = config.key_size
    row_stride = get_row_stride(config.channel_count)
    zeros = constant(F32.with_lanes(lanes), 0)
    group_size = config.num_value_heads // config.num_key_heads
    key_head = head // group_size if config.grouped_heads else head % config.num_key_heads
    queries = args.convolved + key_head * key_size
    values = args.convolved + 2 * config.num_key_heads * key_size + column
    keys = queries + config.num_key_heads * key_size
    last_row = sequence.first_row + sequence.token_count - 1
    conv_state_size = config.channel_count * (config.conv_kernel_size - 1)
    state = StateSlice(args, sequence, column * key_size + conv_state_size, key_size * lanes)
    tile = state.values
    prediction = Variable(zeros)
    first_key = keys + sequence.first_row * row_stride
    for index in loop(key_size):
        for line in range(0, lanes, 16):
            tile.prefetch(index * lanes + line + PREFETCH_FLOATS)
        prediction.value = fma(tile.load(index * lanes, lanes), first_key[index], prediction.value)
    for row in state.iterate_rows():
        query = queries + row * row_stride
        key = keys + row * row_stride
        next_key = keys + minimum(row + 1, last_row) * row_stride
        target = args.target + row * get_row_stride(config.num_value_heads * config.value_size) + column
        gate_offset = row * get_row_stride(config.num_value_heads) + head
        for pointer, size in ((query, key_size), (key, key_size), (values + row * row_stride, lanes)):
            for line in range(0, size, 16):
                pointer.prefetch(3 * row_stride + line, 2)
        time_step = apply_activation(Activation.SOFTPLUS, args.alpha[gate_offset] + args.decay_bias[head])
        decay = compute_decay(args.decay_rate[head] * time_step)
        error = values.load(row * row_stride, lanes) - prediction.value * decay
        delta = error * math_ops.sigmoid(args.beta[gate_offset])
        output = Variable(zeros)
        prediction.value = zeros
        for index in loop(key_size):
            updated = fma(delta, key[index], tile.load(index * lanes, lanes) * decay)
            tile[index * lanes] = updated
            output.value = fma(updated, query[index], output.value)
            prediction.value = fma(updated, next_key[index], prediction.value)
        target[0] = output.value * key_size**-0.5
