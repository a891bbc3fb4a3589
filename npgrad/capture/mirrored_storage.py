"""Gives a tracked array a real buffer, on which an instance of an ndarray subclass can be built.

This is a shadowed buffer made the other way round: the tracked array exists and becomes the shadow,
and the buffer is new and holds NaN.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from npgrad.capture.context import running_session
from npgrad.capture.shadow_buffers import SHADOWED, ShadowedBuffer, backstop_nan_for
from npgrad.core.escape_guards import share_on_host
from npgrad.core.storage import Link, Storage, link_of
from npgrad.core.values import Value, duplicate, is_array
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.errors import user_site
from npgrad.memory.indexing import root_is_tracked_alike, root_of
from npgrad.memory.view_geometry import is_writeable, memory_order


class Mirrored(ShadowedBuffer):
    """A tracked storage and the buffer that stands for it, which spans the same bytes."""

    is_original = False

    def __init__(self, storage: Storage, memory: Any, owner: Any) -> None:
        self.owner = weakref.ref(owner, lambda _: self.forget())
        self.key, self.session, self.site = id(owner), running_session(), user_site()
        self.low, self.high = byte_bounds(owner)
        self.dtype, self.nan = owner.dtype, backstop_nan_for(owner.dtype)
        self.device, self.memory, self.storage = device_of(memory), memory, storage
        self._start = self.device.address(memory)
        self._layout = self._offset(storage.data), storage.data.shape, storage.data.strides
        self.root = root_of(Link(storage))
        self.session.note_nan()
        storage.mirror = SHADOWED[self.key] = self

    def _offset(self, view: Any) -> int:
        return self.device.address(view) - self._start

    def flat(self) -> Any:
        return self.owner()

    def plain(self) -> Any:
        return self.real(self.root)

    def real(self, handle: Value) -> Any:
        view = handle._raw
        real = np.ndarray(view.shape, view.dtype, self.flat(), self._offset(view), view.strides)
        real.flags.writeable = is_writeable(view)
        return real

    def shadow(self, array: Any) -> Value:
        is_whole = (array.ctypes.data - self.low, array.shape, array.strides) == self._layout
        if is_whole and array.dtype == self.dtype and array.flags.writeable:
            return root_of(Link(self.storage))  # A new handle, since the user's code gets it.
        return super().shadow(array)


def _span(data: Any) -> Any:
    """Return all the memory that an array spans as a vector, or ``None`` if that is impossible."""
    ordered = data.transpose(memory_order(data))
    if ordered.flags.c_contiguous:
        return device_of(data).call(ordered.reshape, -1)
    if device_of(data) is not CPU or any(step % data.itemsize for step in data.strides):
        return None
    low, high = byte_bounds(data)
    rising = data[tuple(slice(None, None, -1 if step < 0 else 1) for step in data.strides)]
    return as_strided(rising, ((high - low) // data.itemsize,), (data.itemsize,))


def as_buffer(given: Any) -> Any:
    """Return a real ndarray that resolves to ``given``, so that a write to either reaches both."""
    if not isinstance(given, Value):
        return np.asarray(given)
    x: Any = given
    if 0 in np.shape(x._raw):
        return np.empty(x.shape, x.dtype)
    if x.dtype.kind not in "fc":
        return np.asarray(share_on_host(x, "was made into a subclass of ndarray"))
    if not is_array(x._raw):
        x = np.array(x, like=x)
    link = link_of(x)
    if link.detached or not root_is_tracked_alike(x):
        return as_buffer(duplicate(x))
    if link.storage.mirror is None:
        memory = _span(link.storage.data)
        if memory is None:
            return as_buffer(duplicate(x))
        owner = np.full(memory.shape, backstop_nan_for(memory.dtype), memory.dtype)
        return Mirrored(link.storage, memory, owner).real(x)
    return link.storage.mirror.real(x)
