"""What a self-check accepts as rounding, and what it refuses."""

import mlx.core as mx
import numpy as np
import pytest

from ds4mlx.metal.op import close


def agrees(got, expected):
    got, expected = (mx.array(np.float32(x)).astype(mx.bfloat16) for x in (got, expected))
    return close(got, expected, (expected,))


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


@pytest.mark.parametrize("outlier", [400, 1e9])
@pytest.mark.parametrize("shape", [(1, 64), (1, 5120), (6, 5120), (2, 4, 512)])
def test_zeros_but_for_one_outlier_are_refused(shape, outlier):
    expected, got = noise(*shape), np.zeros(shape)
    expected[..., 7] = got[..., 7] = outlier
    assert not agrees(got, expected)


def test_a_small_row_is_judged_by_its_own_peak():
    expected = noise(2, 16) * [[1000], [1]]
    assert not agrees(expected * [[1], [0]], expected)


def test_one_wrong_tile_beside_an_outlier_is_refused():
    expected = noise(1, 5120)
    expected[0, 0] = 400
    got = expected.copy()
    got[0, -8:] = 0
    assert not agrees(got, expected)


@pytest.mark.parametrize("seed", range(5))
def test_roundings_of_heavy_tailed_rows_pass(seed):
    random = np.random.default_rng(seed)
    expected = random.standard_cauchy((8, 512)) * 10.0 ** random.integers(-8, 8, (8, 1))
    assert agrees(expected * (1 + random.uniform(-1, 1, expected.shape) * 2**-8), expected)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_must_be_the_same(value):
    plain, marked = noise(2, 64), noise(2, 64)
    marked[1, 3] = value
    assert agrees(marked, marked) and not agrees(marked, plain) and not agrees(plain, marked)
