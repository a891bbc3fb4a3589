"""The longer formulas for scores and shifts, two terms that ``families.py`` defines.

Each holds in the limit where its distribution turns into another: with many degrees of freedom,
or at shape 0.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from npgrad.core.operands import as_array
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.common import log1p_over_x_derivative, ratio
from npgrad.vjp_rules.scipy.special.shape_derivatives import gamma_shift
from npgrad.vjp_rules.scipy.stats.expansions import (
    LARGE,
    STIRLING,
    digamma_less_log,
    digamma_rise_less_log,
    exp_remainder,
    exp_remainder_derivative,
    log1p_over_x,
    log_less_linear,
    log_of,
    polynomial,
)
from npgrad.vjp_rules.slopes import near_zero

# A double-exponential rule on [0, inf), for a smooth function that decays on a scale near 1.
_STEP = 1 / 12
_T = np.arange(-41, 73) * _STEP
_NODES = np.exp(_T - np.exp(-_T))
_WEIGHTS = _STEP * _NODES * (1 + np.exp(-_T))
_FAR = 100.0  # Beyond this step on a log scale, a tail has reached its limiting form.


def _with_node_axis(*values: Any) -> list[Any]:
    return [as_array(x).astype(np.float64, copy=False)[..., None] for x in values]


def _into_the_tail(rate: Any, curvature: Any, integrand: Callable[[Any], Any]) -> Any:
    """Compute a shift, by integrating score times relative density away from the mode.

    ``rate`` is the derivative of the concave log-density at the start, and ``curvature`` is the
    size of its second derivative at the mode. ``integrand`` takes the distance from the start.
    """
    reach = np.where(rate > 0, -1.0, 1.0) / np.sqrt(rate * rate + curvature)
    return -np.sum(reach * integrand(reach * _NODES) * _WEIGHTS, axis=-1)


def gamma_score(z: Any, a: Any) -> Any:
    return log_of(z / a, (z - a) / a) - digamma_less_log(a)


def beta_score(z: Any, rest: Any, a: Any, b: Any) -> Any:
    """Return the score of the beta distribution in ``a``. ``rest`` is ``1 - z``."""
    return log_of(z * (a + b) / a, (z * b - rest * a) / a) + digamma_rise_less_log(a, b)


def f_in_point(z: Any, m: Any, n: Any) -> Any:
    return (ratio(m / 2 - 1, z) * n * (1 - z) - (m + n)) / (n + m * z)


def f_score(z: Any, m: Any, n: Any) -> Any:
    """Return the score of the F distribution in ``n``, which may be infinite.

    The score in ``m`` is ``f_score(1 / z, n, m)``.
    """
    share = m / n
    varying = log_less_linear((1 + share) / (1 + share * z), share * (1 - z) / (1 + share * z))
    return (varying + digamma_rise_less_log(n / 2, m / 2)) / 2


def f_log_shift(z: Any, m: Any, n: Any) -> Any:
    """Return the shift of ``log(z)`` in ``n``, for an F-distributed ``z``.

    The shift in ``m`` is ``-f_log_shift(1 / z, n, m)``.
    """
    z, m, n = _with_node_axis(np.where((z > 0) & (z < np.inf), z, 1.0), m, n)
    total = n + m * z
    part, rest = m * z / total, n / total

    def integrand(step: Any) -> Any:
        near = np.clip(step, -_FAR, _FAR)
        above, below = np.where(step > _FAR, step - _FAR, 0), np.where(step < -_FAR, step + _FAR, 0)
        # The log-density is symmetric in part and rest. The smaller one keeps more digits.
        low = part < rest
        move = np.where(low, near, -near)
        growth = np.log1p(np.where(low, part, rest) * np.expm1(move))
        fall = (m + n) * growth - np.where(low, m, n) * move + n * above - m * below
        return np.exp(-fall / 2) * (f_score(z * np.exp(near), m, n) - above / 2)

    return _into_the_tail(m * rest * (1 - z) / 2, m * n / (2 * (m + n)), integrand)


def student_score(z: Any, df: Any) -> Any:
    return f_score(z * z, 1.0, df)


def student_shift(z: Any, df: Any) -> Any:
    # Near the centre the integral over the tail cancels, so integrate from the centre instead.
    near = np.abs(z) < 1e-4
    far = f_log_shift(np.where(near, 1.0, z * z), 1.0, np.minimum(df, 1e100)) / 2
    return z * np.where(near, student_score(np.where(near, z, 0.0) / np.sqrt(3), df), far)


def bessel_ratio(x: Any) -> Any:
    """Return ``i1(x) / i0(x)``, by a series near 0, where the scaled functions have a kink."""
    taylor = [0, 1 / 2, 0, -1 / 16, 0, 1 / 96, 0, -11 / 6144]
    return near_zero(x, 0.01, taylor, lambda x: special.i1e(x) / special.i0e(x))


def von_mises_score(z: Any, kappa: Any) -> Any:
    large = kappa > 300
    u, small = 1 / np.where(large, kappa, 300.0), np.where(large, 1.0, kappa)
    series = u * polynomial([1 / 2, 1 / 8, 1 / 8, 25 / 128, 13 / 32, 1073 / 1024], u)
    circular_variance = np.where(large, series, 1 - bessel_ratio(small))
    return circular_variance - 2 * np.sin(z / 2) ** 2


def warp(z: Any, c: Any) -> Any:
    """Return ``log1p(c z) / c``, which is ``z`` at ``c = 0``."""
    return z * log1p_over_x(c * z)


def warp_derivative(z: Any, c: Any) -> Any:
    """Return the derivative of ``warp`` in ``c``."""
    return z * z * log1p_over_x_derivative(c * z)


def _stirling_derivative(skew: Any) -> Any:
    """Differentiate the remainder of Stirling's formula for ``gammaln(4 / skew ** 2)``."""
    near = skew * skew < 4 / LARGE
    small, other = np.where(near, skew, 0.0), np.where(near, 1.0, skew)
    a = 4 / (other * other)
    series = small / 2 * polynomial(STIRLING, (small * small / 4) ** 2)
    return np.where(near, series, -(2 * a * digamma_less_log(a) + 1) / other)


def pearson_score(z: Any, skew: Any) -> Any:
    u = skew / 2 * z
    taylor = [(-1) ** (k + 1) * k / (k + 2) for k in range(1, 18)]
    # The derivative of (log1p(u) - u) / u ** 2.
    bend = near_zero(u, 0.08, taylor, lambda u: (2 * (u - np.log1p(u)) - u * u / (1 + u)) / u**3)
    return z / 2 * (z * z * bend - 1 / (1 + u)) - _stirling_derivative(skew)


def pearson_shift(z: Any, skew: Any) -> Any:
    """Return the shift of ``pearson3``, a standardised gamma of shape ``4 / skew ** 2``."""
    near = np.abs(skew) < 0.5
    inside = np.isfinite(z) & (skew / 2 * np.where(np.isfinite(z), z, 0.0) > -1)
    z = np.where(inside, z, 0.0)
    root = 2 / np.where(near, 1.0, skew)
    moved = gamma_shift(root * root, root * (root + np.where(near, 0.0, z)))
    far = -root * (root * (moved + 1) + z / 2)
    end = root * root / 2  # The support ends at -2 / skew.
    close = _pearson_shift_near_normal(z, np.where(near, skew, 0.0))
    return np.where(inside, np.where(near, close, far), -end)


def _pearson_shift_near_normal(z: Any, skew: Any) -> Any:
    """Compute the shift in ``y = warp(z, skew / 2)``, a variable whose log-density is concave."""
    start, centre, half = _with_node_axis(warp(z, skew / 2), z, skew / 2)
    constant = _stirling_derivative(2 * half)

    def integrand(step: Any) -> Any:
        step = np.clip(step, -_FAR, _FAR)  # The density is 0 by then.
        fall = step * (centre + (1 + half * centre) * step * exp_remainder(half * step))
        y = start + step
        return np.exp(-fall) * (-(y**3) / 2 * exp_remainder_derivative(half * y) - constant)

    return (1 + skew / 2 * z) * (
        warp_derivative(z, skew / 2) / 2 + _into_the_tail(-centre, 1, integrand)
    )


def _kappa_parts(z: Any, h: Any, k: Any) -> tuple[Any, Any]:
    """Return ``t = (1 - k z) ** (1 / k)`` and ``1 - h t``, whose power ``1 / h`` is the ``cdf``."""
    t = np.exp(warp(-z, k))
    return t, 1 - h * t


def kappa_in_point(z: Any, h: Any, k: Any) -> Any:
    t, base = _kappa_parts(z, h, k)
    return ((1 - h) * t / base + k - 1) / (1 - k * z)


def kappa_score_in_h(z: Any, h: Any, k: Any) -> Any:
    t, _ = _kappa_parts(z, h, k)
    return (1 - h) * warp_derivative(-t, h) - warp(-t, h)


def kappa_shift_in_h(z: Any, h: Any, k: Any) -> Any:
    t, base = _kappa_parts(z, h, k)
    return t * log1p_over_x_derivative(-h * t) * base * (1 - k * z)


def kappa_score_in_k(z: Any, h: Any, k: Any) -> Any:
    t, base = _kappa_parts(z, h, k)
    return warp_derivative(-z, k) * (1 - k - (1 - h) * t / base) - warp(-z, k)
