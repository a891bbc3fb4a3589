"""The hooks on what an object holds: items, attributes, contexts, patterns and text."""

from __future__ import annotations

import operator
from collections import defaultdict, deque
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np

from npgrad.capture import backstop
from npgrad.capture.buffers import (
    ADOPTED,
    INERT,
    adopt,
    involved,
    is_tracked,
    pin_inputs,
    resolve,
    unshadow,
)
from npgrad.capture.callees import is_python_class
from npgrad.capture.calls import call
from npgrad.capture.comparisons import check_key
from npgrad.capture.compiled import call_compiled
from npgrad.capture.entering import (
    bound,
    entered_method,
    is_entered,
    owner_of_module,
    special_method,
)
from npgrad.capture.iteration import iterable
from npgrad.capture.leftovers import may_be_left_over
from npgrad.capture.operands import (
    BUILT_IN,
    CONTAINERS,
    GENERATORS,
    NUMERIC,
    Done,
    before_write,
    hand_over,
    use,
)
from npgrad.storage import read
from npgrad.tape import state
from npgrad.values import Value, is_array, plain_example

ndarray = np.ndarray
_DATA = NUMERIC | CONTAINERS | {ndarray}
_INDEXED = (dict, list, tuple, ndarray)  # Their subscripts read one item, and run no other code.


def shown(x: Any) -> Any:
    """A value in an f-string."""
    return x if type(x) in INERT else _Shown(x)


class _Shown:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __format__(self, spec: str) -> str:
        return call(format, self._value, spec)

    def __str__(self) -> str:
        return call(str, self._value)

    def __repr__(self) -> str:
        return call(repr, self._value)


def _selects_view(array: Any, index: Any) -> bool:
    items = index if type(index) is tuple else (index,)
    integers = 0
    for item in items:
        if isinstance(item, int | np.integer) and not isinstance(item, bool):
            integers += 1
        elif not (item is None or item is ... or type(item) is slice):
            return False
    return integers < len(items) or integers < array.ndim


def _traced_index(index: Any) -> Any:
    for item in index if type(index) is tuple else (index,):
        if type(item) is slice:
            pin_inputs(item)
    return resolve(index)


def load_item(container: Any, index: Any) -> tuple[Any, Any]:
    kind = type(container)
    if state.trace is not None:
        _tell_trace(container, index, "__getitem__")
        index = _traced_index(index) if ADOPTED and kind is not dict else index
    if kind in BUILT_IN:
        if ADOPTED and kind is dict and type(index) not in INERT:
            check_key(index)
        return index, container
    if kind is ndarray:
        if ADOPTED and not _selects_view(container, index):  # A view is found again by its address.
            shadow = resolve(container, depth=0)
            if shadow is not container:
                return None, Done(unshadow(read(shadow, index)))
        if state.trace is not None and container.dtype.kind in "fibcu" and is_tracked(index):
            return None, Done(read(container, index))
        return index, container
    if kind is np.flatiter and involved(container):
        return index, resolve(container.base).flat
    if method := entered_method(container, "__getitem__"):
        return None, Done(call(method, container, index))
    if isinstance(container, dict):
        return _with_default(container, index)
    backstop.note_unseen_read()
    return index, container


def _with_default(container: dict[Any, Any], key: Any) -> tuple[Any, Any]:
    """A dict's subclass makes a missing item by calling the user's code."""
    if key not in container:
        if missing := entered_method(container, "__missing__"):
            return None, Done(call(missing, container, key))
        if isinstance(container, defaultdict) and container.default_factory is not None:
            call(operator.setitem, container, key, call(container.default_factory))
    return key, container


def _tell_trace(container: Any, index: Any, method: str) -> None:
    if type(index) is int and type(container) in _INDEXED:
        return
    if entered_method(container, method) is None:
        is_read_whole = not (type(container) in BUILT_IN or isinstance(container, _INDEXED))
        use(container)
        hand_over(index, container if is_read_whole else None)


def store_item(value: Any, container: Any, index: Any) -> tuple[Any, Any, Any]:
    kind = type(container)
    if state.trace is not None:
        _tell_trace(container, index, "__setitem__")
        state.trace.observer.changes(container)
        index = index if kind is dict else _traced_index(index)
    if kind is list or kind is dict:
        if type(value) not in INERT and state.capture is not None and may_be_left_over(value):
            start = (
                index % len(container) if kind is list and type(index) is int and container else 0
            )
            state.capture.leftovers.note_container(container, start)
        return index, container, iterable(value) if type(index) is slice and kind is list else value
    if isinstance(container, Value):
        return index, container, resolve(value) if ADOPTED else value
    array = container.base if kind is np.flatiter else container
    if isinstance(array, ndarray) and not entered_method(container, "__setitem__"):
        if array.dtype.hasobject:
            pin_inputs(value)
            return index, container, value
        before_write(array)
        if type(value) not in INERT:
            value = resolve(value)
        if is_tracked(value) or (state.trace is not None and is_tracked(index)):
            target = adopt(array, value)
        else:
            target = resolve(array, depth=0) if ADOPTED else array
        if target is not array:
            container = target.flat if kind is np.flatiter else target
        return index, container, value
    if method := entered_method(container, "__setitem__"):
        call(method, container, index, value)
        return None, Done(), None
    if kind is memoryview:
        before_write(container)
    elif isinstance(container, dict | list | deque):
        if state.capture is not None and may_be_left_over(value):
            state.capture.leftovers.note_container(container)
    elif _copies_what_it_is_given(container):
        _store_in_opaque(container.__setitem__, index, value)
        return None, Done(), None
    else:
        hand_over(value)
    return index, container, value


def _copies_what_it_is_given(obj: Any) -> bool:
    return owner_of_module(type(obj).__module__) == "opaque" and not is_array(obj)


def _store_in_opaque(store: Any, key: Any, value: Any) -> None:
    if state.capture is not None:
        state.capture.loans.settle(copy=True)
    hand_over(value)
    call_compiled(store, key, value)


def load_attribute(obj: Any, name: str) -> Any:
    kind: Any = type(obj)
    if state.trace is not None and kind not in _DATA:
        state.trace.observer.reads_attribute(obj, name)
    if kind in BUILT_IN:
        return plain_example(obj) if name == "__class__" and isinstance(obj, Value) else obj
    if kind is ndarray:
        if name in ("data", "ctypes"):
            before_write(obj)
            return resolve(obj, depth=0)
        return obj
    if state.trace is not None and isinstance(obj, GENERATORS):
        state.trace.observer.changes(obj)
    if kind is super:
        return _through_super(obj, name)
    found = special_method(kind, name)
    if type(kind.__getattribute__) is FunctionType:
        return _through_getattribute(obj, name)
    if found is None:
        if fallback := entered_method(obj, "__getattr__"):
            try:
                return Done(kind.__getattribute__(obj, name))
            except AttributeError:
                pass  # Left here, so that it is not the context of what the fallback raises.
            return Done(call(fallback, obj, name))
    elif type(found) is property:
        if is_entered(found.fget):
            try:
                return Done(call(found.fget, obj))
            except AttributeError:
                if not hasattr(kind, "__getattr__"):
                    raise
                return Done(call(kind.__getattr__, obj, name))
        if is_python_class(kind):
            hand_over(obj)
    elif type(found) is cached_property:
        if is_entered(found.func) and name not in getattr(obj, "__dict__", (name,)):
            vars(obj)[name] = call(found.func, obj)
            _note_attribute(obj, name)
    elif type(found) is not FunctionType and (getter := entered_method(found, "__get__")):
        if hasattr(type(found), "__set__") or name not in getattr(obj, "__dict__", ()):
            return Done(call(getter, found, obj, kind))
    return obj


def load_super(f: Any, cls: Any, this: Any, written_out: bool, name: str) -> Any:
    """``super().name``, which is one instruction from Python 3.12."""
    return load_attribute(f(cls, this) if written_out or f is super else f(), name)


def _through_super(proxy: Any, name: str) -> Any:
    this = proxy.__self__
    if state.trace is not None:
        order = proxy.__self_class__.__mro__
        for base in order[order.index(proxy.__thisclass__) + 1 :]:
            state.trace.observer.reads_attribute(base, name)
    if this is not None and this is not proxy.__self_class__:
        found = getattr(super(proxy.__thisclass__, proxy.__self_class__), name, None)
        if type(found) is property and is_entered(found.fget):
            return Done(call(found.fget, this))
    return proxy


def _through_getattribute(obj: Any, name: str) -> Any:
    method = entered_method(obj, "__getattribute__")
    if method is None:
        return obj
    try:
        return Done(call(method, obj, name))
    except AttributeError:
        if special_method(type(obj), "__getattr__") is None:
            raise
    return Done(call(bound(obj, "__getattr__"), name))


def _note_attribute(obj: Any, name: str) -> None:
    if state.capture is not None:
        state.capture.leftovers.note_attribute(obj, name)


def store_attribute(value: Any, obj: Any, name: str) -> tuple[Any, Any]:
    if isinstance(obj, ndarray | Value) and name in ("real", "imag", "flat"):
        index, target, value = store_item(value, obj, ...)
        return target, value
    if isinstance(obj, ndarray):
        before_write(obj)  # Its shape or its dtype.
    if state.trace is not None:
        state.trace.observer.writes_attribute(obj, name)
    found = special_method(type(obj), name)
    if setter := entered_method(obj, "__setattr__"):
        call(setter, obj, name, value)
    elif type(found) is property and is_entered(found.fset):
        call(found.fset, obj, value)
    elif found is not None and (setter := entered_method(found, "__set__")):
        call(setter, found, obj, value)
    elif _copies_what_it_is_given(obj) and involved(value):
        _store_in_opaque(obj.__setattr__, name, value)
    else:
        if type(value) not in INERT and may_be_left_over(value):
            _note_attribute(obj, name)
        return obj, value
    return Done(), None


def context(manager: Any) -> Any:
    """The subject of a ``with``."""
    methods = [special_method(type(manager), name) for name in ("__enter__", "__exit__")]
    if None in methods or not any(map(is_entered, methods)):
        use(manager)
        return manager
    return _Context(manager)


class _Context:
    def __init__(self, manager: Any) -> None:
        self._enter, self._exit = bound(manager, "__enter__"), bound(manager, "__exit__")

    def __enter__(self) -> Any:
        return call(self._enter)

    def __exit__(self, *exception: Any) -> Any:
        return call(self._exit, *exception)


def touch_attribute(obj: Any, name: str) -> Any:
    """The object of a ``del obj.name``, or the module of a ``from module import name``."""
    if state.trace is not None:
        state.trace.observer.writes_attribute(obj, name)
    return obj


def mapping(obj: Any) -> Any:
    """The operand of ``**``."""
    if type(obj) is not dict:
        hand_over(obj)
    return obj


def delete_item(container: Any, index: Any) -> tuple[Any, Any]:
    if state.trace is not None:
        _tell_trace(container, index, "__delitem__")
    if type(container) in BUILT_IN or not (method := entered_method(container, "__delitem__")):
        return index, container
    return None, Done(call(method, container, index))


def match_class(subject: Any, cls: Any, names: Any, positional: int) -> tuple[Any, Any, Any]:
    """``case float(x):`` matches a tracked float, as ``isinstance`` does."""
    if names or positional:
        hand_over(subject)
    if (
        isinstance(subject, Value)
        and isinstance(cls, type)
        and isinstance(plain_example(subject), cls)
    ):
        return names, _MatchesItself if positional else object, subject
    return names, cls, subject


class _Anything(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return True


class _MatchesItself(float, metaclass=_Anything):
    """As for ``float``, a positional pattern gets the subject itself."""
