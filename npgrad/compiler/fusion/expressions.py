"""Represents an array as an expression for its element, so that a view is only index arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from npgrad.compiler.native.builder import Builder

Shape = tuple[int, ...]
DType = np.dtype[Any]


@dataclass(eq=False, slots=True)
class Tensor:
    """A flat region of memory.

    Attributes
    ----------
    size
        The number of elements.
    contents
        The data, if the tensor is a constant.
    is_temporary
        Whether only the loop nests of one group use it.
    """

    dtype: DType
    size: int
    contents: Any = None
    is_temporary: bool = True
    is_writable: bool = True

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Affine(NamedTuple):
    """An affine function of the indices: ``offset`` plus the sum of each index times its stride."""

    offset: int
    strides: Shape

    def after(self, indices: Sequence[Affine], rank: int) -> Affine:
        """Substitute for each index an affine function of ``rank`` new indices."""
        offset, strides = self.offset, [0] * rank
        for factor, index in zip(self.strides, indices, strict=True):
            if factor:
                offset += factor * index.offset
                for axis, stride in enumerate(index.strides):
                    strides[axis] += factor * stride
        return Affine(offset, tuple(strides))

    def reshaped(self, old: Shape, new: Shape) -> Affine | None:
        """Return this function after a reshape in C order, or ``None`` if it is not affine."""
        runs: list[list[int]] = []  # The lengths and strides after merging contiguous axes.
        for n, stride in zip(old, self.strides, strict=True):
            if n != 1 and runs and runs[-1][1] == n * stride:
                runs[-1] = [runs[-1][0] * n, stride]
            elif n != 1:
                runs.append([n, stride])
        strides = [0] * len(new)
        for axis in (axis for axis in reversed(range(len(new))) if new[axis] != 1):
            left, strides[axis] = runs.pop()
            if left % new[axis]:
                return None
            if left > new[axis]:
                runs.append([left // new[axis], strides[axis] * new[axis]])
        return Affine(self.offset, tuple(strides))


class Function(Protocol):
    """A hashable callable that emits the instructions for a value, given those of its operands."""

    @property
    def cost(self) -> int: ...

    def __call__(self, b: Builder, *operands: Any) -> Any: ...


class Load(NamedTuple):
    """An element of a tensor.

    ``picks`` implement index arrays: each adds a computed position times a stride to the address.
    """

    tensor: Any
    at: Affine
    picks: tuple[tuple[Expression, int], ...] = ()


class Apply(NamedTuple):
    function: Function
    operands: tuple[Expression, ...]


class Position(NamedTuple):
    at: Affine


class Inside(NamedTuple):
    """``value`` where ``0 <= position < length`` for each bound, and ``otherwise`` elsewhere.

    Outside the bounds, the loads of ``value`` are not executed.
    """

    bounds: tuple[tuple[Affine, int], ...]
    value: Expression
    otherwise: Expression


class Literal(NamedTuple):
    value: Any
    text: str  # The repr, which distinguishes equal values such as 0.0 and -0.0.


Expression = Load | Apply | Position | Inside | Literal


def literal(value: Any, dtype: DType) -> Literal:
    with np.errstate(all="ignore"):
        number = np.asarray(value).astype(dtype).item()
    return Literal(number, repr(number))


def walk(x: Expression) -> Iterator[Expression]:
    """Yield an expression and all its subexpressions."""
    todo = [x]
    while todo:
        yield (x := todo.pop())
        if type(x) is Apply:
            todo += x.operands
        elif type(x) is Inside:
            todo += x.value, x.otherwise
        elif type(x) is Load and x.picks:
            todo += [position for position, _ in x.picks]


def loads_in(x: Expression) -> list[Load]:
    return [part for part in walk(x) if type(part) is Load]


def affines_in(x: Expression) -> Iterator[Affine]:
    for part in walk(x):
        if type(part) is Load or type(part) is Position:
            yield part.at
        elif type(part) is Inside:
            yield from (at for at, _ in part.bounds)


def cost_of(x: Expression) -> int:
    """Estimate the cost of an expression, in vector instructions."""
    return sum(
        part.function.cost
        if type(part) is Apply
        else 3
        if type(part) is Inside
        else type(part) is Load
        for part in walk(x)
    )


def rewritten(
    x: Any, move: Callable[[Affine], Affine], place: Callable[[Load], Load] | None = None
) -> Any:
    """Apply ``move`` to each affine function in an expression, and then ``place`` to each load."""
    kind = type(x)
    if kind is Load:
        picks = x.picks and tuple([(rewritten(p, move, place), stride) for p, stride in x.picks])
        load = Load(x.tensor, move(x.at), picks)
        return place(load) if place else load
    if kind is Apply:
        return Apply(x.function, tuple([rewritten(each, move, place) for each in x.operands]))
    if kind is Inside:
        bounds = tuple([(move(at), length) for at, length in x.bounds])
        return Inside(bounds, rewritten(x.value, move, place), rewritten(x.otherwise, move, place))
    return Position(move(x.at)) if kind is Position else x


def along(axis: int, rank: int, step: int = 1, start: int = 0) -> Affine:
    """Return the function ``start + step * index[axis]`` of ``rank`` indices."""
    return Affine(start, (0,) * axis + (step,) + (0,) * (rank - axis - 1))


def dense(shape: Shape, order: Sequence[int] | None = None) -> Affine:
    """Return the addresses of a contiguous array whose axes are in ``order``, slowest first."""
    strides, size = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = size if shape[axis] != 1 else 0
        size *= shape[axis]
    return Affine(0, tuple(strides))


def order_of(at: Affine) -> list[int]:
    """Return the axes in order of decreasing absolute stride."""
    return sorted(range(len(at.strides)), key=lambda axis: -abs(at.strides[axis]))


class Array(NamedTuple):
    shape: Shape
    dtype: DType
    element: Expression

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_stored(self) -> bool:
        """Whether the array is a view of memory, or a single number."""
        element = self.element
        return type(element) is Literal or (type(element) is Load and not element.picks)

    @property
    def whole_tensor(self) -> Tensor | None:
        """The tensor that the array covers, with each element exactly once, or else ``None``."""
        x = self.element
        if type(x) is not Load or x.picks or x.tensor.size != self.size:
            return None
        is_whole = x.at == dense(self.shape, order_of(x.at)) and x.tensor.dtype == self.dtype
        return x.tensor if is_whole else None

    def view(self, shape: Shape, indices: Sequence[Affine]) -> Array:
        """Return a view with another shape. ``indices`` gives each old index from the new ones."""
        rank, ones = len(shape), [axis for axis, n in enumerate(shape) if n == 1]

        def move(at: Affine) -> Affine:
            at = at.after(indices, rank)
            if ones:
                return Affine(
                    at.offset, tuple([s * (n != 1) for s, n in zip(at.strides, shape, strict=True)])
                )
            return at

        return Array(shape, self.dtype, rewritten(self.element, move))

    def transposed(self, axes: Sequence[int]) -> Array:
        places = sorted(range(len(axes)), key=axes.__getitem__)
        return self.view(
            tuple([self.shape[i] for i in axes]), [along(i, len(axes)) for i in places]
        )

    def broadcast(self, shape: Shape) -> Array:
        if shape == self.shape:
            return self
        rank, extra = len(shape), len(shape) - len(self.shape)
        return self.view(
            shape, [along(extra + i, rank, int(n != 1)) for i, n in enumerate(self.shape)]
        )

    def reshaped(self, shape: Shape) -> Array | None:
        """Return a reshaped view, or ``None`` if reshaping needs a copy."""
        moved: Any = {at: at.reshaped(self.shape, shape) for at in affines_in(self.element)}
        if None in moved.values():
            return None
        return Array(shape, self.dtype, rewritten(self.element, moved.__getitem__))
