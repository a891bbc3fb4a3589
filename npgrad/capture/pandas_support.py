"""Tracked values that plain code would hold in a pandas Series or DataFrame.

pandas cannot hold them, and a bare array would silently behave otherwise: it neither aligns on
labels nor skips NaN, and its ``std`` has another ``ddof``.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from npgrad.core.escape_guards import remember
from npgrad.core.operands import as_array, as_operand
from npgrad.core.values import Value, raw
from npgrad.errors import NonDifferentiableError

# These only select or move elements, so pandas can run them on positions.
_MOVES = {
    "head", "tail", "shift", "reindex", "sort_index", "reset_index", "take", "drop", "transpose",
    "squeeze", "rename", "to_frame", "set_axis", "stack", "unstack", "filter",
}  # fmt: skip
_LABELS = {"index", "columns", "name", "shape", "size", "ndim", "empty", "axes", "keys"}
_REDUCTIONS = {"sum", "mean", "prod", "min", "max", "median", "std", "var"}
_REDUCING = {getattr(np, name): name for name in (*_REDUCTIONS - {"median"}, "cumsum", "cumprod")}


def is_table(obj: Any) -> bool:
    """Whether this is a Series or a DataFrame."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(obj, (pandas.Series, pandas.DataFrame))


def is_table_class(cls: type) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and cls in (pandas.Series, pandas.DataFrame)


def construct(cls: Any, data: Any, args: Any, kwargs: Any, resolve: Callable[[Any], Any]) -> Any:
    """``cls(data, ...)``, laid out by pandas on positions. ``None`` unless it holds only floats."""
    parts: list[Any] = []

    def numbered(item: Any) -> Any:
        if isinstance(item, list | tuple) and any(map(_has_labels, item)):
            return [numbered(row) for row in item]
        values = as_array(resolve(bare(item)))
        start = sum(part.size for part in parts)
        parts.append(values)
        positions = np.arange(start, start + values.size, dtype=np.float64).reshape(values.shape)
        if _has_labels(item):
            return _relabelled(item._positions if type(item) is Labelled else item, positions)
        return positions[()]

    try:
        layout = {k: numbered(x) for k, x in data.items()} if type(data) is dict else numbered(data)
    except NonDifferentiableError:
        return None
    if any(part.dtype != np.float64 for part in parts):
        return None
    table = cls(layout, *args, **kwargs)
    if np.asarray(table).dtype != np.float64:
        return None
    if type(layout) is np.ndarray and np.shares_memory(layout, np.asarray(table)):
        return labelled(parts[0].reshape(table.shape), table)  # pandas would not copy it either.
    return labelled(_gather(np.concatenate([part.ravel() for part in parts]), table), table)


def _relabelled(table: Any, data: Any) -> Any:
    if table.ndim == 1:
        return type(table)(data, index=table.index, name=table.name)
    return type(table)(data, index=table.index, columns=table.columns)


def _positions(table: Any) -> Any:
    return _relabelled(table, np.arange(table.size, dtype=np.float64).reshape(table.shape))


def _gather(values: Any, positions: Any) -> Any:
    """The elements at positions that pandas has moved. A position of NaN is a missing value."""
    positions = np.asarray(positions, np.float64)
    missing = np.isnan(positions)
    picked = values.reshape(-1)[np.where(missing, 0, positions).astype(np.intp)[()]]
    return np.where(missing, np.nan, picked) if missing.any() else picked


def labelled(values: Any, table: Any) -> Any:
    """``values`` with the labels of ``table``: a real table, if no gradient is at stake."""
    if isinstance(values, Value) and values._raw.dtype.kind in "fc":
        return Labelled(values, _positions(table))
    return _relabelled(table, np.asarray(values))


def combine(fn: Callable[..., Any], *operands: Any) -> Any:
    """An elementwise function of tables and arrays, aligned as pandas aligns them."""
    tables = [x._positions if type(x) is Labelled else x for x in operands if _has_labels(x)]
    template = _positions(tables[0])
    for table in tables[1:]:
        template = template + _positions(table)

    def aligned(x: Any) -> Any:
        if not _has_labels(x):
            return as_operand(x) if type(x) in (list, tuple) else x
        values, table = (x.values, x._positions) if type(x) is Labelled else (x.to_numpy(), x)
        pairs = zip(table.axes, template.axes, strict=False)
        if table.ndim == template.ndim and all(mine.equals(other) for mine, other in pairs):
            return values
        zeros = _relabelled(template, np.zeros(template.shape))
        return _gather(values, (zeros + _positions(table)).reindex_like(template))

    result = fn(*map(aligned, operands))
    if isinstance(result, tuple):
        return tuple(labelled(part, template) for part in result)
    return labelled(result, template)


def matmul(a: Any, b: Any) -> Any:
    """``a @ b``, where one or both have labels."""
    left, right = (x._positions if type(x) is Labelled else x for x in (a, b))
    values = [bare(a), bare(b)]
    if is_table(left) and is_table(right):
        _positions(left).dot(_positions(right))  # For pandas's error, if the labels differ.
        values[1] = _gather(as_array(values[1]), _positions(right).reindex(left.axes[-1]))
    result = np.matmul(*values)
    dummies = [_positions(x) if is_table(x) else np.zeros(np.shape(raw(x))) for x in (left, right)]
    template = dummies[0] @ dummies[1]
    return labelled(result, template) if is_table(template) else result


def bare(x: Any) -> Any:
    """The values of a table; anything else as it is."""
    return x.to_numpy() if _has_labels(x) else x


def _has_labels(x: Any) -> bool:
    return type(x) is Labelled or is_table(x)


def _operators(fn: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return (lambda self, x: combine(fn, self, x)), (lambda self, x: combine(fn, x, self))


def _in_place(fn: Callable[[Any, Any], Any]) -> Any:
    def update(self: Labelled, x: Any) -> Labelled:
        result = combine(fn, self, x)
        moved = result._positions.reindex_like(self._positions)
        self.values = _gather(result.values, moved)
        return self

    return update


class _Indexer:
    def __init__(self, table: Labelled, indexer: Any) -> None:
        self._table, self._indexer = table, indexer

    def __getitem__(self, key: Any) -> Any:
        return self._table._moved(self._indexer[key])


class Labelled:
    """A Series or a DataFrame of tracked values, for arithmetic, selection and reductions."""

    __pandas_priority__ = 6000
    __array_priority__ = 6000.0
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, values: Any, positions: Any) -> None:
        self.values, self._positions = values, positions

    @classmethod
    def of(cls, table: Any) -> Labelled:
        """A plain table, about to meet a tracked value."""
        return cls(table.to_numpy(), _positions(table))

    def _moved(self, positions: Any) -> Any:
        values = _gather(self.values, positions)
        return labelled(values, positions) if is_table(positions) else values

    def _plain(self) -> Any:
        return _relabelled(self._positions, np.array(raw(self.values)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.values.__array__(dtype, copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc is np.matmul:
            return matmul(*inputs)
        if method != "__call__" or "out" in kwargs or ufunc.signature:
            return getattr(ufunc, method)(*map(bare, inputs), **kwargs)
        return combine(lambda *operands: ufunc(*operands, **kwargs), *inputs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if args and args[0] is self:
            if func in _REDUCING:  # NumPy calls the table's method, with its own defaults.
                defaults = {"ddof": 0} if func in (np.std, np.var) else {}
                axis = {"axis": None} if len(args) == 1 and "cum" not in func.__name__ else {}
                return getattr(self, _REDUCING[func])(*args[1:], **{**defaults, **axis, **kwargs})
            if func in (np.argmax, np.argmin) and self.values.ndim == 1:
                func = np.nanargmax if func is np.argmax else np.nanargmin
            if func is np.clip and not kwargs:
                return self.clip(*args[1:])
            if func in (np.clip, np.round):
                return combine(lambda *operands: func(*operands, **kwargs), *args)
        return func(*_all_bare(args), **{name: _all_bare(x) for name, x in kwargs.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("detach", "numpy", "backward", "grad", "toarray"):
            raise AttributeError(name)
        positions = self._positions
        if name in _LABELS:
            return getattr(positions, name)
        if name in _MOVES:
            return lambda *args, **kwargs: self._move(name, *args, **kwargs)
        if name in ("loc", "iloc", "at", "iat"):
            return _Indexer(self, getattr(positions, name))
        if name in _REDUCTIONS:
            return lambda *args, **kwargs: self._reduce(name, *args, **kwargs)
        if not hasattr(type(positions), name) or name == "T":
            return self._moved(getattr(positions, name))
        raise unsupported(f".{name}")

    def _move(self, name: str, *args: Any, **kwargs: Any) -> Any:
        adds_values = name == "reset_index" and not kwargs.get("drop")
        if adds_values or len(args) > 1 or kwargs.keys() & {"fill_value", "inplace"}:
            raise unsupported(f"this use of .{name}")
        return self._moved(getattr(self._positions, name)(*args, **kwargs))

    def _reduce(self, name: str, axis: Any = 0, skipna: bool = True, **kwargs: Any) -> Any:
        if kwargs.keys() - {"ddof"}:
            raise unsupported(f".{name} with {', '.join(kwargs)}")
        if name in ("std", "var"):
            kwargs.setdefault("ddof", 1)
        axis = {"index": 0, "columns": 1}.get(axis, axis)
        result = getattr(np, "nan" * skipna + name)(self.values, axis=axis, **kwargs)
        return labelled(result, self._positions.sum(axis=axis)) if result.ndim else result

    def _accumulate(self, fn: Callable[..., Any], axis: Any) -> Any:
        return combine(lambda x: np.where(np.isnan(x), np.nan, fn(x, axis=axis or 0)), self)

    def cumsum(self, axis: Any = 0) -> Any:
        return self._accumulate(np.nancumsum, axis)

    def cumprod(self, axis: Any = 0) -> Any:
        return self._accumulate(np.nancumprod, axis)

    def diff(self, periods: int = 1) -> Any:
        return self - self.shift(periods)

    def isna(self) -> Any:
        return combine(np.isnan, self)

    def notna(self) -> Any:
        return ~self.isna()

    def dropna(self) -> Any:
        return self._moved(self._positions.mask(self.isna()).dropna())

    def fillna(self, value: float) -> Any:
        if _has_labels(value) or isinstance(value, dict):
            raise unsupported(".fillna with labelled values")
        return combine(lambda x: np.where(np.isnan(x), value, x), self)

    def clip(self, lower: Any = None, upper: Any = None) -> Any:
        def bounded(x: Any, low: Any, high: Any) -> Any:  # A missing bound is no bound.
            low = low if low is None else np.where(np.isnan(low), -np.inf, low)
            high = high if high is None else np.where(np.isnan(high), np.inf, high)
            return np.clip(x, low, high)

        return combine(bounded, self, lower, upper)

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        return self.values.astype(dtype or self.dtype, copy=copy)

    def astype(self, dtype: Any) -> Any:
        return labelled(self.values.astype(dtype), self._positions)

    def copy(self) -> Any:
        return self.astype(self.dtype)

    def tolist(self) -> Any:
        return self.values.tolist()

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist() if self.values.ndim == 1 else self._positions)

    def __contains__(self, label: Any) -> bool:
        return label in self._positions

    def __getitem__(self, key: Any) -> Any:
        return self._moved(self._positions[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        raise unsupported("assignment")

    def __bool__(self) -> bool:
        return bool(self._positions)

    def __repr__(self) -> str:
        return repr(self._plain())

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)
    __ifloordiv__, __imod__ = _in_place(operator.floordiv), _in_place(operator.mod)
    __ipow__ = _in_place(operator.pow)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__, __ne__ = _operators(operator.eq)[0], _operators(operator.ne)[0]
    __matmul__ = dot = matmul
    pow = __pow__

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def __neg__(self) -> Any:
        return combine(operator.neg, self)

    def __pos__(self) -> Any:
        return self.copy()

    def __abs__(self) -> Any:
        return combine(operator.abs, self)

    abs = __abs__


def _all_bare(obj: Any) -> Any:
    return type(obj)(map(_all_bare, obj)) if type(obj) in (list, tuple) else bare(obj)


def unsupported(what: str, remedy: str = "") -> Exception:
    return remember(
        NonDifferentiableError(
            f"npgrad does not support {what} on a pandas table of values that are being "
            f"differentiated. {remedy or 'Take its values with .to_numpy() and go on in NumPy.'}"
        )
    )
