"""Small tools for stacks of matrices.

The rules in this package use the textbook formulas, in which a cotangent is dL/dRe + i dL/dIm.
The engine's cotangent is the conjugate of that, so they conjugate the saved matrices first.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import share


def adjoint(x: Any) -> Any:
    """Return the conjugate transpose."""
    return x.conj().mT


def epsilon(x: Any) -> float:
    """Return the machine epsilon of an array's dtype."""
    return float(np.finfo(x.dtype).eps)


def diagonal_matrix(x: Any) -> Any:
    """Return matrices with these vectors on their diagonals."""
    return np.where(np.eye(x.shape[-1], dtype=bool), x[..., None, :], 0)


def plus(x: Any, y: Any) -> Any:
    """Add two cotangents, where ``None`` stands for zero."""
    return y if x is None else x if y is None else x + y


def chain(x: Any, y: Any, z: Any) -> Any:
    """Return ``x @ y @ z``, multiplied in the cheaper order."""
    (m, k), (j, n) = x.shape[-2:], z.shape[-2:]
    return (x @ y) @ z if m * j * (k + n) <= k * n * (m + j) else x @ (y @ z)


def lower_half(g: Any) -> Any:
    """Return the lower triangle of a cotangent, with its diagonal halved."""
    weights = np.tri(g.shape[-1], dtype=np.finfo(g.dtype).dtype)
    np.fill_diagonal(weights, 0.5)
    return share(g, weights)


def hermitian_from_lower(a: Any) -> Any:
    """Return the Hermitian matrix that LAPACK sees when it reads only the lower triangle."""
    n = a.shape[-1]
    full = np.where(np.tri(n, dtype=bool), a, adjoint(a))
    return np.where(np.eye(n, dtype=bool), a.real, full) if a.dtype.kind == "c" else full


def require_square(a: Any) -> None:
    """Raise as ``np.linalg`` does, unless ``a`` is a stack of square matrices."""
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(
            f"Last 2 dimensions of the array must be square, but its shape is {a.shape}"
        )
