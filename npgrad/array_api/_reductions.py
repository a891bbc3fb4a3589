"""The statistical and utility functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.array_api._results import standard


@standard
def all(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    return np.all(x, axis, keepdims=keepdims)


@standard
def any(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    return np.any(x, axis, keepdims=keepdims)


@standard
def max(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    return np.max(x, axis, keepdims=keepdims)


@standard
def mean(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    return np.mean(x, axis, keepdims=keepdims)


@standard
def min(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    return np.min(x, axis, keepdims=keepdims)


@standard
def prod(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    return np.prod(x, axis, dtype, keepdims=keepdims)


@standard
def sum(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    return np.sum(x, axis, dtype, keepdims=keepdims)


@standard
def std(x: Any, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False) -> Any:
    return np.std(x, axis, ddof=correction, keepdims=keepdims)


@standard
def var(x: Any, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False) -> Any:
    return np.var(x, axis, ddof=correction, keepdims=keepdims)


@standard
def cumulative_prod(
    x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    return np.cumulative_prod(x, axis=axis, dtype=dtype, include_initial=include_initial)


@standard
def cumulative_sum(
    x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    return np.cumulative_sum(x, axis=axis, dtype=dtype, include_initial=include_initial)


@standard
def diff(x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Any:
    ends = {"prepend": prepend, "append": append}
    return np.diff(x, n, axis, **{name: end for name, end in ends.items() if end is not None})
