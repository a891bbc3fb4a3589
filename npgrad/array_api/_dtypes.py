"""Data types, and what the namespace says about itself."""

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
    info = np.finfo(_dtype_of(type))
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo._make((info.bits, *limits, info.dtype))


def iinfo(type: Any, /) -> IntegerInfo:
    info = np.iinfo(_dtype_of(type))
    return IntegerInfo(info.bits, info.max, info.min, info.dtype)


@standard
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    cast = x.astype(dtype, copy=copy)
    return cast if device in (None, x.device) else backward_style.as_value(cast, device=device)


def can_cast(from_: Any, to: Any, /) -> bool:
    return np.can_cast(_dtype_of(from_), to)


def isdtype(dtype: Any, kind: Any) -> bool:
    return np.isdtype(dtype, kind)


def result_type(*arrays_and_dtypes: Any) -> Any:
    return np.result_type(*arrays_and_dtypes)


class Info:
    """The capabilities, devices and data types of the namespace."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        return _devices.CPU.name

    def devices(self) -> tuple[str, ...]:
        return _devices.names()

    def default_dtypes(self, *, device: Any = None) -> dict[str, Any]:
        dtypes = self.dtypes(device=device)
        return {
            "real floating": dtypes["float64"],
            "complex floating": dtypes["complex128"],
            "integral": np.dtype(np.intp),
            "indexing": np.dtype(np.intp),
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, Any]:
        if device is not None:
            _devices.named(device)  # For its error.
        dtypes = {name: np.dtype(name) for name in _NAMES}
        return {name: d for name, d in dtypes.items() if kind is None or np.isdtype(d, kind)}


def __array_namespace_info__() -> Info:
    return Info()
