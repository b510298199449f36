"""The input rows of a vision tower for one crop: its patches' order, positions, pixels and position embeddings."""

import math

import numpy as np
from numpy.typing import NDArray

from puna.models.vision.build import CLASS_EMBEDDING, COLUMN_AXIS, POSITION_TABLE, ROW_AXIS, VisionModel
from puna.models.vision.towers import PositionTable

Floats = NDArray[np.float32]


class PatchSequence:
    """Rows are ordered so that the patches of each image token, and of each attention window, are consecutive.

    A class token comes last. Pixels are converted to floats only for the rows that are requested.
    """

    def __init__(self, model: VisionModel, crop: NDArray[np.uint8]) -> None:
        config = model.config
        self._config = config
        self._model = model
        merge_size = config.merge_size
        patch_size = config.patch_size
        token_rows, token_columns = (length // config.token_size for length in crop.shape[:2])
        self._grid = token_rows * merge_size, token_columns * merge_size
        covered = crop[: self._grid[0] * patch_size, : self._grid[1] * patch_size]
        self._patches = covered.reshape(self._grid[0], patch_size, self._grid[1], patch_size, 3)
        self.patches_per_token = merge_size**2
        self._patch_count = math.prod(self._grid)
        self.row_count = self._patch_count + config.tower.has_class_token

        token_row, token_column = np.divmod(np.arange(token_rows * token_columns), token_columns)
        window_size = config.window_tokens or max(token_rows, token_columns)
        windows = token_row // window_size * token_columns + token_column // window_size
        # The row-major index of each image token, in the order of the rows.
        self.token_order = np.argsort(windows, kind="stable")
        inner_row, inner_column = np.divmod(np.arange(self.patches_per_token), merge_size)
        self.positions = np.zeros((self.row_count, 3), np.int32)
        patch_positions = self.positions[: self._patch_count]
        patch_positions[:, ROW_AXIS] = (token_row[self.token_order, None] * merge_size + inner_row).ravel()
        patch_positions[:, COLUMN_AXIS] = (token_column[self.token_order, None] * merge_size + inner_column).ravel()
        row_windows = np.repeat(windows[self.token_order], self.patches_per_token)
        # The first and the end row of each patch's window.
        self.window_spans = np.stack(
            [row_windows.searchsorted(row_windows, "left"), row_windows.searchsorted(row_windows, "right")], axis=1
        )
        self._table = self._read_position_table()

    def compute_pixels(self, rows: slice) -> Floats:
        """Return the normalized pixels of `rows`, ordered by channel, row and column. A class token's are zero."""
        config = self._config
        positions = self.positions[rows]
        pixels = self._patches[positions[:, ROW_AXIS], :, positions[:, COLUMN_AXIS]].transpose(0, 3, 1, 2)
        scale = 1 / (255 * np.array(config.image_std))
        offset = -np.array(config.image_mean) / config.image_std
        if config.tower.centers_pixels:
            scale = 2 * scale
            offset = 2 * offset - 1
        values = pixels.reshape(len(pixels), 3, -1) * scale.astype(np.float32)[:, None]
        values += offset.astype(np.float32)[:, None]
        values[self._patch_count - rows.start :] = 0
        return np.asarray(values.reshape(len(values), -1))

    def compute_position_embeddings(self, rows: slice) -> Floats | float:
        table = self._table
        row = self.positions[rows, ROW_AXIS]
        column = self.positions[rows, COLUMN_AXIS]
        match self._config.tower.position_table:
            case PositionTable.NONE:
                return 0.0
            case PositionTable.GRID:
                has_class_token = self._config.tower.has_class_token
                indices = row * self._grid[1] + column + has_class_token
                indices[self._patch_count - rows.start :] = 0
                return np.asarray(table[indices])
            case PositionTable.PER_AXIS:
                return np.asarray(table[column] + table[self._grid[1] + row])
            case PositionTable.INTERPOLATED:
                side = math.isqrt(len(table))
                row_indices, row_weights = _get_bilinear_taps(row, self._grid[0], side)
                column_indices, column_weights = _get_bilinear_taps(column, self._grid[1], side)
                indices = (row_indices[:, :, None] * side + column_indices[:, None]).reshape(-1, 4)
                weights = (row_weights[:, :, None] * column_weights[:, None]).reshape(-1, 4)
                return np.asarray(np.einsum("nt,ntw->nw", weights, table[indices]))

    def _read_position_table(self) -> Floats:
        """Return the rows that this crop needs. Gemma 4's whole table would take 63 MB."""
        tower = self._config.tower
        tensors = self._model.tensors
        if tower.position_table is PositionTable.NONE:
            return np.zeros(0, np.float32)
        tensor = tensors[POSITION_TABLE]
        if tower.position_table is PositionTable.PER_AXIS:
            row_count, column_count = self._grid
            return np.concatenate(
                [tensor.read_floats(0, column_count), tensor.read_floats(tensor.row_count // 2, row_count)]
            )
        table = tensor.read_floats()
        if tower.has_class_token:
            table[0] += tensors[CLASS_EMBEDDING].read_floats()[0]
        return table


def _get_bilinear_taps(indices: NDArray[np.int32], length: int, side: int) -> tuple[NDArray[np.int64], Floats]:
    """Return two table indices and weights for each of `indices`, when `side` entries are resized to `length`."""
    source = indices * ((side - 1) / max(length - 1, 1))
    low = source.astype(np.int64)
    fraction = (source - low).astype(np.float32)
    return np.stack([low, np.minimum(low + 1, side - 1)], axis=1), np.stack([1 - fraction, fraction], axis=1)
