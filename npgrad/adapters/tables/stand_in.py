"""The stand-in for a Series, a DataFrame or an Index of tracked values."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from npgrad.adapters.tables import arithmetic, statistics
from npgrad.adapters.tables.arithmetic import combine
from npgrad.adapters.tables.contents import (
    Contents,
    as_real,
    as_stand_in,
    assembled,
    index_of,
    is_table,
    labelled_as,
    labels_of,
    numbers_in,
    unsupported,
)
from npgrad.adapters.tables.indexing import Indexer, plain_key
from npgrad.adapters.tables.methods import call_method, on_plain_values
from npgrad.adapters.tables.tags import AS_LABEL, name_of, run_on_tags
from npgrad.capture.array_likes import as_numbers
from npgrad.capture.call_hooks import call
from npgrad.core.escape_guards import TEXT
from npgrad.core.values import Value, duplicate

_LABEL_ATTRIBUTES = {
    "columns", "shape", "size", "ndim", "empty", "dtype", "dtypes", "attrs", "nlevels", "names",
    "flags", "_constructor",
}  # fmt: skip
_RANKED_PROPERTIES = {"is_monotonic_increasing", "is_monotonic_decreasing", "is_unique", "hasnans"}


def _operators(fn: Callable[[Any, Any], Any]) -> tuple[Any, Any, Any]:
    def forward(self: TrackedTable, other: Any) -> Any:
        is_wider = hasattr(type(other), "__array_ufunc__") and not (
            is_table(other) or isinstance(other, np.ndarray | Value)
        )
        return NotImplemented if is_wider else combine(fn, self, other)

    def in_place(self: TrackedTable, other: Any) -> Any:
        self._become(combine(fn, self, other, join="left"))
        return self

    return forward, lambda self, other: combine(fn, other, self), in_place


class TrackedTable(Contents):
    """Behaves like the pandas object. A missing feature raises if a gradient depends on it."""

    __pandas_priority__ = 6000
    __array_priority__ = 1000
    __hash__ = None  # type: ignore[assignment]
    _former: Any = None  # The real table's contents from before it became a stand-in in place.
    _shares_memory = False  # Whether the table shares memory with the array that it was made from.

    def _become(self, table: Any) -> None:
        if self._shares_memory and self.shape == table.shape:
            call(operator.setitem, self._values, ..., numbers_in(table))
            table = Contents._made(labels_of(table), self._columns, self._values, index_of(table))
        vars(self).update(vars(as_stand_in(table)))

    def _with_copied_values(self) -> Any:
        values = None if self._values is None else duplicate(self._values)
        return Contents._made(self._labels.copy(), self._columns, values, self._index)

    def __getattr__(self, name: str) -> Any:
        labels = self._labels
        if name in ("_mgr", "_ixs") and sys._getframe(1).f_code.co_flags & inspect.CO_GENERATOR:
            return getattr(self._former, name)  # For an iterrows or items that is under way.
        if name in _LABEL_ATTRIBUTES:
            return getattr(labels, name)
        if name.startswith("_") or not hasattr(type(labels), name):
            if not name.startswith("_") and name in getattr(labels, "keys", tuple)():
                return self[name]
            raise AttributeError(f"{type(labels).__name__!r} object has no attribute {name!r}")
        if name in ("loc", "iloc", "at", "iat"):
            return Indexer(self, name)
        if name in _RANKED_PROPERTIES:
            return getattr(statistics.ranks(self), name)
        if not callable(getattr(type(labels), name)) or name == "plot":
            return on_plain_values(self, "__getattribute__", name)
        return functools.partial(call_method, self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        def assign(real: Any, value: Any) -> Any:
            setattr(real, name, value)
            return real

        if name not in ("index", "columns", "name", "attrs") and name not in self.keys():
            raise unsupported(f"setting the attribute {name}")
        self._become(run_on_tags(assign, (self, value), {}))

    @property
    def values(self) -> Any:
        return self._as_operand()

    @property
    def name(self) -> Any:
        return self["name"] if self.ndim == 2 and "name" in self else name_of(self._labels)

    @property
    def index(self) -> Any:
        index = self._labels.index
        return index if self._index is None else assembled(index, [0], self._index)

    @property
    def axes(self) -> list[Any]:
        return [self.index, *self._labels.axes[1:]]

    @property
    def T(self) -> Any:
        return self.transpose()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.values.__array__(dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc is np.matmul:
            return arithmetic.matmul(*inputs)
        if method != "__call__" or ufunc.signature:
            return call(getattr(ufunc, method), *map(numbers_in, inputs), **as_numbers(kwargs))
        outs, where = kwargs.pop("out", ()), numbers_in(kwargs.pop("where", True))
        result = combine(lambda *operands: call(ufunc, *operands, **kwargs), *inputs)
        if not outs:
            return result
        [out] = outs
        merged = np.where(where, numbers_in(result), as_numbers(out))
        call(operator.setitem, out, slice(None) if is_table(out) else ..., merged)
        return labelled_as(result, merged)

    def __len__(self) -> int:
        return len(self._labels)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values.tolist() if self.ndim == 1 else self._labels)

    def __contains__(self, label: Any) -> bool:
        labels = (
            self._labels
            if self.ndim == 2
            else as_real(self.keys() if hasattr(self, "keys") else self, AS_LABEL)
        )
        return plain_key(label) in labels

    def __getitem__(self, key: Any) -> Any:
        labels = self._labels
        if (
            labels.ndim == 2
            and type(key) is str
            and labels.columns.is_unique
            and labels.columns.nlevels == 1
        ):
            places = np.flatnonzero(self._columns == labels.columns.get_loc(key))  # A fast path.
            values = self._values[:, places[0]].copy() if len(places) else None
            return assembled(labels[key], [0] * len(places), values, self._index)
        return Indexer(self)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        Indexer(self)[key] = value

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def __bool__(self) -> bool:
        return bool(self._labels)

    def __repr__(self) -> str:
        return repr(as_real(self, TEXT))

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return on_plain_values(self, "__reduce_ex__", protocol)

    __add__, __radd__, __iadd__ = _operators(operator.add)
    __sub__, __rsub__, __isub__ = _operators(operator.sub)
    __mul__, __rmul__, __imul__ = _operators(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__, __imod__ = _operators(operator.mod)
    __pow__, __rpow__, __ipow__ = _operators(operator.pow)
    __and__, __rand__, __iand__ = _operators(operator.and_)
    __or__, __ror__, __ior__ = _operators(operator.or_)
    __lt__, __gt__ = _operators(operator.lt)[:2]
    __le__, __ge__ = _operators(operator.le)[:2]
    __eq__, __ne__ = _operators(operator.eq)[0], _operators(operator.ne)[0]

    def __matmul__(self, other: Any) -> Any:
        return arithmetic.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return arithmetic.matmul(other, self)

    def __neg__(self) -> Any:
        return combine(operator.neg, self)

    def __pos__(self) -> Any:
        return self.copy()

    def __invert__(self) -> Any:
        return combine(operator.invert, self)

    def __abs__(self) -> Any:
        return combine(operator.abs, self)

    def __round__(self, decimals: int = 0) -> Any:
        return self.round(decimals)


Contents.stand_in_class = TrackedTable
