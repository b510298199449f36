"""Searches for the scales and codes that minimize quantization error. Each vector lane processes a different block.

A weight is dequantized as `scale * code + offset`. For fixed codes, three weighted sums determine the error of any
scale and offset, and so the least-squares optimum. The search tries several candidate roundings for each group.
"""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

from puna.jit import F32, Isa, Pointer, Value, Variable, allocate_stack, constant, fma, loop, maximum, minimum, select
from puna.jit.math_ops import clamp, from_f16, round_nearest, to_f16

_F16_MIN_SUBNORMAL = 2.0**-24
# Candidate distances of an extreme weight beyond the outermost code, in steps. 8x more candidates gain only 0.5%.
_CLIP_MARGINS = (-0.65, -0.35, -0.05, 0.3)
_SYMMETRIC_CANDIDATE_COUNT = 12
# For uneven levels: candidate ratios of the extreme weight to the lowest level, and to the highest.
_LOWEST_LEVEL_RATIOS = (0.82, 0.88, 0.92, 0.955, 0.985, 1.015, 1.045, 1.08)
_HIGHEST_LEVEL_RATIOS = (0.94, 0.98, 1.02, 1.06)


class QuantGrid(NamedTuple):
    """The values that a format can represent."""

    group_size: int  # weights that share a scale
    code_range: tuple[int, int]  # inclusive
    has_offsets: bool = False
    multiplier_range: tuple[int, int] | None = None  # set if group scales and offsets are multiples of the block's
    levels: tuple[int, ...] | None = None  # set if only these codes exist, in ascending order


class VectorArray:
    """An array on the stack whose elements are F32 vectors."""

    def __init__(self, data: Pointer, lanes: int) -> None:
        self.data = data
        self.lanes = lanes

    @classmethod
    def allocate(cls, count: int, lanes: int) -> VectorArray:
        return cls(allocate_stack(F32, count * lanes), lanes)

    def __getitem__(self, index: Value | int) -> Value:
        return self.data.load(index * self.lanes, self.lanes)

    def __setitem__(self, index: Value | int, value: Value) -> None:
        self.data.store(index * self.lanes, value)

    def slice_from(self, index: Value | int) -> VectorArray:
        return VectorArray(self.data + index * self.lanes, self.lanes)


class ScaleOffset(NamedTuple):
    scale: Value
    offset: Value


class FittedBlock(NamedTuple):
    """All fields are F32. `block` is exactly representable in F16; `codes`, `scales` and `offsets` are integers."""

    block: ScaleOffset
    codes: VectorArray
    scales: VectorArray
    offsets: VectorArray


class _WeightedSums(NamedTuple):
    """Sums over a group, with each term multiplied by its error weight."""

    code: Value
    code_squared: Value
    code_by_value: Value


class _ArgMin:
    """Keeps, for each lane, the values that were passed to `update` with the lowest error."""

    def __init__(self, *initial: Value) -> None:
        self._error = Variable(constant(initial[0].type, 3e38))
        self._variables = [Variable(value) for value in initial]

    def update(self, error: Value, *values: Value) -> None:
        is_better = error < self._error.value
        for variable, value in zip((self._error, *self._variables), (error, *values), strict=True):
            variable.value = select(is_better, value, variable.value)

    @property
    def values(self) -> list[Value]:
        return [variable.value for variable in self._variables]


class GroupFitter:
    """Fits a scale and offset to one group of `values` by weighted least squares."""

    def __init__(self, isa: Isa, grid: QuantGrid, values: VectorArray, error_weights: VectorArray) -> None:
        self._grid = grid
        self._values = values
        self._error_weights = error_weights
        self._candidates_per_pass = isa.register_count // (8 if grid.has_offsets else 5)
        self.zero = constant(F32.with_lanes(isa.lanes), 0)
        weight_sum = Variable(self.zero)
        weighted_value_sum = Variable(self.zero)
        if grid.has_offsets:
            for i in loop(grid.group_size):
                weight_sum.value += error_weights[i]
                weighted_value_sum.value = fma(error_weights[i], values[i], weighted_value_sum.value)
        self.weight_sum = weight_sum.value
        self.weighted_value_sum = weighted_value_sum.value

    def find_best(self) -> ScaleOffset:
        """Refine every candidate, then refine the one with the lowest error once more."""
        best = _ArgMin(self.zero, self.zero)
        candidates = self._list_candidates()
        for candidate, sums in zip(candidates, self.compute_sums(candidates), strict=True):
            fit = self._solve_least_squares(sums, candidate)
            best.update(self.compute_error(sums, fit), *fit)
        candidate = ScaleOffset(*best.values)
        return self._solve_least_squares(self.compute_sums([candidate])[0], candidate)

    def compute_sums(self, candidates: Sequence[ScaleOffset]) -> list[_WeightedSums]:
        """Quantize the group with each candidate. One pass handles as many candidates as fit in registers."""
        results = []
        for first in range(0, len(candidates), self._candidates_per_pass):
            inverses = [invert_scale(candidate) for candidate in candidates[first : first + self._candidates_per_pass]]
            totals = [[Variable(self.zero) for _ in _WeightedSums._fields] for _ in inverses]
            for i in loop(self._grid.group_size):
                value = self._values[i]
                error_weight = self._error_weights[i]
                for inverse, (code_sum, squared, by_value) in zip(inverses, totals, strict=True):
                    code = quantize_value(self._grid, value, inverse)
                    term = error_weight * code
                    if self._grid.has_offsets:
                        code_sum.value += term
                    squared.value = fma(term, code, squared.value)
                    by_value.value = fma(term, value, by_value.value)
            results += [_WeightedSums(*(variable.value for variable in variables)) for variables in totals]
        return results

    def compute_error(self, sums: _WeightedSums, candidate: ScaleOffset) -> Value:
        """Return the weighted squared error, minus a term that is the same for all candidates."""
        scale, offset = candidate
        error = scale * (scale * sums.code_squared - 2.0 * sums.code_by_value)
        if self._grid.has_offsets:
            error += offset * (offset * self.weight_sum + 2.0 * (scale * sums.code - self.weighted_value_sum))
        return error

    def solve_offset(self, sums: _WeightedSums, scale: Value) -> Value:
        return divide_or_zero(self.weighted_value_sum - scale * sums.code, self.weight_sum)

    def _solve_least_squares(self, sums: _WeightedSums, start: ScaleOffset) -> ScaleOffset:
        through_zero = divide_or_zero(sums.code_by_value, sums.code_squared)
        if not self._grid.has_offsets:
            return ScaleOffset(through_zero, self.zero)
        determinant = self.weight_sum * sums.code_squared - sums.code * sums.code
        is_solvable = determinant > 1e-4 * self.weight_sum * sums.code_squared
        scale = select(
            is_solvable,
            divide_or_zero(self.weight_sum * sums.code_by_value - self.weighted_value_sum * sums.code, determinant),
            start.scale,
        )
        offset = self.solve_offset(sums, scale)
        if not self._grid.multiplier_range:
            return ScaleOffset(scale, offset)
        return ScaleOffset(select(offset > 0.0, through_zero, scale), minimum(offset, 0.0))

    def _list_candidates(self) -> list[ScaleOffset]:
        """Return candidates that map the extreme weights to the outermost codes, or slightly inside or outside them."""
        lowest, highest = self._grid.code_range
        smallest, largest = find_min_max(self._values, self._grid.group_size)
        if not self._grid.has_offsets:
            peak = _select_larger_magnitude(smallest, largest)
            if self._grid.levels:
                codes = [lowest * ratio for ratio in _LOWEST_LEVEL_RATIOS]
                codes += [highest * ratio for ratio in _HIGHEST_LEVEL_RATIOS]
                return [ScaleOffset(peak * (1 / code), self.zero) for code in codes]
            # With more codes, search a wider range: leaving the outermost codes unused more often lowers the error.
            stride = (0.6 + max(1.8, -lowest / 6)) / _SYMMETRIC_CANDIDATE_COUNT
            return [
                ScaleOffset(peak * (1 / (lowest - 0.6 + stride * k)), self.zero)
                for k in range(_SYMMETRIC_CANDIDATE_COUNT)
            ]
        if self._grid.multiplier_range:
            smallest = minimum(smallest, 0.0)
        candidates = []
        for below, above in product(_CLIP_MARGINS, repeat=2):
            scale = (largest - smallest) * (1 / (highest + below + above))
            candidates.append(ScaleOffset(scale, fma(scale, below, smallest)))
        return candidates


def fit_block(
    isa: Isa, grid: QuantGrid, values: VectorArray, importance: VectorArray | None, count: int
) -> FittedBlock:
    """Choose the scales, offsets and codes for a block of `count` weights. `importance` is their imatrix data."""
    group_count = count // grid.group_size
    lanes = isa.lanes
    error_weights = VectorArray.allocate(count, lanes)
    codes = VectorArray.allocate(count, lanes)
    scales = VectorArray.allocate(group_count, lanes)
    offsets = VectorArray.allocate(group_count, lanes)

    def make_fitter(index: Value) -> GroupFitter:
        return GroupFitter(
            isa, grid, values.slice_from(index * grid.group_size), error_weights.slice_from(index * grid.group_size)
        )

    for group_index in loop(group_count):
        compute_error_weights(values, importance, error_weights, group_index * grid.group_size, grid.group_size)
        scales[group_index], offsets[group_index] = make_fitter(group_index).find_best()
    if grid.multiplier_range:
        low, high = grid.multiplier_range
        peak = _select_larger_magnitude(*find_min_max(scales, group_count))
        block = ScaleOffset(
            round_to_nonzero_f16(peak / (low or high)),
            round_to_nonzero_f16(find_min_max(offsets, group_count)[0] / high),
        )
        refit = _BlockRefitter(peak.type.lanes)
        for group_index in loop(group_count):
            fitter = make_fitter(group_index)
            ideal = ScaleOffset(scales[group_index], offsets[group_index])
            scales[group_index], offsets[group_index], *sums = _choose_multipliers(fitter, grid, block, ideal)
            refit.add_group(fitter, _WeightedSums(*sums), scales[group_index], offsets[group_index])
        block = refit.solve(block)
    else:
        block = ScaleOffset(round_to_nonzero_f16(scales[0]), from_f16(to_f16(offsets[0])))
        scales[0] = offsets[0] = constant(F32.with_lanes(lanes), 1)
    for group_index in loop(group_count):
        inverse = invert_scale(ScaleOffset(block.scale * scales[group_index], block.offset * offsets[group_index]))
        for i in loop(grid.group_size):
            codes[group_index * grid.group_size + i] = quantize_value(
                grid, values[group_index * grid.group_size + i], inverse
            )
    return FittedBlock(block, codes, scales, offsets)


def round_q8_0(values: VectorArray, count: int) -> FittedBlock:
    """Round exactly as ggml's reference Q8_0 quantizer does. A search gains nothing at 8 bits."""
    scale = abs(_select_larger_magnitude(*find_min_max(values, count))) / 127.0
    inverse = divide_or_zero(constant(scale.type, 1), scale)
    codes = VectorArray.allocate(count, values.lanes)
    for i in loop(count):
        exact = values[i] * inverse
        nearest = round_nearest(exact)
        codes[i] = select(abs(exact - nearest).equals(0.5), select(exact < 0.0, exact - 0.5, exact + 0.5), nearest)
    return FittedBlock(ScaleOffset(from_f16(to_f16(scale)), constant(scale.type, 0)), codes, codes, codes)


def find_min_max(array: VectorArray, count: int) -> tuple[Value, Value]:
    smallest = Variable(array[0])
    largest = Variable(array[0])
    for i in loop(1, count):
        smallest.value = minimum(array[i], smallest.value)
        largest.value = maximum(array[i], largest.value)
    return smallest.value, largest.value


def compute_error_weights(
    values: VectorArray, importance: VectorArray | None, error_weights: VectorArray, first: Value, count: int
) -> None:
    """Set error_weights = (rms + |value|) * importance. Uniform weights would clip outliers and shrink the matrix."""
    squares = Variable(constant(F32.with_lanes(values.lanes), 0))
    for i in loop(count):
        squares.value = fma(values[first + i], values[first + i], squares.value)
    rms = (squares.value * (1 / count)).sqrt()
    for i in loop(count):
        magnitude = rms + abs(values[first + i])
        error_weights[first + i] = magnitude if importance is None else magnitude * importance[first + i]


def _choose_multipliers(group: GroupFitter, grid: QuantGrid, block: ScaleOffset, ideal: ScaleOffset) -> list[Value]:
    """Return the best integer scale and offset multipliers near `ideal`, then the `_WeightedSums` of their codes."""
    assert grid.multiplier_range
    low, high = grid.multiplier_range
    exact = divide_or_zero(ideal.scale, block.scale)
    choices = []
    for step in (-0.5, 0.5):
        scale = clamp(round_nearest(exact + step), low, high)
        if not grid.has_offsets:
            choices.append((scale, group.zero))
            continue
        # Adjust the offset for the rounded scale, so that the middle code keeps its value.
        offset = divide_or_zero(
            fma(ideal.scale - scale * block.scale, grid.code_range[1] / 2, ideal.offset), block.offset
        )
        choices += [(scale, clamp(round_nearest(offset + shift), low, high)) for shift in (-0.5, 0.5)]
    candidates = [ScaleOffset(scale * block.scale, offset * block.offset) for scale, offset in choices]
    best = _ArgMin(*[group.zero] * 5)
    for choice, candidate, sums in zip(choices, candidates, group.compute_sums(candidates), strict=True):
        best.update(group.compute_error(sums, candidate), *choice, *sums)
    return best.values


class _BlockRefitter:
    """Refits a block's scale and offset by least squares, with its groups' multipliers and codes fixed."""

    def __init__(self, lanes: int) -> None:
        self._terms = [Variable(constant(F32.with_lanes(lanes), 0)) for _ in range(5)]

    def add_group(self, group: GroupFitter, sums: _WeightedSums, scale: Value, offset: Value) -> None:
        terms = (
            scale * scale * sums.code_squared,
            scale * offset * sums.code,
            offset * offset * group.weight_sum,
            scale * sums.code_by_value,
            offset * group.weighted_value_sum,
        )
        for variable, term in zip(self._terms, terms, strict=True):
            variable.value += term

    def solve(self, start: ScaleOffset) -> ScaleOffset:
        # The normal equations' sums of products of s (scale multiplier * code), o (offset multiplier) and v (value).
        ss, so, oo, sv, ov = (variable.value for variable in self._terms)
        determinant = ss * oo - so * so
        # The offset is solved for after the scale has been rounded to F16.
        scale = select(
            determinant > 1e-3 * ss * oo,
            divide_or_zero(sv * oo - ov * so, determinant),
            divide_or_zero(sv - start.offset * so, ss),
        )
        overflow = (start.scale + start.offset) * 0.0  # NaN if `start` overflowed F16, which the caller detects
        scale = round_to_nonzero_f16(scale) + overflow
        offset = from_f16(to_f16(divide_or_zero(ov - scale * so, oo)))
        return ScaleOffset(scale, offset)


def quantize_value(grid: QuantGrid, value: Value, inverse: ScaleOffset) -> Value:
    exact = fma(value, inverse.scale, inverse.offset) if grid.has_offsets else value * inverse.scale
    if not grid.levels:
        return round_nearest(clamp(exact, *grid.code_range))
    code = constant(exact.type, grid.levels[0])
    for lower, upper in pairwise(grid.levels):
        code = select(exact > (lower + upper) / 2, float(upper), code)
    return code


def invert_scale(candidate: ScaleOffset) -> ScaleOffset:
    inverse = divide_or_zero(constant(candidate.scale.type, 1), candidate.scale)
    return ScaleOffset(inverse, -candidate.offset * inverse)


def divide_or_zero(numerator: Value, denominator: Value) -> Value:
    return select(abs(denominator) > 1e-30, numerator / denominator, 0.0)


def _select_larger_magnitude(smallest: Value, largest: Value) -> Value:
    return select(-smallest > largest, smallest, largest)


def round_to_nonzero_f16(x: Value) -> Value:
    """Round to F16, but never a nonzero value to zero, which would erase a block of small weights."""
    return select(abs(x) < _F16_MIN_SUBNORMAL, divide_or_zero(x, abs(x)) * _F16_MIN_SUBNORMAL, from_f16(to_f16(x)))
