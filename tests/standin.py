"""A device that is as strict as CuPy, backed by NumPy, so that rules are portable without a GPU.

Like CuPy's, its arrays refuse host arrays and lists as operands, refuse implicit conversion to
NumPy, and give 0-d arrays where NumPy gives scalars.
"""

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from npgrad import device
from npgrad.device.base import Device

NAME = "standin"


def _lower(obj, host_allowed=False):
    if isinstance(obj, DeviceArray):
        return obj.host
    if isinstance(obj, np.ndarray) and not host_allowed:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(obj) in (tuple, list):
        return type(obj)(_lower(item, host_allowed) for item in obj)
    if type(obj) is dict:
        return {key: _lower(item, host_allowed) for key, item in obj.items()}
    return obj


def _lift(obj):
    if isinstance(obj, np.ndarray | np.generic):
        return DeviceArray(np.asarray(obj))
    if isinstance(obj, tuple | list):
        return getattr(obj, "_make", type(obj))(map(_lift, obj))
    return obj


def _is_foreign(obj):
    known = isinstance(obj, DeviceArray | np.ndarray | np.generic)
    return not known and hasattr(obj, "__array_ufunc__")


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, host):
        self.host = host

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if any(map(_is_foreign, inputs)):
            return NotImplemented
        if method == "at":
            return ufunc.at(_lower(inputs[0]), _lower(inputs[1], True), *_lower(inputs[2:]))
        if any(isinstance(x, list | tuple) for x in inputs):
            raise TypeError("Unsupported type <class 'list'>")
        if "where" in kwargs or "order" in kwargs:
            raise TypeError("Wrong arguments")
        result = getattr(ufunc, method)(*_lower(inputs), **_lower(kwargs))
        return kwargs["out"][0] if "out" in kwargs else _lift(result)

    def __array_function__(self, func, types, args, kwargs):
        if not all(issubclass(kind, DeviceArray | np.ndarray) for kind in types):
            return NotImplemented
        return _lift(func(*_lower(args), **_lower(kwargs)))

    def __getattr__(self, name):
        if name.startswith("__") or name in ("ctypes", "flat"):
            raise AttributeError(name)
        attribute = getattr(self.host, name)
        if name in ("item", "tolist") or not callable(attribute):
            return _lift(attribute) if isinstance(attribute, np.ndarray) else attribute
        return lambda *args, **kwargs: _lift(attribute(*_lower(args), **_lower(kwargs)))

    def __getitem__(self, index):
        return _lift(self.host[_lower(index, host_allowed=True)])

    def __setitem__(self, index, value):
        self.host[_lower(index, host_allowed=True)] = _lower(value)

    def __len__(self):
        return len(self.host)

    def __bool__(self):
        return bool(self.host)

    def __int__(self):
        return int(self.host)

    def __index__(self):
        return self.host.__index__()

    def __float__(self):
        return float(self.host)

    def __complex__(self):
        return complex(self.host)


class StandIn(Device):
    name = NAME

    def upload(self, host):
        return DeviceArray(np.array(host))

    def download(self, data):
        return data.host.copy()

    def address(self, data):
        return data.host.ctypes.data

    def strided(self, flat, offset, shape, strides):
        return DeviceArray(np.ndarray(shape, flat.dtype, flat.host, offset, strides))


STANDIN = StandIn()
device.register(STANDIN, DeviceArray)
