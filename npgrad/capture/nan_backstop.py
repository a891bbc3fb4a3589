"""Keeps code without hooks from reading the NaN that stands for tracked values in a buffer."""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from npgrad.capture.context import context, running_session
from npgrad.capture.entered_functions import entered_method
from npgrad.capture.object_contents import items_of, parts_of
from npgrad.capture.shadow_buffers import INERT, POISON, SHADOWED, find, may_be_tracked, refused
from npgrad.core.adapters import StandIn, needs_stand_in
from npgrad.core.values import Value, is_differentiated, raw
from npgrad.errors import GradientWarning, describe_site, function_name, user_site, warn

_MAX_SEARCHED = 2000  # Objects. The test of the result stands behind this search.
_POISON_BITS = np.float32(POISON).view(np.uint32)
# On objects, these would compare the NaN in a buffer, and so hide it.
_COMPARING = {
    "sort", "argsort", "partition", "argpartition", "searchsorted", "unique", "median", "min",
    "max", "amin", "amax", "argmin", "argmax", "minimum", "maximum", "less", "less_equal",
    "greater", "greater_equal", "equal", "not_equal", "array_equal", "isin", "allclose", "isclose",
    "fmin", "fmax", "isnan", "isfinite", "nan_to_num", "nansum", "nanmean", "nanmin", "nanmax",
}  # fmt: skip
_READING = ("__lt__", "__gt__", "__eq__", "__float__", "__array__", "__getitem__")


def hides_buffer(args: Iterable[Any], directly: bool = False) -> bool:
    """Whether an object among the arguments holds a buffer with differentiated values.

    With ``directly``, an argument that is such a buffer, or a list of some, counts too.
    """
    stack = [(arg, directly) for arg in args if type(arg) not in INERT]
    seen: set[int] = set()
    while stack and len(seen) < _MAX_SEARCHED:
        obj, is_hidden = stack.pop()
        if isinstance(obj, np.ndarray) and not obj.dtype.hasobject:
            if is_hidden and (shadowed := find(obj)) and is_differentiated(shadowed.root):
                return True
        elif id(obj) not in seen and not isinstance(obj, Value | ModuleType | type):
            seen.add(id(obj))
            is_hidden |= not isinstance(obj, list | tuple | dict)
            stack += [(part, is_hidden) for part in parts_of(obj) if type(part) not in INERT]
    return False


def holds_tracked_values(args: Iterable[Any]) -> bool:
    """Whether a tracked value is among the arguments, or in their attributes or closures."""
    stack, seen = list(args), set[int]()
    while stack and len(seen) < _MAX_SEARCHED:
        obj = stack.pop()
        if isinstance(obj, Value | StandIn | np.ndarray) and may_be_tracked(obj):
            return True
        if (
            type(obj) not in INERT
            and id(obj) not in seen
            and not isinstance(obj, ModuleType | type)
        ):
            seen.add(id(obj))
            stack += (
                ()
                if needs_stand_in(obj)
                else [
                    *parts_of(obj),
                    *(obj.__defaults__ or () if type(obj) is FunctionType else ()),
                ]
            )
    return bool(stack)


def refuse_hidden_buffers(f: Any, args: Iterable[Any], directly: bool = False) -> None:
    """Raise if a callee without hooks could read such a buffer from an object that it is given."""
    if SHADOWED and hides_buffer(args, directly):
        raise refused(
            f"at {describe_site(user_site())}, {function_name(f)}, which npgrad cannot follow, can "
            "reach a plain array that holds values being differentiated. Give it a rule with "
            "npgrad.primitive, or npgrad.stop_gradient of the array if it is a constant there."
        )


def refuse_comparing_objects(f: Any, args: Iterable[Any]) -> None:
    """The same for those functions of NumPy's whose result would not show the NaN."""
    if f.__name__ in _COMPARING:
        objects = [x for arg in args for x in items_of(arg) or [arg] if type(x) not in INERT]
        readers = [x for x in objects if any(entered_method(x, name) for name in _READING)]
        refuse_hidden_buffers(f, readers)


def note_unseen_read() -> None:
    """Code is about to run that may have kept a pointer to any buffer."""
    session = context.capture
    if session is not None and session.has_poisoned:
        session.may_have_read_poison = True


def check_result(leaves: Iterable[Any]) -> None:
    """Raise if a result holds the NaN of a buffer. Warn of one that may have come from there."""
    for leaf in map(raw, leaves):
        if not isinstance(leaf, float | complex | np.inexact | np.ndarray):
            continue
        data = np.asarray(leaf)
        if data.dtype.kind not in "fc" or not (is_nan := np.isnan(data)).any():
            continue
        parts = np.concatenate([data[is_nan].real, data[is_nan].imag])
        with np.errstate(all="ignore"):
            bits = parts.astype(np.float32).view(np.uint32) & 0x7FFFFFFF
        if (bits == _POISON_BITS).any():
            raise refused(
                "the result is NaN, because code that npgrad cannot follow read a plain array "
                "while it held values that were being differentiated. Such code includes a "
                "compiled object that kept a pointer, another process, and a generator that was "
                "made before the call. Give it a rule with npgrad.primitive, or a copy made by "
                "npgrad.stop_gradient."
            )
        if running_session().may_have_read_poison:
            if context.trace is not None:
                context.trace.discard()
            warn(
                "the result holds NaN, and code that npgrad cannot follow ran while a plain array "
                "held values that were being differentiated. If the function gives no NaN by "
                "itself, that code has read the array: give it a rule with npgrad.primitive.",
                GradientWarning,
            )
            return
