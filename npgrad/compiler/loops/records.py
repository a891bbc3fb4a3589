"""Reads tables with named columns: pandas objects, and NumPy's structured arrays.

Each column that the loop uses is an input. A row is represented by its table and its position.
These are the user's tables, not the growing lists of ``tables.py``.
"""

from __future__ import annotations

import datetime
import operator
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeGuard

import numpy as np

from npgrad.capture.hook_support import hand_over
from npgrad.capture.pandas_items import PandasItems, class_name
from npgrad.compiler.loops import arrays, columns, computed_keys, indexing, inputs, scalars, wording
from npgrad.compiler.loops.sources import STEPS, Source
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import (
    Array,
    Constant,
    Method,
    Number,
    Object,
    Result,
    Row,
    Symbol,
    Then,
    Tuple,
    Unsupported,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.program import Instruction

# Kinds of objects that the loop creates. Each has a ``table``, and a row also has a ``position``.
BY_POSITION, BY_LABEL = "pandas iloc indexer", "pandas loc indexer"
RECORD, SERIES_ROW = "row of a structured array", "pandas row"
TUPLE_ROW, LISTED_ROW = "pandas row from itertuples", "pandas row from iterrows"
_ROWS = (RECORD, SERIES_ROW, TUPLE_ROW, LISTED_ROW)
_INDEXERS = {"iloc": BY_POSITION, "iat": BY_POSITION, "loc": BY_LABEL, "at": BY_LABEL}
_OF_PYTHON = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
_DATE_METHODS = {"weekday", "isoweekday", "toordinal", "timestamp", "total_seconds"}
_DATE_PARTS = {
    "year", "quarter", "month", "day", "hour", "minute", "second", "days", "seconds",
    "dayofyear", "day_of_year", "dayofweek", "day_of_week", "days_in_month",
}  # fmt: skip
# How to rebuild each kind of row in Python, from its table and its position.
MAKERS: dict[str, Callable[[Any, int], Any]] = {
    RECORD: lambda table, i: table[i],
    SERIES_ROW: lambda table, i: table.iloc[i],
    TUPLE_ROW: lambda rows, i: rows[i],
    LISTED_ROW: lambda rows, i: rows[i][1],
}


def _column_names(table: Any, key: None) -> tuple[Hashable, ...] | None:
    if isinstance(table, np.ndarray):
        return table.dtype.names if table.ndim == 1 else None
    names = tuple(table.columns)
    return names if table.columns.is_unique and {str, int}.issuperset(map(type, names)) else None


def _column_of(table: Any, name: Hashable) -> Any:
    hand_over(table)
    return table[name]


def _cells(column: Any, key: None) -> Any:
    """Return the cells of a Series or an Index as a numeric array, a list or ``None``."""
    hand_over(column)
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufc":
        return column.to_numpy()
    kind = getattr(column.dtype, "categories", column).dtype.kind
    return column.tolist() if kind in "OMm" else None


def _labels(table: Any, key: None) -> Any:
    hand_over(table)
    return table.index


def _counts_from_zero(labels: Any, key: None) -> bool:
    return labels.dtype.kind == "i" and np.array_equal(labels, np.arange(len(labels)))


def _parts_of_dates(dates: list[Any], name: str) -> list[Any]:
    read = operator.methodcaller(name) if name in _DATE_METHODS else operator.attrgetter(name)
    return list(map(read, dates))


def _holds_text_or_objects(array: Any, key: None) -> bool:
    hand_over(array)
    return array.ndim == 1 and array.dtype.kind in "UO"


STEPS |= {
    "column names": _column_names,
    "column": _column_of,
    "cells": _cells,
    "labels": _labels,
    "counts from 0": _counts_from_zero,
    "common dtype": lambda table, key: table.iloc[:1].to_numpy().dtype,
    "iterated table": lambda items, key: items.table,
    "holds objects": _holds_text_or_objects,
    "parts of dates": _parts_of_dates,
    "in a list": lambda array, key: [array],
}


def _sort(x: Symbol) -> Any:
    """Return the kind of table, row or indexer that ``x`` is, or ``None`` for anything else."""
    if not isinstance(x, Object):
        return None
    if x.source is None:
        return x.kind if x.kind in (*_ROWS, BY_POSITION, BY_LABEL) else None
    return x.kind if x.kind in (np.ndarray, PandasItems) else class_name(x.kind)


def is_record(x: Symbol) -> bool:
    """Return whether ``x`` is a table, or a column, a row or an indexer of a table."""
    return _sort(x) is not None


def is_sequence(x: Object) -> bool:
    return _sort(x) in (np.ndarray, PandasItems, "Series", "Index", RECORD, TUPLE_ROW)


def _known(t: Translation, source: Source) -> Any:
    """Return the small value at ``source``, and require that it is the same at each entry."""
    value = t.surroundings[source]
    if ("known", source) not in t.loaded:
        t.loaded["known", source] = True
        t.require(source, lambda found: found == value)
    return value


def _parts(t: Translation, x: Object) -> tuple[Source, Any]:
    """Return the source of the table behind a row or an indexer, and the position of a row."""
    fields = t.state.heap[x]
    return fields["table"].source, fields["position"].x if "position" in fields else None


def _holds_objects(t: Translation, array: Source) -> bool:
    """Return whether ``array`` is a 1-D array of strings or objects, which is read like a list."""
    return bool(_known(t, array.then("holds objects")))


def _table_of(t: Translation, items: Source) -> Source:
    if not _known(t, items.then("getattr", "is_unchanged")):
        raise Unsupported("it changes a pandas object while iterating over it")
    return items.then("iterated table")


def _is_iterated(source: Source | None) -> bool:
    return source is not None and (source.step == "iterated table" or _is_iterated(source.parent))


def _names(t: Translation, table: Source) -> tuple[Hashable, ...]:
    names = _known(t, table.then("column names"))
    if names is None:
        raise Unsupported(
            f"{table.name} has an unsupported dtype, or column names that are not unique strings "
            "or ints"
        )
    return names


def _column(t: Translation, table: Source, name: Hashable) -> Source:
    if name not in _names(t, table):
        raise Unsupported(f"{table.name} has no column {name!r}")
    return table.then("column", name)


def _name_in(x: Symbol) -> Hashable:
    if not isinstance(x, Constant | Number) or not isinstance(x.value, str | int):
        raise Unsupported(
            "it selects several columns of a pandas object or a structured array, or a column "
            "that varies between iterations"
        )
    return x.value


def _count(t: Translation, source: Source) -> Instruction:
    if ("rows", source) not in t.loaded:
        t.loaded["rows", source] = t.integer_input(lambda s: len(s[source]))
    return t.loaded["rows", source]


def _cell(t: Translation, column: Source, at: Instruction, kind: Any = None) -> Result:
    """Return an item of a Series or an Index. If given, ``kind(dtype)`` is the type of a number."""
    cells = column.then("cells")
    if type(t.surroundings[cells]) is list:
        t.require(cells, lambda found: type(found) is list)
        return columns.item(t, cells, at)
    t.hints["length", cells, 0] = True
    if _is_iterated(cells):  # pandas may or may not see a write to the same memory.
        t.interface.stacked.append(cells.then("in a list"))
    array = inputs.load(t, cells)
    if not isinstance(array, Array):
        raise Unsupported(f"the pandas column {column.name} has a nullable or categorical dtype")
    x = arrays.scalar(t, arrays.row(t, array, at))
    if kind is None:
        return x
    return t.number(elements.convert(t.b, x.x, np.dtype(kind(x.dtype))), kind(x.dtype))


def _as_python(dtype: np.dtype[Any]) -> type:
    if dtype == np.uint64:
        raise Unsupported("a pandas column has the dtype uint64")
    return _OF_PYTHON[dtype.kind]


def _row(t: Translation, kind: str, table: Source, at: Instruction) -> Object:
    return t.new(kind, {"table": inputs.load(t, table), "position": t.integer(at)})


def _field(t: Translation, row: Object, name: Hashable) -> Result:
    """Return the field of a row that is in the column ``name``."""
    table, at = _parts(t, row)
    if row.kind is RECORD:
        array = inputs.load(t, _column(t, table, name))
        if not isinstance(array, Array):
            if not isinstance(array, Object) or not _holds_objects(t, table.then("column", name)):
                raise Unsupported(
                    f"the field {name} of {table.name} holds neither numbers nor strings"
                )
            return item(t, array, at)
        return (
            arrays.row(t, array, at)
            if array.ndim > 1
            else arrays.scalar(t, arrays.row(t, array, at))
        )
    table = table if row.kind is SERIES_ROW else _table_of(t, table)
    column = _column(t, table, name)
    if row.kind is TUPLE_ROW:
        return _cell(t, column, at, _as_python)
    common = _known(t, table.then("common dtype"))
    if common.kind != "O":
        return _cell(t, column, at, lambda dtype: common.type)
    return _cell(t, column, at, _as_python if row.kind is LISTED_ROW else None)


def _columns_of_row(t: Translation, row: Object) -> tuple[Hashable, ...]:
    """Return the column name of each field of a row. ``None`` stands for the index."""
    table = _parts(t, row)[0]
    if row.kind is not TUPLE_ROW:
        return _names(t, table if row.kind is not LISTED_ROW else _table_of(t, table))
    index = (None,) * _known(t, table.then("getattr", "has_index"))
    return *index, *_names(t, _table_of(t, table))


def length(t: Translation, x: Object) -> Instruction:
    if x.kind in _ROWS:
        return t.b.constant(len(_columns_of_row(t, x)))
    if x.source is None:
        raise Unsupported("it calls len on a pandas loc or iloc indexer")
    if x.kind is np.ndarray and not _holds_objects(t, x.source):
        _names(t, x.source)
    return _count(t, x.source)


def _label(t: Translation, table: Source, at: Instruction) -> Result:
    return _cell(t, table.then("labels"), at, _as_python)


def item(t: Translation, x: Object, at: Instruction) -> Result:
    """Return the item that iterating over ``x`` gives at a position, which must be in range."""
    if x.kind in _ROWS:
        if at.value is None:
            raise Unsupported(
                "it indexes a row of a pandas object or a structured array by a position that "
                "varies"
            )
        rows, position = _parts(t, x)
        name = _columns_of_row(t, x)[at.value]
        return _label(t, _table_of(t, rows), position) if name is None else _field(t, x, name)
    source = x.source
    assert source is not None
    if x.kind is np.ndarray:
        is_listed = _holds_objects(t, source)
        return (
            columns.item(t, source.then("items"), at) if is_listed else _row(t, RECORD, source, at)
        )
    if x.kind is not PandasItems:
        return _cell(t, source, at, _as_python)
    method, table = _known(t, source.then("getattr", "method")), _table_of(t, source)
    if method == "itertuples":
        return _row(t, TUPLE_ROW, source, at)
    if method == "__iter__":
        return _cell(t, table, at, _as_python)

    def paired(label: Symbol, saved: Any) -> Result:
        def second() -> Result:
            if method == "iterrows":
                return _row(t, LISTED_ROW, source, saved[0].x)
            return _cell(t, table, saved[0].x, _as_python)

        return Then(second, lambda found, saved: Tuple((saved[0], found)), [label])

    return Then(lambda: _label(t, table, at), paired, [t.integer(at)])


def _position(t: Translation, table: Source, index: Symbol, by: str) -> Instruction:
    if not isinstance(index, Number) and not computed_keys.is_text(index):
        raise Unsupported("it selects several rows of a pandas object, or selects a row by a date")
    if by is BY_POSITION:
        return indexing.position(t, indexing.as_integer(t, index), _count(t, table))
    labels = table.then("labels")
    if _known(t, labels.then("counts from 0")):
        if not isinstance(index, Number):
            raise Unsupported("a pandas index has no such label")
        at = computed_keys.key(t, index).codes[0]
    elif _known(t, labels.then("getattr", "is_unique")):
        at = computed_keys.position(t, labels.then("items"), index)
    else:
        raise Unsupported(f"the pandas index of {table.name} has duplicate labels")
    t.guard(t.b.op("below", at, _count(t, table)), "a pandas index has no such label")
    return at


def _indexed(t: Translation, indexer: Object, index: Symbol) -> Result:
    table, by = _parts(t, indexer)[0], indexer.kind
    is_pair = isinstance(index, Tuple) and index.kind is tuple and len(index.items) == 2
    if _sort(t.state.heap[indexer]["table"]) == "Series":
        return _cell(t, table, _position(t, table, index, by))
    if not is_pair:
        if t.state.heap[indexer]["name"].value.endswith("at"):
            raise Unsupported("it gives a single index to .at or .iat of a pandas DataFrame")
        return _row(t, SERIES_ROW, table, _position(t, table, index, by))
    assert isinstance(index, Tuple)
    name, names = _name_in(index.items[1]), _names(t, table)
    if by is BY_POSITION:
        t.guard(type(name) is int and -len(names) <= name < len(names), indexing.OUT_OF_RANGE)
        name = names[name]  # type: ignore[call-overload]
    return _cell(t, _column(t, table, name), _position(t, table, index.items[0], by))


def subscript(t: Translation, x: Object, index: Symbol) -> Result:
    sort, source = _sort(x), x.source
    if sort in (BY_POSITION, BY_LABEL):
        return _indexed(t, x, index)
    if sort in (SERIES_ROW, LISTED_ROW) or (sort is RECORD and isinstance(index, Constant)):
        return _field(t, x, _name_in(index))
    if source is not None and sort == "Series":
        return _cell(t, source, _position(t, source, index, BY_LABEL))
    if source is not None and (
        sort == "DataFrame" or (sort is np.ndarray and isinstance(index, Constant))
    ):
        return inputs.load(t, _column(t, source, _name_in(index)))
    if sort == "Index":
        raise Unsupported("it indexes a pandas Index")
    return item(t, x, indexing.position(t, indexing.as_integer(t, index), length(t, x)))


def attribute(t: Translation, x: Object, name: str) -> Result:
    sort, source = _sort(x), x.source
    if sort is TUPLE_ROW:
        names = _known(t, _parts(t, x)[0].then("getattr", "names"))
        if name in names:
            return item(t, x, t.b.constant(names.index(name)))
    elif sort in (SERIES_ROW, LISTED_ROW):
        if not hasattr(sys.modules["pandas"].Series, name):
            return _field(t, x, name)
    elif source is not None and sort in ("DataFrame", "Series"):
        if name in _INDEXERS:
            return t.new(_INDEXERS[name], {"table": x, "name": Constant(name)})
        if name == "index":
            return inputs.load(t, source.then("labels"))
        if sort == "Series" and name in ("values", "to_numpy"):
            return values(t, x) if name == "values" else Method(Constant(name), x)
        if sort == "DataFrame" and not hasattr(x.kind, name):
            return inputs.load(t, _column(t, source, name))
    raise Unsupported(f"it uses .{name} of {wording.describe(x)}")


def values(t: Translation, series: Object) -> Symbol:
    assert series.source is not None
    cells = series.source.then("cells")
    if type(t.surroundings[cells]) is not np.ndarray:
        raise Unsupported(
            f"the pandas column {series.source.name} does not have a NumPy dtype of numbers"
        )
    return inputs.load(t, cells)


def is_date(x: Symbol) -> TypeGuard[Row]:
    """Return whether ``x`` is a date or a duration, Python's or pandas', from a column of them."""
    if not isinstance(x, Row) or not issubclass(x.kind, datetime.date | datetime.timedelta):
        return False
    return x.kind.__module__.partition(".")[0] in ("datetime", "pandas")


def attribute_of_date(t: Translation, x: Row, name: str) -> Result:
    if name not in _DATE_METHODS | _DATE_PARTS or not hasattr(x.kind, name):
        raise Unsupported(f"it uses .{name} of {wording.describe(x)}")
    return Method(Constant(name), x) if name in _DATE_METHODS else part_of_date(t, x, name)


def part_of_date(t: Translation, x: Row, name: str) -> Result:
    return columns.item(t, x.source.then("parts of dates", name), x.index)


def is_missing(t: Translation, x: Symbol, inverts: bool) -> Symbol:
    """Translate ``pd.isna`` of one value, or ``pd.notna`` if ``inverts`` is true."""
    if isinstance(x, Number):
        found: Any = scalars.operate(t, "np.isnan", x).x
    elif computed_keys.is_text(x) or (isinstance(x, Constant) and x.value is None):
        found = t.b.constant(not computed_keys.is_text(x))
    else:
        raise Unsupported(
            "it calls pd.isna or pd.notna on something other than a number or a string"
        )
    return t.boolean(t.b.op("not", found) if inverts else found)
