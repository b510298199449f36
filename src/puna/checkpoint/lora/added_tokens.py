"""Resizes and edits the tensors that have one row per token, for adapters that were trained with added tokens."""

from functools import cache

import numpy as np

from puna.checkpoint.lora.lora_weights import iterate_float_chunks
from puna.formats import views
from puna.formats.tensor import Tensor
from puna.formats.views import Floats
from puna.quant.types import GgmlType


def resize_token_rows(table: Tensor, row_count: int) -> Tensor:
    """Return `table` with `row_count` rows. As in `resize_token_embeddings`, a new row is the mean of the old rows."""
    if len(table.shape) == 1:
        column = views.reshape(views.as_f32(table), (*table.shape, 1))
        return views.reshape(resize_token_rows(column, row_count), (row_count,))
    if row_count <= table.row_count:
        return views.slice_rows(table, 0, row_count)

    @cache
    def compute_mean_row() -> Floats:
        chunks = iterate_float_chunks(table)
        return np.asarray(sum(chunk.sum(axis=0, dtype=np.float64) for chunk in chunks) / table.row_count, np.float32)

    def read_rows(first_row: int, chunk_rows: int) -> Floats:
        values = np.empty((chunk_rows, table.shape[-1]), np.float32)
        old_count = min(max(table.row_count - first_row, 0), chunk_rows)
        if old_count:
            values[:old_count] = table.read_floats(first_row, old_count)
        if old_count < chunk_rows:
            values[old_count:] = compute_mean_row()
        return values

    return views.make_float_tensor((row_count, table.shape[-1]), table.origin, read_rows, table.type is GgmlType.F32)


def replace_token_rows(table: Tensor, token_ids: list[int], new_rows: Tensor) -> Tensor:
    """Return a view of `table` in which row `token_ids[i]` is row `i` of `new_rows`."""
    indices = np.array(token_ids)
    trained_rows = new_rows.read_floats()

    def read_rows(first_row: int, row_count: int) -> Floats:
        values = np.array(table.read_floats(first_row, row_count))
        in_range = (first_row <= indices) & (indices < first_row + row_count)
        values[indices[in_range] - first_row] = trained_rows[in_range]
        return values

    return views.make_float_tensor(table.shape, table.origin, read_rows, table.type is GgmlType.F32)
