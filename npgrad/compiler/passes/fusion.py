"""Groups steps: large elementwise ones for a kernel, and small ones for the interpreter."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from npgrad.compiler.backends.cpu.expressions import can_lower
from npgrad.compiler.backends.cpu.source import SHORT_ROW
from npgrad.compiler.backends.cuda.source import REDUCTIONS, space_on_gpu
from npgrad.compiler.backends.interpreter.translate import can_interpret
from npgrad.compiler.ir.graph import Group, Step, Unit, expect_value, is_view
from npgrad.vjp_rules import basics

MIN_ELEMENTS = 4096  # Below this, compiling a kernel is not worth it.
MAX_STEPS = 64  # In a kernel: compile time grows faster than its length.
MIN_PERIOD = 12  # A shorter loop body is repeated within its kernel.
MIN_INTERPRETED = 32  # A graph with fewer small steps is not worth loading numba for.
_NUMPY, _INTERPRETER, _KERNEL = _BACK_ENDS = range(3)

Space = tuple[int, ...]
Readers = dict[Step, list[Step | None]]


def _is_small(step: Step) -> bool:
    return not step.shape or math.prod(step.shape) < MIN_ELEMENTS


def _space(step: Step) -> Space | None:
    """The index space of a step that a kernel can compute."""
    if step.device != "cpu":
        return space_on_gpu(step)
    over = step.parents[0] if step.op is basics.total else step
    return over.shape if not _is_small(over) and can_lower(step) else None


def schedule(steps: Sequence[Step], outputs: Sequence[Step]) -> list[Unit]:
    """The steps in an order in which groups of them can run as one."""
    operations = [step for step in steps if step.op is not None]
    spaces = {step: space for step in operations if (space := _space(step)) is not None}
    small = {step for step in operations if step not in spaces and can_interpret(step, _is_small)}
    if len(small) < MIN_INTERPRETED:
        small = set()
    if not spaces and not small:
        return list(steps)
    readers: Readers = defaultdict(list)
    for step in operations:
        for parent in step.parents:
            readers[parent].append(step)
    for step in outputs:
        readers[step].append(None)

    units: list[Unit] = [step for step in steps if step.op is None]
    for number, members in sorted(_phases(operations, spaces, small, readers).items()):
        if number % len(_BACK_ENDS) == _NUMPY:
            units += members
        elif number % len(_BACK_ENDS) == _INTERPRETER:
            group = _group(members, None, readers)
            units += [group] if _pays(group) else members
        else:
            for related in _related(members, spaces):
                for part in (part for piece in _cut(related) for part in _by_axes(piece)):
                    fused = len(part) > 1 or _slow_in_numpy(part[0], spaces[part[0]])
                    units.append(_group(part, spaces[part[0]], readers) if fused else part[0])
    return units


def _phases(
    steps: list[Step], spaces: dict[Step, Space], small: set[Step], readers: Readers
) -> dict[int, list[Step]]:
    """Put each step into the earliest phase that its operands allow.

    The back ends take turns, so that a scalar operation on one sum does not split a kernel.
    """
    phase: dict[Step, int] = {}
    root: dict[Step, Step] = {}
    last_read: defaultdict[Step, int] = defaultdict(int)
    floor = 0
    for step in steps:
        space, earliest = spaces.get(step), floor
        for parent in step.parents:
            ready = phase.get(parent, 0)
            if parent in spaces and (spaces[parent] != space or parent.op in REDUCTIONS):
                ready += 1
            if ready > earliest:
                earliest = ready
        if step.op.mutates and step.parents[0].op is not None:
            earliest = max(earliest, last_read[step.parents[0]])  # Else it could not be in place.
        back_end = _KERNEL if space is not None else _INTERPRETER if step in small else _NUMPY
        phase[step] = earliest = earliest + (back_end - earliest) % len(_BACK_ENDS)
        for parent in step.parents:
            if parent.shape and last_read[owner := root.get(parent, parent)] < earliest:
                last_read[owner] = earliest
        if step.op is expect_value:
            floor = earliest  # What follows a branch may be invalid on the other one.
        elif is_view(step):
            root[step] = root.get(step.parents[0], step.parents[0])
    _join_readers(phase, spaces, readers)
    phases = defaultdict(list)
    for step in steps:
        phases[phase[step]].append(step)
    return phases


def _join_readers(phase: dict[Step, int], spaces: dict[Step, Space], readers: Readers) -> None:
    """On a GPU, a step that only one later kernel needs goes into that, to save a launch."""
    for step in reversed(spaces):
        if step.device != "cpu" and step.op not in REDUCTIONS:
            uses = {(phase[r], spaces.get(r)) if r else None for r in readers[step]}
            if len(uses) == 1 and (use := uses.pop()) and use[1] == spaces[step]:
                phase[step] = use[0]


def _cut(steps: list[Step]) -> Iterator[list[Step]]:
    """Split a long group. A loop is cut at its period, so that its pieces share one kernel."""
    if len(steps) <= MAX_STEPS:
        yield steps
        return
    ops = [step.op.fn for step in steps]
    start = end = 0
    while end < len(steps):
        length = next(
            (
                n
                for n in range(MIN_PERIOD, MAX_STEPS + 1)
                if ops[end : end + n] == ops[end + n : end + 2 * n]
            ),
            0,
        )
        if length:
            if start < end:
                yield steps[start:end]
            pattern = ops[end : end + length]
            while ops[end : end + length] == pattern:
                yield steps[end : end + length]
                end += length
            start = end
        else:
            end += 1
            if end - start == MAX_STEPS or end == len(steps):
                yield steps[start:end]
                start = end


def _by_axes(steps: list[Step]) -> list[list[Step]]:
    """A CUDA kernel reduces over one set of axes, so reductions over others follow it."""
    axes = {s: s.options["axis"] for s in steps if s.op in REDUCTIONS and s.device != "cpu"}
    first = next(iter(axes.values()), None)
    parts: dict[Space | None, list[Step]] = {first: []}
    for step in steps:
        parts.setdefault(axes.get(step, first), []).append(step)
    return list(parts.values())


def _slow_in_numpy(step: Step, space: Space) -> bool:
    """NumPy pays for each row if it cannot merge the axes, which hurts when rows are short."""
    shapes = {step.shape, *(parent.shape for parent in step.parents)} - {(), space}
    return step.device == "cpu" and bool(shapes) and space[-1] <= SHORT_ROW


def _pays(group: Group) -> bool:
    """Whether the NumPy calls that are saved outweigh copying in and out, in microseconds."""
    crossing = [step for step in (*group.inputs, *group.outputs) if step.value is None]
    cost = 0.5 + sum(0.1 + 0.2 * bool(s.shape) + 3e-4 * math.prod(s.shape) for s in crossing)
    saved = sum(0.05 if s.op.ufunc and not s.shape else 0.4 for s in group.members)
    return saved > cost or not MIN_INTERPRETED


def _related(steps: list[Step], spaces: dict[Step, Space]) -> list[list[Step]]:
    """Split a phase into the sets of steps that share a full-sized array, or views of one."""
    leader: dict[Step, Step] = {}

    def find(step: Step) -> Step:
        while (above := leader.setdefault(step, step)) is not step:
            leader[step] = leader[above]
            step = above
        return step

    for step in steps:
        for parent in step.parents:
            if parent.shape == spaces[step]:
                leader[find(step)] = find(parent)
    found: defaultdict[tuple[Step | None, Space, str], list[Step]] = defaultdict(list)
    for step in steps:
        # A launch costs more than any number of single elements.
        found[find(step) if spaces[step] else None, spaces[step], step.device].append(step)
    return list(found.values())


def _group(members: list[Step], space: Space | None, readers: Readers) -> Group:
    inside = set(members)
    inputs = dict.fromkeys(p for step in members for p in step.parents if p not in inside)
    outputs = [step for step in members if not inside.issuperset(readers[step])]
    return Group(space, members, list(inputs), outputs)
