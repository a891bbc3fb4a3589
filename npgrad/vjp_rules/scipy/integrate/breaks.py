"""Locating the breaks of an ODE, and computing their jump conditions.

A *break* is a time at which the right-hand side changes from one smooth piece to another. If the
right-hand side jumps from f- to f+ at a time that moves by d, the state after that time changes by
(f- - f+) d. The level function of the switch has a fixed value at that time, so the implicit
function theorem gives d.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np

from npgrad.solver_support.branches import Branch
from npgrad.vjp_rules.scipy.integrate.fields import EagerField, Field, Points
from npgrad.vjp_rules.scipy.integrate.levels import Crossing, Level, Levels
from npgrad.vjp_rules.scipy.integrate.paths import Break, Path
from npgrad.vjp_rules.scipy.integrate.steppers import Jump
from npgrad.vjp_rules.scipy.integrate.transitions import (
    JUMPS,
    Brackets,
    CrossingCounts,
    Line,
    examined,
    first_flips,
)

SLIDES = (
    "is unknown, since the solution slides along a jump in the right-hand side of the ODE, which "
    "pushes it back from both sides. Replace the jump with a smooth step, such as np.tanh"
)
MAX_ORDER = 4
# For each order, a classical Runge-Kutta method: the positions of its stages, and their weights.
_METHODS = {1: ((0,), (1,)), 2: ((0, 1), (1 / 2, 1 / 2))}
_METHODS |= dict.fromkeys((3, 4), ((0, 1 / 2, 1 / 2, 1), (1 / 6, 1 / 3, 1 / 3, 1 / 6)))  # type: ignore[arg-type]


class Unresolved(Exception):
    """The sensitivities cannot be continued. The arguments are a caveat and perhaps a time."""


class CrossesAgainstFlow(Exception):
    """The guessed path crosses a jump against the flow of the ODE. The argument is the time."""


def _runs_backwards(each: Break, level: Level, rhs: Any) -> bool:
    """Return whether the guessed path crosses a switch in the opposite direction to the ODE."""
    width = each.times[1] - each.times[0]
    change = level.rate * width + level.by_state @ (each.states[1] - each.states[0] - rhs * width)
    rounding = np.abs(level.by_state) @ np.spacing(np.abs(each.states[0]))
    return bool(change * np.sign(level.rate) < -8 * rounding)


def singular_cuts(line: Line, path: Path) -> Any:
    """Return cut times that grade the mesh toward each break with an infinite second derivative.

    A term such as ``max(x, 0) ** 1.5`` makes such a break. It is recognised by second differences
    that shrink too slowly with their spacing.
    """
    places = np.reshape([each.times for each in path.breaks], (-1, 2)).T
    # Skip tiny steps.
    wide = np.flatnonzero(path.lengths > 1e-9 * (path.ends[-1] - path.starts[0]))
    after = np.searchsorted(wide, path.steps_after_breaks())
    rows = np.append(after - 1, after)
    exists = (rows >= 0) & (rows < len(wide))
    steps, edges = wide[rows[exists]], places.ravel()[exists]
    if not steps.size:
        return edges
    lengths = np.repeat([-1, 1], len(after))[exists] * path.lengths[steps]
    times = edges[:, None] + lengths[:, None] * np.outer([1e-2, 1e-4], [0, 1, 2]).ravel()
    values = line.sample(times.ravel(), np.repeat(steps, 6)).values().reshape(len(steps), 2, 3, -1)
    far, near = np.abs(np.diff(values, 2, axis=2))[:, :, 0].swapaxes(0, 1)
    rounding = 1e-13 * np.abs(values).max(axis=(0, 1, 2))
    is_singular = np.any(near > 1.5e-4 * far + rounding, axis=1)
    offsets = lengths[is_singular, None] * 4.0 ** -np.arange(1, 11)
    return (edges[is_singular, None] + offsets).ravel()


class Breaks:
    """Finds, moves and linearises the breaks of one solve."""

    def __init__(self, field: Field, start: float, end: float) -> None:
        self._field, self._start, self._end = field, start, end
        self.crossings, self.levels = (
            CrossingCounts(),
            Levels(field.solve, field.params, end - start),
        )

    def line(self, state_at: Callable[[Any, Any], Any], first: float) -> Line:
        """Return the right-hand side along a curve, with times clipped to start at ``first``."""

        def sample(times: Any, steps: Any) -> Points:
            times = np.clip(times, first, self._end)
            return self._field.at(times, state_at(times, steps))

        return Line(sample, self._start)

    def made(
        self, state_at: Callable[[Any, Any], Any], edges: Brackets, first: float
    ) -> list[Break]:
        """Make a ``Break`` of each tiny interval in ``edges``."""
        if not edges.low.size:
            return []
        times = np.clip(np.stack([edges.low, edges.high], 1), first, self._end)
        states = state_at(times.ravel(), np.repeat(edges.steps, 2)).reshape(len(times), 2, -1)

        # Interpolate linearly across each interval, since the guess may cross again close by.
        def on_chord(t: Any, rows: Any) -> Any:
            along = ((t - times[rows, 0]) / (times[rows, 1] - times[rows, 0]))[:, None]
            found = states[rows, 0] + along * (states[rows, 1] - states[rows, 0])
            return np.where(along == 1, states[rows, 1], found)

        chords = Brackets(times[:, 0], times[:, 1], np.arange(len(times)))
        found = examined(self.line(on_chord, first), chords, self.crossings)
        return list(map(Break, times, states, *found))

    def at_flips(self, path: Path, brackets: Brackets, ignored: Any) -> list[Break]:
        """Locate the first flip in each interval of ``brackets``, and return their breaks."""
        line = self.line(path.near, path.starts[0])
        found, is_edge = first_flips(line, brackets, ignored)
        return self.made(path.near, found.where(is_edge), path.starts[0])

    def moved(self, path: Path, shifts: Any) -> Path:
        """Move the breaks by their Newton corrections ``shifts``, and then onto their switches."""
        shifts = shifts * (path.steps_after_breaks() > 0)
        kept = path.can_move(shifts)
        path, shifts = path.keeping(kept), shifts[kept]
        if not shifts.any():
            return path.joined()
        path = path.warped(shifts)
        found = self._found_again(path, shifts)
        pairs = zip(path.breaks, found, strict=True)
        shifts = np.array([new.times[0] - old.times[0] if new else np.nan for old, new in pairs])
        kept = path.can_move(shifts)
        path = path.keeping(kept)
        if not kept.any():
            return path.joined()
        return self._placed(path.warped(shifts[kept]), list(compress(found, kept)))

    def _found_again(self, path: Path, shifts: Any) -> list[Break | None]:
        """Locate the moved breaks again, along the tangent at the end of the step before each."""
        rows = np.flatnonzero(shifts)
        steps = path.steps_after_breaks()[rows] - 1
        times, states = path.ends[steps], path.states[steps, -1]
        rates = path.at(times, steps, 1)

        def state_at(t: Any, which: Any) -> Any:
            return states[which] + (t - times[which])[:, None] * rates[which]

        widths = np.ptp([path.breaks[int(i)].times for i in rows], axis=1)
        reach = np.abs(shifts[rows]) + 1e3 * widths
        line = self.line(state_at, path.starts[0])
        brackets = Brackets(times - reach, times + reach, np.arange(len(rows)))
        edges, is_edge = first_flips(line, brackets, self.crossings.ignored)
        found: list[Break | None] = [
            None if shift else x for x, shift in zip(path.breaks, shifts, strict=True)
        ]
        made = self.made(state_at, edges.where(is_edge), path.starts[0])
        for i, new in zip(rows[is_edge], made, strict=True):
            found[i] = new if new.cause == path.breaks[i].cause else None
        return found

    def _placed(self, path: Path, breaks: list[Any]) -> Path:
        """Replace the breaks of a path with ``breaks``, which differ from them only by rounding."""
        steps = [*path.steps_after_breaks(), len(path)]
        for each, step, following in zip(breaks, steps, steps[1:], strict=False):
            if step:
                path.ends[step - 1], path.starts[step] = each.times
                path.states[step:following] += each.states[1] - path.states[step, 0]
        return Path(path.scheme, path.starts, path.ends, path.states, breaks).joined()

    def jumps(self, path: Path, units: Any) -> tuple[list[Jump], list[int]]:
        """Return the jump conditions of the moving breaks, and the indices of those breaks."""
        if not path.breaks:
            return [], []
        times, states = (np.array(part) for part in list(zip(*path.breaks, strict=True))[:2])
        points = self._field.at(times, states)
        rates, jumps, places = points.values().reshape(states.shape), [], []
        for i, (each, step) in enumerate(zip(path.breaks, path.steps_after_breaks(), strict=True)):
            for level, jump_size in self._causes(each, points.branch(2 * i), rates[i], units):
                if step and each.jumps and _runs_backwards(each, level, rates[i, 0]):
                    raise CrossesAgainstFlow(each.times[0])
                if level.by_state @ jump_size / level.rate > 1 + 1e-6:
                    raise Unresolved(SLIDES, each.times[0])
                delays = -level.by_state / level.rate, -level.by_params / level.rate
                jumps.append(Jump(step, jump_size, *delays, level.rate))
                places.append(i)
        return jumps, places

    def _causes(
        self, each: Break, branch: Branch | None, rates: Any, units: Any
    ) -> list[tuple[Level, Any]]:
        field, effect = self._field, np.abs(rates[0] - rates[1]) * (self._end - self._start)
        # The square root of a rounding error looks like a jump, and so does a singular initial
        # point.
        is_noticeable = bool(np.any(effect > 1e-5 * units)) and each.times[0] > self._start
        if branch is None:
            has_switches = isinstance(field, EagerField) and field.has_switches
            self.levels.note(JUMPS, each.jumps and has_switches)
            return []

        def form(result: Any) -> Any:
            return field.sign * np.ravel(result).real

        points, velocity = [field.sign * each.times, each.states], [field.sign, rates[0]]
        return self.levels.causes(
            Crossing(branch, points, velocity, rates, form, *each[2:]), is_noticeable
        )

    def crossed(self, each: Break, jump: Jump, change: Any, order: int) -> Any:
        """Carry a perturbation of the state across a break, with derivatives up to ``order``."""
        field = self._field
        left, right = (field.at(each.times[i : i + 1], each.states[i : i + 1]) for i in (0, 1))
        branch, (times, states), delay = left.branch(0), left.samples.points, np.float64(0)
        assert branch is not None
        for _ in range(order):  # Each Newton step makes one more order of derivative correct.
            point = times + field.sign * delay, states + advanced(field, left, change, delay, order)
            level = branch.body.level(each.cause, each.label, branch.shared, point)
            delay = field.solve.attach(np.float64(0), delay - level / jump.rate)
        change = advanced(field, left, change, delay, order)
        return advanced(field, right, change, -delay, order, delay)


def advanced(
    field: Field, point: Points, change: Any, step: Any, order: int, start: Any = 0.0
) -> Any:
    """Advance a perturbation from ``point`` by a time ``step`` that is 0 but has derivatives.

    ``change`` is added to the state and ``start`` to the time. Both also have the value 0. One
    Runge-Kutta step of the given ``order`` makes that many derivatives exact.
    """
    if order > MAX_ORDER:
        field.solve.refuse(
            "an initial time or a jump that depends on the parameters, in a derivative of order "
            f"higher than {MAX_ORDER}",
            "Rescale the time so that the initial time and the jumps are fixed.",
        )
    total, rhs = 0.0, 0.0
    for place, weight in zip(*_METHODS[order], strict=True):
        delay = start + place * step if order > 1 else None
        rhs = point.tracked((change + place * step * rhs)[None], delay)[0]
        total = total + weight * rhs
    return change + step * total
