"""Lowers sums, extrema, cumulative sums and searches to loop nests."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from npgrad.compiler.fusion.arrays import Arrays, allocate, best_order, load_of, number
from npgrad.compiler.fusion.expressions import (
    Apply,
    Array,
    DType,
    Load,
    Position,
    dense,
)
from npgrad.compiler.fusion.functions import Running
from npgrad.compiler.fusion.nests import Write
from npgrad.compiler.native.program import BOOL, INT64
from npgrad.core.summation import wide

# The accumulation behind each primitive that combines the elements of a reduction.
ACCUMULATIONS = {
    "np.add": "add_to", "np.maximum": "max_to", "np.minimum": "min_to", "np.logical_or": "max_to",
    "np.logical_and": "min_to",
}  # fmt: skip
_SHORT_SUM = 16  # A float32 sum of up to this many terms needs no wider accumulator.


def reduce(arrays: Arrays, op: str, a: Array, axes: Sequence[int], dtype: DType) -> Array:
    """Reduce an array over some axes, which are kept with length 1."""
    shape = tuple([1 if axis in axes else n for axis, n in enumerate(a.shape)])
    a, count, total = arrays.convert(a, dtype), a.size // math.prod(shape), dtype
    if count == 1:
        return arrays.compute("np.add", a, 0) if op == "add_to" and dtype.kind == "f" else a
    if dtype.kind in "iu":
        total = INT64
    elif op == "add_to" and count > _SHORT_SUM:
        total = wide(dtype)
    result = allocate(shape, total, best_order(a))
    target = load_of(result.broadcast(a.shape))
    arrays.run(a.shape, [Write(op, target, arrays.convert(a, total).element, is_fresh=True)])
    return arrays.convert(result, dtype)


def position_of_extremum(arrays: Arrays, op: str, a: Array, axes: Sequence[int]) -> Array:
    """Return the position of the first extremum, or of the first NaN, as ``np.argmax`` does."""
    a = arrays.stored(a)
    wins = arrays.compute("np.equal", a, reduce(arrays, op, a, axes, a.dtype))
    if a.dtype.kind == "f":
        wins = arrays.compute("np.logical_or", wins, arrays.compute("np.isnan", a))
    reduced = tuple([n if axis in axes else 1 for axis, n in enumerate(a.shape)])
    places = Array(a.shape, INT64, Position(dense(reduced)))
    return reduce(arrays, "min_to", arrays.compute("np.where", wins, places, a.size), axes, INT64)


def norm(arrays: Arrays, a: Array, axes: Sequence[int]) -> Array:
    squares = arrays.compute("np.square", a)
    return arrays.compute("np.sqrt", reduce(arrays, "add_to", squares, axes, a.dtype))


def scan(arrays: Arrays, name: str, a: Array, axis: int) -> Array:
    """Return the cumulative sums or products along an axis."""
    if a.shape[axis] == 1:
        return a
    result = allocate(a.shape, a.dtype, best_order(a))
    order = [*(i for i in range(len(a.shape)) if i != axis), axis]
    terms, target = a.transposed(order), result.transposed(order)
    totals = Apply(Running(name, a.dtype), (terms.element,))
    arrays.run(terms.shape, [Write("store", load_of(target), totals)], "scan")
    return result


def search(arrays: Arrays, knots: Array, x: Array, side: str) -> Array:
    """Lower ``np.searchsorted`` to a branchless binary search. NaN sorts after every number."""
    dtype, [length] = np.result_type(knots.dtype, x.dtype), knots.shape
    x, table = arrays.stored(arrays.convert(x, dtype)), load_of(arrays.in_memory(knots))
    compute, count = arrays.compute, number(0, INT64).broadcast(x.shape)

    def is_less(a: Array, b: Array) -> Array:
        if dtype.kind != "f":
            return compute("np.less", a, b)
        is_number = compute("np.equal", a, a)
        return compute(
            "np.logical_and", is_number, compute("np.logical_not", compute("np.less_equal", b, a))
        )

    def is_before(position: Array) -> Array:
        at = table.at._replace(strides=(0,) * len(x.shape))
        load = Load(table.tensor, at, ((position.element, table.at.strides[0]),))
        knot = arrays.copy(arrays.convert(Array(x.shape, knots.dtype, load), dtype))
        found = is_less(knot, x) if side == "left" else compute("np.logical_not", is_less(x, knot))
        assert found.dtype == BOOL
        return found

    while length > 1:
        half = length // 2
        middle = compute("np.add", count, half)
        count, length = (
            arrays.copy(compute("np.where", is_before(middle), middle, count)),
            length - half,
        )
    return compute("np.add", count, is_before(count))
