"""Rules for products of vectors, matrices and tensors, apart from ``matmul`` and ``einsum``."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from npgrad.core.operands import as_array
from npgrad.numpy_api.define import composite, reject_keywords
from npgrad.vjp_rules.matmul import matmul

# This serves only vectors and matrices, for which np.dot and np.matmul agree.
_dot = matmul.computed_by("np.dot", np.dot)


@composite(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    left, right = a.ndim, b.ndim
    if not left or not right:
        return a * b
    if left <= 2 and right <= 2:
        return _dot(a, b)
    return tensordot(a, b, (-1, max(right - 2, 0)))


@composite(np.vdot)
def vdot(a: Any, b: Any, /) -> Any:
    return _dot(as_array(a).ravel().conj(), as_array(b).ravel())


@composite(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    a, b = as_array(a), as_array(b)
    if not a.ndim or b.ndim <= 1:
        return dot(a, b)
    return dot(a, b.mT)


@composite(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Any:
    return as_array(a).ravel()[:, None] * as_array(b).ravel()


@composite(np.linalg.outer)
def linalg_outer(x1: Any, x2: Any, /) -> Any:
    x1, x2 = as_array(x1), as_array(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"np.linalg.outer needs two 1-D arrays, got {x1.shape} and {x2.shape}")
    return x1[:, None] * x2


@composite(np.linalg.matmul)
def linalg_matmul(x1: Any, x2: Any, /) -> Any:
    return matmul(x1, x2)


@composite(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(a), as_array(b)
    if not np.iterable(axes):
        axes = range(-operator.index(axes), 0), range(axes)
    left, right = (normalize_axis_tuple(axis, x.ndim) for axis, x in zip(axes, (a, b), strict=True))
    shared = [a.shape[i] for i in left]
    if shared != [b.shape[i] for i in right]:
        raise ValueError(f"shape-mismatch for sum: axes {left} of {a.shape}, {right} of {b.shape}")
    a = a.transpose([*(i for i in range(a.ndim) if i not in left), *left])
    b = b.transpose([*right, *(i for i in range(b.ndim) if i not in right)])
    rows, columns, size = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(shared)
    product = _dot(a.reshape(math.prod(rows), size), b.reshape(size, math.prod(columns)))
    return product.reshape(rows + columns)


@composite(np.kron)
def kron(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if not a.ndim or not b.ndim:
        return a * b
    coarse, fine = (1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape
    a = a.reshape([size for n in coarse for size in (n, 1)])
    b = b.reshape([size for n in fine for size in (1, n)])
    return (a * b).reshape([m * n for m, n in zip(coarse, fine, strict=True)])


def _components(x: Any, axis: int) -> list[Any]:
    before = (slice(None),) * normalize_axis_index(axis, x.ndim)
    return [x[(*before, i)] for i in range(x.shape[axis])]


@composite(np.cross)
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = _components(as_array(a), axisa), _components(as_array(b), axisb)
    if len(u) != 3 or len(v) != 3:
        np.cross(np.zeros(len(u)), np.zeros(len(v)))  # For NumPy's error or warning.

    def minor(i: int, j: int) -> Any:
        """Return ``u[i] v[j] - u[j] v[i]``, without the terms that a 2-vector lacks."""
        if i >= len(u) or j >= len(v):
            return -(u[j] * v[i])
        return u[i] * v[j] - u[j] * v[i] if j < len(u) and i < len(v) else u[i] * v[j]

    if len(u) == len(v) == 2:
        return np.copy(minor(0, 1))
    return np.stack([minor(1, 2), minor(2, 0), minor(0, 1)], axisc)


@composite(np.linalg.cross)
def linalg_cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    x1, x2 = as_array(x1), as_array(x2)
    if x1.shape[axis] != 3 or x2.shape[axis] != 3:
        raise ValueError(
            f"np.linalg.cross needs vectors of length 3, got {x1.shape[axis]} and {x2.shape[axis]}"
        )
    return cross(x1, x2, axis=axis)


@composite(np.trace)
def trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Any:
    return np.sum(np.diagonal(as_array(a), offset, axis1, axis2), -1, dtype)


@composite(np.linalg.trace)
def linalg_trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return trace(x, offset, -2, -1, dtype)


@composite(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1, axes: Any = None, keepdims: bool = False) -> Any:
    reject_keywords("np.vecdot", axes=axes)
    x1, x2 = as_array(x1), as_array(x2)
    if axis != -1:
        x1, x2 = np.moveaxis(x1, axis, -1), np.moveaxis(x2, axis, -1)
    if not x1.ndim or x1.shape[-1:] != x2.shape[-1:]:
        raise ValueError(f"np.vecdot needs vectors of one length, got {x1.shape} and {x2.shape}")
    if x2.ndim == 1 and x1.ndim > 1 and x1.dtype.kind == "c":
        result = matmul(x1, x2.conj()).conj()  # The conjugate of a matrix would be a copy.
    elif x2.ndim == 1:
        result = matmul(x1.conj(), x2)
    else:
        terms = x1.conj() * x2
        result = np.sum(terms, -1, terms.dtype)
    return np.expand_dims(result, axis) if keepdims else result


def _check_ranks(name: str, matrix: Any, vector: Any) -> None:
    if matrix.ndim < 2 or not vector.ndim:
        raise ValueError(
            f"{name} needs matrices and vectors, got shapes {matrix.shape} and {vector.shape}"
        )


@composite(np.matvec)
def matvec(x1: Any, x2: Any, /, *, axes: Any = None) -> Any:
    reject_keywords("np.matvec", axes=axes)
    x1, x2 = as_array(x1), as_array(x2)
    _check_ranks("np.matvec", x1, x2)
    if x2.ndim == 1:
        return matmul(x1, x2)
    return matmul(x2, x1.T) if x1.ndim == 2 else matmul(x1, x2[..., None])[..., 0]


@composite(np.vecmat)
def vecmat(x1: Any, x2: Any, /, *, axes: Any = None) -> Any:
    reject_keywords("np.vecmat", axes=axes)
    x1, x2 = as_array(x1).conj(), as_array(x2)
    _check_ranks("np.vecmat", x2, x1)
    if x1.ndim == 1 or x2.ndim == 2:
        return matmul(x1, x2)
    return matmul(x1[..., None, :], x2)[..., 0, :]


@composite(np.linalg.multi_dot)
def multi_dot(arrays: Any, *, out: Any = None) -> Any:
    parts = [as_array(part) for part in arrays]
    if len(parts) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(parts) == 2:
        return dot(*parts)
    for i, part in enumerate(parts):
        if part.ndim != 2 and not (part.ndim == 1 and i in (0, len(parts) - 1)):
            raise np.linalg.LinAlgError(
                f"{part.ndim}-dimensional array given. Array must be two-dimensional"
            )
    sizes = [math.prod(parts[0].shape[:-1]), *(part.shape[0] for part in parts[1:])]
    sizes.append(math.prod(parts[-1].shape[1:]))

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """Return the least cost of multiplying ``parts[start:stop]``, and where to split."""
        ends = sizes[start] * sizes[stop]
        splits = [
            (cheapest(start, i)[0] + cheapest(i, stop)[0] + ends * sizes[i], i)
            for i in range(start + 1, stop)
        ]
        return min(splits, default=(0, start))

    def multiply(start: int, stop: int) -> Any:
        if stop - start == 1:
            return parts[start]
        split = cheapest(start, stop)[1]
        return _dot(multiply(start, split), multiply(split, stop))

    return multiply(0, len(parts))
