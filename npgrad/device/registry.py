"""Finds a device by its name, or by the type of its arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.device import cuda
from npgrad.device.base import Device
from npgrad.device.cpu import CPU

_by_name: dict[str, Device] = {CPU.name: CPU}
_by_array_type: dict[type, list[Device]] = {}
# For each family of GPUs, such as "cuda", the runtime that knows the current GPU.
_runtimes: dict[str, Any] = {}


def register(family: str, cupy: Any, cupyx: Any) -> None:
    """Register the GPUs of a library with CuPy's interface, as ``family:0`` and so on."""
    indices = range(cupy.cuda.runtime.getDeviceCount())
    gpus: list[Device] = [cuda.Cuda(f"{family}:{i}", i, cupy, cupyx) for i in indices]
    # If two threads get here at once, setdefault gives both the same objects.
    _by_array_type[cupy.ndarray] = [_by_name.setdefault(gpu.name, gpu) for gpu in gpus]
    _runtimes[family] = cupy.cuda.runtime


def device_of(data: Any) -> Device:
    """Return the device that holds a raw array. Any other object counts as being on the CPU."""
    kind = type(data)
    if kind is np.ndarray:
        return CPU
    if kind not in _by_array_type:
        if kind.__module__ != "cupy" or kind.__name__ != "ndarray":
            return CPU
        register("cuda", *cuda.load())
    return _by_array_type[kind][data.data.device_id]


def named(name: Any) -> Device:
    """Return the device with this name. A family name such as ``"cuda"`` means its current GPU."""
    if isinstance(name, str):
        if name.partition(":")[0] == "cuda" and "cuda" not in _runtimes:
            register("cuda", *cuda.load())
        if name in _runtimes:
            name = f"{name}:{_runtimes[name].getDevice()}"
        if name in _by_name:
            return _by_name[name]
    available = ", ".join(map(repr, names()))
    raise ValueError(f"there is no device {name!r}. The available devices are {available}.")


def names() -> tuple[str, ...]:
    """Return the names of all devices that can be used."""
    is_available("cuda")
    return tuple(_by_name)


def is_available(name: str) -> bool:
    """Return whether arrays can be placed on a device.

    Parameters
    ----------
    name : str
        ``"cpu"``, ``"cuda"`` for the current NVIDIA GPU, or a name such as ``"cuda:1"`` for a
        particular GPU.

    Returns
    -------
    bool
        Whether the device can be used. A GPU needs CuPy and an NVIDIA driver. The result is False
        if either is missing, or if there is no device with this name.

    See Also
    --------
    npgrad.asarray : Create an array on a device.
    npgrad.Array.to : Move an array to a device.

    Notes
    -----
    Asking about a GPU imports CuPy. To learn why no GPU is available, call
    ``npgrad.asarray(0.0, device="cuda")``, whose error says what is missing.

    Examples
    --------
    >>> import numpy as np
    >>> import npgrad
    >>> npgrad.device.is_available("cpu")
    True

    Use a GPU if there is one, and the CPU otherwise:

    >>> device = "cuda" if npgrad.device.is_available("cuda") else "cpu"
    >>> x = npgrad.asarray(np.arange(3.0), device=device)
    >>> float(np.sum(x**2))
    5.0
    """
    if name.partition(":")[0] == "cuda" and "cuda" not in _runtimes:
        try:
            register("cuda", *cuda.load())
        except RuntimeError:
            return False
    return name in _by_name or name in _runtimes
