"""Logging the points that SciPy's solver passes through, as the initial guess for a path.

Such a log is called a *guide*.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import integrate

from npgrad.vjp_rules.scipy.integrate.paths import Mesh, Path
from npgrad.vjp_rules.scipy.integrate.schemes import Scheme
from npgrad.vjp_rules.scipy.integrate.tolerances import norms

MAX_BYTES = 1 << 25
# How many points are logged in each step of a one-step method. Other methods log their calls of the
# right-hand side.
POINTS_PER_STEP = {"RK23": 1, "RK45": 3, "Radau": 2, "DOP853": 16}
# Pairs (factor, order). On an oscillation of frequency 1, each method takes steps of about factor *
# rtol ** (1 / order).
STEP_LENGTHS = {
    "RK23": (2.4, 3), "RK45": (3.2, 5), "DOP853": (5.4, 8), "Radau": (3.1, 4), "BDF": (0.95, 6),
    "LSODA": (0.26, 15),
}  # fmt: skip
THINNING = 4  # ``Plan.thin`` tries steps that are longer than usual by powers of this factor.


class _Full(Exception):
    """A guide has reached its limit on points, so the solver should stop."""


class Guide:
    """The times and states that a solver has passed through. Only the first ``limit`` are kept.

    ``sign`` is the direction of SciPy's integration. The stored times are multiplied by it, so they
    always increase.
    """

    def __init__(self, method: str, sign: float, limit: float = np.inf) -> None:
        self.method, self.sign, self._limit = method, sign, limit
        self.rtol = 1e-3  # The relative tolerance with which the method ran.
        self.times: list[float] = []
        self.states: list[Any] = []
        self.calls = 0
        self.is_near_instability = False  # Whether stability, not accuracy, has limited the steps.

    def note(self, t: float, y: Any) -> None:
        """Log a point. Logged points at later times belong to a rejected step, and are dropped."""
        times, t = self.times, self.sign * t
        self.calls += 1
        while times and times[-1] >= t:
            if len(times) == 1:
                return
            times.pop()
            self.states.pop()
        if len(times) < self._limit:
            times.append(t)
            self.states.append(y.flatten())
            if len(times) == 1:
                self._limit = min(self._limit, max(MAX_BYTES // (y.nbytes + 150), 50))

    @property
    def is_full(self) -> bool:
        return len(self.times) >= self._limit

    def logging(self, base: Any) -> Any:
        """Return a subclass of the one-step method ``base`` that logs its steps in this guide."""
        guide, count = self, POINTS_PER_STEP[self.method]
        places = np.arange(1, count) / count
        is_quick = self.method in ("RK23", "RK45")
        weights = places[:, None] ** np.arange(1, 1 + base.P.shape[1]) @ base.P.T if is_quick else 0

        class Logging(base):
            nfev: int

            def step(self) -> Any:
                if not guide.times:
                    guide.note(self.t, self.y)
                message = super().step()
                if self.status != "failed" and self.t != self.t_old and not guide.is_full:
                    length, calls = self.t - self.t_old, self.nfev
                    times = self.t_old + length * places
                    if is_quick:
                        states = self.y_old + length * (weights @ self.K)
                    # The dense output of DOP853 makes more calls, which must not count in SciPy's
                    # ``nfev``.
                    else:
                        states, self.nfev = self.dense_output()(times).T, calls
                    guide.times += [*(guide.sign * times).tolist(), guide.sign * self.t]
                    guide.states += [*states, self.y]
                    guide.calls += count
                    if guide.method == "RK45" and guide.calls % (8 * count) == 1:
                        guide.is_near_instability |= _is_near_instability(self, length)
                return message

        return Logging

    def stride(self, length: float) -> float:
        """Return how many logged points span a step of this length, at a frequency of 1."""
        factor, order = STEP_LENGTHS.get(self.method, STEP_LENGTHS["LSODA"])
        return POINTS_PER_STEP.get(self.method, 1) * length / (factor * self.rtol ** (1 / order))


def _is_near_instability(solver: Any, length: float) -> bool:
    """Return whether a step of ``RK45`` was near the limit of stability, by Shampine's test.

    The last two stages differ along the fastest mode, which gives an estimate of its eigenvalue.
    """
    apart = solver.y - solver.y_old - length * (solver.A[5] @ solver.K[:5])
    return bool(np.linalg.norm(length * (solver.K[6] - solver.K[5])) > 2.5 * np.linalg.norm(apart))


class Plan:
    """The points of a guide, and the step boundaries (``edges``) of the initial mesh."""

    def __init__(self, guide: Guide, scheme: Scheme, stride: float, end: float) -> None:
        self._scheme = scheme
        self._count = 4 if guide.rtol > 1e-5 or guide.method in POINTS_PER_STEP else 6
        self._times, self._states = np.array(guide.times), np.array(guide.states, float)
        self._end = min(self._times[-1], end)
        self._last = np.interp(self._end, self._times, np.arange(len(self._times)))
        self.edges = self._at(np.linspace(0, self._last, math.ceil(self._last / stride) + 1))

    def _at(self, positions: Any) -> Any:
        edges = np.interp(positions, np.arange(len(self._times)), self._times)
        edges[-1] = self._end
        return edges

    def _guess(self, edges: Any) -> Path:
        mesh = Mesh(self._scheme, edges[:-1], edges[1:])
        states = _interpolated(self._times, self._states, mesh.times().ravel(), self._count)
        return Path(
            self._scheme, mesh.starts, mesh.ends, states.reshape(len(mesh), -1, states.shape[1])
        )

    def thin(self, rtol: float, atol: Any) -> None:
        """Merge steps where the solution is smooth and only stability kept SciPy's steps short."""
        count = len(self.edges) - 1
        is_kept, is_open = np.zeros(count + 1, bool), np.ones(count + 1, bool)
        levels = int(math.log(max(count / 8, 1), THINNING))
        for level in range(min(levels, 4), 0, -1):
            knots = np.append(np.arange(0, count, THINNING**level), count)
            is_kept[knots] |= is_open[knots]
            states = self._guess(self.edges[knots]).states
            allowed = rtol * np.abs(states).max(axis=1) + atol + 1e-300
            is_rough = norms((self._scheme.highest @ states)[None], allowed) > 1
            is_open[:-1] &= np.repeat(is_rough, np.diff(knots))
        is_kept[[0, -1]] = True
        self.edges = self.edges[is_kept | is_open]

    def path(self, start: float, state: Any, longest: float, most: int) -> Path | None:
        """Return a guessed path of about ``most`` steps from ``start``, none above ``longest``.

        Return ``None`` if the guide does not reach beyond ``start``.
        """
        edges = self.edges[self.edges > start]
        if not edges.size:
            return None
        if (
            len(edges) > 1
            and edges[0] - start < 0.1 * (edges[1] - edges[0])
            and start > self.edges[0]
        ):
            edges = edges[1:]
        edges = np.append(start, edges[: most if len(edges) > 1.3 * most else None])
        counts = np.ceil(np.diff(edges) / longest).astype(int)
        if counts.max() > 1:
            edges = np.append(even_cuts(edges[:-1], np.diff(edges), counts, 0), edges[-1])
        path = self._guess(np.unique(edges))
        path.states[0, 0] = state
        return path


def even_cuts(starts: Any, lengths: Any, counts: Any, first: int = 1) -> Any:
    """Return the times that divide each interval into its number in ``counts`` of equal parts."""
    owners = np.repeat(np.arange(len(counts)), counts)
    parts = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    return (starts[owners] + lengths[owners] * (parts / counts[owners]))[parts >= first]


def _interpolated(times: Any, states: Any, wanted: Any, count: int) -> Any:
    """Interpolate by polynomials through ``count`` points, or fewer where the spacing is uneven."""
    count = min(count, len(times))
    first = np.minimum(
        np.maximum(np.searchsorted(times, wanted) - count // 2, 0), len(times) - count
    )
    used = np.arange(first[0], first[-1] + 1)[:, None] + np.arange(count)
    knots = times[used]
    scales = knots[:, -1:] - knots[:, :1]
    denominators = ((knots[:, :, None] - knots[:, None]) / scales[..., None] + np.eye(count)).prod(
        axis=2
    )
    rows = first - first[0]
    distances = (wanted[:, None] - knots[rows]) / scales[rows]
    distances[distances == 0] = 1e-100
    weights = distances.prod(axis=1, keepdims=True) / distances / denominators[rows]
    found = (weights[:, None] @ states[used[rows]])[:, 0]
    uneven = np.flatnonzero(~(np.abs(weights).sum(axis=1) < 10))
    if uneven.size and count > 2:
        found[uneven] = _interpolated(times, states, wanted[uneven], count - 2)
    return found


def solved_again(
    method: str,
    rhs: Callable[[Any, Any], Any],
    span: tuple[float, float],
    state: Any,
    limit: int,
    **options: Any,
) -> Guide:
    """Run one of SciPy's methods until it fails, ends or has passed ``limit`` points."""
    guide = Guide(method, 1.0, limit)
    guide.rtol = options["rtol"]
    guide.note(span[0], state)

    def logged(t: Any, y: Any) -> Any:
        guide.note(t, y)
        if guide.is_full or guide.calls > (len(state) + 50) * limit:
            raise _Full
        return rhs(t, y)

    with warnings.catch_warnings(action="ignore"), suppress(_Full, ArithmeticError, ValueError):
        if method == "LSODA":  # The class behind solve_ivp's LSODA never frees its work arrays.
            integrate.odeint(
                logged, state, span, tcrit=span[1:], mxstep=limit, tfirst=True, **options
            )
            return guide
        kind = getattr(integrate, method)
        is_one_step = method in POINTS_PER_STEP
        make, f = (guide.logging(kind), rhs) if is_one_step else (kind, logged)
        solver = make(f, span[0], state, span[1], **options)
        while solver.status == "running" and not guide.is_full:
            solver.step()
    return guide
