import pickle

import numpy as np
import pytest
from scipy import interpolate
from scipy.interpolate import CubicSpline, RegularGridInterpolator, make_interp_spline
from scipy.sparse.linalg import spsolve

import npgrad
from tests.vjp_rules.scipy.programs import check, normal

X = np.array([0.0, 0.7, 1.5, 2.1, 3.0, 3.8, 4.4])
AT = np.array([[-0.4, 0.3, 1.2], [2.6, 4.2, 5.9]])


def closed(y):
    return np.concatenate([y[:, :-1], y[:, :1]], 1)


def uses(spline, at):
    parts = spline(at), spline(at, 1, False), spline.antiderivative()(at)
    return np.concatenate([*map(np.ravel, parts), spline.integrate(at[1, 2], at[0, 1])])


@pytest.mark.parametrize("n", [2, 3, 6])
@pytest.mark.parametrize("ends", ["not-a-knot", "periodic", ("natural", (1, [0.3, 1]))])
def test_cubic_spline(n, ends):
    check(lambda x, y, at: uses(CubicSpline(x, closed(y), 1, ends), at), X[:n], normal(2, n), AT)


@pytest.mark.parametrize(
    ("k", "ends"), [(0, None), (1, None), (4, None), (3, "clamped"), (2, ([(1, [0.3, 1])], None))]
)
def test_b_spline(k, ends):
    def f(x, y, at):
        return uses(make_interp_spline(x, y, k, bc_type=ends, axis=1), at)

    check(f, X, normal(2, 7), AT)


def test_periodic_b_spline():
    def f(y, x=X):
        return uses(make_interp_spline(x, closed(y), bc_type="periodic", axis=1), AT)

    check(f, normal(2, 7))
    with pytest.raises(npgrad.NonDifferentiableError, match="argument x"):
        npgrad.grad(lambda x: f(normal(2, 7), x).sum())(X)


@pytest.mark.parametrize(
    "make",
    [
        interpolate.PchipInterpolator,
        interpolate.Akima1DInterpolator,
        lambda x, y: CubicSpline(x, y, bc_type=((1, y[0]), (2, y[1]))).derivative(),
        lambda x, y: make_interp_spline(x, y).derivative(),
        lambda x, y: interpolate.BPoly(np.stack([y[1:], y[:-1], y[1:] ** 2]), x),
        lambda x, y: interpolate.PPoly(np.stack([y[1:], y[:-1]]), x[::-1]),
        lambda x, y: interpolate.interp1d(x, y, bounds_error=False),
        lambda x, y: interpolate.interp1d(x, y, fill_value="extrapolate"),
        lambda x, y: interpolate.interp1d(x, y, "nearest", bounds_error=False),
        lambda x, y: interpolate.interp1d(x, y, "cubic", bounds_error=False, fill_value=(y[0], 2)),
    ],
)
def test_interpolators(make):
    check(lambda x, y, at: make(x, y)(at), X, normal(7), AT, jit=True)
    table = make(X, normal(7))
    check(lambda at: table(at), 1.2)


def test_pchip_on_a_plateau():
    def f(level):
        return interpolate.PchipInterpolator(X[:5], [0, 1, level, level, 5])(1.8)

    assert npgrad.grad(f)(2.0) == pytest.approx(1)


@pytest.mark.parametrize("method", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("fill", [np.nan, None])
def test_grid(method, fill):
    values, a, b = normal(7, 7, 2), AT[0], AT[1, :2, None]

    def f(x, values, a, b, **options):
        return RegularGridInterpolator((x, X[::-1]), values, method, False, fill, **options)((a, b))

    if method != "cubic":
        check(f, X, values, a, b, jit=True)
        return
    # SciPy's own solver is too rough for finite differences.
    inputs = X, values, a, b
    gradient = npgrad.grad(lambda xs: np.nansum(f(*xs)))(inputs)
    steps = [1e-6 * normal(*x.shape) for x in inputs]
    ahead, behind = (
        np.nansum(f(*[x + sign * s for x, s in zip(inputs, steps, strict=True)], solver=spsolve))
        for sign in (1, -1)
    )
    assert sum(map(np.vdot, gradient, steps)) == pytest.approx((ahead - behind) / 2, rel=1e-5)


def test_coefficients_in_a_plain_buffer():
    def f(x):
        c = np.zeros(7)
        spline = interpolate.BSpline(np.arange(10.0), c, 2)
        c[2:5] = x
        return spline(AT + 2)

    check(f, normal(3))


def test_a_spline_that_outlives_the_transform_is_plain():
    kept = []

    def f(y):
        kept.append(CubicSpline(X, y))
        return kept[0](1.0)

    npgrad.grad(f)(np.sin(X))
    roots = pickle.loads(pickle.dumps(kept[0])).roots()
    np.testing.assert_array_equal(roots, CubicSpline(X, np.sin(X)).roots())


def test_jit_sees_a_table_change():
    table = CubicSpline(X, np.sin(X))
    derivative = npgrad.jit(npgrad.grad(lambda x: table(x)))
    before = derivative(1.0)
    table.c[...] *= 2
    assert derivative(1.0) == pytest.approx(2 * before)


def test_roots_are_refused():
    with pytest.raises(npgrad.GradientLostError, match="roots"):
        npgrad.grad(lambda y: CubicSpline(X, y).roots().sum())(np.sin(X))


@pytest.mark.parametrize("k", [1, 2, 3, 4])
def test_fitpack(k):
    at = np.array([0.2, 1.9, 4.1])

    def methods(x, y):
        spline = interpolate.UnivariateSpline(x, y, k=k, s=0, bbox=[-1, None], ext="const")
        parts = spline(at + 1), spline.derivative()(at), spline.antiderivative()(at)
        return np.hstack([*parts, spline.integral(-2, 3), spline.get_coeffs(), spline.get_knots()])

    def least_squares(x, y, w, knot):
        spline = interpolate.LSQUnivariateSpline(x, y, [knot], w, k=k)
        tck = interpolate.splrep(x, y, w, k=k, t=[knot])
        return np.hstack([spline(at), spline.get_residual(), interpolate.splev(at, tck)])

    check(methods, X, normal(7))
    check(least_squares, X, normal(7), 1 + X, 2.0)
    check(lambda x, y: interpolate.splev(at, interpolate.splrep(x, y, k=k)), X, normal(7))


@pytest.mark.parametrize("per", [0, 1])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_curves(per):
    def curve(x, y):
        tck, u = interpolate.splprep([x, y], s=0, per=per)
        return np.hstack([u, *interpolate.splev([0.1, 0.95], tck)])

    check(curve, X, normal(7))
    check(lambda x, y: np.hstack(interpolate.splrep(x, y, per=per)), X, normal(7))


def test_smoothing_is_refused():
    with pytest.raises(npgrad.NonDifferentiableError, match="s=0"):
        npgrad.grad(lambda y: interpolate.UnivariateSpline(X, y)(1.0))(normal(7))


def test_surfaces():
    def f(x, z, at):
        surface = interpolate.RectBivariateSpline(x, X[:5], z, ky=2)
        return surface(at, at[:2], dx=1) + surface.ev(at, 1.0, dy=1)[:, None]

    check(f, X, normal(7, 5), np.array([-0.5, 1.2, 3.3]))


@pytest.mark.parametrize(
    "kernel",
    [
        "linear",
        "thin_plate_spline",
        "cubic",
        "quintic",
        "multiquadric",
        "inverse_multiquadric",
        "inverse_quadratic",
        "gaussian",
    ],
)
def test_radial_basis_functions(kernel):
    def f(y, d, at, smoothing, epsilon):
        return interpolate.RBFInterpolator(y, d, None, smoothing, kernel, epsilon)(at)

    check(f, normal(8, 2), normal(8, 3), normal(4, 2), 0.1, 1.3)


@pytest.mark.parametrize("rescale", [False, True])
def test_triangulated_data(rescale):
    def f(points, values, x, fill):
        return interpolate.griddata(points, values, (x, 0.1), fill_value=fill, rescale=rescale)

    points, values, x = normal(12, 2), normal(12, 3), np.array([-0.2, 9.0, 0.3])
    check(f, points, values, x, 0.5)
    check(lambda x: f(points, values, x, np.nan), x)
    check(lambda v: interpolate.griddata(points, v, (x, 0.1), "nearest", rescale=rescale), values)
    check(lambda p, v: interpolate.griddata(p, v, x, "cubic"), points[:, 0], values)
