"""A graph whose equations are ordered, and grouped for the back ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from npgrad.compiler.ir.graph import Equation, Var
from npgrad.core.structures import Reduction


@dataclass(eq=False)
class Group:
    """Equations that run as one. Its outputs are the results that something else reads."""

    shape: tuple[int, ...] | None  # The index space of a kernel; ``None`` for the interpreter.
    members: list[Equation]
    inputs: list[Var]
    outputs: list[Var]

    def __post_init__(self) -> None:
        members = () if self.shape is None else self.members
        self.reductions = {e.out: e for e in members if isinstance(e.op.structure, Reduction)}

    @property
    def space(self) -> tuple[int, ...]:
        """The index space of a kernel."""
        assert self.shape is not None
        return self.shape

    @property
    def device(self) -> str:
        return self.members[0].out.device

    def axis_order(self) -> list[int]:
        """The order in which most of its full-sized arrays lay in memory."""
        full = [x for x in self.inputs + self.outputs if x.shape == self.shape and all(x.strides)]
        orders = [x.axis_order() for x in full] or [list(range(len(self.space)))]
        return max(orders, key=orders.count)


Unit = Equation | Group


@dataclass(frozen=True, eq=False)
class Schedule:
    """A graph as the units in which it runs."""

    inputs: list[Var]
    units: Sequence[Unit]
    outputs: list[Var]
