"""Memory-mapped storage for sparsely read weights, which the operating system pages in on demand."""

import mmap
import tempfile
from collections.abc import Mapping

import numpy as np

from puna import settings
from puna.errors import DiskError
from puna.formats.tensor import Tensor
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import Embed, Linear, MoE
from puna.system import file_io, file_mapping
from puna.units import format_size


def find_sparse_tensors(graph: ModelGraph, tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Return the token embedding tables and MoE expert stacks, each with the fraction that one token reads."""
    read_fractions: dict[str, float] = {}
    for op in graph.ops:
        if isinstance(op, Embed) and op.index_by is Embed.IndexBy.TOKEN:
            read_fractions[op.table] = 0.0
        elif isinstance(op, MoE):
            for matrix in op.matrices:
                read_fractions[matrix.weight] = op.top_k / tensors[matrix.weight].shape[0]
        elif isinstance(op, Linear):
            for _, matrix in op.outputs:
                read_fractions.pop(matrix.weight, None)  # a tied output head reads the whole table
    return read_fractions


class MappedFile:
    """A writable mapping of `size` zero bytes in an unlinked file, which is deleted when the process exits."""

    def __init__(self, size: int) -> None:
        directory = settings.get_cache_directory()  # the temporary directory may be a tmpfs, which uses RAM
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=directory) as file:
                file_io.allocate_file(file, size)
                self._memory = mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise DiskError(
                f"{directory}: cannot write the {format_size(size)} of weights that do not fit in memory: "
                f"{error.strerror}. Free disk space, or set PUNA_CACHE to another directory."
            ) from error
        self.bytes = np.frombuffer(self._memory, np.uint8)

    def release_pages(self) -> None:
        """Remove the touched pages from the process's resident set. The file keeps their contents."""
        file_mapping.release_pages(self._memory)
