"""Kernels for triangular matrices, which NumPy lacks, built from its BLAS calls on blocks.

They take raw arrays, and give way to NumPy's general routines for small or stacked matrices.
"""

from __future__ import annotations

from typing import Any

import numpy as np

_BLOCK = 48


def _is_large(a: Any) -> bool:
    return type(a) is np.ndarray and a.ndim == 2 and len(a) == a.shape[1] > 2 * _BLOCK


def _is_lower(a: Any) -> bool:
    if len(a) <= _BLOCK:
        return not np.triu(a, 1).any()
    h = len(a) // 2
    return not (a[0, -1] or a[:h, h:].any()) and _is_lower(a[:h, :h]) and _is_lower(a[h:, h:])


def _substitute(a: Any, x: Any, lower: bool) -> None:
    """Overwrite ``x`` with the solution for it."""
    if len(a) <= _BLOCK:
        x[...] = np.linalg.solve(a, x)
        return
    first, second = slice(len(a) // 2), slice(len(a) // 2, None)
    if not lower:
        first, second = second, first
    _substitute(a[first, first], x[first], lower)
    x[second] -= a[second, first] @ x[first]
    _substitute(a[second, second], x[second], lower)


def solve(a: Any, b: Any) -> Any:
    """``np.linalg.solve``, which does not factorise a matrix that is triangular already."""
    # NumPy solves in double precision whatever the dtype, so only that may take the short way.
    if _is_large(a) and a.dtype.char in "dD" and b.ndim in (1, 2) and len(b) == len(a):
        lower = _is_lower(a)
        if (lower or _is_lower(a.T)) and b.dtype.char in "dD":
            x = b.astype(np.result_type(a, b), order="C")
            with np.errstate(all="ignore"):
                _substitute(a, x, lower)
            return x
    if type(a) is not np.ndarray and min(a.ndim, b.ndim) > 1:  # Only NumPy broadcasts the stacks.
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (np.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
    return np.linalg.solve(a, b)


def _invert_into(a: Any, inverse: Any) -> None:
    if len(a) <= _BLOCK:
        # An upper triangle is never pivoted, so its zeros stay exact.
        inverse[...] = np.linalg.inv(a.T).T
        return
    h = len(a) // 2
    _invert_into(a[:h, :h], inverse[:h, :h])
    _invert_into(a[h:, h:], inverse[h:, h:])
    np.matmul(inverse[h:, h:], -(a[h:, :h] @ inverse[:h, :h]), out=inverse[h:, :h])


def invert_lower(a: Any) -> Any:
    """The inverse of a lower triangular matrix."""
    if not _is_large(a):
        return np.linalg.inv(a.mT).mT
    inverse = np.zeros(a.shape, a.dtype)
    _invert_into(a, inverse)
    return inverse


def lower_product(x: Any, y: Any) -> Any:
    """``x @ y`` on and below the diagonal, for a lower ``y`` or an upper ``x``."""
    if not (_is_large(x) and _is_large(y)):
        return x @ y
    n = len(x)
    product = np.zeros((n, n), np.result_type(x, y))
    width = max(_BLOCK, n // 8)
    for i in range(0, n, width):
        np.matmul(x[i:, i:], y[i:, i : i + width], out=product[i:, i : i + width])
    return product
