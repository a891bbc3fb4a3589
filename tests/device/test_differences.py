"""Where CuPy differs from NumPy, often in silence, npgrad gives NumPy's results."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from npgrad import asarray, grad, jit, value_and_grad
from npgrad.core.pytree import flatten
from npgrad.core.values import on_host
from tests.device import standin

pytestmark = pytest.mark.parametrize("gpu", standin.GPUS)
X = np.arange(1.0, 13.0).reshape(3, 4) / 7


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    "code",
    [
        "y[[0, 2, 0, 0]] = x.T[:, :1] * x[0]",
        "y[[1, 1], [2, -2]] = x[0, :2]",
        "y[:, [3, 3]] = x[None, :1, :2]",
        "y[1:] = y[:-1]",
        "y[0] = y[0, ::-1]",
        "y[1:] += y[:-1]",
        "y[[0, 0]] += x[1:]",
        "y[x.real > 1] *= 2",
        "np.add.at(y, ([0, 0, 1], [1, 1, 1]), x[:, 0])",
        "np.subtract.at(y, [2, 2], x[:2])",
        "np.multiply.at(y, [2, 2], x[:2])",
        "y = y[[0, 0, -1]]",
        "first = y[0, 0]; y[0] = 5; y = y * first",
        "window = np.lib.stride_tricks.sliding_window_view(y, 2, 1); y[0] *= x[1]; y = window",
    ],
)
def test_writes_and_reads(gpu, code, dtype):
    def f(x):
        scope = {"np": np, "x": x, "y": np.sin(x)}
        exec(code, scope)
        y = scope["y"]
        return np.sum(np.abs(y * np.arange(y.size).reshape(y.shape) + 1j) ** 2)

    x = X * (1 + 0.5j) if dtype is complex else X
    with standin.host_trips() as trips:
        value, gradient = value_and_grad(f)(asarray(x, device=gpu))
    assert not trips
    assert_allclose(on_host(value), f(x))
    assert_allclose(gradient, grad(f)(x))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16])
def test_add_at_on_types_without_atomics(gpu, dtype):
    got, want = asarray(np.zeros(3, dtype), device=gpu), np.zeros(3, dtype)
    for counts in got, want:
        np.add.at(counts, [0, 0, 2], np.ones(3, dtype))
    assert got.tolist() == want.tolist()


@pytest.mark.parametrize("where", ["list", "array", "raw"])
@pytest.mark.parametrize(
    "code",
    ["x[i]", "x[-i - 1]", "x[..., i + 1]", "x[None, i, 0]", "x[i] = 1", "np.add.at(x, i, 1)"],
)
def test_an_index_out_of_range_raises(gpu, code, where):
    i = np.array([0, 3])
    i = {"list": i, "array": asarray(i, device=gpu), "raw": asarray(standin.put(i, gpu))}[where]
    x = asarray(X, device=gpu)
    with pytest.raises(IndexError, match="index -?[34] is out of bounds for axis"):
        exec(code)
    assert_allclose(x, X)


def test_the_range_of_uploaded_indices_is_forgotten_at_a_write(gpu):
    x, i = asarray(X, device=gpu), asarray([0, 2], device=gpu)
    i += 1
    with pytest.raises(IndexError):
        x[i]


def test_an_index_that_changes_is_checked_again(gpu):
    x, i = asarray(X, device=gpu), asarray([0, 2], device=gpu)
    compiled = jit(lambda x, i: x[i], strict=True)
    for f in (lambda x, i: x[i]), compiled, compiled:
        assert_allclose(f(x, i), X[[0, 2]])
    i[1] = 3
    for f in (lambda x, i: x[i]), compiled:
        for index in i, i.numpy():
            with pytest.raises(IndexError):
                f(x, index)


@pytest.mark.parametrize("f", [np.linalg.inv, np.linalg.cholesky, lambda a: np.linalg.solve(a, a)])
def test_a_singular_matrix_raises(gpu, f):
    compiled = jit(f, strict=True)
    compiled(asarray(np.eye(2), device=gpu))
    for g in f, compiled:
        with pytest.raises(np.linalg.LinAlgError):
            g(asarray(np.zeros((2, 2)), device=gpu))


def test_division_with_a_remainder(gpu):
    values = [0.0, 1.0, -1.0, 0.1, -3.0, 1e17, np.inf, np.nan]
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        for got, want in zip(divmod(asarray(x, device=gpu), y), divmod(x, y), strict=True):
            assert_allclose(got.numpy(), want, rtol=1e-15)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("length", [3, 4, 70])
def test_a_convolution_keeps_its_small_terms(gpu, mode, length):
    a, v = np.exp(-np.arange(60.0)), np.exp(-np.arange(length) / 2)
    assert_allclose(np.convolve(asarray(a, device=gpu), v, mode), np.convolve(a, v, mode))


def test_a_result_has_the_layout_of_its_operands(gpu):
    assert_allclose((asarray(X, device=gpu).T * X[:, 0]).ravel("K"), (X.T * X[:, 0]).ravel("K"))


def test_partitions(gpu):
    x = asarray([3.0, np.nan, 1.0, 4.0, 2.0], device=gpu)
    assert grad(lambda x: np.partition(x, 2)[:2].sum())(x).tolist() == [0, 0, 1, 0, 1]
    assert sorted(np.argpartition(x[2:], 1)[:1].tolist()) == [0]


def test_a_constant_that_two_levels_have_saved_may_be_overwritten(gpu):
    def f(x):
        scale = np.ones_like(x)
        gradient = grad(lambda v: np.sum(np.sin(v * scale)))(x)
        scale[...] = 5
        return gradient.sum()

    assert_allclose(grad(f)(asarray(X, device=gpu)), -np.sin(X))


def test_flags(gpu):
    x, names = asarray(X, device=gpu), ("C_CONTIGUOUS", "F_CONTIGUOUS", "WRITEABLE")
    for view in np.asarray, np.transpose, np.ravel, lambda x: np.broadcast_to(x, (2, 3, 4)):
        there = x if view is np.asarray else view(x)
        assert [there.flags[name] for name in names] == [view(X).flags[name] for name in names]


def test_errors_are_numpys(gpu):
    x = asarray(X, device=gpu)
    with pytest.raises(ValueError, match="could not be broadcast"):
        x + x.T
    with pytest.raises(ValueError, match="read-only"):
        np.broadcast_to(x, (2, 3, 4))[0] = 1
    with pytest.raises(TypeError):
        len(x.sum())


def test_an_unused_nan_contributes_nothing(gpu):
    gradient = grad(lambda x: np.sum(np.where(x > 0, np.sqrt(x), 0)[[0, 1, 1]]))
    assert_allclose(gradient(asarray([-1.0, 4.0], device=gpu)), [0, 0.5])


def assert_as_numpy(gpu, f, *args, rtol=1e-6, atol=0):
    """Check that ``f`` gives NumPy's values and dtypes, without falling back to the host."""
    with standin.host_trips() as trips:
        got = f(*[asarray(x, device=gpu) for x in args])
    assert not trips
    for part, want in zip(flatten(got)[0], flatten(f(*args))[0], strict=True):
        assert on_host(part).dtype == np.asarray(want).dtype
        assert_allclose(on_host(part), want, rtol, atol)


HILBERT = 1 / (1 + np.arange(5) + np.arange(5)[:, None])


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize(
    "code",
    [
        "inv(a)", "inv(np.stack([a, a]))", "solve(a, a[0] ** 2)", "solve(a, np.arange(5))",
        "solve(a, HILBERT)", "det(a)", "slogdet(a)", "cholesky(a)", "eigvalsh(a)", "eigh(a)[0]",
        "svdvals(a)", "svd(a)[1]", "abs(qr(a)[1])", "lstsq(a, a[0] ** 2)", "lstsq(a, HILBERT)",
        "cond(a)", "norm(a, -2)", "matrix_power(a, -1)",
    ],
)  # fmt: skip
def test_single_precision_is_factorised_in_double(gpu, code, dtype):
    scope = {**vars(np.linalg), "np": np, "HILBERT": HILBERT}
    assert_as_numpy(gpu, eval(f"lambda a: {code}", scope), HILBERT.astype(dtype))


def test_a_line_through_many_points_in_single_precision(gpu):
    t = np.arange(10_000, dtype=np.float32)
    a, y = np.stack([t, np.ones_like(t)], 1), 2 * t + 100 * np.sin(t)
    assert_as_numpy(gpu, np.linalg.lstsq, a, y, rtol=1e-5)
    gradient = grad(lambda y, a: np.linalg.lstsq(a, y)[0][1])
    assert_as_numpy(gpu, gradient, y, a, atol=1e-9)


def test_a_pseudo_inverse_keeps_no_noise_of_single_precision(gpu):
    a = np.outer([1, 2, 3], [1, 2]).astype(np.float32)
    assert_as_numpy(gpu, np.linalg.pinv, a, rtol=1e-5)
    assert_as_numpy(gpu, lambda a: np.linalg.pinv(a, 1e-10), a, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"tol": 1e-10}, {"tol": np.array([1e-10, 5.0])}, {"rtol": 1e-10}, {"hermitian": True}],
)
def test_ranks(gpu, options):
    a = np.array([[[1, 3], [3, 9]], [[1, 0], [0, 7]]], np.float32)
    assert_as_numpy(gpu, lambda a: np.linalg.matrix_rank(a, **options), a)


@pytest.mark.parametrize("n", [None, 1, 3, 4, 7, 12])
@pytest.mark.parametrize(
    "f",
    [
        np.fft.irfft,
        np.fft.hfft,
        lambda z, n: np.fft.irfft(z, n, axis=0),
        lambda z, n: np.fft.irfft2(z, n and (3, n)),
        lambda z, n: np.fft.irfftn(z, n and (3, n), (1, 0)),
    ],
)
def test_imaginary_parts_that_a_real_signal_lacks_are_ignored(gpu, f, n):
    z = X + 1j * np.cos(7 * X)
    assert_as_numpy(gpu, lambda z: f(z, n), z, atol=1e-12)
    assert_as_numpy(gpu, grad(lambda z: np.sum(f(z, n) ** 3)), z, atol=1e-12)


def test_an_intersection_of_unsorted_arrays(gpu):
    a, b = np.array([5.0, 1.0, 3.0, 9.0]), np.array([9.0, 3.0, 7.0, 5.0, 0.0])
    assert_as_numpy(gpu, lambda a, b: np.intersect1d(a, b, True, True), a, b)
    assert_as_numpy(gpu, grad(lambda a, b: np.intersect1d(a, b, True) @ X[0, :3]), a, b)


@pytest.mark.parametrize(
    "samples, options",
    [
        (np.arange(6), {"bins": [0, 2, 3.5]}),
        (np.arange(6, dtype=np.uint8), {"bins": 2, "range": (0.5, 3.5)}),
        (np.arange(6), {"bins": 4, "density": True}),
        (np.arange(6), {"bins": 4, "weights": np.arange(6.0)}),
        (np.array([0, 1e9, 2e9], np.float32), {}),
        (np.array([0, np.nan, 1, 2, np.inf]), {"range": (0, 1)}),
        (np.ones(3), {}),
        (np.ones(0), {"bins": 2}),
    ],
)
def test_the_last_bin_of_a_histogram_ends_at_its_edge(gpu, samples, options):
    assert_as_numpy(gpu, lambda x: np.histogram(x, **options), samples)


@pytest.mark.parametrize(
    "f, error",
    [
        (lambda i: np.delete(X, i, 0), IndexError),
        (lambda i: np.delete(X, -i - 1, 0), IndexError),
        (lambda i: np.delete(X, i[1], 0), IndexError),
        (lambda i: np.ravel_multi_index((i, i), (3, 4)), ValueError),
        (lambda i: np.digitize(X, i[[0, 1, 0]]), ValueError),
        (lambda i: np.searchsorted(X[0, :2], X, sorter=i), ValueError),
        (lambda i: np.histogram(X, i[::-1]), ValueError),
        (lambda i: np.fft.rfft(i * 1j), TypeError),
    ],
)
def test_arguments_that_numpy_refuses(gpu, f, error):
    for i in np.array([0, 3]), asarray([0, 3], device=gpu):
        with pytest.raises(error):
            f(i)


def test_the_same_functions_with_good_arguments(gpu):
    def f(i):
        return (
            np.delete(X, i, 0),
            np.delete(X, i > 0, 0),
            np.delete(X, i[:0], 0),
            np.ravel_multi_index((i, i), (3, 4), "wrap"),
            np.digitize(X, i[:0:-1]),
            np.searchsorted(X[0, :3], X, sorter=i % 3),
        )

    assert_as_numpy(gpu, f, np.array([-3, 1, 2]))


@pytest.mark.parametrize("f", [np.sinc, np.angle, lambda x: np.round(x, 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_values(gpu, f, dtype):
    assert_as_numpy(gpu, f, np.array([np.nan, -0.0, 0.0, 0.35, -2.45], dtype))


@pytest.mark.parametrize("part", [..., (0, 0), (0, 0, ...)])
def test_a_pickle_comes_back_to_its_gpu(gpu, part):
    x = asarray(X, device=gpu)[part]
    clone = pickle.loads(pickle.dumps(x))
    assert (clone.device, type(clone)) == (gpu, type(x))
    assert_array_equal(clone.numpy(), X[part])
