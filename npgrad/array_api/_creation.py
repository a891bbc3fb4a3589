"""The functions that make arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.array_api._results import call, create, fresh, standard
from npgrad.autodiff import backward_style
from npgrad.core.context import context
from npgrad.core.values import Value
from npgrad.numpy_api.protocols import call_function

Shape = int | tuple[int, ...]


def asarray(obj: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Any:
    if context.capture is not None and type(obj) is np.ndarray and device in (None, "cpu"):
        return np.asarray(obj, dtype, copy=copy)  # Capture follows writes to it and its aliases.
    if isinstance(obj, Value):
        return backward_style.as_value(obj, dtype, device=device, copy=copy)
    return create(np.asarray, obj, dtype, device=device, copy=copy)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
    # An Array needs no export, which would drop its gradient.
    shared = x if isinstance(x, Value) else np.from_dlpack(x, copy=False if copy is False else None)
    return asarray(shared, device=device, copy=copy)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Any:
    if stop is None:
        start, stop = 0, start
    return create(np.arange, start, stop, step, dtype=dtype, device=device)


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Any:
    spaced = call(np.linspace, start, stop, num, endpoint=endpoint, dtype=dtype)
    return fresh(backward_style.as_value(spaced, device=device))


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Any:
    return create(np.eye, n_rows, n_cols, k=k, dtype=dtype, device=device)


def empty(shape: Shape, *, dtype: Any = None, device: Any = None) -> Any:
    return create(np.empty, shape, dtype=dtype, device=device)


def zeros(shape: Shape, *, dtype: Any = None, device: Any = None) -> Any:
    return create(np.zeros, shape, dtype=dtype, device=device)


def ones(shape: Shape, *, dtype: Any = None, device: Any = None) -> Any:
    return create(np.ones, shape, dtype=dtype, device=device)


def full(shape: Shape, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return create(np.full, shape, fill_value, dtype=dtype, device=device)


def empty_like(x: Any, /, *, dtype: Any = None, device: Any = None) -> Any:
    return create(np.empty_like, x, dtype=dtype, device=device)


def zeros_like(x: Any, /, *, dtype: Any = None, device: Any = None) -> Any:
    return create(np.zeros_like, x, dtype=dtype, device=device)


def ones_like(x: Any, /, *, dtype: Any = None, device: Any = None) -> Any:
    return create(np.ones_like, x, dtype=dtype, device=device)


def full_like(x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    result = call_function(np.empty_like, (x, dtype), {"device": device})
    result[...] = fill_value
    return fresh(result)


@standard
def meshgrid(*arrays: Any, indexing: Any = "xy") -> Any:
    return np.meshgrid(*arrays, indexing=indexing)


@standard
def tril(x: Any, /, *, k: int = 0) -> Any:
    return np.tril(x, k)


@standard
def triu(x: Any, /, *, k: int = 0) -> Any:
    return np.triu(x, k)
