"""``jit`` replays even if the length of a selection or index array changes between calls."""

import fractions
import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import npgrad
from npgrad.core.pytree import flatten
from tests.compiler import kit

RNG = np.random.default_rng(0)
DATA, TABLE = RNG.normal(size=(2, 60)), RNG.normal(size=(60, 3))


@pytest.fixture(autouse=True, params=[kit.native, kit.in_small_blocks, lambda: kit.native(False)])
def back_end(request):
    with request.param():
        yield


def define(body, parameters="x"):
    scope = {"np": np, "math": math, "stats": stats, "integrate": integrate, "fractions": fractions}
    scope |= {"special": special, "y": DATA[0], "w": DATA[1], "table": TABLE}
    exec(f"def f({parameters}):\n    " + body.replace("; ", "\n    "), scope)
    return scope["f"]


def traces_for(f, calls):
    """Assert that all results are right, and that the expected number of calls were traced."""
    compiled = npgrad.jit(f, strict=True)
    results = [compiled(*args) for args in calls]  # A later call must not change one.
    for got, args in zip(results, calls, strict=True):
        for a, b in zip(flatten(got)[0], flatten(f(*args))[0], strict=True):
            assert type(a) is type(b)
            assert_allclose(a, b, rtol=1e-10, atol=1e-12, strict=True)
    return compiled.stats().traces


def with_positives(*counts):
    return [(RNG.permutation(np.arange(60.0) - 59.5 + n) / 30,) for n in counts]


COUNTS = 20, 31, 14, 45, 9, 27, 58, 33, 12, 40, 2, 21


@pytest.mark.parametrize(
    "body",
    [
        "return np.sum(np.log(x[x > 0]) ** 2)",
        "m = x > 0; return np.mean((x[m] - y[m]) ** 2 * w[m])",
        "s = x[x > 0]; return np.sum(np.sin(s)) / len(s) + s.size * s.max() + s.std()",
        "s = x[x > 0]; return np.sum(s) / math.sqrt(s.shape[0]) if len(s) > 1 else 0.0",
        "m = x > 0; z = np.zeros(60); z[m] = np.sqrt(x[m]); z[~m] = x[~m] ** 2; return z @ y",
        "z = x * 2; z[x > 0] += np.exp(x[x > 0]); return np.sum(z * y)",
        "i = np.nonzero(x > 0)[0]; return np.sum(x[i] * y[i] * x[i - 1])",
        "i = np.flatnonzero(x > 0); return np.sum((table[i] @ x[:3] - y[i]) ** 2)",
        "p = x[:, None] * table; return np.linalg.norm(p[x > 0], axis=1).sum()",
        "i, j = np.where(x[:, None] > abs(y) / 9); return np.sum(1 / (3 + x[i] * np.cos(x[j])))",
        "s = x[x > 0]; return np.sum(np.diff(s) ** 2) + s[0] * s[-1] + np.cumsum(s) @ s",
        "s = table[x > 0] * x[7]; return np.sum(np.tanh(s.T @ s)) + np.mean(s.ravel() ** 3)",
        "s = x[x > 0]; t = np.ones_like(s); t[1:] = s[:-1]; return np.sum(s * t**2)",
        "m = x > 0; z = np.empty(60); z[m] = np.sqrt(x[m]); z[~m] = x[~m] ** 2; return z @ y",
        "s = x[x > 0]; return s[-1] + s[::-1].sum() + np.trapezoid(s) / np.size(s)",
        "s = x[x > 0]; return np.sum(np.outer(s, s) ** 2) + np.nanmean(s) + special.logsumexp(s)",
        "m = x > 0; return np.cov(x[m], y[m])[0, 1] + np.interp(x[m], [0, 1, 3], y[:3]).std()",
        "i = np.flatnonzero(x > 0); return np.sum(np.bincount(i % 7, x[i], 7) ** 2)",
        "i = np.flatnonzero(x > 0); z = np.zeros(7); np.add.at(z, i % 7, x[i]); return z @ z",
    ],
)
def test_the_gradient_replays(body):
    assert traces_for(npgrad.value_and_grad(define(body)), with_positives(*COUNTS)) <= 4


def test_a_result_of_varying_length():
    f = define("s = x[x > 0]; return np.exp(s) + 1, s[:, None] * table[0], len(s)")
    assert traces_for(f, with_positives(*COUNTS)) <= 3


@pytest.mark.parametrize(
    "body",
    [
        "return np.mean((table[i] @ x - y[i]) ** 2)",
        "return np.sum(np.exp(table[i] * x) * weights[:, None]) / len(i)",
    ],
)
def test_an_index_array_among_the_arguments(body):
    lengths = 5, 9, 7, 30, 1, 12, 4000, 3, 9000, 8
    calls = [(RNG.normal(size=3), RNG.integers(60, size=n), RNG.random(n)) for n in lengths]
    assert traces_for(npgrad.grad(define(body, "x, i, weights")), calls) <= 4


@pytest.mark.parametrize(
    "body",
    [
        "s = x[x > 0]; return s[len(s) // 2]",
        "s = x[x > 0]; return np.sum(s) * (2 if len(s) % 2 else 3)",
        "s = x[x > 0]; return np.sum(s) * max(np.size(s), 25) + min(np.shape(s)[0], 25)",
        "s = x[x > 0]; return np.sum(s) * max(s.nbytes, 200)",
        "s = x[x > 0]; return np.sum(s) * max(s.shape[0], 25)",
        "s = x[x > 0]; return np.sum(s) * (2 if s.shape < (25,) else 3)",
        "s = x[x > 0]; return np.sum(s) * (1 + math.floor(getattr(s, 'shape')[0] / 25))",
        "s = x[x > 0]; return np.sum(s) * max(len(s.flat), len(s.tolist()), 25)",
        "s = x[x > 0]; return np.sum(s) * len(str(4 * len(s)))",
        "s = x[x > 0]; return np.sum(s) * (1 + len(range(25, s.size)))",
        "s = x[x > 0]; return np.sum(s) * max(np.broadcast(s > 1, 1).size, 25)",
        "s = x[x > 0]; return np.sum(s) * max(len((s > 1).tobytes()), 25)",
        "s = x[x > 0]; return np.sum(s) * max(len(np.asarray(s > 1)), len(np.argsort(s)), 25)",
        "s = x[x > 0]; return np.sum(s) * (2 + isinstance(len(s), int)) * {}.get(s.size, 1)",
        "s = x[x > 0]; return np.sum(s) * len(s).bit_length()",
        "s = x[x > 0]; return np.sum(s) * float(fractions.Fraction(1, len(s)))",
        "s = x[x > 0]; return np.sum(s) * np.random.default_rng(len(s)).normal()",
        "s = x[x > 0]; return np.sum(s) * np.mean(np.diagonal((s[:, None] > 0) * y[:8]))",
        "s = x[x > 0]; return np.cumprod(1 + s / 9)[-1] + np.roll(s, -7)[1] + np.resize(s, 30)[-1]",
        "s = x[x > 0]; return np.logaddexp.reduce(s) + np.prod(1 + s / 9)",
        "s = x[x > 0]; return np.sum(s) * (2 if (len(s) > 9) is True else 3) * pow(len(s), 2, 7)",
        "s = x[x > 0]; return np.sum(s) * max(*map(len, [s, y[:25]]))",
        "s = x[x > 0]; return np.sum(s) * max(len(np.zeros_like(s)), 25)",
        "s = x[x > 0]; return np.sum(s[:25] ** 2) + np.sum(np.ones_like(s[:25])) * x[0]",
        "s = x[x > 0]; return np.sum(np.ones_like(s[:8])) * x[0] + np.mean(s[-8:])",
        "s = x[x > 0]; return np.sum(s * np.arange(len(s)))",
        "s = x[x > 0]; return np.median(s) + np.quantile(s, 0.01) + stats.trim_mean(s, 0.04)",
        "s = x[x > 0]; return integrate.simpson(s) + np.gradient(s)[0]",
        "s = x[x > 0]; return sum(v * v for v in s)",
        "s, t = x[x > 0], x[x > 0.4 * (x.sum() > 0)]; return s.sum() * np.ones_like(t).sum()",
    ],
)
@pytest.mark.sampled(5)
def test_what_depends_on_a_length_in_python_stays_right(body):
    traces_for(npgrad.value_and_grad(define(body)), with_positives(20, 22, 24, 20, 21, 45, 5, 30))


def test_a_selection_of_one_element_is_traced_again():
    f = define("return np.sum(np.squeeze(x[x > 0][:, None] * y[:5]).mean(0) ** 2)")
    assert traces_for(npgrad.grad(f), with_positives(7, 8, 9, 10, 11, 12, 1)) <= 4


def test_a_copy_that_is_a_view_at_short_lengths():
    f = define("s = x[x > 0] * 2; t = np.ascontiguousarray(s[::2]); t *= 3; return s @ s")
    traces_for(npgrad.grad(f), with_positives(8, 12, 13, 14, 10, 2, 1))


def test_a_few_wide_rows_get_little_spare_memory():
    rows, compiled = np.ones((8, 50_000)), npgrad.jit(lambda x, m: np.tanh(x[m]) * 2 + 1)
    for n in 3, 4, 5:
        compiled(rows, np.arange(8) < n)
    tracemalloc.start()
    try:
        assert compiled(rows, np.arange(8) < 6).shape == (6, 50_000)
        assert tracemalloc.get_traced_memory()[1] < 5 * rows.nbytes
    finally:
        tracemalloc.stop()
    assert compiled.stats().replays == 2


@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_empty_selection_is_what_it_is_in_numpy():
    compiled = npgrad.jit(define("return np.max(x[x > 0] * 2 + 1)"), strict=True)
    for args in with_positives(5, 8, 3, 1):
        assert compiled(*args) == 2 * args[0].max() + 1
    with pytest.raises(ValueError, match="zero-size"):
        compiled(*with_positives(0)[0])


def test_lengths_that_have_to_agree_are_still_checked():
    compiled = npgrad.jit(lambda i, x: np.sum(TABLE[i, 0] * x + 1), strict=True)
    for n in 5, 8, 3:
        compiled(np.arange(n), np.ones(n))
    assert compiled.stats().replays == 1
    with pytest.raises(ValueError, match="broadcast"):
        compiled(np.arange(4), np.ones(6))
    with pytest.raises(IndexError):
        compiled(np.array([0, 1, 60, 2]), np.ones(4))
