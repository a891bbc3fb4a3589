"""``Array``: a duck array that NumPy's functions can differentiate."""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from npgrad.autodiff import array_pickles, backward_style
from npgrad.core.advice import how_to_give_a_rule
from npgrad.core.context import context, note_shape
from npgrad.core.escape_guards import (
    TEXT,
    observe,
    refuse_loss,
    remember,
    share_memory,
    share_on_host,
)
from npgrad.core.operands import as_array
from npgrad.core.placement import note_explicit_move
from npgrad.core.registry import handlers
from npgrad.core.storage import link_of
from npgrad.core.structures import Elementwise
from npgrad.core.tape import AMBIENT, in_transform, node_on, recording
from npgrad.core.values import (
    CLASSES,
    DEVICE_SCALAR,
    HOST_CLASSES,
    PYTHON_NUMBERS,
    SCALAR_TYPES,
    Value,
    as_plain,
    is_array,
    is_differentiated,
    is_scalar,
    live_nodes,
    on_host,
)
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.dispatch import NO_OPTIONS, Op, apply, move, to_host
from npgrad.errors import NonDifferentiableError
from npgrad.memory.elements import LAZY_ROW, LAZY_SCALAR, Elements, LazyElement
from npgrad.memory.indexing import (
    accumulate,
    deliver,
    detached_view,
    is_view,
    read,
    refresh,
    root_is_tracked_alike,
    root_of,
    write,
)
from npgrad.numpy_api.arithmetic import on_arrays, on_doubles
from npgrad.numpy_api.flat_iterator import FlatIterator
from npgrad.numpy_api.methods import Surface, can_combine
from npgrad.numpy_api.scalar_subscripts import make_subscript_only

_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_to_number = Op(
    "item", lambda x: x.item(), lambda g: g, structure=Elementwise(), linear=True, converts=True
)
_FILLING = "If you are filling a buffer, create it with np.zeros(shape, like=x)."
_UPDATING = "To update a parameter, write `with npgrad.no_grad(): x -= step`."


class _OutsideTransforms:
    """An attribute of the ``backward()`` style, which values inside a transform lack.

    Much code says ``if hasattr(x, "detach")``, and would otherwise drop the gradient.
    """

    def __init__(self, attribute: Any) -> None:
        self.attribute, self.__doc__ = attribute, attribute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, array: Any, owner: type) -> Any:
        self._check(array)
        return self.attribute.__get__(array, owner)

    def __set__(self, array: Any, value: Any) -> None:
        self._check(array)
        self.attribute.__set__(array, value)

    def _check(self, array: Any) -> None:
        if in_transform(array):
            raise AttributeError(
                f"a value inside a transform has no .{self.name}, because the transform (such as "
                "npgrad.grad) returns the gradient itself. To treat the value as a constant, use "
                "npgrad.stop_gradient(x)."
            )


class Array(Value, Surface):
    """An array or a scalar whose operations npgrad can differentiate.

    It has the attributes, methods and operators of an ndarray, and NumPy's functions accept it.
    Transforms such as `npgrad.grad` take and return plain NumPy data, and make these objects only
    while your function runs. You need one of your own for the ``backward()`` style or for a GPU,
    and you make it with `npgrad.asarray`.

    See Also
    --------
    npgrad.asarray : Make an Array.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> x = npgrad.asarray([0.0, 1.0], requires_grad=True)
    >>> np.sum(x * np.exp(x)).backward()
    >>> x.grad.numpy().round(3)
    array([1.   , 5.437])
    """

    __slots__ = ()
    _refresh = refresh

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make an Array with npgrad.asarray(...)")

    if TYPE_CHECKING:  # Scalars lack these at run time, as NumPy's do.

        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...

    @_OutsideTransforms
    def backward(self, gradient: Any = None, *, retain_graph: bool = False) -> None:
        """Compute the gradient of this value, and add it to the ``.grad`` of each parameter.

        The parameters are the arrays with ``requires_grad=True`` that the value was computed from.

        Parameters
        ----------
        gradient : array_like, optional
            The gradient of your loss with respect to this array, with the same shape. It is needed
            unless this array is a real scalar.
        retain_graph : bool, default False
            Keep the intermediate values, so that ``backward`` can be called again.

        Raises
        ------
        RuntimeError
            If the value depends on no parameter, or an earlier call has freed the intermediate
            values.

        Examples
        --------
        >>> import npgrad
        >>> w = npgrad.asarray([1.0, 2.0], requires_grad=True)
        >>> (w @ w).backward()
        >>> w.grad
        Array([2., 4.])
        """
        backward_style.backward(self, gradient, retain_graph)

    grad = _OutsideTransforms(property(backward_style.get_grad, backward_style.set_grad))
    requires_grad = _OutsideTransforms(
        property(backward_style.requires_grad, backward_style.set_requires_grad)
    )

    @_OutsideTransforms
    def detach(self) -> Array:
        """Return an array on the same memory that ``backward()`` treats as a constant.

        Returns
        -------
        Array
            A view of this array, with ``requires_grad`` false.

        Examples
        --------
        >>> import npgrad
        >>> w = npgrad.asarray(3.0, requires_grad=True)
        >>> (w * w.detach()).backward()
        >>> w.grad.item()
        3.0
        """
        return detached_view(self)  # type: ignore[return-value]

    @_OutsideTransforms
    def numpy(self) -> np.ndarray[Any, Any]:
        """Return the contents as a plain ndarray, which carries no gradient.

        Returns
        -------
        numpy.ndarray
            On the CPU it shares this array's memory. From a GPU it is a copy.

        Examples
        --------
        >>> import npgrad
        >>> npgrad.asarray([1.0, 2.0], requires_grad=True).numpy()
        array([1., 2.])
        """
        data = observe(self, "was converted by .numpy()")
        if isinstance(self._raw, np.ndarray):
            link_of(self).storage.allow_plain_alias()
        return np.asarray(data)

    def to(self, device: Any = None, dtype: Any = None) -> Array:
        """Move this array to another device, or cast it to another dtype.

        Gradients flow back through the conversion.

        Parameters
        ----------
        device : str, optional
            ``"cpu"``, ``"cuda"``, or a GPU by its number, as in ``"cuda:1"``.
        dtype : dtype, optional
            The dtype of the result.

        Returns
        -------
        Array
            The converted array, or this array itself if nothing changes.

        Examples
        --------
        >>> import numpy as np
        >>> import npgrad
        >>> npgrad.asarray([1.0, 2.0]).to("cpu", np.float32)
        Array([1., 2.], dtype=float32)
        """
        moved = self if device is None else move(self, device)
        if moved is not self:
            note_explicit_move()
        return moved if dtype is None else moved.astype(dtype, copy=False)

    def to_device(self, device: Any, /, *, stream: None = None) -> Array:
        """Move this array to another device, under the name that the array API standard uses.

        Parameters
        ----------
        device : str
            ``"cpu"``, ``"cuda"``, or a GPU by its number, as in ``"cuda:1"``.
        stream : None
            Streams are not supported.

        Returns
        -------
        Array
            The same result as that of ``to(device)``.

        Examples
        --------
        >>> import npgrad
        >>> npgrad.asarray([1.0, 2.0]).to_device("cpu").device
        'cpu'
        """
        if stream is not None:
            raise ValueError("npgrad does not support stream= in to_device. Leave it out.")
        return self.to(device)

    def item(self, *index: Any) -> Any:
        """Return one element as a Python number.

        Inside a transform such as `npgrad.grad` the number keeps its derivative. In the
        ``backward()`` style it is a constant.

        Parameters
        ----------
        *index : int or tuple of int
            The position of the element, as for `numpy.ndarray.item`. An array of one element needs
            none.

        Returns
        -------
        float, int, complex or bool
            The element.

        Examples
        --------
        >>> import npgrad
        >>> npgrad.asarray([[1.0, 2.0], [3.0, 4.0]]).item(1, 0)
        3.0
        """
        if type(self._raw) in PYTHON_NUMBERS:
            element = self
        elif index:
            key = index[0] if len(index) == 1 else index
            element = self[key] if isinstance(key, tuple) else self.ravel()[key]
        elif self.size == 1:
            element = self[(0,) * self.ndim]
        else:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        if in_transform(element):
            return _tracked_number(element)
        with recording(False):
            return _tracked_number(element)

    def tolist(self) -> Any:
        """Return the contents as nested lists of numbers, which keep their derivatives."""
        if not live_nodes(self):
            return on_host(self).tolist()
        return [row.tolist() for row in to_host(self)] if self.ndim else _tracked_number(self)

    def view(self, dtype: Any = None, type: Any = None) -> Any:
        """Return a view of the same memory. An array with a gradient cannot take another dtype."""
        if inspect.isclass(dtype) and issubclass(dtype, np.ndarray):
            dtype, type = None, dtype
        if type not in (None, np.ndarray):
            if is_scalar(self):
                return self.view(dtype)  # As NumPy's scalars do.
            if context.capture is not None:
                return context.capture.view_as(self.view(dtype), type)
            remedy = "Wrap the function in npgrad.differentiable."
            plain = share_on_host(self, f"was made into a {type.__name__}", remedy)
            return plain.view(dtype or self.dtype, type)
        if dtype is None or np.dtype(dtype) == self.dtype:
            return self if is_scalar(self) else self[...]
        return share_on_host(self, f"was reinterpreted as {np.dtype(dtype)}").view(dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        how, remedy = "was converted to a plain ndarray", _remedy(self, _FILLING)
        if copy:
            return np.array(refuse_loss(self, how, remedy), dtype)
        if copy is False and device_of(self._raw) is not CPU:
            raise ValueError(f"an array on {self.device!r} cannot become an ndarray without a copy")
        return np.asarray(share_on_host(self, how, remedy), dtype)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in _API_VERSIONS:
            raise ValueError(
                f"npgrad does not support version {api_version!r} of the array API standard; "
                f"it supports {', '.join(_API_VERSIONS)}"
            )
        return import_module("npgrad.array_api")

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        data = share_memory(self, "was exported through DLPack")
        return _as_raw_array(data).__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )

    def __dlpack_device__(self) -> Any:
        return _as_raw_array(self._raw).__dlpack_device__()

    def tobytes(self, order: Any = "C") -> bytes:
        return np.asarray(refuse_loss(self, "was converted to bytes")).tobytes(order)

    def tofile(self, *args: Any, **kwargs: Any) -> None:
        np.asarray(refuse_loss(self, "was written to a file")).tofile(*args, **kwargs)

    @property
    def data(self) -> Any:
        return share_on_host(self, "was asked for its memory", _UPDATING).data

    @property
    def ctypes(self) -> Any:
        remedy = how_to_give_a_rule() if is_differentiated(self) else ""
        return share_on_host(self, "was asked for its address", remedy).ctypes

    def __reduce_ex__(self, protocol: Any) -> Any:
        return array_pickles.reduced(self)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Any:
        return backward_style.deep_copy(self)

    def __float__(self) -> float:
        remedy = _remedy(self, f"Use NumPy's functions in place of math's. {_FILLING}")
        return float(refuse_loss(self, "was converted to a Python float", remedy))

    def __complex__(self) -> complex:
        return complex(refuse_loss(self, "was converted to a Python complex"))

    def __bool__(self) -> bool:
        if context.trace is None:
            return bool(self._raw if type(self) in HOST_CLASSES else as_plain(self))
        return bool(observe(self if self.dtype == bool else self != 0, "decided a branch"))

    def __int__(self) -> int:
        return self._whole(np.trunc)

    def _whole(self, rounding: np.ufunc) -> int:
        """Convert to a Python int. A trace then depends on that int, and not on the float."""
        if self.dtype.kind != "f":
            return int(observe(self, "became an int"))
        whole = rounding(self)
        if live_nodes(whole):
            observe(whole.astype(np.int64), "became an int")
        return int(as_plain(whole))

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            operator.index(as_plain(self))  # Raise NumPy's error before a trace takes note.
        return operator.index(observe(self, "became an int"))

    def __format__(self, spec: str) -> str:
        return format(self._shown(), spec)

    def __str__(self) -> str:
        return str(self._shown())

    def __repr__(self) -> str:
        data = np.asarray(self._shown())
        notes = [np.array2string(data, separator=", ", prefix="Array(")]
        if data.dtype.name not in ("float64", "complex128", "int64", "bool"):
            notes.append(f"dtype={data.dtype}")
        if self.device != CPU.name:
            notes.append(f"device={self.device!r}")
        if in_transform(self):
            notes.append("tracked")
        elif node_on(AMBIENT, self):
            notes.append("requires_grad=True")
        return f"Array({', '.join(notes)})"

    def _shown(self) -> Any:
        return observe(self, TEXT)


def asarray(
    obj: Any,
    dtype: Any = None,
    *,
    device: str | None = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Array:
    """Convert data to an `Array`, for the ``backward()`` style or for a GPU.

    Unless a copy is asked for or needed, the result shares the memory of an ndarray. Transforms
    such as `npgrad.grad` take plain arrays, so they do not need this function.

    Parameters
    ----------
    obj : array_like
        Anything that `numpy.asarray` takes, or nested lists of `Array` objects.
    dtype : dtype, optional
        The dtype of the result. By default it is that of `obj`.
    device : str, optional
        ``"cpu"``, ``"cuda"``, or a GPU by its number, as in ``"cuda:1"``. By default it is the
        device of `obj`.
    copy : bool, optional
        If true, always copy. If false, raise `ValueError` if a copy is needed.
    requires_grad : bool, default False
        Make the result a parameter, whose ``.grad`` is filled by ``backward()``. Integers then
        become float64.

    Returns
    -------
    Array
        The converted data.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> w = npgrad.asarray([1, 2], requires_grad=True)
    >>> np.sum(w**3).backward()
    >>> w.grad
    Array([ 3., 12.])
    """
    return backward_style.as_value(
        obj, dtype, device=device, copy=copy, requires_grad=requires_grad
    )


def _remedy(x: Array, without_capture: str) -> str:
    """Advise on a conversion. Capture follows Python's, so under it compiled code has made one."""
    if context.capture is not None and is_differentiated(x):
        return how_to_give_a_rule()
    return without_capture


def _as_raw_array(data: Any) -> Any:
    return data if is_array(data) else np.asarray(data)


def _tracked_number(element: Any) -> Any:
    """Return a scalar as a Python number, which is wrapped only if a level has to track it."""
    if not isinstance(element, Value):
        return element.item()
    if type(element._raw) in PYTHON_NUMBERS:
        return element if live_nodes(element) else element._raw
    if element._raw.dtype.kind not in "fc" or not live_nodes(element):
        return observe(element, "became an int").item()
    return _to_number(to_host(element))


def _in_place(fn: Callable[[Any, Any], Any]) -> Any:
    def method(self: Any, other: Any) -> Any:
        if not can_combine(other):
            return NotImplemented
        if fn is operator.add and accumulate(self, other):
            return self
        return deliver(apply(handlers[fn], (self, other), NO_OPTIONS), self)

    return method


class _NDArray(Array):
    """An ``Array`` that holds an ndarray."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def __len__(self) -> int:
        note_shape(self)
        return len(self._raw)

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        note_shape(self)
        return iter(Elements(self))

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    __add__, __radd__ = on_arrays(operator.add)
    __sub__, __rsub__ = on_arrays(operator.sub)
    __mul__, __rmul__ = on_arrays(operator.mul)
    __truediv__, __rtruediv__ = on_arrays(operator.truediv)
    __pow__, __rpow__ = on_arrays(operator.pow)

    __getitem__ = read
    __setitem__ = write
    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)
    __ifloordiv__, __imod__ = _in_place(operator.floordiv), _in_place(operator.mod)
    __ipow__, __imatmul__ = _in_place(operator.pow), _in_place(operator.matmul)
    __iand__, __ior__ = _in_place(operator.and_), _in_place(operator.or_)
    __ixor__ = _in_place(operator.xor)
    __ilshift__, __irshift__ = _in_place(operator.lshift), _in_place(operator.rshift)

    real = Surface.real.setter(lambda self, value: write(self.real, ..., value))
    imag = Surface.imag.setter(lambda self, value: write(self.imag, ..., value))
    flat = property(
        FlatIterator, lambda self, value: FlatIterator(self).__setitem__(slice(None), value)
    )

    @property
    def shape(self) -> tuple[int, ...]:
        if context.trace is not None:
            return context.trace.read_shape(self, sys._getframe(1).f_code)
        return self._raw.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        self._set_shape(shape)

    def _set_shape(self, shape: Any) -> None:
        """From NumPy 2.5 on, subclasses of ndarray call this instead of the setter."""
        view = self.reshape(shape, copy=False)
        self._raw, self._nodes, self._link = view._raw, view._nodes, view._link

    @property
    def base(self) -> Any:
        if context.trace is not None:
            context.trace.note_identity(self)
        if not is_view(self):
            return None
        if not root_is_tracked_alike(self):
            observe(self, "was asked for its base")
        return root_of(link_of(self))

    def fill(self, value: Any) -> None:
        write(self, ..., as_array(value).reshape(()))

    def put(self: Any, indices: Any, values: Any, mode: Any = "raise") -> None:
        np.put(self, indices, values, mode)

    def sort(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        write(self, ..., np.sort(self, operator.index(axis), *args, **kwargs))

    def partition(self, kth: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        write(self, ..., np.partition(self, kth, operator.index(axis), *args, **kwargs))

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        new = shape[0] if len(shape) == 1 else shape
        if np.prod(new) != self.size:
            raise remember(
                NonDifferentiableError(
                    "an npgrad array cannot change its size in place; use x = np.resize(x, shape)"
                )
            )
        self.shape = new

    def setflags(self, write: bool | None = None) -> None:
        self._raw.setflags(write=write)


class _DeviceArray(_NDArray):
    """An ``Array`` that holds an array of another device."""

    __slots__ = ()


def _of_integer(name: str) -> property:
    """Return a property that only integers have. Reading it makes a trace depend on the value."""

    def get(self: Any) -> Any:
        getattr(self._raw, name)  # Raise the usual error before a trace takes note.
        return getattr(refuse_loss(self, f"was asked for its {name}"), name)

    return property(get)


class _Scalar(Array):
    """An ``Array`` that holds a NumPy scalar or a Python number. It is immutable."""

    __slots__ = ()

    bit_count, bit_length, to_bytes, numerator, denominator = map(
        _of_integer, ("bit_count", "bit_length", "to_bytes", "numerator", "denominator")
    )

    __add__, __radd__ = on_doubles(operator.add)
    __sub__, __rsub__ = on_doubles(operator.sub)
    __mul__, __rmul__ = on_doubles(operator.mul)
    __truediv__, __rtruediv__ = on_doubles(operator.truediv)
    __pow__, __rpow__ = on_doubles(operator.pow)

    def __hash__(self) -> int:
        # A cache that is keyed on the value would answer with another variable's gradient.
        return hash(refuse_loss(self, "was used as a dictionary key or in a cache"))

    def __round__(self, ndigits: int | None = None) -> Any:
        if ndigits is None:
            return self._whole(np.rint)
        return _round(to_host(self), ndigits=ndigits)

    def __floor__(self) -> int:
        return self._whole(np.floor)

    def __ceil__(self) -> int:
        return self._whole(np.ceil)

    def __trunc__(self) -> int:
        return self._whole(np.trunc)

    def as_integer_ratio(self) -> tuple[int, int]:
        return refuse_loss(self, "was converted to a fraction").as_integer_ratio()

    def is_integer(self) -> bool:
        return bool(self % 1 == 0)


class _DeviceScalar(_Scalar):
    """An ``Array`` that holds a 0-d array of another device, in place of a NumPy scalar."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return read(np.copy(self), index)


class _LazyScalar(LazyElement, _Scalar):
    __slots__ = ("_batch", "_position")


class _LazyRow(LazyElement, _NDArray):
    __slots__ = ("_batch", "_position")


_round = Op("round", lambda x, *, ndigits: round(x, ndigits), structure=Elementwise())


make_subscript_only(_Scalar)
make_subscript_only(_DeviceScalar)
make_subscript_only(_LazyScalar)
CLASSES.update({LAZY_SCALAR: _LazyScalar, LAZY_ROW: _LazyRow})
CLASSES[DEVICE_SCALAR] = _DeviceScalar
CLASSES.update({object: _DeviceArray, np.ndarray: _NDArray, **dict.fromkeys(SCALAR_TYPES, _Scalar)})
HOST_CLASSES.update({_NDArray, _Scalar, _LazyScalar, _LazyRow})
for _class in {*CLASSES.values()}:
    _class.__name__ = "Array"  # For Python's own error messages.
