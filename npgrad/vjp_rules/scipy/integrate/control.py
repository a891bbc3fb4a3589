"""Solving the sensitivity equations again until the error of each sensitivity is under control.

A run is repeated if its tolerances were too loose for the sizes that it found, or if it stepped
over something. The next one then stops inside of that, where the error estimate has to see it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.solver_support.sensitivity import Field, generic
from npgrad.vjp_rules.scipy.integrate.stepping import Run
from npgrad.vjp_rules.scipy.integrate.tolerances import Tolerances
from npgrad.vjp_rules.scipy.integrate.transitions import (
    TALL,
    TOO_STEEP,
    Crossing,
    Line,
    Sample,
    Search,
    spikes,
)

MAX_RUNS = 10
# Calls for each try at a first run, beyond a multiple of SciPy's. Each is looser than the last.
BUDGETS = (3_000, 10_000, 100_000)
EARLY_RUNS = 2
STEEP = 300  # A leap in a slope, beside its mean, that makes a spike.
KINKED = 30  # By this factor rtol is lowered for a function that may have kinks.
SCANNED = 100  # Times at which a parameter that seems to do nothing is looked for.
UNKNOWN = "is unknown, since the sensitivity equations could not be integrated"
_LOOSE = "is unreliable, since the sensitivity equations could not be integrated accurately"


class Control:
    """The runs for one system, whose z has the rows of ``start``: the state, then S.

    Args:
        times, states: What SciPy's own solve has returned.
        visited: The times at which that solve called the function.
    """

    def __init__(
        self,
        field: Field,
        start: Any,
        t0: Any,
        times: Any,
        states: Any,
        visited: Any,
        tolerances: Tolerances,
    ) -> None:
        self._field, self._start, self._n = field, start.ravel(), start.shape[1]
        self._t0, self._end, self._times, self._states = t0, times[-1], times, states
        self._visited, self._tolerances = visited, tolerances

    def _slope(self, t: Any, z: Any) -> Any:
        with np.errstate(all="ignore"):
            return self._field(np.float64(t), z)[0]

    def _with_state(self, y: Any) -> Any:
        return np.concatenate([y, self._start[self._n :]])

    def settle(self, solve: Callable[..., Run], stops: Any) -> tuple[Run | None, str]:
        """The last run that succeeded, and why it is doubtful. ``solve`` takes stops and calls."""
        few = np.unique(np.linspace(0, len(self._times) - 1, 5).astype(int))
        known = [(self._times[i], self._with_state(self._states[i])) for i in few]
        self._tolerances.guess(self._slope, [(self._t0, self._start), *known])
        if self._field(self._t0, self._start)[1].size:
            if any(switch.sharp for switch in self._field.switches(self._t0, self._start)):
                self._tolerances.sharpen(KINKED)
        stops = list(stops)
        for budget in BUDGETS:
            run = solve(self._in_order(stops), budget + 30 * len(self._visited))
            if run.path is not None:
                break
            self._tolerances.loosen()
        else:
            return None, UNKNOWN
        for attempt in range(MAX_RUNS):
            early = attempt < EARLY_RUNS
            more = (self._skipped(run) if early else []) + ([] if attempt else self._unfelt(run))
            inside, is_steep, doubt = self._search(run, mild=not attempt)
            if doubt:
                break
            # Later runs keep their tolerances, so that they meet a ramp where the last one did.
            found = run.kept, run.sizes, run.steepest
            loose = self._tolerances.retune(self._slope, *found, force=early and bool(inside))
            loose |= is_steep and self._tolerances.sharpen()
            if not (inside or more or loose):
                break
            stops += [*inside, *more]
            doubt = TOO_STEEP if inside else _LOOSE
            again = solve(self._in_order(stops), 10_000 + 10 * run.calls)
            if again.path is None:
                break
            run = again
        return run, doubt

    def _in_order(self, stops: list[Any]) -> Any:
        low, high = sorted([self._t0, self._end])
        ordered = np.unique(np.clip([low, *stops, high], low, high))
        return ordered if self._t0 < self._end else ordered[::-1]

    def _search(self, run: Run, mild: bool) -> tuple[list[Any], bool, str]:
        """Times inside the spikes that a run stepped over, whether it has any spike, and a doubt.

        Unless ``mild``, only tall spikes count. The run learns the sizes that they give to S.
        """
        n = self._n
        sizes = run.sizes[n:].copy()
        held = sizes * generic(sizes.shape) / 3  # So that a spike of df/dy shows too.
        typical = sizes / abs(self._end - self._t0)
        allowed = self._tolerances.negligible(run.sizes)[n:]
        inside: list[Any] = []
        tallest = [0.0]

        def line(i: int) -> Line:
            a, b = (point.t for point in run.points[i : i + 2])
            y, change = run.states[i], run.states[i + 1] - run.states[i]

            def at(t: float) -> tuple[Any, Any]:
                return np.float64(t), np.concatenate([y + (t - a) / (b - a) * change, held])

            def sample(t: float) -> Sample:
                slope, *labels = self._field(*at(t))
                return Sample(t, slope[:n], slope[n:], *labels)

            return Line(sample, lambda t: self._field.switches(*at(t)))

        def note(crossing: Crossing) -> float:
            places, heights, areas, ratios = spikes(crossing, typical)
            missed = areas > allowed if mild else (areas > 10 * allowed) & (ratios > TALL)
            run.sizes[n:] = np.maximum(run.sizes[n:], areas * missed)
            run.steepest[n:] = np.maximum(run.steepest[n:], heights * np.abs(places) * missed)
            inside.extend(np.unique(places[missed]))
            tallest.append(ratios[missed].max(initial=0))
            return tallest[-1]

        with np.errstate(all="ignore"):
            found = Search(run.points, line).run(note)
            edges = [each.samples[-8:] for each in found.crossings if each.is_edge]
            leaps = [np.ptp([sample.slopes for sample in edge], axis=0) for edge in edges]
        is_steep = max(tallest) > TALL or any(np.any(leap > STEEP * typical) for leap in leaps)
        return inside, is_steep, found.doubt

    def _skipped(self, run: Run) -> list[Any]:
        """Times in a pulse that SciPy's solve stumbled on, if the run has gone another way."""
        allowed = self._tolerances.negligible(run.sizes)[: self._n]
        if np.all(np.abs(run.path[:, : self._n] - self._states) <= 100 * allowed):
            return []
        visited = np.unique(self._visited)
        edges = np.searchsorted(visited, np.sort([point.t for point in run.points]))
        counts = np.diff(edges)
        crowded = np.flatnonzero(counts > max(15, 4 * np.median(counts)))
        return [visited[edges[i] + counts[i] * k // 4] for i in crowded for k in (1, 2, 3)]

    def _unfelt(self, run: Run) -> list[Any]:
        """Times at which a parameter acts that no step has felt, such as a dose that is now 0."""
        n = self._n
        idle = ~run.sizes.reshape(-1, n).any(axis=1)
        idle[0] = False
        if not idle.any():
            return []
        steps = np.abs([point.t - self._t0 for point in run.points])
        found = []
        for t in np.linspace(self._t0, self._end, SCANNED + 1)[1:-1]:
            i = min(int(np.searchsorted(steps, abs(t - self._t0))), len(steps) - 1)
            if steps[i] - steps[i - 1] > steps[-1] / SCANNED:
                felt = self._slope(t, self._with_state(run.states[i])).reshape(-1, n).any(axis=1)
                found += [t] if np.any(felt & idle) else []
                idle &= ~felt
        return found
