"""Handles calls of NumPy's functions and methods where its protocols miss a tracked argument."""

from __future__ import annotations

import functools
import inspect
from contextlib import suppress
from typing import Any

import numpy as np

from npgrad.capture import nan_backstop, overrides, subclass_methods
from npgrad.capture.array_likes import is_other_array, is_subclass_instance, other_arrays
from npgrad.capture.cache_keys import refuse_key_bytes
from npgrad.capture.context import call_with_hooks as call
from npgrad.capture.context import context, running_session
from npgrad.capture.object_arrays import ARITHMETIC, for_each, holds_objects, total
from npgrad.capture.shadow_buffers import (
    INERT,
    SHADOWED,
    any_may_be_tracked,
    are_resolved,
    is_tracked,
    may_be_tracked,
    resolve,
    shadow_for_write,
    unshadow,
)
from npgrad.core import registry
from npgrad.core.adapters import adapter_of
from npgrad.core.escape_guards import TEXT, observe, refuse_loss
from npgrad.core.operands import as_array, as_operand, holds_duck
from npgrad.core.parts import joined, split
from npgrad.core.pytree import map_leaves
from npgrad.core.storage import link_of
from npgrad.core.values import HOST_CLASSES, SCALAR_TYPES, Value, wrap
from npgrad.dispatch import Op
from npgrad.numpy_api import protocols
from npgrad.numpy_api.methods import Surface

ndarray = np.ndarray
# These write to their first argument, which has this name.
_WRITERS = {
    np.copyto: "dst", np.put: "a", np.place: "arr", np.putmask: "a", np.put_along_axis: "arr",
    np.fill_diagonal: "a",
}  # fmt: skip
_MAY_WRITE = {np.nan_to_num, np.median, np.nanmedian, np.quantile, np.percentile}
_MAY_WRITE |= {np.nanquantile, np.nanpercentile, *_WRITERS}
_WRITING_METHODS = {"fill", "put", "sort", "partition", "resize", "byteswap", "setfield"}
_WRITING_METHODS |= {"__setitem__", "__setstate__"}


def _about_to_write(arrays: Any) -> None:
    session = context.capture
    if session is not None and session.borrowed.by_owner:
        for array in arrays:
            if isinstance(array, ndarray):
                session.before_write(array)
            elif type(array) is tuple:
                _about_to_write(array)


def _is_any_borrowed() -> bool:
    return context.capture is not None and bool(context.capture.borrowed.by_owner)


def _tracked(*operands: Any) -> Any:
    """Return the operands if any of them is tracked, and otherwise an empty tuple."""
    return operands if is_tracked(operands) else ()


def _target(out: Any, tracked: Any) -> Any:
    """Return the array to write to in place of ``out``, given the ``tracked`` operands."""
    if type(out) is tuple:
        return tuple(_target(item, tracked) for item in out)
    _about_to_write([out])
    return shadow_for_write(out, tracked) if tracked else resolve(out)


def choose_ufunc(f: Any, args: tuple[Any, ...]) -> Any:
    """Choose for a ufunc, or for one of its bound methods."""
    simple = type(f) is np.ufunc and len(args) == f.nin
    if simple:
        if len(args) <= 2 and type(args[0]) in HOST_CLASSES:
            kind, op = type(args[-1]), registry.handlers.get(f)
            if type(op) is Op and (kind in HOST_CLASSES or kind in SCALAR_TYPES):
                return op.__call__  # NumPy's protocol leads here too, a microsecond later.
        for arg in args:
            if not (type(arg) in INERT or isinstance(arg, Value)):
                if SHADOWED or may_be_tracked(arg):
                    break
                if is_other_array(arg) and any_may_be_tracked(args):
                    break
        else:
            return f
    if not any_may_be_tracked(args) and (simple or not _is_any_borrowed()):
        if SHADOWED:
            nan_backstop.refuse_comparing_objects(getattr(f, "__self__", f), args)
        return f
    return functools.partial(_call_ufunc, f)


def _call_ufunc(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("out") is ...:  # It asks for an array in place of a scalar.
        return call(np.asanyarray, _call_ufunc(f, *args, **{**kwargs, "out": None}))
    if other_arrays((*args, *kwargs.values())):
        return overrides.call_ufunc(f, *args, **kwargs)
    if f in ARITHMETIC and not kwargs and len(args) == f.nin and any(map(holds_objects, args)):
        return for_each(ARITHMETIC[f], *args)
    if type(f) is np.ufunc and len(args) > f.nin:
        args, kwargs["out"] = args[: f.nin], args[f.nin :]
    given, out = args, kwargs.pop("out", None)
    is_at = f.__name__ == "at"
    operands = list(map(resolve, args))
    for i, x in enumerate(operands):
        if holds_duck(x) and not (is_at and i == 1):
            operands[i] = as_operand(x)
    kwargs = resolve(kwargs)
    tracked = _tracked(operands, kwargs)
    if is_at:
        operands[0] = _target(given[0], tracked)
    if out is not None:
        kwargs["out"] = _target(out, tracked)
    if "initial" in kwargs and tracked and not isinstance(operands[0], Value):
        operands[0] = _as_array(np.asarray(operands[0]))
    result = f(*operands, **kwargs)
    if type(out) is tuple and len(out) == 1:
        (out,) = out
    return out if isinstance(out, ndarray) else unshadow(result)


def _as_array(plain: Any) -> Any:
    handle = wrap(plain)
    if isinstance(plain, ndarray):
        link_of(handle).storage.has_plain_alias = True
    return handle


def choose_function(f: Any, args: tuple[Any, ...]) -> Any:
    """Choose for a function that NumPy dispatches, which it does on only some of the arguments."""
    if f is np.sum and len(args) == 1 and holds_objects(args[0]):
        return lambda a: total(a)
    if any_may_be_tracked(args):
        return functools.partial(call_function, f)
    if SHADOWED:
        nan_backstop.refuse_comparing_objects(f, args)
    return functools.partial(_call_plain, f) if len(args) > 1 and _is_any_borrowed() else f


@functools.cache
def _out_position(f: Any) -> int | None:
    # Before NumPy 2.4, its C functions have no signature, but their rules do.
    for described in f, registry.handlers.get(f, f):
        with suppress(ValueError):
            names = [
                p.name for p in inspect.signature(described).parameters.values() if p.kind <= 1
            ]
            return next((i for i, name in enumerate(names) if name in ("out", "output")), None)
    return None


def _call_plain(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    position = _out_position(f)
    _about_to_write([kwargs.get("out"), *(args[position:] if position else ())])
    if f in _MAY_WRITE:
        _about_to_write(args[:1] or kwargs.values())
    return f(*args, **kwargs)


def _has_target(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call names an array to write to."""
    position = _out_position(f)
    if position is not None and position < len(args):
        return True
    return f in _WRITERS or "out" in kwargs or "output" in kwargs


def call_function(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a function that the registry knows, whichever of its arguments is tracked."""
    if are_resolved((*args, *kwargs.values())) and not _has_target(f, args, kwargs):
        return unshadow(protocols.call_function(f, args, kwargs))
    refuse_key_bytes((*args, *kwargs.values()))
    if other_arrays((*args, *kwargs.values())):
        return overrides.call_function(f, *args, **kwargs)
    arguments, keywords = list(resolve(args)), resolve(kwargs)
    tracked = _tracked(arguments, keywords)
    if f in _WRITERS and args:
        arguments[0] = _target(args[0], tracked)
    elif f in _WRITERS and _WRITERS[f] in kwargs:
        keywords[_WRITERS[f]] = _target(kwargs[_WRITERS[f]], tracked)
    keyword = "output" if "output" in kwargs else "out"  # The first is scipy.ndimage's name.
    position, out = _out_position(f), kwargs.get(keyword)
    if position is not None and position < len(args):
        out = args[position]
        arguments[position] = _target(out, tracked)
    elif out is not None:
        keywords[keyword] = _target(out, tracked)
    result = protocols.call_function(f, tuple(arguments), keywords)
    return out if isinstance(out, ndarray) else unshadow(result)


def call_with_shadows(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that accepts an ``Array``, with shadows in place of shadowed buffers."""
    out = kwargs.pop("out", None)
    if not are_resolved((*args, *kwargs.values())):
        args, kwargs = resolve(args), resolve(kwargs)
    if out is not None:
        kwargs["out"] = _target(out, _tracked(args))
    result = f(*args, **kwargs)
    return out if isinstance(out, ndarray) else unshadow(result)


def _writes(name: str) -> bool:
    in_place = name.startswith("__i") and name not in ("__iter__", "__int__", "__index__")
    return name in _WRITING_METHODS or (in_place and name != "__invert__")


def choose_method(f: Any, this: Any, args: tuple[Any, ...]) -> Any:
    """Choose for a bound method of a plain array or of a NumPy scalar."""
    if f.__name__ == "sum" and not args and holds_objects(this):
        return functools.partial(total, this)
    if f.__name__ in ("_set_shape", "_set_dtype"):  # NumPy 2.5 calls them instead of the setters.
        _about_to_write([this])
        if context.trace is not None:
            context.trace.observer.writes_attribute(this, f.__name__.removeprefix("_set_"))
        return f
    if may_be_tracked(this) or any_may_be_tracked(args):
        if (is_subclass_instance(this) or other_arrays(args)) and not this.dtype.hasobject:
            return functools.partial(subclass_methods.call_method, f.__name__, this)
        return functools.partial(_call_method, f, this)
    if SHADOWED:
        nan_backstop.refuse_comparing_objects(f, (this, *args))
    if _is_any_borrowed():
        only_reads = f.__name__ == "dot" and len(args) == 1  # A second argument would be out=.
        _about_to_write([this] if _writes(f.__name__) else () if only_reads else args)
    return f


def array_method(this: Any, dtype: Any = None, *, copy: bool | None = None) -> Any:
    """Run ``x.__array__()``, which Python code uses as another way to say ``np.asarray(x)``."""
    return call_function(np.asarray, this, dtype, copy=copy)


def _call_method(f: Any, this: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = f.__name__
    if name == "__array__":
        return array_method(this, *args, **kwargs)
    if isinstance(this, ndarray) and this.dtype.hasobject and name != "astype":
        return f(*args, **kwargs)  # An object array holds tracked scalars like other objects.
    tracked = _tracked(resolve(args), resolve(kwargs))
    handle = _target(this, tracked) if _writes(name) else resolve(this)
    if isinstance(handle, Value):
        if name == "tobytes":
            return running_session().cache_keys.to_bytes(handle, *args, **kwargs)
        if not hasattr(handle, name):
            return getattr(refuse_loss(handle, f"was given to .{name}()"), name)(*args, **kwargs)
        result = call_with_shadows(getattr(handle, name), *args, **kwargs)
        return this if name.startswith("__i") and _writes(name) else result
    if name in ("put", "fill") and len(args) == 1 + (name == "put") and this.dtype.kind in "iub":
        # The values are truncated, which has derivative 0.
        return f(
            *args[:-1], *[as_array(resolve(x)).astype(this.dtype) for x in args[-1:]], **kwargs
        )
    if name in ("dot", "clip", "take", "choose", "compress", "searchsorted", "repeat"):
        return call_with_shadows(getattr(Surface, name), this, *args, **kwargs)
    if "initial" in kwargs or "out" in kwargs or "where" in kwargs:
        return call_with_shadows(getattr(_as_array(this), name), *args, **kwargs)
    return f(*resolve(args), **resolve(kwargs))


def formatted(make: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return the text that ``make`` gives for the plain values. A number in text is a constant."""

    def text() -> Any:
        return make(*as_text(args), **as_text(kwargs))

    return text() if context.trace is None else context.trace.observer.make_text(text)


def as_text(obj: Any) -> Any:
    """Return an argument with plain values in place of tracked ones, ready to become text."""
    if not may_be_tracked(obj):
        return obj
    if type(obj) is dict:
        return {key: as_text(item) for key, item in obj.items()}
    if type(obj) in (list, tuple):
        return type(obj)(map(as_text, obj))
    if is_subclass_instance(obj):
        return joined(map_leaves(as_text, split(obj))) if adapter_of(obj) else obj
    obj = resolve(obj, depth=0)
    return observe(obj, TEXT) if isinstance(obj, Value) else obj
