"""Places where a value could be read, or a gradient dropped, out of capture's sight."""

import collections
import dataclasses
import functools
import heapq
import inspect
import json
import pickle
import threading
import types

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import npgrad

X = np.array([0.7, 1.3, 2.1])


def filled(x):
    buffer = np.zeros(x.shape)
    buffer[:] = x
    return buffer


def cached_recursion(x):
    b = filled(x)

    @functools.cache
    def best(i):
        return 0.0 if i < 0 else max(best(i - 1), b[i] + best(i - 2))

    return best(2)


def in_a_thread(x):
    b, found = filled(x), []
    thread = threading.Thread(target=lambda: found.append(np.nansum(b * b)))
    thread.start()
    thread.join()
    return found[0]


class Wrapped:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def largest_row(x):
    b = filled(x[:, None])
    return x[max(range(3), key=lambda i: b[i])] * sorted(b)[-1][0]


def written_through_a_pointer(x):
    data = np.ones(20_000)
    pointer = np.ctypeslib.as_ctypes(data)
    y = (x[0] * data)[5]
    pointer[5] = 9.0
    return y


@pytest.mark.parametrize(
    "f",
    [
        cached_recursion,
        in_a_thread,
        largest_row,
        written_through_a_pointer,
        lambda x: np.nansum(Wrapped(filled(x))),
        lambda x: np.nansum(collections.UserList([filled(x)])),
        lambda x: (lambda b: x[heapq.nlargest(1, range(3), key=lambda i: b[i])[0]])(filled(x)),
        lambda x: x[0] * (2 if hasattr(float(x[0]), "shape") else 3),
        lambda x: x[int(np.argmax(x * pd.Series([np.nan, 1.0, 2.0])))],
        lambda x: (x * pd.Series([1.0, 2.0, 3.0])).clip(upper=pd.Series([np.nan, 1, 9])).sum(),
    ],
)
def test_right(f):
    assert npgrad.value_and_grad(f)(X)[0] == pytest.approx(f(X))
    npgrad.check_grads(f, X, order=1)


def swallowed(x):
    try:
        return (x * np.array(["1", "2", "3"])).sum()
    except TypeError:
        return 0.0


def by_closure(x):
    b = filled(x)
    return npgrad.primitive(lambda y: y * np.nansum(b)).defvjp(lambda g, out, y: g)(x).sum()


@pytest.mark.parametrize(
    "f, message",
    [
        (swallowed, "computes with numbers"),
        (by_closure, "other than as an argument"),
        (lambda x: np.nansum(pickle.loads(pickle.dumps([filled(x)]))), "dumps"),
        (lambda x: npgrad.stop_gradient(types.SimpleNamespace(x=x)).x.sum(), "stop_gradient"),
        (lambda x: (x * pd.Series(X)).mode()[0], "mode"),
    ],
)
def test_refused(f, message):
    with pytest.raises(TypeError, match=message):
        npgrad.grad(f)(X)


def test_stop_gradient_of_a_table():
    def f(x):
        s = x * pd.Series(np.ones(3))
        return (npgrad.stop_gradient(s) * s).sum()

    assert_allclose(npgrad.grad(f)(X), X)


def test_attributes_that_were_derived_from_fields():
    @dataclasses.dataclass
    class Square:
        side: float

        @functools.cached_property
        def area(self):
            return self.side**2

    square = Square(3.0)
    assert square.area == 9
    assert npgrad.grad(lambda s: s.area)(square).side == 6
    square.perimeter = 12.0
    with pytest.raises(npgrad.NonDifferentiableError, match="perimeter"):
        npgrad.grad(lambda s: s.perimeter)(square)


def test_a_write_to_aliased_arguments():
    def f(x, y):
        x *= 2
        return (x * y).sum()

    with pytest.raises(ValueError, match="shares memory"):
        npgrad.grad(f)(X, X)


def test_checkpoint_notices_a_changed_constant_where_the_result_does_not():
    def f(x):
        total = 0.0
        for k in (1.0, 2.0):
            total = total + npgrad.checkpoint(lambda x: np.sin(k * x))(x)  # noqa: B023
        return total

    with pytest.raises(RuntimeError, match="checkpoint"):
        npgrad.grad(f)(0.0)


def test_a_nonlocal_is_plain_afterwards():
    best = None

    def f(x):
        nonlocal best
        best = float(x.sum())
        return best

    npgrad.grad(f)(np.ones(2))
    assert json.dumps(best) == "2.0"


def test_differentiable_returns_a_buffer_inside_an_object():
    w = npgrad.asarray([1.0, 2.0], requires_grad=True)
    step = npgrad.differentiable(lambda w: types.SimpleNamespace(y=filled(3 * w)))
    (step(w).y * w).sum().backward()
    assert w.grad.tolist() == [6, 12]


@pytest.mark.parametrize("transform", [npgrad.grad, npgrad.jit, npgrad.differentiable])
def test_the_signature_is_kept(transform):
    assert list(inspect.signature(transform(lambda t, a: t)).parameters) == ["t", "a"]
