"""The hooks on operators, subscripts, attributes, iteration and truth tests.

Each gets the operands of one instruction and returns those to use, last first. Where the
instruction cannot do the work itself, the hook does it and returns a ``_Done`` for it to act on.
"""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from npgrad import array as _array  # noqa: F401 - fills HOST_CLASSES
from npgrad.capture import tables
from npgrad.capture.buffers import ADOPTED, INERT, adopt, involved, is_tracked, resolve, unshadow
from npgrad.capture.calls import call
from npgrad.capture.compiled import call_compiled
from npgrad.capture.entering import is_entered, special_method
from npgrad.capture.numpy_calls import as_text
from npgrad.dispatch import as_operand, holds_duck
from npgrad.storage import read
from npgrad.tape import state
from npgrad.values import HOST_CLASSES, SCALAR_TYPES, Value, is_array, raw

ndarray = np.ndarray
NUMERIC = frozenset(SCALAR_TYPES | HOST_CLASSES)
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset, deque, str, bytes, range})
_BUILT_IN = NUMERIC | _CONTAINERS | INERT | {ModuleType, FunctionType, GeneratorType}
ITERATED_AS_IS = _BUILT_IN - {FunctionType, type}
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


class _Done:
    """An operand on which any operation gives the result that a hook has already computed."""

    __slots__ = ("result",)

    def __init__(self, result: Any = None) -> None:
        object.__setattr__(self, "result", result)

    def _give(self, *ignored: Any) -> Any:
        return object.__getattribute__(self, "result")

    __getattribute__ = __setattr__ = __getitem__ = __setitem__ = __contains__ = _give
    __neg__ = __pos__ = __invert__ = _give


for _name in (*_ARITHMETIC, *_MIRRORED):
    setattr(_Done, f"__{_name}__", vars(_Done)["_give"])


def _entered_method(obj: Any, name: str) -> Any:
    """A special method of the user's, or ``None``."""
    method = special_method(type(obj), name)
    return method if is_entered(method) else None


def _before_write(array: Any) -> None:
    if state.capture is not None:
        state.capture.before_write(array)


@cache
def binary(name: str, in_place: bool) -> Callable[[Any, Any], tuple[Any, Any]]:
    """The hook for one operator or comparison."""

    def hook(a: Any, b: Any) -> tuple[Any, Any]:
        if type(a) in NUMERIC and type(b) in NUMERIC:
            return b, a
        return _operands(a, b, name, in_place)

    return hook


def _operands(a: Any, b: Any, name: str, in_place: bool) -> tuple[Any, Any]:
    left, right = type(a), type(b)
    if left is str and name == "mod":
        return as_text(b), a
    if left in _CONTAINERS and right is not ndarray and right in _BUILT_IN:
        if in_place and left is list and state.capture is not None and involved(b):
            state.capture.leftovers.note_container(a, len(a))
        return b, a
    if not (left is ndarray or left in _BUILT_IN) or not (right is ndarray or right in _BUILT_IN):
        if tables.is_table(a) and involved(b):
            return resolve(b, depth=0), tables.Labelled.of(a)
        if tables.is_table(b) and involved(a) and not in_place:
            return tables.Labelled.of(b), resolve(a, depth=0)
        if right is tables.Labelled and in_place and is_array(raw(a)):
            b = b.values
        elif (done := _by_methods(a, b, name, in_place)) is not None:
            return None, done
    if in_place and left is list:
        return iterable(b) if name == "add" else b, a
    b = _as_operand(b, a)
    if in_place and isinstance(a, ndarray):
        _before_write(a)
        target = adopt(a) if is_tracked(b) else resolve(a, depth=0)
        if target is not a:
            getattr(operator, f"__i{name}__")(target, b)
            return None, _Done(a)
        return b, a
    return b, _as_operand(a, b)


def _as_operand(x: Any, other: Any) -> Any:
    if isinstance(x, ndarray):
        return resolve(x, depth=isinstance(other, Value)) if ADOPTED or x.dtype.hasobject else x
    if type(x) in (list, tuple) and isinstance(other, ndarray | np.floating | Value):
        x = resolve(x)
        return as_operand(x) if holds_duck(x) and not isinstance(other, Value) else x
    return x


def _by_methods(a: Any, b: Any, name: str, in_place: bool) -> _Done | None:
    """Python's rules for an operator, if they lead to a method that capture enters."""
    reflected = f"__{_MIRRORED.get(name, 'r' + name)}__"
    attempts = [(a, f"__{name}__", b)]
    if type(a) is not type(b) or name in _MIRRORED:
        overrides = name in _MIRRORED or (
            special_method(type(b), reflected) is not special_method(type(a), reflected)
        )
        subclass = type(a) is not type(b) and isinstance(b, type(a)) and overrides
        attempts.insert(0 if subclass or type(a) in _CONTAINERS else 1, (b, reflected, a))
    if in_place:
        attempts.insert(0, (a, f"__i{name}__", b))
    if not any(_entered_method(this, method) for this, method, _ in attempts):
        return None
    for this, method_name, other in attempts:
        if (method := special_method(type(this), method_name)) is not None:
            bound = (
                method.__get__(this, type(this)) if this is not None else getattr(None, method_name)
            )
            if (result := call(bound, other)) is not NotImplemented:
                return _Done(result)
    if name in ("eq", "ne"):
        return _Done((a is b) == (name == "eq"))
    raise TypeError(
        f"unsupported operand type(s) for __{name}__: {type(a).__name__!r} and {type(b).__name__!r}"
    )


def unary(x: Any, name: str) -> Any:
    if type(x) in _BUILT_IN:
        return x
    method = _entered_method(x, name)
    return _Done(call(method, x)) if method else resolve(x, depth=0)


def truth(x: Any) -> Any:
    if type(x) in _BUILT_IN:
        return x
    method = _entered_method(x, "__bool__")
    return call(method, x) if method else resolve(x, depth=0)


def contains(item: Any, container: Any) -> tuple[Any, Any]:
    if type(container) in _BUILT_IN:
        return container, item
    method = _entered_method(container, "__contains__")
    return _Done(call(method, container, item)) if method else resolve(container, depth=0), item


def shown(x: Any) -> Any:
    """A value in an f-string."""
    return x if type(x) in INERT else as_text(x)


def _selects_view(array: Any, index: Any) -> bool:
    items = index if type(index) is tuple else (index,)
    integers = 0
    for item in items:
        if isinstance(item, int | np.integer) and not isinstance(item, bool):
            integers += 1
        elif not (item is None or item is ... or type(item) is slice):
            return False
    return integers < len(items) or integers < array.ndim


def load_item(container: Any, index: Any) -> tuple[Any, Any]:
    kind = type(container)
    if kind in _BUILT_IN:
        return index, container
    if kind is ndarray:
        if ADOPTED and not _selects_view(container, index):  # A view is found again by its address.
            shadow = resolve(container, depth=0)
            if shadow is not container:
                return None, _Done(unshadow(read(shadow, index)))
        if state.trace is not None and container.dtype.kind in "fibcu" and is_tracked(index):
            return None, _Done(read(container, index))
        return index, container
    if kind is np.flatiter and involved(container):
        return index, resolve(container.base).flat
    method = _entered_method(container, "__getitem__")
    return (None, _Done(call(method, container, index))) if method else (index, container)


def store_item(value: Any, container: Any, index: Any) -> tuple[Any, Any, Any]:
    kind = type(container)
    if kind is list or kind is dict:
        if type(value) not in INERT and state.capture is not None and involved(value):
            start = (
                index % len(container) if kind is list and type(index) is int and container else 0
            )
            state.capture.leftovers.note_container(container, start)
        return index, container, iterable(value) if type(index) is slice else value
    if isinstance(container, Value):
        return index, container, resolve(value) if ADOPTED else value
    array = container.base if kind is np.flatiter else container
    if isinstance(array, ndarray) and not _entered_method(container, "__setitem__"):
        if array.dtype.hasobject:
            return index, container, value
        _before_write(array)
        if type(value) not in INERT:
            value = resolve(value)
        if is_tracked(value) or (state.trace is not None and is_tracked(index)):
            target = adopt(array)
        else:
            target = resolve(array, depth=0) if ADOPTED else array
        if target is not array:
            container = target.flat if kind is np.flatiter else target
        return index, container, value
    if method := _entered_method(container, "__setitem__"):
        call(method, container, index, value)
        return None, _Done(), None
    if type(container).__module__.startswith("pandas"):
        if state.capture is not None:
            state.capture.loans.settle(copy=True)
        call_compiled(container.__setitem__, index, value)
        return None, _Done(), None
    return index, container, value


def load_attribute(obj: Any, name: str) -> Any:
    kind: Any = type(obj)
    if kind in _BUILT_IN:
        return obj._data if name == "__class__" and kind in HOST_CLASSES else obj
    if kind is ndarray:
        return resolve(obj, depth=0) if ADOPTED and name in ("data", "ctypes") else obj
    found = special_method(kind, name)
    if found is None:
        if fallback := _entered_method(obj, "__getattr__"):
            try:
                return _Done(kind.__getattribute__(obj, name))
            except AttributeError:
                return _Done(call(fallback, obj, name))
    elif type(found) is property:
        if is_entered(found.fget):
            try:
                return _Done(call(found.fget, obj))
            except AttributeError:
                if not hasattr(kind, "__getattr__"):
                    raise
                return _Done(call(kind.__getattr__, obj, name))
    elif type(found) is cached_property:
        if is_entered(found.func) and name not in getattr(obj, "__dict__", (name,)):
            vars(obj)[name] = call(found.func, obj)
            _note_attribute(obj, name)
    elif type(found) is not FunctionType and (getter := _entered_method(found, "__get__")):
        if hasattr(type(found), "__set__") or name not in getattr(obj, "__dict__", ()):
            return _Done(call(getter, found, obj, kind))
    return obj


def _note_attribute(obj: Any, name: str) -> None:
    if state.capture is not None:
        state.capture.leftovers.note_attribute(obj, name)


def store_attribute(value: Any, obj: Any, name: str) -> tuple[Any, Any]:
    if isinstance(obj, ndarray | Value) and name in ("real", "imag", "flat"):
        index, target, value = store_item(value, obj, ...)
        return target, value
    found = special_method(type(obj), name)
    if setter := _entered_method(obj, "__setattr__"):
        call(setter, obj, name, value)
    elif type(found) is property and is_entered(found.fset):
        call(found.fset, obj, value)
    elif found is not None and (setter := _entered_method(found, "__set__")):
        call(setter, found, obj, value)
    else:
        if type(value) not in INERT and involved(value, 2):
            _note_attribute(obj, name)
        return obj, value
    return _Done(), None


def iterable(obj: Any) -> Any:
    kind = type(obj)
    if kind in _BUILT_IN:
        return obj
    if kind is ndarray:
        return _elements(obj) if obj.ndim == 1 and obj.dtype.kind in "fc" else obj
    if kind is np.flatiter:
        return resolve(obj)
    if method := _entered_method(obj, "__iter__"):
        obj = call(method, obj)
        step = _entered_method(obj, "__next__")
        return _steps(obj, step) if step else obj
    if not hasattr(kind, "__iter__") and (method := _entered_method(obj, "__getitem__")):
        return _items(obj, method)
    return obj


def _elements(array: Any) -> Iterator[Any]:
    """The elements of a buffer, which may be adopted while the loop runs."""
    for i, element in enumerate(array):
        yield element if element == element or not ADOPTED else resolve(array)[i]


def _steps(iterator: Any, step: Any) -> Iterator[Any]:
    while True:
        try:
            item = call(step, iterator)
        except StopIteration:
            return
        yield item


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
    return tuple(iterable(args)) if can_iterate else args


def match_class(subject: Any, cls: Any, names: Any, positional: int) -> tuple[Any, Any, Any]:
    """``case float(x):`` matches a tracked float, as ``isinstance`` does."""
    if isinstance(subject, Value) and isinstance(cls, type) and isinstance(subject._data, cls):
        return names, _MatchesItself if positional else object, subject
    return names, cls, subject


class _Anything(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return True


class _MatchesItself(float, metaclass=_Anything):
    """As for ``float``, a positional pattern gets the subject itself."""
