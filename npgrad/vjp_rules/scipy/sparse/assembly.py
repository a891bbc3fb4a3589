"""Rules for building sparse matrices from tracked entries, and for converting between formats."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import sparse

from npgrad.core.operands import as_array
from npgrad.core.registry import register
from npgrad.memory.indexing import scatter_add
from npgrad.numpy_api.define import reject_keywords
from npgrad.vjp_rules.scipy.sparse.dense import dense_result
from npgrad.vjp_rules.scipy.sparse.entries import (
    FORMATS,
    Labels,
    classes,
    converted,
    method,
    moved,
    plain_indices,
    replace,
    summed,
    triplets,
    values_of,
    with_values,
)


def _construct(
    cls: Any, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False, **keywords: Any
) -> Any:
    format, _, kind = cls.__name__.partition("_")
    shape, labels = plain_indices(shape), Labels()
    if isinstance(arg1, tuple) and arg1 and not as_array(arg1[0]).ndim:
        return cls(plain_indices(arg1), shape, dtype, **keywords)  # The tuple is only a shape.
    shared = None  # SciPy keeps the caller's array where it can, and later writes show through.
    if isinstance(arg1, tuple):
        shared, indices = as_array(arg1[0]), plain_indices(arg1[1:])
        if len(indices) == 1 and format not in ("coo", "dia", "lil"):
            coo = _construct(getattr(sparse, f"coo_{kind}"), arg1, shape, dtype)
            return _construct(cls, converted(coo, "csr" if format == "bsr" else format), **keywords)
        labelled = cls((labels.of(shared), *indices), shape, copy=copy, **keywords)
    elif sparse.issparse(arg1):
        source = converted(arg1, format)
        shared = None if format == "lil" else values_of(source)
        labelled = cls(labels.of(source), shape, **keywords)
    else:
        labelled = cls(labels.of(arg1), shape, **keywords)
    if shared is not None and not copy and _in_order(labelled.data, shared):
        result = with_values(labelled, shared)
    else:
        result = labels.fill(labelled)
    if dtype is None or result.dtype == dtype:
        return result
    return with_values(result, values_of(result).astype(dtype))


def _in_order(labels: Any, values: Any) -> bool:
    return labels.shape == values.shape and bool(np.all(np.diff(labels.ravel()) == 1))


for _class in classes():
    register(_class, "composite", functools.partial(_construct, _class))


def _convert(format: str, func: Any, a: Any, copy: bool = False) -> Any:
    return converted(a, format)


# SciPy's other conversions call these, or are written in NumPy and keep stored zeros.
for _format, _sources in {
    "csr": [name for name in FORMATS if name != "csr"],
    "csc": ["coo", "csr", "dia"],
    "coo": ["dia"],
    "lil": ["csr"],
}.items():
    method(f"to{_format}", classes(_sources))(functools.partial(_convert, _format))

method("tobsr", classes(["csr"]))(lambda func, a, *args, **kw: moved(func, summed(a), *args, **kw))
method("transpose", classes(["bsr"]))(moved)
method("copy", classes(["lil"]))(moved)


@method("sum_duplicates", classes(["coo", "csr"]))
def sum_duplicates(func: Any, a: Any) -> None:
    replace(a, summed(a))


@method("sort_indices", classes(["csr"]))
def sort_indices(func: Any, a: Any) -> None:
    replace(a, moved(lambda labelled: labelled.sorted_indices(), a))


@method("eliminate_zeros", classes(["coo", "csr"]))
def eliminate_zeros(func: Any, a: Any) -> None:
    """Do nothing, since a stored zero has a gradient too."""


def to_dense(a: Any) -> Any:
    """Return a sparse matrix as a dense array."""
    coords, values = triplets(a)
    return scatter_add(values, coords, a.shape)


@method("toarray")
def toarray(func: Any, a: Any, order: Any = None, out: Any = None) -> Any:
    reject_keywords("the toarray method of a sparse matrix", out=out)
    by_columns = order == "F" or (order is None and a.format == "csc")
    return to_dense(a).copy("F") if by_columns else to_dense(a)


@method("todense")
def todense(func: Any, a: Any, order: Any = None, out: Any = None) -> Any:
    return dense_result(a, toarray(func, a, order, out))


def _join(func: Any, blocks: Any, format: str | None = None, dtype: Any = None) -> Any:
    labels = Labels()

    def label(block: Any, depth: int) -> Any:
        if block is None:
            return None
        if sparse.issparse(block):
            return labels.of(summed(block))
        return [label(part, depth - 1) for part in block] if depth else labels.of(block)

    depth = 1 if func in (sparse.hstack, sparse.vstack) else 2
    result = labels.fill(func(label(blocks, depth), format=format))
    return result if dtype is None else with_values(result, values_of(result).astype(dtype))


for _func in (sparse.hstack, sparse.vstack, sparse.bmat, sparse.block_array):
    register(_func, "composite", functools.partial(_join, _func))
