"""Derivatives of exponentially scaled functions.

The scaling removes the leading part of the derivative, so for large arguments the closed forms are
differences of nearly equal terms. Asymptotic series are used there instead.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.slopes import Formula, double, power_series, with_rules

_ROOT_PI = math.sqrt(math.pi)
_GAUSSIAN_FROM, _GAUSSIAN_TERMS = 7.0, 24
_BESSEL_FROM, _BESSEL_TERMS = 50.0, 13


def _by_recurrence(f: Any, x: Any, sign: int, constant: float, order: int) -> Any:
    """Return a derivative of a function with ``f' = 2 sign x f + constant``, by recurrence."""
    before, f = f, 2 * sign * x * f + constant
    for n in range(1, order):
        before, f = f, 2 * sign * (x * f + n * before)
    return f


@cache
def _gaussian(sign: int, order: int) -> Formula:
    """Return the formula for a derivative of ``erfcx`` (``sign`` 1) or of ``dawsn`` (-1)."""
    func, constant = (special.erfcx, -2 / _ROOT_PI) if sign == 1 else (special.dawsn, 1.0)
    lead = -constant * sign / 2 * (-1) ** order
    series = [
        lead * (-sign / 4) ** k * (math.factorial(2 * k + order) / math.factorial(k))
        for k in range(_GAUSSIAN_TERMS)
    ]

    def formula(x: Any) -> Any:
        x = double(x)
        is_complex = x.dtype.kind == "c"
        far = (x if sign == 1 and not is_complex else np.abs(x)) > _GAUSSIAN_FROM
        near, out = np.where(far, 0, x), np.where(far, x, _GAUSSIAN_FROM)
        inverse = 1 / out
        tail = power_series(series, inverse * inverse) * inverse ** (order + 1)
        if is_complex:  # In half of the complex plane, the expansion has an exponential term too.
            weight = 1 - np.sign(out.real) if sign == 1 else 0.5j * _ROOT_PI * np.sign(out.imag)
            out = np.where(weight == 0, 0, out)
            tail = tail + _by_recurrence(weight * np.exp(sign * out * out), out, sign, 0.0, order)
        return np.where(far, tail, _by_recurrence(func(near), near, sign, constant, order))

    return with_rules(formula, lambda g, x: g * _gaussian(sign, order + 1)(x))


def erfcx_derivative(x: Any, order: int = 1) -> Any:
    return _gaussian(1, order)(x)


def dawsn_derivative(x: Any) -> Any:
    return _gaussian(-1, 1)(x)


def is_far(v: Any, x: Any) -> Any:
    """Return where ``x`` is large enough for ``bessel_rate``."""
    return (np.abs(x) > _BESSEL_FROM + double(v) ** 2) & (np.real(x) >= 0)


def bessel_rate(v: Any, x: Any, turn: complex) -> Any:
    """Return the logarithmic derivative of a scaled Bessel function, by Hankel's series.

    The series is in ``turn / x``, where ``turn`` is 1 for K, -1 for I, and 1j and -1j for the two
    Hankel functions.
    """
    square, step = 4 * double(v) ** 2, turn / (8 * x)
    term: Any = 1.0
    total, derivative = term, 0.5
    for k in range(1, _BESSEL_TERMS):
        term = term * step * ((square - (2 * k - 1) ** 2) / k)
        total, derivative = total + term, derivative + (k + 0.5) * term
    return -derivative / total / x
