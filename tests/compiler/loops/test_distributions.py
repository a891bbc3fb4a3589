"""The distributions of scipy.stats that a compiled loop computes itself."""

import numpy as np
import pytest
from scipy import stats

import npgrad
from tests.compiler.loops import kit
from tests.compiler.loops.kit import X

LOOP = """
total = 0.0
for i in range(100):
    k, d = i % 9, 0.01 + i / 101
    total += np.sum(stats.{})
return total
"""
CALLS = [
    "norm.{}pdf(d, x[0], x[1])",
    "norm.{}pdf(x * d, scale=2)",
    "lognorm.{}pdf(d, x[0], scale=x[1])",
    "expon.{}pdf(d, -x[2], x[0])",
    "gamma.{}pdf(d, x[0] + k, scale=x[1])",
    "beta.{}pdf(d, x[0], x[1])",
    "t.{}pdf(d, 3 * x[1], x[0], x[2])",
    "poisson.{}pmf(k, x[0] + d)",
    "binom.{}pmf(k, 8, x[2] * d)",
    "nbinom.{}pmf(k, 3 * x[0], x[2])",
    "weibull_min.{}pdf(d, x[1], scale=x[0])",
    "weibull_min.{}sf(d, x[1], scale=x[0])",
    "norm.{}cdf(d, x)",
    "norm(x[0], scale=x[1]).{}sf(d)",
]


def hessian_and_value(f):
    return lambda x: (npgrad.value_and_grad(f)(x), npgrad.hessian(f)(x))


@pytest.mark.parametrize(
    "call",
    [call.format(log) for call in CALLS for log in ("", "log")],
)
@pytest.mark.sampled(3)
def test_it_needs_no_call_of_scipy(call):
    f = kit.function(LOOP.format(call), stats=stats)
    loops = kit.agrees(hessian_and_value(f), X)
    assert not any(record.callbacks for record in loops.values())


@pytest.mark.parametrize(
    "call",
    [
        "expon.pdf(0.9 - d, scale=x[0])",
        "poisson.pmf(k + 0.5 * (i == 50), x[0])",
        "binom.pmf(k + (i == 80), 8, x[0])",
        "t.pdf(d, 1e9 if i == 50 else 3, x[0])",
    ],
)
def test_scipy_takes_the_points_where_the_formula_fails(call):
    kit.agrees(npgrad.value_and_grad(kit.function(LOOP.format(call), stats=stats)), X)


def test_a_count_still_has_no_derivative():
    f = kit.function(LOOP.format("poisson.pmf(k + 0 * x[0] if i > 50 else k, x[1])"), stats=stats)
    with pytest.raises(npgrad.NonDifferentiableError):
        npgrad.grad(f)(np.ones(2))


def test_a_frozen_distribution_may_be_new_at_each_call():
    body = "stats = [scipy.norm(x[0], x[1]), scipy.gamma(2, scale=x[2])]" + LOOP.format("pdf(d)")
    f = kit.function(body.replace("stats.pdf", "stats[i % 2].pdf"), scipy=stats)
    for scale in np.linspace(1, 1.2, 12):
        kit.agrees(npgrad.value_and_grad(f), scale * X)


def test_scipy_is_called_from_the_loop_if_the_formula_often_fails():
    f = kit.function(LOOP.format("expon.pdf(d * (-1) ** i, scale=x[0])"), stats=stats)
    assert any(record.callbacks for record in kit.agrees(npgrad.grad(f), X).values())
