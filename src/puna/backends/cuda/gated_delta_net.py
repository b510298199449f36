"""Lowers the Gated DeltaNet op: the causal convolution, its state update, and the delta rule."""

from collections.abc import Iterator
from typing import Any

from puna.backends.common.op_configs import DeltaNetConfig
from puna.backends.cuda.context import LoweringContext
from puna.backends.cuda.device import KernelLaunch, ceil_div, make_launch, next_power_of_two
from puna.backends.cuda.kernels import gated_delta_net
from puna.graph.ops import GatedDeltaNet

_STATE_TILE_COLUMNS = 32  # of a head's recurrent state, per program


def lower_gated_delta_net(context: LoweringContext, op: GatedDeltaNet) -> Iterator[KernelLaunch]:
    get_vector = context.weights.get_vector
    sequences = context.batch.sequences
    channels = context.buffer_widths[op.source]
    config = DeltaNetConfig.from_op(op)
    source = context.get_buffer(op.source)
    convolved = context.get_scratch("convolved", channels)
    offset = context.cache_config.state_offsets[op.state_index]
    (grid, tile) = context.get_elementwise_grid(channels)
    constants: dict[str, Any] = {"SEQUENCE_WORDS": context.batch.sequence_words, "CONFIG": config}
    yield make_launch(
        gated_delta_net.causal_conv1d,
        grid,
        context.rows.count,
        context.rows.words,
        source,
        get_vector(op.conv_weight),
        convolved,
        offset,
        CONFIG=config,
        TILE=tile,
    )
    yield make_launch(
        gated_delta_net.update_conv_state,
        (context.bucket.max_query_tiles, grid[1]),
        sequences.count,
        sequences.words,
        source,
        offset,
        **constants,
        TILE=tile,
    )
    gates = (
        context.get_buffer(op.alpha),
        context.get_buffer(op.beta),
        get_vector(op.decay_rate),
        get_vector(op.decay_bias),
    )
    state_grid = (
        context.bucket.max_query_tiles,
        config.num_value_heads,
        ceil_div(config.value_size, _STATE_TILE_COLUMNS),
    )
    yield make_launch(
        gated_delta_net.gated_delta_rule_step,
        state_grid,
        sequences.count,
        sequences.words,
        convolved,
        *gates,
        context.get_buffer(op.target),
        offset,
        **constants,
        KEYS=next_power_of_two(config.key_size),
        VALUES=_STATE_TILE_COLUMNS,
    )
