"""Each back end against the uncompiled function, on random programs."""

import gc
import math
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from npgrad.autodiff import blockwise
from npgrad.compiler.backends import cpu
from npgrad.compiler.tracing import closed_over_ndarrays
from npgrad.core.pytree import flatten
from tests.compiler import kit

pytestmark = pytest.mark.filterwarnings("ignore::npgrad.GradientWarning")

_STATEMENTS = """
{n} = {a} * {b}
{n} = {a} + {b}
{n} = {a} - {row}
{n} = np.sin({a}) * {s}
{n} = np.tanh({a} * {row}[:, None])
{n} = {a} / (1 + {b} ** 2)
{n} = np.where({a} > 0.1, {b}, {s})
{n} = np.maximum({a}, {row})
{n} = {a} @ {b} / 4
{n} = np.outer({row}, {a} @ {row2}) / 4
{n} = {a} - {b}.sum(axis={axis}, keepdims=True) / 4
{n} = {a} + {b}.max(axis={axis})
{n} = np.concatenate([{a}[:1], {b}[1:]])
{n} = np.broadcast_to({row}, (4, 4)) * 1
{n} = np.cumsum({a}, axis={axis}) / 4
{n} = {a}[[2, 0, 0, 1]]
{n} = {a}
{n} = {a}
{n} = {a}.copy()
{n} = {a}.reshape(2, 8).reshape(4, 4)
{n} = np.zeros((4, 4), x.dtype)
{n} = {a}.astype(x.dtype)
{n} = -{a}
{a}[...] = {b}
{a}[{i}] = {row} * 1
{a}[:, {i}] += {row}
{a}[:, {i}] = {row}.copy()
{a}[1:] = {b}[:-1] * 0.5
{a}[1:] = {b}[:-1]
{a}[:, 1:] += {b}[:, :-1]
{a}[::2] *= {s}
{a}[{i}, {axis}] = {s}
{a}[[3, 1]] = {b}[:2]
{a}[{b} > 0.3] = 0.5
{a}[...] += {b}
{a}[...] = {s}
np.add.at({a}, [0, 0, 2], {b}[1:])
np.multiply({a}, {b}, out={n})
t = {s} * 0.5
t = t + {a}.mean()
t = math.tanh({s})
r = {row}
r = {row} * {row2}
r[...] = {row2}
if {s} > 0: {n} = {a} * 2
""".strip().splitlines()


def source(seed, length=10):
    rng = random.Random(seed)

    def matrix():
        return rng.choice("abcde") + rng.choice(["", "", "", ".T", "[::-1]", "[:, ::-1]"])

    def row():
        return rng.choice(["r", f"{matrix()}[{rng.randrange(4)}]", f"{matrix()}.sum(0)"])

    lines = ["a, b, c, d, e = x * 1, np.cos(x), x + y, y * 1, x * y", "r, t = x[0] * 2, x[1, 1]"]
    lines += rng.choice([[], [], ["e = outside"], ["d = y"]])
    for _ in range(length):
        scalar = rng.choice(["t", "0.7", f"{matrix()}[1, 2]", f"{matrix()}.mean()"])
        fields = {"a": matrix(), "b": matrix(), "row": row(), "row2": row(), "s": scalar}
        fields |= {"n": rng.choice("abcde"), "i": rng.randrange(4), "axis": rng.randrange(2)}
        lines.append(rng.choice(_STATEMENTS).format(**fields))
    lines.append(f"return {matrix()}, {matrix()}, {row()}, t")
    return "def f(x, y):\n    " + "\n    ".join(lines)


def define(text, dtype):
    """Return the function, and the global array that it may use."""
    scope = {"np": np, "math": math, "outside": np.ones((4, 4), dtype)}
    exec(text, scope)
    return scope["f"], scope["outside"]


def gradient(f):
    return npgrad.grad(lambda x, y: sum(np.sum(np.sin(part)) for part in f(x, y)))


def second_order(f):
    return npgrad.grad(lambda x, y: np.sum(gradient(f)(x, y) * np.arange(4)))


def jacobian(f):
    return npgrad.jacobian(lambda x, y: f(x, y)[0])


@pytest.fixture(params=["numpy", "fused", "blocks", "unfused"])
def back_end(request, monkeypatch):
    monkeypatch.setattr(closed_over_ndarrays, "MIN_BYTES", 0)
    if request.param == "unfused":
        monkeypatch.setattr(cpu, "MAX_DISTINCT", 0)
    is_native = request.param != "numpy"
    with kit.in_small_blocks() if request.param == "blocks" else kit.native(is_native):
        yield


def compare(text, transform, dtype=np.float64):
    (f, outside), (g, other) = define(text, dtype), define(text, dtype)
    plain, compiled, pairs = transform(f), npgrad.jit(transform(g), strict=True), []
    for x, y, z in np.random.default_rng(0).normal(size=(3, 3, 4, 4)).astype(dtype):
        outside[:] = other[:] = z
        mine = y.copy()
        expected = [np.array(part) for part in flatten(plain(x, y))[0]]
        results = [
            p.copy() if np.shares_memory(p, other) else p for p in flatten(compiled(x, mine))[0]
        ]
        pairs += [*zip(results, expected, strict=True), (mine, y), (other.copy(), outside.copy())]
    tolerance = 1e-3 if dtype is np.float32 else 1e-9
    for result, expected in pairs:  # At the end, since a later call must not change a result.
        assert_allclose(result, expected, tolerance, tolerance, err_msg=text)


@pytest.mark.parametrize(
    "transform, seeds",
    [(lambda f: f, range(20)), (gradient, range(8)), (second_order, [8, 9]), (jacobian, [10, 11])],
)
@pytest.mark.sampled(3)
def test_compiled_programs(back_end, transform, seeds):
    for seed in seeds:
        compare(source(seed), transform, np.float32 if seed % 5 == 4 else np.float64)


@pytest.mark.parametrize("write", ["a[:, 3] = a[1].copy()", "a[:, 3] += a[2]"])
@pytest.mark.parametrize("transform", [lambda f: f, gradient, second_order])
def test_a_row_is_written_to_a_column_that_it_crosses(back_end, transform, write):
    for transposed in (write, write.replace("a[", "a.T[")):
        compare(f"def f(x, y):\n a = np.sin(x)\n {transposed}\n return [a * y]", transform)


def test_gradients_in_blocks(monkeypatch):
    x, y = np.random.default_rng(0).normal(size=(2, 4, 4))
    for seed in range(40):
        expected = gradient(define(source(seed), float)[0])(x, y.copy())
        with monkeypatch.context() as patch:
            patch.setattr(blockwise, "MIN_ELEMENTS", 4)
            patch.setattr(blockwise, "_BLOCK", 8)
            result = gradient(define(source(seed), float)[0])(x, y.copy())
        assert_allclose(result, expected, atol=1e-10, err_msg=source(seed))


def test_threads_do_not_share_buffers(back_end):
    data = np.arange(16.0).reshape(4, 4)
    f = npgrad.grad(lambda x: np.sum(np.sin(x @ (data / 9)) ** 2))
    compiled, xs = npgrad.jit(f, strict=True), np.random.default_rng(0).random((100, 4, 4))
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(compiled, xs)), list(map(f, xs)), atol=1e-10)


@pytest.mark.parametrize("transform", [npgrad.grad, npgrad.jacobian])
def test_buffers_go_with_the_function(transform):
    data = np.linspace(0, 1, 100_000)

    def f(x):
        total = np.sum(np.sort(x[0] * data) * data)
        return total if transform is npgrad.grad else total * x

    npgrad.jit(transform(f))(np.ones(9))  # For the imports.
    tracemalloc.start()
    try:
        compiled = npgrad.jit(transform(f))
        compiled(np.ones(9))
        gc.collect()
        del compiled
        assert tracemalloc.get_traced_memory()[0] < data.nbytes / 2
    finally:
        tracemalloc.stop()
