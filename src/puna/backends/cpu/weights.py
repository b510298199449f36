"""Loads a graph's weights into host memory, and repacks the matrices into panels in one multithreaded pass."""

import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from puna.backends.common.panels import PackedMatrix, PanelLayout, get_panel_rows
from puna.backends.common.weight_layouts import MatrixKey
from puna.backends.cpu.layouts import choose_layouts
from puna.backends.cpu.mapped_weights import MappedFile, find_sparse_tensors
from puna.backends.interface import WeightCache
from puna.formats.tensor import Tensor
from puna.graph.model_graph import ModelGraph
from puna.graph.ops import LinearWeight
from puna.jit import Isa
from puna.jit.compiler import compute_fingerprint
from puna.jit.memory import allocate_array
from puna.quant.dequantize import dequantize
from puna.quant.registry import FORMATS

FloatArray = NDArray[np.float32]


def align_to_cache_line(size: int) -> int:
    return -(-size // 64) * 64


class HostWeights:
    """Matrices are loaded by the constructor. `get_vector` and `get_bias` load small tensors on first use."""

    def __init__(
        self,
        graph: ModelGraph,
        tensors: Mapping[str, Tensor],
        isa: Isa,
        thread_count: int,
        use_mmap: bool = False,
        cache: WeightCache | None = None,
    ) -> None:
        self._thread_count = thread_count
        self._tensors = tensors
        self._isa = isa
        self._mapped_tensors = find_sparse_tensors(graph, tensors) if use_mmap else {}
        matrix_layouts = choose_layouts(graph, tensors, isa)
        mapped_layouts = {key: layout for key, layout in matrix_layouts.items() if key[0] in self._mapped_tensors}
        resident_layouts = {key: layout for key, layout in matrix_layouts.items() if key not in mapped_layouts}
        mapped_bytes = _count_aligned_bytes(mapped_layouts)
        self._file = MappedFile(mapped_bytes) if mapped_bytes else None
        memory = allocate_array((_count_aligned_bytes(resident_layouts),), np.uint8, use_huge_pages=True)
        self._matrices = _partition_memory(memory, resident_layouts)
        if self._file:
            self._matrices |= _partition_memory(self._file.bytes, mapped_layouts)
        self.get_vector = functools.cache(self._load_vector)
        self.get_bias = functools.cache(self._load_bias)

        self._cache = None if self._file else cache
        layout_key = ascii((isa, matrix_layouts))
        fingerprint = compute_fingerprint(__file__, isa)
        if not (self._cache and self._cache.map_weights(memory.data, layout_key, fingerprint, thread_count)):
            self._load_matrices()

    def is_stale(self) -> bool:
        """Return whether the matrices are invalid, because their cache file was modified after it was mapped."""
        return self._cache is not None and self._cache.is_stale()

    def reload_matrices(self) -> None:
        """Replace stale matrices with those of the source tensors, at the same addresses."""
        assert self._cache
        self._cache.refill_weights(self._load_matrices)

    def _load_matrices(self) -> None:
        keys_by_tensor: dict[str, list[MatrixKey]] = {}
        for key in self._matrices:
            keys_by_tensor.setdefault(key[0], []).append(key)
        # The largest tensors start first, so that the threads finish together.
        names = sorted(keys_by_tensor, key=lambda name: -self._tensors[name].nbytes)
        pool = ThreadPoolExecutor(self._thread_count, "puna-load")
        try:
            list(pool.map(self._load_tensor, names, [keys_by_tensor[name] for name in names]))
        finally:
            pool.shutdown(cancel_futures=True)

    def get_matrix(self, matrix: LinearWeight) -> PackedMatrix:
        return self._matrices[matrix.weight, matrix.rows]

    def _load_vector(self, name: str | None) -> FloatArray | None:
        """Return tensor `name` as a flat f32 array."""
        if name is None:
            return None
        tensor = self._tensors[name]
        return np.concatenate([dequantize(tensor.type, chunk).flatten() for _, chunk in tensor.iterate_chunks()])

    def _load_bias(self, matrix: LinearWeight) -> FloatArray | None:
        """Return the bias of `matrix`, one row per expert, padded to whole panels."""
        values = self.get_vector(matrix.bias)
        if values is None:
            return None
        layout = self.get_matrix(matrix).layout
        return pad_rows_to_panels(values.reshape(layout.matrix_count, -1), matrix, layout)

    def _load_tensor(self, name: str, keys: list[MatrixKey]) -> None:
        """Read tensor `name` once, in chunks, and repack its rows into each of the matrices `keys`."""
        tensor = self._tensors[name]
        matrix_rows = tensor.row_count // self._matrices[keys[0]].layout.matrix_count
        for first_row, chunk in tensor.iterate_chunks(get_panel_rows(self._isa)):
            rows = chunk if tensor.type in FORMATS else dequantize(tensor.type, chunk).view(np.uint8)
            end_row = first_row + len(rows)
            for key in keys:
                row_range = key[1] or range(matrix_rows)
                for matrix_index in range(first_row // matrix_rows, -(-end_row // matrix_rows)):
                    matrix_start = matrix_index * matrix_rows + row_range.start
                    start = max(first_row, matrix_start)
                    stop = min(end_row, matrix_start + len(row_range))
                    if start < stop:
                        overlap = rows[start - first_row : stop - first_row]
                        self._matrices[key].pack_rows(self._isa, overlap, start - matrix_start, matrix_index)
            if self._file and name in self._mapped_tensors:
                self._file.release_pages()


def _count_aligned_bytes(layouts: Mapping[MatrixKey, PanelLayout]) -> int:
    return sum(align_to_cache_line(layout.nbytes) for layout in layouts.values())


def _partition_memory(
    memory: NDArray[np.uint8], layouts: Mapping[MatrixKey, PanelLayout]
) -> dict[MatrixKey, PackedMatrix]:
    """Give each matrix a consecutive, cache-line-aligned slice of `memory`."""
    matrices = {}
    offset = 0
    for key, layout in layouts.items():
        matrices[key] = PackedMatrix(layout, memory[offset : offset + layout.nbytes])
        offset += align_to_cache_line(layout.nbytes)
    return matrices


def pad_rows_to_panels(values: FloatArray, matrix: LinearWeight, layout: PanelLayout) -> FloatArray:
    """Select the rows of `matrix` along the last axis of `values`, and zero-pad that axis to whole panels."""
    padded = np.zeros((*values.shape[:-1], layout.panel_count * layout.panel_rows), np.float32)
    padded[..., : layout.rows] = values[..., matrix.rows.start : matrix.rows.stop] if matrix.rows else values
    return padded
