"""Many small solves, whose derivatives are computed in one batch."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.optimize import bisect, brentq, fsolve

import npgrad
from npgrad import GradientWarning, optim
from npgrad.compiler import policy
from npgrad.core.values import live_nodes
from npgrad.solver_support import deferred

ZS = np.linspace(0.5, 2.0, 12)
P = np.array([0.7, 1.3])


@pytest.fixture
def work(monkeypatch):
    """Log the size of each batch, and a 0 for each solve that needs the general rule."""
    done, batch, alone = [], deferred.Batch, deferred.Job._alone
    monkeypatch.setattr(deferred, "Batch", lambda jobs: done.append(len(jobs)) or batch(jobs))
    monkeypatch.setattr(deferred.Job, "_alone", lambda job: done.append(0) or alone(job))
    return done


def integral(f, *limits, **options):
    return quad(f, *limits, **options)[0]


# Each entry is the solve for one data point, and its closed form.
EASY = {
    "a limit for each": (
        lambda p, z: integral(lambda x: p[1] * np.exp(p[0] * x), 0, z),
        lambda p, z: p[1] * np.expm1(p[0] * z) / p[0],
    ),
    "tracked limits": (
        lambda p, z: integral(lambda x: np.exp(x), p[0], p[0] + p[1] * z),
        lambda p, z: np.exp(p[0]) * np.expm1(p[1] * z),
    ),
    "a limit that the integrand reads": (
        lambda p, z: (lambda a: integral(lambda x: (a - x) ** 2 * p[1], 0, a))(p[0] * z),
        lambda p, z: (p[0] * z) ** 3 / 3 * p[1],
    ),
    "arrays that differ": (
        lambda p, z: integral(lambda x, c: np.sum(c * x ** np.arange(2)), 0, 1, args=(p * z,)),
        lambda p, z: z * (p[0] + p[1] / 2),
    ),
    "several panels": (
        lambda p, z: integral(lambda x: p[1] + np.cos(p[0] * z * x), 0, 20),
        lambda p, z: 20 * p[1] + np.sin(20 * p[0] * z) / (p[0] * z),
    ),
    "to infinity": (
        lambda p, z: integral(lambda x: p[1] * np.exp(-p[0] * z * x), 1, np.inf),
        lambda p, z: p[1] * np.exp(-p[0] * z) / (p[0] * z),
    ),
    "a tail that overflows": (
        lambda p, z: integral(lambda x: p[1] * x**3 / np.expm1(x * p[0] * z), 0, np.inf),
        lambda p, z: p[1] * np.pi**4 / 15 / (p[0] * z) ** 4,
    ),
    "a root on a branch": (
        lambda p, z: brentq(lambda x: (p[0] * x if x > 0 else x) - p[1] * z, -9, 9),
        lambda p, z: p[1] * z / p[0],
    ),
    "a root": (
        lambda p, z: brentq(lambda x: p[0] * np.exp(x) - p[1] * z, -9, 9),
        lambda p, z: np.log(p[1] * z / p[0]),
    ),
    "a system": (
        lambda p, z: fsolve(lambda x: [x[0] ** 2 - p[0] * z, x[1] - p[1] * x[0]], [1, 1])[1],
        lambda p, z: p[1] * np.sqrt(p[0] * z),
    ),
}
HARD = {
    "a singular derivative": (
        lambda p, z: integral(lambda x: p[1] * x ** (p[0] - 0.7), 0, z),
        lambda p, z: p[1] * z ** (p[0] + 0.3) / (p[0] + 0.3),
    ),
    "a singular derivative and a tracked limit": (
        lambda p, z: integral(lambda x: x ** (p[0] - 0.7), 0, z * p[1]),
        lambda p, z: (z * p[1]) ** (p[0] + 0.3) / (p[0] + 0.3),
    ),
    "a steep step whose height is 0": (
        lambda p, z: integral(lambda x: p[1] + (p[0] - 0.7) * np.tanh(1e5 * (x - 0.2)), 0, z),
        lambda p, z: p[1] * z + (p[0] - 0.7) * (z - 0.4),
    ),
    "a narrow pulse whose height is 0": (
        lambda p, z: integral(
            lambda x: p[1] + (p[0] - 0.7) * np.exp(-((x - 0.2) ** 2) * 1e4), 0, z
        ),
        lambda p, z: p[1] * z + (p[0] - 0.7) * np.sqrt(np.pi) / 100,
    ),
    "a loose root": (
        lambda p, z: brentq(lambda x: p[0] * np.exp(x) - p[1] * z, -9, 9, xtol=1e-2),
        lambda p, z: np.log(p[1] * z / p[0]),
    ),
}


def for_each(f):
    return lambda p: np.array([f(p, z) for z in ZS])


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("name", EASY | HARD)
def test_the_derivatives_in_both_modes(name, work):
    f, exact = map(for_each, (EASY | HARD)[name])
    want = npgrad.jacobian(exact)(P)
    value, pull = npgrad.vjp(f, P)
    np.testing.assert_array_equal(value, f(P))
    assert not work
    np.testing.assert_allclose(pull(ZS)[0], ZS @ want, rtol=1e-7)
    assert max(work) > 1 and (0 in work) == (name in HARD)
    np.testing.assert_allclose(npgrad.jacobian(f)(P), want, rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(npgrad.jvp(f, (P,), (P,))[1], want @ P, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("solves", [1, 8])
@pytest.mark.parametrize(
    ("f", "p", "slope"),
    [
        (lambda p: brentq(lambda x: max(x, -1) ** 3 + np.exp(x) - p, -0.5, 9), 1.0, 1),
        (lambda p: brentq(lambda x: x**1.5 - p, 0, 9, xtol=1e-3), 8.0, 1 / 3),
        (lambda p: brentq(lambda x: x**3 - 0 * p, -1, 9, maxiter=900), 1.0, 0),
        (lambda p: bisect(lambda x: max(x - 1, 10 * x - 10) - p, -5, 5.3, xtol=1e-2), 1e-3, 0.1),
        (lambda p: integral(lambda x: 2 + np.tanh(1e6 * (x - p)), 0, 1), 1e-3, -2),
        (lambda p: integral(lambda x: 2 + np.tanh(1e6 * (x - p)), 0, 1), 0.5, -2),
        (lambda p: integral(lambda x: 2 + np.tanh(1e6 * (x - p)), 0, 1), 0.0, -1),
        (lambda p: integral(lambda x: 2 + np.arctan(1 / (x - p)), 0, 1), 1e-3, -2.355695),
        (lambda p: integral(lambda x: np.arctan(1 / (x - p + 1e-12)) + 2, 0, 1), 0.5, -2.214297),
        (lambda p: integral(lambda x: (np.exp(x) - 1) / x, p, 1), 0.0, -1),
        (lambda p: integral(lambda x: (1 - np.cos(x)) / x**2, -1, p), 0.0, 0.5),
        (lambda p: integral(lambda x: np.log(1 + x) / x * np.exp(-x), p, np.inf), 0.0, -1),
    ],
)
def test_features_that_the_solver_has_stepped_over(f, p, slope, solves):
    found = npgrad.grad(lambda p: [f(p) for _ in range(solves)][-1])(p)
    assert found == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize(
    ("f", "p"),
    [
        (lambda p: brentq(lambda x: x + (5.0 if x > 1000 else 0.0) - p, 0, 5000), 1002.0),
        (lambda p: integral(lambda x: np.sqrt(p * x) * np.exp(-x), 0, np.inf), 0.0),
    ],
)
def test_a_late_solve_warns_as_the_first_would(f, p):
    with pytest.warns(GradientWarning):
        npgrad.grad(lambda p: [f(p) for _ in range(8)][-1])(p)


def test_a_later_write_does_not_reach_the_derivative():
    def total(p):
        weights = np.ones(100)
        found = sum(integral(lambda x: np.exp(p[0] * x * weights).mean(), 0, z) for z in ZS)
        weights[:] = 0
        return found

    want = npgrad.grad(lambda p: np.sum(np.expm1(p[0] * ZS) / p[0]))(P)
    np.testing.assert_allclose(npgrad.grad(total)(P), want)


@pytest.mark.parametrize("transform", [npgrad.grad, lambda f: lambda p: npgrad.jvp(f, (p,), (p,))])
def test_a_caveat_warns_only_if_that_result_is_used(transform):
    def total(p, skipped):
        roots = np.array([brentq(lambda x, z: x + (x > 1) - z * p[0], -5, 5, (z,)) for z in ZS])
        return np.sum(np.where(ZS * 0.7 > skipped, 0, roots))

    transform(lambda p: total(p, 1))(P)
    with pytest.warns(GradientWarning, match=r"brentq at .*test_deferred_solves.* a jump"):
        transform(lambda p: total(p, 9))(P)


def test_threads_share_a_batch():
    solve, exact = EASY["a limit for each"]

    def total(p):
        with ThreadPoolExecutor(3) as pool:
            return sum(pool.map(lambda z: solve(p, z), np.tile(ZS, 5)))

    want = 5 * npgrad.jacobian(for_each(exact))(P).sum(axis=0)
    np.testing.assert_allclose(npgrad.grad(total)(P), want)


def test_no_job_waits_for_the_cycle_collector():
    gc.collect()
    gc.disable()
    try:
        npgrad.grad(lambda p: for_each(EASY["a root"][0])(p)[-1])(P)
        assert not any(type(x) is deferred.Job for x in gc.get_objects())
    finally:
        gc.enable()


def test_a_long_fit_keeps_its_batches(work, monkeypatch):
    monkeypatch.setattr(policy, "STARTUP_WORK", 1)

    def loss(p):
        return np.sum(for_each(EASY["a limit for each"][0])(p) ** 2) + np.sum((p - 1) ** 4)

    fit = optim.minimize(loss, P, method="CG", options={"gtol": 0, "maxiter": 60})
    assert fit.nfev > 2 * policy.TRACE_CALLS
    assert len(work) >= fit.njev - 1 and min(work) > 1


def test_the_check_of_a_fit_makes_plain_calls():
    are_tracked = []

    def loss(p):
        are_tracked.append(bool(live_nodes(p)))
        return np.sum(for_each(EASY["a limit for each"][0])(p) ** 2) + np.sum((p - 1) ** 2)

    fit = optim.minimize(loss, P, method="L-BFGS-B")
    assert sum(are_tracked) == fit.njev < len(are_tracked)
