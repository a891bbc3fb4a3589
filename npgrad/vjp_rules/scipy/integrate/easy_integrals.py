"""The first derivatives of many smooth integrals, by one fixed rule for all of them.

It serves a model that calls ``quad`` for each of its data points.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from npgrad.solver_support.deferred import Batch
from npgrad.vjp_rules.scipy.integrate.panels import Panel, estimates

PANELS = 1, 4, 16  # In successive attempts.
MAX_CALLS, MAX_CALLS_TO_INFINITY = 150, 400  # Of the integrand, by SciPy.
MAX_ERROR = 1e-6  # SciPy's estimate, as a part of the value.
MAX_ROWS = 1 << 14  # Panels times parameters in one step, which bounds the memory.
LOOSEST, TIGHTEST = 1.5e-8, 2e-14  # Relative tolerances.


class Solved(NamedTuple):
    """An integral as SciPy has found it."""

    value: float
    error: float
    visited: list[float]
    epsabs: float
    epsrel: float

    def is_easy(self, low: float, high: float) -> bool:
        """Whether SciPy has converged so soon that the derivative will probably do so too."""
        most = MAX_CALLS if high < math.inf else MAX_CALLS_TO_INFINITY
        is_accurate = self.error <= MAX_ERROR * abs(self.value)
        return -math.inf < low < high and len(self.visited) <= most and is_accurate


def _rules(low: Any, high: Any, panels: int) -> tuple[Any, Any]:
    """Return the nodes as (integral, panel, node), and weights as (integral, panel, rule, node)."""
    u, weights = Panel(0, 1 / panels).rule(1)
    u = u + np.arange(panels)[:, None] / panels
    low, high = low[:, None, None], high[:, None, None]
    is_finite = np.isfinite(high)
    places = low + np.where(is_finite, (high - low) * u, u / (1 - u))
    stretch = np.where(is_finite, high - low, 1 / (1 - u) ** 2)
    # The outermost nodes have no weight. They give the integrand just inside of the limits.
    places[:, :1, :1], places[:, -1:, -1:] = np.nextafter(low, high), np.nextafter(high, low)
    return places, stretch[:, :, None] * weights


def _attempt(batch: Batch, owners: Any, panels: int) -> Any:
    jobs = [batch.jobs[i] for i in owners]
    low, high = np.array([job.operands[-2:] for job in jobs], float).T
    value, error, epsrel = np.array([(*job.problem[:2], job.problem.epsrel) for job in jobs]).T
    places, weights = _rules(low, high, panels)
    values, slopes = batch.push(np.repeat(owners, places[0].size), places.ravel())
    rows = np.column_stack([values, slopes]).reshape(*places.shape, -1)
    at_limits = -rows[:, 0, 0, 0], np.where(np.isfinite(high), rows[:, -1, -1, 0], 0)
    rows[:, :, [0, -1]] = 0
    # Far out in a tail the integrand is 0, and its slopes may overflow.
    is_dead = np.isinf(high)[:, None, None] & (rows[..., 0] == 0)
    rows[is_dead] = np.nan_to_num(rows[is_dead], posinf=0, neginf=0)
    found = estimates(weights.reshape(-1, *weights.shape[2:]), rows.reshape(-1, *rows.shape[2:]))
    sums, sizes, errors = (x.reshape(len(jobs), panels, -1).sum(axis=1) for x in found)
    is_good = (errors <= epsrel.clip(TIGHTEST, LOOSEST)[:, None] * sizes).all(axis=1)
    # This shows that the rule has missed no narrow feature that SciPy has met.
    is_good &= np.abs(sums[:, 0] - value) <= error + LOOSEST * sizes[:, 0]
    for position, term in enumerate(at_limits, len(jobs[0].operands) - 2):
        if position in batch.places:
            sums[:, 1 + batch.places[position].start] += term
    return np.where(is_good[:, None], sums[:, 1:], np.nan)


def slopes_of_integrals(batch: Batch) -> Any:
    """Return an array of (integral, parameter), with NaN for those that need an adaptive rule."""
    slopes, pending = np.full((len(batch.jobs), batch.size), np.nan), np.arange(len(batch.jobs))
    for panels in PANELS:
        most = max(MAX_ROWS // (panels * (1 + batch.size)), 1)
        for start in range(0, len(pending), most):
            owners = pending[start : start + most]
            slopes[owners] = _attempt(batch, owners, panels)
        pending = pending[~np.isfinite(slopes[pending]).all(axis=1)]
    return slopes
