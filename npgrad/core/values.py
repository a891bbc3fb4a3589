"""What the engine sees of an ``Array``: its data, and what each level knows of it."""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING, Any

import numpy as np

from npgrad.core.pickle_names import permanent
from npgrad.device.cpu import CPU
from npgrad.device.registry import device_of

if TYPE_CHECKING:
    from npgrad.core.levels import Tracker
    from npgrad.core.primitive import Primitive
    from npgrad.core.storage import Link

ndarray = np.ndarray
PYTHON_NUMBERS = frozenset({bool, int, float, complex})
SCALAR_TYPES = PYTHON_NUMBERS | {np.dtype(code).type for code in np.typecodes["AllInteger"]}
SCALAR_TYPES |= {np.dtype(code).type for code in np.typecodes["AllFloat"] + "?"}
_SCALAR_KINDS = {kind: np.dtype(kind).kind for kind in SCALAR_TYPES}


class Duck:
    """The base of npgrad's own duck arrays: a ``Value``, or a masked or batched cotangent."""

    __slots__ = ()
    _can_be_assigned = True  # Whether an array can take its elements.
    _raw: Any  # Not ``_data``, which ``np.ma`` reads from any object that has it.

    def _intercept(self, op: Primitive, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Carry out an operation on this duck array, which the dispatcher cannot unwrap."""
        raise NotImplementedError


class Value(Duck):
    """A handle on exactly the array or number that the program would hold without npgrad."""

    __slots__ = ("__weakref__", "_link", "_nodes", "_raw")
    _nodes: tuple[Tracker, ...]  # One for each level that tracks it, outermost first.
    _link: Link | None  # Made on demand: most arrays are never viewed, saved or written.

    def _refresh(self) -> None:
        """Catch up with writes that reached the storage through another handle."""
        raise NotImplementedError


class _Classes(dict[Any, type[Value]]):
    """The ``Array`` class for each type of data. ``array.py`` fills it."""

    def __missing__(self, key: type) -> type[Value]:
        return self[object]


CLASSES = _Classes()
HOST_CLASSES: set[type] = set()
DEVICE_SCALAR = object()  # In ``CLASSES``: a 0-d array on a GPU, where NumPy would give a scalar.
_new = object.__new__


@permanent("_wrap")
def wrap(data: Any, nodes: tuple[Tracker, ...] = ()) -> Any:
    """Return a new handle on ``data``, which nothing else may write to."""
    value = _new(CLASSES[type(data)])
    value._raw = data
    value._nodes = nodes
    value._link = None
    return value


def raw(x: Any) -> Any:
    """Return the data behind ``x`` without any guard, for shapes, dtypes and internal checks."""
    return x._raw if isinstance(x, Duck) else x


def on_host(x: Any) -> np.ndarray[Any, Any]:
    """Return the data behind ``x`` as an ndarray, from any device and without any guard."""
    return np.asarray(device_of(raw(x)).download(raw(x)))


def is_scalar(x: Any) -> bool:
    """Return whether the program would hold a number here without npgrad, and not an array."""
    return type(raw(x)) in SCALAR_TYPES or type(x) is CLASSES[DEVICE_SCALAR]


def as_plain(x: Any) -> Any:
    """Return what the program would hold without npgrad, unguarded. From a GPU it is a copy."""
    data = device_of(raw(x)).download(raw(x))
    return data[()] if type(x) is CLASSES[DEVICE_SCALAR] else data


def plain_example(x: Value) -> Any:
    """Return an object of the same type as ``as_plain(x)``, without copying from a GPU."""
    if type(x) in HOST_CLASSES:
        return x._raw
    return x._raw.dtype.type() if is_scalar(x) else np.empty(0)


def nodes_of(x: Any) -> tuple[Tracker, ...]:
    """Return the up-to-date nodes of ``x``, including those of levels that have ended."""
    if not isinstance(x, Value):
        return ()
    link = x._link
    if link is not None and link.version != link.storage.version:
        x._refresh()
    return x._nodes


def live_nodes(x: Any) -> tuple[Tracker, ...]:
    """Return the nodes of ``x`` on levels that are recording now."""
    nodes = nodes_of(x)
    if not nodes or (len(nodes) == 1 and nodes[0].level.active):
        return nodes
    return tuple([node for node in nodes if node.level.active])


def is_differentiated(x: Any) -> bool:
    """Return whether a gradient would be lost by treating ``x`` as a constant."""
    for node in nodes_of(x):
        if node.level.active and node.level.differentiates:
            return True
    return False


def is_array(data: Any) -> bool:
    """Return whether raw data is an array on any device, as opposed to a scalar."""
    kind = type(data)
    if kind is ndarray or kind in SCALAR_TYPES:
        return kind is ndarray
    return isinstance(data, ndarray) or device_of(data) is not CPU


def kind_of(data: Any) -> str:
    """Return the kind of the dtype of raw data, which may be a Python number."""
    return _SCALAR_KINDS.get(type(data)) or data.dtype.kind


def snapshot(data: Any) -> Any:
    """Return a private copy of raw data, in which broadcast axes stay broadcast."""
    if not is_array(data):
        return data
    if 0 in data.strides and data.size > 1:
        return np.broadcast_to(duplicate(unbroadcast(data)), data.shape)
    return duplicate(data)


def unbroadcast(data: Any) -> Any:
    """Return a view of an array in which each broadcast axis has length 1."""
    return data[(*[slice(None) if step else slice(1) for step in data.strides], ...)]


def duplicate(x: Any, order: Any = "K") -> Any:
    """Return a copy of an array, raw or wrapped, on the same device."""
    return x.copy(order) if type(x) is ndarray else device_of(x).call(x.copy, order)


def blank_like(make: Any, data: Any, dtype: Any, order: Any, shape: Any) -> Any:
    """Call ``make``, a function such as ``np.zeros_like``, on raw data on any device."""
    device = device_of(data)
    if shape == () and device is not CPU:  # CuPy takes () to mean that no shape was given.
        return device.call(make, data, dtype=dtype, shape=1).reshape(())
    return device.call(make, data, dtype=dtype, order=order, shape=shape)


def device_name(x: Any) -> str:
    return device_of(raw(x)).name


def checksum(x: Any) -> int:
    """Return a number that almost surely differs for other contents."""
    return zlib.crc32(on_host(x).tobytes())
