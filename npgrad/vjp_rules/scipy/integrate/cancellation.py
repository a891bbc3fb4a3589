"""Finding out whether a sensitivity is the small remainder of a far larger one.

In the fast phase of a relaxation oscillation, a sensitivity grows by orders of magnitude and then
falls back. An error that was small beside the peak need not fall with it, so control of the local
error says nothing of the result. A disturbance that is put in at the peak shows what remains of it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from npgrad.vjp_rules.scipy.integrate.tolerances import padded
from npgrad.vjp_rules.scipy.integrate.windows import Segment

CANCELS = (
    "is unreliable, since it is what remains of a far larger derivative at an earlier time, and "
    "rounding errors hide it"
)
AGREEMENT = 0.02  # Of two results. The one with the tighter tolerance is then far better.
NEGLIGIBLE = 1e-10  # Of a peak. What is smaller is lost in rounding at any tolerance.


class Cancellation:
    """Follows the peak of each column of the sensitivities, and how far it falls afterwards."""

    def __init__(self) -> None:
        # For each column: the time of its peak, its value there, and its change over that step.
        self._times, self._peaks, self._changes = np.zeros(0), np.zeros((0, 0)), np.zeros((0, 0))
        self.fall = 1.0  # The largest factor by which a column has fallen from its peak.

    def observe(self, segment: Segment) -> None:
        """Take in the next window."""
        nodes, path, known = segment.solution.nodes[1:], segment.path, len(self._times)
        self._units, self._last = segment.units, nodes[:, -1]
        if not len(nodes):
            return
        if known < len(nodes):
            self._times = np.append(self._times, np.zeros(len(nodes) - known))
            self._peaks, self._changes = (
                padded(x.reshape(known, nodes.shape[-1]), len(nodes))
                for x in (self._peaks, self._changes)
            )
        sizes, before = self._size(nodes[:, :, ::2], (2, 3)), self._size(self._peaks, 1)
        highest = np.maximum(np.maximum.accumulate(sizes, axis=1), before[:, None])
        falls = highest / (sizes + NEGLIGIBLE * highest + 1e-300)
        column, step = np.unravel_index(falls.argmax(), falls.shape)
        if falls[column, step] > self.fall:
            self.fall, self._column = falls[column, step], column
            top = sizes[column, : step + 1].argmax()
            self._worst = self._times[column], self._peaks[column], self._changes[column]
            if sizes[column, top] > before[column]:
                first, last = nodes[column, top, [0, -1]]
                self._worst = path.ends[top], np.maximum(abs(first), abs(last)), last - first
        columns, tops = np.arange(len(nodes)), sizes.argmax(axis=1)
        is_higher, steps = sizes[columns, tops] > before, nodes[columns, tops]
        self._times = np.where(is_higher, path.ends[tops], self._times)
        self._peaks = np.where(is_higher[:, None], np.abs(steps).max(axis=1), self._peaks)
        self._changes = np.where(is_higher[:, None], steps[:, -1] - steps[:, 0], self._changes)

    def _size(self, x: Any, axis: Any = None) -> Any:
        return (np.abs(x) / self._units).max(axis=axis)

    @property
    def time(self) -> float:
        """That of the peak before the largest fall."""
        return float(self._worst[0])

    def magnification(self, segments: Iterable[Segment]) -> float:
        """Return by what factor a relative error at that peak has grown by the end.

        Args:
            segments: Those from the peak on.
        """
        _, peak, change = self._worst
        # Unlike a random direction, this keeps the linear invariants, as a real error does.
        kick, x = change * (self._size(peak) / (self._size(change) + 1e-300)), None
        for segment in segments:
            path = segment.path
            forcing = np.zeros((1, *path.states.shape))
            kicks = forcing[:, :, 0].copy()
            if x is None:
                kicks[0, path.steps_of(self.time)], x = kick, forcing[:, 0, 0]
            x = segment.stepper.solve(x, forcing, kicks=kicks).nodes[:, -1, -1]
        left = self._size(self._last[self._column]) + NEGLIGIBLE * self._size(peak)
        return float(self._size(x) / left)

    def agree(self, one: Cancellation, other: Cancellation) -> bool:
        """Whether two solves end alike in the column that has fallen furthest here."""
        loose, tight = one._last[self._column], other._last[self._column]
        allowed = AGREEMENT * self._size(tight) + NEGLIGIBLE * self._size(self._worst[1])
        return bool(self._size(tight[-1] - loose[-1]) <= allowed)
