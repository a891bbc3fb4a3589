"""A section: the part of a trace that depends on some variables, which can be run again alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.graph import Equation, Var
from npgrad.core.levels import Level
from npgrad.core.tape import Tape
from npgrad.core.values import is_array, live_nodes, raw, snapshot, wrap


class Section:
    """Collects the equations that depend on some variables, while a trace records.

    Attributes
    ----------
    dependent : set of Var
        The variables that the section began with, and all that have been computed from them.
    operands : dict
        Describes the operands of each equation that reads a dependent variable. A dependent operand
        is described by the outer tapes that tracked it, and any other by its value.
    error_handling : dict
        The settings of ``np.errstate`` under which each of those equations ran.
    """

    def __init__(self, variables: Sequence[Var]) -> None:
        self.dependent = set(variables)
        self.operands: dict[Equation, list[Any]] = {}
        self.error_handling: dict[Equation, Any] = {}
        self._last_outer_rank = Tape().rank
        self._copies: dict[Var, Any] = {}

    def note(self, equation: Equation, operands: Sequence[Any], results: Sequence[Var]) -> None:
        """Note a new equation. ``results`` are its outputs, or those of the guards on them."""
        if not self.dependent.isdisjoint(equation.inputs):
            self.operands[equation] = list(map(self.described, equation.inputs, operands))
            self.error_handling[equation] = np.geterr()
            self.dependent.update(equation.outputs, results)

    def before_write(self, target: Var, data: Any, sources: Sequence[Var]) -> None:
        """Copy an independent array before a dependent value or index overwrites it."""
        if target not in self.dependent and not self.dependent.isdisjoint(sources):
            self._copy(target, data)

    def described(self, var: Var, x: Any) -> Any:
        """Return the outer tapes of a dependent value, or a copy of any other value."""
        nodes = tuple([n for n in live_nodes(x) if n.level.rank < self._last_outer_rank])
        if var in self.dependent:
            return frozenset[Level](node.level for node in nodes)
        data = self._copy(var, raw(x))
        return wrap(data, nodes) if nodes or is_array(data) and var.device != "cpu" else data

    def _copy(self, var: Var, data: Any) -> Any:
        if var not in self._copies:
            self._copies[var] = snapshot(data) if var.value is None else var.value
        return self._copies[var]

    def equations_among(self, equations: Sequence[Equation]) -> list[Equation]:
        """Select the equations that depend on the variables, with their guards."""
        return [each for each in equations if not self.dependent.isdisjoint(each.inputs)]
