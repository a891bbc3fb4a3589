"""Turning part of a trace into a graph whose inputs are all the values that it reads."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from npgrad.compiler.ir.evaluate import evaluate
from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.guards import NOTES, expect_value
from npgrad.compiler.tracing.sections import Section
from npgrad.core.values import is_array, live_nodes, nodes_of, raw, wrap
from npgrad.solver_support.switches import matches


class ClosureConversion:
    """Turns each value that some equations read from outside their section into a graph input.

    Parameters
    ----------
    varying
        Variables whose values differ between solves, and so must not become constants.

    Attributes
    ----------
    shared
        The values that became inputs.
    origins
        The variable of each shared value in the original trace.
    """

    def __init__(
        self, section: Section, equations: Sequence[Equation], varying: Container[Var] = ()
    ) -> None:
        self._section, self._inputs, self._varying = section, dict[Any, Var](), varying
        self.shared: list[Any] = []
        self.origins: list[Var] = []
        self._equations: list[Equation] = []
        for equation in equations:
            if equation.op is expect_value and equation.inputs[0].dtype != bool:
                self._compare(equation.inputs[0], equation.options["value"])
            elif equation.op not in NOTES:
                self._equations.append(self._converted(equation))

    def _compare(self, var: Var, value: Any) -> None:
        """Guard that ``var`` equals a new input, so that all values of it can share one body."""
        holds = np.ones(var.shape, bool)[()]
        inputs, out = (var, self._input(Var.constant(value), value)), Var.like(holds)
        self._equations.append(Equation(matches, inputs, {}, (out,)))
        self._equations.append(Equation(expect_value, (out,), {"value": holds}, ()))

    def _converted(self, old: Equation) -> Equation:
        dependent = self._section.dependent
        if dependent.issuperset(old.inputs):
            return old
        inputs = []
        for slot, (var, x) in enumerate(zip(old.inputs, self._section.operands[old], strict=True)):
            if var not in dependent:
                is_exponent = old.op.ufunc is np.power and slot
                if is_exponent and var not in self._varying and _is_simple_exponent(x):
                    # The rules of a power have special cases for constant exponents.
                    var = Var.constant(x)
                else:
                    var = self._input(var, x, is_dense=old.op.is_contraction)
            inputs.append(var)
        return Equation(old.op, tuple(inputs), old.options, old.outputs, old.site)

    def _input(self, var: Var, x: Any, is_dense: bool = False) -> Var:
        # A trace merges equal constants into one variable, though they may have different nodes.
        key = var, nodes_of(x), is_dense
        if key not in self._inputs:
            self._inputs[key] = var.fresh()
            self.shared.append(_materialized(x) if is_dense else x)
            self.origins.append(var)
        return self._inputs[key]

    def output(self, var: Var, y: Any) -> Var:
        section = self._section
        return var if var in section.dependent else self._input(var, section.described(var, y))

    def graph(self, arguments: list[Var], outputs: list[Var]) -> Graph:
        return Graph([*self._inputs.values(), *arguments], self._equations, outputs)


def _is_simple_exponent(x: Any) -> bool:
    return type(x) in (int, float) and abs(x) < 100 and 2 * x % 1 == 0


def _materialized(x: Any) -> Any:
    """Copy a broadcast array, since BLAS cannot read one."""
    if not (is_array(raw(x)) and 0 in raw(x).strides):
        return x
    return wrap(raw(x).copy(), nodes_of(x)) if nodes_of(x) else raw(x).copy()


class Prologue:
    """The part of a callback that depends on the values that vary between solves, not on the point.

    Parameters
    ----------
    section
        Everything that depends on the varying inputs or on the point.
    equations
        The equations of the section that do not depend on the point.
    origins
        The variables that the rest of the callback reads.

    Attributes
    ----------
    captured
        The values that the equations read besides the inputs. The graph takes these first.
    """

    def __init__(
        self, section: Section, equations: Sequence[Equation], inputs: list[Var], origins: list[Var]
    ) -> None:
        converter = ClosureConversion(section, equations)
        self._positions = [i for i, var in enumerate(origins) if var in section.dependent]
        self.graph = converter.graph(inputs, [origins[i] for i in self._positions])
        self.captured = converter.shared

    def updated(self, shared: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """Return a branch's shared values for new ``inputs``. Raise if those fail a guard."""
        graph, result, arguments = self.graph, list(shared), [*self.captured, *inputs]
        if graph.equations:
            outputs = [y if live_nodes(y) else raw(y) for y in evaluate(graph, arguments)]
        else:  # The usual case, which needs no evaluation: the inputs are only passed on.
            outputs = [arguments[graph.inputs.index(var)] for var in graph.outputs]
        for position, y in zip(self._positions, outputs, strict=True):
            result[position] = _materialized(y)
        return result
