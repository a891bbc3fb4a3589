"""Rules for cumulative sums, products and extrema, and for ``np.prod``, which uses them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from npgrad.autodiff.masked_pass import share
from npgrad.core.operands import as_array
from npgrad.core.structures import ALONG_AXIS, Reduction
from npgrad.core.summation import for_sum
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.basics import NO_VALUE, as_axes, with_axes
from npgrad.vjp_rules.reductions import (
    Axes,
    as_mask,
    evenly,
    is_given,
    keeps,
    merge_axes,
    split_axes,
)

Binary = Callable[[Any, Any], Any]


def scan(combine: Binary, x: Any) -> Any:
    """Accumulate an associative operation along the last axis, in log2(n) steps."""
    step = 1
    while step < x.shape[-1]:
        x = np.concatenate([x[..., :step], combine(x[..., :-step], x[..., step:])], -1)
        step *= 2
    return x


def _carry_back(g: Any, links: Any, times: Binary = operator.mul) -> Any:
    """Solve ``s[i] = g[i] + links[i] * s[i + 1]`` along the last axis, without dividing."""
    step = 1
    while step < g.shape[-1]:
        head = g[..., :-step] + times(g[..., step:], links)
        g = np.concatenate([head, g[..., -step:]], -1)
        links = links[..., :-step] * links[..., step:]
        step *= 2
    return g


def _shifted(x: Any) -> Any:
    """Shift a cumulative product by one, so that it leaves out each element's own factor."""
    return np.concatenate([np.ones_like(x[..., :1]), x[..., :-1]], -1)


def _cumsum_vjp(g: Any, axis: int) -> Any:
    backwards = (slice(None),) * axis + (slice(None, None, -1),)
    return running_sum(for_sum(g, g.shape[axis])[backwards], axis=axis)[backwards]


def _cumprod_vjp(g: Any, x: Any, out: Any, axis: int) -> Any:
    """Avoid the quotient ``out / x``, so that derivatives of every order are right at zeros."""
    g, x, out = (part.swapaxes(axis, -1) for part in (g, x, out))
    return (_carry_back(g, x[..., 1:]) * _shifted(out)).swapaxes(axis, -1)


def _prod_vjp(g: Any, x: Any, axis: Axes) -> Any:
    """Multiply ``g`` by the product of the factors before each element and of those after it."""
    rows = merge_axes(x, axis)
    last = rows.ndim - 1
    before = _shifted(running_product(rows, axis=last))
    after = _shifted(running_product(rows[..., ::-1], axis=last))[..., ::-1]
    return with_axes(g, x.shape, axis) * split_axes(before * after, x.shape, axis)


def _running_extremum(x: Any, *, ufunc: np.ufunc) -> Any:
    return ufunc.accumulate(x, -1) if isinstance(x, np.ndarray) else scan(ufunc, x)


def _running_extremum_vjp(g: Any, x: Any, out: Any, ufunc: np.ufunc) -> Any:
    """Share the cotangent of each running extremum among the elements so far that equal it."""
    wins, stands = x == out, out[..., 1:] == out[..., :-1]
    if ufunc in (np.maximum, np.minimum):
        wins, stands = wins | np.isnan(x), stands | np.isnan(out[..., :-1])
    seen = np.cumsum(wins, -1)
    is_new = np.concatenate([np.ones_like(wins[..., :1]), ~stands], -1)
    earlier = running_extremum(np.where(is_new, seen - wins, 0), ufunc=np.maximum)
    return share(_carry_back(evenly(g, np.maximum(seen - earlier, 1), x), stands, share), wins)


running_sum = Op(
    "np.cumsum", lambda x, *, axis: x.cumsum(axis), _cumsum_vjp, linear=True, structure=ALONG_AXIS
)
running_product = Op(
    "np.cumprod",
    lambda x, *, axis: x.cumprod(axis),
    _cumprod_vjp,
    never_raises=True,
    structure=ALONG_AXIS,
)
running_extremum = Op(
    "running_extremum",
    _running_extremum,
    _running_extremum_vjp,
    label="np.maximum.accumulate",
)
product = Op(
    "np.prod",
    lambda x, *, axis, keepdims: x.prod(axis=axis, keepdims=keepdims),
    _prod_vjp,
    structure=Reduction("np.multiply"),
    never_raises=True,
)


@composite(np.prod)
def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = NO_VALUE,
    where: Any = True,
) -> Any:
    a = as_array(a)
    if dtype is not None:
        a = a.astype(dtype, copy=False)
    if (mask := as_mask(where, a.shape)) is not None:
        a = np.where(mask, a, True)
    result = product(a, axis=as_axes(axis, a.ndim), keepdims=keeps(keepdims))
    if is_given(initial):
        result = result * as_array(initial).astype(result.dtype)
    return result if dtype is None else result.astype(dtype, copy=False)


def _run(op: Op, a: Any, axis: Any, dtype: Any) -> Any:
    a = as_array(a)
    if a.ndim != 1 and (axis is None or not a.ndim):
        a = a.reshape(-1)
    axis = 0 if axis is None else normalize_axis_index(axis, a.ndim)
    if dtype is None:
        return op(a, axis=axis)
    return op(a.astype(dtype, copy=False), axis=axis).astype(dtype, copy=False)


@composite(np.cumsum)
def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return _run(running_sum, a, axis, dtype)


@composite(np.cumprod)
def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return _run(running_product, a, axis, dtype)


def _define_cumulative(func: Callable[..., Any], op: Op, identity: int) -> None:
    @composite(func)
    def cumulative(
        x: Any,
        /,
        *,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        include_initial: bool = False,
    ) -> Any:
        if axis is None and as_array(x).ndim > 1:
            raise ValueError(
                "For arrays which have more than one dimension ``axis`` argument is required."
            )
        result = _run(op, x, axis, dtype)
        if not include_initial:
            return result
        shape = list(result.shape)
        shape[axis or 0] = 1
        return np.concatenate([np.full(shape, identity, result.dtype), result], axis or 0)


_define_cumulative(np.cumulative_sum, running_sum, 0)
_define_cumulative(np.cumulative_prod, running_product, 1)
