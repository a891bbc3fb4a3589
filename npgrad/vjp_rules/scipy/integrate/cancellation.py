"""Detecting a sensitivity that is the small remainder of a far larger one.

In the fast phase of a relaxation oscillation, a sensitivity grows by orders of magnitude and then
falls back. An error that was small relative to the peak need not fall with it, so local error
control says nothing about the result. To measure what remains of such an error, a perturbation is
injected at the peak and propagated to the end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from npgrad.vjp_rules.scipy.integrate.tolerances import padded
from npgrad.vjp_rules.scipy.integrate.windows import Segment

CANCELS = (
    "is unreliable, since it is the small remainder of a far larger derivative at an earlier time, "
    "and rounding errors hide it. Integrate over a shorter interval, or check it with finite "
    "differences"
)
# Two results agree if their relative difference is below this. The one from the tighter tolerance
# is then far more accurate.
AGREEMENT = 0.02
NEGLIGIBLE = 1e-10  # Relative to a peak. Anything smaller is lost in rounding at any tolerance.


class Peaks(NamedTuple):
    """For each column, the time of a peak, its size in each state and its change over that step."""

    times: Any
    sizes: Any
    changes: Any

    def extended(self, count: int, states: int) -> Peaks:
        """Add zeros for new columns."""
        sizes, changes = (padded(x.reshape(len(x), states), count) for x in self[1:])
        return Peaks(np.append(self.times, np.zeros(count - len(self.times))), sizes, changes)

    def replaced(self, where: Any, other: Peaks) -> Peaks:
        return Peaks(
            *[np.where(where, new.T, old.T).T for old, new in zip(self, other, strict=True)]
        )


class Cancellation:
    """Tracks the peak of each column of the sensitivities, and how far the column then falls.

    Attributes
    ----------
    falls
        The largest factor by which each column has fallen from an earlier peak.
    """

    def __init__(self) -> None:
        self.falls = np.zeros(0)
        self._highest = self._before_fall = Peaks(np.zeros(0), np.zeros(0), np.zeros(0))
        self._units: Any = None
        self._last_step: Any = None

    def observe(self, segment: Segment) -> None:
        """Update the peaks and the falls with the next segment of the solution."""
        nodes = segment.solution.nodes[1:]
        self._units, self._last_step, count = segment.units, nodes[:, -1], len(nodes)
        if not count:
            return
        if len(self.falls) < count:
            self.falls = np.append(self.falls, np.ones(count - len(self.falls)))
            self._highest = self._highest.extended(count, nodes.shape[-1])
            self._before_fall = self._before_fall.extended(count, nodes.shape[-1])
        sizes, before = self._size(nodes[:, :, ::2], (2, 3)), self._size(self._highest.sizes)
        highest = np.maximum(np.maximum.accumulate(sizes, axis=1), before[:, None])
        falls, columns = highest / (sizes + NEGLIGIBLE * highest + 1e-300), np.arange(count)

        def peaks_until(steps: Any) -> Peaks:
            heights = highest[columns, steps]
            tops = (sizes == heights[:, None]).argmax(axis=1)
            top = nodes[columns, tops]
            found = Peaks(segment.path.ends[tops], np.abs(top).max(axis=1), top[:, -1] - top[:, 0])
            return self._highest.replaced(heights > before, found)

        if (is_further := falls.max(axis=1) > self.falls).any():
            self.falls = np.where(is_further, falls.max(axis=1), self.falls)
            found = peaks_until(falls.argmax(axis=1))
            self._before_fall = self._before_fall.replaced(is_further, found)
        self._highest = peaks_until(-1)

    def _size(self, x: Any, axis: Any = -1) -> Any:
        return (np.abs(x) / self._units).max(axis=axis)

    def spoiled_columns(
        self, max_growth: float, segments_from: Callable[[float], Iterable[Segment]]
    ) -> Any:
        """Return the columns in which a relative error at the peak grows by over ``max_growth``."""
        columns = np.flatnonzero(self.falls >= max_growth)
        if not columns.size:
            return columns
        times, peaks, changes = (x[columns] for x in self._before_fall)
        # Perturb along the column's own change. Like an integration error, that respects the ODE's
        # conservation laws.
        impulses = changes * (self._size(peaks) / (self._size(changes) + 1e-300))[:, None]
        errors, is_waiting = np.zeros(impulses.shape), np.ones(len(columns), bool)
        for segment in segments_from(times.min()):
            path = segment.path
            forcing = np.zeros((len(errors), *path.states.shape))
            added = forcing[:, :, 0].copy()
            due = np.flatnonzero(is_waiting & (times <= path.ends[-1]))
            added[due, path.steps_of(times[due])], is_waiting[due] = impulses[due], False
            errors = segment.stepper.solve(errors, forcing, impulses=added).nodes[:, -1, -1]
        final = self._size(self._last_step[columns], (1, 2)) + NEGLIGIBLE * self._size(peaks)
        return columns[~(self._size(errors) < max_growth * final)]

    def agree(self, columns: Any, looser: Cancellation, tighter: Cancellation) -> bool:
        """Return whether two solves end with the same ``columns``, on the scale of this solve."""
        loose, tight = looser._last_step[columns], tighter._last_step[columns]
        noise = NEGLIGIBLE * self._size(self._before_fall.sizes[columns])
        allowed = AGREEMENT * self._size(tight, (1, 2)) + noise
        return bool(np.all(self._size(tight[:, -1] - loose[:, -1]) <= allowed))
