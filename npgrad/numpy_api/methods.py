"""ndarray's attributes, methods and operators, each stated as a NumPy call."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from npgrad.core.context import context, count_of, note_shape
from npgrad.core.operands import as_array
from npgrad.core.registry import handlers
from npgrad.core.values import HOST_CLASSES, PYTHON_NUMBERS, SCALAR_TYPES, Duck, is_scalar
from npgrad.device.registry import device_of
from npgrad.dispatch import NO_OPTIONS, Op, apply
from npgrad.memory.indexing import read
from npgrad.memory.view_geometry import flags_of
from npgrad.numpy_api.protocols import call_function, call_ufunc

# The functions for which NumPy passes no array but ``like=``, and then drops that keyword.
TAKES_LIKE: set[Any] = set()
_ARRAY_LIKE = (Duck, np.ndarray, list, tuple, range)
_PLAIN = frozenset({*SCALAR_TYPES, np.ndarray})


def can_combine(other: Any) -> bool:
    """Whether an operator should take ``other`` as an array, rather than give it its turn."""
    kind = type(other)
    if kind in SCALAR_TYPES or isinstance(other, _ARRAY_LIKE):
        return True
    if hasattr(kind, "__pandas_priority__"):
        return bool(kind.__pandas_priority__ < Surface.__pandas_priority__)
    if device_of(other).name != "cpu":
        return True
    if hasattr(kind, "__array_ufunc__"):
        return False
    return hasattr(kind, "__array__") or isinstance(other, numbers.Real)


def _binary(fn: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def forward(self: Any, other: Any) -> Any:
        kind = type(other)
        if kind in HOST_CLASSES or kind in _PLAIN or _is_operand(fn, self, other):
            return apply(handlers[fn], (self, other), NO_OPTIONS)
        return NotImplemented

    def reflected(self: Any, other: Any) -> Any:
        if type(other) in _PLAIN or _is_operand(fn, self, other):
            return apply(handlers[fn], (other, self), NO_OPTIONS)
        return NotImplemented

    return forward, reflected


def _is_operand(fn: Any, self: Any, other: Any) -> bool:
    if type(other) not in SCALAR_TYPES and _takes_precedence(other, self, fn):
        return False
    if fn is operator.mul and isinstance(other, list | tuple):
        return not isinstance(self._raw, int | np.integer)  # Else it repeats the sequence.
    return can_combine(other)


def _takes_precedence(other: Any, self: Any, fn: Any) -> bool:
    """Whether the plain program would leave an operator to a method of the other operand."""
    kind = type(other)
    if hasattr(kind, "__array_ufunc__") or kind.__module__ == "fractions":
        return False
    name = fn.__name__.rstrip("_")
    if not any(type(getattr(kind, f"__{r}{name}__", None)) is FunctionType for r in ("", "r")):
        return False
    return type(self._raw) in PYTHON_NUMBERS or getattr(other, "__array_priority__", 0) > 0


def _equality(fn: Callable[[Any, Any], Any]) -> Any:
    compare = _binary(fn)[0]

    def method(self: Any, other: Any) -> Any:
        if other is None or isinstance(other, str):  # Unequal everywhere, whatever the values.
            return fn(np.zeros(self.shape)[()], other)
        return compare(self, other)

    return method


def _unary(fn: Callable[[Any], Any]) -> Any:
    return lambda self: apply(handlers[fn], (self,), NO_OPTIONS)


def _method(func: Callable[..., Any]) -> Any:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return call_function(func, (self, *args), kwargs)

    method.__name__ = func.__name__
    method.__doc__ = f"As ``numpy.{func.__name__}``."
    return method


class Surface(Duck):
    """Everything that reads an ndarray without changing it."""

    __slots__ = ()
    __array_priority__ = 5000.0
    __pandas_priority__ = 5000

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        for x in inputs:
            kind = type(x)
            if kind not in HOST_CLASSES and kind not in _PLAIN:
                if hasattr(kind, "__array_ufunc__") and not can_combine(x):
                    return NotImplemented
        if not kwargs and method == "__call__" and type(op := handlers.get(ufunc)) is Op:
            return apply(op, inputs, NO_OPTIONS)
        return call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in TAKES_LIKE:
            kwargs = {**kwargs, "like": self}
        return call_function(func, args, kwargs)

    @property
    def shape(self) -> tuple[int, ...]:
        if context.trace is not None:
            return context.trace.read_shape(self, sys._getframe(1).f_code)
        return getattr(self._raw, "shape", ())

    @property
    def ndim(self) -> int:
        return getattr(self._raw, "ndim", 0)

    @property
    def size(self) -> int:
        if context.trace is not None:
            return count_of(context.trace.read_shape(self, sys._getframe(1).f_code))
        return getattr(self._raw, "size", 1)

    @property
    def dtype(self) -> np.dtype[Any]:
        data = self._raw
        return np.result_type(data) if type(data) in PYTHON_NUMBERS else data.dtype

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        note_shape(self)
        return self.size * self.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        note_shape(self)
        return getattr(self._raw, "strides", ())

    @property
    def flags(self) -> Any:
        if context.trace is not None:
            context.trace.note_identity(self)
        return flags_of(self._raw)

    @property
    def device(self) -> str:
        """The name of the device that holds the data."""
        return device_of(self._raw).name

    T = property(_method(np.transpose))
    mT = property(_method(np.matrix_transpose))
    real = property(_method(np.real))
    imag = property(_method(np.imag))

    def __getitem__(self, index: Any) -> Any:
        return read(self, index)

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow)
    __matmul__, __rmatmul__ = _binary(operator.matmul)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
    __lt__, __le__ = _binary(operator.lt)[0], _binary(operator.le)[0]
    __gt__, __ge__ = _binary(operator.gt)[0], _binary(operator.ge)[0]
    __eq__, __ne__ = _equality(operator.eq), _equality(operator.ne)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    all, any = _method(np.all), _method(np.any)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    argsort, argpartition = _method(np.argsort), _method(np.argpartition)
    max, min = _method(np.max), _method(np.min)
    sum, prod, mean = _method(np.sum), _method(np.prod), _method(np.mean)
    cumsum, cumprod = _method(np.cumsum), _method(np.cumprod)
    std, var = _method(np.std), _method(np.var)
    choose, take, repeat = _method(np.choose), _method(np.take), _method(np.repeat)
    diagonal, trace, dot = _method(np.diagonal), _method(np.trace), _method(np.dot)
    nonzero, searchsorted = _method(np.nonzero), _method(np.searchsorted)
    ravel, squeeze, swapaxes = _method(np.ravel), _method(np.squeeze), _method(np.swapaxes)
    round = _method(np.round)

    def conj(self) -> Any:
        return np.conjugate(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def astype(
        self,
        dtype: Any,
        order: Any = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Any:
        if casting != "unsafe":
            np.empty(0, self.dtype).astype(dtype, casting=casting)  # For NumPy's error.
        result = call_function(np.astype, (self, dtype), {"copy": copy})
        if order in ("C", "F") and not result.flags[f"{order}_CONTIGUOUS"]:
            return result.copy(order)
        return result

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> Any:
        return call_function(np.clip, (self, min, max, out), kwargs)

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        return call_function(np.compress, (condition, self, axis, out), {})

    def copy(self, order: Any = "C") -> Any:
        if is_scalar(self):
            return self
        return call_function(np.copy, (self, order), {})

    def flatten(self, order: Any = "C") -> Any:
        return as_array(self).ravel(order).copy()

    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> Any:
        new = shape[0] if len(shape) == 1 else shape
        return call_function(np.reshape, (self, new), {"order": order, "copy": copy})

    def transpose(self, *axes: Any) -> Any:
        return call_function(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})
