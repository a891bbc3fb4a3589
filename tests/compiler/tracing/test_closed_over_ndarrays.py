"""Arrays that a compiled function reads or writes without being given them."""

import time

import numpy as np
import pytest
import scipy.integrate
import scipy.ndimage
import scipy.optimize
from numpy.testing import assert_allclose

import npgrad
from npgrad.compiler.tracing import closed_over_ndarrays

N = 10_000  # Large enough to be an input of the trace from the start.


def twins(body, setup):
    """Return two copies of a function, each with its own globals."""
    for _ in range(2):
        scope = {"np": np, "scipy": scipy, "N": N, "rng": np.random.default_rng(0)}
        exec(f"{setup}\ndel rng\ndef f(x):\n    {body}", scope)
        yield scope


@pytest.mark.parametrize(
    "body, retraces",
    [
        ("return np.sum(x[0] * c)", False),
        ("return x * np.exp(c / 3).mean()", False),
        ("return x * c[7] + c.reshape(-1, 2).T[1][3]", False),
        ("return x[0] * sum(v * v for v in c[:20])", False),
        ("return x[k].sum() + np.arange(3.0)[k].sum()", False),
        ("return x * float(c.max()) + np.array([c[0], c[1], 1])", False),
        ("y = x * 1; y[k] = 2 * c; return y", False),
        ("return np.concatenate([x, c])[:5] + np.block([[c], [c]])[1, :5]", False),
        ("return x * sum(x[i] for i in k[:9])", True),
        ("return x * scipy.ndimage.fourier_gaussian(c, 0.1)[5]", True),
        ("return x * scipy.optimize.golden(lambda t: (t - c[3]) ** 2)", True),
        ("return x * len(f'{c[0]}') * len(c.tobytes().strip(b'0'))", True),
    ],
)
def test_new_contents_are_used(body, retraces):
    plain, scope = twins(body, "c = rng.random(N); k = rng.integers(3, size=N)")
    compiled, rng = npgrad.jit(scope["f"], strict=True), np.random.default_rng(1)
    for _ in range(4):
        x = rng.random(3)
        assert_allclose(compiled(x), plain["f"](x), rtol=1e-9)
        plain["c"][:] = scope["c"][:] = rng.random(N)
        plain["k"][:] = scope["k"][:] = rng.integers(3, size=N)
    assert (compiled.stats().traces > 1) == retraces


@pytest.mark.parametrize("size", [3, N])
@pytest.mark.parametrize(
    "body",
    [
        "c[0] += 1; return x + c[:3]",
        "c[:3] += x; return c[:3].copy()",
        "count[...] += 1; c[:] *= 0.9; c[:3] += x / (1 - 0.9**count); return c.sum()",
        "c[:3] = x; return npgrad.grad(lambda x: np.sum(x * x * c[:3]))(x)",
        "np.multiply(c, x[0], out=c); return c[1]",
    ],
)
def test_writes_are_replayed(body, size):
    plain, scope = twins(body, f"import npgrad; c = rng.random({size}); count = np.array(0)")
    compiled = npgrad.jit(scope["f"], strict=True)
    for x in np.random.default_rng(1).random((6, 3)):
        assert_allclose(compiled(x), plain["f"](x))
        assert_allclose(scope["c"], plain["c"])
        assert scope["count"] == plain["count"]
    assert compiled.stats().replays >= 3


def test_a_small_array_that_keeps_changing_becomes_an_input():
    batch = np.zeros(3)
    compiled = npgrad.jit(lambda x: x * batch.sum(), strict=True)
    for i in range(10):
        batch[:] = i
        assert compiled(2.0) == 6 * i
    stats = compiled.stats()
    assert (stats.traces, stats.replays, stats.fallbacks) == (2, 8, 0)
    assert stats.reasons["batch changed"] == 1


@pytest.mark.filterwarnings("ignore:jit cannot compile")
def test_an_argument_may_be_the_outside_array():
    data = np.ones(N)

    def f(x):
        x += 1
        return data.sum()

    compiled = npgrad.jit(f)
    assert [compiled(x) for x in (np.ones(N), data, np.ones(N), data)] == [N, 2 * N, 2 * N, 3 * N]


def test_the_warning_names_the_line():
    log = []

    def f(x):
        y = x * 2
        log.append(1)
        return y

    with pytest.warns(RuntimeWarning, match=rf":{f.__code__.co_firstlineno + 2}, it changes log"):
        npgrad.jit(f)(1.0)


@pytest.mark.parametrize(
    "f", [lambda x: x + time.time(), lambda x: x + np.random.default_rng().random(), print]
)
def test_the_world_is_not_frozen(f):
    with pytest.raises(RuntimeError, match="cannot compile"):
        npgrad.jit(f, strict=True)(1.0)


def test_failing_guards_lead_to_backing_off():
    compiled = npgrad.jit(lambda x: np.sum(x[: int(x[0])]))
    for n in range(1, 200):
        assert compiled(np.full(200, float(n))) == n * n
    stats = compiled.stats()
    assert stats.traces < 40
    assert stats.reasons["it had to be traced again too often"] == stats.fallbacks
    assert stats.fallbacks == 199 - stats.traces


@pytest.mark.parametrize("transform", [npgrad.jacobian, npgrad.hessian])
def test_a_jacobian_is_not_unrolled(transform):
    def f(x):
        y = np.sin(x[1:] * x[:-1]).cumsum()
        return np.sum(y**2) if transform is npgrad.hessian else np.outer(y, [1, 2, 3])

    sizes = {len(npgrad.graph(transform(f), np.ones(n))) for n in (10, 40)}
    assert len(sizes) == 1
    compiled = npgrad.jit(transform(f), strict=True)
    for x in np.random.default_rng(0).random((3, 12)):
        assert_allclose(compiled(x), transform(f)(x), atol=1e-12)
    assert compiled.stats().replays == 2


@pytest.mark.parametrize(
    "setup, expression",
    [
        ("", "len(range(n)) + 0"),
        ("", "x[:n].sum()"),
        ("", "n in [1]"),
        ("", "[1, 0, 2].index(n)"),
        ("", "[n] == [1]"),
        ("", "sorted([n, 1])[0]"),
        ("", "next(c.flat)"),
        ("", "sum(v for _, v in np.ndenumerate(c))"),
        ("", "np.fromfunction(lambda i: i + c[0], (2,))[1]"),
        ("", "sum(a * b for a, b in np.nditer([c, c]))"),
        ("", "np.rec.fromarrays([c, k])['f0']"),
        ("import scipy.sparse as sp", "sp.coo_array((c, (k, k)), shape=(3, 3)).toarray()[1]"),
        ("import pickle", "pickle.loads(pickle.dumps([c]))[0][0]"),
        ("import struct", "struct.unpack('3d', c)[0]"),
        ("import collections", "collections.Counter(k)[1]"),
        ("class A:\n def __array__(self, *a, **k): return c * 2", "np.exp(A())[0]"),
        ("g = np.frompyfunc(lambda t: t * c[0], 1, 1)", "g(1.0)"),
        ("import npgrad; g = npgrad.primitive(lambda t: t * c[0])", "g(1.0)"),
        ("view = memoryview(c)", "view[0]"),
    ],
)
def test_contents_that_c_code_reads_are_not_frozen(monkeypatch, setup, expression):
    monkeypatch.setattr(closed_over_ndarrays, "MIN_BYTES", 0)
    arrays = "c = np.ones(3); k = np.ones(3, int); n = np.array(0)"
    scope = next(twins(f"return x * ({expression})", f"{arrays}\n{setup}"))
    compiled, x = npgrad.jit(scope["f"], strict=True), np.arange(1.0, 4.0)
    for i in range(3):
        scope["c"][:] = scope["k"][:] = scope["n"][...] = i
        assert_allclose(compiled(x), scope["f"](x))


@pytest.mark.filterwarnings("ignore:jit cannot compile")
@pytest.mark.parametrize("size", [3, N])
@pytest.mark.parametrize(
    "body",
    [
        "c[:3] = x; return scipy.integrate.quad(lambda t: t * c[0], 0, 1)[0]",
        "b = np.zeros(3); b[:] = x; return scipy.integrate.quad(lambda t: t * b[0], 0, 1)[0]",
        "scipy.integrate.quad(lambda t: c.fill(c[0] + 1) or t, 0, 1); return x * c[0]",
        "c[:3] = x; return npgrad.primitive(lambda t: t * c[0])(x)",
    ],
)
def test_callbacks_of_compiled_code_share_buffers(body, size):
    plain, scope = twins(body, f"import npgrad; c = rng.random({size})")
    compiled = npgrad.jit(scope["f"])
    for x in np.random.default_rng(1).random((3, 3)):
        assert_allclose(compiled(x), plain["f"](x))
