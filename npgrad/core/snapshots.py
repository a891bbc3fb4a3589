"""Copies of constants for the backward pass. One copy serves every step of a loop."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from npgrad.core.values import snapshot

MIN_SHARED_BYTES = 1 << 12  # A smaller copy takes about as much memory as the node that holds it.
_latest: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


def location(array: Any) -> Hashable:
    """Return a key that is equal for two views of the same elements."""
    return array.ctypes.data, array.shape, array.strides, array.dtype


def shared_snapshot(data: Any) -> Any:
    """Return a copy that nothing may write to. An array that has not changed gets the same copy."""
    if type(data) is not np.ndarray or data.nbytes < MIN_SHARED_BYTES or data.itemsize > 16:
        return snapshot(data)
    key = location(data)
    copy = _latest.get(key)
    if copy is None or not _has_same_bits(data, copy):
        copy = _latest[key] = snapshot(data)
    return copy


def _has_same_bits(a: Any, b: Any) -> bool:
    middle = a.size // 2
    if a.flat[middle].tobytes() != b.flat[middle].tobytes():
        return False
    if a.itemsize == 16:
        # A contiguous last axis lets the view split each element.
        a, b = a[..., None], b[..., None]
    bits = f"u{min(a.itemsize, 8)}"
    return bool((a.view(bits) == b.view(bits)).all())
