"""``optim.minimize`` against SciPy with derivatives worked out by hand."""

import math
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.optimize import (
    Bounds,
    LinearConstraint,
    NonlinearConstraint,
    rosen,
    rosen_der,
    rosen_hess,
    rosen_hess_prod,
)

import npgrad
from npgrad.optim import minimize

X0 = [1.3, 0.7, 0.8, 1.2]
FIRST, PRODUCTS = {"jac": rosen_der}, {"jac": rosen_der, "hessp": rosen_hess_prod}
BY_HAND = {
    **dict.fromkeys(["Nelder-Mead", "Powell", "COBYLA", "COBYQA"], {}),
    **dict.fromkeys([None, "CG", "BFGS", "L-BFGS-B", "TNC", "SLSQP"], FIRST),
    **dict.fromkeys(["Newton-CG", "trust-ncg", "trust-krylov", "trust-constr"], PRODUCTS),
    **dict.fromkeys(["dogleg", "trust-exact"], {"jac": rosen_der, "hess": rosen_hess}),
}
pytestmark = pytest.mark.filterwarnings("error")


def banana(x, steepness=100.0):
    return np.sum(steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def few_steps(method):
    return {"maxfun": 12} if method == "TNC" else {"maxiter": 12}


def test_the_package_loads_without_scipy():
    code = "import sys, npgrad; npgrad.optim.minimize; assert 'scipy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("method", BY_HAND)
def test_each_method_takes_the_steps_that_it_takes_with_derivatives_by_hand(method):
    options = few_steps(method)
    expected = optimize.minimize(rosen, X0, method=method, options=options, **BY_HAND[method])
    result = minimize(banana, X0, 100.0, method, options=options)
    assert result.keys() == expected.keys()
    assert_allclose(result.x, expected.x, rtol=1e-6)
    assert 0 <= result.nfev - expected.nfev <= 7  # The check by finite differences.
    assert type(result.fun) is type(expected.fun)


@pytest.mark.parametrize("method", ["BFGS", "Newton-CG", "trust-exact", "trust-constr"])
def test_the_plain_transforms_serve_scipy(method):
    exact = {"jac": npgrad.grad, "hess": npgrad.hessian, "hessp": npgrad.hvp}
    derivatives = {name: exact[name](banana) for name in BY_HAND[method]}
    shared = {"method": method, "options": few_steps(method)}
    expected = optimize.minimize(rosen, X0, **shared, **BY_HAND[method])
    result = optimize.minimize(banana, X0, (100.0,), **shared, **derivatives)
    assert_allclose(result.x, expected.x, rtol=1e-6)
    together = npgrad.value_and_grad(banana)
    result = optimize.minimize(together, X0, (100.0,), **shared, **derivatives | {"jac": True})
    assert_allclose(result.x, expected.x, rtol=1e-6)


def test_one_call_gives_value_and_gradient_and_one_more_all_products_at_a_point():
    points = []

    def logged(x):
        points.append(tuple(x))
        return banana(x)

    result = minimize(logged, X0)
    assert len(points) == len(set(points)) == result.nfev
    points.clear()
    result = minimize(logged, X0, method="trust-ncg")
    assert max(map(points.count, points)) == 2 and result.nhev > result.nit


@pytest.mark.parametrize(
    "objective",
    [
        lambda x: (x - 2) ** 2,
        lambda x: [(x[0] - 2) ** 2],
        lambda x: float((x[0] - 2) ** 2),
        lambda x: np.atleast_2d((x - 2) ** 2),
        lambda x: np.sum(np.subtract(x, 2, out=x) ** 2),
    ],
)
@pytest.mark.parametrize("x0", [0, [0], np.zeros(1, np.float32)])
@pytest.mark.parametrize("method", ["BFGS", "trust-ncg"])
def test_the_forms_of_value_and_start_that_scipy_takes(objective, x0, method):
    assert_allclose(minimize(objective, x0, method=method).x, [2], rtol=1e-5)


def test_an_objective_has_to_be_one_real_number():
    with pytest.raises(ValueError, match="must return a scalar"):
        minimize(lambda x: x**2, X0)
    with pytest.raises(npgrad.NonDifferentiableError, match="real number"):
        minimize(lambda x: 1j * x[0], X0)


@pytest.mark.parametrize("method", ["BFGS", "CG", "SLSQP", "trust-ncg"])
def test_a_step_out_of_the_domain_is_taken_back_quietly(method):
    values = []

    def barrier(x):
        values.append(np.sum(10 * x - np.log(x)) if x[0] > 0 else np.inf)
        return values[-1]

    assert_allclose(minimize(barrier, [0.9], method=method).x, 0.1, rtol=1e-3)
    assert np.inf in values


@pytest.mark.parametrize("sqrt", [np.sqrt, math.sqrt])
def test_an_infinite_derivative_warns_but_does_not_end_the_search(sqrt):
    with pytest.warns(npgrad.GradientWarning):
        result = minimize(lambda x: -x[0] - sqrt(1 - x[0]), [1.0], bounds=[(0, 1)])
    assert_allclose(result.x, 0.75, rtol=1e-4)


def opaque(f):
    """Wrap ``f`` in a call that cannot be differentiated."""
    return lambda x: (memoryview(x), f(x))[1]


@pytest.mark.parametrize(
    ("method", "jac"),
    [
        *[(method, opaque(rosen_der)) for method in ("BFGS", "Newton-CG", "trust-constr")],
        *[(method, "3-point") for method in ("BFGS", "trust-constr")],
    ],
)
def test_a_black_box_with_its_own_jac_runs_as_in_scipy(method, jac):
    shared = {"method": method, "jac": jac, "options": few_steps(method)}
    expected = optimize.minimize(rosen, X0, **shared)
    assert np.array_equal(minimize(opaque(rosen), X0, **shared).x, expected.x)
    with pytest.raises(TypeError):
        minimize(opaque(rosen), X0, method=method)


@pytest.mark.parametrize("method", ["Newton-CG", "trust-ncg", "trust-exact"])
def test_the_hessian_comes_from_the_users_gradient(method):
    def gradient(x):
        return [np.exp(x[0]) - 2 + x[0] - x[1], np.exp(x[1]) - 2 + x[1] - x[0]]

    value = opaque(lambda x: np.sum(np.exp(x) - 2 * x) + (x[0] - x[1]) ** 2 / 2)
    result = minimize(value, [0, 1], method=method, jac=gradient)
    assert_allclose(result.x, np.log(2), rtol=1e-3)
    assert result.nhev > 0


def test_a_custom_method_gets_the_gradient():
    def one_step(fun, x0, args, jac, **_):
        return optimize.OptimizeResult(x=x0 - jac(x0, *args), fun=fun(x0, *args))

    assert_allclose(minimize(banana, X0, 100.0, one_step).x, X0 - rosen_der(np.array(X0)))


def disc(x, radius=1.0):
    return radius**2 - x @ x


ON_DISC = {
    "dict": {"type": "ineq", "fun": disc, "args": (1.0,)},
    "equality": [{"type": "EQ", "fun": lambda x: [disc(x)]}],
    "own jac": {"type": "ineq", "fun": opaque(disc), "jac": lambda x: -2 * x},
    "object": NonlinearConstraint(disc, 0, np.inf),
    "mixed": (LinearConstraint([[1, 1]], -5, 5), NonlinearConstraint(lambda x: x @ x, 0, 1)),
}


@pytest.mark.parametrize("method", [None, "trust-constr", "COBYQA"])
@pytest.mark.parametrize("spelling", ON_DISC)
def test_constraints(spelling, method):
    shared = {"constraints": ON_DISC[spelling], "bounds": Bounds(-2, 2), "method": method}
    result = minimize(lambda x: -3 * x[0] - 4 * x[1], [0.1, 0.2], **shared)
    assert_allclose(result.x, [0.6, 0.8], atol=1e-3)


@pytest.mark.parametrize("sparsity", [None, [[1, 1, 0, 0], [0, 0, 1, 1]]])
def test_trust_constr_gets_exact_jacobians_and_hessians_of_constraints(sparsity):
    def products(x):
        return [x[0] * x[1], x[2] * x[3]]

    def jac(x):
        return [[x[1], x[0], 0, 0], [0, 0, x[3], x[2]]]

    def hess(x, v):
        return np.kron(np.diag(v), [[0, 1], [1, 0]])

    shared = {"method": "trust-constr", "options": {"maxiter": 5}}
    by_hand = NonlinearConstraint(products, 2, 2, jac, hess)
    expected = optimize.minimize(rosen, X0, constraints=by_hand, **shared, **PRODUCTS)
    constraint = NonlinearConstraint(products, 2, 2, finite_diff_jac_sparsity=sparsity)
    assert_allclose(minimize(banana, X0, constraints=constraint, **shared).x, expected.x, 1e-10)
    assert constraint.jac == "2-point"


def test_a_minimum_inside_an_objective_is_as_scipys():
    def outer(solver):
        def f(a):
            return solver(lambda x: (x[0] - a) ** 2 + x[0] ** 2, [0.0]).x[0]

        try:
            return npgrad.grad(f)(1.0)
        except (npgrad.GradientLostError, npgrad.NonDifferentiableError) as error:
            return type(error)

    assert outer(minimize) == outer(optimize.minimize)


@dataclass
class Line:
    slope: np.ndarray
    offset: float
    label: str = "line"


START = {"line": Line(np.zeros((2, 2)), 0), "z": 1j}


def nested(p):
    assert p["line"].label == "line"
    misfit = np.sum((p["line"].slope - np.eye(2)) ** 2) + (p["line"].offset - 3) ** 2
    return misfit + np.real((p["z"] - 2 + 1j) * np.conj(p["z"] - 2 + 1j))


@pytest.mark.parametrize("method", ["Powell", "L-BFGS-B", "trust-exact", "trust-krylov"])
@pytest.mark.parametrize("own", [False, True])
def test_nested_parameters(method, own):
    seen = []
    jac = npgrad.grad(nested) if own and method != "Powell" else None
    result = minimize(nested, START, method=method, jac=jac, callback=seen.append)
    assert_allclose(result.x["line"].slope, np.eye(2), atol=1e-5)
    assert_allclose([result.x["line"].offset, result.x["z"]], [3, 2 - 1j], atol=1e-5)
    assert seen[-1].keys() == START.keys() and START["line"].offset == 0
    assert method == "Powell" or result.jac["line"].slope.shape == (2, 2)


def test_nested_derivatives_of_the_users_own():
    both, hessp = npgrad.value_and_grad(nested), npgrad.hvp(nested)
    result = minimize(both, START, method="trust-ncg", jac=True, hessp=hessp)
    assert_allclose(result.x["z"], 2 - 1j, atol=1e-5)


@pytest.mark.parametrize("method", ["SLSQP", "trust-constr"])
def test_nested_bounds_constraints_and_callbacks(method):
    def callback(intermediate_result):
        # Before SciPy 1.17, SLSQP passes the bare parameters.
        seen.append(getattr(intermediate_result, "x", intermediate_result)["line"].offset)

    seen = []
    result = minimize(
        nested,
        START,
        method=method,
        bounds={"line": {"slope": (None, [0.5, 2])}},
        constraints={"type": "eq", "fun": lambda p: p["line"].offset - 1},
        callback=callback,
    )
    assert_allclose(result.x["line"].slope, np.diag([0.5, 1]), atol=1e-2)
    assert_allclose(seen[-1], 1)


@pytest.mark.parametrize("bounds", [(0, 2), [(0, 2)] * 6, Bounds(0, 2), np.tile([0, 2], (6, 1))])
def test_a_matrix_of_parameters(bounds):
    target = np.arange(6).reshape(2, 3)
    result = minimize(lambda x: np.sum((x - target) ** 2), np.ones((2, 3)), bounds=bounds)
    assert_allclose(result.x, np.minimum(target, 2), atol=1e-6)


@pytest.mark.parametrize(
    ("x0", "bounds", "message"),
    [
        ({"a": 1.0}, {"b": (0, 1)}, r"names \['b'\]"),
        ({"a": 1.0}, {"a": 0}, r"bounds\['a'\] has to be a pair"),
        ({"a": np.ones(2)}, {"a": (0, np.ones(3))}, "does not broadcast"),
        ({"a": object()}, None, r"x0\['a'\] is a"),
        ({"a": "text"}, None, "no numbers"),
    ],
)
def test_bad_nested_arguments_are_named(x0, bounds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minimize(lambda p: np.sum(p["a"]), x0, bounds=bounds)
