import numpy as np
import pytest
from scipy import stats

from batchserver.core.draws import Draws
from batchserver.simd.noise import standard_normal

COUNT = 1 << 24


@pytest.fixture(scope="module")
def values():
    return standard_normal(Draws("noise"), COUNT)


def test_the_moments_are_standard_normal(values):
    x = values.astype(np.float64)
    square = x * x
    for power, mean, variance in [(x, 0, 1), (square, 1, 2), (square * x, 0, 15), (square * square, 3, 96)]:
        assert abs(power.mean() - mean) < 4 * (variance / COUNT) ** 0.5


def test_the_shape_is_normal(values):
    edges = stats.norm.ppf(np.linspace(0, 1, 1001))
    assert stats.chisquare(np.histogram(values, edges)[0]).pvalue > 1e-3


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("deviations", [3, 4, 4.5])
def test_the_tails_hold_their_share(values, deviations, sign):
    beyond = np.count_nonzero(sign * values > deviations)
    assert stats.binomtest(beyond, COUNT, stats.norm.sf(deviations)).pvalue > 1e-3


def test_the_extremes_are_neither_cut_off_nor_wild(values):
    assert 5 < np.abs(values).max() < 7


@pytest.mark.parametrize("power", [1, 2])
def test_no_lag_is_correlated(values, power):
    """Squares too: the two values of a Box-Muller pair share a radius."""
    x = stats.zscore(values[: 1 << 18].astype(np.float64) ** power)
    correlations = np.fft.irfft(np.abs(np.fft.rfft(x)) ** 2)[1:] / len(x)
    assert np.abs(correlations[: 1 << 16]).max() < 5.5 / len(x) ** 0.5


def test_neighbouring_keys_are_independent_from_their_first_value():
    rows = np.array([standard_normal(Draws(key), 96) for key in range(4000)])
    assert np.abs(rows.mean(axis=0)).max() < 4.5 / 4000**0.5
    assert np.abs(rows.std(axis=0) - 1).max() < 4.5 / 8000**0.5
    correlations = np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T) - np.eye(192)
    assert np.abs(correlations).max() < 5.5 / 4000**0.5


@pytest.mark.parametrize("shape", [0, 1, 17, (), (3, 5, 7), [2, 4099], np.int64(5)])
def test_a_smaller_shape_gives_a_prefix(values, shape):
    found = standard_normal(Draws("noise"), shape)
    assert (found.dtype, found.shape) == (np.float32, np.empty(shape).shape)
    assert np.array_equal(found.ravel(), values[: found.size])
