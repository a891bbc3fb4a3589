"""Rules for the moments and likelihoods in which SciPy treats one parameter value specially."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special, stats

from npgrad.core.operands import as_array
from npgrad.numpy_api.rule_support import call_library, needs_derivative
from npgrad.vjp_rules.scipy._modelled import exactly
from npgrad.vjp_rules.scipy.special.names import boxcox, i0, i0e
from npgrad.vjp_rules.scipy.stats.expansions import polynomial
from npgrad.vjp_rules.scipy.stats.families import FAMILIES
from npgrad.vjp_rules.scipy.stats.scores import bessel_ratio
from npgrad.vjp_rules.shortcuts import any_differentiated, detour, fixed, follow, value_of


def _moment(method: Any, dist: Any, order: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute a moment by its binomial expansion in ``loc``, which SciPy omits at ``loc = 0``."""
    value = value_of(method, dist, order, *args, **kwargs)
    shapes, rest = args[: dist.numargs], args[dist.numargs :]
    loc = as_array(rest[0] if rest else kwargs.pop("loc", 0))
    if not needs_derivative(loc) or order == 0:
        return value
    n, about_loc = int(order), (*shapes, 0, *rest[1:]) if rest else shapes
    central = [follow(method, dist, k, *about_loc, **kwargs) for k in range(n + 1)]
    terms = [math.comb(n, k) * central[n - k] for k in range(n + 1)]
    return exactly(value, polynomial(terms, loc))


def _nnlf(method: Any, dist: Any, theta: Any, x: Any) -> Any:
    """Differentiate ``nnlf`` through ``logpdf``, which has a rule but which SciPy bypasses."""
    value = follow(method, dist, [fixed(part) for part in theta], fixed(as_array(x)))
    if np.any(np.isinf(value)):
        return follow(method, dist, theta, x)
    return exactly(value, -np.sum(call_library(dist.logpdf, x, *theta), axis=0))


@functools.cache
def _extreme_taylor(n: int) -> list[float]:
    """Return the Taylor series in ``c`` of a moment of ``genextreme``, by Cauchy's integral.

    The formula cancels near 0 but not on the circle of integration, which lies halfway to its first
    pole.
    """
    radius, count = 0.5 / n, 64
    c = radius * np.exp(2j * np.pi * np.arange(count) / count)
    terms = [math.comb(n, k) * (-1) ** k * special.gamma(1 + k * c) for k in range(n + 1)]
    scaled = np.fft.fft(sum(terms) / c**n).real[:32] / count
    return [float(term / radius**k) for k, term in enumerate(scaled)]


def _near_gumbel(c: Any, n: int) -> tuple[Any, Any, Any]:
    """Return where the series is accurate for moments up to ``n``, and safe values of ``c``.

    The first value of ``c`` is for the series, and the second for SciPy's formula.
    """
    near = np.abs(c) < 0.25 / n
    return near, np.where(near, c, 0.0), np.where(near, 0.25 / n, c)


def _extreme_moment(method: Any, dist: Any, n: Any, c: Any) -> Any:
    near, small, other = _near_gumbel(c, int(n))
    series = polynomial(_extreme_taylor(int(n)), small)
    model = np.where(near, series, follow(method, dist, n, other))
    return exactly(follow(method, dist, n, fixed(c)), model)


def _extreme_stats(method: Any, dist: Any, c: Any) -> Any:
    near, small, other = _near_gumbel(c, 4)
    mean, second, third, fourth = (polynomial(_extreme_taylor(n), small) for n in range(1, 5))
    variance = second - mean**2
    skew = (third - mean * (3 * second - 2 * mean**2)) / variance**1.5
    kurtosis = (fourth - mean * (4 * third - mean * (6 * second - 3 * mean**2))) / variance**2 - 3
    values, elsewhere = follow(method, dist, fixed(c)), follow(method, dist, other)
    parts = zip(values, (mean, variance, skew, kurtosis), elsewhere, strict=True)
    return tuple(exactly(value, np.where(near, series, far)) for value, series, far in parts)


def _pareto_moment(n: Any, c: Any) -> Any:
    return math.prod(k / (1 - k * c) for k in range(1, int(n) + 1))


def _truncated_pareto_moment(n: Any, b: Any, c: Any) -> Any:
    return boxcox(c, n - b) / boxcox(c, -b)


def _trapezoid_moment(n: Any, c: Any, d: Any) -> Any:
    sides = polynomial([1.0] * (int(n) + 2), d) - c ** (n + 1)
    return 2 * sides / ((1 + d - c) * (n + 1) * (n + 2))


def _von_mises_entropy(kappa: Any) -> Any:
    # i0e has a kink at 0, and i0 overflows for a large kappa.
    small = kappa < 1
    scaled = np.where(small, i0(np.where(small, kappa, 0.0)), i0e(np.where(small, 1.0, kappa)))
    return np.log(2 * np.pi * scaled) + kappa * (np.where(small, 0.0, 1.0) - bessel_ratio(kappa))


def _modelled_by(model: Callable[..., Any]) -> Callable[..., Any]:
    def handler(method: Any, dist: Any, *args: Any) -> Any:
        value = follow(method, dist, *map(fixed, args))
        return exactly(value, model(*args))

    return handler


detour(stats.rv_continuous.moment, _moment)
detour(
    stats.rv_continuous.nnlf,
    _nnlf,
    lambda dist, *args: type(dist) in FAMILIES and any_differentiated(args),
)
# SciPy documents these methods for its subclasses. An inherited one has no special case.
_OWN_METHODS: list[tuple[Any, str, Callable[..., Any]]] = [
    (stats.genextreme, "_stats", _extreme_stats),
    (stats.genextreme, "_munp", _extreme_moment),
    (stats.genpareto, "_munp", _modelled_by(_pareto_moment)),
    (stats.truncpareto, "_munp", _modelled_by(_truncated_pareto_moment)),
    (stats.trapezoid, "_munp", _modelled_by(_trapezoid_moment)),
    (stats.vonmises, "_entropy", _modelled_by(_von_mises_entropy)),
]
for _dist, _name, _handler in _OWN_METHODS:
    if _name in vars(type(_dist)):
        detour(getattr(type(_dist), _name), _handler)
