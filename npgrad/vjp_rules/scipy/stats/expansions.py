"""Differences of logarithms and digammas, in forms that avoid cancellation.

With a large parameter, or a shape near 0, the derivative of a log-density is little more than such
a difference.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npgrad.vjp_rules.scipy.special.names import digamma
from npgrad.vjp_rules.slopes import near_zero

# From LARGE on, digamma(a) is log(a) - 1 / (2 a) - the sum of STIRLING[k - 1] / a ** (2 k).
STIRLING = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760)
LARGE = 16.0


def polynomial(coefficients: Any, x: Any) -> Any:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def log_of(ratio: Any, excess: Any) -> Any:
    """Return ``log(ratio)``, given an accurate ``excess = ratio - 1``."""
    near = np.abs(excess) < 0.5
    return np.where(near, np.log1p(np.where(near, excess, 0)), np.log(np.where(near, 1, ratio)))


def log_less_linear(ratio: Any, excess: Any) -> Any:
    """Return ``log(ratio) - excess``, given an accurate ``excess = ratio - 1``."""
    near = np.abs(excess) < 0.1
    small = np.where(near, excess, 0)
    u = small / (2 + small)  # The logarithm is 2 artanh(u).
    series = u * (2 * u * u * polynomial([1 / k for k in range(3, 15, 2)], u * u) - small)
    return np.where(near, series, np.log(np.where(near, 1, ratio)) - excess)


def log1p_over_x(x: Any) -> Any:
    """Return ``log1p(x) / x``."""
    taylor = [(-1) ** k / (k + 1) for k in range(12)]
    return near_zero(x, 0.02, taylor, lambda x: np.log1p(x) / x)


def exp_remainder(x: Any) -> Any:
    """Return ``(exp(x) - 1 - x) / x ** 2``."""
    taylor = [1 / math.factorial(k + 2) for k in range(12)]
    return near_zero(x, 0.2, taylor, lambda x: (np.expm1(x) - x) / (x * x))


def exp_remainder_derivative(x: Any) -> Any:
    """Return the derivative of ``exp_remainder``."""
    taylor = [k / math.factorial(k + 2) for k in range(1, 14)]
    return near_zero(x, 0.4, taylor, lambda x: ((x - 2) * np.expm1(x) + 2 * x) / x**3)


def digamma_less_log(a: Any) -> Any:
    """Return ``digamma(a) - log(a)``."""
    large = a >= LARGE
    u, small = 1 / np.where(large, a, LARGE), np.where(large, 1.0, a)
    series = -u * (0.5 + u * polynomial(STIRLING, u * u))
    return np.where(large, series, digamma(small) - np.log(small))


def digamma_rise_less_log(a: Any, b: Any) -> Any:
    """Return ``digamma(a + b) - digamma(a) - log1p(b / a)``."""
    large = a >= LARGE
    u, small = 1 / np.where(large, a, LARGE), np.where(large, 1.0, a)
    growth = np.log1p(b * u)
    series = -0.5 * u * np.expm1(-growth)
    for k, coefficient in enumerate(STIRLING, 1):
        series = series - coefficient * u ** (2 * k) * np.expm1(-2 * k * growth)
    return np.where(large, series, digamma_less_log(small + b) - digamma_less_log(small))
