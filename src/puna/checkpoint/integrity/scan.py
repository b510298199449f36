"""Detects corruption without a checksum: non-finite values, clusters of outliers, and runs of zero bytes.

The prefilter passes nearly every chunk. Only the chunks that it flags are analyzed here.
"""

import re

import numpy as np
from numpy.typing import NDArray

from puna.checkpoint.integrity.magnitudes import Rows, compute_block_magnitudes, has_scales
from puna.checkpoint.integrity.prefilter import HAS_LARGE_SCALE, HAS_ZERO_RUN, compile_prefilter
from puna.formats.tensor import Tensor

LARGE_MAGNITUDE = 2048.0  # The largest weights of published models are below 1,000.
MAX_MAGNITUDE = 1e8
MIN_ZERO_RUN_BYTES = 4096  # one page, the smallest unit that a file system loses

_OUTLIER_RATIO = 1e4
_MIN_OUTLIER_BLOCKS = 4
_MARGIN_ROWS = 16
_MIN_REFERENCE_ROWS = 6
_ROW_EDGE_BYTES = 24
# Vision and audio encoders are excluded: their clipping bounds and convolutions have other value distributions.
_MATRIX_NAME = re.compile(r"(?![va]\.|mm\.).*(weight|lora_[ab])")
_PADDED_TENSOR_NAME = re.compile(r"token_embd|embed_tokens|^output\.|lm_head")


class CorruptionScanner:
    """Scans one tensor's chunks, in order. `warnings` collects anomalies that a valid model can also have."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self._name = name
        self._tensor = tensor
        self._is_matrix = bool(_MATRIX_NAME.fullmatch(name)) and tensor.row_count > 1 and tensor.shape[-1] >= 32
        self._warnings: dict[str, str] = {}
        self._prefilter = compile_prefilter(tensor.type, LARGE_MAGNITUDE)

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings.values())

    def find_corruption(self, first_row: int, chunk: Rows) -> str | None:
        """Return a description of the corruption in `chunk`, which starts at `first_row`, or None."""
        flags = self._prefilter(chunk) if chunk.size else 0
        if flags & HAS_LARGE_SCALE and (reason := self._find_outliers(first_row, chunk)):
            return reason
        return self._find_zero_run(first_row, len(chunk)) if flags & HAS_ZERO_RUN and self._is_matrix else None

    def _find_outliers(self, first_row: int, chunk: Rows) -> str | None:
        magnitudes = compute_block_magnitudes(self._tensor.type, chunk)
        noun = "value" if self._tensor.type.block_weights == 1 else "scale"

        def format_flagged_rows(is_flagged: NDArray[np.bool_]) -> str:
            row_indices = first_row + np.flatnonzero(is_flagged.any(axis=1))
            return format_row_range(int(row_indices[0]), int(row_indices[-1]))

        # Some models store an infinite scalar to disable clipping.
        non_finite = np.isnan(magnitudes) if self._tensor.shape == (1,) else ~np.isfinite(magnitudes)
        if count := int(non_finite.sum()):
            if count == 1:
                return f"a {noun} in {format_flagged_rows(non_finite)} is not a finite number"
            return f"{count:,} {noun}s in {format_flagged_rows(non_finite)} are not finite numbers"
        if not self._is_matrix:
            return None
        is_large = magnitudes >= LARGE_MAGNITUDE
        if not is_large.any():
            return None
        outliers = is_large & (magnitudes > _OUTLIER_RATIO * np.median(magnitudes[magnitudes > 0]))
        # Overwritten bytes are contiguous, so they put many outliers in one row. Trained outliers stay in a few
        # columns, and untrained rows have small values.
        is_clustered = outliers.sum(axis=1).max() >= _MIN_OUTLIER_BLOCKS * max(1, 8 // self._tensor.type.block_weights)
        description = f"weights in {format_flagged_rows(is_large)} have magnitude {magnitudes.max():.3g}"
        if is_clustered or magnitudes.max() >= MAX_MAGNITUDE:
            return f"{description}, so the data was probably overwritten"
        self._warnings.setdefault("large", f"{description}, which is unusually large")
        return None

    def _find_zero_run(self, first_row: int, row_count: int) -> str | None:
        """Report a run of zeros that starts or ends inside a dense row. Pruning zeroes whole rows or columns."""
        tensor = self._tensor
        margin = max(_MARGIN_ROWS, 4 * MIN_ZERO_RUN_BYTES // tensor.row_bytes)
        start_row = max(0, first_row - margin)
        rows = tensor.read(start_row, min(tensor.row_count, first_row + row_count + margin) - start_row)
        # A cell is a quantization block, or 32 weights if that is larger.
        cell_bytes = max(tensor.type.block_bytes, tensor.type.count_bytes(32))
        cells_per_row = tensor.row_bytes // cell_bytes
        cells = rows[:, : cells_per_row * cell_bytes].reshape(len(rows), cells_per_row, cell_bytes)
        is_zero = np.logical_not(cells.any(axis=2))
        edges = np.flatnonzero(np.diff(is_zero.reshape(-1), prepend=False, append=False)).reshape(-1, 2)
        runs = edges[(edges[:, 1] - edges[:, 0] + 2) * cell_bytes > MIN_ZERO_RUN_BYTES].tolist()
        outside_runs = np.ones(len(rows), bool)
        for start, end in runs:
            outside_runs[start // cells_per_row : -(-end // cells_per_row)] = False
        pruned_columns = is_zero[outside_runs].all(axis=0)
        reference_rows = outside_runs & (is_zero == pruned_columns).all(axis=1)
        for start, end in runs:
            first = start // cells_per_row
            last = (end - 1) // cells_per_row
            row_range = format_row_range(start_row + first, start_row + last)
            description = f"{row_range} contain{'s' if first == last else ''} a run of zero bytes"
            adjacent_rows = [row for row in (first - 1, last + 1) if 0 <= row < len(rows)]
            partial_rows = [
                row for row in (first, last) if not is_zero[row].all() and (is_zero[row] & ~pruned_columns).any()
            ]
            if tensor.type.block_weights > 32:  # The run may end inside such a large block, in an adjacent row.
                row_edges = ((first - 1, rows[:, -_ROW_EDGE_BYTES:]), (last + 1, rows[:, :_ROW_EDGE_BYTES]))
                partial_rows += [
                    row for row, edge in row_edges if np.flatnonzero(outside_runs & ~edge.any(axis=1)).tolist() == [row]
                ]
            has_dense_context = (
                _MIN_REFERENCE_ROWS <= reference_rows.sum() == outside_runs.sum()
                and reference_rows[adjacent_rows].all()
            )
            if has_dense_context and any(
                self._has_typical_magnitude(rows[row], rows[reference_rows]) for row in partial_rows
            ):
                return f"{description} that is not aligned to rows, as in an incomplete download"
            if not _PADDED_TENSOR_NAME.search(self._name):
                self._warnings.setdefault("zeros", f"{description}, caused by pruning or an incomplete download")
        return None

    def _has_typical_magnitude(self, row: Rows, reference_rows: Rows) -> bool:
        """Return False for a row that decayed in training: it rounds to zero in parts, which is not corruption."""
        if not has_scales(self._tensor.type):
            return self._tensor.type.block_weights > 1
        row_magnitudes = compute_block_magnitudes(self._tensor.type, row[None])
        reference_magnitudes = compute_block_magnitudes(self._tensor.type, reference_rows)
        return bool(row_magnitudes.max() > max(np.median(reference_magnitudes) / 64, 1e-4))


def format_row_range(first_row: int, last_row: int) -> str:
    return f"row {first_row:,}" if first_row == last_row else f"rows {first_row:,} to {last_row:,}"
