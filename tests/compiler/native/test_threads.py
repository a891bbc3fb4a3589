"""The large kernels of a compiled loop are split over the pool."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from npgrad.compiler.native import llvm_source, llvm_threads, pool

RNG = np.random.default_rng(0)
SPEED = RNG.uniform(0.1, 0.2, (201, 203))


def stencil(u):
    u = u.copy()
    for _ in range(12):
        u[1:-1, 1:-1] += SPEED[1:-1, 1:-1] * np.sin(u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:] ** 2)
    return np.sum(u**2)


def sums(u):
    total = 0.0
    for i in range(12):
        total = total * 0.9 + np.sum(np.exp(-SPEED * u[0, i] ** 2) * u) + np.max(np.sin(u * i + u))
    return total


@pytest.mark.parametrize("f", [stencil, sums])
def test_a_split_loop_has_the_same_gradient(monkeypatch, f):
    found = []

    def noting(kernels):
        found.extend(splits := llvm_threads.find_splits(kernels))
        return splits

    monkeypatch.setattr(llvm_source, "find_splits", noting)
    monkeypatch.setattr(pool, "CORES", 3)
    u = RNG.normal(size=SPEED.shape)
    first, second = (npgrad.grad(f)(u) for _ in range(2))
    assert found
    with npgrad.no_compile():
        assert_allclose(first, npgrad.grad(f)(u), rtol=1e-9, atol=1e-11)
    assert np.array_equal(second, npgrad.grad(f)(u))  # The order of the sums is fixed.
