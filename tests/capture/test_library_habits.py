"""Habits of published numerical libraries, each in a few lines of our own."""

import numpy as np
import pandas as pd
import pytest
import scipy
import scipy.linalg
import scipy.ndimage
import scipy.sparse
from numpy.lib.stride_tricks import as_strided
from scipy.spatial.transform import Rotation

import npgrad
from tests.capture.kit import jitted

X = np.array([0.3, 0.5, 0.2])


def check(f, x=X):
    """Check the value against NumPy, and the gradient against finite differences."""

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


def test_as_strided_is_a_view():
    def f(x):
        y = np.concatenate([x, x**2])
        windows = as_strided(y[2:], (3, 4), (-8, 8))
        y[3] *= x[1]
        as_strided(y, (2,), (16,))[1] = np.sin(x[0])
        return windows**2

    check(f)
    check(scipy.linalg.toeplitz)
    npgrad.check_grads(f, X)
    compiled = npgrad.jit(npgrad.jacobian(f))
    for x in (X, X + 1):
        np.testing.assert_allclose(compiled(x), npgrad.jacobian(f)(x))


def test_as_strided_between_elements_is_refused():
    with pytest.raises(npgrad.GradientLostError, match="as_strided"):
        npgrad.grad(lambda x: as_strided(x, (2,), (4,)).sum())(X)


class Signal:
    def __setattr__(self, name, value):
        super().__setattr__(name, value)

    @property
    def samples(self):
        return self._samples

    @samples.setter
    def samples(self, value):
        self._samples = np.asarray(value, float)


def test_a_setter_behind_setattr():
    signal = Signal()

    def f(x):
        signal.samples = x
        object.__setattr__(signal, "samples", signal.samples**2)
        return signal.samples

    check(f)
    npgrad.grad(lambda x: f(x).sum())(X)
    assert type(signal.samples) is np.ndarray


def test_a_fortran_routine_is_named():
    with pytest.raises(npgrad.GradientLostError, match="passed to dnrm2"):
        npgrad.grad(lambda x: scipy.linalg.blas.dnrm2(x))(X)


def test_scipys_cython_modules_compile_though_their_names_leave_out_the_package():
    def loss(x):
        matrix = scipy.sparse.lil_array((3, 3))
        matrix[0, 1] = scipy.ndimage.label([1, 0, 1])[1]
        return np.sum((matrix.toarray() @ x) ** 2)

    jitted(loss, X)


SERIES = pd.Series([1.0, 2.0, 4.0], index=list("abc"))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: pd.Series(x**2, index=list("cab"), name="y") * SERIES,
        lambda x: pd.Series(x[0], SERIES.index),
        lambda x: pd.Series({"b": x[0], "a": 2.0}),
        lambda x: pd.Series(SERIES * x, index=list("cbz")).sum(),
        lambda x: pd.DataFrame(np.outer(x, x), columns=list("uvw"))["v"],
        lambda x: pd.DataFrame({"u": x, "v": SERIES * x[0], "w": SERIES[::-1]}).std(),
        lambda x: pd.DataFrame(data={"u": SERIES * x, "v": (SERIES * x)[::-1]}),
        lambda x: pd.DataFrame([SERIES * x, (SERIES * x)[::-1], SERIES[::-1]]),
        lambda x: x if isinstance(SERIES * x, pd.Series) else -x,
        lambda x: x if type(SERIES * x) is pd.Series else -x,
    ],
)
def test_results_wrapped_in_a_table(f):
    check(f)


@pytest.mark.parametrize("copy", [None, False, True])
def test_a_series_shares_memory_as_pandas_does(copy):
    def f(x):
        buffer = np.zeros(3)
        buffer[:] = x
        series = pd.Series(buffer, copy=copy)
        buffer[0] = x[1] ** 2
        return series

    check(f)


def test_a_fallback_does_not_hide_a_refused_operand():
    def f(x):
        try:
            return np.sum(scipy.linalg.solve(np.eye(3), x * np.ma.array(X, mask=[0, 1, 0])))
        except TypeError:
            return np.sum(x)

    with pytest.raises(npgrad.NonDifferentiableError, match="MaskedArray"):
        npgrad.grad(f)(X)


@pytest.mark.skipif(np.lib.NumpyVersion(scipy.__version__) < "1.17.0", reason="has no rules")
def test_an_array_that_cython_allocated_and_that_is_its_own_base():
    def f(x):
        return (Rotation.from_euler("xyz", x) * Rotation.from_rotvec([0.1, 0.2, 0.3])).as_rotvec()

    npgrad.check_grads(f, np.array([0.1, 0.5, 0.2]), order=1)
