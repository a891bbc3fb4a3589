"""Nesting, second derivatives, long tapes, memory and threads."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npgrad
from tests.integration.traps import check


def test_inner_grad_closes_over_the_outer_variable():
    # The inner derivative is 2*x*y at y = x, so f is 2*x^3.
    def f(x):
        return x * npgrad.grad(lambda y: x * y * y)(x)

    check.equal(npgrad.grad(f)(2.0), 24.0)


def test_hessian_of_power_at_exponent_zero():
    got = npgrad.hessian(lambda x: x[0] ** x[1])(np.array([4.0, 0.0]))
    check.equal(got, [[0.0, 0.25], [0.25, np.log(4.0) ** 2]])


def test_hessian_of_squared_norm_at_the_origin():
    with pytest.warns(npgrad.GradientWarning, match="kink"):
        npgrad.hessian(lambda x: np.linalg.norm(x) ** 2)(np.zeros(2))


def test_hessian_of_squared_abs_at_zero():
    with pytest.warns(npgrad.GradientWarning, match="kink"):
        got = npgrad.hessian(lambda x: np.sum(np.abs(x) ** 2))(np.array([0.0, 1.0]))
    check.equal(got[1], [0.0, 2.0])


def test_jacobian_keeps_an_infinite_slope_in_its_own_entry():
    with pytest.warns(npgrad.GradientWarning, match="np.sqrt"):
        got = npgrad.jacobian(np.sqrt)(np.array([0.0, 4.0]))
    check.equal(got, [[np.inf, 0.0], [0.0, 0.25]])


def test_chain_longer_than_the_recursion_limit():
    def f(x):
        for _ in range(5000):
            x = x * 1.0001
        return x

    check.grad(f, 1.0, 1.0001**5000)


def test_element_writes_do_not_each_copy_the_array():
    # One copy per write would hold 160 MB.
    def f(x):
        y = x * np.ones(100_000)
        for i in range(200):
            y[i + 1] = y[i] + x
        return y[200]

    tracemalloc.start()
    try:
        got = npgrad.grad(f)(1.0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    check.equal(got, 201.0)
    assert peak < 40e6


def test_two_threads_with_interleaved_tapes():
    meet = threading.Barrier(2, timeout=60)

    def work(scale):
        def f(x):
            y = scale * x
            meet.wait()
            y = y * x
            meet.wait()
            return y.sum()

        try:
            return npgrad.grad(f)(np.array([1.0, 2.0]))
        except Exception:
            meet.abort()
            raise

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(work, [1.0, 10.0])
    check.equal(first, [2.0, 4.0])
    check.equal(second, [20.0, 40.0])
