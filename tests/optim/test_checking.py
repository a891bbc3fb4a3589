"""The optimisers switch to finite differences only where the code's derivative is wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse
from scipy.integrate import solve_ivp

import npgrad
from npgrad import GradientWarning
from npgrad.optim import curve_fit, least_squares, minimize

pytestmark = pytest.mark.filterwarnings("ignore::scipy.optimize.OptimizeWarning")
METHODS = "BFGS CG L-BFGS-B TNC SLSQP Newton-CG trust-ncg dogleg trust-exact trust-constr".split()


def root(a, tolerance=1e-14):
    """Solve x**3 + x = a by bisection. The root is 2 for a = 10."""
    low, high = 0.0, 10.0
    while high - low > tolerance:
        middle = (low + high) / 2
        low, high = (low, middle) if middle**3 + middle > a else (middle, high)
    return low


def warns(where="disagrees with finite differences"):
    return pytest.warns(GradientWarning, match=where)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", METHODS)
def test_bisection(method):
    calls = []

    def cost(p):
        calls.append(1)
        return (root(p[0]) - 2) ** 2

    with warns("the objective disagrees .* bisection"):
        result = minimize(cost, [3.0], method=method)
    assert_allclose(result.x, 10, rtol=1e-2)
    assert len(calls) - 3 <= result.nfev <= len(calls)  # Hessians take calls too.


class Warm:
    """Newton's method from the last solution, which takes no step if that is good enough."""

    def __init__(self):
        self.x = root(3.0)

    def __call__(self, a):
        x = self.x
        while abs(x**3 + x - a) > 1e-7:
            x = x - (x**3 + x - a) / (3 * x * x + 1)
        self.x = npgrad.stop_gradient(x)
        return x


class Cached:
    def __init__(self, same, last=3.0):
        self.same, self.last, self.value = same, last, last / 5

    def __call__(self, a):
        if self.same(a, self.last):
            return self.value
        self.last, self.value = npgrad.stop_gradient(a), npgrad.stop_gradient(a / 5)
        return a / 5


HABITS = {
    "coarse bisection": lambda: lambda a: root(a, 1e-6),
    "rounding": lambda: lambda a: np.round(a / 5, 6),
    "text": lambda: lambda a: float(f"{npgrad.stop_gradient(a) / 5:.12g}"),
    "warm start": Warm,
    "cache": lambda: Cached(np.array_equal),
    "cache with a tolerance": lambda: Cached(np.allclose),
    "part of a derivative": lambda: lambda a: np.round(a / 4, 12) - a / 20,
}


@pytest.mark.filterwarnings("ignore:.*exactly equal")  # A cache that is hit is a tie too.
@pytest.mark.parametrize("habit", HABITS)
def test_a_gradient_that_is_wrong_in_one_parameter(habit):
    model = HABITS[habit]()

    def cost(p):
        return (model(p[0]) - 2) ** 2 + 100 * np.sum((p[1:] - 1) ** 2)

    with warns():
        result = minimize(cost, [3.0, 1, 1, 1])
    assert_allclose(result.x, [10, 1, 1, 1], rtol=1e-2)


# A special point, the limit there, and a formula that cancels beside it.
SHORTCUTS = {
    "Box-Cox": (0.0, np.log(3), lambda a: (3**a - 1) / a),
    "extreme value": (0.0, np.exp(-0.7), lambda a: (1 + 0.7 * a) ** (-1 / a)),
    "equal rates": (0.02, np.exp(-0.02), lambda a: (np.exp(-a) - np.exp(-0.02)) / (0.02 - a)),
    "log mean": (300.0, 300.0, lambda a: (a - 300) / np.log(a / 300)),
}


@pytest.mark.filterwarnings("ignore:.*exactly equal")
@pytest.mark.parametrize("tilt", [0, 1e-9])
@pytest.mark.parametrize("tolerance", [0, 1e-14, 1e-8])
@pytest.mark.parametrize("shortcut", SHORTCUTS)
def test_a_start_at_a_special_case(shortcut, tolerance, tilt):
    start, limit, formula = SHORTCUTS[shortcut]

    def residuals(p):
        is_special = abs(p[0] - start) < tolerance if tolerance else p[0] == start
        misfit = (limit if is_special else formula(p[0])) - formula(start + 0.5)
        return np.array([misfit + tilt * (p[0] - start)])

    with warns():
        result = minimize(lambda p: residuals(p)[0] ** 2, [start])
    assert_allclose(result.x - start, 0.5, rtol=1e-2)
    result = minimize(lambda p: residuals(p)[0] ** 2, [start], bounds=[(start, None)])
    assert_allclose(result.x - start, 0.5, rtol=1e-2)


def test_the_probes_leave_no_cache_at_the_result():
    model = Cached(np.array_equal, last=0.0)
    result = minimize(lambda p: (model(p[0]) - 1) ** 2, [3.0])
    assert model.last != result.x[0] and np.isclose(model.last, result.x[0], rtol=1e-12)


def test_a_few_of_many_parameters_get_differences():
    def cost(p):
        return (root(p[777]) - 2) ** 2 + 1e-6 * np.sum((p - 3) ** 2)

    with warns("only some"):
        result = minimize(cost, np.ones(50_000), method="L-BFGS-B")
    assert_allclose(result.x[776:779], [3, 10, 3], rtol=1e-2)
    assert result.nfev < 300


def test_a_sound_gradient_costs_five_calls_and_no_random_numbers():
    def cost(x):
        return np.sum((x - 3) ** 2)

    x0, before = np.ones(200_000), np.random.get_state()[1].copy()
    expected = optimize.minimize(cost, x0, jac=lambda x: 2 * (x - 3), method="L-BFGS-B")
    assert minimize(cost, x0, method="L-BFGS-B").nfev == expected.nfev + 5
    assert np.array_equal(np.random.get_state()[1], before)


@pytest.mark.parametrize("start", [1.0, 1 + 1e-7, 8.0])
def test_the_probes_stay_inside_the_bounds(start):
    seen = []

    def cost(p):
        seen.append(np.array(npgrad.stop_gradient(p)))
        return (root(p[0]) - 2) ** 2 + p[1] + p[2]

    with warns():
        result = minimize(cost, [start, 0.5, 2], bounds=[(1, 9), (0, None), (2, 2)])
    assert_allclose(result.x, [9, 0, 2], atol=1e-6)
    assert np.all(np.min(seen, axis=0) >= [1, 0, 2]) and np.all(np.max(seen, axis=0) <= [9, 9, 2])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["SLSQP", "trust-constr"])
def test_a_constraint(method):
    limit = {"type": "ineq", "fun": lambda p: 2 - root(p[0], 1e-11)}
    shared = {"bounds": [(0, 50)], "options": {"maxiter": 25}, "jit": False}
    with warns("a constraint disagrees"):
        result = minimize(lambda p: -p[0], [3], method=method, constraints=limit, **shared)
    assert_allclose(result.x, 10, rtol=1e-3)


def rotated(w):
    angle, point = np.linalg.norm(w), np.array([1.0, 2, 3])
    axis = np.nan_to_num(w / angle)
    along = (point @ axis) * (1 - np.cos(angle)) * axis
    return np.cos(angle) * point + np.sin(angle) * np.cross(axis, point) + along


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["trf", "dogbox", "lm"])
def test_fits(method):
    with warns("the residuals disagrees"):
        result = least_squares(lambda w: rotated(w) - [2, 1, 3], np.zeros(3), method=method)
    assert result.cost < 1e-12

    def model(t, a, b):
        return b * np.array([root(a * each) for each in t])

    t = np.array([1.0, 2, 4])
    with warns("the model disagrees"):
        popt, pcov = curve_fit(model, t, model(t, 3, 2), {"a": 1, "b": 1}, method=method)
    assert_allclose([popt["a"], popt["b"]], [3, 2], rtol=1e-5)


def test_a_sparse_fit():
    with warns():
        result = least_squares(
            lambda x: np.round(x, 12) ** 3 - 8, np.ones(3000), jac_sparsity=sparse.eye_array(3000)
        )
    assert_allclose(result.x, 2)


RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(30, 4)), RNG.normal(size=30)
SCALES = np.array([1e-12, 1e-3, 1, 1e9])
KNOTS = np.linspace(-1, 3, 400_000)
HEIGHTS = (KNOTS - 0.5) ** 2 + 1e-5 * np.sin(np.arange(KNOTS.size) ** 2)


def fixed_point(x):
    u = 0.0
    while abs((new := np.cos(u) / 2 + x[0]) - u) > 1e-4:
        u = new
    return (u - 1) ** 2 + np.sum((x[1:] - u) ** 2)


def ragged(x):
    return np.sum(np.interp(x, KNOTS, HEIGHTS))


def single(x):
    return np.sum((A.astype("f") @ x.astype("f") - B.astype("f")) ** 2)


INNOCENT = {
    "absolute values": lambda x: np.abs(A @ x - B).sum(),
    "largest": lambda x: np.abs(A @ x - B).max(),
    "lasso": lambda x: np.sum((A @ x - B) ** 2) + 5 * np.abs(x).sum(),
    "relu": lambda x: np.sum((np.maximum(A @ x, 0) - B) ** 2),
    "ragged table": ragged,
    "float32": single,
    "float32 in part": lambda x: single(x) + x @ x,
    "noise": lambda x: np.sum((A @ x - B + 0.01 * RNG.normal(size=30)) ** 2),
    "batches": lambda x: np.sum(((A @ x - B) ** 2)[RNG.integers(0, 30, 10)]),
    "tolerance": fixed_point,
    "scales": lambda x: np.sum(np.hypot(1, A @ (x / SCALES) - B)),
}


@pytest.mark.parametrize("bounds", [None, [(0, None)] * 4])
@pytest.mark.parametrize("start", [0.0, 1.0])
@pytest.mark.parametrize("habit", INNOCENT)
def test_what_must_not_warn(habit, start, bounds):
    x0 = SCALES * (1 + start) if habit == "scales" else np.full(4, start)
    minimize(INNOCENT[habit], x0, bounds=bounds, jit=False, options={"maxiter": 30})


def test_a_loose_solver_does_not_warn():
    def path(p):
        def rates(t, y):
            return [y[1], -p[0] * np.sin(y[0]) - p[1] * y[1]]

        return solve_ivp(rates, (0, 6), [1.0, 0], t_eval=np.arange(7.0)).y[0]

    seen = path([2.0, 0.2])
    result = minimize(lambda p: np.sum((path(p) - seen) ** 2), [2.1, 0.25], method="L-BFGS-B")
    assert_allclose(result.x, [2, 0.2], rtol=1e-2)


def test_a_run_that_the_callback_has_ended_is_left_alone():
    def stop(x):
        raise StopIteration

    result = minimize(lambda p: (root(p[0]) - 2) ** 2 + p[1] ** 4, [3.0, 2], callback=stop)
    assert result.x[0] == 3
