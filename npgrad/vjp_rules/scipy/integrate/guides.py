"""The points that one of SciPy's methods has passed, which are the first guess for a path."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import integrate

from npgrad.vjp_rules.scipy.integrate.paths import Mesh, Path
from npgrad.vjp_rules.scipy.integrate.schemes import Scheme

MAX_BYTES = 1 << 25
# The points that are logged in each step of a one-step method. The others log their calls.
POINTS_PER_STEP = {"RK23": 1, "RK45": 3, "Radau": 2, "DOP853": 8}
# About so many of those points span one step of a polynomial of degree 5 and the same accuracy.
STRIDES = {"RK23": 5, "RK45": 6, "Radau": 5, "DOP853": 6, "BDF": 4, "LSODA": 3}
_STENCIL = np.arange(4)


class _Full(Exception):
    """A guide has as many points as it may."""


class Guide:
    """Times and states, of which it keeps the first ones if there are too many.

    Args:
        sign: That of the direction in which SciPy's time runs. The times here always increase.
    """

    def __init__(self, method: str, sign: float, limit: float = np.inf) -> None:
        self.method, self.sign, self._limit = method, sign, limit
        self.times: list[float] = []
        self.states: list[Any] = []
        self.calls = 0
        self.is_full = False

    def note(self, t: float, y: Any) -> None:
        """Log a point. A later call at an earlier time shows that a step was rejected."""
        times, t = self.times, self.sign * t
        self.calls += 1
        while times and times[-1] >= t:
            if len(times) == 1:
                return
            times.pop()
            self.states.pop()
        self.is_full = len(times) >= self._limit or len(times) * (y.nbytes + 150) > MAX_BYTES
        if not self.is_full:
            times.append(t)
            self.states.append(y.flatten())

    def logging(self, base: Any) -> Any:
        """Return a stand-in for the class of a one-step method, which logs its steps here."""
        guide, count = self, POINTS_PER_STEP[self.method]
        places = np.arange(1, count) / count

        class Logging(base):
            def step(self) -> Any:
                guide.note(self.t, self.y) if not guide.times else None
                message = super().step()
                if self.status != "failed" and self.t != self.t_old and not guide.is_full:
                    times, calls = self.t_old + (self.t - self.t_old) * places, self.nfev
                    if guide.may_interpolate():
                        for t, y in zip(times, self.dense_output()(times).T, strict=True):
                            guide.note(t, y)
                    guide.note(self.t, self.y)
                    self.nfev = calls
                return message

        return Logging

    def may_interpolate(self) -> bool:
        """Whether to ask for the dense output of a step. For ``DOP853`` that takes more calls."""
        return self.method != "RK23"

    def path(
        self,
        scheme: Scheme,
        start: float,
        state: Any,
        end: float,
        stride: int,
        longest: float,
        most: int,
    ) -> Path | None:
        """Return at most ``most`` steps from ``start`` towards ``end``, if the points reach on."""
        times = np.array(self.times)
        first = int(np.searchsorted(times, start, "right"))
        if first == len(times):
            return None
        low, high = max(first - 2, 0), first + stride * most + 1
        times, states = times[low:high], np.array(self.states[low:high], float)
        inner = times[first - low + stride - 1 :: stride]
        last = min(times[-1], end)
        edges = np.concatenate([[start], inner[inner < last][: most - 1], [last]])
        if len(edges) > 2 and edges[-1] - edges[-2] < 0.1 * (edges[-2] - edges[-3]):
            edges = np.delete(edges, -2)
        counts = np.ceil(np.diff(edges) / longest).astype(int)
        if counts.max() > 1:
            edges = np.append(even_cuts(edges[:-1], np.diff(edges), counts, 0), last)
        mesh = Mesh(scheme, edges[:-1], edges[1:])
        guess = _interpolated(times, states, mesh.times().ravel())
        guess = guess.reshape(len(mesh), scheme.degree + 1, -1)
        guess[0, 0] = state
        return Path(scheme, mesh.starts, mesh.ends, guess)


def even_cuts(starts: Any, lengths: Any, counts: Any, first: int = 1) -> Any:
    """List the times that divide each interval in ``counts`` equal parts."""
    owners = np.repeat(np.arange(len(counts)), counts)
    parts = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    return (starts[owners] + lengths[owners] * (parts / counts[owners]))[parts >= first]


def _interpolated(times: Any, states: Any, wanted: Any) -> Any:
    """Interpolate by the cubic through four points, or linearly where those are too uneven."""
    left = np.clip(np.searchsorted(times, wanted) - 1, 0, len(times) - 2)
    stencil = np.clip(left - 1, 0, max(len(times) - 4, 0))[:, None] + _STENCIL
    stencil = np.minimum(stencil, len(times) - 1)
    knots = times[stencil]
    with np.errstate(all="ignore"):
        ratios = (wanted[:, None] - knots)[:, None] / (knots[:, :, None] - knots[:, None])
        ratios[:, _STENCIL, _STENCIL] = 1
        weights = ratios.prod(axis=2)
        uneven = np.flatnonzero(~(np.abs(weights).sum(axis=1) < 8))
    if uneven.size:
        i = left[uneven]
        part = (wanted[uneven] - times[i]) / (times[i + 1] - times[i])
        stencil[uneven], weights[uneven] = i[:, None] + [0, 1, 0, 0], 0
        weights[uneven, 0], weights[uneven, 1] = 1 - part, part
    return (weights[:, None] @ states[stencil])[:, 0]


def solved_again(
    method: str,
    slope: Callable[[Any, Any], Any],
    span: tuple[float, float],
    state: Any,
    limit: int,
    **options: Any,
) -> Guide:
    """Run a method from a state, until it fails, ends or has passed ``limit`` points."""
    guide = Guide(method, 1.0, limit)
    guide.note(span[0], state)

    def logged(t: Any, y: Any) -> Any:
        guide.note(t, y)
        if guide.is_full or guide.calls > (len(state) + 50) * limit:
            raise _Full
        return slope(t, y)

    with warnings.catch_warnings(action="ignore"), suppress(_Full, ArithmeticError, ValueError):
        if method == "LSODA":  # The class behind solve_ivp's LSODA never frees its work arrays.
            integrate.odeint(
                logged, state, span, tcrit=span[1:], mxstep=limit, tfirst=True, **options
            )
            return guide
        kind = getattr(integrate, method)
        is_one_step = method in POINTS_PER_STEP
        make, f = (guide.logging(kind), slope) if is_one_step else (kind, logged)
        solver = make(f, span[0], state, span[1], **options)
        while solver.status == "running" and not guide.is_full:
            solver.step()
    return guide
