"""Moving arrays between devices, differentiably."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.device import device_of, named
from npgrad.dispatch import Op
from npgrad.values import raw


def _move(x: Any, *, source: str, target: str) -> Any:
    return named(target).upload(np.asarray(named(source).download(x)))


_transfer = Op("to", _move, lambda g, source: move(g, source), masking="structure")


def move(x: Any, device: str) -> Any:
    """``x`` on the device with this name."""
    source, target = device_of(raw(x)), named(device)
    return x if source is target else _transfer(x, source=source.name, target=target.name)
