"""Arithmetic between tracked values and arrays of objects, such as numbers with uncertainties."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from npgrad.capture.context import call_with_hooks as call
from npgrad.capture.entered_functions import entered_method
from npgrad.capture.shadow_buffers import resolve
from npgrad.core.operands import as_objects
from npgrad.core.values import Value

ARITHMETIC = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul,
    np.divide: operator.truediv, np.power: operator.pow, np.negative: operator.neg,
}  # fmt: skip


def holds_objects(x: Any) -> bool:
    """Return whether ``x`` is an array of objects whose arithmetic capture enters."""
    if type(x) is not np.ndarray or x.dtype != object:
        return False
    return any(entered_method(item, "__add__") for item in x.flat)


def total(array: Any) -> Any:
    """Return ``array.sum()`` for an array of objects, adding with hooks."""
    return functools.reduce(functools.partial(call, operator.add), array.flat)


def for_each(fn: Any, *operands: Any) -> Any:
    """Apply an operator to each element, as NumPy does to objects, but with hooks."""
    arrays = [
        as_objects(x) if isinstance(x, Value) else np.asarray(x, object)
        for x in (resolve(x, depth=0) for x in operands)
    ]
    elements = np.broadcast(*arrays)
    results = np.empty(elements.size, object)
    for i, items in enumerate(elements):
        results[i] = call(fn, *items)
    return results.reshape(elements.shape)[()]
