"""A *path*: the solution of an ODE over a window of time, as one polynomial for each step.

Time always increases along a path.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from npgrad.vjp_rules.scipy.integrate.schemes import Scheme


class Break(NamedTuple):
    """A tiny gap between two steps, across which the right-hand side changes piece.

    Attributes
    ----------
    times, states
        The values just before and just after the change.
    cause
        The column of the label that flips first, or a negative number if no label flips.
    label
        The lower of that label's two values.
    jumps
        Whether the right-hand side itself is discontinuous.
    """

    times: Any
    states: Any
    cause: int
    label: int
    jumps: bool


class Mesh:
    """The steps of a solution, without its values."""

    def __init__(self, scheme: Scheme, starts: Any, ends: Any) -> None:
        self.scheme, self.starts, self.ends = scheme, starts, ends
        self.lengths = ends - starts

    def __len__(self) -> int:
        return len(self.starts)

    def times(self) -> Any:
        """Return the time of each node, as an array with axes (step, node)."""
        times = self.starts[:, None] + self.lengths[:, None] * self.scheme.nodes
        times[:, -1] = self.ends
        return times

    def steps_of(self, times: Any) -> Any:
        return np.minimum(np.searchsorted(self.ends, times), len(self) - 1)

    def weights(self, steps: Any, times: Any, order: int = 0) -> Any:
        """Return the weights of the nodes in the Taylor coefficient ``order`` at ``times``."""
        lengths = self.lengths[steps]
        weights = self.scheme.weights((times - self.starts[steps]) / lengths, order)
        return weights / lengths[:, None] ** order if order else weights


class Path(Mesh):
    """A mesh with the ``states`` at its nodes, as an array with axes (step, node, entry)."""

    def __init__(
        self, scheme: Scheme, starts: Any, ends: Any, states: Any, breaks: Sequence[Break] = ()
    ) -> None:
        super().__init__(scheme, starts, ends)
        self.states, self.breaks = states, breaks

    def with_states(self, states: Any) -> Path:
        return Path(self.scheme, self.starts, self.ends, states, self.breaks)

    def steps_after_breaks(self) -> Any:
        return np.searchsorted(self.starts, [each.times[1] for each in self.breaks]).astype(int)

    def at(self, times: Any, steps: Any = None, order: int = 0) -> Any:
        """Evaluate the Taylor coefficient ``order``, by default on each time's own step."""
        steps = self.steps_of(times) if steps is None else steps
        first = self.states[steps, :1]
        change = self.weights(steps, times, order)[:, None] @ (self.states[steps] - first)
        return (change if order else first + change)[:, 0]

    def near(self, times: Any, steps: Any) -> Any:
        """Evaluate on the given steps, but use the enclosing step for a time far outside them.

        A step may be tiny, so its polynomial must not be extrapolated far.
        """
        margins = 0.1 * self.lengths
        lows, highs = self.starts - margins, self.ends + margins
        is_far = (times < lows[steps]) | (times > highs[steps])
        if is_far.any():
            steps = np.where(is_far, self.steps_of(times), steps)
            times = np.clip(times, lows[steps], highs[steps])
        return self.at(times, steps)

    def time_derivatives(self) -> Any:
        """Return the time derivative of each step's polynomial at its nodes."""
        change = self.states - self.states[:, :1]
        return self.scheme.differentiation @ change / self.lengths[:, None, None]

    def first(self, count: int) -> Path:
        """Return a path of only the first ``count`` steps."""
        breaks = [
            x for x, i in zip(self.breaks, self.steps_after_breaks(), strict=True) if i < count
        ]
        parts = self.starts[:count], self.ends[:count], self.states[:count]
        return Path(self.scheme, *parts, breaks)

    def divided(self, cuts: Any, breaks: Sequence[Break] = ()) -> Path:
        """Return the same solution with its steps also divided at ``cuts`` and at ``breaks``."""
        kept: list[Break] = []
        for each in sorted([*self.breaks, *breaks], key=lambda each: each.times[0]):
            if kept and each.times[0] <= kept[-1].times[1]:  # Merge breaks that overlap.
                last = kept.pop()
                later = each if each.times[1] > last.times[1] else last
                each = last._replace(
                    jumps=last.jumps or each.jumps,
                    times=np.array([last.times[0], later.times[1]]),
                    states=np.array([last.states[0], later.states[1]]),
                )
            kept.append(each)
        gaps = np.reshape([each.times for each in kept], (-1, 2))
        edges = np.unique(np.concatenate([self.starts, self.ends, cuts]))
        edges = edges[(edges >= self.starts[0]) & (edges <= self.ends[-1])]
        edges = np.union1d(edges[np.searchsorted(gaps.ravel(), edges) % 2 == 0], gaps)
        is_step = ~np.isin(edges[:-1], gaps[:, 0]) if kept else slice(None)
        mesh = Mesh(self.scheme, edges[:-1][is_step], edges[1:][is_step])
        if not len(mesh):
            return self
        old = self.steps_of((mesh.starts + mesh.ends) / 2)
        states = self.states[old]
        new = np.flatnonzero((mesh.starts != self.starts[old]) | (mesh.ends != self.ends[old]))
        nodes = self.scheme.degree + 1
        found = self.at(mesh.times()[new].ravel(), np.repeat(old[new], nodes))
        states[new] = found.reshape(len(new), nodes, states.shape[2])
        states[0, 0] = self.states[0, 0]
        kept = [each for each in kept if each.times[1] <= mesh.starts[-1]]
        return Path(self.scheme, mesh.starts, mesh.ends, states, kept).joined()

    def joined(self) -> Path:
        """Make the states of adjacent steps agree with each other, or with a break between them."""
        states = self.states
        states[1:, 0] = states[:-1, -1]
        pairs = list(zip(self.breaks, self.steps_after_breaks(), strict=True))
        for each, step in pairs:
            states[step, 0] = each.states[1]
        for each, step in reversed(pairs):
            if step:
                states[step - 1, -1] = each.states[0]
        return self

    def can_move(self, shifts: Any) -> Any:
        """Return for each break whether it can move by its shift, without passing another."""
        kept = np.isfinite(shifts)
        places = np.array([each.times[0] for each in self.breaks])
        while True:
            knots = np.array([self.starts[0], *places[kept], self.ends[-1]])
            shrinks = np.diff([0, *shifts[kept], 0]) < -0.9 * np.abs(np.diff(knots))
            clashes = (shifts[kept] != 0) & (shrinks[:-1] | shrinks[1:])
            if not clashes.any():
                return kept
            kept[np.flatnonzero(kept)[clashes]] = False

    def keeping(self, mask: Any) -> Path:
        """Keep the breaks in ``mask``. The others become ordinary step boundaries."""
        starts, steps = self.starts.copy(), self.steps_after_breaks()[~mask]
        starts[steps] = self.ends[steps - 1]
        return Path(self.scheme, starts, self.ends, self.states, list(compress(self.breaks, mask)))

    def warped(self, shifts: Any) -> Path:
        """Move each break by its shift, stretch the steps in between, and update the states."""
        places = [each.times[0] for each in self.breaks]
        knots = [min(self.starts[0], places[0]), *places, self.ends[-1]]
        times = self.times()
        moves = np.interp(times, knots, [0, *shifts, 0])
        states = self.states + self.time_derivatives() * moves[..., None]
        starts, ends = self.starts + moves[:, 0], self.ends + moves[:, -1]
        breaks = []
        for each, step, shift in zip(self.breaks, self.steps_after_breaks(), shifts, strict=True):
            moved = each.times + shift
            if each.times[1] == self.starts[step]:
                starts[step] = moved[1]
            if step and each.times[0] == self.ends[step - 1]:
                ends[step - 1] = moved[0]
            breaks.append(each._replace(times=moved))
        return Path(self.scheme, starts, ends, states, breaks)
