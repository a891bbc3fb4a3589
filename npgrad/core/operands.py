"""Converts whatever NumPy takes for an array to an operand of the dispatcher."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from npgrad.core.adapters import StandIn
from npgrad.core.array_types import is_unknown_array, unknown_array_error
from npgrad.core.context import context
from npgrad.core.escape_guards import remember
from npgrad.core.pickle_names import permanent
from npgrad.core.registry import lookup
from npgrad.core.values import HOST_CLASSES, PYTHON_NUMBERS, SCALAR_TYPES, Duck, Value
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.errors import NonDifferentiableError


def holds_duck(obj: Any) -> bool:
    """Return whether an object is an ``Array``, or holds one in nested lists and tuples."""
    if isinstance(obj, (list, tuple)):
        kinds = set(map(type, obj))
        return not kinds <= SCALAR_TYPES and any(map(holds_duck, obj))
    return isinstance(obj, Duck)


def as_operand(obj: Any) -> Any:
    """Convert an array-like to an operand. Python's numbers stay as they are, to promote weakly."""
    if type(obj) is np.ndarray and obj.dtype.kind in "fibcu":
        return obj
    if isinstance(obj, Duck) or type(obj) in SCALAR_TYPES or device_of(obj) is not CPU:
        return obj
    if holds_duck(obj):
        return lookup(np.array)(obj)
    if is_unknown_array(obj):
        raise unknown_array_error(obj)
    if isinstance(obj, np.ndarray) and type(obj) is not np.ndarray and context.capture is not None:
        return as_operand(context.capture.resolve(np.asarray(obj)))
    if isinstance(obj, StandIn):
        return as_operand(obj._as_operand())
    if isinstance(obj, numbers.Real):
        return int(obj) if isinstance(obj, numbers.Integral) else float(obj)
    array = np.asarray(obj)
    if array.dtype == object and holds_duck(items := array.tolist()):
        return as_operand(items)
    if array.dtype.kind not in "fibcu":
        what = f"an array of dtype {array.dtype}" if array.ndim else f"a {type(obj).__name__}"
        raise remember(
            NonDifferentiableError(
                f"npgrad computes with numbers, but was given {what}. Convert it to floats first."
            )
        )
    return array


def as_objects(values: Any) -> Any:
    """Return an array of dtype object with the elements of an array, which stay tracked."""
    values = as_array(values)
    cells = np.empty(values.size, object)
    for i, element in enumerate(values.reshape(-1).tolist()):
        cells[i] = element
    return cells.reshape(values.shape)


@permanent("_as_array")  # The function that ``nn.ravel`` returns refers to it.
def as_array(obj: Any) -> Any:
    """Convert as ``np.asarray`` does, but keep the tracking. The result has a shape and a dtype."""
    if type(obj) in HOST_CLASSES and type(obj._raw) not in PYTHON_NUMBERS:
        return obj
    obj = as_operand(obj)
    if type(obj) in PYTHON_NUMBERS:
        return np.asarray(obj)
    if isinstance(obj, Value) and type(obj._raw) in PYTHON_NUMBERS:
        return lookup(np.array)(obj)
    return obj
