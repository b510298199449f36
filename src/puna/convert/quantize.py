"""Quantizes a model as lazy tensors, chunk by chunk and in parallel, so memory use is independent of model size."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna import settings
from puna.convert.imatrix import read_imatrix
from puna.convert.norm_importance import estimate_norm_importance
from puna.convert.presets import QuantPreset, choose_tensor_types
from puna.errors import ModelFileError
from puna.formats.gguf import keys
from puna.formats.gguf.precision import requires_f32_upcast
from puna.formats.tensor import Tensor
from puna.quant.types import GgmlType
from puna.system import count_usable_cores

Rows = NDArray[np.uint8]


def quantize_tensors(
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    preset: QuantPreset | None,
    imatrix: Path | None = None,
    types: Mapping[str, GgmlType] | None = None,
) -> tuple[dict[str, int | str], dict[str, Tensor]]:
    """Return the metadata to add, whose integers are UINT32, and the tensors to write, in their original order.

    `types` replaces the preset's choices. A matrix that neither covers keeps its type. Norms and biases always become
    F32, as llama.cpp requires.
    """
    importance = read_imatrix(imatrix, tensors) if imatrix else {}
    if types is None:
        types = choose_tensor_types(metadata, tensors, preset, bool(importance)) if preset else {}
    converted = {}
    for name, tensor in tensors.items():
        type = _get_output_type(name, tensor, types)
        if type is not tensor.type:
            should_estimate = type.block_weights > 1 and name not in importance
            column_importance = estimate_norm_importance(name, tensors) if should_estimate else importance.get(name)
            tensor = QuantizedTensor(name, tensor, type, column_importance)
        converted[name] = tensor
    added_metadata: dict[str, int | str] = {}
    if preset:
        added_metadata = {keys.FILE_TYPE: preset.file_type, "general.quantization_version": 2}
    if imatrix:
        added_metadata |= {"quantize.imatrix.file": imatrix.name, "quantize.imatrix.entries_count": len(importance)}
    return added_metadata, converted


def view_in_types(tensors: Mapping[str, Tensor], types: Mapping[str, GgmlType]) -> dict[str, Tensor]:
    """Return tensors of the sizes that `quantize_tensors` would give, without reading any data."""
    return {
        name: QuantizedTensor(name, tensor, _get_output_type(name, tensor, types), None)
        for name, tensor in tensors.items()
    }


def build_overflow_error(name: str, source: Tensor, type: GgmlType) -> ModelFileError:
    return ModelFileError(
        f"{source.origin}: tensor {name} has weights that are too large for {type.name}, or not finite. "
        "Run `puna check` to detect corruption, or keep the model's original type."
    )


def _get_output_type(name: str, tensor: Tensor, types: Mapping[str, GgmlType]) -> GgmlType:
    return types.get(name, GgmlType.F32 if requires_f32_upcast(name, tensor) else tensor.type)


class QuantizedTensor(Tensor):
    """A lazy view of `source` in `type`. `importance` has shape (experts, columns), and weights the error."""

    def __init__(self, name: str, source: Tensor, type: GgmlType, importance: NDArray[np.float32] | None) -> None:
        super().__init__(source.shape, type, source.origin)
        self._name = name
        self._source = source
        self._importance = importance

    def read_into(self, first_row: int, out: Rows) -> None:
        out[:] = self._quantize_rows(first_row, self._source.read(first_row, len(out)))

    def iterate_chunks(self, row_multiple: int = 1) -> Iterator[tuple[int, Rows]]:
        thread_count = settings.get_thread_count() or count_usable_cores()
        pending: deque[tuple[int, Future[Rows]]] = deque()
        with ThreadPoolExecutor(thread_count) as pool:
            # Read the source in order on this thread, so that a `VerifiedTensor` verifies it in the same pass.
            for first_row, rows in self._source.iterate_chunks(row_multiple):
                pending.append((first_row, pool.submit(self._quantize_rows, first_row, rows.copy())))
                if len(pending) > 4 * thread_count:
                    start_row, future = pending.popleft()
                    yield start_row, future.result()
            for start_row, future in pending:
                yield start_row, future.result()

    def _quantize_rows(self, first_row: int, rows: Rows) -> Rows:
        from puna.quant.quantize import quantize

        try:
            if self._importance is None:
                return quantize(self.type, self._source.type, rows)
            rows_per_expert = self.row_count // len(self._importance)
            boundaries = range(rows_per_expert - first_row % rows_per_expert, len(rows), rows_per_expert)
            segments = zip(np.split(rows, boundaries), self._importance[first_row // rows_per_expert :], strict=False)
            return np.concatenate(
                [quantize(self.type, self._source.type, segment, weights) for segment, weights in segments]
            )
        except OverflowError:
            raise build_overflow_error(self._name, self._source, self.type) from None
