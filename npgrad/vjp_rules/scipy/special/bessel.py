"""The Bessel and Airy functions."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from npgrad.careful import kink
from npgrad.define import composite
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.common import contract, define, define_several, no_derivative


def _sign(x: Any) -> Any:
    return kink(np.sign(x), lambda: x == 0, x)


# From the neighbouring orders, since the forms that divide by x fail at 0.
def _difference(f: Any, v: Any, x: Any) -> Any:
    return 0.5 * (f(v - 1.0, x) - f(v + 1.0, x))


def _mean(f: Any, v: Any, x: Any) -> Any:
    return 0.5 * (f(v - 1.0, x) + f(v + 1.0, x))


define(special.j0, lambda g, x: g * -special.j1(x))
define(special.j1, lambda g, x: g * _difference(special.jv, 1, x))
define(special.y0, lambda g, x: g * -special.y1(x))
define(special.y1, lambda g, x, out: g * (special.y0(x) - out / x))
define(special.i0, lambda g, x: g * special.i1(x))
define(special.i1, lambda g, x: g * _mean(special.iv, 1, x))
define(special.k0, lambda g, x: g * -special.k1(x))
define(special.k1, lambda g, x, out: g * (-special.k0(x) - out / x))
define(special.i0e, lambda g, x, out: g * (special.i1e(x) - _sign(x) * out))
define(special.i1e, lambda g, x, out: g * (_mean(special.ive, 1, x) - _sign(x) * out))
define(special.k0e, lambda g, x, out: g * (out - special.k1e(x)))
define(special.k1e, lambda g, x, out: g * (out - special.k0e(x) - out / x))


def _define_cylinder(f: np.ufunc, phase: complex = 0) -> None:
    """A function with the recurrence of J, times ``exp(phase * z)``."""
    if phase:
        define(f, "v", lambda g, x, y, out: g * (_difference(f, x, y) + phase * out))
    else:
        define(f, "v", lambda g, x, y: g * _difference(f, x, y))


def _define_damped(f: np.ufunc) -> None:
    """The same, times ``exp(-abs(z.imag))``, which is not holomorphic."""

    def rule(g: Any, x: Any, y: Any, out: Any) -> Any:
        smooth = g * _difference(f, x, y)
        return smooth + 1j * np.real(g * out) * _sign(np.imag(y)) if np.iscomplexobj(y) else smooth

    define(f, "v", rule)


for _f in (special.jv, special.yv, special.hankel1, special.hankel2):
    _define_cylinder(_f)
_define_cylinder(special.hankel1e, -1j)
_define_cylinder(special.hankel2e, 1j)
_define_damped(special.jve)
_define_damped(special.yve)
define(special.yn, "n", lambda g, x, y: g * _difference(special.yv, np.trunc(x), y))
define(special.kn, "n", lambda g, x, y: g * -_mean(special.kv, np.trunc(x), y))
define(special.iv, "v", lambda g, x, y: g * _mean(special.iv, x, y))
define(
    special.ive,
    "v",
    lambda g, x, y, out: g * _mean(special.ive, x, y) - np.real(g * out) * _sign(np.real(y)),
)
_MIDPOINTS = (np.arange(96) + 0.5) / 96


def _kve_in_order_fn(v: Any, x: Any, *, times: int) -> Any:
    """A derivative of ``kve`` in its order, which is a Matern kernel's smoothness.

    ``kv`` is the integral of ``cosh(v t) exp(-x cosh t)`` over t > 0. The integrand is even and
    smooth, so the midpoint rule converges geometrically on the range where it matters.
    """
    if np.iscomplexobj(x):
        raise NonDifferentiableError("scipy.special.kv has no derivative in v for a complex z")
    v, x = (a.astype(np.float64)[..., None] for a in np.broadcast_arrays(v, x))
    size, room = np.abs(v), 40 / np.hypot(v, x)
    peak = np.arcsinh(size / x)
    start = np.maximum(peak - room - np.sqrt(2 * room), 0)
    length = peak + 2 * np.arcsinh(np.sqrt(room / 2)) - start
    total: Any = 0.0
    for nodes in np.split(_MIDPOINTS, 1 if v.size < 1000 else len(_MIDPOINTS)):
        t = start + length * nodes
        mirror = np.expm1(-2 * size * t)
        both = -np.sign(v) * mirror if times % 2 else 2 + mirror
        terms = t**times * both * np.exp(size * t - 2 * x * np.sinh(t / 2) ** 2)
        total = total + np.sum(terms, axis=-1)
    return total * length[..., 0] / (2 * len(_MIDPOINTS))


_kve_in_order: Op = Op(
    "scipy.special.kve",
    _kve_in_order_fn,
    lambda g, v, x, times: g * _kve_in_order(v, x, times=times + 1),
    lambda g, v, x, out, times: g * (out - _mean(partial(_kve_in_order, times=times), v, x)),
    host_only=True,
)
define(
    special.kv,
    lambda g, x, y: g * (_kve_in_order(x, y, times=1) * np.exp(-y)),
    lambda g, x, y: g * -_mean(special.kv, x, y),
)
define(
    special.kve,
    lambda g, x, y: g * _kve_in_order(x, y, times=1),
    lambda g, x, y, out: g * (out - _mean(special.kve, x, y)),
)


def _define_spherical(func: Any, lower: int, upper: int) -> None:
    """``(2n + 1) f' = lower n f[n - 1] + upper (n + 1) f[n + 1]``, and so for the derivative."""

    def rule(g: Any, n: Any, z: Any, derivative: bool) -> Any:
        below, above = op(abs(n - 1), z, derivative=derivative), op(n + 1, z, derivative=derivative)
        return g * ((lower * n * below + upper * (n + 1) * above) / (2 * n + 1))

    name = f"scipy.special.{func.__name__}"
    op: Op = Op(
        name,
        lambda n, z, *, derivative: func(n, z, derivative),
        no_derivative(name, "n"),
        rule,
        host_only=True,
    )

    @composite(func)
    def spherical(n: Any, z: Any, derivative: bool = False) -> Any:
        return op(n, z, derivative=derivative)


_define_spherical(special.spherical_jn, 1, -1)
_define_spherical(special.spherical_yn, 1, -1)
_define_spherical(special.spherical_in, 1, 1)
_define_spherical(special.spherical_kn, -1, -1)


def _airy_vjp(g: Any, x: Any, out: Any) -> Any:
    ai, aip, bi, bip = out
    return contract(g, aip, x * ai, bip, x * bi)


def _airye_vjp(g: Any, x: Any, out: Any) -> Any:
    if np.iscomplexobj(x):
        raise NonDifferentiableError("scipy.special.airye has no derivative in a complex z")
    ai, aip, bi, bip = out
    rate = np.sqrt(np.where(x < 0, 0, x))  # Of the scaling, which leaves Bi alone on the left.
    return contract(g, aip + rate * ai, x * ai + rate * aip, bip - rate * bi, x * bi - rate * bip)


define_several(special.airy, _airy_vjp)
define_several(special.airye, _airye_vjp)
