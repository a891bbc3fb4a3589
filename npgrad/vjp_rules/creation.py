"""Rules for creating arrays: the ``*_like`` functions, and those that take ``like=``."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np

from npgrad.core.adapters import StandIn
from npgrad.core.operands import as_array, holds_duck
from npgrad.core.registry import handlers, register
from npgrad.core.storage import link_of
from npgrad.core.values import Duck, Value, blank_like, device_name, is_array, raw, wrap
from npgrad.dispatch import move
from npgrad.numpy_api.define import (
    arrays_in,
    call_untracked,
    composite,
    reject_keywords,
    replace_arrays,
)
from npgrad.numpy_api.methods import TAKES_LIKE
from npgrad.vjp_rules.basics import as_shape, assemble


def _placed(host: Any, like: Any, device: Any) -> Any:
    """Wrap new host data as an ``Array`` on the target device, so it can hold tracked values."""
    target = device_name(like) if device is None else device
    return move(wrap(host), target) if host.dtype.kind in "fibcu" else host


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
        data = float(a._raw) if type(raw(a)) is int and isinstance(a, Value) else raw(as_array(a))
        shape = shape if shape is None else as_shape(shape)
        made = blank_like(func, data, dtype, order, shape)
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
    # Call the handler, because np.empty_like gives a plain buffer if only the fill value is
    # tracked.
    result = handlers[np.empty_like](a, dtype, order, shape=shape, device=device)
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


# array-api-compat passes NumPy's own enumeration for copy=.
_COPY_MODES = {"ALWAYS": True, "NEVER": False, "IF_NEEDED": None}


@composite(np.array)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    ndmax: int | None = None,
    like: Any = None,
    device: Any = None,
) -> Any:
    reject_keywords("np.array", ndmax=ndmax)
    if isinstance(copy, Enum):
        copy = _COPY_MODES[copy.name]
    if isinstance(object, StandIn):
        object = as_array(object)
    if holds_duck(object):
        result = assemble(object)
    else:
        host = np.array(object, dtype, copy=copy, order=order, ndmin=ndmin)
        result = _placed(host, like, device)
        if isinstance(result, Value) and (host.base is not None or host is object):
            link_of(result).storage.has_plain_alias = True
        return result
    if dtype is not None:
        result = result.astype(dtype, copy=False)
    misplaced = order in ("C", "F") and not result.flags[f"{order}_CONTIGUOUS"]
    if misplaced or (copy and result is object) or not is_array(raw(result)):
        result = np.copy(result, order or "K")
    if device is not None or like is not None:
        result = move(result, device or device_name(like))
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


_FLAGS = {"C_CONTIGUOUS": "C", "CONTIGUOUS": "C", "F_CONTIGUOUS": "F", "FORTRAN": "F"}


@composite(np.require)
def require(a: Any, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Any:
    np.require(np.empty(0), None, requirements)  # For NumPy's errors.
    wanted = {_FLAGS.get(name, name[0]) for name in map(str.upper, requirements or ())}
    order = "C" if "C" in wanted else "F" if "F" in wanted else "A"
    result = array(a, dtype, copy=None, order=order, like=like)
    met = all(result.flags[flag] for flag in wanted & {"A", "W", "O"})
    return result if met else result.copy(order)


@composite(np.fromfunction)
def fromfunction(
    function: Any, shape: Any, *, dtype: Any = float, like: Any = None, **kwargs: Any
) -> Any:
    return function(*_placed(np.indices(as_shape(shape), dtype), like, None), **kwargs)


@composite(np.fromiter)
def fromiter(iter: Any, dtype: Any, count: int = -1, *, like: Any = None) -> Any:
    items = list(itertools.islice(iter, count if count >= 0 else None))
    host = np.fromiter(replace_arrays(items, _blank), dtype, count)
    if not any(isinstance(x, Duck) for x in arrays_in(items)):
        return _placed(host, like, None)
    return array(items, host.dtype, like=like).reshape(host.shape)


def _blank(x: Any) -> Any:
    return np.zeros(np.shape(raw(x))) if isinstance(x, Duck) else x


def _load(func: Any, /, *args: Any, like: Any = None, **kwargs: Any) -> Any:
    def place(host: Any) -> Any:
        result = _placed(host, like, None) if type(host) is np.ndarray else host
        if isinstance(result, Value) and host.base is not None:
            link_of(result).storage.has_plain_alias = True
        return result

    return replace_arrays(call_untracked(func, "it reads bytes or text", *args, **kwargs), place)


_FROM_BYTES = (np.frombuffer, np.fromfile, np.fromstring, np.loadtxt, np.genfromtxt)
for _loader in _FROM_BYTES:
    register(_loader, "constant", functools.partial(_load, _loader))


def _as_size(x: Any) -> Any:
    return int(x) if type(raw(x)) is int else x


def _create(func: Any, /, *args: Any, like: Any = None, device: Any = None, **kwargs: Any) -> Any:
    reason = (
        "its length depends on its arguments (write start + step * np.arange(n), or use "
        "np.linspace)"
        if func is np.arange
        else "its arguments are sizes, which have no derivative"
    )
    # A tracked Python int works as a size, but the start and the step of a range are values.
    sizes = slice(min(len(args), 2) - 1, 2) if func is np.arange else slice(None)
    given = list(args)
    given[sizes] = replace_arrays(given[sizes], _as_size)
    for name in kwargs.keys() - {"start", "step"}:
        kwargs[name] = replace_arrays(kwargs[name], _as_size)
    return _placed(call_untracked(func, reason, *given, **kwargs), like, device)


_FROM_SIZES = (np.zeros, np.ones, np.empty, np.eye, np.identity, np.tri, np.arange)
for _maker in _FROM_SIZES:
    register(_maker, "constant", functools.partial(_create, _maker))
TAKES_LIKE.update(_FROM_SIZES, _FROM_BYTES, {np.require, np.fromfunction, np.fromiter})
TAKES_LIKE.update({np.full, np.array, np.asarray, np.asanyarray})
TAKES_LIKE.update({np.ascontiguousarray, np.asfortranarray})
