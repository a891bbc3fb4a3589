"""Handles calls of functions that capture cannot enter and that have no rule."""

from __future__ import annotations

from types import FunctionType, MethodType
from typing import Any

import numpy as np

from npgrad.capture.cache_keys import refuse_key_bytes
from npgrad.capture.context import context
from npgrad.capture.shadow_buffers import find, guard_inputs, refused
from npgrad.core.adapters import needs_stand_in
from npgrad.core.advice import how_to_give_a_rule
from npgrad.core.escape_guards import observe, share_on_host
from npgrad.core.registry import holders
from npgrad.core.values import Value, is_differentiated, is_scalar, on_host
from npgrad.errors import (
    describe_site,
    describe_type,
    function_name,
    user_site,
)
from npgrad.numpy_api.define import replace_arrays

_CALLBACKS = (FunctionType, MethodType)


def copy_borrowed(args: tuple[Any, ...], deep: bool = True) -> None:
    """Copy the borrowed arrays that a callee could write to through its arguments.

    That includes the arrays in a list, a table or a callback.
    """
    session = context.capture
    if session is not None and session.borrowed.by_owner:
        for arg in args:
            if isinstance(arg, np.ndarray | memoryview):
                session.before_write(arg)
            elif deep and type(arg) in (list, tuple) and len(arg) < 100:
                copy_borrowed(tuple(arg), deep=False)
            elif type(arg) in holders:
                copy_borrowed(holders[type(arg)](arg), deep=False)
            elif needs_stand_in(arg) or (deep and type(arg) in _CALLBACKS):
                session.borrowed.settle(copy=True)


def _lost(f: Any, value: Any) -> Exception:
    name = function_name(f)
    return refused(
        f"at {describe_site(user_site())}, a {describe_type(value)} value that is being "
        f"differentiated was passed to {name}, which npgrad cannot follow and has no derivative "
        f"rule for.\n{how_to_give_a_rule(f)} If the value is a constant, pass "
        "npgrad.stop_gradient(x)."
    )


def call_compiled(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call compiled code on plain data, or refuse if that would drop a gradient."""
    refuse_key_bytes((*args, *kwargs.values()))
    borrowed: list[tuple[Value, Any]] = []

    def plain(x: Any) -> Any:
        if isinstance(x, Value):
            if type(x._raw) is int and is_differentiated(x):
                return x  # A tracked int works as a size, and raises if it becomes a float.
            if is_differentiated(x):
                raise _lost(f, x._raw)
            how = f"was passed to {function_name(f)}"
            return observe(x, how) if is_scalar(x) else share_on_host(x, how)
        shadowed = find(x) if isinstance(x, np.ndarray) else None
        if shadowed is not None:
            real = np.asarray(x)
            shadow = shadowed.shadow(real)
            if shadowed.is_input and shadowed.storage.version:
                observe(shadow, f"was passed to {function_name(f)}")
            # Only elements that hold NaN in the real buffer can be tracked.
            if shadowed.may_hold_nan and np.isnan(real).any():
                if is_differentiated(shadow):
                    raise _lost(f, x)
                real[...] = observe(shadow, f"was passed to {function_name(f)}")
            borrowed.append((shadow, real))
        return x

    args, kwargs = replace_arrays((args, kwargs), plain)
    guard_inputs((args, kwargs))  # This also finds arrays in other kinds of container.
    copy_borrowed((*args, *kwargs.values()))
    try:
        return f(*args, **kwargs)
    finally:
        for shadow, x in borrowed:  # The callee may have written to the real buffers.
            if not np.array_equal(x, on_host(shadow), equal_nan=True):
                shadow[...] = x.copy()  # type: ignore[index]
