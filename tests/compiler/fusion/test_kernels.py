"""Fused kernels against NumPy. ``check`` also fails if an operation was left to NumPy."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import npgrad
from tests.compiler import kit
from tests.compiler.kit import check

RNG = np.random.default_rng(0)


def normal(*shape, dtype="f8"):
    return RNG.normal(size=shape).astype(dtype)


@pytest.fixture(autouse=True, params=[kit.native, kit.in_small_blocks])
def layout(request):
    with request.param():
        yield


def chain(a, b):
    y = np.tanh(a * b) + np.where(a > b, a, 0.5)
    return y, y.sum(), np.sum(y * b, axis=0), y.sum(-1, keepdims=True)


OPERANDS = {
    "scalar": (normal(4099), 1.5),
    "row and column": (normal(70, 1), normal(601)),
    "short rows": (normal(1501, 3), normal(3)),
    "transposed": (normal(80, 70).T, normal(70, 80)),
    "strided": (normal(140, 160)[::-2, 1::2], np.broadcast_to(normal(80), (70, 80))),
    "unaligned": (np.rec.fromarrays([np.ones(5000, "i1"), normal(5000)]).f1.view(np.ndarray), 2),
    "float32": (normal(70, 80, dtype="f4"), 0.1),
    "mixed": (normal(2, 1, 2500, dtype="f4"), RNG.integers(-3, 3, 2500)),
    "mask": (normal(5000), normal(5000) > 0),
}


@pytest.mark.parametrize("operands", OPERANDS.values(), ids=OPERANDS)
def test_operands(operands):
    check(chain, *operands)


@pytest.mark.parametrize("shape", [(17, 6, 41), (2, 700, 3)])
def test_sums_over_any_axes(shape):
    axes = [(), 0, 1, 2, (0, 1), (0, 2), (1, 2), None]
    check(lambda x: [np.sum(x * x, axis) for axis in axes], normal(*shape))


def test_a_sum_that_feeds_back():
    def f(x):
        e = np.exp(x - 1)
        return np.sum(np.log(e / e.sum(1, keepdims=True)) ** 2)

    check(npgrad.value_and_grad(f), normal(500, 10))


def test_slices_and_writes_between_kernels():
    def f(x):
        y = x * x + 1
        y[1:] -= y[:-1] * 0.5
        return np.sum(y * y)

    check(npgrad.value_and_grad(f), normal(5000))


def squared_rows(x, index):
    return np.sum(x[index] ** 2 * 3)


@pytest.mark.parametrize(
    "x, index",
    [
        (normal(900, 5), RNG.integers(-900, 900, 2000)),
        (normal(900, 2, 3, dtype="f4"), RNG.integers(-100, 100, (40, 50), "i1")),
        (normal(5000), RNG.integers(5000, size=10000)[::-2]),
        (normal(5, 900).T, RNG.integers(900, size=2000)),
        (normal(900, 5), RNG.integers(900, size=(40, 50)).T),
        (normal(900, 5), RNG.integers(900, size=2000, dtype="u8")),
    ],
)
def test_gathered_rows(x, index):
    check(
        npgrad.value_and_grad(squared_rows), x, index, by_numpy=None if index.dtype == "u8" else ()
    )


def test_a_row_out_of_range_on_a_replay():
    def scattered(x, index):
        total = x * 2 + 1
        np.add.at(total, index, x)
        return total

    x, index = normal(900, 5), RNG.integers(900, size=900)
    for f in npgrad.grad(squared_rows), scattered:
        compiled = npgrad.jit(f, strict=True)
        compiled(x, index)
        for bad in 900, -901:
            with pytest.raises(IndexError, match=str(bad)):
                compiled(x, np.append(index[1:], bad))
        assert_allclose(compiled(x, index[::-1].copy()), f(x, index[::-1]))


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@np.errstate(all="ignore")
def test_special_values(dtype):
    def f(a, b):
        exact = a + b, a * b, a / b, np.maximum(a, b), np.minimum(a, b), np.sqrt(abs(a) * b)
        masks = a < b, a != b, ~(a >= b), np.isfinite(a) ^ np.isnan(b), np.logical_and(a, b)
        loops = np.exp(a), np.log(b), a**b, np.sign(a), np.floor(b), np.fmax(a, b)
        return *exact, *masks, *loops, np.where(a, b, 1), a.astype("f4") * 2, np.sum(a * a)

    values = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -2.5, 1e30, 1e-40], dtype)
    a, b = RNG.choice(values, (2, 5000))
    check(f, a, b, traced_on=(np.ones_like(a), np.ones_like(b)))


def test_a_long_float32_sum_does_not_drift():
    check(lambda x: [np.sum(x * x)], np.full(2_000_000, 0.1, "f4"))


def energy(x):
    return np.sum(x * x)


def test_threads_get_the_same_bits():
    compiled, xs = npgrad.jit(energy), list(normal(40, 5000))
    compiled(xs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(compiled, xs)), list(map(compiled, xs)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_a_pool_of_its_own():
    compiled, x = npgrad.jit(energy), np.ones(5000)
    assert compiled(x) == compiled(x)
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: assert_array_equal(compiled(x), 5000), daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
