"""The functions that search, sort and find sets."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.array_api._results import standard


@standard
def argmax(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    return np.argmax(x, axis, keepdims=keepdims)


@standard
def argmin(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    return np.argmin(x, axis, keepdims=keepdims)


@standard
def count_nonzero(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    return np.sum(x != 0, axis, keepdims=keepdims)


@standard
def nonzero(x: Any, /) -> Any:
    return np.nonzero(x)


@standard
def searchsorted(x1: Any, x2: Any, /, *, side: Any = "left", sorter: Any = None) -> Any:
    return np.searchsorted(x1, x2, side, sorter)


@standard
def where(condition: Any, x1: Any, x2: Any, /) -> Any:
    return np.where(condition, x1, x2)


@standard
def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    if not descending:
        return np.argsort(x, axis, stable=stable)
    # Reversed before and after, so that equal elements keep their order.
    order = np.argsort(np.flip(x, axis), axis, stable=stable)
    return x.shape[axis] - 1 - np.flip(order, axis)


@standard
def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    if not descending:
        return np.sort(x, axis, stable=stable)
    return np.flip(np.sort(np.flip(x, axis), axis, stable=stable), axis)


@standard
def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Any:
    return np.isin(x1, x2, invert=invert)


@standard
def unique_all(x: Any, /) -> Any:
    return np.unique_all(x)


@standard
def unique_counts(x: Any, /) -> Any:
    return np.unique_counts(x)


@standard
def unique_inverse(x: Any, /) -> Any:
    return np.unique_inverse(x)


@standard
def unique_values(x: Any, /) -> Any:
    return np.unique_values(x)
