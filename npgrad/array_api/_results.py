"""Convert the results of NumPy's functions to the types that the standard requires."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from npgrad.core.context import context
from npgrad.core.storage import link_of
from npgrad.core.values import Value, is_array, live_nodes, wrap
from npgrad.numpy_api.define import arrays_in
from npgrad.numpy_api.protocols import call_function

P = ParamSpec("P")
R = TypeVar("R")


def standard(fn: Callable[P, R]) -> Callable[P, R]:
    """Make a function return ``Array`` where NumPy gave a plain array, a scalar or a list."""

    @functools.wraps(fn)
    def function(*args: P.args, **kwargs: P.kwargs) -> R:
        return as_result(fn(*args, **kwargs))

    return function


def as_result(result: Any) -> Any:
    """Convert a result to an ``Array`` or a tuple of them. Under capture, arrays are unchanged."""
    if isinstance(result, tuple | list):
        return getattr(result, "_make", tuple)(map(as_result, result))
    if context.capture is not None:
        return result  # Capture follows a plain array and its aliases better than a handle can.
    if not isinstance(result, Value):
        result = wrap(np.asarray(result))
        link_of(result).storage.has_plain_alias = True  # It may be a view of a plain argument.
    # The standard has no scalars: a 0-d result can be written to.
    return result if is_array(result._raw) else np.copy(result)


def call(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a NumPy function that does not dispatch on all of its array arguments."""
    if any(isinstance(x, Value) for x in arrays_in((args, kwargs))):
        return call_function(func, args, kwargs)
    return func(*args, **kwargs)


def create(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a NumPy constructor such as ``np.zeros`` so that it returns an ``Array``."""
    return fresh(call_function(func, args, kwargs))


def fresh(made: Any) -> Any:
    """Return a new ``Array``, but unwrap masks and indices, which are plain inside a transform."""
    if context.transforms and isinstance(made, Value) and made._raw.dtype.kind not in "fc":
        if type(made._raw) is np.ndarray and not live_nodes(made) and context.trace is None:
            return made._raw
    return made
