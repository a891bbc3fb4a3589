"""Subclasses of ndarray and objects with array protocols, against NumPy on plain values."""

import copy
import math
from collections import UserList

import numpy as np
import pytest
from scipy import sparse

import npgrad
from tests.capture import kit
from tests.capture.kit import X

LOUD = (npgrad.GradientLostError, npgrad.NonDifferentiableError)


class Signal(np.ndarray):
    def __array_finalize__(self, source):
        self.dt = getattr(source, "dt", 0.5)


class Kilometres(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        plain = [1000 * np.asarray(x) if isinstance(x, Kilometres) else x for x in inputs]
        return getattr(ufunc, method)(*plain, **kwargs)


class Field(np.ndarray):
    def sum(self):
        return 0.5 * np.asarray(self).sum()


class Slotted(np.ndarray):
    __slots__ = ("gain",)

    def __array_finalize__(self, source):
        self.gain = getattr(source, "gain", 2.0)


class Box:
    def __init__(self, sides):
        self.sides = sides

    def __array__(self, dtype=None, copy=None):
        return np.array(self.sides, dtype) * 2


class Wrapping(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, data):
        self.data = data

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        buffer = np.zeros(3)
        buffer[:] = getattr(ufunc, method)(*[getattr(x, "inside", x) for x in inputs], **kwargs)
        return Wrapping(buffer)

    def __array_function__(self, func, types, args, kwargs):
        return math.exp(func(self.data, *args[1:], **kwargs))

    inside = property(lambda self: self.data)


class Vector(tuple):
    def __rmul__(self, k):
        return Vector(2 * k * item for item in self)


class Operator:
    __array_priority__ = 10

    def __array__(self, dtype=None, copy=None):
        return np.ones(3)

    def __rmul__(self, x):
        return x[::-1] * 7


NAMES = {
    "masked": np.ma.masked_invalid([1.0, np.nan, 3.0]),
    "matrix": np.ones((3, 3)).view(np.matrix),
    "km": np.ones(3).view(Kilometres),
    "field": np.ones(3).view(Field),
    "signal": np.ones(3).view(Signal),
    "grid": np.ma.masked_greater(np.arange(1.0, 7.0).reshape(2, 3), 5),
    **{cls.__name__: cls for cls in (Signal, Field, Vector, Operator, Slotted, Box, Wrapping)},
    **{"UserList": UserList, "copy": copy, "math": math, "ma": np.ma, "sparse": sparse},
}
PROGRAMS = """
((masked - x) ** 2).sum() + ((x - masked) ** 2).mean()
np.subtract(masked, x).sum() + np.multiply(x, masked).mean() + (x[0] * masked).std()
m = masked.copy();; m -= x;; m *= x[0];; m /= x;; m.filled(0)
y = x * 1;; y += masked.filled(2);; y[:2] = masked[::2];; y
b = np.zeros(3);; b[:] = x;; (masked * b).sum() + ma.array(b).sum()
ma.masked_greater(x, 1).sum()
((ma.array([1.0, 2, 3]) - x) ** 2).mean() + ma.array(x).std() + np.median(x.view(Signal))
np.percentile(x.view(Field), 40) * np.linspace(x.view(Signal), 5, 3)
ma.masked_where(x < 0.5, x).max() + ma.masked_inside(x, 0, 0.5).prod()
ma.array(x, mask=[0, 1, 0]).mean() + ma.dot(masked, x) + ma.average(masked * x, weights=x)
ma.log(x - 0.5).sum() + np.sqrt(ma.array(x - 0.5)).sum() + (1 / ma.array(np.floor(x) * x)).sum()
m = grid * x;; [*m.sum(0), *m.mean(1), m.var(), m.min(), ma.median(m), *m.compressed(), m.count()]
m = grid ** x;; [*m.cumsum().filled(0), *m.T[0], m[0, 1], *ma.sort(m, axis=None)[:5], m.argmax()]
m = grid * x;; m[0, 0] = ma.masked;; m[1, 2] = x[0];; m[m > 3] = x[1];; m.filled(x[2])
m = grid * x;; ma.concatenate([m, m.anom()]).filled(0)
m = grid * x;; ma.vstack([m, ma.where(m > 2, m, x)]).filled(1)
m = grid * x;; [np.sum(m), np.mean(m), np.max(m), *np.diff(m).filled(0).ravel(), np.ptp(m[0])]
m = grid * x;; ma.maximum(m, 2).filled(0) + ma.clip(m, 1, 3).filled(0) + abs(-m).data + m.round(1)
m = grid * x;; ma.cov(m).filled(0) + ma.corrcoef(m).filled(0) + ma.dot(m, m.T)
m = grid * x;; [v for v in m.ravel() if v is not ma.masked] + m[0].tolist() + [float(m[0, 0])]
m = ma.masked_invalid(x * [1, np.nan, 2]);; ma.fix_invalid(m, fill_value=0).data + ma.getdata(m)[0]
m = ma.zeros(3);; m[:] = x;; m.mask = [0, 0, 1];; copy.deepcopy(m).filled(0) + ma.asarray(x)
ma.polyfit(np.arange(6.0), (grid * x).ravel(), 1) + ma.apply_along_axis(ma.sum, 1, grid * x)
(matrix * x[:, None]).sum() + x * matrix + x @ np.asmatrix(np.outer(x, x))
m = np.matrix([[1, x[0]], [x[1], 2]]);; m.I * m.T + m**2 + m**-1 - m.H + np.multiply(m, m)
m = np.asmatrix(np.outer(x, x**2));; [*m.sum(0).A1, *m.mean(1).flat, m[1][0, 2], *m[:, 0].T.A[0]]
m = np.matrix(np.diag(x));; m *= matrix;; np.linalg.solve(m + np.eye(3), matrix[0].T) * matrix[0]
m = np.matrix(x);; np.vstack([m, m]) * np.bmat([[m.T, m.T]]) + np.linalg.det(np.diagflat(m))
m = sparse.diags(x).todense();; x * m * m + x @ sparse.diags(x).sum(axis=1) + np.sum(m, axis=0)
(x + km).sum() + np.add(km, x).sum()
(field * x).sum() + x.view(Field).sum() + x.view(type=Field).sum()
signal * x * signal.dt
y = signal * x;; y * y[1:].dt * hasattr(y, 'dt') * isinstance(y, Signal) * (type(y.sum()) is Signal)
y = x.view(Signal);; y.dt = x[0];; np.sin(y).dt * np.array(y, subok=True).dt * y.copy().T.dt * y
y = x * 1;; z = y.view(Signal);; z[0] = x[1] ** 2;; y[1] = 5;; z *= x;; y + z
y = x.view(Signal);; [np.linalg.norm(y), *np.convolve(y, y), *np.fft.fft(y)]
y = x.view(Slotted);; y.gain = x[1];; (y * 2).gain * y
np.asarray(Box(x)) + np.sin(Box(x)) + x * Box(x) + np.ones(3) * Box([x[0], 1, 2]) + np.sum(Box(x))
b = np.zeros(3);; b[:] = Box(x);; np.dot(Box(b), x) + np.array([Box(x), x]) + np.stack([Box(x)])
(x * Wrapping(x) + 1).data * np.sum(np.sin(Wrapping(x)))
np.array(UserList([x[0], x[1]])) * np.mean(UserList(x))
np.array(float(x[0]) * Vector([1.0, 2.0]))
x * Operator()
""".strip().splitlines()

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore:invalid value")


@pytest.mark.parametrize("check", kit.MODES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_program(program, check):
    check(kit.scalar(kit.function(program, **NAMES)))


@pytest.mark.parametrize("name", ["masked", "km", "field"])
def test_refused_outside_capture(name):
    with pytest.raises(npgrad.NonDifferentiableError, match="npgrad.differentiable"):
        npgrad.asarray(X, requires_grad=True) * NAMES[name]
