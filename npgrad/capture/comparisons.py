"""Adds hooks to the comparisons that compiled code makes, as in sorting, searching and heaps."""

from __future__ import annotations

import bisect
import builtins
import functools
import heapq
import importlib.util
import operator
import sys
from collections import deque
from typing import Any

import numpy as np

from npgrad.capture.call_hooks import COMPARING_METHODS, call, choose_for, entered
from npgrad.capture.context import context
from npgrad.capture.entered_functions import entered_method, with_hooks
from npgrad.capture.hook_support import hand_over
from npgrad.capture.shadow_buffers import INERT, may_be_tracked
from npgrad.core.values import Value

_NAMES = ("lt", "le", "gt", "ge", "eq", "ne")
_MAX_DEPTH = 4


def needs_hooks(item: Any, depth: int = _MAX_DEPTH) -> bool:
    """Return whether comparing an item may involve a tracked value, a buffer or the user's code."""
    kind = type(item)
    if kind in INERT:
        return False
    if kind not in (list, tuple, dict):
        if isinstance(item, Value | np.ndarray):
            return may_be_tracked(item)
        if any(entered_method(item, f"__{name}__") for name in _NAMES):
            return True
    if not isinstance(item, list | tuple | dict) or not depth:
        return False
    items = item.values() if isinstance(item, dict) else item
    return not INERT.issuperset(map(type, items)) and any(needs_hooks(x, depth - 1) for x in items)


def _is_searched_with_hooks(items: Any, item: Any) -> bool:
    """Return whether a search needs hooks. Only the end items are tested, to keep it quick."""
    if needs_hooks(item) or (len(items) and (needs_hooks(items[0]) or needs_hooks(items[-1]))):
        return True
    hand_over(item, items)
    return False


def _comparing(name: str) -> Any:
    compare = getattr(operator, name)

    def method(self: _Compared, other: Any) -> bool:
        other = other.item if type(other) is _Compared else other
        if name == "eq" and self.item is other:
            return True  # Python's containers take identical items to be equal.
        return is_true(call(compare, self.item, other))

    return method


def is_true(x: Any) -> bool:
    """Return ``bool(x)``, computed through the hook on truth tests."""
    return x if type(x) is bool else with_hooks(_test)(x)


def _test(x: Any) -> bool:
    return True if x else False


class _Compared:
    """An item whose comparisons run with hooks, whoever makes them."""

    __slots__ = ("item",)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparing, _NAMES)

    def __init__(self, item: Any) -> None:
        self.item = item


def is_in(item: Any, items: Any) -> bool | None:
    """Return ``item in items`` for a sequence, or ``None`` if the search needs no hooks."""
    if not _is_searched_with_hooks(items, item):
        return None
    return any(_Compared(other) == item for other in items)


def compare_containers(name: str, a: Any, b: Any) -> bool:
    """Compare two lists, tuples or dicts. Equal items count as ties only if all items are equal."""

    def compared(items: Any) -> Any:
        if isinstance(items, dict):
            return {key: _Compared(item) for key, item in items.items()}
        return list(map(_Compared, items))

    session, start = context.capture, context.count_ties()
    result = getattr(operator, name)(compared(a), compared(b))
    if session and (name not in ("eq", "ne") or result != (name == "eq")):
        session.dismiss_ties(start)
    return bool(result)


def sort_key(key: Any) -> Any:
    """Return a ``key=`` function that runs with hooks, as do the comparisons of its results."""

    def hooked(item: Any) -> Any:
        value = item if key is None else call(key, item)
        if isinstance(value, Value) or not needs_hooks(value):
            hand_over(value)
            return value
        return _Compared(value)

    return hooked


@choose_for(functools.cmp_to_key)
def _cmp_to_key(f: Any, args: tuple[Any, ...]) -> Any:
    return lambda mycmp: f(entered(mycmp))


def _sort(f: Any, args: tuple[Any, ...]) -> Any:
    return lambda *, key=None, reverse=False: f(key=sort_key(key), reverse=reverse)


def _search(f: Any, args: tuple[Any, ...]) -> Any:
    items = f.__self__
    if not args or not _is_searched_with_hooks(items, args[0]):
        return f

    def stand_in(item: Any, start: int = 0, stop: int = sys.maxsize, /) -> Any:
        matches = (i for i in range(len(items))[start:stop] if _Compared(items[i]) == item)
        if f.__name__ == "count":
            return sum(1 for _ in matches)
        position = next(matches, None)
        if position is None:
            base: Any = next(kind for kind in (list, tuple, deque) if isinstance(items, kind))
            return getattr(base(), f.__name__)(item)  # This raises Python's own error.
        if f.__name__ == "index":
            return position
        del items[position]
        return None

    return stand_in


COMPARING_METHODS.update(sort=_sort, index=_search, count=_search, remove=_search)


@functools.cache
def _in_python(module: str) -> dict[str, Any]:
    """Load the pure-Python version of a standard module, by hiding its compiled accelerator."""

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
    """Choose for ``heapq`` and ``bisect``. Their items are alike, so only the first is tested."""
    first = args[0][:1] if args and type(args[0]) in (list, tuple) else args[:1]
    sample = [*first, *args[1:]]
    if not (needs_hooks(sample) or any(map(callable, sample))):
        hand_over(*sample)
        return f
    return with_hooks(_in_python(f.__module__.lstrip("_"))[f.__name__])
