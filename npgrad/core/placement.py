"""Which device an operation runs on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.core.pytree import flatten
from npgrad.core.tape import node_on, state
from npgrad.core.values import Value, is_differentiated, raw, wrap
from npgrad.device.base import Device
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of


def common_device(operands: Sequence[Any], writes: bool) -> Device:
    """The device of the operands. If the operation ``writes`` to the first, that one stays."""
    devices = {device_of(raw(x)) for x in operands if not _follows(x)}
    if len(devices) > 1:
        names = " and ".join(sorted(repr(device.name) for device in devices))
        raise ValueError(f"the operands are on different devices, {names}; move one with .to()")
    if writes and isinstance(operands[0], Value):
        return device_of(operands[0]._raw)
    return devices.pop() if devices else CPU


def note_explicit_move() -> None:
    """The running function places arrays itself, so it should hear when it has left one behind."""
    if state.given is not None and len(state.given) == 1:
        state.given.append(wrap(np.empty(0)))


def note_implicit_download() -> None:
    """A value leaves the GPU for a float or a plain buffer, so what comes of it may go back."""
    if state.capture is not None:
        state.capture.mixes_devices = True


def _follows(x: Any) -> bool:
    """Whether an operand stands for plain host data, which goes where the others are."""
    data = raw(x)
    if device_of(data) is not CPU:
        return False
    if not isinstance(x, Value) or not getattr(data, "ndim", 0):
        return True
    if x._link is not None and x._link.storage.mirror is not None:
        note_implicit_download()
    if state.capture is not None and state.capture.mixes_devices:
        return True
    if state.trace is not None and not is_differentiated(x):
        return not getattr(node_on(state.trace, x), "in_array", False)
    # Unless the user has put an Array on the host, this one is a transform's own.
    return state.given is not None and not any(map(_is_host_array, flatten(state.given)[0]))


def _is_host_array(x: Any) -> bool:
    return isinstance(x, Value) and type(x._raw) is np.ndarray
