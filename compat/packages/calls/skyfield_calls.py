"""Calls into skyfield, as its users write them."""

from skyfield.api import EarthSatellite, load, wgs84
from skyfield.elementslib import OsculatingElements
from skyfield.units import Distance, Velocity

PACKAGE = "skyfield"
FIELD = "satellite tracking"

_SCALE = load.timescale(builtin=True)
_TIME = _SCALE.utc(2024, 3, 1, 12, 20)
_SATELLITE = EarthSatellite(
    "1 99999U 24001A   24061.50000000  .00000000  00000-0  00000-0 0  9990",
    "2 99999  51.6000 120.0000 0010000  80.0000 280.0000 15.50000000    10",
    ts=_SCALE,
)


def satellite_altitude_angle(x=(35.0, -150.0, 800.0)):
    """Altitude angle of a satellite by the observer's position."""
    observer = wgs84.latlon(x[0], x[1], elevation_m=x[2])
    altitude, _, _ = (_SATELLITE - observer).at(_TIME).altaz()
    return altitude.degrees


def orbit_eccentricity(x=(6800.0, 1200.0, 900.0, -1.1, 7.4, 2.6)):
    """Osculating eccentricity from a state vector."""
    elements = OsculatingElements(Distance(km=x[:3]), Velocity(km_per_s=x[3:]), _TIME, 398600.44)
    return elements.eccentricity
