"""Without ``jit``, a backward pass that recurs is compiled by the shape of its tape."""

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from npgrad.autodiff import backward
from npgrad.compiler import hot_tapes

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 60, 50))


@pytest.fixture(autouse=True)
def served(monkeypatch):
    """Collect, for each backward pass, whether compiled code ran it."""
    outcomes = []

    def noting(*args):
        reached = hot_tapes.run_compiled(*args)
        outcomes.append(reached is not None)
        return reached

    monkeypatch.setattr(hot_tapes, "COMPILE_WORK", 0)
    monkeypatch.setattr(hot_tapes, "COMPILE_WORK_PER_NODE", 0)
    monkeypatch.setattr(hot_tapes, "_records", OrderedDict())
    monkeypatch.setattr(backward, "shortcuts", [noting])
    return outcomes


def check(served, f, calls):
    """Assert that each gradient equals the uncompiled one. Return which calls ran compiled."""
    results = [npgrad.grad(f)(*args) for args in calls]
    outcomes = served.copy()
    with npgrad.no_compile():
        for got, args in zip(results, calls, strict=True):
            tolerance = 1e-4 if got.dtype == np.float32 else 1e-11
            assert_allclose(got, npgrad.grad(f)(*args), tolerance, tolerance, strict=True)
    assert not any(served[len(outcomes) :])
    return outcomes


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sum(np.tanh(x @ Y.T) ** 2),
        lambda x: np.sum((x[1:] - x[:-1] ** 2) ** 2) + np.max(x, axis=0).sum(),
        lambda x: np.sum(np.where(x > 0, np.exp(x), x) * x[np.argsort(x[:, 0].real)]),
        lambda x: np.sum(abs(np.fft.rfft(x)) ** 2) + np.linalg.slogdet(x.T @ x + np.eye(50))[1],
    ],
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_it_is_compiled_from_the_third_pass_on(served, f, dtype):
    calls = [(RNG.normal(size=X.shape).astype(dtype),) for _ in range(5)]
    assert check(served, f, calls) == [False, False, True, True, True]


def test_numbers_and_outside_arrays_are_read_on_each_pass(served):
    calls = [(X, RNG.normal(), RNG.normal(size=X.shape)) for _ in range(5)]
    assert check(served, lambda x, c, y: np.sum(np.sin(c * x) * y / c), calls)[-1]


@pytest.mark.parametrize(
    ("f", "usual", "other"),
    [
        (lambda x, p: np.sum((x * x + 1) ** p), 2.0, 0.0),
        (lambda x, axis: np.sum(np.cumsum(x[:50], axis) ** 2), 0, 1),
        (lambda x, i: np.sum(np.sin(x[i : i + 30])), 3, 4),
        (lambda x, g: np.sum(g(x) * x), np.sin, np.cos),
        (lambda x, y: np.sum(x * Y * y), Y, X),
        (lambda x, y: np.sum(np.sin(x * y)), Y, np.asfortranarray(Y)),
    ],
)
def test_another_tape_does_not_get_its_code(served, f, usual, other):
    assert check(served, f, [(X, usual)] * 4 + [(X, other)])[3:] == [True, False]


def test_a_gradient_that_is_not_finite_takes_the_masked_pass(served):
    def f(x):
        return np.sum(np.where(x > 0, np.sqrt(abs(x)), 0.0))

    calls = [(X,)] * 4 + [(X * (X > 0),), (X,)]
    assert check(served, f, calls)[3:] == [True, False, True]


def test_it_still_warns(served):
    slopes = npgrad.grad(lambda x: np.sum(np.sqrt(x)))
    for _ in range(4):
        slopes(abs(X))
    assert served[-1]
    with pytest.warns(npgrad.GradientWarning, match="np.sqrt"):
        slopes(X * (X > 0))


def test_a_users_rule_runs_on_each_pass(served):
    double, scales = npgrad.primitive(lambda x: 2 * x), iter(range(5))
    double.defvjp(lambda g, out, x: next(scales) * g)
    assert [npgrad.grad(lambda x: np.sum(double(x)))(X)[0, 0] for _ in range(5)] == [0, 1, 2, 3, 4]


def test_the_backward_style_accumulates_and_frees(served):
    x = npgrad.asarray(X, requires_grad=True)
    for _ in range(5):
        (loss := np.sum(np.sin(x) * Y)).backward()
    assert served[-1]
    assert_allclose(x.grad, 5 * np.cos(X) * Y)
    with pytest.raises(RuntimeError, match="already run"):
        loss.backward()


def test_second_derivatives(served):
    for _ in range(5):
        assert_allclose(npgrad.hvp(lambda x: np.sum(np.sin(x)))(X, Y), -np.sin(X) * Y)


def test_a_cotangent_is_not_overwritten(served):
    _, pull = npgrad.vjp(lambda x: np.exp(x) + x, X)
    for _ in range(5):
        pull(g := Y.copy())
        assert np.array_equal(g, Y)
    assert served[-1]


def test_threads_share_the_code(served):
    slopes = npgrad.grad(lambda x: np.sum(np.sin(x) * x.sum(0)))
    points = [X + i for i in range(40)]
    with ThreadPoolExecutor(4) as threads:
        for x, got in zip(points, threads.map(slopes, points), strict=True):
            assert_allclose(got, np.cos(x) * x.sum(0) + np.sin(x).sum(0), atol=1e-9)
    assert any(served)
