"""Comparisons that compiled code makes, as in sorting, searching and heaps, run with hooks."""

from __future__ import annotations

import bisect
import builtins
import functools
import heapq
import importlib.util
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from npgrad import ties
from npgrad.capture.buffers import ADOPTED, INERT, involved
from npgrad.capture.calls import COMPARING_METHODS, call, choose_for
from npgrad.capture.entering import entered_method, twin
from npgrad.capture.operands import hand_over
from npgrad.values import Value

_NAMES = ("lt", "le", "gt", "ge", "eq", "ne")
_MAX_DEPTH = 4


def need_hooks(items: Iterable[Any], depth: int = _MAX_DEPTH) -> bool:
    """Whether comparing these may meet a tracked value, a buffer or the user's code."""
    if INERT.issuperset(map(type, items)):
        return False
    return any(_needs_hooks(item, depth) for item in items)


def _needs_hooks(item: Any, depth: int) -> bool:
    if type(item) in INERT:
        return False
    if isinstance(item, Value | np.ndarray):
        return involved(item)
    if any(entered_method(item, f"__{name}__") for name in _NAMES):
        return True
    return isinstance(item, list | tuple) and depth > 0 and need_hooks(item, depth - 1)


def _comparing(name: str) -> Any:
    compare = getattr(operator, name)

    def method(self: _Compared, other: Any) -> bool:
        other = other.item if type(other) is _Compared else other
        if name == "eq" and self.item is other:
            return True  # As containers take it.
        return twin(_is_true)(call(compare, self.item, other))

    return method


def _is_true(result: Any) -> bool:
    return True if result else False


class _Compared:
    """An item whose comparisons run with hooks, whoever makes them."""

    __slots__ = ("item",)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparing, _NAMES)

    def __init__(self, item: Any) -> None:
        self.item = item


def compared(item: Any) -> Any:
    """An item, or a list of items, for compiled code to compare."""
    return list(map(_Compared, item)) if type(item) is list else _Compared(item)


def compare_sequences(name: str, a: Any, b: Any) -> bool:
    """Compare two lists or two tuples. Equal items are a tie only if all the others are too."""
    start = ties.count()
    result = getattr(operator, name)(compared(list(a)), compared(list(b)))
    if name not in ("eq", "ne") or result != (name == "eq"):
        ties.dismiss_since(start)
    return bool(result)


def sort_key(key: Any) -> Any:
    """A ``key=`` that runs with hooks, as do the comparisons of its results."""

    def hooked(item: Any) -> Any:
        value = item if key is None else call(key, item)
        if isinstance(value, Value) or not _needs_hooks(value, _MAX_DEPTH):
            hand_over(value)
            return value
        return _Compared(value)

    return hooked


def check_key(key: Any) -> None:
    """A dict is about to hash an object without hooks, and would take a buffer's NaN for data."""
    if ADOPTED and (method := entered_method(key, "__hash__")):
        call(method, key)


def _sort(f: Any, args: tuple[Any, ...]) -> Any:
    return lambda *, key=None, reverse=False: f(key=sort_key(key), reverse=reverse)


def _search(f: Any, args: tuple[Any, ...]) -> Any:
    items = f.__self__
    if not args or not (need_hooks(args[:1]) or need_hooks(items)):
        return f

    def stand_in(item: Any, *bounds: int) -> Any:
        searched: Any = compared(list(items))
        if f.__name__ != "remove":
            return getattr(searched, f.__name__)(_Compared(item), *bounds)
        position = next((i for i, other in enumerate(searched) if other == item), None)
        if position is None:
            return type(items)().remove(item)  # For Python's own error.
        del items[position]
        return None

    return stand_in


COMPARING_METHODS.update(sort=_sort, index=_search, count=_search, remove=_search)


@functools.cache
def _in_python(module: str) -> dict[str, Any]:
    """The functions of a standard module as they are where its compiled version is missing."""

    def refuse(name: str, *args: Any) -> Any:
        if name == f"_{module}":
            raise ImportError(name)
        return __import__(name, *args)

    scope = {"__name__": module, "__builtins__": {**vars(builtins), "__import__": refuse}}
    spec: Any = importlib.util.find_spec(module)
    exec(spec.loader.get_code(module), scope)
    return scope


@choose_for(
    heapq.heappush, heapq.heappop, heapq.heapify, heapq.heappushpop, heapq.heapreplace,
    bisect.bisect_left, bisect.bisect_right, bisect.insort_left, bisect.insort_right,
)  # fmt: skip
def _ordered(f: Any, args: tuple[Any, ...]) -> Any:
    """The items of a heap or a sorted list are alike, so the first stands for them all."""
    first = args[0][:1] if args and type(args[0]) in (list, tuple) else args[:1]
    sample = [*first, *args[1:]]
    if not (need_hooks(sample) or any(map(callable, sample))):
        hand_over(*sample)
        return f
    return twin(_in_python(f.__module__.lstrip("_"))[f.__name__])
