"""Rules for maxima and minima, their positions, ``all`` and ``any``."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from npgrad.autodiff.masked_pass import kink, share
from npgrad.core.operands import as_array
from npgrad.core.structures import Elementwise, Reduction
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.basics import NO_VALUE, as_axes, with_axes

Axes = tuple[int, ...]


def keeps(keepdims: Any) -> bool:
    """Convert the ``keepdims`` argument to a bool."""
    return keepdims is not NO_VALUE and bool(keepdims)


def is_given(initial: Any) -> bool:
    """Return whether a keyword such as ``initial`` was given a value."""
    return initial is not NO_VALUE and initial is not None


def as_mask(where: Any, shape: tuple[int, ...]) -> Any:
    """Convert the ``where`` argument to a mask of this shape, or to ``None`` if it is absent."""
    if where is True or where is NO_VALUE:
        return None
    mask = as_array(where)
    if mask.dtype != bool and hasattr(where, "dtype"):
        raise TypeError(f"where= has to be a boolean mask, not {mask.dtype}")
    return np.broadcast_to(mask.astype(bool, copy=False), shape)


def merge_axes(x: Any, axes: Axes) -> Any:
    """Return ``x`` with ``axes`` merged into one last axis."""
    kept = [i for i in range(x.ndim) if i not in axes]
    shape = (*[x.shape[i] for i in kept], math.prod(x.shape[i] for i in axes))
    return x.transpose((*kept, *axes)).reshape(shape)


def split_axes(x: Any, shape: tuple[int, ...], axes: Axes) -> Any:
    """Undo ``merge_axes``, for an array that had this shape."""
    order = [*(i for i in range(len(shape)) if i not in axes), *axes]
    return x.reshape([shape[i] for i in order]).transpose(np.argsort(order).tolist())


def as_reduced(result: Any, shape: tuple[int, ...], axes: Axes, keepdims: Any) -> Any:
    """Reshape one value for each slice to what a reduction of ``shape`` over ``axes`` returns."""
    if keeps(keepdims) and shape:
        return with_axes(result, shape, axes)
    result = result.reshape([n for i, n in enumerate(shape) if i not in axes])
    return result if result.ndim else result[()]


def evenly(g: Any, count: Any, x: Any) -> Any:
    """Return the share of ``g`` for each of ``count`` equal elements of ``x``."""
    return g / kink(count.astype(g.dtype), lambda: count > 1, x)


def _extremum_vjp(g: Any, x: Any, out: Any, axis: Axes) -> Any:
    if out.ndim:
        g, out = with_axes(g, x.shape, axis), with_axes(out, x.shape, axis)
    wins = (x == out) | np.isnan(x)
    return share(evenly(g, wins.sum(axis=axis, keepdims=bool(out.ndim)), x), wins)


def _largest_vjp(g: Any, arrays: Any, out: Any) -> list[Any]:
    wins = [(x == out) | np.isnan(x) for x in arrays]
    count = functools.reduce(np.add, [won.astype(g.dtype) for won in wins])
    each = evenly(g, count, arrays[0])
    return [share(each, won) for won in wins]


def _largest(*arrays: Any) -> Any:
    result = arrays[0].copy()
    for x in arrays[1:]:
        np.maximum(result, x, out=result)
    return result


# The elementwise maximum of several arrays of one shape and dtype, for max pooling. Nested calls of
# np.maximum would share the gradient unevenly among equal values.
largest_of = Op(
    "largest_of",
    _largest,
    structure=Elementwise(),
    label="max_pool2d",
    joint=_largest_vjp,
)


def _masked_extremum(x: Any, mask: Any, *, largest: bool) -> Any:
    if x.dtype.kind in "iu":
        worst: Any = np.iinfo(x.dtype).min if largest else np.iinfo(x.dtype).max
    elif x.dtype.kind == "b":
        worst = not largest
    else:
        worst = -math.inf if largest else math.inf
        worst = complex(worst, worst) if x.dtype.kind == "c" else worst
    x = np.where(mask, x, worst)
    return x.max(axis=-1) if largest else x.min(axis=-1)


def _masked_extremum_vjp(g: Any, x: Any, mask: Any, out: Any) -> Any:
    wins = ((x == out[..., None]) | np.isnan(x)) & mask
    return share(evenly(g, np.maximum(wins.sum(axis=-1), 1), x)[..., None], wins)


highest = Op(
    "np.max",
    lambda x, *, axis, keepdims: x.max(axis=axis, keepdims=keepdims),
    _extremum_vjp,
    structure=Reduction("np.maximum"),
    never_raises=True,
)
lowest = Op(
    "np.min",
    lambda x, *, axis, keepdims: x.min(axis=axis, keepdims=keepdims),
    _extremum_vjp,
    structure=Reduction("np.minimum"),
    never_raises=True,
)
_masked = Op("masked_extremum", _masked_extremum, _masked_extremum_vjp, None)
_MASKED: dict[np.ufunc, Op] = {
    np.maximum: _masked.labelled("np.max with initial="),
    np.minimum: _masked.labelled("np.min with initial="),
    np.fmax: _masked.labelled("np.nanmax"),
    np.fmin: _masked.labelled("np.nanmin"),
}


def extremum(
    ufunc: np.ufunc,
    a: Any,
    axis: Any,
    keepdims: Any,
    initial: Any = NO_VALUE,
    where: Any = True,
) -> Any:
    """Compute ``ufunc.reduce`` for ``maximum``, ``minimum``, ``fmax`` or ``fmin``."""
    a = as_array(a)
    shape, axes, mask = a.shape, as_axes(axis, a.ndim), as_mask(where, a.shape)
    largest = ufunc is np.maximum or ufunc is np.fmax
    skips_nan = (ufunc is np.fmax or ufunc is np.fmin) and a.dtype.kind in "fc"
    if not is_given(initial):
        if mask is not None:
            raise ValueError(
                f"reduction operation '{ufunc.__name__}' does not have an identity, so to use a "
                "where mask one has to specify 'initial'"
            )
        if not skips_nan:
            return (highest if largest else lowest)(a, axis=axes, keepdims=keeps(keepdims))
    a = merge_axes(a, axes)
    mask = np.ones(a.shape, bool) if mask is None else merge_axes(mask, axes)
    if is_given(initial):  # It is one more candidate, and shares the gradient if equal.
        column = (*a.shape[:-1], 1)
        a = np.concatenate([np.broadcast_to(as_array(initial).astype(a.dtype), column), a], -1)
        mask = np.concatenate([np.ones(column, bool), mask], -1)
    if skips_nan:
        mask = mask & ~np.isnan(a)
    result = _MASKED[ufunc](a, mask, largest=largest)
    if skips_nan:
        result = np.where(np.any(mask, axis=-1), result, np.nan)
    return as_reduced(result, shape, axes, keepdims)


@composite(np.max, np.amax)
def max_(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = NO_VALUE,
    where: Any = True,
) -> Any:
    return extremum(np.maximum, a, axis, keepdims, initial, where)


@composite(np.min, np.amin)
def min_(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = NO_VALUE,
    where: Any = True,
) -> Any:
    return extremum(np.minimum, a, axis, keepdims, initial, where)


@composite(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return np.subtract(max_(a, axis, None, keepdims), min_(a, axis, None, keepdims))


every = Op(
    "np.all",
    lambda x, *, axis, keepdims: x.all(axis=axis, keepdims=keepdims),
    structure=Reduction("np.logical_and"),
    never_raises=True,
)
some = Op(
    "np.any",
    lambda x, *, axis, keepdims: x.any(axis=axis, keepdims=keepdims),
    structure=Reduction("np.logical_or"),
    never_raises=True,
)
where_highest = Op(
    "np.argmax",
    lambda x, *, axis, keepdims: x.argmax(axis, keepdims=keepdims),
    structure=Reduction(),
    never_raises=True,
)
where_lowest = Op(
    "np.argmin",
    lambda x, *, axis, keepdims: x.argmin(axis, keepdims=keepdims),
    structure=Reduction(),
    never_raises=True,
)


@composite(np.all)
def all_(
    a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Any:
    a = as_array(a)
    if (mask := as_mask(where, a.shape)) is not None:
        a = np.logical_or(a, ~mask)
    return every(a, axis=as_axes(axis, a.ndim), keepdims=keeps(keepdims))


@composite(np.any)
def any_(
    a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Any:
    a = as_array(a)
    if (mask := as_mask(where, a.shape)) is not None:
        a = np.logical_and(a, mask)
    return some(a, axis=as_axes(axis, a.ndim), keepdims=keeps(keepdims))


def _position(op: Op, a: Any, axis: Any, keepdims: Any) -> Any:
    a = as_array(a)
    axis = None if axis is None else normalize_axis_index(axis, max(a.ndim, 1))
    return op(a, axis=axis, keepdims=keeps(keepdims))


@composite(np.argmax)
def argmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    return _position(where_highest, a, axis, keepdims)


@composite(np.argmin)
def argmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    return _position(where_lowest, a, axis, keepdims)


@composite(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(as_array(a) != 0, axis, keepdims=keepdims)
