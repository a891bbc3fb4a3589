"""Keeps code without hooks from reading the NaN that stands for tracked values in a buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from npgrad.capture.context import context, running_session
from npgrad.capture.entered_functions import entered_method
from npgrad.capture.object_contents import items_of, parts_of
from npgrad.capture.shadow_buffers import (
    BACKSTOP_NAN,
    INERT,
    SHADOWED,
    find,
    may_be_tracked,
    refused,
)
from npgrad.core.adapters import StandIn, needs_stand_in
from npgrad.core.values import Value, is_differentiated, raw
from npgrad.errors import GradientWarning, describe_site, function_name, user_site, warn

_MAX_SEARCHED = 2000  # Objects. ``check_result`` is the safeguard for those beyond this limit.
_UNSEARCHED = object()
_BACKSTOP_BITS = np.float32(BACKSTOP_NAN).view(np.uint32)
# Given objects, these NumPy functions would compare the NaN in a buffer, and so hide it.
_COMPARING = {
    "sort", "argsort", "partition", "argpartition", "searchsorted", "unique", "median", "min",
    "max", "amin", "amax", "argmin", "argmax", "minimum", "maximum", "less", "less_equal",
    "greater", "greater_equal", "equal", "not_equal", "array_equal", "isin", "allclose", "isclose",
    "fmin", "fmax", "isnan", "isfinite", "nan_to_num", "nansum", "nanmean", "nanmin", "nanmax",
}  # fmt: skip
_READING = ("__lt__", "__gt__", "__eq__", "__float__", "__array__", "__getitem__")


def _reachable(
    args: Iterable[Any], parts: Callable[[Any], Iterable[Any] | None]
) -> Iterator[tuple[Any, bool]]:
    """Yield each object that can be reached from the arguments, and whether it is hidden.

    An object is hidden if the way to it leads through anything but lists, tuples and dicts.
    ``parts`` gives the contents of an object, or ``None`` for a leaf. A search that reaches its
    limit ends with ``_UNSEARCHED``.
    """
    stack = [(arg, False) for arg in args if type(arg) not in INERT]
    seen: set[int] = set()
    while stack and len(seen) < _MAX_SEARCHED:
        obj, is_hidden = stack.pop()
        yield obj, is_hidden
        if id(obj) in seen or isinstance(obj, ModuleType | type):
            continue
        if (contents := parts(obj)) is not None:
            seen.add(id(obj))
            is_hidden |= not isinstance(obj, list | tuple | dict)
            stack += [(part, is_hidden) for part in contents if type(part) not in INERT]
    if stack:
        yield _UNSEARCHED, True


def _is_buffer(obj: Any) -> bool:
    return isinstance(obj, np.ndarray) and not obj.dtype.hasobject


def _parts_outside_arrays(obj: Any) -> Iterable[Any] | None:
    return None if _is_buffer(obj) or isinstance(obj, Value) else parts_of(obj)


def _parts_and_defaults(obj: Any) -> Iterable[Any]:
    if needs_stand_in(obj):
        return ()  # A real table cannot contain a tracked value.
    defaults = obj.__defaults__ if type(obj) is FunctionType else None
    return [*parts_of(obj), *(defaults or ())]


def hides_buffer(args: Iterable[Any], directly: bool = False) -> bool:
    """Return whether an object among the arguments contains a buffer of differentiated values.

    With ``directly``, an argument that is such a buffer, or a list of them, counts too.
    """
    for obj, is_hidden in _reachable(args, _parts_outside_arrays):
        if (is_hidden or directly) and _is_buffer(obj):
            if (shadowed := find(obj)) and is_differentiated(shadowed.root):
                return True
    return False


def holds_tracked_values(args: Iterable[Any]) -> bool:
    """Return whether a tracked value may be among the arguments, their attributes or closures."""
    return any(
        obj is _UNSEARCHED
        or (isinstance(obj, Value | StandIn | np.ndarray) and may_be_tracked(obj))
        for obj, _ in _reachable(args, _parts_and_defaults)
    )


def refuse_hidden_buffers(f: Any, args: Iterable[Any], directly: bool = False) -> None:
    """Raise if a callee without hooks could read a shadowed buffer through its arguments."""
    if SHADOWED and hides_buffer(args, directly):
        raise refused(
            f"at {describe_site(user_site())}, {function_name(f)} can reach a plain array that "
            "holds values being differentiated, and npgrad cannot follow what it does with them. "
            "Give the function a derivative rule with npgrad.primitive. If the array is a constant "
            "there, give it npgrad.stop_gradient(array)."
        )


def refuse_comparing_objects(f: Any, args: Iterable[Any]) -> None:
    """Raise if a NumPy function would compare objects by the NaN in their shadowed buffers."""
    if f.__name__ in _COMPARING:
        objects = [x for arg in args for x in items_of(arg) or [arg] if type(x) not in INERT]
        readers = [x for x in objects if any(entered_method(x, name) for name in _READING)]
        refuse_hidden_buffers(f, readers)


def note_hookless_code() -> None:
    """Record that code without hooks is about to run, which may have a pointer to any buffer."""
    session = context.capture
    if session is not None and session.nan_site is not None:
        session.hookless_site = session.hookless_site or user_site()


def check_result(leaves: Iterable[Any]) -> None:
    """Raise if a result contains the backstop's NaN, and warn of a NaN that may come from it."""
    session = running_session()
    assert session.nan_site is not None
    for leaf in map(raw, leaves):
        if not isinstance(leaf, float | complex | np.inexact | np.ndarray):
            continue
        data = np.asarray(leaf)
        if data.dtype.kind not in "fc" or not (is_nan := np.isnan(data)).any():
            continue
        parts = np.concatenate([data[is_nan].real, data[is_nan].imag])
        with np.errstate(all="ignore"):
            bits = parts.astype(np.float32).view(np.uint32) & 0x7FFFFFFF
        if (bits == _BACKSTOP_BITS).any():
            raise refused(
                "the result is NaN, because code that npgrad cannot follow read a plain array "
                "while it held values that were being differentiated. The first such values were "
                f"stored at {describe_site(session.nan_site)}. Look for a compiled object that "
                "kept a pointer to the array, another process, or a generator that was made before "
                "the call. Give that code a derivative rule with npgrad.primitive, or give it "
                "npgrad.stop_gradient(array) if the array is a constant there."
            )
        if session.hookless_site is not None:
            if context.trace is not None:
                context.trace.discard()
            warn(
                "the result holds NaN, and code that npgrad cannot follow ran while a plain array "
                "held values that were being differentiated. Such code first ran at "
                f"{describe_site(session.hookless_site)}. If your function gives no NaN without "
                "npgrad, that code has read the array: give it a derivative rule with "
                "npgrad.primitive.",
                GradientWarning,
            )
            return
