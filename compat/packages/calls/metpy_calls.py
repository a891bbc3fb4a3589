"""Calls into MetPy, as its users write them."""

import metpy.calc as mpcalc
import numpy as np
from metpy.units import units

PACKAGE = "MetPy"
FIELD = "weather and meteorology"


def equivalent_potential_temperature(x=(900.0, 22.0, 65.0)):
    """Equivalent potential temperature from relative humidity."""
    temperature = units.Quantity(x[1], "degC")
    dewpoint = mpcalc.dewpoint_from_relative_humidity(temperature, x[2] * units.percent)
    return mpcalc.equivalent_potential_temperature(x[0] * units.hPa, temperature, dewpoint).m


def condensation_level(x=(980.0, 28.0, 17.0)):
    """Pressure of the lifted condensation level."""
    pressure, _ = mpcalc.lcl(x[0] * units.hPa, x[1] * units.degC, x[2] * units.degC)
    return pressure.m_as("hPa")


def vortex_enstrophy(x=(15.0, 220.0)):
    """Mean squared vorticity of a gridded vortex."""
    east, north = np.meshgrid(np.linspace(-400, 400, 9), np.linspace(-400, 400, 9))
    swirl = x[0] / x[1] * np.exp(-(east**2 + north**2) / x[1] ** 2)
    u, v = -swirl * north * units("m/s"), swirl * east * units("m/s")
    vorticity = mpcalc.vorticity(u, v, dx=100 * units.km, dy=100 * units.km)
    return np.mean(vorticity.m_as("1/hour") ** 2)
