"""A schedule: a graph whose equations are ordered, and grouped for the back ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from npgrad.compiler.ir.graph import Equation, Var


@dataclass(eq=False)
class Group:
    """Equations that run as native code. Its outputs are the results that something else reads."""

    members: list[Equation]
    inputs: list[Var]
    outputs: list[Var]

    @property
    def device(self) -> str:
        return next((y.device for y in self.members[-1].outputs), "cpu")


Unit = Equation | Group


@dataclass(frozen=True, eq=False)
class Schedule:
    """A graph as a sequence of units, each of which is one equation or one group."""

    inputs: list[Var]
    units: Sequence[Unit]
    outputs: list[Var]
