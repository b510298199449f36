"""Chooses each tensor's type to minimize the predicted KL divergence under a limit on the model's size."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from puna.formats.tensor import Tensor
from puna.quant.types import GgmlType as T

Types = dict[str, T]

_SUPER_BLOCK_TYPES = (T.Q2_K, T.Q3_K, T.IQ4_XS, T.Q4_K, T.Q5_K, T.Q6_K, T.Q8_0)
_SMALL_BLOCK_TYPES = (T.IQ4_NL, T.Q4_1, T.Q5_0, T.Q5_1, T.Q8_0)  # for rows that are not a multiple of 256
_BUDGET_STEP_COUNT = 1 << 14


def list_candidate_types(tensor: Tensor) -> list[T]:
    """Return the types that `tensor` may take, by ascending size. The last is its own, or F16 instead of F32."""
    width = tensor.shape[-1]
    largest = T.F16 if tensor.type is T.F32 else tensor.type
    types = _SMALL_BLOCK_TYPES if width % 256 else _SUPER_BLOCK_TYPES
    usable = [type for type in types if not width % type.block_weights]
    return [*(type for type in usable if type.count_bytes(width) < largest.count_bytes(width)), largest]


def allocate_types(
    tensors: Mapping[str, Tensor],
    candidates: Mapping[str, Sequence[T]],
    divergences: Mapping[str, Sequence[float]],
    fits: Callable[[Types], bool],
) -> Types:
    """Return the types of lowest total divergence that `fits` accepts. It must accept each tensor's first candidate."""
    shape = len(candidates), max(map(len, candidates.values()))
    sizes = np.full(shape, np.inf)
    costs = np.zeros(shape)
    for row, (name, types) in enumerate(candidates.items()):
        tensor = tensors[name]
        sizes[row, : len(types)] = [tensor.row_count * type.count_bytes(tensor.shape[-1]) for type in types]
        costs[row, : len(types)] = divergences[name]
    max_extra_bytes = float((np.where(np.isfinite(sizes), sizes, 0).max(axis=1) - sizes[:, 0]).sum())

    def allocate_step(step: int) -> Types:
        choices = _upgrade_greedily(sizes, costs, max_extra_bytes * step / _BUDGET_STEP_COUNT)
        return {name: types[choice] for (name, types), choice in zip(candidates.items(), choices, strict=True)}

    # `fits` also counts the header, padding and so on, so the budget for the tensors is found by bisection.
    first_excess = bisect_left(range(_BUDGET_STEP_COUNT + 1), True, 1, key=lambda step: not fits(allocate_step(step)))
    return allocate_step(first_excess - 1)


def _upgrade_greedily(sizes: NDArray[np.float64], costs: NDArray[np.float64], budget: float) -> list[int]:
    """Start each row at column 0. Repeat the change that removes the most cost per byte and fits in `budget`."""
    choices = [0] * len(sizes)
    extra_sizes = sizes - sizes[:, :1]
    gains = costs[:, :1] - costs
    while True:
        is_allowed = (extra_sizes > 0) & (extra_sizes <= budget) & (gains > 0)
        if not is_allowed.any():
            return choices
        rates = np.divide(gains, extra_sizes, out=np.zeros_like(gains), where=is_allowed)
        row, column = divmod(int(rates.argmax()), sizes.shape[1])
        budget -= extra_sizes[row, column]
        choices[row] = column
        extra_sizes[row] = sizes[row] - sizes[row, column]
        gains[row] = costs[row, column] - costs[row]
