"""Rules for joining and splitting arrays, and for inserting and deleting elements."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from npgrad.core.operands import as_array
from npgrad.memory.elements import with_rows_joined
from npgrad.numpy_api.define import composite, constant_call
from npgrad.vjp_rules.shapes import along, known, laid_out, resized
from npgrad.vjp_rules.trimmed_polynomials import keeps_zeros, shortened


@composite(np.hstack)
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [np.atleast_1d(as_array(part)) for part in with_rows_joined(tup, 1)]
    return np.concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype, casting=casting)


@composite(np.vstack)
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [np.atleast_2d(as_array(part)) for part in tup]
    return np.concatenate(parts, 0, dtype=dtype, casting=casting)


@composite(np.dstack)
def dstack(tup: Any) -> Any:
    return np.concatenate([np.atleast_3d(as_array(part)) for part in tup], 2)


@composite(np.column_stack)
def column_stack(tup: Any) -> Any:
    parts = [part if part.ndim > 1 else part.reshape(-1, 1) for part in map(as_array, tup)]
    return np.concatenate(parts, 1)


def _with_ndim(a: Any, ndim: int) -> Any:
    return a if a.ndim >= ndim else a.reshape((1,) * (ndim - a.ndim) + a.shape)


@composite(np.block)
def block(arrays: Any) -> Any:
    ranks = []

    def skeleton(item: Any, depth: int) -> Any:
        if type(item) is list:
            return [skeleton(part, depth + 1) for part in item]
        ranks.append(0 if type(item) is tuple else np.ndim(item))
        # Empty blocks fit together, whatever the number of blocks in each row.
        return item[:0] if type(item) is tuple else np.empty((0,) * depth)

    depth = np.block(skeleton(arrays, 0)).ndim  # NumPy checks the nesting.
    ndim = max(depth, *ranks)

    def join(item: Any, levels: int) -> Any:
        if not levels:
            return _with_ndim(as_array(item), ndim)
        return np.concatenate([join(part, levels - 1) for part in item], -levels)

    return join(arrays, depth) if depth else np.copy(arrays, "C")


@composite(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate((as_array(arr), as_array(values)), axis)


def _flat_or_axis(arr: Any, axis: Any) -> tuple[Any, int]:
    arr = as_array(arr)
    return (arr.reshape(-1), 0) if axis is None else (arr, normalize_axis_index(axis, arr.ndim))


def as_assigned(values: Any, shape: tuple[int, ...]) -> Any:
    """Broadcast ``values`` as an assignment does, which also drops leading axes of length 1."""
    extra = values.ndim - len(shape)
    if extra > 0 and values.shape[:extra] == (1,) * extra:
        values = values.reshape(values.shape[extra:])
    return np.broadcast_to(values, shape)


@composite(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    (arr, axis), obj = _flat_or_axis(arr, axis), known(obj)
    n, values = arr.shape[axis], as_array(values).astype(arr.dtype, copy=False)
    count = np.insert(np.empty(n, bool), obj, False).size - n
    if count == 1:  # One position takes any number of new elements.
        values = _with_ndim(values, arr.ndim)
        if not isinstance(obj, slice) and not np.ndim(obj):
            values = np.moveaxis(values, 0, axis)
        count = values.shape[axis]
    order = np.insert(np.arange(n), obj, np.arange(n, n + count))
    joined = np.concatenate((arr, as_assigned(values, resized(arr.shape, axis, count))), axis)
    return laid_out(along(joined, axis, order), arr)


_remaining = constant_call(np.delete)


@composite(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr, axis = _flat_or_axis(arr, axis)
    result = along(arr, axis, _remaining(np.arange(arr.shape[axis]), obj))
    return laid_out(result, arr) if isinstance(obj, slice) or np.size(obj) == 1 else result


@composite(np.trim_zeros)
def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Any:
    a, trim = as_array(filt), trim.lower()
    if trim not in ("fb", "bf", "f", "b"):
        raise ValueError(f"unexpected character(s) in `trim`: {trim!r}")
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim, "axis")
    if not axes or keeps_zeros():
        return filt
    positions = np.nonzero(known(a != 0))
    for i in axes:
        used = positions[i]
        start = used.min() if used.size and "f" in trim else 0
        stop = 0 if not used.size else used.max() + 1 if "b" in trim else None
        if a.ndim == 1 and used.size:
            a = shortened(a, stop or len(a), "back", view=True)
            return shortened(a, len(a) - start, "front", view=True)
        a = along(a, i, slice(start, stop))
    return a


@composite(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    a, cuts = as_array(ary), known(indices_or_sections)
    length = a.shape[axis]
    if not np.iterable(cuts):
        if (sections := int(cuts)) <= 0:
            raise ValueError("number sections must be larger than 0.")
        size, longer = divmod(length, sections)
        cuts = [i * size + min(i, longer) for i in range(1, sections)]
    return [along(a, axis % a.ndim, slice(*ends)) for ends in pairwise([0, *cuts, length])]


@composite(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    cuts = known(indices_or_sections)
    if not np.iterable(cuts) and np.shape(ary)[axis] % cuts:
        raise ValueError("array split does not result in an equal division")
    return array_split(ary, cuts, axis)


def _define_split(func: Any, axis: int, least: int) -> None:
    @composite(func)
    def split_axis(ary: Any, indices_or_sections: Any) -> list[Any]:
        ndim = np.ndim(ary)
        if ndim < least:
            raise ValueError(f"{func.__name__} only works on arrays of {least} or more dimensions")
        return split(ary, indices_or_sections, min(axis, ndim - 1))


_define_split(np.hsplit, axis=1, least=1)
_define_split(np.vsplit, axis=0, least=2)
_define_split(np.dsplit, axis=2, least=3)


@composite(np.unstack)
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    if not x.ndim:
        raise ValueError("Input array must be at least 1-d.")
    axis = normalize_axis_index(axis, x.ndim)
    return tuple(along(x, axis, i) for i in range(x.shape[axis]))
