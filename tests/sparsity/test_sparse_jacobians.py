"""``sparse=True``: the entries, how tight the pattern is, and when it is found anew."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage, signal, sparse
from scipy.sparse.linalg import spsolve

import npgrad
from npgrad.batching.rules import _BY_NAME
from npgrad.core.primitive import PRIMITIVES
from npgrad.sparsity import convolutions, propagation
from npgrad.sparsity.sets import Sets
from npgrad.transforms import sparse_jacobians
from tests.device import standin
from tests.transforms.kit import failed_attempts

N = 120
X = 1 + np.sin(np.arange(N) ** 2) / 2
BAND = np.eye(N, k=-1) - 2 * np.eye(N) + np.eye(N, k=1)
STORED = sparse.csr_array(BAND)
EDGES = np.random.default_rng(0).integers(N, size=(2, 150))


@pytest.fixture(autouse=True)
def searches(monkeypatch):
    """Return a list that gains one entry each time that a pattern is built."""
    found, pattern = [], Sets.pattern
    monkeypatch.setattr(Sets, "pattern", lambda *args: found.append(1) or pattern(*args))
    monkeypatch.setattr(sparse_jacobians, "_plans", type(sparse_jacobians._plans)())
    return found


def element_loop(u):
    r = np.zeros(len(u))
    for i in range(1, len(u) - 1):
        r[i] = u[i - 1] - 2 * u[i] + u[i + 1] + np.exp(u[i])
    return r


def scattered(u):
    flow, net = np.sinh(u[EDGES[0]] - u[EDGES[1]]), np.zeros(N)
    np.add.at(net, EDGES[0], flow)
    return net - np.bincount(EDGES[1], flow, N)


def in_place(u):
    v = u.copy()
    v[1:] += u[:-1] ** 2
    v.reshape(-1, 2).T[0] *= u[1::2]
    v[0] = 1
    return v


def upwind(u):
    r = np.zeros(len(u))
    for i in range(1, len(u) - 1):
        if u[i] > 1:
            r[i] = u[i] * (u[i] - u[i - 1])
        else:
            r[i] = u[i] * (u[i + 1] - u[i])
    return r


TIGHT = {
    "slices": lambda u: u[2:] * u[:-2] - np.exp(u[1:-1]),
    "roll": lambda u: np.roll(u, 1) * np.pad(u, (0, 2))[2:],
    "dense operator": lambda u: BAND @ u**2,
    "dense operator, from the right": lambda u: u.reshape(4, -1) @ BAND[:30, :30],
    "sparse operator": lambda u: STORED @ np.sin(u),
    "assembled operator": lambda u: sparse.diags_array([u, u[1:]], offsets=[0, 1]) @ u,
    "adjacency": lambda u: np.sum((BAND > 0) * np.sin(u[:, None] - u), axis=1),
    "einsum": lambda u: np.einsum("ij,ij->i", u.reshape(-1, 3), u.reshape(-1, 3)),
    "stacked solves": lambda u: np.linalg.solve(u.reshape(-1, 2, 2) + np.eye(2) * 3, np.ones(2)),
    "norms": lambda u: np.linalg.norm(u.reshape(-1, 3), axis=1),
    "convolve": lambda u: np.convolve(u, [1.0, 2.0, 3.0], "same") ** 2,
    "filter": lambda u: ndimage.laplace(u.reshape(10, 12) ** 2),
    "gradient": lambda u: np.gradient(u**2),
    "arrowhead": lambda u: np.append(u[1:] * u[0], np.sum(u**2)),
    "complex": lambda u: np.exp(1j * u[1:]) * u[:-1],
    "element loop": element_loop,
    "scattered": scattered,
    "in place": in_place,
}


@pytest.mark.parametrize("name", TIGHT)
def test_entries_and_pattern(name):
    f = TIGHT[name]
    dense = npgrad.jacobian(f)(X).reshape(-1, N)
    with failed_attempts() as failures:
        found = npgrad.jacobian(f, sparse=True)(X)
    assert type(found) is sparse.csr_array and found.has_canonical_format and not failures
    assert_allclose(found.toarray(), dense, atol=1e-12)
    assert found.nnz <= 1.05 * np.count_nonzero(dense)


@pytest.mark.parametrize("name", TIGHT)
def test_hessians(name):
    def loss(u):
        return np.sum(np.abs(TIGHT[name](u)[:-1] + 9) ** 3)

    dense, found = npgrad.hessian(loss)(X), npgrad.hessian(loss, sparse=True)(X)
    assert_allclose(found.toarray(), dense, atol=1e-10 * np.abs(dense).max())
    assert (found != found.T).nnz == 0
    # The zeros of a factor are not propagated into later products, and a gradient has such
    # products.
    assert found.nnz <= 1.2 * np.count_nonzero(dense) or name == "adjacency"


@pytest.mark.parametrize("name", ["slices", "sparse operator", "arrowhead", "element loop"])
def test_a_replay_gives_matrices_of_its_own(name):
    compiled = npgrad.jit(npgrad.jacobian(TIGHT[name], sparse=True), strict=True)
    for x in X, X + 1, X + 2, X + 3:
        found = compiled(x)
        assert type(found) is sparse.csr_array
        assert_allclose(found.toarray(), npgrad.jacobian(TIGHT[name])(x), atol=1e-12)
        found.data[:] = found.indices[:] = found.indptr[:] = 0
    assert compiled.stats().replays >= 2


def test_the_pattern_holds_for_both_sides_and_is_reused(searches):
    def f(u):
        return np.where(u[1:-1] > 1, u[2:], u[:-2]) + np.maximum(u[1:-1], 1.2)

    for x in X, 2 - X, 0 * X:
        found = npgrad.jacobian(f, sparse=True)(x)
        assert found.nnz == 3 * (N - 2)
        assert_allclose(found.toarray(), npgrad.jacobian(f)(x))
    assert len(searches) == 1


def test_an_entry_that_is_zero_here_stays_in_the_pattern():
    assert npgrad.jacobian(lambda u: u[1:] * u[:-1], sparse=True)(np.zeros(5)).nnz == 8


@pytest.mark.parametrize("wrap", [lambda f: f, npgrad.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "f",
    [
        lambda u: u[1:] * u[:-1] if u[0] > 1 else u[:-1] * u[:0:-1],
        lambda u: u[np.argsort(u)] * u,
        lambda u: np.interp(u, np.linspace(0, 2, N), u**2),
        lambda u: np.maximum.accumulate(u),
        lambda u: (np.abs(u[:, None] - u) < 0.01) @ u,
        upwind,
    ],
)
def test_a_pattern_that_depends_on_the_point(f, wrap):
    jacobian, rng = wrap(npgrad.jacobian(f, sparse=True)), np.random.default_rng(1)
    for x in X, X + 1e-9, 2.01 - X, *rng.uniform(0.5, 1.5, (4, N)), X:
        assert_allclose(jacobian(x).toarray(), npgrad.jacobian(f)(x), atol=1e-12)


def test_a_constant_that_changes():
    operator = BAND.copy()
    jacobian = npgrad.jit(npgrad.jacobian(lambda u: operator @ u, sparse=True))
    for _ in range(3):
        jacobian(X)
    operator[0, -1] = 5
    assert_allclose(jacobian(X).toarray(), operator)


def test_a_long_loop_stays_sparse(searches):
    x = np.linspace(0, 1, 20_000)
    npgrad.jvp(element_loop, (x,), (x,))  # From now on the whole loop is compiled.
    for scale in 1, 2:
        found = npgrad.jacobian(element_loop, sparse=True)(scale * x)
        assert found.nnz == 3 * (len(x) - 2)
        assert_allclose(found.diagonal()[1:-1], np.exp(scale * x[1:-1]) - 2)
    assert len(searches) == 1


def test_a_large_arrowhead():
    x = np.linspace(1, 2, 50_000)
    assert npgrad.jacobian(TIGHT["arrowhead"], sparse=True)(x).nnz == 3 * len(x) - 2
    found = npgrad.hessian(lambda u: np.sum((u[:-1] * u[-1]) ** 2), sparse=True)(x)
    assert_allclose(found[[-1]].toarray()[0, :-1], 4 * x[:-1] * x[-1])


def test_a_rule_that_takes_only_arrays():
    double = npgrad.primitive(lambda x: 2 * x).defvjp(
        lambda g, out, x: 2 * np.frombuffer(g.tobytes())
    )

    def f(u):
        return np.concatenate([upwind(u), double(u[:3])])

    for x in X, 2.01 - X:
        assert_allclose(npgrad.jacobian(f, sparse=True)(x).toarray(), npgrad.jacobian(f)(x))


def test_pytrees_are_flattened_and_arguments_are_not():
    def f(p, y):
        return {"a": p["u"] * p["k"], "b": y[::-1] ** 2, "fixed": np.ones(1), "none": None}

    p, y = {"u": np.array([1.0, 2.0]), "k": 3.0}, [4, 5]
    in_p, in_y = npgrad.jacobian(lambda p, y: f(p, np.array(y)), (0, 1), sparse=True)(p, y)
    assert in_p.toarray().tolist() == [[3, 0, 1], [0, 3, 2], *[[0, 0, 0]] * 3]
    assert in_y.toarray().tolist() == [[0, 0], [0, 0], [0, 10], [8, 0], [0, 0]]
    blocks = npgrad.hessian(lambda u, k: np.sum(u**2) * k, (0, 1), sparse=True)(p["u"], 3.0)
    assert sparse.block_array(blocks).toarray().tolist() == [[6, 0, 2], [0, 6, 4], [2, 4, 0]]


@pytest.mark.parametrize("x", [X.astype(np.float32), np.arange(N), X[::-2], X[:0], np.float64(2)])
def test_input_as_users_have_it(x):
    found = npgrad.jacobian(np.square, sparse=True)(x)
    assert found.dtype == (np.float32 if x.dtype == np.float32 else np.float64)
    assert_allclose(found.toarray(), np.diag(2 * np.ravel(x)))


def test_a_result_that_does_not_depend_on_the_argument():
    found = npgrad.jacobian(lambda u: np.ones(3), sparse=True)(X)
    assert (found.shape, found.nnz) == ((3, N), 0)
    assert npgrad.hessian(np.sum, sparse=True)(X).nnz == 0


def test_an_infinite_entry_spoils_no_other():
    with pytest.warns(npgrad.GradientWarning, match="inf or NaN"):
        found = npgrad.jacobian(lambda u: np.sqrt(u[1:]) + u[:-1], sparse=True)(
            np.array([1.0, 0, 4])
        )
    assert found.toarray().tolist() == [[1, np.inf, 0], [0, 1, 0.25]]


def test_a_newton_step_can_be_differentiated_and_compiled():
    def step(k, solve, **how):
        def residual(u):
            return STORED @ u - k * np.exp(u)

        return np.sum(solve(npgrad.jacobian(residual, **how)(X), residual(X)) ** 2)

    expected = npgrad.grad(step)(0.3, np.linalg.solve)
    compiled = npgrad.jit(npgrad.grad(lambda k: step(k, spsolve, sparse=True)), strict=True)
    assert [compiled(k) for k in (0.2, 0.3)][1] == pytest.approx(expected)


def test_a_pattern_that_does_not_fit_says_so():
    with pytest.raises(MemoryError, match="not sparse enough"):
        npgrad.jacobian(lambda u: u / np.sum(u), sparse=True)(np.ones(300_000))


@pytest.mark.parametrize("name", ["slices", "arrowhead", "convolve", "dense operator"])
def test_on_the_stand_in(name):
    found = npgrad.jacobian(TIGHT[name], sparse=True)(standin.put(X))
    assert_allclose(found.toarray(), npgrad.jacobian(TIGHT[name])(X), atol=1e-12)


def test_pickling():
    assert pickle.loads(pickle.dumps(npgrad.jacobian(np.diff, sparse=True)))(X).nnz == 2 * N - 2


@pytest.mark.parametrize("wrap", [lambda f: f, npgrad.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("dtype", "rate", "penalty", "at_first"),
    [(np.float64, 1e11, 1, 0), (np.float32, 1e5, 1, 0), (np.float64, 1, 1, 1e-12),
     (np.float64, 1, 1e12, 1), (np.float32, 1, 1e6, 1)],
)  # fmt: skip
def test_a_new_entry_beside_much_larger_ones(dtype, rate, penalty, at_first, wrap):
    n = 500

    def reacts(y):
        r = np.zeros_like(y)
        for i in range(1, n - 1):
            r[i] = y[i - 1] - 2 * y[i] + y[i + 1]
            r[n + i] = -rate * y[n + i] ** 2
            if y[i] > 1:
                r[n + i] += 3 * y[i]
        r[0] = penalty * np.sum(y[100:103])
        return r

    jacobian = wrap(npgrad.jacobian(reacts, sparse=True))
    for _ in range(3):
        jacobian(np.repeat([0.5, at_first], n).astype(dtype))
    for hot in 100, 101, 102:
        y = np.repeat([0.5, 1], n).astype(dtype)
        y[hot] = 2
        assert jacobian(y)[n + hot, hot] == 3


KERNEL, CROSS = np.array([1.0, 0, 0, 2, 0, -3]), np.array([[0, 1.0, 0], [2, -4, 3], [0, 5, 0]])


@pytest.mark.parametrize(
    "f",
    [
        *[lambda x, m=mode: np.convolve(x, KERNEL, m) for mode in ("full", "same", "valid")],
        *[lambda x, m=mode: np.correlate(KERNEL, x, m) for mode in ("full", "same", "valid")],
        lambda x: np.convolve(x[:3], KERNEL, "valid"),
        lambda x: ndimage.convolve(x.reshape(10, -1), CROSS, mode="wrap"),
        lambda x: ndimage.correlate1d(x.reshape(10, -1), KERNEL, 0, mode="constant", origin=1),
        lambda x: signal.convolve2d(CROSS, x.reshape(10, -1)),
        lambda x: signal.lfilter(KERNEL, [2.0], x.reshape(-1, 2), axis=0),
    ],
)
def test_the_zeros_of_a_kernel_are_left_out(f):
    dense = npgrad.jacobian(f)(X).reshape(-1, N)
    matrix = npgrad.jacobian(f, sparse=True)(X)
    assert_allclose(matrix.toarray(), dense, atol=1e-12)
    assert matrix.nnz == np.count_nonzero(dense.round(12))
    energy = lambda x: np.sum(f(x) ** 4)  # noqa: E731
    hessian = npgrad.hessian(energy, sparse=True)(X).toarray()
    assert_allclose(hessian, npgrad.hessian(energy)(X), atol=1e-8)


def test_a_kernel_that_changes_under_jit():
    jacobian = npgrad.jit(npgrad.jacobian(np.convolve, sparse=True))
    for kernel in KERNEL, KERNEL, KERNEL[::-1].copy(), KERNEL + 1:
        assert_allclose(jacobian(X, kernel).toarray(), npgrad.jacobian(np.convolve)(X, kernel))


def test_a_loop_over_an_unordered_mesh_has_its_exact_pattern():
    n = 3000
    a, b = np.random.default_rng(0).integers(n, size=(2, 3 * n))

    def flows(u):
        r = np.zeros(n)
        for i, j in zip(a, b, strict=True):
            r[i] += u[i] * u[j]
        return r

    u = np.linspace(1, 2, n)
    expected = sparse.csr_array((np.r_[u[b], u[a]], (np.r_[a, a], np.r_[a, b])), (n, n))
    matrix = npgrad.jacobian(flows, sparse=True)(u)
    assert matrix.nnz == expected.nnz and abs(matrix - expected).max() < 1e-12


def test_the_tables_name_primitives_that_exist():
    tables = _BY_NAME, propagation._PRODUCTS, propagation._PASS_ON_THE_FIRST, convolutions.NAMES
    npgrad.grad(np.sin)(1.0)  # A call loads the rules of the libraries that have been imported.
    assert set().union(*tables) - set(PRIMITIVES) == set()


def test_a_matrix_that_existed_before_comes_back_from_jit_as_itself():
    with pytest.warns(RuntimeWarning, match="uncompiled"):
        assert npgrad.jit(lambda x: (2 * x, STORED))(X)[1] is STORED
