"""Groups equations: large elementwise ones for a kernel, and small ones for the interpreter."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from npgrad.compiler.ir.graph import Equation, Graph, Var
from npgrad.compiler.ir.guards import expect_value
from npgrad.compiler.ir.schedule import Group, Schedule, Unit
from npgrad.compiler.ir.verify import verified
from npgrad.core.structures import Reduction

MIN_ELEMENTS = 4096  # Below this, compiling a kernel is not worth it.
MAX_EQUATIONS = 64  # In a kernel: compile time grows faster than its length.
MIN_PERIOD = 12  # A shorter loop body is repeated within its kernel.
MIN_INTERPRETED = 32  # A graph with fewer small equations is not worth loading numba for.
_NUMPY, _INTERPRETER, _KERNEL = _BACK_ENDS = range(3)

Space = tuple[int, ...]
Spaces = dict[Equation, Space]
Readers = dict[Var, list[Equation | None]]  # ``None`` stands for the caller.


class Targets(NamedTuple):
    """What the back ends can do."""

    on_cpu: Callable[[Equation], bool]
    on_gpu: Callable[[Equation], bool]
    interpreted: Callable[[Equation, Callable[[Var], bool]], bool]
    short_row: int  # The CPU's kernels unroll a last axis up to this long.


def _is_small(var: Var) -> bool:
    return not var.shape or math.prod(var.shape) < MIN_ELEMENTS


def _reduces(equation: Equation) -> bool:
    return isinstance(equation.op.structure, Reduction)


def _space(equation: Equation, targets: Targets) -> Space | None:
    """The index space of an equation that a kernel can compute."""
    if len(equation.outputs) != 1:
        return None
    over = equation.inputs[0] if _reduces(equation) else equation.out
    if equation.out.device != "cpu":
        return over.shape if targets.on_gpu(equation) else None
    return over.shape if not _is_small(over) and targets.on_cpu(equation) else None


@verified
def fuse(graph: Graph, targets: Targets) -> Schedule:
    """The equations in an order in which groups of them can run as one."""
    equations = graph.equations
    spaces = {e: space for e in equations if (space := _space(e, targets)) is not None}
    small = {e for e in equations if e not in spaces and targets.interpreted(e, _is_small)}
    if len(small) < MIN_INTERPRETED:
        small = set()
    if not spaces and not small:
        return Schedule(graph.inputs, equations, graph.outputs)
    readers: Readers = defaultdict(list)
    for equation in equations:
        for var in equation.inputs:
            readers[var].append(equation)
    for var in graph.outputs:
        readers[var].append(None)

    units: list[Unit] = []
    for number, members in sorted(_phases(equations, spaces, small, readers).items()):
        if number % len(_BACK_ENDS) == _NUMPY:
            units += members
        elif number % len(_BACK_ENDS) == _INTERPRETER:
            group = _group(members, None, readers)
            units += [group] if _pays(group) else members
        else:
            for related in _related(members, spaces):
                for part in (part for piece in _cut(related) for part in _by_axes(piece)):
                    space = spaces[part[0]]
                    fused = len(part) > 1 or _slow_in_numpy(part[0], space, targets.short_row)
                    units.append(_group(part, space, readers) if fused else part[0])
    return Schedule(graph.inputs, units, graph.outputs)


def _phases(
    equations: list[Equation], spaces: Spaces, small: set[Equation], readers: Readers
) -> dict[int, list[Equation]]:
    """Put each equation into the earliest phase that its operands allow.

    The back ends take turns, so that a scalar operation on one sum does not split a kernel.
    """
    phase: dict[Equation, int] = {}
    producers: dict[Var, Equation] = {}
    root: dict[Var, Var] = {}
    last_read: defaultdict[Var, int] = defaultdict(int)
    floor = 0
    for equation in equations:
        space, earliest, first = spaces.get(equation), floor, equation.inputs[0]
        for var in equation.inputs:
            if (producer := producers.get(var)) is not None:
                ready = phase[producer]
                if producer in spaces and (spaces[producer] != space or _reduces(producer)):
                    ready += 1
                if ready > earliest:
                    earliest = ready
        if equation.op.mutates and first in producers:
            earliest = max(earliest, last_read[first])  # Else it could not be in place.
        back_end = _KERNEL if space is not None else _INTERPRETER if equation in small else _NUMPY
        phase[equation] = earliest = earliest + (back_end - earliest) % len(_BACK_ENDS)
        for var in equation.inputs:
            if var.shape and last_read[owner := root.get(var, var)] < earliest:
                last_read[owner] = earliest
        for var in equation.outputs:
            producers[var] = equation
        if equation.op is expect_value:
            floor = earliest  # What follows a branch may be invalid on the other one.
        elif equation.is_view:
            root[equation.out] = root.get(first, first)
    _join_readers(phase, spaces, readers)
    phases = defaultdict(list)
    for equation in equations:
        phases[phase[equation]].append(equation)
    return phases


def _join_readers(phase: dict[Equation, int], spaces: Spaces, readers: Readers) -> None:
    """On a GPU, an equation that only one later kernel needs goes into that, to save a launch."""
    for equation in reversed(spaces):
        if equation.out.device != "cpu" and not _reduces(equation):
            uses = {(phase[r], spaces.get(r)) if r else None for r in readers[equation.out]}
            if len(uses) == 1 and (use := uses.pop()) and use[1] == spaces[equation]:
                phase[equation] = use[0]


def _cut(equations: list[Equation]) -> Iterator[list[Equation]]:
    """Split a long group. A loop is cut at its period, so that its pieces share one kernel."""
    if len(equations) <= MAX_EQUATIONS:
        yield equations
        return
    ops = [equation.op.name for equation in equations]
    start = end = 0
    while end < len(equations):
        length = next(
            (
                n
                for n in range(MIN_PERIOD, MAX_EQUATIONS + 1)
                if ops[end : end + n] == ops[end + n : end + 2 * n]
            ),
            0,
        )
        if length:
            if start < end:
                yield equations[start:end]
            pattern = ops[end : end + length]
            while ops[end : end + length] == pattern:
                yield equations[end : end + length]
                end += length
            start = end
        else:
            end += 1
            if end - start == MAX_EQUATIONS or end == len(equations):
                yield equations[start:end]
                start = end


def _by_axes(equations: list[Equation]) -> list[list[Equation]]:
    """A CUDA kernel reduces over one set of axes, so reductions over others follow it."""
    axes = {e: e.options["axis"] for e in equations if _reduces(e) and e.out.device != "cpu"}
    first = next(iter(axes.values()), None)
    parts: dict[Space | None, list[Equation]] = {first: []}
    for equation in equations:
        parts.setdefault(axes.get(equation, first), []).append(equation)
    return list(parts.values())


def _slow_in_numpy(equation: Equation, space: Space, short_row: int) -> bool:
    """NumPy pays for each row if it cannot merge the axes, which hurts when rows are short."""
    shapes = {var.shape for var in (equation.out, *equation.inputs)} - {(), space}
    return equation.out.device == "cpu" and bool(shapes) and space[-1] <= short_row


def _pays(group: Group) -> bool:
    """Whether the NumPy calls that are saved outweigh copying in and out, in microseconds."""
    crossing = [var for var in (*group.inputs, *group.outputs) if var.value is None]
    cost = 0.5 + sum(0.1 + 0.2 * bool(x.shape) + 3e-4 * math.prod(x.shape) for x in crossing)
    saved = sum(0.05 if e.op.ufunc and not e.out.shape else 0.4 for e in group.members)
    return saved > cost or not MIN_INTERPRETED


def _related(equations: list[Equation], spaces: Spaces) -> list[list[Equation]]:
    """Split a phase into the sets of equations that share a full-sized array."""
    leader: dict[Var, Var] = {}

    def find(var: Var) -> Var:
        while (above := leader.setdefault(var, var)) is not var:
            leader[var] = leader[above]
            var = above
        return var

    for equation in equations:
        for var in equation.inputs:
            if var.shape == spaces[equation]:
                leader[find(equation.out)] = find(var)
    found: defaultdict[tuple[Var | None, Space, str], list[Equation]] = defaultdict(list)
    for equation in equations:
        out, space = equation.out, spaces[equation]
        # A launch costs more than any number of single elements.
        found[find(out) if space else None, space, out.device].append(equation)
    return list(found.values())


def _group(members: list[Equation], space: Space | None, readers: Readers) -> Group:
    inside = set(members)
    results = dict.fromkeys(var for equation in members for var in equation.outputs)
    inputs = dict.fromkeys(x for equation in members for x in equation.inputs if x not in results)
    outputs = [var for var in results if not inside.issuperset(readers[var])]
    return Group(space, members, list(inputs), outputs)
