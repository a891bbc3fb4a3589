"""Rules for the error function, the normal distribution and related functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.asymptotic import dawsn_derivative, erfcx_derivative
from npgrad.vjp_rules.scipy.special.common import contract, define, define_several
from npgrad.vjp_rules.slopes import double, with_rules

_ERF = 2 / math.sqrt(math.pi)
_ROOT_2 = math.sqrt(2)
_ROOT_2PI = math.sqrt(2 * math.pi)


define(special.erf, lambda g, x: g * (_ERF * np.exp(-x * x)), formula="erf(x)")
define(special.erfc, lambda g, x: g * (-_ERF * np.exp(-x * x)), formula="erfc(x)")
define(special.erfi, lambda g, x: g * (_ERF * np.exp(x * x)))
define(special.erfcx, lambda g, x: g * erfcx_derivative(x))
define(special.erfinv, lambda g, out: g * (np.exp(out * out) / _ERF))
define(special.erfcinv, lambda g, out: g * (np.exp(out * out) / -_ERF))
define(special.dawsn, lambda g, x: g * dawsn_derivative(x))
define(special.wofz, lambda g, x: g * (-1j * erfcx_derivative(-1j * x)))


def _density(x: Any) -> Any:
    return np.exp(-0.5 * x * x) / _ROOT_2PI


def _is_left(x: Any) -> Any:
    """Return where the normal density and distribution function vanish, or grow, together."""
    return np.real(x) < np.abs(np.imag(x)) if np.iscomplexobj(x) else x < 0


def _hazard(x: Any) -> Any:
    """Return the normal density over its distribution function, also where both underflow."""
    left = _is_left(x)
    low, high = np.where(left, x, 0), np.where(left, 0, x)
    scaled = 2 / _ROOT_2PI / special.erfcx(low / -_ROOT_2)
    return np.where(left, scaled, _density(high) / special.ndtr(high))


def _log_ndtr_curvature(x: Any, derivative: Any) -> Any:
    """Return the second derivative of ``log_ndtr``, given the first one.

    For negative ``x``, ``x + derivative`` cancels. There ``log(erfcx(u) / 2) - u * u`` is
    differentiated instead, with ``u = -x / sqrt(2)``.
    """
    left = _is_left(x)
    u = double(np.where(left, x, 0)) / -_ROOT_2
    value = special.erfcx(u)
    scaled = (erfcx_derivative(u, 2) / value - (erfcx_derivative(u) / value) ** 2) / 2 - 1
    return np.where(left, scaled, -derivative * (np.where(left, 0, x) + derivative))


log_ndtr_derivative = with_rules(_hazard, lambda g, x, out: g * _log_ndtr_curvature(x, out))
define(special.ndtr, lambda g, x: g * _density(x))
define(special.log_ndtr, lambda g, x: g * log_ndtr_derivative(x))
define(special.ndtri, lambda g, out: g / _density(out))
define(special.ndtri_exp, lambda g, out: g / log_ndtr_derivative(out))
define(
    special.owens_t,
    lambda g, x, y: g * (-0.5 * _density(x) * special.erf(x * y / _ROOT_2)),
    lambda g, x, y: g * (_density(x) * _density(x * y) / (1 + y * y)),
)


def _fresnel_vjp(g: Any, x: Any) -> Any:
    phase = math.pi / 2 * double(x) ** 2
    return contract(g, np.sin(phase), np.cos(phase))


define_several(special.fresnel, _fresnel_vjp)


def _voigt_derivative(x: Any, sigma: Any, gamma: Any, order: int) -> Any:
    """Differentiate once or twice in ``x`` the analytic function whose real part is the profile."""
    pole, sigma = gamma - 1j * double(x), double(sigma)
    # With little or no Gaussian width the closed form cancels: expand around the Lorentzian.
    narrow = np.abs(pole) > 30 * sigma
    far, width = np.where(narrow, pole, 1), np.where(narrow, 1, sigma) * _ROOT_2
    u, series = -((sigma / far) ** 2), 1.0
    for k in range(7, 0, -1):
        series = 1 + series * u * ((2 * k + order - 1) * (2 * k + order) / (2 * k))
    expanded = series * (1j**order * order / math.pi) / far ** (order + 1)
    closed = (-1j) ** order * erfcx_derivative(np.where(narrow, 0, pole / width), order)
    return np.where(narrow, expanded, closed / (math.sqrt(math.pi) * width ** (order + 1)))


define(
    special.voigt_profile,
    lambda g, x, y, z: g * np.real(_voigt_derivative(x, y, z, 1)),
    lambda g, x, y, z: g * (y * np.real(_voigt_derivative(x, y, z, 2))),  # By the heat equation.
    lambda g, x, y, z: g * -np.imag(_voigt_derivative(x, y, z, 1)),
)
