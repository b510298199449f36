"""Lowers `CausalConv` and `SelectiveScan`, each to one phase."""

import math
from collections.abc import Iterator

import numpy as np

from puna.backends.cpu.context import LoweringContext
from puna.backends.cpu.kernels import state_space
from puna.graph.recurrent_ops import CausalConv, SelectiveScan
from puna.jit.pool import make_phase
from puna.jit.records import PackedRecords

_MAX_TILE_CHANNELS = 256


def lower_causal_conv(context: LoweringContext, op: CausalConv) -> Iterator[PackedRecords]:
    weight = context.weights.get_vector(op.weight)
    assert weight is not None
    tile_size = math.gcd(op.channel_count, _MAX_TILE_CHANNELS)
    config = state_space.ConvConfig(
        op.channel_count, tile_size, op.kernel_size, op.dilation, op.bias is not None, op.activation
    )
    arguments = state_space.ConvArgs.pack(
        **_get_common_fields(context, op),
        weight=np.ascontiguousarray(weight.reshape(op.channel_count, op.kernel_size).T),
        bias=context.weights.get_vector(op.bias),
    )
    kernel = state_space.convolve_channels.compile(context.isa, config=config)
    grain = 1 if context.is_multi_token else 8
    yield make_phase(kernel, arguments, context.batch.sequences.count_address, op.channel_count // tile_size, grain)


def lower_selective_scan(context: LoweringContext, op: SelectiveScan) -> Iterator[PackedRecords]:
    arguments = state_space.ScanArgs.pack(
        **_get_common_fields(context, op),
        time_step=context.get_buffer(op.time_step),
        decay_rate=context.weights.get_vector(op.decay_rate),
        time_step_bias=context.weights.get_vector(op.time_step_bias),
        skip_weight=context.weights.get_vector(op.skip_weight),
    )
    config = state_space.ScanConfig(op.num_heads, op.head_size, op.group_count, op.state_size)
    kernel = state_space.selective_scan.compile(context.isa, config=config)
    yield make_phase(kernel, arguments, context.batch.sequences.count_address, op.num_heads)


def _get_common_fields(context: LoweringContext, op: CausalConv | SelectiveScan) -> dict[str, object]:
    return {
        "sequences": context.batch.sequences,
        "group_count": len(context.cache_config.window_sizes),
        "state_offset": context.cache_config.state_offsets[op.state_index],
        "source": context.get_buffer(op.source),
        "target": context.get_buffer(op.target),
    }
