"""Improving a guess for a stretch of an ODE's solution, until its sensitivities are accurate.

Each round linearises the ODE at the nodes of all steps at once, and makes one pass through them.
That gives Newton's correction of the path, the sensitivities, and the error of each step. The path
is then corrected, the steps that are too long are divided, and breaks are put at its switches.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from npgrad.vjp_rules.scipy.integrate.breaks import Breaks, Misguided, Unresolved, singular_cuts
from npgrad.vjp_rules.scipy.integrate.fields import Field, Points
from npgrad.vjp_rules.scipy.integrate.guides import even_cuts
from npgrad.vjp_rules.scipy.integrate.methods import Method
from npgrad.vjp_rules.scipy.integrate.paths import Break, Path
from npgrad.vjp_rules.scipy.integrate.steppers import Solution, Stepper
from npgrad.vjp_rules.scipy.integrate.tolerances import Tolerances, norms, padded
from npgrad.vjp_rules.scipy.integrate.transitions import (
    Steep,
    abrupt_changes,
    labelled_ramps,
    sharp_flips,
)

MAX_ROUNDS = 40
MAX_SEARCHES = 4  # For switches, in each round.
MAX_PARTS = 8
WILD = 0.03  # Of a state's size. After a larger correction, the errors of a round say nothing.
MAX_ERROR = 3e-3  # Of a state. A path that is further off than this never counts as solved.
LEEWAY = 30
UNKNOWN = "is unknown, since the sensitivity equations could not be integrated"
LOOSE = "is unreliable, since the sensitivity equations could not be integrated accurately"
_EPS = np.finfo(float).eps


class Checkpoint(NamedTuple):
    """All that it takes to go on from a time. ``columns`` is ``None`` at the very start."""

    time: float
    state: Any
    columns: Any
    tolerances: Tolerances


class Segment(NamedTuple):
    """A stretch of the solution, linearised.

    Attributes:
        places: The positions of the stepper's jumps among the path's breaks.
        solution: Newton's correction, and then the sensitivities.
        units: A typical size of each state.
    """

    path: Path
    points: Points
    stepper: Stepper
    places: list[int]
    solution: Solution
    is_forced: Any
    units: Any


def delays_along(jumps: Any, directions: Any) -> Any:
    """Return how the time of each jump moves along some rows of the unknowns, at a fixed state."""
    delays = np.zeros((len(directions), len(jumps)))
    for i, jump in enumerate(jumps):
        delays[:, i] = directions[:, : len(jump.by_unknowns)] @ jump.by_unknowns
    return delays


def _leading(holds: Any) -> int:
    """Count the entries before the first that is false."""
    return len(holds) if holds.all() else int(holds.argmin())


class Window:
    """The rounds for one stretch.

    Args:
        times: Those at which the solution will be read, if they are known.

    Attributes:
        has_diverged: The guess was too far off for Newton's method, so the stretch was cut short.
    """

    def __init__(
        self,
        field: Field,
        method: Method,
        breaks: Breaks,
        start: Checkpoint,
        order: int,
        times: Any,
    ) -> None:
        self._field, self._method, self._breaks = field, method, breaks
        self._start, self._order, self._times = start, order, times
        self._known = start.tolerances
        self._knows_noise = self.has_diverged = False
        self._needs_grading = order > 1  # The error control sees only first derivatives.
        self.caveat = ""

    def settle(self, path: Path) -> tuple[Segment, Checkpoint]:
        """Return the first part of a guessed path, solved, and the checkpoint at its end."""
        self._shortest = 1e-15 * (path.ends[-1] - path.starts[0])
        for attempt in range(2 * MAX_ROUNDS):
            path, points = self._divided_at_switches(path)
            self._units = self._known.seeing(np.abs(path.states).max(axis=(0, 1))[None]).units()
            try:
                segment, values, usable = self._linearized(path, points)
            except Misguided as error:  # SciPy's trial points scatter around a jump.
                path = self._cut_short(path, int(np.searchsorted(path.ends, error.args[0])))
                continue
            except Unresolved as error:
                count = int(np.searchsorted(path.ends, error.args[1], "right"))
                if not count:
                    raise
                path = path.first(count)
                continue
            if usable < len(path):
                path = self._reflected(path, values) or self._cut_short(path, usable)
                continue
            outcome = self._judged(segment, values, attempt)
            if not isinstance(outcome, Checkpoint):
                path = outcome
            elif self._needs_grading and (cuts := singular_cuts(self._line(path), path)).size:
                path, self._needs_grading = path.divided(cuts), False
            else:
                return segment, outcome
        raise Unresolved(UNKNOWN)

    def _reflected(self, path: Path, values: Any) -> Path | None:
        """Mend a guess that overshoots 0 by a little, where the function takes a root."""
        is_outside = np.isnan(values).any(axis=2, keepdims=True)
        is_outside = is_outside & (path.states < 0) & (path.states > -WILD / 30 * self._units)
        is_outside[0, 0] = False
        return (
            path.with_states(np.where(is_outside, -path.states, path.states))
            if is_outside.any()
            else None
        )

    def _cut_short(self, path: Path, count: int) -> Path:
        """Keep the first steps, or if none can be kept, begin with a much shorter one."""
        self.has_diverged = True
        if count:
            return path.first(count)
        start, end = path.starts[:1], path.starts[:1] + path.lengths[0] / MAX_PARTS
        if end[0] - start[0] < 64 * np.spacing(abs(start[0])):
            raise Unresolved(UNKNOWN)
        first = path.first(1)
        slope = np.nan_to_num(self._field.slope(start[0], first.states[0, 0]), posinf=0, neginf=0)
        states = first.states[:, :1] + (end - start) * path.scheme.nodes[:, None] * slope
        return Path(path.scheme, start, end, states, first.breaks)

    def _line(self, path: Path) -> Any:
        return self._breaks.line(path.near, path.starts[0])

    def _around(self, path: Path, steep: Steep | None) -> tuple[Any, list[Break]]:
        if steep is None:
            return np.zeros(0), []
        return steep.cuts, self._breaks.made(path.near, steep.edges, path.starts[0])

    def _ignored(self) -> Any:
        """The switches that are not looked for. A kink adds a term to a second derivative."""
        return self._breaks.patience.ignored if self._order == 1 else ()

    def _divided_at_switches(self, path: Path) -> tuple[Path, Points]:
        self._has_flips = False
        for search in range(MAX_SEARCHES + 1):
            times = path.times()
            points = self._field.at(times, path.states)
            if not points.has_switches:
                break
            labels = points.labels()
            flips = sharp_flips(times, labels, self._ignored())
            if search == MAX_SEARCHES:
                self._has_flips = bool(flips.low.size)
                self._first_flip = flips.steps.min(initial=len(path))
                break
            cuts, found = self._around(path, labelled_ramps(self._line(path), times, labels))
            if flips.low.size:
                found += self._breaks.at_flips(path, flips, self._ignored())
                if search:  # There may be many in one step.
                    steps = np.unique(flips.steps)
                    cuts = np.append(
                        cuts, even_cuts(path.starts[steps], path.lengths[steps], 0 * steps + 4)
                    )
            if not (cuts.size or found):
                break
            path = self._limited(path.divided(cuts, found))
        return path, points

    def _limited(self, path: Path) -> Path:
        most = 2 * self._method.steps
        return path.first(most) if len(path) > most else path

    def _linearized(self, path: Path, points: Points) -> tuple[Segment, Any, int]:
        """Make one pass. Also return the slopes at the nodes, and how many steps are finite."""
        field, shape = self._field, path.states.shape
        values, slopes = points.forcing(self._units)
        values, directions = values.reshape(shape), field.columns.matrix
        forcing = np.empty((1 + len(directions), *shape))
        forcing[0] = values - path.slopes()
        forcing[1:] = slopes.swapaxes(0, 1).reshape(len(directions), *shape)
        if not np.isfinite(forcing.sum()):  # A solve may start at a singular point.
            forcing[:, :, 0] = np.nan_to_num(forcing[:, :, 0], posinf=0, neginf=0)
            if (usable := _leading(np.isfinite(forcing).all(axis=(0, 2, 3)))) < len(path):
                return None, values, usable  # type: ignore[return-value]
        jumps, places = self._breaks.jumps(path, self._units)
        if field.unknowns.size > directions.shape[1]:  # Only the far side of a break reads them.
            return self._linearized(path, points)
        stepper, steep = self._method.stepper(path, jumps, points, self._units, self._known.rtol)
        columns = self._start.columns
        start = np.zeros((len(forcing), field.size))
        start[1:] = (
            field.starts(directions) if columns is None else padded(columns, len(directions))
        )
        delays = np.vstack([np.zeros(len(jumps)), delays_along(jumps, directions)])
        solution = stepper.solve(start, forcing, delays)
        is_fine = np.isfinite(solution.nodes[:, :, -1]).all(axis=(0, 2))
        if steep is not None:
            is_fine &= ~(steep.reshape(shape) & solution.nodes[1:].any(axis=0))[:, 1:].any(
                axis=(1, 2)
            )
        is_forced = forcing.any(axis=(1, 2))
        return (
            Segment(path, points, stepper, places, solution, is_forced, self._units),
            values,
            _leading(is_fine),
        )

    def _judged(self, segment: Segment, values: Any, attempt: int) -> Checkpoint | Path:
        """Return the checkpoint at the end of a segment that is good, and else a better path."""
        path, nodes, method = segment.path, segment.solution.nodes, self._method
        states = path.states + nodes[0]
        sizes = np.abs(nodes).max(axis=2)
        corrections, sizes[0] = sizes[:1].copy(), np.abs(states).max(axis=1)
        guessed = self._known.seeing(np.abs(path.states).max(axis=(0, 1))[None])
        rtol, reach = guessed.rtol, guessed.sizes[0] + guessed.atol / guessed.rtol
        if 0 < (sane := _leading(norms(corrections, reach + 1e-300) < 10)) < len(path):
            return self._cut_short(self._corrected(segment, states), sane)
        errors, leeway = segment.solution.errors(), self._leeway(segment)
        while True:
            scale = guessed.sizes[0] + 1e-6 * self._units + 1e3 * self._known.noise[0]
            tame = _leading(norms(corrections, scale) < WILD)
            tolerances = self._known.seeing(sizes[:, : tame or None].max(axis=1))
            allowed = tolerances.allowed(sizes, segment.is_forced)
            allowed *= leeway[:, None]
            ratios = norms(errors, allowed)
            parts = np.ceil(np.minimum((2 * ratios) ** (1 / path.scheme.degree), MAX_PARTS))
            parts = np.where(ratios > 1, parts, 1).astype(int)
            is_suspect = attempt > 2 or attempt > 0 and (tame < len(path) or parts.mean() > 2)
            if self._knows_noise or not is_suspect:
                break
            self._measure_noise(segment, states)
        is_short = path.lengths < np.maximum(64 * np.spacing(np.abs(path.ends)), self._shortest)
        # What changes sign within a step is the error of the guess's interpolation, and cancels.
        drifts = np.maximum(np.abs(path.scheme.mean @ nodes[:1]), corrections / 10)
        if self._start.columns is None:  # SciPy's first step has a low order, so allow it more.
            drifts[:, 0] /= 10
        is_solved = norms(drifts, allowed[:1]) <= np.minimum(
            method.drift / leeway, MAX_ERROR / rtol / leeway
        ).clip(min=1)
        slack = np.clip(10 * MAX_ERROR / rtol / leeway, 1, method.slack)
        is_good = is_solved & (is_short | (ratios <= slack))
        if self._has_flips:
            is_good[self._first_flip :] = False
        cuts, found = self._around(path, abrupt_changes(self._line(path), path.times(), values))
        if is_good.all() and (attempt >= MAX_ROUNDS or not (cuts.size or found)):
            self.caveat = LOOSE if ratios.max() > 1e3 else ""
            last = self._last_state(segment, states[-1, -1])
            return Checkpoint(path.ends[-1], last, nodes[1:, -1, -1], tolerances)
        if attempt > 1 and tame < len(path):
            return self._cut_short(path, tame)
        if attempt >= MAX_ROUNDS // 4 and attempt % 4 == 0:  # Settle for a part, to get on.
            return path.first(max(_leading(is_good), len(path) // 2, 1))
        parts[is_short], parts[tame:] = 1, 1
        return self._refined(segment, states, parts, cuts, found)

    def _last_state(self, segment: Segment, corrected: Any) -> Any:
        """Leave out a last correction that crosses a switch, since no break would record that."""
        if not segment.points.has_switches:
            return corrected
        both = np.stack([segment.path.states[-1, -1], corrected])[None]
        times = np.full((1, 2), segment.path.ends[-1])
        flips = sharp_flips(times, self._field.at(times, both).labels(), self._ignored())
        return both[0, 0] if flips.low.size else corrected

    def _leeway(self, segment: Segment) -> Any:
        """Return by what factor each step's polynomial may pass the tolerance.

        If the function is smooth, collocation is far more accurate at the end of a step than
        inside it. So that is all that counts in a step in which nothing is read.
        """
        path, leeway = segment.path, np.ones(len(segment.path))
        if self._times is not None and self._method.tableau is None and segment.points.is_smooth:
            is_read = np.searchsorted(self._times, path.ends) > np.searchsorted(
                self._times, path.starts, "right"
            )
            leeway[~is_read] = min(LEEWAY, self._known.rtol**-0.25)
        return leeway

    def _corrected(self, segment: Segment, states: Any) -> Path:
        path = segment.path.with_states(states)
        if not path.breaks:
            return path
        shifts = np.zeros(len(path.breaks))
        shifts[segment.places] = segment.solution.delays[0]
        breaks = []
        for each, step in zip(path.breaks, path.steps_after_breaks(), strict=True):
            change = segment.solution.nodes[0, step - 1, -1] if step else 0
            breaks.append(each._replace(states=each.states + change))
        path.breaks = breaks
        return self._breaks.moved(path, shifts)

    def _refined(
        self, segment: Segment, states: Any, parts: Any, cuts: Any, found: list[Break]
    ) -> Path:
        old, path = segment.path, self._corrected(segment, states)
        if (steps := np.flatnonzero(parts > 1)).size:
            cuts = np.append(cuts, even_cuts(path.starts[steps], path.lengths[steps], parts[steps]))
            # A sensitivity may start with a thin layer, also after a break.
            layers = np.intersect1d(np.flatnonzero(parts > 3), [0, *old.steps_after_breaks()])
            rungs = path.lengths[layers] / parts[layers] * 3.0 ** -np.arange(1, 6)[:, None]
            cuts = np.append(cuts, path.starts[layers] + rungs)
            if self._ignored():
                flips = sharp_flips(old.times(), segment.points.labels(), ())
                is_alone = np.bincount(flips.steps, minlength=len(old)) == 1
                flips = flips.where(((parts > 1) & is_alone)[flips.steps])
                found = found + (self._breaks.at_flips(path, flips, ()) if flips.low.size else [])
        return self._limited(path.divided(cuts, found)) if cuts.size or found else path

    def _measure_noise(self, segment: Segment, states: Any) -> None:
        """Solve again with the inner nodes moved by rounding, which shows what that does."""
        path, random = segment.path, np.random.default_rng(0)
        times, moved = path.times(), path.states.copy()
        for x in times[:, 1:-1], moved[:, 1:-1]:
            x *= 1 + 8 * _EPS * random.uniform(-1, 1, x.shape)
        other, _, usable = self._linearized(path.with_states(moved), self._field.at(times, moved))
        self._knows_noise, nodes = True, segment.solution.nodes
        if usable == len(path) and other.solution.nodes.shape == nodes.shape:
            noise = np.abs(other.solution.nodes - nodes)
            noise[0] = np.abs(moved + other.solution.nodes[0] - states)
            # Only what is new in a step counts, since an unstable ODE magnifies what came before.
            local = np.abs(path.scheme.highest @ (other.solution.nodes - nodes)).max(axis=1)
            local[0] = np.minimum(noise[0].max(axis=(0, 1)), 1e3 * local[0])
            self._known = self._known.seeing(0 * local)
            self._known = self._known._replace(noise=np.fmax(self._known.noise, local))
