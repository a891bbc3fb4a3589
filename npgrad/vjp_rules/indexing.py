"""Rules for selecting elements by position or by condition, and for computing positions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from npgrad.core.operands import as_array, as_operand
from npgrad.core.registry import register
from npgrad.core.structures import Movement
from npgrad.core.values import is_array, raw
from npgrad.dispatch import Op
from npgrad.memory.indexing import read, scatter_add
from npgrad.numpy_api.define import composite, constant, constant_call
from npgrad.numpy_api.rule_support import needs_derivative
from npgrad.vjp_rules.shapes import along, known, laid_out, outline, resized

constant(np.nonzero, np.unravel_index, multiple=True)
constant(np.flatnonzero, np.argwhere, np.ravel_multi_index, np.packbits, np.unpackbits)


def _from_shape(func: Callable[..., Any], arr: Any, *args: Any, **kwargs: Any) -> Any:
    return func(outline(arr), *known(args), **known(kwargs))


for _func in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    register(_func, "constant", functools.partial(_from_shape, _func))


def _min_scalar_type(a: Any, /) -> Any:
    return a.dtype if a.ndim else np.min_scalar_type(known(a, "chose a dtype"))


register(np.min_scalar_type, "constant", _min_scalar_type)


@composite(np.ix_)
def ix_(*args: Any) -> tuple[Any, ...]:
    mesh = []
    for axis, sequence in enumerate(args):
        index = as_array(sequence)
        if index.ndim != 1:
            raise ValueError("Cross index must be 1 dimensional")
        if index.dtype == bool:
            index = np.flatnonzero(index)
        elif not index.size and not is_array(raw(sequence)):
            index = index.astype(np.intp)
        mesh.append(index.reshape(resized((1,) * len(args), axis, index.size)))
    return tuple(mesh)


def as_positions(indices: Any, length: int, mode: Any) -> Any:
    """Convert the ``indices`` and ``mode`` of ``take`` or ``put`` to an index array.

    The result is never a scalar, so indexing with it never gives a view.
    """
    # NumPy converts numbers and lists to integers, but not arrays of floats.
    casting = "same_kind" if is_array(raw(indices)) else "unsafe"
    positions = as_array(indices).astype(np.intp, casting=casting, copy=False)
    if mode not in ("raise", "wrap", "clip", None):
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    if mode == "wrap" and length:
        positions = positions % length
    elif mode == "clip" and length:
        positions = np.minimum(np.maximum(positions, 0), length - 1)
    return positions if positions.ndim else positions[...]


@composite(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
    a = as_array(a)
    if axis is None or not a.ndim:
        a, axis = a.reshape(-1), axis or 0
    axis = normalize_axis_index(axis, a.ndim)
    return laid_out(along(a, axis, as_positions(indices, a.shape[axis], mode)))


def index_along_axis(shape: tuple[int, ...], indices: Any, axis: int) -> tuple[Any, ...]:
    """Return the index that has ``indices`` on one axis, and runs through each of the others."""
    axis = normalize_axis_index(axis, len(shape))
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if indices.ndim != len(shape):
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    others = np.indices(resized(shape, axis, 1), sparse=True)
    return (*others[:axis], indices, *others[axis + 1 :])


@composite(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr = as_array(arr)
    if axis is None:
        arr, axis = arr.reshape(-1), 0
    return read(arr, index_along_axis(arr.shape, as_array(indices), axis))


@composite(np.compress)
def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Any:
    condition = as_array(condition)
    if condition.ndim != 1:
        raise ValueError("condition must be a 1-d array")
    return take(a, np.flatnonzero(condition), axis)


@composite(np.extract)
def extract(condition: Any, arr: Any) -> Any:
    return take(arr, np.flatnonzero(as_array(condition)))


def _promoted(choices: Sequence[Any]) -> list[Any]:
    """Cast to the common dtype. Python numbers are weak, and a tracked int counts as a float."""
    choices = [as_operand(x) for x in choices]
    kinds = [0.0 if type(raw(x)) is int and needs_derivative(x) else x for x in choices]
    dtype = np.result_type(*kinds)
    return [as_array(x).astype(dtype, copy=False) for x in choices]


_chosen = constant_call(np.choose)


@composite(np.choose)
def choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    choices = _promoted(choices)
    number = _chosen(as_array(a), np.arange(len(choices)), mode=mode)
    result = choices[0]
    for i, choice in enumerate(choices):
        result = np.where(number == i, choice, result)
    return laid_out(result) if result.ndim else result[()]


@composite(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist):
        raise ValueError("list of cases must be same length as list of conditions")
    if not len(condlist):
        raise ValueError("select with an empty condition list is not possible")
    *choices, result = _promoted([*choicelist, default])
    for i in reversed(range(len(choices))):
        condition = as_array(condlist[i])
        if condition.dtype != bool:
            raise TypeError(f"invalid entry {i} in condlist: should be boolean ndarray")
        result = np.where(condition, choices[i], result)
    return laid_out(result)


def _on_diagonal(values: Any, shape: tuple[int, ...], offset: int) -> Any:
    """Return zeros of ``shape``, with ``values`` on a diagonal of the last two axes."""
    *batch, rows, columns = shape
    start, step = offset if offset >= 0 else -offset * columns, columns + 1
    diagonal = slice(start, start + values.shape[-1] * step, step)
    return scatter_add(values, (..., diagonal), (*batch, rows * columns)).reshape(shape)


_diagonal = Op(
    "np.diagonal",
    lambda x, *, offset: x.diagonal(offset, -2, -1),
    lambda g, x_shape, offset: _on_diagonal(g, x_shape, offset),
    structure=Movement(),
    view=True,
    linear=True,
)


@composite(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a, offset = as_array(a), operator.index(offset)
    outline(a).diagonal(offset, axis1, axis2)  # For NumPy's errors.
    if (axis1 % a.ndim, axis2 % a.ndim) != (a.ndim - 2, a.ndim - 1):
        a = np.moveaxis(a, (axis1, axis2), (-2, -1))
    return _diagonal(a, offset=offset)


@composite(np.linalg.diagonal)
def matrix_diagonal(x: Any, /, *, offset: int = 0) -> Any:
    return diagonal(x, offset, -2, -1)


@composite(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    v = as_array(v)
    if v.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    return diagflat(v, k) if v.ndim == 1 else diagonal(v, k)


@composite(np.diagflat)
def diagflat(v: Any, k: int = 0) -> Any:
    v, k = as_array(v).reshape(-1), operator.index(k)
    return _on_diagonal(v, (v.size + abs(k),) * 2, k)


def _at_or_below(m: Any, k: int) -> Any:
    if not m.ndim:
        raise TypeError("a triangle needs an array of at least one dimension")
    rows, columns = m.shape[-2:] if m.ndim > 1 else m.shape * 2
    return np.tri(rows, columns, k, bool)


@composite(np.tril)
def tril(m: Any, k: int = 0) -> Any:
    m = as_array(m)
    return np.where(_at_or_below(m, known(k)), m, False)


@composite(np.triu)
def triu(m: Any, k: int = 0) -> Any:
    m = as_array(m)
    return np.where(_at_or_below(m, known(k) - 1), False, m)
