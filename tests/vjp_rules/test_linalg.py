"""Phases, degenerate matrices, large matrices and errors."""

import numpy as np
import pytest
from numpy import linalg

import npgrad
from npgrad import GradientWarning, NonDifferentiableError, check_grads, grad

pytestmark = pytest.mark.filterwarnings("error")


def draw(*shape, dtype=float):
    x, y = np.random.default_rng(sum(shape)).normal(size=(2, *shape))
    return x + 1j * y if dtype is complex else x


def rotated(*values):
    q = linalg.qr(draw(len(values), len(values)))[0]
    return (q * values) @ q.T


def check_direction(f, x, step=1e-6):
    """Check one directional derivative, for matrices too large to check entry by entry."""
    t = np.cos(draw(*x.shape, dtype=complex if np.iscomplexobj(x) else float))
    measured = (f(x + step * t) - f(x - step * t)) / (2 * step)
    assert np.vdot(grad(f)(x), t).real == pytest.approx(measured, rel=1e-5)
    assert npgrad.jvp(f, (x,), (t,))[1] == pytest.approx(measured, rel=1e-5)


@pytest.mark.parametrize("uplo", "LU")
def test_phase_of_eigh(uplo):
    check_grads(lambda a: linalg.eigh(a, uplo)[1], draw(3, 3, dtype=complex))


@pytest.mark.parametrize("dtype", [float, complex])
def test_phase_of_eig(dtype):
    a = draw(3, 3, dtype=dtype) + [[0, -3, 0], [2, 0, 0], [0, 0, 0]]
    check_grads(lambda a: linalg.eig(a)[1], a)


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 2), (2, 3), (7, 2), (2, 7), (4, 5)])
@pytest.mark.parametrize("part", [0, 2])
def test_phase_of_svd(shape, part):
    a = draw(*shape, dtype=complex)
    check_grads(lambda a: linalg.svd(a, False)[part], a, order=2 if a.size < 7 else 1)


def test_phase_that_nothing_settles():
    a = np.diag([1.0, 2.0, 4.0]) + 0j
    check_grads(lambda a: np.abs(linalg.eigh(a)[1][:, 1] @ [1, 2j, 3]), a, order=1)

    def phased(a):
        return linalg.eigh(a)[1][1, 1].imag

    with pytest.warns(GradientWarning, match="phase"):
        grad(phased)(a)
    with pytest.warns(GradientWarning, match="phase"):
        npgrad.jvp(phased, (a,), (np.ones_like(a),))


@pytest.mark.parametrize(
    "vectors", [lambda a: linalg.eigh(a)[1], lambda a: linalg.svd(a)[0][:, ::-1]]
)
def test_only_vectors_of_repeated_values_warn(vectors):
    a = rotated(2.0, 2.0, 5.0)
    check_grads(lambda a: vectors(a)[:, 2] ** 2, a, order=1)
    with pytest.warns(GradientWarning, match="repeated"):
        grad(lambda a: vectors(a)[0, 0] ** 2)(a)


@pytest.mark.parametrize("values", [linalg.eigvalsh, linalg.eigvals, linalg.svdvals])
def test_smooth_function_of_repeated_values(values):
    def loss(a):
        return np.sum(values(a) ** 3).real

    a = rotated(2.0, 2.0, 5.0)
    check_grads(loss, a, order=1)
    with pytest.warns(GradientWarning, match="repeated"):
        npgrad.hessian(loss)(a)


@pytest.mark.parametrize("a", [[[1.0, 1.0], [0.0, 1.0]], [[2.0, 1.0], [-1.0, 0.0]], np.eye(3, k=1)])
def test_defective_matrix_warns(a):
    with pytest.warns(GradientWarning) as caught:
        grad(lambda a: np.sum(linalg.eigvals(a) ** 2).real)(np.array(a))
    assert "defective" in str(caught[0].message)


def test_null_vector():
    for a in (draw(3, 4), draw(4, 2) @ draw(2, 3), draw(3, 2) @ draw(2, 3)):
        check_grads(lambda a: linalg.svd(a)[2][-1] ** 2, a, order=1)
    with pytest.warns(GradientWarning, match="singular value is 0"):
        grad(lambda a: linalg.svd(a, False)[0][0, -1])(draw(4, 2) @ draw(2, 3))


@pytest.mark.parametrize(
    "basis", [lambda a: linalg.svd(a)[0], lambda a: linalg.qr(a, "complete")[0]]
)
@pytest.mark.parametrize("dtype", [float, complex])
def test_completion_of_a_basis(basis, dtype):
    def projector(a):
        rest = basis(a)[:, 2:]
        return rest @ rest.conj().T

    a = draw(4, 2, dtype=dtype)
    check_grads(lambda a: basis(a)[:, :2], a)
    check_grads(projector, a, order=1)
    with pytest.warns(GradientWarning, match="complete the basis"):
        grad(lambda a: basis(a)[0, 3].real)(a)


def test_qr_of_dependent_columns():
    a = np.array([[1.0, 2.0], [2.0, 4.0], [2.0, 4.0]])
    check_grads(lambda a: linalg.qr(a)[0][:, 0], a, order=1)
    with pytest.warns(GradientWarning, match="dependent"):
        grad(lambda a: linalg.qr(a)[0][0, 1])(a)


@pytest.mark.parametrize("f", [lambda a: linalg.slogdet(a)[1], lambda a: linalg.cond(a, 1)])
def test_infinite_at_a_singular_matrix(f):
    with pytest.warns(GradientWarning, match="inf or NaN"):
        value, _ = npgrad.value_and_grad(f)(np.ones((2, 2)))
    assert value == f(np.ones((2, 2)))


@pytest.mark.parametrize("order", [None, 1, 3, "nuc"])
def test_norm_is_a_kink_at_the_origin(order):
    with pytest.warns(GradientWarning):
        npgrad.hessian(lambda x: linalg.norm(x, order) ** 2)(
            np.zeros((1, 2) if order == "nuc" else 2)
        )


@pytest.mark.parametrize(
    "subscripts", ["bij,bjk->kbi", "ibj,kj->bik", "bij,bij->", "bij,j->ib", "bij,bij->bi"]
)
def test_large_einsum(subscripts):
    sizes = {"b": 20, "i": 21, "j": 22, "k": 3}
    x, y = (draw(*[sizes[c] for c in term]) for term in subscripts.split("->")[0].split(","))
    got = np.einsum(subscripts, npgrad.asarray(x), y)
    np.testing.assert_allclose(got.numpy(), np.einsum(subscripts, x, y), atol=1e-10)
    check_direction(lambda x: np.sum(np.einsum(subscripts, x, y) ** 2), x)
    check_direction(lambda y: np.sum(np.einsum(subscripts, x, y) ** 2), y)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: linalg.inv(a),
        lambda a: linalg.inv(a[:, :2]),
        lambda a: linalg.solve(a[:, :2], a),
        lambda a: linalg.cholesky(-a[:, :2]),
        lambda a: linalg.cholesky(a[0], upper=True),
        lambda a: linalg.eigh(a[:, :2], "X"),
        lambda a: linalg.qr(a, "other"),
        lambda a: linalg.pinv(a, hermitian=True),
        lambda a: linalg.pinv(a, 0.1, rtol=0.1),
        lambda a: linalg.matrix_power(a[:, :2], 0.5),
        lambda a: linalg.norm(a, 3),
        lambda a: linalg.norm(a[0], "fro"),
        lambda a: linalg.norm(a, axis=(0, 0)),
        lambda a: linalg.multi_dot([a, a[0], a]),
        lambda a: np.dot(a, a),
        lambda a: np.tensordot(a, a.T),
        lambda a: np.vecdot(a, a[:, :1]),
        lambda a: np.cross(a[0, :1], a[0]),
        lambda a: np.einsum("ii", a),
        lambda a: np.einsum("ii", a[:1]),
        lambda a: np.einsum("ij,jk", a, a),
        lambda a: np.einsum("ij->k", a),
        lambda a: np.einsum("...j->j", a),
        lambda a: np.einsum("ij->", a, dtype=np.float32),
    ],
)
def test_errors_are_numpys(f):
    with pytest.raises((ValueError, TypeError)) as plain:
        f(np.ones((2, 3)))
    with pytest.raises(plain.type):
        f(npgrad.asarray(np.ones((2, 3)), requires_grad=True))


def test_refusals_name_the_keyword():
    a = npgrad.asarray(np.eye(2), requires_grad=True)
    with pytest.raises(NonDifferentiableError, match="mode='raw'"):
        linalg.qr(a, "raw")
    with pytest.raises(NonDifferentiableError, match="axes="):
        np.vecdot(a, a, axes=[0, 0])


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_hessian_of_det_at_a_singular_matrix(rank):
    a = draw(3, rank) @ draw(rank, 3)
    levi_civita = np.cross(np.eye(3)[:, None], np.eye(3))
    exact = np.einsum("ikm,jln,mn->ijkl", levi_civita, levi_civita, a)
    np.testing.assert_allclose(npgrad.hessian(linalg.det)(a), exact, atol=1e-12)


def test_tie_that_rounding_has_split_widely():
    def loss(a):
        w, v = linalg.eigh(a)
        return ((v * w**2) @ v.T)[0, 1]

    with pytest.warns(GradientWarning, match="repeated"):
        grad(loss)(rotated(2.0, 2.0 + 1e-14, 3.0))
    check_direction(loss, rotated(2.0, 2.0 + 1e-8, 3.0))
