"""Splits a graph into groups that run as native code, and the NumPy calls between them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.guards import GUARDS, expect_value
from npgrad.compiler.ir.lengths import broadcast_to_lengths
from npgrad.compiler.ir.schedule import Group, Schedule, Unit
from npgrad.compiler.ir.verify import verified
from npgrad.core.structures import Movement

MIN_GAIN = 0.0  # In microseconds. A group that would save less runs as NumPy calls.
_NUMPY, _NATIVE, _GPU = _TURNS = range(3)
_CHEAP = (np.add, np.subtract, np.multiply, np.negative)


def _size(var: Var) -> int:
    return math.prod(var.shape)


@verified
def partition(graph: Graph, can_lower: Callable[[Equation], bool]) -> Schedule:
    """Order and group the equations so that as many as possible run in one native call."""
    native = _native(graph.equations, can_lower)
    if not native:
        return Schedule(graph.inputs, graph.equations, graph.outputs)
    floating = _floating(graph, native)
    phases = _phases(graph.equations, native, floating)
    position = {equation: i for i, equation in enumerate(graph.equations)}

    def with_floating(
        equations: Iterable[Equation], needed: Iterable[Var], known: set[Var]
    ) -> list[Equation]:
        """Add the floating equations that are needed, unless their results are ``known``."""
        found, todo = set(equations), [*needed, *(x for e in equations for x in e.inputs)]
        while todo:
            equation = floating.get(todo.pop())
            if equation is not None and equation not in found and equation.out not in known:
                found.add(equation)
                todo += equation.inputs
        return sorted(found, key=position.__getitem__)

    # Go through the phases backwards, to know which results later units read.
    read_later = {x for e in with_floating((), graph.outputs, set()) for x in e.inputs} | {
        *graph.outputs
    }
    groups: dict[int, list[Group]] = defaultdict(list)
    for number in sorted(phases, reverse=True):
        by_device = defaultdict(list)
        for equation in phases[number]:
            by_device[equation.out.device if number % len(_TURNS) == _GPU else "cpu"].append(
                equation
            )
        read_here: set[Var] = set()
        for own in by_device.values():
            members = with_floating(own, (), set())
            results = {y for e in members for y in e.outputs}
            inputs = dict.fromkeys([x for e in members for x in e.inputs if x not in results])
            group = Group(
                members, list(inputs), [y for e in own for y in e.outputs if y in read_later]
            )
            read_here.update(inputs)
            if number % len(_TURNS) != _NUMPY and _pays(group):
                groups[number].append(group)
                phases[number] = [
                    e for e in phases[number] if e.outputs and e.out.device != group.device
                ]
        read_later |= read_here
    units: list[Unit] = []
    known: set[Var] = set()
    for number in sorted(phases):
        calls = with_floating(phases[number], (), known)
        known.update(y for e in calls for y in e.outputs)
        units += *groups[number], *calls
    units += with_floating((), graph.outputs, known)
    return Schedule(graph.inputs, units, graph.outputs)


def _native(equations: list[Equation], can_lower: Callable[[Equation], bool]) -> set[Equation]:
    native: set[Equation] = set()
    results: set[Var] = set()
    for equation in equations:
        if equation.op in GUARDS and equation.outputs:  # Native code gives only the traced type.
            is_native = equation.inputs[0] in results
        else:
            is_native = can_lower(equation)
        if is_native:
            native.add(equation)
            results.update(equation.outputs)
    return native


def _floating(graph: Graph, native: set[Equation]) -> dict[Var, Equation]:
    """Return the *floating* equations, which are repeated wherever their results are needed.

    These are views, and cheap operations whose results are much larger than their operands. The
    keys are their results.
    """
    root: dict[Var, Var] = {}
    for equation in graph.equations:
        if equation.is_view:
            root[equation.out] = root.get(equation.inputs[0], equation.inputs[0])
    written = {e.inputs[0] for e in graph.equations if e.op.mutates}
    floating, outside = {}, set(graph.outputs)  # What is read outside native code.
    for equation in reversed(graph.equations):
        op, inputs = equation.op, equation.inputs
        if equation not in native:
            outside.update(inputs)
        elif equation.outputs and equation.out.is_array:
            if any(root.get(x, x) in written for x in inputs):
                continue  # Moving it later would keep the overwritten contents alive.
            if equation.is_view and (
                isinstance(op.structure, Movement) or op is broadcast_to_lengths
            ):
                floating[equation.out] = equation
                outside.update(inputs if equation.out in outside else ())
            elif op.ufunc in _CHEAP and equation.out not in outside:
                if 4 * sum(map(_size, inputs)) <= _size(equation.out):
                    floating[equation.out] = equation
    return floating


def _phases(
    equations: list[Equation], native: set[Equation], floating: dict[Var, Equation]
) -> dict[int, list[Equation]]:
    """Put each equation into the earliest phase that its operands allow. Back ends take turns."""
    phases: defaultdict[int, list[Equation]] = defaultdict(list)
    ready: dict[Var, int] = {}
    root: dict[Var, Var] = {}
    last_read: defaultdict[Var, int] = defaultdict(int)
    floor = 0
    for equation in equations:
        first, outputs = equation.inputs[0], equation.outputs
        phase = max([floor, *[ready.get(var, 0) for var in equation.inputs]])
        if equation.op.mutates and first in ready:
            phase = max(phase, last_read[first])  # Wait for the readers, to write in place.
        if not outputs or outputs[0] not in floating:
            is_on_gpu = outputs and outputs[0].device != "cpu"
            turn = _NUMPY if equation not in native else _GPU if is_on_gpu else _NATIVE
            phase += (turn - phase) % len(_TURNS)
            phases[phase].append(equation)
        for var in equation.inputs:
            if var.shape and last_read[owner := root.get(var, var)] < phase:
                last_read[owner] = phase
        ready.update(dict.fromkeys(outputs, phase))
        if equation.op is expect_value:
            floor = phase  # The equations after a guard may be invalid if the guard fails.
        elif equation.is_view:
            root[equation.out] = root.get(first, first)
    return phases


def _pays(group: Group) -> bool:
    """Return whether the NumPy calls that a group saves cost more than its one native call."""
    if group.device != "cpu":
        return True
    cost = 1.5 + 0.25 * len(group.outputs) + 0.05 * len(group.inputs)
    saved = 0.0
    for equation in group.members:
        if not equation.outputs or (equation.op.ufunc and not equation.out.shape):
            saved += 0.05
        elif equation.is_view:
            saved += 0.15
        else:
            touched = (
                equation.inputs[1:] if equation.op.mutates else (equation.inputs[0], equation.out)
            )
            saved += (0.4 if equation.op.ufunc else 1.5) + 1e-4 * max(map(_size, touched))
    return saved - cost > MIN_GAIN
