import numpy as np
import scipy
from scipy import linalg

import npgrad
from tests.vjp_rules.table import kit
from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, FLOAT, each, given, real, well_conditioned

SQUARE, STACK, VECTOR = well_conditioned(2, 2), well_conditioned(2, 2, 2), real(2)
PIVOTED = given([[0.1, 2.0, 0.3], [0.2, 0.1, 3.0], [1.5, 0.2, -0.4]])
JORDAN, NEGATIVE = given([[2.0, 1.0], [0.0, 2.0]]), given([[-2.0, 1.0], [0.3, 1.0]])
BAND = given([[0.3, 0.5, -0.2], [3.0, 4.0, 5.0], [0.4, -0.7, 0.1], [0.2, 0.1, 0.6]])


def Case(func, *args, via=None, dtypes=COMPLEX, **kwargs):
    via = npgrad.differentiable(via or func)
    return kit.Case(func, *args, via=via, dtypes=dtypes, host_only=True, **kwargs)


def cho(a, b, lower):
    return linalg.cho_solve(linalg.cho_factor(a, lower), b)


def lu(a, b, trans):
    return linalg.lu_solve(linalg.lu_factor(a), b, trans)


def riccati(solver):
    def call(a, b, q, r, **kwargs):
        return solver(a, b, q + q.conj().T, r + r.conj().T, **kwargs)

    return call


def banded_hermitian(ab, b, lower):
    return linalg.solveh_banded(0.2 * ab + 3 * np.eye(3)[:, [0 if lower else 2]], b, lower=lower)


def svd_products(a, **kwargs):
    u, s, vh = linalg.svd(a, **kwargs)
    return s, u[:, :1] * vh[0]


def squared_vectors(func):
    def call(*args, **kwargs):
        w, v = func(*args, **kwargs)
        return w, v * v

    return call


ROWS = [
    Case(linalg.solve, SQUARE, VECTOR, dtypes=FLOAT, transposed=True),
    Case(linalg.solve, STACK, real(2, 1), assume_a=each(None, "pos")),
    Case(linalg.solve, SQUARE, VECTOR, assume_a=each("sym", "upper triangular"), lower=True),
    Case(linalg.solve, real(), real(3), dtypes=DOUBLE),
    Case(linalg.inv, SQUARE),
    Case(linalg.det, STACK, dtypes=FLOAT),
    Case(linalg.solve_triangular, SQUARE, real(2, 2), trans=each(0, "C")),
    Case(linalg.solve_triangular, STACK, VECTOR, 1, True, unit_diagonal=True, dtypes=DOUBLE),
    Case(linalg.solve_banded, (2, 1), BAND, each(real(3), real(3, 2))),
    Case(linalg.solveh_banded, real(3, 3), real(3), each(True, False), via=banded_hermitian),
    Case(linalg.cholesky, SQUARE, lower=each(True, False)),
    Case(linalg.cho_factor, SQUARE, via=lambda a: linalg.cho_factor(a)[0], dtypes=FLOAT),
    Case(linalg.cho_solve, SQUARE, VECTOR, each(True, False), via=cho),
    Case(linalg.lu_factor, PIVOTED),
    Case(linalg.lu_solve, PIVOTED, real(3), each(0, 2), via=lu),
    Case(linalg.qr, real(3, 2), mode=each("economic", "r"), pivoting=True),
    Case(linalg.qr, real(2, 3), dtypes=DOUBLE),
    Case(linalg.eigh, real(3, 3), lower=each(True, False), via=squared_vectors(linalg.eigh)),
    Case(linalg.eigh, real(2, 2), SQUARE, type=each(1, 2, 3), via=squared_vectors(linalg.eigh)),
    Case(linalg.eigh, real(3, 3), well_conditioned(3, 3), subset_by_index=(1, 1), dtypes=DOUBLE),
    Case(linalg.eigvalsh, PIVOTED, lower=False, subset_by_value=(0, 9), dtypes=DOUBLE),
    Case(linalg.eigh_tridiagonal, real(3), VECTOR, False, "i", (1, 2), dtypes=DOUBLE),
    Case(linalg.eig, NEGATIVE, dtypes=DOUBLE),
    Case(linalg.eigvals, SQUARE),
    Case(linalg.svd, real(3, 2), lapack_driver="gesvd", via=svd_products),
    Case(linalg.svdvals, real(2, 3), dtypes=FLOAT),
    Case(linalg.lstsq, real(3, 2), real(3), lapack_driver=each(None, "gelsy"), dtypes=DOUBLE),
    Case(linalg.pinv, real(2, 3), atol=each(None, 1e-9), dtypes=DOUBLE),
    Case(linalg.pinvh, SQUARE, lower=False),
    Case(linalg.norm, each(VECTOR, SQUARE), ord=each(None, 1), dtypes=DOUBLE),
    Case(linalg.expm, real(2, 2), dtypes=FLOAT + COMPLEX),
    Case(linalg.logm, SQUARE),
    Case(linalg.logm, each(JORDAN, NEGATIVE), dtypes=DOUBLE),
    Case(linalg.sqrtm, SQUARE),
    Case(linalg.sqrtm, each(JORDAN, NEGATIVE), dtypes=DOUBLE),
    Case(linalg.solve_sylvester, SQUARE, well_conditioned(1, 1), real(2, 1)),
    Case(linalg.solve_continuous_lyapunov, SQUARE, real(2, 2)),
    Case(linalg.solve_discrete_lyapunov, SQUARE, real(2, 2)),
    *(
        Case(f, real(2, 2), real(2, 1), SQUARE, well_conditioned(1, 1), via=riccati(f), **more)
        for f in (linalg.solve_continuous_are, linalg.solve_discrete_are)
        for more in ({"dtypes": DOUBLE}, {"e": SQUARE, "s": real(2, 1), "orders": 1})
    ),
    *(Case(f, SQUARE, orders=0) for f in (linalg.issymmetric, linalg.ishermitian)),
    Case(linalg.toeplitz, real(3), each(None, real(2, 2))),
    Case(linalg.hankel, real(3), each(None, VECTOR), dtypes=DOUBLE),
    Case(linalg.circulant, real(3), dtypes=DOUBLE),
    Case(linalg.block_diag, real(2, 1), [1, 2], real(), dtypes=DOUBLE),
    Case(linalg.solve_toeplitz, (given([3.0, 1.0, 0.5]), real(3)), real(3, 2), dtypes=DOUBLE),
]
if np.lib.NumpyVersion(scipy.__version__) < "1.16.0":  # Its solvers take no stacks.
    ROWS = [
        [
            row
            for row in rows
            if not (row.name.startswith("scipy.linalg._basic.solve") and STACK in row.args)
        ]
        if isinstance(rows, list)
        else rows
        for rows in ROWS
    ]
