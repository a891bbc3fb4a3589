"""Runs ndarray's compiled methods and operators on subclasses and other array types."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy._core import _methods

from npgrad.capture import overrides
from npgrad.capture.array_likes import as_numbers, is_subclass_instance, plain_type
from npgrad.capture.context import call_with_hooks as call
from npgrad.capture.entered_functions import bound
from npgrad.capture.mirrored_storage import as_buffer
from npgrad.capture.subclass_instances import instance, like, priority

ndarray = np.ndarray
_BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "pow": np.power,
    "floordiv": np.floor_divide, "mod": np.remainder, "matmul": np.matmul, "divmod": np.divmod,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift,
    "rshift": np.right_shift, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
}  # fmt: skip
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
# The results of these have the class of the array.
_KEEP_CLASS = {
    "argmax", "argmin", "argpartition", "argsort", "astype", "choose", "compress", "copy",
    "diagonal", "flatten", "ravel", "repeat", "reshape", "round", "squeeze", "swapaxes", "take",
    "transpose", "__getitem__", "__copy__", "__deepcopy__",
}  # fmt: skip
_MAY_GIVE_ITSELF = {"astype", "squeeze"}


def _defers_to(other: Any, this: Any) -> bool:
    """Return whether an array's operator leaves the operation to its other operand."""
    kind = plain_type(other)
    if hasattr(kind, "__array_ufunc__"):
        return kind.__array_ufunc__ is None
    return bool(getattr(other, "__array_priority__", -np.inf) > priority(this))


def _forward(ufunc: np.ufunc, this: Any, other: Any, modulus: None = None) -> Any:
    if _defers_to(other, this):
        return NotImplemented
    if ufunc in (np.equal, np.not_equal) and (other is None or isinstance(other, str)):
        return like(np.full(this.shape, ufunc is np.not_equal)[()], this)
    return call(ufunc, this, other)


def _reflected(ufunc: np.ufunc, this: Any, other: Any, modulus: None = None) -> Any:
    return call(ufunc, other, this)


def _in_place(ufunc: np.ufunc, this: Any, other: Any, modulus: None = None) -> Any:
    if not hasattr(plain_type(other), "__array_ufunc__") and _defers_to(other, this):
        return NotImplemented
    return call(ufunc, this, other, out=(this,))


def _accumulate(
    ufunc: np.ufunc, this: Any, axis: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    if axis is None:
        this = call_method("ravel", this)
        axis = this.ndim - 1  # A matrix stays a row.
    return call(ufunc.accumulate, this, axis, dtype, out)


def _trace(
    this: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Any:
    diagonal = call_method("diagonal", this, offset, axis1, axis2)
    total = call(np.add.reduce, diagonal, -1, dtype, out)
    return total if total.ndim or out is not None else call_method("__getitem__", total, ())


def _conjugate(this: Any) -> Any:
    return call(np.conjugate, this) if this.dtype.kind == "c" else this


def _dot(this: Any, b: Any, **kwargs: Any) -> Any:
    return overrides.default_array_function(this, np.dot, (), (this, b), kwargs)


def _view(this: Any, dtype: Any = None, type: Any = None) -> Any:
    if inspect.isclass(dtype) and issubclass(dtype, ndarray):
        dtype, type = None, dtype
    numbers = as_numbers(this)
    if dtype is not None:
        numbers = call(numbers.view, dtype)
    return instance(numbers, type or plain_type(this), this)


def _wrap(this: Any, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
    if not is_subclass_instance(this):
        return as_numbers(array)[()] if return_scalar and not array.ndim else as_numbers(array)
    return array if array is this else instance(as_numbers(array), type(this), this)


def _item(this: Any, *index: Any) -> Any:
    """Run ``item``. The number stays tracked, since only ``Array.item`` drops a gradient."""
    numbers = as_numbers(this)
    np.broadcast_to(0, numbers.shape).item(*index)  # This raises NumPy's errors for a bad index.
    key = index[0] if len(index) == 1 else index or 0
    return (numbers[key] if isinstance(key, tuple) else numbers.ravel()[key]).tolist()


def _items(this: Any) -> Iterator[Any]:
    return (call(bound(this, "__getitem__"), i) for i in range(len(this)))


def _by_numpy(name: str) -> Callable[..., Any]:
    """Return a method that NumPy itself implements in Python, to be run with hooks."""
    return functools.partial(call, getattr(_methods, name))


METHODS: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": functools.partial(_forward, ufunc) for name, ufunc in _BINARY.items()},
    **{f"__r{name}__": functools.partial(_reflected, ufunc) for name, ufunc in _BINARY.items()},
    **{f"__i{name}__": functools.partial(_in_place, ufunc) for name, ufunc in _BINARY.items()},
    **{f"__{name}__": functools.partial(call, ufunc) for name, ufunc in _UNARY.items()},
    **{name: _by_numpy(f"_{name}") for name in "sum prod any all mean var std clip".split()},
    "max": _by_numpy("_amax"),
    "min": _by_numpy("_amin"),
    "cumsum": functools.partial(_accumulate, np.add),
    "cumprod": functools.partial(_accumulate, np.multiply),
    "trace": _trace,
    "conj": _conjugate,
    "conjugate": _conjugate,
    "dot": _dot,
    "item": _item,
    "view": _view,
    "__iter__": _items,
    "__array__": lambda this, *args, **kwargs: call(np.asarray, this, *args, **kwargs),
    "__array_wrap__": _wrap,
    "__array_finalize__": lambda this, parent: None,
    "__array_ufunc__": overrides.default_array_ufunc,
    "__array_function__": overrides.default_array_function,
}


def call_method(name: str, this: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do what ndarray's own method of this name does."""
    if name in METHODS:
        return METHODS[name](this, *args, **kwargs)
    numbers = as_numbers(this)
    result = call(getattr(numbers, name), *map(as_numbers, args), **as_numbers(kwargs))
    if kwargs.get("out") is not None:
        return kwargs["out"]
    if name not in _KEEP_CLASS or not kwargs.get("subok", args[3:4] != (False,)):
        return result
    return this if result is numbers and name in _MAY_GIVE_ITSELF else like(result, this)


def new_instance(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Do what ``ndarray.__new__`` does, given tracked values as its buffer."""
    if "buffer" in kwargs:
        kwargs["buffer"] = as_buffer(kwargs["buffer"])
    elif len(args) > 2:
        args = *args[:2], as_buffer(args[2]), *args[3:]
    return instance(ndarray(*args, **kwargs), cls, None)
