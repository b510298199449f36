"""The steps of calibration that are computed in blocks, against their definitions in float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from puna.convert.calibration.statistics import InputStatistics
from puna.quant.error_feedback import factor_hessian
from puna.quant.types import GgmlType as T


def make_inputs(width):
    rng = np.random.default_rng(0)
    return np.float32((rng.standard_normal((1000, width)) + rng.standard_normal((1000, 1))) * rng.lognormal(size=width))


def test_hessians_are_the_sums_of_outer_products_in_each_segment():
    inputs = make_inputs(800)
    statistics = InputStatistics(800, segment_width=512)

    with ThreadPoolExecutor(3) as pool:
        for batch in np.split(inputs, [300]):
            for future in statistics.submit_outer_products(batch, pool):
                future.result()

    for index, segment in enumerate(np.split(np.float64(inputs), [512], axis=1)):
        np.testing.assert_allclose(statistics.build_hessian(index), segment.T @ segment, rtol=1e-4)


def test_factors_match_the_cholesky_decomposition():
    inputs = make_inputs(320)
    hessian = inputs.T @ inputs

    factors = factor_hessian(hessian, T.Q4_0)

    reversed_order = factors.order[::-1]
    upper = np.linalg.cholesky(np.float64(hessian)[np.ix_(reversed_order, reversed_order)])[::-1, ::-1]
    variances = upper.diagonal() ** 2
    np.testing.assert_allclose(factors.variances, variances / variances.mean(), rtol=1e-3)
    expected = upper / upper.diagonal()
    for start in range(32, 320, 32):
        group = slice(start, start + 32)
        expected[:start, group] = expected[:start, group] @ np.linalg.inv(expected[group, group])
    assert np.linalg.norm(factors.feedback - expected) < 1e-3 * np.linalg.norm(expected)
