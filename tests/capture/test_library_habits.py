"""Habits of published numerical libraries, each in a few lines of our own."""

import numpy as np
import pytest

import npgrad

X = np.array([0.3, 0.5, 0.2])


def check(f, x=X):
    """The value is NumPy's, and the gradient that of finite differences."""

    def loss(x):
        y = np.ravel(f(x))
        return np.sum(y * np.linspace(1, 2, y.size))

    value, gradient = npgrad.value_and_grad(loss)(x)
    steps = 1e-6 * np.eye(x.size)
    expected = [(loss(x + h) - loss(x - h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(value, loss(x.copy()), rtol=1e-12)
    np.testing.assert_allclose(gradient, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("mode", list(np._CopyMode))
def test_copy_given_as_an_enum(mode):
    def f(x):
        y = 2 * x
        np.array(y, copy=mode)[0] = 0
        return y

    check(f)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (np.polynomial.Polynomial(x) ** 2 + 1).deriv()(X),
        lambda x: np.polynomial.Chebyshev(x, domain=[0, 2]).integ()(X),
        lambda x: np.polynomial.Polynomial.fit(X, x, 1).convert().coef,
        lambda x: np.polynomial.polynomial.polyfromroots(x),
        lambda x: np.r_[0, x, x[0] : x[1] : 4j],
        lambda x: np.c_[x, np.ones(3), x**2],
    ],
)
def test_comprehensions_inside_numpy(f):
    check(f)


def test_array_method_called_by_name():
    def f(x):
        buffer = np.zeros(3)
        buffer[1:] = x[:2]
        buffer.__array__()[0] = x[2]
        return x.__array__() * buffer.__array__(float, copy=True) + x[0].__array__()

    check(f)
