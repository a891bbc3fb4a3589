"""Calls into ambiance, as its users write them."""

import numpy as np
from ambiance import Atmosphere

PACKAGE = "ambiance"
FIELD = "standard atmosphere"


def cruise_dynamic_pressure(x=(9000.0, 0.78)):
    """Dynamic pressure by altitude and Mach number."""
    air = Atmosphere(x[0])
    return (0.5 * air.density * (x[1] * air.speed_of_sound) ** 2)[0]


def climb_reynolds_number(x=(14000.0, 180.0)):
    """Mean log Reynolds number along a climb."""
    air = Atmosphere(x[0] * np.array([0.1, 0.4, 0.7, 1.0]))
    return np.mean(np.log10(x[1] * 3.0 / air.kinematic_viscosity))
