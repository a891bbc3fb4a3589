"""What captured code calls in place of those built-ins that would not follow a tracked value."""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import operator
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from npgrad.capture import hooks
from npgrad.capture.buffers import any_involved, involved, refused, resolve
from npgrad.capture.calls import call, choose_for, entered
from npgrad.capture.entering import is_entered, rewritten, special_method, twin
from npgrad.capture.numpy_calls import as_text, call_with_shadows
from npgrad.capture.tables import Labelled
from npgrad.capture.vectorize import call_vectorized
from npgrad.dispatch import as_array
from npgrad.protocols import call_function
from npgrad.tape import state
from npgrad.values import SCALAR_TYPES, Link, Value, link_of, wrap


@choose_for(len, id, range, slice, super, locals, globals, vars, dir, issubclass, callable, hasattr)
@choose_for(functools.partial, dict)
def _unchanged(f: Any, args: tuple[Any, ...]) -> Any:
    return f


@choose_for(isinstance)
def _isinstance(f: Any, args: tuple[Any, ...]) -> Any:
    if args and isinstance(args[0], Value):
        return lambda x, kinds: isinstance(x._data, kinds) or isinstance(x, kinds)
    if args and type(args[0]) is Labelled:
        return lambda x, kinds: isinstance(x._positions, kinds)
    return f


@choose_for(type)
def _type(f: Any, args: tuple[Any, ...]) -> Any:
    if len(args) == 1 and type(args[0]) is Labelled:
        return lambda x: type(x._positions)
    return (lambda x: type(x._data)) if len(args) == 1 and isinstance(args[0], Value) else f


@choose_for(getattr)
def _getattr(f: Any, args: tuple[Any, ...]) -> Any:
    def get(obj: Any, name: str, *default: Any) -> Any:
        try:
            return getattr(hooks.load_attribute(obj, name), name)
        except AttributeError:
            if not default:
                raise
            return default[0]

    return get if len(args) in (2, 3) and type(args[1]) is str else f


@choose_for(setattr)
def _setattr(f: Any, args: tuple[Any, ...]) -> Any:
    def set_(obj: Any, name: str, value: Any) -> None:
        obj, value = hooks.store_attribute(value, obj, name)
        setattr(obj, name, value)

    return set_ if len(args) == 3 and type(args[1]) is str else f


@choose_for(print, str, repr, format)
def _text(f: Any, args: tuple[Any, ...]) -> Any:
    if f is print and state.trace is not None:
        state.trace.abandon("it prints")
    return (lambda *a, **k: f(*as_text(a), **k)) if any_involved(args) else f


@choose_for(open, input)
def _reads_the_world(f: Any, args: tuple[Any, ...]) -> Any:
    if state.trace is not None:
        state.trace.abandon(f"it calls {f.__name__}")
    return f


_CONVERSIONS = {
    abs: "__abs__", round: "__round__", float: "__float__", complex: "__complex__", int: "__int__",
    bool: "__bool__", next: "__next__",
}  # fmt: skip


@choose_for(*_CONVERSIONS)
def _conversion(f: Any, args: tuple[Any, ...]) -> Any:
    if not args or (type(args[0]) in SCALAR_TYPES and f is not complex):
        return f
    method = special_method(type(args[0]), _CONVERSIONS[f])
    if is_entered(method) and (len(args) == 1 or f is round):
        return twin(method)
    if f is next or not any_involved(args):
        return f
    if f in (float, complex):
        return lambda *a, **k: call_function(f, resolve(a), resolve(k))
    return functools.partial(call_with_shadows, f)


def _iterating(iterables: slice, callback: int | None = None) -> Callable[..., Any]:
    """A chooser for a function that iterates over some arguments, and may call another."""

    def stand_in(f: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = list(args)
        arguments[iterables] = map(hooks.iterable, arguments[iterables])
        if callback is not None and callback < len(args):
            arguments[callback] = entered(args[callback])
        for name in kwargs.keys() & {"key", "func"}:
            kwargs[name] = entered(kwargs[name])
        return f(*arguments, **kwargs)

    def choose(f: Any, args: tuple[Any, ...]) -> Any:
        if callback is None and all(type(arg) in hooks.ITERATED_AS_IS for arg in args):
            return f
        return functools.partial(stand_in, f)

    return choose


_FIRST, _ALL, _REST = slice(1), slice(None), slice(1, None)
choose_for(list, tuple, set, frozenset, deque, sorted, enumerate, any, all)(_iterating(_FIRST))
choose_for(itertools.combinations, itertools.combinations_with_replacement)(_iterating(_FIRST))
choose_for(itertools.permutations, itertools.islice, itertools.cycle)(_iterating(_FIRST))
choose_for(itertools.pairwise, itertools.tee, itertools.groupby)(_iterating(_FIRST))
choose_for(zip, itertools.chain, itertools.product, itertools.zip_longest)(_iterating(_ALL))
choose_for(itertools.compress)(_iterating(_ALL))
choose_for(map, filter, itertools.starmap, itertools.filterfalse)(_iterating(_REST, 0))
choose_for(itertools.takewhile, itertools.dropwhile)(_iterating(_REST, 0))
choose_for(functools.reduce)(_iterating(slice(1, 2), 0))
choose_for(itertools.accumulate)(_iterating(_FIRST, 1))
_over_one = _iterating(_FIRST)


@choose_for(iter)
def _iter(f: Any, args: tuple[Any, ...]) -> Any:
    return _over_one(f, args) if len(args) == 1 and isinstance(args[0], np.ndarray) else f


@choose_for(reversed)
def _reversed(f: Any, args: tuple[Any, ...]) -> Any:
    if len(args) == 1 and type(args[0]) is np.ndarray and args[0].ndim:
        return lambda array: iter(hooks.iterable(array[::-1]))
    return f


@choose_for(min, max)
def _extremum(f: Any, args: tuple[Any, ...]) -> Any:
    def stand_in(*args: Any, key: Any = None, **kwargs: Any) -> Any:
        items = [hooks.iterable(args[0])] if len(args) == 1 else args
        return f(*items, key=entered(key) if key else resolve, **kwargs)

    return f if all(type(arg) in hooks.NUMERIC for arg in args) else stand_in


@choose_for(sum)
def _sum(f: Any, args: tuple[Any, ...]) -> Any:
    def stand_in(iterable: Any, /, start: Any = 0) -> Any:
        items = iter(hooks.iterable(iterable))
        numbers: list[Any] = []
        for item in items:
            if type(item) not in SCALAR_TYPES or type(start) not in SCALAR_TYPES:
                return twin(_add_up)(itertools.chain([item], items), sum(numbers, start))
            numbers.append(item)
        return sum(numbers, start)  # Python's own sum of floats is compensated.

    return stand_in


def _add_up(items: Any, total: Any) -> Any:
    for item in items:
        total = total + item
    return total


@choose_for(math.fsum, math.prod, math.dist, getattr(math, "sumprod", math.fsum))
def _over_iterables(f: Any, args: tuple[Any, ...]) -> Any:
    def stand_in(*iterables: Any, **kwargs: Any) -> Any:
        lists = tuple(list(hooks.iterable(items)) for items in iterables)
        if involved(lists) or involved(kwargs):
            return call_function(f, resolve(lists), kwargs)
        return f(*lists, **kwargs)

    return stand_in


@choose_for(np.fromiter)
def _fromiter(f: Any, args: tuple[Any, ...]) -> Any:
    def stand_in(iter: Any, dtype: Any, count: int = -1, **kwargs: Any) -> Any:
        items = list(itertools.islice(hooks.iterable(iter), None if count < 0 else count))
        if len(items) >= count and involved(items):
            return as_array(resolve(items)).astype(np.dtype(dtype).base)
        return f(items, dtype, count, **kwargs)

    return stand_in


def _set_item(container: Any, index: Any, value: Any) -> None:
    container[index] = value


@functools.cache
def _operator(source: str) -> FunctionType:
    scope: dict[str, Any] = {}
    exec(f"def apply(a, b=None):\n    {source}", scope)
    return scope["apply"]


_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip
_OPERATORS: dict[Any, Any] = {operator.getitem: "return a[b]", operator.neg: "return -a"}
for _name, _symbol in _SYMBOLS.items():
    _OPERATORS[getattr(operator, _name)] = f"return a {_symbol} b"
    if hasattr(operator, f"i{_name}"):
        _OPERATORS[getattr(operator, f"i{_name}")] = f"a {_symbol}= b; return a"


@choose_for(*_OPERATORS, operator.setitem, pow)
def _as_bytecode(f: Any, args: tuple[Any, ...]) -> Any:
    """The ``operator`` module, through the hooks on the operators themselves."""
    if all(type(arg) in hooks.NUMERIC for arg in args) or (f is pow and len(args) != 2):
        return f
    if f is operator.setitem:
        return twin(_set_item)
    return twin(_operator(_OPERATORS[operator.pow if f is pow else f]))


@choose_for(eval, exec)
def _evaluate(f: Any, args: tuple[Any, ...]) -> Any:
    caller = sys._getframe(2)

    def stand_in(source: Any, /, globals: Any = None, locals: Any = None, **kwargs: Any) -> Any:
        if not isinstance(source, CodeType):
            text = source.strip() if f is eval else source
            source = builtins.compile(text, "<string>", f.__name__, dont_inherit=True)
        if globals is None:
            globals, locals = caller.f_globals, caller.f_locals if locals is None else locals
        return f(rewritten(source), globals, locals, **kwargs)

    return stand_in


@choose_for(ThreadPoolExecutor.submit, Executor.map)
def _in_a_thread(f: Any, args: tuple[Any, ...]) -> Any:
    """Work that is handed to a thread pool belongs to the same captured call."""
    if not isinstance(args[0], ThreadPoolExecutor):
        return f
    context = state.capture, state.transforms, state.trace, state.recording

    def work(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = state.capture, state.transforms, state.trace, state.recording
        state.capture, state.transforms, state.trace, state.recording = context
        try:
            return call(fn, *args, **kwargs)
        finally:
            state.capture, state.transforms, state.trace, state.recording = before

    def stand_in(pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = map(hooks.iterable, args) if f is Executor.map else args
        return f(pool, functools.partial(work, fn), *arguments, **kwargs)

    return stand_in


@choose_for(np.vectorize.__call__)
def _vectorize(f: Any, args: tuple[Any, ...]) -> Any:
    return call_vectorized if callable(getattr(args[0], "pyfunc", None)) else f


@choose_for(as_strided)
def _as_strided(f: Any, args: tuple[Any, ...]) -> Any:
    """A view of a plain buffer is found by its address; that of an ``Array`` needs a handle."""

    def stand_in(x: Any, *args: Any, **kwargs: Any) -> Any:
        x = as_array(x)
        view = f(x._data, *args, **kwargs)
        if not view.size:
            return view
        link = link_of(x)
        root = link.storage.data
        (low, high), (first, last) = byte_bounds(root), byte_bounds(view)
        dense = high - low == root.nbytes
        if not dense or first < low or last > high or any(n % root.itemsize for n in view.strides):
            raise refused("as_strided reached memory other than the elements of a tracked array")
        handle = wrap(view)
        handle._link = Link(link.storage, link.detached)
        handle._link.version = -1  # It gets its nodes when it is first read.
        return handle

    return stand_in if args and isinstance(args[0], Value) else f
