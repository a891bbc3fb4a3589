"""Read, replace and move the stored entries of a sparse matrix."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy import sparse

from npgrad.core.escape_guards import observe
from npgrad.core.operands import as_array
from npgrad.core.registry import holders, register
from npgrad.core.values import Value
from npgrad.memory.indexing import scatter_add
from npgrad.numpy_api.rule_support import stores_in_attribute, stores_in_container, tracked_contents

FORMATS = ("coo", "csr", "csc", "dia", "bsr", "lil")
# A LIL matrix that has tracked entries keeps one of them in this attribute, so that its rows need
# not be searched for them.
TRACKED_ENTRY = "_tracked_entry"


def classes(formats: Iterable[str] = FORMATS, kinds: Iterable[str] = ("array", "matrix")) -> Any:
    """Return SciPy's classes for these formats."""
    return [getattr(sparse, f"{name}_{kind}") for name in formats for kind in kinds]


holders.update(dict.fromkeys(classes(("coo", "dia")), lambda a: (vars(a).get("data"),)))
holders.update(dict.fromkeys(classes(("lil",)), lambda a: (vars(a).get(TRACKED_ENTRY),)))
holders.update(
    dict.fromkeys(
        classes(("csr", "csc", "bsr")),
        lambda a: tuple(map(vars(a).get, ("data", "indices", "indptr"))),
    )
)


def method(name: str, owners: Iterable[type] = ()) -> Callable[[Any], Any]:
    """Register a rule for the method ``name`` of ``owners``, or of all sparse classes.

    The rule gets SciPy's own method as its first argument.
    """

    def decorate(rule: Any) -> Any:
        for func in {getattr(cls, name, None) for cls in owners or classes()} - {None}:
            register(func, "composite", functools.partial(rule, func))
        return rule

    return decorate


def plain_indices(index: Any) -> Any:
    """Return indices or sizes as plain data. If jit is tracing them, it guards their values."""
    if type(index) in (tuple, list):
        return type(index)(map(plain_indices, index))
    return (
        observe(index, "placed entries in a sparse matrix") if isinstance(index, Value) else index
    )


def values_of(a: Any) -> Any:
    """Return the stored entries, in the shape in which they are stored."""
    if a.format == "lil":
        return as_array(list(itertools.chain.from_iterable(a.data))).astype(a.dtype, copy=False)
    return tracked_contents(a.data)


def note_row(a: Any, row: list[Any], tracked: Any) -> None:
    """Record that a row of a LIL matrix now holds this tracked value."""
    stores_in_container(row)
    setattr(a, TRACKED_ENTRY, tracked)
    stores_in_attribute(a, TRACKED_ENTRY)


def with_values(a: Any, values: Any) -> Any:
    """Return a matrix with these stored entries, which shares the index arrays of ``a``."""
    result = object.__new__(type(a))
    vars(result).update(vars(a))
    if a.format != "lil":
        result.data = values
        stores_in_attribute(result, "data")
        return result
    vars(result).pop(TRACKED_ENTRY, None)
    result.dtype, result.rows, result.data = values.dtype, a.rows.copy(), a.data.copy()
    items = iter(values)
    for i, columns in enumerate(a.rows):
        result.rows[i], result.data[i] = list(columns), list(itertools.islice(items, len(columns)))
        if isinstance(values, Value):
            note_row(result, result.data[i], values)
    return result


def replace(a: Any, new: Any) -> None:
    """Give ``a`` the contents of ``new``, for a method that works in place."""
    contents = dict(vars(new))
    vars(a).clear()
    vars(a).update(contents)
    stores_in_attribute(a, TRACKED_ENTRY if a.format == "lil" else "data")


class Labels:
    """Lets SciPy rearrange tracked entries, by numbering them and gathering the values afterwards.

    The numbers start at 1, so 0 stands for a zero that SciPy filled in.
    """

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._count = 0

    def of(self, x: Any) -> Any:
        """Return a plain array or matrix like ``x``, with each entry replaced by its number."""
        if sparse.issparse(x):
            x = x.tocoo() if x.format == "dok" else x
            labelled = with_values(x, self.of(values_of(x)))
            return labelled if x.format == "lil" else labelled.copy()
        x = as_array(x)
        self._parts.append(x.reshape(-1))
        start, self._count = self._count, self._count + x.size
        return np.arange(start + 1.0, self._count + 1).reshape(x.shape)

    def fill(self, labelled: Any) -> Any:
        """Return ``labelled`` with each number replaced by the entry that it stands for."""
        if sparse.issparse(labelled):
            return with_values(labelled, self.fill(values_of(labelled)))
        places = np.asarray(labelled).astype(np.intp)
        if len(self._parts) == 1 and places.all():
            return self._parts[0][places - 1]
        return np.concatenate([np.zeros(1, bool), *self._parts])[places]


def moved(func: Callable[..., Any], a: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Carry out a method that only moves, repeats or drops entries, and never adds two."""
    labels = Labels()
    return labels.fill(func(labels.of(a), *plain_indices(args), **kwargs))


def triplets(a: Any) -> tuple[tuple[Any, ...], Any]:
    """Return the coordinates and the values of the stored entries, duplicates included."""
    if a.format in ("coo", "csr", "csc"):
        return with_values(a, np.ones(a.data.shape, bool)).tocoo().coords, values_of(a)
    coo = moved(lambda labelled: labelled.tocoo(), a)
    return coo.coords, coo.data


def coo_like(like: Any, coords: Any, values: Any, shape: tuple[int, ...]) -> Any:
    """Build a ``coo_matrix`` if ``like`` is of a ``*_matrix`` class, or else a ``coo_array``."""
    cls = sparse.coo_matrix if isinstance(like, sparse.spmatrix) else sparse.coo_array
    return with_values(cls((np.ones(len(values), bool), tuple(coords)), shape, copy=True), values)


def assemble(like: Any, coords: Any, values: Any, shape: tuple[int, ...], format: str) -> Any:
    """Build a matrix from entries, adding those that have the same coordinates."""
    size = math.prod(shape)
    keys = np.ravel_multi_index(coords, shape) if size else np.zeros(0, np.intp)
    keys, places = np.unique(keys, return_inverse=True)
    coords = np.unravel_index(keys, shape) if size else coords
    coo = coo_like(like, coords, scatter_add(values, places, keys.shape), shape)
    coo.has_canonical_format = True
    return coo if format == "coo" else moved(lambda labelled: labelled.asformat(format), coo)


def summed(a: Any) -> Any:
    """Return ``a`` with duplicates summed and indices sorted, without modifying ``a``."""
    if with_values(a, a.data).has_canonical_format if hasattr(a, "indptr") else a.format != "coo":
        return a
    if a.format == "coo" and a.has_canonical_format:
        return a
    result = assemble(a, *triplets(a), a.shape, "csr" if a.format == "bsr" else a.format)
    return moved(lambda x: x.tobsr(a.blocksize), result) if a.format == "bsr" else result


def converted(a: Any, format: str) -> Any:
    """Return ``a`` in the given format. If it has that format already, it is not copied."""
    if a.format == format:
        return a
    if a.format == "coo" and not a.has_canonical_format:
        return assemble(a, *triplets(a), a.shape, format)
    return moved(lambda labelled: labelled.asformat(format), a if format == "coo" else summed(a))
