"""Splits pandas's objects, and finds the calls into pandas that need a stand-in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from npgrad.adapters.tables.contents import (
    REAL,
    Contents,
    as_real,
    as_stand_in,
    assembled,
    filled,
    is_numeric,
    is_table,
    labels_of,
    numbers_in,
    width,
)
from npgrad.adapters.tables.groups import pivot_table
from npgrad.adapters.tables.stand_in import CHANGES, Indexer, TrackedTable, merge
from npgrad.adapters.tables.tags import AS_LABEL, moved
from npgrad.capture.array_likes import as_numbers
from npgrad.capture.context import context, running_session
from npgrad.capture.entered_functions import owner
from npgrad.capture.opaque_calls import call_compiled
from npgrad.capture.shadow_buffers import ADOPTED, any_involved, find, refused, resolve
from npgrad.core.adapters import ContainerAdapter, register
from npgrad.core.escape_guards import observe
from npgrad.core.values import Value, raw
from npgrad.numpy_api.define import constant_call

_CONSTRUCTORS = (pd.Series, pd.DataFrame, pd.Index)
_MOVES = {pd.concat, pd.melt, pd.pivot, pd.isna, pd.notna, pd.to_numeric}
_AS_METHODS = {pd.merge: merge, pd.pivot_table: pivot_table}
_CALL_BACK = {"apply", "map", "agg", "aggregate", "transform", "assign", "pipe", "filter"}
_FIND_POSITIONS = {"get_indexer", "searchsorted"}
_WRITES = {*CHANGES, "__setitem__", "__setattr__", "__delitem__"}


class Labels(NamedTuple):
    table: Any  # With NaN in the columns that hold the numbers.
    columns: Any


class TablesAdapter(ContainerAdapter):
    def accepts(self, obj: Any) -> bool:
        return not isinstance(labels_of(obj), pd.MultiIndex)

    def split(self, obj: Any) -> tuple[Any, Labels]:
        if isinstance(obj, Contents) and obj._values is not None:
            observe(obj._index, AS_LABEL)
            return obj._values, Labels(obj._labels.copy(), obj._columns)
        real = as_real(obj, AS_LABEL)
        columns = np.flatnonzero([dtype.kind in "fiuc" for dtype in _dtypes(real)])
        is_whole = len(columns) in (0, width(real))  # Without numbers, the error names its dtype.
        numbers = numbers_in(real if is_whole else real.iloc[:, columns])
        columns = np.arange(width(real)) if is_whole else columns
        return numbers, Labels(filled(real, columns, np.full(numbers.shape, np.nan)), columns)

    def join(self, numbers: Any, rest: Labels) -> Any:
        return assembled(rest.table, rest.columns, numbers)

    def is_same(self, rest: Labels, other: Labels) -> bool:
        a, b = rest.table, other.table
        if type(a) is not type(b) or not np.array_equal(rest.columns, other.columns):
            return False
        axes = zip(getattr(a, "axes", [a]), getattr(b, "axes", [b]), strict=True)
        is_named_alike = getattr(a, "_name", None) == getattr(b, "_name", None)
        return is_named_alike and a.equals(b) and all(x.identical(y) for x, y in axes)

    def varies(self, obj: Any) -> bool:
        dtypes = set(_dtypes(labels_of(obj)))
        is_of_floats = len(dtypes) == 1 and all(is_numeric(d) and d.kind in "fc" for d in dtypes)
        return isinstance(obj, Contents) or (is_of_floats and not isinstance(obj, pd.Index))

    def stand_in(self, obj: Any, in_place: bool = False) -> Any:
        if not in_place or isinstance(obj, pd.Index):
            return as_stand_in(obj)
        if context.trace is not None and context.trace.observer.is_outside(obj):
            context.trace.abandon("it changes a pandas table that existed before the call")
        session, contents = running_session(), vars(as_stand_in(obj.copy()))
        session.loans.settle(copy=True)
        session.leftovers.on_close(functools.partial(_make_real, obj, type(obj)))
        object.__setattr__(obj, "__class__", TrackedTable)
        vars(obj).clear()
        vars(obj).update(contents)
        return obj

    def watch(self, obj: Any) -> Callable[[], bool]:
        if isinstance(obj, Contents):
            return lambda: False
        before = obj.copy(deep=True)
        return lambda: type(obj) is type(before) and obj.equals(before)

    def choose(self, f: Any, args: tuple[Any, ...]) -> Any:
        name, this = getattr(f, "__name__", ""), args[0] if args else None
        if ADOPTED and isinstance(this, pd.Series) and find(np.asarray(this)):
            raise refused(
                "a pandas Series shares its memory with a buffer that holds tracked values"
            )
        is_method = type(f) is FunctionType and getattr(type(this), name, None) is f
        if is_method and name in _CALL_BACK and not any_involved(args):
            has_callback = any(map(_is_callback, args[1:]))
            return (lambda *args, **kwargs: moved(f, args, kwargs)) if has_callback else None
        if not any_involved(args):
            return None
        if is_method:
            return functools.partial(self._call_method, f)
        if f in _CONSTRUCTORS:
            return functools.partial(_construct, f)
        if f in _AS_METHODS:
            return _AS_METHODS[f]
        if f in _MOVES or name in ("from_dict", "from_records"):
            return lambda *args, **kwargs: moved(f, args, kwargs)
        if name.startswith("is_"):  # These ask about types.
            return lambda *args, **kwargs: f(*map(raw, map(labels_of, args)), **kwargs)
        return None

    def _call_method(self, f: Any, this: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = f.__name__
        if name in _FIND_POSITIONS and isinstance(this, REAL):
            return _positions(f, this, *args, **kwargs)
        if isinstance(this, REAL):
            table = self.stand_in(this, name in _WRITES or bool(kwargs.get("inplace")))
            return getattr(table, name)(*args, **kwargs)
        if name in ("__getitem__", "__setitem__") and isinstance(getattr(this, "obj", 0), REAL):
            table = self.stand_in(this.obj, name in _WRITES)
            return getattr(Indexer(table, this.name), name)(*args)
        if name in _CALL_BACK:
            return moved(f, (this, *args), kwargs)
        return call_compiled(f, this, *args, **kwargs)


def _dtypes(real: Any) -> list[Any]:
    return list(real.dtypes) if real.ndim == 2 else [real.dtype]


def _is_callback(arg: Any) -> bool:
    """Return whether this is code that may close over tracked values."""
    if isinstance(arg, list | tuple | dict):
        return any(map(_is_callback, arg.values() if isinstance(arg, dict) else arg))
    if type(arg) is FunctionType:
        return owner(arg) in ("entered", "core")
    return callable(arg) and not isinstance(arg, type | np.ufunc | type(np.sum) | type(len))


def _positions(f: Any, this: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
    """Find where tracked values lie among labels. A trace keeps the positions, not the values."""

    def find(numbers: Any) -> Any:
        return f(this, pd.Index(numbers) if is_table(key) else numbers, *args, **kwargs)

    return observe(constant_call(find)(as_numbers(key)), "became a position")


def _construct(cls: Any, /, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    table = moved(cls, args, kwargs)
    data = resolve(args[0] if args else kwargs.get("data"), depth=0)
    if isinstance(data, Value) and isinstance(table, Contents) and cls is not pd.Index:
        probe = np.zeros(1)  # Whether pandas copies depends on its version and on copy=.
        if np.shares_memory(probe, cls(probe, copy=kwargs.get("copy")).to_numpy()):
            if data.shape == table.shape and dtype in (None, data.dtype):
                vars(table).update(_values=data, _shares_memory=True)
                return table
    return table if dtype is None else table.astype(dtype)


def _make_real(table: Any, cls: type) -> None:
    """Turn a table that has stood in for itself back into one of pandas's, with plain values."""
    if isinstance(table, Contents):
        state = as_real(table).copy().__getstate__()
        vars(table).clear()
        object.__setattr__(table, "__class__", cls)
        table.__setstate__(state)  # type: ignore[attr-defined]


register(TablesAdapter(), *REAL, TrackedTable)
