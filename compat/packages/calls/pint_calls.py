"""Calls into Pint, as its users write them."""

import numpy as np
import pint

PACKAGE = "Pint"
FIELD = "physical units"

_UREG = pint.UnitRegistry()
_Q = _UREG.Quantity


def projectile_range(x=(90.0, 35.0)):
    """Range of a projectile, from mixed units."""
    speed = x[0] * _UREG.km / _UREG.hour
    angle = x[1] * _UREG.degree
    return (speed**2 * np.sin(2 * angle) / _Q(9.81, "m/s**2")).to("feet").magnitude


def ideal_gas_pressure(x=(25.0, 2.0, 12.0)):
    """Gas pressure from a temperature in an offset unit."""
    temperature = _Q(x[0], _UREG.degC).to("kelvin")
    pressure = _Q(x[1], "mol") * _UREG.molar_gas_constant * temperature / _Q(x[2], "liter")
    return pressure.m_as("bar")


def drug_exposure(x=(250.0, 40.0, 5.5)):
    """Area under a concentration curve, with array quantities."""
    time = np.linspace(0.0, 720.0, 25) * _UREG.minute
    volume = _Q(x[1], "L")
    concentration = _Q(x[0], "mg") / volume * np.exp(-_Q(x[2], "L/hour") / volume * time)
    return np.trapezoid(concentration, time).to("mg*hour/L").magnitude


@_UREG.wraps("second", ("meter", "meter/second**2"))
def _pendulum(length, gravity):
    return 2 * np.pi * np.sqrt(length / gravity)


def wrapped_pendulum(x=(85.0, 32.2)):
    """A unitless function given units by the wraps decorator."""
    return _pendulum(_Q(x[0], "cm"), _Q(x[1], "ft/s**2")).magnitude
