"""The elements of an array as separate objects, for iteration and for long lists.

A compiled loop that appends to a list computes all the items as one array. The list then gets a
lazy handle for each item. A handle records an indexing operation only if it is used on its own.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress, groupby, repeat
from operator import attrgetter, is_
from typing import Any, cast

import numpy as np

from npgrad.core import gc_pause
from npgrad.core.context import context
from npgrad.core.tape import AMBIENT, recording
from npgrad.core.values import CLASSES, HOST_CLASSES, nodes_of, raw, wrap
from npgrad.memory.indexing import read

LAZY_SCALAR, LAZY_ROW = object(), object()  # Keys of ``CLASSES``.
_MIN_PACKED = 16


class Elements:
    """A sequence of an array's elements, whose iterator's position can be read and set."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, i: int) -> Any:
        # Check first: a trace would treat an IndexError from the dispatcher as a failure.
        if i >= len(self.array):
            raise IndexError
        return read(self.array, i)


class Batch:
    """A tracked array whose rows are the items of a list.

    ``kind`` is the type of all items in the plain program. If their types differ, it is an array
    that holds each item's key in ``kinds``.
    """

    def __init__(self, array: Any, kind: Any, kinds: Mapping[int, type] | None = None) -> None:
        self.array, self.kind, self._kinds = array, kind, kinds or {}

    @gc_pause.paused
    def handles(self) -> list[Any]:
        cls: Any = CLASSES[
            LAZY_ROW if self.array.ndim > 1 or self.kind is np.ndarray else LAZY_SCALAR
        ]
        made = list(map(object.__new__, repeat(cls, len(self.array))))
        deque(map(cls._batch.__set__, made, repeat(self)), 0)
        deque(map(cls._position.__set__, made, range(len(made))), 0)
        return made

    def kinds(self) -> set[type]:
        """Return the set of the types that the items have."""
        if isinstance(self.kind, type):
            return {self.kind}
        return {self._kinds[tag] for tag in np.unique(raw(self.kind)).tolist()}

    def kind_at(self, i: int) -> type:
        return self.kind if isinstance(self.kind, type) else self._kinds[int(raw(self.kind)[i])]

    def plain_item(self, i: int) -> Any:
        kind, data = self.kind_at(i), raw(self.array)
        return data[i, ...].copy() if kind is np.ndarray else kind(data[i])

    def item(self, i: int) -> Any:
        kind = self.kind if isinstance(self.kind, type) else self._kinds[int(self.kind[i])]
        nodes = nodes_of(self.array)
        with recording(True):
            x = read(self.array, (i, ...) if kind is np.ndarray else i)
            if kind in (int, np.int64) and self.array.dtype.kind == "f":
                return wrap(kind(int(x)))
            if kind in (bool, int, float, complex):
                is_followed = context.transforms or context.trace
                x = x.item() if is_followed else wrap(raw(x).item(), nodes_of(x))
        if any(node.level is AMBIENT or node.level.active for node in nodes) and nodes_of(x):
            return x
        return wrap(raw(x), tuple(node for node in nodes if not node.level.active))


class LazyElement:
    """A mixin for ``Array`` classes that reads the element from its batch on first use."""

    __slots__ = ()
    _batch: Batch
    _position: int

    def __getattr__(self, name: str) -> Any:
        if name not in ("_raw", "_nodes", "_link"):
            return object.__getattribute__(self, name)
        x = self._batch.item(self._position)
        for part in ("_raw", "_nodes", "_link"):
            setattr(self, part, getattr(x, part))
        return getattr(x, name)


def is_read(x: LazyElement) -> bool:
    """Return whether a lazy handle has already read its element."""
    try:
        object.__getattribute__(x, "_raw")
    except AttributeError:
        return False
    return True


def kinds_of(items: Sequence[Any]) -> list[type]:
    """Return the type that each item has in the plain program, without reading lazy handles."""
    kinds = list(map(type, items))
    if HOST_CLASSES.isdisjoint(kinds):
        return kinds
    lazy = CLASSES[LAZY_SCALAR]
    if len(items) >= _MIN_PACKED and lazy in kinds:
        batches = set(map(attrgetter("_batch"), compress(items, map(is_, kinds, repeat(lazy)))))
        if len(found := set[type]().union(*map(Batch.kinds, batches))) == 1:
            [kind] = found
            return [kind if k is lazy else type(raw(x)) for k, x in zip(kinds, items, strict=True)]
    return [
        x._batch.kind_at(x._position) if isinstance(x, LazyElement) else type(raw(x)) for x in items
    ]


def packed(items: Sequence[Any], pack: Callable[[Sequence[Any]], Any]) -> Any:
    """Return ``pack(items)``, reading each run of lazy handles from its array in one step."""
    if len(items) < _MIN_PACKED or not isinstance(items, list | tuple):
        return pack(items)
    middle = items[len(items) // 2]
    if type(middle) in (tuple, list) and any(isinstance(x, LazyElement) for x in middle):
        if set(map(type, items)) <= {tuple, list} and len(set(map(len, items))) == 1:
            columns = [packed(column, pack) for column in zip(*items, strict=True)]
            return np.stack(columns, 1) if len({x.shape for x in columns}) == 1 else pack(items)
    if {CLASSES[LAZY_SCALAR], CLASSES[LAZY_ROW]}.isdisjoint(map(type, items)):
        return pack(items)
    parts = []
    for kind, group in groupby(items, type):
        if not issubclass(kind, LazyElement):
            parts.append(pack(list(group)))
            continue
        parts += [_rows(*run) for run in groupby(group, attrgetter("_batch"))]
    return np.concatenate(parts) if len({x.shape[1:] for x in parts}) == 1 else pack(items)


def with_rows_joined(items: Any, ndim: int | None = None) -> Any:
    """Prepare items for a concatenation along their first axis, by joining runs of lazy rows.

    If ``ndim`` is given, only rows with that number of axes are joined.
    """
    lazy = CLASSES[LAZY_ROW]
    if type(items) not in (list, tuple) or len(items) < _MIN_PACKED or lazy not in map(type, items):
        return items
    parts: list[Any] = []
    for batch, run in groupby(items, lambda x: cast(Any, x)._batch if type(x) is lazy else None):
        shape = batch.array.shape[1:] if batch else ()
        if batch is None or not shape or 0 in shape or ndim not in (None, len(shape)):
            parts += run
        else:
            parts.append(_rows(batch, run).reshape(-1, *shape[1:]))
    return parts


def _rows(batch: Batch, handles: Iterable[LazyElement]) -> Any:
    positions = list(map(attrgetter("_position"), handles))
    first, end = positions[0], positions[-1] + 1
    is_range = positions == list(range(first, end))
    return batch.array[slice(first, end) if is_range else np.array(positions)]
