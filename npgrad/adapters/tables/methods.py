"""The methods of a stand-in: which are computed, which pandas runs on tags, and which raise."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from npgrad.adapters.tables import arithmetic, groups, statistics, windows
from npgrad.adapters.tables.arithmetic import OPERATORS, combine
from npgrad.adapters.tables.contents import (
    as_real,
    as_stand_in,
    has_gradient,
    is_numeric,
    is_table,
    key_list,
    labelled_as,
    labels_of,
    numbers_in,
    unsupported,
    with_plain_columns,
)
from npgrad.adapters.tables.fallback import with_pandas_fallback
from npgrad.adapters.tables.indexing import plain_key
from npgrad.adapters.tables.tags import method, run_on_tags, tables_in
from npgrad.capture.array_likes import as_numbers
from npgrad.capture.call_hooks import call
from npgrad.capture.shadow_buffers import may_be_tracked
from npgrad.core.escape_guards import TEXT, observe
from npgrad.core.pytree import map_leaves
from npgrad.core.values import raw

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
_USE_ONLY_RANKS = {"rank", "argsort", "nunique", "duplicated"}
_MERGE_KEYS = ("on", "left_on", "right_on", "by", "left_by", "right_by")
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


def _merged(f: Any, left: Any, right: Any, *args: Any, **options: Any) -> Any:
    given = inspect.signature(f).bind(left, right, *args, **options).arguments
    named = [given[name] for name in _MERGE_KEYS if given.get(name) is not None]
    keys = key_list(*named)
    if not keys and not given.get("left_index") and labels_of(right).ndim == 2:
        keys = list(labels_of(left).columns.intersection(labels_of(right).columns))
    what = "merging on a key that has a gradient"
    tables = [with_plain_columns(x, keys, what) for x in (left, right)]
    return run_on_tags(f, (*tables, *args), options, by_label=True)


merge = functools.partial(_merged, pd.merge)
merge_asof = functools.partial(_merged, pd.merge_asof)


def cut(x: Any, bins: Any, *args: Any, **options: Any) -> Any:
    """Run ``pd.cut``. A value's bin has derivative 0, provided that the bins are constant."""
    if not np.ndim(bins) or may_be_tracked(bins):
        raise unsupported("pd.cut without a list of constant bins")
    how = "was put into a bin"
    return pd.cut(
        as_real(x, how) if is_table(x) else observe(as_numbers(x), how), bins, *args, **options
    )


def _replace(this: Any, to_replace: Any, *value: Any, **options: Any) -> Any:
    """Run ``replace``, comparing the values here, since pandas would compare their tags."""
    value = value or tuple(options.pop(key) for key in ["value"] if key in options)
    if this._values is None and not may_be_tracked(
        list(to_replace) if type(to_replace) is dict else to_replace
    ):
        return run_on_tags(method("replace"), (this, to_replace, *value), options)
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
        return bool(on_plain_values(this, "equals", other))
    return bool(np.all((a == b) | ((a != a) & (b != b))))


def _astype(this: Any, dtype: Any, copy: Any = None) -> Any:
    if isinstance(dtype, dict):
        return this.assign(**{name: this[name].astype(kind) for name, kind in dtype.items()})
    if (
        not isinstance(pd.api.types.pandas_dtype(dtype), np.dtype)
        or np.dtype(dtype).kind not in "fibcu"
    ):
        return on_plain_values(this, "astype", dtype)
    return labelled_as(this, numbers_in(this).astype(dtype))


def _holds_gradient(this: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return any(map(has_gradient, (this, *tables_in((args, kwargs)), *args, *kwargs.values())))


def _run_by_label(this: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a method that looks up labels. pandas compares those, so they cannot be tags."""

    def labels(x: Any) -> Any:
        if is_table(x) and name not in ("reindex", "asof") or not may_be_tracked(x):
            return x
        is_new_index = name in ("reindex", "asof") and np.ndim(x)
        return call(pd.Index, x) if is_new_index else plain_key(x)

    if name == "join":
        keys = args[1] if args[1:] else kwargs.get("on")
        this = with_plain_columns(this, key_list(keys), "joining on a key that has a gradient")
    else:
        count = 2 if name == "truncate" else 1
        args = *map(labels, args[:count]), *args[count:]
        kwargs = {
            key: x if key in ("fill_value", "default") else labels(x) for key, x in kwargs.items()
        }
    return run_on_tags(method(name), (this, *args), kwargs, by_label=True)


def on_plain_values(this: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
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


def _only_moves(table: Any, name: str, args: tuple[Any, ...]) -> bool:
    """Return whether a method only moves values. ``map`` with a dict or a Series compares them."""
    return name != "map" or not args or callable(args[0]) or table._values is None


def call_method(this: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of pandas's methods on a stand-in."""
    tracked = functools.partial(_call_tracked, this, name, *args, **kwargs)
    if name in CHANGES or kwargs.get("inplace") or _holds_gradient(this, args, kwargs):
        return tracked()
    return with_pandas_fallback(tracked, lambda: on_plain_values(this, name, *args, **kwargs))


def _call_tracked(this: Any, name: str, /, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
    if name in ("apply", "map") and "func" in kwargs:
        args = kwargs.pop("func"), *args
    if name in CHANGES:
        table, result = run_on_tags(
            lambda real, *a, **k: (real, method(name)(real, *a, **k)), (this, *args), kwargs
        )
        this._become(table)
        return result
    if name == "apply" and args and isinstance(args[0], str | list | dict):
        name = "agg"
    if name in METHODS:
        result = METHODS[name](this, *args, **kwargs)
    elif name in _USE_ONLY_RANKS:
        result = getattr(statistics.ranks(this), name)(*args, **kwargs)
        result = (
            labelled_as(this, result.to_numpy())
            if is_table(result) and this._index is not None
            else result
        )
    elif name in _MOVES_BY_LABEL:
        result = _run_by_label(this, name, args, kwargs)
    elif name in _MOVES and _only_moves(this, name, args):
        result = run_on_tags(method(name), (this, *args), kwargs)
    else:
        result = on_plain_values(this, name, *args, **kwargs)
    if inplace:
        this._become(result)
    return None if inplace else result
