"""``jit(f)`` gives what ``f`` gives, on every call."""

import dataclasses
import functools
import itertools
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import npgrad
from npgrad import grad, jit
from npgrad.core.pytree import flatten
from npgrad.core.values import on_host
from tests.device.standin import STANDIN

X = np.array([0.5, -1.0, 2.0])
OTHERS = [X[::-1] * 2, -X, X * X, np.zeros(3)]


def assert_same(got, want):
    for a, b in zip(flatten(got)[0], flatten(want)[0], strict=True):
        assert type(a) is type(b)
        if np.asarray(a).dtype.kind in "fc":  # Inline functions may round in another way.
            np.testing.assert_allclose(
                a, b, rtol=4 * np.finfo(np.asarray(a).dtype).eps, strict=True
            )
        else:
            assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.where(x > 0, x, 0.1 * x),
        lambda x: x[np.argsort(x)] * x[np.argmax(x)],
        lambda x: {"a": (x, x.sum()), "b": [None, "text", 3, x[0] > 0, x.astype(int)]},
        grad(lambda x: np.sum(np.maximum(x, 0.25) ** 2)),
    ],
)
def test_data_alone_causes_no_new_trace(f):
    compiled = jit(f, strict=True)
    for x in X, *OTHERS:
        assert_same(compiled(x), f(x))
    assert compiled._traces == 1


def halve_until_small(x):
    while np.sum(x * x) > 0.1:
        x = x / 2
    return x


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * 2 if x[0] > 0 else x - 1,
        lambda x: x * 2 if x[0] else x - 1,
        halve_until_small,
        lambda x: x[: int(x[2])],
        lambda x: x * round(x[0]) + [1, 2, 3][np.argmax(x)],
        lambda x: x[x > 0].sum() / max(len(x[x > 0]), 1),
        lambda x: np.ones(np.count_nonzero(x > 0)) * x[0],
        lambda x: x * len(np.nonzero(x > 0)[0]),
        lambda x: x * len(np.where(x > 0)[0].tolist()),
        lambda x: max(x) - sorted(x)[1] + (2.0 in x),
        lambda x: x * np.asarray(x > 0),
        lambda x: x.item(0) ** 0.5,
        grad(lambda x: np.sum(x[x > 0] ** 2)),
    ],
)
def test_whatever_reaches_python_is_guarded(f):
    compiled = jit(f, strict=True)
    for x in X, *OTHERS, X, X:
        assert_same(compiled(x), f(x))
    assert compiled._replays


def test_the_arguments_are_guarded():
    def f(x, k=1):
        return x * k if not isinstance(k, str | None) else x + len(k or "")

    compiled, square = jit(f, strict=True), np.outer(X, X + 1)
    xs = [X, X[:2], X.astype("f4"), X.astype(int), X + 1j, square, square.T, X[0], 2.0, 2]
    ks = [1, 2, True, 1.0, 2.5, np.float32(2), np.float64(3), np.int8(2), 1j, "a", "bb", None]
    for x, k in itertools.product(xs, ks):
        for _ in range(2):
            assert_same(compiled(x, k=k), f(x, k))


def test_containers_are_guarded():
    compiled = jit(lambda p: [*p.values()][0] - p["b"], strict=True)
    assert [compiled(p) for p in ({"a": 1.0, "b": 3.0}, {"b": 1.0, "a": 3.0})] == [-2, 0]


@dataclasses.dataclass
class Settings:
    n: int

    def __post_init__(self):
        self.scale = np.ones(3)


def test_pytrees_with_the_same_leaves_are_told_apart():
    def f(*args, **kwargs):
        leaves, _ = flatten((args, kwargs))
        return sum(i * x for i, x in enumerate(leaves, 1)) * len(args) * len(args[0]), args[0]

    compiled, y = jit(f, strict=True), OTHERS[0]
    calls = [
        (((X, y),), {}),
        (([X, y],), {}),
        (((X,), y), {}),
        (((X,),), {"y": y}),
        ((((X,),), {"y": y}), {}),
        (({"a": X, "b": y},), {}),
        (({"b": y, "a": X},), {}),
        (((X, 1),), {}),
        (((X, True),), {}),
        (((X, 1.0),), {}),
        (((X, np.float32(1)),), {}),
    ]
    for args, kwargs in calls * 2:
        assert_same(compiled(*args, **kwargs), f(*args, **kwargs))
    assert compiled.stats()[:2] == (len(calls), len(calls))


def test_an_attribute_that_is_no_field_is_guarded():
    compiled, first, second = jit(lambda x, s: x * s.scale, strict=True), Settings(1), Settings(1)
    second.scale = np.full(3, 2.0)
    assert_array_equal([compiled(X, first), compiled(X, second)], [X, 2 * X])
    second.scale += 1
    assert_array_equal(compiled(X, second), 3 * X)


@pytest.mark.parametrize(
    "setup, read, change",
    [
        ("c = 1.0", "c", "c = 2.0"),
        ("c = np.ones(3)", "c", "c[1] = 2"),
        ("c = np.ones(3)", "np.exp(c).sum()", "c *= 2"),
        ("c = np.ones(9999)", "c.sum()", "c[5001] = 2"),
        ("c = np.ones(4)", "len(c)", "c.shape = (2, 2)"),
        ("c = {'a': [1.0]}", "c['a'][0]", "c['a'][0] = 2.0"),
        ("c = [1.0]", "sum(c)", "c.append(1.0)"),
        ("c = types.SimpleNamespace(a=1.0)", "c.a", "c.a = 2.0"),
        ("c = types.SimpleNamespace(a=1.0)", "getattr(c, 'b', 3)", "c.b = c.a; del c.a"),
        ("c = types.ModuleType('m'); c.a = 1.0", "c.a", "c.a = 2.0"),
        ("c = types.ModuleType('m')", "getattr(c, 'a', 1)", "c.a = 2.0"),
        ("class C: a = 1.0\nc = C()", "c.a", "C.a = 2.0"),
        ("class C: __slots__ = 'a'\nc = C(); c.a = 1.0", "c.a", "c.a = 2.0"),
        ("class C: a = property(lambda self: k)\nc = C(); k = 1", "c.a", "k = 2"),
        ("k = 1; c = lambda: k", "c()", "k = 2"),
        ("c = lambda: 1", "c()", "c = lambda: 2"),
        ("k = [1]; c = lambda k=k: k[0]", "c()", "k[0] = 2"),
        ("k = [1]; c = functools.partial(sum, k)", "c()", "k[0] = 2"),
        ("k = [1]; c = k.__getitem__", "c(0)", "k[0] = 2"),
        ("k = np.ones(1); c = np.vectorize(lambda v: k[0])", "c(0)", "k[0] = 2"),
        ("c = pd.DataFrame({'a': [1.0]})", "c['a'].sum()", "c.loc[0, 'a'] = 2"),
        ("c = npgrad.asarray([1.0])", "c.item()", "c += 1"),
        ("k = 1; c = npgrad.jit(lambda: k)", "c()", "k = 2"),
        ("k = np.ones(3, 'f8, f8')", "k['f0']", "k['f0'] = 2"),
        ("", "abs(-1)", "abs = lambda v: 2"),
    ],
)
def test_nothing_outside_goes_stale(setup, read, change):
    scope = {"np": np, "pd": pd, "types": types, "functools": functools, "npgrad": npgrad}
    exec(f"{setup}\nf = lambda x: x * {read}", scope)
    compiled = jit(scope["f"], strict=True)
    before = [compiled(X), compiled(X)][1]
    exec(change, scope)
    assert (before != scope["f"](X)).any()
    for _ in range(2):
        assert_same(compiled(X), scope["f"](X))


@pytest.mark.parametrize(
    "body",
    """
a += b; return a
a[0] = b[1]; b[1:] *= a[:2]
old = a[:2].copy(); a[:] = 0; return old, a[:2]
t = a.copy(); a[:] = b; b[:] = t
a[:] = b; a[0] = 5; return b * 1
c = a * 1; c[0] = 7; d = a * 1; d[1] = 8; return c, d, a * 1
c = np.sin(a); v = c[1:] + 0; c[1] = 0; return v, np.sin(a), c
a += 1; return a * 2 if a[0] > 0 else a * 3
a[b > 0] = 0
c = a.imag * 1; c[0] = b[0]; return c
""".strip().splitlines(),
)
def test_writes_to_arguments(body):
    scope = {"np": np}
    exec(f"def f(a, b): {body}", scope)
    compiled = jit(scope["f"], strict=True)
    apart, same, overlapping = (0, 3), (0, 0), (1, 0)
    for sign, (i, j) in itertools.product([1, 1, -9], [apart, same, overlapping, apart]):
        mine, theirs = sign * np.arange(1.0, 7), sign * np.arange(1.0, 7)
        got = compiled(mine[i : i + 3], mine[j : j + 3])
        assert_same(got, scope["f"](theirs[i : i + 3], theirs[j : j + 3]))
        assert_array_equal(mine, theirs)
    assert compiled._replays


def test_an_update_in_place_is_no_change_to_a_container():
    def step(state):
        state["x"] += 1

    compiled, state = jit(step, strict=True), {"x": X.copy()}
    for _ in range(3):
        compiled(state)
    assert_same(state, {"x": X + 3})


def test_a_write_to_an_array_argument_reaches_its_views_and_not_its_tape():
    def double(c):
        c *= 2

    compiled = jit(double, strict=True)
    for _ in range(2):
        c, w = npgrad.asarray([1.0, 2.0]), npgrad.asarray([1.0, 1.0], requires_grad=True)
        view, y = c[1:], np.sum(w * c)
        compiled(c)
        y.backward()
        assert (view.tolist(), w.grad.tolist()) == ([4], [1, 2])


def test_results_are_never_shared():
    def f(x):
        return np.sin(x), np.sin(x), x * 1, x.copy()[1:], np.ones(3), np.arange(3.0), x.T * 1

    compiled, x = jit(f, strict=True), X.copy()
    results = [x, *compiled(x), *compiled(x), *compiled(x)]
    assert not any(itertools.starmap(np.shares_memory, itertools.combinations(results, 2)))
    for result in results:
        result[...] = 9
    assert_same(compiled(X), f(X))


@pytest.mark.parametrize(
    "setup, body",
    [
        ("rng = np.random.default_rng(0)", "return x + rng.random()"),
        ("np.random.seed(0)", "return x + np.random.rand()"),
        ("random.seed(0)", "return x + random.random()"),
        ("log = []", "log.append(1); return x * len(log)"),
        ("n = 0", "global n; n += 1; return x * n"),
        ("ticks = itertools.count()", "return x * next(ticks)"),
        ("", "return x * x.tobytes()[7]"),
        ("", "return x * len(f'{x[0]}')"),
    ],
)
def test_what_cannot_be_replayed_runs_uncompiled_with_one_warning(setup, body):
    def fresh():
        scope = {"np": np, "random": random, "itertools": itertools, "npgrad": npgrad, "X": X}
        exec(f"{setup}\ndef f(x): {body}", scope)
        return scope["f"]

    want = list(map(fresh(), OTHERS))
    with pytest.warns(RuntimeWarning, match="uncompiled") as caught:
        assert_same(list(map(jit(fresh()), OTHERS)), want)
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="cannot compile"):
        jit(fresh(), strict=True)(X)


@pytest.mark.filterwarnings("ignore:jit cannot compile")
def test_a_change_to_a_container_reaches_the_caller():
    @jit
    def step(state):
        state["x"] = state["x"] * 2
        state["log"].append(state["x"][0])

    log = []
    state = {"x": X, "log": log, "kept": X}
    for _ in range(3):
        step(state)
    assert_same(state, {"x": 8 * X, "log": [*X[0] * np.array([2, 4, 8])], "kept": X})
    assert state["log"] is log and state["kept"] is X


@pytest.mark.filterwarnings("ignore:jit cannot compile")
def test_a_primitive_sees_fresh_values_however_they_reach_it():
    lookup = npgrad.primitive(lambda x, table: x * table["c"])
    for f in lambda x: lookup(x, {"c": x}), lambda x: npgrad.primitive(lambda y: y * x)(x):
        compiled = jit(f)
        for x in OTHERS:
            assert_same(compiled(x), x * x)


def test_errors_that_depend_on_the_data_are_raised_on_replay():
    compiled = jit(lambda x, rows: x[rows] * 2, strict=True)
    compiled(X, np.array([0]))
    with pytest.raises(IndexError):
        compiled(X, np.array([3]))
    assert compiled(X, np.array([2])) == 4


@pytest.mark.filterwarnings("ignore:jit cannot compile")
def test_floating_point_errors_that_were_asked_for_are_raised_on_replay():
    def careful_log(x):
        try:
            with np.errstate(invalid="raise"):
                return np.log(x)
        except FloatingPointError:
            return x

    compiled = jit(np.log)
    compiled(X * X)
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError):
        compiled(X)
    compiled = jit(careful_log)
    for x in X * X, X:
        assert_same(compiled(x), careful_log(x))


def test_the_masked_gradient_is_a_second_variant():
    compiled = jit(grad(lambda x: np.sum(np.where(x > 1, np.sqrt(x * x), 0) + np.cbrt(x + 8))))
    for x in 2 * [X, X * [0, 1, 1]]:
        assert_allclose(compiled(x), (x > 1) + np.cbrt(x + 8) ** -2 / 3)
    for _ in range(2):
        with pytest.warns(npgrad.GradientWarning, match="cbrt"):
            compiled(X * [0, 8, 1])


def test_the_cache_is_bounded():
    compiled = jit(lambda x, n: x * n, strict=True)
    for n in range(100):
        assert_same(compiled(X, n), X * n)
    assert len(compiled._outermost.variants) < 50


def test_arrays_and_devices():
    compiled = jit(grad(lambda x: np.sum(x[1:] * x[:-1] * X[1:])), strict=True)
    for place in npgrad.asarray, STANDIN.upload:
        for x in OTHERS:
            got = compiled(place(x))
            assert type(got) is type(place(x))
            assert_allclose(on_host(got), compiled(x))


def test_threads_share_one_function():
    def f(x):
        y = x.copy()
        y[0] = x[1] if int(x[0]) % 2 else x[2]
        return np.sum(y * y)

    compiled, xs = jit(grad(f), strict=True), [np.arange(i, i + 3.0 + i % 3) for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(compiled, xs)), list(map(grad(f), xs)))


def test_a_sparse_matrix_at_its_first_use():
    matrix = sparse.csc_array([[4.0, 1.0, 0.0], [2.0, 5.0, 0.0], [0.0, -1.0, 3.0]])
    f = npgrad.grad(lambda b: np.sum(sparse.linalg.splu(matrix).solve(b) ** 2))
    compiled, b = npgrad.jit(f, strict=True), np.arange(3.0)
    for _ in range(3):
        np.testing.assert_allclose(compiled(b), f(b))
        matrix.data[0] += 1


def test_a_trace_that_warned_is_not_blamed_on_new_shapes():
    compiled = npgrad.jit(npgrad.grad(np.sqrt))
    for _ in range(2):
        with pytest.warns(npgrad.GradientWarning):
            compiled(0.0)
    assert ["GradientWarning" in reason for reason in compiled.stats().reasons] == [False, True]
