"""Rules for ``unique`` and the set operations. Merged elements share the gradient evenly."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from npgrad.core.operands import as_array
from npgrad.dispatch import Op
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import composite, constant, constant_call
from npgrad.vjp_rules.reductions import evenly

constant(np.isin, *filter(None, [getattr(np, "in1d", None)]))  # NumPy 2.4 removed np.in1d.


def _merge_vjp(g: Any, x: Any, inverse: Any, counts: Any, axis: int) -> Any:
    g = evenly(g.swapaxes(axis, -1), counts, x)
    return read(g, (..., inverse.reshape(-1))).swapaxes(axis, -1)


_merge = Op(
    "np.unique",
    lambda x, first, inverse, counts, *, axis: x.take(first, axis),
    _merge_vjp,
    None,
    None,
    None,
)
_unique_parts = constant_call(np.unique, multiple=True)
_unique_alone = constant_call(np.unique)


@composite(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    **options: Any,
) -> Any:
    ar, asked = as_array(ar), (return_index, return_inverse, return_counts)
    if ar.dtype.kind not in "fc":
        return (_unique_parts if any(asked) else _unique_alone)(ar, *asked, axis, **options)
    _, *parts = _unique_parts(ar, True, True, True, axis, **options)
    if axis is None:
        ar, axis = ar.reshape(-1), 0
    values = _merge(ar, *parts, axis=normalize_axis_index(axis, ar.ndim))
    extras = [part for part, wanted in zip(parts, asked, strict=True) if wanted]
    return (values, *extras) if extras else values


def _define_named(func: Any, *asked: bool) -> None:
    @composite(func)
    def named(x: Any) -> Any:
        return func(np.zeros(0))._make(unique(x, *asked, equal_nan=False))


_define_named(np.unique_all, True, True, True)
_define_named(np.unique_inverse, False, True, False)
_define_named(np.unique_counts, False, False, True)
_unique_values = constant_call(np.unique_values)


@composite(np.unique_values)
def unique_values(x: Any) -> Any:
    x = as_array(x)
    return unique(x, equal_nan=False) if x.dtype.kind in "fc" else _unique_values(x)


@composite(np.union1d)
def union1d(ar1: Any, ar2: Any) -> Any:
    return unique(np.concatenate([as_array(ar1), as_array(ar2)], None))


def _drawn_from(values: Any, ar1: Any, ar2: Any) -> Any:
    """Return constant ``values`` as functions of the equal elements of ``ar1`` and ``ar2``."""
    if values.dtype.kind not in "fc":
        return values
    pool = union1d(ar1, ar2)
    return read(pool, np.searchsorted(pool, values))


_intersection = constant_call(np.intersect1d, multiple=True)
_symmetric_difference = constant_call(np.setxor1d)


@composite(np.intersect1d)
def intersect1d(
    ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    values, *indices = _intersection(as_array(ar1), as_array(ar2), assume_unique, True)
    values = _drawn_from(values, ar1, ar2)
    return (values, *indices) if return_indices else values


@composite(np.setxor1d)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    return _drawn_from(_symmetric_difference(as_array(ar1), as_array(ar2), assume_unique), ar1, ar2)


@composite(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    ar1 = as_array(ar1).reshape(-1) if assume_unique else unique(ar1)
    return read(ar1, np.isin(ar1, as_array(ar2), invert=True))
