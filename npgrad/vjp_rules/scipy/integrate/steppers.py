"""Solving the linear ODE x' = J(t) x + r(t) on the steps of a path, and its adjoint.

J is the Jacobian of the user's ODE along the path, and r is the *forcing*. For r = df/dp, x is the
sensitivity to p. If r is the defect of the path, x is the Newton correction. The adjoint is the
exact transpose of the discrete steps, so one error control serves both directions.

Arrays have the axes (column, step, node, entry).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npgrad.vjp_rules.scipy.integrate.paths import Path

# The local error estimate is this fraction of the highest Legendre coefficient of a step's
# polynomial.
SAFETY = 0.2
Steps = tuple[Callable[[int, Any], Any], Callable[[], tuple[Any, Any]]]
TransposedSteps = tuple[Callable[[int, Any], Any], Callable[[], Any]]


class Jump(NamedTuple):
    """The jump condition that a moving break imposes on the sensitivities.

    Attributes
    ----------
    step
        The index of the step that follows the break.
    jump_size
        The right-hand side before the break minus the right-hand side after it.
    by_state, by_params
        The derivatives of the time of the break. ``by_params`` may be shorter than the parameter
        vector, which may have grown since.
    rate
        The time derivative of the switch's level function along the path.
    """

    step: int
    jump_size: Any
    by_state: Any
    by_params: Any
    rate: float


class Solution(NamedTuple):
    """The values at the nodes, the shift of each jump in time, and the local error estimates."""

    nodes: Any
    delays: Any
    errors: Callable[[], Any]


class Stepper:
    """Integrates over the steps of a path in order. A subclass solves for the nodes of one step."""

    def __init__(self, path: Path, jumps: Sequence[Jump]) -> None:
        self.scheme, self.lengths, self.jumps = path.scheme, path.lengths, jumps
        self.nbytes = 0
        self._before: dict[int, list[int]] = defaultdict(list)
        for i, jump in enumerate(jumps):
            self._before[jump.step].append(i)

    def _steps(self, forcing: Any) -> Steps:
        """Return the functions ``step(k, x)`` and ``finish()`` for one forward sweep.

        ``step`` maps the value at the start of step ``k`` to the value at its end. ``finish``
        returns the values at all nodes after each step's first, and the local error estimates.
        Those are ``None`` if they should be taken from the polynomials.
        """
        raise NotImplementedError

    def _transposed_steps(self, g: Any) -> TransposedSteps:
        """Return the functions ``step(k, x)`` and ``finish()`` for one adjoint sweep.

        ``step`` maps the cotangent at the end of step ``k`` to the cotangent at its start.
        ``finish`` returns the cotangents of the forcing.
        """
        raise NotImplementedError

    def solve(self, start: Any, forcing: Any, delays: Any = None, impulses: Any = None) -> Solution:
        """Solve the linear ODE, with one column for each row of initial values in ``start``.

        Parameters
        ----------
        delays
            The shift of each jump in time if the state were fixed, with axes (column, jump).
        impulses
            Values that are added at the start of each step, after its jumps.
        """
        step, finish = self._steps(forcing)
        delays = np.zeros((len(start), len(self.jumps))) if delays is None else delays.copy()
        x, starts = start, []
        for k in range(len(self.lengths)):
            for i in self._before.get(k, ()):
                delays[:, i] += x @ self.jumps[i].by_state
                x = x + delays[:, i, None] * self.jumps[i].jump_size
            starts.append(x if impulses is None else x + impulses[:, k])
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
        delays, impulses = np.zeros((len(g), len(self.jumps))), np.empty(g[:, :, 0].shape)
        x = at_end
        for k in reversed(range(len(self.lengths))):
            x = impulses[:, k] = step(k, x) + g[:, k, 0]
            for i in reversed(self._before.get(k, ())):
                delays[:, i] = x @ self.jumps[i].jump_size
                x = x + delays[:, i, None] * self.jumps[i].by_state
        return x, finish(), delays, impulses
