"""Rules for the reductions that skip NaN. A skipped element has a gradient of exactly 0."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.core.operands import as_array
from npgrad.errors import warn
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules import cumulative, moments, reductions
from npgrad.vjp_rules.basics import NO_VALUE, as_axes, sum_
from npgrad.vjp_rules.reductions import as_mask, keeps

ALL_NAN = "All-NaN slice encountered"


def _replace_nan(a: Any, value: float) -> Any:
    a = as_array(a)
    return np.where(np.isnan(a), value, a) if a.dtype.kind in "fc" else a


def _define_with_identity(func: Any, plain: Callable[..., Any], identity: int) -> None:
    @composite(func)
    def skipping(
        a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return plain(_replace_nan(a, identity), axis, dtype, None, *args, **kwargs)


_define_with_identity(np.nansum, sum_, 0)
_define_with_identity(np.nanprod, cumulative.prod, 1)
_define_with_identity(np.nancumsum, cumulative.cumsum, 0)
_define_with_identity(np.nancumprod, cumulative.cumprod, 1)


def _define_extremum(func: Any, ufunc: np.ufunc) -> None:
    @composite(func)
    def skipping(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = NO_VALUE,
        where: Any = True,
    ) -> Any:
        result = reductions.extremum(ufunc, a, axis, keepdims, initial, where)
        if np.any(np.isnan(result)):
            warn(ALL_NAN, RuntimeWarning)
        return result


_define_extremum(np.nanmax, np.fmax)
_define_extremum(np.nanmin, np.fmin)


def _define_position(func: Any, plain: Callable[..., Any], worst: float) -> None:
    @composite(func)
    def skipping(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
        a = as_array(a)
        if a.size and np.any(np.all(np.isnan(a), axis)):
            raise ValueError(ALL_NAN)
        return plain(_replace_nan(a, worst), axis, keepdims=keepdims)


_define_position(np.nanargmax, reductions.argmax, -np.inf)
_define_position(np.nanargmin, reductions.argmin, np.inf)


def _present(a: Any, dtype: Any, where: Any) -> Any:
    """Return a mask of the elements that are not NaN and that ``where`` selects."""
    if dtype is not None and np.dtype(dtype).kind not in "fc":
        raise TypeError("If a is inexact, then dtype must be inexact")
    mask = as_mask(where, a.shape)
    return ~np.isnan(a) if mask is None else ~np.isnan(a) & mask


@composite(np.nanmean)
def nanmean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    a, keepdims = as_array(a), keeps(keepdims)
    if a.dtype.kind not in "fc":
        return moments.mean(a, axis, dtype, None, keepdims, where=where)
    axes, mask = as_axes(axis, a.ndim), _present(a, dtype, where)
    count = moments.count_terms(a, axes, keepdims, mask)
    if np.any(count == 0):
        warn("Mean of empty slice", RuntimeWarning)
    with np.errstate(invalid="ignore"):
        return moments.sum_over(a, count, axes, dtype, keepdims, mask)


@composite(np.nanvar)
def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = NO_VALUE,
    correction: Any = NO_VALUE,
) -> Any:
    a, keepdims, ddof = as_array(a), keeps(keepdims), moments.choose_ddof(ddof, correction)
    if a.dtype.kind not in "fc":
        return moments.var(a, axis, dtype, None, ddof, keepdims, where=where, mean=mean)
    axes, mask = as_axes(axis, a.ndim), _present(a, dtype, where)
    freedom = moments.count_terms(a, axes, keepdims, mask) - ddof
    if np.any(freedom <= 0):
        warn(f"{moments.NO_FREEDOM}.", RuntimeWarning)
        freedom = np.where(freedom <= 0, np.nan, freedom)
    with np.errstate(invalid="ignore"):
        squares = moments.squared_deviations(a, mean, axes, dtype, mask)
        dtype = np.finfo(a.dtype).dtype if dtype is None else dtype
        return moments.sum_over(squares, freedom, axes, dtype, keepdims, None)


@composite(np.nanstd)
def nanstd(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **kwargs: Any
) -> Any:
    return moments.root_of_variance(nanvar(a, axis, dtype, None, *args, **kwargs))
