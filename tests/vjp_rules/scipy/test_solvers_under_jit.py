"""Under ``jit`` a solver is one operation, and the code around it is compiled."""

from functools import partial

import numpy as np
import pytest
from scipy import optimize
from scipy.integrate import odeint, quad, solve_ivp

import npgrad

T = np.linspace(0, 2, 5)
TIGHT = {"rtol": 1e-8, "atol": 1e-10}


def pendulum(t, y, a, b):
    return [y[1], -a * np.sin(y[0]) - b * y[1]]


def chain(y, t, p):
    return [-p[0] * y[0], p[1] * y[0] * (t > p[2])]


PROGRAMS = {
    "odeint": lambda p: np.sum((odeint(chain, [1, p[1]], T, (p,))[:, 1] - T) ** 2),
    "solve_ivp": lambda p: solve_ivp(pendulum, (0, 5 * p[2]), [1, 0], args=p[:2], **TIGHT).y[0, -1],
    "event": lambda p: solve_ivp(
        lambda t, y: -p[0] * y, (0, 9), [1.0], events=lambda t, y: y[0] - p[1], **TIGHT
    ).t_events[0][0],
    "quad": lambda p: quad(lambda x: np.exp(-p[0] * x * x) * p[1], 0, p[2])[0] ** 2,
    "brentq": lambda p: np.sin(optimize.brentq(lambda x: x**3 + p[0] * x - p[1], 0, 3)),
    "fsolve": lambda p: optimize.fsolve(lambda x, q: x**3 + x - q, np.ones(3), (p,)).sum(),
    "minimize": lambda p: optimize.minimize(
        lambda x: np.sum(np.cosh(x - p) + x**2), np.ones(3)
    ).x.sum(),
}


@pytest.mark.parametrize("transform", [npgrad.grad, npgrad.hessian])
@pytest.mark.parametrize("f", PROGRAMS.values(), ids=PROGRAMS)
def test_replays_agree_with_eager_calls(f, transform):
    eager = transform(f)
    compiled = npgrad.jit(eager)
    for k in range(6):
        p = np.array([0.7, 0.4, 0.9]) * (1 + 0.11 * k)
        np.testing.assert_allclose(compiled(p), eager(p), rtol=1e-6, atol=1e-8)
    assert compiled.stats().replays >= 3


@pytest.mark.parametrize(
    "f",
    [
        lambda a: quad(lambda x, a=a: np.exp(-a * x), 0, np.inf)[0],
        lambda a: quad(partial(lambda x, a: np.exp(-a * x), a=a), 0, np.inf)[0],
        lambda a: quad(lambda x: np.exp(-a * x), 0, a * np.inf)[0],
    ],
)
def test_tracked_defaults_and_infinite_limits(f):
    compiled = npgrad.jit(npgrad.grad(f), strict=True)
    assert [compiled(2.0), compiled(4.0)] == pytest.approx([-1 / 4, -1 / 16])
