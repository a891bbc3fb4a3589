"""How the gamma, beta and Student distribution functions depend on their shape parameters.

A *shift* is the derivative of the distribution function in a parameter, over the density: how far
a quantile moves back. It stays finite in tails where both underflow.

There is no closed form. The derivative is the integral of density times score, from ``x`` out into
the nearer tail. On a log or logit scale the density is smooth and log-concave, so one fixed
double-exponential rule serves all arguments. It is written in NumPy calls, for higher orders.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.operands import as_array
from npgrad.vjp_rules.scipy.special.names import digamma

_STEP = 1 / 11
_T = np.arange(-37, 44) * _STEP
_NODES = np.exp(_T - np.exp(-_T))
_WEIGHTS = _STEP * _NODES * (1 + np.exp(-_T))


def _lanes(x: Any) -> Any:
    return as_array(x)[..., None]


def _double(*values: Any) -> list[Any]:
    return [as_array(x).astype(np.float64, copy=False) for x in values]


def _reach(rate: Any, curvature: Any) -> Any:
    """The signed length over which a log-density with this slope falls off, away from its mode."""
    return np.where(rate > 0, -1.0, 1.0) / np.sqrt(rate * rate + curvature)


def gamma_shift(a: Any, x: Any) -> Any:
    """The shift of ``gammainc(a, x)`` in ``a``."""
    a, x = _double(a, x)
    edge = (x == 0) | np.isinf(x)
    x = np.where(edge, 1.0, x)
    # P(a, x) = P(a + 1, x) + x^a exp(-x) / gamma(a + 1) keeps the tail short for a small a.
    raised = a + 1
    score = np.log(x) - digamma(raised)
    reach = _reach(raised - x, raised)
    step = _lanes(reach) * _NODES
    density = np.exp(_lanes(raised) * step - _lanes(x) * np.expm1(step))
    tail = -reach * np.sum(density * (_lanes(score) + step) * _WEIGHTS, axis=-1)
    return np.where(edge, 0.0, x / a * (x * tail + score))


def beta_shift(a: Any, b: Any, x: Any, rest: Any) -> Any:
    """The shift of ``betainc(a, b, x)`` in ``a``. ``rest`` is ``1 - x``, without cancellation.

    That in ``b`` is ``-beta_shift(b, a, rest, x)``.
    """
    a, b, x, rest = _double(a, b, x, rest)
    edge = (x == 0) | (rest == 0)
    x, rest = np.where(edge, 0.5, x), np.where(edge, 0.5, rest)
    # As above, with both parameters raised by 1; the difference is x^a rest^b / B(a, b) * gap.
    p, q, total = a + 1, b + 1, a + b
    gap = rest / a - x / b
    reach = _reach(p * rest - q * x, p * q / (p + q))
    step = _lanes(reach) * _NODES
    growth = np.log(_lanes(rest) + _lanes(x) * np.exp(step))
    density = np.exp(_lanes(p) * step - _lanes(p + q) * growth)
    score = _lanes(np.log(x) - digamma(p) + digamma(p + q)) + step - growth
    tail = -reach * np.sum(density * score * _WEIGHTS, axis=-1)
    difference = gap * (np.log(x) - digamma(p) + digamma(total)) - x / (a * b)
    shift = x * rest * (x * rest * total * (total + 1) / (a * b) * tail + difference)
    return np.where(edge, 0.0, shift)


def f_shifts(dfn: Any, dfd: Any, x: Any, which: int) -> Any:
    """The shift of Fisher's F distribution in its first or second number of degrees of freedom."""
    total = dfd + dfn * x
    part, rest = dfn * x / total, dfd / total
    stretch = total * total / (2 * dfn * dfd)
    if which == 0:
        return x / dfn + stretch * beta_shift(dfn / 2, dfd / 2, part, rest)
    return -x / dfd - stretch * beta_shift(dfd / 2, dfn / 2, rest, part)


def student_shift(df: Any, t: Any) -> Any:
    """The shift of ``stdtr(df, t)`` in ``df``: ``t * t`` has an F distribution."""
    # The shift is odd in t, and linear to rounding below this.
    tiny = np.abs(t) < 1e-8
    safe = np.where(tiny, 1.0, t)
    linear = -0.5 * t * (1 / df + digamma(df / 2) - digamma((df + 1) / 2))
    return np.where(tiny, linear, f_shifts(1.0, df, safe * safe, 1) / (2 * safe))
