"""Tests of ``scipy.linalg`` that the rows of ``tests/vjp_rules/table`` cannot express."""

import numpy as np
import pytest
from scipy import linalg

import npgrad
from tests.vjp_rules.scipy.programs import check, normal

A = np.array([[2.0, 0.3, -0.4], [0.1, 1.0, 0.6], [0.5, -0.2, 3.0]])
WEIGHTS = np.cos(np.arange(9.0)).reshape(3, 3)


def regulator(a):
    b, r = [[0.0], [1.0], [a[0, 0]]], 0.5
    p = linalg.solve_continuous_are(a, b, np.eye(3), r)
    return linalg.solve_continuous_lyapunov(a - b @ np.transpose(b) @ p / r, -np.eye(3))


def solve_with_a_buffer(a):
    b = np.zeros(3)
    b[1] = a[0, 0]
    return linalg.lu_solve(linalg.lu_factor(A), b) + linalg.cho_solve(linalg.cho_factor(A), b)


def vibration_modes(a):
    return linalg.eigh(a + a.T, np.diag(np.diag(a)), subset_by_index=[0, 1])[1]


def through_scipys_python(a):
    return linalg.cosm(a) + linalg.polar(a)[0] + linalg.orth(a) + linalg.khatri_rao(a[:1], a)


@pytest.mark.parametrize(
    "f", [regulator, solve_with_a_buffer, vibration_modes, through_scipys_python]
)
def test_program(f):
    np.testing.assert_allclose(npgrad.vjp(f, A)[0], f(A), rtol=1e-12, strict=True)
    npgrad.check_grads(f, A, order=1)


@pytest.mark.parametrize(
    ("f", "at", "derivative"), [(linalg.expm, 0, 1), (linalg.logm, 1, 1), (linalg.sqrtm, 1, 0.5)]
)
def test_matrix_functions_at_repeated_eigenvalues(f, at, derivative):
    got = npgrad.grad(lambda a: np.sum(f(a) * WEIGHTS))(at * np.eye(3))
    np.testing.assert_allclose(got, derivative * WEIGHTS)


def test_logm_undoes_expm():
    got = npgrad.grad(lambda a: np.sum(linalg.logm(linalg.expm(a)) * WEIGHTS))(3 * A)
    np.testing.assert_allclose(got, WEIGHTS, rtol=1e-9)


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_square_root_of_a_singular_matrix_warns():
    with pytest.warns(npgrad.GradientWarning, match="singular"):
        npgrad.grad(lambda a: np.trace(linalg.sqrtm(a)).real)(A[:, :2] @ A[:, :2].T)


def test_vectors_of_a_repeated_generalised_eigenvalue_warn():
    with pytest.warns(npgrad.GradientWarning, match="repeated"):
        npgrad.grad(lambda a: linalg.eigh(a, 2 * np.eye(3))[1][0, 0])(np.eye(3))


def test_the_triangle_that_is_not_read_may_hold_nan():
    def f(a):
        factor = linalg.cho_factor(a, lower=True, check_finite=False)
        return linalg.cho_solve(factor, WEIGHTS[0], check_finite=False).sum()

    holed = np.where(np.tri(3), A, np.nan)
    np.testing.assert_allclose(npgrad.grad(f)(holed), npgrad.grad(f)(A))


def test_errors_are_scipys():
    with pytest.raises(linalg.LinAlgError, match="positive definite|potrf"):
        npgrad.grad(lambda a: linalg.cholesky(a).sum())(-A)
    with pytest.raises(ValueError, match="infs or NaNs"):
        npgrad.grad(lambda a: linalg.solve(a, A).sum())(A * np.nan)


@pytest.mark.parametrize(
    ("f", "match"),
    [
        (lambda a: linalg.qr(a, mode="raw")[1], "raw"),
        (lambda a: linalg.eigvals(a, np.diag([1, 1, 0])).real, "singular b"),
        (lambda a: linalg.lu_factor(a[:2])[0], "square"),
        (lambda a: linalg.schur(a)[0], "gees"),
    ],
)
def test_refusals(f, match):
    with pytest.raises((npgrad.NonDifferentiableError, npgrad.GradientLostError), match=match):
        npgrad.grad(lambda a: np.sum(f(a)))(A)


@pytest.mark.parametrize("a", [A, normal(4, 4), A + 1j * WEIGHTS])
def test_left_eigenvectors(a):
    check(lambda a: np.vstack(linalg.eig(a, left=True)), a, jit=True)


def test_generalised_eigenvectors():
    check(lambda a, b: np.vstack(linalg.eig(a, b, left=True)), A, np.eye(3) + WEIGHTS / 20)
    turn = np.array([[0.3, -1.0], [2.0, 0.1]])
    check(lambda b: linalg.eigvals(turn, b), A[:2, :2])
    with pytest.warns(npgrad.GradientWarning, match="phase"):
        npgrad.grad(lambda b: linalg.eig(turn, b)[1][0, 0].real)(A[:2, :2])
