"""Rules for the elementwise ufuncs that are not operators."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from npgrad.autodiff.masked_pass import kink, share
from npgrad.core.operands import as_array
from npgrad.core.structures import Elementwise
from npgrad.dispatch import Op
from npgrad.numpy_api.define import composite, constant_call, elementwise
from npgrad.vjp_rules.slopes import Formula, hypot_slope, with_rules

LN2, LN10 = math.log(2), math.log(10)

elementwise(np.square, lambda g, x: g * 2 * x, formula="x * x")
elementwise(np.sqrt, lambda g, out: g * 0.5 / out, formula="sqrt(x)")
elementwise(np.cbrt, lambda g, out: g / (3 * out * out), formula="cbrt(x)")
elementwise(np.reciprocal, lambda g, out: -g * out * out, formula="1 / x")

elementwise(np.exp, lambda g, out: g * out, formula="exp(x)")
elementwise(np.exp2, lambda g, out: g * out * LN2, formula="exp2(x)")
# Use exp(x), because out + 1 cancels to 0 for x << 0.
elementwise(np.expm1, lambda g, x: g * np.exp(x), formula="expm1(x)")
elementwise(np.log, lambda g, x: g / x, formula="log(x)")
elementwise(np.log2, lambda g, x: g / (x * LN2), formula="log2(x)")
elementwise(np.log10, lambda g, x: g / (x * LN10), formula="log10(x)")
elementwise(np.log1p, lambda g, x: g / (1 + x), formula="log1p(x)")

elementwise(np.sin, lambda g, x: g * np.cos(x), formula="sin(x)")
elementwise(np.cos, lambda g, x: -g * np.sin(x), formula="cos(x)")
elementwise(np.sinh, lambda g, x: g * np.cosh(x), formula="sinh(x)")
elementwise(np.cosh, lambda g, x: g * np.sinh(x), formula="cosh(x)")


def _sech_squared(x: Any) -> Any:
    """Return sech(x)**2. ``1 - tanh(x)**2`` would cancel, and cosh is much slower than exp."""
    if np.iscomplexobj(x):
        small = np.exp(np.where(np.real(x) < 0, x, -x))
        sech = 2 * small / (1 + small * small)
    else:
        sech = np.exp(x)
        sech = 2 / (sech + 1 / sech)
    return sech * sech


_tanh_slope = with_rules(_sech_squared, lambda g, x, out: g * (-2 * np.tanh(x) * out))
elementwise(np.tanh, lambda g, x: g * _tanh_slope(x), formula="tanh(x)")
elementwise(
    np.tan,
    lambda g, x, out: g * (_tanh_slope(1j * x) if np.iscomplexobj(x) else 1 + out * out),
    formula="tan(x)",
)


def _root_of_one_minus_square(x: Any) -> Any:
    if np.iscomplexobj(x):
        return np.sqrt(-(x - 1)) * np.sqrt(x - -1)
    return np.sqrt((1 - x) * (1 + x))


def _over_one_plus_square(x: Any) -> Any:
    if np.iscomplexobj(x):
        return np.divide(1, 1 + 1j * x) / (1 - 1j * x)
    return 1 / (1 + x * x)


# These derivatives are factored, so that they neither cancel near 1 nor cross a branch cut. On a
# cut, the sign of a zero imaginary part picks the side. Subtracting a number keeps that sign and
# adding one loses it, hence ``x - -1``. Each has its own rule, because the derivatives of the
# factors would cancel near 0.
_arcsin_slope = with_rules(
    lambda x: 1 / _root_of_one_minus_square(x), lambda g, x, out: g * (x * out * out * out)
)
_arccosh_slope = with_rules(
    lambda x: 1 / (np.sqrt(x - 1) * np.sqrt(x - -1)), lambda g, x, out: -g * (x * out * out * out)
)
_arctanh_slope = with_rules(
    lambda x: np.divide(1, 1 - x) / (1 + x), lambda g, x, out: g * (2 * (x * out) * out)
)
_arctan_slope = with_rules(_over_one_plus_square, lambda g, x, out: g * (-2 * (x * out) * out))
elementwise(np.arcsin, lambda g, x: g * _arcsin_slope(x), formula="asin(x)")
elementwise(np.arccos, lambda g, x: -g * _arcsin_slope(x), formula="acos(x)")
elementwise(np.arccosh, lambda g, x: g * _arccosh_slope(x), formula="acosh(x)")
elementwise(np.arctanh, lambda g, x: g * _arctanh_slope(x), formula="atanh(x)")
elementwise(np.arcsinh, lambda g, out: g / np.cosh(out), formula="asinh(x)")
elementwise(np.arctan, lambda g, x: g * _arctan_slope(x), formula="atan(x)")

_ufunc: np.ufunc
for _ufunc in (np.deg2rad, np.radians):
    elementwise(_ufunc, lambda g: g * (math.pi / 180), linear=True)
for _ufunc in (np.rad2deg, np.degrees):
    elementwise(_ufunc, lambda g: g * (180 / math.pi), linear=True)


def _over_squared_radius(g: Any, numerator: Any, x: Any, y: Any) -> Any:
    radius = np.hypot(x, y)  # x * x + y * y would overflow or underflow sooner.
    return g * (numerator / radius / radius)


elementwise(
    np.arctan2,
    lambda g, x, y: _over_squared_radius(g, y, x, y),
    lambda g, x, y: _over_squared_radius(g, -x, x, y),
    formula="atan2(x, y)",
)


elementwise(
    np.hypot,
    lambda g, x, y, out: g * hypot_slope(x, y, out),
    lambda g, x, y, out: g * hypot_slope(y, x, out),
    formula="hypot(x, y)",
)


def _define_logaddexp(
    ufunc: np.ufunc, exp: np.ufunc, log_base: float, formula: str | None = None
) -> None:
    def logistic(x: Any) -> Any:
        """Return 1 / (1 + exp(-x)), accurate in both tails. np.where would be much slower."""
        small = exp(-np.abs(x))
        return np.maximum(small, x >= 0) / (1 + small)

    slope: Formula = with_rules(logistic, lambda g, x, out: g * (out * slope(-x) * log_base))

    def rule(g: Any, x: Any, y: Any) -> Any:
        tied = np.isinf(x) & (x == y)  # Equal infinities share evenly.
        return g * slope(np.where(tied, 0, x - y))

    elementwise(ufunc, rule, lambda g, x, y: rule(g, y, x), formula=formula)


_define_logaddexp(
    np.logaddexp, np.exp, 1.0, f"where(x == y, x + {LN2}, maximum(x, y) + log1p(exp(-abs(x - y))))"
)
_define_logaddexp(np.logaddexp2, np.exp2, LN2)


def _to_winner(g: Any, x: Any, y: Any, wins: Any) -> Any:
    """Return all of ``g`` where ``x`` wins, half of it where ``x == y``, and 0 where it loses."""
    real = np.finfo(g.dtype).dtype
    weight = as_array(wins).astype(real) + as_array(x == y) * real.type(0.5)
    return share(g, kink(weight, lambda: x == y, x, y))


def _define_extremum(ufunc: np.ufunc, beats: np.ufunc, skips_nan: bool) -> None:
    def rule(g: Any, x: Any, y: Any) -> Any:
        nan_decides = np.isnan(y) if skips_nan else np.isnan(x)
        return _to_winner(g, x, y, beats(x, y) | nan_decides)

    formula = None if skips_nan else f"{ufunc.__name__}(x, y)"
    elementwise(ufunc, rule, lambda g, x, y: rule(g, y, x), formula=formula, kinds="fbi")


_define_extremum(np.maximum, np.greater, skips_nan=False)
_define_extremum(np.minimum, np.less, skips_nan=False)
_define_extremum(np.fmax, np.greater, skips_nan=True)
_define_extremum(np.fmin, np.less, skips_nan=True)

elementwise(
    np.copysign,
    lambda g, x, out: g * kink(np.sign(x) * np.sign(out), lambda: x == 0, x),
    None,
)
elementwise(np.heaviside, None, lambda g, x: share(g, x == 0))
elementwise(np.nextafter, lambda g: g, None)
elementwise(np.ldexp, lambda g, y: np.ldexp(g, y), None)

for _ufunc in (np.floor, np.ceil, np.trunc, np.rint):
    elementwise(_ufunc, formula=f"{_ufunc.__name__}(x)")
elementwise(np.isnan, formula="x != x")
elementwise(np.isinf, formula="abs(x) == inf")
elementwise(np.isfinite, formula="abs(x) < inf")
elementwise(np.logical_and, formula="x and y", kinds="fbi")
elementwise(np.logical_or, formula="x or y", kinds="fbi")
elementwise(np.logical_not, formula="not x", kinds="fbi")
for _ufunc in (np.logical_xor, np.spacing, np.signbit, np.gcd, np.lcm, np.bitwise_count):
    elementwise(_ufunc)

_real_sign = Op(
    "np.sign", np.sign, structure=Elementwise(np.sign, "where(x > 0, 1, where(x < 0, -1, x + 0))")
)
_complex_sign = Op(
    "complex_sign",
    np.sign,
    lambda g, x, out: 1j * np.imag(g * out) * np.conjugate(out) / np.abs(x),
    structure=Elementwise(),
    label="np.sign",
    never_raises=True,
)


@composite(np.sign)
def sign(x: Any) -> Any:
    x = as_array(x)
    return _complex_sign(x) if x.dtype.kind == "c" else _real_sign(x)


@composite(np.modf)
def modf(x: Any) -> tuple[Any, Any]:
    return _fraction(x), np.trunc(x * 1.0)


_fraction = Op(
    "np.modf", lambda x: np.modf(x)[0], lambda g: g, structure=Elementwise(), linear=True
)
_exponent = constant_call(lambda x: np.frexp(x)[1], label="np.frexp")


@composite(np.frexp)
def frexp(x: Any) -> tuple[Any, Any]:
    exponent = _exponent(x)
    return np.ldexp(x, -exponent), exponent
