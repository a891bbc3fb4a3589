"""Splits pandas's objects, and finds the calls into pandas that need a stand-in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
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
    dtypes_of,
    filled,
    has_same_labels,
    is_numeric,
    is_table,
    labels_of,
    numbers_in,
    width,
)
from npgrad.adapters.tables.groups import pivot, pivot_table
from npgrad.adapters.tables.indexing import Indexer
from npgrad.adapters.tables.methods import CHANGES, cut, merge, merge_asof
from npgrad.adapters.tables.stand_in import TrackedTable
from npgrad.adapters.tables.tags import AS_LABEL, run_on_tags
from npgrad.capture.array_likes import as_numbers
from npgrad.capture.call_hooks import call
from npgrad.capture.context import context, running_session
from npgrad.capture.nan_backstop import holds_tracked_values
from npgrad.capture.opaque_calls import call_compiled
from npgrad.capture.shadow_buffers import (
    SHADOWED,
    any_may_be_tracked,
    find,
    may_be_tracked,
    refused,
    resolve,
)
from npgrad.core.adapters import ContainerAdapter, register
from npgrad.core.escape_guards import observe
from npgrad.core.values import HOST_CLASSES, raw
from npgrad.numpy_api.define import constant_call

_CONSTRUCTORS = (pd.Series, pd.DataFrame, pd.Index)
_MOVES = {pd.concat, pd.melt, pd.isna, pd.notna, pd.to_numeric}
_AS_METHODS = {
    pd.merge: merge,
    pd.merge_asof: merge_asof,
    pd.cut: cut,
    pd.pivot: pivot,
    pd.pivot_table: pivot_table,
}
_CALL_BACK = {"apply", "map", "agg", "aggregate", "transform", "assign", "filter"}
_FIND_POSITIONS = {"get_indexer", "searchsorted"}
_WRITES = {*CHANGES, "__setitem__", "__setattr__", "__delitem__"}


class Labels(NamedTuple):
    table: Any  # The real table, with NaN in the columns whose numbers were split off.
    columns: Any


class TablesAdapter(ContainerAdapter):
    def accepts(self, obj: Any) -> bool:
        return not isinstance(labels_of(obj), pd.MultiIndex)

    def split(self, obj: Any) -> tuple[Any, Labels]:
        if isinstance(obj, Contents) and obj._values is not None:
            observe(obj._index, AS_LABEL)
            return obj._values, Labels(obj._labels.copy(), obj._columns)
        real = as_real(obj, AS_LABEL)
        kinds = [dtype.kind for dtype in dtypes_of(real)]
        # Beside text or dates, integers are more likely to be keys than parameters.
        columns = np.flatnonzero(
            [kind in ("fiuc" if set(kinds) <= {*"fiuc"} else "fc") for kind in kinds]
        )
        # With no numeric column, take all, so that the error names a dtype.
        is_whole = len(columns) in (0, width(real))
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
        has_attrs = getattr(a, "attrs", None) or getattr(b, "attrs", None)
        return (
            is_named_alike
            and not has_attrs
            and a.equals(b)
            and all(x.identical(y) for x, y in axes)
        )

    def as_direction(self, obj: Any, like: Any) -> Any:
        pairs = zip(obj.axes, like.axes, strict=False) if hasattr(like, "axes") else ()
        is_reordered = obj.ndim == like.ndim and all(has_same_labels(*pair) for pair in pairs)
        return obj.reindex_like(like) if pairs and is_reordered else obj

    def is_exact(self, obj: Any) -> bool:
        dtypes = set(dtypes_of(labels_of(obj)))
        is_of_floats = len(dtypes) == 1 and all(is_numeric(d) and d.kind in "fc" for d in dtypes)
        return isinstance(obj, Contents) or (is_of_floats and not isinstance(obj, pd.Index))

    def varies(self, obj: Any) -> bool:
        return self.is_exact(obj) and not getattr(obj, "attrs", None)

    def is_costly(self, obj: Any) -> bool:
        return not isinstance(obj, Contents)

    def stand_in(self, obj: Any, in_place: bool = False) -> Any:
        if not in_place or isinstance(obj, pd.Index):
            return as_stand_in(obj)
        if context.trace is not None and context.trace.observer.is_outside(obj):
            context.trace.abandon("it changes a pandas table that existed before the call")
        session, contents = running_session(), vars(as_stand_in(obj.copy()))
        session.borrowed.settle(copy=True)
        session.leftovers.on_close(functools.partial(_make_real, obj, type(obj)))
        # Swapping the class changes the table for all its aliases, including those in other
        # threads.
        object.__setattr__(obj, "__class__", TrackedTable)
        vars(obj).clear()
        vars(obj).update(contents, _former=contents["_labels"])
        return obj

    def watch(self, obj: Any) -> Callable[[], bool]:
        if isinstance(obj, Contents):
            return lambda: False
        before = obj.copy(deep=True)
        return lambda: type(obj) is type(before) and obj.equals(before)

    def choose(self, f: Any, args: tuple[Any, ...]) -> Any:
        name, this = getattr(f, "__name__", ""), args[0] if args else None
        if SHADOWED and isinstance(this, pd.Series) and find(np.asarray(this)):
            raise refused(
                "this pandas Series shares its memory with an array that was then filled with "
                "values being differentiated. Create the Series after filling the array, or give "
                "it a copy of the array."
            )
        is_method = type(f) is FunctionType and getattr(type(this), name, None) is f
        if is_method and name == "pipe" and len(args) > 1 and callable(args[1]):
            return lambda this, func, /, *args, **kwargs: call(func, this, *args, **kwargs)
        if is_method and name in _CALL_BACK and not any_may_be_tracked(args):
            # A callback that reaches no tracked value leaves the call to pandas alone.
            return (
                (lambda *args, **kwargs: run_on_tags(f, args, kwargs))
                if holds_tracked_values(args[1:])
                else None
            )
        if not (
            any_may_be_tracked(args)
            or (f in _CONSTRUCTORS and any(isinstance(x, Iterator) for x in args))
        ):
            return None
        if is_method:
            return functools.partial(self._call_method, f)
        if f in _CONSTRUCTORS:
            return functools.partial(_construct, f)
        if f in _AS_METHODS:
            return _AS_METHODS[f]
        if f in _MOVES or name in ("from_dict", "from_records"):
            return lambda *args, **kwargs: run_on_tags(f, args, kwargs, by_label=f is pd.concat)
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
            return run_on_tags(f, (this, *args), kwargs)
        return call_compiled(f, this, *args, **kwargs)


def _positions(f: Any, this: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
    """Find where tracked values lie among labels. A trace guards the positions, not the values."""

    def find(numbers: Any) -> Any:
        return f(this, pd.Index(numbers) if is_table(key) else numbers, *args, **kwargs)

    return observe(constant_call(find)(as_numbers(key)), "became a position")


def _construct(cls: Any, /, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    if cls is not pd.Index and may_be_tracked(
        index := args[1] if args[1:] else kwargs.get("index")
    ):
        index = index if is_table(index) else _construct(pd.Index, index)
        args, kwargs = (
            ((args[0], index, *args[2:]), kwargs) if args[1:] else (args, kwargs | {"index": index})
        )
    table = run_on_tags(cls, args, kwargs)
    data: Any = resolve(args[0] if args else kwargs.get("data"), depth=0)
    if type(data) in HOST_CLASSES and type(table) is TrackedTable and cls is not pd.Index:
        probe = np.zeros(1)  # Whether pandas copies depends on its version and on copy=.
        if np.shares_memory(probe, cls(probe, copy=kwargs.get("copy")).to_numpy()):
            if data.shape == table.shape and dtype in (None, data.dtype):
                vars(table).update(_values=data, _shares_memory=True)
                return table
    return table if dtype is None else table.astype(dtype)


def _make_real(table: Any, cls: type) -> None:
    """Turn a table that became a stand-in in place back into a real one, with plain values."""
    if isinstance(table, Contents):
        state = as_real(table).copy().__getstate__()
        vars(table).clear()
        object.__setattr__(table, "__class__", cls)
        table.__setstate__(state)  # type: ignore[attr-defined]


register(TablesAdapter(), *REAL, TrackedTable)
