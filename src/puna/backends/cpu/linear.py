"""Lowers `Linear` and `GatedActivation` to two phases: activation quantization, and one matmul over all matrices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from puna.backends.common.lora import MAX_LORA_RANK
from puna.backends.common.op_configs import NormConfig
from puna.backends.cpu.context import LoweringContext, get_panel_grain
from puna.backends.cpu.kernels.activation_format import ActivationFormat, choose_activation_format, quantize_activations
from puna.backends.cpu.kernels.batch_layout import get_row_stride
from puna.backends.cpu.kernels.linear import LinearArgs, MatrixArgs, matmul_linear, quantize_linear_inputs
from puna.backends.cpu.kernels.matmul import matmul_panel
from puna.graph.ops import Activation, GatedActivation, Linear, LinearWeight, Norm
from puna.jit.pool import make_phase
from puna.jit.records import PackedRecords

_GROUP_BYTES = 384 << 10  # of weights, which stay in the L2 cache while all chunks of tokens multiply them


class _Epilogue(NamedTuple):
    """What `matmul_linear` does with its outputs."""

    activation: Activation = Activation.IDENTITY
    gated: bool = False
    scale: float = 1.0
    accumulate: bool = False


def lower_linear(context: LoweringContext, op: Linear) -> Iterator[PackedRecords]:
    epilogue = _Epilogue(scale=op.scale, accumulate=op.accumulate)
    return _lower_matmul(context, op.source, op.norm, op.outputs, epilogue)


def lower_gated_activation(context: LoweringContext, op: GatedActivation) -> Iterator[PackedRecords]:
    outputs = [(op.target, matrix) for matrix in (op.gate, op.up) if matrix]
    epilogue = _Epilogue(op.activation, gated=op.gate is not None)
    return _lower_matmul(context, op.source, op.norm, outputs, epilogue)


def _lower_matmul(
    context: LoweringContext,
    source: str,
    norm: Norm | None,
    outputs: Sequence[tuple[str, LinearWeight]],
    epilogue: _Epilogue,
) -> Iterator[PackedRecords]:
    """Multiply the buffer `source` by each matrix of `outputs`, into the buffer that is paired with it."""
    isa = context.isa
    weights = context.weights
    width = context.buffer_widths[source]
    has_lora = context.lora_table is not None
    matrices, panel_count = _pack_matrices(context, outputs, epilogue.gated)
    _, last_matrix = outputs[-1]
    layout = weights.get_matrix(last_matrix).layout
    arguments = LinearArgs.pack(
        rows=context.rows,
        source=context.get_buffer(source),
        norm_weight=norm and weights.get_vector(norm.weight),
        norm_bias=norm and weights.get_vector(norm.bias),
        matrices=matrices,
        matrix_count=len(outputs),
        panel_count=panel_count,
        group_panels=-(-_GROUP_BYTES // (layout.panel_bytes * (1 + epilogue.gated))),
        scale=epilogue.scale,
    )
    quantize_kernel = quantize_linear_inputs.compile(
        isa, width=width, norm=NormConfig.from_norm(norm), has_lora=has_lora
    )
    yield context.make_row_phase(quantize_kernel, arguments, width * (8 if has_lora else 2))
    matmul_kernel = matmul_linear.compile(
        isa, activation=epilogue.activation, gated=epilogue.gated, accumulate=epilogue.accumulate, has_lora=has_lora
    )
    grain = 1 if context.is_multi_token else get_panel_grain(layout)
    yield make_phase(matmul_kernel, arguments, context.rows.chunk_count_address, panel_count, grain)


def _pack_matrices(
    context: LoweringContext, outputs: Sequence[tuple[str, LinearWeight]], gated: bool
) -> tuple[PackedRecords, int]:
    """Return the MatrixArgs of `outputs`, and the work items per chunk. If `gated`, gate and up share their items."""
    isa = context.isa
    lora_table = context.lora_table
    capacity = context.batch.tokens.capacity
    # Matrices with the same activation format share the input buffer of the first.
    buffer_indices: dict[ActivationFormat, int] = {}
    records = []
    end_panel = 0
    for matrix_index, (target, matrix) in enumerate(outputs):
        packed = context.weights.get_matrix(matrix)
        layout = packed.layout
        activation_format = choose_activation_format(layout.format, isa, context.is_multi_token)
        buffer_index = buffer_indices.setdefault(activation_format, matrix_index)
        quantize_kernel = quantize_activations.compile(isa, activation_format=activation_format)
        input_bytes = activation_format.get_token_bytes(layout.blocks_per_row)
        first_panel = 0 if gated else end_panel
        end_panel = first_panel + layout.panel_count
        lora_hidden = lora_table and context.workspace.get_array(("lora hidden", matrix_index), capacity, MAX_LORA_RANK)
        records.append(
            MatrixArgs.pack(
                quantize=quantize_kernel if buffer_index == matrix_index else None,
                inputs=context.workspace.get_array(("inputs", buffer_index), capacity, input_bytes // 4),
                input_bytes=input_bytes,
                matmul=matmul_panel.compile(isa, format=layout.format, is_multi_token=context.is_multi_token),
                panels=packed.memory,
                panel_bytes=layout.panel_bytes,
                block_count=layout.blocks_per_row,
                first_panel=first_panel,
                end_panel=end_panel,
                bias=context.weights.get_bias(matrix),
                target=context.get_buffer(target),
                target_stride=get_row_stride(context.buffer_widths[target]),
                lora_table=lora_table and lora_table.get_table(matrix),
                lora_hidden=lora_hidden,
            )
        )
    return PackedRecords.concatenate(records), end_panel
