"""LU factorisation of a large host matrix, reused for its solves, determinant and inverse.

The factors of an n x n matrix are one n x (n + 1) array: LAPACK's LU, and a column of its pivots,
which count from 1. A triangular matrix needs no factors, and a singular or non-finite one has none.
Its array is then one broadcast code that says which case applies, and takes no memory.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from npgrad.vjp_rules.linalg import lapack, triangular

_LOWER, _UPPER = -1, -2
_IRREGULAR = 0  # The matrix is singular or not finite, and is left to np.linalg.
_SlogdetResult = type(np.linalg.slogdet(np.eye(1)))
_alive: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


def _is_regular(a: Any) -> bool:
    diagonal = a.diagonal()
    return bool(diagonal.all() and np.isfinite(diagonal).all())


def _code(factors: Any) -> int:
    return int(factors[0, -1].real)


def _pivots(factors: Any) -> Any:
    return lapack.integers(factors[:, -1].real)


def factorise(a: Any) -> Any:
    """Return the factors of ``a`` as a read-only array."""
    n, dtype = len(a), lapack.double(a)
    code = _LOWER if triangular.is_lower(a) else _UPPER if triangular.is_lower(a.T) else _IRREGULAR
    if code == _IRREGULAR or not _is_regular(a):
        factors, pivots = np.empty((n, n + 1), dtype, "F"), lapack.integers(np.zeros(n))
        factors[:, :n] = a
        lapack.status("getrf", dtype, n, n, factors, n, pivots)
        if _is_regular(factors):
            factors[:, n] = pivots
            return _shared(factors)
        code = _IRREGULAR
    return np.broadcast_to(dtype.type(code), (n, n + 1))


def _shared(factors: Any) -> Any:
    """Return equal factors that are still alive, so a loop over one matrix keeps only one copy."""
    key = factors.dtype, factors.diagonal().tobytes()
    earlier = _alive.get(key)
    if earlier is not None and np.array_equal(earlier, factors):
        return earlier
    factors.flags.writeable = False
    _alive[key] = factors
    return factors


def solve(a: Any, b: Any, factors: Any, *, transposed: bool) -> Any:
    """Compute ``np.linalg.solve`` for ``a`` or its transpose, from the factors of ``a``."""
    n, code, dtype = len(a), _code(factors), lapack.double(a, b)
    a = a.T if transposed else a
    if code == _IRREGULAR:
        return np.linalg.solve(a, b)
    if code in (_LOWER, _UPPER):
        x = triangular.substitute(a, b.astype(dtype, order="C"), (code == _LOWER) != transposed)
    else:
        assert len(b) == len(factors) == n
        x, lu = b.astype(dtype, order="F"), np.asfortranarray(factors, dtype)
        flag = b"T" if transposed else b"N"
        lapack.status("getrs", dtype, flag, n, x.size // n, lu, n, _pivots(factors), x, n)
    return x.astype(np.result_type(a, b), order="C", copy=False)


def slogdet(a: Any, factors: Any) -> Any:
    """Compute ``np.linalg.slogdet`` from the factors of ``a``."""
    code = _code(factors)
    is_triangular = code in (_LOWER, _UPPER)
    if code == _IRREGULAR or (is_triangular and not np.isfinite(a).all()):
        return np.linalg.slogdet(a)
    if is_triangular:
        diagonal, swaps = a.diagonal().astype(factors.dtype), 0
    else:
        diagonal = factors.diagonal()
        swaps = int(np.count_nonzero(factors[:, -1] != np.arange(1, len(a) + 1)))
    sign, size = np.prod(np.sign(diagonal)) * (-1) ** swaps, np.sum(np.log(np.abs(diagonal)))
    return _SlogdetResult(sign.astype(a.dtype), size.astype(a.real.dtype))


def inverse(a: Any, factors: Any) -> Any:
    """Return the inverse, or NaN for a matrix that is singular or not finite."""
    n, code, dtype = len(a), _code(factors), factors.dtype
    if code == _IRREGULAR:
        return np.full((n, n), np.nan, a.dtype, "F")
    if code in (_LOWER, _UPPER):
        x = triangular.substitute(a, np.eye(n, dtype=dtype, order="F"), code == _LOWER)
    else:
        x, work = factors[:, :n].copy("F"), np.empty(64 * n, dtype)
        lapack.status("getri", dtype, n, x, n, _pivots(factors), work, work.size)
    return x.astype(a.dtype, copy=False)
