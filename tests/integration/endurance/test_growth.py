"""Habits whose cost grew faster than the plain program's."""

import functools
import tracemalloc
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from npgrad.capture import cleanup
from npgrad.compiler.tracing import constants


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_a_memoised_recursion_stays_memoised():
    calls = []

    @functools.cache
    def mean(k, j, p):
        calls.append(1)
        return float(j) if k == 0 else p * mean(k - 1, j + 1, p) + (1 - p) * mean(k - 1, j, p)

    gradient = npgrad.grad(lambda p: mean(12, 0, p[0]) + 2 * mean(12, 0, p[1]))
    for _ in range(2):
        assert_allclose(gradient(np.array([0.3, 0.3])), [12, 24])
    assert len(calls) == 4 * 91


@pytest.mark.parametrize("n", [100, 300])
@pytest.mark.parametrize("style", ["grad", "vjp", "backward", "wrapped"])
def test_a_constant_matrix_is_copied_once(style, n):
    matrix = np.ones((n, n)) / n
    constant = npgrad.asarray(matrix) if style == "wrapped" else matrix

    def f(u):
        for _ in range(100):
            u = constant.T @ u
        return u.sum()

    tracemalloc.start()
    if style in ("grad", "vjp"):
        npgrad.grad(f)(np.ones(n)) if style == "grad" else npgrad.vjp(f, np.ones(n))
    else:
        f(npgrad.asarray(np.ones(n), requires_grad=True)).backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * matrix.nbytes


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_a_constant_that_changes_is_copied_again(dtype):
    weights, x = np.zeros(2000, dtype), npgrad.asarray(np.ones(2000), requires_grad=True)
    total = 0.0
    for i in range(3):
        weights[i] = 1
        total = total + (weights * x).real.sum()
    total.backward()
    assert x.grad[:4].tolist() == [3, 2, 1, 0]


def test_a_long_log_is_not_searched_at_each_step(monkeypatch):
    searches = count_calls(monkeypatch, cleanup, "may_be_tracked")
    log = types.SimpleNamespace(history=[])

    def f(x):
        for i in range(500):
            log.history += [(i, x)]
        return x

    npgrad.grad(f)(1.0)
    assert len(searches) < 50
    assert {type(x) for _, x in log.history} == {float}


def test_alike_constants_are_not_compared_with_each_other(monkeypatch):
    comparisons = count_calls(monkeypatch, constants, "same_bits")
    rows = np.eye(200, 3000)
    npgrad.graph(lambda x: sum(row @ x for row in rows), np.ones(3000))
    assert len(comparisons) < 500
