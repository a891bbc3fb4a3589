"""Calls into unyt, as its users write them."""

import numpy as np
import unyt

PACKAGE = "unyt"
FIELD = "astrophysical units"


def thermal_speed(x=(1.5, 0.6)):
    """Thermal speed of a hot plasma."""
    temperature = unyt.unyt_quantity(x[0] * 1e6, "K")
    return np.sqrt(3 * unyt.kboltz * temperature / (x[1] * unyt.mp)).to_value("km/s")


def rotation_curve(x=(6.0, 3.0)):
    """Mean circular speed in a Hernquist galaxy."""
    radius = unyt.unyt_array([2.0, 4.0, 8.0, 16.0], "kpc")
    mass = x[0] * 1e10 * unyt.Msun * radius**2 / (radius + x[1] * unyt.kpc) ** 2
    return np.sqrt(unyt.G * mass / radius).to("km/s").mean().item()
