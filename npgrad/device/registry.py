"""The devices that are known, by their names and by the types of their arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.device import cuda
from npgrad.device.base import Device
from npgrad.device.cpu import CPU

_by_name: dict[str, Device] = {CPU.name: CPU}
_by_array_type: dict[type, list[Device]] = {}
_runtimes: dict[str, Any] = {}  # For each family of GPUs: what knows which is the current one.


def register(family: str, cupy: Any, cupyx: Any) -> None:
    """Make the GPUs of a library with CuPy's interface known as ``family:0`` and so on."""
    indices = range(cupy.cuda.runtime.getDeviceCount())
    gpus: list[Device] = [cuda.Cuda(f"{family}:{i}", i, cupy, cupyx) for i in indices]
    # If two threads get here, both go on with the same objects.
    _by_array_type[cupy.ndarray] = [_by_name.setdefault(gpu.name, gpu) for gpu in gpus]
    _runtimes[family] = cupy.cuda.runtime


def device_of(data: Any) -> Device:
    """The device that holds a raw array; anything else counts as being on the host."""
    kind = type(data)
    if kind is np.ndarray:
        return CPU
    if kind not in _by_array_type:
        if kind.__module__ != "cupy" or kind.__name__ != "ndarray":
            return CPU
        register("cuda", *cuda.load())
    return _by_array_type[kind][data.data.device_id]


def named(name: Any) -> Device:
    """The device with this name. A family of GPUs stands for its current one."""
    if isinstance(name, str):
        if name.partition(":")[0] == "cuda" and "cuda" not in _runtimes:
            register("cuda", *cuda.load())
        if name in _runtimes:
            name = f"{name}:{_runtimes[name].getDevice()}"
        if name in _by_name:
            return _by_name[name]
    raise ValueError(f"there is no device {name!r}, only {', '.join(map(repr, names()))}")


def names() -> tuple[str, ...]:
    """The names of all devices that can be used."""
    is_available("cuda")
    return tuple(_by_name)


def is_available(name: str) -> bool:
    """Whether arrays can be put on a device, such as ``"cuda"`` or ``"cuda:1"``."""
    if name.partition(":")[0] == "cuda" and "cuda" not in _runtimes:
        try:
            register("cuda", *cuda.load())
        except RuntimeError:
            return False
    return name in _by_name or name in _runtimes
