"""A large ufunc call on the pool gives the bits, the layout and the warnings that NumPy gives."""

import functools
import os

import numpy as np
import pytest

import npgrad
from npgrad.compiler.native import pool, shared_ufuncs
from npgrad.core import large_arrays

RNG = np.random.default_rng(0)
X, Y = RNG.uniform(0.1, 3, size=(2, 401, 333))


@pytest.fixture(autouse=True)
def shared(monkeypatch):
    """The ufuncs whose results came from the pool."""
    ufuncs = []

    def noting(ufunc, *args):
        result = shared_ufuncs.call(ufunc, *args)
        ufuncs.extend([ufunc] * (result is not None))
        return result

    monkeypatch.setattr(shared_ufuncs, "STARTUP_ELEMENTS", 0)
    monkeypatch.setattr(pool, "CORES", max(pool.CORES, 2))
    monkeypatch.setattr(large_arrays, "quicker_ways", [noting])
    return ufuncs


def assert_as_in_numpy(f, x):
    got, want = npgrad.vjp(f, x)[0], f(x)
    assert (got.dtype, got.strides, got.tobytes()) == (want.dtype, want.strides, want.tobytes())


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "ufunc", [np.exp, np.log, np.tanh, np.sin, np.sqrt, np.divide, np.power, np.logaddexp]
)
def test_the_same_bits(shared, ufunc, dtype):
    others = [Y.astype(dtype)] * (ufunc.nin - 1)
    assert_as_in_numpy(lambda x: ufunc(x, *others), X.astype(dtype))
    assert shared == [ufunc]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * Y[0],
        lambda x: Y[:, :1] - x,
        lambda x: 1 / x[1:, 2:],
        lambda x: x[:, None, :3] - x[None, :, :3],
        lambda x: x**2,
    ],
)
def test_broadcasts_and_strides(shared, f):
    assert_as_in_numpy(f, X)
    assert shared


@pytest.mark.parametrize(
    "f", [lambda x: x.T * 2, lambda x: np.exp(x[::-1]), lambda x: x**0.5, lambda x: x ** (-1)]
)
def test_other_layouts_and_special_powers(f):
    assert_as_in_numpy(f, X)


def test_an_error_in_the_last_part_is_numpys():
    x = X.copy()
    x[-1, -1] = -1
    with pytest.warns(RuntimeWarning, match="invalid value encountered in log"):
        npgrad.vjp(np.log, x)
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError):
        npgrad.vjp(np.log, x)
    with np.errstate(under="raise"), pytest.raises(FloatingPointError):
        npgrad.vjp(np.exp, -1000 * X)


def test_no_compile_switches_it_off(shared):
    with npgrad.no_compile():
        assert_as_in_numpy(np.exp, X)
    assert not shared


def test_without_a_compiler_numpy_does_the_work(monkeypatch, shared):
    monkeypatch.setattr(shared_ufuncs, "_start", functools.cache(shared_ufuncs._start.__wrapped__))
    monkeypatch.setattr(shared_ufuncs, "_source", lambda: "not LLVM")
    with pytest.warns(RuntimeWarning, match="generated code failed"):
        assert_as_in_numpy(np.exp, X)
    assert_as_in_numpy(np.exp, X)
    assert not shared


@pytest.mark.parametrize(("setting", "cores"), [("1", 1), ("3,1", 3), ("99", 8), ("", 8), ("0", 8)])
def test_omp_num_threads_limits_the_pool(monkeypatch, setting, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert pool._usable_cores() == cores
