"""Rules that the engine itself relies on: sums, casts, copies, views and selection."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from npgrad.core.large_arrays import sum_over
from npgrad.core.operands import as_array, as_objects, as_operand
from npgrad.core.registry import register
from npgrad.core.structures import Elementwise, Movement, Reduction
from npgrad.core.values import PYTHON_NUMBERS, SCALAR_TYPES, is_array, raw
from npgrad.dispatch import Op, move
from npgrad.memory.elements import packed, with_rows_joined
from npgrad.memory.view_geometry import memory_order
from npgrad.numpy_api.define import composite, inspector

# What NumPy's reductions pass on for a keyword that was left out.
NO_VALUE: Any = np._NoValue


def as_shape(shape: Any) -> tuple[int, ...]:
    """Convert a shape argument to a tuple of Python ints."""
    if type(shape) is int:
        return (shape,)
    return tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)


def as_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """Convert the ``axis`` argument of a reduction to a sorted tuple of non-negative ints."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    if ndim == 0 and not isinstance(axis, tuple) and axis in (0, -1):
        return ()
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def with_axes(g: Any, shape: tuple[int, ...], axes: tuple[int, ...]) -> Any:
    """Reshape the result of a reduction over ``axes`` to broadcast against ``shape``."""
    kept = list(shape)
    for axis in axes:
        kept[axis] = 1
    return g.reshape(kept)


def _sum_vjp(g: Any, x_shape: Any, axis: Any) -> Any:
    return broadcast(with_axes(g, x_shape, axis) if g.ndim else g, shape=x_shape)


def _broadcast(x: Any, *, shape: tuple[int, ...]) -> Any:
    if isinstance(x, np.generic) and shape and min(shape) > 0:  # np.broadcast_to takes 3 µs.
        return np.ndarray(shape, x.dtype, x, 0, (0,) * len(shape))
    if type(x) is np.ndarray and x.ndim == len(shape) and x.size and x.flags.c_contiguous:
        strides = _stretched(x.shape, x.itemsize, shape)
        if strides is not None:
            view = np.ndarray(shape, x.dtype, x, 0, strides)
            view.setflags(write=False)
            return view
    return np.broadcast_to(x, shape)


@lru_cache(maxsize=256)
def _stretched(
    given: tuple[int, ...], itemsize: int, shape: tuple[int, ...]
) -> tuple[int, ...] | None:
    """Return the strides that broadcast a C-contiguous array to a non-empty shape, or ``None``."""
    if any(n < 1 or m not in (1, n) for m, n in zip(given, shape, strict=True)):
        return None
    return tuple(0 if m == 1 else itemsize * math.prod(given[i + 1 :]) for i, m in enumerate(given))


def _sum(x: Any, *, axis: tuple[int, ...], keepdims: bool) -> Any:
    if type(x) is np.ndarray:
        return np.add.reduce(x, axis, keepdims=True) if keepdims else sum_over(x, axis)
    return x.sum(axis=axis, keepdims=keepdims)


total = Op("np.sum", _sum, _sum_vjp, structure=Reduction("np.add"), linear=True, fresh=True)
broadcast = Op(
    "np.broadcast_to", _broadcast, lambda g: g, structure=Movement(), view=True, linear=True
)
_reshape = Op(
    "np.reshape",
    lambda x, *, shape: x.reshape(shape),
    lambda g, x_shape: g.reshape(x_shape),
    structure=Movement(),
    view=True,
    linear=True,
)
_transpose = Op(
    "np.transpose",
    lambda x, *, axes: x.transpose(axes),
    lambda g, axes: g.transpose(sorted(range(len(axes)), key=axes.__getitem__)),
    structure=Movement(),
    view=True,
    linear=True,
)
_real = Op(
    "np.real", lambda x: x.real, lambda g: g, structure=Elementwise(), view=True, linear=True
)
_imag = Op(
    "np.imag", lambda x: x.imag, lambda g: g * -1j, structure=Elementwise(), view=True, linear=True
)
copied = Op(
    "np.copy",
    lambda x, *, order: np.copy(x, order),
    lambda g: g,
    structure=Elementwise(),
    linear=True,
    converts=True,
)
cast = Op(
    "astype",
    lambda x, *, dtype: x.astype(dtype),
    lambda g: g,
    structure=Elementwise(formula="x", kinds="fbi"),
    linear=True,
    converts=True,
)
cast_exact = Op("astype_exact", cast.fn, structure=Elementwise(), label="astype", converts=True)
select = Op(
    "np.where",
    lambda condition, x, y: np.where(condition, x, y),
    None,
    lambda g, condition: np.where(condition, g, 0),
    lambda g, condition: np.where(condition, 0, g),
    fresh=True,
    structure=Elementwise(formula="where(x, y, z)", kinds="fbi", selects=True),
    linear=True,
)
_concatenate = Op(
    "np.concatenate",
    lambda *arrays, axis, bounds: np.concatenate(arrays, axis),
    lambda g, position, axis, bounds: g[
        (slice(None),) * axis + (slice(*bounds[position : position + 2]),)
    ],
    fresh=True,
    structure=Movement(),
    linear=True,
)


def _pack(*items: Any) -> Any:
    if SCALAR_TYPES.issuperset(map(type, items)):
        return np.array(items)
    on_gpu = next((x for x in items if is_array(x) and type(x) is not np.ndarray), None)
    if on_gpu is None:
        return np.array(items)
    return np.stack([x if is_array(x) else np.asarray(x, like=on_gpu) for x in items])


pack = Op(
    "pack",
    _pack,
    lambda g, position: g[position],
    structure=Movement(),
    fresh=True,
    label="np.array",
    linear=True,
)
from_number = Op(
    "from_number",
    lambda x: np.asarray(x),
    lambda g: g,
    structure=Elementwise(),
    label="np.array",
    linear=True,
    converts=True,
)

inspector(np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj)
inspector(np.can_cast, np.may_share_memory, np.shares_memory)


def _common_type(*arrays: Any) -> Any:
    """Pass only the dtypes, because CuPy's version refuses a mix of NumPy and CuPy arrays."""
    return np.common_type(*[np.empty(0, x.dtype) for x in arrays])


register(np.common_type, "constant", _common_type)


def _result_type(*args: Any) -> Any:
    """Pass only the dtypes, because the arrays may be on different devices."""
    return np.result_type(*(x.dtype if is_array(x) else x for x in map(raw, args)))


register(np.result_type, "constant", _result_type)


@composite(np.sum)
def sum_(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = NO_VALUE,
    where: Any = True,
) -> Any:
    a = as_array(a)
    if dtype is not None:
        a = a.astype(dtype, copy=False)
    if where is not True and where is not NO_VALUE:
        a = np.where(np.broadcast_to(where, a.shape), a, False)
    result = total(
        a, axis=as_axes(axis, a.ndim), keepdims=keepdims is not NO_VALUE and bool(keepdims)
    )
    if initial is not NO_VALUE and initial is not None:
        result = result + as_array(initial).astype(result.dtype)
    return result if dtype is None else result.astype(dtype, copy=False)


@composite(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    return broadcast(as_array(array), shape=as_shape(shape))


@composite(np.reshape)
def reshape(
    a: Any,
    /,
    shape: Any = None,
    order: Any = "C",
    *,
    newshape: Any = None,  # The name of `shape` in older NumPy.
    copy: bool | None = None,
) -> Any:
    a, shape = as_array(a), as_shape(shape if newshape is None else newshape)
    if order == "F" or (order == "A" and np.isfortran(raw(a))):
        return reshape(a.T, shape[::-1], copy=copy).T
    if order not in ("C", "A", None):
        raise ValueError(f"order {order!r} is not permitted for reshaping")
    result = _reshape(a.copy() if copy else a, shape=shape)
    if copy is False and a.size and not np.may_share_memory(result, a):
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return result


@composite(np.ravel)
def ravel(a: Any, order: Any = "C") -> Any:
    a = as_array(a)
    if order == "K":
        data = raw(a)  # NumPy walks broadcast axes in the order that a ufunc's result has.
        a = a.transpose(memory_order(raw(a == a) if 0 in data.strides else data))
    elif order == "F" or (order == "A" and np.isfortran(raw(a))):
        a = a.T
    elif order not in ("C", "A", None):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    return _reshape(a if a.flags.c_contiguous else a.copy(), shape=(a.size,))


@composite(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    a = as_array(a)
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(as_shape(axes), a.ndim)
    return _transpose(a, axes=tuple(order))


@composite(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    a = as_array(a)
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes = list(range(a.ndim))
    axes[first], axes[second] = second, first
    return _transpose(a, axes=tuple(axes))


@composite(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Any:
    x = as_array(x)
    if x.ndim < 2:
        raise ValueError(f"Input array must be at least 2-dimensional, but it is {x.ndim}")
    return swapaxes(x, -1, -2)


@composite(np.real)
def real(val: Any) -> Any:
    val = as_operand(val)
    return _real(val) if np.iscomplexobj(val) else val


@composite(np.imag)
def imag(val: Any) -> Any:
    val = as_operand(val)
    return _imag(val) if np.iscomplexobj(val) else _zero_part(val)


_zero_part = Op(
    "imag_of_real",
    lambda x: x.imag,
    structure=Elementwise(),
    label="np.imag",
    view=True,  # NumPy's result is read-only, so a replay must copy it.
    never_raises=True,
)


@composite(np.copy)
def copy(a: Any, order: Any = "K", subok: bool = False) -> Any:
    return copied(a, order=order)


@composite(np.astype)
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    x, dtype = as_array(x), np.dtype(dtype)
    if dtype.kind == "O":
        return as_objects(x)
    if dtype.kind not in "fibcu":
        raise TypeError(f"an npgrad array cannot hold dtype {dtype}; call .numpy() on it first")
    if device is not None:
        x = move(x, device)
    if dtype == x.dtype and not copy:
        return x
    return (cast if dtype.kind in "fc" else cast_exact)(x, dtype=dtype)


@composite(np.where)
def where(condition: Any, /, *branches: Any) -> Any:
    if len(branches) == 1:
        raise ValueError("either both or neither of x and y should be given")
    return select(condition, *branches) if branches else np.nonzero(as_array(condition))


@composite(np.concatenate)
def concatenate(
    arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    is_first_axis = type(axis) is int and not axis
    parts = [as_array(part) for part in (with_rows_joined(arrays) if is_first_axis else arrays)]
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    if dtype is not None:
        parts = [part.astype(dtype, casting=casting, copy=False) for part in parts]
    if any(part.ndim != parts[0].ndim or not part.ndim for part in parts):
        np.concatenate([np.empty((0,) * part.ndim) for part in parts])  # For NumPy's error.
    axis = normalize_axis_index(axis, parts[0].ndim)
    bounds = [0]
    for part in parts:
        bounds.append(bounds[-1] + part.shape[axis])
    return _concatenate(*parts, axis=axis, bounds=tuple(bounds))


@composite(np.stack)
def stack(
    arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    parts = [as_array(part) for part in arrays]
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise ValueError("all input arrays must have the same shape")
    axis = normalize_axis_index(axis, len(shape) + 1)
    if axis == 0 and dtype is None:
        return pack(*parts)
    widened = [part.reshape((*shape[:axis], 1, *shape[axis:])) for part in parts]
    return concatenate(widened, axis, dtype=dtype, casting=casting)


def assemble(obj: Any) -> Any:
    """Convert nested lists of tracked values, or a tracked Python number, to one array."""
    if isinstance(obj, Sequence):
        return packed(obj, lambda items: pack(*items))
    return from_number(obj) if type(raw(obj)) in PYTHON_NUMBERS else obj
