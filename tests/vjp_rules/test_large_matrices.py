"""Large matrices, whose rules use their structure: values, errors and memory."""

import tracemalloc

import numpy as np
import pytest
from numpy import linalg

import npgrad
from npgrad import GradientWarning, grad
from npgrad.core.values import on_host
from npgrad.vjp_rules.linalg import lapack
from tests.device import standin

sla = pytest.importorskip("scipy.linalg")
pytestmark = pytest.mark.filterwarnings("error")
needs_lapack = pytest.mark.skipif(not lapack.takes(np.ones(1)), reason="NumPy's LAPACK is hidden")
N = 139  # Several blocks, of unequal sizes.


def draw(*shape, dtype=float):
    x, y = np.random.default_rng(sum(shape)).normal(size=(2, *shape))
    return (x + 1j * y if np.dtype(dtype).kind == "c" else x).astype(dtype)


def definite(dtype=float, n=N):
    """Return a matrix whose two triangles belong to different positive definite matrices."""
    x = draw(n, n, dtype=dtype)
    return x @ x.conj().T / n + np.eye(n, dtype=dtype) + x / n


def total(x):
    return np.sum(np.sin(x)).real


def check_direction(f, x, step=1e-6):
    t = np.cos(draw(*x.shape, dtype=x.dtype)) / 10
    measured = (f(x + step * t) - f(x - step * t)) / (2 * step)
    assert np.vdot(grad(f)(x), t).real == pytest.approx(measured, rel=1e-5)
    assert npgrad.jvp(f, (x,), (t,))[1] == pytest.approx(measured, rel=1e-5)


def assert_close(got, want, tolerance=1e-11):
    assert np.abs(got - want).max() <= tolerance * np.abs(want).max()


FUNCTIONS = {
    "cholesky": lambda a: linalg.cholesky(a),
    "cholesky upper": lambda a: linalg.cholesky(a, upper=True),
    "cholesky stack": lambda a: linalg.cholesky(np.stack([a, a.T])),
    "solve": lambda a: linalg.solve(a[::-1], a[0] ** 2),
    "solve columns": lambda a: linalg.solve(a[::-1], a[:3].T),
    "solve lower": lambda a: linalg.solve(linalg.cholesky(a), a[0]),
    "solve upper": lambda a: linalg.solve(np.triu(a), a[:3].T),
    "solve mixed": lambda a: linalg.solve(a.real, a[0] * 1j),
    "slogdet": lambda a: np.multiply(*linalg.slogdet(a[::-1])) / N,
    "slogdet lower": lambda a: np.multiply(*linalg.slogdet(-np.tril(a))) / N,
    "det": lambda a: linalg.det(np.eye(N, dtype=a.dtype)[::-1] + a / N),
    "scipy cholesky": lambda a: sla.cholesky(a),
    "scipy solve": lambda a: sla.solve(a, a[0] ** 2, transposed=a.dtype.kind == "f"),
    "cho_factor": lambda a: sla.cho_factor(a)[0],
    "cho_factor lower": lambda a: sla.cho_factor(a, lower=True)[0],
    "cho_solve": lambda a: sla.cho_solve(sla.cho_factor(a), a[0] ** 2),
    "cho_solve lower": lambda a: sla.cho_solve((a, True), a[:3].T),
    "solve_triangular": lambda a: sla.solve_triangular(a, a[-1]),
    "solve_triangular adjoint": lambda a: sla.solve_triangular(a, a[:3].T, "C", True),
    "solve_triangular unit": lambda a: sla.solve_triangular(a.T, a[:2].T, 0, True, True),
    "lu_solve": lambda a: sla.lu_solve(sla.lu_factor(a[::-1]), a[0] ** 2),
}
each_function = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)


@each_function
@pytest.mark.parametrize("dtype", "fdFD")
@pytest.mark.parametrize("order", "CF")
def test_value_and_gradient_with_and_without_lapack(f, dtype, order, monkeypatch):
    a, tolerance = definite(dtype).copy(order), 1e-11 if dtype in "dD" else 1e-3
    got, want = npgrad.vjp(f, a)[0], f(a)
    assert (got.dtype, got.strides) == (want.dtype, want.strides)
    assert_close(got, want, tolerance)
    gradient = grad(lambda a: total(f(a)))(a)
    monkeypatch.setattr(lapack, "_library", lambda: None)
    assert_close(gradient, grad(lambda a: total(f(a)))(a), tolerance)


@each_function
@pytest.mark.parametrize("dtype", "dD")
def test_two_orders(f, dtype):
    a, slope = definite(dtype), grad(lambda a: total(f(a)))
    check_direction(lambda a: total(f(a)), a)
    check_direction(lambda a: total(slope(a)), a)


@each_function
def test_masked_pass_and_jit(f):
    def loss(a):
        return total(f(a))

    def with_unused_nan(a):
        return loss(a) + np.sum(np.where(False, np.sqrt(0 * a), 0))

    a, compiled = definite(), npgrad.jit(grad(loss))
    assert_close(grad(with_unused_nan)(a), grad(loss)(a))
    assert_close(grad(npgrad.jit(loss))(a), grad(loss)(a))
    for x in (a, a.T.copy(), a):
        assert_close(compiled(x), grad(loss)(x))


def test_one_graph_serves_triangular_and_full_matrices():
    slope = grad(lambda a: total(linalg.solve(a, np.ones(N))) + linalg.slogdet(a)[1])
    a, compiled = definite(), npgrad.jit(slope)
    for x in (np.tril(a), a, np.triu(a), a):
        assert_close(compiled(x), slope(x))


def test_cholesky_of_an_ill_conditioned_matrix():
    s = np.linspace(0, 1, 300)
    squares, y = (s[:, None] - s) ** 2, np.sin(9 * s)
    k = np.exp(-20 * squares)

    def loss(scale):
        factor = linalg.cholesky(np.exp(-scale * squares) + 1e-8 * np.eye(300))
        return np.sum(linalg.solve(factor, y) ** 2) / 2 + np.sum(np.log(np.diag(factor)))

    factor = linalg.cholesky(k + 1e-8 * np.eye(300))
    inner = linalg.solve(factor, linalg.solve(factor, -squares * k).T)
    white = linalg.solve(factor, y)
    assert grad(loss)(20.0) == pytest.approx((np.trace(inner) - white @ inner @ white) / 2, 1e-6)


def changed(a, index, value):
    a = a.copy()
    a[index] = value
    return a


@pytest.mark.parametrize(
    "f",
    [
        lambda a: linalg.cholesky(changed(a, (-1, -1), -1)),
        lambda a: linalg.solve(changed(a, 5, 0), a[0]),
        lambda a: linalg.solve(changed(np.triu(a), (5, 5), 0), a[0]),
        lambda a: linalg.solve(a, a[0, 1:]),
        lambda a: sla.cho_factor(changed(a, (-1, -1), -1)),
        lambda a: sla.cholesky(changed(a, (-1, 0), np.nan)),
        lambda a: sla.solve_triangular(changed(a, (5, 5), 0), a[0]),
        lambda a: sla.solve_triangular(a, changed(a[0], 5, np.inf)),
        lambda a: sla.cho_solve((a, True), a[0, 1:]),
    ],
)
def test_errors(f):
    with pytest.raises(ValueError) as expected:
        f(definite())
    with pytest.raises(expected.type):
        grad(lambda a: total(f(a)[0]))(definite())


def test_determinants_of_a_singular_matrix():
    a = changed(np.eye(N), (0, 0), 0)
    with pytest.warns(GradientWarning, match="inf or NaN"):
        assert npgrad.value_and_grad(lambda a: linalg.slogdet(a)[1])(a)[0] == -np.inf
    assert_close(grad(linalg.det)(a), np.eye(N) - a)


def test_solving_after_the_matrix_was_overwritten():
    def loss(a):
        a = a.copy()
        x = linalg.solve(a, np.ones(N))
        a[0, -1] += 1
        return total(linalg.solve(a, x))

    check_direction(loss, definite())


def matrices_held(f, x, n=400):
    """Return the peak memory of a gradient, in units of one n x n matrix."""
    slope = grad(f)
    slope(x)
    tracemalloc.start()
    try:
        slope(x)
        return tracemalloc.get_traced_memory()[1] / (8 * n * n)
    finally:
        tracemalloc.stop()


@needs_lapack
def test_memory_of_cholesky():
    assert matrices_held(lambda a: np.sum(linalg.cholesky(a)), definite(n=400)) < 4.5


@needs_lapack
def test_a_loop_holds_one_factorisation():
    def loss(a):
        x = a[0]
        for _ in range(10):
            x = linalg.solve(a, x)
        return np.sum(x)

    assert matrices_held(loss, definite(n=400)) < 5.5


@pytest.mark.parametrize(
    "product",
    [
        lambda a, x: a @ x,
        lambda a, x: x @ a,
        lambda a, x: np.dot(a.T, x),
        lambda a, x: a.reshape(2, 400, 200).mT @ x,
        lambda a, x: np.matvec(a, np.stack([x, x])),
        lambda a, x: np.vecmat(np.stack([x, x]), a),
    ],
)
def test_a_constant_matrix_is_not_copied(product):
    a, x = draw(400, 400), draw(400)
    check_direction(lambda x: np.sum(product(a, x)), x)
    assert matrices_held(lambda x: np.sum(product(a, x)), x) < 0.2


@pytest.mark.parametrize("product", [np.matvec, lambda a, xs: a @ xs[..., None]])
def test_one_matrix_times_many_vectors(product):
    a, xs = draw(400, 400), draw(20, 400) / 20
    check_direction(lambda a: total(product(a, xs)), a)
    assert matrices_held(lambda a: total(product(a, xs)), a) < 3.5


@pytest.mark.parametrize("product", [lambda a, x: a @ x, lambda a, x: x @ a])
@pytest.mark.parametrize("order", "CF")
def test_a_gradient_lies_in_memory_as_its_matrix_does(product, order):
    a, x = draw(400, 400).copy(order), draw(400)
    check_direction(lambda a: total(product(a, x)), a)
    assert grad(lambda a: total(product(a, x)))(a).strides == a.strides
    assert matrices_held(lambda a: total(product(a, x)), a) < 2.5


def test_vecdot_of_a_complex_matrix():
    a, x = draw(400, 400, dtype=complex), draw(400, dtype=complex) / 400
    check_direction(lambda x: total(np.vecdot(a, x)), x)
    check_direction(lambda a: total(np.vecdot(a, x)), a)
    assert matrices_held(lambda x: total(np.vecdot(a, x)), x) < 0.2


def test_jit_sees_a_constant_matrix_change():
    a, x = definite(), draw(N)
    slope = grad(lambda x: total(linalg.solve(a, x)))
    compiled = npgrad.jit(slope)
    for step in range(6):
        assert_close(compiled(x), slope(x))
        a[3, 7] += step // 2


@needs_lapack
def test_a_loop_holds_one_factorisation_of_a_constant():
    a, x = definite(n=400), npgrad.asarray(draw(400), requires_grad=True)
    tracemalloc.start()
    try:
        for _ in range(10):
            x = linalg.solve(a, x)
        assert tracemalloc.get_traced_memory()[0] < 2.5 * a.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("gpu", standin.GPUS)
@pytest.mark.parametrize("name", ["solve", "solve lower", "cholesky stack", "slogdet", "det"])
def test_on_a_gpu(gpu, name):
    a, slope = definite(), grad(lambda a: total(FUNCTIONS[name](a)))
    assert_close(on_host(slope(npgrad.asarray(a, device=gpu))), slope(a))
