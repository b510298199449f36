"""Lowers `MoE` to its phases: routing, grouping by expert, the gate/up and down matmuls, and the weighted sum."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from puna.backends.common.op_configs import NormConfig
from puna.backends.common.panels import PanelLayout
from puna.backends.common.weight_layouts import MatrixKey
from puna.backends.cpu.context import LoweringContext, get_panel_grain
from puna.backends.cpu.kernels import moe
from puna.backends.cpu.kernels.activation_format import ActivationFormat, choose_activation_format, quantize_activations
from puna.backends.cpu.kernels.batch_layout import get_row_stride
from puna.backends.cpu.kernels.matmul import matmul_panel
from puna.backends.cpu.weights import FloatArray
from puna.graph.attention_ops import HeadwiseLinear
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import Activation, LinearWeight, MoE
from puna.jit import Isa
from puna.jit.pool import make_phase
from puna.jit.records import PackedRecords


def lower_moe(context: LoweringContext, op: MoE) -> Iterator[PackedRecords]:
    isa = context.isa
    weights = context.weights
    top_k = op.top_k
    expert_count = context.buffer_widths[op.router_logits]
    width = context.buffer_widths[op.target]
    intermediate_size = weights.get_matrix(op.up).layout.rows
    slot_count = context.batch.tokens.capacity * top_k

    def get_array(name: str, row_width: int, row_count: int = slot_count) -> FloatArray:
        return context.workspace.get_array((name, top_k, expert_count), row_count, row_width)

    chunk_count = get_array("chunk count", 16, 1)
    activated = get_array("activated", get_row_stride(intermediate_size))
    expert_outputs = get_array("expert outputs", get_row_stride(width))
    # Workspace arrays are f32, so a 64-bit record field takes two elements.
    routing = moe.RoutingArgs.pack(
        rows=context.rows,
        router_logits=context.get_buffer(op.router_logits),
        expert_scales=weights.get_vector(op.expert_scales),
        selection_bias=weights.get_vector(op.routing.selection_bias),
        routing_weights=get_array("routing weights", 1),
        assignments=get_array("assignments", 2 * len(moe.ExpertAssignment.fields)),
        slots=get_array("slots", 2 * len(moe.ExpertSlot.fields)),
        chunks=get_array("chunks", 2 * len(moe.ExpertChunk.fields)),
        chunk_count=chunk_count,
        expert_outputs=expert_outputs,
        target=context.get_buffer(op.target),
    )

    def lower_matmul(
        source: FloatArray, target: FloatArray, matrices: Sequence[LinearWeight], is_first: bool
    ) -> Iterator[PackedRecords]:
        layout = weights.get_matrix(matrices[0]).layout
        norm = op.norm if is_first else None
        arguments = moe.ExpertMatmulArgs.pack(
            routing=routing,
            source=source,
            norm_weight=norm and weights.get_vector(norm.weight),
            norm_bias=norm and weights.get_vector(norm.bias),
            matrices=pack_expert_matrices(context, matrices, top_k),
            panel_count=layout.panel_count,
            target=target,
            target_stride=target.shape[1],
        )
        quantize_kernel = moe.quantize_expert_inputs.compile(
            isa,
            width=layout.columns,
            norm=NormConfig.from_norm(norm),
            matrix_count=len(matrices),
            has_token_rows=is_first,
        )
        yield make_phase(quantize_kernel, arguments, context.rows.count_address, top_k, grain=max(top_k, 16))
        matmul_kernel = moe.matmul_experts.compile(
            isa,
            activation=op.activation if is_first else Activation.IDENTITY,
            gated=len(matrices) > 1,
            swiglu_limit=op.swiglu_limit if is_first else None,
        )
        yield make_phase(matmul_kernel, arguments, chunk_count, layout.panel_count, get_panel_grain(layout))

    # The kernel needs only the presence of a bias, so that all layers share it.
    routing_config = replace(op.routing, selection_bias=op.routing.selection_bias and "present")
    routing_kernel = moe.select_experts.compile(
        isa,
        expert_count=expert_count,
        top_k=top_k,
        renormalize=op.renormalize,
        has_scales=bool(op.expert_scales),
        routing=routing_config,
    )
    yield context.make_row_phase(routing_kernel, routing, expert_count * top_k)
    yield make_phase(moe.group_tokens_by_expert.compile(isa, expert_count=expert_count, top_k=top_k), routing)
    yield from lower_matmul(context.get_buffer(op.source), activated, op.matrices[:-1], is_first=True)
    yield from lower_matmul(activated, expert_outputs, (op.down,), is_first=False)
    sum_kernel = moe.moe_sum.compile(isa, width=width, top_k=top_k, accumulate=op.accumulate)
    yield context.make_row_phase(sum_kernel, routing, width * top_k)


def pack_expert_matrices(context: LoweringContext, matrices: Sequence[LinearWeight], top_k: int) -> PackedRecords:
    isa = context.isa
    slot_count = context.batch.tokens.capacity * top_k
    # Matrices with the same activation formats share the input buffer of the first.
    buffer_indices: dict[tuple[ActivationFormat, ActivationFormat], int] = {}
    records = []
    for matrix_index, matrix in enumerate(matrices):
        packed = context.weights.get_matrix(matrix)
        layout = packed.layout
        single_format = choose_activation_format(layout.format, isa, is_multi_token=False)
        multi_format = choose_activation_format(layout.format, isa, context.is_multi_token)
        buffer_index = buffer_indices.setdefault((single_format, multi_format), matrix_index)
        quantize_single = quantize_activations.compile(isa, activation_format=single_format)
        input_bytes = _get_input_bytes(layout, isa)
        records.append(
            moe.ExpertMatrixArgs.pack(
                quantize_single=quantize_single if buffer_index == matrix_index else None,
                quantize_multi=quantize_activations.compile(isa, activation_format=multi_format),
                matmul_single=matmul_panel.compile(isa, format=layout.format, is_multi_token=False),
                matmul_multi=matmul_panel.compile(isa, format=layout.format, is_multi_token=context.is_multi_token),
                inputs=context.workspace.get_array(
                    ("expert inputs", buffer_index, top_k), slot_count, input_bytes // 4
                ),
                input_bytes=input_bytes,
                panels=packed.memory,
                panel_bytes=layout.panel_bytes,
                block_count=layout.blocks_per_row,
                bias=context.weights.get_bias(matrix),
            )
        )
    return PackedRecords.concatenate(records)


def _get_input_bytes(layout: PanelLayout, isa: Isa) -> int:
    """Return the size of one slot's quantized input, in the larger of the single-token and multi-token formats."""
    return max(
        choose_activation_format(layout.format, isa, is_multi_token).get_token_bytes(layout.blocks_per_row)
        for is_multi_token in (False, True)
    )


def get_scratch_bytes_per_token(graph: ModelGraph, layouts: Mapping[MatrixKey, PanelLayout], isa: Isa) -> int:
    """Return the workspace bytes per token of the ops on stacked matrices. Layers with equal sizes share arrays."""
    arrays = set()
    for op in graph.ops:
        if isinstance(op, MoE):
            *_, up, down = stacks = [layouts[matrix.weight, matrix.rows] for matrix in op.matrices]
            arrays |= {("inputs", op.top_k * _get_input_bytes(layout, isa)) for layout in stacks}
            arrays.add(("rows", op.top_k * 4 * (get_row_stride(up.rows) + get_row_stride(down.rows))))
        elif isinstance(op, HeadwiseLinear):
            layout = layouts[op.matrix.weight, None]
            arrays.add(("inputs", layout.matrix_count * _get_input_bytes(layout, isa)))
    return sum(size for _, size in arrays)
