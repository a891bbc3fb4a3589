"""Points where a textbook rule meets 0/0 or 0*inf."""

import numpy as np
import pytest

import npgrad
from tests.integration.traps import check


def test_where_skips_nan_branch():
    def f(x):
        return np.sum(np.where(x > 0, np.sqrt(x), 3 * x))

    check.grad(f, [-2.0, 16.0], [3.0, 0.125])


def test_where_skips_overflow_under_a_shared_parameter():
    t = np.array([2.0, 900.0])

    def f(a):
        return np.sum(np.where(t < 10, np.exp(a * t), a))

    check.grad(f, 1.0, 2 * np.exp(2.0) + 1)


def test_overwritten_infinity():
    counts = np.array([4.0, 0.0, 5.0])

    def f(x):
        rate = x / counts
        rate[counts == 0] = 0.0
        return np.sum(rate)

    check.grad(f, [1.0, 2.0, 3.0], [0.25, 0.0, 0.2])


def test_dropped_nan_row_behind_matmul():
    data = np.array([[1.0, 2.0], [np.nan, 1.0], [3.0, -1.0]])
    complete = np.array([True, False, True])
    check.grad(lambda w: np.sum((data @ w)[complete] ** 2), [1.0, 1.0], [18.0, 8.0])


def test_nansum_skips_missing_data():
    seen = np.array([1.0, np.nan, 4.0])
    check.grad(lambda m: np.nansum((seen - m) ** 2), 2.0, -2.0)


def test_unused_diagonal_of_distance_matrix():
    upper = np.triu_indices(2, 1)

    def f(p):
        gaps = p[:, None, :] - p[None, :, :]
        return np.sum(np.sqrt(np.sum(gaps**2, axis=-1))[upper])

    check.grad(f, [[0.0, 0.0], [3.0, 4.0]], [[-0.6, -0.8], [0.6, 0.8]])


def test_power_series_at_zero():
    c = np.array([7.0, -3.0, 2.0, 5.0])
    check.grad(lambda x: np.sum(c * x ** np.arange(4)), 0.0, -3.0)


def test_exponent_with_zero_base():
    dose = np.array([0.0, 4.0])
    check.grad(lambda p: np.sum(dose**p), 1.5, 8 * np.log(4.0))


def test_prod_with_no_one_and_two_zeros():
    check.grad(
        lambda x: np.sum(np.prod(x, axis=1)),
        [[2.0, 5.0, 3.0], [7.0, 0.0, 3.0], [0.0, 4.0, 0.0]],
        [[15.0, 6.0, 10.0], [0.0, 21.0, 0.0], [0.0, 0.0, 0.0]],
    )


def test_squared_norm_at_its_minimum():
    goal = np.array([1.0, -2.0])
    check.grad(lambda x: np.linalg.norm(x - goal) ** 2 + x[0], goal, [1.0, 0.0])


def test_logaddexp_at_extremes():
    other = np.array([0.0, 0.0, -np.inf])
    check.grad(lambda x: np.sum(np.logaddexp(x, other)), [900.0, -900.0, 2.0], [1.0, 0.0, 1.0])


def test_saturated_logistic():
    with np.errstate(over="ignore"), pytest.warns(npgrad.GradientWarning, match="np.exp"):
        got = npgrad.grad(lambda x: np.sum(1 / (1 + np.exp(-x))))(np.array([-900.0, 0.0]))
    assert np.isnan(got[0])
    check.equal(got[1], 0.25)


def test_a_computed_zero_is_not_an_unused_element():
    # f is the identity. Treating every 0*inf as 0 would report a slope of 0.
    with pytest.warns(npgrad.GradientWarning, match="np.cbrt"):
        got = npgrad.grad(lambda x: np.sum(np.cbrt(x) ** 3))(np.array([0.0, 8.0]))
    assert np.isnan(got[0])
    check.equal(got[1], 1.0)
