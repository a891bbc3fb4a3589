"""The devices that arrays can be placed on: the CPU, and NVIDIA GPUs.

A device is named by a string: ``"cpu"``, ``"cuda"`` for the current GPU, or ``"cuda:0"``,
``"cuda:1"`` and so on for a particular GPU. Create an array on a device with
``npgrad.asarray(x, device=name)``, move it with ``x.to(name)``, and read its location from
``x.device``. NumPy functions then run on the device that holds their arguments.

GPUs need CuPy and an NVIDIA driver. `npgrad.device.is_available` tells whether a device can be
used. The GPU support has been tested only on a simulation of CuPy, not yet on real hardware.
"""

from npgrad.device.registry import is_available

__all__ = ["is_available"]
