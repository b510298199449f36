"""A tensor stored contiguously at an offset of a file."""

import numpy as np
from numpy.typing import NDArray

from puna.formats.open_file import OpenFile
from puna.formats.tensor import Tensor
from puna.quant.types import GgmlType


class FileTensor(Tensor):
    def __init__(self, file: OpenFile, offset: int, shape: tuple[int, ...], type: GgmlType) -> None:
        super().__init__(shape, type, str(file.path))
        self.file = file
        self.offset = offset

    def read_into(self, first_row: int, out: NDArray[np.uint8]) -> None:
        assert 0 <= first_row <= self.row_count - len(out)
        if out.size:
            self.file.read_into(self.offset + first_row * self.row_bytes, out.data.cast("B"))
