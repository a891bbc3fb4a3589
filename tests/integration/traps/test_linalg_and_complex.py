"""Degenerate matrices, Fourier transforms and complex numbers."""

import numpy as np
import pytest

import npgrad
from tests.integration.traps import check


def test_det_of_a_singular_matrix():
    # The gradient is the cofactor matrix, which exists without an inverse.
    check.grad(
        lambda a: np.linalg.det(a),
        [[1.0, 0.0, 2.0], [0.0, 3.0, 0.0], [2.0, 0.0, 4.0]],
        [[12.0, 0.0, -6.0], [0.0, 0.0, 0.0], [-6.0, 0.0, 3.0]],
    )


def test_simple_eigenvector_beside_a_repeated_pair():
    base = np.diag([1.0, 1.0, 5.0])
    coupling = np.array([[0.0, 0.0, 1.0], [0.0, 0.0, 0.0], [1.0, 0.0, 0.0]])

    def f(t):
        top = np.linalg.eigh(base + t * coupling)[1][:, 2]
        return top[0] * top[2]

    check.grad(f, 0.0, 0.25)


def test_matrix_function_at_repeated_eigenvalues():
    # f is (a @ a)[0, 1]. Zeroing the 1/gap terms would report 0.
    swap = np.array([[0.0, 1.0], [1.0, 0.0]])

    def f(t):
        w, v = np.linalg.eigh(3 * np.eye(2) + t * swap)
        return ((v * w**2) @ v.T)[0, 1]

    with pytest.warns(npgrad.GradientWarning, match="repeated eigenvalue"):
        npgrad.grad(f)(0.0)


def test_cholesky_reads_only_the_lower_triangle():
    # NumPy never looks at a[0, 1], so nothing depends on it.
    check.grad(
        lambda a: np.linalg.cholesky(a)[1, 0],
        [[4.0, 2.0], [2.0, 5.0]],
        [[-0.125, 0.0], [0.5, 0.0]],
    )


def test_rfft_of_odd_length():
    # For odd n the half spectrum holds (|x|^2 + sum(x)^2 / n) / 2.
    x = np.array([1.0, -2.0, 4.0, 0.5, 1.5])
    check.grad(lambda x: np.sum(np.abs(np.fft.rfft(x, norm="ortho")) ** 2), x, x + 1)


def test_padded_fft_with_forward_norm():
    check.grad(
        lambda x: np.imag(np.fft.fft(x, n=4, norm="forward")[1]),
        [1.0, 2.0, 3.0],
        [0.0, -0.25, 0.0],
    )


def test_complex_gradient_points_uphill():
    # Im(z^2) + |z| = 2ab + hypot(a, b) for z = a + ib.
    check.grad(lambda z: np.sum(np.imag(z * z) + np.abs(z)), [3 + 4j], [8.6 + 6.8j])


def test_eigenvalues_that_differ_only_by_rounding():
    # f rebuilds the square of the matrix, which is smooth whatever the eigenvalues.
    q = np.linalg.qr(np.cos(np.arange(9.0) ** 2).reshape(3, 3))[0]
    start = q @ np.diag([2.0, 2.0, 5.0]) @ q.T
    step = np.array([[1.0, 2.0, 0.0], [2.0, -1.0, 3.0], [0.0, 3.0, 0.5]])
    weights = np.arange(9.0).reshape(3, 3)

    def f(t):
        values, vectors = np.linalg.eigh(start + t * step)
        return np.sum(weights * ((vectors * values**2) @ vectors.T))

    with pytest.warns(npgrad.GradientWarning, match="repeated eigenvalue"):
        npgrad.grad(f)(0.0)
