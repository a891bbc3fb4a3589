"""Absolute tolerances for a state and its sensitivities, each in proportion to its own size.

The user's ``atol`` has the units of the state. A sensitivity has those divided by a parameter's,
so all that carries over is how small ``atol`` is beside the state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# The solvers bound a mean of the errors, in which one sensitivity among many counts for little.
TIGHTER = 0.2
EPS = np.finfo(float).eps
LOOSEST = 1e-6  # Of a size; the default atol of solve_ivp, for a state near 1.
SLACK = 30  # A solve is kept if its tolerances were no more than so many times too loose.
NUDGES = 32
_TINY = 1e-300

Slope = Callable[[Any, Any], Any]
Points = Sequence[tuple[Any, Any]]


class Tolerances:
    """``rtol``, and ``atol`` with a row for the state and one for each column of S.

    Args:
        damping: For BDF and Radau, the function of t and z that gives df/dy.
    """

    def __init__(
        self, rtol: Any, atol: Any, states: Any, t0: float, end: float, damping: Slope | None
    ) -> None:
        self._damping = damping
        self._rtol = max(float(np.min(rtol)), 100 * EPS)
        self.rtol = max(TIGHTER * self._rtol, 100 * EPS)
        self._sizes = np.abs(states).max(axis=0)
        self._given = np.broadcast_to(np.asarray(atol, float), self._sizes.shape)
        self._t0, self._span, self._latest = t0, abs(end - t0), max(abs(t0), abs(end))

    def _shares(self, sizes: Any) -> Any:
        """For each state, the part of a size that is too small to matter."""
        loosest = np.minimum(np.maximum(self._given, self._rtol), LOOSEST)
        with np.errstate(all="ignore"):
            shares = np.fmin(self._given / sizes, loosest)
        return np.maximum(shares, 1e-6 * self._rtol)

    def guess(self, slope: Slope, points: Points) -> None:
        """Set ``atol`` before a first solve, from ``points`` on the path with the initial S."""
        n = len(self._sizes)
        units = self._sizes + self._given / self._rtol
        units[units == 0] = units.max() or 1.0
        rates = np.nan_to_num([slope(t, z) for t, z in points], posinf=0, neginf=0)
        steepest = np.abs(rates[:, :n] * [[t] for t, _ in points]).max(axis=0)
        rates = np.abs(rates).max(axis=0).reshape(-1, n)
        pace = max((rates[0] / units).max(), 1 / self._span)
        starts = (np.abs(points[0][1]).reshape(-1, n) / units).max(axis=1)
        # A sensitivity is about as far ahead of the state as its slope is.
        factors = np.where(starts > 0, starts, (rates / units).max(axis=1) / pace)
        sizes = np.where(factors > 0, factors, 1.0)[:, None] * units
        self.atol = 0.03 * TIGHTER * self._shares(self._sizes) * sizes
        lateness = max((steepest / units).max(), self._latest / self._span)
        self.atol = np.maximum(self.atol, 100 * EPS * lateness * sizes)
        self.atol[0] = TIGHTER * self._given + _TINY
        wanted = TIGHTER * self._shares(self._sizes) * self._sizes
        if np.any((wanted > 0) & (SLACK * wanted < self.atol[0])):
            floor = np.maximum(self._noise(slope, points)[0], 1e3 * EPS * steepest)
            tighter = np.minimum(self.atol[0], np.maximum(wanted, floor))
            self.atol[0] = np.where(wanted > 0, tighter, self.atol[0])

    def loosen(self) -> None:
        """Ask for less, after a solve with guessed tolerances has failed."""
        self.atol = 1e4 * self.atol
        self.atol[0] = TIGHTER * self._given + _TINY

    def sharpen(self, factor: float = np.inf) -> bool:
        """Lower a loose ``rtol``, since the methods underrate their error where S' jumps."""
        before, self.rtol = self.rtol, min(self.rtol, max(self.rtol / factor, LOOSEST))
        return self.rtol < before

    def negligible(self, sizes: Any) -> Any:
        """The error that the present tolerances allow."""
        return self.atol.ravel() + self.rtol * sizes

    def retune(self, slope: Slope, points: Points, sizes: Any, steepest: Any, force: bool) -> bool:
        """Fit ``atol`` to the ``sizes`` that a solve has found, and say if it had been too loose.

        Args:
            steepest: The largest product of a slope and its time.
            force: Fit them even if they were tight enough.
        """
        sizes = sizes.reshape(self.atol.shape)
        known = sizes > 0
        shares = self._shares(sizes[0])
        sizes = np.maximum(sizes, 1e-30 * sizes.max(axis=1, keepdims=True))  # The tail of a front.
        enough = TIGHTER * np.maximum(SLACK * shares, self.rtol) * sizes
        if not force and not np.any(known & (self.atol > enough + _TINY)):
            return False
        # A step across a jump cannot be shorter than the spacing of the times.
        floor = np.minimum(1e3 * EPS * steepest.reshape(sizes.shape), 1e-5 * sizes)
        floor = np.maximum(floor, self._noise(slope, points)) + _TINY
        too_loose = bool(np.any(known & (self.atol > np.maximum(enough, SLACK * floor))))
        if too_loose or force:
            wanted = np.maximum(TIGHTER * shares * sizes, floor)
            wanted[0] = np.minimum(wanted[0], TIGHTER * self._given + _TINY)
            self.atol = np.where(known, wanted, self.atol)
        return too_loose

    def _noise(self, slope: Slope, points: Points) -> Any:
        """What rounding adds to each entry. One that cancels to 0 holds nothing else."""
        worst, n = np.zeros(self.atol.shape), len(self._sizes)
        random = np.random.default_rng(0)
        points = points[:: -1 - len(points) // 8]
        for end, z in points:
            elapsed = end - self._t0
            if not elapsed:
                continue
            t = end - 1e-6 * elapsed  # A step may end at the very place of a jump.
            # Rounding often cancels exactly, so it takes many tries to see it.
            nudges = 1 + 32 * EPS * random.uniform(-1, 1, (1 + NUDGES // len(points), z.size))
            slopes = [slope(t - i * np.spacing(t), z * nudge) for i, nudge in enumerate(nudges)]
            noise = np.ptp(slopes, axis=0).reshape(-1, n) * abs(elapsed)
            if self._damping:  # Newton's iteration has to converge to far below the tolerance.
                noise *= 1e4 / (1 + np.abs(np.diag(self._damping(t, z)) * elapsed))
            worst = np.maximum(worst, np.nan_to_num(noise, posinf=0))
        return worst
