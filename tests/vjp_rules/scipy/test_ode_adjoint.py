"""The adjoint of an ODE, against forward sensitivities and closed forms."""

import numpy as np
import pytest
from scipy.integrate import odeint, solve_ivp
from scipy.linalg import expm

import npgrad
from npgrad.vjp_rules.scipy.integrate import cancellation, marching, sensitivities
from npgrad.vjp_rules.scipy.integrate.sensitivities import Sensitivities

METHODS = ["RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA"]
TIMES = np.linspace(0, 3, 7)


@pytest.fixture
def adjoint_passes(monkeypatch):
    passes, pull = [], Sensitivities._pull
    monkeypatch.setattr(Sensitivities, "_pull", lambda *a: passes.append(1) or pull(*a))
    return passes


def ring(p, method, output, rtol=1e-7):
    def rates(t, y):
        return -p[:5] * y + p[5:10] * np.sin(np.roll(y, 1)) + 0.3 * (t > p[10])

    def half(t, y):
        return y[0] - 0.7 * p[0]

    half.terminal = output == "terminal"
    options = {"events": half, "dense_output": output == "dense", "rtol": rtol, "atol": rtol}
    found = solve_ivp(rates, (0, 3), p[5:10] + 1, method, **options)
    if output == "dense":
        return np.sum(found.sol(TIMES[1:] * p[1] / 2) ** 2)
    return found.t_events[0][0] * np.sum(found.y_events[0]) + np.sum(found.y[:, -1] ** 2)


@pytest.mark.parametrize("output", ["events", "terminal", "dense"])
@pytest.mark.parametrize("method", METHODS)
def test_the_adjoint_agrees_with_forward_sensitivities(method, output, adjoint_passes, monkeypatch):
    p = np.r_[np.linspace(1, 1.6, 5), np.linspace(0.1, 0.3, 5), 0.4]
    forward = npgrad.grad(ring)(p, method, output)
    assert not adjoint_passes
    choose = marching.choose

    def without_columns(*args):
        method, plan = choose(*args)
        return method._replace(columns=0), plan

    monkeypatch.setattr(marching, "choose", without_columns)
    adjoint = npgrad.grad(ring)(p, method, output)
    assert adjoint_passes
    np.testing.assert_allclose(adjoint, forward, atol=2e-5)
    for i in 0, 1, 7, 10:
        up, down = (ring(p + h * np.eye(11)[i], "LSODA", output, 1e-12) for h in (1e-4, -1e-4))
        assert adjoint[i] == pytest.approx((up - down) / 2e-4, abs=2e-4)


def diffusion(size):
    """Return a stiff diffusion problem with a parameter for each link, and its closed form."""
    links = np.diff(np.eye(size), axis=0)
    start, weights = np.sin(np.arange(size)) + 1, np.cos(np.arange(size) / 7)

    def solved(k, method):
        def rates(t, y):
            return np.diff(np.concatenate([[0], k * np.diff(y), [0]]))

        found = solve_ivp(rates, (0, 1), start, method, [0.01, 1], rtol=1e-7, atol=1e-9)
        return np.sum(weights @ found.y)

    def exact(k):
        return sum(weights @ expm(-t * links.T @ (k[:, None] * links)) @ start for t in (0.01, 1))

    return solved, exact


@pytest.mark.parametrize("kept_bytes", [sensitivities.MAX_KEPT_BYTES, 0])
@pytest.mark.parametrize(("method", "rate"), [("BDF", 300), ("LSODA", 300), ("RK45", 3)])
def test_many_parameters(method, rate, kept_bytes, adjoint_passes, monkeypatch):
    monkeypatch.setattr(sensitivities, "MAX_KEPT_BYTES", kept_bytes)
    solved, exact = diffusion(100)
    k = rate * (1.5 + np.sin(np.arange(99.0)))
    want = npgrad.grad(exact)(k)
    np.testing.assert_allclose(npgrad.grad(solved)(k, method), want, atol=1e-4 * abs(want).max())
    assert adjoint_passes
    along = npgrad.jvp(lambda k: solved(k, method), (k,), (k,))[1]
    assert along == pytest.approx(want @ k, rel=1e-4)


def test_a_long_solve_is_recomputed_from_checkpoints(monkeypatch):
    size, windows = 80, []
    times, segments = np.linspace(0, 400, 9), Sensitivities._segments

    def solved(w):
        def rates(y, t):
            return np.concatenate([w * y[size:], -w * y[:size]])

        start = np.repeat([1.0, 0.0], size)
        return odeint(rates, start, times, rtol=1e-9, atol=1e-9, mxstep=9999)[:, :size].sum()

    monkeypatch.setattr(sensitivities, "MAX_KEPT_BYTES", 0)
    monkeypatch.setattr(
        Sensitivities, "_segments", lambda s, i: windows.append(i) or segments(s, i)
    )
    w = np.linspace(1, 2, size)
    want = -times @ np.sin(np.outer(times, w))
    np.testing.assert_allclose(npgrad.grad(solved)(w), want, atol=0.05)
    assert len(windows) > 1


def van_der_pol(mu, method, rtol, end):
    def rates(t, y):
        return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]

    return solve_ivp(rates, (0, end), [2.0, 0], method, rtol=rtol, atol=rtol / 100).y[0, -1]


@pytest.mark.parametrize(
    ("mu", "method", "rtol"),
    [(100, "RK45", 1e-3), (300, "BDF", 1e-4), (1000, "Radau", 1e-3), (1000, "LSODA", 1e-3)],
)
@pytest.mark.sampled(5)
def test_a_sensitivity_that_falls_from_a_high_peak_is_accurate(mu, method, rtol):
    up, down = (van_der_pol(mu * x, "LSODA", 1e-12, 2 * mu) for x in (1.0001, 0.9999))
    found = npgrad.grad(van_der_pol)(float(mu), method, rtol, 2 * mu)
    assert found == pytest.approx((up - down) / (2e-4 * mu), rel=3e-3)


def test_a_harmless_decay_does_not_hide_a_fall_from_a_peak():
    def both(p):
        def rates(t, y):
            return [y[1], p[0] * (1 - y[0] ** 2) * y[1] - y[0], -y[2]]

        y = solve_ivp(rates, (0, 600), [2.0, 0, p[1]], "BDF", rtol=1e-4, atol=1e-6).y
        return y[0, -1] + y[2, -1]

    up, down = (van_der_pol(300 * x, "LSODA", 1e-12, 600) for x in (1.0001, 0.9999))
    found = npgrad.grad(both)(np.array([300.0, 1]))
    assert found[0] == pytest.approx((up - down) / 0.06, rel=3e-3)


def test_a_sensitivity_that_no_tolerance_recovers_warns(monkeypatch):
    monkeypatch.setattr(sensitivities, "TIGHTENING", 1.5)
    monkeypatch.setattr(sensitivities, "TIGHTEST", 1e-5)
    monkeypatch.setattr(cancellation, "AGREEMENT", 1e-9)
    with pytest.warns(npgrad.GradientWarning, match="far larger derivative"):
        npgrad.grad(van_der_pol)(1000.0, "Radau", 1e-3, 2000)


def test_a_sensitivity_that_cancels_to_zero_does_not_warn():
    def end(p):
        return solve_ivp(lambda t, y: [p * np.cos(t) * (t < np.pi)], (0, 6), [1.0]).y[0, -1]

    assert npgrad.grad(end)(1.0) == pytest.approx(0, abs=1e-8)


def test_a_sensitivity_that_decays_is_solved_once(monkeypatch):
    def end(k):
        return solve_ivp(lambda t, y: k * (y[::-1] - y), (0, 30), [1.0, 0], "BDF").y[0, -1]

    solves, follow = [], Sensitivities._follow
    monkeypatch.setattr(Sensitivities, "_follow", lambda *a: solves.append(1) or follow(*a))
    assert npgrad.grad(end)(1.0) == pytest.approx(0, abs=1e-6)
    assert len(solves) == 1
