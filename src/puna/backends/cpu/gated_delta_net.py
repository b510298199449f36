"""Lowers `GatedDeltaNet` to its two phases: the causal convolution and the delta rule."""

from collections.abc import Iterator

import numpy as np

from puna.backends.common.op_configs import DeltaNetConfig
from puna.backends.cpu.context import LoweringContext
from puna.backends.cpu.kernels.batch_layout import get_row_stride
from puna.backends.cpu.kernels.gated_delta_net import DeltaNetArgs, causal_conv1d, gated_delta_rule_step
from puna.graph.ops import GatedDeltaNet
from puna.jit.pool import make_phase
from puna.jit.records import PackedRecords


def lower_gated_delta_net(context: LoweringContext, op: GatedDeltaNet) -> Iterator[PackedRecords]:
    config = DeltaNetConfig.from_op(op)
    weights = context.weights
    sequences = context.batch.sequences
    conv_weight = weights.get_vector(op.conv_weight)
    assert conv_weight is not None
    arguments = DeltaNetArgs.pack(
        sequences=sequences,
        group_count=len(context.cache_config.window_sizes),
        state_offset=context.cache_config.state_offsets[op.state_index],
        source=context.get_buffer(op.source),
        conv_weight=np.ascontiguousarray(conv_weight.reshape(config.channel_count, config.conv_kernel_size).T),
        convolved=context.workspace.get_array("convolved", context.rows.capacity, get_row_stride(config.channel_count)),
        alpha=context.get_buffer(op.alpha),
        beta=context.get_buffer(op.beta),
        decay_rate=weights.get_vector(op.decay_rate),
        decay_bias=weights.get_vector(op.decay_bias),
        target=context.get_buffer(op.target),
    )
    head_count = 2 * config.num_key_heads + config.num_value_heads
    conv_kernel = causal_conv1d.compile(context.isa, config=config)
    yield make_phase(conv_kernel, arguments, sequences.count_address, head_count, 1 if context.is_multi_token else 16)
    delta_rule_kernel = gated_delta_rule_step.compile(context.isa, config=config)
    yield make_phase(delta_rule_kernel, arguments, sequences.count_address, config.num_value_heads)
