"""``solve_ivp`` and ``odeint``, against closed forms and differences of tight solves."""

import math
import subprocess
import sys
from functools import cached_property

import numpy as np
import pytest
from scipy.integrate import ODEintWarning, Radau, odeint, solve_ivp
from scipy.interpolate import interp1d
from scipy.optimize import brentq, curve_fit, minimize_scalar

import npgrad
from npgrad import GradientWarning, NonDifferentiableError

TIMES = np.linspace(0, 2, 5)
TIGHT = {"rtol": 1e-11, "atol": 1e-12}


def differences(f, x, step=1e-4):
    x = np.asarray(x, float)
    return np.stack([(f(x + h) - f(x - h)) / (2 * h.sum()) for h in np.diag(step * x)], axis=-1)


def check(f, x, tolerance=1e-5):
    x = np.asarray(x, float)
    np.testing.assert_array_equal(npgrad.vjp(f, x)[0], f(x))
    want = differences(f, x)
    np.testing.assert_allclose(npgrad.jacobian(f)(x), want, rtol=tolerance, atol=tolerance)


def oscillator(t, y, k, c):
    return [y[1], -k * math.sin(y[0]) - c * y[1] + np.cos(t)]


@pytest.mark.parametrize("method", ["RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA", Radau])
def test_every_method(method):
    def path(p, method=method, rtol=1e-5):
        args = p[0], p[1]
        return solve_ivp(
            oscillator, (0, 2), [p[2], 0], method, TIMES, args=args, rtol=rtol, atol=rtol
        ).y

    p = np.array([2.0, 0.3, 0.7])
    np.testing.assert_array_equal(npgrad.vjp(path, p)[0], path(p))
    want = differences(lambda p: path(p, "DOP853", 1e-11), p)
    np.testing.assert_allclose(npgrad.jacobian(path)(p), want, atol=2e-4)


@pytest.mark.parametrize("method", ["Radau", "BDF", "LSODA"])
def test_a_stiff_and_badly_scaled_problem(method):
    def robertson(k, method=method, rtol=1e-5):
        def rates(t, y):
            a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
            return [c - a, a - b - c, b]

        atol = rtol * np.array([1e-2, 1e-7, 1e-2])
        return solve_ivp(rates, (0, 1e3), [1, 0, 0], method, rtol=rtol, atol=atol).y[:, -1]

    k = np.array([0.04, 3e7, 1e4])
    want = differences(lambda k: robertson(k, "LSODA", 1e-11), k)
    np.testing.assert_allclose(npgrad.jacobian(robertson)(k), want, rtol=1e-3)


def test_the_sensitivity_is_controlled_where_the_solution_is_trivial():
    def end(a):
        return solve_ivp(lambda t, y: a * np.cos(20 * t) - y, (0, 2), [0.0], rtol=1e-6).y[0, -1]

    want = (np.cos(40) + 20 * np.sin(40) - np.exp(-2)) / 401
    assert npgrad.grad(end)(0.0) == pytest.approx(want, rel=1e-3)


def test_times_are_differentiated():
    def f(t, y):
        return t - y**2

    check(lambda t: solve_ivp(f, (t[0], t[1]), [1.0], **TIGHT).y[0, -1], [0.2, 1.5])
    check(lambda t: solve_ivp(f, t, [1.0], **TIGHT).t[-1], [1.5, 0.7])
    check(lambda t: solve_ivp(f, (t[0], 3), [1.0], t_eval=t[1:], **TIGHT).y, [0.2, 1.0, 1.5])
    check(lambda t: odeint(f, 1.0, t, tfirst=True, **TIGHT), [1.5, 1.0, 0.7])


def test_parameters_in_an_object_with_a_cache_and_a_work_array():
    class Model:
        def __init__(self, p):
            self.p, self.tail, self.work = p, p[1:], np.zeros(2)
            p *= 1.5

        @cached_property
        def rate(self):
            return np.exp(self.p[0])

        def __call__(self, y, t):
            self.work[0] = -self.rate * y[0]
            self.work[1] = self.rate * y[0] - self.tail[0] * y[1]
            return self.work

    def f(p):
        model = Model(p.copy())
        return odeint(model, [1, 0], TIMES, **TIGHT) * model.rate * model.tail

    check(f, [0.1, 0.5])


def test_a_closure_that_changes_after_the_solve():
    def f(p):
        y = np.zeros(2)
        y[0] = 1
        for k in p:
            y[:] = odeint(lambda y, t: [-k * y[0], y[0] * k**2], y, [0, 1], **TIGHT)[-1]  # noqa: B023
            y[0] += p[0]
        return y

    check(f, [0.5, 0.2, 0.9])


def test_a_parameter_that_only_a_later_branch_reads():
    def f(p):
        early, late = p
        return odeint(lambda y, t: -(early if t < 1 else late) * y, 1.0, TIMES, **TIGHT)

    check(f, [0.5, 0.9])


def test_many_states_and_few_parameters():
    def heat(p):
        def rate(t, u):
            du = np.zeros_like(u)
            du[1:-1] = p[0] * np.diff(u, 2) - p[1] * u[1:-1] ** 2
            return du

        return solve_ivp(rate, (0, 1), np.hanning(30), "LSODA", [1], **TIGHT).y

    check(heat, [40.0, 0.5])


def test_callbacks_that_cannot_be_replayed():
    forcing = interp1d([-1, 9], [0, 5], kind="linear")

    def rate(t, y, p):
        return float(forcing(t)) - brentq(lambda x: x**3 + p * x - y[0], -9, 9)

    check(lambda p: solve_ivp(rate, (0, 1), [1.0], "DOP853", args=p, rtol=1e-8).y[0, -1], [0.8])


def test_an_unused_nan_and_a_vectorized_callback():
    def f(p):
        def rate(t, y):
            assert y.ndim == 2
            return p[0] + np.where(y > 5, np.sqrt(y - 5), -p[1] * y)

        with np.errstate(invalid="ignore"):
            return solve_ivp(rate, (0, 1), [1.0, 2.0], vectorized=True, **TIGHT).y[:, -1]

    check(f, [0.3, 0.8])


def test_curve_fit_and_the_other_modes():
    def model(p):
        return odeint(lambda y, t: -p[0] * y, p[1], TIMES)[:, 0]

    data, jacobian = 3 * np.exp(-0.7 * TIMES), npgrad.jacobian(model)
    p, _ = curve_fit(
        lambda t, *p: model(p), TIMES, data, [1, 1], jac=lambda t, *p: jacobian(np.array(p))
    )
    np.testing.assert_allclose(p, [0.7, 3], rtol=1e-6)
    np.testing.assert_allclose(
        npgrad.jvp(model, (p,), (np.eye(2)[0],))[1], -TIMES * data, rtol=1e-5
    )
    x = npgrad.asarray(p, requires_grad=True)
    npgrad.differentiable(model)(x)[-1].backward()
    np.testing.assert_allclose(x.grad.numpy(), [-2 * data[-1], data[-1] / 3], rtol=1e-5)
    np.testing.assert_allclose(npgrad.jacobian(npgrad.checkpoint(model))(p), jacobian(p))


def test_failure_is_loud_only_if_the_result_is_used():
    def blow_up(p):
        return solve_ivp(lambda t, y: p * y**2, (0, 2), [1.0])

    with pytest.warns(GradientWarning) as caught:
        npgrad.grad(lambda p: blow_up(p).y[0, -1])(1.0)
    assert "did not reach the end" in str(caught[0].message)
    assert npgrad.grad(lambda p: 0.0 if blow_up(p).success else 2 * p)(1.0) == 2
    with pytest.warns(GradientWarning), pytest.warns(ODEintWarning):
        npgrad.grad(lambda p: odeint(lambda y, t: -p * y, 1.0, [0, 9], mxstep=3)[-1, 0])(1.0)


def hits_ground(t, y, *args):
    return y[0] - 0.5


hits_ground.terminal = True


@pytest.mark.parametrize("t_eval", [None, [0.1], [1.9]])
@pytest.mark.parametrize("method", ["DOP853", "LSODA"])
def test_a_terminal_event(method, t_eval):
    def stop(p):
        tight = {"rtol": 1e-9, "atol": 1e-11, "events": hits_ground}
        found = solve_ivp(lambda t, y: -p[0] * y, (0, 2), p[1:], method, t_eval, **tight)
        if t_eval is None:
            return np.array([found.t[-1], found.y[0, -1]])
        return np.array([found.t_events[0][0], found.y_events[0][0, 0]])

    expected = [[-np.log(4) / 1.5**2, 1 / 3], [0, 0]]
    np.testing.assert_allclose(npgrad.jacobian(stop)(np.array([1.5, 2.0])), expected, atol=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_events_that_alone_have_parameters(sign):
    def crossings(level):
        events = [lambda t, y: y[0] - level, lambda t, y: 1.0, lambda t, y: sign * t - 2 * level]
        found = solve_ivp(
            lambda t, y: [y[1], -y[0]], (0, sign * 6), [1, 0], events=events, rtol=1e-9, atol=1e-9
        )
        return sign * np.concatenate(found.t_events)

    np.testing.assert_allclose(npgrad.jacobian(crossings)(0.6), [-1.25, 1.25, 2], rtol=1e-6)


def test_an_event_that_jumps_warns():
    def stop(k):
        found = solve_ivp(lambda t, y: -k * y, (0, 2), [1], events=lambda t, y: np.sign(y[0] - 0.5))
        return found.t_events[0][0]

    with pytest.warns(npgrad.GradientWarning, match="jumps"):
        npgrad.grad(stop)(1.0)


@pytest.mark.parametrize("t_eval", [None, [0.0]])
@pytest.mark.parametrize(("method", "end"), [("RK45", 2), ("LSODA", 2), ("Radau", -1)])
def test_dense_output(method, end, t_eval):
    def read(p, exact=False):
        rate, times = p[0], p[2] * np.array([0.3, 0.7]) * end
        if exact:
            return p[1] * np.exp(-rate * np.append(times, end / 2))
        tight = {"rtol": 1e-8, "atol": 1e-10, "dense_output": True}
        path = solve_ivp(lambda t, y: -rate * y, (0, end), p[1:2], method, t_eval, **tight).sol
        rate = 0.0
        return np.append(path(times), path(end / 2))

    p = np.array([0.8, 2.0, 1.1])
    np.testing.assert_allclose(npgrad.jacobian(read)(p), npgrad.jacobian(read)(p, True), atol=1e-5)


def test_refusals_apply_only_to_tracked_problems():
    def solve(k):
        return solve_ivp(lambda t, y: -k * y, (0, 2), [1j]).y[0, -1].imag

    with pytest.raises(NonDifferentiableError, match="y0"):
        npgrad.grad(solve)(1.0)
    assert npgrad.grad(lambda x: x * solve(1.0))(2.0) == solve(1.0)


def test_a_callback_may_not_write_parameters_into_the_solvers_memory():
    def rate(t, y, p):
        y[0] = p
        return -y

    with pytest.raises(NonDifferentiableError, match="writes values .* into its argument"):
        npgrad.grad(lambda p: solve_ivp(rate, (0, 1), [1.0, 1.0], args=(p,)).y[0, -1])(1.0)


def test_a_callback_with_side_effects_sees_every_step():
    def solve(p):
        times = []

        def rate(t, y):
            if t > 1:
                times.append(t)
            return -p * y

        solve_ivp(rate, (0, 2), [1.0], **TIGHT)
        return p, times

    _, seen = npgrad.grad(solve, has_aux=True)(1.0)
    want = solve(1.0)[1]
    assert seen[: len(want)] == want


def test_what_the_callback_stores_has_no_derivative():
    def last_flux(p):
        stored = {}

        def rate(y, t):
            stored["flux"] = p * y[0]
            return -stored["flux"]

        odeint(rate, 1.0, [0, 1])
        return stored["flux"]

    with pytest.raises(NonDifferentiableError, match="trial point") as caught:
        npgrad.grad(last_flux)(1.0)
    assert "odeint(rate, 1.0, [0, 1])" in caught.value.__notes__[0]
    with pytest.raises(NonDifferentiableError, match="trial point"):
        npgrad.jvp(last_flux, (1.0,), (1.0,))
    with pytest.raises(NonDifferentiableError, match="trial point"):
        npgrad.jacobian(lambda p: last_flux(p) * np.array([1.0, -1.0]))(1.0)


def test_a_control_that_is_constant_in_pieces():
    def end(p):
        return solve_ivp(lambda t, y: p[min(int(t), 2)] - y, (0, 3), [1.0], rtol=1e-9, atol=1e-9).y[
            0, -1
        ]

    want = np.diff(np.exp(np.arange(-3.0, 1)))
    np.testing.assert_allclose(npgrad.grad(end)(np.arange(3.0)), want, rtol=1e-6)


def test_a_complex_parameter_and_a_work_array_that_two_solves_share():
    def f(p):
        z, work = p[0] + 1j * p[1], np.zeros(2)

        def rate(y, t):
            work[:] = np.imag(z * z) * t - y**2
            return work

        return odeint(rate, odeint(rate, np.ones(2), [0, 1], **TIGHT)[-1], [0, 1], **TIGHT)

    check(f, [0.4, 0.7])
    check(
        lambda p: odeint(
            lambda y, t, z: -np.imag(z * z) * y, np.ones(9), [0, 1], (p[0] + 1j * p[1],), **TIGHT
        ),
        [0.4, 0.7],
    )


def flag_set_by_an_event(p):
    state = {"rate": 1.0}

    def event(t, y):
        if t > 1:
            state["rate"] = 3.0
        return y[0] + 5

    return solve_ivp(lambda t, y: -p * state["rate"] * y, (0, 2), [1.0], events=event).y[0, -1]


def latch(p):
    state = {"rate": 1.0}

    def rates(t, y):
        if abs(y[0] - 0.6) < 0.01:
            state["rate"] = 3.0
        return -p * state["rate"] * y

    return solve_ivp(rates, (0, 2), [1.0], max_step=0.01).y[0, -1]


def thermostat(p):
    state = {"on": True}

    def rates(y, t):
        if y[0] > 1 if state["on"] else y[0] < 0.5:
            state["on"] = not state["on"]
        return p * (2 - y) if state["on"] else -p * y

    return odeint(rates, [0.0], [0, 2.0], hmax=0.01, mxstep=5000)[-1, 0]


@pytest.mark.parametrize("f", [flag_set_by_an_event, latch, thermostat])
def test_a_late_change_of_what_the_function_reads_keeps_the_value_and_warns(f):
    with pytest.warns(GradientWarning):
        assert npgrad.value_and_grad(f)(0.5)[0] == f(0.5)


def test_a_function_that_cannot_be_traced_is_also_checked_for_memory():
    def end(p, gain):
        state = {"latest": 0.0}

        def rates(y, t):
            state["latest"] = max(state["latest"], float(t))
            size = len(np.asarray(npgrad.stop_gradient(y)).tobytes()) / 8
            return -p * y * size * (1 + gain * state["latest"])

        return odeint(rates, [1.0], [0, 2.0])[-1, 0]

    assert npgrad.grad(end)(0.5, 0) == pytest.approx(-2 * np.exp(-1), rel=1e-5)
    with pytest.warns(GradientWarning, match="called again"):
        npgrad.grad(end)(0.5, 1)


def test_the_rules_load_at_the_first_solve():
    script = """if True:
        import sys, numpy as np, npgrad
        from scipy.integrate import odeint
        rules = "npgrad.vjp_rules.scipy.integrate.ode"
        npgrad.grad(lambda x: np.sin(x))(1.0)
        assert rules not in sys.modules
        slope = npgrad.grad(lambda k: odeint(lambda y, t: -k * y, 1.0, [0, 1])[1, 0])(1.0)
        assert rules in sys.modules and abs(slope + np.exp(-1)) < 1e-6
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_late_effect_that_the_function_does_not_read_is_harmless():
    def end(p):
        late = []

        def rates(t, y):
            if t > 1:
                late.append(t)
            return -p[0] * y

        return solve_ivp(rates, (0, 2), [1.0], **TIGHT).y[0, -1]

    check(end, [0.5])


def test_a_cached_graph_or_sparsity_pattern_does_not_mislead_the_next_solve():
    def coupled(p, coupling):
        matrix, start = -np.eye(12), np.r_[np.ones(11), 1e12]
        matrix[0, 11], rates = coupling, np.append(np.ones(11), p)
        return solve_ivp(lambda t, y: rates * (matrix @ y), (0, 1), start, "Radau").y[0, -1]

    def masked(p, mask):
        return odeint(lambda y, t: -p[0] * y * y[mask].mean(), [1, 2, 3], [0, 1], **TIGHT)[-1, 0]

    assert npgrad.grad(coupled)(1.0, 0.0) == 0
    assert npgrad.grad(coupled)(1.0, 1e-12) == pytest.approx(-np.exp(-1) / 2, rel=1e-2)
    for mask in np.array([[True, False, False], [True, True, False]]):
        check(lambda p, mask=mask: masked(p, mask), [0.5])


def test_the_time_at_which_a_solve_has_failed_warns():
    with pytest.warns(GradientWarning) as caught:
        npgrad.grad(lambda k: solve_ivp(lambda t, y: k * y * y, (0, 8), [0.3]).t[-1])(2.0)
    assert "did not reach the end" in str(caught[0].message)


def test_the_peak_of_a_dense_output():
    def peak(k):
        def rates(t, y):
            return [-k[0] * y[0], k[0] * y[0] - 1.5 * y[1]]

        sol = solve_ivp(rates, (0, 9), [1.0, 0], dense_output=True, **TIGHT).sol
        found = minimize_scalar(lambda t: -sol(t)[1], bounds=(0, 5))
        return np.array([found.x, -found.fun])

    def exact(k):
        time = np.log(k[0] / 1.5) / (k[0] - 1.5)
        return np.array([time, k[0] / 1.5 * np.exp(-k[0] * time)])

    k = np.array([0.7])
    np.testing.assert_allclose(npgrad.jacobian(peak)(k), npgrad.jacobian(exact)(k), rtol=1e-5)
