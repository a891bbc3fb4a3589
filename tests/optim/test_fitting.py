"""``optim.curve_fit`` and ``optim.least_squares`` against SciPy with Jacobians by hand."""

import inspect
import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse

import npgrad
from npgrad.optim import curve_fit, least_squares

pytestmark = pytest.mark.filterwarnings("error")


def decays(t, a, tau, b, rate, floor):
    return a * np.exp(-t / tau) + b * np.exp(-rate * t) + floor


def decays_jacobian(t, a, tau, b, rate, floor):
    fast, slow = np.exp(-t / tau), np.exp(-rate * t)
    return np.stack([fast, a * t / tau**2 * fast, slow, -b * t * slow, np.ones_like(t)], axis=1)


TRUE = np.array([1e4, 1e-8, 3e2, 1e4, 1e-1])
GUESS = TRUE * [1.3, 0.7, 0.8, 1.4, 2.0]
TIMES = np.geomspace(1e-9, 1e-3, 80)
NOISE = 1e-2 * decays(TIMES, *TRUE)
COUNTS = decays(TIMES, *TRUE) + NOISE * np.random.default_rng(0).normal(size=80)
SIGMAS = {
    "none": None,
    "vector": NOISE,
    "matrix": np.outer(NOISE, NOISE) * 0.3 ** abs(np.arange(80) - np.arange(80)[:, None]),
}
BOUNDS = {
    "free": (-np.inf, np.inf),
    "loose": (0, 10 * TRUE),
    "active": (0, TRUE * [10, 0.9, 10, 10, 10]),
}
FITS = [(method, bounds) for method in (None, "trf", "dogbox") for bounds in BOUNDS]


def assert_same_fit(result, expected):
    assert_allclose(result[0], expected[0], rtol=1e-6)
    spread = np.sqrt(np.outer(np.diag(expected[1]), np.diag(expected[1])))
    assert_allclose(result[1] / spread, expected[1] / spread, atol=1e-6)


@pytest.mark.parametrize("sigma", SIGMAS)
@pytest.mark.parametrize(("method", "bounds"), [("lm", "free"), *FITS])
def test_a_badly_scaled_fit(method, bounds, sigma):
    args = decays, TIMES, COUNTS, GUESS, SIGMAS[sigma], sigma == "vector"
    shared = {"method": method, "bounds": BOUNDS[bounds]}
    expected = optimize.curve_fit(*args, jac=decays_jacobian, **shared)
    assert_same_fit(curve_fit(*args, **shared), expected)


def test_the_plain_transform_serves_scipy():
    def residuals(p):
        return (decays(TIMES, *p) - COUNTS) / NOISE

    result = optimize.least_squares(residuals, GUESS, npgrad.jacobian(residuals), x_scale="jac")
    assert_allclose(result.jac, decays_jacobian(TIMES, *result.x) / NOISE[:, None], rtol=1e-12)


X = np.linspace(0, 2, 30)
Y = 3 * np.exp(-1.5 * X) + 0.01 * np.cos(40 * X)
GAPS = np.where(np.arange(30) % 7, Y, np.nan)


def decay(x, a, k):
    return a * np.exp(-k * x)


HABITS = {
    "no guess": ((decay, X, Y), {}),
    "lists and integers": ((decay, list(X), list(Y), (1, 1)), {}),
    "one sigma": ((decay, X, Y), {"sigma": 0.1, "absolute_sigma": True}),
    "gaps": ((decay, X, GAPS), {"nan_policy": "omit", "sigma": 0.1}),
    "constant": ((lambda x, c: c, X, Y), {}),
    "constant with gaps": ((lambda x, c: c, X, GAPS), {"nan_policy": "omit"}),
    "series": ((decay, pd.Series(X), pd.Series(Y)), {}),
    "frame": ((lambda d, a, k: decay(d["x"], a, k), pd.DataFrame({"x": X}), Y), {}),
    "two predictors": ((lambda x, a, k: decay(x[0], a, k) + x[1], (X, X / 100), Y), {}),
    "list of values": ((lambda x, a, k: [a * math.exp(-k * t) for t in x], X, Y), {}),
    "vectorize": ((np.vectorize(decay), X, Y, [1, 1]), {}),
    "starred": ((lambda x, *c: np.polyval(c, x), X, Y, np.ones(3)), {}),
    "minpack options": ((decay, X, Y), {"maxfev": 500, "col_deriv": True, "full_output": True}),
    "robust": ((decay, X, Y), {"method": "trf", "loss": "soft_l1", "f_scale": 0.01}),
    "bounds object": ((decay, X, Y), {"bounds": optimize.Bounds([0, 0], [2.5, 5])}),
    "differences": ((decay, X, Y), {"method": "dogbox", "jac": "3-point"}),
}


@pytest.mark.parametrize("habit", HABITS)
def test_calls_that_scipy_takes(habit):
    args, kwargs = HABITS[habit]
    result, expected = curve_fit(*args, **kwargs), optimize.curve_fit(*args, **kwargs)
    assert len(result) == len(expected)
    assert_allclose(result[0], expected[0], rtol=1e-5)
    assert_allclose(result[1], expected[1], rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "p0", "low"),
    [
        (decay, {"k": 1, "a": 1}, {"k": 0}),
        (lambda x, p: decay(x, p["a"], p["k"]), {"k": 1, "a": 1}, [0, 0]),
        (lambda x, k, a: decay(x, a[0], k), (1, np.ones(1)), 0),
    ],
)
@pytest.mark.parametrize("jac", [None, "3-point"])
def test_nested_guesses(model, p0, low, jac):
    popt, pcov = curve_fit(model, X, Y, p0, bounds=(low, np.inf), jac=jac)
    expected = optimize.curve_fit(decay, X, Y)
    assert type(popt) is type(p0)
    numbers = np.hstack(list(popt.values()) if isinstance(popt, dict) else popt)
    assert_allclose(numbers[::-1], expected[0], rtol=1e-5)
    assert_allclose(pcov[::-1, ::-1], expected[1], rtol=1e-4)


def test_a_parameter_may_be_called_f():
    popt, _ = curve_fit(lambda x, a, f: decay(x, a, f), X, Y, {"a": 1, "f": 1})
    result = least_squares(lambda p, f: f(X, *p) - Y, [1, 1], kwargs={"f": decay})
    assert_allclose([popt["a"], popt["f"]], result.x, rtol=1e-5)


@pytest.mark.parametrize("method", ["trf", "dogbox", "lm"])
def test_least_squares_calls_the_function_once_at_each_point(method):
    points = []

    def residuals(p, x, *, y):
        points.append(tuple(p))
        return decay(x, *p) - y

    def jac(p, x, *, y):
        return np.stack([decay(x, 1, p[1]), -x * decay(x, *p)], axis=1)

    shared = {"args": (X,), "kwargs": {"y": Y}}
    expected = optimize.least_squares(residuals, [1, 9], jac, method=method, **shared)
    points.clear()
    result = least_squares(residuals, [1, 9], None, (-np.inf, np.inf), method, **shared)
    assert result.keys() == expected.keys() and result.nfev == expected.nfev + 5  # The check.
    assert_allclose(result.x, expected.x, rtol=1e-10)
    assert_allclose(result.jac, expected.jac, rtol=1e-10)
    assert len(points) <= result.nfev + 1


@pytest.mark.parametrize("f", [least_squares, curve_fit])
def test_the_signature_is_scipys(f):
    ours = inspect.signature(f).parameters
    theirs = inspect.signature(getattr(optimize, f.__name__)).parameters
    positional = [name for name, p in theirs.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert list(ours)[: len(positional)] == positional
    for name, p in theirs.items():
        assert ours[name].kind is p.kind
        assert ours[name].default == (None if name in ("jac", "x_scale") else p.default)


@pytest.mark.parametrize("method", ["trf", "lm"])
def test_the_default_scale_is_that_of_the_installed_scipy(method):
    def residuals(p):
        return decays(TIMES, *p) - COUNTS

    given = residuals, GUESS, lambda p: decays_jacobian(TIMES, *p), (-np.inf, np.inf), method
    assert np.array_equal(least_squares(*given).x, optimize.least_squares(*given).x)


def test_a_callback_is_passed_on_if_scipy_has_one():
    seen = []

    def fit():
        return least_squares(lambda p: decay(X, *p) - Y, [1, 1], callback=seen.append, workers=map)

    if "callback" in inspect.signature(optimize.least_squares).parameters:
        assert_allclose(fit().x, seen[-1])
    else:
        with pytest.raises(TypeError, match="callback"):
            fit()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_fit_inside_an_objective_is_as_scipys(compiled):
    def gradient(least_squares, curve_fit):
        def rates(y):
            first = least_squares(lambda p: decay(X, *p) - y, [1.0, 1.0]).x[1]
            return first + curve_fit(decay, X, y, [1.0, 1.0], maxfev=500)[0][1]

        f = npgrad.jit(npgrad.grad(rates), strict=True) if compiled else npgrad.grad(rates)
        return [f(Y + shift) for shift in (0, 0.01, 0.02)]

    expected = gradient(optimize.least_squares, optimize.curve_fit)
    assert_allclose(gradient(least_squares, curve_fit), expected, rtol=1e-10)


def test_a_tall_jacobian_costs_a_pass_for_each_parameter_and_a_rejected_step_none():
    passes = []
    identity = npgrad.primitive(lambda x: x.copy())
    counted = npgrad.primitive(lambda g: (passes.append(1), g.copy())[1])
    identity.defvjp(lambda g, out, x: counted(g))
    counted.defvjp(lambda g, out, x: counted(g))
    t = np.geomspace(1e-9, 1e-3, 10_000)
    y = decays(t, *TRUE)
    result = least_squares(lambda p: identity(decays(t, *p) - y), 3 * GUESS, max_nfev=8, jit=False)
    assert result.njev < result.nfev and len(passes) == 6 * result.njev


@pytest.mark.parametrize("jit", [False, True])
def test_a_difference_stands_in_for_an_entry_that_is_not_finite(jit):
    def hill(dose, k, n):
        return 1 / (1 + (dose / k) ** n)

    with pytest.warns(npgrad.GradientWarning):
        popt, _ = curve_fit(hill, X, hill(X, 0.5, 0.8), jit=jit)
    assert_allclose(popt, [0.5, 0.8])


def test_nested_least_squares():
    result = least_squares(
        lambda p: decay(X, p["a"], p["k"][0]) - Y,
        {"a": 1.0, "k": np.ones(1)},
        bounds=(0, {"a": 2.5}),
        x_scale={"k": 2.0},
    )
    assert_allclose(result.x["a"], 2.5)
    assert result.active_mask["a"] == 1 and result.grad["k"].shape == (1,)
    assert result.jac.shape == (30, 2)


def broyden(x):
    f = (3 - x) * x + 1
    f[1:] -= x[:-1]
    f[:-1] -= 2 * x[1:]
    return f


def band(n, offsets):
    return sparse.diags_array([1.0] * len(offsets), offsets=offsets, shape=(n, n))


def test_a_sparse_jacobian():
    n = 20_000
    result = least_squares(broyden, -np.ones(n), jac_sparsity=band(n, [-1, 0, 1]))
    expected = sparse.diags_array(3 - 2 * result.x) - band(n, [-1]) - 2 * band(n, [1])
    assert result.cost < 1e-15 and abs(result.jac - expected).max() < 1e-14


def test_a_wrong_sparsity_pattern_is_loud():
    with pytest.raises(npgrad.GradientWarning, match="row 1 of the Jacobian"):
        least_squares(broyden, -np.ones(9), jac_sparsity=band(9, [0, 1]).toarray())
    for shape in (8, 9), (9, 8):
        with pytest.raises(ValueError, match="sparsity pattern has shape"):
            least_squares(broyden, -np.ones(9), jac_sparsity=np.ones(shape))
