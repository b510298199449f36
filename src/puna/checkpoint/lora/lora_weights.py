"""LoRA and DoRA arithmetic on lazy tensors: merging into a weight, and composing two adapters."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from puna.errors import ModelFileError
from puna.formats import views
from puna.formats.tensor import Tensor
from puna.formats.views import Floats
from puna.graph.lora import LoraMatrices

_CHUNK_ROWS = 256


@dataclass(frozen=True)
class LoraWeights:
    """The adapted weight is `row_scale * (weight + b @ a)`. For MoE experts, each tensor has an expert axis first."""

    a: Tensor  # (rank, row length)
    b: Tensor  # (rows, rank)
    row_scale: Tensor | None = None

    def load(self, name: str) -> LoraMatrices:
        """Read the matrices into memory. `name` is the base tensor's name, for the error on non-finite values."""
        parts = [tensor.read_floats() for tensor in (self.a, self.b, self.row_scale) if tensor]
        if not all(np.isfinite(part).all() for part in parts):
            raise ModelFileError(
                f"{self.a.origin}: the LoRA weights of {name} contain NaN or infinity. "
                "The training probably diverged; use an earlier checkpoint."
            )
        return LoraMatrices(parts[0], parts[1], parts[2][0] if self.row_scale else None)

    def merge_into(self, weight: Tensor, exact: bool = True) -> Tensor:
        """Return a lazy view of the adapted `weight`, in F32 if `exact` and otherwise in F16."""
        if len(self.a.shape) == 3:
            expert_indices = range(weight.shape[0])
            return views.stack(
                [self._select_expert(i).merge_into(views.select_matrix(weight, i), exact) for i in expert_indices]
            )

        def read_rows(first_row: int, row_count: int) -> Floats:
            base_rows = weight.read_floats(first_row, row_count)
            values: Floats = base_rows + self.b.read_floats(first_row, row_count) @ read_cached_floats(self.a)
            if self.row_scale:
                values *= read_cached_floats(self.row_scale)[0, first_row : first_row + row_count, None]
            return values

        return views.make_float_tensor(weight.shape, weight.origin, read_rows, exact)

    def _select_expert(self, index: int) -> LoraWeights:
        row_scale = self.row_scale and views.slice_rows(self.row_scale, index, index + 1)
        return LoraWeights(views.select_matrix(self.a, index), views.select_matrix(self.b, index), row_scale)

    def compose(self, later: LoraWeights) -> LoraWeights:
        """Return one LoRA, with the sum of both ranks, that equals applying this one and then `later`."""

        def read_b_rows(first_row: int, row_count: int) -> Floats:
            later_b = later.b.read_floats(first_row, row_count)
            if self.row_scale:
                later_b = later_b / read_cached_floats(self.row_scale)[0, first_row : first_row + row_count, None]
            return np.hstack([self.b.read_floats(first_row, row_count), later_b])

        a = views.concatenate([self.a, later.a])
        b = views.ComputedTensor((self.b.row_count, a.row_count), later.b.origin, read_b_rows)
        row_scale = self.row_scale
        later_scale = later.row_scale
        if row_scale and later_scale:
            row_scale = views.map_values(row_scale, lambda values: values * later_scale.read_floats())
        return LoraWeights(a, b, row_scale or later_scale)


def compute_dora_scale(weight: Tensor, magnitude: Tensor, by_column: bool) -> Tensor:
    """Return the DoRA factors that scale the L2 norm of each row or column of `weight` to `magnitude`."""

    def compute_factors(*_: int) -> Floats:
        partial_sums = (
            np.square(rows.view(np.float32)).sum(axis=0 if by_column else 1) for _, rows in weight.iterate_chunks()
        )
        squares = np.asarray(sum(partial_sums)) if by_column else np.concatenate(list(partial_sums))
        norms = np.sqrt(squares)
        return np.asarray(magnitude.read_floats().reshape(-1) / np.where(norms > 0, norms, 1), np.float32)

    size = weight.shape[-1] if by_column else weight.row_count
    return views.ComputedTensor((size,), magnitude.origin, compute_factors)


def scale_columns(weight: Tensor, factors: Tensor) -> Tensor:
    return views.map_values(weight, lambda values: values * read_cached_floats(factors))


def iterate_float_chunks(tensor: Tensor) -> Iterator[Floats]:
    for first_row in range(0, tensor.row_count, _CHUNK_ROWS):
        yield tensor.read_floats(first_row, min(_CHUNK_ROWS, tensor.row_count - first_row))


@lru_cache(maxsize=6)
def read_cached_floats(tensor: Tensor) -> Floats:
    """Cached because a weight is merged chunk by chunk, and every chunk needs the whole of `tensor`."""
    return tensor.read_floats()
