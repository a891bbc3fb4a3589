"""Operations on arrays that are lazy expressions, and the loop nests that store some of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.compiler.fusion.expressions import (
    Affine,
    Apply,
    Array,
    DType,
    Load,
    Shape,
    Tensor,
    dense,
    literal,
    loads_in,
    order_of,
)
from npgrad.compiler.fusion.functions import Elementwise, elementwise
from npgrad.compiler.fusion.nests import Nest, Write
from npgrad.compiler.native import elements
from npgrad.compiler.native.loop_order import MAX_SHUFFLED_STEP
from npgrad.compiler.native.program import BOOL
from npgrad.core.primitive import PRIMITIVES

Operand = Array | float
_LONG_AXIS = 16


def number(value: Any, dtype: DType) -> Array:
    return Array((), dtype, literal(value, dtype))


def allocate(shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Array:
    return Array(shape, dtype, Load(Tensor(dtype, math.prod(shape)), dense(shape, order)))


def load_of(a: Array) -> Load:
    """Return the ``Load`` of an array that is stored in memory."""
    assert type(a.element) is Load
    return a.element


def best_order(a: Array) -> list[int]:
    """Choose the order of the axes in which to store an expression, slowest first.

    It follows the arrays that the expression reads, unless another order vectorises better.
    """
    axes = [axis for axis, n in enumerate(a.shape) if n != 1]
    if len(axes) < 2:
        return list(range(len(a.shape)))
    varying = [x for x in loads_in(a.element) if any(x.at.strides)]
    full = [x for x in varying if all(x.at.strides[axis] for axis in axes) and not x.picks]
    order = [axis for axis in order_of(full[0].at) if axis in axes] if full else axes
    is_flat = all(x.at.strides == dense(a.shape, order).strides for x in varying)
    if a.shape[order[-1]] <= MAX_SHUFFLED_STEP and a.shape[order[-2]] >= _LONG_AXIS and not is_flat:
        order[-2:] = order[-1], order[-2]  # The long axis will be vectorised.
    return [axis for axis, n in enumerate(a.shape) if n == 1] + order


class Arrays:
    """Builds array expressions, and collects the loop nests that store them in execution order."""

    def __init__(self, fuses: bool) -> None:
        self.nests: list[Nest] = []
        self.fuses, self.epoch = fuses, 0
        self._copies: dict[tuple[Array, Affine], Array] = {}

    def run(self, shape: Shape, writes: Sequence[Write], kind: str = "plain") -> None:
        """Append a loop nest that makes some writes, dropping its axes of length 1."""
        if 1 in shape:
            axes = [axis for axis, n in enumerate(shape) if n != 1]
            shape = tuple([shape[axis] for axis in axes])

            def squeezed(at: Affine) -> Affine:
                return Affine(at.offset, tuple([at.strides[axis] for axis in axes]))

            writes = [write.rewritten(squeezed) for write in writes]
        self.nests.append(Nest(shape, tuple(writes), kind, self.epoch))

    def forget_copies(self) -> None:
        """Clear the cache of stored copies, because some memory is about to change."""
        self._copies.clear()

    def assign(self, target: Array, value: Array, op: str = "store") -> None:
        self.run(target.shape, [Write(op, load_of(target), value.element)])

    def copy(self, a: Array, order: Sequence[int] | None = None) -> Array:
        """Store an array in a new tensor."""
        result = allocate(a.shape, a.dtype, best_order(a) if order is None else order)
        self.assign(result, a)
        return result

    def arranged(self, a: Array, order: Sequence[int]) -> Array:
        """Return an array as a whole tensor with its axes in ``order``, which others may share."""
        layout = dense(a.shape, order)
        if a.whole_tensor is not None and load_of(a).at == layout:
            return a
        if not self.fuses:
            return self.copy(a, order)
        if (a, layout) not in self._copies:
            self._copies[a, layout] = self.copy(a, order)
        return self._copies[a, layout]

    def stored(self, a: Array) -> Array:
        """Store an array unless it is a view of memory or a number.

        Use it before repeated reads.
        """
        return a if a.is_stored else self.arranged(a, best_order(a))

    def in_memory(self, a: Array) -> Array:
        """Store an array unless it is already a view of memory. A number is stored too."""
        return a if a.is_stored and type(a.element) is Load else self.arranged(a, best_order(a))

    def broadcast(self, a: Array, shape: Shape) -> Array:
        if a.shape == shape:
            return a
        return (self.stored(a) if math.prod(shape) > a.size else a).broadcast(shape)

    def reshape(self, a: Array, shape: Shape) -> Array:
        result = a.reshaped(shape) or self.arranged(a, range(len(a.shape))).reshaped(shape)
        assert result is not None
        return result

    def apply(self, function: Elementwise, operands: Sequence[Array]) -> Array:
        shapes = {x.shape for x in operands}
        shape = shapes.pop() if len(shapes) == 1 else broadcast_shapes(*shapes)
        parts = tuple([self.broadcast(x, shape).element for x in operands])
        result = Array(shape, function.dtype, Apply(function, parts))
        # A function with guards is stored at once, so that they run for exactly these elements.
        return self.copy(result) if function.may_stop else result

    def convert(self, a: Array, dtype: DType) -> Array:
        if a.dtype == dtype:
            return a
        function = elementwise("astype", (a.dtype,), (a.dtype,), dtype, False)
        assert function is not None
        return self.apply(function, [a])

    def compute(self, name: str, *operands: Operand) -> Array:
        """Apply a ufunc or ``np.where``, given the name of its primitive."""
        given = [x.dtype if isinstance(x, Array) else type(x) for x in operands]
        ufunc = PRIMITIVES[name].ufunc
        if ufunc is not None:
            dtype = ufunc.resolve_dtypes((*given, None))[-1]
        else:
            dtype = np.result_type(*[x.dtype if isinstance(x, Array) else x for x in operands[1:]])
        dtypes = tuple(elements.operand_dtypes(PRIMITIVES[name], given, dtype))
        arrays = [
            x if isinstance(x, Array) else number(x, to)
            for x, to in zip(operands, dtypes, strict=True)
        ]
        function = elementwise(name, tuple([x.dtype for x in arrays]), dtypes, dtype, False)
        assert function is not None
        return self.apply(function, arrays)

    def expect(self, holds: Array) -> None:
        assert holds.dtype == BOOL
        self.run(holds.shape, [Write("expect", None, holds.element)])


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Broadcast shapes that are known to be compatible."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple([next((n for n in lengths if n != 1), 1) for lengths in zip(*padded, strict=True)])
