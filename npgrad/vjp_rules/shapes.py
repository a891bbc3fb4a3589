"""Rules for rearranging and repeating elements: axes, flips, rolls, tiles and windows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from npgrad.core.escape_guards import observe
from npgrad.core.operands import as_array
from npgrad.core.structures import Movement
from npgrad.dispatch import Op
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import composite, constant_call, replace_arrays
from npgrad.vjp_rules.basics import as_shape

_NOTHING = np.dtype([])
BACKWARDS = slice(None, None, -1)


def outline(a: Any) -> np.ndarray[Any, Any]:
    """Return a zero-byte array of ``a``'s shape, on which NumPy works out shapes and errors."""
    return np.empty(a.shape, _NOTHING)


def known(argument: Any, how: str = "decided a shape") -> Any:
    """Return as host data an argument whose values Python needs. ``jit`` guards those values."""
    return replace_arrays(argument, lambda x: observe(x, how))


def along(a: Any, axis: int, item: Any) -> Any:
    """Return ``a`` indexed by ``item`` on one non-negative axis."""
    return read(a, (*[slice(None)] * axis, item))


def resized(shape: tuple[int, ...], axis: int, *lengths: int) -> tuple[int, ...]:
    """Return ``shape`` with ``lengths`` in place of one axis."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def laid_out(result: Any, like: Any = None) -> Any:
    """Return ``result`` in C order, or in Fortran order if ``like`` has that order.

    The layout decides whether a later ``reshape`` is a view, so it has to match NumPy's.
    """
    if like is not None and like.flags.f_contiguous and not like.flags.c_contiguous:
        return result if result.flags.f_contiguous else result.copy("F")
    return result if result.flags.c_contiguous else result.copy("C")


def _reshaped(a: Any, shape: tuple[int, ...]) -> Any:
    return a if a.shape == shape else a.reshape(shape)


@composite(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    a = as_array(a)
    return a.reshape(np.expand_dims(outline(a), axis).shape)


@composite(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    a = as_array(a)
    return _reshaped(a, outline(a).squeeze(axis).shape)


def _define_atleast(func: Any) -> None:
    @composite(func)
    def atleast(*arys: Any) -> Any:
        results = tuple(_reshaped(a, func(outline(a)).shape) for a in map(as_array, arys))
        return results[0] if len(results) == 1 else results


for _func in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _define_atleast(_func)


def _numbered_axes(a: Any) -> np.ndarray[Any, Any]:
    """Return an empty array whose axis i has length i, so that its shape shows a permutation."""
    return np.empty(range(a.ndim), _NOTHING)


@composite(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    a = as_array(a)
    return a.transpose(np.moveaxis(_numbered_axes(a), source, destination).shape)


@composite(np.rollaxis)
def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    return a.transpose(np.rollaxis(_numbered_axes(a), axis, start).shape)


@composite(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    arrays = [a[...] if not a.ndim else a for a in map(as_array, args)]
    shape = np.broadcast_shapes(*[a.shape for a in arrays])
    size = math.prod(shape)
    # An array that only gains axes of length 1 stays writeable.
    return tuple(
        _reshaped(a, shape) if a.size == size else np.broadcast_to(a, shape) for a in arrays
    )


@composite(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    ones = (1,) * len(xi)
    grids = tuple(as_array(x).reshape(resized(ones, i, -1)) for x, i in zip(xi, axes, strict=True))
    if not sparse:
        grids = broadcast_arrays(*grids)
    return tuple(grid.copy() for grid in grids) if copy else grids


@composite(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    m = as_array(m)
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(BACKWARDS if i in axes else slice(None) for i in range(m.ndim))]


@composite(np.fliplr)
def fliplr(m: Any) -> Any:
    if as_array(m).ndim < 2:
        raise ValueError("Input must be >= 2-d.")
    return flip(m, 1)


@composite(np.flipud)
def flipud(m: Any) -> Any:
    if as_array(m).ndim < 1:
        raise ValueError("Input must be >= 1-d.")
    return flip(m, 0)


@composite(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    m, axes, turns = as_array(m), tuple(axes), known(k) % 4
    np.rot90(outline(m), 0, axes)  # For NumPy's errors.
    if turns % 2:
        return np.swapaxes(flip(m, axes[1] if turns == 1 else axes[0]), *axes)
    return flip(m, axes if turns else ())


@composite(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = as_array(a)
    if axis is None:
        return roll(a.ravel(), shift, 0).reshape(a.shape)
    pairs = np.broadcast(known(shift), normalize_axis_tuple(axis, a.ndim, allow_duplicate=True))
    if pairs.ndim > 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    result = a
    for steps, i in pairs:
        if cut := -int(steps) % (a.shape[i] or 1):
            halves = along(result, i, slice(cut, None)), along(result, i, slice(cut))
            result = np.concatenate(halves, i)
    return np.copy(a) if result is a else laid_out(result, a)


def _spread(a: Any, narrow: Any, wide: Any, shape: Any) -> Any:
    """Repeat by broadcasting, whose derivative is a sum rather than a slower scatter."""
    if min(wide, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    return np.copy(np.broadcast_to(a.reshape(narrow), wide), "C").reshape(shape)


@composite(np.tile)
def tile(A: Any, reps: Any) -> Any:
    a, reps = as_array(A), as_shape(known(reps))
    lengths = (1,) * (len(reps) - a.ndim) + a.shape
    if set(reps) <= {1}:
        return np.copy(a.reshape(lengths))
    pairs = list(zip((1,) * (a.ndim - len(reps)) + reps, lengths, strict=True))
    narrow = [n for length in lengths for n in (1, length)]
    return _spread(a, narrow, [n for pair in pairs for n in pair], [r * n for r, n in pairs])


_repeat_positions = constant_call(np.repeat)


@composite(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a = as_array(a)
    if axis is None or not a.ndim:
        a, axis = a.ravel(), axis or 0
    axis = normalize_axis_index(axis, a.ndim)
    n = a.shape[axis]
    if np.ndim(repeats):
        return laid_out(along(a, axis, _repeat_positions(np.arange(n), repeats)))
    count = int(known(repeats))
    narrow, wide = resized(a.shape, axis, n, 1), resized(a.shape, axis, n, count)
    return _spread(a, narrow, wide, resized(a.shape, axis, n * count))


@composite(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    a, shape = as_array(a).ravel(), as_shape(new_shape)
    if min(shape, default=0) < 0:
        raise ValueError("all elements of `new_shape` must be non-negative")
    if not a.size:
        return np.zeros_like(a, shape=shape)
    size = math.prod(shape)
    return tile(a, -(-size // a.size))[:size].reshape(shape)


def _windows_vjp(g: Any, axis: int) -> Any:
    """Shift row i by i and add up the rows, since element (i, k) came from position i + k."""
    g = np.moveaxis(g, axis, -2)
    if g.shape[-2] > g.shape[-1]:
        g = g.mT  # Fewer rows need less padding.
    *batch, rows, columns = g.shape
    length = rows + columns - 1
    # Reading the padded rows back one element shorter shifts each row one further to the right.
    padded = np.concatenate([g, np.zeros_like(g, shape=(*batch, rows, rows))], -1)
    flat = padded.reshape((*batch, rows * (length + 1)))
    shifted = flat[..., : rows * length].reshape((*batch, rows, length))
    return np.moveaxis(np.sum(shifted, -2), -1, axis)


_windows = Op(
    "np.lib.stride_tricks.sliding_window_view",
    lambda x, *, width, axis, writeable: sliding_window_view(x, width, axis, writeable=writeable),
    _windows_vjp,
    structure=Movement(),
    view=True,
    linear=True,
)


@composite(sliding_window_view)
def sliding_windows(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    x, widths = as_array(x), as_shape(window_shape)
    sliding_window_view(np.broadcast_to(False, x.shape), widths, axis)  # For NumPy's errors.
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    for width, i in zip(widths, axes, strict=True):
        x = _windows(x, width=width, axis=i, writeable=bool(writeable) and x.device == "cpu")
    return x
