"""Rules for the functions that write into an array argument."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.operands import as_array, as_operand
from npgrad.core.values import PYTHON_NUMBERS, is_array, raw
from npgrad.memory.indexing import read, write
from npgrad.numpy_api.define import composite
from npgrad.numpy_api.rule_support import writes_keep_gradients
from npgrad.vjp_rules.indexing import as_positions, index_along_axis
from npgrad.vjp_rules.joining import as_assigned


def _check_target(name: str, target: Any) -> None:
    if not is_array(raw(target)):
        raise TypeError(f"{name} writes into an array, not a {type(raw(target)).__name__}")


def _write_flat(a: Any, positions: Any, values: Any) -> None:
    """Do ``a.flat[positions] = values``, at the cost of only those elements in any layout."""
    index = []
    for length in a.shape[:0:-1]:
        index.append(positions % length)
        positions = positions // length
    write(a if a.ndim else a[None], (positions, *reversed(index)), values)


def _write_where(a: Any, mask: Any, values: Any) -> None:
    if writes_keep_gradients(a):
        write(a, ..., np.where(mask, values, a))  # No shape here depends on the mask's values.
    else:  # Writing the other elements back would drop their gradients.
        write(a, mask, read(np.broadcast_to(values, a.shape), mask))


def _cycled(values: Any, count: int) -> Any:
    """Return ``count`` values, starting again from the first when they run out."""
    values = values.reshape(-1)
    return values if values.size in (1, count) else np.resize(values, count)


@composite(np.put)
def put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    _check_target("put", a)
    positions, values = as_positions(ind, a.size, mode).reshape(-1), as_array(v)
    if positions.size and not a.size:
        raise IndexError("cannot replace elements of an empty array")
    if positions.size and values.size:
        _write_flat(a, positions, _cycled(values, positions.size))


@composite(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if axis is None:
        (positions,) = index_along_axis((arr.size,), as_array(indices), 0)
        _write_flat(arr, positions, values)
    else:
        write(arr, index_along_axis(arr.shape, as_array(indices), axis), values)


@composite(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if a.ndim < 2:
        raise ValueError("array must be at least 2-d")
    if a.ndim > 2 and len(set(a.shape)) > 1:
        raise ValueError("All dimensions of input must be of equal length")
    n = a.shape[-1]
    end = a.size if wrap else min(a.size, n**a.ndim)
    put(a, np.arange(0, end, sum(n**k for k in range(a.ndim))), val)


def _mask_and_values(name: str, a: Any, mask: Any, values: Any) -> tuple[Any, Any]:
    """Return the mask in the shape of ``a``, and the flattened values in the dtype of ``a``."""
    _check_target(name, a)
    mask = as_array(mask).astype(bool, copy=False)
    if mask.size != a.size:
        raise ValueError(f"{name}: mask and data must be the same size")
    casting = "safe" if is_array(raw(values)) else "unsafe"
    values = as_array(values).astype(a.dtype, casting=casting, copy=False)
    return mask.reshape(a.shape), values.reshape(-1)


@composite(np.putmask)
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    mask, values = _mask_and_values("putmask", a, mask, values)
    if values.size:
        new = values[0] if values.size == 1 else _cycled(values, a.size).reshape(a.shape)
        _write_where(a, mask, new)


@composite(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    mask, values = _mask_and_values("place", arr, mask, vals)
    if values.size:
        # A running count, unlike indexing by the mask, has the same shape for every mask.
        turns = (np.cumsum(mask).reshape(arr.shape) - 1) % values.size
        _write_where(arr, mask, read(values, turns))
    elif np.any(mask):
        raise ValueError("Cannot insert from an empty array!")


@composite(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    _check_target("copyto", dst)
    src = as_operand(src)
    sample = raw(src) if type(raw(src)) in PYTHON_NUMBERS else np.empty(0, src.dtype)
    np.copyto(np.empty(0, dst.dtype), sample, casting)  # For NumPy's errors.
    src = as_assigned(as_array(src), dst.shape)
    if where is True:
        write(dst, ..., src)
    else:
        casting = "safe" if is_array(raw(where)) else "unsafe"
        mask = np.broadcast_to(as_array(where).astype(bool, casting=casting, copy=False), dst.shape)
        _write_where(dst, mask, src.astype(dst.dtype, copy=False))
