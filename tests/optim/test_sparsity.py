"""Large problems get sparse matrices without being asked."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse

from npgrad import GradientWarning, optim
from npgrad.optim import sparsity


def broyden(x):
    padded = np.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


@pytest.mark.parametrize("jit", [None, True, False])
def test_least_squares_finds_the_pattern(jit):
    calls = []
    counted = broyden if jit else lambda x: calls.append(1) or broyden(x)
    result = optim.least_squares(counted, -np.ones(30_000), jit=jit)
    assert result.cost < 1e-15 and result.jac.nnz == 3 * 30_000 - 2
    assert jit or result.nfev == len(calls)


def test_a_jacobian_that_fits_is_reported_dense():
    result = optim.least_squares(broyden, -np.ones(2100))
    assert result.cost < 1e-15 and type(result.jac) is np.ndarray


def test_a_dense_problem_stays_dense(monkeypatch):
    monkeypatch.setattr(sparsity, "MIN_COLUMNS", 10)
    monkeypatch.setattr(sparsity, "MAX_DENSE_RESULT", 0)
    monkeypatch.setattr(sparsity, "LARGE_FOR_LEAST_SQUARES", 100)
    x0 = -np.ones(50)
    assert sparse.issparse(optim.least_squares(broyden, x0).jac)
    assert not sparse.issparse(optim.least_squares(lambda x: broyden(x) + x.mean(), x0).jac)
    assert not sparse.issparse(optim.least_squares(broyden, x0, method="lm").jac)
    assert not sparse.issparse(optim.least_squares(broyden, x0, tr_solver="exact").jac)
    monkeypatch.setattr(sparsity, "MAX_DENSE_WORK", 100)
    with pytest.warns(RuntimeWarning, match=r"is dense, because of np\.(sum|mean)"):
        optim.least_squares(lambda x: broyden(x) + x.mean(), x0)


@pytest.mark.parametrize("n", [600, 6000])
def test_trust_constr_with_constraints_of_every_kind(n):
    target = np.linspace(1, 2, n)
    pairs = optimize.NonlinearConstraint(lambda x: x[::2] ** 2 + x[1::2] ** 2, 1, 1)
    as_dict = {"type": "eq", "fun": lambda x: x[::2] ** 2 + x[1::2] ** 2 - 1}
    others = [
        {"type": "ineq", "fun": lambda x: n - np.sum(x**2)},
        optimize.LinearConstraint(np.ones((1, n)), -np.inf, n),
    ]
    for constraints in [pairs], [as_dict, *others] * (n < 1000) or [as_dict]:
        result = optim.minimize(
            lambda x: np.sum((x - target) ** 2),
            np.full(n, 0.5),
            method="trust-constr",
            constraints=constraints,
        )
        expected = target.reshape(-1, 2) / np.hypot(target[::2], target[1::2])[:, None]
        assert_allclose(result.x, expected.ravel(), atol=1e-5)
        assert sparse.issparse(result.jac[0]) == (n > 1000)


def test_an_ill_conditioned_problem_stays_dense_or_warns(monkeypatch):
    monkeypatch.setattr(sparsity, "MAX_DENSE_RESULT", 0)
    monkeypatch.setattr(sparsity, "LARGE_FOR_LEAST_SQUARES", 100)

    def bratu(u):
        return np.diff(np.pad(u, 1), 2) * 601**2 + np.exp(u)

    result = optim.least_squares(bratu, np.zeros(600))
    assert result.cost < 1e-15 and not sparse.issparse(result.jac)
    monkeypatch.setattr(sparsity, "MAX_DENSE_WORK", 0)
    with pytest.warns(RuntimeWarning, match="ill-conditioned"):
        assert sparse.issparse(optim.least_squares(bratu, np.zeros(600), max_nfev=1).jac)


@pytest.mark.parametrize(
    ("residuals", "message"),
    [
        (lambda u: broyden(u) + u.mean(), "is dense"),
        (lambda u: np.diff(np.pad(u, 1), 2) * 601**2 + np.exp(u), "too large to be dense"),
    ],
)
def test_a_warning_names_the_users_file_and_not_scipys(residuals, message, monkeypatch):
    monkeypatch.setattr(sparsity, "LARGE_FOR_LEAST_SQUARES", 100)
    monkeypatch.setattr(sparsity, "MAX_DENSE_WORK", 0)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        optim.least_squares(residuals, np.zeros(600), max_nfev=1)
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize("x_scale", [1.0, "jac", np.full(2100, 2.0)])
def test_the_search_does_not_call_the_function_on_a_bound(x_scale):
    def f(x):
        assert np.all(x > 0)
        return x - 1e-9

    assert optim.least_squares(f, np.zeros(2100), bounds=(0, 1), x_scale=x_scale).cost < 1e-15


def test_a_small_entry_outside_a_given_pattern_warns():
    def f(x):
        return np.array([1e5 * (x[0] - 1) + x[1], x[1] - 2 + 3 * x[0], x[2] - 3])

    with pytest.warns(GradientWarning, match="pattern leaves out"):
        optim.least_squares(f, np.zeros(3), jac_sparsity=[[1, 1, 0], [0, 1, 0], [0, 0, 1]])
