"""Describes a graph as lines of text, and as the boxes of a drawing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from npgrad.compiler.ir.drawing import Box
from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.guards import NOTES


def operations(graph: Graph) -> list[Equation]:
    """Return the equations that compute or check something, which excludes notes."""
    return [equation for equation in graph.equations if equation.op not in NOTES]


class Listing:
    """Gives the variables of a graph their names, in the order in which they appear."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._names = {var: f"x{i}" for i, var in enumerate(graph.inputs)}
        self._count = len(self._names)
        for equation in operations(graph):
            self._name_constants(equation.inputs)
            for var in equation.outputs:
                self._names[var] = f"v{self._count}"
                self._count += 1
            self._count += not equation.outputs
        self._name_constants(graph.outputs)
        self._shows_devices = any(var.device != "cpu" for var in self._names)

    def _name_constants(self, variables: Sequence[Var]) -> None:
        for var in variables:
            if var not in self._names:
                self._names[var] = f"c{self._count}" if var.is_array else str(var.value)
                self._count += 1

    def _type(self, var: Var) -> str:
        return f"{var.dtype}{list(var.shape)}" + f" on {var.device}" * self._shows_devices

    def _declare(self, variables: Sequence[Var]) -> str:
        return ", ".join(f"{self._names[var]}: {self._type(var)}" for var in variables)

    def header(self) -> str:
        return f"graph({self._declare(self._graph.inputs)})"

    def lines(self) -> Iterator[str]:
        declared: set[Var] = set()

        def constants(variables: Sequence[Var]) -> Iterator[str]:
            for var in variables:
                if var.value is not None and var.is_array and var not in declared:
                    declared.add(var)
                    yield f"  {self._declare([var])} = constant"

        yield f"{self.header()}:"
        for equation in operations(self._graph):
            yield from constants(equation.inputs)
            arguments = [*(self._names[var] for var in equation.inputs), *_options(equation)]
            target = f"{self._declare(equation.outputs)} = " if equation.outputs else ""
            yield f"  {target}{equation.op.label}({', '.join(arguments)})"
            for graph in equation.subgraphs().values():
                yield from (f"    {line}" for line in Listing(graph).lines())
        yield from constants(self._graph.outputs)
        yield f"  return {', '.join(self._names[var] for var in self._graph.outputs)}"

    def boxes(self) -> list[Box]:
        """Return a box for each input, constant and equation."""
        boxes: list[Box] = []
        places: dict[Var, int] = {}
        results = set(self._graph.outputs)

        def place(var: Var) -> int:
            if var not in places:
                places[var] = len(boxes)
                boxes.append(Box(self._names[var], self._type(var), [], var in results))
            return places[var]

        for var in self._graph.inputs:
            place(var)
        for equation in operations(self._graph):
            parents, outputs = list(map(place, equation.inputs)), equation.outputs
            places.update(dict.fromkeys(outputs, len(boxes)))
            types = ", ".join(map(self._type, outputs))
            boxes.append(Box(equation.op.label, types, parents, not results.isdisjoint(outputs)))
        for var in self._graph.outputs:
            place(var)
        return boxes


def _options(equation: Equation) -> list[str]:
    options = {name: x for name, x in equation.options.items() if not isinstance(x, Graph)}
    with np.printoptions(threshold=6):
        shown = {name: " ".join(str(value).split()) for name, value in options.items()}
    return [f"{name}={text[:60]}" for name, text in shown.items() if text]
