"""Generated CUDA source. On the stand-in, NVRTC compiles it and it runs as C++ on the host."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from npgrad import asarray, grad, jit
from npgrad.device.cuda import _kernel
from tests.compiler.backends.formulas import with_formulas
from tests.device import standin

pytestmark = pytest.mark.parametrize("gpu", standin.GPUS)
SPECIAL = np.array([0.0, -0.0, 0.3, -0.7, 1.0, 2.5, -3.0, 50.0, np.inf, -np.inf, np.nan])


def check(f, gpu, *args, kernels=1):
    """Check a replay against NumPy. On the stand-in, it may launch at most ``kernels`` kernels."""
    compiled = jit(f, strict=True)
    moved = [asarray(x, device=gpu) if isinstance(x, np.ndarray) else x for x in args]
    with np.errstate(all="ignore"):
        compiled(*moved)
        with standin.watch() as log:
            results = compiled(*moved)
        want = f(*args)
    assert compiled.stats().replays == 1
    assert gpu != standin.NAME or 1 <= log.count("kernel") <= kernels
    for got, expected in zip(results, want, strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        tolerance = 2e-5 if got.dtype == np.float32 else 1e-12
        assert_allclose(got.numpy(), expected, rtol=tolerance, atol=1e-30)
    return log


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_every_expression_for_floats(gpu, dtype):
    x, y = (part.astype(dtype) for part in np.meshgrid(SPECIAL, SPECIAL))
    functions = with_formulas("f")
    log = check(lambda x, y: [f(*(x, y)[: f.nin]) for f in functions], gpu, x, y, kernels=4)
    assert "launch" not in log


@pytest.mark.parametrize("kind, values", [("b", [False, True]), ("i", [-2, 0, 2**60])])
def test_every_expression_for_bools_and_integers(gpu, kind, values):
    functions = with_formulas(kind)
    check(lambda x, y: [f(*(x, y)[: f.nin]) for f in functions], gpu, *np.meshgrid(values, values))


def test_mixed_types_and_numbers(gpu):
    def f(x, n, c):
        y = np.where(n > 1, x * c + 2, 0.5)
        return y, y.astype(float) * n, y * np.float64(3) * (y > True)

    check(f, gpu, np.linspace(-1, 1, 6, dtype="f4"), np.arange(6), 0.1)


def test_broadcasts_and_strides(gpu):
    def f(x, row):
        return [np.sin(x[::-1, ::2].transpose(1, 0, 2)) * row + x[:, 0]]

    check(f, gpu, np.arange(120.0).reshape(4, 6, 5), np.arange(5.0))


@pytest.mark.parametrize(
    "shape, axis",
    [
        ((7,), None), ((3000,), None), ((300, 3), 1), ((3, 300), 1), ((300, 3), 0),
        ((9, 4, 11), (0, 2)), ((5, 70, 3), 1), ((40, 1), 0), ((), None),
    ],
)  # fmt: skip
def test_reductions(gpu, shape, axis):
    def f(x):
        y = x * x - 1
        sums = y.sum(axis), (y > 0).sum(axis, keepdims=True)
        return y, *sums, y.max(axis), y.min(axis), (y < 3).all(axis), (y > 3).any(axis)

    x = np.asarray(np.random.default_rng(0).normal(size=shape))
    check(f, gpu, x)
    x.flat[-1] = np.nan
    check(f, gpu, x)


def test_reductions_over_different_axes_and_their_uses(gpu):
    def f(x):
        y = np.exp(x - x.max())
        return [y / y.sum(0) + y.sum(1, keepdims=True) * 2]

    check(f, gpu, np.arange(12.0).reshape(3, 4), kernels=5)


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: grad(lambda u: np.sum(f(u) ** 2))])
def test_a_time_loop_compiles_its_body_once(gpu, transform):
    def compiled_for(steps):
        def f(u):
            for step in range(steps):
                u = u.copy()
                u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2]) + np.tanh(u[1:-1]) / (step + 9)
            return u

        before = _kernel.cache_info().misses
        check(lambda u: [transform(f)(u)], gpu, np.arange(137.0) ** 0.5, kernels=3 * steps + 6)
        return _kernel.cache_info().misses - before

    assert compiled_for(6) <= 12 and compiled_for(24) == 0
