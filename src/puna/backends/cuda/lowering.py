"""Lowers a model graph's ops to kernel launches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from puna.backends.common.op_configs import NormConfig, get_norm_weight_stride
from puna.backends.cuda import attention, gated_delta_net, linear, moe
from puna.backends.cuda.context import LoweringContext, choose_warp_count
from puna.backends.cuda.device import KernelLaunch, ceil_div, make_launch, next_power_of_two
from puna.backends.cuda.kernels import primitives, rowwise
from puna.graph import ops
from puna.graph.ops import Elementwise, Embed, GatherOutputs, LinearWeight, Normalize, Op, Pool, StridedSlice

_INDEX_WORDS = {
    Embed.IndexBy.TOKEN: primitives.TOKEN,
    Embed.IndexBy.POSITION: primitives.POSITION,
    Embed.IndexBy.TOKEN_TYPE: primitives.TOKEN_TYPE,
}
_NORM_TILE_SIZE = 1024  # values per program, when a norm's groups are small


def _lower_embed(context: LoweringContext, op: Embed) -> Iterator[KernelLaunch]:
    weight = context.weights.get_matrix(LinearWeight(op.table))
    width = context.buffer_widths[op.target]
    tile = 32 if weight.is_quantized else context.get_elementwise_grid(width)[1]
    yield make_launch(
        rowwise.embed_tokens,
        (context.max_rows, ceil_div(weight.blocks_per_row, tile)),
        context.rows.count,
        context.rows.words,
        context.get_buffer(op.target),
        weight.data,
        weight.table,
        _INDEX_WORDS[op.index_by].value,
        weight.layout.rows - 1,
        float(op.scale),
        warps=1 if weight.is_quantized else 4,
        WIDTH=width,
        ACCUMULATE=op.accumulate,
        **weight.get_constants(),
        TILE=tile,
    )


def _lower_normalize(context: LoweringContext, op: Normalize) -> Iterator[KernelLaunch]:
    width = context.buffer_widths[op.source]
    size = op.group_size or width
    tile = next_power_of_two(size)
    groups = min(next_power_of_two(width // size), max(_NORM_TILE_SIZE // tile, 1))
    yield make_launch(
        rowwise.normalize_rows,
        (context.max_rows, ceil_div(width // size, groups)),
        context.rows.count,
        context.get_buffer(op.source),
        context.get_buffer(op.target),
        *context.get_norm_weights(op.norm),
        warps=choose_warp_count(groups * tile),
        WIDTH=width,
        SIZE=size,
        WEIGHT_STRIDE=get_norm_weight_stride(context.weights.get_element_count(op.norm.weight), size),
        NORM=NormConfig.from_norm(op.norm),
        ACCUMULATE=op.accumulate,
        GROUPS=groups,
        TILE=tile,
    )


def _lower_elementwise(context: LoweringContext, op: Elementwise) -> Iterator[KernelLaunch]:
    width = context.buffer_widths[op.source]
    factor = op.factor
    grid, tile = context.get_elementwise_grid(width)
    factors = context.get_buffer(factor) + op.factor_offset if factor else context.weights.zeros
    pointers = context.rows.count, context.get_buffer(op.source), context.get_buffer(op.target), factors
    scalars = float(op.inner_scale), float(op.scale), op.activation.value
    widths = {"WIDTH": width, "FACTOR_WIDTH": context.buffer_widths[factor] if factor else 0}
    yield make_launch(
        rowwise.apply_elementwise, grid, *pointers, *scalars, warps=4, **widths, ACCUMULATE=op.accumulate, TILE=tile
    )


def _lower_strided_slice(context: LoweringContext, op: StridedSlice) -> Iterator[KernelLaunch]:
    source_width = context.buffer_widths[op.source]
    width = context.buffer_widths[op.target]
    grid, tile = context.get_elementwise_grid(width)
    pointers = context.rows.count, context.get_buffer(op.source) + op.start, context.get_buffer(op.target)
    yield make_launch(
        rowwise.copy_strided_slice,
        grid,
        *pointers,
        SOURCE_WIDTH=source_width,
        WIDTH=width,
        SIZE=op.size,
        STRIDE=op.stride,
        TILE=tile,
    )


def _make_gather_launch(context: LoweringContext, source: str, target: str, method: Pool.Method) -> KernelLaunch:
    width = context.buffer_widths[source]
    outputs = replace(context, is_gathered=True)
    grid, tile = outputs.get_elementwise_grid(width)
    pointers = outputs.rows.count, outputs.rows.words, context.get_buffer(source), outputs.get_buffer(target)
    return make_launch(rowwise.gather_outputs, grid, *pointers, WIDTH=width, METHOD=method.value, TILE=tile)


def _lower_gather_outputs(context: LoweringContext, op: GatherOutputs) -> Iterator[KernelLaunch]:
    return (_make_gather_launch(context, buffer, buffer, Pool.Method.FIRST) for buffer in op.buffers)


def _lower_pool(context: LoweringContext, op: Pool) -> Iterator[KernelLaunch]:
    yield _make_gather_launch(context, op.source, op.target, op.method)


_LOWERINGS: dict[type, Callable[[LoweringContext, Any], Iterator[KernelLaunch]]] = {
    ops.Embed: _lower_embed,
    ops.Normalize: _lower_normalize,
    ops.Linear: linear.lower_linear,
    ops.GatedActivation: linear.lower_gated_activation,
    ops.Elementwise: _lower_elementwise,
    ops.Attention: attention.lower_attention,
    ops.StridedSlice: _lower_strided_slice,
    ops.MoE: moe.lower_moe,
    ops.GatedDeltaNet: gated_delta_net.lower_gated_delta_net,
    ops.GatherOutputs: _lower_gather_outputs,
    ops.Pool: _lower_pool,
}


def lower_ops(context: LoweringContext, ops: Sequence[Op]) -> list[KernelLaunch]:
    launches: list[KernelLaunch] = []
    for op in ops:
        gathers_outputs = isinstance(op, GatherOutputs | Pool)
        if gathers_outputs and not context.bucket.max_outputs:
            break
        launches += _LOWERINGS[type(op)](context, op)
        context = replace(context, is_gathered=True) if gathers_outputs else context
    return launches
