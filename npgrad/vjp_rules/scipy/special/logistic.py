"""Rules for the logistic function, entropies, losses and accurate elementary functions."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import kink
from npgrad.vjp_rules.arithmetic import exponent_slope, power_base_vjp
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.common import define, log1p_over_x_derivative, ratio
from npgrad.vjp_rules.scipy.special.names import expit
from npgrad.vjp_rules.slopes import Formula, double, hypot_slope, near_zero, with_rules

_DEGREE = math.pi / 180

_expit_derivative = with_rules(
    lambda x, value: value * expit(-x),  # Not 1 - value: that cancels for x >> 0.
    lambda g, x, out: -g * (np.tanh(x / 2) * out),
    None,
)
define(expit, lambda g, x, out: g * _expit_derivative(x, out), formula="1 / (1 + exp(-x))")
define(special.log_expit, lambda g, x: g * expit(-x))
define(special.logit, lambda g, x: g / (x * (1 - x)))

define(special.xlogy, lambda g, y: g * np.log(y), lambda g, x, y: g * ratio(x, y))
define(special.xlog1py, lambda g, y: g * np.log1p(y), lambda g, x, y: g * ratio(x, 1 + y))
define(special.entr, lambda g, x: g * (-1 - np.log(x)))


def _log_of_quotient(x: Any, y: Any) -> Any:
    """Return ``log(x / y)``. The quotient may overflow, and ``log(x) - log(y)`` may cancel."""
    gap = np.log(x) - np.log(y)
    return np.where(np.abs(gap) < 1, np.log(np.divide(x, y)), gap)


_log_ratio = with_rules(_log_of_quotient, lambda g, x: g / x, lambda g, y: -g / y)
define(
    special.rel_entr,
    lambda g, x, y: g * (_log_ratio(x, y) + 1),
    lambda g, x, y: g * -ratio(x, y),
)
define(special.kl_div, lambda g, x, y: g * _log_ratio(x, y), lambda g, x, y: g * (1 - ratio(x, y)))


def _huber_derivatives(delta: Any, r: Any) -> tuple[Any, Any]:
    inside = np.abs(r) <= delta
    derivatives = np.where(inside, 0, np.abs(r) - delta), np.where(inside, r, delta * np.sign(r))
    in_delta, in_r = (kink(s, lambda: np.abs(r) == delta, delta, r) for s in derivatives)
    return in_delta, in_r


define(
    special.huber,
    lambda g, x, y: g * _huber_derivatives(x, y)[0],
    lambda g, x, y: g * _huber_derivatives(x, y)[1],
)


def _legs(delta: Any, r: Any) -> tuple[Any, Any, Any]:
    """Return the cosine, the sine and the half-angle tangent of the angle of ``(delta, r)``."""
    radius = np.hypot(delta, r)
    return hypot_slope(delta, r, radius), hypot_slope(r, delta, radius), r / (radius + delta)


def _pseudo_huber_in_delta(delta: Any, r: Any) -> Any:
    _, sine, tangent = _legs(delta, r)
    return r * tangent * tangent * sine


def _pseudo_huber_in_delta_twice(delta: Any, r: Any) -> Any:
    cosine, sine, tangent = _legs(delta, r)
    return -((sine * tangent) ** 2) * (2 + cosine)


def _pseudo_huber_in_r(delta: Any, r: Any) -> Any:
    cosine, sine, _ = _legs(delta, r)
    return np.where(np.abs(r) < delta, r * cosine, delta * sine)


_in_delta = with_rules(
    _pseudo_huber_in_delta,
    lambda g, x, y: g * _pseudo_huber_in_delta_twice(x, y),
    lambda g, x, y: g * _legs(x, y)[1] ** 3,
)
_in_r = with_rules(
    _pseudo_huber_in_r,
    lambda g, x, y: g * _legs(x, y)[1] ** 3,
    lambda g, x, y: g * _legs(x, y)[0] ** 3,
)
define(special.pseudo_huber, lambda g, x, y: g * _in_delta(x, y), lambda g, x, y: g * _in_r(x, y))

define(special.expm1, lambda g, x: g * np.exp(x))
define(special.log1p, lambda g, x: g / (1 + x))
define(special.exp2, lambda g, out: g * out * math.log(2))
define(special.exp10, lambda g, out: g * out * math.log(10))
define(special.cbrt, lambda g, out: g / (3 * out * out))
define(special.cosm1, lambda g, x: g * -np.sin(x))
define(special.sindg, lambda g, x: g * (_DEGREE * special.cosdg(x)))
define(special.cosdg, lambda g, x: g * (-_DEGREE * special.sindg(x)))
define(special.tandg, lambda g, out: g * (_DEGREE * (1 + out * out)))
define(special.cotdg, lambda g, out: g * (-_DEGREE * (1 + out * out)))
define(
    special.powm1,
    power_base_vjp,
    lambda g, x, y: g * exponent_slope(x, y, np.power(x, y * 1.0)),
)


@cache
def _exprel_derivative(order: int) -> Formula:
    """Return a formula for the integral of ``t**order * exp(x t)`` from 0 to 1."""
    taylor = [1 / (math.factorial(k) * (k + order + 1)) for k in range(14)]

    def by_parts(x: Any) -> Any:
        value, end = special.exprel(x), np.exp(x)
        for n in range(1, order + 1):
            value = (end - n * value) / x
        return value

    return with_rules(
        lambda x: near_zero(double(x), 0.5, taylor, by_parts),
        lambda g, x: g * _exprel_derivative(order + 1)(x),
    )


define(special.exprel, lambda g, x: g * _exprel_derivative(1)(x))


def _define_boxcox(func: np.ufunc, log: np.ufunc, in_x: Formula) -> None:
    """Register a Box-Cox transform as ``log * exprel(power * log)``, which holds at power 0 too."""

    def derivative(x: Any, power: Any, order: int) -> Any:
        logarithm = log(double(x))
        return logarithm ** (order + 1) * _exprel_derivative(order)(power * logarithm)

    in_power = with_rules(
        lambda x, y: derivative(x, y, 1),
        lambda g, x, y: g * (log(x) * in_x(x, y)),
        lambda g, x, y: g * derivative(x, y, 2),
    )
    define(func, lambda g, x, y: g * in_x(x, y), lambda g, x, y: g * in_power(x, y))


_define_boxcox(special.boxcox, np.log, lambda x, y: np.power(x, y - 1.0))
_define_boxcox(special.boxcox1p, np.log1p, lambda x, y: np.exp(special.xlog1py(y - 1.0, x)))


def _inverse_in_power(x: Any, y: Any, value: Any) -> Any:
    x = double(x)
    return value * (x * (x * log1p_over_x_derivative(x * y)))


define(
    special.inv_boxcox,
    lambda g, x, y, out: g * (out / (1 + x * y)),
    lambda g, x, y, out: g * _inverse_in_power(x, y, out),
)
define(  # Not 1 + out: that cancels for x << 0.
    special.inv_boxcox1p,
    lambda g, x, y: g * (special.inv_boxcox(x, y) / (1 + x * y)),
    lambda g, x, y: g * _inverse_in_power(x, y, special.inv_boxcox(x, y)),
)
