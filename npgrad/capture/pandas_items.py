"""Iterators over pandas objects whose position a compiled loop can read and set."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from npgrad.capture.context import context
from npgrad.capture.loop_hooks import MIN_ITEMS

_METHODS = {"DataFrame": ("itertuples", "iterrows"), "Series": ("items",)}


class PandasItems:
    """The items that a method of a pandas object yields, as a sequence.

    Each item comes from the method's own iterator, which skips ahead after a compiled loop.
    """

    def __init__(self, table: Any, method: str, /, *args: Any, **kwargs: Any) -> None:
        self.table, self.method = table, method
        self.has_index = bool(args[0] if args else kwargs.get("index", True))
        self._start = functools.partial(getattr(table, method), *args, **kwargs)
        self._items: Iterator[Any] = self._start()
        self._position, self._before = 0, table.copy()

    def __len__(self) -> int:
        return len(self._before)

    def __getitem__(self, i: int) -> Any:
        if i >= len(self):
            raise IndexError
        if i < self._position:
            self._items, self._position = self._start(), 0
        skipped, self._position = i - self._position, i + 1
        for item in itertools.islice(self._items, skipped, None) if skipped else self._items:
            return item
        raise IndexError

    @property
    def is_unchanged(self) -> bool:
        """Whether the table is as it was at the start, since pandas's iterator may read a copy."""
        return bool(self.table.equals(self._before))

    @property
    def names(self) -> tuple[str, ...]:
        """The fields of the rows of ``itertuples``."""
        return getattr(next(self._start(), None), "_fields", ())


def class_name(kind: Any) -> str | None:
    """Return the name of one of pandas's own classes, or ``None`` for subclasses and the rest."""
    pandas = sys.modules.get("pandas")
    if pandas is None or kind not in (
        pandas.DataFrame,
        pandas.Series,
        pandas.Index,
        pandas.RangeIndex,
        pandas.DatetimeIndex,
    ):
        return None
    return "Index" if issubclass(kind, pandas.Index) else kind.__name__


def is_steppable(obj: Any) -> bool:
    is_column = class_name(type(obj)) in ("Series", "Index")
    return is_column and len(obj) >= MIN_ITEMS and context.compiles_loops


def steppable(obj: Any) -> Any:
    return iter(PandasItems(obj, "__iter__")) if is_steppable(obj) else obj


def choose(method: Any) -> Any:
    """Return what to call in place of a bound method that a ``for`` takes its items from."""
    table = method.__self__
    names = _METHODS.get(class_name(type(table)) or "", ())
    if not names or method.__name__ not in names or len(table) < MIN_ITEMS:
        return method
    if not context.compiles_loops:
        return method
    return lambda *args, **kwargs: iter(PandasItems(table, method.__name__, *args, **kwargs))
