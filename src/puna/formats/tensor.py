"""The interface of lazily read tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from puna.quant.types import GgmlType

CHUNK_BYTES = 1 << 19  # small enough to stay in a core's cache between the read and the passes over the data


class Tensor(ABC):
    """A tensor that is read by rows. `shape` is in NumPy order, so `shape[-1]` is the row length. Thread-safe."""

    def __init__(self, shape: tuple[int, ...], type: GgmlType, origin: str) -> None:
        self.shape = shape
        self.type = type
        self.origin = origin  # the file name for error messages

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.type.count_bytes(self.shape[-1])

    @property
    def nbytes(self) -> int:
        return self.row_count * self.row_bytes

    @abstractmethod
    def read_into(self, first_row: int, out: NDArray[np.uint8]) -> None:
        """Read rows from `first_row` into `out`, a contiguous array of shape (row count, row_bytes)."""

    def read(self, first_row: int = 0, row_count: int | None = None) -> NDArray[np.uint8]:
        out = np.empty((self.row_count - first_row if row_count is None else row_count, self.row_bytes), np.uint8)
        self.read_into(first_row, out)
        return out

    def iterate_chunks(self, row_multiple: int = 1) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Yield (first row, raw rows) over the whole tensor. Each chunk is valid only until the next one.

        Model loading reads weights only through this method, so verifying wrappers override it.
        """
        chunk_rows = max(1, CHUNK_BYTES // (max(self.row_bytes, 1) * row_multiple)) * row_multiple
        buffer = np.empty((min(chunk_rows, self.row_count), self.row_bytes), np.uint8)
        for first_row in range(0, self.row_count, chunk_rows):
            chunk = buffer[: self.row_count - first_row]
            self.read_into(first_row, chunk)
            yield first_row, chunk

    def read_floats(self, first_row: int = 0, row_count: int | None = None) -> NDArray[np.float32]:
        """Return dequantized rows, of shape (row_count, row length)."""
        from puna.quant.dequantize import dequantize

        return dequantize(self.type, self.read(first_row, row_count))


class ArrayTensor(Tensor):
    """An F32 tensor backed by a NumPy array."""

    def __init__(self, values: NDArray[np.floating], origin: str = "memory") -> None:
        super().__init__(values.shape, GgmlType.F32, origin)
        self._bytes = np.ascontiguousarray(values, np.float32).reshape(self.row_count, -1).view(np.uint8)

    def read_into(self, first_row: int, out: NDArray[np.uint8]) -> None:
        out[:] = self._bytes[first_row : first_row + len(out)]
