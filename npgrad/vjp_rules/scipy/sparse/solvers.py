"""Rules for the direct solvers of ``scipy.sparse.linalg``. They solve the adjoint system."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from npgrad.core.escape_guards import remember
from npgrad.core.operands import as_array
from npgrad.core.values import on_host
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError, warn
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.scipy.sparse.arithmetic import compressed, from_compressed, outer_at
from npgrad.vjp_rules.scipy.sparse.entries import (
    Labels,
    converted,
    summed,
)


def as_sparse(a: Any) -> Any:
    if sparse.issparse(a):
        return a
    labels = Labels()
    return labels.fill(sparse.csc_array(labels.of(a)))


def _substitute(lu: Any, b: Any, transposed: bool, is_complex: bool) -> Any:
    trans = "T" if transposed else "N"
    if b.dtype.kind == "c" and not is_complex:
        return lu.solve(b.real, trans) + 1j * lu.solve(b.imag, trans)
    return lu.solve(b, trans)


class _Factors:
    """A cache of the last LU factorisation, so that the adjoint system can reuse it."""

    def __init__(self, **keywords: Any) -> None:
        self._keywords = keywords
        self._last: tuple[list[Any], Any] | None = None

    def of(self, *parts: Any) -> Any:
        """Return the LU factors of the CSC matrix with these ``data``, ``indices``, ``indptr``."""
        last = self._last  # Read it once, since jit may replay with other values in another thread.
        if last is None or not all(map(np.array_equal, last[0], parts)):
            values, indices, indptr = copies = [np.array(part) for part in parts]
            matrix = from_compressed(values, indices, indptr, (len(indptr) - 1,) * 2, False)
            last = self._last = copies, linalg.splu(matrix, **self._keywords)
        return last[1]


def _run_direct(
    values: Any, indices: Any, indptr: Any, b: Any, *, factors: Any, by_rows: bool, lenient: bool
) -> Any:
    try:
        lu = factors.of(values, indices, indptr)
    except RuntimeError as error:
        if not lenient or "singular" not in str(error):
            raise
        warn("Matrix is exactly singular", linalg.MatrixRankWarning)
        return np.full(b.shape, np.nan, np.result_type(values, b))
    return _substitute(lu, b, by_rows, values.dtype.kind == "c")


def _direct_vjp(
    g: Any,
    values: Any,
    indices: Any,
    indptr: Any,
    out: Any,
    factors: Any,
    by_rows: Any,
    wanted: Any,
) -> Any:
    gb = _direct(values, indices, indptr, g, factors=factors, by_rows=not by_rows, lenient=True)
    return outer_at(-gb, out, indices, indptr, by_rows) if wanted[0] else None, None, None, gb


_direct: Op = Op(
    "sparse_solve", _run_direct, label="a sparse solve", joint=_direct_vjp, host_only=True
)


def _square(a: Any) -> Any:
    if a.shape != (a.shape[0],) * 2:
        raise ValueError(f"matrix must be square (has shape {a.shape})")
    return summed(a)


@composite(linalg.spsolve)
def spsolve(A: Any, b: Any, permc_spec: str | None = None, use_umfpack: bool = True) -> Any:
    if sparse.issparse(b):
        message = (
            "scipy.sparse.linalg.spsolve can be differentiated only for a dense b. Pass "
            "b.toarray()."
        )
        raise remember(NonDifferentiableError(message))
    if getattr(A, "format", None) not in ("csc", "csr"):
        warn("spsolve requires A be CSC or CSR matrix format", sparse.SparseEfficiencyWarning)
        A = converted(as_sparse(A), "csc")
    (values, indices, indptr, by_rows), b = compressed(_square(A)), as_array(b)
    if A.shape[0] != b.shape[0]:
        raise ValueError(f"matrix - rhs dimension mismatch ({A.shape} - {b.shape[0]})")
    dtype = np.result_type(values.dtype, b.dtype, np.float32)
    values, b = values.astype(dtype, copy=False), b.astype(dtype, copy=False)
    factors = _Factors(permc_spec=permc_spec)
    x = _direct(values, indices, indptr, b, factors=factors, by_rows=by_rows, lenient=True)
    return x.ravel() if b.shape[1:] == (1,) else x


def _with_trans(solve: Callable[[Any, bool], Any], rhs: Any, trans: str) -> Any:
    if trans not in ("N", "T", "H"):
        raise ValueError("trans must be N, T, or H")
    rhs = as_array(rhs)
    return solve(rhs.conj(), True).conj() if trans == "H" else solve(rhs, trans == "T")


class TrackedLU:
    """A stand-in for the ``SuperLU`` object of a matrix with tracked entries."""

    def __init__(self, a: Any, factors: _Factors) -> None:
        self._parts = [part.copy() for part in compressed(a)[:3]]
        self._factors, self.shape = factors, a.shape
        factors.of(*map(on_host, self._parts))  # A singular matrix raises here.

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        return _with_trans(self._solve, rhs, trans)

    def _solve(self, b: Any, transposed: bool) -> Any:
        return _direct(*self._parts, b, factors=self._factors, by_rows=transposed, lenient=False)

    def __getattr__(self, name: str) -> NoReturn:
        if name not in ("L", "U", "perm_r", "perm_c", "nnz"):
            raise AttributeError(name)
        message = (
            f"the attribute .{name} of the result of scipy.sparse.linalg.splu is not available for "
            "a matrix that is being differentiated. Use its .solve method, or factorise a dense "
            "copy with scipy.linalg.lu_factor."
        )
        raise remember(NonDifferentiableError(message))


@composite(linalg.splu)
def splu(
    A: Any,
    permc_spec: str | None = None,
    diag_pivot_thresh: float | None = None,
    relax: int | None = None,
    panel_size: int | None = None,
    options: Any = None,
) -> TrackedLU:
    if getattr(A, "format", None) != "csc":
        warn("splu converted its input to CSC format", sparse.SparseEfficiencyWarning)
    factors = _Factors(
        permc_spec=permc_spec,
        diag_pivot_thresh=diag_pivot_thresh,
        relax=relax,
        panel_size=panel_size,
        options=options,
    )
    return TrackedLU(_square(converted(as_sparse(A), "csc")), factors)


def _run_factored(b: Any, *, lu: Any, transposed: bool) -> Any:
    is_complex = b.dtype.kind == "c" and lu.solve(np.zeros(len(b), np.float32)).dtype.kind == "c"
    return _substitute(lu, b, transposed, is_complex)


_factored: Op = Op(
    "SuperLU.solve",
    _run_factored,
    lambda g, lu, transposed: _factored(g, lu=lu, transposed=not transposed),
    host_only=True,
)


@composite(linalg.SuperLU.solve)
def solve_factored(lu: Any, rhs: Any, trans: str = "N") -> Any:
    return _with_trans(lambda b, transposed: _factored(b, lu=lu, transposed=transposed), rhs, trans)
