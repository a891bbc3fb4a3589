"""Subscripts of a stand-in, which pandas carries out on tags."""

from __future__ import annotations

from typing import Any

import pandas as pd

from npgrad.adapters.tables.contents import (
    Contents,
    as_real,
)
from npgrad.adapters.tables.tags import AS_LABEL, run_on_tags
from npgrad.capture.shadow_buffers import resolve
from npgrad.core.escape_guards import observe
from npgrad.core.values import Value


def _looks_up_labels(key: Any) -> bool:
    """Return whether a key picks rows by their labels, and not by a mask or as a whole."""
    rows = key[0] if type(key) is tuple and key else key
    is_mask = getattr(getattr(rows, "dtype", None), "kind", "") == "b"
    return not (is_mask or callable(rows) or (type(rows) is slice and rows == slice(None)))


def plain_key(key: Any) -> Any:
    if type(key) is slice:
        return slice(*map(plain_key, (key.start, key.stop, key.step)))
    if type(key) in (tuple, list):
        return type(key)(map(plain_key, key))
    if isinstance(key, Contents) and key._values is not None:
        return as_real(key, AS_LABEL)
    return observe(key, AS_LABEL) if isinstance(key := resolve(key, depth=0), Value) else key


class Indexer:
    """Stands in for ``loc``, ``iloc``, ``at`` or ``iat``. Without a name, it is ``table[...]``."""

    def __init__(self, table: Any, name: str = "") -> None:
        self._table, self._name = table, name

    def _of(self, real: Any) -> Any:
        return getattr(real, self._name) if self._name else real

    def _is_by_label(self, key: Any) -> bool:
        picks_columns = not self._name and self._table.ndim == 2 and type(key) is not slice
        is_positional = self._name.startswith("i") or isinstance(self._table._labels, pd.Index)
        return not (picks_columns or is_positional) and _looks_up_labels(key)

    def __getitem__(self, key: Any) -> Any:
        arguments = self._table, plain_key(key)
        return run_on_tags(
            lambda real, key: self._of(real)[key], arguments, {}, self._is_by_label(key)
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        def assign(real: Any, key: Any, value: Any) -> Any:
            self._of(real)[key] = value
            return real

        arguments = self._table, plain_key(key), value
        self._table._become(run_on_tags(assign, arguments, {}, self._is_by_label(key)))
