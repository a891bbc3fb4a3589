"""The logistic function, entropies, losses, and elementary functions in accurate forms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npgrad.careful import kink
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.common import define, log1p_over_x_slope, near_zero, ratio
from npgrad.vjp_rules.scipy.special.names import expit

_DEGREE = math.pi / 180

define(expit, lambda g, x, out: g * (out * expit(-x)))  # Not 1 - out: that cancels for x >> 0.
define(special.log_expit, lambda g, x: g * expit(-x))
define(special.logit, lambda g, x: g / (x * (1 - x)))

define(special.xlogy, lambda g, y: g * np.log(y), lambda g, x, y: g * ratio(x, y))
define(special.xlog1py, lambda g, y: g * np.log1p(y), lambda g, x, y: g * ratio(x, 1 + y))
define(special.entr, lambda g, x: g * (-1 - np.log(x)))
define(
    special.rel_entr,
    lambda g, x, y: g * (np.log(x / y) + 1),
    lambda g, x, y: g * -ratio(x, y),
)
define(special.kl_div, lambda g, x, y: g * np.log(x / y), lambda g, x, y: g * (1 - ratio(x, y)))


def _huber_slopes(delta: Any, r: Any) -> tuple[Any, Any]:
    inside = np.abs(r) <= delta
    slopes = np.where(inside, 0, np.abs(r) - delta), np.where(inside, r, delta * np.sign(r))
    in_delta, in_r = (kink(s, lambda: np.abs(r) == delta, delta, r) for s in slopes)
    return in_delta, in_r


define(
    special.huber,
    lambda g, x, y: g * _huber_slopes(x, y)[0],
    lambda g, x, y: g * _huber_slopes(x, y)[1],
)
define(
    special.pseudo_huber,
    lambda g, x, y, out: g * ((out / x) ** 2 / np.hypot(x, y)),
    lambda g, x, y: g * (x * y / np.hypot(x, y)),
)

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
    lambda g, x, y: g * (y * np.power(x, y - 1.0)),
    lambda g, x, y: g * special.xlogy(np.power(x, y * 1.0), x),
)


def _exprel_slope(x: Any) -> Any:
    taylor = [k / math.factorial(k + 1) for k in range(1, 10)]
    return near_zero(x, 0.05, taylor, lambda x: (np.exp(x) - special.exprel(x)) / x)


define(special.exprel, lambda g, x: g * _exprel_slope(x))


def _boxcox_slope(log: Any, power: Any) -> Any:
    """In the power, from ``boxcox = log * exprel(power * log)``, which holds at power 0 too."""
    return log * log * _exprel_slope(power * log)


define(
    special.boxcox,
    lambda g, x, y: g * np.power(x, y - 1.0),
    lambda g, x, y: g * _boxcox_slope(np.log(x), y),
)
define(
    special.boxcox1p,
    lambda g, x, y: g * np.power(1 + x, y - 1.0),
    lambda g, x, y: g * _boxcox_slope(np.log1p(x), y),
)
define(
    special.inv_boxcox,
    lambda g, x, y, out: g * (out / (1 + x * y)),
    lambda g, x, y, out: g * (out * x * x * log1p_over_x_slope(x * y)),
)
define(
    special.inv_boxcox1p,
    lambda g, x, y, out: g * ((1 + out) / (1 + x * y)),
    lambda g, x, y, out: g * ((1 + out) * x * x * log1p_over_x_slope(x * y)),
)
