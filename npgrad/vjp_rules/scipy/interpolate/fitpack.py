"""Rules for FITPACK's splines that interpolate or have given knots.

A smoothing spline is refused, since its knots jump as the data change.
"""

from __future__ import annotations

from copy import copy
from typing import Any

import numpy as np
from scipy import interpolate
from scipy.interpolate import RectBivariateSpline, UnivariateSpline

from npgrad.core.operands import as_array
from npgrad.memory.indexing import read, scatter_add
from npgrad.numpy_api.define import composite
from npgrad.vjp_rules.scipy._modelled import arguments_of, copied_for, exactly, refused, value_of
from npgrad.vjp_rules.scipy.interpolate.bsplines import (
    _evaluate,
    _integrated,
    basis,
    coefficients,
    default_knots,
    splev,
)
from npgrad.vjp_rules.scipy.interpolate.common import column, method, store


def _floats(x: Any) -> Any:
    return as_array(x).astype(np.float64)


def _no_smoothing(name: str, smooths: Any) -> None:
    if smooths:
        raise refused(
            f"scipy.interpolate.{name} cannot be differentiated in its data when it smooths them, "
            "because the knots that it chooses jump as the data change. Pass s=0 to interpolate, "
            "or fit with fixed knots, as LSQUnivariateSpline does."
        )


def _knots(x: Any, k: int, ends: Any, inner: Any = None) -> Any:
    first, last = (
        x[i] if end is None else _floats(end) for i, end in zip((0, -1), ends, strict=True)
    )
    inner = default_knots(x, k)[k + 1 : -k - 1] if inner is None else _floats(inner)
    return np.concatenate([first * np.ones(k + 1), inner, last * np.ones(k + 1)])


def _closed(name: str, x: Any, y: Any, k: int) -> tuple[Any, Any]:
    """Return the knots and coefficients of the periodic spline, which ignores the last value."""
    if k % 2 == 0 or len(x) <= k:
        raise refused(
            f"scipy.interpolate.{name} with per=True can be differentiated only if the degree k is "
            "odd and less than the number of points. Choose such a k."
        )
    period = x[-1] - x[0]
    t = np.concatenate([x[-k - 1 : -1] - period, x, x[1 : k + 1] + period])
    return t, coefficients(t, k, x, np.concatenate([y[:-1], y[:1]]), "periodic")


def _fit(x: Any, y: Any, w: Any, k: int, ends: Any, inner: Any) -> tuple[Any, Any, Any]:
    """Return the knots, the coefficients and the sum of squared residuals."""
    t = _knots(x, k, ends, inner)
    if inner is None:
        return t, coefficients(t, k, x, y), np.float64(0)
    index, weights = basis(t, k, x)
    design = scatter_add(weights, (np.arange(len(x)), index), (len(x), len(t) - k - 1))
    if w is not None:
        design, y = design * _floats(w)[:, None], y * _floats(w)
    c = np.linalg.lstsq(design, y)[0]
    return t, c, np.sum((design @ c - y) ** 2)


def _padded(value: Any, c: Any) -> Any:
    return exactly(value, np.concatenate([c, np.zeros(len(value) - len(c))]))


def _splrep(given: Any) -> Any:
    return interpolate.splrep(**given)[:2]


@composite(interpolate.splrep)
def splrep(*args: Any, **kwargs: Any) -> Any:
    given = arguments_of(interpolate.splrep, args, kwargs)
    x, y, w, k, s, inner = (given[key] for key in "xywkst")
    _no_smoothing("splrep", inner is None and (w is not None if s is None else s))
    if given["full_output"] or given["task"] > 0 or (given["per"] and inner is not None):
        raise refused(
            "scipy.interpolate.splrep cannot be differentiated with full_output=True, with task=1, "
            "or with both per=True and t. Leave that argument out."
        )
    x, y = _floats(x), _floats(y)
    knots, value = value_of(_splrep, multiple=True)(given | {"x": x, "y": y})
    if given["per"]:
        t, c = _closed("splrep", x, y, k)
    else:
        t, c, _ = _fit(x, y, w, k, (given["xb"], given["xe"]), inner)
    return exactly(knots, t), _padded(value, c), k


def _splprep(x: Any, given: Any) -> tuple[Any, Any, Any]:
    (t, c, _), u = interpolate.splprep(x.copy(), **given)  # It closes a periodic curve in place.
    return t, np.array(c), u


@composite(interpolate.splprep)
def splprep(*args: Any, **kwargs: Any) -> Any:
    given = arguments_of(interpolate.splprep, args, kwargs)
    points, k = _floats(given.pop("x")), given["k"]
    _no_smoothing("splprep", given["s"] is None or given["s"])
    if given["full_output"] or given["task"] or any(given[e] is not None for e in ("ub", "ue")):
        raise refused(
            "scipy.interpolate.splprep cannot be differentiated with full_output, task, ub or ue. "
            "Leave those arguments out."
        )
    knots, value, places = value_of(_splprep, multiple=True)(points, given)
    y = np.concatenate([points.T[:-1], points.T[:1]]) if given["per"] else points.T
    if given["u"] is None:
        lengths = np.cumsum(np.linalg.norm(np.diff(y, axis=0), axis=1))
        u = exactly(places, np.concatenate([[0.0], lengths / lengths[-1]]))
    else:
        u = exactly(places, given["u"])
    t, c = (
        _closed("splprep", u, y, k) if given["per"] else _fit(u, y, None, k, [None] * 2, None)[:2]
    )
    return [exactly(knots, t), list(exactly(value, c.T)), k], u


@composite(interpolate.splint)
def splint(a: Any, b: Any, tck: Any, full_output: Any = 0) -> Any:
    if full_output or isinstance(tck, interpolate.BSpline):
        raise refused(
            "scipy.interpolate.splint cannot be differentiated with full_output, or with a BSpline "
            "as tck. Leave full_output out, and call tck.integrate(a, b) for a BSpline."
        )
    t, c, k = as_array(tck[0]), as_array(tck[1]), tck[2]
    if c.ndim > 1:  # A parametric curve.
        return [splint(a, b, (t, row, k)) for row in c]
    value = value_of(_splint)(a, b, (t, c, k))
    limits, start, end = _floats([a, b]), t[k], t[-k - 1]
    limits = np.where(limits < start, start, np.where(limits > end, end, limits))
    ends = _evaluate(*_integrated(t, c, k), k + 1, limits)
    return exactly(value, ends[1] - ends[0])


def _splint(*args: Any) -> Any:
    return np.float64(interpolate.splint(*args))


@method(UnivariateSpline.__call__, "_eval_args")
def call(self: Any, x: Any, nu: int = 0, ext: Any = None, *, attributes: Any) -> Any:
    ext = self.ext if ext is None else ext
    codes = {"extrapolate": 0, "zeros": 1, "raise": 2, "const": 3}
    return splev(x, attributes[0], nu, codes.get(ext, ext)) if np.size(x) else np.array([])


@method(UnivariateSpline.integral, "_eval_args")
def integral(self: Any, a: Any, b: Any, *, attributes: Any) -> Any:
    return splint(a, b, attributes[0])


def _register(kind: Any) -> None:
    @composite(kind.__init__)
    def init(*args: Any, **kwargs: Any) -> None:
        given = arguments_of(kind.__init__, args, kwargs)
        self, s, k = given.pop("self"), given.get("s", 0), given["k"]
        _no_smoothing(kind.__name__, s is None or s)
        kind.__init__(self, **copied_for(kind.__name__, given))
        x, y = _floats(given["x"]), _floats(given["y"])
        t, c, residual = _fit(x, y, given["w"], k, given["bbox"], given.get("t"))
        (knots, value, _), data = self._eval_args, self._data
        t, c = exactly(knots, t), _padded(value, c)
        data = (*data[:8], t, c, exactly(np.float64(data[10]), residual), *data[11:])
        store(self, _eval_args=(t, c, k), _data=data)


_register(UnivariateSpline)
_register(interpolate.InterpolatedUnivariateSpline)
_register(interpolate.LSQUnivariateSpline)


@composite(RectBivariateSpline.__init__)
def init_surface(*args: Any, **kwargs: Any) -> None:
    given = arguments_of(RectBivariateSpline.__init__, args, kwargs)
    self, c, knots = given.pop("self"), _floats(given["z"]), []
    _no_smoothing("RectBivariateSpline", given["s"] is None or given["s"])
    RectBivariateSpline.__init__(self, **copied_for("RectBivariateSpline", given))
    for name, ends in zip("xy", (given["bbox"][:2], given["bbox"][2:]), strict=True):
        x, k = _floats(given[name]).ravel(), given[f"k{name}"]
        knots.append(_knots(x, k, ends))
        c = coefficients(knots[-1], k, x, c).T
    store(self, tck=tuple(map(exactly, self.tck, (*knots, c))))


def _surface(spline: Any, tck: Any, *args: Any) -> Any:
    spline = copy(spline)
    spline.tck = tck
    return RectBivariateSpline.__call__(spline, *args)


@method(RectBivariateSpline.__call__, "tck")
def call_surface(
    self: Any, x: Any, y: Any, dx: int = 0, dy: int = 0, grid: bool = True, *, attributes: Any
) -> Any:
    (tx, ty, c), (kx, ky), x, y = attributes[0][:3], self.degrees, _floats(x), _floats(y)
    value = value_of(_surface)(self, (tx, ty, c), x, y, dx, dy, grid)
    if not value.size:
        return value
    if not grid:
        x, y = np.broadcast_arrays(x, y)

    def along(t: Any, k: int, points: Any, nu: int) -> tuple[Any, Any]:
        start, end = t[k], t[-k - 1]  # Beyond these, FITPACK repeats the value at the edge.
        points = np.where(points < start, start, np.where(points > end, end, points))
        return basis(t, k, points.ravel(), nu)

    (i, u), (j, v) = along(tx, kx, x, dx), along(ty, ky, y, dy)
    c = c.reshape(len(tx) - kx - 1, len(ty) - ky - 1)
    if grid:
        rows = np.sum(read(c, i) * column(u, 3), 0)
        return exactly(value, np.sum(read(rows, (slice(None), j)) * v, 1))
    return exactly(value, np.sum(read(c, (i[:, None], j)) * u[:, None] * v, (0, 1)))
