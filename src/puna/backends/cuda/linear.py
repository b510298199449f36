"""Lowers `Linear` and `GatedActivation` ops: groups their matmuls, and adds dequantization, split-K and LoRA."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from puna.backends.cuda.context import LoweringContext, choose_warp_count
from puna.backends.cuda.device import KernelLaunch, Pointer, ceil_div, make_launch, next_power_of_two
from puna.backends.cuda.kernels import dequantize, lora
from puna.backends.cuda.kernels.primitives import ADD, MULTIPLY, REPLACE
from puna.backends.cuda.matmul import (
    ActivationFormat,
    Epilogue,
    MatmulInputs,
    MatmulOutput,
    choose_split_k,
    lower_matmul,
)
from puna.backends.cuda.weights import DeviceWeight
from puna.graph.ops import GatedActivation, Linear, LinearWeight, MoE
from puna.quant.registry import FORMATS
from puna.quant.types import GgmlType

_MAX_FUSED_DEQUANT_TOKENS = 128  # above this, dequantizing each weight once is worth the extra memory traffic
_MAX_MATRICES_PER_LAUNCH = 3
_DEQUANTIZE_TILE_ROWS = 128
_LORA_SHRINK_PROGRAMS = 8


def _should_dequantize(context: LoweringContext, weight: DeviceWeight) -> bool:
    return weight.is_quantized and context.max_rows > _MAX_FUSED_DEQUANT_TOKENS


def _lower_dequantize(context: LoweringContext, weight: DeviceWeight, index: int) -> tuple[KernelLaunch, DeviceWeight]:
    layout = weight.layout
    dequantized = context.workspace.get_array(("dequantized", index), layout.rows * layout.columns, "fp16")
    grid = (weight.blocks_per_row, ceil_div(layout.rows, _DEQUANTIZE_TILE_ROWS))
    operands = (weight.data, weight.table, dequantized)
    launch = make_launch(
        dequantize.dequantize_to_f16,
        grid,
        *operands,
        layout.rows,
        weight.blocks_per_row,
        **weight.get_constants(),
        ROWS=_DEQUANTIZE_TILE_ROWS,
    )
    return launch, DeviceWeight(replace(layout, format=FORMATS[GgmlType.F16]), dequantized, weight.table)


def _lower_epilogue(
    context: LoweringContext,
    inputs: MatmulInputs,
    output: MatmulOutput,
    partial_sums: Pointer,
    split_k: int,
    epilogue: Epilogue,
) -> Iterator[KernelLaunch]:
    """Sum the split-K `partial_sums`, add each row's LoRA, and apply `epilogue`."""
    rows = context.rows
    has_lora = context.bucket.has_lora
    height = output.weight.layout.rows
    lora_table = context.lora_table.get_table(output.matrix)
    lora_hidden = context.get_scratch("lora hidden", lora.MAX_LORA_RANK.value * has_lora)
    batch = rows.count, rows.words, lora_table
    if has_lora:
        f32_format = ActivationFormat("fp32")
        yield from inputs.lower_conversion(f32_format)
        source = inputs.get_arrays(f32_format)[0]
        row_tile = next_power_of_two(inputs.width)
        sizes = {"WIDTH": inputs.width, "TILE": row_tile, "warps": choose_warp_count(row_tile)}
        yield make_launch(
            lora.lora_shrink, (context.max_rows, _LORA_SHRINK_PROGRAMS), *batch, source, lora_hidden, **sizes
        )
    grid, tile = context.get_elementwise_grid(height)
    pointers = *batch, lora_hidden, partial_sums, context.weights.get_bias(output.matrix), output.target
    constants: dict[str, Any] = {"EPILOGUE": epilogue, "SPLIT_K": split_k, "HAS_LORA": has_lora, "TILE": tile}
    yield make_launch(lora.reduce_and_lora_expand, grid, *pointers, context.max_rows, height, **constants)


def _lower_outputs(
    context: LoweringContext, inputs: MatmulInputs, outputs: list[MatmulOutput], epilogue: Epilogue
) -> Iterator[KernelLaunch]:
    for index, output in enumerate(outputs):
        if _should_dequantize(context, output.weight):
            launch, dequantized = _lower_dequantize(context, output.weight, index)
            outputs[index] = output._replace(weight=dequantized)
            yield launch
    split_k = choose_split_k(context, outputs[0].weight) if len(outputs) == 1 else 1
    if split_k == 1 and not context.bucket.has_lora:
        yield from lower_matmul(context, inputs, outputs, epilogue)
        return
    (output,) = outputs
    partial_sums = context.workspace.get_array(
        "partial sums", next_power_of_two(split_k * context.max_rows * output.weight.layout.rows)
    )
    partial_output = MatmulOutput(replace(output.matrix, bias=None), output.weight, partial_sums)
    yield from lower_matmul(context, inputs, [partial_output], Epilogue(), split_k)
    yield from _lower_epilogue(context, inputs, output, partial_sums, split_k, epilogue)


def _group_outputs(
    context: LoweringContext, targets: Sequence[tuple[Pointer, LinearWeight]], routed: bool = False
) -> list[list[MatmulOutput]]:
    """Group adjacent matrices of one type into a launch. With runtime LoRA, each matrix has its own."""
    outputs = [MatmulOutput(matrix, context.weights.get_matrix(matrix), target) for target, matrix in targets]
    max_group_size = 1 if context.bucket.has_lora and not routed else _MAX_MATRICES_PER_LAUNCH

    def get_matmul_type(output: MatmulOutput) -> GgmlType:
        if _should_dequantize(context, output.weight) and not routed:
            return GgmlType.F16
        return output.weight.layout.format.type

    same_type = [list(group) for _, group in groupby(outputs, get_matmul_type)]
    return [
        group[first : first + max_group_size] for group in same_type for first in range(0, len(group), max_group_size)
    ]


def make_inputs(context: LoweringContext, op: Linear | GatedActivation | MoE) -> MatmulInputs:
    return MatmulInputs(context, context.get_buffer(op.source), context.buffer_widths[op.source], op.norm)


def lower_linear(context: LoweringContext, op: Linear) -> Iterator[KernelLaunch]:
    inputs = make_inputs(context, op)
    epilogue = Epilogue(float(op.scale), store_mode=(ADD if op.accumulate else REPLACE).value)
    for outputs in _group_outputs(context, [(context.get_buffer(target), matrix) for target, matrix in op.outputs]):
        yield from _lower_outputs(context, inputs, outputs, epilogue)


def group_gated_outputs(
    context: LoweringContext, op: GatedActivation | MoE, target: Pointer
) -> list[tuple[list[MatmulOutput], Epilogue]]:
    """Return the launch groups for up and gate, each with its epilogue.

    If the two cannot be fused in one launch, up runs first and the gate's epilogue multiplies `target` in place.
    """
    routed = isinstance(op, MoE)
    limit = float(op.swiglu_limit or 0) if isinstance(op, MoE) else 0.0
    epilogue = Epilogue(activation=op.activation.value, swiglu_limit=limit)
    first, *rest = _group_outputs(context, [(target, matrix) for matrix in (op.up, op.gate) if matrix], routed)
    if rest:
        return [(first, Epilogue()), (rest[0], replace(epilogue, store_mode=MULTIPLY.value))]
    return [(first, replace(epilogue, gated=len(first) == 2))]


def lower_gated_activation(context: LoweringContext, op: GatedActivation) -> Iterator[KernelLaunch]:
    inputs = make_inputs(context, op)
    for outputs, epilogue in group_gated_outputs(context, op, context.get_buffer(op.target)):
        yield from _lower_outputs(context, inputs, outputs, epilogue)
