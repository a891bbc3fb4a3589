"""First and second derivatives of ODEs and integrals, with switches and singularities that move."""

import math

import numpy as np
import pytest
from scipy import stats
from scipy.integrate import dblquad, odeint, quad, solve_ivp

import npgrad

TIGHT = {"rtol": 1e-10, "atol": 1e-12}


def end(rate, start=0.0, method="odeint", t0=0.0):
    def solved(p):
        span = [t0, t0 + 3]
        if method == "odeint":
            return odeint(rate, start, span, (p,), tfirst=True, **TIGHT)[-1, 0]
        return solve_ivp(rate, span, [start], method, args=(p,), **TIGHT).y[0, -1]

    return solved


def dosed(p):
    return (1 - np.exp(-p[1] * (3 - p[0]))) / p[1]


def integral(f, low, high):
    return lambda p: quad(f, low(p), high(p), (p,))[0]


def zero(p):
    return 0


def three(p):
    return 3


def first(p):
    return p[0]


CASES = {
    "smooth": (end(lambda t, y, p: -p[0] * p[1] * y, 1.0), lambda p: np.exp(-3 * p[0] * p[1])),
    "if": (end(lambda t, y, p: (1 if t > p[0] else 0) - p[1] * y), dosed),
    "heaviside": (end(lambda t, y, p: np.heaviside(t - p[0], 0.5) - p[1] * y, 0.0, "RK45"), dosed),
    "where": (end(lambda t, y, p: np.where(t > p[0], 1, 0) - p[1] * y, 0.0, "Radau"), dosed),
    "late start": (end(lambda t, y, p: (t - 1e5 > p[0]) - p[1] * y, 0.0, "LSODA", 1e5), dosed),
    "threshold": (
        end(lambda t, y, p: p[0] if y[0] < p[1] else 0.1),
        lambda p: p[1] + 0.1 * (3 - p[1] / p[0]),
    ),
    "kink": (end(lambda t, y, p: p[1] * max(p[0] - t, 0)), lambda p: p[1] * p[0] ** 2 / 2),
    "smooth integral": (
        integral(lambda x, p: math.exp(-p[1] * x), zero, lambda p: 3 - p[0]),
        dosed,
    ),
    "cut": (integral(lambda x, p: math.exp(p[1] * (x - 3)) * (x > p[0]), zero, three), dosed),
    "support": (
        integral(lambda x, p: x * x * stats.uniform.pdf(x, p[0], p[1]), zero, three),
        lambda p: (p[0] + p[1] / 2) ** 2 + p[1] ** 2 / 12,
    ),
    "root at a limit": (
        integral(lambda x, p: p[1] / np.sqrt(p[0] - x), zero, first),
        lambda p: 2 * p[1] * np.sqrt(p[0]),
    ),
    "power at a limit": (
        integral(lambda x, p: (p[0] - x) ** -p[1], zero, first),
        lambda p: p[0] ** (1 - p[1]) / (1 - p[1]),
    ),
    "logarithm at a limit": (
        integral(lambda x, p: p[1] * np.log(p[0] - x), zero, first),
        lambda p: p[1] * p[0] * (np.log(p[0]) - 1),
    ),
    "infinite": (
        integral(lambda x, p: np.exp(-p[1] * x), first, lambda p: np.inf),
        lambda p: np.exp(-p[0] * p[1]) / p[1],
    ),
    "double": (
        lambda p: dblquad(lambda y, x: p[1] * x * y, 0, p[0], 0, lambda x: p[1] * x)[0],
        lambda p: p[1] ** 3 * p[0] ** 4 / 8,
    ),
}


@pytest.mark.filterwarnings("error::npgrad.GradientWarning")
@pytest.mark.parametrize("transform", [npgrad.grad, npgrad.hessian])
@pytest.mark.parametrize(("solved", "exact"), CASES.values(), ids=CASES)
def test_against_the_closed_form(solved, exact, transform):
    p = np.array([1.3, 0.6])
    np.testing.assert_allclose(transform(solved)(p), transform(exact)(p), rtol=1e-4, atol=1e-5)


def test_sliding_along_a_jump_warns():
    def solved(p):
        return solve_ivp(lambda t, y: -p * np.sign(y), (0, 1.2), [1.0]).y[0, -1]

    with pytest.warns(npgrad.GradientWarning) as caught:
        npgrad.grad(solved)(1.0)
    assert any("is unknown" in str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("method", "rtol", "p"),
    [
        ("DOP853", 1e-8, [1.97826571, 0.71290902, 0.09100074]),
        ("DOP853", 1e-10, [1.72588086, 0.36143752, 0.15320577]),
    ],
)
def test_a_threshold_counts_once_where_the_solvers_points_scatter_around_it(method, rtol, p):
    def solved(p):
        def rate(t, y):
            return [p[0] if y[0] < p[1] else p[2]]

        return solve_ivp(rate, (0, 3), [0.0], method, rtol=rtol, atol=rtol / 100).y[0, -1]

    want = npgrad.grad(lambda p: p[1] + p[2] * (3 - p[1] / p[0]))(np.array(p))
    np.testing.assert_allclose(npgrad.grad(solved)(np.array(p)), want, atol=1e-5)


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize(
    "integrand",
    [
        lambda x, s: np.nan_to_num(np.exp(-np.power(x - s, 1.5))),
        lambda x, s: 0.0 if np.isnan(np.arccos(x / s)) else 1.0,
    ],
)
def test_a_jump_that_has_no_level_function_warns(integrand):
    with pytest.warns(npgrad.GradientWarning, match="jumps"):
        npgrad.grad(lambda s: quad(integrand, 0, 2, (s,))[0])(1.1)


def test_reading_on_a_moving_jump_is_right_at_the_first_order_and_warns_at_the_second():
    def peak(s):
        return odeint(lambda y, t: 2 * (t < s) - y, 0.0, [0, s, 3], **TIGHT)[1, 0]

    assert npgrad.grad(peak)(1.0) == pytest.approx(2 / math.e, rel=1e-3)
    with pytest.warns(npgrad.GradientWarning, match="lies on a jump"):
        npgrad.hessian(peak)(1.0)


@pytest.mark.parametrize(
    ("count", "slope"),
    [
        (lambda x, s: np.asarray(x / s).astype(int), -5),
        (lambda x, s: np.digitize(x - s, [0.0]), -1),
        (lambda x, s: np.digitize(x, [s, 2 * s]), -5),
        (lambda x, s: np.digitize(x, bins=np.array([2 * s, s])), 5),
        (lambda x, s: np.searchsorted([0.1, s, 2 * s], v=x, side="right"), -5),
        (lambda x, s: np.angle(x - s) / np.pi, 1),
        (lambda x, s: np.argsort(np.array([x, s, 5]))[0], -1),
    ],
)
def test_steps_of_whole_numbers(count, slope):
    def area(s):
        return quad(lambda x: x * count(x, s), 0, 2, limit=200)[0]

    assert npgrad.grad(area)(0.9) == pytest.approx(0.9 * slope)
    assert npgrad.hessian(area)(0.9) == pytest.approx(slope)


def test_an_integral_of_a_dense_output():
    def area(k):
        found = solve_ivp(lambda t, y: -k * y, (0, 5), [1.0], dense_output=True, **TIGHT)
        return quad(lambda t: found.sol(t)[0], 0, 5)[0]

    want = npgrad.grad(lambda k: -np.expm1(-5 * k) / k)(0.7)
    assert npgrad.grad(area)(0.7) == pytest.approx(want)


def infusion(stop, end=8.0, sign=1, **options):
    def rates(t, y):
        return sign * ((1.0 if sign * t < stop else 0.0) - 0.3 * y)

    return solve_ivp(rates, (0, sign * end), [0.0], rtol=1e-9, atol=1e-12, **options)


@pytest.mark.parametrize("method", ["RK45", "LSODA", "Radau"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_solvers_own_steps_follow_a_jump(method, sign):
    def peak(p):
        found = infusion(p[0], p[1], sign, method=method)
        return np.array([found.y.max(), sign * found.t[found.y.argmax()], sign * found.t[-1]])

    want = [[np.exp(-0.9), 0], [1, 0], [0, 1]]
    np.testing.assert_allclose(npgrad.jacobian(peak)(np.array([3.0, 8])), want, atol=1e-4)
    assert npgrad.grad(lambda end: infusion(3, end).y.max())(8.0) == pytest.approx(0, abs=1e-4)


def test_the_solvers_own_steps_follow_a_jump_that_the_state_sets_off():
    def peak(inflow):
        def rates(t, y):
            return [inflow, 1.0 if y[0] < 1 else -1.0]

        return solve_ivp(rates, (0, 1), [0.0, 0], rtol=1e-9, atol=1e-12).y[1].max()

    assert npgrad.grad(peak)(2.0) == pytest.approx(-0.25, rel=1e-4)


def test_a_second_derivative_warns_only_at_the_steps_beside_a_jump():
    end = npgrad.hessian(lambda stop: infusion(stop).y[0, -1])(3.0)
    assert end == pytest.approx(0.3 * np.exp(-1.5), rel=1e-5)
    with pytest.warns(npgrad.GradientWarning, match="beyond the first order"):
        npgrad.hessian(lambda stop: infusion(stop).y.max())(3.0)


def test_a_solve_that_starts_on_its_switch():
    def end(p):
        def rates(t, y):
            return (1.0 if t <= p[0] else 0.0) - p[1] * y

        return solve_ivp(rates, (p[0], 8), [1.0], rtol=1e-10, atol=1e-12).y[0, -1]

    want = np.exp(-1.8) * np.array([0.3, -6])
    np.testing.assert_allclose(npgrad.grad(end)(np.array([2, 0.3])), want, rtol=1e-6)


@pytest.mark.parametrize("rtol", [1e-6, 1e-8])
def test_a_second_derivative_that_is_infinite_at_a_kink(rtol):
    def level(inflow, rtol):
        def rates(t, h):  # A tank with a weir.
            return [inflow * (t < 1) - 0.4 * np.sqrt(h[0]) - 5 * max(h[0] - 1.2, 0) ** 1.5]

        return solve_ivp(rates, (0, 2), [1.0], max_step=0.1, rtol=rtol, atol=rtol / 100).y[0, -1]

    low, middle, high = (level(1.4 + h, 1e-13) for h in (-0.01, 0, 0.01))
    want = (low - 2 * middle + high) / 1e-4
    assert npgrad.hessian(level)(1.4, rtol) == pytest.approx(want, rel=1e-3)
