"""Expresses views, gathers and writes as index arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.fusion.arrays import Arrays, allocate, broadcast_shapes, load_of, number
from npgrad.compiler.fusion.expressions import (
    Affine,
    Apply,
    Array,
    Inside,
    Load,
    Shape,
    Tensor,
    along,
    dense,
    loads_in,
)
from npgrad.compiler.fusion.functions import CheckedIndex
from npgrad.compiler.native.program import INT64, SMALL
from npgrad.core.region import SLOT, Region

_MAX_JOINED = 3  # A concatenation of more pieces stores them one by one.


class Selection(NamedTuple):
    """The view that the basic part of an index selects, before index arrays are applied.

    Attributes
    ----------
    indices
        The index along each axis of the original array, as a function of the view's indices.
    picked
        The axes of the view that the index arrays apply to.
    first
        The position in the result at which the axes of the index arrays go.
    """

    shape: Shape
    indices: list[Affine]
    picked: list[int]
    first: int


def select(shape: Shape, index: Sequence[Any]) -> Selection:
    """Resolve the basic part of an index. Each ``SLOT`` in it stands for an array of integers."""
    spare = len(shape) - sum(item is not None and item is not ... for item in index)
    advanced = [i for i, item in enumerate(index) if item is SLOT or type(item) is int]
    lengths: list[int] = []
    sources: list[tuple[int, int, int]] = []  # For each old axis: its new axis, step and start.
    picked, first = [], 0
    for i, item in enumerate(index if ... in index else (*index, ...)):
        if advanced and i == advanced[0] and advanced[-1] - i == len(advanced) - 1:
            first = len(lengths)
        if item is None:
            lengths.append(1)
        elif type(item) is int:
            sources.append((-1, 0, item % shape[len(sources)]))
        else:
            picked += [len(lengths)] * (item is SLOT)
            for _ in range(spare if item is ... else 1):
                positions = range(shape[len(sources)])[item if type(item) is slice else slice(None)]
                is_whole = len(positions) == shape[len(sources)]
                sources.append((len(lengths), positions.step, positions.start))
                lengths.append(shape[len(sources) - 1] if is_whole else len(positions))
    rank = len(lengths)
    indices = [
        along(axis, rank, step, start) if axis >= 0 else Affine(start, (0,) * rank)
        for axis, step, start in sources
    ]
    return Selection(tuple(lengths), indices, picked, first)


def frame(arrays: Arrays, a: Array, region: Region) -> Array:
    """Return the view of ``a`` to which the index of a region applies."""
    window = region.window
    if window is None:
        return a
    size, tensor = window.itemsize, load_of(arrays.arranged(a, window.order)).tensor
    strides = [
        step // size * (n != 1) for n, step in zip(window.shape, window.strides, strict=True)
    ]
    return Array(window.shape, a.dtype, Load(tensor, Affine(window.offset // size, tuple(strides))))


def part(arrays: Arrays, a: Array, index: Sequence[Any], given: Sequence[Array]) -> Array:
    """Return ``a[index]``. If index arrays are ``given``, ``a`` has to be stored in memory."""
    selection = select(a.shape, index)
    base = a.view(selection.shape, selection.indices)
    if not given:
        return base
    load, picked, first = (
        load_of(base),
        broadcast_shapes(*[x.shape for x in given]),
        selection.first,
    )
    rest = [axis for axis in range(len(base.shape)) if axis not in selection.picked]
    lengths, strides = [base.shape[i] for i in rest], [load.at.strides[i] for i in rest]
    shape = (*lengths[:first], *picked, *lengths[first:])
    at = Affine(load.at.offset, (*strides[:first], *[0] * len(picked), *strides[first:]))
    picks = []
    for axis, x in zip(selection.picked, given, strict=True):
        checked = Array(x.shape, INT64, Apply(CheckedIndex(base.shape[axis]), (x.element,)))
        positions = arrays.stored(checked).broadcast(picked)
        spread = positions.view(shape, [along(first + i, len(shape)) for i in range(len(picked))])
        picks.append((spread.element, load.at.strides[axis]))
    return Array(shape, a.dtype, Load(load.tensor, at, tuple(picks)))


def constant_array(value: Any) -> Array:
    """Wrap a number, or an array on any device, in a constant tensor."""
    value = (
        value
        if hasattr(value, "strides") and not isinstance(value, np.generic)
        else np.array(value)
    )
    if type(value) is np.ndarray and not has_whole_strides(value):
        value = value.copy()
    return strided(Tensor(value.dtype, value.size, value, False, False), value.shape, value.strides)


def has_whole_strides(x: Any) -> bool:
    return bool(x.flags.aligned) and not any(step % x.itemsize for step in x.strides)


def strided(tensor: Tensor, shape: Shape, strides: Shape) -> Array:
    """Return a view of an input or constant tensor, given its strides in bytes.

    Address 0 is the view's first element.
    """
    steps = [
        step // tensor.dtype.itemsize * (n != 1) for n, step in zip(shape, strides, strict=True)
    ]
    return Array(shape, tensor.dtype, Load(tensor, Affine(0, tuple(steps))))


def fitted(arrays: Arrays, value: Array, shape: Shape) -> Array:
    """Broadcast an assigned value to a shape. The value may have extra leading axes of length 1."""
    if len(value.shape) > len(shape):
        value = arrays.reshape(value, value.shape[len(value.shape) - len(shape) :])
    return arrays.broadcast(value, shape)


class Box(NamedTuple):
    """A rectangular block of an array.

    Attributes
    ----------
    bounds
        The block's position, in the form that ``Inside`` takes.
    indices
        The block's indices, as functions of the array's indices.
    """

    bounds: tuple[tuple[Affine, int], ...]
    indices: list[Affine]


def find_box(shape: Shape, region: Region) -> tuple[Shape, Box] | None:
    """Return the shape and the box of a region, or ``None`` unless it is a large rectangular block.

    The region must have no index arrays.
    """
    order = region.window.order if region.window else range(len(shape))
    whole = allocate(shape, np.dtype(bool), order)
    selected = part(Arrays(False), frame(Arrays(False), whole, region), region.index, ())
    if selected.size != whole.size and (2 * selected.size < whole.size or whole.size <= SMALL):
        return None
    at, steps, rank = load_of(selected).at, load_of(whole).at.strides, len(shape)
    starts = [at.offset // step % n if step else 0 for n, step in zip(shape, steps, strict=True)]
    lengths, indices = [1] * rank, []
    for n, step in zip(selected.shape, at.strides, strict=True):
        if n == 1:
            indices.append(Affine(0, (0,) * rank))
            continue
        axis = steps.index(step) if step and step in steps else -1
        if axis < 0 or lengths[axis] != 1 or starts[axis] + n > shape[axis]:
            return None
        lengths[axis] = n
        indices.append(along(axis, rank, 1, -starts[axis]))
    bounds = [(along(i, rank, 1, -starts[i]), n) for i, n in enumerate(lengths) if n != shape[i]]
    return selected.shape, Box(tuple(bounds), indices)


def placed(value: Array, box: Box, otherwise: Array) -> Array:
    """Return the array that is ``value`` inside a box, and ``otherwise`` outside it."""
    inside = value.view(otherwise.shape, box.indices).element
    return otherwise._replace(
        element=Inside(box.bounds, inside, otherwise.element) if box.bounds else inside
    )


def concatenate(arrays: Arrays, pieces: Sequence[Array], axis: int, shape: Shape) -> Array:
    """Concatenate pieces of one dtype. A few large pieces stay an expression, without a copy."""
    rank, start, dtype = len(shape), 0, pieces[0].dtype
    is_lazy = arrays.fuses and len(pieces) <= _MAX_JOINED and math.prod(shape) > SMALL
    result = number(0, dtype).broadcast(shape) if is_lazy else allocate(shape, dtype)
    for piece in pieces:
        n, shift = piece.shape[axis], -start if is_lazy else start
        indices = [along(i, rank, 1, shift * (i == axis)) for i in range(rank)]
        if is_lazy:
            result = placed(piece, Box(((indices[axis], n),), indices), result)
        else:
            arrays.assign(result.view(piece.shape, indices), piece)
        start += n
    return result


def diagonal(a: Array, offset: int, shape: Shape) -> Array:
    """Return a diagonal of the last two axes, as a view."""
    rank = len(shape)
    last = [along(rank - 1, rank, 1, max(start, 0)) for start in (-offset, offset)]
    return a.view(shape, [*(along(i, rank) for i in range(rank - 1)), *last])


def reads(a: Array, tensor: Tensor) -> bool:
    return any(load.tensor is tensor for load in loads_in(a.element))


def is_laid_out(a: Array, order: Sequence[int]) -> bool:
    return a.whole_tensor is not None and load_of(a).at == dense(a.shape, order)
