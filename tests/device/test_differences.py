"""Where CuPy differs from NumPy, often in silence, npgrad gives NumPy's results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from npgrad import asarray, grad, jit, value_and_grad
from npgrad.values import on_host
from tests import standin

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
        slopes = grad(lambda v: np.sum(np.sin(v * scale)))(x)
        scale[...] = 5
        return slopes.sum()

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
