"""Log-densities that stay accurate in limiting cases, on plain arrays with location 0, scale 1.

With a huge parameter, or a shape near 0, SciPy's log-densities subtract huge terms. That would
spoil the derivatives of distribution functions that SciPy itself computes accurately.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import special, stats

from npgrad.vjp_rules.scipy.stats.expansions import LARGE, STIRLING, log_less_linear, polynomial
from npgrad.vjp_rules.scipy.stats.scores import warp

_LOG_2PI = math.log(2 * math.pi)
_ORDINARY = 1e4  # Up to this size of a parameter, SciPy's formulas lose too little to matter.


def _log_peak(a: Any) -> Any:
    """Return ``a log(a) - a - gammaln(a)``."""
    remainder = polynomial([c / (2 * k + 1) for k, c in enumerate(STIRLING)], 1 / (a * a)) / a
    series = (np.log(a) - _LOG_2PI) / 2 - remainder
    return np.where(a >= LARGE, series, a * np.log(a) - a - special.gammaln(a))


def _gamma(x: Any, a: Any) -> Any:
    """Return the log-density of ``log(x)``, for a gamma-distributed ``x``."""
    return a * log_less_linear(x / a, (x - a) / a) + _log_peak(a)


def _beta(x: Any, rest: Any, a: Any, b: Any) -> Any:
    """Return the log-density of ``log(x / rest)``, for a beta variate ``x = 1 - rest``."""
    total, gap = a + b, x * b - rest * a
    fall = a * log_less_linear(x * total / a, gap / a)
    fall += b * log_less_linear(rest * total / b, -gap / b)
    return fall + _log_peak(a) + _log_peak(b) - _log_peak(total)


def _f(z: Any, m: Any, n: Any) -> Any:
    return _beta(m * z / (n + m * z), n / (n + m * z), m / 2, n / 2) - np.log(z)


def _pearson(z: Any, skew: Any) -> Any:
    a, u = 4 / (skew * skew), skew / 2 * z
    return a * log_less_linear(1 + u, u) + _log_peak(a) - np.log(a) / 2 - np.log1p(u)


def _kappa(z: Any, h: Any, k: Any) -> Any:
    level = warp(-z, k)
    return (1 - k) * level + (1 - h) * warp(-np.exp(level), h)


DENSITIES: dict[type, Any] = {
    type(stats.gamma): lambda z, a: _gamma(z, a) - np.log(z),
    type(stats.erlang): lambda z, a: _gamma(z, a) - np.log(z),
    type(stats.invgamma): lambda z, a: _gamma(1 / z, a) - np.log(z),
    type(stats.chi2): lambda z, df: _gamma(z / 2, df / 2) - np.log(z),
    type(stats.chi): lambda z, df: _gamma(z * z / 2, df / 2) - np.log(z / 2),
    type(stats.beta): lambda z, a, b: _beta(z, 1 - z, a, b) - np.log(z * (1 - z)),
    type(stats.f): _f,
    type(stats.pearson3): _pearson,
    type(stats.kappa4): _kappa,
    type(stats.poisson): lambda k, mu: _gamma(mu, k + 1) - np.log(mu),
}


def log_density(dist: Any, z: Any, *shapes: Any) -> Any:
    """Return ``dist.logpdf`` or ``dist.logpmf``, by an accurate formula where SciPy's cancels."""
    value = dist.logpmf(z, *shapes) if hasattr(dist, "logpmf") else dist.logpdf(z, *shapes)
    formula = DENSITIES.get(type(dist))
    at_risk = formula in (_pearson, _kappa) or any(np.any(shape > _ORDINARY) for shape in shapes)
    if formula is None or not at_risk:
        return value
    with np.errstate(all="ignore"):
        better = formula(*[np.asarray(x, np.float64) for x in (z, *shapes)])
    return np.where(np.isfinite(value) & np.isfinite(better), better, value)[()]
