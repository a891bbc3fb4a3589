"""Loop nests that write expressions to memory, and their translation to the low-level form."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from npgrad.compiler.fusion.expressions import (
    Affine,
    Apply,
    Expression,
    Inside,
    Literal,
    Load,
    Position,
    Shape,
    Tensor,
    cost_of,
    literal,
    loads_in,
    rewritten,
)
from npgrad.compiler.native import elements
from npgrad.compiler.native.builder import Builder, Operand
from npgrad.compiler.native.elements import Complex, Element
from npgrad.compiler.native.llvm_memory import identity
from npgrad.compiler.native.program import Buffer, Instruction, Reason

BRANCH = Reason("a branch goes another way")


class Write(NamedTuple):
    """One side effect of each iteration of a loop nest.

    Attributes
    ----------
    op
        ``store``, one of the accumulations, or ``expect``, which is a guard and has no target.
    is_fresh
        Whether the accumulation ignores the old contents of its target, which is a whole tensor.
    """

    op: str
    target: Load | None
    value: Expression
    is_fresh: bool = False

    def rewritten(
        self, move: Callable[[Affine], Affine], place: Callable[[Load], Load] | None = None
    ) -> Write:
        value = rewritten(self.value, move, place)
        return Write(
            self.op, self.target and rewritten(self.target, move, place), value, self.is_fresh
        )


class Access(NamedTuple):
    load: Load
    op: str  # The ``op`` of a write, or "load".


@dataclass(eq=False)
class Nest:
    """A loop nest, with one loop for each axis of ``shape``. No axis has length 1.

    Attributes
    ----------
    kind
        Only ``"plain"`` nests are merged. A ``"product"`` keeps its own loops, a ``"scan"`` runs
        along the last axis, and an ``"ordered"`` nest may store to one address twice.
    epoch
        The iteration of an unrolled loop that the nest belongs to.
    """

    shape: Shape
    writes: tuple[Write, ...]
    kind: str = "plain"
    epoch: int = 0
    accesses: list[Access] = field(init=False)

    def __post_init__(self) -> None:
        self.accesses = accesses = []
        for write in self.writes:
            accesses += [Access(load, "load") for load in loads_in(write.value)]
            if (target := write.target) is not None:
                accesses += [Access(x, "load") for pick, _ in target.picks for x in loads_in(pick)]
                accesses.append(Access(target, write.op))

    @cached_property
    def cost(self) -> int:
        """The estimated cost of one iteration, in vector instructions."""
        return sum(cost_of(write.value) + 1 for write in self.writes)

    @property
    def work(self) -> float:
        """The estimated total cost, in vector instructions times elements."""
        scatters = sum(4 for access in self.accesses if access.load.picks)
        return math.prod(self.shape) * (0.5 if self.kind == "product" else self.cost + scatters)


def is_one_to_one(load: Load) -> bool:
    """Return whether each iteration has its own address.

    Only strides of 0 and index arrays count as repeats, so a read of overlapping windows passes
    too.
    """
    return not load.picks and all(load.at.strides)


def start_of(op: str, tensor: Tensor, is_final: bool) -> Literal:
    """Return the initial value of an accumulation.

    A final sum starts from 0.0 as in NumPy, which turns a total of -0.0 into 0.0.
    """
    kind = "f" if tensor.dtype.kind in "fc" else "b" if tensor.dtype.kind == "b" else "i"
    return literal(0 if op == "add_to" and is_final else identity(op, kind), tensor.dtype)


def filling(tensor: Any, size: int, value: Literal) -> Nest:
    shape = (size,) * (size > 1)
    return Nest(shape, (Write("store", Load(tensor, Affine(0, (1,) * len(shape))), value),))


class Argument(NamedTuple):
    """A placeholder for a tensor, in a loop nest that is not tied to particular memory.

    Attributes
    ----------
    number
        Its position among the arguments, or a negative number if it stays in registers.
    is_local
        Whether it holds only the current block, so that its addresses count from the block's start.
    """

    number: int
    dtype: Any
    is_local: bool = False


class Emitter:
    """Emits the body of a loop nest whose tensors are ``Argument`` placeholders.

    ``indices`` has the induction variable for each axis. ``local`` has the same indices, counted
    from the start of the current block.
    """

    def __init__(
        self,
        b: Builder,
        buffers: Sequence[Buffer],
        indices: Sequence[Instruction],
        local: Sequence[Instruction],
    ) -> None:
        self._b, self._buffers, self._indices, self._local = b, buffers, indices, local
        self._stored: dict[Load, Element] = {}
        self._values: dict[tuple[Expression, Instruction], Any] = {}
        self._read: set[Argument] = set()
        self._everywhere = b.constant(True)

    def write(self, write: Write) -> None:
        b, target, value = self._b, write.target, self._value(write.value, self._everywhere)
        if target is None:
            b.guard(value, BRANCH)
            return
        if target.tensor.number >= 0:
            buffer = self._buffers[target.tensor.number]
            elements.store(b, buffer, self._address(target, self._everywhere), value, write.op)
        if target.tensor in self._read:
            self._values = {}
        self._stored.pop(target, None)
        if write.op == "store":
            self._stored[target] = value

    def _sum(self, at: Affine, indices: Sequence[Instruction], width: int = 1) -> Instruction:
        b = self._b
        terms: list[Operand] = [
            b.op("mul", i, width * n) for i, n in zip(indices, at.strides, strict=True)
        ]
        return b.sum([*terms, width * at.offset])

    def _address(self, load: Load, where: Instruction) -> Instruction:
        b, width = self._b, self._buffers[load.tensor.number].width
        picks = [b.op("mul", self._value(x, where), width * stride) for x, stride in load.picks]
        return b.sum(
            [
                *picks,
                self._sum(load.at, self._local if load.tensor.is_local else self._indices, width),
            ]
        )

    def _value(self, x: Expression, where: Instruction) -> Any:
        if (x, where) not in self._values:
            self._values[x, where] = self._compute(x, where)
        return self._values[x, where]

    def _compute(self, x: Expression, where: Instruction) -> Any:
        b = self._b
        if isinstance(x, Literal):
            return elements.constant(b, x.value)
        if isinstance(x, Apply):
            return x.function(b, *[self._value(operand, where) for operand in x.operands])
        if isinstance(x, Position):
            return self._sum(x.at, self._indices)
        if isinstance(x, Inside):
            holds = self._everywhere
            for at, length in x.bounds:
                holds = b.op("and", holds, b.op("below", self._sum(at, self._indices), length))
            otherwise = self._value(x.otherwise, where)
            if holds.value is False:
                return otherwise
            return elements.select(
                b, holds, self._value(x.value, b.op("and", where, holds)), otherwise
            )
        self._read.add(x.tensor)
        if x in self._stored:
            return self._stored[x]
        buffer, address = self._buffers[x.tensor.number], self._address(x, where)
        if where is self._everywhere:
            return elements.load(b, buffer, address)
        parts = [b.load_if(buffer, b.op("add", address, i), where) for i in range(buffer.width)]
        return Complex(*parts) if len(parts) == 2 else parts[0]
