"""The optimisers compile by themselves once that pays, and nothing else changes."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

from npgrad import optim
from npgrad.compiler import policy

pytestmark = pytest.mark.filterwarnings("error")
X0 = [-1.2, 1.0, 0.5]
T = np.linspace(0, 2, 20)


def banana(x, steepness=100.0):
    return np.sum(steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def misfit(p, y):
    return p["a"] * np.exp(-p["k"] * T) - y


BALL = {"type": "ineq", "fun": lambda x: 1 - x @ x}
RUNS = {
    "gradient": lambda jit: optim.minimize(banana, X0, (50.0,), jit=jit).x,
    "products": lambda jit: optim.minimize(banana, X0, method="trust-ncg", jit=jit).x,
    "hessian": lambda jit: optim.minimize(banana, X0, method="trust-exact", jit=jit).x,
    "constraints": lambda jit: (
        optim.minimize(banana, X0, method="trust-constr", constraints=BALL, jit=jit).x
    ),
    "nested": lambda jit: optim.least_squares(misfit, {"a": 1, "k": 5}, args=[T], jit=jit).x["k"],
    "sparse": lambda jit: (
        optim.least_squares(lambda x: x**3 - 2, np.ones(9), jac_sparsity=np.eye(9), jit=jit).x
    ),
    "many columns": lambda jit: (
        optim.least_squares(lambda x: np.cumsum(x**3 - 2), np.ones(40), jit=jit).x
    ),
    "curve": lambda jit: optim.curve_fit(lambda t, a, k: a * np.exp(k * t), T, T, jit=jit)[1],
}


@pytest.fixture
def impatient(monkeypatch):
    """Compile on the third call."""
    monkeypatch.setattr(policy, "STARTUP_WORK", 0)
    monkeypatch.setattr(policy, "TRACE_CALLS", 2)


@pytest.mark.parametrize("jit", [None, True])  # True warns if anything runs uncompiled.
@pytest.mark.parametrize("run", RUNS)
def test_compiling_keeps_the_result(run, jit, impatient):
    assert_allclose(RUNS[run](jit), RUNS[run](False), rtol=1e-6)


def test_a_side_effect_happens_once_at_each_point_without_a_warning(impatient):
    history = []

    def logged(x):
        history.append(x.copy())
        return banana(x)

    assert optim.minimize(logged, X0).nfev == len(history)


def test_an_objective_that_prints_goes_on_printing(impatient, capsys):
    def talkative(x):
        print("called")
        return banana(x)

    assert optim.minimize(talkative, X0).nfev == capsys.readouterr().out.count("called")


def test_data_that_a_callback_changes_is_seen(impatient):
    def run(jit):
        def callback(x):
            steepness[0] = min(steepness[0] + 1, 8)

        steepness = np.ones(1)
        options = {"maxiter": 12}
        return optim.minimize(banana, X0, (steepness,), callback=callback, options=options, jit=jit)

    assert_allclose(run(None).x, run(False).x, rtol=1e-8)


@pytest.mark.parametrize("jit, count", [(None, 1), (False, 0)])
def test_a_fit_that_runs_many_operations_one_at_a_time_says_so_once(jit, count, monkeypatch):
    monkeypatch.setattr("npgrad.optim.auto_jit.MANY_OPERATIONS", 100)

    def cost(x):
        total, log = 0.0, []
        for i in range(100):
            total += (x[0] - i) ** 2
            log.append(f"{total}")
        return total

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optim.minimize(cost, [1.0], jit=jit)
    assert [w.filename for w in caught if "npgrad.explain" in str(w.message)] == [__file__] * count
