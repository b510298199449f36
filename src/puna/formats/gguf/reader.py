"""Opens a single GGUF file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from puna.formats.gguf.header import GgufHeader, read_header
from puna.formats.open_file import OpenFile

if TYPE_CHECKING:
    from puna.formats.tensor import Tensor


@dataclass(frozen=True)
class GgufFile(GgufHeader):
    file: OpenFile

    @property
    def path(self) -> Path:
        return self.file.path

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        from puna.formats.file_tensor import FileTensor

        return {
            name: FileTensor(self.file, info.offset, info.shape, info.type) for name, info in self.tensor_infos.items()
        }


def read_gguf(path: Path) -> GgufFile:
    """Parse the header of `path` alone, even if it belongs to a split set. Tensor data is read lazily."""
    file = OpenFile(path)
    with file.open_stream() as stream:
        return GgufFile(**vars(read_header(stream, str(path))), file=file)
