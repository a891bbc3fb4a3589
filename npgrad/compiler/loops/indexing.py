"""Translates subscripts of arrays. Each computed index is checked before memory is accessed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.loops import arrays, scalars
from npgrad.compiler.loops.arrays import Indices, Numeric, Reader
from npgrad.compiler.loops.translation import Translation
from npgrad.compiler.loops.values import Array, Constant, Number, Symbol, Tuple, Unsupported
from npgrad.compiler.native import elements
from npgrad.compiler.native.builder import difference
from npgrad.compiler.native.program import INT64, Buffer, Instruction

OUT_OF_RANGE = "an index is out of range"


def position(t: Translation, index: Instruction, length: Instruction) -> Instruction:
    """Convert an index that may be negative to a position, and guard that it is in range."""
    b, assumption = t.b, ("no negative index", t.b.site)
    if index.value is not None or assumption in t.hints:
        index = b.op("select", b.op("lt", index, 0), b.op("add", index, length), index)
        assumption = None  # type: ignore[assignment]
    t.guard(b.op("below", index, length), OUT_OF_RANGE, assumption)
    return index


class Span(NamedTuple):
    start: Instruction
    length: Instruction
    step: Instruction


def span(t: Translation, bounds: Sequence[Symbol], length: Instruction) -> Span:
    """Return the start, the length and the step that a slice selects from ``length`` elements."""
    b = t.b
    start, stop, step = (
        None if isinstance(x, Constant) and x.value is None else as_integer(t, x) for x in bounds
    )
    step = step or b.constant(1)
    if step.value is None:
        t.guard(b.op("lt", 0, step), "the step of a slice is not positive")
    t.guard(step.value != 0, "the step of a slice is 0")
    is_forward = step.value is None or step.value > 0
    assumption = "slice in range", t.b.site
    if start and stop and start.value is None and is_forward and assumption not in t.hints:
        width = difference(stop, start)
        if width is not None and width > 0 and step.value is not None:  # A window that slides.
            fits = b.op("and", b.op("le", 0, start), b.op("le", stop, length))
            t.guard(fits, "a slice reaches beyond the ends of its array or list", assumption)
            return Span(start, b.constant(-(-width // step.value)), step)
    low, high = (b.constant(0), length) if is_forward else (b.constant(-1), b.op("sub", length, 1))

    def clamped(x: Instruction) -> Instruction:
        from_end = b.op("max", b.op("add", x, length), low)
        return b.op(
            "select",
            b.op("lt", x, 0),
            from_end,
            x if x.value == 0 and is_forward else b.op("min", x, high),
        )

    first = clamped(start) if start else low if is_forward else high
    end = clamped(stop) if stop else high if is_forward else low
    gap = b.op("sub", end, first) if is_forward else b.op("sub", first, end)
    gap = gap if gap is length or (not start and not stop) else b.op("max", gap, 0)
    size = step if is_forward else b.constant(-step.value)
    count = gap if size.value == 1 else b.op("add", b.op("floordiv", b.op("sub", gap, 1), size), 1)
    return Span(first, count, step)


def as_integer(t: Translation, x: Symbol) -> Instruction:
    return scalars.as_index(t, arrays.scalar(t, x) if isinstance(x, Array) and not x.ndim else x)


class _Selection(NamedTuple):
    """The view that the slices and integers select, and the index arrays for some of its axes."""

    base: Array
    picks: dict[int, Array]
    is_element: bool
    are_adjacent: bool


def _select(t: Translation, a: Array, items: Sequence[Symbol]) -> _Selection:
    b = t.b
    items = [y for x in items for y in (true_positions(t, x) if _is_mask(x) else [x])]
    is_special = [isinstance(x, Constant) and (x.value is None or x.value is ...) for x in items]
    ellipses = sum(isinstance(x, Constant) and x.value is ... for x in items)
    free = a.ndim - is_special.count(False)
    if free < 0 or ellipses > 1:
        raise Unsupported("an array is given too many indices")
    offset, shape, strides, picks, axis = a.offset, [], [], {}, 0
    for x in items if ellipses else [*items, Constant(...)]:
        if isinstance(x, Constant) and x.value is None:
            shape.append(b.constant(1))
            strides.append(b.constant(0))
            continue
        if isinstance(x, Constant) and x.value is ...:
            shape += a.shape[axis : axis + free]
            strides += a.strides[axis : axis + free]
            axis += free
            continue
        length, stride = a.shape[axis], a.strides[axis]
        axis += 1
        if isinstance(x, Tuple) and x.kind is slice:
            start, count, step = span(t, x.items, length)
            offset = b.op("add", offset, b.op("mul", start, stride))
            shape.append(count)
            strides.append(b.op("mul", stride, step))
        elif isinstance(x, Array) and x.ndim:
            if x.dtype.kind not in "iu":
                raise Unsupported("an array of floats is used as an index")
            picks[len(shape)] = x
            shape.append(length)
            strides.append(stride)
        elif isinstance(x, Number | Array) and x.dtype.kind != "b":
            offset = b.op("add", offset, b.op("mul", position(t, as_integer(t, x), length), stride))
        else:
            raise Unsupported(
                "an array index is not an integer, a slice, an integer array or a mask"
            )
    advanced = [i for i, x in enumerate(items) if isinstance(x, Number | Array)]
    are_adjacent = not advanced or advanced[-1] - advanced[0] == len(advanced) - 1
    is_element = not shape and not ellipses
    return _Selection(arrays.view(a, offset, shape, strides), picks, is_element, are_adjacent)


def _is_mask(x: Symbol) -> bool:
    return isinstance(x, Array) and x.dtype.kind == "b" and x.ndim > 0


def _check_masks(t: Translation, a: Array, items: Sequence[Symbol]) -> None:
    used = [
        x.ndim if isinstance(x, Array) and _is_mask(x) else int(not isinstance(x, Constant))
        for x in items
    ]
    axis = 0
    for x, count in zip(items, used, strict=True):
        if isinstance(x, Array) and _is_mask(x):
            t.guard(axis + count <= a.ndim, OUT_OF_RANGE)
            for n, length in zip(x.shape, a.shape[axis:], strict=False):
                arrays.same_length(t, n, length)
        axis += a.ndim - sum(used) if isinstance(x, Constant) and x.value is ... else count


def true_positions(t: Translation, mask: Symbol) -> list[Array]:
    """Return the indices of the true elements, as ``np.nonzero`` does."""
    assert isinstance(mask, Array)
    b, count, size = t.b, Buffer(INT64), t.b.product(mask.shape)
    found = [arrays.allocate(t, INT64, [b.op("add", size, 1)]) for _ in mask.shape]
    b.store(count, 0, 0)
    with t.counted(size) as flat:
        indices = unravel(t, flat, mask.shape)
        for target, index in zip(found, indices, strict=True):
            b.store(target.buffer, b.load(count), index)
        is_set = scalars.truth(t, Reader(t, mask)(indices))
        b.store(count, 0, b.op("add", b.load(count), b.op("widen", is_set)))
    return [arrays.part_along(t, x, 0, 0, b.load(count)) for x in found]


def unravel(t: Translation, flat: Instruction, shape: Sequence[Instruction]) -> list[Instruction]:
    indices = []
    for n in shape[:0:-1]:
        indices.append(t.b.op("mod", flat, n))
        flat = t.b.op("floordiv", flat, n)
    return [flat, *indices[::-1]]


class _Gather:
    """The addresses that index arrays select."""

    def __init__(self, t: Translation, selection: _Selection) -> None:
        self._t, (self._base, picks, _, are_adjacent) = t, selection
        picked = arrays.broadcast_shape(t, list(picks.values()))
        self._readers = {}

        def wrapped(read: Any, length: Instruction, at: Sequence[Instruction]) -> Instruction:
            return _wrapped(t, read(at), length)

        for axis, x in picks.items():
            read, length = Reader(t, arrays.stored(x)), self._base.shape[axis]
            fixed = arrays.generate(t, INT64, x.shape, partial(wrapped, read, length))
            self._readers[axis] = Reader(t, arrays.stored(fixed), picked)
        rest = [n for axis, n in enumerate(self._base.shape) if axis not in picks]
        self._first = min(picks) if are_adjacent else 0
        self._end = self._first + len(picked)
        self.shape = (*rest[: self._first], *picked, *rest[self._first :])

    def address(self, indices: Indices) -> Instruction:
        picked = indices[self._first : self._end]
        rest = iter([*indices[: self._first], *indices[self._end :]])
        axes = range(self._base.ndim)
        own = [self._readers[i](picked) if i in self._readers else next(rest) for i in axes]
        return arrays.address(self._t, self._base, own)  # type: ignore[arg-type]


def _wrapped(t: Translation, index: elements.Element, length: Instruction) -> Instruction:
    assert isinstance(index, Instruction)
    index = t.b.op("select", t.b.op("lt", index, 0), t.b.op("add", index, length), index)
    t.guard(t.b.op("below", index, length), OUT_OF_RANGE)
    return index


def read(t: Translation, a: Array, items: Sequence[Symbol]) -> Numeric:
    _check_masks(t, a, items)
    selection = _select(t, a, items)
    if not selection.picks:
        return arrays.scalar(t, selection.base) if selection.is_element else selection.base
    gather = _Gather(t, selection)
    return arrays.stored(
        arrays.generate(t, a.dtype, gather.shape, lambda at: arrays.load(t, a, gather.address(at)))
    )


def write(
    t: Translation, a: Array, items: Sequence[Symbol], value: Numeric, op: str = "store"
) -> None:
    """Translate ``a[items] = value``, or ``np.add.at(a, items, value)`` if ``op="add_to"``."""
    b = t.b
    _check_masks(t, a, items)
    mask = items[0] if len(items) == 1 else None
    if isinstance(mask, Array) and _is_mask(mask) and mask.ndim == a.ndim and op == "store":
        if isinstance(value, Number):
            return _write_where(t, a, mask, value)
    selection = _select(t, a, items)
    if not selection.picks and op == "store":
        if selection.is_element and isinstance(value, Array) and value.ndim:
            raise Unsupported("it assigns an array to a single element")
        return arrays.assign(t, selection.base, value)
    gather = _Gather(t, selection) if selection.picks else None
    shape = gather.shape if gather else selection.base.shape
    source = arrays.separate_from(t, arrays.assignable(t, value, shape), shape, a, same=False)
    t.before_write(a)
    with b.kernel(shape, ordered=op == "store") as indices:
        at = gather.address(indices) if gather else arrays.address(t, selection.base, indices)
        elements.store(b, a.buffer, at, elements.convert(b, source(indices), a.dtype), op)


def _write_where(t: Translation, a: Array, mask: Array, value: Number) -> None:
    chosen, old = Reader(t, mask), Reader(t, a)
    new = elements.convert(t.b, value.x, a.dtype)

    def element(at: Indices) -> elements.Element:
        return elements.select(t.b, elements.truth(t.b, chosen(at)), new, old(at))

    arrays.assign(t, a, arrays.generate(t, np.dtype(a.dtype), a.shape, element, [chosen, old]))
