"""``matmul``, the primitive that the other products are built on."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from npgrad.core.registry import register
from npgrad.core.structures import Contraction
from npgrad.core.summation import drifts, wide_sum
from npgrad.dispatch import Op

_PIECE, _THIN = 8192, 8


def as_rows(x: Any) -> Any:
    """A stack of matrices as one tall matrix."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _times(a: Any, b: Any) -> Any:
    """``a @ b``. BLAS adds the terms of a thin product one by one, so a long one goes in pieces."""
    length = a.shape[-1]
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


def left_vjp(g: Any, y: Any, x_shape: Any) -> Any:
    if y.ndim == 1:
        return g * y if len(x_shape) == 1 else g[..., None] * y
    if len(x_shape) == 1:
        return _times(y, g) if y.ndim == 2 else (y @ g[..., None])[..., 0]
    return _times(g, y.mT)


def right_vjp(g: Any, x: Any, y_shape: Any) -> Any:
    if x.ndim == 1:
        return g * x if len(y_shape) == 1 else x[:, None] * g[..., None, :]
    if len(y_shape) == 1:
        return _times(g, x) if x.ndim == 2 else _times(g.reshape(-1), as_rows(x))
    if len(y_shape) == 2 and x.ndim > 2:
        return _times(as_rows(x).T, as_rows(g))  # One product, not a stack of them to be summed.
    return _times(x.mT, g)


def _right_vjp_in_layout(g: Any, x: Any, y_shape: Any, y_transposed: bool) -> Any:
    """For ``x @ w.T``, a gradient that lies in memory as ``w`` does."""
    return _times(g.T, x).T if y_transposed and x.ndim == 2 else right_vjp(g, x, y_shape)


matmul = Op(
    "np.matmul",
    np.matmul,
    left_vjp,
    _right_vjp_in_layout,
    structure=Contraction("(n?,k),(k,m?)->(n?,m?)"),
)
register(np.matmul, "primitive", matmul)
register(operator.matmul, "primitive", matmul)
