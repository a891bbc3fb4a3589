"""Solvers at extreme scales, across switches, and with the less common forms of their options."""

import numpy as np
import pytest
from scipy import optimize, special
from scipy.integrate import odeint, quad, solve_ivp

from npgrad import GradientWarning, NonDifferentiableError, grad

SCALES = [1e9, 1e-12]
METHODS = ["odeint", "RK45", "BDF"]


def end(method, f, span, y0, **options):
    if method == "odeint":
        return odeint(f, y0, span, tfirst=True, mxstep=9000, **options)[-1]
    return solve_ivp(f, span, y0, method, **{"rtol": 1e-6, "atol": 1e-9} | options).y[:, -1]


def near(expected, rel=1e-3):
    return pytest.approx(expected, rel=rel, abs=0)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("method", METHODS)
def test_an_ode_at_any_scale(method, scale):
    def at_rest(force):
        return end(method, lambda t, y: [y[1], -9 * (y[0] - force / scale)], [0, 1], [1.0, 0])[0]

    def swinging(rate):
        return end(method, lambda t, y: [y[1], -(rate**2) * y[0]], [0, 1], [scale, 0])[0]

    def weakly_driven(a):
        return end(method, lambda t, y: [a, a * scale * np.cos(20 * t)], [0, 1], [1.0, 1])[1]

    assert grad(at_rest)(scale) == near((1 - np.cos(3)) / scale)
    assert grad(swinging)(4.0) == near(-scale * np.sin(4))
    assert grad(weakly_driven)(0.0) == near(scale * np.sin(20) / 20)


@pytest.mark.parametrize("method", METHODS)
def test_a_state_that_is_nothing_but_rounding(method):
    def f(a):
        return end(method, lambda t, y: [-a * y[0], a * y[0] * 3 / a / 3 - y[0]], [0, 2], [1, 0])[0]

    assert grad(f)(1.3) == near(-2 * np.exp(-2.6))


@pytest.mark.parametrize("scale", SCALES)
def test_an_integral_at_any_scale(scale):
    wave = np.sin(200) / 2 - (1 - np.cos(200)) / 400
    for f, at, slope in [
        (lambda p: quad(lambda x: np.exp(-p / scale * x), 0, np.inf), scale / 100, -1e4 / scale),
        (lambda p: quad(lambda x: scale * np.sin(p * x), 0, 10), 20.0, scale * wave),
        (lambda p: quad(lambda x: np.sin(p * x / scale), 0, 10 * scale), 20.0, scale * wave),
        (
            lambda p: quad(lambda x: np.exp(-p / scale * x), 0, np.inf, weight="sin", wvar=1),
            2 * scale,
            -0.16 / scale,
        ),
    ]:
        assert grad(lambda p, f=f: f(p)[0])(at) == near(slope, 1e-6)


def test_a_derivative_under_the_integral_sign_that_is_nothing_but_rounding():
    assert abs(grad(lambda k: quad(lambda x: k * np.sin(x) * 3 / k, 0, 1)[0])(0.3)) < 1e-13


@pytest.mark.parametrize("s", SCALES)
def test_a_root_at_any_scale(s):
    for f in [
        lambda p: optimize.brentq(lambda x: (x / s) ** 3 - p, 0, 9 * s),
        lambda p: optimize.newton(lambda x: (x / s) ** 3 - p, 3 * s, lambda x: 3 * x * x / s**3),
        lambda p: optimize.fsolve(lambda x: [s * (x[0] ** 3 - p), x[1] / s - x[0]], [3, s])[1],
    ]:
        assert grad(f)(8.0) == near(s / 12, 1e-6)
    with pytest.warns(GradientWarning, match="at a jump"):
        grad(lambda p: optimize.brentq(lambda x: x / s / 9 + np.sign(x / s - p), -s, 3 * s))(1.1)


def test_a_minimum_on_a_kink_warns():
    with pytest.warns(GradientWarning, match="a kink"):
        grad(lambda k: optimize.minimize_scalar(lambda x: abs(x - k) + 1e3 * (x - 0.7) ** 2).x)(0.7)


WIDTH = 1e-6
RAMPS = {
    "interp": lambda t, s: np.interp(t, [s, s + WIDTH], [0, 1.0]),
    "clip": lambda t, s: np.clip((t - s) / WIDTH, 0, 1),
    "max": lambda t, s: min(max((t - s) / WIDTH, 0), 1),
    "expit": lambda t, s: special.expit((t - s) / WIDTH),
    "algebraic": lambda t, s: 0.5 + 0.5 * (t - s) / np.sqrt((t - s) ** 2 + WIDTH**2),
}
JUMPS = {  # Each entry is a function and the height of its jump.
    "heaviside": (lambda t, s: np.heaviside(t - s, 0.5), 1),
    "if": (lambda t, s: 1.0 if t > s else 0.0, 1),
    "where": (lambda t, s: np.where(t > s, 1.0, 0), 1),
    "floor": (lambda t, s: np.floor((t - s) / 9), 1),
    "remainder": (lambda t, s: (t - s) % 9 - (t - s), -9),
    "int": (lambda t, s: int((t - s) / 9 + 1), 1),
    "copysign": (lambda t, s: np.copysign(1, t - s), 2),
    "interp": (lambda t, s: np.interp(t, [s, 9], [1.0, 1], left=0), 1),
    "searchsorted": (lambda t, s: np.array([0.0, 1])[np.searchsorted(np.array([s]), t)], 1),
    "argmax": (lambda t, s: np.argmax(np.array([s, t])) * 1.0, 1),
    "a ramp of no width": (lambda t, s: np.clip((t - s) / 1e-18, 0, 1), 1),
    "a smooth step of no width": (lambda t, s: np.tanh((t - s) / 1e-18), 2),
    "small": (lambda t, s: np.cos(t) + 1e-6 * np.heaviside(t - s, 1), 1e-6),
    "after many kinks": (lambda t, s: np.maximum(np.sin(99 * t + 1e-9 * s), 0) ** 4 + (t > s), 1),
}


def switched(solver, step):
    """Return a function of the time ``s`` of a unit step, whose derivative is ``-exp(s - 2)``."""
    if solver == "quad":
        return lambda s: quad(lambda t: step(t, s) * np.exp(t - 2), 0, 2, limit=200)[0]
    return lambda s: end(solver, lambda t, y: step(t, s) - y, [0, 2], [0.0])[0]


@pytest.mark.filterwarnings("ignore::scipy.integrate.IntegrationWarning")
@pytest.mark.parametrize("solver", ["odeint", "RK45", "quad"])
class TestSwitches:
    @pytest.mark.parametrize("ramp", RAMPS)
    def test_a_short_ramp_is_right(self, solver, ramp):
        assert grad(switched(solver, RAMPS[ramp]))(1.3) == near(-np.exp(-0.7))

    @pytest.mark.parametrize("jump", JUMPS)
    def test_a_jump_is_right(self, solver, jump):
        step, height = JUMPS[jump]
        assert grad(switched(solver, step))(1.3) == near(-height * np.exp(-0.7))

    def test_a_jump_that_does_not_move_is_quiet(self, solver):
        def dose(t, k):
            return np.where(t > 1, np.exp(-k * (t - 1)), 0) + np.maximum(2.0 * (t > 1) - k, 0)

        assert grad(switched(solver, dose))(1.0) == near(np.exp(-1) / 2 - 1)


def test_a_switch_in_the_gap_beside_a_limit():
    assert grad(lambda k: quad(lambda x: np.maximum(k - x, 0), 0, 1)[0])(1e-3) == near(1e-3)
    assert grad(lambda k: quad(lambda x: 1.0 * (x < k), 0, k)[0])(2.0) == near(1)


@pytest.mark.parametrize("method", METHODS)
def test_a_dose_that_is_zero(method):
    def f(a):
        return end(method, lambda t, y: [a * (6 < t < 6.3)], [0, 10], [1])[0]

    assert grad(f)(0.0) == near(0.3)


@pytest.mark.parametrize(
    ("method", "options"),
    [("LSODA", {"first_step": 1e-3}), ("Radau", {"first_step": 1e-3}), ("odeint", {"h0": -1e-3})],
)
def test_a_first_step_backwards_in_time(method, options):
    slope = grad(lambda k: end(method, lambda t, y: -k * y, [1, 0], [1.0], **options)[0])(0.7)
    assert slope == near(np.exp(0.7))


def test_repeated_and_critical_times():
    def f(k):
        return odeint(lambda y, t: -k * y, 1.0, [0, 0, 1, 1, 2], tcrit=[1, 2.5])[-1, 0]

    assert grad(f)(0.5) == near(-2 / np.e, 1e-6)


def test_a_complex_integral_between_reversed_or_equal_limits():
    def f(k, start=3.0):
        return quad(lambda x: 1j * k * x, start, k, complex_func=True)[0].imag

    assert grad(f)(2.0) == near((f(2.001) - f(1.999)) / 0.002)
    assert grad(f)(3.0) == near(9)


@pytest.mark.parametrize("pack", [list, np.array, tuple])
def test_least_squares_unpacks_any_args(pack):
    def f(k):
        return optimize.least_squares(lambda x, p, q: x - q * p, [0.0], args=pack([k, 2.0])).x[0]

    assert grad(f)(0.7) == near(2)


def test_the_simplex_of_a_minimum_is_refused():
    def f(k):
        found = optimize.minimize(lambda x: (x[0] - k) ** 2, [0.0], method="Nelder-Mead")
        return found.final_simplex[0][0, 0]

    with pytest.raises(NonDifferentiableError, match="final_simplex"):
        grad(f)(0.7)
