"""Solving x' = J(t) x + r(t) on the steps of a path, and the transposed problem.

J is the Jacobian of an ODE along the path. For r = df/dp, x is the sensitivity to p. For the
path's defect, x is the correction of Newton's method. The transposed problem is the adjoint, and
it gives exactly the transposed result, so that one control of the error serves both.

Arrays have the axes (column, step, node, entry).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.vjp_rules.scipy.integrate.paths import Path

SAFETY = 0.2  # Of the highest coefficient of a step's polynomial, as an estimate of its error.
Steps = tuple[Callable[[int, Any], Any], Callable[[], tuple[Any, Any]]]
TransposedSteps = tuple[Callable[[int, Any], Any], Callable[[], Any]]


class Jump(NamedTuple):
    """What a break that moves does to a sensitivity.

    Attributes:
        step: The one that follows it.
        leap: The slope before it, less the slope after it.
        by_state, by_unknowns: The derivatives of its time. The second may be shorter than the
            vector of the unknowns, which has grown since.
        rate: How fast the path crosses the level of its switch.
    """

    step: int
    leap: Any
    by_state: Any
    by_unknowns: Any
    rate: float


class Solution(NamedTuple):
    """The values at the nodes, the delay of each jump, and the error of each step."""

    nodes: Any
    delays: Any
    errors: Callable[[], Any]


class Stepper:
    """Goes through the steps in order. A subclass solves for the nodes of one step."""

    def __init__(self, path: Path, jumps: Sequence[Jump]) -> None:
        self.scheme, self.lengths, self.jumps = path.scheme, path.lengths, jumps
        self.nbytes = 0
        self._before: dict[int, list[int]] = defaultdict(list)
        for i, jump in enumerate(jumps):
            self._before[jump.step].append(i)

    def _steps(self, forcing: Any) -> Steps:
        """Return a function that takes one step from its start to its end, and one for all nodes.

        The second also returns the errors, if they are not those of the polynomials.
        """
        raise NotImplementedError

    def _transposed_steps(self, g: Any) -> TransposedSteps:
        """The same for cotangents. The second function returns those of the forcing."""
        raise NotImplementedError

    def solve(self, start: Any, forcing: Any, delays: Any = None, kicks: Any = None) -> Solution:
        """Solve from rows of starting values.

        Args:
            delays: Those of the jumps at a fixed state, as an array of (column, jump).
            kicks: Are added at the start of each step, after its jumps.
        """
        step, finish = self._steps(forcing)
        delays = np.zeros((len(start), len(self.jumps))) if delays is None else delays.copy()
        x, starts = start, []
        for k in range(len(self.lengths)):
            for i in self._before.get(k, ()):
                delays[:, i] += x @ self.jumps[i].by_state
                x = x + delays[:, i, None] * self.jumps[i].leap
            starts.append(x if kicks is None else x + kicks[:, k])
            x = step(k, starts[-1])
        nodes = np.empty(forcing.shape)
        nodes[:, :, 0] = np.array(starts).swapaxes(0, 1)
        nodes[:, :, 1:], errors = finish()

        def estimate() -> Any:
            highest = self.scheme.highest @ (nodes - nodes[:, :, :1])
            return SAFETY * highest if errors is None else errors

        return Solution(nodes, delays, estimate)

    def pull(self, g: Any, at_end: Any) -> tuple[Any, Any, Any, Any]:
        """Return the cotangents of the four arguments of ``solve``, given those of the nodes."""
        step, finish = self._transposed_steps(g[:, :, 1:])
        delays, kicks = np.zeros((len(g), len(self.jumps))), np.empty(g[:, :, 0].shape)
        x = at_end
        for k in reversed(range(len(self.lengths))):
            x = kicks[:, k] = step(k, x) + g[:, k, 0]
            for i in reversed(self._before.get(k, ())):
                delays[:, i] = x @ self.jumps[i].leap
                x = x + delays[:, i, None] * self.jumps[i].by_state
        return x, finish(), delays, kicks
