"""Functions that capture cannot enter get rules from ``register`` and ``defvjp_numeric``."""

import functools
import math

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from tests.capture import kit
from tests.capture.kit import X


def opaque(f):
    """Wrap ``f`` so that it accepts no tracked value, like compiled code."""
    return lambda *args: f(*[np.frombuffer(np.asarray(a).tobytes()) for a in args])


def smooth(x):
    return np.array([np.sin(x[0]) * x[1], np.exp(x[2] * x[0])])


class Box:
    def __call__(self, x):
        return opaque(np.sin)(x)

    def method(self, x):
        return self(x)


@pytest.mark.parametrize("check", kit.MODES)
@pytest.mark.parametrize(
    "make", [lambda: opaque(np.sin), lambda: numba.njit(lambda x: np.sin(x)), Box]
)
def test_register(make, check):
    fn = make()
    npgrad.primitive(fn).defvjp(lambda g, out, x: g * np.cos(x)).register()
    program = "b = np.zeros(3);; b[:] = x;; fn(x) + fn(b) + partial(fn, x)() + fn(np.ones(3))"
    check(kit.scalar(kit.function(program, fn=fn, partial=functools.partial)))


def test_register_a_bound_method():
    box = Box()
    npgrad.primitive(box.method).defvjp_numeric().register()
    kit.eager(lambda x: box.method(x).sum())


def test_differences_are_never_used_unasked():
    with pytest.raises(npgrad.NonDifferentiableError):
        npgrad.grad(lambda x: npgrad.primitive(smooth)(x).sum())(X)


@pytest.mark.parametrize(
    "derive, tolerance",
    [
        (lambda f: npgrad.jacobian(f)(X), 1e-9),
        (lambda f: npgrad.jvp(f, (X,), (X[::-1],))[1], 1e-9),
        (lambda f: npgrad.hessian(lambda x: f(x) @ f(x))(X), 1e-5),
        (lambda f: npgrad.jit(npgrad.grad(lambda x: f(x).sum()))(X), 1e-9),
    ],
)
def test_numeric_rule(derive, tolerance):
    op = npgrad.primitive(opaque(smooth)).defvjp_numeric()
    assert_allclose(derive(op), derive(smooth), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "f, x",
    [
        (lambda x: np.log(x), [1e-12, 1.0, 1e12]),
        (lambda x: np.sin(x[0] * 1e8) * x[1] ** 2, [2e-8, 3e9]),
        (lambda x: np.exp(x), [0.0, 1e-20, 1e-3]),
        (lambda x: np.array([np.exp(x[0]), 3 * x[0]]), [1e-13]),
        (lambda x: np.array([np.log(x[0]), 1.0]), [1e-9]),
        (lambda x: np.sin(x), [1e4]),
        (lambda x: np.tanh(x * 1e7), [0.0]),
        (lambda x: 1 + 1e-3 * np.sqrt(x), [1e-6]),
    ],
)
def test_numeric_rule_on_a_badly_scaled_function(f, x):
    op, x = npgrad.primitive(opaque(f)).defvjp_numeric(), np.array(x)
    assert_allclose(npgrad.jacobian(op)(x), npgrad.jacobian(f)(x), rtol=1e-5)


def test_numeric_rule_for_complex_arguments_and_several_results():
    def f(z, t):
        return abs(z) * t, z * math.sin(t)

    def gradient(f):
        return npgrad.grad(lambda z, t: f(z, t)[0] + f(z, t)[1].imag, (0, 1))(1 + 2j, 0.3)

    assert_allclose(gradient(npgrad.primitive(f).defvjp_numeric()), gradient(f), rtol=1e-8)
