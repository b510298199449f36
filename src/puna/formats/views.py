"""Lazy tensor views (slice, gather, reshape, transpose, concatenate), which read only the requested rows."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike, NDArray

from puna.errors import ModelFileError
from puna.formats.tensor import CHUNK_BYTES, Tensor
from puna.quant.types import GgmlType

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

_BAND_BYTES = 64 << 20  # how much of a transposed matrix is buffered


class ComputedTensor(Tensor):
    """A tensor whose rows come from `read_rows(first_row, row_count)`: as values for F32, else as raw data."""

    def __init__(
        self,
        shape: tuple[int, ...],
        origin: str,
        read_rows: Callable[[int, int], NDArray[np.generic]],
        type: GgmlType = GgmlType.F32,
    ) -> None:
        super().__init__(shape, type, origin)
        self._read_rows = read_rows

    def read_into(self, first_row: int, out: Bytes) -> None:
        values = out.view(np.float32) if self.type is GgmlType.F32 else out
        step = max(1, 8 * CHUNK_BYTES // max(self.row_bytes, 1))  # bounds the temporary memory of `read_rows`
        for start in range(0, len(out), step):
            part = values[start : start + step]
            rows = self._read_rows(first_row + start, len(part))
            if self.type is not GgmlType.F32:
                rows = np.ascontiguousarray(rows).view(np.uint8)
            part[:] = rows.reshape(part.shape)


def make_float_tensor(
    shape: tuple[int, ...], origin: str, read_rows: Callable[[int, int], Floats], keep_f32: bool
) -> Tensor:
    """Return an F32 tensor if `keep_f32`, else F16, which is precise enough for a 16-bit or quantized source."""
    if keep_f32:
        return ComputedTensor(shape, origin, read_rows)
    return ComputedTensor(shape, origin, lambda first, count: read_rows(first, count).astype(np.float16), GgmlType.F16)


def map_values(source: Tensor, function: Callable[[Floats], NDArray[np.floating]]) -> Tensor:
    """Return an F32 view that applies `function` to batches of rows, each of shape (row count, row length)."""
    return ComputedTensor(source.shape, source.origin, lambda first, count: function(source.read_floats(first, count)))


def slice_rows(source: Tensor, start: int, stop: int) -> Tensor:
    """Return `source[start:stop]`, sliced along the first axis."""
    if not 0 <= start <= stop <= source.shape[0]:
        raise _make_shape_error(source, f"have rows {start} to {stop}")
    if len(source.shape) == 1:
        return _index_vector(source, slice(start, stop), stop - start)
    return _RowSliceView(source, (stop - start, *source.shape[1:]), start * math.prod(source.shape[1:-1]))


def select_matrix(source: Tensor, index: int) -> Tensor:
    """Return `source[index]` for a stack of matrices."""
    return _RowSliceView(source, source.shape[1:], index * source.shape[1])


def take_rows(source: Tensor, order: ArrayLike) -> Tensor:
    """Return `source[order]` for a vector or matrix, and `source[..., order, :]` for a stack of matrices."""
    index = np.asarray(order, np.int64)
    height = source.shape[-2] if len(source.shape) > 1 else source.shape[0]
    if index.size and not 0 <= index.min() <= index.max() < height:
        raise _make_shape_error(source, f"have {index.max() + 1} rows")
    if len(source.shape) == 1:
        return _index_vector(source, index, len(index))
    starts = np.arange(math.prod(source.shape[:-2])) * height
    shape = (*source.shape[:-2], len(index), source.shape[-1])
    return _GatherView(source, shape, (starts[:, None] + index).ravel())


def reshape(source: Tensor, shape: tuple[int, ...], type: GgmlType | None = None) -> Tensor:
    """Reinterpret the bytes of `source` with `shape`, and optionally another `type`."""
    type = source.type if type is None else type
    if shape[-1] % type.block_weights or type.count_bytes(math.prod(shape)) != source.nbytes:
        raise _make_shape_error(source, f"have the same size as the shape {shape}")
    return _ReshapeView(source, shape, type)


def transpose(source: Tensor) -> Tensor:
    """Swap the last two axes. A quantized `source` is dequantized to F32."""
    if len(source.shape) < 2:
        raise _make_shape_error(source, "be a matrix")
    return _TransposeView(source if source.type.block_weights == 1 else as_f32(source))


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate along the first axis. If the types differ, all parts are converted to F32."""
    for part in parts:
        if part.shape[1:] != parts[0].shape[1:]:
            raise _make_shape_error(part, f"be concatenable with one of shape {parts[0].shape}")
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    if len(shape) == 1:
        return ComputedTensor(
            shape, parts[0].origin, lambda *_: np.concatenate([part.read_floats() for part in parts], axis=1)
        )
    return _ConcatView(parts, shape)


def stack(parts: Sequence[Tensor]) -> Tensor:
    """Stack tensors of equal shape along a new first axis, which is how GGUF stores MoE experts."""
    for part in parts:
        if part.shape != parts[0].shape:
            raise _make_shape_error(part, f"have the shape {parts[0].shape}")
    return _ConcatView(parts, (len(parts), *parts[0].shape))


def as_f32(source: Tensor) -> Tensor:
    return source if source.type is GgmlType.F32 else ComputedTensor(source.shape, source.origin, source.read_floats)


def _make_shape_error(source: Tensor, requirement: str) -> ModelFileError:
    return ModelFileError(
        f"{source.origin}: expected a tensor of shape {source.shape} to {requirement}. "
        "The weights and the configuration may be from different models."
    )


def _index_vector(source: Tensor, index: slice | NDArray[np.int64], length: int) -> Tensor:
    if source.type.block_weights > 1:
        source = as_f32(source)
    width = source.type.block_bytes
    if source.type is GgmlType.F32:
        return ComputedTensor((length,), source.origin, lambda *_: source.read().view(np.float32)[0, index])
    return ComputedTensor((length,), source.origin, lambda *_: source.read().reshape(-1, width)[index], source.type)


class _RowSliceView(Tensor):
    def __init__(self, source: Tensor, shape: tuple[int, ...], start: int) -> None:
        super().__init__(shape, source.type, source.origin)
        self._source = source
        self._start = start

    def read_into(self, first_row: int, out: Bytes) -> None:
        self._source.read_into(self._start + first_row, out)


class _GatherView(Tensor):
    def __init__(self, source: Tensor, shape: tuple[int, ...], order: NDArray[np.int64]) -> None:
        super().__init__(shape, source.type, source.origin)
        self._source = source
        self._order = order

    def read_into(self, first_row: int, out: Bytes) -> None:
        indices = self._order[first_row : first_row + len(out)]
        if not len(indices):
            return
        low = int(indices.min())
        high = int(indices.max()) + 1
        # Read the enclosing range at once if it is dense and small. Otherwise bisect.
        if high - low <= 4 * len(indices) and len(indices) <= max(256, 8 * CHUNK_BYTES // max(self.row_bytes, 1)):
            np.take(self._source.read(low, high - low), indices - low, axis=0, out=out, mode="clip")
        else:
            half = len(out) // 2
            self.read_into(first_row, out[:half])
            self.read_into(first_row + half, out[half:])


class _ReshapeView(Tensor):
    def __init__(self, source: Tensor, shape: tuple[int, ...], type: GgmlType) -> None:
        super().__init__(shape, type, source.origin)
        self._source = source

    def read_into(self, first_row: int, out: Bytes) -> None:
        if out.size:
            self._read_source_bytes(first_row * self.row_bytes, out.reshape(-1))

    def _read_source_bytes(self, offset: int, out: Bytes) -> None:
        source = self._source
        first, skip = divmod(offset, source.row_bytes)
        if not skip and not out.size % source.row_bytes:
            source.read_into(first, out.reshape(-1, source.row_bytes))
        else:
            count = -(-(skip + out.size) // source.row_bytes)
            out[:] = source.read(first, count).reshape(-1)[skip : skip + out.size]


class _ConcatView(Tensor):
    def __init__(self, parts: Sequence[Tensor], shape: tuple[int, ...]) -> None:
        if len({part.type for part in parts}) > 1:
            parts = [as_f32(part) for part in parts]
        super().__init__(shape, parts[0].type, parts[0].origin)
        self._parts = parts
        self._starts = list(accumulate((part.row_count for part in parts), initial=0))

    def read_into(self, first_row: int, out: Bytes) -> None:
        while len(out):
            part_index = bisect_right(self._starts, first_row) - 1
            count = min(len(out), self._starts[part_index + 1] - first_row)
            self._parts[part_index].read_into(first_row - self._starts[part_index], out[:count])
            first_row += count
            out = out[count:]


class _TransposeView(Tensor):
    """Each row is a column of the source, so a band of columns is cached between reads."""

    def __init__(self, source: Tensor) -> None:
        super().__init__((*source.shape[:-2], source.shape[-1], source.shape[-2]), source.type, source.origin)
        self._source = source
        self._band: tuple[int, Bytes] | None = None  # (first row, rows)

    def read_into(self, first_row: int, out: Bytes) -> None:
        while len(out):
            band = self._band
            if band is None or not band[0] <= first_row < band[0] + len(band[1]):
                band = self._band = first_row, self._read_band(first_row)
            rows = band[1][first_row - band[0] :][: len(out)]
            out[: len(rows)] = rows
            first_row += len(rows)
            out = out[len(rows) :]
        if first_row == self.row_count:
            self._band = None

    def _read_band(self, first_row: int) -> Bytes:
        height, width = self._source.shape[-2:]
        matrix, column = divmod(first_row, width)
        columns = min(width - column, max(1, _BAND_BYTES // max(self.row_bytes, 1)))
        word = np.dtype(f"u{self.type.block_bytes}")
        band = np.empty((columns, height), word)
        for start in range(0, height, 256):
            rows = self._source.read(matrix * height + start, min(256, height - start)).view(word)
            band[:, start : start + len(rows)] = rows[:, column : column + columns].T
        return band.view(np.uint8)
