"""Refining the guess for one *window* of an ODE's solution, until its sensitivities are accurate.

A window is a run of consecutive steps. Each round linearises the ODE at the nodes of all its steps
at once, and makes one sweep through them. That gives the Newton correction of the path, the
sensitivities, and a local error estimate for each step. The path is then corrected, steps that are
too long are divided, and breaks are inserted at the switches.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from npgrad.vjp_rules.scipy.integrate.breaks import (
    Breaks,
    CrossesAgainstFlow,
    Unresolved,
    singular_cuts,
)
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
MAX_SEARCHES = 4  # The most searches for switches in each round.
MAX_PARTS = 8
# Relative to a state's size. After a larger Newton correction, the error estimates of the round
# mean nothing.
MAX_CORRECTION = 0.03
MAX_ERROR = 3e-3  # A path with a larger relative error in a state never counts as solved.
LEEWAY = 30
UNKNOWN = (
    "is unknown, since the equations for the solution's derivatives (the sensitivity equations) "
    "could not be integrated. Tighten rtol and atol, and check that the right-hand side of the ODE "
    "has a finite derivative along the solution"
)
LOOSE = (
    "is unreliable, since the equations for the solution's derivatives (the sensitivity equations) "
    "could not be integrated accurately. Split the interval where the right-hand side of the ODE "
    "changes abruptly, or smooth it there"
)
_EPS = np.finfo(float).eps


class Checkpoint(NamedTuple):
    """Everything needed to continue the integration from one time.

    ``columns`` holds the sensitivities, and is ``None`` at the initial time.
    """

    time: float
    state: Any
    columns: Any
    tolerances: Tolerances


class Segment(NamedTuple):
    """A solved window: part of the solution, with the ODE linearised along it.

    Attributes
    ----------
    places
        The indices of the stepper's jumps among the path's breaks.
    solution
        The Newton correction in column 0, followed by the sensitivities.
    is_forced
        Marks, for each column, the entries whose forcing is not 0.
    units
        A typical size of each state.
    """

    path: Path
    points: Points
    stepper: Stepper
    places: list[int]
    solution: Solution
    is_forced: Any
    units: Any


def delays_along(jumps: Any, directions: Any) -> Any:
    """Return how each jump moves in time along each row of ``directions``, at a fixed state."""
    delays = np.zeros((len(directions), len(jumps)))
    for i, jump in enumerate(jumps):
        delays[:, i] = directions[:, : len(jump.by_params)] @ jump.by_params
    return delays


def _leading(holds: Any) -> int:
    """Count the entries before the first that is false."""
    return len(holds) if holds.all() else int(holds.argmin())


class Window:
    """The refinement of one window.

    Parameters
    ----------
    times
        The times at which the solution will be read, or ``None`` if they are unknown.

    Attributes
    ----------
    has_diverged
        Whether the guess was too poor for Newton's method, so that the window was cut short.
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
        """Solve a guessed path or its first part. Return the segment and its final checkpoint."""
        self._shortest = 1e-15 * (path.ends[-1] - path.starts[0])
        for attempt in range(2 * MAX_ROUNDS):
            path, points = self._divided_at_switches(path)
            self._units = self._known.seeing(np.abs(path.states).max(axis=(0, 1))[None]).units()
            try:
                segment, values, usable = self._linearized(path, points)
            except CrossesAgainstFlow as error:  # SciPy's trial points scatter around a jump.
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
        """Reflect states that overshoot 0 slightly and give NaN, as under a square root."""
        is_outside = np.isnan(values).any(axis=2, keepdims=True)
        is_outside = (
            is_outside & (path.states < 0) & (path.states > -MAX_CORRECTION / 30 * self._units)
        )
        is_outside[0, 0] = False
        return (
            path.with_states(np.where(is_outside, -path.states, path.states))
            if is_outside.any()
            else None
        )

    def _cut_short(self, path: Path, count: int) -> Path:
        """Keep the first ``count`` steps. If that is 0, start again with one much shorter step."""
        self.has_diverged = True
        if count:
            return path.first(count)
        start, end = path.starts[:1], path.starts[:1] + path.lengths[0] / MAX_PARTS
        if end[0] - start[0] < 64 * np.spacing(abs(start[0])):
            raise Unresolved(UNKNOWN)
        first = path.first(1)
        rhs = np.nan_to_num(self._field.rhs(start[0], first.states[0, 0]), posinf=0, neginf=0)
        states = first.states[:, :1] + (end - start) * path.scheme.nodes[:, None] * rhs
        return Path(path.scheme, start, end, states, first.breaks)

    def _line(self, path: Path) -> Any:
        return self._breaks.line(path.near, path.starts[0])

    def _around(self, path: Path, steep: Steep | None) -> tuple[Any, list[Break]]:
        if steep is None:
            return np.zeros(0), []
        return steep.cuts, self._breaks.made(path.near, steep.edges, path.starts[0])

    def _ignored(self) -> Any:
        """Return the switches not to search for. None is ignored above the first order.

        Even a kink adds a term to a second derivative.
        """
        return self._breaks.crossings.ignored if self._order == 1 else ()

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
        """Sweep once. Return the segment, the right-hand side and the number of finite steps."""
        field, shape = self._field, path.states.shape
        values, derivatives = points.forcing(self._units)
        values, directions = values.reshape(shape), field.columns.matrix
        forcing = np.empty((1 + len(directions), *shape))
        forcing[0] = values - path.time_derivatives()
        forcing[1:] = derivatives.swapaxes(0, 1).reshape(len(directions), *shape)
        if not np.isfinite(forcing.sum()):  # A solve may start at a singular point.
            forcing[:, :, 0] = np.nan_to_num(forcing[:, :, 0], posinf=0, neginf=0)
            if (usable := _leading(np.isfinite(forcing).all(axis=(0, 2, 3)))) < len(path):
                return None, values, usable  # type: ignore[return-value]
        jumps, places = self._breaks.jumps(path, self._units)
        # New parameters have turned up, which only the branch beyond a break reads.
        if field.params.size > directions.shape[1]:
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
        """Return the checkpoint at the end of an accurate segment, or else an improved path."""
        path, nodes, method = segment.path, segment.solution.nodes, self._method
        states = path.states + nodes[0]
        sizes = np.abs(nodes).max(axis=2)
        corrections, sizes[0] = sizes[:1].copy(), np.abs(states).max(axis=1)
        guessed = self._known.seeing(np.abs(path.states).max(axis=(0, 1))[None])
        rtol, reach = guessed.rtol, guessed.sizes[0] + guessed.atol / guessed.rtol
        if 0 < (bounded := _leading(norms(corrections, reach + 1e-300) < 10)) < len(path):
            return self._cut_short(self._corrected(segment, states), bounded)
        errors, leeway = segment.solution.errors(), self._leeway(segment)
        while True:
            scale = guessed.sizes[0] + 1e-6 * self._units + 1e3 * self._known.noise[0]
            trusted = _leading(norms(corrections, scale) < MAX_CORRECTION)
            tolerances = self._known.seeing(sizes[:, : trusted or None].max(axis=1))
            allowed = tolerances.allowed(sizes, segment.is_forced)
            allowed *= leeway[:, None]
            ratios = norms(errors, allowed)
            parts = np.ceil(np.minimum((2 * ratios) ** (1 / path.scheme.degree), MAX_PARTS))
            parts = np.where(ratios > 1, parts, 1).astype(int)
            is_suspect = attempt > 2 or attempt > 0 and (trusted < len(path) or parts.mean() > 2)
            if self._knows_noise or not is_suspect:
                break
            self._measure_noise(segment, states)
        is_short = path.lengths < np.maximum(64 * np.spacing(np.abs(path.ends)), self._shortest)
        # A correction that changes sign within a step is interpolation error of the guess, and
        # cancels.
        drifts = np.maximum(np.abs(path.scheme.mean @ nodes[:1]), corrections / 10)
        # SciPy's first step has a low order, so allow it a larger error.
        if self._start.columns is None:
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
        if attempt > 1 and trusted < len(path):
            return self._cut_short(path, trusted)
        # Accept a shorter window, in order to make progress.
        if attempt >= MAX_ROUNDS // 4 and attempt % 4 == 0:
            return path.first(max(_leading(is_good), len(path) // 2, 1))
        parts[is_short], parts[trusted:] = 1, 1
        return self._refined(segment, states, parts, cuts, found)

    def _last_state(self, segment: Segment, corrected: Any) -> Any:
        """Return the final state, uncorrected if the correction would cross a switch.

        No break would record such a crossing.
        """
        if not segment.points.has_switches:
            return corrected
        both = np.stack([segment.path.states[-1, -1], corrected])[None]
        times = np.full((1, 2), segment.path.ends[-1])
        flips = sharp_flips(times, self._field.at(times, both).labels(), self._ignored())
        return both[0, 0] if flips.low.size else corrected

    def _leeway(self, segment: Segment) -> Any:
        """Return the factor by which the error of each step's polynomial may exceed the tolerance.

        For a smooth right-hand side, collocation is far more accurate at the end of a step than
        inside it (superconvergence). Only the end matters in a step that contains no output time.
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
            # A sensitivity may have a thin initial layer, at the start or after a break.
            layers = np.intersect1d(np.flatnonzero(parts > 3), [0, *old.steps_after_breaks()])
            offsets = path.lengths[layers] / parts[layers] * 3.0 ** -np.arange(1, 6)[:, None]
            cuts = np.append(cuts, path.starts[layers] + offsets)
            if self._ignored():
                flips = sharp_flips(old.times(), segment.points.labels(), ())
                is_alone = np.bincount(flips.steps, minlength=len(old)) == 1
                flips = flips.where(((parts > 1) & is_alone)[flips.steps])
                found = found + (self._breaks.at_flips(path, flips, ()) if flips.low.size else [])
        return self._limited(path.divided(cuts, found)) if cuts.size or found else path

    def _measure_noise(self, segment: Segment, states: Any) -> None:
        """Measure the rounding noise, by solving again with the inner nodes slightly perturbed."""
        path, random = segment.path, np.random.default_rng(0)
        times, moved = path.times(), path.states.copy()
        for x in times[:, 1:-1], moved[:, 1:-1]:
            x *= 1 + 8 * _EPS * random.uniform(-1, 1, x.shape)
        other, _, usable = self._linearized(path.with_states(moved), self._field.at(times, moved))
        self._knows_noise, nodes = True, segment.solution.nodes
        if usable == len(path) and other.solution.nodes.shape == nodes.shape:
            noise = np.abs(other.solution.nodes - nodes)
            noise[0] = np.abs(moved + other.solution.nodes[0] - states)
            # Count only the local noise of a step, since an unstable ODE magnifies earlier noise.
            local = np.abs(path.scheme.highest @ (other.solution.nodes - nodes)).max(axis=1)
            local[0] = np.minimum(noise[0].max(axis=(0, 1)), 1e3 * local[0])
            self._known = self._known.seeing(0 * local)
            self._known = self._known._replace(noise=np.fmax(self._known.noise, local))
