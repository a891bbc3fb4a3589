"""Checks a function against plain NumPy and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad

X = np.array([0.7, 1.3, 0.4])
WEIGHTS = np.cos(np.arange(1.0, 201.0))


def function(body, **names):
    """Build a function of ``x``. ``;;`` separates its lines, and the last is its result."""
    *statements, result = body.split(";;")
    lines = [*(line.removeprefix(" ") for line in statements), f"return {result}"]
    scope = {"np": np, "npgrad": npgrad, **names}
    exec("def f(x):\n" + "".join(f"    {line}\n" for line in lines), scope)
    return scope["f"]


def scalar(f):
    """Return a loss that is not linear in any element of the result."""

    def loss(x):
        y = np.ravel(np.asarray(f(x)))
        return np.sum(WEIGHTS[: y.size] * np.sin(y.real + 0.5 * y.imag))

    return loss


def differences(f, x, step=1e-6):
    return np.array([(f(x + h) - f(x - h)) / (2 * step) for h in step * np.eye(x.size)])


def eager(loss, x=X):
    value, gradient = npgrad.value_and_grad(loss)(x)
    assert_allclose(value, loss(x.copy()), rtol=1e-11, atol=1e-13, equal_nan=False)
    assert_allclose(gradient, differences(loss, x), rtol=1e-5, atol=1e-7, equal_nan=False)


def second_order(loss, x=X):
    want = differences(npgrad.grad(loss), x)
    assert_allclose(npgrad.hessian(loss)(x), want, rtol=1e-5, atol=1e-6, equal_nan=False)


def jitted(loss, x=X):
    compiled = npgrad.jit(npgrad.grad(loss), strict=True)
    # The first calls may fill caches, and find out which arrays change.
    for point in (x, x, x, x, x * 1.01, x[::-1].copy()):
        want = npgrad.grad(loss)(point)
        assert_allclose(compiled(point), want, rtol=1e-9, atol=1e-12, equal_nan=False)
    assert compiled.stats().replays


def uncompiled(loss, x=X):
    np.random.seed(None)
    with pytest.warns(RuntimeWarning, match="runs uncompiled"):
        got = npgrad.jit(npgrad.grad(loss))(x)
    assert_allclose(got, npgrad.grad(loss)(x), rtol=1e-9, atol=1e-12, equal_nan=False)


def backward(loss, x=X):
    leaf = npgrad.asarray(x.copy(), requires_grad=True)
    npgrad.differentiable(loss)(leaf).backward()
    assert_allclose(np.asarray(leaf.grad), npgrad.grad(loss)(x), atol=1e-12, equal_nan=False)


MODES = [eager, second_order, jitted, backward]
