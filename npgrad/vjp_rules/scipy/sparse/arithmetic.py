"""Rules for sums and products of sparse matrices, with each other and with dense arrays."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from scipy import sparse

from npgrad.core.operands import as_array
from npgrad.core.values import Value
from npgrad.dispatch import Op
from npgrad.memory.indexing import read, scatter_add
from npgrad.numpy_api.define import reject_keywords
from npgrad.numpy_api.methods import can_combine
from npgrad.vjp_rules.scipy.sparse.assembly import to_dense
from npgrad.vjp_rules.scipy.sparse.dense import dense_result
from npgrad.vjp_rules.scipy.sparse.entries import (
    assemble,
    classes,
    converted,
    coo_like,
    method,
    summed,
    triplets,
    values_of,
    with_values,
)


def compressed(a: Any) -> tuple[Any, Any, Any, bool]:
    """Return ``data``, ``indices`` and ``indptr`` of ``a``, and whether they are CSR, not CSC."""
    a = a if a.format == "csc" else converted(a, "csr")
    return values_of(a), a.indices, a.indptr, a.format == "csr"


def from_compressed(values: Any, indices: Any, indptr: Any, shape: Any, by_rows: bool) -> Any:
    """Build a matrix from plain arrays of the kind that ``compressed`` returns."""
    parts = tuple(map(np.ascontiguousarray, (values, indices, indptr)))
    return (sparse.csr_array if by_rows else sparse.csc_array)(parts, shape)


_major_indices = Op(
    "sparse_major_indices",
    lambda indptr: np.repeat(np.arange(len(indptr) - 1), np.diff(indptr)),
    label="the rows of a sparse matrix",
    dynamic=True,
    host_only=True,
)


def outer_at(left: Any, right: Any, indices: Any, indptr: Any, by_rows: bool) -> Any:
    """Compute ``left @ right.T`` at the stored entries only."""
    major = _major_indices(indptr)
    rows, columns = (major, indices) if by_rows else (indices, major)
    terms = read(left, rows) * read(right, columns)
    return terms if terms.ndim == 1 else np.sum(terms, axis=1)


_product: Op = Op(
    "sparse_product",
    lambda values, indices, indptr, x, *, shape, by_rows: (
        from_compressed(values, indices, indptr, shape, by_rows) @ x
    ),
    lambda g, indices, indptr, x, by_rows: outer_at(g, x, indices, indptr, by_rows),
    None,
    None,
    lambda g, values, indices, indptr, shape, by_rows: _product(
        values, indices, indptr, g, shape=shape[::-1], by_rows=not by_rows
    ),
    label="a sparse product",
    host_only=True,
)


def _is_operand(x: Any) -> bool:
    return sparse.issparse(x) or can_combine(x)


def _is_scalar(x: Any) -> bool:
    return not sparse.issparse(x) and not np.ndim(x)


def _skeleton(x: Any) -> Any:
    """Return a zero matrix like ``x``, on which SciPy raises errors and picks result formats."""
    if x.format == "dia":  # SciPy cannot multiply two DIA matrices that have no diagonals.
        return with_values(x, np.zeros(x.data.shape))
    return type(x)(x.shape, dtype=x.dtype)


def _times_dense(a: Any, x: Any, transposed: bool) -> Any:
    values, indices, indptr, by_rows = compressed(a)
    shape = a.shape if a.ndim == 2 else (1, *a.shape)
    if transposed and a.ndim == 2:
        shape, by_rows = shape[::-1], not by_rows
    if x.ndim > 2:
        raise ValueError("could not interpret dimensions")
    result = _product(values, indices, indptr, x, shape=shape, by_rows=by_rows)
    return result if a.ndim == 2 else result[0]


def _times_sparse(a: Any, b: Any) -> Any:
    """Multiply two sparse matrices, by pairing each entry of ``a`` with one row of ``b``."""
    like = _skeleton(a) @ _skeleton(b)
    (coords, left), (others, right) = triplets(a), triplets(b)
    order = np.argsort(others[0], kind="stable")
    lengths = np.bincount(others[0], minlength=b.shape[0])
    counts, starts = lengths[coords[-1]], (np.cumsum(lengths) - lengths)[coords[-1]]
    first = np.repeat(np.arange(len(counts)), counts)
    second = order[np.arange(len(first)) + (starts - np.cumsum(counts) + counts)[first]]
    terms = left[first] * right[second]
    if not sparse.issparse(like):
        return np.sum(terms)
    places = [*(i[first] for i in coords[:-1]), *(j[second] for j in others[1:])]
    return assemble(like, places, terms, like.shape, like.format)


def _matmul(reflected: bool, func: Any, a: Any, other: Any) -> Any:
    if not _is_operand(other):
        return NotImplemented
    if _is_scalar(other):
        raise ValueError("Scalar operands are not allowed, use '*' instead")
    if sparse.issparse(other):
        return _times_sparse(other, a) if reflected else _times_sparse(a, other)
    x = as_array(other)
    return _times_dense(a, x.T, True).T if reflected else _times_dense(a, x, False)


def _scaled(a: Any, factor: Any) -> Any:
    return with_values(_private(a), values_of(a) * factor)


def _private(a: Any) -> Any:
    """Return the structure of ``a``, with index arrays that no other matrix can sort in place."""
    return a if a.format == "lil" else with_values(a, np.ones(a.data.shape, bool)).copy()


def _star(reflected: bool, func: Any, a: Any, other: Any) -> Any:
    """Implement ``*`` for the ``*_matrix`` classes, where it is the matrix product."""
    if _is_operand(other) and _is_scalar(other):
        return _scaled(a, other)
    return _matmul(reflected, func, a, other)


for _reflected, _prefix in ((False, "__"), (True, "__r")):
    method(f"{_prefix}matmul__")(functools.partial(_matmul, _reflected))
    method(f"{_prefix}mul__", classes(kinds=["matrix"]))(functools.partial(_star, _reflected))


@method("multiply")
def multiply(func: Any, a: Any, other: Any) -> Any:
    if not _is_operand(other):
        return NotImplemented
    if _is_scalar(other):
        return _scaled(a, other)
    other = other if sparse.issparse(other) else as_array(other)
    shape = np.broadcast_shapes(a.shape, other.shape)
    coords, values = _broadcast(a, shape)
    if not sparse.issparse(other):
        return coo_like(a, coords, values * np.broadcast_to(other, shape)[coords], shape)
    others, factors = _broadcast(other, shape)
    keys = [np.ravel_multi_index(c, shape) for c in (coords, others)]
    _, mine, theirs = np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)
    format = func(_skeleton(a), _skeleton(other)).format
    return assemble(a, [c[mine] for c in coords], values[mine] * factors[theirs], shape, format)


def _broadcast(a: Any, shape: tuple[int, ...]) -> tuple[tuple[Any, ...], Any]:
    """Return the coordinates and values of ``a``, without duplicates, broadcast to ``shape``."""
    coords, values = triplets(summed(a))
    missing = len(shape) - a.ndim
    coords = (np.zeros_like(coords[0]),) * missing + coords
    for axis, (have, want) in enumerate(zip((1,) * missing + a.shape, shape, strict=True)):
        if have != want:
            along, values = np.tile(np.arange(want), len(values)), np.repeat(values, want)
            coords = tuple(along if i == axis else np.repeat(c, want) for i, c in enumerate(coords))
    return coords, values


def _add(mine: int, theirs: int, func: Any, a: Any, other: Any) -> Any:
    """Return ``mine * a + theirs * other``, where the two factors are 1 or -1."""
    if not _is_operand(other):
        return NotImplemented
    if _is_scalar(other):
        if isinstance(other, Value) or other != 0:
            raise NotImplementedError("adding a nonzero scalar to a sparse array is not supported")
        return _scaled(a, mine)
    if not sparse.issparse(other):
        other = np.broadcast_to(as_array(other), a.shape)
        return dense_result(a, mine * to_dense(a) + theirs * other)
    like = func(_skeleton(a), _skeleton(other))
    (coords, left), (others, right) = triplets(a), triplets(other)
    places = [np.concatenate(pair) for pair in zip(coords, others, strict=True)]
    values = np.concatenate([mine * left, theirs * right])
    return assemble(like, places, values, a.shape, like.format)


for _name, _signs in {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1)}.items():
    method(f"__{_name}__")(functools.partial(_add, *_signs))


@method("sum")
def total(func: Any, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    reject_keywords("the sum of a sparse matrix", out=out)
    coords, values = triplets(a)
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    kept = [i for i in range(a.ndim) if i not in axes]
    if not kept:
        return np.sum(values, dtype=dtype)
    sums = scatter_add(values, tuple(coords[i] for i in kept), tuple(a.shape[i] for i in kept))
    if isinstance(a, sparse.spmatrix):
        sums = np.expand_dims(sums, tuple(axes))
    return dense_result(a, sums if dtype is None else sums.astype(dtype))
