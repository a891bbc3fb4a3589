"""The hooks on attributes. They follow Python's rules, so that each getter runs with hooks."""

from __future__ import annotations

import functools
from functools import cached_property
from types import DynamicClassAttribute, FunctionType, ModuleType
from typing import Any

import numpy as np

from npgrad.capture.call_hooks import call, choose_for
from npgrad.capture.cleanup import may_be_left_over
from npgrad.capture.context import context
from npgrad.capture.entered_functions import (
    bound,
    entered_method,
    is_entered,
    owner,
    special_method,
)
from npgrad.capture.hook_support import (
    BUILT_IN,
    CONTAINERS,
    GENERATORS,
    NUMERIC,
    Done,
    before_write,
)
from npgrad.capture.item_hooks import copies_what_it_is_given, store_in_opaque, store_item
from npgrad.capture.known_callees import is_python_class
from npgrad.capture.mirrored_storage import as_buffer
from npgrad.capture.object_contents import MISSING, attributes_of
from npgrad.capture.shadow_buffers import INERT, may_be_tracked, resolve
from npgrad.core.adapters import StandIn
from npgrad.core.values import Value, is_scalar, plain_example

ndarray = np.ndarray
_DATA = NUMERIC | CONTAINERS | {ndarray}
_PROPERTIES = (property, DynamicClassAttribute)


# An ``Array`` lacks these attributes, or has other values for them than a plain array.
_DIFFERENT_ON_ARRAY = {"__class__", "__array_priority__", "__array_interface__", "__array_wrap__"}


def _as_in_plain_code(obj: Any, name: str) -> Any:
    if not isinstance(obj, Value):
        return obj
    if name in ("__class__", "__array_priority__") or is_scalar(obj):
        return plain_example(obj) if name != "__array_interface__" else obj
    return as_buffer(obj)


def load_attribute(obj: Any, name: str) -> Any:
    kind: Any = type(obj)
    if context.trace is not None and kind not in _DATA:
        context.trace.observer.reads_attribute(obj, name)
        if isinstance(obj, GENERATORS):
            context.trace.observer.changes(obj)
    if kind is ModuleType:
        return obj if name in obj.__dict__ else _through_module_getattr(obj, name)
    if kind in BUILT_IN and kind is not type:
        return _as_in_plain_code(obj, name) if name in _DIFFERENT_ON_ARRAY else obj
    if kind is ndarray:
        if name in ("data", "ctypes"):
            before_write(obj)
            return resolve(obj, depth=0)
        return obj
    if name == "__class__" and isinstance(obj, StandIn):
        return obj._example()
    if kind is super:
        return _through_super(obj, name)
    if type(kind.__getattribute__) is FunctionType:
        return _through_getattribute(obj, name)
    found = special_method(kind, name)
    if type(found) is FunctionType:
        return obj
    if found is None and isinstance(obj, type):
        if (getter := entered_method(found := special_method(obj, name), "__get__")) is not None:
            return Done(call(getter, found, None, obj))
        if found is not None:
            return obj
    fallback = entered_method(obj, "__getattr__")
    try:
        if found is not None and (done := _through_descriptor(found, obj, name)) is not None:
            return done
        return obj if fallback is None else Done(kind.__getattribute__(obj, name))
    except AttributeError:
        if special_method(kind, "__getattr__") is None:
            raise
    # This is outside the ``except``, so that an error of the fallback is not chained to that one.
    return Done(call(bound(obj, "__getattr__"), name))


def _through_descriptor(found: Any, obj: Any, name: str) -> Done | None:
    """Evaluate a descriptor with hooks. Return ``None`` if Python's own lookup is to follow."""
    if isinstance(found, cached_property) and type(found).__get__ is cached_property.__get__:
        # Bypass the code of ``cached_property``, which takes a lock in Python 3.11.
        if is_entered(found.func) and name not in getattr(obj, "__dict__", (name,)):
            vars(obj)[name] = call(found.func, obj)
            _note_attribute(obj, name)
    elif getter := entered_method(found, "__get__"):
        if hasattr(type(found), "__set__") or name not in attributes_of(obj):
            return Done(call(getter, found, obj, type(obj)))
    elif isinstance(found, _PROPERTIES):
        if is_entered(found.fget):
            return Done(call(found.fget, obj))
        if is_python_class(type(obj)) and not isinstance(found.fget, FunctionType):
            return Done(call(found.fget, obj))
    return None


def _through_module_getattr(module: Any, name: str) -> Any:
    fallback = vars(module).get("__getattr__")
    if (
        type(fallback) is not FunctionType
        or owner(fallback) != "entered"
        or hasattr(ModuleType, name)
    ):
        return module
    return Done(call(call(getattr, module, "__getattr__"), name))


@choose_for(object.__getattribute__)
def _object_getattribute(f: Any, args: tuple[Any, ...]) -> Any:
    def get(obj: Any, name: str, /) -> Any:
        done = _through_descriptor(special_method(type(obj), name), obj, name)
        return f(obj, name) if done is None else done[...]

    return get if len(args) == 2 and is_python_class(type(args[0])) else f


def load_super(f: Any, cls: Any, this: Any, written_out: bool, name: str) -> Any:
    """Load ``super().name``, which is a single instruction from Python 3.12 on."""
    return load_attribute(f(cls, this) if written_out or f is super else f(), name)


def _through_super(proxy: Any, name: str) -> Any:
    this = proxy.__self__
    if this is None:
        return proxy
    order = proxy.__self_class__.__mro__
    for base in order[order.index(proxy.__thisclass__) + 1 :]:
        if context.trace is not None:
            context.trace.observer.reads_attribute(base, name)
        found = vars(base).get(name, MISSING)
        if found is object.__getattribute__:
            return Done(functools.partial(call, found, this))
        if found is not MISSING:
            if getter := entered_method(found, "__get__"):
                instance = None if this is proxy.__self_class__ else this
                return Done(call(getter, found, instance, proxy.__self_class__))
            if (
                isinstance(found, property)
                and this is not proxy.__self_class__
                and is_entered(found.fget)
            ):
                return Done(call(found.fget, this))
            break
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
    if context.capture is not None:
        context.capture.leftovers.note_attribute(obj, name)


def _is_replaced(array: Any, name: str) -> bool:
    return (
        isinstance(array, ndarray) and special_method(type(array), name) is not vars(ndarray)[name]
    )


def store_attribute(value: Any, obj: Any, name: str) -> tuple[Any, Any]:
    if (
        isinstance(obj, ndarray | Value)
        and name in ("real", "imag", "flat")
        and not _is_replaced(obj, name)
    ):
        obj = np.asarray(obj) if isinstance(obj, ndarray) else obj
        index, target, value = store_item(value, obj, ...)
        return target, value
    if isinstance(obj, ndarray):
        before_write(obj)  # The assignment may change its shape or its dtype.
    if context.trace is not None:
        context.trace.observer.writes_attribute(obj, name)
    found = special_method(type(obj), name)
    if setter := entered_method(obj, "__setattr__"):
        call(setter, obj, name, value)
    elif (
        isinstance(found, property)
        and is_entered(found.fset)
        and not entered_method(found, "__set__")
    ):
        call(found.fset, obj, value)
    elif found is not None and (setter := entered_method(found, "__set__")):
        call(setter, found, obj, value)
    elif copies_what_it_is_given(obj) and may_be_tracked(value):
        store_in_opaque(obj.__setattr__, name, value)
    else:
        if type(value) not in INERT and may_be_left_over(value):
            _note_attribute(obj, name)
        return obj, value
    return Done(), None


def delete_attribute(obj: Any, name: str) -> Any:
    if context.trace is not None:
        context.trace.observer.writes_attribute(obj, name)
        found = special_method(type(obj), name)
        deleters = entered_method(obj, "__delattr__"), entered_method(found, "__delete__")
        if any(deleters) or isinstance(found, property):
            context.trace.observer.runs_without_hooks(obj, found, *deleters)
    return obj


def imported(module: Any) -> Any:
    if context.trace is not None and type(module) is ModuleType:
        context.trace.observer.imports(module)
    return module


def import_from(module: Any, name: str) -> Any:
    if context.trace is not None:
        context.trace.observer.reads_attribute(module, name)
    return module
