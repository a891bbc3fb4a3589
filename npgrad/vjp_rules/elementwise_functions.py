"""Rules for the functions that work element by element, but are not ufuncs."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from npgrad.core.operands import as_array, as_operand
from npgrad.core.registry import register
from npgrad.core.structures import Elementwise
from npgrad.core.values import Duck
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite, constant
from npgrad.vjp_rules.basics import NO_VALUE
from npgrad.vjp_rules.creation import array
from npgrad.vjp_rules.slopes import power_series

constant(np.isclose, np.allclose, np.array_equal, np.array_equiv)


def _constant_if_bounds_meet(a: Any, low: Any, high: Any) -> Any:
    """Replace ``a`` with the bound where it equals both, since the result ignores ``a`` there."""
    if not isinstance(low, Duck) and not isinstance(high, Duck):
        equal = low == high
        if equal is False or not np.any(equal):
            return a
    return np.where((a == low) & (a == high), low, a)


def clip(
    a: Any,
    a_min: Any = NO_VALUE,
    a_max: Any = NO_VALUE,
    out: Any = None,
    *,
    min: Any = NO_VALUE,
    max: Any = NO_VALUE,
    **keywords: Any,
) -> Any:
    if a_min is NO_VALUE and a_max is NO_VALUE:
        a_min, a_max = (None if bound is NO_VALUE else bound for bound in (min, max))
    elif a_min is NO_VALUE or a_max is NO_VALUE:
        missing = "a_min" if a_min is NO_VALUE else "a_max"
        raise TypeError(f"clip() missing 1 required positional argument: {missing!r}")
    elif min is not NO_VALUE or max is not NO_VALUE:
        raise ValueError("clip() takes either a_min and a_max, or min and max, but not both")
    a = as_array(a)
    if a.dtype.kind in "iu":  # A Python int beyond the dtype's range is no bound, not an error.
        limits = np.iinfo(a.dtype)
        a_min = None if type(a_min) is int and a_min <= limits.min else a_min
        a_max = None if type(a_max) is int and a_max >= limits.max else a_max
    if a_max is None:
        if a_min is None:
            return np.positive(a, out=out, **keywords)
        return np.maximum(a, a_min, out=out, **keywords)
    if a_min is not None:
        loop = {key: keywords[key] for key in ("dtype", "casting") if key in keywords}
        a = np.maximum(
            _constant_if_bounds_meet(a, as_operand(a_min), as_operand(a_max)), a_min, **loop
        )
    return np.minimum(a, a_max, out=out, **keywords)


# ``composite`` would handle ``out`` itself, but with ``where=`` the ufunc has to receive it.
register(np.clip, "composite", clip)

_round = Op(
    "np.round",
    lambda x, *, decimals: np.round(x, decimals),
    structure=Elementwise(),
    never_raises=True,
)


@composite(np.round, np.around)
def round_(a: Any, decimals: Any = 0, out: Any = None) -> Any:
    return _round(a, decimals=operator.index(decimals))


@composite(np.fix)
def fix(x: Any, out: Any = None) -> Any:
    return np.trunc(as_array(x))


_SINC_SLOPE = [(-1) ** k * 2 * k / math.factorial(2 * k + 1) for k in range(1, 8)]


def _sinc_vjp(g: Any, x: Any, out: Any) -> Any:
    """Use the Taylor series near 0, where the closed form and its derivatives cancel."""
    phase = math.pi * x
    near = np.abs(phase) < 0.5
    small = np.where(near, phase, 0)
    series = math.pi * small * power_series(_SINC_SLOPE, small * small)
    return g * np.where(near, series, (np.cos(phase) - out) / np.where(near, 1, x))


_sinc = Op("np.sinc", lambda x: np.sinc(x), _sinc_vjp, structure=Elementwise())


@composite(np.sinc)
def sinc(x: Any) -> Any:
    return _sinc(as_array(x))


def _modified_bessel(x: Any, *, order: int) -> Any:
    """Return I_order(x), by the power series up to |x| = 20 and the asymptotic series beyond."""
    if order == 0:
        return np.i0(x)
    size = np.abs(x.astype(np.float64))
    half, large = np.minimum(size, 20) / 2, np.maximum(size, 20)
    rising = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    falling = [1.0]
    for k in range(1, 28):
        falling.append(falling[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    value = np.where(
        size <= 20,
        half**order * power_series(rising, half * half),
        np.exp(large) / np.sqrt(2 * math.pi * large) * power_series(falling, 1 / large),
    )
    return (np.copysign(value, x) if order % 2 else value).astype(x.dtype)


def _bessel_vjp(g: Any, x: Any, order: int) -> Any:
    above = _bessel(x, order=order + 1)
    return g * (above if order == 0 else (_bessel(x, order=order - 1) + above) / 2)


_bessel = Op("np.i0", _modified_bessel, _bessel_vjp, structure=Elementwise())


@composite(np.i0)
def i0(x: Any) -> Any:
    return _bessel(as_array(x), order=0)


_real_angle = Op("np.angle", lambda x: np.angle(x), structure=Elementwise())


@composite(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    z = as_array(z)
    radians = np.arctan2(z.imag, z.real) if z.dtype.kind == "c" else _real_angle(z)
    return radians * (180 / math.pi) if deg else radians


_unwrap = Op(
    "np.unwrap",
    lambda p, discont, period, *, axis: np.unwrap(p, discont, axis, period=period),
    lambda g: g,
    None,
    lambda g, p, period, out: g * np.rint((out - p) / period),
)


@composite(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Any:
    return _unwrap(p, period / 2 if discont is None else discont, period, axis=axis)


def _made_finite(x: Any, nan: Any, posinf: Any, neginf: Any) -> Any:
    largest = np.finfo(x.dtype).max
    result = x
    for found, fill in (
        (np.isnan(x), nan),
        (x == np.inf, largest if posinf is None else posinf),
        (x == -np.inf, -largest if neginf is None else neginf),
    ):
        result = np.where(found, as_array(fill).astype(x.dtype, casting="same_kind"), result)
    return result


@composite(np.nan_to_num)
def nan_to_num(
    x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if copy and as_array(x).dtype.kind == "f":
        x = _made_finite(as_array(x), nan, posinf, neginf)
    else:
        x = array(x, copy=copy)
        if x.dtype.kind in "fc":
            for part in (x.real, x.imag) if x.dtype.kind == "c" else (x,):
                part[...] = _made_finite(part, nan, posinf, neginf)
    return x if x.ndim else x[()]


@composite(np.real_if_close)
def real_if_close(a: Any, tol: Any = 100) -> Any:
    a = array(a, copy=None)
    if a.dtype.kind != "c":
        return a
    bound = tol * np.finfo(a.dtype).eps if tol > 1 else tol
    return a.real if np.all(np.abs(a.imag) < bound) else a


@composite(np.iscomplex)
def iscomplex(x: Any) -> Any:
    return np.imag(as_array(x)) != 0


@composite(np.isreal)
def isreal(x: Any) -> Any:
    return np.imag(as_array(x)) == 0


def _equals_infinity(x: Any, infinity: float) -> Any:
    x = as_array(x)
    if x.dtype.kind == "c":
        raise TypeError(
            f"This operation is not supported for {x.dtype} values because it would be ambiguous."
        )
    return x == infinity


@composite(np.isposinf)
def isposinf(x: Any, out: Any = None) -> Any:
    return _equals_infinity(x, np.inf)


@composite(np.isneginf)
def isneginf(x: Any, out: Any = None) -> Any:
    return _equals_infinity(x, -np.inf)
