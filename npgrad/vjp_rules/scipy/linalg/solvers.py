"""Rules for general, triangular and banded linear systems, inverses and determinants."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import linalg

from npgrad.core.operands import as_array
from npgrad.core.structures import Contraction, Stacked
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite, constant_call
from npgrad.vjp_rules.linalg import lapack, triangular
from npgrad.vjp_rules.linalg.determinants import cofactors
from npgrad.vjp_rules.linalg.solvers import inverse_vjp, solve_vjp
from npgrad.vjp_rules.matmul import times
from npgrad.vjp_rules.scipy.linalg.tools import columns, hermitian, stacked, triangle, with_value


def _as_assumed(a: Any, assume_a: str | None, lower: bool) -> Any:
    """Return the matrix that SciPy solves with, given that ``assume_a`` makes it read only part."""
    n = a.shape[-1] if a.ndim > 1 else 0
    if assume_a is None or a.shape[-2:] != (n, n):
        return a
    if assume_a in ("pos", "positive definite", "her", "hermitian"):
        return hermitian(a, lower)
    if assume_a in ("sym", "symmetric"):
        return np.where(triangle(n, lower), a, a.mT)
    bands = {"diagonal": (0, 0), "tridiagonal": (1, 1)}
    bands |= {"lower triangular": (n, 0), "upper triangular": (0, n)}
    if assume_a in bands:
        below, above = bands[assume_a]
        return np.triu(np.tril(a, above), -below)
    return a


def _solve_vjp(g: Any, a: Any, out: Any, b_shape: Any, wanted: Any, keywords: Any) -> Any:
    if not keywords["transposed"]:
        return solve_vjp(g, a, out, b_shape, wanted)
    ga, gb = solve_vjp(g, a.mT, out, b_shape, wanted)
    return None if ga is None else ga.mT, gb


_solve = Op(
    "scipy.linalg.solve",
    lambda a, b, *, keywords: linalg.solve(a, b, **keywords),
    joint=_solve_vjp,
    host_only=True,
)


@composite(linalg.solve)
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Any:
    a, b = _as_assumed(np.atleast_2d(as_array(a)), assume_a, lower), np.atleast_1d(as_array(b))
    keywords = {"lower": lower, "check_finite": check_finite, "assume_a": assume_a}
    keywords["transposed"] = transposed
    # SciPy treats a 1 x 1 matrix as a scalar divisor.
    if a.size == 1 and len(columns(b).mT[0]) != 1:
        return _solve(a, b.reshape(1, -1), keywords=keywords).reshape(b.shape)
    return _solve(a, b, keywords=keywords)


_inverse = Op(
    "scipy.linalg.inv",
    lambda a, *, keywords: linalg.inv(a, **keywords),
    inverse_vjp,
    structure=Stacked("(n,n)->(n,n)"),
    host_only=True,
)


@composite(linalg.inv)
def inv(a: Any, overwrite_a: bool = False, check_finite: bool = True, **structure: Any) -> Any:
    a = _as_assumed(as_array(a), structure.get("assume_a"), structure.get("lower", False))
    return _inverse(a, keywords={"check_finite": check_finite, **structure})


_det = Op(
    "scipy.linalg.det",
    lambda a, *, check: linalg.det(a, check_finite=check),
    lambda g, a: g[..., None, None] * cofactors(a),
    host_only=True,
)


@composite(linalg.det)
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return _det(as_array(a), check=check_finite)


_lower_product = Op(
    "lower_product",
    triangular.lower_product,
    lambda g, y, strict: np.tril(g, -int(strict)) @ y.T,
    lambda g, x, strict: x.T @ np.tril(g, -int(strict)),
    structure=Contraction("(n,k),(k,n)->(n,n)"),
    label="a triangular product",
    host_only=True,
)


def triangle_of_product(x: Any, y: Any, lower: bool, strict: bool = False) -> Any:
    """Return one triangle of ``x @ y.T``, for two matrices of the same shape."""
    if len(x) < triangular.LARGE:
        return np.where(triangle(len(x), lower, strict), times(x, y.T), 0)
    if lower:
        return _lower_product(x, y.T, strict=strict)
    return _lower_product(y, x.T, strict=strict).T


def _is_plain_system(a: Any, b: Any, check: bool) -> bool:
    """Return whether a triangular system is large, and SciPy would solve it without raising."""
    if not (triangular.is_large(a) and lapack.takes(b) and b.ndim in (1, 2) and len(b) == len(a)):
        return False
    return bool(a.diagonal().all() and (not check or np.isfinite(a).all() and np.isfinite(b).all()))


def _solve_triangular(
    a: Any, b: Any, *, lower: bool, transposed: bool, unit: bool, check: bool
) -> Any:
    if not _is_plain_system(a, b, check):
        return linalg.solve_triangular(a, b, int(transposed), lower, unit, check_finite=check)
    # This runs on NumPy's BLAS threads, as the product in the rule does.
    x = b.astype(np.result_type(a, b), order="F")
    return triangular.substitute(a.T if transposed else a, x, lower != transposed, unit)


def _triangular_vjp(
    g: Any, a: Any, out: Any, wanted: Any, lower: bool, transposed: bool, unit: bool
) -> Any:
    gb = substitute(a, g, lower, not transposed, unit)
    if not wanted[0]:
        return None, gb
    x, y = (out, -gb) if transposed else (-gb, out)
    return triangle_of_product(columns(x), columns(y), lower, unit), gb


_triangular = Op(
    "scipy.linalg.solve_triangular", _solve_triangular, joint=_triangular_vjp, host_only=True
)


def substitute(
    a: Any, b: Any, lower: bool, transposed: bool = False, unit: bool = False, check: bool = False
) -> Any:
    """Solve with one triangle of ``a``, whose diagonal counts as ones if ``unit``."""
    return _triangular(a, b, lower=bool(lower), transposed=transposed, unit=bool(unit), check=check)


def transposition(a: Any, trans: Any) -> tuple[Any, bool]:
    """Convert LAPACK's ``trans`` to the matrix to use and whether to transpose it."""
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans has to be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    return a.conj() if trans in (2, "C") else a, trans not in (0, "N")


@composite(linalg.solve_triangular)
@stacked(2, 2)
def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    a, transposed = transposition(a, trans)
    return substitute(a, b, lower, transposed, unit_diagonal, check_finite)


def _rows_of_band(lower: int, upper: int, n: int) -> tuple[Any, Any]:
    """Return the matrix row of each position in banded storage, and whether that row exists."""
    rows = np.arange(-upper, lower + 1)[:, None] + np.arange(n)
    return rows.clip(0, n - 1), (rows >= 0) & (rows < n)


def _transposed_band(ab: Any, lower: int, upper: int) -> Any:
    rows, inside = _rows_of_band(upper, lower, ab.shape[1])
    return np.where(inside, ab[np.arange(lower + upper, -1, -1)[:, None], rows], 0)


def _banded_vjp(g: Any, ab: Any, out: Any, wanted: Any, lower: int, upper: int) -> Any:
    gb = _banded(_transposed_band(ab, lower, upper), g, lower=upper, upper=lower, check=False)
    if not wanted[0]:
        return None, gb
    rows, inside = _rows_of_band(lower, upper, ab.shape[1])
    return np.where(inside, -np.sum(columns(gb)[rows] * columns(out), axis=-1), 0), gb


_banded: Op = Op(
    "scipy.linalg.solve_banded",
    lambda ab, b, *, lower, upper, check: linalg.solve_banded(
        (lower, upper), ab, b, check_finite=check
    ),
    joint=_banded_vjp,
    host_only=True,
)


@stacked(2, 2)
def _solve_banded(ab: Any, b: Any, lower: int, upper: int, check: bool) -> Any:
    return _banded(ab, b, lower=int(lower), upper=int(upper), check=check)


@composite(linalg.solve_banded)
def solve_banded(
    l_and_u: Any,
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    return _solve_banded(ab, b, *l_and_u, check_finite)


_solveh_banded = constant_call(linalg.solveh_banded)


@composite(linalg.solveh_banded)
@stacked(2, 2)
def solveh_banded(
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> Any:
    value = _solveh_banded(ab, b, lower=lower, check_finite=check_finite)
    width = len(ab) - 1
    if lower:
        above, below = _transposed_band(ab, width, 0).conj(), ab
    else:
        above, below = ab, _transposed_band(ab, 0, width).conj()
    whole = np.concatenate([above[:-1], below[:1].real, below[1:]])
    return with_value(_banded(whole, b, lower=width, upper=width, check=False), value)
