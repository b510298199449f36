"""The depthwise causal convolution and Mamba2's selective scan.

Tokens update the state one at a time, so the result does not depend on how a prefill is chunked.
"""

from typing import NamedTuple

from puna.backends.cpu.kernels.activations import apply_activation
from puna.backends.cpu.kernels.batch_layout import SequenceRecord, get_row_stride
from puna.backends.cpu.kernels.recurrent import (
    PREFETCH_FLOATS,
    RecurrentArgs,
    StateSlice,
    compute_decay,
    convolve_vector,
)
from puna.graph.ops import Activation
from puna.jit import F32, Isa, Pointer, Value, Variable, constant, fma, if_then, iterate_vectors, loop
from puna.jit.pool import task_kernel
from puna.jit.records import PointerField

_PREFETCH_ROWS = 4


class ConvConfig(NamedTuple):
    channel_count: int
    tile_size: int  # channels per work item; a divisor of `channel_count`
    kernel_size: int
    dilation: int
    has_bias: bool
    activation: Activation


class ConvArgs(RecurrentArgs):
    source = PointerField(F32)
    weight = PointerField(F32)  # (kernel_size, channel_count)
    bias = PointerField(F32)
    target = PointerField(F32)


class ScanConfig(NamedTuple):
    num_heads: int
    head_size: int
    group_count: int
    state_size: int


class ScanArgs(RecurrentArgs):
    source = PointerField(F32)
    time_step = PointerField(F32)
    decay_rate = PointerField(F32)
    time_step_bias = PointerField(F32)
    skip_weight = PointerField(F32)
    target = PointerField(F32)


@task_kernel
def convolve_channels(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, config: ConvConfig
) -> None:
    """Apply `CausalConv`. One work item is one (sequence, tile of channels) pair, whose state is its latest inputs."""
    args = ConvArgs(arguments)
    row_stride = get_row_stride(config.channel_count)
    tile_count = config.channel_count // config.tile_size
    history_length = (config.kernel_size - 1) * config.dilation
    for item in loop(first, end):
        channel = item % tile_count * config.tile_size
        sequence = SequenceRecord(args.sequences, item // tile_count)
        state = StateSlice(args, sequence, channel * history_length, config.tile_size * history_length)
        weight = args.weight + channel
        bias = args.bias + channel
        for row in state.iterate_rows():
            source = args.source + row * row_stride + channel
            target = args.target + row * row_stride + channel
            for offset, lanes in iterate_vectors(config.tile_size, isa.lanes):
                source.prefetch(_PREFETCH_ROWS * row_stride + offset, 2)
                target.prefetch(_PREFETCH_ROWS * row_stride + offset, 2)
                weights = [weight.load(tap * config.channel_count + offset, lanes) for tap in range(config.kernel_size)]
                value = source.load(offset, lanes)
                value = convolve_vector(value, state.values + offset, config.tile_size, weights, config.dilation)
                value = value + bias.load(offset, lanes) if config.has_bias else value
                target[offset] = apply_activation(config.activation, value)


@task_kernel
def selective_scan(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, config: ScanConfig
) -> None:
    """Apply `SelectiveScan`. One work item is one (sequence, head) pair, whose state is stored in column tiles."""
    args = ScanArgs(arguments)
    for item in loop(first, end):
        sequence = SequenceRecord(args.sequences, item // config.num_heads)
        head = item % config.num_heads
        for column, lanes in iterate_vectors(config.head_size, isa.lanes * isa.register_count // 8):
            _scan_state_tile(args, sequence, config, head, head * config.head_size + column, lanes)


def _scan_state_tile(
    args: ScanArgs, sequence: SequenceRecord, config: ScanConfig, head: Value, column: Value, lanes: int
) -> None:
    state_size = config.state_size
    inner_size = config.num_heads * config.head_size
    row_stride = get_row_stride(inner_size + 2 * config.group_count * state_size)
    group = head // (config.num_heads // config.group_count)
    state = StateSlice(args, sequence, column * state_size, state_size * lanes)
    tile = state.values
    for row in state.iterate_rows():
        source = args.source + row * row_stride
        input_projection = source + (inner_size + group * state_size)  # B
        output_projection = input_projection + config.group_count * state_size  # C
        for pointer, size in (
            (source + column, lanes),
            (input_projection, state_size),
            (output_projection, state_size),
        ):
            for line in range(0, size, 16):
                pointer.prefetch(_PREFETCH_ROWS * row_stride + line, 2)
        time_step = args.time_step[row * get_row_stride(config.num_heads) + head] + args.time_step_bias[head]
        time_step = apply_activation(Activation.SOFTPLUS, time_step)
        decay = compute_decay(args.decay_rate[head] * time_step)
        inputs = source.load(column, lanes)
        scaled_inputs = inputs * time_step
        output = Variable(constant(F32.with_lanes(lanes), 0))
        # Only a step's first token finds the state outside the CPU cache.
        is_first_row = row.equals(sequence.first_row)
        for is_cold, condition in ((True, is_first_row), (False, ~is_first_row)):
            with if_then(condition):
                for index in loop(state_size):
                    for line in range(0, lanes * is_cold, 16):
                        tile.prefetch(index * lanes + line + PREFETCH_FLOATS)
                    updated = fma(scaled_inputs, input_projection[index], tile.load(index * lanes, lanes) * decay)
                    tile[index * lanes] = updated
                    output.value = fma(updated, output_projection[index], output.value)
        args.target[row * get_row_stride(inner_size) + column] = fma(inputs, args.skip_weight[head], output.value)
