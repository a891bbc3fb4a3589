"""Which operations run as native code, and that they give NumPy's results there."""

import tracemalloc

import numpy as np
import pytest

import npgrad
from npgrad.compiler.backends import cpu
from tests.compiler import kit

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 37, 21))
Z, COUNTS = X + 1j * Y, RNG.integers(-50, 50, X.shape)
STACK = RNG.normal(size=(19, 3, 3)) + 3 * np.eye(3)


@pytest.fixture(autouse=True, params=[kit.native, kit.in_small_blocks])
def back_end(request):
    with request.param():
        yield


@pytest.mark.parametrize("dtype", [np.complex128, np.complex64])
def test_complex_arrays(dtype):
    def f(z):
        return (
            np.sum(abs(np.exp(1j * z.real) * z.conj() / (z + 9)) ** 2) + np.cumsum(z, 1).imag.max()
        )

    kit.check(npgrad.value_and_grad(f), Z.astype(dtype))


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.int8, np.uint8])
def test_integer_arrays_wrap_around_as_in_numpy(dtype):
    def f(n):
        return n * n * 7 + 1, (n // 3 - n % 5).sum(0, int), np.maximum(n, 4) & 6, n.max(1), n / 2

    kit.check(f, COUNTS.astype(dtype))


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_extremes_and_running_sums(axis):
    def f(x):
        return np.sum(np.max(x * x, axis) - np.min(x, axis)) + np.sum(np.cumsum(x, axis) ** 2)

    kit.check(npgrad.value_and_grad(f), X)
    kit.check(lambda x: (np.argmax(x, axis), np.argmin(x, axis), np.cumprod(x, axis)), X)


def test_an_extreme_keeps_nan():
    x = X.copy()
    x[5, 7] = np.nan
    kit.check(
        lambda x: (x.max(0), x.min(1), x.max(), np.argmax(x, 1), np.argmin(x)), x, traced_on=[X]
    )


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(side):
    grid = np.r_[np.sort(X[0].round(1)), np.nan]
    points = np.r_[grid, X[1], -np.inf, np.inf]
    kit.check(lambda grid, x: np.searchsorted(grid, x * 1.0, side) + 1, grid, points)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_stacks_of_small_matrices(dtype):
    def f(a):
        square = a @ a.mT
        solved = np.linalg.solve(a, square[..., :2])
        return (
            np.linalg.inv(a) * np.linalg.det(a)[:, None, None],
            np.linalg.cholesky(square),
            solved,
        )

    kit.check(f, STACK.astype(dtype))


def test_a_singular_matrix_raises_on_a_replay():
    compiled = npgrad.jit(lambda a: np.linalg.inv(a * 2), strict=True)
    compiled(STACK)
    with pytest.raises(np.linalg.LinAlgError):
        compiled(STACK * (np.arange(19) != 7)[:, None, None])


def test_products_with_their_neighbours():
    def f(w):
        return np.sum(np.tanh(X @ w.T + 1) @ Y) + np.einsum("ij,ij,j->", X, w, w[0])

    kit.check(npgrad.value_and_grad(f), Y / 9)


def test_the_adjoint_of_a_slice_needs_no_array_of_its_own():
    def f(x):
        return sum([np.sum(np.sin(x[start : start + 50])) for start in (0, 30, 5000, 90_000)])

    x, compiled = RNG.normal(size=200_000), npgrad.jit(npgrad.grad(f), strict=True)
    kit.check(npgrad.grad(f), x)
    compiled(x)
    tracemalloc.start()
    try:
        compiled(x)  # The first replay makes the memory for temporaries.
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * x.nbytes


def test_a_trace_too_long_to_fuse_is_still_native(monkeypatch):
    def f(x):
        with npgrad.no_compile():
            for i in range(1, 12):
                x = np.sin(x[::-1]) * x[i, i] + x[:i].sum(0) / 9
        return x.sum()

    monkeypatch.setattr("npgrad.compiler.backends.cpu.MAX_DISTINCT", 5)
    kit.check(npgrad.value_and_grad(f), X)


def test_frames_of_a_signal_cost_their_own_size():
    def f(x):
        return np.sum(np.sin(np.lib.stride_tricks.sliding_window_view(x, 256)[::64]))

    x, uses = RNG.normal(size=20_001), np.zeros(20_001)
    for start in range(0, len(x) - 255, 64):
        uses[start : start + 256] += 1
    tracemalloc.start()
    try:
        np.testing.assert_allclose(npgrad.grad(f)(x), uses * np.cos(x))
        # All windows would be 256 times as large.
        assert tracemalloc.get_traced_memory()[1] < 150 * x.nbytes
    finally:
        tracemalloc.stop()
    kit.check(npgrad.grad(f), x, by_numpy=None)


@pytest.mark.parametrize("n", [2, 3, 7])
def test_a_short_sum_has_numpys_bits(n):
    compiled = npgrad.jit(lambda x: np.sum(x**2), strict=True)
    assert [compiled(x) for x in X[:, :n].copy()] == [np.sum(x**2) for x in X[:, :n]]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sum(1 / (1 + (x[1:] - x[:-1] ** 2) ** 2)),
        lambda x: np.sum(np.log(2 + np.sin(x[1:, 1:] * x[:-1, 1:] - x[1:, :-1]))),
        lambda x: np.sum(np.diff(x.ravel()) ** 2 + 1) + np.sum(np.exp(x.ravel()[2:])),
    ],
)
def test_a_sum_over_the_interior_beside_its_gradient(f, dtype):
    kit.check(npgrad.value_and_grad(f), X.astype(dtype))


def test_a_stencil_and_its_gradient_are_one_pass(monkeypatch):
    shapes, merge = [], cpu.merge_nests

    def noting(*args, **kwargs):
        merged = merge(*args, **kwargs)
        shapes.extend(nest.shape for nest in merged if nest.shape)
        return merged

    monkeypatch.setattr(cpu, "merge_nests", noting)
    f = npgrad.value_and_grad(lambda x: np.sum((x[1:] - x[:-1] ** 2) ** 2))
    kit.check(f, RNG.normal(size=100_000))
    assert shapes == [(100_000,)]
