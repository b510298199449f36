"""Lazy tensor views match NumPy for any range of rows."""

import numpy as np
import pytest

from puna.formats import views
from puna.formats.tensor import ArrayTensor

MATRIX = np.random.default_rng(0).standard_normal((300, 24), np.float32)
STACK = MATRIX.reshape(3, 100, 24)
ORDER = np.random.default_rng(1).permutation(100)
CASES = {
    "slice": (lambda: views.slice_rows(ArrayTensor(MATRIX), 7, 90), MATRIX[7:90]),
    "slice of a stack": (lambda: views.slice_rows(ArrayTensor(STACK), 1, 3), STACK[1:]),
    "slice of a vector": (lambda: views.slice_rows(ArrayTensor(MATRIX[0]), 2, 9), MATRIX[0, 2:9]),
    "rows": (lambda: views.take_rows(ArrayTensor(MATRIX), ORDER * 3), MATRIX[ORDER * 3]),
    "rows of a stack": (lambda: views.take_rows(ArrayTensor(STACK), ORDER), STACK[:, ORDER]),
    "reshaped": (lambda: views.reshape(ArrayTensor(MATRIX), (720, 10)), MATRIX.reshape(720, 10)),
    "transposed": (lambda: views.transpose(ArrayTensor(MATRIX)), MATRIX.T),
    "transposed stack": (lambda: views.transpose(ArrayTensor(STACK)), STACK.swapaxes(1, 2)),
    "concatenated": (lambda: views.concatenate([ArrayTensor(part) for part in STACK]), MATRIX),
    "stacked": (lambda: views.stack([ArrayTensor(part) for part in STACK]), STACK),
    "mapped": (lambda: views.map_values(ArrayTensor(MATRIX), lambda rows: rows + 1), MATRIX + 1),
}


@pytest.mark.parametrize("name", CASES)
def test_view_matches_numpy(name):
    make_view, expected = CASES[name]
    view = make_view()
    rows = expected.reshape(-1, expected.shape[-1])
    rng = np.random.default_rng(2)

    assert view.shape == expected.shape
    np.testing.assert_array_equal(view.read_floats(), rows)
    for first, last in np.sort(rng.integers(0, len(rows), (20, 2))).tolist():
        np.testing.assert_array_equal(view.read_floats(first, last - first + 1), rows[first : last + 1])
