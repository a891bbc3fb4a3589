"""Runs NumPy's ufuncs and functions on other array types, with hooks on their Python methods.

NumPy looks for ``__array_ufunc__`` and ``__array_function__``, and gives its results to
``__array_wrap__``. It does so in compiled code, so its rules are repeated here.
"""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any

import numpy as np

from npgrad.capture.array_likes import (
    as_any_array,
    as_number,
    as_numbers,
    is_other_array,
    is_subclass_instance,
    other_arrays,
    plain_type,
)
from npgrad.capture.context import call_with_hooks as call
from npgrad.capture.context import running_session
from npgrad.capture.entered_functions import bound, with_hooks
from npgrad.capture.shadow_buffers import is_tracked, may_be_tracked
from npgrad.capture.subclass_instances import instance, like, priority, wrapped, wrapper_among
from npgrad.core.adapters import stand_in
from npgrad.core.array_types import unknown_array_error
from npgrad.errors import function_name

ndarray = np.ndarray
_NO_VALUE = inspect.signature(np.sum).parameters["initial"].default
DISPATCHED = type(np.sum)
# The positional parameters of a ufunc's methods, after the operands.
_PARAMETERS = {
    "reduce": (1, ("axis", "dtype", "out", "keepdims", "initial", "where")),
    "accumulate": (1, ("axis", "dtype", "out")),
    "reduceat": (2, ("axis", "dtype", "out")),
}
# NumPy's Python code for these drops the class, or ends in compiled code that only their rules
# cover.
_ON_BARE_NUMBERS = {
    np.interp, np.convolve, np.correlate, np.einsum, np.histogram, np.histogram2d, np.histogramdd,
    np.digitize, np.pad, np.polyfit, np.roots, np.place, np.unique, np.isin, np.count_nonzero,
    np.put_along_axis, np.cross, np.polymul,
}  # fmt: skip
# Of the functions above, these give their result a mask, which their rules would not.
_KEEP_A_MASK = {np.correlate, np.einsum, np.unique, np.roots, np.cross}
_KEEP_ANY_CLASS = {"matrix_power", "multi_dot", "matmul", "vecdot", "matrix_transpose", "trace"}
_KEEP_ANY_CLASS |= {"diagonal", "outer", "tensordot"}
# For the rest of np.linalg: the position of the argument whose class wraps the results, and which
# results it wraps if there are several.
_WRAPPED_BY = {
    "solve": (1, None), "inv": (0, None), "pinv": (0, None), "cholesky": (0, None),
    "eig": (0, (1,)), "eigh": (0, (1,)), "svd": (0, (0, 2)), "qr": (0, (0, 1)),
    "lstsq": (1, (0, 1)),
}  # fmt: skip


def _call_protocol(x: Any, protocol: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call an operand's protocol method, and add its class to the message of any new refusal."""
    session = running_session()
    earlier = session.refusal
    try:
        return call(bound(x, protocol), *args, **kwargs)
    finally:
        if (refusal := session.refusal) is not None and refusal is not earlier:
            name = plain_type(x).__name__
            if name not in str(refusal):
                refusal.args = (f"{refusal}\nThis happened in the arithmetic of a {name}.",)


def _overriding(operands: Any, protocol: str) -> list[Any]:
    """Return one operand of each class that overrides a protocol, subclasses first."""
    found: list[Any] = []
    default = getattr(ndarray, protocol)
    for x in filter(is_other_array, operands):
        kind = plain_type(x)
        if getattr(kind, protocol, default) is not default and kind not in map(plain_type, found):
            bases = (i for i, other in enumerate(found) if issubclass(kind, plain_type(other)))
            found.insert(next(bases, len(found)), x)
    return found


def _ufunc_overriding(inputs: Any, kwargs: dict[str, Any]) -> list[Any]:
    return _overriding((*inputs, *kwargs.get("out", ()), kwargs.get("where")), "__array_ufunc__")


def call_ufunc(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a ufunc, or one of its bound methods."""
    ufunc, method = (f, "__call__") if type(f) is np.ufunc else (f.__self__, f.__name__)
    count, names = _PARAMETERS.get(method, (ufunc.nin if ufunc is f else len(args), ()))
    inputs, more = args[:count], args[count:]
    kwargs |= dict(zip(names, more, strict=False)) if names or not more else {"out": more}
    kwargs = {name: x for name, x in kwargs.items() if x is not _NO_VALUE}
    out = kwargs.pop("out", None)
    outs = out if type(out) is tuple else (out,)
    if any(x is not None for x in outs):
        kwargs["out"] = outs
    overriding = _ufunc_overriding(inputs, kwargs)
    if not overriding:
        return _on_numbers(f, ufunc, method, inputs, kwargs)
    for x in overriding:
        if type(x).__array_ufunc__ is None:
            raise TypeError(f"operand {type(x).__name__!r} does not support ufuncs")
        if may_be_tracked((inputs, kwargs)):
            x = stand_in(x)
        result = _call_protocol(x, "__array_ufunc__", ufunc, method, *inputs, **kwargs)
        if result is not NotImplemented:
            return result
    kinds = ", ".join(repr(plain_type(x).__name__) for x in (*inputs, *kwargs.get("out", ())))
    raise TypeError(
        f"operand type(s) all returned NotImplemented from __array_ufunc__({ufunc!r}): {kinds}"
    )


def default_array_ufunc(this: Any, ufunc: Any, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
    """Do what ``ndarray.__array_ufunc__`` does, which subclasses reach through ``super()``."""
    if _ufunc_overriding(inputs, kwargs):
        return NotImplemented
    return call(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **kwargs)


def _on_numbers(f: Any, ufunc: Any, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
    if method == "outer":
        first, second = (call(np.asanyarray, x) for x in inputs)
        first = as_numbers(first) if isinstance(first, np.matrix) else first
        second = as_numbers(second) if isinstance(second, np.matrix) else second
        first = call(np.reshape, first, first.shape + (1,) * second.ndim)
        return call(ufunc, first, second, **kwargs)
    keywords = {
        name: tuple(map(as_numbers, x)) if name == "out" else as_numbers(x)
        for name, x in kwargs.items()
    }
    results = call(f, *map(as_numbers, inputs), **keywords)
    if method == "at":
        return None
    wrapper = wrapper_among(inputs) if kwargs.get("subok", True) else None
    given = kwargs.get("out") or (None,) * ufunc.nout
    arguments = (*inputs, *kwargs.get("out", ()))

    def finished(i: int, result: Any, out: Any) -> Any:
        context = None if method in _PARAMETERS else (ufunc, arguments, i)
        if out is None:
            return wrapped(result, wrapper, context)
        return wrapped(out, out, context) if is_subclass_instance(out) else out

    if ufunc.nout == 1:
        return finished(0, results, given[0])
    return tuple(map(finished, range(ufunc.nout), results, given))


def call_function(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a function that has a rule, or that NumPy dispatches."""
    if type(f) is not DISPATCHED:
        return _undispatched(f, args, kwargs)
    operands = other_arrays((*args, *kwargs.values()))
    overriding = _overriding(operands, "__array_function__")
    kinds = [plain_type(x) for x in (*overriding, *operands, *_items_in(args))]
    types = tuple(dict.fromkeys(kind for kind in kinds if hasattr(kind, "__array_function__")))
    for x in overriding:
        result = _call_protocol(x, "__array_function__", f, types, args, kwargs)
        if result is not NotImplemented:
            return result
    if overriding and not (ndarray in types and all(issubclass(kind, ndarray) for kind in types)):
        raise TypeError(
            f"no implementation found for {function_name(f)!r} on types that implement "
            f"__array_function__: {list(types)}"
        )
    return _implementation(f, args, kwargs)


def _items_in(args: Any) -> list[Any]:
    return [x for arg in args for x in (arg if type(arg) in (list, tuple) else [arg])]


def default_array_function(this: Any, f: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Do what ``ndarray.__array_function__`` does."""
    if not all(issubclass(kind, ndarray) for kind in types):
        return NotImplemented
    if type(f) is DISPATCHED and other_arrays((*args, *kwargs.values())):
        return _implementation(f, args, kwargs)
    return call(f, *args, **kwargs)


def _implementation(f: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Do what NumPy does when no argument overrides a function."""
    code, name = f._implementation, f.__name__
    if type(code) is not FunctionType:
        return _compiled(f, args, kwargs)
    if f.__module__ == "numpy.linalg" and name not in _KEEP_ANY_CLASS:
        return _linear_algebra(f, args, kwargs)
    if f is np.broadcast_to or f is np.broadcast_arrays:
        return _broadcast(f, args, kwargs)
    module = code.__globals__["__name__"]
    keeps_class = any(map(is_subclass_instance, other_arrays((*args, *kwargs.values()))))
    keeps_class &= f not in _ON_BARE_NUMBERS and not module.startswith("numpy.fft")
    if keeps_class or module.endswith("fromnumeric"):  # Its functions call any object's methods.
        return call(code, *args, **kwargs)
    if f in _KEEP_A_MASK or module.startswith("numpy.fft"):
        _refuse_masks(f, args, kwargs)
    return _with_numbers(f, args, kwargs)


def _with_numbers(f: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = call(f, *map(as_numbers, args), **as_numbers(kwargs))
    return kwargs["out"] if is_subclass_instance(kwargs.get("out")) else result


def _broadcast(f: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    keeps_class, is_one = kwargs.pop("subok", False), f is np.broadcast_to
    result = _with_numbers(f, args[: 2 if is_one else None], kwargs)
    if not (keeps_class or (is_one and any(args[2:]))):
        return result
    return like(result, args[0]) if is_one else tuple(map(like, result, args))


def _compiled(f: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if f is np.concatenate and args:
        args = list(map(as_any_array, call(list, args[0]))), *args[1:]
        result = call(f, list(map(as_numbers, args[0])), *args[1:], **as_numbers(kwargs))
        parent = max([result, *args[0]], key=priority)
        return kwargs["out"] if kwargs.get("out") is not None else _new_instance(result, parent)
    args = [as_any_array(x) for x in args]
    result = _with_numbers(f, args, kwargs)
    if f in (np.dot, np.inner) and len(args) == 2 and kwargs.get("out") is None:
        arrays = [x if is_subclass_instance(x) else np.empty(0) for x in args]
        return like(result, max(arrays, key=priority))
    if f is np.empty_like and args and kwargs.get("subok", args[3] if args[3:] else True):
        return like(result, args[0])
    return result


def _new_instance(numbers: Any, parent: Any) -> Any:
    """Return a new array of the parent's class, which inherits no attributes from the parent."""
    return instance(numbers, type(parent), None) if is_subclass_instance(parent) else numbers


def _linear_algebra(f: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = _with_numbers(f, args, kwargs)
    position, places = _WRAPPED_BY.get(f.__name__, (len(args), None))
    wrapper = wrapper_among(args[position : position + 1])
    if not isinstance(result, tuple):
        return result if f.__name__ == "svd" else wrapped(result, wrapper)
    parts = [wrapped(x, wrapper) if i in (places or ()) else x for i, x in enumerate(result)]
    return getattr(result, "_make", tuple)(parts)


def _undispatched(f: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    module = getattr(f, "__module__", None)
    if f is np.asanyarray or (f is np.array and kwargs.get("subok")):
        if not args:
            args = (kwargs.pop("a" if f is np.asanyarray else "object"),)
        source = as_any_array(args[0])
        numbers = as_numbers(source)
        result = call(f, numbers, *args[1:], **as_numbers(kwargs))
        return (
            source if result is numbers and is_subclass_instance(source) else like(result, source)
        )
    if module in ("math", "cmath", "builtins"):
        return call(f, *map(as_number, args), **kwargs)
    if module == "numpy":
        return _with_numbers(f, args, kwargs)
    has_class = any(map(is_subclass_instance, other_arrays(args)))
    if has_class and type(f) is FunctionType and str(module).startswith("numpy"):
        return with_hooks(f)(*args, **kwargs)
    numbers, keywords = tuple(map(as_numbers, args)), as_numbers(kwargs)
    if not is_tracked((numbers, keywords)) and not _holds_buffers(args, kwargs):
        return f(*args, **kwargs)
    _refuse_masks(f, args, kwargs)  # Some of SciPy's functions leave masked elements out.
    return call(f, *numbers, **keywords)


def _refuse_masks(f: Any, args: Any, kwargs: dict[str, Any]) -> None:
    for x in other_arrays((*args, *kwargs.values())):
        if isinstance(x, np.ma.MaskedArray) and call(np.ma.is_masked, x):
            raise unknown_array_error(x, f"was passed to {function_name(f)}")


def _holds_buffers(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(
        isinstance(x, ndarray) and may_be_tracked(x) for x in _items_in((*args, *kwargs.values()))
    )
