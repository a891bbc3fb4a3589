"""Cholesky, LU and QR, and solving with their factors."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import linalg

from npgrad.core.structures import Stacked
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import call_untracked, composite
from npgrad.vjp_rules.linalg.factors import cholesky_vjp, qr_vjp
from npgrad.vjp_rules.scipy.linalg.solvers import substitute, transposition
from npgrad.vjp_rules.scipy.linalg.tools import stacked, triangle

_cholesky = Op(
    "scipy.linalg.cholesky",
    lambda a, *, lower, check: linalg.cholesky(a, lower, check_finite=check),
    lambda g, out, lower: cholesky_vjp(g, out) if lower else cholesky_vjp(g.mT, out.mT).mT,
    structure=Stacked("(n,n)->(n,n)"),
    host_only=True,
)


@composite(linalg.cholesky)
@stacked(2)
def cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    return _cholesky(np.atleast_2d(a), lower=bool(lower), check=check_finite)


# Whether the other triangle stays as it was given, which depends on SciPy's version.
_KEEPS_REST = bool(linalg.cho_factor(np.eye(2) + 1)[0][1, 0])


@composite(linalg.cho_factor)
@stacked(2)
def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    factor = cholesky(a, lower, check_finite=check_finite)
    return np.where(triangle(len(factor), lower), factor, a if _KEEPS_REST else 0), lower


@stacked(2, 2)
def _cho_solve(c: Any, b: Any, lower: bool, check: bool) -> Any:
    first, second = (c, c.conj()) if lower else (c.conj(), c)
    return substitute(second, substitute(first, b, lower, not lower, check=check), lower, lower)


@composite(linalg.cho_solve)
def cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    c, lower = c_and_lower
    return _cho_solve(c, b, bool(np.all(lower)), check_finite)


def _swapped_rows(pivots: Any) -> Any:
    """The order of the rows after LAPACK's interchanges."""
    order = list(range(len(pivots)))
    for i, j in enumerate(pivots.tolist()):
        order[i], order[j] = order[j], order[i]
    return np.array(order, np.intp)


_row_order = Op(
    "lu_row_order", _swapped_rows, label="the pivots of scipy.linalg.lu_factor", host_only=True
)


def _lu_vjp(g: Any, out: Any) -> Any:
    """From L^-1 dA U^-1 = L^-1 dL + dU U^-1, of which each term fills one triangle."""
    (lu, pivots), n = out, len(out[0])
    if lu.shape != (n, n):
        raise NonDifferentiableError("npgrad differentiates lu_factor only of square matrices")
    below = triangle(n, lower=True, strict=True)
    g_lower, g_upper = np.where(below, g[0], 0), np.where(below, 0, g[0])
    inner = np.where(below, g_lower + np.tril(lu, -1).T @ g_lower, g_upper @ np.triu(lu).T)
    inner = substitute(lu, inner, lower=True, transposed=True, unit=True)
    return read(substitute(lu, inner.T, lower=False).T, np.argsort(_row_order(pivots)))


_lu_factor = Op(
    "scipy.linalg.lu_factor",
    lambda a, *, check: linalg.lu_factor(a, check_finite=check),
    _lu_vjp,
    multiple=True,
    host_only=True,
)


@composite(linalg.lu_factor)
@stacked(2)
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return _lu_factor(a, check=check_finite)


@stacked(2, 1, 2)
def _lu_solve(lu: Any, pivots: Any, b: Any, trans: int, check: bool) -> Any:
    if len(lu) != len(b):
        raise ValueError(f"Shapes of lu {lu.shape} and b {b.shape} are incompatible")
    (lu, transposed), order = transposition(lu, trans), _row_order(pivots)
    if not transposed:
        return substitute(lu, substitute(lu, read(b, order), True, unit=True, check=check), False)
    x = substitute(lu, substitute(lu, b, False, True, check=check), True, True, unit=True)
    return read(x, np.argsort(order))


@composite(linalg.lu_solve)
def lu_solve(
    lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    return _lu_solve(*lu_and_piv, b, trans, check_finite)


def _qr_vjp(g: Any, out: Any) -> Any:
    ga = qr_vjp(g[:2], out[:2])
    return ga if len(out) == 2 else read(ga, (slice(None), np.argsort(out[2])))


_qr = Op(
    "scipy.linalg.qr",
    lambda a, *, lwork, mode, pivoting, check: linalg.qr(a, False, lwork, mode, pivoting, check),
    _qr_vjp,
    multiple=True,
    host_only=True,
)


@composite(linalg.qr)
@stacked(2)
def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> Any:
    if mode == "raw":
        reason = "mode='raw' gives LAPACK's reflectors; use 'full', 'economic' or 'r'"
        return call_untracked(linalg.qr, reason, a, False, lwork, mode, pivoting, check_finite)
    if mode != "r":
        return _qr(a, lwork=lwork, mode=mode, pivoting=pivoting, check=check_finite)
    _, r, *order = _qr(a, lwork=lwork, mode="economic", pivoting=pivoting, check=check_finite)
    return np.pad(r, ((0, len(a) - len(r)), (0, 0))), *order
