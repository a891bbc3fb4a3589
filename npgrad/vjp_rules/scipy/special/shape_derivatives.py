"""Derivatives of the gamma, beta and Student distribution functions in their shape parameters.

A *shift* is the derivative of the distribution function in a parameter, divided by the density.
That is minus the derivative of the quantile. It stays finite in tails where both factors underflow.

There is no closed form. The derivative is the integral of the density times the derivative of its
logarithm, from ``x`` out into the nearer tail. On a log or logit scale the density is smooth and
log-concave, so a fixed double-exponential quadrature rule serves all arguments. It is written in
NumPy calls, so that it can be differentiated again.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.operands import as_array
from npgrad.vjp_rules.scipy.special.common import digamma_step
from npgrad.vjp_rules.scipy.special.names import digamma
from npgrad.vjp_rules.slopes import double, power_series


def _double_exponential(per_unit: int, first: int, last: int) -> tuple[Any, Any]:
    t = np.arange(first, last) / per_unit
    nodes = np.exp(t - np.exp(-t))
    return nodes, nodes * (1 + np.exp(-t)) / per_unit


_NODES, _WEIGHTS = _double_exponential(11, -37, 44)
# This rule is exact to rounding, since the terms of ``f_shifts`` cancel with many degrees of
# freedom.
_BETA_NODES, _BETA_WEIGHTS = _double_exponential(15, -56, 64)


def _with_node_axis(x: Any) -> Any:
    return as_array(x)[..., None]


def _reach(rate: Any, curvature: Any) -> Any:
    """Return the signed distance, away from the mode, over which a density falls off.

    ``rate`` is the derivative of the log-density at the starting point.
    """
    return np.where(rate > 0, -1.0, 1.0) / np.sqrt(rate * rate + curvature)


def gamma_shift(a: Any, x: Any) -> Any:
    """Return the shift of ``gammainc(a, x)`` in ``a``."""
    a, x = double(a), double(x)
    edge = (x == 0) | np.isinf(x)
    x = np.where(edge, 1.0, x)
    # P(a, x) = P(a + 1, x) + x^a exp(-x) / gamma(a + 1) keeps the tail short for a small a.
    raised = a + 1
    score = np.log(x) - digamma(raised)
    reach = _reach(raised - x, raised)
    step = _with_node_axis(reach) * _NODES
    density = np.exp(_with_node_axis(raised) * step - _with_node_axis(x) * np.expm1(step))
    tail = -reach * np.sum(density * (_with_node_axis(score) + step) * _WEIGHTS, axis=-1)
    return np.where(edge, 0.0, x / a * (x * tail + score))


def beta_shift(a: Any, b: Any, x: Any, rest: Any) -> Any:
    """Return the shift of ``betainc(a, b, x)`` in ``a``. ``rest`` is an accurate ``1 - x``.

    The shift in ``b`` is ``-beta_shift(b, a, rest, x)``.
    """
    a, b, x, rest = map(double, (a, b, x, rest))
    edge = (x == 0) | (rest == 0)
    x, rest = np.where(edge, 0.5, x), np.where(edge, 0.5, rest)
    # Raise both parameters by 1 to keep the tails short. That changes the function by x^a rest^b /
    # B(a, b) * gap.
    p, q, total = a + 1, b + 1, a + b
    gap = rest / a - x / b
    reach = _reach(p * rest - q * x, p * q / (p + q))
    step = _with_node_axis(reach) * _BETA_NODES
    # The changes of log(x) and log(rest) are both computed from the smaller of x and rest.
    low = x < rest
    small, side = np.where(low, x, rest), _with_node_axis(np.where(low, 1.0, -1.0))
    change = -np.log1p(_with_node_axis(small) * np.expm1(side * step))
    up, down = change + step * _with_node_axis(low), change - step * _with_node_axis(~low)
    log_x = np.where(low, np.log(small), np.log1p(-small))
    density = np.exp(_with_node_axis(p) * up + _with_node_axis(q) * down)
    score = _with_node_axis(log_x + digamma_step(p, q)) + up
    tail = -reach * np.sum(density * score * _BETA_WEIGHTS, axis=-1)
    difference = gap * (log_x + digamma_step(p, b - 1)) - x / (a * b)
    shift = x * rest * (x * rest * total * (total + 1) / (a * b) * tail + difference)
    return np.where(edge, 0.0, shift)


def f_shifts(dfn: Any, dfd: Any, x: Any, which: int) -> Any:
    """Return the shift of the F distribution in ``dfn`` (``which`` 0) or in ``dfd`` (1)."""
    dfn, dfd, x = map(double, (dfn, dfd, x))
    total = dfd + dfn * x
    part, rest = dfn * x / total, dfd / total
    stretch = total * total / (2 * dfn * dfd)
    if which == 0:
        return x / dfn + stretch * beta_shift(dfn / 2, dfd / 2, part, rest)
    return -x / dfd - stretch * beta_shift(dfd / 2, dfn / 2, rest, part)


def _student_series(terms: int) -> list[list[float]]:
    """Return the coefficients of ``shift * df**2 / t`` as a power series in ``1 / df``.

    Each is a polynomial in ``t * t``. They solve ``shift' + shift * (log density)' = score`` one
    power at a time, where the score is the derivative of the log-density in ``df``.
    """
    series: list[list[float]] = []
    for k in range(terms):
        right = [0.0] * (k + 3)
        right[k + 1], right[k + 2] = (-1) ** k / 2, -((-1) ** k) * (k + 1) / (2 * k + 4)
        for j in range(1, k + 1):
            for i, a in enumerate(series[k - j]):
                right[i + j + 1] += (-1) ** j * a
                right[i + j] -= (-1) ** j * a
        solution = [0.0] * (k + 3)
        for i in range(k + 2, 0, -1):
            solution[i - 1] = (2 * i + 1) * solution[i] - right[i]
        series.append(solution[:-1])
    return series


_STUDENT_SERIES = _student_series(6)


def student_shift(df: Any, t: Any) -> Any:
    """Return the shift of ``stdtr(df, t)`` in ``df``, using that ``t * t`` is F-distributed."""
    df, t = double(df), double(t)
    # The shift is odd in t, and linear to rounding below this.
    tiny = np.abs(t) < 1e-8
    # Near the normal distribution the general formula cancels, so use the series in 1 / df.
    normal = 3 + t * t < df / 100
    z, safe = np.where(normal, t, 0), np.where(tiny | normal, 1.0, t)
    series = z / df / df * power_series([power_series(p, z * z) for p in _STUDENT_SERIES], 1 / df)
    linear = -0.5 * t * (1 / df - digamma_step(df / 2, 0.5))
    general = f_shifts(1.0, df, safe * safe, 1) / (2 * safe)
    return np.where(normal, series, np.where(tiny, linear, general))
