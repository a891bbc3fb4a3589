"""Methods that compute along an axis of a table. As in pandas, they leave missing values out."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from npgrad.adapters.tables.arithmetic import axis_number, combine
from npgrad.adapters.tables.contents import (
    assembled,
    dtypes_of,
    filled,
    is_numeric,
    labelled_as,
    labels_of,
    numbers_in,
    unsupported,
    where_missing,
    width,
)
from npgrad.adapters.tables.tags import method, run_on_tags
from npgrad.capture.call_hooks import call
from npgrad.capture.shadow_buffers import resolve
from npgrad.core.escape_guards import observe


def _count(x: Any, axis: Any) -> Any:
    return np.sum(~np.isnan(x), axis=axis)


def _moment(x: Any, axis: Any, order: int) -> Any:
    return np.nanmean((x - np.nanmean(x, axis, keepdims=True)) ** order, axis)


def _skew(x: Any, axis: Any) -> Any:
    n = _count(x, axis)
    return np.sqrt(n * (n - 1)) / (n - 2) * _moment(x, axis, 3) / _moment(x, axis, 2) ** 1.5


def _kurtosis(x: Any, axis: Any) -> Any:
    n, ratio = _count(x, axis), _moment(x, axis, 4) / _moment(x, axis, 2) ** 2
    return (n - 1) / ((n - 2) * (n - 3)) * ((n + 1) * ratio - 3 * (n - 1))


def _with_min_count(fn: Any) -> Any:
    def reduce(x: Any, axis: Any, min_count: int = 0) -> Any:
        result = fn(x, axis)
        return np.where(_count(x, axis) < min_count, np.nan, result)[()] if min_count else result

    return reduce


# Each takes an array with NaN for its missing values, an axis, and pandas's own options.
REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _with_min_count(np.nansum),
    "prod": _with_min_count(np.nanprod),
    "product": _with_min_count(np.nanprod),
    "mean": lambda x, axis: np.nanmean(x, axis),
    "median": lambda x, axis: np.nanmedian(x, axis),
    "min": lambda x, axis: np.nanmin(x, axis),
    "max": lambda x, axis: np.nanmax(x, axis),
    "var": lambda x, axis, ddof=1: np.nanvar(x, axis, ddof=ddof),
    "std": lambda x, axis, ddof=1: np.nanstd(x, axis, ddof=ddof),
    "sem": lambda x, axis, ddof=1: np.nanstd(x, axis, ddof=ddof) / np.sqrt(_count(x, axis)),
    "skew": _skew,
    "kurt": _kurtosis,
    "kurtosis": _kurtosis,
    "quantile": lambda x, axis, q=0.5, interpolation="linear": np.nanquantile(
        x, q, axis, method=interpolation
    ),
}


def reduced(name: str, x: Any, axis: Any, /, *args: Any, **options: Any) -> Any:
    """Reduce an array. Like pandas, give NaN without a warning where all values are missing."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Mean of empty|All-NaN|Degrees of freedom")
        return REDUCTIONS[name](x, axis, *args, **options)


def _numeric(table: Any, numeric_only: bool) -> Any:
    if numeric_only and labels_of(table).ndim == 2:
        return run_on_tags(method("select_dtypes"), (table, ["number", "bool"]), {})
    return table


def _floats(table: Any) -> Any:
    numbers = numbers_in(table)
    if numbers.dtype == object:
        raise unsupported("computing with columns that hold no numbers")
    return numbers


def _along(table: Any, axis: int, values: Any, name: Any = None) -> Any:
    """Return a Series of one value for each column, or with ``axis=1`` for each row."""
    labels = pd.Series(np.nan, labels_of(table).axes[1 - axis], name=name)
    return assembled(labels, [0], values, getattr(table, "_index", None) if axis else None)


def reduction(name: str) -> Callable[..., Any]:
    def reduce(
        this: Any, axis: Any = 0, skipna: bool = True, numeric_only: bool = False, **options: Any
    ) -> Any:
        table, axis = _numeric(this, numeric_only), axis_number(axis)
        # NumPy's functions pass their own defaults on.
        options = {
            key: x for key, x in options.items() if x is not None or key not in _NUMPY_KEYWORDS
        }
        numbers = _floats(table)
        result = reduced(name, numbers, axis, **options)
        if not skipna:
            result = np.where(np.isnan(numbers).any(axis), np.nan, result)[()]
        return _along(table, axis, result) if result.ndim else result

    return reduce


_NUMPY_KEYWORDS = ("dtype", "out")


def quantile(
    this: Any, q: Any = 0.5, *, axis: Any = 0, numeric_only: bool = False, **options: Any
) -> Any:
    table, axis = _numeric(this, numeric_only), axis_number(axis)
    result = reduced("quantile", _floats(table), axis, q, **options)
    if not np.ndim(q):
        return _along(table, axis, result, q) if result.ndim else result
    labels = labels_of(table)
    return labelled_as(
        labelled_as(labels, np.zeros(labels.shape)).quantile(q, **{"axis": axis} if axis else {}),
        result,
    )


_CUMULATIVE: dict[str, tuple[Any, float]] = {
    "cumsum": (np.cumsum, 0.0),
    "cumprod": (np.cumprod, 1.0),
    "cummax": (np.maximum.accumulate, -np.inf),
    "cummin": (np.minimum.accumulate, np.inf),
}


def cumulative(name: str) -> Callable[..., Any]:
    accumulate, neutral = _CUMULATIVE[name]

    def run(
        this: Any, axis: Any = 0, skipna: bool = True, dtype: None = None, out: None = None
    ) -> Any:
        x, axis = _floats(this), axis_number(axis) or 0
        if not skipna:
            return labelled_as(this, accumulate(x, axis))
        is_missing = np.isnan(x)
        return labelled_as(
            this, np.where(is_missing, np.nan, accumulate(np.where(is_missing, neutral, x), axis))
        )

    return run


def diff(this: Any, periods: int = 1, axis: Any = 0) -> Any:
    return combine(np.subtract, this, this.shift(periods, axis=axis))


def pct_change(this: Any, periods: int = 1, fill_method: None = None, **options: Any) -> Any:
    return combine(
        lambda now, before: now / before - 1, this, this.shift(periods, **options), join="left"
    )


def interpolate(this: Any, method: str = "linear", **options: Any) -> Any:
    """Fill gaps along straight lines, after asking pandas which gaps it would fill."""
    if method not in ("linear", "index", "values", "time") or axis_number(options.get("axis", 0)):
        raise unsupported(f".interpolate with method={method!r} or along the columns")
    labels, x = this._labels, _floats(this)
    is_missing = where_missing(x)
    remains = (
        labelled_as(labels, np.where(is_missing, np.nan, 0.0)).interpolate(method, **options).isna()
    )
    places: Any = np.arange(len(labels), dtype=float)
    if method != "linear":
        places = (
            this._index if this._index is not None else pd.to_numeric(labels.index).to_numpy(float)
        )
    order = observe(np.argsort(places), "was sorted")

    def column(values: Any, gaps: Any) -> Any:
        known = order[~gaps[order]]
        result = call(np.array, values)
        if known.size:
            call(
                operator.setitem,
                result,
                gaps,
                np.interp(places[gaps], places[known], values[known]),
            )
        return resolve(result)

    columns = map(column, x.reshape(len(x), -1).T, is_missing.reshape(len(x), -1).T)
    result = np.stack(list(columns), axis=1).reshape(x.shape)
    return labelled_as(this, np.where(remains.to_numpy(), np.nan, result))


def _pairwise(a: Any, b: Any, ddof: int | None) -> Any:
    """Return the covariance along the first axis, or without ``ddof`` the correlation."""
    is_missing = np.isnan(a) | np.isnan(b)
    a, b = (np.where(is_missing, np.nan, x) for x in (a, b))
    a, b = (np.where(is_missing, 0.0, x - np.nanmean(x, 0)) for x in (a, b))
    if ddof is None:
        return np.sum(a * b, 0) / np.sqrt(np.sum(a * a, 0) * np.sum(b * b, 0))
    return np.sum(a * b, 0) / (np.sum(~is_missing, 0) - ddof)


def _association(this: Any, other: Any, ddof: int | None, numeric_only: bool) -> Any:
    if other is not None:
        a, b = run_on_tags(method("align"), (this, other), {"join": "inner"})
        return _pairwise(_floats(a), _floats(b), ddof)
    table = _numeric(this, numeric_only)
    x, names = _floats(table), labels_of(table).columns
    if ddof is not None and ddof != 1 and np.isnan(x).any():
        ddof = 1  # pandas ignores ddof when values are missing.
    return labelled_as(
        pd.DataFrame(np.nan, names, names), _pairwise(x[:, :, None], x[:, None], ddof)
    )


def cov(this: Any, other: Any = None, *, ddof: int = 1, numeric_only: bool = False) -> Any:
    return _association(this, other, ddof, numeric_only)


def corr(
    this: Any, other: Any = None, *, method: str = "pearson", numeric_only: bool = False
) -> Any:
    if method != "pearson":
        return ranks(this).corr(*[ranks(other)] * (other is not None), method=method)
    return _association(this, other, None, numeric_only)


def ranks(table: Any) -> Any:
    """Return a real table with ranks in place of numbers, so that a trace guards only the order."""
    labels = labels_of(table)
    if labels is table or not len(table._columns):
        return labels
    columns = np.flatnonzero(list(map(is_numeric, dtypes_of(labels))))
    x = numbers_in(table if len(columns) == width(labels) else table.iloc[:, columns])
    order = observe(np.searchsorted(np.sort(x, axis=None), x), "was ranked")
    return filled(labels, columns, np.where(where_missing(x), np.nan, order))


def ordering(name: str) -> Callable[..., Any]:
    """Return a method that picks rows by the order of the values, such as ``sort_values``."""

    def pick(this: Any, *args: Any, ignore_index: bool = False, **options: Any) -> Any:
        if axis_number(options.get("axis", 0)) or options.get("key"):
            raise unsupported(f".{name} with axis= or key=")
        rows = getattr(ranks(this).reset_index(drop=True), name)(*args, **options).index
        return this.take(rows).reset_index(drop=True) if ignore_index else this.take(rows)

    return pick


def position_of(find: Any, as_label: bool) -> Callable[..., Any]:
    """Return a method such as ``argmax`` or ``idxmax``."""

    def locate(this: Any, axis: Any = 0, skipna: bool = True, out: None = None) -> Any:
        axis = axis_number(axis) or 0
        places = observe(find(_floats(this), axis), "became a position")
        if not as_label:
            return places
        labels = (this.columns if axis else this.index)[places]
        return _along(this, axis, numbers_in(labels)) if np.ndim(places) else labels

    return locate
