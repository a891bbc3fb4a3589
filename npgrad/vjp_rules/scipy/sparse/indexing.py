"""Rules for reading and writing parts of a sparse matrix."""

from __future__ import annotations

from bisect import bisect_left
from typing import Any

import numpy as np
from scipy import sparse

from npgrad.core.escape_guards import remember
from npgrad.core.operands import as_array
from npgrad.core.values import Value
from npgrad.errors import NonDifferentiableError
from npgrad.vjp_rules.scipy.sparse.assembly import to_dense
from npgrad.vjp_rules.scipy.sparse.dense import dense_result
from npgrad.vjp_rules.scipy.sparse.entries import (
    Labels,
    classes,
    method,
    moved,
    note_row,
    plain_indices,
    replace,
    summed,
    values_of,
    with_values,
)

_INTEGERS = (int, np.integer)


def _is_element(key: Any) -> bool:
    return type(key) is tuple and len(key) == 2 and all(isinstance(i, _INTEGERS) for i in key)


def _find(a: Any, i: Any, j: Any) -> tuple[int, bool]:
    """Return where column ``j`` belongs in row ``i`` of a LIL matrix, and whether it is stored."""
    place = bisect_left(a.rows[i], j)
    return place, place < len(a.rows[i]) and a.rows[i][place] == j


def _column(a: Any, j: Any) -> int:
    if not -a.shape[1] <= j < a.shape[1]:
        raise IndexError(f"index ({j}) out of range")
    return int(j % a.shape[1])


def _only_rows(a: Any, key: Any) -> tuple[Any, Any]:
    """Restrict a LIL matrix and a key to the selected rows, so that the others cost nothing."""
    rows = np.asarray(key[0]) if type(key) is tuple and len(key) == 2 else None
    if rows is None or rows.dtype.kind not in "iu" or not rows.size:
        return a, key
    part = type(a)((rows.size, a.shape[1]), dtype=a.dtype)
    part.rows, part.data = a.rows[rows.ravel()], a.data[rows.ravel()]
    return part, (np.arange(rows.size).reshape(rows.shape)[()], key[1])


@method("__getitem__", classes(["csr", "lil"]))
def getitem(func: Any, a: Any, key: Any) -> Any:
    key = plain_indices(key)
    if a.format == "lil":
        if _is_element(key):
            place, found = _find(a, key[0], _column(a, key[1]))
            return a.data[key[0]][place] if found else a.dtype.type(0)
        a, key = _only_rows(a, key)
    labels = Labels()
    picked = func(labels.of(summed(a)), key)
    result = labels.fill(picked)
    return dense_result(a, result) if isinstance(picked, np.matrix) else result


def _store(a: Any, i: Any, j: int, value: Any) -> None:
    place, found = _find(a, i, j)
    if found:
        del a.rows[i][place], a.data[i][place]
    if isinstance(value, Value) or value != 0:
        a.rows[i].insert(place, j)
        a.data[i].insert(place, value)
    if isinstance(value, Value):
        note_row(a, a.data[i], value)


def _assign_to_lists(a: Any, key: Any, value: Any) -> None:
    value = (to_dense(value) if sparse.issparse(value) else as_array(value)).astype(a.dtype)
    if _is_element(key) and not value.ndim:
        _store(a, key[0], _column(a, key[1]), value[()])
        return
    rows, columns = (np.broadcast_to(i, a.shape)[key] for i in np.indices(a.shape, sparse=True))
    if value.size == rows.size:
        value = value.reshape(rows.shape)
    values = np.broadcast_to(value, rows.shape).ravel()
    for i, j, entry in zip(rows.ravel().tolist(), columns.ravel().tolist(), values, strict=True):
        _store(a, i, j, entry)


def _change(a: Any, value: Any, change: Any) -> None:
    """Let ``change`` write into a labelled copy of ``a``, and give ``a`` the resulting entries."""
    if a.format == "dok":
        message = (
            "a sparse matrix in dok format cannot hold values that are being differentiated. Build "
            "it as a lil_array or a coo_array instead."
        )
        raise remember(NonDifferentiableError(message))
    labels = Labels()
    labelled = labels.of(summed(a))
    if sparse.issparse(value):
        given = labels.of(summed(value))
    else:
        value = as_array(value)
        given = labels.of(value)
        if not isinstance(value, Value):
            # Keep constant zeros as zeros, so that SciPy does not store them.
            given = given * (value != 0)
    change(labelled, given)
    result = labels.fill(labelled)
    if result.dtype != a.dtype:
        result = with_values(result, values_of(result).astype(a.dtype))
    replace(a, result)


@method("__setitem__", [*classes(["csr", "lil"]), sparse.coo_array])
def setitem(func: Any, a: Any, key: Any, value: Any) -> None:
    key = plain_indices(key)
    by_slices = all(type(i) is slice for i in (key if type(key) is tuple else (key,)))
    if a.format == "lil" and not (by_slices and sparse.issparse(value)):
        _assign_to_lists(a, key, value)
    else:
        _change(a, value, lambda labelled, given: func(labelled, key, given))


@method("setdiag")
def setdiag(func: Any, a: Any, values: Any, k: int = 0) -> None:
    _change(a, values, lambda labelled, given: func(labelled, given, plain_indices(k)))


for _name in ("getrow", "getcol"):
    method(_name, classes(kinds=["matrix"]))(lambda func, a, i: moved(func, summed(a), i))


@method("diagonal")
def diagonal(func: Any, a: Any, k: int = 0) -> Any:
    return moved(func, summed(a), k)
