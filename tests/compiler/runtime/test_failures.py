"""Errors that the function would raise are raised. Those of generated code are never hidden."""

import math
from collections import OrderedDict

import numpy as np
import pytest
import scipy.integrate
from numpy.testing import assert_allclose

import npgrad
from npgrad import jit
from npgrad.compiler.runtime import executable
from npgrad.solver_support import bodies, replay

GOOD, BAD = np.array([[2.0, 1.0], [1.0, 2.0]]), np.array([[0.0, 0.0], [0.0, -3.0]])


@pytest.mark.filterwarnings("ignore:jit cannot compile")
@pytest.mark.parametrize("padding", [0, 40], ids=["NumPy", "native"])
@pytest.mark.parametrize(
    "probe",
    [
        np.linalg.cholesky,
        np.linalg.inv,
        lambda a: np.linalg.solve(a, np.ones(2)),
        lambda a: math.sqrt(a[1, 1]),
        lambda a: math.log(a[0, 0]),
        lambda a: 1 / float(a[0, 0]),
        lambda a: a[0, a[1].astype(int) - 1],
    ],
)
def test_an_operation_that_is_there_to_raise_is_kept(probe, padding):
    def f(a):
        for _ in range(padding):
            a = -a
        try:
            probe(a)
        except (ValueError, ArithmeticError, IndexError):
            return 1e10
        return np.sum(a**2)

    compiled = jit(f)
    assert [compiled(a) for a in (GOOD, GOOD, BAD, GOOD)] == [10, 10, 1e10, 10]
    assert compiled.stats().replays


def fails(*args, **kwargs):
    raise OSError("no kernel image")


@pytest.fixture(params=["compiling", "running"])
def broken(request, monkeypatch):
    write = fails if request.param == "compiling" else lambda self, native: fails
    monkeypatch.setattr(executable.Executable, "_emit", write)


def test_a_fault_raises_under_strict(broken):
    compiled = jit(np.sin, strict=True)
    with pytest.raises(RuntimeError, match="generated code failed with OSError: no kernel image"):
        compiled(GOOD), compiled(GOOD)


@pytest.mark.parametrize("f", [np.sin, npgrad.jacobian(lambda a: np.sin(np.tile(a, 3)))])
def test_a_fault_warns_once(broken, f):
    compiled = jit(f)
    with pytest.warns(RuntimeWarning, match="generated code failed") as caught:
        for _ in range(4):
            assert_allclose(compiled(GOOD), f(GOOD))
    assert len(caught) == 1
    assert compiled.stats().reasons["the generated code failed"] >= 3


def test_a_fault_in_a_solvers_callback_warns(broken, monkeypatch):
    monkeypatch.setattr(bodies, "_bodies", OrderedDict())
    monkeypatch.setattr(replay, "replays_before_native_code", lambda *_: 0)

    def end(k):
        return scipy.integrate.solve_ivp(lambda t, y: -k * y, (0, 1), [1.0], rtol=1e-10).y[0, -1]

    with pytest.warns(RuntimeWarning, match="generated code failed"):
        for _ in range(8):
            assert_allclose(npgrad.grad(end)(1.0), -math.exp(-1), rtol=1e-4)


def test_a_fault_fails_the_tests(broken):
    compiled = jit(np.sin)
    with pytest.raises(RuntimeWarning, match="generated code failed"):
        compiled(GOOD), compiled(GOOD)
