"""Gathers elementwise steps on large arrays, and their sums, into groups for one kernel each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from npgrad import regions
from npgrad.compiler.lowering import can_lower
from npgrad.compiler.steps import Step, expect_value
from npgrad.vjp_rules import basics

MIN_ELEMENTS = 4096  # Below this, a launch costs more than the NumPy calls that it replaces.
MAX_STEPS = 64  # Compile time grows faster than the kernel.


@dataclass(eq=False)
class Group:
    """Steps over one index space. Its outputs are the members that something else reads."""

    shape: tuple[int, ...]
    members: list[Step]
    inputs: list[Step]
    outputs: list[Step]


def is_view(step: Step) -> bool:
    """Whether a step may give memory of its first operand."""
    gathers = step.op is regions.take and len(step.parents) > 1
    return step.is_array and step.op.view and not gathers


def _space(step: Step) -> tuple[int, ...] | None:
    """The index space of a step that can be fused."""
    if step.op is None:
        return None
    shape = step.parents[0].shape if step.op is basics.total else step.shape
    return shape if shape and math.prod(shape) >= MIN_ELEMENTS and can_lower(step) else None


def schedule(steps: Sequence[Step], outputs: Sequence[Step]) -> list[Step | Group]:
    """The steps in an order in which groups of them can run as one.

    Each step goes into the earliest phase that its operands allow. NumPy calls have the even
    phases and kernels the odd ones, so a scalar operation on one sum does not split a kernel.
    """
    spaces = {step: space for step in steps if (space := _space(step))}
    if not spaces:
        return list(steps)
    phase: dict[Step, int] = {}
    root: dict[Step, Step] = {}
    last_read: defaultdict[Step, int] = defaultdict(int)
    floor = 0
    by_phase: defaultdict[int, list[Step]] = defaultdict(list)
    for step in steps:
        space, earliest = spaces.get(step), floor if step.op else 0
        for parent in step.parents:
            joins = spaces.get(parent) == space and parent.op is not basics.total
            earliest = max(earliest, phase.get(parent, 0) + (parent in spaces and not joins))
        if step.op is not None and step.op.mutates:
            earliest = max(earliest, last_read[step.parents[0]])  # Else it could not be in place.
        phase[step] = earliest = earliest + (earliest % 2 != (space is not None))
        for parent in step.parents:
            owner = root.get(parent, parent)
            last_read[owner] = max(last_read[owner], earliest)
        if step.op is expect_value:
            floor = earliest  # What follows a branch may be invalid on the other one.
        elif step.op is not None and is_view(step):
            root[step] = root.get(step.parents[0], step.parents[0])
        by_phase[earliest].append(step)

    readers: defaultdict[Step, list[Step | None]] = defaultdict(list)
    for step in steps:
        for parent in step.parents:
            readers[parent].append(step)
    for step in outputs:
        readers[step].append(None)
    units: list[Step | Group] = []
    for number in sorted(by_phase):
        if number % 2 == 0:
            units += by_phase[number]
            continue
        for members in _related(by_phase[number], spaces):
            for start in range(0, len(members), MAX_STEPS):
                part = members[start : start + MAX_STEPS]
                units.append(part[0] if len(part) == 1 else _group(part, spaces[part[0]], readers))
    return units


def _related(steps: list[Step], spaces: dict[Step, tuple[int, ...]]) -> list[list[Step]]:
    """Split a phase into the sets of steps that share a full-sized array."""
    leader: dict[Step, Step] = {}

    def find(step: Step) -> Step:
        while (above := leader.setdefault(step, step)) is not step:
            leader[step] = step = leader[above]
        return step

    for step in steps:
        for parent in step.parents:
            if parent.shape == spaces[step]:
                leader[find(step)] = find(parent)
    found: defaultdict[tuple[Step, tuple[int, ...]], list[Step]] = defaultdict(list)
    for step in steps:
        found[find(step), spaces[step]].append(step)
    return list(found.values())


def _group(
    members: list[Step], shape: tuple[int, ...], readers: dict[Step, list[Step | None]]
) -> Group:
    inside = set(members)
    inputs = dict.fromkeys(p for step in members for p in step.parents if p not in inside)
    outputs = [step for step in members if any(reader not in inside for reader in readers[step])]
    return Group(shape, members, list(inputs), outputs)
