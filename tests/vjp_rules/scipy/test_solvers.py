"""``quad``, the root finders and an inner ``minimize``, against closed forms."""

import math

import numpy as np
import pytest
from scipy import optimize
from scipy.integrate import dblquad, nquad, quad, tplquad

import npgrad
from npgrad import GradientWarning, NonDifferentiableError

ROOT_PI = math.sqrt(math.pi)


@pytest.mark.parametrize(
    ("f", "slope"),
    [
        (lambda p: quad(lambda x: math.exp(-p * x * x), -np.inf, np.inf)[0], -ROOT_PI / 2**2.5),
        (lambda p: quad(math.sin, p**2, p)[0], math.sin(2) - 4 * math.sin(4)),
        (lambda p: quad(math.exp, 2, p)[0], math.exp(2)),
        (lambda p: quad(lambda x: x ** (p - 2.5), 0, 1)[0], -4),
        (lambda p: quad(lambda x: (p - 2) * math.cos(60 * x), 0, 1)[0], math.sin(60) / 60),
        (lambda p: quad(lambda x: abs(x - p), 0, 3, points=[p])[0], 1),
        (lambda p: quad(lambda x: x if x < 0.999 else p * x, 0, 1, points=[0.999])[0], 9.995e-4),
        (lambda p: quad(lambda x: np.exp(-p * x), 0, np.inf, weight="sin", wvar=1)[0], -4 / 25),
        (lambda p: quad(lambda x: p**2, 0, 1, weight="alg", wvar=(-0.5, 0))[0], 8),
        (lambda p: quad(lambda x, z: z * z * x, 0, 1, p + 3j, complex_func=True)[0].imag, 3),
        (lambda p: dblquad(lambda y, x: p * x * y, 0, 1, 0, lambda x: p * x)[0], 1.5),
        (lambda p: dblquad(lambda y, x, c: c * x * (y < p / 8), 0, 1, 0, 1, (3,))[0], 3 / 16),
        (lambda p: nquad(lambda y, x, c: c * y, [(0, p), (0, 1)], (p,), full_output=True)[0], 6),
        (lambda p: nquad(lambda x: abs(x - p), [(0, 3)], opts={"points": [p, 9]})[0], 1),
        (lambda p: nquad(lambda x: x, [lambda: (0, p)], opts=[lambda: {"limit": 9}])[0], 2),
        (lambda p: optimize.brentq(lambda b: quad(lambda x: p * x, 0, b)[0] - 1, 0.1, 9), -0.25),
    ],
)
def test_integrals(f, slope):
    value, gradient = npgrad.value_and_grad(f)(2.0)
    assert value == f(2.0)
    assert gradient == pytest.approx(slope, rel=1e-7)


def test_a_triple_integral():
    def mass(p):
        return tplquad(lambda z, y, x: p * x * y * z, 0, 1, 0, 1, 0, 1)[0]

    assert npgrad.grad(mass)(2.0) == pytest.approx(1 / 8)


def cube(x, p):
    return x**3 - p


def well(x, p):
    return np.sum(x**4 / 4 - p * x)


CUBE_ROOTS = [
    lambda p: optimize.brentq(cube, 0, p, args=p),
    lambda p: optimize.brentq(f=lambda x: cube(x, p), a=0, b=9, full_output=True)[1].root,
    lambda p: optimize.root_scalar(cube, (p,), bracket=(0, 9)).root,
    lambda p: optimize.newton(cube, p, lambda x, p: 3 * x**2, (p,)),
    lambda p: optimize.newton(cube, np.ones(4), args=(p,), full_output=True).root[2],
    lambda p: optimize.fixed_point(lambda x: np.sqrt(p / x), 1.0),
    lambda p: optimize.fsolve(cube, 1.0, p)[0],
    lambda p: optimize.fsolve(lambda x: [x[0] * x[1] - p, x[1] - x[0] ** 2], [1, 3])[0],
    lambda p: optimize.root(lambda x: (cube(x, p), np.diag(3 * x**2)), [1.0], jac=True).x[0],
    lambda p: optimize.root(cube, [1.9], (p,), "broyden1", tol=1e-10).x[0],
    lambda p: optimize.minimize(well, [1.0], p).x[0],
    lambda p: optimize.minimize(well, [1.0, 3.0], p, "Nelder-Mead", tol=1e-9).x[1],
    lambda p: optimize.minimize(lambda x: (well(x, p), cube(x, p)), 1.0, jac=True, tol=1e-9).x[0],
    lambda p: optimize.minimize_scalar(well, args=(p,), method="golden").x,
    lambda p: optimize.minimize_scalar(well, bounds=(0, p), args=(p,)).x,
    lambda p: (-optimize.minimize(well, [1.0], p, "L-BFGS-B").fun / 0.75) ** 0.25,
    lambda p: optimize.fmin(well, 1.0, (p,), disp=0)[0],
    lambda p: optimize.fmin(well, 1.0, (p,), disp=0, retall=True)[0][0],
    lambda p: (-optimize.fmin(well, 1.0, (p,), disp=0, full_output=True)[1] / 0.75) ** 0.25,
    lambda p: optimize.fmin_powell(lambda x: well(x, p), [1.0, 3], disp=0)[1],
    lambda p: optimize.fmin_bfgs(well, [1.0], cube, (p,), disp=0, full_output=True)[0][0],
    lambda p: optimize.fmin_cg(well, [1.0], args=(p,), disp=0)[0],
    lambda p: optimize.fmin_ncg(well, [1.0], cube, args=(p,), disp=0)[0],
    lambda p: optimize.fmin_l_bfgs_b(lambda x: (well(x, p), cube(x, p)), [1.0])[0][0],
    lambda p: optimize.fmin_l_bfgs_b(np.sum, [5.0], None, (), True, [(np.cbrt(p), None)])[1],
    lambda p: optimize.fmin_tnc(well, [1.0], cube, (p,), bounds=[(0, p)], disp=0)[0][0],
    lambda p: optimize.fmin_slsqp(lambda x, p: x[0], [3.0], ieqcons=[cube], args=(p,), disp=0)[0],
    lambda p: optimize.fmin_slsqp(np.sum, [3.0], f_eqcons=lambda x: cube(x, p), disp=0)[0],
    lambda p: optimize.fmin_cobyla(np.sum, np.full(1, 3.0), cube, consargs=(p,), rhoend=1e-8)[0],
    lambda p: optimize.golden(well, (p,)),
    lambda p: optimize.brent(well, (p,), (1, 3), full_output=True)[0],
    lambda p: optimize.fminbound(well, 0, p, (p,)),
    lambda p: optimize.brute(well, [(0, 5)], (p,))[0],
    lambda p: optimize.differential_evolution(well, [(0, p)], (p,), seed=0, polish=False).x[0],
    lambda p: optimize.dual_annealing(well, [(0, 5)], (p,), 5, seed=0).x[0],
    lambda p: optimize.direct(well, [(0, 5)], args=(p,), maxfun=200).x[0],
    lambda p: optimize.shgo(lambda x: well(x, p), [(0, 5)]).x[0],
    lambda p: optimize.basinhopping(lambda x: well(x, p), [1.0], 1, seed=0).x[0],
    lambda p: optimize.broyden1(lambda x: cube(x, p), [1.9])[0],
    lambda p: optimize.newton_krylov(lambda x: cube(x, p), np.full((2, 2), 1.9))[1, 0],
]


@pytest.mark.parametrize("f", CUBE_ROOTS)
def test_roots_to_third_order(f):
    assert npgrad.value_and_grad(f)(8.0)[0] == f(8.0)
    for want in 1 / 12, -1 / 144, 10 / 27 / 256:
        f = npgrad.grad(f)
        assert f(8.0) == pytest.approx(want, rel=1e-4)


def test_what_the_callback_stores_follows_the_solution():
    def f(p):
        seen = {}

        def residual(x):
            seen["square"] = x * x
            return x * seen["square"] - p

        optimize.brentq(residual, 0, 9)
        return seen["square"]

    assert npgrad.grad(f)(8.0) == pytest.approx(1 / 3)


def test_with_nothing_tracked_the_callback_runs_as_often_as_without_npgrad():
    def f(p):
        calls = []
        result = optimize.minimize(lambda x: calls.append(x) or well(x, 8), [p], bounds=[(0, 1)])
        assert type(result.x) is np.ndarray
        return p * len(calls)

    assert npgrad.grad(f)(0.5) == f(0.5) / 0.5


@pytest.mark.filterwarnings("ignore::scipy.integrate.IntegrationWarning")
@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda p: quad(lambda x: p / x, 0, 1)[0], "did not converge"),
        (lambda p: optimize.brentq(cube, 0, 9, p, maxiter=2, disp=False), "did not converge"),
        (lambda p: optimize.brentq(lambda x: x / 9 + np.sign(x - p), -1, 3), "at a jump"),
        (lambda p: optimize.root(lambda x: x**2 + p, [1.0]).x[0], "did not converge"),
        (lambda p: optimize.fsolve(lambda x: (x - 1) ** 2 + p - 1.1, 1.0)[0], None),
        (lambda p: optimize.minimize(well, [5.0], p, options={"maxiter": 1}).x[0], "converge"),
    ],
)
def test_what_cannot_be_trusted_warns(f, reason):
    with pytest.warns(GradientWarning, match=reason):
        npgrad.grad(f)(1.1)
    with pytest.warns(GradientWarning, match=reason):
        npgrad.jvp(f, (1.1,), (1.0,))


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda p: quad(math.exp, 0, 1, weight="sin", wvar=p)[0], "wvar"),
        (lambda p: quad(math.exp, 0, p, weight="sin", wvar=1)[0], "weight"),
        (lambda p: optimize.newton(lambda z: z * z + p, 1j).imag, "complex"),
        (lambda p: optimize.root(lambda x: [x[0], x[0] - p], [1], method="lm").x[0], "equations"),
        (lambda p: optimize.minimize(well, [0.5], p).hess_inv[0, 0], "hess_inv"),
    ],
)
def test_refusals(f, name):
    with pytest.raises(NonDifferentiableError, match=name):
        npgrad.grad(f)(1.0)


@pytest.mark.parametrize("method", ["lm", "trf"])
@pytest.mark.parametrize("full", [False, True])
def test_a_fit_inside_the_function(method, full):
    def fit(p, closed_form=False):
        x, y, sigma = p
        if closed_form:
            return np.polyfit(x, y, 1, w=1 / sigma)
        sigma = np.diag(sigma**2) if full else sigma
        return optimize.curve_fit(lambda x, a, b: a * x + b, x, y, sigma=sigma, method=method)[0]

    p = np.array([[0.0, 1, 2, 4], [1, 3, 2, 6], [1, 2, 1, 0.5]])
    np.testing.assert_allclose(npgrad.jacobian(fit)(p), npgrad.jacobian(fit)(p, True), atol=1e-5)


def test_cost_and_residuals_of_a_fit():
    def fit(y):
        found = optimize.least_squares(lambda x, y: x - y, 0.0, kwargs={"y": y})
        return found.cost + found.fun[0]

    np.testing.assert_allclose(npgrad.grad(fit)(np.array([1.0, 3.0])), [-1.5, 1.5], atol=1e-6)


@pytest.mark.parametrize(
    ("f", "match"),
    [
        (lambda y: optimize.curve_fit(lambda x, a: a * x, [1, 2], y)[1], "pcov"),
        (lambda y: optimize.leastsq(lambda x: x - y, 0.0, full_output=True)[1], "cov_x"),
    ],
)
def test_refusals_of_fits(f, match):
    with pytest.raises(NonDifferentiableError, match=match):
        npgrad.grad(lambda y: f(y).sum())(np.array([1.0, 3.0]))
