"""Quantization with error feedback (GPTQ, in its LDLQ form), which minimizes the error of a matmul's output.

With H the second moment of the inputs, a row's error e costs e H e^T. Factor H = U D U^T, with U unit upper triangular.
The cost is then the sum over columns k of D[k] * (e[k] + sum(e[j] * U[j, k] for j < k))^2, so each column is rounded
after it has absorbed the errors of those before it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from puna.jit import (
    F32,
    I32,
    I64,
    U8,
    Isa,
    Pointer,
    Value,
    Variable,
    constant,
    fma,
    get_selected_isa,
    kernel,
    loop,
    select,
)
from puna.jit.math_ops import clamp, from_f16, round_nearest, to_f16
from puna.quant.packing import BLOCK_LAYOUTS
from puna.quant.quantize import store_blocks
from puna.quant.scale_search import (
    FittedBlock,
    GroupFitter,
    QuantGrid,
    ScaleOffset,
    VectorArray,
    compute_error_weights,
    divide_or_zero,
    fit_block,
    invert_scale,
    quantize_value,
    round_to_nonzero_f16,
)
from puna.quant.types import GgmlType

Floats = NDArray[np.float32]
_MAX_MAGNITUDE = 1e10  # beyond every format's range; larger weights would overflow the search's sums
_CHOLESKY_PANEL_WIDTH = 96
_ACCUMULATOR_COUNT = 8  # independent FMA chains: columns or candidates that are processed together
# Candidates for a group, relative to the scale and offset that are best without feedback: the change of the range of
# its codes and the shift of their middle, both in steps. Feedback changes which rounding is best.
_SYMMETRIC_CANDIDATES = tuple((0.16 * index, 0.0) for index in range(-10, 14))
_OFFSET_CANDIDATES = tuple(
    (change, shift) for change in (-0.7, -0.35, 0.0, 0.35, 0.7, 1.1) for shift in (-0.36, -0.14, 0.0, 0.22)
)


@dataclass(frozen=True)
class FeedbackFactors:
    """The factors of a Hessian for one block layout. Arrays are in the order in which columns are quantized."""

    order: NDArray[np.intp]  # the column indices; the columns of a block, and of a group, stay adjacent
    # U within a group. Between groups it is multiplied by the inverse of the later group's diagonal block, so that
    # it gives the best values for that whole group, to which its scale is fitted.
    feedback: Floats
    variances: Floats  # D, scaled to a mean of 1


def factor_hessian(hessian: Floats, type: GgmlType) -> FeedbackFactors:
    """`hessian` must be positive definite. Columns with large inputs come first, so that others absorb their errors."""
    group_size = BLOCK_LAYOUTS[type].grid.group_size
    order: NDArray[np.intp] = np.arange(len(hessian)).reshape(-1, type.block_weights // group_size, group_size)
    for axis in (2, 1, 0):
        power = hessian.diagonal()[order].sum(axis=tuple(range(axis + 1, 3)), keepdims=True)
        order = np.take_along_axis(order, np.argsort(-power, axis=axis, kind="stable"), axis)
    order = order.reshape(-1)
    feedback = hessian.take(order, axis=0).take(order, axis=1)
    _factor_upper_cholesky(feedback)
    variances = feedback.diagonal() ** 2
    feedback /= feedback.diagonal().copy()
    for start in range(group_size, len(order), group_size):
        group = slice(start, start + group_size)
        feedback[:start, group] = feedback[:start, group] @ np.linalg.inv(feedback[group, group])
    return FeedbackFactors(order, feedback, (variances / variances.mean()).astype(np.float32))


def _factor_upper_cholesky(matrix: Floats) -> None:
    """Replace `matrix` by the upper triangular R whose R R^T equals it. NumPy's own would compute in float64."""
    for stop in range(len(matrix), 0, -_CHOLESKY_PANEL_WIDTH):
        start = max(stop - _CHOLESKY_PANEL_WIDTH, 0)
        columns = slice(start, stop)
        panel = matrix[:stop, columns] - matrix[:stop, stop:] @ matrix[columns, stop:].T
        diagonal_block = np.linalg.cholesky(panel[columns][::-1, ::-1])[::-1, ::-1]
        matrix[:start, columns] = panel[:start] @ np.linalg.inv(diagonal_block).T
        matrix[columns, columns] = diagonal_block
        matrix[stop:, columns] = 0


def quantize_with_feedback(
    type: GgmlType, values: Floats, factors: FeedbackFactors, isa: Isa | None = None
) -> NDArray[np.uint8]:
    """Quantize the rows `values`. Raises `OverflowError` if `type` cannot represent a weight."""
    if not np.abs(values).max() < _MAX_MAGNITUDE:
        raise OverflowError
    isa = isa or get_selected_isa()
    size = type.block_weights
    row_count, width = values.shape
    padded_count = -(-row_count // isa.lanes) * isa.lanes
    # Transposed, so that each row has a vector lane. The kernel replaces a block's values by their errors.
    columns = np.zeros((width, padded_count), np.float32)
    columns[:, :row_count] = values.take(factors.order, axis=1).T
    out = np.empty((width // size, padded_count, type.block_bytes), np.uint8)
    compiled = _quantize_block_column.compile(isa, type=type)
    indices_in_block = (factors.order % size).astype(np.int32)
    for start in range(0, width, size):
        block = slice(start, start + size)
        corrections = factors.feedback[:start, block].T @ columns[:start]
        feedback = np.ascontiguousarray(factors.feedback[block, block])
        block_out = out[factors.order[start] // size]
        compiled(
            columns[block], corrections, feedback, factors.variances[block], indices_in_block[block], block_out,
            padded_count,
        )  # fmt: skip
        if not np.isfinite(columns[block]).all():
            raise OverflowError
    return out[:, :row_count].transpose(1, 0, 2).reshape(row_count, -1)


@kernel(F32.pointer, F32.pointer, F32.pointer, F32.pointer, I32.pointer, U8.pointer, I64)
def _quantize_block_column(
    isa: Isa,
    columns: Pointer,
    corrections: Pointer,
    feedback: Pointer,
    variances: Pointer,
    indices: Pointer,
    out: Pointer,
    row_count: Value,
    *,
    type: GgmlType,
) -> None:
    """Quantize one block of each row to out[row_count, block_bytes], and replace columns[size, row_count] by errors.

    `corrections` has the shape of `columns`, and holds the feedback from earlier blocks. feedback[size, size] is this
    block's own. indices[size] gives each column's index in the stored block.
    """
    lanes = isa.lanes
    size = type.block_weights
    layout = BLOCK_LAYOUTS[type]
    grid = layout.grid
    group_size = grid.group_size
    values, importance, codes = (VectorArray.allocate(size, lanes) for _ in range(3))
    targets, error_weights = (VectorArray.allocate(group_size, lanes) for _ in range(2))
    scales, offsets = (VectorArray.allocate(size // group_size, lanes) for _ in range(2))
    for i in loop(size):
        importance[i] = variances[i].splat(lanes)
    for row in loop(0, row_count, lanes):
        for i in loop(size):
            values[i] = columns.load(i * row_count + row, lanes)
        # The block's scale must be fixed before any of its groups is quantized.
        block = fit_block(isa, grid, values, importance, size).block if grid.multiplier_range else None
        for first in loop(0, size, group_size):
            for start in loop(0, group_size, _ACCUMULATOR_COUNT):
                column_indices = [first + start + k for k in range(_ACCUMULATOR_COUNT)]
                sums = [Variable(values[i] + corrections.load(i * row_count + row, lanes)) for i in column_indices]
                for j in loop(first):
                    for total, i in zip(sums, column_indices, strict=True):
                        total.value = fma(values[j], feedback[j * size + i], total.value)
                for k, total in enumerate(sums):
                    targets[start + k] = total.value
            compute_error_weights(targets, importance.slice_from(first), error_weights, constant(I64, 0), group_size)
            ideal = GroupFitter(isa, grid, targets, error_weights).find_best()
            search = _GroupSearch(grid, targets, feedback + first * (size + 1), size, variances + first)
            stored, group_codes = search.find_best(ideal, block)
            scale, offset = _apply_block_scale(stored, block)
            group_index = indices[first].to(I64) // group_size
            scales[group_index], offsets[group_index] = stored
            for i in loop(group_size):
                codes[indices[first + i].to(I64)] = group_codes[i]
                values[first + i] -= fma(scale, group_codes[i], offset)
        for i in loop(size):
            columns.store(i * row_count + row, values[i])
        fitted = FittedBlock(block or ScaleOffset(scales[0], offsets[0]), codes, scales, offsets)
        store_blocks(layout.pack(fitted), out + row * type.block_bytes, constant(I64, lanes))


class _GroupSearch:
    """Quantizes one group with feedback for each candidate scale and offset, and keeps the one of lowest cost."""

    def __init__(
        self, grid: QuantGrid, targets: VectorArray, feedback: Pointer, feedback_stride: int, variances: Pointer
    ) -> None:
        self._grid = grid
        self._targets = targets
        self._feedback = feedback
        self._feedback_stride = feedback_stride
        self._variances = variances
        self._zero = constant(F32.with_lanes(targets.lanes), 0)

    def find_best(self, ideal: ScaleOffset, block: ScaleOffset | None) -> tuple[ScaleOffset, VectorArray]:
        """Return the group's stored scale and offset, which are multipliers if there is a `block`, and its codes."""
        grid = self._grid
        candidates = _OFFSET_CANDIDATES if grid.has_offsets else _SYMMETRIC_CANDIDATES
        table = Pointer.from_table(F32, [value for candidate in candidates for value in candidate])
        best_codes = VectorArray.allocate(grid.group_size, self._targets.lanes)
        for i in loop(grid.group_size):
            best_codes[i] = self._zero
        # If no candidate has a finite cost, the scale stays NaN, which the caller detects.
        best = [Variable(self._zero + initial) for initial in (3e38, float("nan"), 0.0)]
        for start in loop(0, len(candidates), _ACCUMULATOR_COUNT):
            batch = [
                self._make_candidate(ideal, block, table[2 * (start + k)], table[2 * (start + k) + 1])
                for k in range(_ACCUMULATOR_COUNT)
            ]
            costs, codes = self._quantize_batch([_apply_block_scale(stored, block) for stored in batch])
            for stored, cost, candidate_codes in zip(batch, costs, codes, strict=True):
                is_better = cost < best[0].value
                for variable, value in zip(best, (cost, *stored), strict=True):
                    variable.value = select(is_better, value, variable.value)
                for i in loop(grid.group_size):
                    best_codes[i] = select(is_better, candidate_codes[i], best_codes[i])
        return ScaleOffset(best[1].value, best[2].value), best_codes

    def _make_candidate(
        self, ideal: ScaleOffset, block: ScaleOffset | None, change: Value, shift: Value
    ) -> ScaleOffset:
        grid = self._grid
        lowest, highest = grid.code_range
        step_count = len(grid.levels) - 1 if grid.levels else highest - lowest

        def round_to_stored(value: Value, block_value: Value) -> Value:
            assert grid.multiplier_range
            return clamp(
                round_nearest(clamp(divide_or_zero(value, block_value), -256.0, 256.0)), *grid.multiplier_range
            )

        scale = ideal.scale * fma(change, 1 / step_count, 1.0)
        scale = round_to_stored(scale, block.scale) if block else round_to_nonzero_f16(scale)
        if not grid.has_offsets:
            return ScaleOffset(scale, self._zero)
        middle = fma(ideal.scale, shift + highest / 2, ideal.offset)
        offset = middle - (scale * block.scale if block else scale) * (highest / 2)
        return ScaleOffset(scale, round_to_stored(offset, block.offset) if block else from_f16(to_f16(offset)))

    def _quantize_batch(self, candidates: list[ScaleOffset]) -> tuple[list[Value], list[VectorArray]]:
        """Return the cost and the codes of each of `candidates`."""
        grid = self._grid
        codes = [VectorArray.allocate(grid.group_size, self._targets.lanes) for _ in candidates]
        errors = [VectorArray.allocate(grid.group_size, self._targets.lanes) for _ in candidates]
        costs = [Variable(self._zero) for _ in candidates]
        inverses = [invert_scale(candidate) for candidate in candidates]
        for i in loop(grid.group_size):
            adjusted = [Variable(self._targets[i]) for _ in candidates]
            for j in loop(i):
                factor = self._feedback[j * self._feedback_stride + i]
                for value, error in zip(adjusted, errors, strict=True):
                    value.value = fma(error[j], factor, value.value)
            for k, (scale, offset) in enumerate(candidates):
                code = quantize_value(grid, adjusted[k].value, inverses[k])
                dequantized = fma(scale, code, offset)
                residual = adjusted[k].value - dequantized
                codes[k][i] = code
                errors[k][i] = self._targets[i] - dequantized
                costs[k].value = fma(residual * self._variances[i], residual, costs[k].value)
        return [cost.value for cost in costs], codes


def _apply_block_scale(stored: ScaleOffset, block: ScaleOffset | None) -> ScaleOffset:
    return ScaleOffset(stored.scale * block.scale, stored.offset * block.offset) if block else stored
