"""Mixture of experts (MoE). Tokens are grouped by expert, so that each expert's weights are read once per chunk.

Each (token, expert) assignment has a slot. Slots are sorted by expert and divided into chunks for the matmul kernel.
"""

import math

from puna.backends.common.op_configs import NormConfig
from puna.backends.common.panels import get_panel_rows
from puna.backends.cpu.kernels.activation_format import MAX_CHUNK_TOKENS
from puna.backends.cpu.kernels.activations import apply_activation
from puna.backends.cpu.kernels.batch_layout import RowsHeader, get_row_stride
from puna.backends.cpu.kernels.linear import prefetch_outputs
from puna.backends.cpu.kernels.norm import apply_norm
from puna.graph.ops import Activation, Routing
from puna.jit import (
    F32,
    I32,
    I64,
    Isa,
    Pointer,
    Value,
    Variable,
    allocate_stack,
    call,
    constant,
    fma,
    if_then,
    iterate_vectors,
    loop,
    math_ops,
    maximum,
    minimum,
    select,
)
from puna.jit.pool import task_kernel
from puna.jit.records import IntField, PointerField, Record

_SWIGLU_ALPHA = 1.702  # of gpt-oss's clamped SwiGLU
_MIN_DENOMINATOR = 1e-20  # of sigmoid routing weights, which may all underflow


class ExpertAssignment(Record):
    """One of a token's `top_k` experts. Its weight is at the same index in `RoutingArgs.routing_weights`."""

    expert = IntField()
    slot = IntField()


class ExpertSlot(Record):
    row = IntField()
    chunk = IntField()


class ExpertChunk(Record):
    expert = IntField()
    first_slot = IntField()
    token_count = IntField()


class RoutingArgs(Record):
    rows = PointerField()
    router_logits = PointerField(F32)
    expert_scales = PointerField(F32)
    selection_bias = PointerField(F32)
    routing_weights = PointerField(F32)
    assignments = PointerField()
    slots = PointerField()
    chunks = PointerField()
    chunk_count = PointerField(I64)
    expert_outputs = PointerField(F32)
    target = PointerField(F32)


class ExpertMatrixArgs(Record):
    """One projection's stacked expert matrices. In decode most chunks have one token, which has faster kernels."""

    quantize_single = IntField()  # 0 if an earlier projection has quantized the same inputs
    quantize_multi = IntField()
    matmul_single = IntField()
    matmul_multi = IntField()
    inputs = PointerField()
    input_bytes = IntField()  # per slot
    panels = PointerField()
    panel_bytes = IntField()
    block_count = IntField()
    bias = PointerField(F32)


class ExpertMatmulArgs(Record):
    routing = PointerField()
    source = PointerField(F32)
    norm_weight = PointerField(F32)
    norm_bias = PointerField(F32)
    matrices = PointerField()
    panel_count = IntField()  # per expert
    target = PointerField(F32)
    target_stride = IntField()


@task_kernel
def select_experts(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    expert_count: int,
    top_k: int,
    renormalize: bool,
    has_scales: bool,
    routing: Routing,
) -> None:
    """Select each token's `top_k` experts, highest score first, and their weights. One work item is one token."""
    args = RoutingArgs(arguments)
    remaining = scratch.cast(F32)
    lanes = isa.lanes
    for row in loop(first, end):
        logits = args.router_logits + row * get_row_stride(expert_count)
        routing_weights = args.routing_weights + row * top_k
        for column, lane_count in iterate_vectors(expert_count, lanes):
            score = logits.load(column, lane_count)  # a softmax keeps the order of the logits
            score = math_ops.sigmoid(score) if routing.sigmoid else score
            remaining[column] = (
                score + args.selection_bias.load(column, lane_count) if routing.selection_bias else score
            )
        remaining[expert_count] = constant(F32.with_lanes(lanes), -math.inf)
        max_logit = logits[_find_argmax(remaining, expert_count, lanes)]
        denominator = Variable(constant(F32, (_MIN_DENOMINATOR if renormalize else 1) if routing.sigmoid else 0))
        if not renormalize and not routing.sigmoid:
            for column in loop(0, expert_count, lanes):
                denominator.value += math_ops.exp(remaining.load(column, lanes) - max_logit).sum()
        if routing.group_count > 1:
            _mask_expert_groups(remaining, expert_count, routing, lanes)
        for index in loop(top_k):
            expert = _find_argmax(remaining, expert_count, lanes)
            ExpertAssignment(args.assignments, row * top_k + index).expert = expert
            routing_weight = (
                math_ops.sigmoid(logits[expert]) if routing.sigmoid else math_ops.exp(logits[expert] - max_logit)
            )
            remaining[expert] = -math.inf
            routing_weights[index] = routing_weight * args.expert_scales[expert] if has_scales else routing_weight
            if renormalize:
                denominator.value += routing_weight
        for column, lane_count in iterate_vectors(top_k, lanes):
            routing_weights[column] = routing_weights.load(column, lane_count) / denominator.value * routing.scale


def _mask_expert_groups(scores: Pointer, expert_count: int, routing: Routing, lanes: int) -> None:
    """Set to -inf the `scores` of the experts outside the best `routing.top_group_count` groups."""
    group_size = expert_count // routing.group_count
    group_scores = allocate_stack(F32, routing.group_count + lanes)
    group_scores[routing.group_count] = constant(F32.with_lanes(lanes), -math.inf)
    for group in loop(routing.group_count):
        best = Variable(constant(F32, -math.inf))
        second = Variable(constant(F32, -math.inf))
        for expert in loop(group * group_size, (group + 1) * group_size):
            second.value = maximum(second.value, minimum(best.value, scores[expert]))
            best.value = maximum(best.value, scores[expert])
        group_scores[group] = best.value + second.value if routing.sigmoid else best.value
    for _ in loop(routing.top_group_count):
        group_scores[_find_argmax(group_scores, routing.group_count, lanes)] = -math.inf
    for group in loop(routing.group_count):
        with if_then(group_scores[group] > -math.inf):
            for column, lane_count in iterate_vectors(group_size, lanes):
                scores[group * group_size + column] = constant(F32.with_lanes(lane_count), -math.inf)


def _find_argmax(logits: Pointer, count: int, lanes: int) -> Value:
    """Return the lowest index of the maximum of `logits`. It is below `count` even if they contain NaN."""
    lane_maxima = Variable(logits.load(0, lanes))
    lane_indices = Variable(constant(I32.with_lanes(lanes), count - 1))
    for column in loop(lanes, count, lanes):
        lane_maxima.value = maximum(lane_maxima.value, logits.load(column, lanes))
    max_logit = lane_maxima.value.max()
    lane_numbers = constant(I32, range(lanes))
    for column in loop(0, count, lanes):
        lane_indices.value = minimum(
            lane_indices.value,
            select(logits.load(column, lanes) >= max_logit, lane_numbers + column.to(I32), count - 1),
        )
    return lane_indices.value.min().to(I64)


@task_kernel
def group_tokens_by_expert(
    isa: Isa, arguments: Pointer, first: Value, end: Value, scratch: Pointer, *, expert_count: int, top_k: int
) -> None:
    """Counting-sort all assignments by expert into slots, and divide each expert's slots into equal chunks.

    The phase has a single work item.
    """
    args = RoutingArgs(arguments)
    next_slot = scratch.cast(I32)
    assignment_count = RowsHeader(args.rows).count * top_k
    start = Variable(constant(I64, 0))
    chunk_count = Variable(constant(I64, 0))
    for expert in loop(expert_count):
        next_slot[expert] = 0
    for index in loop(assignment_count):
        next_slot[ExpertAssignment(args.assignments, index).expert] += 1
    for expert in loop(expert_count):
        slot_count = next_slot[expert].to(I64)
        first_slot = start.value
        expert_chunk_count = (slot_count + (MAX_CHUNK_TOKENS - 1)) // MAX_CHUNK_TOKENS
        next_slot[expert] = first_slot.to(I32)
        for chunk_index in loop(expert_chunk_count):
            chunk = ExpertChunk(args.chunks, chunk_count.value)
            stop = first_slot + slot_count * (chunk_index + 1) // expert_chunk_count
            chunk.expert = expert
            chunk.first_slot = start.value
            chunk.token_count = stop - start.value
            for slot in loop(start.value, stop):
                ExpertSlot(args.slots, slot).chunk = chunk_count.value
            start.value = stop
            chunk_count.value += 1
    args.chunk_count[0] = chunk_count.value
    for index in loop(assignment_count):
        assignment = ExpertAssignment(args.assignments, index)
        assignment.slot = next_slot[assignment.expert].to(I64)
        next_slot[assignment.expert] += 1
        ExpertSlot(args.slots, assignment.slot).row = index // top_k


@task_kernel
def quantize_expert_inputs(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    width: int,
    norm: NormConfig | None,
    matrix_count: int,
    has_token_rows: bool,
) -> None:
    """Normalize and quantize the input of an expert projection. One work item is one slot.

    The source has a row per token for the gate and up projections (`has_token_rows`), and a row per slot for down.
    """
    args = ExpertMatmulArgs(arguments)
    routing = RoutingArgs(args.routing)
    for index in loop(first, end):
        slot = ExpertSlot(routing.slots, index)
        chunk = ExpertChunk(routing.chunks, slot.chunk)
        row = args.source + (slot.row if has_token_rows else index) * get_row_stride(width)
        if norm:
            normalized = scratch.cast(F32)
            apply_norm(norm, row, normalized, width, args.norm_weight, args.norm_bias)
            row = normalized
        if width % 16:
            row[width] = constant(F32.with_lanes(16), 0)  # pads the last block
        for matrix_index in range(matrix_count):
            matrix = ExpertMatrixArgs(args.matrices, matrix_index)
            with if_then(matrix.quantize_single.not_equals(0)):
                kernel = select(chunk.token_count > 1, matrix.quantize_multi, matrix.quantize_single)
                inputs = matrix.inputs + chunk.first_slot * matrix.input_bytes
                call(kernel, row, matrix.block_count, index - chunk.first_slot, chunk.token_count, inputs)


@task_kernel
def matmul_experts(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    activation: Activation,
    gated: bool,
    swiglu_limit: float | None,
) -> None:
    """Multiply each chunk by its expert's matrix, into one target row per slot. One work item is one (chunk, panel).

    If `gated`, the two matrices are gate and up, and their outputs are combined in the epilogue.
    """
    args = ExpertMatmulArgs(arguments)
    lanes = get_panel_rows(isa)
    for item in loop(first, end):
        chunk = ExpertChunk(RoutingArgs(args.routing).chunks, item // args.panel_count)
        panel = item % args.panel_count
        token_count = chunk.token_count
        target_stride = args.target_stride
        stack_panel = chunk.expert * args.panel_count + panel
        target = args.target + chunk.first_slot * target_stride + panel * lanes
        prefetch_outputs(target, token_count, target_stride, lanes)
        results = []
        for matrix_index in range(1 + gated):
            matrix = ExpertMatrixArgs(args.matrices, matrix_index)
            sums = allocate_stack(F32, MAX_CHUNK_TOKENS * lanes)
            bias = Variable(constant(F32.with_lanes(lanes), 0))
            weights = matrix.panels + stack_panel * matrix.panel_bytes
            inputs = matrix.inputs + chunk.first_slot * matrix.input_bytes
            kernel = select(token_count > 1, matrix.matmul_multi, matrix.matmul_single)
            call(kernel, weights, inputs, matrix.block_count, token_count, sums)
            with if_then(matrix.bias.address.not_equals(0)):
                bias.value = matrix.bias.load(stack_panel * lanes, lanes)
            results.append((sums, bias.value))
        for token in loop(token_count):
            values = [sums.load(token * lanes, lanes) + offset for sums, offset in results]
            target[token * target_stride] = (
                _apply_gate(activation, swiglu_limit, *values) if gated else apply_activation(activation, values[0])
            )


def _apply_gate(activation: Activation, swiglu_limit: float | None, gate: Value, up: Value) -> Value:
    if swiglu_limit is None:
        return apply_activation(activation, gate) * up
    gate = minimum(swiglu_limit, gate)
    return gate * math_ops.sigmoid(gate * _SWIGLU_ALPHA) * (math_ops.clamp(up, -swiglu_limit, swiglu_limit) + 1.0)


@task_kernel
def moe_sum(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    width: int,
    top_k: int,
    accumulate: bool,
) -> None:
    """Sum each token's expert outputs, times their routing weights. One work item is one token.

    Experts are added in order of score, which does not depend on the batch.
    """
    args = RoutingArgs(arguments)
    for row in loop(first, end):
        target = args.target + row * get_row_stride(width)
        if not accumulate:
            for column, lanes in iterate_vectors(width, isa.lanes):
                target[column] = constant(F32.with_lanes(lanes), 0)
        for index in loop(row * top_k, (row + 1) * top_k):
            expert_output = args.expert_outputs + ExpertAssignment(args.assignments, index).slot * get_row_stride(width)
            routing_weight = args.routing_weights[index]
            for column, lanes in iterate_vectors(width, isa.lanes):
                target[column] = fma(expert_output.load(column, lanes), routing_weight, target.load(column, lanes))
