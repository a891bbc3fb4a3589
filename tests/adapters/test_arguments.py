"""Other array types as the arguments and the results of transforms and of ``jit``."""

import astropy.units as u
import numpy as np
import pandas as pd
import pint
import pytest
import unyt
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import npgrad
from npgrad import grad, jit, value_and_grad
from npgrad.optim import least_squares, minimize

X = np.array([0.7, 1.3, 2.1])
UNITS = pint.UnitRegistry()
each_way = pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jit(f, strict=True)])


class Signal(np.ndarray):
    def __array_finalize__(self, source):
        self.dt = getattr(source, "dt", 0.5)


def signal(x, dt):
    made = x.view(Signal)
    made.dt = dt
    return made


# For each array type: a constructor, two choices of its unit, mask or labels, and a loss.
KINDS = {
    "attribute": (signal, (0.5, 2.0), lambda s: np.asarray((s * s).sum()) * s.dt),
    "mask": (lambda x, m: np.ma.array(x, mask=m), ([0, 1, 0], [1, 0, 0]), lambda m: (m * m).mean()),
    "astropy": (u.Quantity, ("km", "m"), lambda q: (q * q).sum().to_value("m2")),
    "pint": (UNITS.Quantity, ("km", "m"), lambda q: (q * q).sum().m_as("m**2")),
    "unyt": (unyt.unyt_array, ("km", "m"), lambda q: (q * q).sum().to_value("m**2")),
    "series": (pd.Series, (list("abc"), list("cab")), lambda s: s["a"] * s.sum()),
    "frame": (
        lambda x, names: pd.DataFrame(np.outer([1, 2], x), columns=names),
        (list("abc"), list("cab")),
        lambda table: (table.a * table.b).sum(),
    ),
    "xarray": (
        lambda x, times: xr.DataArray(x, {"t": times}),
        ([0.0, 1, 2], [0.0, 2, 5]),
        lambda a: (a * a).integrate("t").item(),
    ),
}


def numbers(obj):
    return np.asarray(getattr(obj, "magnitude", obj))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(3)
def test_jit_guards_all_but_the_numbers(kind):
    make, (first, second), loss = KINDS[kind]
    compiled, derivative = jit(loss, strict=True), jit(grad(loss), strict=True)
    for rest in first, second, first:
        for factor in 1.0, 1.1, 1.2, 1.3:
            replays = compiled.stats().replays, derivative.stats().replays
            obj = make(X * factor, rest)
            assert_allclose(compiled(obj), loss(obj))
            assert_allclose(numbers(derivative(obj)), numbers(grad(loss)(obj)))
        assert compiled.stats().replays > replays[0] and derivative.stats().replays > replays[1]


@pytest.mark.parametrize("kind", KINDS)
def test_every_transform(kind):
    make, (rest, _), loss = KINDS[kind]
    obj = make(X, rest)
    npgrad.check_grads(loss, obj, order=2)
    gradient, ones = grad(loss)(obj), np.ones(obj.shape)
    assert type(gradient) is type(obj)
    for same in npgrad.checkpoint(loss), jit(loss):
        for _ in range(3):
            assert_allclose(numbers(grad(same)(obj)), numbers(gradient))
    assert_allclose(npgrad.jacobian(loss)(obj), numbers(gradient))
    assert_allclose(npgrad.jvp(loss, (obj,), (ones,))[1], numbers(gradient).sum())
    assert_allclose(numbers(npgrad.vjp(loss, obj)[1](1.0)[0]), numbers(gradient))
    product = np.tensordot(npgrad.hessian(loss)(obj), ones, ones.ndim)
    assert_allclose(numbers(npgrad.hvp(loss)(obj, ones)), product, atol=1e-9)
    assert_allclose(grad(lambda x: loss(npgrad.stop_gradient(make(x, rest))) + x[0])(X), [1, 0, 0])


@each_way
@pytest.mark.parametrize("kind", KINDS)
def test_as_a_result(kind, wrap):
    make, (rest, _), loss = KINDS[kind]
    function = wrap(lambda x: npgrad.jvp(lambda x: make(x * x, rest), (x,), (np.ones(3),)))
    for x in X, X + 1, X + 2:
        for got, want in zip(function(x), (x * x, 2 * x), strict=True):
            assert type(got) is type(make(want, rest))
            assert_allclose(loss(got), loss(make(want, rest)))


@each_way
@pytest.mark.parametrize("quantity", [u.Quantity, UNITS.Quantity])
def test_the_unit_of_a_gradient_is_that_of_the_loss_over_that_of_the_argument(quantity, wrap):
    def energy(p):
        return (p["mass"] * p["speed"] ** 2 / 2).to("J")

    function = wrap(value_and_grad(energy))
    for speed in 36.0, 72.0, 18.0:
        value, gradient = function(
            {"mass": quantity(2.0, "kg"), "speed": quantity(speed, "km/hour")}
        )
        assert_allclose(numbers(value.to("J")), (speed / 3.6) ** 2)
        assert_allclose(numbers(gradient["speed"].to("kg*m/s")), 2 * speed / 3.6)


def test_a_gradient_in_degrees_celsius_is_per_difference():
    gradient = grad(lambda t: t.to("kelvin").magnitude ** 2)(UNITS.Quantity(20.0, "degC"))
    assert_allclose(gradient.m_as("1/kelvin"), 2 * 293.15)


@pytest.mark.parametrize("quantity", [u.Quantity, UNITS.Quantity])
def test_a_tangent_is_converted_to_the_unit_of_its_argument(quantity):
    tangent = npgrad.jvp(lambda r: r * r, (quantity(2.0, "km"),), (quantity(500.0, "m"),))[1]
    assert_allclose(numbers(tangent.to("km**2")), 2.0)


def test_labels_come_back():
    table = pd.DataFrame({"site": list("abc"), "v": X}, [7, 8, 9])
    gradient = grad(lambda t: t.groupby("site").v.sum()["b"] ** 2)(table)
    pd.testing.assert_frame_equal(gradient, table.assign(v=[0, 2 * X[1], 0]))
    data = xr.Dataset({"a": ("t", X), "b": 2.0}, {"t": [4, 5, 6]})
    gradient = grad(lambda d: (d.a * d.b).sel(t=5))(data)
    xr.testing.assert_allclose(gradient, data.copy(data={"a": [0, 2.0, 0], "b": X[1]}))
    gradient = grad(np.sum)(np.ma.masked_greater(X, 2))
    assert gradient.tolist() == [1, 1, None]


def rescale(q):
    q <<= u.m


def hide(m):
    m[0] = np.ma.masked


def add_column(table):
    table["w"] = table.v * 2


def double(q):
    q *= 2


@pytest.mark.filterwarnings("ignore:jit cannot compile")
@pytest.mark.parametrize(
    ("change", "make"),
    [
        (rescale, lambda: X * u.km),
        (double, lambda: X * u.km),
        (double, lambda: UNITS.Quantity(X.copy(), "km")),
        (double, lambda: pd.Series(X)),
        (double, lambda: xr.DataArray(X.copy())),
        (hide, lambda: np.ma.array(X)),
        (add_column, lambda: pd.DataFrame({"v": X})),
    ],
)
def test_jit_makes_the_changes_to_an_argument(change, make):
    compiled = jit(change)
    for _ in range(4):
        got, want = make(), make()
        compiled(got), change(want)
        assert repr(got) == repr(want)


@pytest.mark.filterwarnings("ignore:jit cannot compile")
@pytest.mark.parametrize(
    "use",
    [
        lambda s: s.mode()[0],
        lambda s: s.rolling(2).corr(s**2).sum(),
        lambda s: s.groupby([0, 0, 1]).describe()["mean"].sum(),
        lambda s: s.to_numpy(na_value=0).sum(),
    ],
)
def test_under_jit_alone_pandas_does_what_the_stand_in_cannot(use):
    compiled = jit(grad(lambda x, column: x * use(column)))
    for factor in 1, 2, 3, 4:
        assert_allclose(compiled(1.0, pd.Series(X * factor)), use(pd.Series(X * factor)))


def test_jit_guards_what_an_attribute_holds():
    compiled, settings = jit(lambda s: s.sum().item() * s.dt["gains"][0]), {"gains": [1.0]}
    for settings["gains"][0] in 1.0, 1.0, 2.0:
        assert_allclose(compiled(signal(X, settings)), X.sum() * settings["gains"][0])


def test_jit_keeps_the_dtypes_of_a_returned_table():
    compiled = jit(lambda x: pd.DataFrame({"id": [2**60, 2**60 + 1, 0], "v": x}))
    for x in X, 2 * X, 3 * X:
        assert compiled(x).id[1] == 2**60 + 1


def test_a_direction_is_matched_by_its_labels():
    point, direction = pd.Series(X, list("abc")), pd.Series([1.0, 0, 0], list("cab"))
    assert_allclose(npgrad.jvp(lambda s: (s * s).sum(), (point,), (direction,))[1], 2 * X[2])


@each_way
def test_an_outside_mask_or_unit_may_change(wrap):
    seen, length = np.ma.masked_greater(X, 2), 2 * u.km
    function = wrap(grad(lambda x: (x * seen).sum() * (x[0] * length).to_value(u.m)))
    for _ in range(3):
        before = function(X)
    seen[0] = np.ma.masked
    length *= u.km / u.m
    assert_allclose(function(X), [2e6 * X[1] ** 2, 2e6 * X[0] * X[1], 0])
    assert not np.allclose(before, function(X))


def test_jit_notices_an_equivalency_that_is_no_longer_enabled():
    compiled = jit(lambda x: (x * u.rad).to_value(u.one))
    with u.set_enabled_equivalencies(u.dimensionless_angles()):
        for _ in range(4):
            assert_allclose(compiled(X), X)
    with pytest.raises(u.UnitConversionError):
        compiled(X)


def test_jit_notices_another_system_of_units():
    registry = pint.UnitRegistry()
    compiled = jit(lambda x: registry.Quantity(x, "km").to_base_units().magnitude)
    for system, factor in ("mks", 1e3), ("cgs", 1e5):
        registry.default_system = system
        for _ in range(4):
            assert_allclose(compiled(X), factor * X)


@pytest.mark.parametrize("fails", [False, True])
def test_objects_that_outlive_the_call_hold_plain_values(fails):
    table, kept = pd.DataFrame({"v": X}), []

    def f(x):
        table["w"] = x * table.v
        kept.extend([x * u.m, np.ma.masked_greater(x, 2), table.w])
        return table.w.sum() / (1 if not fails else None)

    with pytest.raises(TypeError) if fails else np.errstate():
        assert_allclose(grad(f)(X), X)
    pd.testing.assert_frame_equal(table, pd.DataFrame({"v": X, "w": X * X}))
    assert_array_equal(kept[0].value, X)
    assert kept[1].tolist() == [0.7, 1.3, None]
    pd.testing.assert_series_equal(kept[2], table.w)


def test_jit_does_not_skip_a_write_to_an_outside_table():
    table = pd.DataFrame({"v": X})

    def f(x):
        table["w"] = x * table.v
        return table.w.sum()

    compiled = jit(grad(f))
    with pytest.warns(RuntimeWarning, match="changes a pandas table"):
        compiled(X)
    compiled(2 * X)
    assert_allclose(table.w, 2 * X * X)


def test_text_shows_true_values(capsys):
    def f(x):
        print(x * u.m, f"{x[0] * u.s:.1f}", np.ma.masked_greater(x, 2), pd.Series(x).tolist())
        return x.sum()

    grad(f)(X)
    shown = capsys.readouterr().out
    f(X)
    assert shown == capsys.readouterr().out


def test_backward_cannot_go_through_a_returned_subclass():
    with pytest.raises(npgrad.GradientLostError, match="Quantity"):
        npgrad.differentiable(lambda x: x * u.m)(npgrad.asarray(X, requires_grad=True))


def test_fits():
    seen = np.ma.masked_invalid([1.4, np.nan, 4.2])
    assert_allclose(minimize(lambda k: ((k[0] * X - seen) ** 2).sum(), [1.0]).x, 2, 1e-5)
    assert_allclose(least_squares(lambda k: k[0] * X - seen, [1.0]).x, 2, 1e-5)
    assert_allclose(least_squares(lambda k: k[0] * X * u.km - 2e3 * X * u.m, [1.0]).x, 2, 1e-5)
    assert_allclose(least_squares(lambda k: k[0] * pd.Series(X) - 2 * X, [1.0]).x, 2, 1e-5)


def test_inside_vmap():
    seen, batch = np.ma.masked_invalid([1.4, np.nan, 4.2]), np.outer(np.arange(1.0, 6), X)

    def f(x):
        total = (x * seen).mean() + (x * u.km).sum().to_value(u.m)
        return total + pd.Series(x).rolling(2).mean().sum()

    for function in npgrad.vmap(f), jit(npgrad.vmap(f)):
        for _ in range(2):
            assert_allclose(function(batch), list(map(f, batch)))
    assert_allclose(npgrad.vmap(grad(f))(batch), list(map(grad(f), batch)))
