"""Listing the values that a callback is bound to, and binding it to other values.

A callback is bound to its ``args``, to the variables of its closure and to its default arguments.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any

from npgrad.capture.object_contents import cell_value
from npgrad.solver_support.arguments import WithArguments

MAX_DEPTH = 5
MAX_ITEMS = 32  # A longer tuple counts as one bound value.


def _parts(obj: Any) -> tuple[Any, Sequence[Any]] | None:
    """Return a key for the structure of a callable or a tuple, and the values that it holds."""
    kind = type(obj)
    if kind is FunctionType and not (obj.__kwdefaults__ or obj.__dict__):
        cells = map(cell_value, obj.__closure__ or ())
        return (id(obj.__code__), id(obj.__globals__)), [*cells, *(obj.__defaults__ or ())]
    if kind is WithArguments and not obj._kwargs:
        return (kind, obj._ordered), (obj._f, *obj._args)
    if kind is MethodType:
        return kind, (obj.__func__, obj.__self__)
    return (kind, obj) if kind is tuple and len(obj) <= MAX_ITEMS else None


def taken_apart(obj: Any, bound: list[Any], depth: int = MAX_DEPTH) -> Hashable:
    """Append the values that a callback is bound to to ``bound``, and return a key for the rest."""
    found = _parts(obj) if depth else None
    if found is None:
        bound.append(obj)
        return None
    return found[0], *[taken_apart(x, bound, depth - 1) for x in found[1]]


def rebuilt(
    obj: Any, bound: Iterator[Any], new_cells: dict[int, CellType], depth: int = MAX_DEPTH
) -> Any:
    """Return a callback with the structure of ``obj`` that is bound to the values in ``bound``.

    ``new_cells`` is filled with the replacement of each closure cell, by the cell's id, so that
    functions that shared a cell still do.
    """
    found = _parts(obj) if depth else None
    if found is None:
        return next(bound)
    parts = [rebuilt(x, bound, new_cells, depth - 1) for x in found[1]]
    if all(map(is_, parts, found[1])):
        return obj
    if type(obj) is WithArguments:
        return WithArguments(parts[0], tuple(parts[1:]), {}, obj._ordered)
    if type(obj) is not FunctionType:
        return MethodType(*parts) if type(obj) is MethodType else tuple(parts)
    cells = tuple(
        cell if cell_value(cell) is part else new_cells.setdefault(id(cell), CellType(part))
        for cell, part in zip(obj.__closure__ or (), parts, strict=False)
    )
    defaults = tuple(parts[len(cells) :]) or None
    return FunctionType(obj.__code__, obj.__globals__, obj.__name__, defaults, cells or None)
