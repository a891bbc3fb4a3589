import numpy as np
from scipy import interpolate
from scipy.interpolate import (
    BPoly,
    BSpline,
    CubicSpline,
    LinearNDInterpolator,
    PPoly,
    RBFInterpolator,
    RectBivariateSpline,
    RegularGridInterpolator,
    UnivariateSpline,
    interpn,
    make_interp_spline,
    splev,
)

import npgrad
from tests.vjp_rules.table.kit import COMPLEX, DOUBLE, Case, given, real, uniform

KNOTS = given([0.0, 0.7, 1.5, 2.0, 3.0])
POINTS = uniform(-0.2, 3.2, 3)
T = np.array([0.0, 0.0, 0.0, 1.0, 3.0, 3.0, 3.0])
FITTED = UnivariateSpline(np.arange(5), [0, 1, 0, 2, 1], s=0)
GRID = np.arange(4.0)
SURFACE = RectBivariateSpline(GRID, GRID, np.cos(np.outer(GRID, GRID + 1)))
SITES = np.array([[0, 0], [1, 0], [0, 1], [1.2, 1.3]])
RADIAL = RBFInterpolator(SITES, GRID**2)


def used(func, use, *args, dtypes=DOUBLE, **kwargs):
    via = npgrad.differentiable(use)
    return Case(func, *args, via=via, dtypes=dtypes, host_only=True, **kwargs)


def built(kind, use, *args, init=True):
    return used(kind.__init__ if init else kind, lambda *a: use(kind, *a), *args, compiles=False)


def on_grid(x, values, points):
    return RegularGridInterpolator((x, [0.0, 4.0]), values, "linear", False, None)(points)


ROWS = [
    used(PPoly.__call__, lambda c, x, at: PPoly(c, x)(at), real(3, 4), KNOTS, POINTS),
    used(BPoly.__call__, lambda c, at: BPoly(c, [0, 1, 3])(at), real(3, 2), POINTS),
    used(PPoly.antiderivative, lambda c, x: PPoly(c, x).antiderivative().c, real(2, 4), KNOTS),
    used(PPoly.integrate, lambda c, ab: PPoly(c, [0, 1, 3]).integrate(*ab), real(2, 2), real(2)),
    used(CubicSpline.__init__, lambda x, y: CubicSpline(x, y).c, KNOTS, real(5)),
    used(CubicSpline.__init__, lambda y: CubicSpline([0, 1, 3], y)(0.5), real(3), dtypes=COMPLEX),
    used(BSpline.__call__, lambda c, at: BSpline(T, c, 2)(at), real(4), POINTS),
    used(
        BSpline.derivative,
        lambda c: [BSpline(T, c, 2).derivative(n)(2.0) for n in (2, -1)],
        real(4),
    ),
    used(BSpline.integrate, lambda c, ab: BSpline(T, c, 2).integrate(*ab), real(4), real(2)),
    used(make_interp_spline, lambda x, y: make_interp_spline(x, y, 2).tck[:2], KNOTS, real(5)),
    used(RegularGridInterpolator.__call__, on_grid, KNOTS, real(5, 2), uniform(0, 3.2, 3, 2)),
    used(
        RegularGridInterpolator.__init__,
        lambda values: RegularGridInterpolator([[2, 1, 0]], values)([0.5]),
        real(3),
    ),
    used(interpn, lambda values, at: interpn([[0, 4]], values, at), real(2), uniform(0, 4, 2)),
    used(splev, lambda c, at: splev(at, (T, c, 2), ext=3), real(7), POINTS),
    used(UnivariateSpline.__call__, lambda at: FITTED(at), POINTS),
    used(interpolate.splrep, lambda x, y: interpolate.splrep(x, y)[:2], KNOTS, real(5)),
    used(interpolate.splprep, lambda x: interpolate.splprep(x, s=0, k=2)[0][1], real(2, 4)),
    used(interpolate.splint, lambda c, ab: interpolate.splint(*ab, (T, c, 2)), real(7), real(2)),
    used(UnivariateSpline.integral, lambda b: FITTED.integral(0, b), uniform(1, 3)),
    built(UnivariateSpline, lambda kind, x, y: kind(x, y, s=0)(1.0), KNOTS, real(5)),
    built(interpolate.InterpolatedUnivariateSpline, lambda kind, y: kind(GRID, y)(1.5), real(4)),
    built(interpolate.LSQUnivariateSpline, lambda kind, y: kind(GRID, y, [], k=2)(1.5), real(4)),
    built(RectBivariateSpline, lambda kind, z: kind(GRID, GRID, z)(1.5, 0.4), real(4, 4)),
    used(RectBivariateSpline.__call__, lambda x: SURFACE(x, x[::-1], grid=False), POINTS),
    built(RBFInterpolator, lambda kind, d: kind(SITES, d)([[0.3, 0.4]]), real(4)),
    used(RBFInterpolator.__call__, lambda at: RADIAL(at), real(2, 2)),
    built(LinearNDInterpolator, lambda kind, d: kind(SITES, d)(0.3, 0.4), real(4), init=False),
    used(
        interpolate.griddata,
        lambda at: interpolate.griddata(SITES, GRID**2, at),
        uniform(0.1, 0.4, 2),
        compiles=False,
    ),
]
