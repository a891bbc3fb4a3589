"""The derivatives of the common continuous distributions, with location 0 and scale 1.

All methods follow from two kinds of formula, each a function of the point and the shapes. A
*score* is a derivative of the log-density. A *shift* is a derivative of the distribution function
over the density.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from npgrad.autodiff.masked_pass import kink
from npgrad.core.registry import handlers
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.bessel import kve_in_order
from npgrad.vjp_rules.scipy.special.common import ratio
from npgrad.vjp_rules.scipy.special.error import log_ndtr_derivative
from npgrad.vjp_rules.scipy.special.names import xlog1py, xlogy
from npgrad.vjp_rules.scipy.special.shape_derivatives import beta_shift, gamma_shift
from npgrad.vjp_rules.scipy.stats import noncentral, scores, tails
from npgrad.vjp_rules.scipy.stats.scores import (
    bessel_ratio,
    beta_score,
    gamma_score,
    warp_derivative,
)

Formula = Callable[..., Any]


class Family(NamedTuple):
    """A distribution's score in the point, and its score and shift in each shape parameter."""

    in_point: Formula
    scores: tuple[Formula, ...]
    shifts: tuple[Formula, ...]


FAMILIES: dict[type, Family] = {}


def _family(dist: Any, in_point: Formula, *shapes: tuple[Any, Any]) -> None:
    FAMILIES[type(dist)] = Family(in_point, *(zip(*shapes, strict=True) if shapes else ((), ())))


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
        (gamma_score, lambda z, a: gamma_shift(a, z)),
    )
_family(
    stats.chi2,
    lambda z, df: ratio(df / 2 - 1, z) - 0.5,
    (
        lambda z, df: gamma_score(z / 2, df / 2) / 2,
        lambda z, df: gamma_shift(df / 2, z / 2),
    ),
)
_family(
    stats.chi,
    lambda z, df: ratio(df - 1, z) - z,
    (
        lambda z, df: gamma_score(z * z / 2, df / 2) / 2,
        lambda z, df: ratio(gamma_shift(df / 2, z * z / 2), 2 * z),
    ),
)
_family(
    stats.invgamma,
    lambda z, a: (1 / z - a - 1) / z,
    (lambda z, a: gamma_score(1 / z, a), lambda z, a: -z * z * gamma_shift(a, 1 / z)),
)
_family(
    stats.beta,
    lambda z, a, b: ratio(a - 1, z) - ratio(b - 1, 1 - z),
    (
        lambda z, a, b: beta_score(z, 1 - z, a, b),
        lambda z, a, b: beta_shift(a, b, z, 1 - z),
    ),
    (
        lambda z, a, b: beta_score(1 - z, z, b, a),
        lambda z, a, b: -beta_shift(b, a, 1 - z, z),
    ),
)
_family(
    stats.t,
    lambda z, df: -z * (1 + 1 / df) / (1 + z * z / df),
    (scores.student_score, scores.student_shift),
)
_family(
    stats.f,
    scores.f_in_point,
    (
        lambda z, m, n: scores.f_score(1 / z, n, m),
        lambda z, m, n: -z * scores.f_log_shift(1 / z, n, m),
    ),
    (scores.f_score, lambda z, m, n: z * scores.f_log_shift(z, m, n)),
)


def _weibull_in_point(z: Any, c: Any) -> Any:
    return ratio(c - 1, z) - c * z ** (c - 1)


def _weibull_score(z: Any, c: Any) -> Any:
    return 1 / c + np.log(z) * (1 - z**c)


def _power_shift(z: Any, c: Any) -> Any:
    """Return the shift in ``c`` of a distribution function of ``abs(z) ** c`` alone."""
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


# SciPy has a special case for c = 0, where a fit often starts, and it does not depend on c.
def _extreme_excess(z: Any, c: Any) -> Any:
    """Return ``(1 - c z) ** (1 / c) - 1``."""
    return special.inv_boxcox1p(-z, c)


_family(
    stats.genpareto,
    lambda z, c: -(1 + c) / (1 + c * z),
    (
        lambda z, c: -warp_derivative(z, c) - z / (1 + c * z),
        lambda z, c: warp_derivative(z, c) * (1 + c * z),
    ),
)
_family(
    stats.genextreme,
    lambda z, c: (_extreme_excess(z, c) + c) / (1 - c * z),
    (
        lambda z, c: z / (1 - c * z) - warp_derivative(z, -c) * _extreme_excess(z, c),
        lambda z, c: -warp_derivative(z, -c) * (1 - c * z),
    ),
)
_family(
    stats.kappa4,
    scores.kappa_in_point,
    (scores.kappa_score_in_h, scores.kappa_shift_in_h),
    (scores.kappa_score_in_k, lambda z, h, k: -warp_derivative(-z, k) * (1 - k * z)),
)
_family(
    stats.pearson3,
    lambda z, skew: -(z + skew / 2) / (1 + skew / 2 * z),
    (scores.pearson_score, scores.pearson_shift),
)
# SciPy writes this density with abs(z), which has a kink at 0.
_family(
    stats.genlogistic,
    lambda z, c: c * special.expit(-z) - special.expit(z),
    (
        lambda z, c: 1 / c + special.log_expit(z),
        lambda z, c: special.log_expit(z) / (c * special.expit(-z)),
    ),
)
_family(
    stats.skewnorm,
    lambda z, a: a * log_ndtr_derivative(a * z) - z,
    (
        lambda z, a: z * log_ndtr_derivative(a * z),
        lambda z, a: -log_ndtr_derivative(a * z) / (1 + a * a),
    ),
)
_family(
    stats.invgauss,
    lambda z, mu: (1 / (z * z) - 1 / (mu * mu) - 3 / z) / 2,
    (
        lambda z, mu: (z - mu) / mu**3,
        lambda z, mu: -2 * z**1.5 / (mu * mu * log_ndtr_derivative(-(z / mu + 1) / np.sqrt(z))),
    ),
)
_family(
    stats.vonmises,
    lambda z, kappa: -kappa * np.sin(z),
    (scores.von_mises_score, tails.von_mises_shift),
)


_family(
    stats.rice,
    lambda z, b: 1 / z - z + b * bessel_ratio(b * z),
    (lambda z, b: z * bessel_ratio(b * z) - b, lambda z, b: -bessel_ratio(b * z)),
)


# SciPy's special cases for a peak at either end do not depend on c.
def _foot(z: Any, c: Any) -> Any:
    """Return the end of the support that is on the same side of the peak as ``z``."""
    return np.where((z < c) | (c >= 1), 0.0, 1.0)


_family(
    stats.triang,
    lambda z, c: 1 / (z - _foot(z, c)),
    (lambda z, c: 1 / (_foot(z, c) - c), lambda z, c: (z - _foot(z, c)) / (_foot(z, c) - c) / 2),
)


def _two_more_degrees(z: Any, df: Any, nc: Any) -> Any:
    """Return the ratio of the noncentral chi-squared densities with ``df + 2`` and with ``df``."""
    logpdf = handlers[stats.rv_continuous.logpdf]
    return np.exp(logpdf(stats.ncx2, z, df + 2, nc) - logpdf(stats.ncx2, z, df, nc))


_family(
    stats.ncx2,
    lambda z, df, nc: (ratio(df - 2 + nc * _two_more_degrees(z, df, nc), z) - 1) / 2,
    (noncentral.df_score, noncentral.df_shift),
    (
        lambda z, df, nc: (_two_more_degrees(z, df, nc) - 1) / 2,
        lambda z, df, nc: -_two_more_degrees(z, df, nc),
    ),
)


def _inverse_gaussian_in_p(z: Any, p: Any, b: Any) -> Any:
    return np.log(z) - kve_in_order(p, b) / special.kve(p, b)


def _inverse_gaussian_in_b(z: Any, p: Any, b: Any) -> Any:
    neighbours = (special.kve(p - 1, b) + special.kve(p + 1, b)) / special.kve(p, b)
    return (neighbours - z - 1 / z) / 2


_family(
    stats.geninvgauss,
    lambda z, p, b: (p - 1) / z + b * (1 / (z * z) - 1) / 2,
    *[
        (score, partial(tails.inverse_gaussian_shift, score))
        for score in (_inverse_gaussian_in_p, _inverse_gaussian_in_b)
    ],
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
