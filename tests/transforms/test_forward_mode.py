"""``jvp`` in constant memory, and Jacobians from batches of directions."""

import math
import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize

import npgrad
from npgrad.core.values import on_host
from npgrad.transforms import batched_passes
from tests.device import standin
from tests.transforms.kit import dense_jacobians, failed_attempts, forgetful_jvp

X, V = np.array([0.7, 1.3, 0.4]), np.array([1.0, -2.0, 0.5])


def diffuses(k, steps):
    u = np.sin(np.linspace(0, np.pi, 2000))
    for _ in range(steps):
        u[1:-1] = u[1:-1] + k * np.tanh(u[2:] - 2 * u[1:-1] + u[:-2])
    return u


def swings(k, steps):
    angle, speed = 1.0, 0.0
    for _ in range(steps):
        speed -= 0.01 * k * math.sin(angle)
        angle += 0.01 * speed
    return angle


def peak_memory(f, steps):
    tracemalloc.start()
    try:
        npgrad.jvp(lambda k: f(k, steps), (0.2,), (1.0,))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("f", "steps"), [(diffuses, 40), (swings, 200)])
def test_memory_does_not_grow_with_the_steps(f, steps):
    with npgrad.no_compile():
        peak_memory(f, steps)
        # The peak varies by a window of remembered operations. A tape would grow eightfold.
        assert peak_memory(f, 8 * steps) < 2 * peak_memory(f, steps)


def test_a_compiled_loop_keeps_no_tape():
    peak_memory(diffuses, 200)
    assert peak_memory(diffuses, 3000) < 2e6  # A tape would take 48 MB.


def fills(x):
    out = np.zeros(6)
    for i in range(1, 5):
        old = out[i - 1 : i + 1]
        out[i] = x[i % 3] * (old.sum() + 1)
        out[::-1][i] += old[1] ** 2
    return out


def solves(x):
    root = optimize.brentq(lambda r: r**3 + x[0] * r - x[1] * np.exp(x[2]), 0, 9)
    path = integrate.solve_ivp(lambda t, y: -root * y, (0, 1), x * x, rtol=1e-10, atol=1e-12)
    return np.sin(path.y[:, -1]) * root


def uses_one_eigenvector(x):
    w, v = np.linalg.eigh(np.diag([1.0, 1.0, 5.0]) + np.outer([0, 0, 1], [0, 0, x[0]]))
    return np.cos(v[:, 2] ** 2 * w[2] * x) * 2 + 1


PROGRAMS = [
    fills,
    solves,
    uses_one_eigenvector,
    lambda x: np.sqrt(np.maximum(x - 0.5, 0)) * 2 + 1,
    lambda x: np.sqrt(np.concatenate([x, np.zeros(2)])) * 2 + 1,
    lambda x: np.where(x > 0.5, np.log(np.abs(x - 0.4) + (x > 9)), 0.0) * 2 + 1,
    lambda x: np.abs(np.fft.fft(x * np.exp(1j * x))) + 1,
    lambda x: npgrad.checkpoint(fills)(npgrad.jit(np.cos)(x * 2)) + 1,
    npgrad.grad(lambda x: np.sum(fills(x) ** 2)),
    lambda x: forgetful_jvp(fills, (x,), (x,))[1],
    lambda x: np.array([swings(x[0], 500) * x[1], swings(x[2], 300)]),
]


@pytest.mark.parametrize("f", PROGRAMS)
def test_all_ways_agree(f):
    with np.errstate(all="ignore"), failed_attempts() as failures:
        value, pullback = npgrad.vjp(f, X)
        expected = np.stack([pullback(g)[0] for g in np.eye(len(value))])
        for matrix in dense_jacobians(f, X):
            assert_allclose(matrix, expected, rtol=1e-8, atol=1e-12)
        for jvp in npgrad.jvp, forgetful_jvp, forgetful_jvp:
            assert_allclose(jvp(f, (X,), (V,))[1], expected @ V, rtol=1e-8, atol=1e-12)
    assert failures == []


def test_reverse_over_forward():
    def loss(x):
        return np.sum(np.sin(fills(x)))

    found = npgrad.grad(lambda x: forgetful_jvp(loss, (x,), (V,))[1])(X)
    assert_allclose(found, npgrad.hvp(loss)(X, V))


def much_later(y):
    for _ in range(9):
        y = y * 1.0
    return y


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: np.sqrt(much_later((x - 0.7) ** 2)), r"first became so in np.sqrt at .*mode.py"),
        (lambda x: x if much_later(x - 0.7) == 0 else 2 * x, "exactly equal"),
        (npgrad.grad(lambda x: np.abs(x - 0.7)), "at a kink"),
    ],
)
def test_what_was_forgotten_still_warns(f, message):
    with pytest.warns(npgrad.GradientWarning, match=message):
        forgetful_jvp(lambda x: much_later(f(x)), (0.7,), (1.0,))


def test_equal_values_that_move_together_are_no_tie():
    def f(x):
        nothing = much_later(x - x * 1.0)
        return x if nothing == 0 else 2 * x

    with warnings.catch_warnings(action="error"):
        assert forgetful_jvp(f, (0.7,), (1.0,))[1] == 1


def test_a_missing_derivative_matters_only_if_it_is_used():
    lacking = npgrad.primitive(np.cos)
    assert forgetful_jvp(lambda x: (lacking(x), much_later(x))[1], (0.7,), (1.0,))[1] == 1
    with pytest.raises(npgrad.NonDifferentiableError, match="no rules yet"):
        forgetful_jvp(lambda x: much_later(lacking(x)), (0.7,), (1.0,))


def test_a_tangent_is_private():
    v = V.copy()
    first, second = npgrad.jvp(lambda x: (x, x + 1), (X,), (v,))[1]
    assert not (np.shares_memory(first, v) or np.shares_memory(first, second))


def test_forgetting_on_the_stand_in():
    f = PROGRAMS[3]
    found = forgetful_jvp(f, (standin.put(X),), (standin.put(V),))[1]
    assert_allclose(on_host(found), npgrad.jacobian(f)(X) @ V)


def tall(x):
    return np.sin(np.outer(np.arange(9), x)).ravel() * np.sum(x)


def wide(x):
    return np.cumsum(x**2)[::2] * x[0]


@pytest.mark.parametrize("f", [tall, wide])
@pytest.mark.parametrize("alive", [1, 900, 3000])
def test_chunks_of_any_size(f, alive, monkeypatch):
    x = np.linspace(1, 2, 23)
    expected = [npgrad.jacobian(f)(x + shift) for shift in range(3)]
    monkeypatch.setattr(batched_passes, "MAX_ALIVE", alive)
    compiled = npgrad.jit(npgrad.jacobian(f), strict=True)
    assert_allclose(npgrad.jacobian(f)(x), expected[0], atol=1e-12)
    assert_allclose([compiled(x + shift) for shift in range(3)], expected, atol=1e-11)
    assert compiled.stats().replays == 2


def test_chunks_bound_the_memory():
    x = np.linspace(0, 1, 400)
    tracemalloc.start()
    try:
        npgrad.hessian(lambda x: np.sum(np.cos(x[:, None] - x)))(x)
        assert tracemalloc.get_traced_memory()[1] < 100e6  # All directions at once take 512 MB.
    finally:
        tracemalloc.stop()


def test_a_users_rule_gets_one_plain_direction():
    seen = []
    triple = npgrad.primitive(lambda x: 3 * x).defvjp(lambda g, out, x: seen.append(g) or 3 * g)
    assert_allclose(npgrad.jacobian(triple)(X), 3 * np.eye(3))
    assert [(type(g), g.shape) for g in seen] == [(np.ndarray, (3,))] * 3


def takes_then_overwrites(x):
    i, y = np.argmax(x), np.outer(x, x)
    y[0] = x[::-1]
    row, element = y[i] + 1, y[i, 0]
    y[i] = 0.0
    y[i, 1] = x[0] * x[1]
    return np.concatenate([y.ravel(), row * element])


@pytest.mark.parametrize("rows", [slice(None), slice(-2, None)], ids=["forward", "backward"])
@pytest.mark.parametrize("derive", [npgrad.jacobian, npgrad.hessian])
def test_a_read_by_a_traced_int_does_not_see_a_later_write(rows, derive):
    def f(x):
        y = takes_then_overwrites(x)[rows]
        return np.sum(y**2) if derive is npgrad.hessian else y

    x = np.array([1.0, 2.0, 3.0])
    assert_allclose(npgrad.jit(derive(f))(x), derive(f)(x))
    assert_allclose(npgrad.vmap(derive(f))(x[None])[0], derive(f)(x))


def test_a_rule_that_clips_its_cotangent_is_transposed_at_zero():
    clipped = npgrad.primitive(lambda x: x.copy()).defvjp(lambda g, out, x: np.clip(g, -0.5, 0.5))
    assert_allclose(npgrad.jvp(lambda x: clipped(x) / 10, (np.ones(2),), (np.ones(2),))[1], 0.1)
