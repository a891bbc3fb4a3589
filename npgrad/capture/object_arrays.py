"""Arithmetic between tracked values and arrays of objects, such as numbers with uncertainties."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from npgrad.capture.context import running_session
from npgrad.capture.shadow_buffers import resolve
from npgrad.core.operands import as_objects
from npgrad.core.values import SCALAR_TYPES, Value

OPERATORS = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul,
    np.divide: operator.truediv, np.power: operator.pow, np.negative: operator.neg,
}  # fmt: skip


def holds_objects(x: Any) -> bool:
    """Return whether this is an array of objects that are not all numbers."""
    if type(x) is not np.ndarray or x.dtype != object:
        return False
    return not all(type(item) in SCALAR_TYPES or isinstance(item, Value) for item in x.flat)


def for_each(fn: Any, *operands: Any) -> Any:
    """Apply an operator to each element, as NumPy does to objects, but with hooks."""
    arrays = [
        as_objects(x) if isinstance(x, Value) else np.asarray(x, object)
        for x in (resolve(x, depth=0) for x in operands)
    ]
    elements = np.broadcast(*arrays)
    results = np.empty(elements.size, object)
    for i, items in enumerate(elements):
        results[i] = running_session().call(fn, *items)
    return results.reshape(elements.shape)[()]
