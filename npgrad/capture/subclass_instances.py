"""Gives tracked results the class that NumPy would give them.

An instance of an ndarray subclass that holds tracked values is a real instance, whose memory has a
shadow. So its class, attributes and Python methods need no imitation.
"""

from __future__ import annotations

from inspect import CO_VARARGS
from typing import Any

import numpy as np

from npgrad.capture.array_likes import is_other_array, is_subclass_instance, plain_type
from npgrad.capture.context import call_with_hooks as call
from npgrad.capture.entered_functions import bound, entered_method
from npgrad.capture.mirrored_storage import as_buffer
from npgrad.capture.object_contents import for_each_class

ndarray = np.ndarray
_SOURCE: Any = object()


class _Blank(ndarray):
    """A subclass without behaviour, whose instance can then be given another class."""


@for_each_class
def _can_replace_blank(cls: type) -> bool:
    try:
        _Blank(0).__class__ = cls
    except TypeError:  # The class has slots, or a compiled base.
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
        call(finalize, buffer if parent is _SOURCE else parent)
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
    method = bound(by, "__array_wrap__")
    arguments = call(np.asanyarray, result), context, is_scalar
    code = getattr(entered_method(by, "__array_wrap__"), "__code__", None)
    takes_all = code is None or code.co_flags & CO_VARARGS  # Older signatures are shorter.
    return call(method, *arguments[: 3 if takes_all else code.co_argcount - 1])  # type: ignore[union-attr]
