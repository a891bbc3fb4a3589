"""Rules for the Bessel and Airy functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import kink
from npgrad.core.structures import Elementwise
from npgrad.core.summation import wide
from npgrad.dispatch import Op
from npgrad.errors import NonDifferentiableError
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.scipy.special import bessel_orders
from npgrad.vjp_rules.scipy.special import names as special
from npgrad.vjp_rules.scipy.special.accuracy import times
from npgrad.vjp_rules.scipy.special.asymptotic import bessel_rate, is_far
from npgrad.vjp_rules.scipy.special.common import contract, define, define_several, no_derivative
from npgrad.vjp_rules.slopes import Formula, double, with_rules


def _sign(x: Any) -> Any:
    return kink(np.sign(x), lambda: x == 0, x)


# Derivatives come from the neighbouring orders, since the forms that divide by x fail at 0.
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


def _scaled_derivative(f: Any, v: Any, x: Any, out: Any, turn: complex) -> Any:
    """Differentiate ``out = f(v, x)`` in ``x``, for a scaled K, I or Hankel function ``f``."""
    v, x = double(v), double(x)
    side = _sign(x) if turn == -1 else 1
    far = is_far(v, side * x)
    near = np.where(far, 1, x)
    # The terms cancel in part, so a float32 result is not precise enough.
    value = out if out.dtype == wide(out.dtype) else f(v, near)
    if turn == 1:
        closed = value - _mean(f, v, near)
    elif turn == -1:
        closed = _mean(f, v, near) - side * value
    else:
        closed = _difference(f, v, near) - turn * value
    rate = bessel_rate(v, np.where(far, side * x, 1e100), turn)
    return np.where(far, side * out * rate, closed)


define(special.i0e, lambda g, x, out: g * _scaled_derivative(special.ive, 0, x, out, -1))
define(special.i1e, lambda g, x, out: g * _scaled_derivative(special.ive, 1, x, out, -1))
define(special.k0e, lambda g, x, out: g * _scaled_derivative(special.kve, 0, x, out, 1))
define(special.k1e, lambda g, x, out: g * _scaled_derivative(special.kve, 1, x, out, 1))


def _damping(g: Any, z: Any, out: Any, name: str) -> Any:
    """Return what scaling adds to the cotangent of a complex ``z`` in ``ive``, ``jve``, ``yve``."""
    change = np.real(g * out)
    return -change * _sign(np.real(z)) if name == "ive" else 1j * change * _sign(np.imag(z))


def _derivative_in_z(g: Any, v: Any, z: Any, out: Any, name: str, in_v: int, in_z: int) -> Any:
    smooth = times(g, in_order(name, v, z, in_v, in_z + 1))
    is_damped = name in ("ive", "jve", "yve") and np.iscomplexobj(z)
    return smooth + _damping(g, z, out, name) if is_damped else smooth


_derivative: Op = Op(
    "bessel_derivative",
    bessel_orders.derivative,
    lambda g, v, z, name, in_v, in_z: times(g, in_order(name, v, z, in_v + 1, in_z)),
    _derivative_in_z,
    structure=Elementwise(),
    host_only=True,
)


def in_order(name: str, v: Any, z: Any, in_v: int = 1, in_z: int = 0) -> Any:
    """Differentiate the named Bessel function ``in_v`` times in ``v``, ``in_z`` times in ``z``."""
    return _derivative.labelled(f"scipy.special.{name}")(v, z, name=name, in_v=in_v, in_z=in_z)


def _define_with_order(f: np.ufunc, in_z: Formula) -> None:
    define(f, lambda g, x, y: times(g, in_order(f.__name__, x, y)), in_z)


def _define_cylinder(f: np.ufunc) -> None:
    """Register a function that satisfies the recurrence of the Bessel function J."""
    _define_with_order(f, lambda g, x, y: g * _difference(f, double(x), y))


def _define_hankel(f: np.ufunc, turn: complex) -> None:
    """Register a Hankel function that is scaled by ``exp(-turn * z)``."""
    _define_with_order(f, lambda g, x, y, out: g * _scaled_derivative(f, x, y, out, turn))


def _define_damped(f: np.ufunc) -> None:
    """Register J or Y scaled by ``exp(-abs(z.imag))``, which is not holomorphic."""

    def rule(g: Any, x: Any, y: Any, out: Any) -> Any:
        smooth = g * _difference(f, double(x), y)
        return smooth + _damping(g, y, out, f.__name__) if np.iscomplexobj(y) else smooth

    _define_with_order(f, rule)


for _f in (special.jv, special.yv, special.hankel1, special.hankel2):
    _define_cylinder(_f)
_define_hankel(special.hankel1e, 1j)
_define_hankel(special.hankel2e, -1j)
_define_damped(special.jve)
_define_damped(special.yve)
define(special.yn, "n", lambda g, x, y: g * _difference(special.yv, np.trunc(x), y))
define(special.kn, "n", lambda g, x, y: g * -_mean(special.kv, np.trunc(x), y))

# This has its own rule in v, since the derivatives of the two neighbouring orders cancel near v =
# 0.
_iv_in_x: Formula = with_rules(
    lambda v, x: _mean(special.iv, double(v), x),
    lambda g, x, y: times(g, in_order("iv", x, y, in_z=1)),
    lambda g, x, y: g * _mean(_iv_in_x, double(x), y),
)
_define_with_order(special.iv, lambda g, x, y: g * _iv_in_x(x, y))


def _ive_vjp(g: Any, x: Any, y: Any, out: Any) -> Any:
    if np.iscomplexobj(y):
        return g * _mean(special.ive, x, y) + _damping(g, y, out, "ive")
    return g * _scaled_derivative(special.ive, x, y, out, -1)


_define_with_order(special.ive, _ive_vjp)


_kve_derivative: Op = Op(
    "kve_derivative",
    bessel_orders.kve_derivative,
    lambda g, v, x, in_v, in_x: g * _kve_derivative(v, x, in_v=in_v + 1, in_x=in_x),
    lambda g, v, x, in_v, in_x: g * _kve_derivative(v, x, in_v=in_v, in_x=in_x + 1),
    structure=Elementwise(),
    label="scipy.special.kve",
    host_only=True,
)


def kve_in_order(v: Any, x: Any) -> Any:
    return _kve_derivative(v, x, in_v=1, in_x=0)


def _kv_in_both(v: Any, x: Any) -> Any:
    return (_kve_derivative(v, x, in_v=1, in_x=1) - kve_in_order(v, x)) * np.exp(-x)


# This has its own rule in v, since the derivatives of the two neighbouring orders cancel near v =
# 0.
_kv_in_x: Formula = with_rules(
    lambda v, x: -_mean(special.kv, v, x),
    lambda g, x, y: g * _kv_in_both(x, y),
    lambda g, x, y: g * -_mean(_kv_in_x, x, y),
)
define(
    special.kv,
    lambda g, x, y: g * (kve_in_order(x, y) * np.exp(-y)),
    lambda g, x, y: g * _kv_in_x(x, y),
)
define(
    special.kve,
    lambda g, x, y: g * kve_in_order(x, y),
    lambda g, x, y, out: g * _scaled_derivative(special.kve, x, y, out, 1),
)


def _define_spherical(func: Any, lower: int, upper: int) -> None:
    """Register a spherical Bessel function, given the signs in its recurrence.

    That is ``(2n + 1) f' = lower n f[n - 1] + upper (n + 1) f[n + 1]``, which also holds with
    ``derivative=True``.
    """

    def rule(g: Any, n: Any, z: Any, derivative: bool) -> Any:
        z = double(z)
        below, above = op(abs(n - 1), z, derivative=derivative), op(n + 1, z, derivative=derivative)
        return g * ((lower * n * below + upper * (n + 1) * above) / (2 * n + 1))

    name = f"scipy.special.{func.__name__}"
    op: Op = Op(
        name,
        lambda n, z, *, derivative: func(n, z, derivative),
        no_derivative(name, "n"),
        rule,
        structure=Elementwise(),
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
        raise NonDifferentiableError(
            "scipy.special.airye has no derivative in a complex z. Use scipy.special.airy, and "
            "apply the scaling yourself."
        )
    x = double(x)
    ai, aip, bi, bip = parts = out if out[0].dtype == x.dtype else special.airye(x)
    # The growth rate of the scaling, which leaves Bi unscaled for x < 0.
    rate = np.sqrt(np.where(x < 0, 0, x))
    closed = aip + rate * ai, x * ai + rate * aip, bip - rate * bi, x * bi - rate * bip
    # Each result is a power of x times a scaled K or I of zeta, whose order is 2 / 3 of that power.
    far = is_far(1, 2 / 3 * x * rate)
    x = np.where(far, x, 100)
    root = np.sqrt(x)
    series = [
        power / x + root * bessel_rate(2 / 3 * power, 2 / 3 * x * root, turn)
        for turn in (1, -1)
        for power in (0.5, 1.0)
    ]
    forms = zip(parts, series, closed, strict=True)
    return contract(g, *[np.where(far, part * growth, near) for part, growth, near in forms])


define_several(special.airy, _airy_vjp)
define_several(special.airye, _airye_vjp)
