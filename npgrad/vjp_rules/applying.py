"""Rules for the functions that call a user's function on parts of an array."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from npgrad.core.operands import as_array
from npgrad.core.registry import lookup
from npgrad.memory.indexing import read, write
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.joining import as_assigned


@composite(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    arr = as_array(arr)
    axis = normalize_axis_index(axis, arr.ndim)
    lines = np.moveaxis(arr, axis, -1)
    batch = lines.shape[:-1]
    if 0 in batch:
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    results: list[Any] = []
    for index in np.ndindex(batch):
        result = as_array(func1d(lines[index], *args, **kwargs))
        first = results[0] if results else result  # The first result sets shape and dtype.
        if result.shape != first.shape:
            result = as_assigned(result, first.shape)
        results.append(result.astype(first.dtype))  # A copy: the function may reuse its buffer.
    stacked = np.stack(results).reshape(batch + first.shape)
    return np.moveaxis(stacked, range(len(batch), stacked.ndim), range(axis, axis + first.ndim))


@composite(np.apply_over_axes)
def apply_over_axes(func: Any, a: Any, axes: Any) -> Any:
    ndim = a.ndim
    for axis in axes if np.ndim(axes) else (axes,):
        axis = axis + ndim if axis < 0 else axis
        a = func(a, axis)
        if a.ndim != ndim:
            a = np.expand_dims(a, axis)
        if a.ndim != ndim:
            raise ValueError("function is not returning an array of the correct shape")
    return a


@composite(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    x, conditions = as_array(x)[...], as_array(condlist).astype(bool, copy=False)
    if conditions.ndim < (2 if x.ndim else 1):
        conditions = conditions[None]
    masks, n = list(conditions), len(conditions)
    if len(funclist) == n + 1:
        masks.append(~np.any(conditions, axis=0))
    elif len(funclist) != n:
        raise ValueError(f"with {n} condition(s), either {n} or {n + 1} functions are expected")
    # Unlike np.zeros_like, the handler gives an Array even if only the pieces are tracked.
    result = lookup(np.zeros_like)(x)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            write(result, mask, piece)
        elif (selected := read(x, mask)).size:
            write(result, mask, piece(selected, *args, **kw))
    return result
