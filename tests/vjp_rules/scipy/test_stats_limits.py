"""The distributions with huge parameters, far in their tails, and at the ends of their ranges."""

import numpy as np
import pytest
from scipy import stats

import npgrad


# The first and second derivatives are from mpmath at 120 digits.
@pytest.mark.parametrize(
    ("f", "x", "first", "second"),
    [
        (lambda x: stats.t.logpdf(0.5, x), 1e8, 3.593749997e-17, -7.187499992e-25),
        (lambda x: stats.t.cdf(3.0, x), 1e12, 3.323886309e-26, -6.647772618e-38),
        (lambda x: stats.t.cdf(1.0, x), 0.05, 7.518696657e-1, -5.847798106e0),
        (lambda x: stats.f.logpdf(1.5, x, 3.0), 1e9, 1.249999998e-18, -2.499999993e-27),
        (lambda x: stats.f.logpdf(x, 1e9, 3.0), 1.5, -9.999999993e-1, 2.222222222e-1),
        (lambda x: stats.f.cdf(1.5, 3.0, x), 1e9, 7.024320187e-19, -1.404864035e-27),
        (lambda x: stats.gamma.logpdf(1e12, x), 1e12, 5.000000000e-13, -1.000000000e-12),
        (lambda x: stats.gamma.pdf(1e12 + 3e6, x), 1e12, 1.329560728e-14, 3.545489366e-20),
        (lambda x: stats.beta.logpdf(0.5, x, 1e12), 1e12, 2.500000000e-13, -5.000000000e-13),
        (lambda x: stats.vonmises.logpdf(0.0003, x), 1e8, -3.999999965e-8, -5.000000025e-17),
        (
            lambda x: stats.nbinom.logpmf(3, x, 1 - 2.0**-38),
            1e12,
            -6.379788071e-13,
            -3.000000000e-24,
        ),
        (lambda x: stats.poisson.pmf(1e12, x), 1e12 + 1e5, -3.969525079e-14, -3.929829435e-19),
        (lambda x: stats.poisson.pmf(1, x), 1e-12, 1.000000000e0, -2.000000000e0),
        (lambda x: stats.binom.pmf(1, 3, x), 1e-12, 3.000000000e0, -1.200000000e1),
        (lambda x: stats.logistic.logcdf(x), -50.0, 1.000000000e0, -1.928749848e-22),
        (lambda x: stats.gumbel_r.logcdf(x), -40.0, 2.353852668e17, -2.353852668e17),
        (lambda x: stats.weibull_min.logsf(x, 3.0), 1e6, -3.000000000e12, -6.000000000e6),
        (lambda x: stats.lognorm.logcdf(0.5, x), 0.001, 4.804540139e8, -1.441360042e12),
        (lambda x: stats.invgauss.logcdf(x, 1.0), 1e-7, 5.000000500e13, -1.000000050e21),
        (lambda x: stats.truncnorm.logsf(x, 0.0, np.inf), 1000.0, -1.000001000e3, -9.999990000e-1),
    ],
)
def test_against_high_precision(f, x, first, second):
    derivative = npgrad.grad(f)
    np.testing.assert_allclose(
        [derivative(x), npgrad.grad(derivative)(x)], [first, second], rtol=1e-6
    )
    compiled = npgrad.jit(derivative, strict=True)
    np.testing.assert_allclose([compiled(x), compiled(x)], first, rtol=1e-6)


K = np.arange(4)


@pytest.mark.parametrize(
    ("f", "x", "first", "second"),
    [
        (lambda mu: stats.poisson.pmf(K, mu), 0.0, [-1, 1, 0, 0], [1, -2, 1, 0]),
        (lambda mu: stats.poisson.sf(K, mu), 0.0, [1, 0, 0, 0], [-1, 1, 0, 0]),
        (lambda mu: stats.poisson.logcdf(K, mu), 0.0, [-1, 0, 0, 0], [0, -1, 0, 0]),
        (lambda p: stats.binom.pmf(K, 3, p), 0.0, [-3, 3, 0, 0], [6, -12, 6, 0]),
        (lambda p: stats.binom.pmf(K, 3, p), 1.0, [0, 0, -3, 3], [0, 6, -12, 6]),
        (lambda p: stats.binom.cdf(K, 3, p), 1.0, [0, 0, -3, 0], [0, 6, -6, 0]),
        (lambda p: stats.binom.pmf(K / 2, 1, p), 0.0, [-1, 0, 1, 0], [0, 0, 0, 0]),
        (lambda p: stats.bernoulli.pmf(K, p), 1.0, [-1, 1, 0, 0], [0, 0, 0, 0]),
        (lambda p: stats.geom.pmf(K, p), 1.0, [0, 1, -1, 0], [0, 0, -2, 2]),
        (lambda p: stats.nbinom.pmf(K, 2, p), 1.0, [2, -2, 0, 0], [2, -8, 6, 0]),
    ],
)
def test_a_probability_or_a_rate_at_its_end(f, x, first, second):
    np.testing.assert_allclose(npgrad.jacobian(f)(x), first, atol=1e-12)
    np.testing.assert_allclose(npgrad.jacobian(npgrad.jacobian(f))(x), second, atol=1e-12)


def test_a_count_far_in_the_tail():
    derivative = npgrad.grad(lambda mu: stats.poisson.logcdf(1, mu))(600.0)
    assert derivative == pytest.approx(-600 / 601)
