"""Integrating the sensitivities of an ODE window by window, along SciPy's own solution."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from npgrad.core.values import raw
from npgrad.vjp_rules.scipy.integrate.breaks import Breaks, Unresolved
from npgrad.vjp_rules.scipy.integrate.fields import Field
from npgrad.vjp_rules.scipy.integrate.guides import STEP_LENGTHS, Guide, Plan, solved_again
from npgrad.vjp_rules.scipy.integrate.methods import choose
from npgrad.vjp_rules.scipy.integrate.paths import Path
from npgrad.vjp_rules.scipy.integrate.patterns import MAX_DENSE
from npgrad.vjp_rules.scipy.integrate.tolerances import ROUNDING, Tolerances
from npgrad.vjp_rules.scipy.integrate.windows import UNKNOWN, Checkpoint, Segment, Window

# The nodes of this many steps find any pulse that lasts a hundredth of the interval.
LEAST_STEPS = 14
MAX_STALLS = 30
# The largest relative tolerance for a system with few states, where more accuracy than SciPy's
# default costs little.
LOOSEST_IF_SMALL = 1e-5


@dataclass
class Problem:
    """An initial value problem that SciPy has solved. Its times are multiplied by ``Field.sign``.

    Attributes
    ----------
    t0, y0
        The initial time and state, which may be tracked.
    options
        The other keywords that SciPy's method needs to solve the problem again.
    """

    t0: Any
    y0: Any
    guide: Guide
    is_stiff: bool
    rtol: float
    atol: Any
    max_step: float
    critical: Any  # Times that no step may cross, as in odeint's ``tcrit``.
    options: dict[str, Any]


class March:
    """Solves the windows of a problem in order, starting from any checkpoint.

    ``loosest`` is an upper limit on the relative tolerance, whatever the problem's own is.
    """

    def __init__(
        self, field: Field, problem: Problem, times: Any, is_dense: bool, order: int, loosest: float
    ) -> None:
        self._field, self._problem, self._order, end = field, problem, order, times[-1]
        self._times = None if is_dense or order > 1 else times
        self.start, state = float(raw(problem.t0)), np.array(raw(problem.y0), float).ravel()
        # Only the error of the first derivative is estimated. Higher derivatives are less accurate,
        # so the tolerance is tightened for each order.
        rtol = max(problem.rtol * 0.03 ** (order - 1), ROUNDING)
        self.rtol = rtol = min(rtol, loosest, LOOSEST_IF_SMALL if field.size <= MAX_DENSE else 1)
        atol = np.broadcast_to(np.asarray(problem.atol, float), state.shape) * rtol / problem.rtol
        problem.guide.rtol = problem.rtol
        blank = np.zeros((1, len(state)))
        self.first = Checkpoint(self.start, state, None, Tolerances(rtol, atol, blank, blank))
        point, known = field.at(np.array([self.start]), state), self.first.tolerances
        self.plan: Plan | None
        self.method, self.plan = choose(field, point, problem.guide, problem.is_stiff, end, known)
        field.columns.limit = self.method.columns
        self.breaks, self._caveat = Breaks(field, self.start, end), ""
        self._longest = min((end - self.start) / LEAST_STEPS, 3 * problem.max_step)
        self._most_steps = 20_000 + 30 * problem.guide.calls

    def segments(
        self, at: Checkpoint, end: float, plan: Plan | None
    ) -> Iterator[tuple[Checkpoint, Segment]]:
        """Yield the checkpoint at the start of each window, and the window's solved segment."""
        method, steps, stalls, tighter = self.method, 0, 0, 1.0
        most = method.steps
        while True:
            path = self._guess(plan, at, most) if plan else None
            if path is None:
                plan = self._solved_again(at, end, most, tighter)
                path = self._guess(plan, at, most) or self._constant(at, end)
            window = Window(self._field, method, self.breaks, at, self._order, self._times)
            segment, after = window.settle(path)
            self._caveat = self._caveat or window.caveat
            yield at, segment
            if after.time >= end - self.margin(end):
                return
            steps += len(segment.path)
            is_short = after.time - at.time < 1e-3 * (at.time - self.start) / steps
            has_moved = np.any(np.abs(after.state - at.state) > 1e-2 * segment.units)
            stalls = 0 if not is_short else stalls + (not has_moved)
            if stalls > MAX_STALLS or steps > self._most_steps:
                raise Unresolved(UNKNOWN)
            at, most = after, min(2 * most, method.steps)
            if window.has_diverged:
                plan, tighter = None, max(tighter / 10, 1e-3)
                most = min(2 * len(segment.path) + 16, method.steps)

    @property
    def caveat(self) -> str:
        return self.breaks.levels.caveat or self._caveat

    def margin(self, end: float) -> float:
        """Return how far a path may fall short of ``end``, to allow for a break there."""
        return 4e-11 * (end - self.start) + 64 * np.spacing(abs(end))

    def _guess(self, plan: Plan, at: Checkpoint, most: int) -> Path | None:
        path = plan.path(at.time, at.state, self._longest, most)
        if path is not None and len(self._problem.critical):
            return path.divided(self._problem.critical)
        return path

    def _constant(self, at: Checkpoint, end: float) -> Path:
        scheme = self.method.scheme
        starts, ends = np.array([[at.time], [min(at.time + self._longest, end)]])
        return Path(scheme, starts, ends, np.tile(at.state, (1, scheme.degree + 1, 1)))

    def _solved_again(self, at: Checkpoint, end: float, most: int, tighter: float) -> Plan:
        problem = self._problem
        tolerances = at.tolerances.seeing(np.abs(at.state)[None])
        atol = np.minimum(problem.atol, 1e-6 * tolerances.units()) * tighter + 1e-300
        name = problem.guide.method if problem.guide.method in STEP_LENGTHS else "LSODA"
        options = problem.options | {"rtol": max(problem.rtol * tighter, ROUNDING), "atol": atol}
        guide = solved_again(name, self._field.rhs, (at.time, end), at.state, 16 * most, **options)
        return self.method.plan(guide, end, at.tolerances)
