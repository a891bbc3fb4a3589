"""Rules for the Cholesky, LU and QR factorisations, and for solving with their factors."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import linalg

from npgrad.autodiff.masked_pass import Masked
from npgrad.core.structures import Stacked
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import call_untracked, composite
from npgrad.vjp_rules.linalg import triangular
from npgrad.vjp_rules.linalg.factors import cholesky_vjp, qr_vjp
from npgrad.vjp_rules.linalg.matrices import plus
from npgrad.vjp_rules.scipy.linalg.solvers import substitute, transposition, triangle_of_product
from npgrad.vjp_rules.scipy.linalg.tools import columns, stacked, triangle

# These depend on SciPy's version: whether cho_factor leaves the other triangle as it was given,
# and the layout of an upper and of a lower factor.
_KEEPS_REST = bool(linalg.cho_factor(np.eye(2) + 1)[0][1, 0])
_IN_FORTRAN_ORDER = [linalg.cholesky(np.eye(2) + 1, lower).flags.fnc for lower in (False, True)]


def _factorise(a: Any, *, lower: bool, keeps_rest: bool, check: bool) -> Any:
    # Factorise a large matrix on NumPy's BLAS threads, which the products around it use too. On
    # failure, fall through so that SciPy raises its error.
    if triangular.is_large(a) and (not check or np.isfinite(a).all()):
        factor = a.copy("F" if _IN_FORTRAN_ORDER[lower] else "C")
        if triangular.factorise(factor, lower, keeps_rest):
            return factor
    if keeps_rest:
        return linalg.cho_factor(a, lower, check_finite=check)[0]
    return linalg.cholesky(a, lower, check_finite=check)


def _cholesky_vjp(g: Any, out: Any, lower: bool, keeps_rest: bool) -> Any:
    return cholesky_vjp(g, out, keeps_rest) if lower else cholesky_vjp(g.mT, out.mT, keeps_rest).mT


_cholesky = Op(
    "scipy.linalg.cholesky",
    _factorise,
    _cholesky_vjp,
    structure=Stacked("(n,n)->(n,n)"),
    host_only=True,
)


@composite(linalg.cholesky)
@stacked(2)
def cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    return _cholesky(np.atleast_2d(a), lower=bool(lower), keeps_rest=False, check=check_finite)


@composite(linalg.cho_factor)
@stacked(2)
def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    a = np.atleast_2d(a)
    return _cholesky(a, lower=bool(lower), keeps_rest=_KEEPS_REST, check=check_finite), lower


def _substitutions(c: Any, b: Any, lower: bool, check: bool = False) -> tuple[Any, Any]:
    """Return ``L^-1 b`` and ``(L L^H)^-1 b``, where ``c`` is the Cholesky factor of ``L L^H``."""
    first, second = (c, c.conj()) if lower else (c.conj(), c)
    halfway = substitute(first, b, lower, not lower, check=check)
    return halfway, substitute(second, halfway, lower, lower)


def _cho_solve_vjp(g: Any, c: Any, out: Any, wanted: Any, lower: bool) -> Any:
    """Apply the rules of both substitutions, merging their terms for ``c`` into one product."""
    (halfway, x), (g_halfway, g_x) = out, g
    first, second = (c, c.conj()) if lower else (c.conj(), c)
    passed = None if g_x is None else substitute(second, g_x, lower, not lower)
    gb = substitute(first, plus(g_halfway, passed), lower, lower)
    if not wanted[0]:
        return None, gb

    def term(p: Any, q: Any) -> Any:
        if lower:
            return triangle_of_product(-p, q, lower)
        return triangle_of_product(q.conj(), -p.conj(), lower)

    p, q = columns(gb), columns(halfway)
    if passed is None:
        return term(p, q), gb
    r, s = columns(x).conj(), columns(passed).conj()
    # Concatenated with a masked cotangent, a saved value would count as unused.
    if isinstance(gb, Masked):
        return term(p, q) + term(r, s), gb
    return term(np.concatenate([p, r], 1), np.concatenate([q, s], 1)), gb


_cho_solved = Op(
    "scipy.linalg.cho_solve",
    lambda c, b, *, lower, check: _substitutions(c, b, lower, check),
    joint=_cho_solve_vjp,
    multiple=True,
    host_only=True,
)


@stacked(2, 2)
def _cho_solve(c: Any, b: Any, lower: bool, check: bool) -> Any:
    return _cho_solved(c, b, lower=lower, check=check)[1]


@composite(linalg.cho_solve)
def cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    c, lower = c_and_lower
    return _cho_solve(c, b, bool(np.all(lower)), check_finite)


def _swapped_rows(pivots: Any) -> Any:
    """Return the order of the rows after LAPACK's interchanges."""
    order = list(range(len(pivots)))
    for i, j in enumerate(pivots.tolist()):
        order[i], order[j] = order[j], order[i]
    return np.array(order, np.intp)


_row_order = Op(
    "lu_row_order", _swapped_rows, label="the pivots of scipy.linalg.lu_factor", host_only=True
)


def _lu_vjp(g: Any, out: Any) -> Any:
    """Transpose L^-1 dA U^-1 = L^-1 dL + dU U^-1, whose two terms fill one triangle each."""
    (lu, pivots), n = out, len(out[0])
    if lu.shape != (n, n):
        raise NonDifferentiableError(
            "scipy.linalg.lu_factor can be differentiated only for a square matrix. Use "
            "scipy.linalg.qr or scipy.linalg.lstsq for a rectangular one."
        )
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
        reason = "mode='raw' is not supported; use 'full', 'economic' or 'r'"
        return call_untracked(linalg.qr, reason, a, False, lwork, mode, pivoting, check_finite)
    if mode != "r":
        return _qr(a, lwork=lwork, mode=mode, pivoting=pivoting, check=check_finite)
    _, r, *order = _qr(a, lwork=lwork, mode="economic", pivoting=pivoting, check=check_finite)
    return np.pad(r, ((0, len(a) - len(r)), (0, 0))), *order
