"""``groupby`` and ``resample`` for stand-ins. pandas itself forms the groups, using tags."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.typing import SeriesGroupBy

from npgrad.adapters.tables.contents import (
    as_real,
    has_gradient,
    is_table,
    key_list,
    labelled_as,
    labels_of,
    numbers_in,
    unsupported,
    with_plain_columns,
)
from npgrad.adapters.tables.statistics import REDUCTIONS
from npgrad.adapters.tables.tags import AS_LABEL, Tags, method, run_on_tags
from npgrad.capture.call_hooks import call
from npgrad.core.escape_guards import observe

_MOVES = {
    "first", "last", "nth", "head", "tail", "shift", "ffill", "bfill", "asfreq", "nearest",
    "get_group", "size", "count", "ngroup", "cumcount", "filter",
}  # fmt: skip
_LABELS = {"groups", "indices", "ngroups", "ndim"}
_AGGREGATIONS = {*REDUCTIONS, "idxmax", "idxmin", "nunique"}
_TRANSFORMS = {"cumsum", "cumprod", "cummax", "cummin", "diff", "pct_change", "rank"}
_BY_SUMS = {"sum", "mean", "var", "std"}
_GROUPING = "grouping by a key that has a gradient"


def by_name(name: str, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    """Return a callback that calls a method, and that pandas labels with the method's name."""

    def callback(table: Any) -> Any:
        return call(getattr(table, name), *args, **kwargs)

    callback.__name__ = name
    return callback


def _as_callbacks(spec: Any) -> Any:
    """Return an argument of ``agg`` with callbacks for the names that would compute with tags."""
    if isinstance(spec, str):
        if spec not in _MOVES | _AGGREGATIONS | _TRANSFORMS:
            raise unsupported(f"the aggregation {spec!r}")
        return spec if spec in _MOVES else by_name(spec)
    if isinstance(spec, dict):
        return {key: _as_callbacks(item) for key, item in spec.items()}
    if isinstance(spec, pd.NamedAgg):
        spec = spec.column, spec.aggfunc
    if isinstance(spec, tuple):  # A label and a function.
        return spec[0], _as_callbacks(spec[1])
    return list(map(_as_callbacks, spec)) if isinstance(spec, list) else spec


class Groups:
    """Stands in for a ``GroupBy`` or a ``Resampler`` of tracked values."""

    def __init__(
        self, real: Any, tags: Tags, current: Callable[[], Groups | None] = lambda: None
    ) -> None:
        """Wrap pandas's groups. ``current`` returns new groups if the table has changed since."""
        self._made, self._current = (real, tags), current

    @property
    def _real(self) -> Any:
        if (groups := self._current()) is not None:
            self._made, self._current = groups._made, groups._current
        return self._made[0]

    @property
    def _tags(self) -> Tags:
        return self._made[1]

    def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        real = self._real
        return self._tags.run(method(name), real, *args, **kwargs)

    def __getitem__(self, key: Any) -> Groups:
        return Groups(self._real[key], self._tags)

    def __iter__(self) -> Iterator[Any]:
        real = self._real
        return map(self._tags.decode, real)

    def __len__(self) -> int:
        return len(self._real)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _LABELS:
            return found
        if not hasattr(type(self._real), name):  # A column.
            return Groups(found, self._tags)
        if name in _MOVES:
            return lambda *args, **kwargs: self._run(name, *args, **kwargs)
        if name in _AGGREGATIONS:
            return lambda *args, **kwargs: self._aggregate(name, *args, **kwargs)
        if name in _TRANSFORMS:
            return lambda *args, **kwargs: self._run("transform", by_name(name, *args, **kwargs))
        if (
            name in ("rolling", "expanding", "ewm")
            and isinstance(self._real, SeriesGroupBy)
            and self._real.group_keys
        ):
            return lambda *args, **kwargs: _WindowsOfGroups(self, by_name(name, *args, **kwargs))
        raise unsupported(f".{name} of groups")

    def _aggregate(self, name: str, *args: Any, numeric_only: bool = False, **kwargs: Any) -> Any:
        if not (args or kwargs) and (found := self._by_sums(name)) is not None:
            return found[0]
        groups = self
        if numeric_only and self._real.obj.ndim == 2:
            keys = getattr(self._real, "exclusions", ())
            groups = self[[c for c in self._real.first(numeric_only=True) if c not in keys]]
        return groups._run("agg", by_name(name, *args, **kwargs))

    def _by_sums(self, name: Any) -> tuple[Any, Any] | None:
        """Aggregate all groups of a column at once, or return ``None`` if that is not possible.

        Return both the result for each group and the result for each row.
        """
        real = self._real
        if not (isinstance(name, str) and name in _BY_SUMS and isinstance(real, SeriesGroupBy)):
            return None
        labels, codes = real.count(), real.ngroup().to_numpy()
        column = self._tags.decode(real.obj)
        has_all_groups = codes.dtype.kind == "i" and len(np.unique(codes)) == len(labels)
        if labels.ndim != 1 or not has_all_groups or labels_of(column) is column:
            return None
        x = numbers_in(column)
        if x.dtype != np.float64:
            return None

        def total(terms: Any) -> Any:
            return np.bincount(codes, np.where(np.isnan(x), 0.0, terms), len(labels))

        counts, result = labels.to_numpy(), total(x)
        if name != "sum":
            result = result / np.where(counts > 0, counts, np.nan)
        if name in ("var", "std"):
            result = total((x - result[codes]) ** 2) / np.where(counts > 1, counts - 1, np.nan)
            result = np.sqrt(result) if name == "std" else result
        return labelled_as(labels, result), labelled_as(column, result[codes])

    def aggregate(self, func: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(func, str):
            return getattr(self, func)(*args, **kwargs)
        named = _as_callbacks(kwargs) if func is None else kwargs
        return self._run("agg", _as_callbacks(func), *args, **named)

    agg = aggregate

    def transform(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and (found := self._by_sums(func)) is not None:
            return found[1]
        if isinstance(func, str) and func not in _MOVES:
            func, args, kwargs = by_name(func, *args, **kwargs), (), {}
        return self._run("transform", func, *args, **kwargs)

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(func, str):
            return getattr(self, func)(*args, **kwargs)
        return self._run("apply", func, *args, **kwargs)

    def pipe(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        return call(func, self, *args, **kwargs)


def _if_changed(table: Any, make: Callable[[], Groups]) -> Callable[[], Groups | None]:
    labels = table._labels
    return lambda: None if table._labels is labels else make()


class _WindowsOfGroups:
    """``rolling``, ``expanding`` or ``ewm`` within each group of a column."""

    def __init__(self, groups: Groups, make: Callable[[Any], Any]) -> None:
        self._groups, self._make = groups, make

    def __getattr__(self, name: str) -> Any:
        def compute(*args: Any, **kwargs: Any) -> Any:
            method = by_name(name, *args, **kwargs)
            return self._groups.apply(lambda column: method(self._make(column)))

        return compute


def groupby(this: Any, by: Any = None, **options: Any) -> Groups:
    keys, what = key_list(by), _GROUPING
    names = [key.key if isinstance(key, pd.Grouper) else key for key in keys]
    columns = getattr(this._labels, "columns", ())
    is_by_index = any(
        callable(x) or (pd.api.types.is_hashable(x) and x not in columns)
        for x in names
        if not is_table(x)
    )
    if any(map(has_gradient, keys)) or (this._index is not None and is_by_index):
        raise unsupported(what)
    tags = Tags()
    table = tags.encode(with_plain_columns(this, names, what))
    keys = [as_real(key, AS_LABEL) if is_table(key) else observe(key, AS_LABEL) for key in keys]
    real = table.groupby(keys if type(by) is list else keys[0], **options)
    return Groups(real, tags, _if_changed(this, lambda: groupby(this, by, **options)))


def _with_plain_keys(table: Any, *keys: Any) -> Any:
    return with_plain_columns(table, key_list(*keys), _GROUPING)


def pivot(data: Any, **options: Any) -> Any:
    table = _with_plain_keys(data, options.get("index"), options.get("columns"))
    return run_on_tags(pd.pivot, (table,), options)


def pivot_table(
    data: Any,
    values: Any = None,
    index: Any = None,
    columns: Any = None,
    aggfunc: Any = "mean",
    **options: Any,
) -> Any:
    table = _with_plain_keys(data, index, columns)
    return run_on_tags(
        pd.pivot_table, (table, values, index, columns, _as_callbacks(aggfunc)), options
    )


def resample(this: Any, *args: Any, **options: Any) -> Groups:
    tags = Tags()
    real = tags.encode(this).resample(*args, **options)
    return Groups(real, tags, _if_changed(this, lambda: resample(this, *args, **options)))
