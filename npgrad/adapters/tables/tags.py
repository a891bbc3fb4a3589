"""Lets pandas itself move tracked values, by giving it a tag in place of each.

A tag is a float from a range that data does not reach, whose last bits number the value. pandas
selects, joins and reshapes the tags, and the values are then gathered to where their tags went.
A NaN stays a NaN, so that pandas sees which values are missing.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from npgrad.adapters.tables.contents import (
    REAL,
    Contents,
    assembled,
    dtypes_of,
    filled,
    index_of,
    is_table,
    labels_of,
    unsupported,
    where_missing,
    width,
)
from npgrad.capture.array_likes import as_numbers
from npgrad.capture.call_hooks import call
from npgrad.capture.hook_support import use
from npgrad.capture.shadow_buffers import INERT, may_be_tracked
from npgrad.core.escape_guards import observe
from npgrad.core.operands import as_array
from npgrad.core.values import Value, kind_of, on_host

_OBJECT = np.dtype(object)
_COUNT = 1 << 40
_FIRST = int(np.float64(7.7e270).view(np.int64)) // _COUNT * _COUNT
AS_LABEL = "was used as a label in pandas"


def _positions(data: Any) -> Any:
    """Return the number of each tag among plain floats, and -1 for each other element."""
    offsets = np.array(data.real, np.float64).view(np.int64) - _FIRST
    is_tag = (offsets >= 0) & (offsets < _COUNT)
    if (~is_tag & (np.abs(data) > 1e262) & (np.abs(data) < 1e280)).any():
        # A number near the tags that is not one shows that pandas has done arithmetic with them.
        raise unsupported("this computation")
    return np.where(is_tag, offsets, -1)


def is_tag(x: Any) -> bool:
    return isinstance(x, float) and abs(x) > 1e262 and bool(_positions(np.float64(x)) >= 0)


def _may_hold_tags(dtype: Any) -> bool:
    return dtype in (np.float64, np.complex128, object)


def _as_floats(column: Any) -> Any:
    """Convert a column to float64 if it holds tags and otherwise only numbers."""
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        cells = dtype.categories
    elif dtype == _OBJECT or (not isinstance(dtype, np.dtype) and dtype.kind == "f"):
        cells = column
    else:
        return column
    if not any(map(is_tag, cells)):
        return column
    column = column.astype(object)
    if not all(isinstance(x, float | int | None) or x is pd.NA for x in column):
        return column
    return column.where(column.notna(), np.nan).astype(np.float64)


def _with_float_columns(table: Any) -> Any:
    if table.ndim == 1:
        return _as_floats(table)
    for i in np.flatnonzero(
        [dtype == _OBJECT or not isinstance(dtype, np.dtype) for dtype in table.dtypes]
    ):
        if (floats := _as_floats(column := table.iloc[:, i])) is not column:
            table = table.copy()
            table.isetitem(i, floats)
    return table


def _mapped(convert: Callable[[Any], Any], container: Any) -> Any:
    """Return a container of the converted items, or the original if no item has changed."""
    items = list(container.values() if isinstance(container, dict) else container)
    converted = list(map(convert, items))
    if all(map(operator.is_, converted, items)):
        return container
    if isinstance(container, dict):
        clone = copy.copy(container)  # This keeps the factory of a defaultdict.
        for key, item in zip(container, converted, strict=True):
            clone[key] = item
        return clone
    return getattr(container, "_make", type(container))(converted)


class Tags:
    """The tags of one call into pandas.

    ``by_label`` says that the call looks up labels, so a tracked index must hold its true values.
    """

    def __init__(self, by_label: bool = False) -> None:
        self._by_label = by_label
        self._arrays: list[Any] = []
        self._starts = [0]
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._indexes: dict[int, tuple[Any, Any]] = {}  # By id: tracked indexes and their labels.

    def run(self, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function of pandas that only moves values, or hands them to a callback."""
        return self.decode(f(*self.encode(args), **self.encode(kwargs)))

    def _tags(self, values: Any) -> Any:
        """Return plain floats that stand for an array's elements."""
        if not isinstance(values, Value):
            return values
        if kind_of(values._raw) not in "fc":
            return observe(values, "was given to pandas")
        values, start = as_array(values), self._starts[-1]
        shape = np.shape(values._raw)
        numbers = np.arange(start, start + np.prod(shape, dtype=int)).reshape(shape)
        self._arrays.append(values)
        self._starts.append(start + numbers.size)
        is_missing = where_missing(values)
        return np.where(is_missing, np.nan, np.asarray(numbers + _FIRST).view(np.float64))

    def encode(self, obj: Any) -> Any:
        """Return an argument with tags in place of tracked values."""
        if type(obj) in INERT or isinstance(obj, REAL):
            return obj
        if isinstance(obj, Contents):
            return self._encode_table(obj)
        if isinstance(obj, dict | list | tuple):
            return self._remembered(_mapped(self.encode, obj), obj)
        if isinstance(obj, np.ma.MaskedArray) and may_be_tracked(obj):
            return self.encode(call(obj.filled, np.nan))
        if isinstance(obj, Value | np.ndarray):
            tags = self._tags(as_numbers(obj)) if may_be_tracked(obj) else obj
            return tags[()] if isinstance(tags, np.ndarray) and not tags.ndim else tags
        if isinstance(obj, Iterator):
            return self.encode(call(list, obj))
        return self._remembered(self._with_tags(obj), obj) if callable(obj) else obj

    def _remembered(self, encoded: Any, original: Any) -> Any:
        """Record an argument's original, which a callback must get if pandas passes it on."""
        self._originals[id(encoded)] = encoded, original
        return encoded

    def _labels_for(self, values: Any) -> Any:
        if id(values) not in self._indexes:
            labels = observe(values, AS_LABEL) if self._by_label else self._tags(values)
            self._indexes[id(values)] = values, labels
        return self._indexes[id(values)][1]

    def _encode_table(self, table: Contents) -> Any:
        if isinstance(table._labels, pd.Index) and table._values is not None:
            return pd.Index(self._labels_for(table._values), name=table._labels.name)
        real = filled(table._labels, table._columns, self._tags(table._values))
        if table._index is not None:
            real.index = pd.Index(self._labels_for(table._index), name=real.index.name)
        return real

    def _with_tags(self, callback: Any) -> Any:
        """Return a function that pandas can call with tags, and that gives tags back."""

        def tagged(*args: Any, **kwargs: Any) -> Any:
            result = call(callback, *self.decode(args), **self.decode(kwargs))
            if type(result) is str:
                use(result)
            return self.encode(result)

        tagged.__name__ = getattr(callback, "__name__", tagged.__name__)  # It labels the results.
        return tagged

    def _gather(self, data: Any, positions: Any) -> Any:
        """Return the values at these positions, and the data itself where there is no tag."""
        has_tag = positions >= 0
        low, high = positions[has_tag].min(), positions.max()
        first, last = np.searchsorted(self._starts, [low, high], "right") - 1
        parts = [x.reshape(-1) for x in self._arrays[first : last + 1]]
        source = parts[0] if first == last else np.concatenate(parts)
        wanted = np.where(has_tag, positions, low) - self._starts[first]
        picked = source[wanted if wanted.ndim else int(wanted)]
        if has_tag.all():
            return picked
        others = np.where(has_tag, np.nan, data)
        return np.where(has_tag, picked, np.nan if np.isnan(others).all() else others)

    def decode(self, obj: Any) -> Any:
        """Return a result with tracked values in place of tags."""
        if isinstance(obj, float):
            obj_array = np.asarray(obj)
            return self._gather(obj_array, _positions(obj_array)) if is_tag(obj) else obj
        if id(obj) in self._originals:
            return self._originals[id(obj)][1]
        if not self._arrays and not self._indexes:
            return obj
        if isinstance(obj, REAL):
            return self._decode_table(obj)
        if isinstance(obj, pd.api.extensions.ExtensionArray):
            column = self._decode_table(pd.Series(obj))
            return column._as_operand() if isinstance(column, Contents) else obj
        if type(obj) is np.ndarray and _may_hold_tags(obj.dtype):
            return self._decode_array(obj)
        if isinstance(obj, dict) and any(map(is_tag, obj)):
            raise unsupported("making a dict from an index that has a gradient")
        if isinstance(obj, dict | list | tuple):
            return _mapped(self.decode, obj)
        return map(self.decode, obj) if isinstance(obj, Iterator) else obj

    def _decode_array(self, data: Any) -> Any:
        if data.dtype == object:
            return self._decode_objects(data)
        positions = _positions(data)
        return self._gather(data, positions) if (positions >= 0).any() else data

    def _decode_objects(self, data: Any) -> Any:
        """Objects can be tracked scalars, so an array of them stays one."""
        cells = data.copy()
        for place, cell in np.ndenumerate(data):
            if isinstance(cell, float | list | tuple | dict | np.ndarray):
                cells[place] = self.decode(cell)
        return cells

    def _decode_table(self, table: Any) -> Any:
        table = _with_float_columns(table)
        if isinstance(table, pd.Index) and table.dtype == np.float64:
            values = self._found_in(table)
            return table if values is None else assembled(table, [0], values)
        index = None
        if not isinstance(table, pd.Index):
            index, table = self._decode_index(table)
        dtypes = dtypes_of(table)
        table = self._decode_object_columns(table, dtypes)
        floats = np.flatnonzero([dtype != _OBJECT and _may_hold_tags(dtype) for dtype in dtypes])
        if len(floats):
            block = table if len(floats) == width(table) else table.iloc[:, floats]
            data = block.to_numpy()
            positions = _positions(data)
            is_tracked = np.atleast_1d((positions >= 0).any(axis=0))
            if is_tracked.any():
                chosen = (..., is_tracked) if table.ndim == 2 else ...
                values = self._gather(data[chosen], positions[chosen])
                return assembled(table, floats[is_tracked], values, index)
        return table if index is None else assembled(table, [], None, index)

    def _decode_object_columns(self, table: Any, dtypes: list[Any]) -> Any:
        for i in np.flatnonzero([dtype == _OBJECT for dtype in dtypes]):
            column = table if table.ndim == 1 else table.iloc[:, i]
            cells = column.to_numpy()
            decoded = self._decode_objects(cells)
            if any(new is not old for new, old in zip(decoded, cells, strict=True)):
                if isinstance(table, pd.Index):
                    raise unsupported("an index of mixed types")
                column = pd.Series(decoded, column.index, object, column.name)
                if table.ndim == 1:
                    return column
                table = table.copy()
                table.isetitem(i, column)
        return table

    def _decode_index(self, table: Any) -> tuple[Any, Any]:
        """Return the tracked numbers of a table's index, and the table with their plain values."""
        if table.index.nlevels == 1 and (floats := _as_floats(table.index)) is not table.index:
            table = table.set_axis(floats)
        index, *columns = table.axes
        several = index.nlevels > 1
        for labels in (*columns, *[index] * several):
            for level in getattr(labels, "levels", [labels]):
                if level.dtype == np.float64 and self._found_in(level) is not None:
                    raise unsupported("column names or MultiIndex levels that have a gradient")
        if is_tag(getattr(table, "name", None)) and table.ndim == 1:
            table = table.rename(_Label(self.decode(table.name)))
        values = None if several or index.dtype != np.float64 else self._found_in(index)
        if values is None:
            return None, table
        return values, table.set_axis(pd.Index(on_host(values).copy(), name=index.name))

    def _found_in(self, labels: Any) -> Any:
        """Return the tracked values that some labels stand for, or ``None``."""
        data = labels.to_numpy()
        for values, known in self._indexes.values():
            if np.array_equal(data, known):
                return values
        found = self._decode_array(data)
        for values, known in self._indexes.values() if self._by_label else ():
            if not pd.Index(known).is_unique:
                raise unsupported("a lookup in an index that has a gradient and repeated values")
            places = pd.Index(known).get_indexer(data)
            if (places >= 0).any():
                found = np.where(places >= 0, values[places], found)
        return found if isinstance(found, Value) else None


class _Label:
    """Wraps a tracked value that is the name of a row, since pandas needs a hashable name."""

    def __init__(self, value: Any) -> None:
        self.value = value


def name_of(labels: Any) -> Any:
    return labels.name.value if type(labels.name) is _Label else labels.name


def tables_in(obj: Any) -> list[Any]:
    if is_table(obj):
        return [obj]
    items = obj.values() if isinstance(obj, dict) else obj if type(obj) in (list, tuple) else ()
    return [table for item in items if type(item) not in INERT for table in tables_in(item)]


def run_on_tags(f: Any, args: Any, kwargs: Any, by_label: bool = False) -> Any:
    """Run a function on tags. Tables with different indexes are matched by their labels."""
    tables = tables_in((args, kwargs))
    indexes = {id(index_of(x)) for x in tables if not isinstance(labels_of(x), pd.Index)}
    indexes |= {
        id(x._values) for x in tables if isinstance(x, Contents) and isinstance(x._labels, pd.Index)
    }
    return Tags(by_label or len(indexes) > 1).run(f, *args, **kwargs)


def method(name: str) -> Callable[..., Any]:
    """Return the function that calls a method of its first argument."""
    return lambda this, /, *args, **kwargs: getattr(this, name)(*args, **kwargs)
