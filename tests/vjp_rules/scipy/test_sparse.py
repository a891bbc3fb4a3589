"""Programs that use ``scipy.sparse``, and the warnings and errors that they can meet."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import linalg

import npgrad
from tests.vjp_rules.scipy.programs import check

pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")

N = 4
X = np.array([0.7, 0.0, 1.3, 0.4])  # The entry that is 0 has a gradient too.
LOAD = np.array([1.0, -2.0, 0.5, 3.0])
SPRING = np.array([[1.0, -1.0], [-1.0, 1.0]])
LAPLACIAN = sparse.diags([-1.0, 3.0, -1.0], [-1, 0, 1], shape=(N, N), format="csr")


def diagonals(x):
    return linalg.spsolve(sparse.diags([x[1:], 3 + x, -x[0]], [-1, 0, 1], format="csc"), LOAD)


def implicit_steps(x):
    step = sparse.identity(N) + x[0] * LAPLACIAN / x[2] - sparse.diags_array(x) * 0.1
    solve, u = linalg.factorized(step.tocsc()), LOAD
    for _ in range(3):
        u = solve(u + x)
    return u


def weighted_differences(x):
    d = sparse.eye(N) - sparse.eye(N, k=1)
    return linalg.spsolve((d.T * sparse.diags(1 + x) * d).tocsr(), LOAD[:, None])


def assembled_by_element(x):
    k = sparse.lil_matrix((N, N))
    for e in range(N - 1):
        for i in range(2):
            for j in range(2):
                k[e + i, e + j] += (1 + x[e]) * SPRING[i, j]
    k[0, :] = 0
    k[0, 0] = 1
    return linalg.spsolve(k.tocsr(), LOAD)


def assembled_by_block(x):
    k, m = sparse.lil_matrix((N, N)), sparse.lil_array((N, N))
    for e in range(N - 1):
        k[np.ix_([e, e + 1], [e, e + 1])] += x[e] * SPRING
        m[e : e + 2, e : e + 2] += x[e] * SPRING
    return (k + 2 * m)[1:, 1:].toarray()


def assembled_from_lists(x):
    entries, rows, columns = [], [], []
    for i in range(N):
        entries += [x[i] ** 2, 1.0, x[i]]
        rows += [i, i, i]
        columns += [i, i, (i + 1) % N]
    return LOAD @ sparse.csr_matrix((entries, (rows, columns)), shape=(N, N))


def assembled_in_a_buffer(x):
    entries = np.zeros(N)
    k = sparse.coo_array((entries, (np.arange(N), [1, 2, 3, 0])))
    entries[1:] = x[1:]
    return k @ LOAD


def data_changed_in_place(x):
    k = LAPLACIAN.copy()
    k.data[:N] *= x
    k *= x[0]
    k += LAPLACIAN
    k.data = k.data**2
    return k.dot(x)


def boundary_conditions(x):
    k = (LAPLACIAN + sparse.diags(x)).tocsr()
    k[0, :] = 0
    k[0, 0] = 1
    k.eliminate_zeros()
    k.setdiag(k.diagonal() + x[3])
    keep = np.array([True, True, False, True])
    return linalg.spsolve(k[keep][:, keep], x[keep])


def graph_laplacian(x):
    w = sparse.coo_matrix((x, ([0, 1, 2, 0], [1, 2, 3, 3])), shape=(N, N))
    w = w + w.T
    degrees = np.asarray(w.sum(axis=1)).ravel() + w.sum(axis=0).A1 + np.array(w.mean(0))[0]
    return (sparse.diags(degrees) - w).power(2) @ LOAD


def two_dimensions(x):
    line = sparse.spdiags([x, 4 + x, x], [-1, 0, 1], N, N)
    k = (
        sparse.kron(sparse.eye(2), line)
        + sparse.kron(line, np.eye(2))
        + sparse.kronsum(SPRING, line)
    )
    return linalg.cg(k.T @ k, np.arange(8.0), rtol=1e-13)[0]


def blocks(x):
    a = sparse.diags_array([x, x[1:]], offsets=[0, 1])
    both = sparse.block_diag([sparse.triu(a, 1), -abs(a + LAPLACIAN).T], format="csr")
    return sparse.bmat([[both, None], [None, a]]).reshape(6, 24).astype(complex).real.toarray()


def conversions(x):
    a = sparse.csr_array(np.outer(x, LOAD))
    for format in ("csc", "coo", "dia", "csc", "bsr", "coo", "lil", "csc", "dia", "coo", "csr"):
        a = a.asformat(format, copy=True).T
    return a[1] @ x + a[1, 2] + a.trace() + (a / LOAD).sum() + linalg.norm(a)


def constant_operator(x):
    operator = linalg.LinearOperator((N, N), lambda v: LAPLACIAN @ v)
    ilu = linalg.LinearOperator((N, N), linalg.spilu(LAPLACIAN.tocsc()).solve)
    first = linalg.cg(operator, x, rtol=1e-13, M=ilu)[0]
    return linalg.gmres(LAPLACIAN + sparse.diags(x[1:], 1), first, rtol=1e-13, M=ilu)[0]


PROGRAMS = [
    diagonals, implicit_steps, weighted_differences, assembled_by_element, assembled_by_block,
    assembled_from_lists, assembled_in_a_buffer, data_changed_in_place, boundary_conditions,
    graph_laplacian, two_dimensions, blocks, conversions, constant_operator,
]  # fmt: skip


@pytest.mark.parametrize("f", PROGRAMS)
def test_program(f):
    np.testing.assert_allclose(npgrad.vjp(f, X)[0], f(X), rtol=1e-10, strict=True)
    derivatives = np.stack([(f(X + h) - f(X - h)) / 2e-6 for h in 1e-6 * np.eye(N)], axis=-1)
    np.testing.assert_allclose(npgrad.jacobian(f)(X), derivatives, rtol=1e-5, atol=1e-6)
    gradient = npgrad.grad(lambda x: np.sum(f(x) ** 2))
    compiled = npgrad.jit(gradient, strict=True)
    for x in (X, X + 0.25):
        np.testing.assert_allclose(compiled(x), gradient(x), rtol=1e-9, atol=1e-12)


def test_a_matrix_with_tracked_entries_is_scipys_own():
    def f(x):
        a = (sparse.diags(x) + LAPLACIAN).tocsc()
        assert type(a) is sparse.csc_matrix
        assert (a.nnz, a.shape, a.dtype) == (LAPLACIAN.nnz, (N, N), np.float64)
        return a.sum()

    assert np.all(npgrad.grad(f)(X) == 1)


def test_jit_follows_indices_that_are_arguments():
    def f(x, rows):
        return (sparse.csr_array((x, (rows, np.arange(N))), shape=(N, N)) @ LOAD)[0]

    compiled = npgrad.jit(npgrad.grad(f), strict=True)
    for rows in np.array([[0, 0, 1, 1], [1, 0, 0, 1]]):
        np.testing.assert_array_equal(compiled(X, rows), LOAD * (rows == 0))


@pytest.mark.parametrize("format", ["csr", "coo", "dia", "lil"])
def test_jit_notices_a_change_to_a_closed_over_matrix(format):
    k = LAPLACIAN.asformat(format, copy=True)
    gradient = npgrad.grad(lambda x: np.sum(k @ x + k.T @ x + (x[0] * k) @ LOAD))
    compiled = npgrad.jit(gradient, strict=True)
    for corner in (3.0, 5.0, 5.0, 7.0):
        k.setdiag([corner])
        np.testing.assert_allclose(compiled(X), gradient(X))


@pytest.mark.parametrize("format", ["csr", "lil"])
def test_a_matrix_that_outlives_the_call_is_plain(format):
    k = LAPLACIAN.asformat(format, copy=True)

    def f(x):
        k[0, 0] = x
        return k.sum()

    assert npgrad.grad(f)(7.0) == 1
    assert type(k.toarray()) is np.ndarray
    assert k.toarray()[0, 0] == 7
    assert type(k.data) is np.ndarray


def test_changing_a_matrix_after_its_use_leaves_the_gradient_alone():
    def f(x):
        k = sparse.diags(np.ones(100_000), format="csr")
        y = k @ x
        k *= 5.0
        return y.sum()

    assert np.all(npgrad.grad(f)(np.ones(100_000)) == 1)


def test_nothing_is_made_dense():
    def f(x):
        k = sparse.diags([-x[1:], 3 * x, -x[1:]], [-1, 0, 1]).tocsc()
        return linalg.spsolve((k @ k + k.T)[1:, 1:], x[1:]).sum()

    gradient = npgrad.grad(f)
    gradient(np.ones(5))
    tracemalloc.start()
    gradient(np.ones(10_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_one_factorisation_serves_the_adjoint_too(monkeypatch):
    npgrad.grad(lambda x: diagonals(x).sum())(X)
    calls, splu = [], linalg.splu
    monkeypatch.setattr(linalg, "splu", lambda *args, **kw: calls.append(1) or splu(*args, **kw))
    npgrad.grad(lambda x: diagonals(x).sum())(X)
    assert len(calls) == 1


@pytest.mark.parametrize(("b", "which"), [(LOAD, r"converge\."), (np.zeros(N), "adjoint")])
def test_a_solver_that_did_not_converge_warns(b, which):
    with pytest.warns(npgrad.GradientWarning, match=which):
        npgrad.grad(lambda b: linalg.cg(LAPLACIAN, b, maxiter=1)[0] @ LOAD)(b)


@pytest.mark.parametrize("solver", [linalg.cg, linalg.bicgstab])
def test_the_adjoint_has_a_scale_of_its_own(solver):
    got = npgrad.grad(lambda b: 1e-30 * solver(LAPLACIAN, b, rtol=0, atol=1e-9)[0] @ LOAD)(X)
    np.testing.assert_allclose(got, 1e-30 * linalg.spsolve(LAPLACIAN, LOAD), rtol=1e-8)


def test_a_singular_matrix_warns():
    with pytest.warns(linalg.MatrixRankWarning), pytest.warns(npgrad.GradientWarning):
        npgrad.grad(lambda x: linalg.spsolve(sparse.diags(x, format="csc"), LOAD).sum())(X)


@pytest.mark.parametrize(
    ("f", "match"),
    [
        (lambda x: linalg.splu(sparse.diags(1 + x, format="csc")).U.diagonal(), r"\.U"),
        (lambda x: linalg.spsolve(sparse.diags(1 + x), LAPLACIAN), "dense b"),
        (lambda x: linalg.eigs(LAPLACIAN + sparse.diags(x), 1)[0].real, None),
        (lambda x: linalg.spilu(sparse.diags(1 + x, format="csc")).solve(LOAD), None),
        (lambda x: sparse.dok_array((N, N)).__setitem__((0, 0), x[1]), "dok"),
        (lambda x: sparse.diags(x).todok() @ LOAD, None),
        (lambda x: (sparse.diags(x).tocsr().maximum(LAPLACIAN)) @ LOAD, None),
    ],
)
def test_refusals(f, match):
    with pytest.raises((npgrad.NonDifferentiableError, npgrad.GradientLostError), match=match):
        npgrad.grad(lambda x: np.sum(f(x)))(X)


def test_exponential_at_a_steady_state():
    """The Taylor terms of the value vanish here, but those of the derivative do not."""
    check(lambda a: linalg.expm_multiply(a, np.ones(2)), np.array([[-1.0, 1.0], [2.0, -2.0]]))
    check(lambda a, b: linalg.expm_multiply(a, b), np.zeros((2, 2)), np.ones(2))


@pytest.mark.parametrize("endpoint", [True, False])
def test_exponential_on_a_grid_of_times(endpoint):
    def f(x, stop):
        a = sparse.diags(x) - 1j * LAPLACIAN
        return linalg.expm_multiply(a, LOAD, 0.5, stop, 3, endpoint)

    check(f, X, 2.0)


def test_exponential_of_an_operator():
    operator = linalg.aslinearoperator(LAPLACIAN)
    check(lambda b: linalg.expm_multiply(operator, b, traceA=0), X)


def test_eigenvalues_with_a_mass_matrix():
    def f(x):
        return linalg.eigsh(LAPLACIAN, 2, sparse.diags(2 + x), return_eigenvectors=False)

    derivatives = [(f(X + step) - f(X - step)) / 2e-5 for step in 1e-5 * np.eye(N)]
    np.testing.assert_allclose(npgrad.jacobian(f)(X), np.transpose(derivatives), atol=1e-7)
