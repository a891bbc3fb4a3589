"""A ``LinearOperator`` in the iterative solvers, compared with the dense solution."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import linalg

import npgrad

N = 5
P = np.array([0.7, 0.0, 1.3, 0.4, 0.9])
LOAD = np.array([1.0, -2.0, 0.5, 3.0, 1.5])
STIFF = sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(N, N), format="csr")
SKEW = np.eye(N, k=2) / 2
SOLVERS = "cg minres bicgstab gmres bicg cgs qmr tfqmr lgmres gcrotmk lsqr lsmr".split()


def operator(matvec, rmatvec=None, shape=(N, N)):
    return linalg.LinearOperator(shape, matvec, rmatvec)


def solved(name, a, b, **kwargs):
    tight = {"atol": 1e-14, "btol": 1e-14} if name.startswith("ls") else {"rtol": 1e-13}
    longer = {"lsmr": {"maxiter": 50}, "lsqr": {"iter_lim": 50}}.get(name, {})
    return getattr(linalg, name)(a, b, **tight, **longer, **kwargs)[0]


def expected(p, b=LOAD):
    return np.linalg.solve(STIFF.toarray() + np.diag(p * p), b)


def assert_same(f, reference, transforms=(npgrad.jacobian,)):
    np.testing.assert_array_equal(npgrad.vjp(f, P)[0], f(P))
    for transform in transforms:
        np.testing.assert_allclose(transform(f)(P), transform(reference)(P), rtol=1e-7, atol=1e-9)


def energy(f):
    return lambda p: np.sum(np.abs(f(p) + 1) ** 2)


def forward(f):
    return lambda p: npgrad.jvp(f, (p,), (LOAD,))[1]


EVERY_MODE = [
    forward,
    lambda f: npgrad.grad(energy(f)),
    lambda f: lambda p: npgrad.hvp(energy(f))(p, LOAD),
]
OTHER_MODES = [
    npgrad.jacobian,
    lambda f: npgrad.hessian(energy(f)),
    lambda f: forward(forward(f)),
    lambda f: npgrad.grad(energy(forward(f))),
    lambda f: npgrad.jit(npgrad.grad(energy(f))),
    lambda f: npgrad.grad(npgrad.jit(energy(f))),
    lambda f: lambda p: npgrad.vmap(npgrad.grad(energy(f)))(np.stack([p, p + 1])),
    lambda f: npgrad.grad(lambda p: npgrad.vmap(energy(f))(np.stack([p, p + 1])).sum()),
]


@pytest.mark.parametrize("name", SOLVERS)
def test_each_solver(name):
    skew = SKEW * (name not in ("cg", "minres"))

    def f(p):
        def rmatvec(v):
            return STIFF @ v + p * p * v + skew.T @ v

        needed = name in ("bicg", "qmr", "lsqr", "lsmr")
        a = operator(lambda v: STIFF @ v + p * p * v + skew @ v, rmatvec if needed else None)
        return solved(name, a, LOAD + p)

    def dense(p):
        return np.linalg.solve(STIFF.toarray() + np.diag(p * p) + skew, LOAD + p)

    assert_same(f, dense, EVERY_MODE)


class Stencil(linalg.LinearOperator):
    def __init__(self, p):
        super().__init__(np.float64, (N, N))
        self.diagonal, self.work = 3 + p * p, np.zeros(N)

    def _matvec(self, v):
        self.work[:] = self.diagonal * v
        self.work[1:] -= v[:-1]
        self.work[:-1] -= v[1:]
        return self.work


def combined(p):
    root = linalg.aslinearoperator(np.diag(p))
    return linalg.aslinearoperator(STIFF) + (1 + p[0]) * (root @ root.T) - root**2 * p[0]


def with_inner_solve(p):
    inverse = linalg.aslinearoperator(sparse.diags_array(1 / (1 + p * p)))
    return operator(lambda v: STIFF @ v + solved("cg", inverse, v) - v)


def of_a_hessian(p):
    product = npgrad.hvp(lambda x: x @ (STIFF @ x) / 2 + np.sum(x**4) / 12)
    return linalg.LinearOperator((N, N), lambda v: product(p, v), dtype=float)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: linalg.aslinearoperator(STIFF + sparse.diags_array(p * p)),
        lambda p: linalg.aslinearoperator(STIFF.toarray() + np.diag(p * p)),
        Stencil,
        combined,
        with_inner_solve,
        of_a_hessian,
    ],
)
def test_kinds_of_operator(make):
    assert_same(lambda p: solved("cg", make(p), LOAD), expected, EVERY_MODE)


@pytest.mark.filterwarnings("ignore:jit cannot compile")
@pytest.mark.parametrize("transform", OTHER_MODES)
def test_other_transforms(transform):
    assert_same(lambda p: solved("gmres", Stencil(p), LOAD), expected, [transform])


@pytest.mark.parametrize("name", ["cg", "gmres", "bicg", "qmr"])
@pytest.mark.parametrize("is_matrix", [False, True])
def test_a_tracked_preconditioner(name, is_matrix):
    def f(p):
        a = STIFF + sparse.diags_array(p * p)
        m = operator(lambda v: v / (3 + p * p), lambda v: v / (3 + p * p))
        watch = {} if name == "gmres" else {"callback": lambda x: None}
        given = {"M1": m, "M2": m} if name == "qmr" else {"M": m}
        return solved(
            name, a if is_matrix else operator(a.dot, a.dot), LOAD, x0=p, **given, **watch
        )

    assert_same(f, expected, EVERY_MODE[:2])


def test_a_tracked_shift():
    def f(p):
        return solved("minres", Stencil(p), LOAD, shift=p[0])

    assert_same(f, lambda p: np.linalg.solve(STIFF.toarray() + np.diag(p * p - p[0]), LOAD))


def test_a_complex_operator():
    def f(p):
        return solved("gmres", operator(lambda v: STIFF @ v + (1j * p) * (SKEW @ v)), LOAD + 1j * p)

    def dense(p):
        return np.linalg.solve(STIFF.toarray() + 1j * p[:, None] * SKEW, LOAD + 1j * p)

    assert_same(f, dense, EVERY_MODE)


@pytest.mark.parametrize("name", ["lsqr", "lsmr"])
@pytest.mark.parametrize("shape", [(N, 3), (3, N)])
@pytest.mark.parametrize("damp", [0.0, 0.5])
def test_least_squares(name, shape, damp):
    def matrix(p):
        return (STIFF.toarray() + SKEW + np.outer(p, p))[: shape[0], : shape[1]]

    def f(p):
        a = operator(lambda v: matrix(p) @ v, lambda v: v @ matrix(p), shape)
        return solved(name, a, LOAD[: shape[0]], damp=damp * p[0])

    def dense(p):
        a = np.vstack([matrix(p), damp * p[0] * np.eye(shape[1])])
        return np.linalg.pinv(a)[:, : shape[0]] @ LOAD[: shape[0]]

    assert_same(f, dense, EVERY_MODE[1:])


@pytest.mark.parametrize("name", ["cg", "bicgstab", "lsqr"])
@pytest.mark.parametrize("is_tracked", [False, True])
def test_the_closure_may_change_after_the_solve(name, is_tracked):
    def f(p):
        diagonal = p * p if is_tracked else P * P
        a = operator(*[lambda v: STIFF @ v + diagonal * v] * 2)
        x = solved(name, a, p)
        diagonal += 1
        x = solved(name, a, x)
        diagonal = None
        return x

    def dense(p):
        q = p if is_tracked else P
        return expected(np.sqrt(q * q + 1), expected(q, p))

    assert_same(f, dense, EVERY_MODE)


def test_jit_replays_a_constant_operator_as_it_was():
    def f(b):
        for k in (1.0, 2.0):
            b = solved("gmres", operator(lambda v: k * (STIFF @ v) + SKEW @ v + extra * v), b)  # noqa: B023
        return b @ LOAD

    compiled = npgrad.jit(npgrad.value_and_grad(f), strict=True)
    for extra in (0.0, 0.0, 0.0, 1.0, 1.0):  # noqa: B007
        np.testing.assert_allclose(np.hstack(compiled(P)), np.hstack(npgrad.value_and_grad(f)(P)))
    assert compiled.stats().replays


@pytest.mark.filterwarnings("ignore:jit cannot compile")
def test_jit_notices_a_write_to_what_an_operator_reads():
    diagonal = np.ones(N)
    a = operator(lambda v: diagonal * v)
    compiled = npgrad.jit(npgrad.grad(lambda b: solved("cg", a, b).sum()))
    for value in (1.0, 1.0, 2.0, 4.0, 4.0):
        diagonal[:] = value
        np.testing.assert_allclose(compiled(P), 1 / value)


def test_a_large_constant_may_be_overwritten_after_the_solve():
    def f(b):
        diagonal = np.full(200_000, 2.0)
        x = solved("cg", operator(lambda v: diagonal * v, shape=(b.size,) * 2), b)
        diagonal[:] = 5
        return x.sum()

    np.testing.assert_allclose(npgrad.grad(f)(np.ones(200_000)), 0.5)


@pytest.mark.parametrize("b", [np.ones(N), np.zeros(N)])
def test_iterations_that_end_early(b):
    def f(p):
        return solved("bicg", operator(*[lambda v: 2 * v + (p - P) * v[::-1]] * 2), b + p - P)

    np.testing.assert_allclose(npgrad.jacobian(f)(P), np.diag(0.5 - b / 4), atol=1e-12)


def test_the_iterations_are_not_kept():
    def f(p):
        a = operator(lambda v: np.convolve(v, [-1, 2, -1], "same") + p * v, shape=(p.size,) * 2)
        return linalg.cg(a, np.cos(np.arange(p.size) ** 2.0))[0].sum()

    npgrad.grad(f)(np.ones(9))
    tracemalloc.start()
    npgrad.grad(f)(np.full(20_000, 1e-3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * 8 * 20_000


@pytest.mark.parametrize("transform", EVERY_MODE[:2])
@pytest.mark.parametrize(("scale", "which"), [(1, "converge."), (0, "adjoint")])
def test_no_convergence_warns(transform, scale, which):
    def f(p):
        return linalg.cg(Stencil(p), scale * LOAD + p - P, maxiter=1)[0]

    with pytest.warns(npgrad.GradientWarning) as caught:
        transform(f)(P)
    assert any(which in str(each.message) for each in caught)


def opaque(v):
    """Multiply by way of bytes, which hides the computation as compiled code would."""
    return STIFF @ np.frombuffer(v.astype(float).tobytes())


@pytest.mark.parametrize("name", ["cg", "gmres"])
def test_a_constant_operator_that_cannot_be_followed(name):
    def f(p):
        return solved(name, operator(opaque, opaque), p, M=operator(opaque))

    assert_same(f, lambda p: expected(0 * P, p), EVERY_MODE)


def changing(p):
    for k in (1.0, 2.0):
        p = solved("cg", operator(lambda v: k * opaque(v)), p)  # noqa: B023
    return p


@pytest.mark.parametrize(
    ("f", "match"),
    [
        (changing, "LinearOperator changed"),
        (lambda p: solved("gmres", operator(opaque), p), "Give it an rmatvec"),
        (lambda p: solved("cg", operator(lambda v: p[0] * opaque(v)), LOAD), "npgrad.primitive"),
    ],
)
def test_refusals(f, match):
    with pytest.raises(npgrad.NonDifferentiableError, match=match):
        npgrad.grad(energy(f))(P)


def test_an_adjoint_solve_that_only_claims_success_is_done_again():
    shift, b = 0.2 * np.roll(np.eye(3), 1, 0), np.array([1.0, 2, 3])

    def curvature(solve):
        return npgrad.hessian(lambda p: solve(p[0] * np.eye(3) + shift, b * p[1])[0])(np.ones(2))

    found = curvature(lambda a, b: linalg.bicgstab(a, b, rtol=1e-12)[0])
    np.testing.assert_allclose(found, curvature(np.linalg.solve), atol=1e-9)


@pytest.mark.parametrize("kind", [sparse.csr_array, linalg.aslinearoperator])
def test_minres_warns_if_the_adjoint_system_has_no_solution(kind):
    free_ends = STIFF - sparse.diags_array(STIFF.sum(axis=1))

    def f(p):
        return linalg.minres(kind(free_ends), p - p.mean(), rtol=1e-10)[0] @ LOAD

    with pytest.warns(npgrad.GradientWarning, match="adjoint"):
        npgrad.grad(f)(P)
