"""A callback with the values that it is bound to: by ``args``, by its closure or as defaults."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from npgrad.capture.call_hooks import call
from npgrad.capture.object_contents import cell_value
from npgrad.capture.shadow_buffers import resolve
from npgrad.core.interfaces import is_array_stand_in
from npgrad.core.operands import as_array
from npgrad.core.values import raw
from npgrad.core.wrapper import Wrapper

MAX_DEPTH = 5
MAX_ITEMS = 32  # Of a tuple that is taken apart.
Point = Sequence[Any]


class MadeCall(NamedTuple):
    """A call that has had its effects under ``jit``. The uncompiled solve must not repeat it."""

    f: Any
    point: Point
    result: Any

    def matches(self, f: Any, args: Point) -> bool:
        return f is self.f and all(map(np.array_equal, self.point, args))


class WithArguments(Wrapper):
    """A callback with the extra arguments that its solver passes on. It joins a list of numbers."""

    def __init__(
        self, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ordered: Any = None
    ) -> None:
        self._f, self._args, self._kwargs, self._ordered = f, args, kwargs, ordered

    def __call__(self, *point: Any) -> Any:
        point = self._ordered(*point) if self._ordered else point
        result = resolve(call(self._f, *point, *self._args, **self._kwargs))
        is_vector = type(result) in (list, tuple) and len({np.shape(raw(y)) for y in result}) == 1
        return as_array(result) if is_vector or is_array_stand_in(result) else result

    def made(self, point: Point, result: Any) -> MadeCall:
        """Describe a call in terms of the user's own function."""
        point = self._ordered(*point) if self._ordered else point
        if isinstance(self._f, WithArguments):
            return self._f.made(point, result)
        return MadeCall(self._f, point, result)

    def _reachable(self) -> tuple[Any, ...]:
        return self._f, *self._args, *self._kwargs.values()


def _parts(obj: Any) -> tuple[Any, Sequence[Any]] | None:
    """Return the form of a callable or a tuple, and what it holds."""
    kind = type(obj)
    if kind is FunctionType and not (obj.__kwdefaults__ or obj.__dict__):
        cells = map(cell_value, obj.__closure__ or ())
        return (id(obj.__code__), id(obj.__globals__)), [*cells, *(obj.__defaults__ or ())]
    if kind is WithArguments and not obj._kwargs:
        return (kind, obj._ordered), (obj._f, *obj._args)
    if kind is MethodType:
        return kind, (obj.__func__, obj.__self__)
    return (kind, obj) if kind is tuple and len(obj) <= MAX_ITEMS else None


def taken_apart(obj: Any, leaves: list[Any], depth: int = MAX_DEPTH) -> Hashable:
    """Append what a callback is bound to, and return the form that is left."""
    found = _parts(obj) if depth else None
    if found is None:
        leaves.append(obj)
        return None
    return found[0], *[taken_apart(x, leaves, depth - 1) for x in found[1]]


def rebuilt(obj: Any, leaves: Iterator[Any], depth: int = MAX_DEPTH) -> Any:
    """Return a callback of the same form that is bound to other leaves."""
    found = _parts(obj) if depth else None
    if found is None:
        return next(leaves)
    parts = [rebuilt(x, leaves, depth - 1) for x in found[1]]
    if all(map(is_, parts, found[1])):
        return obj
    if type(obj) is WithArguments:
        return WithArguments(parts[0], tuple(parts[1:]), {}, obj._ordered)
    if type(obj) is not FunctionType:
        return MethodType(*parts) if type(obj) is MethodType else tuple(parts)
    cells = tuple(
        cell if cell_value(cell) is part else CellType(part)
        for cell, part in zip(obj.__closure__ or (), parts, strict=False)
    )
    defaults = tuple(parts[len(cells) :]) or None
    return FunctionType(obj.__code__, obj.__globals__, obj.__name__, defaults, cells or None)
