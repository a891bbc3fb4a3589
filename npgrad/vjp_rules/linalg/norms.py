"""Rules for norms and condition numbers. At the origin a norm has a kink, with derivative 0."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from npgrad.autodiff.masked_pass import kink
from npgrad.core.operands import as_array
from npgrad.core.structures import Elementwise, Reduction
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.basics import with_axes
from npgrad.vjp_rules.linalg.degeneracy import reciprocal
from npgrad.vjp_rules.linalg.solvers import inverse_or_nan

_MATRIX = (-2, -1)


def _euclidean_vjp(g: Any, x: Any, out: Any, axes: Any) -> Any:
    at_origin = out == 0
    scale = g / kink(out + at_origin, lambda: at_origin, out)
    return (with_axes(scale, x.shape, axes) if scale.ndim else scale) * x.conj()


def _root_vjp(g: Any, total: Any, out: Any, order: Any) -> Any:
    return g * kink(out * reciprocal(order * total, total == 0), lambda: total == 0, total)


euclidean = Op(
    "np.linalg.norm",
    lambda x, *, axes: np.linalg.norm(x, None, axes),
    _euclidean_vjp,
    structure=Reduction(axis="axes"),
    never_raises=True,
)
_root = Op(
    "norm_root",
    lambda total, *, order: total ** (1 / order),
    _root_vjp,
    structure=Elementwise(),
    label="np.linalg.norm",
    never_raises=True,
)


def _largest(x: Any, axis: int) -> Any:
    return np.max(x, axis) if x.shape[axis] else np.sum(x, axis)


def _of_vectors(x: Any, order: Any, axis: int) -> Any:
    if isinstance(order, str):
        raise ValueError(f"Invalid norm order '{order}' for vectors")
    if order is None or order == 2:
        return euclidean(x, axes=None if x.ndim == 1 else (axis,))
    if order == 0:
        return np.sum((x != 0).astype(np.finfo(x.dtype).dtype), axis)
    sizes = np.abs(x)
    if order == 1:
        return np.sum(sizes, axis)
    if order == np.inf:
        return _largest(sizes, axis)
    if order == -np.inf:
        return np.min(sizes, axis)
    return _root(np.sum(sizes ** float(order), axis), order=float(order))


def _of_matrices(x: Any, order: Any, axes: tuple[int, ...]) -> Any:
    if order in (None, "fro", "f"):
        return euclidean(x, axes=axes)
    if order not in ("nuc", 1, -1, 2, -2, np.inf, -np.inf):
        raise ValueError("Invalid norm order for matrices.")
    x = x.transpose([*(i for i in range(x.ndim) if i not in axes), *axes])
    if order == "nuc":
        return np.sum(np.linalg.svdvals(x), -1)
    if order in (2, -2):
        candidates = np.linalg.svdvals(x)
    else:
        candidates = np.sum(np.abs(x), -2 if order in (1, -1) else -1)
    return _largest(candidates, -1) if order > 0 else np.min(candidates, -1)


def _inexact(x: Any) -> Any:
    x = as_array(x)
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


@composite(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = _inexact(x)
    if axis is None and ord is None:
        result = euclidean(x, axes=None)
        return result.reshape((1,) * x.ndim) if keepdims else result
    if axis is None:
        axis = tuple(range(x.ndim))
    axes = normalize_axis_tuple(axis if isinstance(axis, tuple) else int(axis), x.ndim)
    if len(axes) not in (1, 2):
        raise ValueError("Improper number of dimensions to norm.")
    result = _of_vectors(x, ord, axes[0]) if len(axes) == 1 else _of_matrices(x, ord, axes)
    return with_axes(result, x.shape, axes) if keepdims else result


@composite(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, _MATRIX, keepdims)


@composite(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = _inexact(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) == 1:
        result = _of_vectors(x, ord, axes[0])
    else:
        rest = [i for i in range(x.ndim) if i not in axes]
        shape = [*(x.shape[i] for i in rest), math.prod(x.shape[i] for i in axes)]
        result = _of_vectors(x.transpose([*rest, *axes]).reshape(shape), ord, len(rest))
    return with_axes(result, x.shape, axes) if keepdims else result


# np.where cannot serve here: it would silently give a singular matrix a gradient of 0.
_infinite_at = Op(
    "infinite_cond",
    lambda x, at: np.where(at, np.inf, x)[()],
    lambda g: g,
    None,
    structure=Elementwise(),
    label="np.linalg.cond",
)


@composite(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    x = _inexact(x)
    if 0 in x.shape[-2:]:
        raise np.linalg.LinAlgError("cond is not defined on empty arrays")
    with np.errstate(all="ignore"):
        if p in (None, 2, -2):
            s = np.linalg.svdvals(x)
            ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
        else:
            ratio = norm(inverse_or_nan(x), p, _MATRIX) * norm(x, p, _MATRIX)
    return _infinite_at(ratio, np.isnan(ratio) & ~np.any(np.isnan(x), axis=_MATRIX))
