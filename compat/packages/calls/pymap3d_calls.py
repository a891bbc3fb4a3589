"""Calls into pymap3d, as its users write them."""

import pymap3d as pm

PACKAGE = "pymap3d"
FIELD = "geodesy and navigation"


def target_elevation(x=(42.3, -71.4, 9000.0)):
    """Elevation angle of an aircraft seen from a ground station."""
    _, elevation, _ = pm.geodetic2aer(x[0], x[1], x[2], 40.0, -75.0, 120.0)
    return elevation


def local_offset_altitude(x=(90000.0, -60000.0, 4500.0)):
    """Altitude of a point given in east, north and up."""
    _, _, altitude = pm.enu2geodetic(x[0], x[1], x[2], 48.1, 11.6, 520.0)
    return altitude
