"""How the place of a switch moves with the unknowns, from the derivatives of its level."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.compiler.native.slopes import isolated
from npgrad.core.values import raw
from npgrad.solver_support.bodies import recorded_call
from npgrad.solver_support.branches import Branch
from npgrad.solver_support.callbacks import Solve
from npgrad.solver_support.samples import NO_FLIP, Unknowns
from npgrad.solver_support.sensitivity import Local, Parameters
from npgrad.solver_support.switches import APART, tapes_of
from npgrad.vjp_rules.scipy.integrate.transitions import JUMPS, TOO_STEEP

TOUCHES = "does not exist, since the solution only touches a jump of the function"
COINCIDE = (
    "may be wrong, since two jumps that move in different ways are at the very same place. Move "
    "one of them a little"
)
MAX_COMPARED = 8


class Crossing(NamedTuple):
    """Two points on the two sides of a switch.

    Attributes:
        branch: The one that the first point takes.
        points: A batch of both: the callback's first argument, and then the state if it has one.
        velocity: How fast each argument changes on the way to the switch.
        cause, label, jumps: See ``Edges``.
    """

    branch: Branch
    points: Sequence[Any]
    velocity: Sequence[Any]
    cause: int
    label: int
    jumps: bool


class Level(NamedTuple):
    """A level, and its derivatives: along the way, in the state and in the unknowns."""

    value: float
    rate: float
    by_state: Any
    by_unknowns: Any


class Levels:
    """Linearises the switches of one solve.

    Args:
        span: The length of its interval.

    Attributes:
        doubt: Why the derivative may lack a term.
    """

    def __init__(self, solve: Solve, unknowns: Unknowns, span: float) -> None:
        self._solve, self._unknowns, self._span, self.doubt = solve, unknowns, span, ""

    def note(self, doubt: str, holds: Any) -> None:
        self.doubt = self.doubt or (doubt if holds else "")

    def cause(self, crossing: Crossing, is_at_start: bool = False) -> Level | None:
        """Return the level that decides the place of a crossing, unless that place is fixed."""
        branch, points, _, column, label, jumps = crossing
        body, level = branch.body, None
        if column < 0:
            self.note(
                TOO_STEEP, jumps and column == NO_FLIP and not (body.is_pinned or is_at_start)
            )
            return None
        if self._moves(branch, column):
            if body.switch_of(column).kind.level is None or body.is_pinned:
                self.note(JUMPS, jumps or len(self._solve.tapes) > 1)
                return None
            level = self._level(crossing, column, label)
            states = np.abs(np.concatenate([[], *[x[0] for x in points[1:]]]))
            if not abs(level.rate) > 1e-12 * (np.abs(level.by_state) @ states) / self._span:
                self.note(TOUCHES, jumps and not is_at_start)
                return None
        if jumps:
            self._check_others(crossing, level)
        return level

    def _moves(self, branch: Branch, column: int) -> bool:
        """Whether the place of a label's flip may depend on the unknowns."""
        slots = *self._unknowns.slots(branch), len(branch.data) + 1
        return any(branch.body.switch_of(column).reads >> slot & 1 for slot in slots)

    def _level(self, crossing: Crossing, column: int, label: int) -> Level:
        branch, count = crossing.branch, len(crossing.branch.data)
        slots = list(self._unknowns.slots(branch))
        inputs = [*branch.data, *[x[:1] for x in crossing.points]]

        def level(*inputs: Any) -> Any:
            return branch.body.level(column, label, inputs[:count], inputs[count:])

        with isolated(), recorded_call(level, inputs, [*slots, *range(count, len(inputs))]) as call:
            value = call.finish(call.result)
            pulled = call.pull([np.result_type(value, 1.0).type(1)], symbolic=True)
        pairs = zip(call.inputs, pulled, strict=True)
        found = [np.zeros(np.shape(raw(x))) if g is None else raw(g) for x, g in pairs]
        by_unknowns, by_point = np.zeros((1, self._unknowns.size)), found[len(slots) :]
        self._unknowns.add(by_unknowns, branch, found[: len(slots)])
        rate = sum([np.sum(g * v) for g, v in zip(by_point, crossing.velocity, strict=True)])
        by_state = np.concatenate([[], *[g[0] for g in by_point[1:]]])
        return Level(float(value), rate, by_state, by_unknowns[0])

    def _check_others(self, crossing: Crossing, first: Level | None) -> None:
        """Doubt a jump at which another switch flips too, whose place moves in another way."""
        branch, points = crossing.branch, crossing.points
        body, width = branch.body, np.ptp(points[0])
        labels = body.labels(branch.data, points)
        flipped = np.flatnonzero(np.abs(labels[1] - labels[0]) > APART)
        for column in flipped[flipped != crossing.cause][:MAX_COMPARED]:
            if body.switch_of(column).kind.level is None or body.is_pinned:
                continue
            if first is None and not self._moves(branch, column):
                continue
            label = int(labels[:, column].min())
            other = self._level(crossing, column, label)
            with isolated():
                after = body.level(column, label, branch.data, [x[1:] for x in points])
            # A level that has jumped itself follows from the first switch.
            if other.rate and abs(after - other.value) <= 10 * abs(other.rate) * width:
                self.note(COINCIDE, not self._move_alike(first, other))

    def _move_alike(self, first: Level | None, other: Level) -> bool:
        unknowns = self._unknowns
        first = first or Level(0, 1, 0 * other.by_state, 0 * other.by_unknowns)
        if not np.allclose(first.by_state / first.rate, other.by_state / other.rate, 1e-6, 0):
            return False
        weights = np.zeros((2, unknowns.size))
        for row, level in zip(weights, (first, other), strict=True):
            row[: len(level.by_unknowns)] = level.by_unknowns / level.rate
        if np.allclose(weights[0], weights[1], 1e-6, 0):
            return True
        for tape in set().union(*map(tapes_of, unknowns.values)):  # One may have been read twice.
            local = Local(Parameters(self._solve, tape), lambda: weights @ unknowns.vector())
            one, two = local.jacobians()[1]
            if not np.allclose(one, two, 1e-6, 0):
                return False
        return True
