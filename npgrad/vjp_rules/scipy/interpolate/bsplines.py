"""Rules for ``BSpline`` and ``make_interp_spline``, in the coefficients, knots and points."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from scipy import interpolate
from scipy.interpolate import BSpline

from npgrad.core.operands import as_array
from npgrad.memory.indexing import read
from npgrad.numpy_api.define import composite
from npgrad.numpy_api.rule_support import needs_derivative
from npgrad.vjp_rules.scipy._modelled import exactly, refused, value_of
from npgrad.vjp_rules.scipy.interpolate.common import (
    arranged,
    column,
    method,
    periodic_integral,
    solve,
    store,
    within,
)


def basis(t: Any, k: int, points: Any, nu: int = 0) -> tuple[Any, Any]:
    """Return the indices and ``nu``-th derivatives of the B-splines that cover each point.

    Both arrays have a row for each of the ``k + 1`` B-splines and a column for each point.
    """
    piece = np.clip(np.searchsorted(t, points, "right") - 1, k, len(t) - k - 2)
    near = read(t, piece + np.arange(1 - k, k + 1)[:, None])
    zero = np.zeros((1, len(points)))
    values = zero + (nu <= k)
    for j in range(1, k + 1):  # De Boor's recurrence, whose last ``nu`` steps differentiate.
        low, high = near[k - j : k], near[k : k + j]
        scaled = values / np.where(high == low, np.inf, high - low)
        falling, rising = (high - points, points - low) if j <= k - nu else (-j, j)
        values = np.concatenate([scaled * falling, zero]) + np.concatenate([zero, scaled * rising])
    return piece + np.arange(-k, 1)[:, None], values


def _evaluate(t: Any, c: Any, k: int, points: Any, nu: int = 0) -> Any:
    index, weights = basis(t, k, points, nu)
    return np.sum(read(c, index) * column(weights, c.ndim + 1), 0)


def _run(name: str, t: Any, c: Any, k: int, extrapolate: Any, axis: int, *args: Any) -> Any:
    result = getattr(BSpline.construct_fast(t, c, k, extrapolate, axis), name)(*args)
    return result.c if isinstance(result, BSpline) else result


def _made(kind: Any, t: Any, c: Any, k: int, extrapolate: Any, axis: int) -> Any:
    return store(kind.construct_fast(np.zeros(1), np.zeros(1), k, extrapolate, axis), t=t, c=c)


@method(BSpline.__call__, "t", "c")
def call(self: Any, x: Any, nu: int = 0, extrapolate: Any = None, *, attributes: Any) -> Any:
    (t, c), k, x = attributes, self.k, as_array(x)
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    value = value_of(_run)("__call__", t, c, k, extrapolate, self.axis, x, nu)
    points, defined = within(x, t[k], t[-k - 1], extrapolate)
    return exactly(value, arranged(_evaluate(t, c, k, points, nu), defined, x.shape, self.axis))


@method(BSpline.derivative, "t", "c")
def derivative(self: Any, nu: int = 1, *, attributes: Any) -> Any:
    """Differentiate a spline. SciPy's code makes floating-point errors raise, which stops jit."""
    (t, c), k = attributes, self.k
    value = value_of(_run)("derivative", t, c, k, self.extrapolate, self.axis, nu)
    c = c[: len(t) - k - 1]
    for _ in range(nu):
        c = k * np.diff(c, axis=0) / column(t[k + 1 : -1] - t[1 : -k - 1], c.ndim)
        t, k = t[1:-1], k - 1
    for _ in range(-nu):
        (t, c), k = _integrated(t, c, k), k + 1
    unused = np.zeros((len(value) - len(c), *c.shape[1:]))
    c = exactly(value, np.concatenate([c, unused]))
    return _made(type(self), t, c, k, self.extrapolate, self.axis)


def _integrated(t: Any, c: Any, k: int) -> tuple[Any, Any]:
    """Return the knots and coefficients of the antiderivative."""
    areas = c[: len(t) - k - 1] * column(t[k + 1 :] - t[: -k - 1], c.ndim) / (k + 1)
    sums = np.concatenate([np.zeros((1, *c.shape[1:])), np.cumsum(areas, 0)])
    return np.concatenate([t[:1], t, t[-1:]]), sums


@method(BSpline.integrate, "t", "c")
def integrate(self: Any, a: Any, b: Any, extrapolate: Any = None, *, attributes: Any) -> Any:
    (t, c), k = attributes, self.k
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    value = value_of(_run)("integrate", t, c, k, extrapolate, self.axis, a, b)
    primitive = partial(_evaluate, *_integrated(t, c, k), k + 1)
    limits, start, end = as_array([a, b]).astype(np.float64), t[k], t[-k - 1]
    if extrapolate == "periodic":
        return exactly(value, periodic_integral(primitive, limits, start, end))
    if not extrapolate:
        limits = np.where(limits < start, start, np.where(limits > end, end, limits))
    ends = primitive(limits)
    return exactly(value, ends[1] - ends[0])


def _extended(t: Any, c: Any, k: int, x: Any, nu: int, ext: Any) -> Any:
    """Evaluate a spline, treating the points beyond its ends as FITPACK's option ``ext`` says."""
    points, defined = within(x, t[k], t[-k - 1], True)
    below, above = points < t[k], points > t[-k - 1]
    if ext in (3, "const") and not nu:  # FITPACK extrapolates derivatives even in this mode.
        points = np.where(below, t[k], np.where(above, t[-k - 1], points))
    values = _evaluate(t, c, k, points, nu)
    if ext in (1, "zeros"):
        values = np.where(below | above, 0, values)
    return arranged(values, defined, x.shape, 0)


@composite(interpolate.splev)
def splev(x: Any, tck: Any, der: int = 0, ext: int = 0) -> Any:
    if isinstance(tck, BSpline):
        raise refused(
            "scipy.interpolate.splev cannot be differentiated with a BSpline as tck. Call the "
            "spline directly instead, as in tck(x)."
        )
    t, c, k = tck
    x, t, c = as_array(x), as_array(t), as_array(c)
    if c.ndim > 1:  # A parametric curve.
        return [splev(x, (t, row, k), der, ext) for row in c]
    value = value_of(interpolate.splev)(x, (t, c, k), der, ext)
    return exactly(value, _extended(t, c, k, x, der, ext))


def default_knots(x: Any, k: int, not_a_knot: bool = True) -> Any:
    """Return the knots that SciPy chooses for a spline that is not periodic."""
    if k == 0:
        return np.concatenate([x, x[-1:]])
    inner = x[1:-1]
    if not_a_knot:
        inner = (x if k % 2 else (x[1:] + x[:-1]) / 2)[(k + 1) // 2 : -((k + 1) // 2)]
    return np.concatenate([x[:1]] * (k + 1) + [inner] + [x[-1:]] * (k + 1))


def coefficients(t: Any, k: int, x: Any, y: Any, bc_type: Any = None) -> Any:
    """Return the coefficients of the spline that interpolates ``y`` along its first axis."""
    zero = np.zeros((1, *y.shape[1:]))
    terms, sides = [(np.arange(len(x)), *basis(t, k, x))], [y]

    def add(nu: int, value: Any, *ends: tuple[Any, int]) -> None:
        for point, sign in ends:
            index, weights = basis(t, k, point, nu)
            terms.append((np.array([len(x) + len(sides) - 1]), index, sign * weights))
        sides.append(as_array(value).reshape(zero.shape))

    if bc_type == "periodic":
        for nu in range(1, k):
            add(nu, zero, (x[:1], 1), (x[-1:], -1))
    elif bc_type is not None and bc_type != "not-a-knot":
        pair = (bc_type, bc_type) if isinstance(bc_type, str) else bc_type
        for conditions, point in zip(pair, (x[:1], x[-1:]), strict=True):
            if isinstance(conditions, str):
                conditions = [(1 if conditions == "clamped" else 2, zero)]
            for nu, value in conditions or ():
                add(nu, value, (point, 1))
    return solve(
        np.concatenate([weights.ravel() for _, _, weights in terms]),
        np.concatenate([np.tile(rows, k + 1) for rows, _, _ in terms]),
        np.concatenate([index.ravel() for _, index, _ in terms]),
        np.concatenate(sides),
    )


def _fit(*args: Any) -> tuple[Any, Any]:
    spline = interpolate.make_interp_spline(*args)
    return spline.t, spline.c


@composite(interpolate.make_interp_spline)
def make_interp_spline(
    x: Any,
    y: Any,
    k: int = 3,
    t: Any = None,
    bc_type: Any = None,
    axis: int = 0,
    check_finite: bool = True,
) -> Any:
    x, y, t = as_array(x), as_array(y), None if t is None else as_array(t)
    knots, value = value_of(_fit, multiple=True)(x, y, k, t, bc_type, axis, check_finite)
    k, axis = len(knots) - len(value) - 1, axis % y.ndim
    x, y = x.astype(np.float64), np.moveaxis(y, axis, 0).astype(value.dtype)
    periodic = bc_type == "periodic" and k > 1
    if t is not None:
        knots = exactly(knots, t)
    elif needs_derivative(x):
        if periodic:
            raise refused(
                "scipy.interpolate.make_interp_spline cannot be differentiated in its argument x "
                "with bc_type='periodic'. For a cubic spline, use CubicSpline instead."
            )
        knots = exactly(knots, default_knots(x, k, len(value) == len(x)))
    model = y if k < 2 and t is None else coefficients(knots, k, x, y, bc_type)
    return _made(BSpline, knots, exactly(value, model), k, "periodic" if periodic else True, axis)
