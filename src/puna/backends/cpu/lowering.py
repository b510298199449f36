"""Lowers a model graph to phases: compiled kernels with their arguments, which the thread pool runs in order.

The row-wise ops are lowered here. The others have their own modules.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from puna.backends.common.op_configs import NormConfig, get_norm_weight_stride
from puna.backends.cpu import gating, row_attention, state_space
from puna.backends.cpu.attention import lower_attention
from puna.backends.cpu.context import LoweringContext
from puna.backends.cpu.gated_delta_net import lower_gated_delta_net
from puna.backends.cpu.image_inputs import lower_input_embeddings
from puna.backends.cpu.kernels import hadamard, rowwise
from puna.backends.cpu.kernels.batch_layout import get_row_stride
from puna.backends.cpu.kernels.ngram_embedding import NgramArgs, embed_ngrams
from puna.backends.cpu.kernels.rowwise import EmbedArgs, RowwiseArgs
from puna.backends.cpu.linear import lower_gated_activation, lower_linear
from puna.backends.cpu.moe import lower_moe
from puna.graph.attention_ops import HeadwiseLinear, LatentAttention, SelectKeyBlocks, SparseAttention
from puna.graph.image_inputs import InputEmbeddings
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import (
    Attention,
    BroadcastGate,
    Elementwise,
    Embed,
    GatedActivation,
    GatedDeltaNet,
    GatherOutputs,
    HadamardTransform,
    Linear,
    LinearWeight,
    MoE,
    Normalize,
    Op,
    Pool,
    StridedSlice,
)
from puna.graph.recurrent_ops import CausalConv, SelectiveScan
from puna.graph.stream_ops import MixStreams, NgramEmbed, StreamSimilarity
from puna.jit.pool import make_phase
from puna.jit.records import PackedRecords
from puna.quant.dequantize import dequantize_row


def split_at_output_gather(graph: ModelGraph) -> tuple[tuple[Op, ...], tuple[Op, ...]]:
    """Return the ops that process every token, and the ops that process only the output rows."""
    split_index = 1 + next(i for i, op in enumerate(graph.ops) if isinstance(op, GatherOutputs | Pool))
    return graph.ops[:split_index], graph.ops[split_index:]


def lower_ops(context: LoweringContext, ops: tuple[Op, ...]) -> list[PackedRecords]:
    return [phase for op in ops for phase in _LOWERINGS[type(op)](context, op)]


def _pack_embed_args(context: LoweringContext, op: Embed) -> PackedRecords:
    packed = context.weights.get_matrix(LinearWeight(op.table))
    layout = packed.layout
    return EmbedArgs.pack(
        rows=context.rows,
        target=context.get_buffer(op.target),
        dequantize=dequantize_row.compile(context.isa, format=layout.format, interleaved=layout.panel_rows),
        panels=packed.memory,
        panel_bytes=layout.panel_bytes,
        panel_rows=layout.panel_rows,
        block_count=layout.blocks_per_row,
        last_row=layout.rows - 1,
        scale=op.scale,
    )


def _lower_embed(context: LoweringContext, op: Embed) -> Iterator[PackedRecords]:
    width = context.buffer_widths[op.target]
    index_field = op.index_by.name.lower()
    kernel = rowwise.embed_tokens.compile(context.isa, width=width, index_field=index_field, accumulate=op.accumulate)
    yield context.make_row_phase(kernel, _pack_embed_args(context, op), 4 * width)


def _lower_ngram_embed(context: LoweringContext, op: NgramEmbed) -> Iterator[PackedRecords]:
    width = context.buffer_widths[op.target]
    head_count = len(op.head_sizes)
    location = context.cache_config.locations[op.cache_index]
    arguments = NgramArgs.pack(
        rows=context.rows,
        group_index=location.group_index,
        layer_offset=location.offset,
        table=_pack_embed_args(context, op),
        multipliers=np.array(op.multipliers, np.int64),
        head_offsets=np.array(op.head_offsets, np.int64),
        head_sizes=np.array(op.head_sizes, np.uint64),
        boundary_token=op.boundary_token,
    )
    kernel = embed_ngrams.compile(
        context.isa, ngram_size=len(op.multipliers), head_count=head_count, head_size=width // head_count
    )
    yield context.make_row_phase(kernel, arguments, 4 * width)


def _lower_normalize(context: LoweringContext, op: Normalize) -> Iterator[PackedRecords]:
    width = context.buffer_widths[op.source]
    weight = context.weights.get_vector(op.norm.weight)
    group_size = op.group_size or width
    arguments = RowwiseArgs.pack(
        source=context.get_buffer(op.source),
        target=context.get_buffer(op.target),
        weight=weight,
        bias=context.weights.get_vector(op.norm.bias),
        weight_stride=0 if weight is None else get_norm_weight_stride(len(weight), group_size),
    )
    kernel = rowwise.normalize_rows.compile(
        context.isa, width=width, group_size=group_size, config=NormConfig.from_norm(op.norm), accumulate=op.accumulate
    )
    yield context.make_row_phase(kernel, arguments, width)


def _lower_elementwise(context: LoweringContext, op: Elementwise) -> Iterator[PackedRecords]:
    width = context.buffer_widths[op.source]
    arguments = RowwiseArgs.pack(
        source=context.get_buffer(op.source),
        target=context.get_buffer(op.target),
        weight=op.factor and context.get_buffer(op.factor)[:, op.factor_offset :],
        weight_stride=op.factor and get_row_stride(context.buffer_widths[op.factor]),
        inner_scale=op.inner_scale,
        scale=op.scale,
    )
    kernel = rowwise.apply_elementwise.compile(
        context.isa, width=width, activation=op.activation, has_factor=bool(op.factor), accumulate=op.accumulate
    )
    yield context.make_row_phase(kernel, arguments, width)


def _lower_strided_slice(context: LoweringContext, op: StridedSlice) -> Iterator[PackedRecords]:
    source_width = context.buffer_widths[op.source]
    width = context.buffer_widths[op.target]
    arguments = RowwiseArgs.pack(
        source=context.get_buffer(op.source)[:, op.start :], target=context.get_buffer(op.target)
    )
    kernel = rowwise.copy_strided_slice.compile(
        context.isa, source_width=source_width, width=width, slice_size=op.size, slice_stride=op.stride
    )
    yield context.make_row_phase(kernel, arguments, width)


def _lower_hadamard_transform(context: LoweringContext, op: HadamardTransform) -> Iterator[PackedRecords]:
    width = context.buffer_widths[op.target]
    arguments = hadamard.HadamardArgs.pack(
        source=context.get_buffer(op.source),
        target=context.get_buffer(op.target),
        factors=np.array(op.signs, np.float32) * op.block_size**-0.5,
        slice_order=np.array(op.slice_order, np.int64),
    )
    kernel = hadamard.transform_rows.compile(
        context.isa, width=width, block_size=op.block_size, slice_count=len(op.slice_order), is_inverse=op.is_inverse
    )
    yield context.make_row_phase(kernel, arguments, 4 * width)


def _lower_gather_outputs(context: LoweringContext, op: GatherOutputs) -> Iterator[PackedRecords]:
    return (_make_gather_phase(context, buffer, buffer, Pool.Method.FIRST) for buffer in op.buffers)


def _lower_pool(context: LoweringContext, op: Pool) -> Iterator[PackedRecords]:
    yield _make_gather_phase(context, op.source, op.target, op.method)


def _make_gather_phase(context: LoweringContext, source: str, target: str, method: Pool.Method) -> PackedRecords:
    arguments = RowwiseArgs.pack(
        rows=context.batch.outputs, source=context.get_buffer(source), target=context.get_buffer(target)
    )
    kernel = rowwise.gather_outputs.compile(context.isa, width=context.buffer_widths[source], method=method)
    return make_phase(kernel, arguments)


_LOWERINGS: dict[type, Callable[[LoweringContext, Any], Iterator[PackedRecords]]] = {
    Embed: _lower_embed,
    InputEmbeddings: lower_input_embeddings,
    Normalize: _lower_normalize,
    Linear: lower_linear,
    GatedActivation: lower_gated_activation,
    Elementwise: _lower_elementwise,
    BroadcastGate: gating.lower_broadcast_gate,
    Attention: lower_attention,
    StridedSlice: _lower_strided_slice,
    HadamardTransform: _lower_hadamard_transform,
    MoE: lower_moe,
    GatedDeltaNet: lower_gated_delta_net,
    CausalConv: state_space.lower_causal_conv,
    SelectiveScan: state_space.lower_selective_scan,
    MixStreams: gating.lower_mix_streams,
    StreamSimilarity: gating.lower_stream_similarity,
    NgramEmbed: _lower_ngram_embed,
    SelectKeyBlocks: row_attention.lower_select_key_blocks,
    SparseAttention: row_attention.lower_row_attention,
    LatentAttention: row_attention.lower_row_attention,
    HeadwiseLinear: row_attention.lower_headwise_linear,
    GatherOutputs: _lower_gather_outputs,
    Pool: _lower_pool,
}
