"""The attributes, methods and operators of ndarray, each implemented as a NumPy call."""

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

# The functions that dispatch only on ``like=``. NumPy removes that keyword before it calls
# ``__array_function__``, so it has to be put back.
TAKES_LIKE: set[Any] = set()
_ARRAY_LIKE = (Duck, np.ndarray, list, tuple, range)
_PLAIN = frozenset({*SCALAR_TYPES, np.ndarray})


def can_combine(other: Any) -> bool:
    """Return whether an operator should treat ``other`` as an array, rather than defer to it."""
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
        # An int times a list or tuple repeats it.
        return not isinstance(self._raw, int | np.integer)
    return can_combine(other)


def _takes_precedence(other: Any, self: Any, fn: Any) -> bool:
    """Return whether the plain program would leave an operator to the other operand's method."""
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


def _method(func: Callable[..., Any], returns: str) -> Any:
    """Make the method that calls ``func``. ``returns`` names its result in the docstring."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return call_function(func, (self, *args), kwargs)

    method.__name__ = func.__name__
    method.__doc__ = (
        f"Return {returns}, like `numpy.ndarray.{func.__name__}`.\n\n"
        f"See `numpy.{func.__name__}` for the parameters."
    )
    return method


def _attribute(func: Callable[..., Any], doc: str) -> Any:
    return property(lambda self: call_function(func, (self,), {}), doc=doc)


class Surface(Duck):
    """The part of ndarray's interface that reads an array without changing it.

    ``Array`` and the wrapped cotangents both inherit it.
    """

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
        """The length of each axis, as in `numpy.ndarray.shape`."""
        if context.trace is not None:
            return context.trace.read_shape(self, sys._getframe(1).f_code)
        return getattr(self._raw, "shape", ())

    @property
    def ndim(self) -> int:
        """The number of axes, as in `numpy.ndarray.ndim`."""
        return getattr(self._raw, "ndim", 0)

    @property
    def size(self) -> int:
        """The number of elements, as in `numpy.ndarray.size`."""
        if context.trace is not None:
            return count_of(context.trace.read_shape(self, sys._getframe(1).f_code))
        return getattr(self._raw, "size", 1)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The data type of the elements, as in `numpy.ndarray.dtype`."""
        data = self._raw
        return np.result_type(data) if type(data) in PYTHON_NUMBERS else data.dtype

    @property
    def itemsize(self) -> int:
        """The size of one element in bytes, as in `numpy.ndarray.itemsize`."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The size of all elements in bytes, as in `numpy.ndarray.nbytes`."""
        note_shape(self)
        return self.size * self.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        """The step in bytes along each axis, as in `numpy.ndarray.strides`."""
        note_shape(self)
        return getattr(self._raw, "strides", ())

    @property
    def flags(self) -> Any:
        """Information about the memory layout, as in `numpy.ndarray.flags`."""
        if context.trace is not None:
            context.trace.note_identity(self)
        return flags_of(self._raw)

    @property
    def device(self) -> str:
        """The name of the device that holds the data, such as ``"cpu"``.

        Examples
        --------
        >>> import npgrad
        >>> npgrad.asarray([1.0, 2.0]).device
        'cpu'
        """
        return device_of(self._raw).name

    T = _attribute(np.transpose, "A view with the axes reversed, as in `numpy.ndarray.T`.")
    mT = _attribute(
        np.matrix_transpose, "A view with the last two axes swapped, as in `numpy.ndarray.mT`."
    )
    real = _attribute(np.real, "The real part, as in `numpy.ndarray.real`.")
    imag = _attribute(np.imag, "The imaginary part, as in `numpy.ndarray.imag`.")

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

    all = _method(np.all, "whether all elements along an axis are true")
    any = _method(np.any, "whether any element along an axis is true")
    argmax = _method(np.argmax, "the indices of the maxima along an axis")
    argmin = _method(np.argmin, "the indices of the minima along an axis")
    argsort = _method(np.argsort, "the indices that would sort the array")
    argpartition = _method(np.argpartition, "the indices that would partition the array")
    max = _method(np.max, "the maximum along an axis")
    min = _method(np.min, "the minimum along an axis")
    sum = _method(np.sum, "the sum along an axis")
    prod = _method(np.prod, "the product along an axis")
    mean = _method(np.mean, "the mean along an axis")
    cumsum = _method(np.cumsum, "the cumulative sum along an axis")
    cumprod = _method(np.cumprod, "the cumulative product along an axis")
    std = _method(np.std, "the standard deviation along an axis")
    var = _method(np.var, "the variance along an axis")
    choose = _method(np.choose, "the choices that the array's integers select")
    take = _method(np.take, "the elements at the given indices")
    repeat = _method(np.repeat, "an array with each element repeated")
    diagonal = _method(np.diagonal, "a diagonal of the array")
    trace = _method(np.trace, "the sum along a diagonal")
    dot = _method(np.dot, "the dot product with another array")
    nonzero = _method(np.nonzero, "the indices of the nonzero elements")
    searchsorted = _method(np.searchsorted, "the indices at which values keep the array sorted")
    ravel = _method(np.ravel, "the elements as a 1-D array")
    squeeze = _method(np.squeeze, "the array without axes of length 1")
    swapaxes = _method(np.swapaxes, "a view with two axes swapped")
    round = _method(np.round, "the elements rounded to a number of decimals")

    def conj(self) -> Any:
        """Return the complex conjugate of each element, like `numpy.ndarray.conj`."""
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
        """Return the array cast to a data type, like `numpy.ndarray.astype`.

        A cast to an integer or boolean type has a derivative of 0.
        """
        if casting != "unsafe":
            np.empty(0, self.dtype).astype(dtype, casting=casting)  # For NumPy's error.
        result = call_function(np.astype, (self, dtype), {"copy": copy})
        if order in ("C", "F") and not result.flags[f"{order}_CONTIGUOUS"]:
            return result.copy(order)
        return result

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> Any:
        """Return the values limited to ``[min, max]``, like `numpy.ndarray.clip`."""
        return call_function(np.clip, (self, min, max, out), kwargs)

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        """Return the slices that a condition selects, like `numpy.ndarray.compress`."""
        return call_function(np.compress, (condition, self, axis, out), {})

    def copy(self, order: Any = "C") -> Any:
        """Return a copy of the array, like `numpy.ndarray.copy`.

        Gradients flow through the copy. `npgrad.stop_gradient` gives a value without them.
        """
        if is_scalar(self):
            return self
        return call_function(np.copy, (self, order), {})

    def flatten(self, order: Any = "C") -> Any:
        """Return a copy of the array with one axis, like `numpy.ndarray.flatten`."""
        return as_array(self).ravel(order).copy()

    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> Any:
        """Return the same elements in a new shape, like `numpy.ndarray.reshape`."""
        new = shape[0] if len(shape) == 1 else shape
        return call_function(np.reshape, (self, new), {"order": order, "copy": copy})

    def transpose(self, *axes: Any) -> Any:
        """Return a view with the axes permuted, like `numpy.ndarray.transpose`."""
        return call_function(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})
