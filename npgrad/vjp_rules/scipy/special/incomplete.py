"""Rules for the incomplete gamma and beta functions, their inverses and related distributions.

``shape_derivatives.py`` defines the *shift* of a distribution function.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from npgrad.numpy_api.define import elementwise
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.common import define
from npgrad.vjp_rules.scipy.special.shape_derivatives import (
    beta_shift,
    f_shifts,
    gamma_shift,
    student_shift,
)
from npgrad.vjp_rules.slopes import Formula, double


def _gamma_density(a: Any, x: Any) -> Any:
    return np.where(x == np.inf, 0, np.exp(special.xlogy(a - 1, x) - x - special.gammaln(a)))


def _beta_density(a: Any, b: Any, x: Any) -> Any:
    return np.exp(special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b))


def _student_density(df: Any, t: Any) -> Any:
    return np.exp(-(df + 1) / 2 * np.log1p(t * t / df) - special.betaln(df / 2, 0.5)) / np.sqrt(df)


def _f_density(dfn: Any, dfd: Any, x: Any) -> Any:
    ratio = dfn / dfd
    log = special.xlogy(dfn / 2 - 1, ratio * x) - (dfn + dfd) / 2 * np.log1p(ratio * x)
    beyond = ratio * x > 1  # There the two terms of log cancel, but those for 1 / x do not.
    inverse = 1 / np.where(beyond, ratio * x, 1)
    mirrored = (dfd / 2 + 1) * np.log(inverse) - (dfn + dfd) / 2 * np.log1p(inverse)
    return ratio * np.exp(np.where(beyond, mirrored, log) - special.betaln(dfn / 2, dfd / 2))


def _f_shift(which: int, dfn: Any, dfd: Any, x: Any) -> Any:
    """Return a shift of the F distribution, or NaN beyond 1e10 degrees of freedom.

    The shift loses as many digits as that number has. The NaN makes the backward pass warn.
    """
    return f_shifts(dfn, dfd, x, which) * np.where((dfn, dfd)[which] > 1e10, np.nan, 1)


def _times(density: Any, shift: Any) -> Any:
    """Return ``density * shift``, or 0 at an end of the support, even for an infinite density."""
    return np.where(np.isinf(density) | (density == 0), 0, density * shift)


def _define(ufunc: np.ufunc, sign: int, density: Formula, *shifts: Formula) -> None:
    """Register a distribution function (``sign`` 1) or its complement (-1).

    Its arguments are one parameter for each of ``shifts``, and then the point.
    """

    def rule(derivative: Formula) -> Formula:
        if ufunc.nin == 2:
            return lambda g, x, y: g * (sign * derivative(*map(double, (x, y))))
        return lambda g, x, y, z: g * (sign * derivative(*map(double, (x, y, z))))

    def in_parameter(shift: Formula) -> Formula:
        return rule(lambda *args: _times(density(*args), shift(*args)))

    elementwise(ufunc, *map(in_parameter, shifts), rule(density))


def _define_inverse(ufunc: np.ufunc, sign: int, density: Formula, *shifts: Formula) -> None:
    def rule(derivative: Formula, sign: int = -1) -> Formula:
        if ufunc.nin == 2:
            return lambda g, x, out: g * (sign * derivative(*map(double, (x, out))))
        return lambda g, x, y, out: g * (sign * derivative(*map(double, (x, y, out))))

    elementwise(ufunc, *map(rule, shifts), rule(lambda *args: 1 / density(*args), sign))


_GAMMA = _gamma_density, gamma_shift
_CHI2 = lambda v, x: _gamma_density(v / 2, x / 2) / 2, lambda v, x: gamma_shift(v / 2, x / 2)
_BETA = (
    _beta_density,
    lambda a, b, x: beta_shift(a, b, x, 1 - x),
    lambda a, b, x: -beta_shift(b, a, 1 - x, x),
)
_F = _f_density, partial(_f_shift, 0), partial(_f_shift, 1)
_STUDENT = _student_density, student_shift

_define(special.gammainc, 1, *_GAMMA)
_define(special.gammaincc, -1, *_GAMMA)
_define(special.chdtr, 1, *_CHI2)
_define(special.chdtrc, -1, *_CHI2)
_define(special.betainc, 1, *_BETA)
_define(special.betaincc, -1, *_BETA)
_define(special.fdtr, 1, *_F)
_define(special.fdtrc, -1, *_F)
_define(special.stdtr, 1, *_STUDENT)
_define_inverse(special.gammaincinv, 1, *_GAMMA)
_define_inverse(special.gammainccinv, -1, *_GAMMA)
_define_inverse(special.chdtri, -1, *_CHI2)
_define_inverse(special.betaincinv, 1, *_BETA)
_define_inverse(special.betainccinv, -1, *_BETA)
_define_inverse(special.fdtri, 1, *_F)
_define_inverse(special.stdtrit, 1, *_STUDENT)
define(special.pdtr, "k", lambda g, x, y: g * -_gamma_density(np.floor(double(x)) + 1, double(y)))
define(special.pdtrc, "k", lambda g, x, y: g * _gamma_density(np.floor(double(x)) + 1, double(y)))
