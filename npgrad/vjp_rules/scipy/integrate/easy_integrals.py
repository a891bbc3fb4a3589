"""The first derivatives of many smooth integrals, computed with one fixed quadrature rule.

This speeds up a model that calls ``quad`` for each of its data points.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from npgrad.solver_support.deferred import Batch
from npgrad.vjp_rules.scipy.integrate.panels import Panel, estimates, interpolation

PANELS = 1, 4, 16  # The number of panels in each successive attempt.
# An integral is easy only if SciPy called the integrand at most this often.
MAX_CALLS, MAX_CALLS_TO_INFINITY = 150, 400
MAX_ERROR = 1e-6  # The largest error estimate from SciPy, relative to the value.
MAX_ROWS = 1 << 14  # The most panels times parameters in one call, which bounds the memory.
MAX_RTOL, MIN_RTOL = 1.5e-8, 2e-14
# How far the integrand may differ from a panel's interpolating polynomial, relative to its largest
# value.
MAX_MISFIT = 1e-5


class Found(NamedTuple):
    """SciPy's result for one integral, with the points that it visited and its tolerances."""

    value: float
    error: float
    visited: list[float]
    epsabs: float
    epsrel: float

    def is_easy(self, low: float, high: float) -> bool:
        """Return whether SciPy converged so fast that the derivative will probably do so too."""
        most = MAX_CALLS if high < math.inf else MAX_CALLS_TO_INFINITY
        is_accurate = self.error <= MAX_ERROR * abs(self.value)
        return -math.inf < low < high and len(self.visited) <= most and is_accurate


def _rows(batch: Batch, owners: Any, low: Any, high: Any, panels: int) -> Any:
    """Return the integrand and its derivatives, after a change of variable onto (0, 1).

    The result has the axes (integral, panel, node, entry), and entry 0 is the integrand.
    """
    u = (Panel(0, 1).rule(1)[0] + np.arange(panels)[:, None]) / panels
    low, high = low[:, None, None], high[:, None, None]
    is_finite = np.isfinite(high)
    places = low + np.where(is_finite, (high - low) * u, u / (1 - u))
    values, derivatives = batch.push(np.repeat(owners, u.size), places.ravel())
    rows = np.column_stack([values, derivatives]).reshape(*places.shape, -1)
    # Far in a tail, where the integrand has decayed to 0, an intermediate result may overflow.
    if not is_finite.all():
        last = np.where(np.abs(rows[..., 0]) > 0, u, 0).max(axis=(1, 2), keepdims=True)
        is_dead = (rows[..., 0] == 0) | (u == u.max())
        rows[~is_finite & (last > 0) & (u > last) & is_dead] = 0
    return rows * np.where(is_finite, high - low, 1 / (1 - u) ** 2)[..., None]


def _is_resolved(values: Any) -> Any:
    """Return, for each integral, whether its integrand is free of steps that the rules miss.

    The Gauss rules cannot see a step at the centre of a panel, or at or near its ends.
    """
    misfits = np.abs(values @ interpolation().T - values).max(axis=(1, 2))
    gaps = np.abs(values[:, 1:, 0] - values[:, :-1, -1]).max(axis=1, initial=0)
    return np.maximum(misfits, gaps) <= MAX_MISFIT * np.abs(values).max(axis=(1, 2))


def _attempt(batch: Batch, owners: Any, panels: int) -> Any:
    jobs, first_limit = [batch.jobs[i] for i in owners], len(batch.jobs[0].operands) - 2
    limits = np.array([job.operands[first_limit:] for job in jobs], float).T
    problems = [job.problem for job in jobs]
    value, error, epsrel = np.array([(x.value, x.error, x.epsrel) for x in problems]).T
    rows = _rows(batch, owners, limits[0], limits[1], panels)
    is_good = _is_resolved(rows[..., 0])
    rows[:, :, [0, -1]] = 0
    found = estimates(Panel(0, 1 / panels).rule(1)[1][None], rows.reshape(-1, *rows.shape[2:]))
    sums, sizes, errors = (x.reshape(len(jobs), panels, -1).sum(axis=1) for x in found)
    is_good &= (errors <= epsrel.clip(MIN_RTOL, MAX_RTOL)[:, None] * sizes).all(axis=1)
    # Agreement with SciPy's value shows that the rule missed no narrow feature that SciPy found.
    is_good &= np.abs(sums[:, 0] - value) <= error + MAX_RTOL * sizes[:, 0]
    for side, sign in enumerate((-1, 1)):  # The boundary terms of the Leibniz rule.
        if place := batch.places.get(first_limit + side):
            term = sign * batch.push(owners, limits[side])[0]
            sums[:, 1 + place.start] += np.where(np.isfinite(limits[side]), term, 0)
    return np.where(is_good[:, None], sums[:, 1:], np.nan)


def derivatives_of_integrals(batch: Batch) -> Any:
    """Return derivatives with axes (integral, parameter), NaN where an adaptive rule is needed."""
    derivatives, pending = (
        np.full((len(batch.jobs), batch.size), np.nan),
        np.arange(len(batch.jobs)),
    )
    for panels in PANELS:
        most = max(MAX_ROWS // (panels * (1 + batch.size)), 1)
        for start in range(0, len(pending), most):
            owners = pending[start : start + most]
            derivatives[owners] = _attempt(batch, owners, panels)
        pending = pending[~np.isfinite(derivatives[pending]).all(axis=1)]
    return derivatives
