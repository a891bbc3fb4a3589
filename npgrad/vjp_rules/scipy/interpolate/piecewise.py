"""Rules for ``PPoly``, which evaluates every cubic interpolator, and for ``CubicSpline``."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy.interpolate import BPoly, CubicSpline, PPoly

from npgrad.core.operands import as_array
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.scipy._modelled import exactly, value_of
from npgrad.vjp_rules.scipy.interpolate.common import (
    arranged,
    column,
    method,
    periodic_integral,
    solve,
    store,
    within,
)


def _piece(x: Any, points: Any) -> Any:
    """Return the index of the piece that each point lies on. The breakpoints may descend."""
    sign = np.sign(x[-1] - x[0])
    return np.clip(np.searchsorted(sign * x, sign * points, "right") - 1, 0, len(x) - 2)


def _horner(c: Any, offset: Any, nu: int = 0) -> Any:
    total, offset = c[0] * math.perm(len(c) - 1, nu), column(offset, c.ndim - 1)
    for i in range(1, len(c) - nu):
        total = total * offset + (c[i] * math.perm(len(c) - 1 - i, nu) if nu else c[i])
    return total


def _evaluate(c: Any, x: Any, points: Any, nu: int = 0) -> Any:
    piece = _piece(x, points)
    return _horner(read(c, (slice(None), piece)), points - read(x, piece), nu)


def _in_powers(c: Any, x: Any) -> Any:
    """Convert the Bernstein coefficients of a ``BPoly`` to the coefficients of a ``PPoly``."""
    degree, width, powers = len(c) - 1, column(np.diff(x), c.ndim - 1), []
    for power in range(degree + 1):
        powers.append(math.comb(degree, power) * c[0] / width**power)
        c = c[1:] - c[:-1]
    return np.stack(powers[::-1])


def _integrated(c: Any, x: Any) -> Any:
    """Return the coefficients of the continuous antiderivative that starts at zero."""
    c = c / column(np.arange(len(c), 0, -1), c.ndim)
    width = np.diff(x)
    areas = _horner(c, width) * column(width, c.ndim - 1)
    starts = np.concatenate([np.zeros((1, *c.shape[2:])), np.cumsum(areas[:-1], 0)])
    return np.concatenate([c, starts[None]])


def _run(kind: Any, name: str, c: Any, x: Any, extrapolate: Any, axis: int, *args: Any) -> Any:
    # In SciPy 1.18, BPoly.construct_fast mistakes the coefficients for those of a PPoly.
    polynomial = (BPoly if kind is BPoly else PPoly.construct_fast)(c, x, extrapolate)
    polynomial.axis = axis
    result = getattr(polynomial, name)(*args)
    return result.c if isinstance(result, PPoly) else result


@method(PPoly.__call__, "c", "x")
def call(self: Any, x: Any, nu: int = 0, extrapolate: Any = None, *, attributes: Any) -> Any:
    (c, knots), x = attributes, as_array(x)
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    kind = BPoly if isinstance(self, BPoly) else PPoly
    value = value_of(_run)(kind, "__call__", c, knots, extrapolate, self.axis, x, nu)
    points, defined = within(x, knots[0], knots[-1], extrapolate)
    model = _evaluate(c if kind is PPoly else _in_powers(c, knots), knots, points, nu)
    return exactly(value, arranged(model, defined, x.shape, self.axis))


if BPoly.__call__ is not PPoly.__call__:  # Before SciPy 1.18 they inherit the same method.
    method(BPoly.__call__, "c", "x")(call)


def _made(self: Any, c: Any, x: Any, extrapolate: Any, axis: int) -> Any:
    PPoly.__init__(self, np.zeros((1, 1)), np.arange(2.0), extrapolate)
    self.axis = axis
    return store(self, c=c, x=x)


def _derivative(c: Any, nu: int) -> Any:
    if nu >= len(c):
        return np.zeros((1, *c.shape[1:]))
    factors = np.array([math.perm(power, nu) for power in range(len(c) - 1, nu - 1, -1)])
    return c[: len(c) - nu] * column(factors, c.ndim)


@method(PPoly.antiderivative, "c", "x")
def antiderivative(self: Any, nu: int = 1, *, attributes: Any) -> Any:
    c, x = attributes
    value = value_of(_run)(PPoly, "antiderivative", c, x, self.extrapolate, self.axis, nu)
    c = _derivative(c, -nu) if nu < 0 else c
    for _ in range(nu):
        c = _integrated(c, x)
    extrapolate = False if self.extrapolate == "periodic" and nu > 0 else self.extrapolate
    return _made(object.__new__(type(self)), exactly(value, c), x, extrapolate, self.axis)


@method(PPoly.integrate, "c", "x")
def integrate(self: Any, a: Any, b: Any, extrapolate: Any = None, *, attributes: Any) -> Any:
    c, x = attributes
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    value = value_of(_run)(PPoly, "integrate", c, x, extrapolate, self.axis, a, b)
    c, limits = _integrated(c, x), as_array([a, b]).astype(np.float64)
    if extrapolate == "periodic":
        model = periodic_integral(lambda at: _evaluate(c, x, at), limits, x[0], x[-1])
        return exactly(value, model)
    ends = _evaluate(c, x, limits)
    return exactly(value, ends[1] - ends[0])


def _end_equation(condition: Any, widths: Any, slopes: Any, sign: int, parabola: bool) -> Any:
    """Return the equation for one end of a cubic spline.

    It is given as the factors of the second derivatives, from that end inwards, and the right-hand
    side.
    """
    h, zero = widths[0], np.zeros(slopes.shape[1:])
    if isinstance(condition, str):
        if condition in ("natural", "clamped"):
            condition = (2 if condition == "natural" else 1, zero)
        elif len(widths) == 1:
            condition = (1, slopes[0])
        elif parabola:
            return [1.0, -1.0], zero
        else:
            return [widths[1], -(h + widths[1]), h], zero
    order, value = condition[0], as_array(condition[1])
    return ([1.0], value) if order == 2 else ([2 * h, h], 6 * sign * (slopes[0] - value))


def _cubic(x: Any, y: Any, bc_type: Any) -> Any:
    """Return the coefficients of a cubic spline, by solving for its second derivatives."""
    n, h = len(x), np.diff(x)
    width = column(h, y.ndim)
    slopes = np.diff(y, axis=0) / width
    ends = (bc_type, bc_type) if isinstance(bc_type, str) else tuple(bc_type)
    names = [end if isinstance(end, str) else None for end in ends]
    if names[0] == "periodic" and n > 2:
        first, top = [2 * (h[0] + h[-1]), h[0], h[-1]], 6 * (slopes[0] - slopes[-1])
        last, bottom = [1.0, -1.0], np.zeros(y.shape[1:])
        places = [0, 1, n - 2, n - 1, 0]
    else:
        parabola = n == 3 and names == ["not-a-knot"] * 2
        first, top = _end_equation(ends[0], h, slopes, 1, parabola)
        last, bottom = _end_equation(ends[1], h[::-1], slopes[::-1], -1, parabola)
        places = [*range(len(first)), *range(n - 1, n - 1 - len(last), -1)]
    inner = np.arange(1, n - 1)
    curvature = solve(
        np.concatenate([h[:-1], 2 * (h[:-1] + h[1:]), h[1:], as_array(first + last)]),
        np.concatenate([inner, inner, inner, [0] * len(first), [n - 1] * len(last)]),
        np.concatenate([inner - 1, inner, inner + 1, places]),
        np.concatenate([top[None], 6 * np.diff(slopes, axis=0), bottom[None]]),
    )
    left, right = curvature[:-1], curvature[1:]
    linear = slopes - width * (2 * left + right) / 6
    return np.stack([(right - left) / (6 * width), left / 2, linear, y[:-1]])


def _coefficients(x: Any, y: Any, axis: int, bc_type: Any) -> Any:
    return CubicSpline(x, y, axis, bc_type).c


@composite(CubicSpline.__init__)
def cubic_spline(
    self: Any, x: Any, y: Any, axis: int = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None
) -> None:
    x, y = as_array(x), as_array(y)
    value = value_of(_coefficients)(x, y, axis, bc_type)
    if extrapolate is None and isinstance(bc_type, str) and bc_type == "periodic":
        extrapolate = "periodic"
    x, axis = x.astype(np.float64), axis % y.ndim
    model = _cubic(x, np.moveaxis(y, axis, 0).astype(value.dtype), bc_type)
    _made(self, exactly(value, model), x, extrapolate, axis)
