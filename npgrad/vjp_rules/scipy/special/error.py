"""The error function, the normal distribution and their relatives."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.common import contract, define, define_several

_ERF = 2 / math.sqrt(math.pi)
_ROOT_2 = math.sqrt(2)
_ROOT_2PI = math.sqrt(2 * math.pi)


def _erfcx_slope(x: Any, out: Any) -> Any:
    """``2 x erfcx(x) - 2 / sqrt(pi)``, which cancels far out: there, the asymptotic series."""
    far = np.real(x) > 50
    u = 0.5 / np.where(far, x, 50) ** 2
    series = -u * (1 - 3 * u * (1 - 5 * u * (1 - 7 * u * (1 - 9 * u))))
    return np.where(far, _ERF * series, 2 * x * out - _ERF)


define(special.erf, lambda g, x: g * (_ERF * np.exp(-x * x)))
define(special.erfc, lambda g, x: g * (-_ERF * np.exp(-x * x)))
define(special.erfi, lambda g, x: g * (_ERF * np.exp(x * x)))
define(special.erfcx, lambda g, x, out: g * _erfcx_slope(x, out))
define(special.erfinv, lambda g, out: g * (np.exp(out * out) / _ERF))
define(special.erfcinv, lambda g, out: g * (np.exp(out * out) / -_ERF))
define(special.dawsn, lambda g, x, out: g * (1 - 2 * x * out))
define(special.wofz, lambda g, x, out: g * (-1j * _erfcx_slope(-1j * x, out)))


def _density(x: Any) -> Any:
    return np.exp(-0.5 * x * x) / _ROOT_2PI


def log_ndtr_slope(x: Any) -> Any:
    """The normal density over its distribution function, also where both underflow."""
    left = np.real(x) < 0
    low, high = np.where(left, x, 0), np.where(left, 0, x)
    scaled = 2 / _ROOT_2PI / special.erfcx(low / -_ROOT_2)
    return np.where(left, scaled, _density(high) / special.ndtr(high))


define(special.ndtr, lambda g, x: g * _density(x))
define(special.log_ndtr, lambda g, x: g * log_ndtr_slope(x))
define(special.ndtri, lambda g, out: g / _density(out))
define(special.ndtri_exp, lambda g, out: g / log_ndtr_slope(out))
define(
    special.owens_t,
    lambda g, x, y: g * (-0.5 * _density(x) * special.erf(x * y / _ROOT_2)),
    lambda g, x, y: g * (_density(x) * _density(x * y) / (1 + y * y)),
)
define_several(
    special.fresnel,
    lambda g, x: contract(g, np.sin(math.pi / 2 * x * x), np.cos(math.pi / 2 * x * x)),
)


def _voigt_slope(x: Any, sigma: Any, gamma: Any, order: int) -> Any:
    """The first or second derivative in ``x`` of the analytic function whose real part it is."""
    pole = gamma - 1j * x
    # With little or no Gaussian width the closed form cancels: expand around the Lorentzian.
    narrow = np.abs(pole) > 30 * sigma
    far, width = np.where(narrow, pole, 1), np.where(narrow, 1, sigma) * _ROOT_2
    u, series = -((sigma / far) ** 2), 1.0
    for k in range(7, 0, -1):
        series = 1 + series * u * ((2 * k + order - 1) * (2 * k + order) / (2 * k))
    expanded = series * (1j**order * order / math.pi) / far ** (order + 1)
    z = np.where(narrow, 0, 1j * pole / width)
    w = special.wofz(z)
    slope = 1j * _ERF - 2 * z * w
    closed = slope if order == 1 else -2 * (w + z * slope)
    return np.where(narrow, expanded, closed / (math.sqrt(math.pi) * width ** (order + 1)))


define(
    special.voigt_profile,
    lambda g, x, y, z: g * np.real(_voigt_slope(x, y, z, 1)),
    lambda g, x, y, z: g * (y * np.real(_voigt_slope(x, y, z, 2))),  # The heat equation.
    lambda g, x, y, z: g * -np.imag(_voigt_slope(x, y, z, 1)),
)
