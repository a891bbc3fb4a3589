"""Lets plain buffers hold tracked values.

A plain ndarray becomes a shadowed buffer at its first tracked write. Its memory gets a tracked
shadow with the same layout, and captured code reads and writes the shadow in place of any alias of
the buffer. To *resolve* an object is to replace the shadowed buffers in it by their shadows. As a
backstop for code without hooks, the tracked elements of the real buffer hold NaN until the call
ends.
"""

from __future__ import annotations

import math
import mmap
import weakref
from collections import UserList, deque
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from npgrad.capture.context import context
from npgrad.capture.entered_functions import owner as function_owner
from npgrad.capture.entered_functions import special_method
from npgrad.capture.object_contents import for_each_class
from npgrad.core import forks
from npgrad.core.adapters import StandIn
from npgrad.core.escape_guards import remember
from npgrad.core.operands import as_operand
from npgrad.core.region import Region
from npgrad.core.registry import holders
from npgrad.core.storage import Link, link_of
from npgrad.core.values import HOST_CLASSES, SCALAR_TYPES, Value, live_nodes, on_host, raw, wrap
from npgrad.device.base import Device
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of
from npgrad.errors import GradientLostError, Site, describe_type, user_site
from npgrad.memory.indexing import root_is_tracked_alike
from npgrad.memory.view_geometry import is_writeable, memory_order
from npgrad.numpy_api.define import arrays_in

ndarray = np.ndarray
# Objects of these types are never tracked, and have no methods of the user's.
INERT = frozenset({*SCALAR_TYPES, str, bytes, type(None), type(...), slice, range, type})
# A NaN with a payload of its own, which survives arithmetic and a cast to float32.
BACKSTOP_NAN = float(np.uint32(0x7FED5A5B).view(np.float32))
_SEQUENCES = (list, tuple, deque)
_PROTOCOLS = ("__array__", "__array_ufunc__", "__array_function__")
_MAX_DEPTH = 8  # How deep nested lists are searched. It also stops at a list that contains itself.

# Keyed by the id of the ndarray that owns the memory. All threads use the same table, so that a
# buffer that two of them share is noticed.
SHADOWED: dict[int, ShadowedBuffer] = {}
_foreign: dict[int, ShadowedBuffer] = {}  # The buffers whose memory no ndarray owns.


class MadeOfTracked:
    """Marks objects that are derived from tracked values, such as the bytes of an array."""

    __slots__ = ()


_TRACKABLE = (Value, StandIn, MadeOfTracked)


def owner_of(array: Any) -> tuple[Any, Any]:
    """Return the outermost dense ndarray behind a view, and the object that owns its memory."""
    outermost = source = array
    while True:
        base = source.obj if type(source) is memoryview else getattr(source, "base", None)
        if base is None or base is source:  # Cython's arrays are their own base.
            return outermost, source
        source = base
        if isinstance(base, ndarray) and (base.base is None or base.flags.forc):
            outermost = base


def _flat(array: Any) -> Any:
    return ndarray.view(array, ndarray).transpose(memory_order(array)).reshape(-1)


def backstop_nan_for(dtype: np.dtype[Any]) -> Any:
    return complex(BACKSTOP_NAN, BACKSTOP_NAN) if dtype.kind == "c" else BACKSTOP_NAN


class ShadowedBuffer:
    """A plain buffer together with its shadow."""

    is_input = False  # Whether the buffer is an input of a jit trace, and so keeps its numbers.
    is_original = True  # False for a buffer that was made to mirror an existing tracked array.
    site: Site  # Where the buffer was shadowed.

    def __init__(self, owner: Any, dtype: np.dtype[Any], device: Device = CPU) -> None:
        key = id(owner)
        self.owner = weakref.ref(owner, lambda _: self.forget())
        self.key, self.session, self.site = key, context.capture, user_site()
        self.low, self.high = byte_bounds(owner)
        # Memory that was allocated as bytes takes the dtype that it is written with.
        self.dtype = owner.dtype if owner.dtype.kind in "fc" else dtype
        self.layout = owner.shape, owner.strides
        self.nan = backstop_nan_for(self.dtype)
        self.device = device
        data = self.plain().copy("K")
        self.memory = device.upload(_flat(data))
        if device is not CPU:
            data = device.strided(self.memory, 0, data.shape, data.strides)
        self.root: Value = wrap(data)
        self.storage = link_of(self.root).storage
        self.storage.mirror = self

    @property
    def may_hold_nan(self) -> bool:
        """Whether the real buffer may differ from its shadow."""
        return bool(self.storage.version) or not self.is_original

    def flat(self) -> Any:
        """Return the real buffer as a vector in the order of ``memory``."""
        return _flat(self.plain())

    def plain(self) -> Any:
        """Return the real buffer in the shape of the shadow."""
        owner: Any = self.owner()
        if owner.dtype != self.dtype:
            memory = _flat(owner).view(np.uint8)
            return memory[: memory.size - memory.size % self.dtype.itemsize].view(self.dtype)
        if owner.shape != self.layout[0]:  # The user has assigned to its shape.
            return ndarray(self.layout[0], self.dtype, _flat(owner), 0, self.layout[1])
        return owner if type(owner) is ndarray else ndarray.view(owner, ndarray)

    def shadow(self, array: Any) -> Value:
        """Return the tracked handle that stands for a view of the buffer."""
        if id(array) == self.key and array.dtype == self.dtype and self.is_original:
            if array.shape == self.root._raw.shape:
                return self.root
        offset, size = array.ctypes.data - self.low, self.dtype.itemsize
        dtype, strides = array.dtype, array.strides
        is_misaligned = math.gcd(size, *strides) != size and any(
            step % size and n > 1 for step, n in zip(strides, array.shape, strict=True)
        )
        fits = dtype == self.dtype or dtype == self.memory.real.dtype
        if not fits or offset % dtype.itemsize or is_misaligned:
            raise refused(
                f"a {self.dtype} array that holds values being differentiated was reinterpreted as "
                f"{describe_type(array)}, with another dtype or alignment, which drops their "
                "gradient. Convert it with .astype(), or take the view of "
                "npgrad.stop_gradient(array) if it is a constant there."
            )
        memory = self.memory if dtype is self.dtype else self.memory.view(dtype)
        view = self.device.strided(memory, offset, array.shape, strides)
        if not array.flags.writeable and self.device is CPU:
            view.flags.writeable = False
        handle: Value = wrap(view)
        handle._link = Link(self.storage)
        handle._link.version = -1  # It gets its nodes when it is first read.
        return handle

    def real(self, handle: Value) -> Any:
        """Return the view of the real buffer that a handle on the shadow stands for."""
        view = handle._raw
        if view is self.storage.data:
            return self.plain()
        offset = self.device.address(view) - self.device.address(self.memory)
        real = ndarray(view.shape, view.dtype, self.flat(), offset, view.strides)
        real.flags.writeable = is_writeable(view)
        return real

    def follow(self, region: Region, indices: list[Any], is_constant: bool) -> None:
        """Repeat a write to the shadow in the real buffer, with NaN for tracked values."""
        if self.session is not None and not is_constant:
            self.session.note_nan()
        if self.device is not CPU:  # Hide the whole buffer, since each write would need a transfer.
            if self.storage.version == 1:
                self.plain()[...] = self.nan
            return
        key = region.key([on_host(index) for index in indices]) if indices else region.index
        frame = region.frame(self.plain())
        if is_constant:
            frame[key] = region.frame(self.storage.data)[key]
        else:
            frame[key] = BACKSTOP_NAN if region.part else self.nan

    def forget(self) -> None:
        if SHADOWED.get(self.key) is self:
            SHADOWED.pop(self.key, None)
            _foreign.pop(self.key, None)
        self.storage.mirror = None

    def restore(self) -> bool:
        """Give the buffer its true values. Return False if code without hooks wrote to it."""
        owner = self.owner()
        intact = owner is None or self._copy_back(owner)
        self.forget()  # This comes last, so that Ctrl-C leaves the buffer to be restored again.
        return intact

    def _copy_back(self, owner: Any) -> bool:
        was_writeable = owner.flags.writeable  # The user may have locked it after filling it.
        try:
            owner.flags.writeable = True
            plain, true = self.flat(), self.device.download(self.memory)
            if self.dtype.kind == "c":
                plain, true = plain.view(plain.real.dtype), true.view(true.real.dtype)
            hidden = np.isnan(plain)
            np.copyto(plain, true, where=hidden)
        finally:
            owner.flags.writeable = was_writeable
        return bool(((plain == true) | hidden).all())


@forks.in_child
def _restore_lost_buffers() -> None:
    """Restore the buffers of other threads, whose calls never end in a forked child.

    Memory that no ndarray owns is skipped, since the parent process may share it.
    """
    for key, shadowed in list(SHADOWED.items()):
        if (
            shadowed.session is not context.capture
            and shadowed.device is CPU
            and key not in _foreign
        ):
            shadowed.restore()


def refused(message: str) -> Exception:
    """Return a ``GradientLostError``, which the call raises again at its end if it is caught."""
    return remember(GradientLostError(message))


def find(array: Any) -> ShadowedBuffer | None:
    """Return the shadowed buffer whose memory an ndarray lies in, if there is one."""
    found = SHADOWED.get(id(array))
    if found is None and (array.base is not None or _foreign) and array.size:
        owner, source = owner_of(array)
        found = SHADOWED.get(id(owner))
        if found is None and (source is not owner or _foreign):
            low, high = byte_bounds(array)
            others = list((SHADOWED if source is not owner else _foreign).values())
            found = next((a for a in others if low < a.high and a.low < high), None)
            if found is not None and not found.low <= low <= high <= found.high:
                raise refused(
                    "this array shares only part of its memory with an array that holds values "
                    "being differentiated. Create one array for the whole memory and take both as "
                    "slices of it, or copy one of them before the call."
                )
    if found is not None and found.session is not context.capture:
        if found.is_input and not found.storage.version:
            return None
        raise refused(
            "this array holds values that another thread is differentiating. Give each thread an "
            "array of its own."
        )
    return found


def shadow_for_write(array: Any, values: Any) -> Any:
    """Return the handle through which to write tracked ``values`` to an array.

    The array is shadowed if it is not yet, on the device of ``values``. An object that cannot take
    tracked values, such as an array of integers, is returned unchanged.
    """
    if not isinstance(array, ndarray) or context.capture is None:
        return array
    array = array if type(array) is ndarray else ndarray.view(array, ndarray)
    found = find(array) if SHADOWED else None
    if found is None:
        if array.dtype.kind not in "fc":
            return array
        if not array.flags.writeable or not array.size:
            return array if array.size else wrap(array)
        owner, source = owner_of(array)
        dense = owner.transpose(memory_order(owner)).flags.c_contiguous
        if isinstance(source, mmap.mmap) or owner.dtype.names or not dense:
            what = "a structured array" if owner.dtype.names else "a file mapping or shared memory"
            raise refused(
                f"a value that is being differentiated was written into {what}, which cannot "
                "carry its gradient. Use an ordinary array, or write npgrad.stop_gradient(x)."
            )
        context.capture.before_write(owner)
        found = SHADOWED[id(owner)] = ShadowedBuffer(owner, array.dtype, _device_in(values))
        if source is not owner:
            _foreign[id(owner)] = found
        if context.trace is not None:
            context.trace.note_write(owner)
    return found.shadow(array)


def _device_in(values: Any) -> Device:
    devices = (device_of(raw(x)) for x in arrays_in(values))
    return next((device for device in devices if device is not CPU), CPU)


def _items(obj: Any) -> Any:
    if isinstance(obj, _SEQUENCES):
        return obj
    if isinstance(obj, dict):
        return dict.values(obj)  # A subclass's own method would run the user's code.
    if type(obj) in holders:
        return holders[type(obj)](obj)
    return np.asarray(obj).flat if isinstance(obj, ndarray) and obj.dtype.hasobject else None


@for_each_class
def has_array_protocol(kind: type) -> bool:
    """Return whether NumPy gets the numbers of such objects from Python code that needs hooks."""
    methods = [special_method(kind, name) for name in _PROTOCOLS]
    is_entered = any(type(f) is FunctionType and function_owner(f) == "entered" for f in methods)
    return (is_entered and not issubclass(kind, ndarray)) or issubclass(kind, UserList)


def may_be_tracked(obj: Any, depth: int = _MAX_DEPTH) -> bool:
    """Return whether an object is an ``Array`` or a shadowed buffer, or a container of one.

    An object with an array protocol in Python counts too, since only running that code can tell.
    """
    if isinstance(obj, _TRACKABLE):
        return True
    if isinstance(obj, ndarray) and not obj.dtype.hasobject:
        return bool(SHADOWED) and find(obj) is not None
    if type(obj) is np.flatiter:
        return may_be_tracked(obj.base)
    items = _items(obj) if depth else None
    if items is None:
        return has_array_protocol(type(obj))
    if INERT.issuperset(map(type, items)):
        return False
    if isinstance(obj, ndarray):  # NumPy ignores the protocols of an object array's items.
        items = [item for item in _items(obj) if not has_array_protocol(type(item))]
    if not HOST_CLASSES.isdisjoint(map(type, items)):
        return True
    return any(type(item) not in INERT and may_be_tracked(item, depth - 1) for item in items)


def any_may_be_tracked(args: tuple[Any, ...]) -> bool:
    for arg in args:
        kind = type(arg)
        if kind in HOST_CLASSES or (kind not in INERT and may_be_tracked(arg)):
            return True
    return False


def guard_inputs(obj: Any, depth: int = _MAX_DEPTH) -> None:
    """Tell a trace that C code is about to read these arrays, however deep in containers."""
    if not SHADOWED or context.trace is None:
        return
    items = _items(obj) if depth else None
    if type(obj) is slice:
        items = obj.start, obj.stop, obj.step
    if items is not None:
        for item in items:
            if type(item) is slice or type(item) not in INERT:
                guard_inputs(item, depth - 1)
    elif isinstance(obj, ndarray):
        context.trace.guard_contents(obj)


def resolve(obj: Any, depth: int = _MAX_DEPTH) -> Any:
    """Return an object with shadows in place of shadowed buffers. Other array types are kept."""
    if type(obj) in HOST_CLASSES or type(obj) in INERT:
        return obj
    if isinstance(obj, ndarray):
        found = find(obj) if SHADOWED and type(obj) is ndarray else None
        if found is not None:
            return found.shadow(obj)
        if type(obj) is ndarray and obj.dtype.hasobject and depth and may_be_tracked(obj):
            return as_operand(resolve(obj.tolist()))
        return obj
    if type(obj) is np.flatiter and may_be_tracked(obj):
        return resolve(np.asarray(obj.base)).ravel()
    if not depth or isinstance(obj, Value):
        return obj
    if not isinstance(obj, (*_SEQUENCES, dict)):
        return obj
    if type(obj) is dict:
        return {key: resolve(item, depth - 1) for key, item in obj.items()}
    if isinstance(obj, dict) or (kinds := set(map(type, obj))) <= INERT:
        return obj
    if kinds - INERT <= HOST_CLASSES and not isinstance(obj, deque):
        return obj
    items = [resolve(item, depth - 1) for item in obj]
    if isinstance(obj, deque):
        return items
    if all(new is old for new, old in zip(items, obj, strict=True)):
        return obj
    return getattr(obj, "_make", type(obj))(items)


def are_resolved(values: Iterable[Any]) -> bool:
    """Return whether ``resolve`` would change nothing. The test is quick and may miss cases."""
    for x in values:
        kind = type(x)
        if kind in HOST_CLASSES or kind in INERT:
            continue
        if kind is ndarray:
            if x.dtype.hasobject or (SHADOWED and find(x)):
                return False
        elif kind not in (tuple, list) or not {*map(type, x)} - INERT <= HOST_CLASSES:
            return False
    return True


def unshadow(obj: Any) -> Any:
    """Return a result with views of real buffers in place of handles on their shadows.

    That way the user's code cannot keep a handle on a shadow after the call.
    """
    if isinstance(obj, Value):
        link = obj._link
        mirror = None if link is None or link.detached else link.storage.mirror
        # A view that is tracked differently from its root remains a handle, since the real buffer
        # would resolve to the root and lose the view's own trace.
        is_shadow = mirror is not None and mirror.is_original and root_is_tracked_alike(obj)
        return mirror.real(obj) if mirror and is_shadow else obj
    if type(obj) in (tuple, list) and SHADOWED:
        return type(obj)(map(unshadow, obj))
    return obj


def is_tracked(obj: Any) -> bool:
    """Return whether a resolved object contains a value that a running level tracks."""
    if isinstance(obj, Value):
        return bool(live_nodes(obj))
    if isinstance(obj, StandIn):
        return any(map(is_tracked, obj._arrays()))
    items = None if type(obj) in INERT else _items(obj)
    return items is not None and may_be_tracked(obj) and any(map(is_tracked, items))
