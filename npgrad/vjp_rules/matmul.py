"""``matmul``, the primitive that the other products are built on."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from npgrad.core.registry import register
from npgrad.core.structures import Contraction
from npgrad.core.summation import drifts, wide_sum
from npgrad.core.values import raw
from npgrad.dispatch import Op

_PIECE, _THIN = 8192, 8
# From this many elements in a matrix, avoiding a slow product is worth an extra call.
_LARGE = 4096


def as_rows(x: Any) -> Any:
    """Reshape a stack of matrices to one tall matrix."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def times(a: Any, b: Any) -> Any:
    """Return ``a @ b``, summing a long and thin product in pieces.

    BLAS adds the terms of such a product one by one, which accumulates rounding error.
    """
    length = a.shape[-1]
    if length == 1 and a.ndim > 1 and b.ndim > 1:
        return a * b  # For an outer product, matmul does not call BLAS.
    if length <= 2 * _PIECE or not drifts(a.dtype, length) or a.ndim > 2 or b.ndim > 2:
        return a @ b
    shape = a.shape[:-1] + b.shape[1:]
    if len(shape) == 2 and min(shape) > _THIN:
        return a @ b
    a, b = a if a.ndim == 2 else a[None], b if b.ndim == 2 else b[:, None]
    count, whole = length // _PIECE, length - length % _PIECE
    left = a[:, :whole].reshape(len(a), count, _PIECE).swapaxes(0, 1)
    pieces = left @ b[:whole].reshape(count, _PIECE, b.shape[1])
    return (wide_sum(pieces, (0,)) + a[:, whole:] @ b[whole:]).reshape(shape)


def _for_blas(g: Any, matrix: Any) -> Any:
    """Copy a broadcast or reversed ``g``, such as the cotangent of a sum, so BLAS can take it."""
    return g.copy() if matrix.size >= _LARGE and raw(g).strides[-1] <= 0 else g


def _outer(x: Any, y: Any, by_columns: bool) -> Any:
    """Return the outer product of two vectors, in Fortran order if ``by_columns``."""
    if not by_columns:
        return x[:, None] * y
    if type(x) is type(y) is np.ndarray:  # Avoid returning a view, which the engine would copy.
        return np.multiply(x[:, None], y, order="F")
    return (y[:, None] * x).T


def _left_vjp(g: Any, y: Any, x_shape: Any, x_transposed: bool) -> Any:
    if y.ndim == 1:
        if len(x_shape) == 2:
            return _outer(g, y, x_transposed)
        return g * y if len(x_shape) == 1 else g[..., None] * y
    if len(x_shape) == 1:
        g = _for_blas(g, y)
        return times(y, g) if y.ndim == 2 else (y @ g[..., None])[..., 0]
    if len(x_shape) == 2 and y.ndim > 2:
        # Use one product, because a stack of products to be summed would be larger than the
        # operands.
        if math.prod(x_shape) > max(_LARGE, sum(x_shape) * y.shape[-1]):
            return times(as_rows(g.mT).T, as_rows(y.mT))
    return times(g, y.mT)


def _right_vjp(g: Any, x: Any, y_shape: Any, y_transposed: bool) -> Any:
    if x.ndim == 1:
        if len(y_shape) == 2:
            return _outer(x, g, y_transposed)
        return g * x if len(y_shape) == 1 else x[:, None] * g[..., None, :]
    if len(y_shape) == 1:
        g = _for_blas(g, x)
        if x.ndim == 2:
            return times(g, x)
        if math.prod(x.shape[-2:]) >= _LARGE and not raw(x).flags.c_contiguous:
            return (g[..., None, :] @ x)[..., 0, :]  # Reshaping x to one tall matrix would copy it.
        return times(g.reshape(-1), as_rows(x))
    if y_transposed and x.ndim == 2:
        return times(g.T, x).T  # For ``x @ w.T``, this gives the gradient the layout of ``w``.
    if len(y_shape) == 2 and x.ndim > 2:
        return times(as_rows(x).T, as_rows(g))  # One product, not a stack of them to be summed.
    return times(x.mT, g)


matmul = Op(
    "np.matmul",
    np.matmul,
    _left_vjp,
    _right_vjp,
    structure=Contraction("(n?,k),(k,m?)->(n?,m?)"),
    fresh=True,
)
register(np.matmul, "primitive", matmul)
register(operator.matmul, "primitive", matmul)
