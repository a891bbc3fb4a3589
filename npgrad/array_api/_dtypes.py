"""Data types, and the inspection interface of the namespace."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from npgrad.array_api._results import standard
from npgrad.autodiff import backward_style
from npgrad.device import registry as _devices

_NAMES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128"
).split()


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: Any


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: Any


def _dtype_of(x: Any) -> Any:
    return x if isinstance(x, type) else getattr(x, "dtype", x)


def finfo(type: Any, /) -> FloatInfo:
    """Return the precision and range of a floating-point data type.

    Parameters
    ----------
    type : dtype or array
        A real or complex floating-point type, or an array of that type.

    Returns
    -------
    namedtuple
        The fields are ``bits``, ``eps``, ``max``, ``min``, ``smallest_normal`` and ``dtype``. All
        but the last are Python numbers.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.finfo(xp.float64).eps
    2.220446049250313e-16
    """
    info = np.finfo(_dtype_of(type))
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo._make((info.bits, *limits, info.dtype))


def iinfo(type: Any, /) -> IntegerInfo:
    """Return the range of an integer data type.

    Parameters
    ----------
    type : dtype or array
        An integer type, or an array of that type.

    Returns
    -------
    namedtuple
        The fields are ``bits``, ``max``, ``min`` and ``dtype``.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.iinfo(xp.int8).max
    127
    """
    info = np.iinfo(_dtype_of(type))
    return IntegerInfo(info.bits, info.max, info.min, info.dtype)


@standard
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    """Convert an array to another data type.

    Parameters
    ----------
    x : Array or ndarray
        The input array.
    dtype : dtype
        The data type of the result.
    copy : bool, default True
        Whether to copy even if `x` already has that type.
    device : str, optional
        Where to place the result. The default is the device of `x`.

    Returns
    -------
    Array
        The converted values.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.astype(xp.asarray([1, 2]), xp.float32)
    Array([1., 2.], dtype=float32)
    """
    cast = x.astype(dtype, copy=copy)
    return cast if device in (None, x.device) else backward_style.as_value(cast, device=device)


def can_cast(from_: Any, to: Any, /) -> bool:
    """Return whether NumPy's rules allow a safe cast from one data type to another.

    Parameters
    ----------
    from_ : dtype or array
        The type to convert from, or an array of that type.
    to : dtype
        The type to convert to.

    Returns
    -------
    bool
        Whether the cast is safe.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.can_cast(xp.float64, xp.float32)
    False
    """
    return np.can_cast(_dtype_of(from_), to)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Return whether a data type belongs to a kind.

    Parameters
    ----------
    dtype : dtype
        The type to test.
    kind : str, dtype or tuple
        A data type, or one of ``"bool"``, ``"signed integer"``, ``"unsigned integer"``,
        ``"integral"``, ``"real floating"``, ``"complex floating"`` and ``"numeric"``. A tuple
        matches if any of its items does.

    Returns
    -------
    bool
        Whether `dtype` matches.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.isdtype(xp.float32, "real floating")
    True
    """
    return np.isdtype(dtype, kind)


def result_type(*arrays_and_dtypes: Any) -> Any:
    """Return the data type that arithmetic between the arguments would have.

    Parameters
    ----------
    *arrays_and_dtypes : array, dtype or scalar
        The operands, or their types.

    Returns
    -------
    dtype
        The promoted type.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.result_type(xp.float32, xp.complex64)
    dtype('complex64')
    """
    return np.result_type(*arrays_and_dtypes)


class Info:
    """The capabilities, devices and data types of the namespace."""

    def capabilities(self) -> dict[str, Any]:
        """Return which optional features of the standard are supported."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        """Return the name of the CPU device."""
        return _devices.CPU.name

    def devices(self) -> tuple[str, ...]:
        """Return the names of the devices."""
        return _devices.names()

    def default_dtypes(self, *, device: Any = None) -> dict[str, Any]:
        """Return the default data type for each kind of number, and for indices."""
        dtypes = self.dtypes(device=device)
        return {
            "real floating": dtypes["float64"],
            "complex floating": dtypes["complex128"],
            "integral": np.dtype(np.intp),
            "indexing": np.dtype(np.intp),
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, Any]:
        """Return the data types by name, or only those of a `kind` that `isdtype` accepts."""
        if device is not None:
            _devices.named(device)  # This raises if there is no such device.
        dtypes = {name: np.dtype(name) for name in _NAMES}
        return {name: d for name, d in dtypes.items() if kind is None or np.isdtype(d, kind)}


def __array_namespace_info__() -> Info:
    """Return an object that lists the features, devices and data types of the namespace.

    Returns
    -------
    object
        Its methods are ``capabilities``, ``default_device``, ``devices``, ``default_dtypes`` and
        ``dtypes``.

    Examples
    --------
    >>> import npgrad.array_api as xp
    >>> xp.__array_namespace_info__().default_device()
    'cpu'
    """
    return Info()
