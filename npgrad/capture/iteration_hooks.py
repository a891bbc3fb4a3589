"""The hook on iteration, and the built-ins that iterate over their arguments."""

from __future__ import annotations

import copy
import functools
import gc
import itertools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator, MappingView
from types import FunctionType, GeneratorType
from typing import Any

import numpy as np

from npgrad.capture import nan_backstop, python_loops, tie_detection
from npgrad.capture.array_likes import as_numbers
from npgrad.capture.call_hooks import call, choose_for, entered
from npgrad.capture.comparisons import is_true, sort_key
from npgrad.capture.context import context
from npgrad.capture.entered_functions import (
    bound,
    entered_method,
    global_names,
    has_hooks,
    special_method,
    with_hooks_for_caller,
)
from npgrad.capture.hook_support import BUILT_IN, NUMERIC, hand_over, use
from npgrad.capture.loop_hooks import drained, feeding, is_long_input
from npgrad.capture.shadow_buffers import SHADOWED, find, guard_inputs, may_be_tracked, resolve
from npgrad.core.operands import as_array
from npgrad.core.values import SCALAR_TYPES
from npgrad.errors import LIBRARY_FOLDERS
from npgrad.memory.elements import Elements
from npgrad.numpy_api.protocols import call_function

ndarray = np.ndarray
ITERATED_AS_IS = BUILT_IN - {FunctionType, GeneratorType, type}
_HOLD_THEIR_ITEMS = (list, tuple, dict, set, deque, MappingView, type)
_WRAPPERS = ("builtins", "itertools", "collections", "_collections")


def iterable(obj: Any) -> Any:
    kind = type(obj)
    use(obj)
    if kind in BUILT_IN:
        if kind is GeneratorType:
            _before_steps(obj)
        return obj
    if kind is ndarray:
        if SHADOWED and obj.ndim == 1 and (shadowed := find(obj)) and shadowed.is_input:
            if obj.dtype.kind in "fc" or shadowed.storage.version:
                return shadowed.shadow(obj)
            guard_inputs(obj)  # Its elements are probably indices, which are best constant.
        return iter(_Elements(obj)) if obj.ndim == 1 and obj.dtype.kind in "fc" else obj
    if kind is np.flatiter:
        return resolve(obj)
    if method := entered_method(obj, "__iter__"):
        obj = _iterator(method, obj)
        return _Steps(obj) if entered_method(obj, "__next__") else obj
    if isinstance(obj, ndarray) and may_be_tracked(obj):
        return call(bound(obj, "__iter__"))
    if not hasattr(kind, "__iter__") and (method := entered_method(obj, "__getitem__")):
        return _items(obj, method)
    if not isinstance(obj, _HOLD_THEIR_ITEMS):
        hand_over(obj)
        _before_steps(obj)
    return obj


def _before_steps(iterator: Any) -> None:
    """Prepare for an iterator without hooks, which may overwrite the array that it last gave."""
    if context.capture is not None and _steps_without_hooks(iterator):
        context.capture.borrowed.stop()
        nan_backstop.note_hookless_code()
        if SHADOWED and (frame := getattr(iterator, "gi_frame", None)) is not None:
            named = [frame.f_globals.get(name) for name in global_names(frame.f_code)]
            nan_backstop.refuse_hidden_buffers(iterator, [*frame.f_locals.values(), *named], True)


def _steps_without_hooks(obj: Any, depth: int = 4) -> bool:
    if type(obj) is GeneratorType:
        is_ours = obj.gi_code.co_filename.startswith(LIBRARY_FOLDERS[0])
        return not (is_ours or has_hooks(obj.gi_code))
    if type(obj) is tuple or (hasattr(type(obj), "__next__") and type(obj).__module__ in _WRAPPERS):
        # Only the garbage collector can tell what zip or map is wrapped around.
        parts = gc.get_referents(obj)[:8] if depth else ()
        return any(type(x) is FunctionType or _steps_without_hooks(x, depth - 1) for x in parts)
    return hasattr(type(obj), "__next__") and type(obj) is not _Steps


class _Elements(Elements):
    """The elements of a plain buffer, which may become shadowed while the loop runs."""

    __slots__ = ()

    def __getitem__(self, i: int) -> Any:
        element = self.array[i]
        return element if element == element or not SHADOWED else resolve(self.array)[i]


def _iterator(method: Any, obj: Any) -> Any:
    iterator = call(method, obj)
    if special_method(type(iterator), "__next__") is None:
        raise TypeError(f"iter() returned non-iterator of type {type(iterator).__name__!r}")
    return iterator


class _Steps:
    """Advances a user's iterator under capture, and forwards other methods for ``yield from``."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> _Steps:
        return self

    def __next__(self) -> Any:
        return call(next, self._iterator)

    def __getattr__(self, name: str) -> Any:
        return entered(getattr(object.__getattribute__(self, "_iterator"), name))


def _items(obj: Any, getitem: Any) -> Iterator[Any]:
    for i in itertools.count():
        try:
            item = call(getitem, obj, i)
        except (IndexError, StopIteration):
            return
        yield item


def star_arguments(args: Any) -> Any:
    if type(args) is tuple:
        return args
    can_iterate = hasattr(type(args), "__iter__") or hasattr(type(args), "__getitem__")
    return tuple(drained(iterable(args))) if can_iterate else args


def _iterating(iterables: slice, callback: int | None = None) -> Callable[..., Any]:
    """Return a chooser for a function that iterates over some arguments and may call another."""

    def stand_in(f: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = list(args)
        arguments[iterables] = map(iterable, arguments[iterables])
        if callback is not None and callback < len(args):
            arguments[callback] = entered(args[callback])
        for name in kwargs.keys() & {"key", "func"}:
            kwargs[name] = entered(kwargs[name])
        return f(*arguments, **kwargs)

    def choose(f: Any, args: tuple[Any, ...]) -> Any:
        if callback is None and all(type(arg) in ITERATED_AS_IS for arg in args):
            return f
        return functools.partial(stand_in, f)

    return choose


_FIRST, _ALL, _REST = slice(1), slice(None), slice(1, None)
choose_for(deque, enumerate)(_iterating(_FIRST))
choose_for(itertools.combinations, itertools.combinations_with_replacement)(_iterating(_FIRST))
choose_for(itertools.permutations, itertools.islice, itertools.cycle)(_iterating(_FIRST))
choose_for(itertools.pairwise, itertools.tee, getattr(itertools, "batched", tuple))(
    _iterating(_FIRST)
)
choose_for(zip, itertools.chain, itertools.product, itertools.zip_longest)(_iterating(_ALL))
choose_for(map, itertools.starmap)(_iterating(_REST, 0))
choose_for(functools.reduce)(_iterating(slice(1, 2), 0))
choose_for(itertools.accumulate, itertools.groupby)(_iterating(_FIRST, 1))
_over_one = _iterating(_FIRST)


@choose_for(list, tuple)
def _collects(f: Any, args: tuple[Any, ...]) -> Any:
    if len(args) == 1 and type(args[0]) is GeneratorType:
        return lambda *args, **kwargs: f(*map(drained, map(iterable, args)), **kwargs)
    if len(args) == 1 and type(args[0]) is map and f is list:
        return with_hooks_for_caller(python_loops.list_)
    return _over_one(f, args)


@choose_for(any, all)
def _any_or_all(f: Any, args: tuple[Any, ...]) -> Any:
    if len(args) != 1:
        return f
    tie_detection.note_builtin_reduction(f, args[0])
    if type(args[0]) is GeneratorType and is_long_input(args):
        return with_hooks_for_caller(python_loops.any_ if f is any else python_loops.all_)
    return lambda items: f(x if type(x) in BUILT_IN else is_true(x) for x in iterable(items))


def _passes(test: Any, item: Any) -> bool:
    return is_true(item if test is None else call(test, item))


@choose_for(filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile)
def _selects(f: Any, args: tuple[Any, ...]) -> Any:
    if len(args) != 2:
        return f
    return lambda test, items, /: f(functools.partial(_passes, test), iterable(items))


@choose_for(itertools.compress)
def _compress(f: Any, args: tuple[Any, ...]) -> Any:
    passes = functools.partial(_passes, None)
    return lambda data, selectors: f(iterable(data), map(passes, iterable(selectors)))


@choose_for(iter)
def _iter(f: Any, args: tuple[Any, ...]) -> Any:
    if len(args) != 1:
        return (lambda step, end: f(entered(step), end)) if len(args) == 2 else f
    if method := entered_method(args[0], "__iter__"):
        return functools.partial(_iterator, method)
    return _over_one(f, args)


@choose_for(next)
def _next(f: Any, args: tuple[Any, ...]) -> Any:
    if not args:
        return f
    if type(args[0]) is np.flatiter:
        guard_inputs(args[0].base)
    method = entered_method(args[0], "__next__")
    if method is None:
        _before_steps(args[0])
        return f
    return entered(method) if len(args) == 1 else lambda it, *default: f(_Steps(it), *default)


@choose_for(reversed)
def _reversed(f: Any, args: tuple[Any, ...]) -> Any:
    if len(args) == 1 and isinstance(args[0], ndarray) and args[0].ndim:
        return lambda array: iter(iterable(call(operator.getitem, array, slice(None, None, -1))))
    return f


@choose_for(sorted)
def _sorted(f: Any, args: tuple[Any, ...]) -> Any:
    def stand_in(items: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
        return f(list(drained(iterable(items))), key=sort_key(key), reverse=reverse)

    return stand_in if args else f


@choose_for(min, max)
def _extremum(f: Any, args: tuple[Any, ...]) -> Any:
    def stand_in(*args: Any, key: Any = None, **kwargs: Any) -> Any:
        items = [iterable(args[0])] if len(args) == 1 else args
        kind = type(args[0]) if len(args) == 1 and key is None and not kwargs else None
        if (kind is GeneratorType or (kind is list and may_be_tracked(args[0]))) and is_long_input(
            args
        ):
            rest = iter(items[0])
            for first in rest:
                return with_hooks_for_caller(python_loops.reduce)(f, rest, first)
        return f(*items, key=sort_key(key), **kwargs)

    return f if all(type(arg) in NUMERIC for arg in args) else stand_in


@choose_for(sum)
def _sum(f: Any, args: tuple[Any, ...]) -> Any:
    def stand_in(terms: Any, /, start: Any = 0) -> Any:
        items, rest = iter(iterable(terms)), []

        def numbers() -> Iterator[Any]:
            for item in items:
                if type(item) not in SCALAR_TYPES or type(start) not in SCALAR_TYPES:
                    rest.append(item)
                    return
                yield item

        def add_up() -> Any:
            total = sum(numbers(), start)  # Python's own sum of floats is compensated.
            if not rest:
                return total
            return with_hooks_for_caller(python_loops.sum_)(
                items, call(operator.add, total, rest[0])
            )

        if type(items) is not GeneratorType:
            return add_up()
        compiled = {"total": 0}
        with feeding(items, compiled):
            total = add_up()
        is_unused = type(compiled["total"]) is int and not compiled["total"]
        return total if is_unused else call(operator.add, total, compiled["total"])

    return stand_in if args else f


@choose_for(math.fsum, math.prod, math.dist, getattr(math, "sumprod", math.fsum))
def _over_iterables(f: Any, args: tuple[Any, ...]) -> Any:
    def stand_in(*iterables: Any, **kwargs: Any) -> Any:
        lists = tuple(list(drained(iterable(items))) for items in iterables)
        if may_be_tracked(lists) or may_be_tracked(kwargs):
            return call_function(f, tuple(map(as_numbers, lists)), kwargs)
        return f(*lists, **kwargs)

    return stand_in


@choose_for(np.fromiter)
def _fromiter(f: Any, args: tuple[Any, ...]) -> Any:
    def stand_in(iter: Any, dtype: Any, count: int = -1, **kwargs: Any) -> Any:
        is_drained = count < 0 and not np.dtype(dtype).shape
        source = drained(iterable(iter)) if is_drained else iterable(iter)
        taken = itertools.islice(source, None if count < 0 else count)
        # A generator of rows may reuse its buffer.
        items = [call(copy.copy, row) for row in taken] if np.dtype(dtype).shape else list(taken)
        if len(items) >= count and may_be_tracked(items):
            return as_array(as_numbers(items)).astype(np.dtype(dtype).base)
        return f(items, dtype, count, **kwargs)

    return stand_in
