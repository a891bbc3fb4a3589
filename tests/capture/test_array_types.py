"""An array type that computes in its own way is refused. Under ``jit`` alone it just runs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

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
    **{cls.__name__: cls for cls in (Signal, Field, Vector, Operator)},
}
OWN_ARITHMETIC = """
((masked - x) ** 2).sum()
((x - masked) ** 2).sum()
np.subtract(masked, x).sum()
np.multiply(x, masked).mean()
m = masked.copy();; m -= x;; m.sum()
b = np.zeros(3);; b[:] = x;; (masked * b).sum()
np.ma.masked_greater(x, 1).sum()
np.ma.array(x, mask=[0, 1, 0]).mean()
np.ma.dot(masked, x)
(matrix * x[:, None]).sum()
(x + km).sum()
np.add(km, x).sum()
(field * x).sum()
x.view(Field).sum()
x.view(type=Field).sum()
"""


@pytest.mark.parametrize("body", OWN_ARITHMETIC.strip().splitlines())
def test_refused(body):
    with pytest.raises(LOUD):
        npgrad.grad(kit.function(body, **NAMES))(X)


@pytest.mark.filterwarnings("ignore:jit cannot compile")
@pytest.mark.parametrize("body", OWN_ARITHMETIC.strip().splitlines())
def test_jit_gives_the_plain_result(body):
    f = kit.function(body, **NAMES)
    compiled = npgrad.jit(f)
    for x in X, 2 * X:
        assert_allclose(compiled(x), f(x))


@pytest.mark.parametrize("name", ["masked", "km", "field"])
def test_refused_as_an_argument_and_outside_capture(name):
    with pytest.raises(npgrad.NonDifferentiableError, match="special arithmetic"):
        npgrad.grad(np.sum)(NAMES[name])
    with pytest.raises(LOUD):
        npgrad.asarray(X, requires_grad=True) * NAMES[name]


@pytest.mark.parametrize("check", kit.MODES)
@pytest.mark.parametrize(
    "body",
    [
        "signal * x * signal.dt",
        "y = x * 1;; y[:2] = masked[::2];; y",
        "np.array(float(x[0]) * Vector([1.0, 2.0]))",
        "x * Operator()",
    ],
)
def test_right(body, check):
    check(kit.scalar(kit.function(body, **NAMES)))


@pytest.mark.parametrize(
    "question", ["getattr(y, 'dt', 1.0)", "hasattr(y, 'dt')", "isinstance(y, Signal)"]
)
def test_asking_for_a_lost_class(question):
    with pytest.raises(npgrad.GradientLostError, match="loses that class"):
        npgrad.grad(kit.function(f"y = signal * x;; y.sum() * {question}", **NAMES))(X)
