"""The numbers that NumPy takes from other array types, and instances of subclasses made of them.

An instance of an ndarray subclass that holds tracked values is a real one, whose memory has a
shadow. So its class, attributes and Python methods need no imitation.
"""

from __future__ import annotations

from collections import UserList
from inspect import CO_VARARGS
from typing import Any

import numpy as np

from npgrad.capture.context import running_session
from npgrad.capture.entered_functions import bound, entered_method
from npgrad.capture.hook_support import hand_over
from npgrad.capture.mirrored_storage import as_buffer
from npgrad.capture.object_contents import for_each_class
from npgrad.capture.shadow_buffers import INERT, has_array_protocol, resolve
from npgrad.core.adapters import StandIn, needs_stand_in
from npgrad.core.values import HOST_CLASSES, Value, plain_example

ndarray = np.ndarray
_ORDINARY = INERT | {ndarray, dict}
_MAX_DEPTH = 8
_SOURCE: Any = object()


class _Blank(ndarray):
    """A subclass without behaviour, whose instance can then be given another class."""


def is_subclass_instance(obj: Any) -> bool:
    """Return whether this is an instance of an ndarray subclass."""
    return isinstance(obj, ndarray) and type(obj) is not ndarray


def is_other_array(obj: Any) -> bool:
    """Return whether NumPy would treat this by its class, and not as bare numbers."""
    kind = type(obj)
    if kind in _ORDINARY or kind in HOST_CLASSES:
        return False
    return isinstance(obj, ndarray | StandIn) or has_array_protocol(kind) or needs_stand_in(obj)


def other_arrays(items: Any, depth: int = _MAX_DEPTH) -> list[Any]:
    """Return those among some items, and in their lists and tuples."""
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


def as_array_of_its_own(obj: Any) -> Any:
    """Return what ``np.asanyarray`` gives for one of these objects."""
    if isinstance(obj, StandIn):
        return obj._as_operand()
    if isinstance(obj, UserList):
        return running_session().call(np.asarray, obj.data)
    if isinstance(obj, ndarray) or not is_other_array(obj):
        return obj
    if entered_method(obj, "__array__") is None:
        hand_over(obj)
        return np.asarray(obj)
    array = running_session().call(bound(obj, "__array__"))
    if not isinstance(array, ndarray | Value):
        raise ValueError("object __array__ method not producing an array")
    return array


def as_number(obj: Any) -> Any:
    """Return what compiled code gets that needs one float. A quantity converts its unit for it."""
    is_scalar = not isinstance(obj, ndarray) or (not obj.ndim and obj.dtype.kind == "f")
    if is_scalar and is_other_array(obj) and entered_method(obj, "__float__"):
        return running_session().call(float, obj)
    return as_numbers(obj)


def as_numbers(obj: Any) -> Any:
    """Return the arguments of a call, resolved, with each array type as ``np.asarray`` takes it."""
    if type(obj) is dict:
        return {key: as_numbers(item) for key, item in obj.items()}
    if type(obj) in (list, tuple) and other_arrays(obj):
        return type(obj)(map(_as_element, obj))
    if is_other_array(obj):
        obj = as_array_of_its_own(obj)
        obj = ndarray.view(obj, ndarray) if isinstance(obj, ndarray) else obj
    return resolve(obj)


def _as_element(obj: Any) -> Any:
    return as_number(obj) if isinstance(obj, ndarray) else as_numbers(obj)


@for_each_class
def _can_replace_blank(cls: type) -> bool:
    try:
        _Blank(0).__class__ = cls
    except TypeError:  # It has slots, or a compiled base.
        return False
    return True


def unfinished_instance(numbers: Any, cls: Any) -> Any:
    """Return an instance on these numbers, for which ``__array_finalize__`` has yet to run."""
    buffer = as_buffer(numbers)
    if not _can_replace_blank(cls):
        return ndarray.view(buffer, cls)
    made = ndarray.view(buffer, _Blank)
    made.__class__ = cls
    return made


def instance(numbers: Any, cls: type, parent: Any = _SOURCE) -> Any:
    """Return ``numbers.view(cls)``. ``__array_finalize__`` gets ``parent``, and runs with hooks."""
    if cls is ndarray:
        return numbers
    buffer = as_buffer(numbers)
    made = unfinished_instance(buffer, cls)
    if callable(finalize := bound(made, "__array_finalize__")):
        running_session().call(finalize, buffer if parent is _SOURCE else parent)
    return made


def like(numbers: Any, parent: Any) -> Any:
    """Return a result with the class of the array that it came from. A scalar has no class."""
    is_array = plain_type(numbers) is ndarray and is_subclass_instance(parent)
    return instance(numbers, type(parent), parent) if is_array else numbers


def priority(obj: Any) -> float:
    """Return the ``__array_priority__``, by which NumPy chooses the class of a result."""
    if is_other_array(obj):
        return float(getattr(obj, "__array_priority__", 0.0))
    return 0.0 if plain_type(obj) in (ndarray, list, tuple) else -1e6


def wrapper_among(operands: Any) -> Any:
    """Return the operand whose ``__array_wrap__`` NumPy would give the result, or ``None``."""
    wrapping = [x for x in operands if is_other_array(x) and hasattr(type(x), "__array_wrap__")]
    best = max(wrapping, key=priority, default=None)
    has_plain_array = any(plain_type(x) is ndarray for x in operands)
    return None if best is not None and has_plain_array and priority(best) < 0 else best


def wrapped(result: Any, by: Any, context: Any = None) -> Any:
    """Return a result as ``by.__array_wrap__`` makes it."""
    if by is None:
        return result
    is_scalar = not issubclass(plain_type(result), ndarray)
    call, method = running_session().call, bound(by, "__array_wrap__")
    arguments = call(np.asanyarray, result), context, is_scalar
    code = getattr(entered_method(by, "__array_wrap__"), "__code__", None)
    takes_all = code is None or code.co_flags & CO_VARARGS  # Older ones lack the last parameters.
    return call(method, *arguments[: 3 if takes_all else code.co_argcount - 1])  # type: ignore[union-attr]
