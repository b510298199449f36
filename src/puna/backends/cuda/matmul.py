"""Chooses the matmul kernel, its tile and its split-K factor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from puna.backends.common.op_configs import NormConfig
from puna.backends.cuda.context import LoweringContext, choose_warp_count
from puna.backends.cuda.device import KernelLaunch, Pointer, ceil_div, make_launch, next_power_of_two
from puna.backends.cuda.kernels import matmul
from puna.backends.cuda.kernels.primitives import REPLACE
from puna.backends.cuda.weights import DeviceWeight
from puna.graph.ops import Activation, LinearWeight, Norm

MAX_FUSED_MOE_TOKENS = 8  # in the fused kernel, each token reads its experts' weights separately
_MAX_FUSED_TOKENS = 64  # the most tokens whose accumulators fit in a thread's registers beside a weight block
_MIN_SPLIT_COLUMNS = 1024  # weight columns per split-K program
_PREFETCH_DISTANCE = 2  # loop iterations of `matmul_fused_dequant`


@dataclass(frozen=True)
class Epilogue:
    """Matmul epilogue: bias, activation, scale, and whether the output is stored, added or multiplied."""

    scale: float = 1.0
    activation: int = Activation.IDENTITY.value
    store_mode: int = REPLACE.value
    swiglu_limit: float = 0.0
    gated: bool = False
    has_bias: bool = False
    alignment: int = 1  # a common divisor of the matrices' row counts


class MatmulOutput(NamedTuple):
    matrix: LinearWeight
    weight: DeviceWeight
    target: Pointer


class ExpertRouting(NamedTuple):
    """The expert of each slot, and the slots of each expert. A slot is one (token, top-k rank) pair."""

    top_k: int
    expert_ids: Pointer
    expert_slots: Pointer
    slot_counts: Pointer


class ActivationFormat(NamedTuple):
    """The dtype and layout in which a matmul kernel reads activations: see `convert_activations`."""

    dtype: str
    span: int = 0
    tokens: int = 1


class MatmulInputs:
    """A matmul's activations, converted at most once to each format. A token has `slots_per_token` rows."""

    def __init__(
        self, context: LoweringContext, source: Pointer, width: int, norm: Norm | None, slots_per_token: int = 1
    ) -> None:
        self._context = context
        self._source = source
        self._norm = norm
        self.width = width
        self.slots_per_token = slots_per_token
        self._converted_formats: set[ActivationFormat] = set()

    def get_arrays(self, activation_format: ActivationFormat) -> tuple[Pointer, Pointer]:
        context = self._context
        rows = context.rows.capacity
        if activation_format.span:
            rows = ceil_div(context.max_rows, _MAX_FUSED_TOKENS) * _MAX_FUSED_TOKENS
        values = context.workspace.get_array(
            ("inputs", activation_format.span),
            rows * self.slots_per_token * self._get_padded_width(activation_format),
            activation_format.dtype,
        )
        return values, context.get_scratch(f"scales {activation_format.dtype}", self.slots_per_token)

    def lower_conversion(self, activation_format: ActivationFormat) -> Iterator[KernelLaunch]:
        if activation_format not in self._converted_formats:
            self._converted_formats.add(activation_format)
            context = self._context
            tile = next_power_of_two(self._get_padded_width(activation_format))
            pointers = (
                context.rows.count,
                self._source,
                *self.get_arrays(activation_format),
                *context.get_norm_weights(self._norm),
            )
            constants = {
                "WIDTH": self.width,
                "NORM": NormConfig.from_norm(self._norm),
                "SPAN": activation_format.span,
                "TOKENS": activation_format.tokens,
            }
            grid = [context.max_rows * self.slots_per_token]
            yield make_launch(
                matmul.convert_activations,
                grid,
                *pointers,
                self.slots_per_token,
                warps=choose_warp_count(tile),
                **constants,
                TILE=tile,
            )

    def _get_padded_width(self, activation_format: ActivationFormat) -> int:
        alignment = 4 * activation_format.span or 1
        return ceil_div(self.width, alignment) * alignment


class _Tile(NamedTuple):
    tokens: int
    rows: int  # of weights
    warps: int


def _choose_fused_tile(context: LoweringContext, weight: DeviceWeight, row_count: int, tokens: int) -> _Tile:
    """Use more weight rows per tile for more tokens, so that each activation load is reused more."""
    tokens = 1 if tokens == 1 else min(max(next_power_of_two(tokens), 8), _MAX_FUSED_TOKENS)
    row_warps = 2 if tokens <= 8 else 4 if tokens <= 16 or row_count < 128 * context.sm_count else 8
    quads = ceil_div(weight.layout.columns, 4 * weight.span)
    return _Tile(tokens, 16 * row_warps, row_warps * min(8 // row_warps, next_power_of_two(quads)))


def _choose_gemm_tile(context: LoweringContext, weight: DeviceWeight, row_count: int, tokens: int) -> _Tile:
    max_tokens = _MAX_FUSED_TOKENS if weight.is_quantized else 32 if weight.data.dtype == "fp32" else 128
    tokens = min(max(next_power_of_two(tokens), 16), max_tokens)
    if tokens == 128 and 3 * ceil_div(context.max_rows, tokens) * ceil_div(row_count, 256) >= 2 * context.sm_count:
        return _Tile(tokens, 256, 8)
    return _Tile(tokens, 128, 8 if tokens == 128 else 4)


def choose_split_k(context: LoweringContext, weight: DeviceWeight) -> int:
    """Return the number of splits along K that gives every SM work on a small matmul."""
    layout = weight.layout
    choose_tile = _choose_fused_tile if weight.is_quantized else _choose_gemm_tile
    tile = choose_tile(context, weight, layout.rows, context.max_rows)
    programs = ceil_div(context.max_rows, tile.tokens) * ceil_div(layout.rows, tile.rows)
    target_program_count = context.sm_count * (1 if tile.warps == 8 else 2)
    units = ceil_div(layout.columns, _get_split_unit(weight))
    max_splits = max(min(target_program_count // programs, layout.columns // _MIN_SPLIT_COLUMNS), 1)
    units_per_split = ceil_div(units, max_splits)
    return ceil_div(units, units_per_split)


def _get_split_unit(weight: DeviceWeight) -> int:
    """Return the column count that each split is a multiple of."""
    return 4 * weight.span if weight.is_quantized else 64


def _get_alignment(*sizes: int) -> int:
    return next(unit for unit in (64, 16, 1) if not any(size % unit for size in sizes))


def lower_matmul(
    context: LoweringContext,
    inputs: MatmulInputs,
    outputs: Sequence[MatmulOutput],
    epilogue: Epilogue,
    split_k: int = 1,
    routing: ExpertRouting | None = None,
) -> Iterator[KernelLaunch]:
    """Multiply `inputs` by up to three matrices of one format, in one launch."""
    weight = outputs[0].weight
    token_count = context.max_rows
    top_k = routing.top_k if routing else 1
    layout = weight.layout
    heights = [output.weight.layout.rows for output in outputs]
    is_fused = weight.is_quantized and (not routing or token_count <= MAX_FUSED_MOE_TOKENS)
    if is_fused:
        tile = _choose_fused_tile(context, weight, sum(heights), 1 if routing else token_count)
        activation_format = ActivationFormat("fp16", weight.span, min(tile.tokens, 8))
    else:
        # Size the tile for twice an expert's mean token count.
        tokens_per_expert = min(2 * token_count * top_k // layout.matrix_count, token_count)
        tile = _choose_gemm_tile(context, weight, sum(heights), tokens_per_expert)
        activation_format = ActivationFormat("fp32" if weight.data.dtype == "fp32" else "fp16")
    yield from inputs.lower_conversion(activation_format)

    matrices = tuple(
        (output.weight.data, context.weights.get_bias(output.matrix), output.target, height)
        for output, height in zip(outputs, heights, strict=True)
    )
    if epilogue.gated:
        row_tile_count = ceil_div(2 * heights[0], tile.rows)
    else:
        row_tile_count = sum(ceil_div(height, tile.rows) for height in heights)
    units_per_split = ceil_div(ceil_div(layout.columns, _get_split_unit(weight)), split_k)
    slots_per_input = top_k // inputs.slots_per_token
    epilogue = replace(
        epilogue, has_bias=any(output.matrix.bias for output in outputs), alignment=_get_alignment(*heights)
    )
    constants = weight.get_constants(paired=is_fused) | {
        "EPILOGUE": epilogue,
        "ROUTED": bool(routing),
        "TOKENS": tile.tokens,
    }
    operands = (*inputs.get_arrays(activation_format), weight.table)
    unused = context.weights.zeros.cast("i32")
    if is_fused:
        grid = (ceil_div(token_count * top_k, tile.tokens), row_tile_count, split_k)
        expert_ids = routing.expert_ids if routing else unused
        arguments = (
            context.rows.count,
            *operands,
            expert_ids,
            matrices,
            weight.blocks_per_row,
            units_per_split,
            token_count,
            top_k,
            slots_per_input,
        )
        constants |= {
            "ROW_WARPS": tile.rows // 16,
            "SPAN_WARPS": 16 * tile.warps // tile.rows,
            "PREFETCH_DISTANCE": _PREFETCH_DISTANCE,
        }
        yield make_launch(matmul.matmul_fused_dequant, grid, *arguments, warps=tile.warps, **constants)
        return
    grid = ceil_div(token_count, tile.tokens), row_tile_count, layout.matrix_count if routing else split_k
    count, expert_slots = (routing.slot_counts, routing.expert_slots) if routing else (context.rows.count, unused)
    scalars = weight.blocks_per_row, 64 * units_per_split, token_count, slots_per_input
    constants |= {"TILE_ROWS": tile.rows, "ALIGNMENT": _get_alignment(layout.columns)}
    yield make_launch(
        matmul.matmul_tiled, grid, count, *operands, expert_slots, matrices, *scalars, warps=tile.warps, **constants
    )
