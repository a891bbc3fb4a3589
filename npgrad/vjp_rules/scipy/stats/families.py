"""The derivatives of the common distributions, in standard form: location 0 and scale 1.

All methods follow from two kinds of formula, each a function of the point and the shapes. A
*score* is a derivative of the log-density. A *shift* is a derivative of the distribution function
over the density. ``None`` stands for one that is not available.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from npgrad.careful import kink
from npgrad.registry import handlers
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.common import log1p_over_x_slope, ratio
from npgrad.vjp_rules.scipy.special.error import log_ndtr_slope
from npgrad.vjp_rules.scipy.special.names import digamma, xlog1py, xlogy
from npgrad.vjp_rules.scipy.special.shifts import beta_shift, f_shifts, gamma_shift, student_shift

Formula = Callable[..., Any]


class Family(NamedTuple):
    """The score in the point, then a score and a shift for each shape parameter."""

    in_point: Formula | None
    scores: tuple[Formula | None, ...]
    shifts: tuple[Formula | None, ...]


FAMILIES: dict[type, Family] = {}


def _family(dist: Any, in_point: Formula | None, *shapes: tuple[Any, Any]) -> None:
    scores, shifts = zip(*shapes, strict=True) if shapes else ((), ())
    FAMILIES[type(dist)] = Family(in_point, scores, shifts)


_family(stats.norm, lambda z: -z)
_family(stats.halfnorm, lambda z: -z)
_family(stats.expon, lambda z: -1.0)
_family(stats.uniform, lambda z: 0.0)
_family(stats.cauchy, lambda z: -2 * z / (1 + z * z))
_family(stats.halfcauchy, lambda z: -2 * z / (1 + z * z))
_family(stats.laplace, lambda z: kink(-np.sign(z), lambda: z == 0, z))
_family(stats.logistic, lambda z: -np.tanh(z / 2))
_family(stats.gumbel_r, lambda z: np.expm1(-z))
_family(stats.gumbel_l, lambda z: -np.expm1(z))
_family(stats.rayleigh, lambda z: 1 / z - z)
_family(stats.maxwell, lambda z: 2 / z - z)
_family(
    stats.lognorm,
    lambda z, s: -(1 + np.log(z) / (s * s)) / z,
    (lambda z, s: ((np.log(z) / s) ** 2 - 1) / s, lambda z, s: -xlogy(z, z) / s),
)
for _dist in (stats.gamma, stats.erlang):
    _family(
        _dist,
        lambda z, a: ratio(a - 1, z) - 1,
        (lambda z, a: np.log(z) - digamma(a), lambda z, a: gamma_shift(a, z)),
    )
_family(
    stats.chi2,
    lambda z, df: ratio(df / 2 - 1, z) - 0.5,
    (
        lambda z, df: (np.log(z / 2) - digamma(df / 2)) / 2,
        lambda z, df: gamma_shift(df / 2, z / 2),
    ),
)
_family(
    stats.chi,
    lambda z, df: ratio(df - 1, z) - z,
    (
        lambda z, df: (np.log(z * z / 2) - digamma(df / 2)) / 2,
        lambda z, df: ratio(gamma_shift(df / 2, z * z / 2), 2 * z),
    ),
)
_family(
    stats.invgamma,
    lambda z, a: (1 / z - a - 1) / z,
    (lambda z, a: -np.log(z) - digamma(a), lambda z, a: -z * z * gamma_shift(a, 1 / z)),
)
_family(
    stats.beta,
    lambda z, a, b: ratio(a - 1, z) - ratio(b - 1, 1 - z),
    (
        lambda z, a, b: np.log(z) + (digamma(a + b) - digamma(a)),
        lambda z, a, b: beta_shift(a, b, z, 1 - z),
    ),
    (
        lambda z, a, b: np.log1p(-z) + (digamma(a + b) - digamma(b)),
        lambda z, a, b: -beta_shift(b, a, 1 - z, z),
    ),
)


def _student_score(z: Any, df: Any) -> Any:
    square = z * z
    normalising = digamma((df + 1) / 2) - digamma(df / 2)
    return (normalising - np.log1p(square / df) + (square - 1) / (df + square)) / 2


_family(
    stats.t,
    lambda z, df: -z * (1 + 1 / df) / (1 + z * z / df),
    (_student_score, lambda z, df: student_shift(df, z)),
)


def _f_score(own: Any, other: Any, part: Any) -> Any:
    normalising = digamma((own + other) / 2) - digamma(own / 2)
    return (np.log(part) + 1 - (own + other) * part / own + normalising) / 2


_family(
    stats.f,
    lambda z, m, n: ratio(m / 2 - 1, z) - (m + n) * m / (2 * (n + m * z)),
    (lambda z, m, n: _f_score(m, n, m * z / (n + m * z)), lambda z, m, n: f_shifts(m, n, z, 0)),
    (lambda z, m, n: _f_score(n, m, n / (n + m * z)), lambda z, m, n: f_shifts(m, n, z, 1)),
)


def _weibull_in_point(z: Any, c: Any) -> Any:
    return ratio(c - 1, z) - c * z ** (c - 1)


def _weibull_score(z: Any, c: Any) -> Any:
    return 1 / c + np.log(z) * (1 - z**c)


def _power_shift(z: Any, c: Any) -> Any:
    """For a distribution function that depends on ``abs(z) ** c`` alone."""
    return xlogy(z, np.abs(z)) / c


_family(stats.weibull_min, _weibull_in_point, (_weibull_score, _power_shift))
_family(
    stats.weibull_max,
    lambda z, c: -_weibull_in_point(-z, c),
    (lambda z, c: _weibull_score(-z, c), _power_shift),
)
_family(
    stats.fisk,
    lambda z, c: ratio(c - 1, z) - 2 * c * z ** (c - 1) / (1 + z**c),
    (lambda z, c: 1 / c - np.log(z) * np.tanh(c * np.log(z) / 2), _power_shift),
)
_family(stats.pareto, lambda z, b: -(b + 1) / z, (lambda z, b: 1 / b - np.log(z), _power_shift))
_family(
    stats.lomax,
    lambda z, c: -(c + 1) / (1 + z),
    (lambda z, c: 1 / c - np.log1p(z), lambda z, c: xlog1py(1 + z, z) / c),
)


# SciPy takes another branch at c = 0, where a fit often starts, and that one has no slope in c.
def _warp_slope(z: Any, c: Any) -> Any:
    """The slope in ``c`` of ``log1p(c z) / c``."""
    return z * z * log1p_over_x_slope(c * z)


def _extreme_excess(z: Any, c: Any) -> Any:
    """``(1 - c z) ** (1 / c) - 1``."""
    return special.inv_boxcox1p(-z, c)


_family(
    stats.genpareto,
    lambda z, c: -(1 + c) / (1 + c * z),
    (
        lambda z, c: -_warp_slope(z, c) - z / (1 + c * z),
        lambda z, c: _warp_slope(z, c) * (1 + c * z),
    ),
)
_family(
    stats.genextreme,
    lambda z, c: (_extreme_excess(z, c) + c) / (1 - c * z),
    (
        lambda z, c: z / (1 - c * z) - _warp_slope(z, -c) * _extreme_excess(z, c),
        lambda z, c: -_warp_slope(z, -c) * (1 - c * z),
    ),
)
_family(
    stats.skewnorm,
    lambda z, a: a * log_ndtr_slope(a * z) - z,
    (lambda z, a: z * log_ndtr_slope(a * z), lambda z, a: -log_ndtr_slope(a * z) / (1 + a * a)),
)
_family(
    stats.invgauss,
    lambda z, mu: (1 / (z * z) - 1 / (mu * mu) - 3 / z) / 2,
    (
        lambda z, mu: (z - mu) / mu**3,
        lambda z, mu: -2 * z**1.5 / (mu * mu * log_ndtr_slope(-(z / mu + 1) / np.sqrt(z))),
    ),
)
_family(
    stats.vonmises,
    lambda z, kappa: -kappa * np.sin(z),
    (lambda z, kappa: np.cos(z) - special.i1e(kappa) / special.i0e(kappa), None),
)


def _truncated(method: str, z: Any, a: Any, b: Any) -> Any:
    return handlers[getattr(stats.rv_continuous, method)](stats.truncnorm, z, a, b)


def _truncated_shift(tail: str, z: Any, end: Any, a: Any, b: Any) -> Any:
    return -np.exp((z - end) * (z + end) / 2 + _truncated(tail, z, a, b))


_family(
    stats.truncnorm,
    lambda z, a, b: -z,
    (
        lambda z, a, b: _truncated("pdf", a, a, b),
        lambda z, a, b: _truncated_shift("logsf", z, a, a, b),
    ),
    (
        lambda z, a, b: -_truncated("pdf", b, a, b),
        lambda z, a, b: _truncated_shift("logcdf", z, b, a, b),
    ),
)

# The discrete ones. A shift is over the mass at k, which is a whole number.
_family(stats.poisson, None, (lambda k, mu: ratio(k, mu) - 1, lambda k, mu: -1.0))
_family(
    stats.bernoulli,
    None,
    (lambda k, p: ratio(k, p) - ratio(1 - k, 1 - p), lambda k, p: -ratio(1 - k, 1 - p)),
)
_family(
    stats.binom,
    None,
    (None, None),
    (lambda k, n, p: ratio(k, p) - ratio(n - k, 1 - p), lambda k, n, p: -ratio(n - k, 1 - p)),
)
_family(stats.geom, None, (lambda k, p: 1 / p - ratio(k - 1, 1 - p), lambda k, p: k / p))
_family(
    stats.nbinom,
    None,
    (
        lambda k, n, p: digamma(n + k) - digamma(n) + np.log(p),
        lambda k, n, p: (n + k) / p * beta_shift(n, k + 1, p, 1 - p),
    ),
    (lambda k, n, p: n / p - ratio(k, 1 - p), lambda k, n, p: (n + k) / p),
)
