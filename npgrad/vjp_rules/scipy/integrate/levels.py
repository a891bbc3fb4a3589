"""Computing how the location of a switch moves with the parameters, from its level function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.solver_support.branches import Branch
from npgrad.solver_support.callbacks import Solve
from npgrad.solver_support.derivatives import level_and_gradients, plain_level
from npgrad.solver_support.samples import NO_FLIP, ParameterVector
from npgrad.solver_support.sensitivity import Local, Parameters
from npgrad.solver_support.switches import APART, tapes_of
from npgrad.vjp_rules.scipy.integrate.transitions import JUMPS, TOO_STEEP

TOUCHES = (
    "does not exist, since the solution touches a jump in the right-hand side of the ODE without "
    "crossing it. Smooth the jump, or change the parameters so that the solution crosses it or "
    "stays clear of it"
)
COINCIDE = (
    "may be wrong, since your function has two jumps at exactly the same place, and they move "
    "differently as the parameters change. Shift one of them slightly"
)
MAX_COINCIDING = 200


class Crossing(NamedTuple):
    """Two points that lie just before and just after a switch.

    Attributes
    ----------
    branch
        The branch that the first point takes.
    points
        Both points as a batch: the callback's first argument, and then the state if it has one.
    velocity
        The rate at which each argument changes on the approach to the switch.
    values
        The callback's values at both points.
    form
        Converts the result of a body to the form of ``values``.
    cause, label, jumps
        The fields of the same names in ``paths.Break``.
    """

    branch: Branch
    points: Sequence[Any]
    velocity: Sequence[Any]
    values: Any
    form: Callable[[Any], Any]
    cause: int
    label: int
    jumps: bool


class Level(NamedTuple):
    """The value of a level function at a crossing, and its derivatives there.

    ``rate`` is the derivative along the path. The other two are the gradients in the state and in
    the parameters.
    """

    value: float
    rate: float
    by_state: Any
    by_params: Any


class Levels:
    """Linearises the switches of one solve.

    Parameters
    ----------
    span
        The length of the interval of integration.

    Attributes
    ----------
    caveat
        The first reason found why the derivative may lack a term.
    """

    def __init__(self, solve: Solve, params: ParameterVector, span: float) -> None:
        self._solve, self._unknowns, self._span, self.caveat = solve, params, span, ""

    def note(self, caveat: str, holds: Any) -> None:
        self.caveat = self.caveat or (caveat if holds else "")

    def causes(self, crossing: Crossing, is_noticeable: bool = True) -> list[tuple[Level, Any]]:
        """Return each level function that moves a crossing, with its share of the jump size.

        Several switches may flip at one location. The jump size is the value before the switch
        minus the value after it. A jump that cannot be explained gets a caveat only if it
        ``is_noticeable``.
        """
        branch, points, *_, column, label, jumps = crossing
        body, is_first_order = branch.body, len(self._solve.tapes) == 1
        if column < 0:
            self.note(
                TOO_STEEP,
                jumps and column == NO_FLIP and is_noticeable and not body.is_guarded_by_value,
            )
            return []
        levels = {column: self._moving_level(crossing, column, label, is_noticeable)}
        jump_size = (crossing.values[0] - crossing.values[1]) * jumps
        if jumps or not is_first_order:
            levels |= self._others(crossing)
        if not all(self._move_alike(levels[column], x) for x in list(levels.values())[1:]):
            if is_first_order and len(levels) <= MAX_COINCIDING:
                return self._shared_out(crossing, levels)
            self.note(COINCIDE, True)
        return [(level, jump_size) for level in [levels[column]] if level]

    def _moving_level(
        self, crossing: Crossing, column: int, label: int, is_noticeable: bool
    ) -> Level | None:
        """Linearise a label's level function. Return ``None`` if its switch is fixed or unknown.

        A switch that moves, but whose motion cannot be computed, may also add a caveat.
        """
        branch, jumps = crossing.branch, crossing.jumps
        if not self._moves(branch, column):
            return None
        if branch.body.switch_of(column).kind.level is None or branch.body.is_guarded_by_value:
            self.note(JUMPS, jumps or len(self._solve.tapes) > 1)
            return None
        level = self._level(crossing, column, label)
        states = np.abs(np.concatenate([[], *[x[0] for x in crossing.points[1:]]]))
        if abs(level.rate) > 1e-12 * (np.abs(level.by_state) @ states) / self._span:
            return level
        self.note(TOUCHES, jumps and is_noticeable)
        return None

    def _shared_out(
        self, crossing: Crossing, levels: dict[int, Level | None]
    ) -> list[tuple[Level, Any]]:
        """Divide a jump among coinciding switches, by flipping them one at a time.

        The remainder belongs to the switches that change the branch.
        """
        body, (before, after) = crossing.branch.body, crossing.values
        last = [column for column in levels if body.decides_branch(column)]
        self.note(COINCIDE, not all(self._move_alike(levels[last[0]], levels[x]) for x in last[1:]))
        flipped, found, value = [], [], before
        for column in [x for x in levels if x not in last] + last[:1]:
            flipped.append(column)
            following = after
            if column not in last:
                following = crossing.form(
                    body.partly_flipped(flipped, crossing.branch.data, crossing.points)
                )
            if level := levels[column]:
                turn = level.by_state @ (value - before) if level.by_state.size else 0
                found.append((level._replace(rate=level.rate + turn), value - following))
            value = following
        return found

    def _moves(self, branch: Branch, column: int) -> bool:
        """Return whether a label's flip may move with the parameters or the state."""
        slots = *self._unknowns.slots(branch), len(branch.data) + 1
        return any(branch.body.switch_of(column).reads >> slot & 1 for slot in slots)

    def _level(self, crossing: Crossing, column: int, label: int) -> Level:
        branch, point = crossing.branch, [x[:1] for x in crossing.points]
        slots = list(self._unknowns.slots(branch))
        value, found = level_and_gradients(branch, column, label, slots, point)
        by_params, by_point = np.zeros((1, self._unknowns.size)), found[len(slots) :]
        self._unknowns.add(by_params, branch, found[: len(slots)])
        rate = sum([np.sum(g * v) for g, v in zip(by_point, crossing.velocity, strict=True)])
        by_state = np.concatenate([[], *[g[0] for g in by_point[1:]]])
        return Level(value, rate, by_state, by_params[0])

    def _others(self, crossing: Crossing) -> dict[int, Level | None]:
        """Linearise the other switches that flip independently at the same location."""
        branch, points = crossing.branch, crossing.points
        body, found = branch.body, {}
        labels = body.labels(branch.data, points)
        flipped = np.flatnonzero(np.abs(labels[1] - labels[0]) > APART)
        if not any(self._moves(branch, column) for column in flipped.tolist()):
            return {}
        for column in flipped[flipped != crossing.cause][: MAX_COINCIDING + 1].tolist():
            if body.switch_of(column).kind.level is None or body.is_guarded_by_value:
                self.note(JUMPS, body.is_guarded_by_value and self._moves(branch, column))
                continue
            label = int(labels[:, column].min())
            level = self._level(crossing, column, label)
            after = plain_level(branch, column, label, [x[1:] for x in points])
            # If a level function is itself discontinuous here, it only follows an earlier switch.
            if level.rate and abs(after - level.value) <= 10 * abs(level.rate) * np.ptp(points[0]):
                found[column] = level if self._moves(branch, column) else None
        return found

    def _move_alike(self, first: Level | None, other: Level | None) -> bool:
        """Return whether two switches move in the same way. ``None`` stands for a fixed switch."""
        params, size = (
            self._unknowns,
            max([len(x.by_state) for x in (first, other) if x], default=0),
        )
        rows = np.zeros((2, size + params.size))
        for row, level in zip(rows, (first, other), strict=True):
            if level:
                derivatives = np.append(level.by_state, level.by_params) / level.rate
                row[: len(derivatives)] = derivatives
        is_close = np.isclose(rows[0], rows[1], 1e-6, 0)
        if is_close.all() or not is_close[:size].all():
            return bool(is_close.all())
        # Compare on the tape too, since two parameters may be copies of the same input.
        for tape in set().union(*map(tapes_of, params.values)):
            local = Local(Parameters(self._solve, tape), lambda: rows[:, size:] @ params.vector())
            one, two = local.jacobians()[1]
            if not np.allclose(one, two, 1e-6, 0):
                return False
        return True
