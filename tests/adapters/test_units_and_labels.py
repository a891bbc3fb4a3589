"""astropy, pint and xarray in a model, against those libraries on plain values."""

import math

import astropy.units as u
import numpy as np
import pint
import pytest
import unyt
import xarray as xr
from astropy import constants
from astropy.coordinates import SkyCoord

import npgrad
from tests.capture import kit

UNITS = pint.UnitRegistry()
FIELD = xr.DataArray(np.sin(np.arange(12.0)).reshape(3, 4), {"y": [0.0, 1, 2], "t": np.arange(4.0)})
NAMES = {"u": u, "c": constants.c, "Q": UNITS.Quantity, "xr": xr, "field": FIELD}
NAMES |= {"SkyCoord": SkyCoord, "unyt": unyt, "math": math}
PROGRAMS = """
((x * u.km + x[0] * u.m) / (x[2] * u.hour) / c).decompose().value * 1e9
np.sin(x * u.deg) + np.arctan2(x * u.m, 0.001 * u.km).to_value(u.rad) + np.exp(x * u.m / u.km)
q = x * u.m;; [y.to_value(u.cm) for y in (q.sum(), q.std(), np.median(q), np.linalg.norm(q), *q)]
q = np.zeros(3) * u.m;; q[0] = x[0] * u.km;; q[1:] += x[1:] * u.cm;; q <<= u.km;; q.value
np.interp(x[0] * u.km, [0, 2000] * u.m, x[1:] * u.s).value + np.trapezoid(x * u.s, x * u.m).value
np.concatenate([x * u.m, np.where(x > 1, x * u.cm, 1 * u.m), np.diff(x * u.mm)]).value
np.linspace(x[0] * u.m, 0.002 * u.km, 3).value + np.geomspace(x[1] * u.cm, 1 * u.m, 3).value
u.Quantity([x[0] * u.m, x[1] * u.cm]).value + (x[0] * u.um).to_value(u.PHz, u.spectral())
(x * u.deg_C).to_value(u.K, u.temperature()) + (x * u.Jy).to_value(u.ABmag)
b = np.zeros(2);; b[0] = x[0] * u.m / u.km;; b[1] = math.sqrt(x[1] * u.percent);; b
p = SkyCoord(x[0] * u.rad, x[1] * u.rad, x[2] * u.kpc);; p.galactic.cartesian.xyz.value
(unyt.unyt_array(x, 'km') + x[0] * unyt.m).to_value('mile') + np.sqrt(x * unyt.cm**2).to_value('m')
(Q(x, 'km') + x[0] * Q(1, 'm')).m_as('mile') + np.sin(Q(x, 'degree')).m + Q(x, 'degC').m_as('K')
np.trapezoid(Q(x, 'm/s'), Q(x**2, 'min')).m_as('km') + np.hypot(Q(x, 'm'), Q(1, 'ft')).m
a = field * xr.DataArray(x, field.y.coords);; [*a.sum('t'), a.std(), *a.max('y'), a.median()]
a = np.exp(field * x[0]);; a.weighted(a.y + x[1]).mean('y') + a.cumsum('t').isel(y=1)
a = field * x[0];; a.where(a > 0, x[1]).rolling(t=2).mean().fillna(0) + a.differentiate('t')
a = field.copy();; a[0] = x[0];; a.loc[{'t': 2}] = x;; a *= x[1];; a.T
(field * x[0]).interp(t=[0.5, 1.7]) + field.interp(y=x[1], t=x[2])
field.interp(t=x)
(field * x[0]).stack(z=('y', 't')).unstack() + (field ** 2 * x[1]).polyfit('t', 1).to_array().sum()
field.interp(t=xr.DataArray(x, dims='p'), y=xr.DataArray(x[::-1], dims='p'))
(field * x[0]).interp(t=[0.5, 1.7], method='cubic') + field.isel(t=0).dot(xr.DataArray(x, dims='y'))
d = xr.Dataset({'a': field * x[0]});; d['b'] = d.a**2 + x[1];; d.mean('t').to_array()
""".strip().splitlines()


@pytest.mark.parametrize("check", [kit.eager, kit.second_order, kit.jitted])
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.sampled(5)
def test_program(program, check):
    check(kit.scalar(kit.function(program, **NAMES)))


def test_units_that_do_not_fit_raise_as_they_do_without_npgrad():
    with pytest.raises(u.UnitConversionError):
        npgrad.grad(lambda x: (x * u.m + x * u.s).sum())(kit.X)


def test_a_refusal_that_a_class_swallows_reaches_the_user():
    class Polite(np.ndarray):
        def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
            try:
                return ufunc(*map(np.asarray, inputs))
            except TypeError:
                return NotImplemented

    without_rule = np.frompyfunc(abs, 1, 1)
    with pytest.raises(npgrad.NonDifferentiableError, match="(?s)no derivative rule.*Polite"):
        npgrad.grad(lambda x: without_rule(x.view(Polite)).sum())(kit.X)
