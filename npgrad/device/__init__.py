"""The devices that arrays can live on."""

from __future__ import annotations

from typing import Any

from npgrad.device.base import Device
from npgrad.device.cpu import CPU

__all__: list[str] = []

_by_name: dict[str, Device] = {CPU.name: CPU}
_by_array_type: dict[type, Device] = {}


def register(device: Device, array_type: type) -> None:
    """Make a device known by its name and by the type of its arrays."""
    _by_name[device.name] = _by_array_type[array_type] = device


def device_of(data: Any) -> Device:
    """The device that holds a raw array; anything else counts as being on the host."""
    return _by_array_type.get(type(data), CPU)


def named(name: str) -> Device:
    """The device with this name."""
    if name not in _by_name:
        raise ValueError(f"unknown device {name!r}; npgrad knows {', '.join(map(repr, _by_name))}")
    return _by_name[name]
