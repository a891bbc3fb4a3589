"""The gamma and beta functions, and what is made of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.define import composite, elementwise
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.common import define, no_derivative
from npgrad.vjp_rules.scipy.special.names import digamma

_polygamma: Op = Op(
    "scipy.special.polygamma",
    lambda n, x: special.polygamma(n, x),
    no_derivative("scipy.special.polygamma", "n"),
    lambda g, n, x: g * _polygamma(n + 1, x),
    host_only=True,
)
_zeta: Op = Op(
    "scipy.special.zeta",
    lambda x, q: special.zeta(x, q),
    no_derivative("scipy.special.zeta", "x"),
    lambda g, x, q: g * (-x * _zeta(x + 1, q)),
    host_only=True,
)
_riemann_zeta = Op(
    "scipy.special.zeta",
    lambda x: special.zeta(x),
    no_derivative("scipy.special.zeta", "x"),
    host_only=True,
)


@composite(special.polygamma)
def polygamma(n: Any, x: Any) -> Any:
    return _polygamma(n, x)


@composite(special.zeta)
def zeta(x: Any, q: Any = None, out: Any = None) -> Any:
    return _riemann_zeta(x) if q is None else _zeta(x, q)


def _digamma_vjp(g: Any, x: Any) -> Any:
    if np.iscomplexobj(x):
        raise NonDifferentiableError("scipy.special.digamma has no derivative in a complex z")
    return g * _zeta(2, x)


def _rgamma_slope(x: Any) -> Any:
    """By reflection on the left, where the function has zeros and digamma has poles."""
    left = np.real(x) < 0.5
    z = np.where(left, 1 - x, x)
    psi, angle = digamma(z), np.pi * x
    reflected = special.gamma(np.where(left, z, 1)) * (np.cos(angle) - np.sin(angle) * psi / np.pi)
    return np.where(left, reflected, -psi * special.rgamma(z))


define(special.gamma, lambda g, x, out: g * (out * digamma(x)))
define(special.gammaln, lambda g, x: g * digamma(x))
define(special.loggamma, lambda g, x: g * digamma(x))
define(special.rgamma, lambda g, x: g * _rgamma_slope(x))
define(digamma, _digamma_vjp)
elementwise(special.gammasgn)
define(
    special.betaln,
    lambda g, x, y: g * (digamma(x) - digamma(x + y)),
    lambda g, x, y: g * (digamma(y) - digamma(x + y)),
)
define(
    special.beta,
    lambda g, x, y, out: g * (out * (digamma(x) - digamma(x + y))),
    lambda g, x, y, out: g * (out * (digamma(y) - digamma(x + y))),
)
define(
    special.poch,
    lambda g, x, y, out: g * (out * (digamma(x + y) - digamma(x))),
    lambda g, x, y, out: g * (out * digamma(x + y)),
)
define(
    special.binom,
    lambda g, x, y, out: g * (out * (digamma(x + 1) - digamma(x - y + 1))),
    lambda g, x, y, out: g * (out * (digamma(x - y + 1) - digamma(y + 1))),
)
