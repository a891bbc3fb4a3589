"""``scipy.interpolate``. Capture follows the plain NumPy constructors, and ``interp1d``."""

from . import barycentric, bsplines, fitpack, grids, piecewise, scattered  # noqa: F401
