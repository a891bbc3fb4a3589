"""The stand-in for a Series, a DataFrame or an Index of tracked values."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from npgrad.adapters.tables import arithmetic, groups, statistics, windows
from npgrad.adapters.tables.arithmetic import OPERATORS, combine
from npgrad.adapters.tables.contents import (
    Contents,
    as_real,
    as_stand_in,
    assembled,
    has_gradient,
    index_of,
    is_numeric,
    is_table,
    labelled_as,
    labels_of,
    numbers_in,
    unsupported,
    with_plain_columns,
)
from npgrad.adapters.tables.fallback import or_by_pandas
from npgrad.adapters.tables.tags import AS_LABEL, method, moved, name_of, tables_in
from npgrad.capture.array_likes import as_numbers
from npgrad.capture.call_hooks import call
from npgrad.capture.shadow_buffers import involved, resolve
from npgrad.core.escape_guards import TEXT, observe
from npgrad.core.pytree import map_leaves
from npgrad.core.values import Value, duplicate, raw

# These only select or move elements, or hand them to a function, so pandas can run them on tags.
_MOVES = {
    "head", "tail", "shift", "reset_index", "take", "transpose", "squeeze", "to_frame",
    "set_axis", "set_index", "rename_axis", "stack", "unstack", "melt", "repeat",
    "select_dtypes", "dropna", "fillna", "ffill", "bfill", "where", "mask", "isna", "notna",
    "isnull", "notnull", "count", "first_valid_index", "last_valid_index", "items", "iterrows",
    "itertuples", "to_dict", "item", "assign", "apply", "map", "add_prefix", "add_suffix",
    "asfreq", "to_series", "swaplevel", "droplevel", "tz_localize", "tz_convert", "to_period",
    "to_timestamp", "set_names", "between_time", "at_time", "infer_objects",
}  # fmt: skip
_MOVES_BY_LABEL = {
    "reindex", "reindex_like", "sort_index", "drop", "align", "join", "combine_first", "xs", "get",
    "truncate", "asof", "rename", "filter",
}  # fmt: skip
CHANGES = {"insert", "pop", "update", "isetitem"}
_OF_LABELS = {
    "columns", "shape", "size", "ndim", "empty", "dtype", "dtypes", "attrs", "nlevels", "names",
    "flags", "_constructor",
}  # fmt: skip
_OF_RANKS = {"rank", "argsort", "nunique", "duplicated"}
_RANKED_PROPERTIES = {"is_monotonic_increasing", "is_monotonic_decreasing", "is_unique", "hasnans"}
_ALIASES = {"div": "truediv", "divide": "truediv", "multiply": "mul", "subtract": "sub"}


def _agg(this: Any, func: Any, axis: Any = 0, *args: Any, **kwargs: Any) -> Any:
    if isinstance(func, str):
        return getattr(this, func)(*args, axis=axis, **kwargs)
    if isinstance(func, list) and this.ndim == 1:
        named = {getattr(f, "__name__", f): _agg(this, f, axis) for f in func}
        return call(pd.Series, named, name=this.name)
    if isinstance(func, list | dict):
        specs = func if isinstance(func, dict) else dict.fromkeys(this.columns, func)
        results = {name: call(this[name].agg, spec) for name, spec in specs.items()}
        return call(pd.DataFrame if any(map(is_table, results.values())) else pd.Series, results)
    return call(func, this, *args, **kwargs) if this.ndim == 1 else this.apply(func, axis)


def merge(left: Any, right: Any, *args: Any, _merge: Any = pd.merge, **options: Any) -> Any:
    given = [
        options.get(name) for name in ("on", "left_on", "right_on", "by", "left_by", "right_by")
    ] + [*args[_merge is pd.merge : 4]]
    keys = [
        key
        for each in given
        if each is not None
        for key in (each if type(each) is list else [each])
    ]
    if not keys and not options.get("left_index") and labels_of(right).ndim == 2:
        keys = list(labels_of(left).columns.intersection(labels_of(right).columns))
    tables = [with_plain_columns(x, keys, "merging on tracked values") for x in (left, right)]
    return moved(_merge, (*tables, *args), options, by_label=True)


def cut(x: Any, bins: Any, *args: Any, **options: Any) -> Any:
    """The bin of a value has slope 0, if the bins themselves do not depend on the values."""
    if not np.ndim(bins) or involved(bins):
        raise unsupported("pd.cut without a list of constant bins")
    how = "was put into a bin"
    return pd.cut(
        as_real(x, how) if is_table(x) else observe(as_numbers(x), how), bins, *args, **options
    )


def _replace(this: Any, to_replace: Any, *value: Any, **options: Any) -> Any:
    """Values are compared here, since pandas would compare their tags."""
    value = value or tuple(options.pop(key) for key in ["value"] if key in options)
    if this._values is None and not involved(
        list(to_replace) if type(to_replace) is dict else to_replace
    ):
        return moved(method("replace"), (this, to_replace, *value), options)
    olds = list(to_replace) if type(to_replace) in (dict, list, tuple) else [to_replace]
    news = value[0] if value else list(to_replace.values())
    news = news if type(news) in (list, tuple) else [news] * len(olds)
    if options or not all(isinstance(raw(x), int | float) for x in (*olds, *news)):
        raise unsupported(".replace with anything but numbers")
    numbers = as_stand_in(this.select_dtypes("number") if this.ndim == 2 else this)
    result = this
    for old, new in zip(olds, news, strict=True):
        is_old = numbers.isna() if old != old else numbers == old
        result = call(
            result.mask,
            is_old if this.ndim == 1 else is_old.reindex(columns=this.columns, fill_value=False),
            new,
        )
    return result


def _equals(this: Any, other: Any) -> bool:
    if not is_table(other) or this.shape != other.shape:
        return False
    pairs = zip(getattr(this, "axes", ()), getattr(other, "axes", ()), strict=False)
    if not all(
        _equals(as_stand_in(a), b) if is_numeric(a.dtype) else a.equals(b) for a, b in pairs
    ):
        return False
    a, b = numbers_in(this), numbers_in(other)
    if object in (a.dtype, b.dtype):
        return bool(_on_plain_values(this, "equals", other))
    return bool(np.all((a == b) | ((a != a) & (b != b))))


def _astype(this: Any, dtype: Any, copy: Any = None) -> Any:
    if isinstance(dtype, dict):
        return this.assign(**{name: this[name].astype(kind) for name, kind in dtype.items()})
    if (
        not isinstance(pd.api.types.pandas_dtype(dtype), np.dtype)
        or np.dtype(dtype).kind not in "fibcu"
    ):
        return _on_plain_values(this, "astype", dtype)
    return labelled_as(this, numbers_in(this).astype(dtype))


def _holds_gradient(this: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return any(map(has_gradient, (this, *tables_in((args, kwargs)), *args, *kwargs.values())))


def _moved_by_label(this: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """pandas compares the labels that it is given, so those cannot be tags."""

    def labels(x: Any) -> Any:
        if is_table(x) and name not in ("reindex", "asof") or not involved(x):
            return x
        is_new_index = name in ("reindex", "asof") and np.ndim(x)
        return call(pd.Index, x) if is_new_index else _plain_key(x)

    if name == "join":
        keys = args[1] if args[1:] else kwargs.get("on")
        this = with_plain_columns(
            this, keys if type(keys) is list else [keys], "joining on tracked values"
        )
    else:
        count = 2 if name == "truncate" else 1
        args = *map(labels, args[:count]), *args[count:]
        kwargs = {
            key: x if key in ("fill_value", "default") else labels(x) for key, x in kwargs.items()
        }
    return moved(method(name), (this, *args), kwargs, by_label=True)


def _on_plain_values(this: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Leave a method to pandas, unless that would lose a gradient."""
    if _holds_gradient(this, args, kwargs):
        raise unsupported(f".{name}")
    how = f"was given to pandas's .{name}"
    args, kwargs = map_leaves(lambda x: as_real(x, how), (args, kwargs))
    return getattr(as_real(this, how), name)(*args, **kwargs)


def _as_text(name: str) -> Callable[..., Any]:
    return lambda this, *args, **kwargs: getattr(as_real(this, TEXT), name)(*args, **kwargs)


METHODS: dict[str, Callable[..., Any]] = {
    **{name: statistics.reduction(name) for name in statistics.REDUCTIONS},
    **{name: statistics.cumulative(name) for name in ("cumsum", "cumprod", "cummax", "cummin")},
    **{
        n: statistics.ordering(n)
        for n in ("sort_values", "nlargest", "nsmallest", "drop_duplicates")
    },
    **{name: windows.windowing(name) for name in ("rolling", "expanding", "ewm")},
    **{
        "r" * is_reflected + name: arithmetic.flexible(_ALIASES.get(name, name), is_reflected)
        for name in (*OPERATORS, *_ALIASES)
        for is_reflected in (False, True)
    },
    **{
        name: getattr(statistics, name)
        for name in "quantile diff pct_change interpolate cov corr".split()
    },
    **{name: _as_text(name) for name in ("to_string", "to_csv", "to_markdown", "to_html")},
    "argmax": statistics.position_of(np.nanargmax, as_label=False),
    "argmin": statistics.position_of(np.nanargmin, as_label=False),
    "idxmax": statistics.position_of(np.nanargmax, as_label=True),
    "idxmin": statistics.position_of(np.nanargmin, as_label=True),
    "autocorr": lambda this, lag=1: statistics.corr(this, this.shift(lag)),
    "groupby": groups.groupby,
    "resample": groups.resample,
    "pivot": groups.pivot,
    "pivot_table": groups.pivot_table,
    "clip": arithmetic.clip,
    "between": arithmetic.between,
    "dot": arithmetic.matmul,
    "abs": abs,
    "round": lambda this, decimals=0, out=None: combine(lambda x: np.round(x, decimals), this),
    "all": lambda this, *args, **kwargs: (this != 0).all(*args, **kwargs),
    "any": lambda this, *args, **kwargs: (this.fillna(0) != 0).any(*args, **kwargs),
    "pipe": lambda this, func, *args, **kwargs: call(func, this, *args, **kwargs),
    "agg": _agg,
    "aggregate": _agg,
    "transform": lambda this, func, *args, **kwargs: _agg(this, func, *args, **kwargs),
    "merge": merge,
    "equals": _equals,
    "replace": _replace,
    "isin": lambda this, values: combine(lambda x: np.isin(x, numbers_in(values)), this),
    "searchsorted": lambda this, *args, **kwargs: call(
        np.searchsorted, this.values, *args, **kwargs
    ),
    "astype": _astype,
    "copy": lambda this, deep=True: this._with_copied_values(),
    "keys": lambda this: this.columns if this.ndim == 2 else this.index,
    "to_numpy": lambda this, dtype=None, copy=False: call(
        np.array, this.values, dtype, copy=copy or None
    ),
    "tolist": lambda this: this.values.tolist(),
    "to_list": lambda this: this.values.tolist(),
}


def _looks_up_labels(key: Any) -> bool:
    """Return whether a key picks rows by their labels, and not by a mask or as a whole."""
    rows = key[0] if type(key) is tuple and key else key
    is_mask = getattr(getattr(rows, "dtype", None), "kind", "") == "b"
    return not (is_mask or callable(rows) or (type(rows) is slice and rows == slice(None)))


def _plain_key(key: Any) -> Any:
    if type(key) is slice:
        return slice(*map(_plain_key, (key.start, key.stop, key.step)))
    if type(key) in (tuple, list):
        return type(key)(map(_plain_key, key))
    if isinstance(key, Contents) and key._values is not None:
        return as_real(key, AS_LABEL)
    return observe(key, AS_LABEL) if isinstance(key := resolve(key, depth=0), Value) else key


class Indexer:
    """``loc``, ``iloc``, ``at``, ``iat``, or without a name the table's own subscript."""

    def __init__(self, table: Any, name: str = "") -> None:
        self._table, self._name = table, name

    def _of(self, real: Any) -> Any:
        return getattr(real, self._name) if self._name else real

    def _is_by_label(self, key: Any) -> bool:
        picks_columns = not self._name and self._table.ndim == 2 and type(key) is not slice
        is_positional = self._name.startswith("i") or isinstance(self._table._labels, pd.Index)
        return not (picks_columns or is_positional) and _looks_up_labels(key)

    def __getitem__(self, key: Any) -> Any:
        arguments = self._table, _plain_key(key)
        return moved(lambda real, key: self._of(real)[key], arguments, {}, self._is_by_label(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        def assign(real: Any, key: Any, value: Any) -> Any:
            self._of(real)[key] = value
            return real

        arguments = self._table, _plain_key(key), value
        self._table._become(moved(assign, arguments, {}, self._is_by_label(key)))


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
    """Behaves as the pandas object would. What it lacks raises, unless no gradient is at stake."""

    __pandas_priority__ = 6000
    __array_priority__ = 1000
    __hash__ = None  # type: ignore[assignment]
    _former: Any = None  # What a real table held before it became this one.
    _shares_memory = False  # With the array that it was made of.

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
        if name in _OF_LABELS:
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
            return _on_plain_values(self, "__getattribute__", name)
        return functools.partial(self._call, name)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        tracked = functools.partial(self._call_tracked, name, *args, **kwargs)
        if name in CHANGES or kwargs.get("inplace") or _holds_gradient(self, args, kwargs):
            return tracked()
        return or_by_pandas(tracked, lambda: _on_plain_values(self, name, *args, **kwargs))

    def _call_tracked(self, name: str, /, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
        if name in ("apply", "map") and "func" in kwargs:
            args = kwargs.pop("func"), *args
        if name in CHANGES:
            table, result = moved(
                lambda real, *a, **k: (real, method(name)(real, *a, **k)), (self, *args), kwargs
            )
            self._become(table)
            return result
        if name == "apply" and args and isinstance(args[0], str | list | dict):
            name = "agg"
        if name in METHODS:
            result = METHODS[name](self, *args, **kwargs)
        elif name in _OF_RANKS:
            result = getattr(statistics.ranks(self), name)(*args, **kwargs)
            result = (
                labelled_as(self, result.to_numpy())
                if is_table(result) and self._index is not None
                else result
            )
        elif name in _MOVES_BY_LABEL:
            result = _moved_by_label(self, name, args, kwargs)
        elif name in _MOVES and _only_moves(self, name, args):
            result = moved(method(name), (self, *args), kwargs)
        else:
            result = _on_plain_values(self, name, *args, **kwargs)
        if inplace:
            self._become(result)
        return None if inplace else result

    def __setattr__(self, name: str, value: Any) -> None:
        def assign(real: Any, value: Any) -> Any:
            setattr(real, name, value)
            return real

        if name not in ("index", "columns", "name", "attrs") and name not in self.keys():
            raise unsupported(f"setting the attribute {name}")
        self._become(moved(assign, (self, value), {}))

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
        return _plain_key(label) in labels

    def __getitem__(self, key: Any) -> Any:
        labels = self._labels
        if (
            labels.ndim == 2
            and type(key) is str
            and labels.columns.is_unique
            and labels.columns.nlevels == 1
        ):
            places = np.flatnonzero(self._columns == labels.columns.get_loc(key))  # The quick way.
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
        return _on_plain_values(self, "__reduce_ex__", protocol)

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


def _only_moves(table: Any, name: str, args: tuple[Any, ...]) -> bool:
    """``map`` with a dict or a Series looks the table's values up."""
    return name != "map" or not args or callable(args[0]) or table._values is None


Contents.with_behaviour = TrackedTable
