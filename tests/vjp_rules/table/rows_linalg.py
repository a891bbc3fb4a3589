import numpy as np
from numpy import linalg

from tests.vjp_rules.table.kit import (
    COMPLEX,
    DOUBLE,
    FLOAT,
    Case,
    Exact,
    each,
    given,
    real,
    well_conditioned,
)

ALL = FLOAT + COMPLEX
SQUARE, STACK, EMPTY = well_conditioned(3, 3), well_conditioned(2, 2, 2), real(0, 0)
TALL, WIDE = real(3, 2), real(2, 3)
SINGULAR = given([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0], [7.0, 8.0, 9.0]])
SPIRAL = given([[0.3, -2.0, 0.1], [1.0, 0.2, 0.4], [0.5, -0.3, 2.0]])
SPREAD = given([[3.0, 0.2, 0.1], [0.3, 1.5, -0.2], [0.1, 0.1, 0.2], [0.2, -0.1, 0.1]])


def projectors(func):
    """The values, with products of the vectors that depend on neither sign nor phase."""

    def call(a, **kwargs):
        w, v = func(a, **kwargs)
        return w, v * v[..., :1, :].conj()

    return call


def svd_products(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return s, u[..., :1, :].mT * vh, u * u[..., :1, :].conj(), vh * vh[..., :1].conj()


def of_low_rank(func):
    return lambda u, v, *args, **kwargs: func(u @ v, *args, **kwargs)


def solution(*args, **kwargs):
    return linalg.lstsq(*args, **kwargs)[0]


def first_of_stack(func):
    """The other matrix holds NaN, and is never used."""
    return lambda a: func(np.stack([a, a + np.nan]))[0]


def cubic_norm(x):
    return linalg.norm(x, 3)


ROWS = [
    Case(linalg.solve, well_conditioned(2, 2), each(real(2), real(2, 1)), dtypes=ALL),
    Case(linalg.solve, STACK, each(real(2), real(2, 1), [1, 2]), dtypes=DOUBLE),
    Case(linalg.solve, np.array([[2, 1], [0, 3]]), real(2, 2, 1)),
    Case(linalg.solve, EMPTY, real(0)),
    Case(linalg.inv, each(STACK, EMPTY), dtypes=ALL),
    Case(linalg.tensorinv, real(2, 1, 2), ind=each(1, 2), dtypes=DOUBLE),
    Case(linalg.tensorsolve, real(2, 2, 1), real(2), axes=each(None, (0,)), dtypes=DOUBLE),
    Case(linalg.matrix_power, well_conditioned(2, 2), each(0, 1, 5, -2)),
    Case(linalg.matrix_power, STACK, 2, dtypes=COMPLEX),
    Case(linalg.det, each(STACK, real(1, 1), EMPTY), dtypes=ALL),
    Case(linalg.det, each(SQUARE, SINGULAR, given(np.eye(2))), dtypes=DOUBLE),
    Case(linalg.det, given([[[1, 1j], [1j, -1]], [[1, 2], [3j, 4]]]), dtypes=COMPLEX),
    Case(linalg.det, real(2, 2), orders=3, dtypes=DOUBLE),
    Case(linalg.slogdet, each(STACK, EMPTY), dtypes=ALL),
    Case(linalg.cholesky, each(STACK, EMPTY), dtypes=ALL),
    Case(linalg.cholesky, SQUARE, upper=each(False, True), dtypes=COMPLEX),
    Case(linalg.qr, each(TALL, WIDE, real(0, 2)), dtypes=ALL),
    Case(linalg.qr, each(STACK, WIDE), mode="r", dtypes=DOUBLE),
    Case(linalg.qr, WIDE, via=lambda a: linalg.qr(a).Q, dtypes=DOUBLE),
    Case(linalg.qr, TALL, mode="complete"),
    Case(linalg.eigh, each(real(3, 3), EMPTY), UPLO=each("L", "u")),
    Case(linalg.eigh, real(2, 2, 2), via=projectors(linalg.eigh), dtypes=COMPLEX),
    Case(linalg.eigvalsh, each(real(2, 2, 2), EMPTY), each("L", "U"), dtypes=ALL),
    Case(linalg.eig, each(given([[1.0, 0.5], [0.3, 2.0]]), EMPTY)),
    Case(linalg.eig, SPIRAL, via=projectors(linalg.eig)),
    Case(linalg.eig, real(2, 2, 2), via=projectors(linalg.eig), dtypes=COMPLEX),
    Case(linalg.eigvals, SPIRAL),
    Case(linalg.eigvals, each(real(2, 2, 2), EMPTY), dtypes=ALL),
    Case(linalg.svd, each(TALL, WIDE, real(0, 2)), full_matrices=each(False, True)),
    Case(linalg.svd, each(real(2, 2, 2), WIDE), via=svd_products, dtypes=COMPLEX),
    Case(linalg.svd, real(2, 2), hermitian=True, compute_uv=each(False, True), dtypes=DOUBLE),
    Case(linalg.svd, WIDE, compute_uv=False, dtypes=ALL),
    Case(linalg.svdvals, each(real(2, 2, 1), real(2, 0)), dtypes=ALL),
    Case(linalg.pinv, each(TALL, real(2, 1, 2), real(0, 2)), dtypes=ALL),
    Case(linalg.pinv, well_conditioned(2, 2), hermitian=True, dtypes=ALL),
    Case(linalg.pinv, given(np.eye(2)), rtol=each(None, 1e-6), dtypes=DOUBLE),
    Case(linalg.pinv, SPREAD, 0.3, dtypes=DOUBLE),
    Case(linalg.pinv, real(3, 1), real(1, 2), 1e-6, via=of_low_rank(linalg.pinv), dtypes=DOUBLE),
    Case(linalg.lstsq, TALL, real(3), dtypes=ALL),
    Case(linalg.lstsq, WIDE, real(2, 2), dtypes=COMPLEX),
    Case(linalg.lstsq, each(real(2, 0), real(2, 1)), real(2, 2), dtypes=DOUBLE),
    Case(linalg.lstsq, SPREAD, real(4), rcond=0.3, dtypes=DOUBLE),
    Case(linalg.lstsq, real(3, 1), real(1, 2), real(3), 1e-6, via=of_low_rank(solution)),
    Case(linalg.matrix_rank, each(SINGULAR, STACK, real(2)), orders=0),
    Case(linalg.matrix_rank, SPREAD, tol=1.0, orders=0),
    Case(linalg.norm, each(real(), real(0), real(2, 1, 2)), keepdims=each(False, True)),
    Case(linalg.norm, real(3), each(None, 0, 1, 2, 3, 0.5, -1, np.inf, -np.inf), dtypes=ALL),
    Case(linalg.norm, WIDE, each("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf), dtypes=DOUBLE),
    Case(linalg.norm, WIDE, each(None, 3), each(0, -1), keepdims=True, dtypes=DOUBLE),
    Case(linalg.norm, real(2, 2, 2), each(None, 1, 2), (2, 0), dtypes=DOUBLE),
    Case(linalg.matrix_norm, real(2, 2), ord=each("fro", "nuc"), keepdims=True, dtypes=ALL),
    Case(linalg.vector_norm, real(2, 1, 2), axis=each(None, 0, (2, 0)), keepdims=True),
    Case(linalg.vector_norm, each(real(), WIDE), ord=1),
    Case(linalg.cond, real(2, 2), each(None, -2), dtypes=ALL),
    # Older releases of NumPy give these as complex numbers.
    Case(linalg.cond, real(2, 2), each(1, "fro"), via=lambda *a: linalg.cond(*a).real, dtypes=ALL),
    Case(linalg.cond, STACK, np.inf, dtypes=DOUBLE),
    Exact(linalg.norm, [0.0, 0.0], grad=[0.0, 0.0]),
    Exact(cubic_norm, [0.0, 0.0], grad=[0.0, 0.0]),
    Exact(lambda a: linalg.norm(a, axis=1), [[0.0, 0.0], [3.0, 4.0]], grad=[[0, 0], [0.6, 0.8]]),
    Exact(lambda a: linalg.norm(a, "nuc"), np.zeros((2, 2)), grad=np.zeros((2, 2))),
    Exact(lambda a: linalg.norm(a, 2), np.eye(2), grad=np.eye(2) / 2),
    Exact(lambda a: linalg.eigvalsh(a)[0], np.eye(2), grad=np.eye(2) / 2),
    Exact(lambda a: linalg.eigvals(a).real ** 2, np.eye(2), grad=2 * np.eye(2)),
    Exact(
        lambda a: np.log(linalg.eigvalsh(a)), np.diag([1e-20, 1e-18, 1]), np.diag([1e20, 1e18, 1])
    ),
    Exact(linalg.det, np.diag([1e-200, 1e-200]), grad=np.diag([1e-200, 1e-200])),
    Exact(linalg.cholesky, [[4.0, np.nan], [0.0, 1.0]], grad=[[0.25, 0.0], [0.5, 0.5]]),
    Exact(first_of_stack(linalg.det), np.eye(2), grad=np.eye(2)),
    Exact(first_of_stack(lambda a: linalg.solve(a, [1.0, 1.0])), np.eye(2), grad=-np.ones((2, 2))),
]
