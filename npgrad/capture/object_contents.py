"""Reads what an object contains, without running any of its code."""

from __future__ import annotations

import functools
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property, partial, partialmethod
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

MISSING: Any = object()
CACHE = type(functools.cache(len))
_COLLECTIONS: tuple[Any, ...] = (list, tuple, set, frozenset, deque)
DICT_VIEWS: Any = (type({}.keys()), type({}.values()), type({}.items()))
# For each type that wraps a function or a few values: the attributes in which it keeps them.
WRAPPED: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    CACHE: ("__wrapped__",),
    slice: ("start", "stop", "step"),
}


def for_each_class(judge: Callable[[type], T]) -> Callable[[type], T]:
    """Cache the result of a function of a class, without keeping the class alive."""
    verdicts: dict[int, T] = {}

    @functools.wraps(judge)
    def cached(cls: type) -> T:
        if id(cls) not in verdicts:
            verdicts[id(cls)] = judge(cls)
            weakref.finalize(cls, verdicts.pop, id(cls), None).atexit = False
        return verdicts[id(cls)]

    return cached


def module_name(obj: Any) -> str:
    """Return an object's ``__module__``, or "builtins" if that is missing or is not a string."""
    name = getattr(obj, "__module__", None)
    return name if isinstance(name, str) else "builtins"


def items_of(obj: Any) -> Iterable[Any] | None:
    """Return the items of a container, or ``None`` for any other object."""
    for kind in _COLLECTIONS:
        if isinstance(obj, kind):
            return list(kind.__iter__(obj))
    if isinstance(obj, dict):
        return [*dict.keys(obj), *dict.values(obj)]
    if isinstance(obj, DICT_VIEWS):
        return list(obj)
    if isinstance(obj, np.ndarray) and obj.dtype.hasobject:
        return list(obj.flat)
    return None


def attributes_of(obj: Any) -> Any:
    """Return an object's ``__dict__``, or an empty dict if it has none."""
    try:
        get = getattr if isinstance(obj, threading.local | type) else object.__getattribute__
        return get(obj, "__dict__")
    except AttributeError:
        return {}


def slots_of(kind: type) -> dict[str, Any]:
    """Return the descriptors of a class's ``__slots__``, by name."""
    return {
        name: slot
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def slot_value(slot: Any, obj: Any) -> Any:
    try:
        return slot.__get__(obj)
    except AttributeError:
        return MISSING


def cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def parts_of(obj: Any) -> Iterable[Any]:
    """Return a container's items, a function's closure, or another object's attributes."""
    if (items := items_of(obj)) is not None:
        return items
    if isinstance(obj, types.FunctionType):
        return map(cell_value, obj.__closure__ or ())
    if type(obj) in WRAPPED:
        return [getattr(obj, part) for part in WRAPPED[type(obj)]]
    slots = [slot_value(slot, obj) for slot in slots_of(type(obj)).values()]
    return [*attributes_of(obj).values(), *slots]
