"""Rules for the gamma and beta functions, and for the functions that are built from them."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.core.structures import Elementwise
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError
from npgrad.numpy_api.define import composite, elementwise
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.common import define, digamma_step, no_derivative
from npgrad.vjp_rules.scipy.special.names import digamma
from npgrad.vjp_rules.slopes import double

_polygamma: Op = Op(
    "scipy.special.polygamma",
    lambda n, x: special.polygamma(n, x),
    no_derivative("scipy.special.polygamma", "n"),
    lambda g, n, x: g * _polygamma(n + 1, x),
    structure=Elementwise(),
    host_only=True,
)
_zeta: Op = Op(
    "scipy.special.zeta",
    lambda x, q: special.zeta(x, q),
    no_derivative("scipy.special.zeta", "x"),
    lambda g, x, q: g * (-x * _zeta(x + 1, q)),
    structure=Elementwise(),
    host_only=True,
)
_riemann_zeta = Op(
    "riemann_zeta",
    lambda x: special.zeta(x),
    no_derivative("scipy.special.zeta", "x"),
    structure=Elementwise(),
    label="scipy.special.zeta",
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
        raise NonDifferentiableError(
            "scipy.special.digamma has no derivative in a complex z, and so gamma and loggamma "
            "have no second derivative there. Use a real z, or supply the derivative with "
            "npgrad.primitive."
        )
    return g * _zeta(2, x)


def _sine_derivative(x: Any, rate: Any) -> Any:
    """Return the derivative of ``f(x) sin(pi x) / pi`` over ``f``, where ``rate`` is ``f' / f``."""
    return np.cos(np.pi * x) + np.sin(np.pi * x) * rate / np.pi


def _rgamma_derivative(x: Any) -> Any:
    """Differentiate ``rgamma``, by reflection for ``x < 0.5``, where digamma has its poles."""
    left = np.real(x) < 0.5
    z = np.where(left, 1 - x, x)
    psi = digamma(z)
    reflected = special.gamma(np.where(left, z, 1)) * _sine_derivative(x, -psi)
    return np.where(left, reflected, -psi * special.rgamma(z))


define(special.gamma, lambda g, x, out: g * (out * digamma(x)))
define(special.gammaln, lambda g, x: g * digamma(x))
define(special.loggamma, lambda g, x: g * digamma(x))
define(special.rgamma, lambda g, x: g * _rgamma_derivative(x))
define(digamma, _digamma_vjp)
elementwise(special.gammasgn)
define(
    special.betaln,
    lambda g, x, y: g * -digamma_step(x, y),
    lambda g, x, y: g * -digamma_step(y, x),
)


def _beta_derivative(a: Any, b: Any, out: Any) -> Any:
    # The mixed derivative cancels in part, so a float32 result is not precise enough.
    a, b = double(a), double(b)
    value = out if out.dtype == np.float64 else special.beta(a, b)
    return value * -digamma_step(a, b)


define(
    special.beta,
    lambda g, x, y, out: g * _beta_derivative(x, y, out),
    lambda g, x, y, out: g * _beta_derivative(y, x, out),
)


def _poch_derivative(x: Any, m: Any, out: Any) -> Any:
    """Differentiate ``poch`` in ``x``, by reflection where digamma has its poles."""
    x, m = double(x), double(m)
    left = (x < 0.25) & (x + m > 0.25)
    z, top = np.where(left, x, 0), np.where(left, x + m, 1)
    psi = digamma(top) - digamma(1 - z)
    reflected = special.gamma(top) * special.gamma(1 - z) * _sine_derivative(z, psi)
    return np.where(left, reflected, out * digamma_step(np.where(left, 1, x), np.where(left, 0, m)))


def _binom_derivative(n: Any, k: Any, out: Any, in_n: bool) -> Any:
    """Differentiate ``binom`` in ``n`` or in ``k``.

    For ``k > n`` the function has zeros, so it is taken as ``beta(n + 1, k - n) * sin(pi (k - n)) /
    pi`` there.
    """
    n, k = double(n), double(k)
    past = (n > -1) & (k - n > 0.5) & (k > 0.25)
    a, b = np.where(past, n + 1, 1), np.where(past, k - n, 1)
    n, k = np.where(past, 0, n), np.where(past, 0, k)
    if in_n:
        reflected, direct = -_sine_derivative(b, digamma(b) - digamma(a)), -digamma_step(n + 1, -k)
    else:
        reflected, direct = _sine_derivative(b, -digamma_step(b, a)), digamma_step(k + 1, n - 2 * k)
    return np.where(past, special.beta(a, b) * reflected, out * direct)


define(
    special.poch,
    lambda g, x, y, out: g * _poch_derivative(x, y, out),
    lambda g, x, y, out: g * (out * digamma(x + y)),
)
define(
    special.binom,
    lambda g, x, y, out: g * _binom_derivative(x, y, out, in_n=True),
    lambda g, x, y, out: g * _binom_derivative(x, y, out, in_n=False),
)
