"""The data of a stand-in for a Series, a DataFrame or an Index, and helpers to convert it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from npgrad.core.adapters import StandIn
from npgrad.core.escape_guards import observe, remember
from npgrad.core.operands import as_objects
from npgrad.core.values import Value, is_differentiated, kind_of, on_host
from npgrad.errors import NonDifferentiableError, describe_site, user_site

REAL = (pd.Series, pd.DataFrame, pd.Index)


class Contents(StandIn):
    """The state of a stand-in. ``TrackedTable`` adds pandas's behaviour.

    Attributes
    ----------
    _labels : Series, DataFrame or Index
        The real table, with NaN in the columns whose numbers are in ``_values``.
    _columns : ndarray
        The positions of those columns. A Series has one column.
    _values : Array or None
        The numbers in those columns, with as many axes as the table has.
    _index : Array or None
        The numbers of the index if they are tracked. ``_labels`` has their plain values.
    """

    stand_in_class: ClassVar[type[Contents]]
    _labels: Any
    _columns: Any
    _values: Any
    _index: Any

    @staticmethod
    def _made(labels: Any, columns: Any, values: Any, index: Any = None) -> Any:
        table = object.__new__(Contents.stand_in_class)
        vars(table).update(_labels=labels, _columns=columns, _values=values, _index=index)
        return table

    def _as_operand(self) -> Any:
        labels = self._labels
        if len(self._columns) == width(labels):
            return self._values
        if not len(self._columns):
            return labels.to_numpy()
        if not all(map(is_numeric, labels.dtypes)):
            cells = labels.to_numpy(object, copy=True)
            cells[:, self._columns] = as_objects(self._values)
            return cells
        others = np.setdiff1d(np.arange(width(labels)), self._columns)
        blocks = np.concatenate([self._values, labels.iloc[:, others].to_numpy()], axis=1)
        return blocks[:, np.argsort([*self._columns, *others])]

    def _arrays(self) -> list[Any]:
        return [x for x in (self._values, self._index) if x is not None]

    def _example(self) -> Any:
        return self._labels

    def _with_arrays(self, convert: Callable[[Any], Any]) -> Any:
        values, index = (x if x is None else convert(x) for x in (self._values, self._index))
        return assembled(self._labels, self._columns, values, index)


def width(table: Any) -> int:
    return table.shape[1] if table.ndim == 2 else 1


def dtypes_of(real: Any) -> list[Any]:
    return list(real.dtypes) if real.ndim == 2 else [real.dtype]


def where_missing(numbers: Any) -> Any:
    """Return a plain mask of the NaNs, which a trace guards."""
    return observe(np.isnan(numbers), "was checked for NaN by pandas")


def key_list(*keys: Any) -> list[Any]:
    """Return the keys in some arguments, each of which is one key or a list of them."""
    return [key for each in keys for key in (each if type(each) is list else [each])]


def is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiuc"


def has_same_labels(a: Any, b: Any) -> bool:
    """Return whether two indexes differ at most in their order, and repeat no label."""
    return bool(len(a) == len(b) and a.is_unique and b.is_unique and a.isin(b).all())


def is_table(x: Any) -> bool:
    return isinstance(x, (Contents, *REAL))


def labels_of(table: Any) -> Any:
    return table._labels if isinstance(table, Contents) else table


def index_of(table: Any) -> Any:
    """Return the tracked numbers of a table's index, or ``None``."""
    return table._index if isinstance(table, Contents) else None


def numbers_in(table: Any) -> Any:
    """Return the contents of a table as one array. Any other operand is returned unchanged."""
    if isinstance(table, Contents):
        return table._as_operand()
    if not isinstance(table, REAL):
        return table
    is_nullable = any(not isinstance(d, np.dtype) and d.kind in "fiu" for d in dtypes_of(table))
    return table.to_numpy(np.float64, na_value=np.nan) if is_nullable else table.to_numpy()


def filled(labels: Any, columns: Any, data: Any) -> Any:
    """Return a real object with these labels, and plain data in these columns."""
    if not len(columns):
        return labels.copy()
    if isinstance(labels, pd.Index):
        return pd.Index(data, name=labels.name)
    if labels.ndim == 1:
        return labels._constructor(data, labels.index, name=labels.name).__finalize__(labels)
    if len(columns) == width(labels):
        return labels._constructor(data, labels.index, labels.columns).__finalize__(labels)
    table = labels.copy()
    for position, column in zip(columns, data.T, strict=True):
        table.isetitem(position, column.copy())
    return table


def assembled(labels: Any, columns: Any, values: Any, index: Any = None) -> Any:
    """Return a table with values in these columns: a real table if nothing is tracked."""
    index = index if isinstance(index, Value) else None
    if isinstance(values, Value) and kind_of(values._raw) in "fc" and len(columns):
        blank = np.full(np.shape(values._raw), np.nan, values._raw.dtype)
        return Contents._made(filled(labels, columns, blank), np.asarray(columns), values, index)
    real = filled(labels, columns, np.array(observe(values, "was put in a pandas table")))
    return real if index is None else Contents._made(real, np.arange(0), None, index)


def labelled_as(table: Any, values: Any) -> Any:
    """Return values with the labels of a table."""
    labels = labels_of(table)
    if np.shape(values) != labels.shape:
        raise ValueError(f"a result of shape {np.shape(values)} does not fit {labels.shape} labels")
    return assembled(labels, np.arange(width(labels)), values, index_of(table))


def as_stand_in(table: Any) -> Any:
    """Return a stand-in for a table, whether or not it holds tracked values."""
    return table if isinstance(table, Contents) else Contents._made(table, np.arange(0), None)


def as_real(table: Any, how: str | None = None) -> Any:
    """Return the table with plain values. ``how`` describes their use to a trace."""
    if not isinstance(table, Contents):
        return table
    return table._with_arrays(on_host if how is None else lambda x: observe(x, how))


def has_gradient(x: Any) -> bool:
    return any(map(is_differentiated, x._arrays() if isinstance(x, Contents) else [x]))


def with_plain_columns(table: Any, names: list[Any], what: str) -> Any:
    """Return a table whose columns of these names are plain, since pandas will compare them."""
    if not isinstance(table, Contents) or table._labels.ndim == 1:
        return table
    names = [name for name in names if not is_table(name) and pd.api.types.is_hashable(name)]
    is_key = table._labels.columns[table._columns].isin(names)
    if not is_key.any():
        return table
    keys = table._values[:, is_key]
    if is_differentiated(keys):
        raise unsupported(what)
    labels = filled(table._labels, table._columns[is_key], observe(keys, "was used as a key"))
    return assembled(labels, table._columns[~is_key], table._values[:, ~is_key], table._index)


def unsupported(what: str) -> Exception:
    return remember(
        NonDifferentiableError(
            f"at {describe_site(user_site())}, npgrad does not support {what} on a pandas table of "
            "values that are being differentiated. Take its values with .to_numpy() and continue "
            "in NumPy."
        )
    )
