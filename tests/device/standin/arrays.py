"""A stand-in for ``cupy.ndarray``, with its restrictions and its silent differences from NumPy."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.device.standin import differences, hardware, library

_VIEWS = {
    "broadcast_to", "reshape", "transpose", "swapaxes", "diagonal", "view", "squeeze", "real",
    "imag",
}  # fmt: skip
_INSPECTORS = {
    "shape", "ndim", "size", "result_type", "iscomplexobj", "isrealobj", "can_cast", "common_type",
    "may_share_memory", "shares_memory",
}  # fmt: skip
_WAITING = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "isin"}
_KEEP_LAYOUT = {"copy", "astype", "zeros_like", "ones_like", "empty_like"}
_ATOMIC = {"add": "efdilIL", "maximum": "fdilIL", "minimum": "fdilIL"}


class Pointer(NamedTuple):
    mem: np.ndarray
    ptr: int
    device_id: int

    def __add__(self, offset):
        return self._replace(ptr=self.ptr + offset)


def _wrap(host, device_id, mem=None):
    array = object.__new__(DeviceArray)
    array.host = host
    array.data = Pointer(host if mem is None else mem, host.ctypes.data, device_id)
    return array


def new(host, order="C"):
    """Log a launch, and return its result as an array on the current GPU."""
    hardware.note("launch")
    return _wrap(np.array(host, order=order), hardware.current())


def empty(shape, dtype):
    return _wrap(np.full(shape, 77).astype(dtype), hardware.current())


def upload(host):
    hardware.note(("up", host.size))
    return _wrap(np.array(host, order="A"), hardware.current())


def lower(obj, launches=True):
    """Replace the device arrays in some arguments by their host arrays."""
    if isinstance(obj, DeviceArray):
        if launches and obj.data.device_id != hardware.current():
            pytest.fail("a kernel was given an array of a GPU that is not the current one")
        return obj.host
    if isinstance(obj, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(obj) in (tuple, list):
        return type(obj)(lower(item, launches) for item in obj)
    if type(obj) is dict:
        return {key: lower(item, launches) for key, item in obj.items()}
    return obj


def _to_device(obj, order="C"):
    if isinstance(obj, tuple | list):
        return tuple(map(_to_device, obj))  # Never a named tuple.
    return new(obj, order) if isinstance(obj, np.ndarray | np.generic | bool) else obj


def _is_foreign(obj):
    known = isinstance(obj, DeviceArray | np.ndarray | np.generic)
    return not known and hasattr(obj, "__array_ufunc__")


class Ufunc:
    def __init__(self, ufunc):
        self.ufunc = ufunc

    def __call__(self, *inputs, out=None):
        if any(isinstance(x, list | tuple) for x in inputs):
            raise TypeError("Unsupported type <class 'list'>")
        hosts = lower(inputs)
        weak = [
            np.min_scalar_type(1) if type(x) in (int, float) else np.result_type(x) for x in hosts
        ]
        library.check_loop(self.ufunc, weak)
        with np.errstate(all="ignore"):
            if out is None:
                return _to_device(self._naive(*hosts))
            hardware.note("launch")
            self.ufunc(*hosts, out=lower(out))
        return out

    def _naive(self, *hosts):
        if self.ufunc in (np.floor_divide, np.remainder) and np.result_type(*hosts).kind == "f":
            x, y = hosts
            return np.floor(x / y) if self.ufunc is np.floor_divide else x - np.floor(x / y) * y
        return self.ufunc(*hosts)

    def at(self, x, key, value):
        if x.dtype.char not in _ATOMIC.get(self.ufunc.__name__, ""):
            raise TypeError(f"cupy.{self.ufunc.__name__}.at does not support {x.dtype}")
        hardware.note("launch")
        with np.errstate(all="ignore"):
            self.ufunc.at(lower(x), x._key(key), lower(value))


class DeviceArray(NDArrayOperatorsMixin):
    __array_priority__ = 100

    def __new__(cls, shape, dtype, memptr, strides):
        memory = (
            memptr.mem.reshape(-1, order="A") if memptr.mem.flags.forc else memptr.mem.ravel("K")
        )
        host = np.ndarray(shape, dtype, memory, memptr.ptr - memory.ctypes.data, strides)
        return _wrap(host, memptr.device_id, memptr.mem)

    def __reduce__(self):
        return upload, (self.get("A"),)  # It lands on the current GPU.

    def __deepcopy__(self, memo):
        with hardware.use(self.data.device_id):
            return self.copy()

    def __repr__(self):
        return f"DeviceArray({self.host!r})"

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if any(map(_is_foreign, inputs)):
            return NotImplemented
        if method == "__call__":
            if kwargs.keys() - {"out"}:
                raise TypeError("Wrong arguments")
            return Ufunc(ufunc)(*inputs, out=kwargs.get("out", [None])[0])
        if method == "at":
            return Ufunc(ufunc).at(*inputs)
        if method != "outer" and ufunc not in (np.add, np.multiply):
            raise NotImplementedError(f"{ufunc.__name__}.{method} is not supported yet")
        return _to_device(getattr(ufunc, method)(*lower(inputs), **lower(kwargs)))

    def __array_function__(self, func, types, args, kwargs):
        if not all(issubclass(kind, DeviceArray | np.ndarray) for kind in types):
            return NotImplemented
        path = f"cupy{func.__module__.removeprefix('numpy')}.{func.__name__}"
        try:
            library.check_call(path, args, kwargs, func)
        except AttributeError:
            return NotImplemented
        name = func.__name__
        if name == "where" and not isinstance(args[0], DeviceArray):
            raise AttributeError("'bool' object has no attribute 'astype'")
        if name in ("sliding_window_view", "convolve", "partition"):
            pytest.fail(f"CuPy's {name} waits, or differs from NumPy's on large arrays")
        if name.endswith("_like") and kwargs.get("shape") == ():
            kwargs = {**kwargs, "shape": None}
        if func.__module__ == "numpy.linalg" and name != "norm":
            return _linalg(func, lower(args), lower(kwargs))
        return self._call(name, differences.imitation(func), args, kwargs)

    def _call(self, name, func, args, kwargs):
        is_view = name in _VIEWS or (name == "einsum" and len(args) == 2)
        launches = not is_view and name not in _INSPECTORS
        if name in _WAITING:
            hardware.note("wait")
        with np.errstate(all="ignore"):
            result = func(*lower(args, launches), **lower(kwargs, launches))
        if name in _INSPECTORS:
            return result
        if isinstance(result, np.ndarray) and not launches:
            if np.may_share_memory(result, self.host) or not result.size:
                return self._view(result)
            lower(self)  # It is a copy after all.
        return _to_device(result, "K" if name in _KEEP_LAYOUT else "C")

    def _view(self, host):
        return _wrap(host, self.data.device_id, self.data.mem)

    def __getattr__(self, name):
        if name.startswith("__") or name in ("ctypes", "flat", "base", "device", "host"):
            raise AttributeError(name)
        library.find(f"cupy.ndarray.{name}")
        attribute = getattr(self.host, name)
        if not callable(attribute):
            return self._view(attribute) if isinstance(attribute, np.ndarray) else attribute

        def method(*args, **kwargs):
            unbound = getattr(np.ndarray, name)
            library.check_call(f"cupy.ndarray.{name}", (self, *args), kwargs, unbound)
            return self._call(name, unbound, (self, *args), kwargs)

        return method

    base = None  # CuPy's views that are made from a pointer have no base either.

    @property
    def flags(self):
        flags = self.host.flags
        return _Flags(
            c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous, fnc=flags.fnc
        )

    def get(self, order="C"):
        hardware.note(("down", self.size))
        return np.array(self.host, order=order)

    def _key(self, key):
        """Convert an index for NumPy, wrapping out-of-range index arrays around as CuPy does."""
        items = [
            x if isinstance(x, np.ndarray) else lower(x)
            for x in (key if type(key) is tuple else [key])
        ]
        widths = [
            x.ndim if getattr(x, "dtype", 0) == "?" else x is not None and x is not ...
            for x in items
        ]
        axis = 0
        for i, (item, width) in enumerate(zip(items, widths, strict=True)):
            if isinstance(item, np.ndarray) and item.dtype == bool:
                hardware.note("wait")
            elif isinstance(item, np.ndarray) and axis < self.ndim and self.shape[axis]:
                items[i] = np.asarray(item % self.shape[axis])
            axis += self.ndim - sum(widths) if item is ... else width
        return tuple(items) if any(item is ... for item in items) else (*items, ...)

    def __getitem__(self, key):
        key = self._key(key)
        if any(isinstance(item, np.ndarray) for item in key):
            return new(lower(self)[key])
        return self._view(self.host[key])  # Even a single element.

    def __setitem__(self, key, value):
        host, key, value = lower(self), self._key(key), lower(value)
        hardware.note("launch")
        if np.shares_memory(host[key], value) and host[key].ctypes.data != value.ctypes.data:
            pytest.fail("CuPy would read elements that it has already overwritten")
        if any(isinstance(item, np.ndarray) and item.dtype != bool for item in key):
            positions = np.arange(host.size).reshape(host.shape)[key]
            values = np.empty(positions.shape, host.dtype)
            values[...] = value
            host.flat[positions.ravel()[::-1]] = values.ravel()[::-1]  # The first writer wins.
        else:
            host[key] = value

    def __len__(self):
        return len(self.host)

    def item(self):
        return self.get().item()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __complex__(self):
        return complex(self.get())


class _Flags(SimpleNamespace):
    def __getitem__(self, name):
        return {"C_CONTIGUOUS": self.c_contiguous, "F_CONTIGUOUS": self.f_contiguous}[name]


def _linalg(func, args, kwargs):
    """Imitate ``cupy.linalg``, which reports errors only on request, and does not broadcast."""
    if func is np.linalg.solve and args[1].ndim > 1 and args[0].shape[:-1] != args[1].shape[:-1]:
        raise ValueError("a must have (..., M, M) shape and b must have (..., M, K)")
    if hardware.state.linalg == "raise":
        hardware.note("wait")
    elif func in (np.linalg.solve, np.linalg.inv, np.linalg.cholesky):
        pytest.fail(f"{func.__name__} would give wrong numbers for a singular matrix")
    with np.errstate(all="ignore"):
        result = differences.imitation(func)(*args, **kwargs)
    if func is np.linalg.eig or func is np.linalg.eigvals:
        raise RuntimeError("geev is not available")
    return _to_device(result)
