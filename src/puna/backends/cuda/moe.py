"""Lowers the MoE op: top-k routing, grouped expert matmuls, and the weighted sum of their outputs."""

from collections.abc import Iterator

from puna.backends.cuda.context import LoweringContext
from puna.backends.cuda.device import KernelLaunch, make_launch, next_power_of_two
from puna.backends.cuda.kernels import moe as routing
from puna.backends.cuda.linear import group_gated_outputs, make_inputs
from puna.backends.cuda.matmul import (
    MAX_FUSED_MOE_TOKENS,
    Epilogue,
    ExpertRouting,
    MatmulInputs,
    MatmulOutput,
    lower_matmul,
)
from puna.graph.ops import MoE


def lower_moe(context: LoweringContext, op: MoE) -> Iterator[KernelLaunch]:
    weights = context.weights
    count = context.rows.count
    top_k = op.top_k
    assert op.gate
    stacks = [weights.get_matrix(matrix) for matrix in (op.up, op.gate, op.down)]
    expert_count = context.buffer_widths[op.router_logits]
    intermediate_size = stacks[0].layout.rows
    width = context.buffer_widths[op.target]
    expert_slots = context.get_scratch("expert slots", expert_count, "i32")
    slot_counts = context.workspace.get_array("slot counts", expert_count, "i64")
    expert_routing = ExpertRouting(top_k, context.get_scratch("expert ids", top_k, "i32"), expert_slots, slot_counts)
    routing_weights = context.get_scratch("routing weights", top_k)
    activated = context.get_scratch("expert activations", top_k * intermediate_size)
    results = context.get_scratch("expert outputs", top_k * width)

    pointers = (
        count,
        context.get_buffer(op.router_logits),
        weights.get_vector(op.expert_scales),
        expert_routing.expert_ids,
        routing_weights,
    )
    flags = {"RENORMALIZE": op.renormalize, "SCALED": op.expert_scales is not None}
    yield make_launch(
        routing.topk_softmax,
        [context.max_rows],
        *pointers,
        warps=1,
        EXPERTS=expert_count,
        TOP_K=top_k,
        **flags,
        TILE=next_power_of_two(expert_count),
    )
    if context.max_rows > MAX_FUSED_MOE_TOKENS or not all(stack.is_quantized for stack in stacks):
        yield make_launch(
            routing.group_tokens_by_expert,
            [expert_count],
            count,
            expert_routing.expert_ids,
            expert_slots,
            slot_counts,
            context.max_rows,
            TOP_K=top_k,
            TILE=1024,
        )
    inputs = make_inputs(context, op)
    for outputs, epilogue in group_gated_outputs(context, op, activated):
        yield from lower_matmul(context, inputs, outputs, epilogue, routing=expert_routing)
    inputs = MatmulInputs(context, activated, intermediate_size, None, top_k)
    yield from lower_matmul(
        context, inputs, [MatmulOutput(op.down, stacks[2], results)], Epilogue(), routing=expert_routing
    )
    grid, tile = context.get_elementwise_grid(width)
    target = context.get_buffer(op.target)
    yield make_launch(
        routing.moe_sum,
        grid,
        count,
        results,
        routing_weights,
        target,
        WIDTH=width,
        TOP_K=top_k,
        ACCUMULATE=op.accumulate,
        TILE=tile,
    )
