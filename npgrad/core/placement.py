"""Decides which device an operation runs on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.core.context import context
from npgrad.core.pytree import flatten
from npgrad.core.values import Value, is_differentiated, raw
from npgrad.device.base import Device
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of


def common_device(operands: Sequence[Any], writes: bool) -> Device:
    """Return the operands' device. An operation that ``writes`` runs where its target is."""
    devices = {device_of(raw(x)) for x in operands if not _follows(x)}
    if len(devices) > 1:
        names = " and ".join(sorted(repr(device.name) for device in devices))
        raise ValueError(f"the operands are on different devices, {names}; move one with .to()")
    if writes and isinstance(operands[0], Value):
        return device_of(operands[0]._raw)
    return devices.pop() if devices else CPU


def note_explicit_move() -> None:
    """Note that the user's function has moved an array, so that mixing devices is now an error."""
    if context.outermost is not None:
        context.outermost.moves_arrays = True


def note_implicit_download() -> None:
    """Note that npgrad has copied a value from the GPU by itself.

    What is computed from that value has to be able to go back, so operands on the CPU are now
    uploaded without an error.
    """
    if context.capture is not None:
        context.capture.mixes_devices = True


def _follows(x: Any) -> bool:
    """Return whether an operand stands for plain data, which moves to the device of the others."""
    data = raw(x)
    if device_of(data) is not CPU:
        return False
    if not isinstance(x, Value) or not getattr(data, "ndim", 0):
        return True
    if x._link is not None and x._link.storage.mirror is not None:
        note_implicit_download()
    if context.capture is not None and context.capture.mixes_devices:
        return True
    if context.trace is not None and not is_differentiated(x):
        node = context.trace.node_of(x)
        return node is None or not node.in_array
    # If the user has put no Array on the CPU, a transform has made this one of plain data.
    call = context.outermost
    if call is None or call.moves_arrays:
        return False
    return not any(map(_is_host_array, flatten(call.arguments)[0]))


def _is_host_array(x: Any) -> bool:
    return isinstance(x, Value) and type(x._raw) is np.ndarray
