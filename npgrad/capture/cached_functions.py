"""Runs the functions that ``functools.cache`` or ``lru_cache`` wraps under capture."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

from npgrad.capture.call_hooks import BY_TYPE, call
from npgrad.capture.context import context, running_session
from npgrad.capture.dict_keys import as_key
from npgrad.capture.entered_functions import has_hooks, owner, with_hooks
from npgrad.capture.object_contents import CACHE
from npgrad.capture.shadow_buffers import is_tracked
from npgrad.core.values import Value, is_scalar, nodes_of


def _choose(f: Any, args: tuple[Any, ...]) -> Any:
    if context.capture is None:
        return f
    if is_tracked(args):
        return functools.partial(_call_on_tracked, f)
    inner = f.__wrapped__
    is_users = type(inner) is FunctionType and owner(inner) == "entered"
    return functools.partial(_call_on_plain, f) if is_users else f


def _key(arg: Any) -> Any:
    """Return a key that identifies tracked numbers by their nodes, as equal ones may differ."""
    if isinstance(arg, Value):
        return (Value, nodes_of(arg)) if is_scalar(arg) else object()
    return tuple(map(_key, arg)) if isinstance(arg, tuple) else (type(arg), arg)


def _call_on_tracked(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a cached function with a cache for this session, as tracked results end with it."""
    cache = running_session().caches
    key = f, _key(args), _key(tuple(kwargs.items()))
    if f.cache_parameters()["maxsize"] == 0:
        return call(f.__wrapped__, *args, **kwargs)
    if key not in cache:
        cache[key] = call(f.__wrapped__, *args, **kwargs)
    return cache[key]


def _call_on_plain(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a cached function with its own cache, which may hold a workspace or settings."""
    trace = context.trace
    if trace is None:
        return _with_hooks(f, args, kwargs)
    for arg in (*args, *kwargs.values()):
        as_key(arg)
    if not trace.observer.is_outside(f):
        return _with_hooks(f, args, kwargs)
    misses = f.cache_info().misses
    if running_session().nan_site is not None:
        result = _with_hooks(f, args, kwargs)
        if f.cache_info().misses != misses:
            trace.discard()  # The next call will find the result in the cache.
    else:  # What a miss reads or does need not be watched, since a later call will hit.
        running_session().borrowed.settle(copy=True)
        result = f(*args, **kwargs)
    trace.observer.asked_cache(f, args, kwargs, result)
    return result


def _with_hooks(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a cached function with hooks swapped into its code, since a miss calls it from C."""
    function = f.__wrapped__
    code = function.__code__
    if has_hooks(code):
        return f(*args, **kwargs)
    try:
        function.__code__ = with_hooks(function).__code__
        return f(*args, **kwargs)
    finally:
        function.__code__ = code


BY_TYPE[CACHE] = _choose
