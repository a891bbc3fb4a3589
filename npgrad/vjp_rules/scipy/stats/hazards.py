"""Derivatives of ``logcdf`` and ``logsf``, for the tails that SciPy computes beyond underflow.

In general the size of such a derivative is ``exp(logpdf - logsf)``. Far out, both terms are huge
and their difference has no digits left. So these formulas give it in closed form, with location 0
and scale 1.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import stats

from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.error import log_ndtr_derivative
from npgrad.vjp_rules.scipy.stats.families import Formula
from npgrad.vjp_rules.scipy.stats.scores import warp


def _truncated_normal(z: Any, end: Any) -> Any:
    """Return the normal density at ``z`` over the mass between ``z`` and the larger ``end``."""
    # Mirror an interval that lies on the left, so that its mass is not a difference of nearly equal
    # numbers.
    left = end < -z
    near, far = np.where(left, -end, z), np.where(left, -z, end)
    open_ended = np.isinf(far)
    far = np.where(open_ended, np.abs(near), far)
    fall = np.where(open_ended, 0.0, np.exp((near - far) * (near + far) / 2))
    hazard = log_ndtr_derivative(-near)
    return np.where(left, fall, 1.0) * hazard / (1 - fall * hazard / log_ndtr_derivative(-far))


def _inverse_gaussian(z: Any, mu: Any, side: int) -> Any:
    """Return the density over the mass of the lower tail (``side`` 1) or the upper one (-1)."""
    root = np.sqrt(z)
    own, image = (
        log_ndtr_derivative(side * (z / mu - 1) / root),
        log_ndtr_derivative(-(z / mu + 1) / root),
    )
    return own * image / (z * root * (image + side * own))


_TAILS: list[tuple[Any, str, Formula]] = [
    (stats.norm, "logcdf", log_ndtr_derivative),
    (stats.norm, "logsf", lambda z: log_ndtr_derivative(-z)),
    (stats.lognorm, "logcdf", lambda z, s: log_ndtr_derivative(np.log(z) / s) / (s * z)),
    (stats.lognorm, "logsf", lambda z, s: log_ndtr_derivative(-np.log(z) / s) / (s * z)),
    (stats.truncnorm, "logcdf", lambda z, a, b: _truncated_normal(-z, -a)),
    (stats.truncnorm, "logsf", lambda z, a, b: _truncated_normal(z, b)),
    (stats.invgauss, "logcdf", lambda z, mu: _inverse_gaussian(z, mu, 1)),
    (stats.invgauss, "logsf", lambda z, mu: _inverse_gaussian(z, mu, -1)),
    (stats.fisk, "logsf", lambda z, c: c / (z + z ** (1 - c))),
    (stats.expon, "logsf", lambda z: 1.0),
    (stats.rayleigh, "logsf", lambda z: z),
    (stats.logistic, "logcdf", lambda z: special.expit(-z)),
    (stats.logistic, "logsf", lambda z: special.expit(z)),
    (stats.genlogistic, "logcdf", lambda z, c: c * special.expit(-z)),
    (stats.gumbel_r, "logcdf", lambda z: np.exp(-z)),
    (stats.gumbel_l, "logsf", lambda z: np.exp(z)),
    (stats.weibull_min, "logsf", lambda z, c: c * z ** (c - 1)),
    (stats.weibull_max, "logcdf", lambda z, c: c * (-z) ** (c - 1)),
    (stats.kappa4, "logcdf", lambda z, h, k: 1 / ((np.exp(-warp(-z, k)) - h) * (1 - k * z))),
    (stats.genpareto, "logsf", lambda z, c: 1 / (1 + c * z)),
    (stats.genextreme, "logcdf", lambda z, c: np.exp(warp(-z, c)) / (1 - c * z)),
]
HAZARDS = {(type(dist), method): formula for dist, method, formula in _TAILS}
