"""The adapter for ndarray subclasses, which splits off their class and their attributes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from npgrad.capture.object_contents import slots_of
from npgrad.capture.shadow_buffers import INERT, may_be_tracked
from npgrad.capture.subclass_instances import unfinished_instance
from npgrad.core.adapters import Adapter, is_constant, register
from npgrad.core.context import context
from npgrad.core.escape_guards import share_on_host
from npgrad.core.pytree import map_leaves
from npgrad.core.values import Value, as_plain, live_nodes


class Attributes(NamedTuple):
    cls: type
    values: dict[str, Any]


def _snapshot(value: Any) -> Any:
    """Copy an attribute, so that later changes to one object do not reach the other."""
    if isinstance(value, Value):
        return value if live_nodes(value) else as_plain(value)
    if type(value) in (dict, list, tuple):
        return map_leaves(_snapshot, value)
    return value.copy() if type(value) is np.ndarray else value


def _can_be_compared(value: Any) -> bool:
    """Return whether an attribute is a value or a plain array, and not an object with state."""
    if type(value) in (dict, list, tuple):
        return all(map(_can_be_compared, value.values() if type(value) is dict else value))
    if type(value) is np.ndarray:
        return not value.dtype.hasobject and not may_be_tracked(value)
    return type(value) in INERT or isinstance(value, np.generic) or is_constant(value)


def _are_equal(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is np.ndarray:
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    if type(a) is dict:
        return a.keys() == b.keys() and all(_are_equal(a[key], b[key]) for key in a)
    if type(a) in (list, tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    is_value = type(a) in INERT or isinstance(a, np.generic)
    return bool(a == b) if is_value else is_constant(a) and bool(a == b) and str(a) == str(b)


class SubclassAdapter(Adapter):
    def accepts(self, obj: Any) -> bool:
        is_plain = type(obj) is np.memmap or obj is np.ma.masked
        return not is_plain and obj.dtype.kind in "fibcu" and not slots_of(type(obj))

    def varies(self, obj: Any) -> bool:
        return _can_be_compared(getattr(obj, "__dict__", {}))

    def split(self, obj: Any) -> tuple[Any, Attributes]:
        numbers = np.ndarray.view(obj, np.ndarray)
        attributes = {name: _snapshot(x) for name, x in getattr(obj, "__dict__", {}).items()}
        numbers = context.capture.resolve(numbers) if context.capture else numbers
        return numbers, Attributes(type(obj), attributes)

    def join(self, numbers: Any, rest: Attributes) -> Any:
        if context.capture is None and isinstance(numbers, Value):
            remedy = "Return np.asarray(result) from the function instead."
            numbers = share_on_host(numbers, f"was returned as a {rest.cls.__name__}", remedy)
        made = unfinished_instance(numbers, rest.cls)
        for name, value in rest.values.items():
            vars(made)[name] = _snapshot(value)
        return made

    def join_gradient(self, numbers: Any, rest: Attributes, loss: Any) -> Any:
        # A class with its own arithmetic may give its numbers a meaning that does not fit a
        # gradient.
        has_own_arithmetic = rest.cls.__array_ufunc__ is not np.ndarray.__array_ufunc__  # type: ignore[attr-defined]
        return numbers if has_own_arithmetic else self.join(numbers, rest)

    def is_same(self, rest: Attributes, other: Attributes) -> bool:
        return rest.cls is other.cls and _are_equal(rest.values, other.values)


class MaskedArrayAdapter(SubclassAdapter):
    def split(self, obj: Any) -> tuple[Any, Attributes]:
        obj.get_fill_value()  # The fill value becomes an attribute only at its first use.
        return super().split(obj)


register(SubclassAdapter(), np.ndarray)
register(MaskedArrayAdapter(), np.ma.MaskedArray)
