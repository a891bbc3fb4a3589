"""Ways off the tape that NumPy's protocols never see."""

import math

import numpy as np
import pytest
from scipy import integrate

import npgrad
from tests.integration.traps import check

pytestmark = pytest.mark.capture


def test_zeros_then_assign():
    def f(x):
        out = np.zeros(3)
        out[0] = x[0] * x[1]
        out[1:] = x**2
        return np.sum(out) + x[0]

    check.grad(f, [2.0, 5.0], [10.0, 12.0])


def test_zeros_filled_by_a_callee_through_a_view():
    def deposit(target, amount):
        target += amount

    def f(x):
        grid = np.zeros((2, 2))
        deposit(grid[1], x * x)
        return np.sum(grid) + x[0]

    check.grad(f, [2.0, 5.0], [5.0, 10.0])


def test_array_of_tracked_scalars():
    def f(x):
        m = np.array([[x[0], 1.0], [x[1] ** 2, x[0]]], dtype=float)
        return np.trace(m @ m) + x[1]

    check.grad(f, [2.0, 3.0], [8.0, 13.0])


def test_math_module():
    check.grad(lambda x: x[0] * math.sqrt(x[1]), [3.0, 4.0], [2.0, 0.75])


def test_float_of_an_intermediate():
    check.grad(lambda x: x[0] / float(np.sum(x)), [1.0, 3.0], [3 / 16, -1 / 16])


def test_asarray_and_a_plain_arrays_dot_method():
    w = np.array([2.0, -1.0])
    check.grad(lambda x: w.dot(np.asarray(x, dtype=float)) + x[0], [1.0, 1.0], [3, -1])


def test_isinstance_takes_the_same_branch():
    def f(x):
        count = len(x) if isinstance(x, np.ndarray) else 1
        return np.sum(x * x) / count

    check.grad(f, [3.0, 5.0], [3.0, 5.0])


def test_a_python_float_does_not_widen_float32():
    def f(x):
        y = float(x[0]) * np.ones(2, np.float32)
        return x[0] * y.itemsize

    check.grad(f, [3.0], [4.0])


def test_compiled_integrator_calls_back():
    def f(a):
        return a + integrate.quad(lambda t: a * a * t, 0.0, 2.0)[0]

    assert npgrad.grad(f)(3.0) == pytest.approx(13)
