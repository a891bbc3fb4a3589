"""Tools for rules of NumPy's and SciPy's Python functions that special-case some value.

Capture differentiates such a function correctly at every other value, so its rule may pass the call
on to the original code.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from npgrad.core.registry import register, restrict
from npgrad.core.values import is_array, raw
from npgrad.dispatch import to_host
from npgrad.numpy_api.define import arrays_in
from npgrad.numpy_api.rule_support import (
    as_constant,
    call_for_value,
    call_library,
    needs_derivative,
    tracked_contents,
)


def follow(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a Python function under capture, as if it had no rule."""
    copy = FunctionType(
        func.__code__, func.__globals__, func.__name__, func.__defaults__, func.__closure__
    )
    copy.__kwdefaults__ = func.__kwdefaults__
    return tracked_contents(call_library(copy, *args, **kwargs))


def value_of(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``func`` as ``follow`` does, but ignore its ties: the rule supplies the derivative."""
    return call_for_value(follow, func, *args, **kwargs)


def fixed(x: Any) -> Any:
    """Return an argument as a constant on the host, for a call that is made only for its value."""
    x = to_host(x)
    return as_constant(x.copy() if is_array(raw(x)) else x)  # The library may write to it.


def any_differentiated(*args: Any) -> bool:
    """Return whether any array in the nested arguments is being differentiated."""
    return any(map(needs_derivative, arrays_in(tracked_contents(args))))


def detour(
    func: Any, handler: Callable[..., Any], when: Callable[..., bool] = any_differentiated
) -> None:
    """Make capture call ``handler(func, ...)`` in place of ``func(...)`` if ``when`` is true.

    ``when`` receives the values of all arguments by position.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        return handler(func, *tracked_contents(args), **tracked_contents(kwargs))

    register(func, "composite", run, calls_back=True)  # Tracked values may hide in an object.
    restrict(func, lambda args: when(*args))
