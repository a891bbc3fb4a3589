"""Rules for elliptic, exponential and trigonometric integrals."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npgrad.dispatch import Op
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.common import contract, define, define_several
from npgrad.vjp_rules.scipy.special.names import elliprd
from npgrad.vjp_rules.slopes import near_zero, with_rules

_STEP = 0.4
_LOG_NODES = np.arange(-250, 126) * _STEP


def _carlson_fn(*args: Any, powers: tuple[float, ...]) -> Any:
    """Integrate the product of ``(t + arg) ** -power`` over t > 0.

    The derivatives of Carlson's integrals have this form. Their closed forms are 0 / 0 wherever two
    arguments meet. In log t the integrand is smooth whatever the arguments, so the trapezoidal rule
    converges geometrically.
    """
    arrays = np.broadcast_arrays(*args)
    unit = np.max(np.abs(arrays), axis=0).astype(np.float64)
    t = np.exp(_LOG_NODES)
    logs = sum(-p * np.log(t + (x / unit)[..., None]) for x, p in zip(arrays, powers, strict=True))
    terms = np.exp(logs + _LOG_NODES)
    total = _STEP * np.sum(terms, axis=-1) * unit ** (1 - sum(powers))
    return np.where(np.abs(terms[..., 0]) > 1e-12 * np.abs(terms).max(axis=-1), np.inf, total)


def _carlson_derivative(args: tuple[Any, ...], powers: tuple[float, ...], position: int) -> Any:
    raised = tuple(p + (i == position) for i, p in enumerate(powers))
    return -powers[position] * _carlson(*args, powers=raised)


_carlson: Op = Op(
    "carlson_derivative",
    _carlson_fn,
    lambda g, args, powers, position: g * _carlson_derivative(args, powers, position),
    label="a derivative of an elliptic integral",
    host_only=True,
)


def _define_carlson(ufunc: np.ufunc, factor: float, *powers: float) -> None:
    def rule(i: int) -> Any:
        return {
            2: lambda g, x, y: g * (factor * _carlson_derivative((x, y), powers, i)),
            3: lambda g, x, y, z: g * (factor * _carlson_derivative((x, y, z), powers, i)),
            4: lambda g, x, y, z, w: g * (factor * _carlson_derivative((x, y, z, w), powers, i)),
        }[ufunc.nin]

    define(ufunc, *map(rule, range(ufunc.nin)))


_define_carlson(special.elliprc, 0.5, 0.5, 1)
_define_carlson(elliprd, 1.5, 0.5, 0.5, 1.5)
_define_carlson(special.elliprj, 1.5, 0.5, 0.5, 0.5, 1)
define(
    special.elliprf,
    lambda g, x, y, z: g * (elliprd(y, z, x) / -6),
    lambda g, x, y, z: g * (elliprd(x, z, y) / -6),
    lambda g, x, y, z: g * (elliprd(x, y, z) / -6),
)


def _rg_curvature(x: Any, y: Any, z: Any, position: int) -> Any:
    return _carlson_derivative((x, y, z, 0.0), (0.5, 0.5, 1.5, -1), position) / 8


# The derivative of elliprg in z. It has rules of its own, since the derivatives of its two terms
# cancel if the arguments are far apart.
_rg_derivative = with_rules(
    lambda x, y, z: (3 * special.elliprf(x, y, z) - z * elliprd(x, y, z)) / 12,
    lambda g, x, y, z: g * _rg_curvature(x, y, z, 0),
    lambda g, x, y, z: g * _rg_curvature(x, y, z, 1),
    lambda g, x, y, z: g * _rg_curvature(x, y, z, 2),
)
define(
    special.elliprg,
    lambda g, x, y, z: g * _rg_derivative(y, z, x),
    lambda g, x, y, z: g * _rg_derivative(x, z, y),
    lambda g, x, y, z: g * _rg_derivative(x, y, z),
)

# These use Carlson's forms, since the textbook ones are 0 / 0 at m = 0.
define(special.ellipk, lambda g, x: g * (elliprd(0, 1, 1 - x) / 6))
define(special.ellipkm1, lambda g, x: g * (elliprd(0, 1, x) / -6))
define(special.ellipe, lambda g, x: g * (elliprd(0, 1 - x, 1) / -6))


def _delta(phi: Any, m: Any) -> Any:
    return np.sqrt(1 - m * np.sin(phi) ** 2)


def _incomplete_derivative(phi: Any, m: Any, first_kind: bool) -> Any:
    """Differentiate an incomplete elliptic integral in ``m``.

    Carlson's form holds only for a quarter period, so whole half periods are added separately.
    """

    def quarter(sine: Any, cosine: Any, m: Any) -> Any:
        c2, d2 = cosine * cosine, 1 - m * sine * sine
        return sine**3 / 6 * (elliprd(c2, 1, d2) if first_kind else -elliprd(c2, d2, 1))

    turns = np.rint(phi / np.pi)
    rest = phi - np.pi * turns
    whole = quarter(1.0, 0.0, np.where(turns == 0, 0, m))
    return quarter(np.sin(rest), np.cos(rest), m) + 2 * turns * whole


define(
    special.ellipkinc,
    lambda g, x, y: g / _delta(x, y),
    lambda g, x, y: g * _incomplete_derivative(x, y, first_kind=True),
)
define(
    special.ellipeinc,
    lambda g, x, y: g * _delta(x, y),
    lambda g, x, y: g * _incomplete_derivative(x, y, first_kind=False),
)


def _ellipj_in_u(g: Any, y: Any, out: Any) -> Any:
    sn, cn, dn, _ = out
    return contract(g, cn * dn, -sn * dn, -y * sn * cn, dn)


def _ellipj_in_m(g: Any, y: Any, out: Any) -> Any:
    sn, cn, dn, phi = out
    turn = -dn * _incomplete_derivative(phi, y, first_kind=True)  # Since u = ellipkinc(phi, m).
    return contract(g, cn * turn, -sn * turn, -sn * (sn / 2 + y * cn * turn) / dn, turn)


define_several(special.ellipj, _ellipj_in_u, _ellipj_in_m)

define(special.exp1, lambda g, x: g * (-np.exp(-x) / x))
define(special.expi, lambda g, x: g * (np.exp(x) / x))


def _expn_derivative(n: Any, x: Any) -> Any:
    n = np.trunc(n)
    lowest = np.exp(-x) * (1 + x) / np.where(n == 0, x * x, 1)
    return -np.where(n == 0, lowest, special.expn(np.abs(n - 1), x))


def _over_x(f: Any, x: Any, sign: int) -> Any:
    """Return ``f(x) / x``, where ``f`` is ``sin`` (``sign`` -1) or ``sinh`` (1)."""
    taylor = [0.0 if k % 2 else sign ** (k // 2) / math.factorial(k + 1) for k in range(15)]
    return near_zero(x, 0.5, taylor, lambda x: f(x) / x)


define(special.expn, "n", lambda g, x, y: g * _expn_derivative(x, y))
define_several(special.sici, lambda g, x: contract(g, _over_x(np.sin, x, -1), np.cos(x) / x))
define_several(special.shichi, lambda g, x: contract(g, _over_x(np.sinh, x, 1), np.cosh(x) / x))
