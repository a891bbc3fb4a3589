"""The hooks on subscripts, ``with`` statements, ``match`` patterns and f-strings."""

from __future__ import annotations

import operator
import threading
from collections import defaultdict, deque
from typing import Any

import numpy as np

from npgrad.capture import nan_backstop
from npgrad.capture.array_likes import as_number, as_numbers, is_other_array
from npgrad.capture.cache_keys import is_tracked_key
from npgrad.capture.call_hooks import call
from npgrad.capture.cleanup import may_be_left_over
from npgrad.capture.context import context, running_session
from npgrad.capture.dict_keys import as_key
from npgrad.capture.entered_functions import (
    bound,
    entered_method,
    is_entered,
    is_installed,
    owner_of_module,
    special_method,
)
from npgrad.capture.hook_support import BUILT_IN, NUMERIC, Done, before_write, hand_over, use
from npgrad.capture.iteration_hooks import iterable
from npgrad.capture.numpy_calls import as_text
from npgrad.capture.shadow_buffers import (
    INERT,
    SHADOWED,
    guard_inputs,
    is_tracked,
    may_be_tracked,
    resolve,
    shadow_for_write,
    unshadow,
)
from npgrad.core.operands import as_array
from npgrad.core.values import Value, is_array, plain_example, raw
from npgrad.errors import user_site
from npgrad.memory.indexing import read

ndarray = np.ndarray
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_ARRAYS = NUMERIC | {ndarray}
_INDEXED = (dict, list, tuple, ndarray)  # Subscripting these reads one item and runs no other code.


def shown(x: Any) -> Any:
    """Prepare a value for an f-string, so that it is formatted with hooks."""
    return x if type(x) in INERT else _Shown(x)


def shown_in_part(x: Any) -> Any:
    """Prepare a value for an f-string with a format specification.

    A specification may truncate a string, after which a trace could no longer recognise it.
    """
    if type(x) is str:
        use(x)
    return x if type(x) in INERT else _Shown(x)


def shown_converted_in_part(x: Any) -> Any:
    """Prepare a value with both a conversion, such as ``!r``, and a format specification.

    Before Python 3.13, one instruction applies both.
    """
    hand_over(x)
    return as_text(x)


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
        if isinstance(item, (int, np.integer)) and not isinstance(item, bool):
            integers += 1
        elif not (item is None or item is ... or type(item) is slice):
            return False
    return integers < len(items) or integers < array.ndim


def _traced_index(index: Any) -> Any:
    for item in index if type(index) is tuple else (index,):
        if type(item) is slice:
            guard_inputs(item)
    return resolve(index)


def _is_cache(container: Any, key: Any, method: str) -> bool:
    return (
        isinstance(container, dict)
        and is_tracked_key(key)
        and not entered_method(container, method)
    )


def load_item(container: Any, index: Any) -> tuple[Any, Any]:
    kind = type(container)
    if (
        type(index) not in INERT
        and kind not in _ARRAYS
        and _is_cache(container, index, "__getitem__")
    ):
        index = running_session().cache_keys.look_up(container, index)
    if context.trace is not None:
        _tell_trace(container, index, "__getitem__")
        index = _traced_index(index) if SHADOWED and kind is not dict else index
    if kind in BUILT_IN:
        if SHADOWED and kind is dict and type(index) not in INERT and context.trace is None:
            as_key(index)
        elif kind is type and (method := _class_getitem(container)):
            return None, Done(call(method, container, index))
        return index, container
    if kind is ndarray:
        # A view needs no shadow yet, since it is resolved by its address when it is used.
        if SHADOWED and not _selects_view(container, index):
            shadow = resolve(container, depth=0)
            if shadow is not container:
                return None, Done(unshadow(read(shadow, index)))
        if context.trace is not None and container.dtype.kind in "fibcu" and is_tracked(index):
            return None, Done(read(container, index))
        return index, container
    if kind is np.flatiter and may_be_tracked(container):
        return index, as_numbers(container.base).flat
    if method := entered_method(container, "__getitem__"):
        return None, Done(call(method, container, index))
    if isinstance(container, ndarray) and (may_be_tracked(container) or is_tracked(index)):
        return None, Done(call(bound(container, "__getitem__"), index))
    if isinstance(container, dict):
        return _with_default(container, index)
    nan_backstop.note_hookless_code()
    return index, container


def _class_getitem(cls: type) -> Any:
    method = getattr(special_method(cls, "__class_getitem__"), "__func__", None)
    return method if is_entered(method) else None


def _with_default(container: dict[Any, Any], key: Any) -> tuple[Any, Any]:
    """Look up a key in a dict subclass, running the code that makes a missing item with hooks."""
    if not dict.__contains__(container, key):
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
        (as_key if isinstance(container, dict) else hand_over)(index)
        hand_over(container if is_read_whole else None)


def _assigned(array: Any, index: Any, value: Any) -> Any:
    """Return the numbers that NumPy takes from an assigned value. One element takes a float."""
    if not is_other_array(value):
        return as_numbers(value)
    items = index if type(index) is tuple else (index,)
    is_element = all(isinstance(raw(i), int | np.integer) for i in items)
    is_element &= len(items) == getattr(array, "ndim", 1)
    return as_number(value) if is_element else as_numbers(value)


def store_item(value: Any, container: Any, index: Any) -> tuple[Any, Any, Any]:
    kind = type(container)
    if (
        type(index) not in INERT
        and kind not in _ARRAYS
        and _is_cache(container, index, "__setitem__")
    ):
        index = running_session().cache_keys.store(container, index, value)
    if context.trace is not None:
        _tell_trace(container, index, "__setitem__")
        context.trace.observer.changes(container)
        index = index if kind is dict else _traced_index(index)
    if kind is list or kind is dict:
        if SHADOWED and kind is dict and type(index) not in INERT and context.trace is None:
            as_key(index)
        if type(value) not in INERT and context.capture is not None and may_be_left_over(value):
            start = (
                index % len(container) if kind is list and type(index) is int and container else 0
            )
            context.capture.leftovers.note_container(container, start)
        return index, container, iterable(value) if type(index) is slice and kind is list else value
    if isinstance(container, Value):
        return (
            index,
            container,
            value if type(value) in NUMERIC else _assigned(container, index, value),
        )
    array = container.base if kind is np.flatiter else container
    if isinstance(array, ndarray) and not entered_method(container, "__setitem__"):
        if array.dtype.hasobject:
            guard_inputs(value)
            return index, container, value
        before_write(array)
        if type(value) not in INERT:
            value = _assigned(container, index, value)
        if array.dtype.kind in "iub" and is_tracked(value):
            value = as_array(value).astype(array.dtype)  # Truncation has derivative 0.
        array = np.asarray(array)
        if is_tracked(value) or (context.trace is not None and is_tracked(index)):
            target = shadow_for_write(array, value)
        else:
            target = resolve(array, depth=0) if SHADOWED else array
        if target is not array:
            container = target.flat if kind is np.flatiter else target
        return index, container, value
    if method := entered_method(container, "__setitem__"):
        call(method, container, index, value)
        return None, Done(), None
    if kind is memoryview:
        before_write(container)
    elif isinstance(container, dict | list | deque):
        if context.capture is not None and may_be_left_over(value):
            context.capture.leftovers.note_container(container)
    elif copies_what_it_is_given(container):
        store_in_opaque(container.__setitem__, index, value)
        return None, Done(), None
    else:
        hand_over(value)
    return index, container, value


def copies_what_it_is_given(obj: Any) -> bool:
    """Return whether an object, such as a pandas table, cannot hold a tracked value."""
    return owner_of_module(type(obj).__module__) == "opaque" and not is_array(obj)


def store_in_opaque(store: Any, key: Any, value: Any) -> None:
    """Store a value in an object that cannot hold tracked ones. Raise if that drops a gradient."""
    if context.capture is not None:
        context.capture.borrowed.settle(copy=True)
    hand_over(value)
    if may_be_tracked((key, value)):
        call(store, key, value)
    else:
        store(key, value)


def context_manager(manager: Any) -> Any:
    """Prepare the subject of a ``with``, so that its methods run with hooks."""
    methods = [special_method(type(manager), name) for name in ("__enter__", "__exit__")]
    if None in methods or not any(map(is_entered, methods)):
        if context.trace is not None and type(manager) in _LOCKS and is_installed(user_site()[0]):
            return _PackagesLock(manager)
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


class _PackagesLock:
    """Hides from the trace a lock that an installed package acquires and releases."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __enter__(self) -> Any:
        return self._lock.__enter__()

    def __exit__(self, *exception: Any) -> Any:
        return self._lock.__exit__(*exception)


def mapping(obj: Any) -> Any:
    """Tell the trace that the operand of ``**`` is about to be read."""
    if type(obj) is not dict:
        hand_over(obj)
    return obj


def delete_item(container: Any, index: Any) -> tuple[Any, Any]:
    if _is_cache(container, index, "__delitem__"):
        index = running_session().cache_keys.look_up(container, index)
    if context.trace is not None:
        _tell_trace(container, index, "__delitem__")
    if type(container) in BUILT_IN or not (method := entered_method(container, "__delitem__")):
        return index, container
    return None, Done(call(method, container, index))


def match_class(subject: Any, cls: Any, names: Any, positional: int) -> tuple[Any, Any, Any]:
    """Let ``case float(x):`` match a tracked float, as ``isinstance`` does under capture."""
    if context.trace is not None and (names or positional):
        context.trace.observer.hands_over_attributes(subject)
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
    """Matches any subject, and gives a positional pattern the subject itself, as ``float`` does."""
