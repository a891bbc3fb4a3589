"""Making arrays: the ``*_like`` functions, and those that take ``like=``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.define import arrays_in, call_untracked, composite
from npgrad.device import device_of, named
from npgrad.dispatch import as_array
from npgrad.placement import move
from npgrad.registry import register
from npgrad.surface import TAKES_LIKE
from npgrad.values import Duck, Value, is_array, link_of, raw, wrap
from npgrad.vjp_rules.basics import as_shape, assemble


def _placed(host: Any, like: Any, device: Any) -> Any:
    """New host data as an ``Array``, so that tracked values can be written into it."""
    target = device_of(raw(like)) if device is None else named(device)
    return wrap(target.upload(host)) if host.dtype.kind in "fibcu" else host


def _define_like(func: Callable[..., Any]) -> None:
    def handler(
        a: Any,
        dtype: Any = None,
        order: Any = "K",
        subok: bool = True,
        shape: Any = None,
        *,
        device: Any = None,
    ) -> Any:
        # A tracked Python int counts as a float.
        data = float(a._data) if type(raw(a)) is int and isinstance(a, Value) else raw(as_array(a))
        shape = shape if shape is None else as_shape(shape)
        made = func(data, dtype=dtype, order=order, shape=shape)
        if made.dtype.kind not in "fibcu":
            return made
        return wrap(made) if device is None else move(wrap(made), device)

    register(func, "constant", handler)


for _func in (np.zeros_like, np.ones_like, np.empty_like):
    _define_like(_func)


@composite(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    result = np.empty_like(a, dtype, order, shape=shape, device=device)
    result[...] = fill_value
    return result


@composite(np.full)
def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Any:
    dtype = as_array(fill_value).dtype if dtype is None else dtype
    result = _placed(np.empty(as_shape(shape), dtype, order), like, device)
    result[...] = fill_value
    return result


@composite(np.array)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
    device: Any = None,
) -> Any:
    if any(isinstance(x, Duck) for x in arrays_in(object)):
        result = assemble(object)
    else:
        host = np.array(object, dtype, copy=copy, order=order, ndmin=ndmin)
        result = _placed(host, like, device)
        if isinstance(result, Value) and (host.base is not None or host is object):
            link_of(result).storage.exposed = True
        return result
    if dtype is not None:
        result = result.astype(dtype, copy=False)
    misplaced = order in ("C", "F") and not result.flags[f"{order}_CONTIGUOUS"]
    if misplaced or (copy and result is object) or not is_array(raw(result)):
        result = np.copy(result, order or "K")
    if device is not None or like is not None:
        result = move(result, device or like.device)
    if copy is False and result is not object:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


@composite(np.asarray, np.asanyarray)
def asarray(
    a: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
) -> Any:
    return array(a, dtype, copy=copy, order=order, like=like, device=device)


@composite(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1, like=like)


@composite(np.asfortranarray)
def asfortranarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    return array(a, dtype, copy=None, order="F", ndmin=1, like=like)


def _create(func: Any, /, *args: Any, like: Any = None, device: Any = None, **kwargs: Any) -> Any:
    reason = "its arguments are sizes, which have no derivative"
    return _placed(call_untracked(func, reason, *args, **kwargs), like, device)


_FROM_SIZES = (np.zeros, np.ones, np.empty, np.eye, np.identity, np.tri, np.arange)
for _func in _FROM_SIZES:
    register(_func, "constant", functools.partial(_create, _func))
TAKES_LIKE.update(_FROM_SIZES)
TAKES_LIKE.update({np.full, np.array, np.asarray, np.asanyarray})
TAKES_LIKE.update({np.ascontiguousarray, np.asfortranarray})
