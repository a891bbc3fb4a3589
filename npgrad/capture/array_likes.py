"""Finds other array types among arguments, and takes their numbers as NumPy would.

An *other array* is an instance of an ndarray subclass, a stand-in, a table or a duck array.
"""

from __future__ import annotations

from collections import UserList
from typing import Any

import numpy as np

from npgrad.capture.context import call_with_hooks as call
from npgrad.capture.entered_functions import bound, entered_method
from npgrad.capture.hook_support import hand_over
from npgrad.capture.shadow_buffers import INERT, has_array_protocol, resolve
from npgrad.core.adapters import StandIn, needs_stand_in
from npgrad.core.values import HOST_CLASSES, Value, plain_example

ndarray = np.ndarray
_ORDINARY = INERT | {ndarray, dict}
_MAX_DEPTH = 8


def is_subclass_instance(obj: Any) -> bool:
    """Return whether an object is an instance of an ndarray subclass."""
    return isinstance(obj, ndarray) and type(obj) is not ndarray


def is_other_array(obj: Any) -> bool:
    """Return whether NumPy would treat an object according to its class, not as bare numbers."""
    kind = type(obj)
    if kind in _ORDINARY or kind in HOST_CLASSES:
        return False
    return isinstance(obj, ndarray | StandIn) or has_array_protocol(kind) or needs_stand_in(obj)


def other_arrays(items: Any, depth: int = _MAX_DEPTH) -> list[Any]:
    """Return the other arrays among some items, including those in nested lists and tuples."""
    found = []
    for item in items:
        if type(item) in (list, tuple):
            if depth and not {*map(type, item)} - _ORDINARY <= HOST_CLASSES:
                found += other_arrays(item, depth - 1)
        elif is_other_array(item):
            found.append(item)
    return found


def plain_type(obj: Any) -> type:
    """Return the type that the program would see without npgrad."""
    if isinstance(obj, StandIn):
        return type(obj._example())
    return type(plain_example(obj) if isinstance(obj, Value) else obj)


def as_any_array(obj: Any) -> Any:
    """Return what ``np.asanyarray`` gives for an other array. Anything else is returned as is."""
    if isinstance(obj, StandIn):
        return obj._as_operand()
    if isinstance(obj, UserList):
        return call(np.asarray, obj.data)
    if isinstance(obj, ndarray) or not is_other_array(obj):
        return obj
    if entered_method(obj, "__array__") is None:
        hand_over(obj)
        return np.asarray(obj)
    array = call(bound(obj, "__array__"))
    if not isinstance(array, ndarray | Value):
        raise ValueError("object __array__ method not producing an array")
    return array


def as_number(obj: Any) -> Any:
    """Return an object as compiled code that needs a float sees it, which may convert a unit."""
    is_scalar = not isinstance(obj, ndarray) or (not obj.ndim and obj.dtype.kind == "f")
    if is_scalar and is_other_array(obj) and entered_method(obj, "__float__"):
        return call(float, obj)
    return as_numbers(obj)


def as_numbers(obj: Any) -> Any:
    """Resolve an argument, and convert the other arrays in it as ``np.asarray`` would."""
    if type(obj) is dict:
        return {key: as_numbers(item) for key, item in obj.items()}
    if type(obj) in (list, tuple) and other_arrays(obj):
        return type(obj)(map(_as_element, obj))
    if is_other_array(obj):
        obj = as_any_array(obj)
        obj = ndarray.view(obj, ndarray) if isinstance(obj, ndarray) else obj
    return resolve(obj)


def _as_element(obj: Any) -> Any:
    return as_number(obj) if isinstance(obj, ndarray) else as_numbers(obj)
