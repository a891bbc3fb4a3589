"""Routines for triangular matrices. They take raw arrays, and most need ``lapack``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from npgrad.vjp_rules.linalg import lapack

LARGE = 128  # From this order on, using the structure saves more than the extra Python calls cost.
_BLOCK = 128
_ABOVE = ~np.tri(_BLOCK, dtype=bool)


def is_large(a: Any) -> bool:
    """Return whether ``a`` is one square matrix that is worth a direct call of LAPACK."""
    is_matrix = type(a) is np.ndarray and a.ndim == 2
    return is_matrix and len(a) == a.shape[1] >= LARGE and lapack.takes(a)


def _blocks(n: int, width: int = _BLOCK) -> Iterator[tuple[int, int, Any]]:
    """Yield each diagonal block's start, stop and strict upper triangle mask, last block first."""
    count = -(-n // width)
    for k in reversed(range(count)):
        i, j = k * n // count, (k + 1) * n // count
        yield i, j, _ABOVE[: j - i, : j - i]


def is_lower(a: Any) -> bool:
    """Return whether a square matrix holds only zeros above its diagonal."""
    if len(a) > 1 and a[0, -1]:
        return False
    for i, j, above in _blocks(len(a)):
        filled = a[i:j, i:] != 0
        filled[:, : j - i] &= above
        if filled.any():
            return False
    return True


def _clear_upper(a: Any) -> None:
    """Set the elements of a contiguous square matrix above its diagonal to zero."""
    n, zero = len(a), np.zeros((), a.dtype)
    triangle = b"U" if a.flags.f_contiguous else b"L"
    lapack.call("laset", a.dtype, triangle, n - 1, n - 1, zero, zero, a[:, 1:], n)


def substitute(a: Any, x: Any, lower: bool, unit: bool = False) -> Any:
    """Solve with one triangle of ``a``, overwriting ``x``, a new contiguous right-hand side."""
    n = len(a)
    assert a.shape == (n, len(x)) and x.ndim <= 2 and x.flags.forc
    if a.dtype != x.dtype or not (a.flags.forc and a.flags.aligned):
        a = a.astype(x.dtype)
    # To Fortran, a matrix in C order is its transpose.
    flipped = not a.flags.f_contiguous
    triangle, diagonal = b"L" if lower != flipped else b"U", b"U" if unit else b"N"
    if x.size == n:
        lapack.call("trsv", x.dtype, triangle, b"T" if flipped else b"N", diagonal, n, a, n, x, 1)
        return x
    side, columns = (b"L", x) if x.flags.f_contiguous else (b"R", x.T)
    flags = side, triangle, b"T" if flipped == (side == b"L") else b"N", diagonal
    one = np.array(1, x.dtype)
    lapack.call("trsm", x.dtype, *flags, *columns.shape, one, a, n, columns, len(columns))
    return x


def invert_lower(a: Any) -> Any:
    """Return the inverse of a lower triangular matrix, or of a stack of them, on any device."""
    if a.ndim == 2 and len(a) > 16 and lapack.takes(a):
        inverse = substitute(a.T, np.eye(len(a), dtype=lapack.double(a), order="F"), lower=False)
        return inverse.T.astype(a.dtype, copy=False)
    return np.linalg.inv(a.mT).mT  # An upper triangle is never pivoted, so its zeros stay exact.


def factorise(a: Any, lower: bool, keeps_rest: bool) -> bool:
    """Overwrite a new contiguous matrix with its Cholesky factor. Return whether that succeeded."""
    n = len(a)
    assert a.shape == (n, n) and a.flags.forc
    failed = lapack.status(
        "potrf", a.dtype, b"L" if lower == a.flags.f_contiguous else b"U", n, a, n
    )
    if not keeps_rest:
        _clear_upper(a if lower else a.T)
    return not failed and bool(np.isfinite(a.diagonal()).all())


def cholesky_cotangent(x: Any, factor: Any, *, keeps_rest: bool) -> Any:
    """Return the cotangent of a matrix, given the cotangent ``x`` of its lower Cholesky factor.

    This takes the steps of a blocked factorisation backwards, in 2 n^3 / 3 operations. With
    ``keeps_rest``, the elements of ``x`` above the diagonal are copied to the result.
    """
    dtype, n = lapack.double(x, factor), factor.shape[-1]
    by_columns = factor.strides[-2] < factor.strides[-1]
    result = np.empty(factor.shape, dtype, "F" if by_columns and factor.ndim == 2 else "C")
    for index in np.ndindex(factor.shape[:-2]):
        g, full = x[index], result[index]
        _unfactorise(g.astype(dtype, copy=False), factor[index].astype(dtype, copy=False), full)
        np.fill_diagonal(full, full.diagonal() / 2)
        if not keeps_rest:
            _clear_upper(full)
            continue
        for i, j, above in _blocks(n):
            full[i:j, j:] = g[i:j, j:]
            np.copyto(full[i:j, i:j], g[i:j, i:j], where=above)
    return result.astype(np.result_type(x, factor), copy=False)


def _unfactorise(g: Any, factor: Any, full: Any) -> None:
    """Fill ``full`` with the cotangent of one matrix, plus its conjugate transpose."""
    n = len(factor)
    # For an ill-conditioned matrix, all digits are lost if the diagonal blocks are inverted rather
    # than solved with, or made Hermitian other than by averaging.
    for i, j, above in _blocks(n, min(max(n // 12, 64), _BLOCK)):
        corner, panel, inner = np.where(above, 0, factor[i:j, i:j]), factor[j:, i:j], g[i:j, i:j]
        if j < n:
            below = full[j:, j:] @ panel
            np.subtract(g[j:, i:j], below, out=below)
            substitute(corner.T, below.T, lower=False)
            full[j:, i:j], full[i:j, j:] = below, below.conj().T
            inner = inner - full[i:j, j:] @ panel
        adjoint = corner.conj().T
        block = adjoint @ inner
        block = np.where(above, block.conj().T, block)
        if block.dtype.kind == "c":
            np.fill_diagonal(block.imag, 0)
        substitute(adjoint, block, lower=False)
        substitute(corner.T, block.T, lower=False)
        full[i:j, i:j] = (block + block.conj().T) / 2


def lower_product(x: Any, y: Any, *, strict: bool) -> Any:
    """Return the lower triangle of ``x @ y``, without its diagonal if ``strict``."""
    product = np.zeros((len(x), len(x)), np.result_type(x, y))
    times = np.multiply if len(y) == 1 else np.matmul
    for i, j, above in _blocks(len(x)):
        times(x[i:j], y[:, :j], out=product[i:j, :j])
        np.copyto(product[i:j, i:j], 0, where=above)
    if strict:
        np.fill_diagonal(product, 0)
    return product
